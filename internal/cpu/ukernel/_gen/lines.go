package main

import (
	"fmt"
	"math"
	"strings"
)

// lineKernel emits one of package lines' kernels. The machine's element is the accumulator.
type lineKernel struct {
	integers
	kind, element string
	// abreast lines make a strip.
	abreast int
}

// A kernel takes four strips at a time: their addresses are in registers from lineStart on, their
// accumulators in the first vector registers, and their terms in those from lineTerm on.
const (
	stripsAtOnce = 4

	lineStart, lineStrips, lineGroups, lineFrom, lineTo, lineStep, lineLeft, lineBase gpr = 1, 5, 6, 7, 8, 9, 10, 11

	lineTerm, lineTemp, lineIdentity, lineInvert, lineBias, lineSpread vector = 4, 8, 9, 10, 11, 12
)

var elementBytes = map[string]int{"I8": 1, "U8": 1, "I16": 2, "U16": 2, "I32": 4, "U32": 4, "I64": 8, "F32": 4, "F64": 8}

// lineKernels writes AVX2's for AVX-512 too, since the strips are narrow.
func lineKernels(o *output) {
	const all = "F32 F64 I8 U8 I16 U16 I32 U32 I64"
	m := newMachine(o.targets[0])
	o.body.WriteString("import \"github.com/tenslet/tenslet/internal/ir\"\n\nvar kernels = map[key]func(*call){\n")
	for _, family := range [][2]string{{"Sum", all}, {"Max", all}, {"Scan", "F32 F64 I64"}} {
		for _, element := range strings.Fields(family[1]) {
			m.size = pick(family[0] != "Scan" && element == "F32", 4, 8)
			for abreast := 1; abreast <= m.lanes(); abreast *= 2 {
				lineKernel{integers{m, o, 8}, family[0], element, abreast}.emitKernel()
			}
		}
	}
	o.body.WriteString("}\n\n")
	m.write(o.pkg, "kernels_"+strings.ToLower(m.isa))
}

func (m lineKernel) emitKernel() {
	name := fmt.Sprintf("%s%sx%d", strings.ToLower(m.kind), m.element, m.abreast)
	fmt.Fprintf(&m.o.body, "{%s, ir.%s, %d}: %s,\n", m.kind, m.element, m.abreast, name)
	m.o.declare(name, "call")
	m.function(name, args)
	m.mov(lineStrips, arg("call_strips"))
	m.mov(lineGroups, arg("call_groups"))
	m.mov(lineStep, arg("call_step"))
	if m.zero(lineIdentity); m.kind == "Max" {
		if m.isFloat() {
			m.constant(lineIdentity, math.Inf(-1))
		} else {
			m.broadcast(lineIdentity, m.table("least", 8, 1, func(int) int { return math.MinInt64 }))
		}
		m.broadcast(lineInvert, arg("call_invert"))
	}
	if m.tracksSpread() {
		m.broadcast(lineBias, m.table("int32Bias", 8, 1, func(int) int { return 1 << 31 }))
		m.zero(lineSpread)
	}
	m.label("group")
	m.group()
	m.add(lineStrips, symbol(fmt.Sprintf("$(%d*strip__size)", stripsAtOnce)))
	if m.loop(lineGroups, "group"); m.tracksSpread() {
		m.store(arg("call_spread"), lineSpread)
	}
	m.ret()
}

func (m lineKernel) isFloat() bool      { return m.element[0] == 'F' }
func (m lineKernel) tracksSpread() bool { return m.kind == "Sum" && m.element == "I64" }

func stripField(i vector, name string) mem {
	return member(lineStrips, fmt.Sprintf("%d*strip__size+strip_%s", i, name))
}

func (m lineKernel) group() {
	m.mov(lineBase, arg("call_x"))
	for i := range vector(stripsAtOnce) {
		m.mov(lineStart+gpr(i), stripField(i, "x"))
		m.add(lineStart+gpr(i), lineBase)
		m.copy(i, lineIdentity)
	}
	m.clear(lineFrom)
	m.mov(lineLeft, arg("call_terms"))
	if m.kind == "Scan" {
		m.mov(lineTo, arg("call_y"))
		m.sub(lineTo, lineBase)
	} else if m.abreast == 1 {
		m.alongLines()
	}
	if m.label("term"); m.kind == "Scan" {
		m.scanTerm()
		m.add(lineTo, lineStep)
	} else {
		m.accumulate(m.abreast)
	}
	m.add(lineFrom, lineStep)
	if m.loop(lineLeft, "term"); m.kind == "Scan" {
		return
	}
	m.label("results")
	m.mov(lineBase, arg("call_y"))
	for i := range vector(stripsAtOnce) {
		if m.kind == "Max" {
			m.op(xor, i, i, lineInvert)
		}
		m.mov(lineTo, stripField(i, "result"))
		m.moveLow(at(lineBase, 0).indexed(lineTo, 1), i, m.abreast*m.size, true)
	}
}

