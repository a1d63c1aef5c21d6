package attention

import (
	"math"
	"slices"

	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ptx"
)

// rescaleThreshold is how far, in log₂, P may exceed 1 before the max that is subtracted
// is updated (conditional rescaling). So O is seldom rescaled after the first tile.
const rescaleThreshold = 8

// softmax is the online softmax state of a lane's two rows.
type softmax struct {
	*workTile
	softmaxScale
	// rowMax and rowSum cover only the lane's own columns, until the epilogue reduces them over the quad.
	rowMax, rowSum [2]ptx.Value
	// P = exp(S − staleMax), where staleMax is the row's max at the last rescale.
	// A score above rescaleAbove triggers the next. scaledMax is staleMax·scaleLog2.
	staleMax, rescaleAbove, scaledMax [2]ptx.Value
}

// softmaxScale says how QKᵀ becomes the argument of exp2. A positive scale does not
// change which score is the max, so it is folded into the multiplication by log₂e.
type softmaxScale struct {
	// scale is applied to QKᵀ first if scalesFirst, or where needsScale: it is then tiny, zero or negative.
	scale, needsScale ptx.Value
	// scaleLog2 then takes a score to log₂ units, and threshold is rescaleThreshold/scaleLog2.
	scaleLog2, threshold ptx.Value
}

func (g *generator) newSoftmaxScale() softmaxScale {
	u := softmaxScale{scale: g.scale(descaleQ, descaleK), scaleLog2: g.float(math.Log2E)}
	if !g.scalesFirst() {
		u.needsScale = u.scale.Gt(0x1p-100).Not()
		u.scaleLog2 = u.needsScale.Select(u.scaleLog2, u.scale.Mul(math.Log2E))
	}
	threshold := float64(rescaleThreshold)
	if g.isFP8() {
		threshold = fp8RescaleThreshold
	}
	u.threshold = kernel.Reciprocal(u.scaleLog2).Mul(threshold)
	return u
}

// remainingScale takes a score, as the softmax holds it, to S.
func (s *softmax) remainingScale() ptx.Value {
	if s.scalesFirst() {
		return s.float(1)
	}
	return s.needsScale.Select(s.float(1), s.scale)
}

func (t *workTile) newSoftmax(scale softmaxScale) *softmax {
	s := &softmax{workTile: t, softmaxScale: scale}
	for half := range 2 {
		s.rowMax[half], s.rescaleAbove[half] = t.b.Var(t.compute, t.negInf()), t.b.Var(t.compute, t.negInf())
		s.staleMax[half], s.scaledMax[half] = t.b.Var(t.compute, 0), t.b.Var(t.compute, 0)
		s.rowSum[half] = t.b.Var(t.compute, 0)
	}
	return s
}

// expDiff is exp(a − b), of two scores as the softmax holds them.
func (s *softmax) expDiff(a, b ptx.Value) ptx.Value {
	return s.exp2(a.Sub(b).Mul(s.scaleLog2))
}

// exponential is expDiff(score, staleMax), as one FMA and an exp2 if it can be.
func (s *softmax) exponential(score ptx.Value, half int) ptx.Value {
	if s.scalesFirst() {
		return s.expDiff(score, s.staleMax[half])
	}
	return s.exp2(score.MulAdd(s.scaleLog2, s.scaledMax[half].Unary("neg")))
}

func (s *softmax) quadMax(x ptx.Value) ptx.Value {
	x = x.Max(x.ShuffleXor(1))
	return x.Max(x.ShuffleXor(2))
}

// reduceRows reduces the lane's scores of each row into its running value, in two independent chains.
func reduceRows(running [2]ptx.Value, scores ptx.Accumulator, op func(a ptx.Value, b ptx.Operand) ptx.Value) {
	chains := [4]ptx.Value(scores)
	for i := len(chains); i < len(scores); i++ {
		chains[i%4] = op(chains[i%4], scores[i])
	}
	for half, v := range running {
		v.Set(op(v, op(chains[2*half], chains[2*half+1])))
	}
}

// updateMax scales, modifies and masks a tile of QKᵀ, and updates the row max. If that
// has grown past the threshold in any of the warp's rows, it rescales the accumulator.
func (s *softmax) updateMax(scores, acc ptx.Accumulator) {
	b := s.b
	if s.scalesFirst() {
		s.modify(scores, s.scale)
		b.If(s.needsMask(), func() { s.mask(scores, s.negInf()) })
	} else {
		b.If(s.needsMask().Or(s.needsScale), func() { s.scaleAndMask(scores) })
	}
	hasGrown := s.raiseMax(scores).Any()
	if s.takesTurns() { // ahead of the branch, above which ptxas cannot move the exponentials
		b.SyncNamed(s.turnBarrier(0), 2*ptx.WarpgroupSize) // the previous warpgroup's turn has ended
	}
	b.If(hasGrown, func() { s.rescale(scores, acc) })
}

func (s *softmax) scaleAndMask(scores ptx.Accumulator) {
	s.b.If(s.needsScale, func() { s.modify(scores, s.scale) })
	s.mask(scores, s.negInf())
}

