package activation

import (
	"slices"

	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
)

// Function is a kind with its parameters α, β and γ. The zero value is the identity.
type Function struct {
	Kind       Kind
	Parameters [3]ir.Scalar
}

// Of returns the function of a kind with fixed parameters.
func Of(kind Kind, parameters ...float64) Function {
	f := Function{Kind: kind}
	for i, p := range parameters {
		f.Parameters[i] = ir.Fixed(p)
	}
	return f
}

// Forward returns the map y = f(x). The planner fuses it with its neighbours.
func (f Function) Forward(y, x ir.Tensor) *ir.Map {
	var b expr.Builder
	return f.mapOf(y, f.Kind.Apply(b.Input(0), parametersIn(&b)...), x)
}

// Backward returns the map dx = dy·f′(x).
func (f Function) Backward(dx, dy, x ir.Tensor) *ir.Map {
	var b expr.Builder
	return f.mapOf(dx, f.Kind.Gradient(b.Input(1), b.Input(0), parametersIn(&b)...), dy, x)
}

// BackwardFromOutput is Backward given y = f(x), or nil if the kind needs x.
func (f Function) BackwardFromOutput(dx, dy, y ir.Tensor) *ir.Map {
	var b expr.Builder
	gradient, ok := f.Kind.GradientFromOutput(b.Input(1), b.Input(0), parametersIn(&b)...)
	if !ok {
		return nil
	}
	return f.mapOf(dx, gradient, dy, y)
}

func parametersIn(b *expr.Builder) []expr.Value {
	return []expr.Value{b.Scalar(0), b.Scalar(1), b.Scalar(2)}
}

func (f Function) mapOf(out ir.Tensor, result expr.Value, in ...ir.Tensor) *ir.Map {
	scalars := slices.Clone(f.Parameters[:f.Kind.Parameters()])
	return &ir.Map{Formula: ir.Formula{Program: result.Builder().Program(result), In: in, Scalars: scalars}, Out: []ir.Tensor{out}}
}
