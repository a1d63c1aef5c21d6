package main

import (
	"math"
	"slices"
)

// The interpreter's elementary functions. Their constants are in the arena, where package vec's functions.go puts them.

func (m *interpreter) mantissaBits() int { return pick(m.size == 4, 23, 52) }

// coefficient is constant number i of the current instruction.
func (m *interpreter) coefficient(i int) mem { return at(ptr, i*m.size) }

func (m *interpreter) unaries() {
	simple := func(name string, op func(a vector)) {
		m.handler(name, func() { m.each(func(_ int, a vector) { op(a) }) })
	}
	simple("sqrt", func(a vector) { m.op(fsqrt, a, a) })
	simple("square", func(a vector) { m.op(fmul, a, a, a) })
	simple("floor", func(a vector) { m.op(floor, a, a) })
	simple("ceil", func(a vector) { m.op(ceil, a, a) })
	simple("round", func(a vector) { m.op(roundToEven, a, a) })
	simple("trunc", func(a vector) { m.op(trunc, a, a) })
	m.handler("shiftLeft", func() { m.shiftEach(shiftLeft, m.acc, instructionField("count"), m.temp(0)) })
	m.handler("shiftRight", func() { m.shiftEach(shiftRight, m.acc, instructionField("count"), m.temp(0)) })
	m.handler("logTimesSlot", m.logTimes)
	m.handler("fixupSlot", m.fixup)
	m.handler("spillSlot", func() {
		slot := m.inArena()
		m.each(func(i int, a vector) { m.copy(slot.plus(i*m.bytes), a) })
	})
	m.handler("polynomial", m.polynomial)
	m.handler("exp", m.exp)
	m.handler("sine", m.sine)
	m.handler("remainderSlot", m.remainder)
	m.handler("inverseThreeQuarters", m.inverseThreeQuarters)
	if m.size == 4 {
		m.handler("erf", m.erf)
	}
}

// fixup escapes to Go if any bit of the slot is set.
func (m *interpreter) fixup() {
	slot, all := m.inArena(), m.temp(0)
	m.copy(all, slot)
	for i := 1; i < len(m.acc); i++ {
		m.op(or, all, all, slot.plus(i*m.bytes))
	}
	m.jumpIfAllZero(all, "clear")
	m.jump(symbol("·escape<>(SB)"))
	m.label("clear")
}

// The constants of erf, as package vec's erfConstants lists them.
const (
	erfSign = iota
	erfLimit
	erfOne
	erfCoefficients
)

// erf is ±u/(1 + u), with 1 + u = (1 + |x|·P(|x|))⁸. Each squaring is u² + 2u, so nothing cancels near 0.
// All of the tile's vectors are interleaved, with |x| and the signs in the arena.
func (m *interpreter) erf() {
	const terms, squarings = 8, 3
	m.lea(ptr, m.inArena())
	c, t := m.lastTemp(), m.temp(0)
	with := func(constant int, step func(i int, a vector)) {
		m.broadcast(c, m.coefficient(constant))
		m.each(step)
	}
	with(erfSign, func(i int, x vector) {
		m.op(and, t, x, c)
		m.copy(bounce(i*m.bytes), t)
		m.op(xor, x, x, t)
	})
	with(erfLimit, func(i int, x vector) {
		m.op(fmin, x, c, x) // passes on a NaN
		m.copy(m.saved(i), x)
	})
	with(erfCoefficients, func(_ int, u vector) { m.copy(u, c) })
	for term := 1; term < terms; term++ {
		with(erfCoefficients+term, func(i int, u vector) { m.op(fma132, u, c, m.saved(i)) })
	}
	m.each(func(i int, u vector) { m.op(fmul, u, u, m.saved(i)) })
	for range squarings {
		m.each(func(_ int, u vector) {
			m.op(fadd, t, u, u)
			m.op(fma213, u, u, t)
		})
	}
	with(erfOne, func(i int, u vector) {
		m.op(fadd, t, u, c)
		m.op(fdiv, u, u, t)
		m.op(or, u, u, bounce(i*m.bytes))
	})
}

