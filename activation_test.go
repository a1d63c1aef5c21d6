package tenslet_test

import (
	"math"
	"testing"

	"github.com/tenslet/tenslet"
)

// Each is held to the formula in its documentation, which fixes the order of its parameters.
func TestActivations(t *testing.T) {
	f := newFixture(t)
	sigmoid := func(x float64) float64 { return 1 / (1 + math.Exp(-x)) }
	for name, c := range map[string]struct {
		tenslet.Activation
		formula func(x float64) float64
	}{
		"identity":   {tenslet.Activation{}, func(x float64) float64 { return x }},
		"ReLU":       {tenslet.ReLU(), func(x float64) float64 { return max(x, 0) }},
		"LeakyReLU":  {tenslet.LeakyReLU(0.25), func(x float64) float64 { return max(x, x/4) }},
		"Clamp":      {tenslet.Clamp(-1, 2), func(x float64) float64 { return min(max(x, -1), 2) }},
		"LeakyClamp": {tenslet.LeakyClamp(-1, 2, 0.5), func(x float64) float64 { return min(max(x, -1+(x+1)/2), 2) }},
		"ELU":        {tenslet.ELU(3), func(x float64) float64 { return max(x, 0) + 3*math.Expm1(min(x, 0)) }},
		"Sigmoid":    {tenslet.Sigmoid(), sigmoid},
		"Tanh":       {tenslet.Tanh(), math.Tanh},
		"ScaledTanh": {tenslet.ScaledTanh(0.5, 3), func(x float64) float64 { return 3 * math.Tanh(x/2) }},
		"Softplus":   {tenslet.Softplus(2), func(x float64) float64 { return math.Log1p(math.Exp(2*x)) / 2 }},
		"Swish":      {tenslet.Swish(2), func(x float64) float64 { return x * sigmoid(2*x) }},
		"GELU":       {tenslet.GELU(), func(x float64) float64 { return x * math.Erfc(-x/math.Sqrt2) / 2 }},
		"GELUTanh":   {tenslet.GELUTanh(), func(x float64) float64 { return x / 2 * (1 + math.Tanh(math.Sqrt(2/math.Pi)*(x+0.044715*x*x*x))) }},
		"Abs":        {tenslet.Abs(), math.Abs},
		"Power":      {tenslet.Power(1, 2, 3), func(x float64) float64 { return math.Pow(max(1+2*x, 0), 3) }},
	} {
		points := []float64{-2.5, -0.25, 0.75, 3}
		x, want := f.tensor(tenslet.NewDesc(tenslet.F64, len(points)), points...), []float64{}
		for _, point := range points {
			want = append(want, c.formula(point))
		}
		f.want(name, f.eval(func(g *tenslet.Graph) tenslet.Value { return g.Var(x).Activate(c.Activation) }), want...)
	}
}
