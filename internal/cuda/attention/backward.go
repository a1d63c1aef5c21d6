package attention

import (
	"math"
	"slices"

	"github.com/tenslet/tenslet/internal/ptx"
)

// gradient is the state of a work tile in a dQPass or a dKdVPass.
type gradient struct {
	*workTile
	// scale takes QKᵀ to S, times log₂e unless scalesFirst; dPScale takes dO·Vᵀ to dP.
	scale, dPScale ptx.Value
	// rowStats are the statistics of the lane's queries, if those are its rows.
	rowStats    [largeLSEStat][2]ptx.Value
	amax        [2]ptx.Value // bits of |dS|
	dBiasSums   [2]ptx.Value // sums of dS over a head's columns
	derivatives []ptx.Value  // of the score modifier, in this iteration
}

func (g *generator) backward() {
	b, rng := g.b, g.newDropoutRNG()
	scale, dPScale := g.scale(descaleQ, descaleK), g.p.Descales.times(g.keptScale(), descaleV, descaleDO)
	if !g.scalesFirst() {
		scale = scale.Mul(math.Log2E)
	}
	p, dP := b.NewAccumulator(g.compute, g.BlockN), b.NewAccumulator(g.compute, g.BlockN)
	compute := func(t *workTile) {
		d := &gradient{workTile: t, scale: scale, dPScale: dPScale, amax: [2]ptx.Value(b.Vars(2, ptx.U32, 0))}
		var acc [2]ptx.Accumulator
		for i, out := range g.Outputs {
			if out.Type != 0 {
				acc[i] = b.NewAccumulator(g.compute, g.HeadDims[i])
			}
		}
		if g.DBiasReduction.Columns {
			d.dBiasSums = [2]ptx.Value(b.Vars(2, g.compute, 0))
		}
		if g.Pass == dQPass {
			d.loadRowStats()
		}
		g.mainloop.waitResident(t)
		t.eachIteration(func() { d.iteration(p, dP, acc, rng) })
		d.epilogue(acc)
	}
	g.eachWorkTile(func(t *workTile) {
		if m, ok := g.mainloop.(*wgmmaMainloop); ok && g.IdleWarpgroup {
			hasRows := t.firstRow.Add(m.warpgroup().Mul(ptx.WGMMARows)).Lt(b.Param(&g.p.Rows.Max))
			b.IfElse(hasRows, func() { compute(t) }, func() { m.idle(t) })
		} else if m, ok := g.mainloop.(*mmaMainloop); ok && g.TwoRowTiles {
			m.backwardTwoRowTiles(t, scale, dPScale)
		} else {
			compute(t)
		}
	})
}

// idle takes a warpgroup with no rows through a work tile's barriers. With FusedDQ it still computes its share of dQ.
func (m *wgmmaMainloop) idle(t *workTile) {
	m.waitResident(t)
	t.eachIteration(func() {
		for i := range m.streamed {
			m.streamed[i].Wait() // so that the release counts for this phase
			m.b.SyncWarp()       // no lane still polls this phase, or the resident operands', when lane 0 releases it
			m.releaseStreamed(i)
		}
		if !m.FusedDQ {
			m.releaseResident(t.isLastIteration())
			return
		}
		m.storeDS(slices.Repeat([]ptx.Value{m.b.Const(ptx.U32, 0).InRegister()}, m.BlockN/4))
		dQ := m.b.NewAccumulator(ptx.F32, m.dQColumns())
		m.gemmDQ(dQ)
		m.waitGEMMs(0)
		m.releaseResident(t.isLastIteration())
		m.addDQ(t, dQ)
	})
}

func (d *gradient) loadRowStats() {
	for which := range d.usedStats() {
		for half := range 2 {
			d.rowStats[which][half] = statAt(&d.p.QueryStats, which, d.batch, d.head, d.row(half)).Load(d.compute)
		}
	}
}

// queryStats gives, for each of the lane's scores, a statistic of its query.
func (d *gradient) queryStats(which int) []ptx.Value {
	values := make([]ptx.Value, d.BlockN/2)
	if d.Pass != dKdVPass {
		for i := range values {
			values[i] = d.rowStats[which][ptx.RowHalf(i)]
		}
		return values
	}
	first := d.mainloop.columnStat(which, d.workTile)
	for i := 0; i < len(values); i += 4 {
		pair := first.Plus(ptx.ColumnOffset(i)*d.compute.Size()).LoadVector(d.compute, 2)
		copy(values[i:], append(pair, pair...))
	}
	return values
}