// The constants of sine, as package vec's sine lists them.
const (
	sineShift = iota
	sineInversePi
	sineMagic
	sinePi
	sineCoefficients = sinePi + 3
)

// sine is (−1)ⁿ·r·P(r²), with n = round(x/π + shift) and r = x − (n − shift)·π. This is Cody-Waite
// reduction with π in three parts, which can have full precision because an FMA does not round the product.
func (m *interpreter) sine() {
	m.lea(ptr, m.inArena())
	c := m.lastTemp()
	for group := range slices.Chunk(m.acc, 3) {
		with := func(constant int, step func(x, n, p vector)) {
			m.broadcast(c, m.coefficient(constant))
			for i, x := range group {
				step(x, m.temp(i), m.temp(len(group)+i))
			}
		}
		with(sineShift, func(_, n, _ vector) { m.copy(n, c) })
		with(sineInversePi, func(x, n, _ vector) { m.op(fma, n, x, c) })
		with(sineMagic, func(_, n, sign vector) {
			m.op(fadd, sign, n, c)
			m.op(fsub, n, sign, c)
			m.op(shiftLeft, sign, sign, 8*m.size-1)
		})
		with(sineShift, func(_, n, _ vector) { m.op(fsub, n, n, c) })
		for part := range 3 {
			with(sinePi+part, func(x, n, _ vector) { m.op(fnma, x, n, c) })
		}
		with(sineCoefficients, func(x, square, p vector) {
			m.op(fmul, square, x, x)
			m.op(xor, x, x, p) // the sign
			m.copy(p, c)
		})
		for term := 1; term < pick(m.size == 4, 7, 11); term++ {
			with(sineCoefficients+term, func(_, square, p vector) { m.op(fma213, p, square, c) })
		}
		for i, x := range group {
			m.op(fmul, x, x, m.temp(len(group)+i))
		}
	}
}

// remainder is a − ⌊a/b⌋·b, for a and b that are not negative. It is exact: the rounded quotient is at
// most 1 too large, and the FMA's result is representable. It escapes to Go if a quotient needs more bits than a float has.
func (m *interpreter) remainder() {
	slot := m.inArena()
	b, t, excess, zero, c, mask := m.temp(0), m.temp(1), m.temp(2), m.temp(3), m.temp(4), m.maskIn(m.temp(5), 1)
	m.zero(zero)
	m.zero(excess)
	m.constant(c, float64(int(1)<<m.mantissaBits()))
	m.each(func(i int, a vector) {
		m.op(fmul, t, c, slot.plus(i*m.bytes))
		m.op(fsub, t, a, t)
		m.op(fmax, t, t, zero)
		m.op(or, excess, excess, t)
	})
	m.jumpIfAllZero(excess, "small")
	m.jump(symbol("·escape<>(SB)"))
	m.label("small")
	m.constant(c, pick(m.size == 4, math.MaxFloat32, math.MaxFloat64))
	m.each(func(i int, a vector) {
		m.load(b, slot.plus(i*m.bytes))
		m.op(fdiv, t, a, b)
		m.op(trunc, t, t)
		m.op(fmin, b, c, b) // 0·Inf would be NaN
		m.op(fnma, a, t, b)
		m.op(fadd, t, a, b)
		m.compare(isLess, mask, a, zero)
		m.blend(a, mask, t, a)
	})
}

