package main

import "github.com/mmcloughlin/avo/reg"

// pad emits the copy of planes into padded ones. With two phases, even elements
// go to one row and odd ones to another.
// Only the vectors at a row's ends are loaded under a mask.
func (e *emitter) pad(name string, phases int) {
	src, dst, srcPlane, dstPlane, masks := reg.RSI, reg.RBX, reg.R8, reg.R9, reg.R10
	column, phase, rows, planes := reg.RAX, reg.R13, reg.RCX, reg.RDX
	of := func(name string) any { return member(args, "padding_"+name) }
	const mask, evens, odds, aheadBytes = 5, 7, 8, 4 << 10
	load := func(row reg.Register, i int, masked bool, to reg.Register) {
		from := at(row, i*e.bytes).Idx(column, uint8(phases))
		switch e.do("PREFETCHT0", from.Offset(aheadBytes)); {
		case !masked:
			e.do("VMOVUPS", from, to)
		case e.wide():
			e.do("VMOVUP#.Z", from, opmask(1+i), to)
		default:
			e.do("VMASKMOVPS", from, e.v(mask+i), to)
		}
	}
	columns := func(label, end string, masked bool) {
		e.do("CMPQ", column, of(end))
		e.do("JGE", label+"Done")
		e.c.Label(label)
		for i := range phases {
			if masked {
				if e.do("VMOVUPS", at(masks, i*e.bytes).Idx(column, uint8(phases)), e.v(mask+i)); e.wide() {
					e.do("VPMOV@2M", e.v(mask+i), opmask(1+i))
				}
			}
			load(src, i, masked, e.v(i))
		}
		if phases == 2 {
			e.deinterleave(evens, odds)
			e.do("VMOVUPS", e.v(2), at(phase, 0).Idx(column, 1))
		}
		e.do("VMOVUPS", e.v(0), at(dst, 0).Idx(column, 1))
		e.do("ADDQ", e.bytes, column)
		e.do("CMPQ", column, of(end))
		e.do("JLT", label)
		e.c.Label(label + "Done")
	}
	e.function(name, args)
	e.do("MOVQ", of("masks"), masks)
	if e.wide() && phases == 2 {
		e.do("MOVQ", of("picks"), reg.RAX)
		e.do("VMOVUPS", at(reg.RAX, 0), e.v(evens))
		e.do("VMOVUPS", at(reg.RAX, 64), e.v(odds))
	}
	e.do("MOVQ", of("src"), srcPlane)
	e.do("SUBQ", of("before"), srcPlane)
	e.do("MOVQ", of("dst"), dstPlane)
	e.do("MOVQ", of("planes"), planes)
	e.c.Label("plane")
	e.do("MOVQ", srcPlane, src)
	e.do("MOVQ", dstPlane, dst)
	e.do("MOVQ", of("rows"), rows)
	e.c.Label("row")
	if e.do("XORL", reg.EAX, reg.EAX); phases == 2 {
		e.do("MOVQ", of("bytes"), phase)
		e.do("ADDQ", dst, phase)
	}
	columns("left", "insideFrom", true)
	columns("inside", "insideTo", false)
	columns("right", "bytes", true)
	e.do("ADDQ", of("srcRow"), src)
	e.do("ADDQ", of("dstRow"), dst)
	e.do("DECQ", rows)
	e.do("JNE", "row")
	e.do("ADDQ", of("srcPlane"), srcPlane)
	e.do("ADDQ", of("dstPlane"), dstPlane)
	e.do("DECQ", planes)
	e.do("JNE", "plane")
	e.ret()
}

// deinterleave puts the even elements of registers 0 and 1 in register 0, and the odd ones in register 2.
func (e *emitter) deinterleave(evens, odds int) {
	a, b, odd := e.v(0), e.v(1), e.v(2)
	switch {
	case e.wide():
		e.do("VMOVAPS", a, odd)
		e.do("VPERMT2P#", b, e.v(odds), odd)
		e.do("VPERMT2P#", b, e.v(evens), a)
		return
	case e.size == 4:
		e.do("VSHUFPS", 0xdd, b, a, odd)
		e.do("VSHUFPS", 0x88, b, a, a)
	default:
		e.do("VUNPCKHPD", b, a, odd)
		e.do("VUNPCKLPD", b, a, a)
	}
	e.do("VPERMPD", 0xd8, a, a)
	e.do("VPERMPD", 0xd8, odd, odd)
}
