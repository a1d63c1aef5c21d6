package main

import "github.com/mmcloughlin/avo/reg"

// The rounding modes of VROUND and VRNDSCALE, with exceptions suppressed.
const nearest, down, up = 8, 9, 10

func (m *machine) round(mode int, a reg.Register) {
	m.do(map[bool]string{false: "VROUNDP#", true: "VRNDSCALEP#"}[m.wide()], mode, a, a)
}

func (m *machine) fractionBits() int { return map[int]int{4: 23, 8: 52}[m.size] }

func (m *machine) unaries() {
	simple := func(name string, op func(a reg.Register)) {
		m.handler(name, func() { m.each(func(_ int, a reg.Register) { op(a) }) })
	}
	simple("sqrt", func(a reg.Register) { m.do("VSQRTP#", a, a) })
	simple("floor", func(a reg.Register) { m.round(down, a) })
	simple("ceil", func(a reg.Register) { m.round(up, a) })
	simple("exponent", func(a reg.Register) { m.do("VPSRL@", m.fractionBits(), a, a) })
	m.handler("spillSlot", func() {
		slot := m.inRoom()
		m.each(func(i int, a reg.Register) { m.do("VMOVAPS", a, slot.Offset(i*m.bytes)) })
	})
	m.handler("polynomial", m.polynomial)
	m.handler("exp", m.exp)
	if m.size == 4 {
		m.handler("oddSpline", m.oddSpline)
	}
}

func (m *machine) lastRegister() reg.Register { return m.v(m.bytes/2 - 1) }

// oddSpline is an odd function that is a polynomial on each of 8 equal pieces.
// Its constants are 8 rows of 8 coefficients, the highest first, then the scale
// that makes a piece 1 wide, the greatest scaled argument, and the sign bit.
func (m *machine) oddSpline() {
	const terms, rowBytes = 8, 32
	scale, limit, sign := m.v(t0+5), m.v(t0+6), m.v(t0+7)
	t, piece, sum, c := m.v(t0), m.v(t0+1), m.v(t0+2), m.v(t0+3)
	m.do("LEAQ", m.inRoom(), reg.RAX)
	for i, r := range []reg.Register{scale, limit, sign} {
		m.do("VBROADCASTSS", at(reg.RAX, terms*rowBytes+4*i), r)
	}
	var rows [terms]any
	for i := range rows {
		if rows[i] = at(reg.RAX, i*rowBytes); m.wide() {
			m.do("VMOVUPS", rows[i], sized(16+i, rowBytes))
			rows[i] = m.v(16 + i)
		}
	}
	m.each(func(_ int, a reg.Register) {
		m.do("VANDNPS", a, sign, t)
		m.do("VMULPS", scale, t, t)
		m.do("VMINPS", t, limit, t)
		m.do("VCVTTPS2DQ", t, piece)
		m.do("VCVTDQ2PS", piece, c)
		m.do("VSUBPS", c, t, t)
		m.do("VPERMPS", rows[0], piece, sum)
		for _, row := range rows[1:] {
			m.do("VPERMPS", row, piece, c)
			m.do("VFMADD213PS", c, t, sum)
		}
		m.do("VANDPS", sign, a, a)
		m.do("VORPS", sum, a, a)
	})
}

// polynomial is Horner's rule. AVX2 has no registers for the argument, and reads it from the room.
func (m *machine) polynomial() {
	coefficient := m.lastRegister()
	m.do("LEAQ", m.inRoom(), reg.RAX)
	m.do("MOVL", member(pc, "instruction_count"), reg.ECX)
	m.do("VBROADCASTS#", at(reg.RAX, 0), coefficient)
	argument := func(i int) any {
		if m.wide() {
			return m.v(t0 + i)
		}
		return at(room, homeOffset+i*m.bytes)
	}
	m.each(func(i int, a reg.Register) {
		m.do("VMOVAPS", a, argument(i))
		m.do("VMOVAPS", coefficient, a)
	})
	m.do("DECL", reg.ECX)
	m.c.Label("term")
	m.do("ADDQ", m.size, reg.RAX)
	m.do("VBROADCASTS#", at(reg.RAX, 0), coefficient)
	m.each(func(i int, a reg.Register) { m.do("VFMADD132P#", argument(i), coefficient, a) })
	m.do("DECL", reg.ECX)
	m.do("JNE", "term")
}

// exp is 2ⁿ·P(r), for n = round(x/ln 2) and r = x − n·ln 2, and 0 where that is
// not a normal number. Package vec's expConstants lists the constants that it reads.
func (m *machine) exp() {
	const low, high, log2E, ln2High, ln2Low, maxExponent, bias, firstCoefficient = 0, 1, 2, 3, 4, 5, 6, 7
	terms := map[int]int{4: 7, 8: 14}[m.size]
	m.do("LEAQ", m.inRoom(), reg.RAX)
	group := map[bool]int{false: 2, true: 4}[m.wide()]
	c := m.lastRegister()
	for first := 0; first < m.vectors(); first += group {
		with := func(constant int, body func(x, n, p, keep reg.Register)) {
			m.do("VBROADCASTS#", at(reg.RAX, constant*m.size), c)
			for i := range group {
				if m.wide() {
					body(m.v(first+i), m.v(t0+i), m.v(t0+4+i), opmask(1+i))
				} else {
					body(m.v(first+i), m.v(t0+i), m.v(t0+2+i), m.v(t0+4+i))
				}
			}
		}
		with(low, func(x, _, _, keep reg.Register) {
			m.do("VCMPP#", notLess, c, x, keep)
			m.do("VMAXP#", x, c, x) // this and the next pass on a NaN
		})
		with(high, func(x, _, _, _ reg.Register) { m.do("VMINP#", x, c, x) })
		with(log2E, func(x, n, _, _ reg.Register) {
			m.do("VMULP#", c, x, n)
			m.round(nearest, n)
		})
		with(ln2High, func(x, n, _, _ reg.Register) { m.do("VFNMADD231P#", c, n, x) })
		with(ln2Low, func(x, n, _, _ reg.Register) { m.do("VFNMADD231P#", c, n, x) })
		with(firstCoefficient, func(_, _, p, _ reg.Register) { m.do("VMOVAPS", c, p) })
		for term := 1; term < terms; term++ {
			with(firstCoefficient+term, func(x, _, p, _ reg.Register) { m.do("VFMADD213P#", c, x, p) })
		}
		if m.wide() {
			for i := range group {
				m.do("VSCALEFP#.Z", m.v(t0+i), m.v(t0+4+i), opmask(1+i), m.v(first+i))
			}
			continue
		}
		// n can be one more than an exponent field holds; that last doubling is apart.
		with(maxExponent, func(x, n, _, _ reg.Register) {
			m.do("VMINP#", c, n, x)
			m.do("VSUBP#", x, n, n)
		})
		with(bias, func(x, n, p, keep reg.Register) {
			m.do("VADDP#", c, x, x)
			m.do("VPSLL@", m.fractionBits(), x, x)
			m.do("VMULP#", p, x, x)
			m.do("VFMADD231P#", n, x, x)
			m.do("VANDPS", keep, x, x)
		})
	}
}
