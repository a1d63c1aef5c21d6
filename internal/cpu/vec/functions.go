package vec

import (
	"math"
	"sync"

	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
)

// expand writes a function in terms of vector instructions, if it can be.
func (g *graph) expand(op expr.Op, a, b value) (value, bool) {
	switch {
	case op == expr.Exp:
		return a.exp(), true
	case op == expr.Sigmoid:
		return a.by(opSubFrom, 0).exp().by(opAdd, 1).by(opDivInto, 1), true
	case op == expr.Expm1:
		return g.expm1(a), true
	case op == expr.Log:
		return g.log(a), true
	case op == expr.Log1p:
		return g.log1p(a), true
	case op == expr.Tanh:
		return g.tanh(a), true
	case op == expr.Erf && g.compute == ir.F32:
		return a.withTable(opOddSpline, erfSpline()), true
	case op == expr.Pow && b == g.constant(2):
		return a.with(opMul, a), true
	}
	return value{}, false
}

// pick returns the number for the compute type.
func pick[T any](g *graph, single, double T) T {
	if g.compute == ir.F32 {
		return single
	}
	return double
}

func series(terms int, coefficient func(i int) float64) []float64 {
	c := make([]float64, terms)
	for i := range c {
		c[i] = coefficient(i)
	}
	return c
}

// ln2 splits ln 2 so that the high part's product with an exponent is exact.
func (g *graph) ln2() (high, low float64) {
	const single, double = 0x1.62ep-1, 0x1.62e42feep-1
	return pick(g, single, double), pick(g, math.Ln2-single, math.Ln2-double)
}

func (v value) exp() value { return v.withTable(opExp, v.g.expConstants()) }

// expConstants is what the assembly reads: the least argument with a normal
// result, one that overflows, 1/ln 2, ln 2, the greatest exponent, the sum that
// turns an exponent into its field, and exp's polynomial on ±ln 2 / 2.
func (g *graph) expConstants() []float64 {
	high, low := g.ln2()
	if g.compute == ir.F64 {
		taylor := series(14, func(i int) float64 { return 1 / math.Gamma(float64(i+1)) })
		return append([]float64{-708.3964185322641, 710, math.Log2E, high, low, 1023, 1<<52 + 1023}, highestFirst(taylor)...)
	}
	rest := interpolate(5, -0.35, 0.3499, func(r float64) float64 { return (math.Expm1(r) - r) / (r * r) })
	return append([]float64{-87.33654, 89, math.Log2E, high, low, 127, 1<<23 + 127}, highestFirst(append([]float64{1, 1}, rest...))...)
}

// expm1 is Taylor's series near 0, where exp(x) − 1 would cancel.
func (g *graph) expm1(x value) value {
	taylor := series(pick(g, 9, 17), func(i int) float64 { return 1 / math.Gamma(float64(i+2)) })
	return x.abs().by(opLess, 0.7).choose(x.polynomial(taylor).with(opMul, x), x.exp().by(opSub, 1))
}

// tanh is Taylor's series near 0, and ±(1 − 2/(exp 2|x| + 1)) elsewhere.
func (g *graph) tanh(x value) value {
	// tanh′ = 1 − tanh² gives each coefficient of x·P(x²) from the earlier ones.
	taylor := []float64{1}
	for n := 1; n < pick(g, 9, 19); n++ {
		square := 0.0
		for i := range n {
			square += taylor[i] * taylor[n-1-i]
		}
		taylor = append(taylor, -square/float64(2*n+1))
	}
	size := x.abs()
	far := size.by(opMul, 2).exp().by(opAdd, 1).by(opDivInto, 2).by(opSubFrom, 1).withSignOf(x)
	return size.by(opLess, 0.55).choose(x.with(opMul, x).polynomial(taylor).with(opMul, x), far)
}

