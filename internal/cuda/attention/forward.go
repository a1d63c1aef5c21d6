package attention

import (
	"math"

	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ptx"
)

// headroom is how far, as a power of two, exponentials may exceed 1 before a
// row's offset moves. So the sums are seldom rescaled after the first tile.
const headroom = 8

// softmax is the running state of a lane's two rows.
type softmax struct {
	*task
	scoreUnits
	// top and total cover only the lane's own columns.
	top, total [2]ptx.Value
	// offset is subtracted in the exponent. It moves when a score passes limit.
	offset, limit [2]ptx.Value
	// correction is what the sums are still to be multiplied by, where stale holds.
	correction [2]ptx.Value
	stale      ptx.Value
}

// scoreUnits says how products Q·K become exponents. A positive scale keeps
// their order, so it can be folded into the exponential's own multiplication.
type scoreUnits struct {
	// scale is applied first, where scalesFirst holds.
	scale, needsScale ptx.Value
	// toBinary takes what is then a score to a power of two, and reach is headroom in its units.
	toBinary, reach ptx.Value
}

func (g *generator) newScoreUnits() scoreUnits {
	u := scoreUnits{scale: g.scale(descaleQ, descaleK), toBinary: g.real(math.Log2E)}
	if !g.scalesFirst() {
		u.needsScale = u.scale.Gt(0x1p-100).Not()
		u.toBinary = u.needsScale.Select(u.toBinary, u.scale.Mul(math.Log2E))
	}
	u.reach = kernel.Reciprocal(u.toBinary).Mul(headroom)
	return u
}

func (t *task) newSoftmax(units scoreUnits) *softmax {
	s := &softmax{task: t, scoreUnits: units, stale: t.b.Var(ptx.Pred, 0)}
	for half := range 2 {
		s.top[half], s.limit[half] = t.b.Var(t.compute, t.hidden()), t.b.Var(t.compute, t.hidden())
		s.total[half], s.offset[half], s.correction[half] = t.b.Var(t.compute, 0), t.b.Var(t.compute, 0), t.b.Var(t.compute, 1)
	}
	return s
}

// offsetAt is the offset that makes a score's exponential 1.
func (s *softmax) offsetAt(score ptx.Value) ptx.Value {
	if !s.scalesFirst() {
		score = score.Mul(s.toBinary)
	}
	return score
}

func (s *softmax) exponential(score, offset ptx.Value) ptx.Value {
	if s.scalesFirst() {
		return s.exp2(score.Sub(offset).Mul(math.Log2E))
	}
	return s.exp2(score.MulAdd(s.toBinary, offset.Unary("neg")))
}

// ratio is how exponentials change when one offset gives way to another.
func (s *softmax) ratio(from, to ptx.Value) ptx.Value {
	if s.scalesFirst() {
		return s.exponential(from, to)
	}
	return s.exp2(from.Sub(to))
}

func (s *softmax) quadMax(x ptx.Value) ptx.Value {
	x = x.Max(x.ShuffleXor(1))
	return x.Max(x.ShuffleXor(2))
}

// foldRows combines each row's scores into its running value, in two chains.
func foldRows(running [2]ptx.Value, scores []ptx.Value, combine func(a ptx.Value, b ptx.Operand) ptx.Value) {
	chains := [4]ptx.Value(scores)
	for i := len(chains); i < len(scores); i++ {
		chains[i%4] = combine(chains[i%4], scores[i])
	}
	for half, v := range running {
		v.Set(combine(v, combine(chains[2*half], chains[2*half+1])))
	}
}

// exponentiate turns a step's products into unnormalised weights.
func (s *softmax) exponentiate(scores []ptx.Value, kept keepMask) {
	b := s.b
	if s.scalesFirst() {
		s.scaleAndBias(scores, s.scale)
		b.If(s.needsMask(), func() { s.mask(scores, s.hidden()) })
	} else {
		b.If(s.needsMask().Or(s.needsScale), func() {
			b.If(s.needsScale, func() { s.scaleAndBias(scores, s.scale) })
			s.mask(scores, s.hidden())
		})
	}
	foldRows(s.top, scores, ptx.Value.Max)
	s.stale.Set(s.top[0].Gt(s.limit[0]).Or(s.top[1].Gt(s.limit[1])).Any())
	b.If(s.stale, s.moveOffsets)
	for i, score := range scores {
		score.Set(s.exponential(score, s.offset[halfOf(i)]))
	}
	foldRows(s.total, scores, ptx.Value.Add)
	for i, score := range scores {
		score.Set(kept.apply(i, score))
	}
}

