package depthwise

import (
	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

const narrowWeightsBlocks = 2

func proposeNarrowWeights(t gpu.Target, c *ir.Conv, n narrow, tile [2]int, seconds float64) ([]backend.Choice, error) {
	parts, err := maxParts(c)
	if err != nil {
		return nil, err
	}
	same := sweep{taps: 1, stride: 1, dilation: 1, spread: 1}
	params := narrowWeightsParams{tiling: tilingOf(&c.X, sweepsOf(c), tile), Gradient: patchOf(&c.Y, [2]sweep{same, same}, tile)}
	params.Gradient.Filled = int32(kernel.CeilDiv(tile[0]*tile[1], stepPixels) * stepPixels)
	grid := params.grid(t.Limits(), narrowWeightsBlocks, parts)
	return []backend.Choice{withTotal(t, c, "", seconds, grid[1], &gpu.Program[narrowWeightsParams]{
		Kernel: narrowWeights{n, c.Flip, copier{Scattered: scattered(&c.X)}, copier{Scattered: scattered(&c.Y)}}, Grid: grid, Params: params,
		Bind: func(p *narrowWeightsParams, f *backend.Frame) error {
			p.Source.Pointer, p.Gradient.Pointer = gpu.PointerOf(f.Pointer(&c.X)), gpu.PointerOf(f.Pointer(&c.Y))
			p.Partials = gpu.PointerOf(f.Workspace)
			return nil
		},
	})}, nil
}

type narrowWeightsParams struct {
	tiling
	Gradient patch
	Partials gpu.Pointer
}

// narrowWeights multiplies two chunks of X by the warp's channels of DY, over
// 16 pixels at a time, while the next tile arrives in a second buffer.
type narrowWeights struct {
	narrow
	Flip  bool
	X, DY copier
}

func (narrowWeights) Name() string { return "narrow_groups_weights" }

func (k narrowWeights) Generate(b *ptx.Builder, p *narrowWeightsParams) {
	const gradientAt, bufferBytes = patchPixels * pixelBytes, (patchPixels + tilePixels) * pixelBytes
	b.Threads, b.MinBlocks = narrowThreads, narrowWeightsBlocks
	if k.chunks() > 20 && (k.X.Scattered || k.DY.Scattered) {
		b.MinBlocks = 1
	}
	buffers := b.AllocShared(2*bufferBytes, ir.VectorBytes)
	warp, lane, items := b.Warp(), b.Lane(), b.Param(&p.Items)
	offsets := k.chunkOffsets(&p.tiling, warp, lane.And(8).Ne(0))
	sums, current := b.Vars(4*len(offsets), ptx.F32, 0), b.Var(ptx.S32, 0)
	fetch := func(item ptx.Value) {
		b.If(item.Lt(items), func() {
			at, buffer := p.locate(item), buffers.Add(current)
			k.X.copyPatch(&p.tiling, &p.Source, at, buffer)
			k.DY.copyPatch(&p.tiling, &p.Gradient, at, buffer.Add(gradientAt))
		})
		b.CommitCopies()
	}
	b.WaitForPriorGrids()
	fetch(b.Block(1))
	b.For(b.Block(1), items, b.Blocks(1), func(item ptx.Value) {
		b.WaitCopies(0)
		b.Sync() // this tile is whole, and the last one's buffer is free
		buffer := buffers.Add(current)
		current.Set(current.Xor(bufferBytes))
		fetch(item.Add(b.Blocks(1)))
		b.For(b.Int(0), b.Param(&p.Pixels), stepPixels, func(first ptx.Value) {
			gradients := first.Add(lane.Rem(stepPixels)).MulAdd(pixelBytes, warp.MulAdd(ir.VectorBytes, buffer))
			dy := ptx.Shared(gradients).Plus(gradientAt).LoadMatrices(2, true)
			corner := p.corner(lane.Div(16).MulAdd(8, lane.Rem(8)).Add(first)).Add(buffer)
			for pair, offset := range offsets {
				b.MMA(k.factor(), sums[4*pair:][:4], ptx.Shared(corner.Add(offset)).LoadMatrices(4, true), dy)
			}
		})
	})
	k.store(b, p, warp, sums)
}

// store writes the block's part as [tap][filter][channel], which keeps a warp's sums together.
func (k narrowWeights) store(b *ptx.Builder, p *narrowWeightsParams, warp ptx.Value, sums []ptx.Value) {
	taps, channels := k.Rows*k.Columns, b.Param(&p.Channels)
	channel, pair := b.Lane().Div(4), b.Lane().Rem(4).Mul(2)
	first := b.Block(0).MulAdd(slabChannels, warp.MulAdd(chunkChannels, pair))
	valid := first.Lt(channels).And(channel.Div(k.Group).Eq(pair.Div(k.Group)))
	for chunk := range k.chunks() {
		row, column, offset := k.split(chunk)
		tap := row*k.Columns + column
		if k.Flip {
			tap = taps - 1 - tap
		}
		index := b.Block(1).MulAdd(taps, tap).MulAdd(channels, first).MulAdd(k.Group, channel.Rem(k.Group).Add(offset))
		at := ptx.Global(kernel.Advance(b.Param(&p.Partials), index, ir.F32))
		b.When(valid, func() {
			at.Store(sums[2*chunk])
			at.Plus(4 * k.Group).Store(sums[2*chunk+1])
		})
	}
}