// raiseMax updates the row max, and reports whether it has grown past the threshold in one of the lane's rows.
func (s *softmax) raiseMax(scores ptx.Accumulator) ptx.Value {
	reduceRows(s.rowMax, scores, ptx.Value.Max)
	return s.rowMax[0].Gt(s.rescaleAbove[0]).Or(s.rowMax[1].Gt(s.rescaleAbove[1]))
}

// exponentiate turns scores into the unnormalised P, and adds it to the row sums.
func (s *softmax) exponentiate(scores ptx.Accumulator) {
	for i, score := range scores {
		score.Set(s.exponential(score, ptx.RowHalf(i)))
	}
	reduceRows(s.rowSum, scores, ptx.Value.Add)
}

// computeP is exponentiate and dropout, and gives the A operand of PV.
func (s *softmax) computeP(scores ptx.Accumulator, kept keepMask) []ptx.Value {
	s.exponentiate(scores)
	s.drop(scores, kept)
	return s.toOperandA(scores)
}

// maxScaledMax is where the rounding error of scaledMax starts to matter.
const maxScaledMax = 1 << 8

// rescale makes staleMax the current row max, and multiplies rowSum and O by exp(old − new).
func (s *softmax) rescale(scores, acc ptx.Accumulator) {
	var correction, isHuge [2]ptx.Value
	for half := range 2 {
		rowMax := s.quadMax(s.rowMax[half])
		staleMax := rowMax.Eq(s.negInf()).Select(s.float(0), rowMax)
		correction[half] = s.expDiff(s.staleMax[half], staleMax).Min(1) // above 1 only the first time, when O and rowSum are 0
		s.rowSum[half].Set(s.rowSum[half].Mul(correction[half]))
		s.staleMax[half].Set(staleMax)
		s.rescaleAbove[half].Set(rowMax.Add(s.threshold))
		s.setScaledMax(half, staleMax.Mul(s.scaleLog2))
		isHuge[half] = s.scaledMax[half].Unary("abs").Gt(maxScaledMax)
	}
	s.mainloop.waitGEMMs(0)
	for i, o := range acc {
		o.Set(o.Mul(correction[ptx.RowHalf(i)]))
	}
	if s.scalesFirst() {
		return
	}
	// A huge max is subtracted here, exactly; rescaleAbove = −∞ brings every later iteration here too.
	s.b.If(isHuge[0].Or(isHuge[1]), func() {
		for i, score := range scores {
			score.Set(score.Sub(s.staleMax[ptx.RowHalf(i)]))
		}
		for half := range 2 {
			s.setScaledMax(half, s.float(0))
			s.rescaleAbove[half].Set(s.negInf())
		}
	})
}

// setScaledMax folds the scale of an FP8 P into the exponent.
func (s *softmax) setScaledMax(half int, x ptx.Value) {
	if s.isFP8() {
		x = x.Sub(fp8LogScale)
	}
	s.scaledMax[half].Set(x)
}

// epilogue stores O/rowSum, and the LSE and other statistics.
func (s *softmax) epilogue(acc ptx.Accumulator) {
	var scales [2]ptx.Value
	scale := s.p.Descales.times(s.keptScale(), descaleV)
	amaxP := s.b.Const(ptx.U32, 0)
	if s.isFP8() {
		scale = scale.Mul(1.0 / (1 << fp8LogScale))
	}
	for half := range scales {
		total := kernel.WarpReduce(4, kernel.Elementwise(expr.Add), s.rowSum[half])[0]
		if s.isFP8() {
			total = total.Mul(1.0 / (1 << fp8LogScale))
		}
		hasUnmasked := total.Ne(0).And(s.row(half).Lt(s.rowLimit))
		inverse := hasUnmasked.Select(kernel.Reciprocal(total), 0)
		scales[half] = inverse.Mul(scale)
		rowMax, staleMax := s.quadMax(s.rowMax[half]), s.staleMax[half]
		writes := s.row(half).Lt(s.b.Param(&s.p.Rows.Max)).And(s.quadLane().Or(s.firstOutputColumn(1)).Eq(0))
		statistics := [statisticCount]ptx.Value{
			statLSE:        hasUnmasked.Select(staleMax.MulAdd(s.remainingScale(), kernel.Apply(expr.Log, total)), s.negInf()),
			statMax:        hasUnmasked.Select(rowMax.Mul(s.remainingScale()), s.negInf()),
			statInverseSum: hasUnmasked.Select(s.expDiff(rowMax, staleMax).Mul(inverse), 0),
		}
		if s.Sinks != 0 {
			scales[half] = scales[half].Mul(s.addSink(&statistics, half))
		}
		storeStatistics(&s.p.Statistics, statistics, writes, s.batch, s.outputHead(), s.row(half))
		if s.isFP8() {
			amaxP = statistics[statInverseSum].As(ptx.U32).And(math.MaxInt32).Max(amaxP)
		}
	}
	if s.isFP8() {
		s.raiseAmax(1, amaxP)
		s.storeFP8(acc, scales)
		return
	}
	s.store(1, acc, scales)
}

