// Package reduction expresses the named reductions, such as means and norms, as
// the four that the IR has.
package reduction

import (
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
)

// Kind is a named reduction.
type Kind uint8

// The reductions.
const (
	Sum            Kind = iota // Σ x
	Product                    // Π x
	Min                        // min x
	Max                        // max x
	AbsMax                     // max |x|, and 0 over no values
	Mean                       // Σ x / n
	Norm1                      // Σ |x|
	Norm2                      // √Σ x²
	ProductNonZero             // Π x over x ≠ 0
)

// HasIndices reports whether the kind picks one element, whose position ir.Reduce can store.
func (k Kind) HasIndices() bool { return k == Min || k == Max || k == AbsMax }

// Of returns the reduction of in over the axes where out has size 1. The
// caller may then set its Indices and SkipNaN.
func (k Kind) Of(out, in ir.Tensor) *ir.Reduce {
	var b expr.Builder
	r := &ir.Reduce{Formula: ir.Formula{In: []ir.Tensor{in}}, Out: out}
	x := b.Input(0)
	term := x
	switch k {
	case Sum:
	case Product:
		r.By = ir.Product
	case Min:
		r.By = ir.Min
	case Max:
		r.By = ir.Max
	case AbsMax:
		r.By, term = ir.Max, x.Apply(expr.Abs)
		if in.Count() == 0 {
			r.Finish = b.Program(x.ReLU())
		}
	case Mean:
		r.Scalars = []ir.Scalar{ir.Fixed(float64(in.Count() / max(out.Count(), 1)))}
		r.Finish = b.Program(x.Div(b.Scalar(0)))
	case Norm1:
		term = x.Apply(expr.Abs)
	case Norm2:
		term, r.Finish = x.Mul(x), b.Program(x.Apply(expr.Sqrt))
	case ProductNonZero:
		r.By, term = ir.Product, x.Select(x, b.Const(1))
	}
	r.Program = b.Program(term)
	return r
}

// Steps returns the operations that compute r, which came from Of. Only a Norm2 whose squares can leave the range of the arithmetic needs more than r.
func (k Kind) Steps(r *ir.Reduce, temp func(ir.Desc) ir.Tensor) []ir.Op {
	if in := r.In[0]; k == Norm2 && (in.Type == ir.F64 || (in.Type == ir.F32 || in.Type == ir.BF16) && r.Compute() != ir.F64) {
		return safeNorm2(r.Out, in, temp)
	}
	return []ir.Op{r}
}

// safeNorm2 sums F32 in F64. The other types take two passes: the first finds the greatest
// magnitude, and picks a power of two that brings it near 1, as in Blue's algorithm.
func safeNorm2(out, in ir.Tensor, temp func(ir.Desc) ir.Tensor) []ir.Op {
	if in.Type == ir.F32 {
		wide := temp(out.As(ir.F64))
		return []ir.Op{Norm2.Of(wide, in), ir.Copy(out, wide)}
	}
	compute, large, shrink := in.Type.Compute(), 0x1p40, 0x1p-88
	if compute == ir.F64 {
		large, shrink = 0x1p450, 0x1p-600
	}
	greatest, scales, norms := temp(out.As(compute)), temp(out.As(compute)), temp(out.As(compute))

	choose := ir.NewMapBuilder(out.Desc)
	g := choose.Read(greatest)
	choose.Write(scales, g.Const(large).Apply(expr.Less, g).Select(g.Const(shrink), g.Apply(expr.Less, g.Const(1/large)).Select(g.Const(1/shrink), g.Const(1))))

	sum := ir.NewMapBuilder(in.Desc)
	scaled := sum.Read(in).Mul(sum.Read(scales))
	root := sum.Reduce(ir.Sum, norms, scaled.Mul(scaled))
	root.Finish = Norm2.Of(norms, in).Finish

	unscale := ir.NewMapBuilder(out.Desc)
	unscale.Write(out, unscale.Read(norms).Div(unscale.Read(scales)))
	return []ir.Op{AbsMax.Of(greatest, in), choose.Map(), root, unscale.Map()}
}
