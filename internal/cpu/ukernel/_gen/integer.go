package main

import (
	"fmt"
	"strings"
)

// integers emits package integer's loops over whole vectors. AVX-512 runs AVX2's, since memory bounds them.
type integers struct {
	*machine
	o *output
	// width is the bytes in an element. The machine's own size is 8, that of the constants.
	width int
}

// The loops' registers. a and b hold the inputs, and a the result.
const (
	intY, intA, intB, intC, intOffset, intEnd gpr = 1, 2, 3, 4, 5, 6

	intX0, intX1, intT, intU, intBias, intMask, intInvert, intZero vector = 0, 1, 2, 3, 4, 5, 6, 7
)

func integerKernels(o *output) {
	t := o.targets[0]
	t.size = 8
	m := newMachine(t)
	o.body.WriteString("var native = kernelTable{\n")
	for width := 1; width <= 8; width *= 2 {
		fmt.Fprintf(&o.body, "%d: {\n", width)
		integers{m, o, width}.all()
		o.body.WriteString("},\n")
	}
	fmt.Fprintf(&o.body, "}\n\nconst vectorBytes = %d\n\n", m.bytes)
	m.write(o.pkg, "kernels_"+strings.ToLower(t.isa))
}

// sized completes an instruction for the element's width.
func (m integers) sized(x86, arm string, encoding uint32) opcode {
	return opcode{x86: x86 + "BWDQ"[log2(m.width):][:1], arm: arm, encoding: encoding | uint32(log2(m.width))<<22, anySize: true}
}

func (m integers) plus() opcode    { return m.sized("VPADD", "add", 0x4e208400) }
func (m integers) minus() opcode   { return m.sized("VPSUB", "sub", 0x6e208400) }
func (m integers) greater() opcode { return m.sized("VPCMPGT", "cmgt", 0x4e203400) }
func (m integers) equal() opcode   { return m.sized("VPCMPEQ", "cmeq", 0x6e208c00) }

func here(operand gpr) mem { return at(operand, 0).indexed(intOffset, 1) }

// kernel writes a loop that loads so many inputs, runs body, and stores a.
func (m integers) kernel(name string, inputs int, body func(a, b vector)) {
	symbol := fmt.Sprint(name, 8*m.width)
	fmt.Fprintf(&m.o.body, "%sKernel: %s,\n", name, symbol)
	m.o.declare(symbol, "kernelArgs")
	m.function(symbol, args)
	for i, field := range []string{"y", "a", "b", "c"} {
		m.mov(intY+gpr(i), arg("kernelArgs_"+field))
	}
	for i, field := range []string{"bias", "mask", "invert"} {
		m.broadcast(intBias+vector(i), arg("kernelArgs_"+field))
	}
	m.zero(intZero)
	m.clear(intOffset)
	m.mov(intEnd, arg("kernelArgs_bytes"))
	m.label("vector")
	for i := range inputs {
		m.load(vector(i), here(intA+gpr(i)))
	}
	body(intX0, intX1)
	m.store(here(intY), intX0)
	m.add(intOffset, m.bytes)
	m.jumpIf(intOffset, less, intEnd, "vector")
	m.ret()
}

// below sets intT where a < b. The bias turns unsigned order into signed.
func (m integers) below(a, b vector) {
	m.op(xor, intU, a, intBias)
	m.op(xor, intT, b, intBias)
	m.op(m.greater(), intT, intT, intU)
}

// choose sets a to b where the mask is set.
func (m integers) choose(a, b, mask vector) {
	m.op(xor, intU, a, b)
	m.op(and, intU, intU, mask)
	m.op(xor, a, a, intU)
}

func (m integers) all() {
	simple := func(name string, op opcode) { m.kernel(name, 2, func(a, b vector) { m.op(op, a, a, b) }) }
	toBool := func(a, mask vector) {
		m.op(xor, a, mask, intInvert)
		m.op(and, a, a, intMask)
	}
	simple("add", m.plus())
	simple("sub", m.minus())
	simple("and", and)
	simple("or", or)
	simple("xor", xor)
	m.multiplication()
	m.kernel("neg", 1, func(a, _ vector) { m.op(m.minus(), a, intZero, a) })
	m.kernel("not", 1, func(a, _ vector) { m.op(xor, a, a, intInvert) })
	m.kernel("abs", 1, func(a, _ vector) {
		m.below(a, intZero)
		m.op(xor, a, a, intT)
		m.op(m.minus(), a, a, intT)
	})
	m.kernel("min", 2, func(a, b vector) { m.below(b, a); m.choose(a, b, intT) })
	m.kernel("max", 2, func(a, b vector) { m.below(a, b); m.choose(a, b, intT) })
	m.kernel("less", 2, func(a, b vector) { m.below(a, b); toBool(a, intT) })
	m.kernel("equal", 2, func(a, b vector) { m.op(m.equal(), intT, a, b); toBool(a, intT) })
	if m.width < 8 {
		m.widenings()
	} else {
		m.onlyWide()
	}
}