// alongLines takes whole vectors of contiguous lines, and leaves their results in lane 0.
func (m lineKernel) alongLines() {
	m.jumpIf(lineLeft, less, 2*m.lanes(), "term")
	m.jumpIf(lineStep, notEqual, elementBytes[m.element], "term")
	m.label("vector")
	m.accumulate(m.lanes())
	m.add(lineFrom, m.lanes()*elementBytes[m.element])
	m.sub(lineLeft, m.lanes())
	m.jumpIf(lineLeft, greaterEqual, m.lanes(), "vector")
	for distance := m.bytes / 2; distance >= m.size; distance /= 2 {
		for i := range vector(stripsAtOnce) {
			m.swapLanes(lineTerm+i, i, distance)
			m.combine(i, lineTerm+i)
		}
	}
	m.jumpIfZero(lineLeft, "results")
}

// accumulate combines so many adjacent elements of each strip into its accumulator.
func (m lineKernel) accumulate(count int) {
	for i := range vector(stripsAtOnce) {
		term := lineTerm + i
		if m.loadWidened(term, stripAt(i, lineFrom), count); m.kind == "Max" {
			m.op(xor, term, term, lineInvert)
		}
		if m.combine(i, term); m.tracksSpread() {
			m.op(iadd, term, term, lineBias)
			m.op(or, term, term, pick(i == 0, lineSpread, term-1))
		}
	}
	if m.tracksSpread() {
		m.copy(lineSpread, lineTerm+stripsAtOnce-1)
	}
}

func (m lineKernel) combine(acc, term vector) {
	switch {
	case m.kind != "Max":
		m.op(pick(m.isFloat(), fadd, iadd), acc, acc, term)
	case m.isFloat():
		m.minMax(fmax, acc, acc, term, lineTemp)
	default:
		m.op(m.greater(), lineTemp, term, acc)
		m.blend(acc, lineTemp, term, acc)
	}
}

func stripAt(i vector, offset gpr) mem { return at(lineStart+gpr(i), 0).indexed(offset, 1) }

// scanTerm adds one term of each strip, and stores the sums.
func (m lineKernel) scanTerm() {
	if m.x86 != nil && m.element == "F32" && m.abreast < m.lanes() {
		m.scanJoined()
		return
	}
	m.accumulate(m.abreast)
	for i := range vector(stripsAtOnce) {
		result := i
		if m.element == "F32" {
			result = lineTerm + i
			m.narrow(result, i)
		}
		m.moveLow(stripAt(i, lineTo), result, m.abreast*elementBytes[m.element], true)
	}
}

// scanJoined fills whole vectors from several narrow strips, since conversions bound an f32 scan.
func (m lineKernel) scanJoined() {
	perVector := vector(m.lanes() / m.abreast)
	for i := range vector(stripsAtOnce) {
		switch term, from := lineTerm+i/perVector, stripAt(i, lineFrom); {
		case i%perVector == 0:
			m.moveLow(from, term, 4*m.abreast, false)
		case m.abreast == 1:
			m.x86.do("VINSERTPS", xmm(term), xmm(term), from, int(i)<<4)
		default:
			m.x86.do("VMOVHPS", xmm(term), xmm(term), from)
		}
	}
	for i := range vector(stripsAtOnce) {
		acc := i / perVector
		switch term, to := lineTerm+acc, stripAt(i, lineTo); {
		case i%perVector == 0:
			m.x86.do("VCVTPS2PD", term, xmm(term))
			m.combine(acc, term)
			m.narrow(term, acc)
			m.moveLow(to, term, 4*m.abreast, true)
		case m.abreast == 1:
			m.x86.do("VEXTRACTPS", to, xmm(term), int(i))
		default:
			m.x86.do("VMOVHPS", to, xmm(term))
		}
	}
}

func (m lineKernel) narrow(singles, doubles vector) {
	if m.x86 != nil {
		m.x86.do("VCVTPD2PSY", xmm(singles), doubles)
	} else {
		m.op(fcvtnDoubles, singles, doubles)
	}
}

// loadWidened fills the first lanes. The others get zeros, or copies of them.
func (m lineKernel) loadWidened(v vector, from mem, count int) {
	size := elementBytes[m.element]
	var source operand = from
	if m.x86 == nil || size == m.size || count < m.lanes() {
		m.moveLow(from, v, count*size, false)
		source = xmm(v)
	}
	switch {
	case size == m.size:
	case m.element != "F32":
		m.extend(v, source, size, m.element[0] == 'I')
	case m.x86 != nil:
		m.x86.do("VCVTPS2PD", v, source)
	default:
		m.op(fcvtlSingles, v, v)
	}
}

// moveLow loads or stores the low bytes of v, and touches no other memory.
func (m *machine) moveLow(memory mem, v vector, bytes int, stores bool) {
	var dst, src operand = sized{v, bytes}, memory
	if stores {
		dst, src = src, dst
	}
	switch bytes {
	case 1:
		m.broadcast8(v, memory)
	case 2:
		m.broadcast16(v, memory)
	default:
		m.move(pick(bytes == 4, "VMOVSS", pick(bytes == 8, "VMOVQ", unaligned)), dst, src)
	}
}
