package main

import "github.com/mmcloughlin/avo/reg"

// The rounding modes of VROUND and VRNDSCALE, with exceptions suppressed.
const nearest, down, up = 8, 9, 10

func (m *machine) round(mode int, a reg.Register) {
	m.do(map[bool]string{false: "VROUNDP#", true: "VRNDSCALEP#"}[m.wide()], mode, a, a)
}

func fractionBits(size int) int { return map[int]int{4: 23, 8: 52}[size] }
func expTerms(size int) int     { return map[int]int{4: 7, 8: 14}[size] }
func logTerms(size int) int     { return map[int]int{4: 5, 8: 12}[size] }

func (m *machine) unaries() {
	simple := func(name string, op func(a reg.Register)) {
		m.handler(name, func() { m.each(func(_ int, a reg.Register) { op(a) }) })
	}
	simple("sqrt", func(a reg.Register) { m.do("VSQRTP#", a, a) })
	simple("square", func(a reg.Register) { m.do("VMULP#", a, a, a) })
	simple("floor", func(a reg.Register) { m.round(down, a) })
	simple("ceil", func(a reg.Register) { m.round(up, a) })
	for i, shift := range [...]string{"VPSLL@", "VPSRL@"} {
		m.handler([]string{"shiftLeft", "shiftRight"}[i], func() {
			m.do("VMOVD", member(pc, "instruction_count"), sized(t0, 16))
			m.each(func(_ int, a reg.Register) { m.do(shift, sized(t0, 16), a, a) })
		})
	}
	m.handler("logTimesSlot", m.logTimes)
	m.handler("patchSlot", m.patch)
	m.handler("spillSlot", func() {
		slot := m.inRoom()
		m.each(func(i int, a reg.Register) { m.do("VMOVAPS", a, slot.Offset(i*m.bytes)) })
	})
	m.handler("polynomial", m.polynomial)
	m.handler("exp", m.exp)
	m.handler("inverseThreeQuarters", m.inverseThreeQuarters)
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

// The constants of exp, as package vec's expConstants lists them.
const (
	expLow = iota
	expHigh
	expLog2E
	expLn2High
	expLn2Low
	expMaxExponent
	expBias
	expCoefficients
)

// exp is 2ⁿ·P(r), for n = round(x/ln 2) and r = x − n·ln 2, and 0 where that is not a normal number.
func (m *machine) exp() {
	if m.do("LEAQ", m.inRoom(), reg.RAX); m.wide() {
		m.wideExp()
		return
	}
	const group = 2
	c := m.lastRegister()
	for first := 0; first < m.vectors(); first += group {
		with := func(constant int, body func(x, n, p, keep reg.Register)) {
			m.do("VBROADCASTS#", at(reg.RAX, constant*m.size), c)
			for i := range group {
				body(m.v(first+i), m.v(t0+i), m.v(t0+2+i), m.v(t0+4+i))
			}
		}
		with(expLow, func(x, _, _, keep reg.Register) {
			m.do("VCMPP#", notLess, c, x, keep)
			m.do("VMAXP#", x, c, x) // this and the next pass on a NaN
		})
		m.reduceAndEvaluate(with)
		// n can be one more than an exponent field holds; that last doubling is apart.
		with(expMaxExponent, func(x, n, _, _ reg.Register) {
			m.do("VMINP#", c, n, x)
			m.do("VSUBP#", x, n, n)
		})
		with(expBias, func(x, n, p, keep reg.Register) {
			m.do("VADDP#", c, x, x)
			m.do("VPSLL@", fractionBits(m.size), x, x)
			m.do("VMULP#", p, x, x)
			m.do("VFMADD231P#", n, x, x)
			m.do("VANDPS", keep, x, x)
		})
	}
}

// wideExp takes all of a tile abreast. An argument that is too low gives rubbish, which its mask clears.
func (m *machine) wideExp() {
	c := m.lastRegister()
	with := func(constant int, body func(x, n, p, keep reg.Register)) {
		m.do("VBROADCASTS#", at(reg.RAX, constant*m.size), c)
		m.each(func(i int, x reg.Register) { body(x, m.v(t0+i), m.v(16+i), opmask(i)) })
	}
	with(expLow, func(x, _, _, keep reg.Register) { m.do("VCMPP#", notLess, c, x, keep) })
	m.reduceAndEvaluate(with)
	for i := m.vectors() - 1; i >= 0; i-- {
		if i == 0 { // K0 cannot mask
			m.do("KMOVW", opmask(0), opmask(1))
		}
		m.do("VSCALEFP#.Z", m.v(t0+i), m.v(16+i), opmask(max(i, 1)), m.v(i))
	}
}

// reduceAndEvaluate leaves n and P(r). with visits some vectors, with a constant in the last register.
func (m *machine) reduceAndEvaluate(with func(constant int, body func(x, n, p, keep reg.Register))) {
	c := m.lastRegister()
	with(expHigh, func(x, _, _, _ reg.Register) { m.do("VMINP#", x, c, x) })
	with(expLog2E, func(x, n, _, _ reg.Register) {
		m.do("VMULP#", c, x, n)
		m.round(nearest, n)
	})
	with(expLn2High, func(x, n, _, _ reg.Register) { m.do("VFNMADD231P#", c, n, x) })
	with(expLn2Low, func(x, n, _, _ reg.Register) { m.do("VFNMADD231P#", c, n, x) })
	with(expCoefficients, func(_, _, p, _ reg.Register) { m.do("VMOVAPS", c, p) })
	for term := 1; term < expTerms(m.size); term++ {
		with(expCoefficients+term, func(x, _, p, _ reg.Register) { m.do("VFMADD213P#", c, x, p) })
	}
}

// inverseThreeQuarters is a^−¾, with the special cases of C's pow. Its constants are 1, ¾, 21/32 and −Inf.
func (m *machine) inverseThreeQuarters() {
	one, linear, quadratic, lowest := m.v(12), m.v(13), m.v(14), m.v(15)
	m.do("LEAQ", m.inRoom(), reg.RAX)
	for i, r := range []reg.Register{one, linear, quadratic, lowest} {
		m.do("VBROADCASTS#", at(reg.RAX, i*m.size), r)
	}
	if !m.wide() || m.size == 8 {
		m.each(func(_ int, a reg.Register) {
			if t := m.v(t0); m.wide() {
				m.do("VCMPP#", equal, lowest, a, opmask(1))
				m.do("VMULP#", a, a, opmask(1), a)
			} else {
				m.do("VCMPP#", equal, lowest, a, t)
				m.do("VPSLL@", 8*m.size-1, t, t)
				m.do("VXORPS", t, a, a)
			}
			m.do("VSQRTP#", a, a)
			m.do("VSQRTP#", a, m.v(t0))
			m.do("VMULP#", m.v(t0), a, a)
			m.do("VDIVP#", a, one, a)
		})
		return
	}
	// With q near a^−¼ and e = 1 − a·q⁴, it is q³·(1 + ¾e + 21/32·e²).
	const zeroToInfinityAndBack = 0x00880500 // for VFIXUPIMM
	m.splat(zeroToInfinityAndBack, 15)
	steps := []func(a, q, square, e reg.Register){
		func(a, q, _, _ reg.Register) { m.do("VRSQRT14PS", a, q) },
		func(_, q, _, e reg.Register) { m.do("VRSQRT14PS", q, e); m.do("VMULPS", e, q, q) },
		func(a, q, square, e reg.Register) { m.do("VMULPS", q, q, square); m.do("VMULPS", square, a, e) },
		func(_, q, square, e reg.Register) { m.do("VFNMADD213PS", one, square, e); m.do("VMULPS", square, q, q) },
		func(_, q, t, e reg.Register) {
			m.do("VMOVAPS", linear, t)
			m.do("VFMADD231PS", quadratic, e, t)
			m.do("VMULPS", q, e, e)
		},
		func(a, q, t, e reg.Register) {
			m.do("VFMADD231PS", t, e, q)
			m.do("VFIXUPIMMPS", 0, m.v(15), a, q)
			m.do("VMOVAPS", q, a)
		},
	}
	const abreast = 4
	for first := 0; first < m.vectors(); first += abreast {
		for _, step := range steps {
			for i := range abreast {
				step(m.v(first+i), m.v(16+i), m.v(20+i), m.v(t0+i))
			}
		}
	}
}

// patch goes to Go if any bit of the slot is set.
func (m *machine) patch() {
	slot, all := m.inRoom(), m.v(t0)
	m.do("VMOVAPS", slot, all)
	for i := 1; i < m.vectors(); i++ {
		m.do("VORPS", slot.Offset(i*m.bytes), all, all)
	}
	if m.wide() {
		m.do("VPTESTMD", all, all, opmask(1))
		m.do("KORTESTW", opmask(1), opmask(1))
	} else {
		m.do("VPTEST", all, all)
	}
	m.do("JEQ", "clear")
	m.do("JMP", symbol("·escape<>(SB)"))
	m.c.Label("clear")
}

// The constants of logTimes, as package vec's logConstants lists them.
const (
	logOne = iota
	logTwo
	logLn2High
	logLn2Low
	logLeastNormal
	logLift
	logLiftExponent
	logCarry
	logFraction
	logRootHalf
	logWhole
	logWholePlusBias
	logInfinity
	logCoefficients
)

// withConstant emits an instruction whose last source is one of the constants at AX.
func (m *machine) withConstant(name string, constant int, operands ...any) {
	var from any = at(reg.RAX, constant*m.size)
	if m.wide() {
		name += ".BCST"
	} else {
		m.do("VBROADCASTS#", from, m.lastRegister())
		from = m.lastRegister()
	}
	m.do(name, append([]any{from}, operands...)...)
}

// logTimes is b·log a, rounded once. With a = 2ᵉ·(1+f) and s = f/(2+f),
// log a = e·ln 2 + f − s·(f − s²·(2/3 + 2s²/5 + …)), which is summed as a high and a low part.
func (m *machine) logTimes() {
	slot, terms := m.inRoom(), logTerms(m.size)
	m.do("MOVL", member(pc, "instruction_count"), reg.EAX)
	m.do("ADDQ", room, reg.RAX)
	e, f, s, z, low, high := m.v(t0), m.v(t0+1), m.v(t0+2), m.v(t0+3), m.v(t0+4), m.v(t0+5)
	m.each(func(i int, a reg.Register) {
		m.splitExponent(a, e, f)
		m.withConstant("VSUBP#", logOne, f, f)
		m.withConstant("VADDP#", logTwo, f, s)
		m.do("VDIVP#", s, f, s)
		m.do("VMULP#", s, s, z)
		m.do("VBROADCASTS#", at(reg.RAX, logCoefficients*m.size), low)
		for term := 1; term < terms; term++ {
			m.withConstant("VFMADD213P#", logCoefficients+term, z, low)
		}
		m.do("VFMSUB213P#", f, z, low)
		m.do("VMULP#", s, low, low)
		m.withConstant("VFMADD231P#", logLn2Low, e, low)
		m.withConstant("VMULP#", logLn2High, e, e)
		m.do("VADDP#", f, e, high)
		m.do("VSUBP#", high, e, z)
		m.do("VADDP#", f, z, z)
		m.do("VADDP#", z, low, low)
		m.takeLogSpecials(a, e, high, low)
		m.do("VMULP#", slot.Offset(i*m.bytes), low, a)
		m.do("VFMADD231P#", slot.Offset(i*m.bytes), high, a)
	})
}

// splitExponent gives a as 2ᵉ·fraction, with a fraction near 1. It uses registers t0+2 and t0+3.
func (m *machine) splitExponent(a, e, fraction reg.Register) {
	tiny, t := m.v(t0+2), m.v(t0+3)
	if m.wide() {
		const threeQuartersUpOrNaN = 0x0f
		m.do("VGETMANTP#", threeQuartersUpOrNaN, a, fraction)
		m.do("VGETEXPP#", a, e)
		m.do("VGETEXPP#", fraction, t)
		m.do("VSUBP#", t, e, e)
		return
	}
	m.do("VBROADCASTS#", at(reg.RAX, logLeastNormal*m.size), tiny)
	m.do("VCMPP#", less, tiny, a, tiny)
	m.withConstant("VMULP#", logLift, a, t)
	m.do("VBLENDVPS", tiny, t, a, fraction)
	m.withConstant("VPADD@", logCarry, fraction, fraction)
	m.do("VPSRL@", fractionBits(m.size), fraction, e)
	m.withConstant("VANDPS", logFraction, fraction, fraction)
	m.withConstant("VPADD@", logRootHalf, fraction, fraction)
	m.withConstant("VORPS", logWhole, e, e)
	m.withConstant("VSUBP#", logWholePlusBias, e, e)
	m.withConstant("VANDPS", logLiftExponent, tiny, tiny)
	m.do("VSUBP#", tiny, e, e)
}

// takeLogSpecials makes high the logarithm, and low 0, where a is not positive and finite.
func (m *machine) takeLogSpecials(a, t, high, low reg.Register) {
	if m.wide() { // high is right already
		m.do("VCMPP#", ordered, low, low, opmask(1))
		m.do("VMOVAP#.Z", low, opmask(1), low)
		return
	}
	zero, infinity, mask := m.v(t0+1), m.v(t0+2), m.v(t0+3)
	m.do("VXORPS", zero, zero, zero)
	m.do("VBROADCASTS#", at(reg.RAX, logInfinity*m.size), infinity)
	m.do("VCMPP#", equal, zero, a, t)
	m.do("VANDPS", infinity, t, t)
	m.do("VSUBP#", t, a, t)
	m.do("VCMPP#", less, zero, a, mask)
	m.do("VORPS", mask, t, t)
	m.do("VCMPP#", greater, zero, a, mask)
	m.do("VCMPP#", less, infinity, a, infinity)
	m.do("VANDPS", infinity, mask, mask)
	m.do("VBLENDVPS", mask, high, t, high)
	m.do("VANDPS", mask, low, low)
}
