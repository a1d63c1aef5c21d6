package igemm

import (
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// indirectKernel is a persistent grouped GEMM that reads its problems from global memory, as CUTLASS's GemmGrouped
// does. The blocks take the tiles of all the groups in turn. It has multistageKernel's tiles and MMAs.
type indirectKernel struct {
	// Staged is the type of A and of B in shared memory. One that is stored otherwise is widened on its way there.
	Staged [2]ir.DType
	// FP8MMA multiplies staged FP8 as it is. Otherwise its fragments are widened to f16.
	FP8MMA bool
	indirectProblem
}

// A tile is indirectTile square. Its stages have the size of its accumulators, which the epilogue puts there.
const indirectTile, indirectKBytes, indirectStages = 128, 64, 4

func (indirectKernel) Name() string { return "indirect_mma" }

// promotes reports whether each k-tile's sums are added to the accumulators by FMAs.
func (k indirectKernel) promotes() bool {
	return k.FP8MMA || k.Matrices[ir.IndirectAScale].scalesKTiles() || k.Matrices[ir.IndirectBScale].scalesKTiles()
}

// mainloop describes the tiles. Promotion, and widening in the copies, take the registers of twice the warps.
func (k indirectKernel) mainloop() multistageKernel {
	load := func(i int) operandLoad {
		return operandLoad{Type: k.Staged[i], KMajor: k.Matrices[ir.IndirectA+i].Layout == ir.RowMajor}
	}
	m := multistageKernel{WarpM: 64, WarpN: chunkColumns, BlocksPerSM: 2, A: load(0), B: load(1)}
	m.Tile = tileShape{M: indirectTile, N: indirectTile, K: indirectKBytes / k.Staged[0].Size()}
	if m.MMAType, _ = mmaType(k.Staged[0]); k.promotes() || k.Staged[0] != k.Matrices[ir.IndirectA].Type {
		m.WarpM, m.BlocksPerSM = 32, 1
	}
	return m
}

func (k indirectKernel) Generate(b *ptx.Builder, p *indirectParams) {
	main := k.mainloop()
	b.Threads, b.MinBlocks = main.threads(), main.BlocksPerSM
	block := indirectBlock{indirectGroups{k.indirectProblem, b, p, indirectTile}, k, main, b.AllocShared(indirectStages*main.stageBytes(), ptx.SharedAlignment)}
	block.forEachTile(block.computeTile)
}

// indirectBlock emits an indirectKernel's work on one tile.
type indirectBlock struct {
	indirectGroups
	indirectKernel
	main multistageKernel
	ring ptx.Value
}

func (h indirectBlock) computeTile(group ptx.Value, sizes [3]ptx.Value, origin [2]ptx.Value) {
	b, main := h.b, h.main
	m, n, k, firstRow, firstColumn := sizes[0], sizes[1], sizes[2], origin[0], origin[1]
	scaleA, scaleB := h.matrix(ir.IndirectAScale, group, m, k), h.matrix(ir.IndirectBScale, group, n, k)
	tileA, tileB := main.swizzledTile(main.A, indirectTile, 0), main.swizzledTile(main.B, indirectTile, indirectTile*indirectKBytes)
	copyA := newIndirectCopier(tileA, h.Staged[0], h.matrix(ir.IndirectA, group, m, k), scaleA, firstRow)
	copyB := newIndirectCopier(tileB, h.Staged[1], h.matrix(ir.IndirectB, group, n, k), scaleB, firstColumn)
	warp, across := b.Thread().Shr(5), indirectTile/main.WarpN
	row, column := warp.Div(across).Mul(main.WarpM), warp.Rem(across).Mul(main.WarpN)
	readA, readB := tileA.reader(row, main.WarpM, true), tileB.reader(column, main.WarpN, false)
	row, column = row.Add(firstRow), column.Add(firstColumn)

	// The mainloop's first iterations are the prologue: they only load.
	const ahead = indirectStages - 1
	acc, kTiles := h.newAccumulators(), k.Add(main.Tile.K-1).Div(main.Tile.K)
	stageOf := func(kTile ptx.Value) ptx.Value { return kTile.Rem(indirectStages).MulAdd(main.stageBytes(), h.ring) }
	b.For(b.Int(-ahead), kTiles, 1, func(kTile ptx.Value) {
		b.WaitCopies(ahead - 1)
		b.Sync() // this k-tile has arrived, and every warp has read the previous one, or its previous epilogue's accumulators
		next := kTile.Add(ahead)
		b.If(next.Lt(kTiles), func() {
			copyA.fetch(stageOf(next), next.Mul(main.Tile.K))
			copyB.fetch(stageOf(next), next.Mul(main.Tile.K))
		})
		b.CommitCopies()
		b.If(kTile.Ge(0), func() {
			sums, factor := acc, h.factors(scaleA, scaleB, indirectForm.scalesKTiles, row, column, kTile.Mul(main.Tile.K))
			if h.promotes() {
				sums = h.newAccumulators()
			}
			for step := range indirectKBytes / ptx.MMAKBytes {
				h.multiply(sums, fragments{readA(stageOf(kTile), step), readB(stageOf(kTile), step)})
			}
			for i := 0; h.promotes() && i < len(acc); i++ {
				for j, total := range acc[i] {
					total.Set(sums[i][j].MulAdd(factor(i, j), total))
				}
			}
		})
	})
	b.WaitCopies(0)
	b.Sync() // the epilogue reuses the stages

	// Accumulator row r is at 256·r bytes, with its 32-byte groups swizzled by r%4 against bank conflicts.
	staging, factor := warp.MulAdd(main.WarpM*4*chunkColumns, h.ring), h.factors(scaleA, scaleB, indirectForm.scalesSums, row, column, b.Int(0))
	own := b.LaneRow().MulAdd(4*chunkColumns, staging).Add(b.LaneColumn().Mul(4)).Add(b.LaneRow().And(3).Mul(32))
	for i := range acc {
		for j := 0; j < len(acc[i]); j += 2 {
			at := ptx.Shared(own.Xor(4 * ptx.ColumnOffset(j) % 128)).Plus((i*mmaM+8*ptx.RowHalf(j))*4*chunkColumns + 4*ptx.ColumnOffset(j)&^127)
			at.Store(acc[i][j].Mul(factor(i, j)), acc[i][j+1].Mul(factor(i, j+1)))
		}
	}
	b.SyncWarp() // the accumulators are staged
	h.epilogue(group, m, n, row, column, staging)
}

// multiply issues the MMAs for 32 bytes of K. FP8 as f16 takes two sets, in which A and B have K in the same changed order.
func (h indirectBlock) multiply(acc []ptx.Accumulator, f fragments) {
	if h.FP8MMA || !h.Staged[0].IsFP8() {
		h.main.multiply(h.b, acc, f, nil)
		return
	}
	widen := func(t ir.DType, word ptx.Value) (low, high ptx.Value) {
		low, high = word.Halves()
		opcode := "cvt.rn.f16x2." + t.String() + "x2"
		return h.b.Op(opcode, ptx.U32, low), h.b.Op(opcode, ptx.U32, high)
	}
	for half := range 2 {
		var wide fragments
		for i := 2 * half; i < len(f.a); i += 4 {
			upperLow, upperHigh := widen(h.Staged[0], f.a[i])
			lowerLow, lowerHigh := widen(h.Staged[0], f.a[i+1])
			wide.a = append(wide.a, upperLow, lowerLow, upperHigh, lowerHigh)
		}
		for i := half; i < len(f.b); i += 2 {
			low, high := widen(h.Staged[1], f.b[i])
			wide.b = append(wide.b, low, high)
		}
		multistageKernel{MMAType: ptx.F16, WarpN: h.main.WarpN}.multiply(h.b, acc, wide, nil)
	}
}

func (h indirectBlock) newAccumulators() []ptx.Accumulator {
	acc := make([]ptx.Accumulator, h.main.WarpM/mmaM)
	for i := range acc {
		acc[i] = h.b.NewAccumulator(ptx.F32, h.main.WarpN)
	}
	return acc
}

// factors loads those of the two scales that apply, at k, for a warp's tile. It returns
// their product for register j of fragment i. If K is 0 they read as 0, so an empty sum stays 0.
func (h indirectBlock) factors(scaleA, scaleB indirectMatrix, applies func(indirectForm) bool, row, column, k ptx.Value) func(i, j int) ptx.Value {
	b := h.b
	load := func(scale indirectMatrix, index ptx.Value) ptx.Value {
		switch {
		case !applies(scale.indirectForm):
			return b.Const(ptx.F32, 1)
		case scale.Layout == ir.OneNumber || scale.Layout == ir.Scales128x128:
			index = index.And(-indirectTile) // the same for the whole tile
		}
		return scale.loadScale(index, k)
	}
	rows, columns := make([]ptx.Value, h.main.WarpM/8), make([]ptx.Value, h.main.WarpN/4)
	for i := range rows {
		if rows[i] = rows[0]; i == 0 || scaleA.variesInTile() {
			rows[i] = load(scaleA, row.Add(b.LaneRow()).Add(8*i))
		}
	}
	for i := range columns {
		if columns[i] = columns[0]; i == 0 || scaleB.variesInTile() {
			columns[i] = load(scaleB, column.Add(b.LaneColumn()).Add(i/2*mmaN+i%2))
		}
	}
	return func(i, j int) ptx.Value { return rows[2*i+ptx.RowHalf(j)].Mul(columns[j/4*2+j%2]) }
}

// epilogue has a warp finish its staged accumulators, with its lanes along N. An input may be D, so a few rows are read and then written.
func (h indirectBlock) epilogue(group, m, n, row, column, staging ptx.Value) {
	const rowsAtOnce = 4
	b, out := h.b, h.output(group, m, n, ptx.F32)
	b.For(b.Int(0), m.Sub(row).Min(h.main.WarpM), rowsAtOnce, func(first ptx.Value) {
		var stores []func()
		for r := range rowsAtOnce {
			for c := 0; c < chunkColumns; c += kernel.WarpSize {
				sum := ptx.Shared(first.MulAdd(4*chunkColumns, staging).Add(b.Lane().Mul(4).Xor(32 * r))).Plus(4 * (r*chunkColumns + c)).Load(ptx.F32)
				stores = append(stores, out.prepare(row.Add(first).Add(r), column.Add(b.Lane()).Add(c), sum))
			}
		}
		for _, store := range stores {
			store()
		}
	})
}
