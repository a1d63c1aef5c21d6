package norm

import (
	"math"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/vec"
	"github.com/tenslet/tenslet/internal/cpu/workers"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
)

// softmax's partial is a row's maximum and Σ exp(x − maximum). Chunks are merged as in online softmax.
type softmax[T vec.Float] struct {
	op *ir.Softmax
	g  *geometry
	// caches says that one chunk is a whole row, so that its exponentials are final and are kept for the output pass.
	caches              bool
	rowMax, normalisers *pass[T]
}

const (
	rowMax     = coefficient0
	normaliser = coefficient1 // 1/Σ, or log Σ
)

func proposeSoftmax[T vec.Float](pool *workers.Pool, op *ir.Softmax) (backend.Choice, error) {
	g := newGeometry(op.X.Desc, op.Axes, 0, minRowTerms)
	s := newTwoPass[T](g)
	coalesces := g.columnReduce && g.slabRows < vec.ShortLoop // which the padded rows of exponentials would prevent
	s.caches = !op.Log && !coalesces && g.rowsPerStat == 1 && g.terms <= g.chunk && g.splits.Count() == 1
	s.beginReadsAll = true
	return s.choice(pool, op, func() (method[T], workers.Loop) {
		maxima, normalisers := newPass[T](g), newRowPass[T](g, g.rowAxes)
		maxima.reduce(rowMax, ir.Max, maxima.tensor(op.X))
		if g.abreast == 0 {
			vec.SetPrefetch(maxima.in)
		}
		m := &softmax[T]{op, g, s.caches, maxima.compile(), normalisers}
		m.EmitFinish(normalisers)
		normalisers.compile()
		return m, workers.Loop{}
	}), nil
}

func (s *softmax[T]) EmitFinish(p *pass[T]) bool {
	if total := p.vector(firstSum); s.op.Log {
		p.set(normaliser, total.Apply(expr.Log))
	} else {
		p.set(normaliser, total.Const(1).Div(total))
	}
	return true
}

func (s *softmax[T]) shifted(p *pass[T]) expr.Value { return p.tensor(s.op.X).Sub(p.vector(rowMax)) }

func (s *softmax[T]) EmitReduce(p *pass[T]) {
	exponential := s.shifted(p).Apply(expr.Exp)
	if p.reduce(firstSum, ir.Sum, exponential); s.caches {
		p.set(byElement, exponential)
	}
}

func (s *softmax[T]) EmitOutput(p *pass[T]) {
	switch {
	case s.caches:
		p.stream(s.op, &s.op.Y, p.vector(byElement).Mul(p.vector(normaliser)))
	case s.op.Log:
		p.stream(s.op, &s.op.Y, s.shifted(p).Sub(p.vector(normaliser)))
	default:
		p.stream(s.op, &s.op.Y, s.shifted(p).Apply(expr.Exp).Mul(p.vector(normaliser)))
	}
}

func (*softmax[T]) Load(*backend.Frame, memory[T]) {}

func (s *softmax[T]) Begin(f *backend.Frame, m memory[T]) {
	// A finite initial maximum makes a chunk of only −Inf sum to 0, not NaN.
	lowest := -math.MaxFloat64
	if vec.TypeOf[T]() == ir.F32 {
		lowest = -math.MaxFloat32
	}
	vec.Fill(m.vector(rowMax), T(lowest))
	clear(m.vector(firstSum))
	s.rowMax.run(f, &m)
}

func (s *softmax[T]) End(m memory[T], into []partial) {
	maxima, sums := m.vector(rowMax), m.vector(firstSum)
	for i := 0; i < len(into) && !s.caches; i++ {
		into[i] = partial{float64(maxima[i]), float64(sums[i])}
	}
}

func (*softmax[T]) Merge(totals []partial, _ int, later []partial, _ int) {
	for i, higher := range totals {
		lower := later[i]
		if higher.first < lower.first {
			higher, lower = lower, higher
		}
		totals[i] = partial{higher.first, higher.second + lower.second*math.Exp(lower.first-higher.first)}
	}
}

func (s *softmax[T]) Finish(f *backend.Frame, m memory[T], totals []partial) {
	maxima, sums := m.vector(rowMax), m.vector(firstSum)
	if !s.caches {
		broadcastMerged(s, totals, s.g)
		for i, total := range totals {
			maxima[i], sums[i] = T(total.first), T(total.second)
		}
	}
	s.normalisers.run(f, &m)
}

// softmaxBackward's partial is a row's Σ dy·y, or Σ dy for log-softmax.
type softmaxBackward[T vec.Float] struct {
	sums[T]
	op *ir.SoftmaxBackward
	g  *geometry
}

func proposeSoftmaxBackward[T vec.Float](pool *workers.Pool, op *ir.SoftmaxBackward) (backend.Choice, error) {
	g := newGeometry(op.Y.Desc, op.Axes, 0, minRowTerms*2/3) // it has more to transpose, and less to do by row
	return newTwoPass[T](g).choice(pool, op, func() (method[T], workers.Loop) { return &softmaxBackward[T]{op: op, g: g}, workers.Loop{} }), nil
}

func (s *softmaxBackward[T]) EmitReduce(p *pass[T]) {
	term := p.tensor(s.op.DY)
	if !s.op.Log {
		term = term.Mul(p.tensor(s.op.Y))
	}
	p.reduce(firstSum, ir.Sum, term)
}

func (s *softmaxBackward[T]) EmitOutput(p *pass[T]) {
	y, dy, total := p.tensor(s.op.Y), p.tensor(s.op.DY), p.vector(coefficient0)
	if s.op.Log {
		p.stream(s.op, &s.op.DX, dy.Sub(y.Apply(expr.Exp).Mul(total)))
	} else {
		p.stream(s.op, &s.op.DX, y.Mul(dy.Sub(total)))
	}
}

func (*softmaxBackward[T]) EmitFinish(p *pass[T]) bool {
	p.set(coefficient0, p.vector(firstSum))
	return true
}

func (*softmaxBackward[T]) Load(*backend.Frame, memory[T]) {}

func (s *softmaxBackward[T]) Finish(_ *backend.Frame, m memory[T], totals []partial) {
	broadcastMerged(s, totals, s.g)
	result := m.vector(coefficient0)
	for i, total := range totals {
		result[i] = T(total.first)
	}
}