// addSink adds a row's attention sink to its statistics, and returns the probability
// that is left for its keys. With split-KV, the first split has the sink.
func (s *softmax) addSink(statistics *[statisticCount]ptx.Value, half int) ptx.Value {
	exists := s.row(half).Lt(s.rowLimit)
	if s.SplitKV {
		exists = exists.And(s.b.Block(1).Eq(0))
	}
	sink := kernel.Load(ptx.Global(s.p.Sinks.at(s.batch, s.head, s.row(half))), s.Sinks, 1, s.compute, exists)[0]
	sink = exists.Select(sink, s.negInf())
	rowMax := statistics[statMax].Max(sink)
	offset := rowMax.Ne(s.negInf()).Select(rowMax, 0)
	inverseOr0 := func(x ptx.Value) ptx.Value { return x.Ne(0).Select(kernel.Reciprocal(x), 0) }
	own := inverseOr0(statistics[statInverseSum]).Mul(kernel.Apply(expr.Exp, statistics[statMax].Sub(offset)))
	total := own.Add(kernel.Apply(expr.Exp, sink.Sub(offset)))
	*statistics = [...]ptx.Value{statLSE: rowMax.Add(kernel.Apply(expr.Log, total)), statMax: rowMax, statInverseSum: inverseOr0(total)}
	return own.Mul(statistics[statInverseSum])
}

func storeStatistics(views *[statisticCount]view, values [statisticCount]ptx.Value, writes ptx.Value, index ...ptx.Value) {
	b := writes.Builder()
	for i, x := range values {
		at := ptx.Global(views[i].at(index...))
		b.When(writes.And(views[i].present(b)), func() { at.Store(x) })
	}
}

func (g *generator) forward() {
	if m, ok := g.mainloop.(*mmaMainloop); ok && g.TwoRowTiles {
		m.forwardTwoRowTiles()
		return
	}
	m, scale, rng := g.mainloop, g.newSoftmaxScale(), g.newDropoutRNG()
	scores := g.b.NewAccumulator(g.compute, g.BlockN)
	if g.takesTurns() { // the last warpgroup gives the first its turn
		g.b.If(g.warp.Ge(g.BlockM/warpRows-4), func() { g.b.ArriveNamed(g.turnBarrier(1), 2*ptx.WarpgroupSize) })
	}
	g.eachWorkTile(func(t *workTile) {
		s, acc := t.newSoftmax(scale), g.b.NewAccumulator(g.compute, g.HeadDims[1])
		m.waitResident(t)
		switch wgmma, ok := m.(*wgmmaMainloop); {
		case g.takesTurns():
			s.pingPongMainloop(wgmma, scores, acc)
		case ok:
			s.pipelinedMainloop(wgmma, rng, scores, acc)
		default:
			t.eachIteration(func() {
				m.waitStreamed(0, t, t.column)
				m.gemmQK(0, t, scores)
				s.updateMax(scores, acc)
				m.waitStreamed(1, t, t.column)
				m.gemmPV(1, t, acc, s.computeP(scores, rng.generate(t)))
			})
		}
		s.epilogue(acc)
	})
}

// pipelinedMainloop is FlashAttention-3's intra-warpgroup pipelining: QKᵀ of tile j is
// issued together with PV of tile j−1. While one warpgroup does its softmax, the others
// use the tensor cores; enforcing that order by ping-pong barriers gained nothing.
//
// Only the row max overlaps the warpgroup's own PV. The exponentials wait for it, so that ptxas
// can interleave them with their conversions: 4 to 20% faster on an H200 than not waiting.
func (s *softmax) pipelinedMainloop(m *wgmmaMainloop, rng dropoutRNG, scores, acc ptx.Accumulator) {
	b, t := s.b, s.workTile
	p := b.Vars(len(scores)*s.OperandTypes[0].Size()/4*s.parts(), ptx.U32, 0)
	pv, unpromoted := acc, ptx.Accumulator(nil)
	if s.isFP8() {
		unpromoted = b.NewAccumulator(ptx.F32, acc.N())
		pv = unpromoted
	}
	updateMax := func(pending int, acc ptx.Accumulator) keepMask {
		kept := rng.generate(t)
		m.waitGEMMs(pending)
		m.releaseStreamed(0)
		m.releaseResident(t.isLastIteration())
		s.updateMax(scores, acc)
		return kept
	}
	previousPV := func() {
		m.waitStreamed(1, t, t.column.Sub(t.BlockN))
		m.gemmPV(1, t, pv, p)
	}
	m.waitStreamed(0, t, t.column)
	m.gemmQK(0, t, scores)
	assign(p, s.computeP(scores, updateMax(0, nil)))
	b.While(t.advance, func() {
		m.waitStreamed(0, t, t.column)
		m.gemmQK(0, t, scores)
		previousPV()
		kept := updateMax(1, slices.Concat(acc, unpromoted))
		m.waitGEMMs(0)
		m.releaseStreamed(1)
		addTo(acc, unpromoted)
		assign(p, s.computeP(scores, kept))
	})
	previousPV()
	m.waitGEMMs(0)
	m.releaseStreamed(1)
	addTo(acc, unpromoted)
}
