package igemm

import (
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// indirectProblem is the compile-time part of an ir.IndirectMatmul.
type indirectProblem struct {
	Sizes    [3]ir.DType // of the vectors M, N and K
	Matrices []indirectForm
	Program  expr.Program
}

func newIndirectProblem(op *ir.IndirectMatmul) indirectProblem {
	p := indirectProblem{Sizes: [...]ir.DType{op.M.Type, op.N.Type, op.K.Type}, Program: op.Program}
	for place := range op.Data {
		var form indirectForm
		if x := op.Matrix(place); x.Data.Present() {
			form = indirectForm{x.Type, x.Leading.Type, x.Packing, x.Layout, x.Data.Type != ir.U64}
		}
		p.Matrices = append(p.Matrices, form)
	}
	return p
}

type indirectParams struct {
	Sizes         [3]gpu.Pointer
	Data, Leading [ir.MaxIndirectMatrices]gpu.Pointer
	Scalars       kernel.Scalars
	Groups        int32
}

// indirectGroups emits what the kernels for an ir.IndirectMatmul share: the scheduler of square tiles, the groups' matrices, and the epilogue.
type indirectGroups struct {
	problem indirectProblem
	b       *ptx.Builder
	p       *indirectParams
	tile    int
}

// forEachTile waits for the prior grids, and runs body on each of the block's tiles, with its group's M, N and K and its first row and column.
func (h indirectGroups) forEachTile(body func(group ptx.Value, sizes [3]ptx.Value, origin [2]ptx.Value)) {
	b := h.b
	b.WaitForPriorGrids()

	// Each warp counts the tiles of 32 groups at a time. next is the block's next tile, from the first of those.
	next := b.Var(ptx.S32, b.Block(0))
	b.For(b.Int(0), b.Param(&h.p.Groups), kernel.WarpSize, func(first ptx.Value) {
		own := first.Add(b.Lane())
		ends, total := []ptx.Value{h.tilesIn(h.size(0, own)).Mul(h.tilesIn(h.size(1, own)))}, b.Var(ptx.S32, 0)
		starts := warpScan(ends, total, ptx.Value.Add)
		b.While(func() ptx.Value { return next.Lt(total) }, func() {
			lane := b.Int(0) // the last whose group starts at or before the tile
			for step := kernel.WarpSize / 2; step > 0; step /= 2 {
				lane = starts.ShuffleFrom(lane.Add(step)).Le(next).Select(lane.Add(step), lane)
			}
			group, index := first.Add(lane), next.Sub(starts.ShuffleFrom(lane))
			sizes := [...]ptx.Value{h.size(0, group), h.size(1, group), h.size(2, group)}
			body(group, sizes, h.tileOrigin(index, sizes[0], sizes[1]))
			next.Set(next.Add(b.Blocks(0)))
		})
		next.Set(next.Sub(total))
	})
}

func (h indirectGroups) tilesIn(size ptx.Value) ptx.Value { return size.Add(h.tile - 1).Div(h.tile) }

// size is a group's M, N or K, and 0 past the last group.
func (h indirectGroups) size(which int, group ptx.Value) ptx.Value {
	if h.problem.Sizes[which] == 0 {
		return h.b.Int(0).InRegister()
	}
	size := integerAt(h.b.Param(&h.p.Sizes[which]), h.problem.Sizes[which], group, group.Lt(h.b.Param(&h.p.Groups)))
	return size.Le(ir.MaxIndirectSize).Select(size.To(ptx.S32), 0)
}

// tileOrigin rasterises a group's tiles in bands of 8 rows of them, so that the tiles in flight share operands in L2.
func (h indirectGroups) tileOrigin(index, m, n ptx.Value) [2]ptx.Value {
	const band = 8
	firstRow := index.Div(h.tilesIn(n).Mul(band)).Mul(band)
	rows, inBand := h.tilesIn(m).Sub(firstRow).Min(band), index.Sub(firstRow.Mul(h.tilesIn(n)))
	column := inBand.Div(rows)
	return [...]ptx.Value{firstRow.Add(inBand.Sub(column.Mul(rows))).Mul(h.tile), column.Mul(h.tile)}
}

func (h indirectGroups) matrix(place int, group, rows, columns ptx.Value) indirectMatrix {
	b, x := h.b, indirectMatrix{indirectForm: h.problem.Matrices[place], rows: rows, columns: columns}
	if x.Type == 0 {
		return x
	}
	if x.base = b.Param(&h.p.Data[place]); !x.Shared {
		x.base = integerAt(x.base, ir.U64, group, b.True())
		x.rows = x.base.Ne(0).Select(rows, 0)
	}
	if x.Layout.HasLeading() {
		x.leading = integerAt(b.Param(&h.p.Leading[place]), x.Leading, group, b.True())
	}
	return x
}

// indirectOutput is a group's D and the inputs of its epilogue.
type indirectOutput struct {
	indirectGroups
	d       indirectMatrix
	inputs  []indirectMatrix
	compute ptx.Type
}

func (h indirectGroups) output(group, m, n ptx.Value, compute ptx.Type) indirectOutput {
	o := indirectOutput{indirectGroups: h, d: h.matrix(ir.IndirectD, group, m, n), compute: compute}
	for place := ir.IndirectInput; place < len(h.problem.Matrices); place++ {
		o.inputs = append(o.inputs, h.matrix(place, group, m, n))
	}
	return o
}

// prepare loads the inputs of element (i, j), and returns a function that computes and stores it.
func (o indirectOutput) prepare(i, j, sum ptx.Value) (store func()) {
	values := []ptx.Value{sum}
	for _, input := range o.inputs {
		values = append(values, input.load(i, j, o.compute))
	}
	return func() {
		o.d.store(i, j, kernel.Evaluate(o.problem.Program, o.compute, o.b, func(leaf expr.Node) ptx.Value {
			if leaf.Op == expr.Scalar {
				return o.p.Scalars[leaf.Slot].Read(o.b, o.compute)
			}
			return values[leaf.Slot]
		})[0])
	}
}
