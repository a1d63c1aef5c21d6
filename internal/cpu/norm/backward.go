package norm

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/vec"
	"github.com/tenslet/tenslet/internal/cpu/workers"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
)

// backward computes a norm's gradients. Its first pass reduces each row to Σ g and Σ g·x̂, where x̂ is the normalised input.
//
// If the parameters are constant within a row (batch norm), g is dy, and the partials also add up to dbias and dscale.
// If there is a parameter for each position in a row (layer norm), g is dy·scale, and each task accumulates its own partial dbias and
// dscale. Either way those lie in the workspace as [partial][dbias, dscale][parameter], for a final column reduction.
type backward[T vec.Float] struct {
	sums[T]
	op *ir.NormBackward
	g  *geometry
	// parameterAxes index the parameters.
	parameterAxes        []int
	repeats              int  // consecutive rows that share a parameter
	byPosition           bool // the parameters vary along a row
	gradientPartials     int
	rowInputs, gradients *pass[T]
}

// dx = g·slope − ((x − centre)·xSlope + shift), where centre is the mean, slope = scale·invStd (invStd
// if byPosition), xSlope = invStd²·mean(dy·scale·x̂), and shift = invStd·mean(dy·scale), or 0 for RMS.
const (
	xSlope = coefficient3
	invStd = rowInput1
)

func proposeBackward[T vec.Float](pool *workers.Pool, op *ir.NormBackward) (backend.Choice, error) {
	switch {
	case op.X.Count() == 0:
		return backend.Choice{}, errEmpty
	case !op.InvStd.Present():
		return backend.Choice{}, errors.New("the statistics were not saved")
	}
	n := backward[T]{op: op, repeats: 1}
	if err := n.chooseGeometry(); err != nil {
		return backend.Choice{}, err
	}
	s := newTwoPass[T](n.g)
	if op.DScale.Present() || op.DBias.Present() {
		parameters := n.g.count(n.parameterAxes)
		if n.gradientPartials = n.g.rows() / n.repeats / parameters; n.byPosition {
			// A partial gradient is cleared, written and read again, so it must cover many rows.
			s.tasks = vec.SplitEvenly(s.tasks.Total, max(s.tasks.Size, 32/n.g.blocks.Size), 1)
			n.gradientPartials, s.termSums = s.tasks.Count(), true
		}
		s.reserved = n.gradientPartials * 2 * parameters * vec.TypeOf[T]().Size()
	}
	return s.choice(pool, op, func() (method[T], workers.Loop) {
		n := n
		n.compile()
		if n.gradientPartials == 0 {
			return &n, workers.Loop{}
		}
		tasks := vec.SplitEvenly(n.g.count(n.parameterAxes), max(vec.TaskElements/n.gradientPartials, 256), 64)
		task := func(f *backend.Frame, w *workers.Worker, i int) {
			first, count := tasks.Chunk(i)
			n.reduceGradients(f, w, first, count)
		}
		return &n, workers.For(tasks.Count(), task)
	}), nil
}

func (n *backward[T]) chooseGeometry() error {
	x, parameter := n.op.X.Desc, cmp.Or(n.op.Scale, n.op.DScale, n.op.DBias).Desc
	var varying, statistics ir.Axes
	for axis, size := range x.Shape() {
		if parameter.Dims[axis] > 1 {
			varying |= ir.AxesOf(axis)
		}
		if size > 1 {
			statistics |= n.op.Axes & ir.AxesOf(axis)
		}
	}
	if n.g = newGeometry(x, statistics, 0, minRowTerms); varying == statistics && n.g.rowsPerStat == 1 {
		n.byPosition, n.parameterAxes, n.g.splits.Size = true, n.g.termAxes, n.g.terms
		return nil
	}
	n.g = newGeometry(x, statistics, varying, minRowTerms)
	// The parameters' axes must be consecutive among the rows' axes. Rows that share a statistic may share a parameter too.
	rows := n.g.rowAxes
	for len(rows) > 0 && !varying.Has(rows[0]) {
		rows = rows[1:]
	}
	n.parameterAxes = rows
	if i := slices.IndexFunc(rows, func(axis int) bool { return !varying.Has(axis) }); i >= 0 {
		if variesWithin(parameter, rows[i:]) {
			return fmt.Errorf("parameters of shape %v repeat along an axis that lies between theirs in memory", parameter.Shape())
		}
		n.parameterAxes = rows[:i]
	}
	n.repeats = n.g.count(rows[len(n.parameterAxes):])
	if n.g.rowsPerStat%n.repeats != 0 {
		return fmt.Errorf("parameters of shape %v repeat along a non-reduced axis that lies inside theirs in memory", parameter.Shape())
	}
	return nil
}

