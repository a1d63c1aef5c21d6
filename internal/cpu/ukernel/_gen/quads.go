package main

// quads is an AVX-512 machine whose tiles take each element as four signed bytes,
// and sum their products as a 32-bit integer. VNNI wants one factor unsigned, so 128 is added to A's.
type quads struct{ *x86 }

// These registers are beyond those that a tile uses, though a mask goes through the second.
const signBits, product vector = 30, 31

func (m quads) begin(name, argument string) {
	m.x86.begin(name, argument)
	m.broadcast(signBits, m.table("signBits", 0x80808080))
}

func (m quads) factor(v vector, base, index gpr) {
	m.c.VPXORD_BCST(m.at(address{base: base, index: index}), m.v(signBits), m.v(v))
}

func (m quads) multiplyAddFactor(sum, x, factor vector) {
	m.c.VPDPBUSD(m.v(x), m.v(factor), m.v(sum))
}

func (m quads) multiplyAdd(sum, a, b vector) {
	m.c.VPMULLD(m.v(b), m.v(a), m.v(product))
	m.c.VPADDD(m.v(product), m.v(sum), m.v(sum))
}
