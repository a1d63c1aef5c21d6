package igemm

import (
	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// indirectFMAKernel is indirectKernel for any type and GPU. Threads convert and scale
// elements on their way to shared memory, and each then has a square of FMA accumulators.
type indirectFMAKernel struct {
	indirectProblem
	Accumulator, Compute ptx.Type
}

// A block is indirectFMASide threads square, and that is the K of a k-tile too.
const indirectFMASide, indirectFMAPerThread = 16, 4

func (indirectFMAKernel) Name() string { return "indirect_fma" }

func (k indirectFMAKernel) Generate(b *ptx.Builder, p *indirectParams) {
	const side, each = indirectFMASide, indirectFMAPerThread
	const tile, pitch = side * each, side*each + 1 // padded against bank conflicts
	b.Threads, b.MinBlocks = side*side, 2
	groups, size := indirectGroups{k.indirectProblem, b, p, tile}, k.Accumulator.Size()
	staged := [2]ptx.Value{b.AllocShared(side*pitch*size, size), b.AllocShared(side*pitch*size, size)}
	slow, fast := b.Thread().Div(side), b.Thread().Rem(side)
	groups.forEachTile(func(group ptx.Value, sizes [3]ptx.Value, origin [2]ptx.Value) {
		var operands, scales [2]indirectMatrix
		for i := range operands {
			operands[i], scales[i] = groups.matrix(ir.IndirectA+i, group, sizes[i], sizes[2]), groups.matrix(ir.IndirectAScale+i, group, sizes[i], sizes[2])
		}
		acc := b.Vars(each*each, k.Accumulator, 0)
		b.For(b.Int(0), sizes[2], side, func(first ptx.Value) {
			for i, x := range operands {
				row, depth := slow, fast
				if x.Layout == ir.ColumnMajor {
					row, depth = fast, slow
				}
				for r := 0; r < tile; r += side {
					value := x.load(origin[i].Add(row).Add(r), first.Add(depth), k.Accumulator)
					if scales[i].Type != 0 {
						value = value.Mul(scales[i].loadScale(origin[i].Add(row).Add(r), first.Add(depth)).To(k.Accumulator))
					}
					ptx.Shared(depth.MulAdd(pitch, row).MulAdd(size, staged[i])).Plus(r * size).Store(value)
				}
			}
			b.Sync() // the k-tile is staged
			for depth := range side {
				var fragments [2][each]ptx.Value
				for i, own := range [...]ptx.Value{slow, fast} {
					for j := range each {
						fragments[i][j] = ptx.Shared(own.MulAdd(size, staged[i])).Plus((depth*pitch + j*side) * size).Load(k.Accumulator)
					}
				}
				for i, sum := range acc {
					sum.Set(fragments[0][i/each].MulAdd(fragments[1][i%each], sum))
				}
			}
			b.Sync() // the k-tile has been read
		})
		out := groups.output(group, sizes[0], sizes[1], k.Compute)
		for i, sum := range acc {
			out.prepare(origin[0].Add(slow).Add(i/each*side), origin[1].Add(fast).Add(i%each*side), sum.To(k.Compute))()
		}
	})
}

// proposeIndirectFMA has an estimate far above that of proposeIndirect's choices.
func (s solvers) proposeIndirectFMA(op *ir.IndirectMatmul) ([]backend.Choice, error) {
	k := indirectFMAKernel{newIndirectProblem(op), kernel.ComputeType(op.Accumulator()), kernel.ComputeType(op.Compute())}
	if op.Accumulator() == ir.I32 {
		k.Accumulator = ptx.S32
	}
	return []backend.Choice{s.indirectChoice(op, k, k.Compute, 2, 0.25*s.FMARate)}, nil
}
