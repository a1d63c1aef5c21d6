package tenslet

import (
	"cmp"

	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/reduction"
)

// Reducer is a way to combine many numbers into one.
type Reducer uint8

// The reducers.
const (
	Sum            = Reducer(reduction.Sum)
	Product        = Reducer(reduction.Product)
	Min            = Reducer(reduction.Min)
	Max            = Reducer(reduction.Max)
	AbsMax         = Reducer(reduction.AbsMax) // max |x|
	Mean           = Reducer(reduction.Mean)
	L1             = Reducer(reduction.Norm1)          // Σ |x|
	L2             = Reducer(reduction.Norm2)          // √Σ x², even where x² would overflow or underflow
	ProductNonZero = Reducer(reduction.ProductNonZero) // the product of the x that are not 0
)

// Reduce describes a reduction, which gives the same bits on every run.
type Reduce struct {
	By Reducer
	// Axes are reduced to size 1; none means all.
	Axes []int
	// SkipNaN makes Min, Max and AbsMax ignore NaNs unless all values are NaN.
	// Otherwise the first NaN wins.
	SkipNaN bool
}

// Reduce returns the reduction of x, which keeps x's rank. Sums and products
// of integers are exact, as I64 or for U64 as U64; their means and Euclidean norms are F64.
func (g *Graph) Reduce(x Value, r Reduce) Value {
	out, _ := g.reduce(x, r, false)
	return out
}

// ReduceIndexed also returns, as I64, the first position of each Min, Max or
// AbsMax, counted in row-major order over the reduced axes.
func (g *Graph) ReduceIndexed(x Value, r Reduce) (values, indices Value) { return g.reduce(x, r, true) }

// Sum returns the sums of v over the given axes, or over all, keeping its rank.
func (v Value) Sum(axes ...int) Value { return v.g.Reduce(v, Reduce{By: Sum, Axes: axes}) }

// Mean returns the means of v over the given axes, or over all, keeping its rank.
func (v Value) Mean(axes ...int) Value { return v.g.Reduce(v, Reduce{By: Mean, Axes: axes}) }

// ConvBackwardBias returns the gradient of a bias along axis 1: the vector of
// dy's sums over all other axes.
func (g *Graph) ConvBackwardBias(dy Value) Value {
	if g.require("bias gradient", "dy", dy) && dy.tensor.Rank < 2 {
		return g.failf("bias gradient: dy has shape %v; it needs at least two dimensions", dy.Shape())
	}
	axes := []int{0}
	for axis := 2; axis < dy.tensor.Rank; axis++ {
		axes = append(axes, axis)
	}
	return g.Reduce(dy, Reduce{Axes: axes}).Reshape(dy.tensor.Dims[1])
}

func (g *Graph) reduce(x Value, r Reduce, indexed bool) (values, indices Value) {
	failed := Value{g: g}
	if !g.require("reduce", "x", x) {
		return failed, failed
	}
	kind, in := reduction.Kind(r.By), x.tensor
	if r.By > ProductNonZero {
		return g.failf("reduce: there is no reducer %d", r.By), failed
	}
	if (indexed || r.SkipNaN) && !kind.HasIndices() {
		return g.failf("reduce: indices and SkipNaN are for Min, Max and AbsMax only"), failed
	}
	axes, err := axisSet(r.Axes, in.Rank)
	if err != nil {
		return g.failf("reduce: %w", err), failed
	}
	shape := cmp.Or(axes, ir.AxesFrom(0, in.Rank)).Reduced(in.Desc).PackedLike(in.Desc)
	op := kind.Of(g.temp(shape.As(r.By.result(in.Type))), in)
	op.SkipNaN = r.SkipNaN
	if indexed {
		op.Indices = g.temp(shape.As(ir.I64))
	}
	if r.By.needsIntReduce(in.Desc, shape) {
		g.addIntReduce(op, r.By)
	} else {
		for _, step := range kind.Steps(op, g.temp) {
			g.add(step)
		}
	}
	return g.value(op.Out), g.value(op.Indices)
}

func (r Reducer) result(in ir.DType) ir.DType {
	switch {
	case in.IsFP8():
		return ir.F32
	case in.IsFloat() || r == Min || r == Max:
		return in
	case r == Mean || r == L2:
		return ir.F64
	case in == ir.U64:
		return in
	}
	return ir.I64
}

// Quantize returns x·scale rounded to t, usually an 8-bit float, and amax, the
// largest |x|, from which the next scale can be chosen. scale is a number or a
// tensor that broadcasts to x. To undo it, divide: Matmul(a, b).Div(scaleA.Mul(scaleB)).
func (g *Graph) Quantize(x, scale Value, t DType) (quantized, amax Value) {
	if !g.require("quantize", "x", x) {
		return Value{g: g}, Value{g: g}
	}
	computeType := x.converted(x.tensor.Type.Compute())
	return computeType.Mul(scale).Cast(t), g.Reduce(x, Reduce{By: AbsMax}).Reshape(1).converted(ir.F32)
}
