package lower

import (
	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
)

// rowReducer adds row reductions to a graph. A row is the elements that differ only on axes.
type rowReducer struct {
	*ir.Graph
	shape ir.Desc // in the compute type
	axes  ir.Axes
	// order, if not nil, is that of the temporaries' axes in memory.
	order []int
}

func (r rowReducer) Temp(d ir.Desc) ir.Tensor {
	if r.order != nil {
		d = d.PackedIn(r.order)
	}
	return r.Graph.Temp(d)
}

// elementFunc builds the expression for one element.
type elementFunc func(*ir.MapBuilder) expr.Value

func (r rowReducer) perRow() ir.Tensor { return r.Temp(r.axes.Reduced(r.shape)) }

func (r rowReducer) reduce(by ir.Reducer, out ir.Tensor, f elementFunc) ir.Tensor {
	m := ir.NewMapBuilder(r.shape)
	op := m.Reduce(by, out, f(m))
	if r.Add(op); r.shape.Type == ir.F64 && op.Compute() != ir.F64 { // for the sake of an operand that f does not read
		op.Out = r.Temp(out.As(ir.F64).Packed())
		r.Add(ir.Copy(out, op.Out))
	}
	return out
}

func (r rowReducer) sum(f elementFunc) ir.Tensor { return r.reduce(ir.Sum, r.perRow(), f) }

// mean reads a row's sum as its mean.
func (r rowReducer) mean(m *ir.MapBuilder, sum ir.Tensor) expr.Value {
	return m.Read(sum).Mul(m.Scalar(ir.Fixed(1 / float64(r.axes.Count(r.shape)))))
}

// store adds the map that sets out to f.
func store(g *ir.Graph, out ir.Tensor, f elementFunc) ir.Tensor {
	m := ir.NewMapBuilder(out.Desc)
	m.Write(out, f(m))
	g.Add(m.Map())
	return out
}

func softmax(g *ir.Graph, s *ir.Softmax) {
	r := rowReducer{Graph: g, shape: s.X.As(ir.ComputeType(s)), axes: s.Axes}
	rowMax := r.reduce(ir.Max, r.perRow(), func(m *ir.MapBuilder) expr.Value { return m.Read(s.X) })
	shifted := func(m *ir.MapBuilder) expr.Value { return m.Read(s.X).Sub(m.Read(rowMax)) }
	sum := r.sum(func(m *ir.MapBuilder) expr.Value { return shifted(m).Apply(expr.Exp) })
	store(g, s.Y, func(m *ir.MapBuilder) expr.Value {
		if s.Log {
			return shifted(m).Sub(m.Read(sum).Apply(expr.Log))
		}
		return shifted(m).Apply(expr.Exp).Div(m.Read(sum))
	})
}

func softmaxBackward(g *ir.Graph, s *ir.SoftmaxBackward) {
	sum := rowReducer{Graph: g, shape: s.Y.As(ir.ComputeType(s)), axes: s.Axes}.sum(func(m *ir.MapBuilder) expr.Value {
		if s.Log {
			return m.Read(s.DY)
		}
		return m.Read(s.DY).Mul(m.Read(s.Y))
	})
	store(g, s.DX, func(m *ir.MapBuilder) expr.Value {
		if s.Log {
			return m.Read(s.DY).Sub(m.Read(s.Y).Apply(expr.Exp).Mul(m.Read(sum)))
		}
		return m.Read(s.Y).Mul(m.Read(s.DY).Sub(m.Read(sum)))
	})
}

// centred is x + addend − mean, without those that are absent.
func centred(m *ir.MapBuilder, x, addend, mean ir.Tensor) expr.Value {
	v := m.Read(x)
	if addend.Present() {
		v = v.Add(m.Read(addend))
	}
	if mean.Present() {
		v = v.Sub(m.Read(mean))
	}
	return v
}

// first is the first element of each row of t.
func (r rowReducer) first(t ir.Tensor) ir.Tensor {
	for axis := range t.Rank {
		if r.axes.Has(axis) {
			t = t.Slice(axis, 0, 1)
		}
	}
	return t
}

// statistics returns each row's mean, sum of squared deviations and inverse standard
// deviation, in two passes. It shifts by the row's first element, so a constant row has an exact mean.
func (r rowReducer) statistics(x, addend ir.Tensor, rms bool, epsilon ir.Scalar) (mean, squares, invStd ir.Tensor) {
	if !rms {
		shift := func(m *ir.MapBuilder) expr.Value { return centred(m, r.first(x), r.first(addend), ir.Tensor{}) }
		sum := r.sum(func(m *ir.MapBuilder) expr.Value { return centred(m, x, addend, ir.Tensor{}).Sub(shift(m)) })
		mean = store(r.Graph, r.perRow(), func(m *ir.MapBuilder) expr.Value { return shift(m).Add(r.mean(m, sum)) })
	}
	squares = r.sum(func(m *ir.MapBuilder) expr.Value {
		d := centred(m, x, addend, mean)
		return d.Mul(d)
	})
	invStd = store(r.Graph, r.perRow(), func(m *ir.MapBuilder) expr.Value {
		return m.Const(1).Div(r.mean(m, squares).Add(m.Scalar(epsilon)).Apply(expr.Sqrt))
	})
	return mean, squares, invStd
}

