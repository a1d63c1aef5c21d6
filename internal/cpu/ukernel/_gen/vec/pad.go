package main

import "github.com/mmcloughlin/avo/reg"

// pad emits the copy of planes into padded ones, a column of vectors at a time.
// With two phases, even elements go to one plane and odd ones to another.
func (e *emitter) pad(name string, phases int) {
	src, dst, srcPlane, dstPlane, masks := reg.RSI, reg.RBX, reg.R8, reg.R9, reg.R10
	srcRow, dstRow, phase, rows, planes := reg.R11, reg.R12, reg.R13, reg.RCX, reg.RDX
	of := func(name string) any { return member(args, "padding_"+name) }
	const filler, firstMask, evens, odds = 4, 5, 7, 8
	e.function(name, args)
	for i, r := range []reg.Register{masks, srcRow, dstRow, phase} {
		e.do("MOVQ", of([]string{"masks", "srcRow", "dstRow", "dstPhase"}[i]), r)
	}
	e.do("VBROADCASTS#", of("value"), e.v(filler))
	if e.wide() && phases == 2 {
		e.do("MOVQ", of("picks"), reg.RAX)
		e.do("VMOVUPS", at(reg.RAX, 0), e.v(evens))
		e.do("VMOVUPS", at(reg.RAX, 64), e.v(odds))
	}
	e.do("XORL", reg.EAX, reg.EAX)
	e.c.Label("column")
	for i := range phases {
		if e.do("VMOVUPS", at(masks, i*e.bytes).Idx(reg.RAX, uint8(phases)), e.v(firstMask+i)); e.wide() {
			e.do("VPMOV@2M", e.v(firstMask+i), opmask(1+i))
		}
	}
	e.do("MOVQ", of("src"), srcPlane)
	e.do("SUBQ", of("before"), srcPlane)
	e.do("LEAQ", at(srcPlane, 0).Idx(reg.RAX, uint8(phases)), srcPlane)
	e.do("MOVQ", of("dst"), dstPlane)
	e.do("ADDQ", reg.RAX, dstPlane)
	e.do("MOVQ", of("planes"), planes)
	e.c.Label("plane")
	e.do("MOVQ", srcPlane, src)
	e.do("MOVQ", dstPlane, dst)
	e.do("MOVQ", of("rows"), rows)
	e.c.Label("row")
	for i := range phases {
		if e.wide() {
			e.do("VBLENDMP#", at(src, i*e.bytes), e.v(filler), opmask(1+i), e.v(i))
		} else {
			e.do("VMASKMOVPS", at(src, i*e.bytes), e.v(firstMask+i), e.v(i))
			e.do("VBLENDVPS", e.v(firstMask+i), e.v(i), e.v(filler), e.v(i))
		}
	}
	if phases == 2 {
		e.deinterleave(evens, odds)
		e.do("VMOVUPS", e.v(2), at(dst, 0).Idx(phase, 1))
	}
	e.do("VMOVUPS", e.v(0), at(dst, 0))
	e.do("ADDQ", srcRow, src)
	e.do("ADDQ", dstRow, dst)
	e.do("DECQ", rows)
	e.do("JNE", "row")
	e.do("ADDQ", of("srcPlane"), srcPlane)
	e.do("ADDQ", of("dstPlane"), dstPlane)
	e.do("DECQ", planes)
	e.do("JNE", "plane")
	e.do("ADDQ", e.bytes, reg.RAX)
	e.do("CMPQ", reg.RAX, of("bytes"))
	e.do("JLT", "column")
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
