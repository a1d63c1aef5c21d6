package attention

import "github.com/tenslet/tenslet/internal/ptx"

// With two tiles of 16 rows in a warp, as in FlashAttention-2, each fragment of a streamed operand feeds twice the MMAs.

// rowTile is t as it is for one of a warp's tiles of rows.
func (t *workTile) rowTile(i int) *workTile {
	rows, own := *t, *t.generator
	own.warp, rows.generator = t.warp.MulAdd(t.rowTiles(), i), &own
	return &rows
}

// backwardTwoRowTiles is a work tile of backward for warps that each have the rows of two.
func (m *mmaMainloop) backwardTwoRowTiles(t *workTile, scale, dPScale ptx.Value) {
	var states []*gradient
	var p, dP []ptx.Accumulator
	var acc [2][]ptx.Accumulator
	for i := range m.rowTiles() {
		states = append(states, &gradient{workTile: t.rowTile(i), scale: scale, dPScale: dPScale})
		p, dP = append(p, m.b.NewAccumulator(m.compute, m.BlockN)), append(dP, m.b.NewAccumulator(m.compute, m.BlockN))
		for j, out := range m.Outputs {
			if acc[j] = append(acc[j], nil); out.Type != 0 {
				acc[j][i] = m.b.NewAccumulator(m.compute, m.HeadDims[j])
			}
		}
		if m.Pass == dQPass {
			states[i].loadRowStats()
		}
	}
	m.waitResident(t)
	t.eachIteration(func() {
		m.waitStreamed(0, t, t.column)
		if m.gemmQKTiles(0, p...); acc[0][0] != nil {
			m.gemmQKTiles(1, dP...)
		}
		for i, d := range states {
			d.exponentiate(p[i])
		}
		m.b.If(states[0].needsMask().Or(states[1].needsMask()), func() {
			for i, d := range states {
				d.mask(p[i], d.float(0))
			}
		})
		upper, lower := states[0].dSAndP(p[0], dP[0], nil), states[1].dSAndP(p[1], dP[1], nil)
		for j := 1; j >= 0; j-- { // P is ready before dS
			if upper[j] != nil {
				m.gemmPVTiles(j, acc[j], [][]ptx.Value{upper[j], lower[j]})
			}
		}
	})
	for i, d := range states {
		d.epilogue([2]ptx.Accumulator{acc[0][i], acc[1][i]})
	}
}

// forwardTwoRowTiles is forward for warps that each have the rows of two, and so two online softmaxes.
func (m *mmaMainloop) forwardTwoRowTiles() {
	g, scale := m.generator, m.newSoftmaxScale()
	scores := []ptx.Accumulator{g.b.NewAccumulator(g.compute, g.BlockN), g.b.NewAccumulator(g.compute, g.BlockN)}
	g.eachWorkTile(func(t *workTile) {
		var states []*softmax
		var acc []ptx.Accumulator
		for i := range scores {
			states, acc = append(states, t.rowTile(i).newSoftmax(scale)), append(acc, g.b.NewAccumulator(g.compute, g.HeadDims[1]))
		}
		m.waitResident(t)
		t.eachIteration(func() {
			m.waitStreamed(0, t, t.column)
			m.gemmQKTiles(0, scores...)
			// This is updateMax, with half the branches.
			upper, lower := states[0], states[1]
			g.b.If(upper.needsMask().Or(lower.needsMask()).Or(scale.needsScale), func() {
				upper.scaleAndMask(scores[0])
				lower.scaleAndMask(scores[1])
			})
			g.b.If(upper.raiseMax(scores[0]).Or(lower.raiseMax(scores[1])).Any(), func() {
				upper.rescale(scores[0], acc[0])
				lower.rescale(scores[1], acc[1])
			})
			m.waitStreamed(1, t, t.column)
			var p [][]ptx.Value
			for i, s := range states {
				p = append(p, s.computeP(scores[i], nil))
			}
			m.gemmPVTiles(1, acc, p)
		})
		for i, s := range states {
			s.epilogue(acc[i])
		}
	})
}
