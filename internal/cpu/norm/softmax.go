package norm

import (
	"math"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/vec"
	"github.com/tenslet/tenslet/internal/cpu/workers"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
)

// softmax summarises a cell by its peak and Σ exp(x − peak).
type softmax[T vec.Float] struct {
	g *geometry
	// keeps says that one chunk is all of a row, so that its peak, sum and exponentials are final.
	keeps                      bool
	peak, sum, factors, output *pass[T]
}

const (
	peak   = coefficient0
	factor = coefficient1 // 1/Σ, or log Σ
)

func proposeSoftmax[T vec.Float](pool *workers.Pool, op *ir.Softmax) (backend.Choice, error) {
	g := newGeometry(op.X.Desc, op.Axes, 0)
	s := newSweep[T](g)
	s.keeps = !op.Log && g.fan == 1 && g.terms <= g.chunk && g.parts.Count() == 1
	return s.choice(pool, op, func() (method[T], func(*backend.Frame)) {
		peaks, sum, output := newPass[T](g), newPass[T](g), newPass[T](g)
		peaks.fold(peak, ir.Max, peaks.tensor(op.X))
		shifted := func(p *pass[T]) expr.Value { return p.tensor(op.X).Sub(p.vector(peak)) }
		exponential := shifted(sum).Apply(expr.Exp)
		sum.fold(firstSum, ir.Sum, exponential)
		switch {
		case s.keeps:
			sum.set(byElement, exponential)
			output.stream(op, &op.Y, output.vector(byElement).Mul(output.vector(factor)))
		case op.Log:
			output.stream(op, &op.Y, shifted(output).Sub(output.vector(factor)))
		default:
			output.stream(op, &op.Y, shifted(output).Apply(expr.Exp).Mul(output.vector(factor)))
		}
		factors := newCellPass[T](g, g.cellAxes)
		if total := factors.vector(firstSum); op.Log {
			factors.set(factor, total.Apply(expr.Log))
		} else {
			factors.set(factor, total.Const(1).Div(total))
		}
		return &softmax[T]{g, s.keeps, peaks.fetching().compile(), sum.fetchingNextGroup(op.X).compile(), factors.compile(), output.compile()}, nil
	}), nil
}

func (*softmax[T]) load(*backend.Frame, memory[T]) {}

func (s *softmax[T]) gather(f *backend.Frame, m memory[T], into []summary) {
	// A finite peak makes a chunk of only −Inf sum to 0, not NaN.
	lowest := -math.MaxFloat64
	if vec.TypeOf[T]() == ir.F32 {
		lowest = -math.MaxFloat32
	}
	peaks, sums := m.vector(peak), m.vector(firstSum)
	vec.Fill(peaks, T(lowest))
	clear(sums)
	s.peak.run(f, &m)
	s.sum.run(f, &m)
	for i := 0; i < len(into) && !s.keeps; i++ {
		into[i] = summary{float64(peaks[i]), float64(sums[i])}
	}
}

func (*softmax[T]) merge(total summary, _ int, later summary, _ int) summary {
	if total.first < later.first {
		total, later = later, total
	}
	return summary{total.first, total.second + later.second*math.Exp(later.first-total.first)}
}

func (s *softmax[T]) finish(f *backend.Frame, m memory[T], totals []summary) {
	peaks, sums := m.vector(peak), m.vector(firstSum)
	if !s.keeps {
		share(s, totals, s.g)
		for i, total := range totals {
			peaks[i], sums[i] = T(total.first), T(total.second)
		}
	}
	s.factors.run(f, &m)
}

func (s *softmax[T]) apply(f *backend.Frame, m memory[T]) { s.output.run(f, &m) }

// softmaxBackward summarises a cell by Σ dy·y, or by Σ dy under a logarithm.
type softmaxBackward[T vec.Float] struct {
	sums[T]
	g      *geometry
	output *pass[T]
}

func proposeSoftmaxBackward[T vec.Float](pool *workers.Pool, op *ir.SoftmaxBackward) (backend.Choice, error) {
	g := newGeometry(op.Y.Desc, op.Axes, 0)
	return newSweep[T](g).choice(pool, op, func() (method[T], func(*backend.Frame)) {
		sum, output := newPass[T](g), newPass[T](g)
		y, dy, total := output.tensor(op.Y), output.tensor(op.DY), output.vector(coefficient0)
		if op.Log {
			sum.fold(firstSum, ir.Sum, sum.tensor(op.DY))
			output.stream(op, &op.DX, dy.Sub(y.Apply(expr.Exp).Mul(total)))
		} else {
			sum.fold(firstSum, ir.Sum, sum.tensor(op.DY).Mul(sum.tensor(op.Y)))
			output.stream(op, &op.DX, y.Mul(dy.Sub(total)))
		}
		return &softmaxBackward[T]{sums[T]{sum.fetching().compile()}, g, output.fetchingNextGroup(op.Y, op.DY).compile()}, nil
	}), nil
}

func (*softmaxBackward[T]) load(*backend.Frame, memory[T]) {}

func (s *softmaxBackward[T]) finish(_ *backend.Frame, m memory[T], totals []summary) {
	share(s, totals, s.g)
	result := m.vector(coefficient0)
	for i, total := range totals {
		result[i] = T(total.first)
	}
}

func (s *softmaxBackward[T]) apply(f *backend.Frame, m memory[T]) { s.output.run(f, &m) }