func (n *backward[T]) compile() {
	op, g := n.op, n.g
	rowInputs, gradients := newRowPass[T](g, g.rowAxes), newRowPass[T](g, n.parameterAxes)
	rowInputs.set(centre, rowInputs.tensorOr(op.Mean, 0))
	rowInputs.set(invStd, rowInputs.tensor(op.InvStd))
	if n.byPosition {
		rowInputs.set(scale, rowInputs.b.Const(1))
	} else {
		rowInputs.set(scale, rowInputs.tensorOr(op.Scale, 1))
	}
	gradients.store(op.DBias, gradients.vector(coefficient0))
	gradients.store(op.DScale, gradients.vector(coefficient1))
	n.rowInputs, n.gradients = rowInputs.compile(), gradients.compile()
}

func (n *backward[T]) read(p *pass[T]) (centred, dy, g expr.Value) {
	if centred, dy = p.sum(n.op.X, n.op.Addend), p.tensor(n.op.DY); !n.op.RMS {
		centred = centred.Sub(p.vector(centre))
	}
	if n.byPosition && n.op.Scale.Present() {
		return centred, dy, dy.Mul(p.tensor(n.op.Scale))
	}
	return centred, dy, dy
}

func (n *backward[T]) EmitReduce(p *pass[T]) {
	centred, dy, g := n.read(p)
	xHat := centred.Mul(p.vector(invStd))
	if n.byPosition && n.op.DBias.Present() {
		p.reduce(firstByPosition, ir.Sum, dy)
	}
	if n.byPosition && n.op.DScale.Present() {
		p.reduce(secondByPosition, ir.Sum, dy.Mul(xHat))
	}
	p.reduce(firstSum, ir.Sum, g)
	p.reduce(secondSum, ir.Sum, g.Mul(xHat))
}

func (n *backward[T]) EmitOutput(p *pass[T]) {
	if n.op.DX.Present() {
		centred, _, g := n.read(p)
		p.stream(n.op, &n.op.DX, g.Mul(p.vector(slope)).Sub(centred.Mul(p.vector(xSlope)).Add(p.vector(shift))))
	}
}

func (n *backward[T]) Load(f *backend.Frame, m memory[T]) { n.rowInputs.run(f, &m) }

func (n *backward[T]) EmitFinish(p *pass[T]) bool {
	if n.gradientPartials > 0 && !n.byPosition {
		return false
	}
	r, sumG, sumGX := p.vector(invStd), p.vector(firstSum), p.vector(secondSum)
	scaled := p.vector(scale).Mul(r)
	perTerm := scaled.Mul(r.Const(1 / float64(n.g.terms)))
	if n.op.RMS {
		sumG = r.Const(0)
	}
	p.set(slope, scaled)
	p.set(xSlope, sumGX.Mul(perTerm).Mul(r))
	p.set(shift, sumG.Mul(perTerm))
	return true
}

func (n *backward[T]) Finish(f *backend.Frame, m memory[T], totals []partial) {
	scales, invStds, rowsPerStat := m.vector(scale), m.vector(invStd), n.g.rowsPerStat
	slopes, xSlopes, shifts := m.vector(slope), m.vector(xSlope), m.vector(shift)
	invCount := 1 / float64(rowsPerStat*n.g.terms)
	for first := 0; first < len(totals); first += rowsPerStat {
		var sumG, sumGX float64
		for i := first; i < first+rowsPerStat; i++ {
			sumG, sumGX = sumG+float64(scales[i])*totals[i].first, sumGX+float64(scales[i])*totals[i].second
		}
		if n.op.RMS {
			sumG = 0
		}
		r := float64(invStds[first])
		for i := first; i < first+rowsPerStat; i++ {
			slopes[i], xSlopes[i], shifts[i] = scales[i]*invStds[i], T(sumGX*invCount*r*r), T(sumG*invCount*r)
		}
	}
	if n.gradientPartials > 0 && !n.byPosition {
		n.saveGradientPartials(f, m.row, totals)
	}
}

func (n *backward[T]) allGradientPartials(f *backend.Frame) (all []T, parameters int) {
	parameters = n.g.count(n.parameterAxes)
	return unsafe.Slice((*T)(f.Workspace), n.gradientPartials*2*parameters), parameters
}

func (n *backward[T]) saveGradientPartials(f *backend.Frame, row int, totals []partial) {
	all, parameters := n.allGradientPartials(f)
	index, parameter := row/n.repeats/parameters, row/n.repeats%parameters
	for ; len(totals) > 0; totals = totals[n.repeats:] {
		total := mergeRows(n, totals[:n.repeats], n.g.terms)
		all[2*index*parameters+parameter], all[(2*index+1)*parameters+parameter] = T(total.first), T(total.second)
		if parameter++; parameter == parameters {
			index, parameter = index+1, 0
		}
	}
}

func (n *backward[T]) reduceGradients(f *backend.Frame, w *workers.Worker, first, count int) {
	all, parameters := n.allGradientPartials(f)
	m := memory[T]{span: span{row: first, rows: count}, stride: vec.Padded(count)}
	m.rowData = vec.Scratch[T](w, 2*m.stride)
	clear(m.rowData)
	for i, v := range [...]vector{coefficient0, coefficient1} {
		vec.ReduceColumns(ir.Sum, m.vector(v), all[i*parameters+first:], 2*parameters, n.gradientPartials)
	}
	n.gradients.run(f, &m)
}
