package main

// The functions below use the methods and constants of their namesakes in unary.go.

// constant returns a register that holds one of the constants at R7, until the next call.
func (m *neon) constant(i int) int { return m.constantIn(31, i) }

func (m *neon) constantIn(r, i int) int {
	m.emit("ADD $%d, R7, R8", i*m.size)
	m.splat(r, "R8")
	return r
}

// horner returns whichever of p and q it leaves with the polynomial in x.
func (m *neon) horner(x, p, q, firstCoefficient, terms int) int {
	m.constantIn(p, firstCoefficient)
	for term := 1; term < terms; term++ {
		m.op("fmla", m.constantIn(q, firstCoefficient+term), p, x)
		p, q = q, p
	}
	return p
}

func (m *neon) unaries() {
	for _, simple := range [][2]string{{"sqrt", "fsqrt"}, {"floor", "frintm"}, {"ceil", "frintp"}} {
		m.handler(simple[0], func() { m.each(func(a int) { m.op(simple[1], a, a) }) })
	}
	m.handler("square", func() { m.each(func(a int) { m.op("fmul", a, a, a) }) })
	for _, name := range []string{"shiftLeft", "shiftRight"} {
		m.handler(name, func() {
			if m.emit("MOVWU instruction_count(R1), R7"); name == "shiftRight" {
				m.emit("NEG R7, R7")
			}
			m.emit("VDUP R7, V%d.%s", free, shapes[m.size])
			m.each(func(a int) { m.op("ushl", a, a, free) })
		})
	}
	m.handler("spillSlot", func() {
		m.inRoom("R7")
		m.store(0, neonVectors, "R7")
	})
	m.handler("patchSlot", m.patch)
	m.handler("polynomial", m.polynomial)
	m.handler("exp", m.exp)
	m.handler("logTimesSlot", m.logTimes)
	m.handler("inverseThreeQuarters", m.inverseThreeQuarters)
	if m.size == 4 {
		m.handler("oddSpline", m.oddSpline)
	}
}

func (m *neon) patch() {
	m.inRoom("R7")
	m.load(free, neonVectors)
	for i := 1; i < neonVectors; i++ {
		m.op("orr", free, free, free+i)
	}
	m.emit("VMOV V%d.D[0], R7; VMOV V%[1]d.D[1], R8; ORR R8, R7; CBZ R7, 2(PC); B ·escape<>(SB)", free)
}

func (m *neon) polynomial() {
	const group = 4
	const x, next = free, free + group
	for first := 0; first < neonVectors; first += group {
		again := "term" + string(rune('A'+first))
		m.inRoom("R7")
		m.emit("MOVWU instruction_count(R1), R9; SUB $1, R9")
		for i := range group {
			m.move(x+i, first+i)
			m.splat(first+i, "R7")
		}
		m.label(again)
		m.emit("ADD $%d, R7", m.size)
		for i := range group {
			m.splat(next+i, "R7")
			m.op("fmla", next+i, first+i, x+i)
			m.move(first+i, next+i)
		}
		m.emit("SUBS $1, R9; BNE %s", again)
	}
}

// exp moves an argument that is too low to where its exponent field is 0.
func (m *neon) exp() {
	const n, p, q, low, high, log2E, ln2High, ln2Low, maxExponent, bias = 16, 17, 18, 19, 20, 21, 22, 23, 24, 25
	m.inRoom("R7")
	for i := range expCoefficients {
		m.constantIn(low+i, i)
	}
	m.each(func(x int) {
		m.op("fcmgt", n, low, x)
		m.op("and", n, n, ln2High)
		m.op("fmax", x, x, low)
		m.op("fmin", x, x, high)
		m.op("fsub", x, x, n)
		m.op("fmul", n, x, log2E)
		m.op("frintn", n, n)
		m.op("fmls", x, n, ln2High)
		m.op("fmls", x, n, ln2Low)
		power := m.horner(x, p, q, expCoefficients, expTerms(m.size))
		m.op("fmin", x, n, maxExponent)
		m.op("fsub", n, n, x)
		m.op("fadd", x, x, bias)
		m.shift("VSHL", fractionBits(m.size), x, x)
		m.op("fmul", x, x, power)
		m.op("fmla", x, x, n)
	})
}