func norm(g *ir.Graph, n *ir.Norm) {
	if !n.Program.Empty() {
		split, _ := splitEpilogue(n)
		split[0].Expand(g)
		return
	}
	r := rowReducer{Graph: g, shape: n.X.As(ir.ComputeType(n)), axes: n.Axes}
	mean, squares, invStd := r.statistics(n.X, n.Addend, n.RMS, n.Epsilon)
	store(g, n.Y, func(m *ir.MapBuilder) expr.Value {
		return m.Affine(centred(m, n.X, n.Addend, mean).Mul(m.Read(invStd)), n.Scale, n.Bias)
	})
	m := ir.NewMapBuilder(invStd.Desc)
	m.Write(n.InvStd, m.Read(invStd))
	if !n.RMS {
		m.Write(n.Mean, m.Read(mean))
	}
	if n.NextMean.Present() {
		f, samples := m.Scalar(n.Momentum), ir.Fixed(float64(max(n.Axes.Count(r.shape)-1, 1)))
		blend := func(old ir.Tensor, batch expr.Value) expr.Value {
			return m.Const(1).Sub(f).Mul(m.Read(old)).Add(f.Mul(batch))
		}
		m.Write(n.NextMean, blend(n.RunningMean, m.Read(mean)))
		m.Write(n.NextVariance, blend(n.RunningVariance, m.Read(squares).Div(m.Scalar(samples))))
	}
	if saved := m.Map(); len(saved.Out) > 0 {
		g.Add(saved)
	}
}

// recomputeStatistics lets a device's own backward kernel run when nothing was saved.
func recomputeStatistics(n *ir.NormBackward) ([]backend.Choice, error) {
	if n.InvStd.Present() {
		return nil, backend.ErrOtherOp
	}
	return []backend.Choice{{Expand: func(g *ir.Graph) {
		shape := n.X.As(ir.ComputeType(n))
		saved := ir.Clone(n)
		saved.InvStd = g.Temp(n.Axes.Reduced(shape))
		if !n.RMS {
			saved.Mean = g.Temp(saved.InvStd.Desc)
		}
		g.Add(&ir.Norm{
			X: n.X, Addend: n.Addend, Y: g.Temp(n.X.PackedIn(n.X.Order())), Mean: saved.Mean, InvStd: saved.InvStd,
			Axes: n.Axes, RMS: n.RMS, Epsilon: n.Epsilon,
		}, saved)
	}}}, nil
}

func normBackward(g *ir.Graph, n *ir.NormBackward) {
	r := rowReducer{Graph: g, shape: n.X.As(ir.ComputeType(n)), axes: n.Axes}
	mean, invStd := n.Mean, n.InvStd
	if !invStd.Present() {
		mean, _, invStd = r.statistics(n.X, n.Addend, n.RMS, n.Epsilon)
	}
	xHat := func(m *ir.MapBuilder) expr.Value { return centred(m, n.X, n.Addend, mean).Mul(m.Read(invStd)) }
	scaled := func(m *ir.MapBuilder) expr.Value { return m.Affine(m.Read(n.DY), n.Scale, ir.Tensor{}) }
	if n.DScale.Present() {
		r.reduce(ir.Sum, n.DScale, func(m *ir.MapBuilder) expr.Value { return m.Read(n.DY).Mul(xHat(m)) })
	}
	if n.DBias.Present() {
		r.reduce(ir.Sum, n.DBias, func(m *ir.MapBuilder) expr.Value { return m.Read(n.DY) })
	}
	if !n.DX.Present() {
		return
	}
	dotSum := r.sum(func(m *ir.MapBuilder) expr.Value { return scaled(m).Mul(xHat(m)) })
	var gradSum ir.Tensor
	if !n.RMS {
		gradSum = r.sum(scaled)
	}
	store(g, n.DX, func(m *ir.MapBuilder) expr.Value {
		v := scaled(m)
		if !n.RMS {
			v = v.Sub(r.mean(m, gradSum))
		}
		return v.Sub(xHat(m).Mul(r.mean(m, dotSum))).Mul(m.Read(invStd))
	})
}
