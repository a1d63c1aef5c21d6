package opgraph

import (
	"cmp"
	"math"

	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/reduction"
)

// Statistics are a softmax's saved statistics for each row x: Max, Sum = Σ exp(x − Max), its
// inverse, and the log-sum-exp Stats = Max + ln Sum, which Log2 multiplies by log₂e.
type Statistics struct {
	Stats, Max, Sum, InverseSum *Tensor
	Log2                        bool
}

func (s Statistics) savedTensors() []*Tensor { return []*Tensor{s.Stats, s.Max, s.Sum, s.InverseSum} }

// write stores the statistics, given each row's maximum and sum.
func (s Statistics) write(f *formula, rowMax, sum expr.Value) {
	stats := rowMax.Add(sum.Apply(expr.Log))
	if s.Log2 {
		stats = stats.Mul(f.Const(math.Log2E))
	}
	for i, v := range []expr.Value{stats, rowMax, sum, inverseOr0(sum)} {
		f.write(s.savedTensors()[i], v)
	}
}

func inverseOr0(x expr.Value) expr.Value { return x.Select(x.Const(1).Div(x), x.Const(0)) }

// statisticsOf sets op's statistics outputs, and returns a function that converts them after op has been added.
func (s Statistics) statisticsOf(t *translator, op *ir.Attention) (finish func() error) {
	row, direct := op.StatisticsDesc(), s.Sum == nil && !s.Log2
	for _, tensor := range present(s.savedTensors()) {
		direct = direct && tensor.Type == row.Type
	}
	if direct {
		op.LogSumExp, op.Max, op.InverseSum = squeezeRows(t.write(s.Stats)), squeezeRows(t.write(s.Max)), squeezeRows(t.write(s.InverseSum))
		return func() error { return nil }
	}
	op.Max, op.InverseSum = t.Graph.Temp(row), t.Graph.Temp(row)
	return func() error {
		rowMax, inverse := op.Max.Insert(3, 1), op.InverseSum.Insert(3, 1)
		f := t.formula(rowMax.Desc)
		s.write(f, f.Read(rowMax), inverseOr0(f.Read(inverse)))
		return f.finish("attention's statistics")
	}
}

// Softmax normalises X's last axis. Sinks, broadcast over the rows, is an attention sink: an
// extra logit in each row's denominator that has no output in Y.
type Softmax struct {
	X, Y, Sinks *Tensor
	Statistics
}

func (s *Softmax) tensors() (in, out []*Tensor) {
	return []*Tensor{s.X, s.Sinks}, append(s.savedTensors(), s.Y)
}

func (s *Softmax) emit(t *translator) error {
	if err := need("softmax", []string{"x", "y"}, s.X, s.Y); err != nil {
		return err
	}
	x := t.read(s.X)
	last, saves := ir.AxesOf(max(x.Rank-1, 0)), cmp.Or(s.savedTensors()...) != nil
	if s.Sinks == nil {
		y, narrow := t.widenedResult(t.write(s.Y))
		t.Graph.Add(&ir.Softmax{X: x, Y: y, Axes: last})
		if narrow(); !saves {
			return nil
		}
	}
	row := last.Reduced(x.As(x.Type.Compute()))
	scoreMax, scoreSum := t.Graph.Temp(row), t.Graph.Temp(row)
	sink := func(f *formula) expr.Value {
		if s.Sinks == nil {
			return f.Const(math.Inf(-1))
		}
		return f.read("", s.Sinks)
	}
	rowMax := func(f *formula) expr.Value { return f.Read(scoreMax).Apply(expr.Max, sink(f)) }
	term := func(f *formula, v expr.Value) expr.Value {
		return v.Apply(expr.Equal, f.Const(math.Inf(-1))).Select(f.Const(0), v.Sub(rowMax(f)).Apply(expr.Exp))
	}
	sum := func(f *formula) expr.Value { return f.Read(scoreSum).Add(term(f, sink(f))) }
	terms, y, statistics := t.formula(x.Desc), t.formula(x.Desc), t.formula(row)
	t.Graph.Add(reduction.Max.Of(scoreMax, x), terms.Reduce(ir.Sum, scoreSum, term(terms, terms.Read(x))))
	if s.Sinks != nil {
		y.write(s.Y, term(y, y.Read(x)).Mul(inverseOr0(sum(y))))
		if err := y.finish("softmax"); err != nil || !saves {
			return err
		}
	}
	s.write(statistics, rowMax(statistics), sum(statistics))
	return statistics.finish("softmax")
}

// sinkGradient is y = −Σ exp(sinks − stats)·descale·rowsum(do∘o), over the rows within the lengths.
type sinkGradient struct {
	sinks, stats, o, do, lengths, y *Tensor
	descale                         Ratio
}

func (s *sinkGradient) tensors() (in, out []*Tensor) {
	return append(s.descale.tensors(), s.sinks, s.stats, s.o, s.do, s.lengths), []*Tensor{s.y}
}

func (s *sinkGradient) emit(t *translator) error {
	t.noteLengths(s.lengths, s.stats, s.o, s.do)
	delta, products := t.Graph.Temp(s.stats.As(s.o.Type.Compute()).Packed()), t.formula(s.o.Desc)
	t.Graph.Add(products.Reduce(ir.Sum, delta, products.read("o", s.o).Mul(products.read("do", s.do))))
	f := t.formula(delta.Desc)
	stats := f.read("the statistics", s.stats)
	term := f.scaled(f.read("the sinks", s.sinks).Sub(stats).Apply(expr.Exp).Mul(f.Read(delta)), s.descale).Apply(expr.Neg)
	counts := stats.Apply(expr.NotEqual, f.Const(math.Inf(-1)))
	if s.lengths != nil {
		counts = counts.Mul(f.Index(2).Apply(expr.Less, f.read("", s.lengths)))
	}
	t.Graph.Add(f.Reduce(ir.Sum, t.write(s.y), counts.Select(term, f.Const(0))))
	return cmp.Or(products.err, f.err)
}