// iteration recomputes S and P for one tile, forms dP and dS, and accumulates the gradients.
func (d *gradient) iteration(p, dP ptx.Accumulator, acc [2]ptx.Accumulator, rng dropoutRNG) {
	m, t := d.mainloop, d.workTile
	m.waitStreamed(0, t, t.column)
	m.gemmQK(0, t, p)
	m.waitStreamed(1, t, t.column)
	pending := 0
	if acc[0] != nil {
		m.gemmQK(1, t, dP)
		pending = 1
	}
	kept := rng.generate(t)
	m.waitGEMMs(pending)
	d.recomputeP(p)
	m.waitGEMMs(0)
	if wgmma, ok := m.(*wgmmaMainloop); ok && d.FusedDQ {
		d.fusedGEMMs(wgmma, acc, d.dSAndP(p, dP, kept))
		return
	}
	m.releaseResident(t.isLastIteration())
	if acc[1] == nil {
		m.releaseStreamed(1)
	}
	for i, operandA := range d.dSAndP(p, dP, kept) {
		if operandA != nil {
			m.gemmPV(i, t, acc[i], operandA)
		}
	}
	m.waitGEMMs(0)
	m.releaseStreamed(0)
	if acc[1] != nil {
		m.releaseStreamed(1)
	}
}

// fusedGEMMs ends an iteration that also accumulates dQ. The dV GEMM gives the other
// warpgroup time to store its dS, and the dK GEMM runs while dQ is written out.
func (d *gradient) fusedGEMMs(m *wgmmaMainloop, acc [2]ptx.Accumulator, operandA [2][]ptx.Value) {
	m.storeDS(operandA[0])
	m.gemmPV(1, d.workTile, acc[1], operandA[1])
	m.waitGEMMs(0) // which frees P's registers for dQ
	m.releaseStreamed(1)
	dQ := d.b.NewAccumulator(ptx.F32, d.dQColumns())
	m.gemmDQ(dQ)
	m.gemmPV(0, d.workTile, acc[0], operandA[0])
	m.waitGEMMs(1)
	m.releaseResident(d.isLastIteration())
	m.addDQ(d.workTile, dQ)
	m.waitGEMMs(0)
	m.releaseStreamed(0)
}

// dSAndP gives the A operands of the gradients that are wanted: dS = P∘(dP − D), and P after dropout.
func (d *gradient) dSAndP(p, dP ptx.Accumulator, kept keepMask) (operandA [2][]ptx.Value) {
	if d.Outputs[0].Type != 0 {
		d.drop(dP, kept)
		for i, delta := range d.queryStats(deltaStat) {
			dP[i].Set(dP[i].MulAdd(d.dPScale, delta.Unary("neg")).Mul(p[i]))
		}
		d.recordDS(dP)
		for i, derivative := range d.derivatives {
			dP[i].Set(dP[i].Ne(0).Select(dP[i].Mul(derivative), 0))
		}
		operandA[0] = d.toOperandA(dP)
	}
	if d.Outputs[1].Type != 0 {
		d.drop(p, kept)
		operandA[1] = d.toOperandA(p)
	}
	return operandA
}

// recomputeP turns QKᵀ into P = exp(S − LSE).
func (d *gradient) recomputeP(p ptx.Accumulator) {
	d.exponentiate(p)
	// Coming last, the branch keeps ptxas from moving the next wait above the exponentials.
	d.b.If(d.needsMask(), func() { d.mask(p, d.float(0)) })
}

// exponentiate is recomputeP without the mask.
func (d *gradient) exponentiate(p ptx.Accumulator) {
	if d.scalesFirst() {
		d.derivatives = d.modify(p, d.scale)
	}
	var residual []ptx.Value
	if d.usedStats() > lseCorrectionStat {
		residual = d.queryStats(lseCorrectionStat)
	}
	for i, lse := range d.queryStats(lseStat) {
		switch {
		case residual != nil:
			p[i].Set(p[i].Sub(lse).MulAdd(math.Log2E, residual[i].Unary("neg")))
		case d.scalesFirst():
			p[i].Set(p[i].Sub(lse).Mul(math.Log2E))
		default:
			p[i].Set(p[i].MulAdd(d.scale, lse.Unary("neg")))
		}
	}
	for _, x := range p {
		x.Set(d.exp2(x))
	}
}

// recordDS adds a tile of dS to dBias and to its amax.
func (d *gradient) recordDS(dS ptx.Accumulator) {
	for i := 0; d.AmaxDS && i < len(dS); i++ {
		amax := d.amax[ptx.RowHalf(i)]
		amax.Set(amax.Max(dS[i].To(ptx.F32).As(ptx.U32).And(math.MaxInt32)))
	}
	if d.DBias.Type != 0 {
		d.accumulateDBias(dS)
	}
}

func (d *gradient) epilogue(acc [2]ptx.Accumulator) {
	if acc[0] != nil {
		other := map[pass]descale{dQPass: descaleK, dKdVPass: descaleQ}[d.Pass]
		scale := d.generator.scale(other)
		d.store(0, acc[0], [2]ptx.Value{scale, scale})
	}
	if acc[1] != nil {
		scale := d.p.Descales.times(d.keptScale(), descaleDO)
		d.store(1, acc[1], [2]ptx.Value{scale, scale})
	}
	for half := 0; d.AmaxDS && half < 2; half++ {
		// Non-negative floats, with NaN above them, are ordered as their bits are.
		bits := d.amax[half].As(ptx.F32).Mul(d.b.Param(&d.p.Scale32)).As(ptx.U32).And(math.MaxInt32)
		d.b.When(d.row(half).Lt(d.rowLimit), func() { ptx.Global(d.b.Param(&d.p.AmaxDS)).Reduce("max", bits) })
	}
}
