package depthwise

import (
	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/cuda/stencil"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

func proposeBandedWeights(t gpu.Target, c *ir.Conv, n banded, tiling planeTiling) ([]backend.Choice, error) {
	most, err := maxParts(c)
	if err != nil {
		return nil, err
	}
	k := bandedWeights{n, stencil.VectorWidth(c.Y, 4)}
	cycles := float64(k.warps()*warpRows)*n.rowCycles() + n.patch().copyCycles() + k.gradient().copyCycles() + 40*float64(k.warps())
	parts, seconds := tiling.spreadOver(t.Limits(), c, 1, min(k.blocks(), t.Limits().SharedBytes/k.sharedBytes()), most, cycles)
	return []backend.Choice{withTotal(t, c, "", seconds, parts, &gpu.Program[bandedWeightsParams]{
		Kernel: k, Grid: gpu.Grid{c.Groups, parts}, Params: bandedWeightsParams{planeTiling: tiling, Gradient: planeOf(&c.Y, [2]int{})},
		Bind: func(p *bandedWeightsParams, f *backend.Frame) error {
			p.Source.Pointer, p.Gradient.Pointer = gpu.PointerOf(f.Pointer(&c.X)), gpu.PointerOf(f.Pointer(&c.Y))
			p.Partials = gpu.PointerOf(f.Workspace)
			return nil
		},
	})}, nil
}

type bandedWeightsParams struct {
	planeTiling
	Gradient plane
	Partials gpu.Pointer
}

const (
	warpRows     = 2 // of the filter
	bandedStages = 4
	// productPitch is odd, so that a diagonal's entries lie in different banks.
	productPitch = side + 1
)

// bandedWeights gives each warp some rows r of the filter, and sums the products
// G[i][j] = Σ over h of X[h+r][i]·DY[h][j]. Tap s is the sum of G's diagonal i − j = s + Shift.
type bandedWeights struct {
	banded
	GradientRun int
}

func (bandedWeights) Name() string { return "depthwise_banded_weights" }

func (k bandedWeights) warps() int { return max(kernel.CeilDiv(k.Rows, warpRows), 2) }

// blocks leaves a thread 128 registers.
func (k bandedWeights) blocks() int { return 16 / k.warps() }

func (k bandedWeights) gradient() box { return box{side * k.High, side * k.Wide, k.GradientRun} }

func (k bandedWeights) stageBytes() int { return k.patch().bytes() + k.gradient().bytes() }

func (k bandedWeights) productBytes() int { return 4 * side * k.span() * productPitch }

// sharedBytes holds the ring of tiles, and afterwards the products.
func (k bandedWeights) sharedBytes() int {
	return max(bandedStages*k.stageBytes(), k.warps()*k.productBytes())
}

func (k bandedWeights) Generate(b *ptx.Builder, p *bandedWeightsParams) {
	b.Threads, b.MinBlocks = k.warps()*kernel.WarpSize, k.blocks()
	ring, warp := b.AllocShared(k.sharedBytes(), ir.VectorBytes), b.Warp()
	items, step := b.Param(&p.Items), b.Blocks(1)
	stage := func(turn ptx.Value) ptx.Value { return turn.Rem(bandedStages).MulAdd(k.stageBytes(), ring) }
	fetch := func(turn ptx.Value) {
		item := turn.MulAdd(step, b.Block(1))
		b.If(item.Lt(items), func() {
			at := k.locate(&p.planeTiling, item)
			k.patch().copy(&p.Source, at, stage(turn), b.Thread(), b.Threads)
			k.gradient().copy(&p.Gradient, at, stage(turn).Add(k.patch().bytes()), b.Thread(), b.Threads)
		})
		b.CommitCopies()
	}
	var sums [warpRows][]ptx.Value
	for i := range sums {
		sums[i] = b.Vars(8*k.span(), ptx.F32, 0)
	}
	b.WaitForPriorGrids()
	b.For(b.Int(0), bandedStages-1, 1, fetch)
	turn := b.Var(ptx.S32, 0)
	b.For(b.Block(1), items, step, func(ptx.Value) {
		b.WaitCopies(bandedStages - 2)
		b.Sync() // this tile is whole, and the last one's stage is free
		fetch(turn.Add(bandedStages - 1))
		k.multiply(sums, stage(turn), warp)
		turn.Set(turn.Add(1))
	})
	b.WaitCopies(0)
	b.Sync() // the ring is free
	for i := range sums {
		k.store(p, sums[i], warp.MulAdd(k.productBytes(), ring), warp.MulAdd(warpRows, i))
	}
}

// multiply adds to each row's sums, which are [square of the span][half of DY's square].
func (k bandedWeights) multiply(sums [warpRows][]ptx.Value, patch, warp ptx.Value) {
	b, pitch, gradientPitch := patch.Builder(), k.patch().pitch(), k.gradient().pitch()
	lane := b.Lane()
	gradients := ptx.Shared(lane.Rem(side).MulAdd(gradientPitch, lane.Div(side).MulAdd(ir.VectorBytes, patch))).Plus(k.patch().bytes())
	own := lane.Div(side).MulAdd(8, lane.Rem(8)).MulAdd(pitch, lane.And(8).MulAdd(2, patch))
	for high := range k.High {
		dy := make([][]ptx.Value, k.Wide)
		for wide := range dy {
			dy[wide] = gradients.Plus(high*side*gradientPitch+2*side*wide).LoadMatrices(4, true)
		}
		for i := range sums {
			rows := ptx.Shared(warp.MulAdd(warpRows, i).Min(k.Rows-1).MulAdd(pitch, own))
			for square := range k.Wide + k.span() - 1 {
				x := rows.Plus(high*side*pitch+2*side*square).LoadMatrices(4, true)
				for block := range 2 * k.Wide {
					if ahead := square - block/2; ahead >= 0 && ahead < k.span() {
						b.MMA(k.factor(), sums[i][4*(2*ahead+block%2):][:4], x, dy[block/2][2*(block%2):][:2])
					}
				}
			}
		}
	}
}

// store adds up the diagonals of one row's products, a lane for each tap.
func (k bandedWeights) store(p *bandedWeightsParams, sums []ptx.Value, products, row ptx.Value) {
	b := row.Builder()
	own := ptx.Shared(b.Lane().Div(4).MulAdd(productPitch, b.Lane().Rem(4).Mul(2)).MulAdd(4, products))
	for n, sum := range sums {
		i, j := n/8*side+n/2%2*8, n/4%2*8+n%2
		own.Plus(4 * (i*productPitch + j)).Store(sum)
	}
	b.SyncWarp() // the products are written
	b.If(b.Lane().Lt(k.Columns).And(row.Lt(k.Rows)), func() {
		diagonal, total := ptx.Shared(b.Lane().Add(k.Shift).MulAdd(4*productPitch, products)), b.Const(ptx.F32, 0)
		for j := range side {
			total = diagonal.Plus(4 * j * (productPitch + 1)).Load(ptx.F32).Add(total)
		}
		tap := row.MulAdd(k.Columns, b.Lane())
		if k.Flip {
			tap = b.Int(k.Rows*k.Columns - 1).Sub(tap)
		}
		index := b.Block(1).MulAdd(k.Rows*k.Columns, tap).MulAdd(b.Blocks(0), b.Block(0))
		ptx.Global(kernel.Advance(b.Param(&p.Partials), index, ir.F32)).Store(total)
	})
	b.SyncWarp() // and read
}
