package attention

import (
	"errors"
	"fmt"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// mmaTile is a configuration of the mma.sync mainloop. The zero value is four warps of 16 rows, which needs
// two blocks on an SM to overlap one's softmax with the other's GEMMs. With 99 KB there is often room for only one.
type mmaTile struct {
	warps int
	// rowTiles is how many tiles of 16 rows a warp has. With two, as in FlashAttention-2, each fragment of K and V feeds twice the MMAs.
	rowTiles                    int
	columns                     int
	oneStage, inRegisters, late bool
}

func (t mmaTile) String() string {
	return fmt.Sprintf("%dx%d,warps%d", t.rows(), t.columns, t.warps) + map[bool]string{true: ",stages1"}[t.oneStage] + map[bool]string{true: ",registers"}[t.inRegisters]
}

func (c config) mmaStages() int {
	if c.OneStage {
		return 1
	}
	return 2
}

var largerMMATiles = []mmaTile{{warps: 8, rowTiles: 1}, {warps: 4, rowTiles: 2}, {warps: 8, rowTiles: 2}}

func (t mmaTile) rows() int { return t.warps * t.rowTiles * warpRows }

// proposeLargerTiles returns a choice for each of largerMMATiles that fits, on a GPU without wgmma.
func proposeLargerTiles(t gpu.Target, op ir.Op) (choices []backend.Choice) {
	if t.Limits().Arch.Has(ptx.WarpgroupMMA) {
		return nil
	}
	for _, tile := range largerMMATiles {
		if more, err := proposeTiled(t, ptx.Ampere, tile, op); err == nil {
			more[0].Config = tile.String()
			choices = append(choices, more[0])
		}
	}
	return choices
}

// useMMATile sets BlockM for the mma.sync mainloop, or says why the launch's tile does not suit it.
func (l *launch) useMMATile() error {
	if l.tile == (mmaTile{}) || l.Pass == rowSumPass {
		l.BlockM = ptx.WGMMARows
		return nil
	}
	l.BlockM, l.TwoRowTiles = l.tile.rows(), l.tile.rowTiles == 2
	l.OneStage, l.InRegisters, l.Late = l.tile.oneStage, l.tile.inRegisters, l.tile.late
	switch {
	case l.rows() <= l.BlockM/2:
		return fmt.Errorf("%d rows do not need a tile of %d", l.rows(), l.BlockM)
	case l.OneStage && (l.Pass != forward || l.Prefetch):
		return errors.New("one stage is for a forward pass with cp.async")
	case l.TwoRowTiles && (l.DBias.Type != 0 || l.AmaxDS || l.modifies() || l.Dropout != noDropout || l.DropoutMask.Type != 0):
		return fmt.Errorf("only plain attention has the registers for %d rows in a warp", 2*warpRows)
	}
	return nil
}

func (c config) rowTiles() int {
	if c.TwoRowTiles {
		return 2
	}
	return 1
}

func (c config) mmaWarps() int { return c.BlockM / warpRows / c.rowTiles() }

// mmaRate is the FLOP/s of the mma.sync mainloop. Only the first fraction was measured, on an H200 with two blocks to an SM.
func (c config) mmaRate(limits *gpu.Limits) float64 {
	const measured, withTwoRowTiles, withOneWarpEach, narrow = 0.38, 0.5, 0.75, 0.93
	rate := limits.MMASyncRate(measured)
	if limits.Arch.Has(ptx.WarpgroupMMA) {
		return rate
	}
	if c.TwoRowTiles {
		rate = limits.MMASyncRate(withTwoRowTiles)
	}
	if c.BlockN < 64 {
		rate *= narrow
	}
	// A scheduler with one warp leaves its tensor core idle during the softmax.
	if bytes := c.operandBytes(c.residents(), c.BlockM) + 2*c.operandBytes(2, c.BlockN); c.mmaWarps() == 4 && bytes > limits.SharedBytesEach(2) {
		rate *= withOneWarpEach
	}
	return rate
}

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