// polynomial is Horner's rule. Only AVX-512 has registers for the argument; the others read it from the arena.
func (m *interpreter) polynomial() {
	c, termsLeft := m.lastTemp(), low32(g0)
	argument := func(i int) operand { return pick[operand](m.avx512(), m.temp(i), m.saved(i)) }
	m.lea(ptr, m.inArena())
	m.mov(termsLeft, instructionField("count"))
	m.broadcast(c, at(ptr, 0))
	m.each(func(i int, a vector) {
		m.copy(argument(i), a)
		m.copy(a, c)
	})
	m.dec(termsLeft)
	m.label("term")
	m.add(ptr, m.size)
	m.broadcast(c, at(ptr, 0))
	m.each(func(i int, a vector) { m.op(fma132, a, c, argument(i)) })
	m.loop(termsLeft, "term")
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

// exp is 2ⁿ·P(r), with the Cody-Waite range reduction n = round(x/ln 2), r = x − n·ln 2.
// It flushes subnormal results to 0. All of the tile's polynomials are interleaved, which hides their latency.
func (m *interpreter) exp() {
	m.lea(ptr, m.inArena())
	if m.avx512() {
		m.expByScale()
		return
	}
	// n can be one more than an exponent field holds, so that last doubling is done apart.
	tileBytes := len(m.acc) * m.bytes
	scale, doubling := func(i int) mem { return bounce(i * m.bytes) }, func(i int) mem { return bounce(tileBytes + i*m.bytes) }
	const group = 4
	c, t := m.lastTemp(), m.temp(group)
	for first := 0; first < len(m.acc); first += group {
		with := func(constant int, step func(i int, x, n vector)) {
			m.broadcast(c, m.coefficient(constant))
			for i := range group {
				step(first+i, m.acc[first+i], m.temp(i))
			}
		}
		with(expLow, func(i int, x, normal vector) {
			m.compare(notLess, normal, x, c)
			m.copy(scale(i), normal)
			m.op(fmax, x, c, x) // this and the next pass on a NaN
		})
		m.reduceExpRange(with)
		with(expMaxExponent, func(i int, x, n vector) {
			m.copy(m.saved(i), x)
			m.op(fmin, x, n, c)
			m.op(fsub, t, n, x)
			m.copy(doubling(i), t)
		})
		with(expBias, func(i int, x, _ vector) {
			m.op(fadd, x, x, c)
			m.op(shiftLeft, x, x, m.mantissaBits())
			m.op(and, x, x, scale(i))
			m.copy(scale(i), x)
		})
	}
	m.broadcast(c, m.coefficient(expCoefficients))
	m.each(func(_ int, p vector) { m.copy(p, c) })
	for term := 1; term < m.expTerms(); term++ {
		m.broadcast(c, m.coefficient(expCoefficients+term))
		m.each(func(i int, p vector) { m.op(fma132, p, c, m.saved(i)) })
	}
	m.each(func(i int, p vector) { m.op(fmul, p, p, scale(i)) })
	m.each(func(i int, p vector) { m.op(fma, p, p, doubling(i)) })
}

func (m *interpreter) expTerms() int { return pick(m.size == 4, 7, 14) }

// reduceExpRange sets n, and x to r. with loads a constant into the last temporary, and applies a step to some vectors.
func (m *interpreter) reduceExpRange(with func(constant int, step func(i int, x, n vector))) {
	c := m.lastTemp()
	with(expHigh, func(_ int, x, _ vector) { m.op(fmin, x, c, x) })
	with(expLog2E, func(_ int, x, n vector) {
		m.op(fmul, n, x, c)
		m.op(roundToEven, n, n)
	})
	with(expLn2High, func(_ int, x, n vector) { m.op(fnma, x, n, c) })
	with(expLn2Low, func(_ int, x, n vector) { m.op(fnma, x, n, c) })
}

// expByScale is for AVX-512, which has registers for everything, and an instruction for 2ⁿ.
func (m *interpreter) expByScale() {
	c, p := m.lastTemp(), func(i int) vector { return m.temp(len(m.acc) + i) }
	with := func(constant int, step func(i int, x, n vector)) {
		m.broadcast(c, m.coefficient(constant))
		m.each(func(i int, x vector) { step(i, x, m.temp(i)) })
	}
	with(expLow, func(i int, x, _ vector) { m.compare(notLess, opmask(i), x, c) })
	m.reduceExpRange(with)
	with(expCoefficients, func(i int, _, _ vector) { m.copy(p(i), c) })
	for term := 1; term < m.expTerms(); term++ {
		with(expCoefficients+term, func(i int, x, _ vector) { m.op(fma213, p(i), x, c) })
	}
	for i := len(m.acc) - 1; i >= 0; i-- {
		if i == 0 { // K0 cannot mask
			m.x86.do("KMOVW", opmask(1), opmask(0))
		}
		m.x86.do("VSCALEFP#.Z", m.acc[i], opmask(max(i, 1)), p(i), m.temp(i))
	}
}

// inverseThreeQuarters is a^−¾, with the special cases of C's pow. Its constants are 1, ¾, 21/32 and −Inf.
func (m *interpreter) inverseThreeQuarters() {
	t, one, linear, quadratic, minusInfinity := m.temp(0), m.temp(4), m.temp(5), m.temp(6), m.temp(7)
	m.lea(ptr, m.inArena())
	for i, v := range []vector{one, linear, quadratic, minusInfinity} {
		m.broadcast(v, m.coefficient(i))
	}
	if m.avx512() && m.size == 4 {
		m.inverseThreeQuartersByRsqrt(one, linear, quadratic, minusInfinity)
		return
	}
	m.each(func(_ int, a vector) {
		if m.compare(isEqual, m.maskIn(t, 1), a, minusInfinity); m.avx512() { // −Inf becomes +Inf
			m.op(fmul, a, opmask(1), a, a)
		} else {
			m.op(shiftLeft, t, t, 8*m.size-1)
			m.op(xor, a, a, t)
		}
		m.op(fsqrt, a, a)
		m.op(fsqrt, t, a)
		m.op(fmul, a, a, t)
		m.op(fdiv, a, one, a)
	})
}

// inverseThreeQuartersByRsqrt refines an estimate q of a^−¼: with e = 1 − a·q⁴, the result is q³·(1 + ¾e + 21/32·e²).
func (m *interpreter) inverseThreeQuartersByRsqrt(one, linear, quadratic, specials vector) {
	const swapZeroAndInfinity = 0x00880500 // for VFIXUPIMM
	do := m.x86.do
	m.broadcastBits(specials, swapZeroAndInfinity)
	steps := []func(a, q, t, e vector){
		func(a, q, _, _ vector) { do("VRSQRT14PS", q, a) },
		func(_, q, _, e vector) { do("VRSQRT14PS", e, q); m.op(fmul, q, q, e) },
		func(a, q, square, e vector) { m.op(fmul, square, q, q); m.op(fmul, e, a, square) },
		func(_, q, square, e vector) { do("VFNMADD213PS", e, square, one); m.op(fmul, q, q, square) },
		func(_, q, t, e vector) { m.copy(t, linear); m.op(fma, t, e, quadratic); m.op(fmul, e, e, q) },
		func(a, q, t, e vector) { m.op(fma, q, e, t); do("VFIXUPIMMPS", q, a, specials, 0); m.copy(a, q) },
	}
	const interleaved = 4
	for first := 0; first < len(m.acc); first += interleaved {
		for _, step := range steps {
			for i := range interleaved {
				step(m.acc[first+i], m.temp(8+i), m.temp(12+i), m.temp(i))
			}
		}
	}
}

// The constants of logTimes, as package vec's logConstants lists them.
const (
	logOne = iota
	logTwo
	logLn2High
	logLn2Low
	logMinNormal
	logSubnormalScale
	logSubnormalExponent
	logCarry
	logMantissaMask
	logSqrtHalf
	logMagic
	logMagicPlusBias
	logInfinity
	logCoefficients
)

func (m *interpreter) withConstant(op opcode, dst, a vector, constant int) {
	m.op(op, dst, a, splat(m.coefficient(constant)))
}

// logTimes is b·log a, rounded once. With a = 2ᵉ·(1+f) and s = f/(2+f),
// log a = e·ln 2 + f − s·(f − s²·(2/3 + 2s²/5 + …)), which is summed as a high and a low part.
func (m *interpreter) logTimes() {
	b := m.inArena()
	m.mov(low32(ptr), instructionField("count"))
	m.add(ptr, arena)
	e, f, s, z, low, high := m.temp(0), m.temp(1), m.temp(2), m.temp(3), m.temp(4), m.temp(5)
	m.each(func(i int, a vector) {
		m.frexp(a, e, f)
		m.withConstant(fsub, f, f, logOne)
		m.withConstant(fadd, s, f, logTwo)
		m.op(fdiv, s, f, s)
		m.op(fmul, z, s, s)
		m.broadcast(low, m.coefficient(logCoefficients))
		for term := 1; term < pick(m.size == 4, 5, 12); term++ {
			m.withConstant(fma213, low, z, logCoefficients+term)
		}
		m.op(fms213, low, z, f)
		m.op(fmul, low, low, s)
		m.withConstant(fma, low, e, logLn2Low)
		m.withConstant(fmul, e, e, logLn2High)
		m.op(fadd, high, e, f) // Fast2Sum, with the error in z
		m.op(fsub, z, e, high)
		m.op(fadd, z, z, f)
		m.op(fadd, low, low, z)
		m.logSpecialCases(a, high, low)
		m.op(fmul, a, low, b.plus(i*m.bytes))
		m.op(fma, a, high, b.plus(i*m.bytes))
	})
}

// frexp gives a as 2ᵉ·mantissa, with a mantissa near 1. It changes temporaries 2 and 3.
func (m *interpreter) frexp(a, e, mantissa vector) {
	subnormal, t := m.temp(2), m.temp(3)
	if m.avx512() {
		const fromThreeQuartersOrNaN = 0x0f
		m.x86.do("VGETMANTP#", mantissa, a, fromThreeQuartersOrNaN)
		m.x86.do("VGETEXPP#", e, a)
		m.x86.do("VGETEXPP#", t, mantissa)
		m.op(fsub, e, e, t)
		return
	}
	m.broadcast(subnormal, m.coefficient(logMinNormal))
	m.compare(isLess, subnormal, a, subnormal)
	m.withConstant(fmul, t, a, logSubnormalScale)
	m.blend(mantissa, subnormal, t, a)
	m.withConstant(iadd, mantissa, mantissa, logCarry)
	m.op(shiftRight, e, mantissa, m.mantissaBits())
	m.withConstant(and, mantissa, mantissa, logMantissaMask)
	m.withConstant(iadd, mantissa, mantissa, logSqrtHalf)
	m.withConstant(or, e, e, logMagic)
	m.withConstant(fsub, e, e, logMagicPlusBias)
	m.withConstant(and, subnormal, subnormal, logSubnormalExponent)
	m.op(fsub, e, e, subnormal)
}

// logSpecialCases makes high the logarithm, and low 0, where a is not positive and finite.
func (m *interpreter) logSpecialCases(a, high, low vector) {
	if m.avx512() { // high is right already
		m.compare(isOrdered, opmask(1), low, low)
		m.x86.do("VMOVAP#.Z", low, opmask(1), low)
		return
	}
	special, zero, infinity, mask := m.temp(0), m.temp(1), m.temp(2), m.temp(3)
	m.op(xor, zero, zero, zero)
	m.broadcast(infinity, m.coefficient(logInfinity))
	m.compare(isEqual, special, a, zero)
	m.op(and, special, special, infinity)
	m.op(fsub, special, a, special)
	m.compare(isLess, mask, a, zero)
	m.op(or, special, special, mask)
	m.compare(isGreater, mask, a, zero)
	m.compare(isLess, infinity, a, infinity)
	m.op(and, mask, mask, infinity)
	m.blend(high, mask, high, special)
	m.op(and, low, low, mask)
}
