package kernel

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
)

func rowFormulaOf(op ir.Op) (rowFormula, error) {
	var f rowFormula
	switch op := op.(type) {
	case *ir.Norm:
		if op.Program.Uses(expr.Index) {
			return f, errors.New("its epilogue has no coordinates")
		}
		f = rowFormula{op.X, op.Axes, 1, func(s *rowSource) { s.norm(op) }}
	case *ir.NormBackward:
		if !op.InvStd.Present() || cmp.Or(op.DScale, op.DBias).Present() {
			return f, errors.New("it computes dx, from saved statistics")
		}
		f = rowFormula{op.X, op.Axes, 2, func(s *rowSource) { s.normBackward(op) }}
	case *ir.Softmax:
		f = rowFormula{op.X, op.Axes, 1, func(s *rowSource) { s.softmax(op) }}
	case *ir.SoftmaxBackward:
		f = rowFormula{op.Y, op.Axes, 2, func(s *rowSource) { s.softmaxBackward(op) }}
	default:
		return f, backend.ErrOtherOp
	}
	if f.shape.Count() == 0 {
		return f, errors.New("there are no elements")
	}
	return f, nil
}

// splitGradients leaves the parameters' gradients to reductions. They come first, since dx may overwrite their inputs.
func splitGradients(n *ir.NormBackward) ([]backend.Choice, error) {
	parameters, data := ir.Clone(n), ir.Clone(n)
	parameters.DX, data.DScale, data.DBias = ir.Tensor{}, ir.Tensor{}, ir.Tensor{}
	if ir.ComputeType(parameters) != ir.ComputeType(data) {
		return nil, errors.New("only some of the gradients are f64, in which all must be computed")
	}
	return []backend.Choice{{Config: "parameters-first", Expand: func(g *ir.Graph) { g.Add(parameters, data) }}}, nil
}

// reductions are a row's two, as formulas of an element's values u and v. The first gives r1, from which
// comes the centre that the second may use; by default that is r1, and once a row is reduced it takes r1's place.
// Both may use shift, a value of the row. merged is a split's share of r2, from its own1, own2 and ownCount.
type reductions struct {
	firstIsMaximum                       bool
	shift, first, centre, second, merged string
}

func (s *rowSource) defineReductions(r reductions) {
	s.constant("FIRST_IS_MAXIMUM", r.firstIsMaximum)
	s.line("#define FIRST(u, v) (%s)\n#define SECOND(u, v) (%s)", cmp.Or(r.first, "0"), cmp.Or(r.second, "0"))
	s.constant("SHIFT", cmp.Or(r.shift, "0"))
	s.constant("CENTRE", cmp.Or(r.centre, "r1"))
	s.constant("MERGED", cmp.Or(r.merged, "own2"))
}

// defineRow defines what is declared before a row's reductions, and after them.
func (s *rowSource) defineRow(before, after string, storeStatistics func()) {
	s.line("#define SET_ROW(index) ROW_OFFSETS(index) %s\n#define FINISH_ROW %s", before, after)
	s.macro("STORE_STATISTICS", storeStatistics)
}

// norm takes the mean, shifted by the row's first element so that a constant row's is exact, and then the
// squared deviations from it. Splits are merged as by Chan, Golub and LeVeque.
func (s *rowSource) norm(n *ir.Norm) {
	x, addend, scale, bias := s.access("X", n.X), s.access("ADDEND", n.Addend), s.access("SCALE", n.Scale), s.access("BIAS", n.Bias)
	s.defineLoad(x.get("")+" + "+addend.get("0"), "0", x, addend)
	shift := s.loadPerRow(n.X) + " + " + s.loadPerRow(n.Addend)
	s.line("#define SQUARE(x) ((x) * (x))")
	if n.RMS {
		s.defineReductions(reductions{second: "u * u"})
	} else {
		s.defineReductions(reductions{
			shift: shift, first: "u - shift", centre: "shift + r1 / count", second: "SQUARE(u - centre)", merged: "own2 + ownCount * SQUARE(own1 / ownCount - r1 / count)",
		})
	}
	finish := fmt.Sprintf("const real mean = r1, invStd = 1 / REAL(sqrt)(r2 / count + (real)%s);", s.scalar(n.Epsilon))
	s.defineRow("", finish, func() {
		s.storePerRow(n.Mean, "mean")
		s.storePerRow(n.InvStd, "invStd")
		if n.NextMean.Present() {
			s.line("const real momentum = %s;", s.scalar(n.Momentum))
			s.storePerRow(n.NextMean, "(1 - momentum) * "+s.loadPerRow(n.RunningMean)+" + momentum * mean")
			s.storePerRow(n.NextVariance, "(1 - momentum) * "+s.loadPerRow(n.RunningVariance)+" + momentum * (r2 / greatest(count - 1, 1))")
		}
	})
	inputs := []access{scale, bias}
	values := []string{fmt.Sprintf("((u[j] - mean) * invStd * %s + %s)", scale.get("1"), bias.get("0"))}
	for i, t := range n.In {
		in := s.access(fmt.Sprint("IN", i), t)
		inputs, values = append(inputs, in), append(values, in.get(""))
	}
	s.defineStore(n.Y, func() string { return s.epilogue(&n.Formula, values...) }, inputs...)
}

// normBackward keeps u and g of ir.NormBackward's formula.
func (s *rowSource) normBackward(n *ir.NormBackward) {
	x, addend, dy, scale := s.access("X", n.X), s.access("ADDEND", n.Addend), s.access("DY", n.DY), s.access("SCALE", n.Scale)
	s.defineLoad(fmt.Sprintf("(%s + %s - mean) * invStd", x.get(""), addend.get("0")), dy.get("")+" * "+scale.get("1"), x, addend, dy, scale)
	s.defineReductions(reductions{first: map[bool]string{false: "v"}[n.RMS], second: "u * v"})
	s.defineRow(fmt.Sprintf("const real mean = %s, invStd = %s;", s.loadPerRow(n.Mean), s.loadPerRow(n.InvStd)), "r1 /= count, r2 /= count;", func() {})
	s.defineStore(n.DX, func() string { return "invStd * (v[j] - r1 - u[j] * r2)" })
}

func (s *rowSource) softmax(op *ir.Softmax) {
	x := s.access("X", op.X)
	s.defineLoad(x.get(""), "0", x)
	// A split may be all −∞ in a row that is not.
	s.defineReductions(reductions{
		firstIsMaximum: true, first: "u", second: "u == (real)-INF ? 0 : REAL(exp)(u - centre)", merged: "own2 * REAL(exp)(own1 - r1)",
	})
	finish, value := "r2 = 1 / r2;", "REAL(exp)(u[j] - r1) * r2"
	if op.Log {
		finish, value = "r2 = REAL(log)(r2);", "u[j] - r1 - r2"
	}
	s.defineRow("", finish, func() {})
	s.defineStore(op.Y, func() string { return value })
}

func (s *rowSource) softmaxBackward(op *ir.SoftmaxBackward) {
	y, dy := s.access("Y", op.Y), s.access("DY", op.DY)
	s.defineLoad(y.get(""), dy.get(""), y, dy)
	term, value := "u * v", "u[j] * (v[j] - r2)"
	if op.Log {
		term, value = "v", "v[j] - REAL(exp)(u[j]) * r2"
	}
	s.defineReductions(reductions{second: term})
	s.defineRow("", "", func() {})
	s.defineStore(op.DX, func() string { return value })
}