func (m *neon) logTimes() {
	const e, f, s, z, p, q, high, t, zero = 16, 17, 18, 19, 20, 21, 22, 23, 24
	m.inRoom("R9")
	m.emit("MOVWU instruction_count(R1), R7; ADD R2, R7")
	m.op("eor", zero, zero, zero)
	m.each(func(a int) {
		m.splitExponent(a, e, f, s)
		m.op("fsub", f, f, m.constant(logOne))
		m.op("fadd", s, f, m.constant(logTwo))
		m.op("fdiv", s, f, s)
		m.op("fmul", z, s, s)
		series := m.horner(z, p, q, logCoefficients, logTerms(m.size))
		low := p + q - series
		m.move(t, f)
		m.op("fmls", t, series, z)
		m.op("fmul", low, e, m.constant(logLn2Low))
		m.op("fmls", low, t, s)
		m.op("fmul", e, e, m.constant(logLn2High))
		m.op("fadd", high, e, f)
		m.op("fsub", z, e, high)
		m.op("fadd", z, z, f)
		m.op("fadd", low, low, z)
		// Where a is not positive and finite, high is its logarithm and low is 0.
		infinity := m.constant(logInfinity)
		m.op("fcmeq", t, a, zero)
		m.op("and", t, t, infinity)
		m.op("fsub", t, a, t)
		m.op("fcmgt", z, zero, a)
		m.op("orr", t, t, z)
		m.op("fcmgt", z, a, zero)
		m.op("fcmgt", s, infinity, a)
		m.op("and", z, z, s)
		m.op("bif", high, t, z)
		m.op("and", low, low, z)
		m.emit("FMOVQ.P 16(R9), F%d", t)
		m.op("fmul", a, low, t)
		m.op("fmla", a, high, t)
	})
}

func (m *neon) splitExponent(a, e, fraction, tiny int) {
	m.op("fcmgt", tiny, m.constant(logLeastNormal), a)
	m.op("fmul", fraction, a, m.constant(logLift))
	m.op("bif", fraction, a, tiny)
	m.op("add", fraction, fraction, m.constant(logCarry))
	m.shift("VUSHR", fractionBits(m.size), e, fraction)
	m.op("and", fraction, fraction, m.constant(logFraction))
	m.op("add", fraction, fraction, m.constant(logRootHalf))
	m.op("orr", e, e, m.constant(logWhole))
	m.op("fsub", e, e, m.constant(logWholePlusBias))
	m.op("and", tiny, tiny, m.constant(logLiftExponent))
	m.op("fsub", e, e, tiny)
}

func (m *neon) inverseThreeQuarters() {
	const t, one, lowest = free, free + 1, free + 2
	m.inRoom("R7")
	m.constantIn(one, 0)
	m.constantIn(lowest, 3)
	m.each(func(a int) {
		m.op("fcmeq", t, a, lowest)
		m.shift("VSHL", 8*m.size-1, t, t)
		m.op("eor", a, a, t)
		m.op("fsqrt", a, a)
		m.op("fsqrt", t, a)
		m.op("fmul", a, a, t)
		m.op("fdiv", a, one, a)
	})
}

// oddSpline looks coefficients up by their bytes.
func (m *neon) oddSpline() {
	const terms, pieces = 8, 8
	const t, piece, row, scale, limit, sign, everyByte, byteNumbers = 16, 17, 20, 22, 23, 24, 25, 26
	m.inRoom("R7")
	for i := range 3 {
		m.constantIn(scale+i, terms*pieces+i)
	}
	m.splatBits(everyByte, 0x04040404)
	m.splatBits(byteNumbers, 0x03020100)
	m.each(func(a int) {
		sum, next := 18, 19
		m.op("bic", t, a, sign)
		m.op("fmul", t, t, scale)
		m.op("fmin", t, t, limit)
		m.op("fcvtzs", piece, t)
		m.op("scvtf", sum, piece)
		m.op("fsub", t, t, sum)
		m.op("mul", piece, piece, everyByte)
		m.op("add", piece, piece, byteNumbers)
		m.emit("MOVD R7, R8")
		for term := range terms {
			if m.emit("VLD1.P 32(R8), %s; VTBL V%d.B16, %[1]s, V%[3]d.B16", list(row, 2), piece, next); term > 0 {
				m.op("fmla", next, sum, t)
			}
			sum, next = next, sum
		}
		m.op("bif", a, sum, sign)
	})
}
