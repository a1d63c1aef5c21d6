package norm

import (
	"cmp"
	"fmt"
	"math"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/vec"
	"github.com/tenslet/tenslet/internal/cpu/workers"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
)

// forward's partial is a row's mean and sum of squared deviations (M2), as in Welford's algorithm. Within a chunk
// it sums shifted data, x − pivot, where the pivot is the mean of the first few terms, so nothing large cancels.
type forward[T vec.Float] struct {
	op *ir.Norm
	g  *geometry
	// byRow says that scale and bias are constant within a row, and are folded into its coefficients.
	byRow                         bool
	parameters, pivot, statistics *pass[T]
}

// The output is (x − centre)·slope + shift.
const (
	centre = coefficient0
	slope  = coefficient1
	shift  = coefficient2
	scale  = rowInput0
	// The statistics to be stored: one element for each statistic, not for each row.
	savedMean     = firstSum
	savedInvStd   = secondSum
	savedVariance = rowInput1
)

func proposeForward[T vec.Float](pool *workers.Pool, op *ir.Norm) (backend.Choice, error) {
	if op.X.Count() == 0 {
		return backend.Choice{}, errEmpty
	}
	const ownOperands = 7
	if len(op.In) > vec.MaxOperands-ownOperands {
		return backend.Choice{}, fmt.Errorf("the epilogue has %d inputs; the limit is %d", len(op.In), vec.MaxOperands-ownOperands)
	}
	g := newGeometry(op.X.Desc, op.Axes, 0, minRowTerms)
	return newTwoPass[T](g).choice(pool, op, func() (method[T], workers.Loop) {
		n := &forward[T]{op: op, g: g, byRow: !variesWithin(cmp.Or(op.Scale, op.Bias).Desc, g.termAxes)}
		n.compilePreparations()
		n.compileStatistics()
		return n, workers.Loop{}
	}), nil
}

func (n *forward[T]) compilePreparations() {
	op := n.op
	if n.pivot = newPass[T](n.g); !op.RMS {
		n.pivot.reduce(centre, ir.Sum, n.pivot.sum(op.X, op.Addend))
	}
	n.pivot.compile()
	p := newRowPass[T](n.g, n.g.rowAxes)
	if n.byRow {
		p.set(scale, p.tensorOr(op.Scale, 1))
		p.set(shift, p.tensorOr(op.Bias, 0))
	}
	n.parameters = p.compile()
}

func (n *forward[T]) compileStatistics() {
	p := newRowPass[T](n.g, n.g.keptAxes)
	n.saveStatistics(p, p.vector(savedMean), p.vector(savedInvStd), p.vector(savedVariance))
	n.statistics = p.compile()
}

func (n *forward[T]) saveStatistics(p *pass[T], mean, invStd, variance expr.Value) {
	op := n.op
	p.store(op.Mean, mean)
	p.store(op.InvStd, invStd)
	if op.NextMean.Present() {
		momentum := p.scalar(op.Momentum)
		blend := func(old ir.Tensor, batch expr.Value) expr.Value {
			return momentum.Const(1).Sub(momentum).Mul(p.tensor(old)).Add(momentum.Mul(batch))
		}
		p.store(op.NextMean, blend(op.RunningMean, mean))
		p.store(op.NextVariance, blend(op.RunningVariance, variance))
	}
}

func (n *forward[T]) EmitFinish(p *pass[T]) bool {
	first, terms := p.vector(firstSum), float64(n.g.terms)
	offset := first.Mul(first.Const(1 / terms))
	mean, squares := p.vector(centre).Add(offset), p.vector(secondSum).Sub(offset.Mul(first)).ReLU()
	invStd := first.Const(1).Div(squares.Mul(first.Const(1 / terms)).Add(p.scalar(n.op.Epsilon)).Apply(expr.Sqrt))
	n.saveStatistics(p, mean, invStd, squares.Mul(first.Const(1/max(terms-1, 1))))
	if p.set(centre, mean); n.byRow {
		invStd = invStd.Mul(p.tensorOr(n.op.Scale, 1))
		p.set(shift, p.tensorOr(n.op.Bias, 0))
	}
	p.set(slope, invStd)
	return true
}

func (n *forward[T]) EmitReduce(p *pass[T]) {
	d := p.sum(n.op.X, n.op.Addend)
	if !n.op.RMS {
		d = d.Sub(p.vector(centre))
		p.reduce(firstSum, ir.Sum, d)
	}
	p.reduce(secondSum, ir.Sum, d.Mul(d))
}