func (m integers) multiplication() {
	switch {
	case m.x86 == nil && m.width == 8:
	case m.x86 == nil || m.width == 2 || m.width == 4:
		m.kernel("mul", 2, func(a, b vector) { m.op(m.sized("VPMULL", "mul", 0x4e209c00), a, a, b) })
	case m.width == 1: // the odd bytes, and then the even ones, as words
		m.kernel("mul", 2, func(a, b vector) {
			lowBytes := m.table("lowBytes", 2, 16, func(int) int { return 0xff })
			m.x86.do("VPSRLW", intT, a, 8)
			m.x86.do("VPSRLW", intU, b, 8)
			m.x86.do("VPMULLW", intT, intT, intU)
			m.x86.do("VPSLLW", intT, intT, 8)
			m.x86.do("VPMULLW", a, a, b)
			m.op(and, a, a, lowBytes)
			m.op(or, a, a, intT)
		})
	default: // low·low + 2³²·(high·low + low·high)
		m.kernel("mul", 2, func(a, b vector) {
			m.op(shiftRight, intT, a, 32)
			m.op(shiftRight, intU, b, 32)
			m.x86.do("VPMULUDQ", intT, intT, b)
			m.x86.do("VPMULUDQ", intU, intU, a)
			m.op(iadd, intT, intT, intU)
			m.op(shiftLeft, intT, intT, 32)
			m.x86.do("VPMULUDQ", a, a, b)
			m.op(iadd, a, a, intT)
		})
	}
}

// widenings extend elements to 64 bits, so a advances more slowly than y.
func (m integers) widenings() {
	for i, name := range []string{"signExtend", "zeroExtend"} {
		m.kernel(name, 0, func(a, _ vector) {
			if m.x86 == nil {
				m.moveLow(at(intA, 0), a, m.lanes()*m.width, false)
			}
			m.extend(a, at(intA, 0), m.width, i == 0)
			m.add(intA, m.lanes()*m.width)
		})
	}
}

// extend widens integers of so many bytes to 64 bits. Arm takes them from v itself.
func (m *machine) extend(v vector, from operand, width int, signed bool) {
	if m.x86 != nil {
		m.x86.do(fmt.Sprintf("VPMOV%sX%cQ", pick(signed, "S", "Z"), "BWD"[log2(width)]), v, from)
		return
	}
	for ; width < 8; width *= 2 {
		m.op(resize(pick(signed, "sxtl", "uxtl"), uint32(0x0f00a400|pick(signed, 0, 1<<29)|width<<19)), v, v)
	}
}

// division is for magnitudes under 2⁵¹. Adding 1.5·2⁵² takes those to and from float64, whose rounded quotient has the right integer part.
func (m integers) division(name string, round opcode, remainder bool) {
	const magic, byZero = intMask, intInvert
	m.kernel(name, 2, func(a, b vector) {
		m.constant(magic, 0x1.8p52)
		m.op(m.equal(), byZero, b, intZero)
		for _, v := range []vector{a, b} {
			m.op(m.plus(), v, v, magic)
			m.op(fsub, v, v, magic)
		}
		m.op(fdiv, intT, a, b)
		if m.op(round, intT, intT); remainder {
			m.op(fnma, a, intT, b)
		}
		m.op(fadd, a, pick(remainder, a, intT), magic)
		m.op(m.minus(), a, a, magic)
		m.op(andNot, a, byZero, a)
	})
}

// onlyWide writes the kernels for widened tiles.
func (m integers) onlyWide() {
	m.kernel("select", 2, func(a, b vector) {
		m.op(m.equal(), intT, a, intZero)
		m.load(a, here(intC))
		m.choose(b, a, intT)
		m.copy(a, b)
	})
	// A signed sum has overflowed if it is below a and b is not negative, or the reverse. The mask is the greatest integer.
	saturating := func(name string, op opcode, adds bool) {
		m.kernel(name, 2, func(a, b vector) {
			m.op(op, intT, a, b)
			m.op(m.greater(), intU, pick(adds, a, intT), pick(adds, intT, a))
			m.op(m.greater(), b, intZero, b)
			m.op(xor, b, b, intU)
			m.op(m.greater(), a, intZero, a)
			m.op(xor, a, a, intMask)
			m.choose(intT, a, b)
			m.copy(a, intT)
		})
	}
	saturating("saturatingAdd", m.plus(), true)
	saturating("saturatingSub", m.minus(), false)
	m.kernel("clamp", 1, func(a, _ vector) { // from invert to mask
		m.below(a, intInvert)
		m.choose(a, intInvert, intT)
		m.below(intMask, a)
		m.choose(a, intMask, intT)
	})
	m.division("truncDiv", trunc, false)
	m.division("floorDiv", floor, false)
	m.division("mod", trunc, true)
	m.division("floorMod", floor, true)
	// The reductions add b to the states in y and c. A sum has 128 bits, and the mask is all ones if b is signed.
	m.kernel("sum", 2, func(a, b vector) {
		m.op(m.plus(), a, a, b)
		m.below(a, b)
		m.op(m.greater(), b, intZero, b)
		m.op(and, b, b, intMask)
		m.op(m.minus(), b, b, intT)
		m.op(m.plus(), b, b, here(intC))
		m.store(here(intC), b)
	})
	// A maximum is that of b xor invert, and the mask is b's position.
	m.kernel("argMax", 2, func(a, b vector) {
		m.op(xor, b, b, intInvert)
		m.below(a, b)
		m.choose(a, b, intT)
		m.load(b, here(intC))
		m.choose(b, intMask, intT)
		m.store(here(intC), b)
	})
	if m.x86 == nil { // Arm's shifts read only the low byte of a count
		return
	}
	m.kernel("shiftLeft", 2, func(a, b vector) { m.x86.do("VPSLLVQ", a, a, b) })
	m.kernel("shiftRight", 2, func(a, b vector) {
		m.below(a, intZero)
		m.op(xor, a, a, intT)
		m.x86.do("VPSRLVQ", a, a, b)
		m.op(xor, a, a, intT)
	})
}