// log splits x into 2ᵉ·(1+f) with 1+f between 1/√2 and √2. With s = f/(2+f),
// log(1+f) = 2 atanh s = f − s·(f − s²·(2/3 + 2s²/5 + …)).
func (g *graph) log(x value) value {
	const lift = 54 // makes subnormals normal
	fractionBits, bias := pick(g, 23, 52), pick(g, 127.0, 1023.0)
	whole := math.Ldexp(1, fractionBits) // its last bit counts 1
	tiny := x.by(opLess, math.Ldexp(1, 1-int(bias)))
	normal := tiny.by(opAnd, 1<<lift).by(opMax, 1).with(opMul, x)
	m := normal.with(opAnd, g.pattern(1<<fractionBits-1)).by(opOr, 1)
	halved := m.by(opGreater, math.Sqrt2).by(opAnd, 1)
	e := normal.unary(opExponent).by(opOr, whole).by(opSub, whole+bias).with(opAdd, halved).with(opSub, tiny.by(opAnd, lift))
	f := halved.by(opMul, -0.5).by(opAdd, 1).with(opMul, m).by(opSub, 1)
	s := f.by(opAdd, 2).with(opDivInto, f)
	atanh := series(pick(g, 5, 11), func(i int) float64 { return 2 * float64(min(i, 1)) / float64(2*i+1) })
	logM := s.with(opMul, s).polynomial(atanh).with(opSub, f).with(opMul, s).with(opAdd, f)
	ln2High, ln2Low := g.ln2()
	finite := e.by(opMul, ln2Low).with(opAdd, logM).with(opAdd, e.by(opMul, ln2High))
	// Outside (0, ∞): x + (−∞ at 0) is right for 0, ∞ and NaN, and a set mask is NaN.
	special := x.by(opEqual, 0).by(opAnd, math.Inf(-1)).with(opAdd, x).with(opOr, x.by(opLess, 0))
	return positiveAndFinite(x).choose(finite, special)
}

func positiveAndFinite(x value) value {
	return x.by(opGreater, 0).with(opAnd, x.by(opLess, math.Inf(1)))
}

// log1p is log(u) for u = 1+x as rounded, plus the first-order effect of that rounding.
func (g *graph) log1p(x value) value {
	u := x.by(opAdd, 1)
	correction := u.by(opSub, 1).with(opSubFrom, x).with(opDiv, u)
	return g.log(u).with(opAdd, correction.with(opAnd, positiveAndFinite(u)))
}

// erfSpline is erf in float32 as opOddSpline takes it: 8 pieces up to 4, past which it rounds to 1.
var erfSpline = sync.OnceValue(func() []float64 {
	const pieces, terms, scale = 8, 8, 2
	table := make([]float64, terms*pieces)
	for piece := range pieces {
		// Each piece starts from its first value, so the first keeps its relative accuracy at 0.
		f := func(t float64) float64 { return math.Erf((float64(piece) + t) / scale) }
		slope := interpolate(terms-1, 0, 1, func(t float64) float64 { return (f(t) - f(0)) / t })
		for i, c := range highestFirst(append([]float64{f(0)}, slope...)) {
			table[i*pieces+piece] = c
		}
	}
	return append(table, scale, pieces*(1-0x1p-24), math.Copysign(0, -1))
})

// interpolate returns the polynomial that meets f at the Chebyshev points of [start, end].
func interpolate(terms int, start, end float64, f func(float64) float64) []float64 {
	x := series(terms, func(i int) float64 {
		return start + (end-start)/2*(1-math.Cos(math.Pi*(float64(i)+0.5)/float64(terms)))
	})
	c := series(terms, func(i int) float64 { return f(x[i]) })
	// Newton's divided differences, then his form multiplied out.
	for order := 1; order < terms; order++ {
		for i := terms - 1; i >= order; i-- {
			c[i] = (c[i] - c[i-1]) / (x[i] - x[i-order])
		}
	}
	for k := terms - 2; k >= 0; k-- {
		for i := k; i < terms-1; i++ {
			c[i] -= x[k] * c[i+1]
		}
	}
	return c
}