func (s *softmax) moveOffsets() {
	for half := range 2 {
		top := s.quadMax(s.top[half])
		offset := top.Eq(s.hidden()).Select(s.real(0), s.offsetAt(top))
		s.correction[half].Set(s.ratio(s.offset[half], offset).Min(1)) // more only from the first offset, when the sums are 0
		s.total[half].Set(s.total[half].Mul(s.correction[half]))
		s.offset[half].Set(offset)
		s.limit[half].Set(top.Add(s.reach))
	}
}

func (s *softmax) rescale(sums []ptx.Value) {
	s.b.If(s.stale, func() {
		s.engine.wait(0)
		for i, sum := range sums {
			sum.Set(sum.Mul(s.correction[halfOf(i)]))
		}
	})
}

// finish stores the output and the statistics.
func (s *softmax) finish(sums []ptx.Value) {
	var factors [2]ptx.Value
	scale := s.p.Descales.times(s.keptScale(), descaleV)
	for half := range factors {
		total := kernel.WarpReduce(4, kernel.Each(expr.Add), s.total[half])[0]
		seesAny := total.Ne(0).And(s.row(half).Lt(s.rowLimit))
		inverse := seesAny.Select(kernel.Reciprocal(total), 0)
		factors[half] = inverse.Mul(scale)
		top, offset := s.offsetAt(s.quadMax(s.top[half])), s.offset[half]
		toNatural := s.real(math.Ln2)
		if s.scalesFirst() {
			toNatural = s.real(1)
		}
		writes := s.row(half).Lt(s.b.Param(&s.p.Rows.Full)).And(s.quadLane().Or(s.firstSumColumn(1)).Eq(0))
		storeStatistics(&s.p.Statistics, [statisticCount]ptx.Value{
			logSumExp:  seesAny.Select(offset.MulAdd(toNatural, kernel.Apply(expr.Log, total)), s.hidden()),
			rowMax:     seesAny.Select(top.Mul(toNatural), s.hidden()),
			inverseSum: seesAny.Select(s.ratio(top, offset).Mul(inverse), 0),
		}, writes, s.sample, s.outputHead(), s.row(half))
	}
	s.store(1, sums, factors)
}

func storeStatistics(views *[statisticCount]view, values [statisticCount]ptx.Value, writes ptx.Value, index ...ptx.Value) {
	b := writes.Builder()
	for i, x := range values {
		at := ptx.Global(views[i].at(index...))
		b.When(writes.And(views[i].present(b)), func() { at.Store(x) })
	}
}

func (g *generator) forward() {
	e, units, dropper := g.engine, g.newScoreUnits(), g.newDropper()
	scores := g.b.Vars(g.Columns/2, g.compute, 0)
	g.eachTask(func(t *task) {
		s, sums := t.newSoftmax(units), g.b.Vars(g.Depths[1]/2, g.compute, 0)
		e.begin(t)
		if overlapping, ok := e.(*wgmmaEngine); ok {
			s.overlappedSteps(overlapping, dropper, scores, sums)
		} else {
			t.eachStep(func() {
				e.acquire(0, t, t.column)
				e.compare(0, t, scores)
				s.exponentiate(scores, dropper.draw(t))
				s.rescale(sums)
				e.combine(1, t, sums, e.weights(scores))
			})
		}
		s.finish(sums)
	})
}

// overlappedSteps keeps the tensor cores busy in two ways: a tile's
// exponentials are taken while the tile before is multiplied by V, and the warp
// groups take turns to start their products.
func (s *softmax) overlappedSteps(e *wgmmaEngine, dropper dropper, scores, sums []ptx.Value) {
	b, t := s.b, s.task
	weights := b.Vars(len(scores)/2, ptx.U32, 0)
	exponentiate := func(pending int) {
		kept := dropper.draw(t)
		e.wait(pending)
		e.release(0)
		e.finish(t.isLastStep())
		s.exponentiate(scores, kept)
	}
	combinePrevious := func() {
		e.acquire(1, t, t.column.Sub(t.Columns))
		e.combine(1, t, sums, weights)
	}
	e.acquire(0, t, t.column)
	e.compare(0, t, scores)
	exponentiate(0)
	assign(weights, e.weights(scores))
	b.While(t.advance, func() {
		e.acquire(0, t, t.column)
		e.awaitTurn()
		e.compare(0, t, scores)
		combinePrevious()
		e.passTurn()
		exponentiate(1)
		s.rescale(sums) // its branch keeps ptxas from moving the wait above the exponentials
		e.wait(0)
		e.release(1)
		assign(weights, e.weights(scores))
	})
	combinePrevious()
	e.wait(0)
	e.release(1)
}