func (n *forward[T]) EmitOutput(p *pass[T]) {
	op := n.op
	y := p.sum(op.X, op.Addend)
	if !op.RMS {
		y = y.Sub(p.vector(centre))
	}
	if y = y.Mul(p.vector(slope)); !n.byRow && op.Scale.Present() {
		y = y.Mul(p.tensor(op.Scale))
	}
	switch {
	case op.Bias.Present() && n.byRow:
		y = y.Add(p.vector(shift))
	case op.Bias.Present():
		y = y.Add(p.tensor(op.Bias))
	}
	if !op.Program.Empty() {
		p.scalars = op.Scalars
		y = p.b.Inline(op.Program, func(leaf expr.Node) expr.Value {
			switch {
			case leaf.Op == expr.Scalar:
				return p.b.Scalar(leaf.Slot)
			case leaf.Op == expr.Index:
				return p.b.Index(leaf.Slot)
			case leaf.Slot == 0:
				return y
			}
			return p.tensor(op.In[leaf.Slot-1])
		})[0]
	}
	p.stream(op, &op.Y, y)
}

func (*forward[T]) Load(*backend.Frame, memory[T]) {}

func (n *forward[T]) Begin(f *backend.Frame, m memory[T]) {
	pivots := m.vector(centre)
	clear(pivots)
	clear(m.vector(firstSum))
	clear(m.vector(secondSum))
	few := m
	if few.terms = min(m.terms, shortRow); n.g.columnReduce {
		few.terms = min(m.terms, 4)
	}
	n.pivot.run(f, &few)
	perPivot := 1 / T(few.terms)
	for i := range pivots {
		pivots[i] *= perPivot
	}
}

func (n *forward[T]) End(m memory[T], into []partial) {
	pivots, first, second, perTerm := m.vector(centre), m.vector(firstSum), m.vector(secondSum), 1/float64(m.terms)
	for i := range into {
		offset := float64(first[i]) * perTerm
		into[i] = partial{float64(pivots[i]) + offset, max(float64(second[i])-offset*float64(first[i]), 0)}
	}
}

// Merge is the pairwise update of Chan, Golub and LeVeque.
func (*forward[T]) Merge(totals []partial, terms int, later []partial, laterTerms int) {
	fraction := float64(laterTerms) / float64(terms+laterTerms)
	weight := fraction * float64(terms)
	for i, total := range totals {
		delta := later[i].first - total.first
		totals[i] = partial{total.first + delta*fraction, total.second + later[i].second + delta*delta*weight}
	}
}

// mergeEqual merges rows that have equally many terms.
func (n *forward[T]) mergeEqual(rows []partial) (total partial) {
	for _, row := range rows {
		total.first, total.second = total.first+row.first, total.second+row.second
	}
	total.first /= float64(len(rows))
	var between float64
	for _, row := range rows {
		between += (row.first - total.first) * (row.first - total.first)
	}
	return partial{total.first, total.second + between*float64(n.g.terms)}
}

func (n *forward[T]) Finish(f *backend.Frame, m memory[T], totals []partial) {
	n.parameters.run(f, &m)
	centres, slopes, scales := m.vector(centre), m.vector(slope), m.vector(scale)
	means, invStds, variances := m.vector(savedMean), m.vector(savedInvStd), m.vector(savedVariance)
	rowsPerStat, epsilon := n.g.rowsPerStat, f.Scalar(n.op.Epsilon)
	count := float64(rowsPerStat * n.g.terms)
	invCount, perSample := 1/count, 1/max(count-1, 1)
	statistics := len(totals) / rowsPerStat
	for i := 0; rowsPerStat > 1 && i < statistics; i++ {
		totals[i] = n.mergeEqual(totals[i*rowsPerStat:][:rowsPerStat])
	}
	for i, total := range totals[:statistics] {
		means[i], invStds[i], variances[i] = T(total.first), T(1/math.Sqrt(total.second*invCount+epsilon)), T(total.second*perSample)
	}
	if rowsPerStat == 1 {
		copy(centres, means)
		copy(slopes, invStds)
	}
	for i := 0; rowsPerStat > 1 && i < statistics; i++ {
		vec.Fill(centres[i*rowsPerStat:][:rowsPerStat], means[i])
		vec.Fill(slopes[i*rowsPerStat:][:rowsPerStat], invStds[i])
	}
	for i := 0; n.byRow && i < len(slopes); i++ {
		slopes[i] *= scales[i]
	}
	m.row, m.rows = m.row/rowsPerStat, m.rows/rowsPerStat
	n.statistics.run(f, &m)
}
