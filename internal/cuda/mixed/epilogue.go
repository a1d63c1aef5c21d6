package mixed

import (
	"math/bits"

	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ptx"
)

// The first operands of the IterSpace over C. A's elements are the starts of its rows.
const (
	operandC = iota
	operandA
)

var addEach = kernel.Elementwise(expr.Add)

type epilogue struct {
	Rows, Columns kernel.Indexer
	Formula       kernel.Formula
}

func (h *block) rowCursor(row ptx.Value) kernel.Cursor {
	return h.Epilogue.Rows.At(&h.p.Iter, row.To(h.Epilogue.Rows.IndexType()))
}

// partialPitch is the bytes between rows of partial sums, which take the place of the stages as [WarpsK][sumRows][columns].
// The padding avoids bank conflicts.
func (t tiling) partialPitch() int { return 4 * (t.columns() + 4) }

func (k *gemmKernel) sumRows() int { return k.stackedTerms() * k.Rows }

func (k *gemmKernel) partialBytes() int { return k.WarpsK * k.sumRows() * k.partialPitch() }

// finish adds the sums of the warps and blocks that divided K, in a fixed order, applies the epilogue and stores the results.
func (h *block) finish(sums []ptx.Accumulator) {
	b := h.b
	h.scaleColumns(sums)
	b.Sync() // no warp still reads a stage, and no copy still writes one
	h.storePartials(sums)
	if h.SplitK > 1 {
		b.SyncCluster() // every block's partial sums are written
	} else {
		b.Sync() // the partial sums are written
	}
	width, threads := h.Epilogue.Columns.Width, h.threads()*h.SplitK
	vectors := h.Rows * h.columns() / width
	// An input may be the result's memory, so ptxas cannot move its loads above stores: several vectors are loaded first.
	// A warp's share of them is a power of two, so it ends within the tile whatever the size of the cluster.
	atOnce := 1 << (bits.Len(uint(max(min(vectors/threads, h.Epilogue.Formula.MaxElements(16)/width), 1))) - 1)
	b.For(h.warp.MulAdd(h.SplitK, h.rank).MulAdd(atOnce*kernel.WarpSize, b.Lane()), vectors, atOnce*threads, func(first ptx.Value) {
		stores := make([]func(), atOnce)
		for i := range stores {
			at := first.Add(i * kernel.WarpSize).Mul(width)
			stores[i] = h.loadResult(at.Div(h.columns()), at.Rem(h.columns()))
		}
		for _, store := range stores {
			store()
		}
	})
	if h.SplitK > 1 {
		b.Emit("barrier.cluster.arrive.relaxed")
		b.WaitCluster() // no block ends while another reads its partial sums
	}
}

func (h *block) storePartials(sums []ptx.Accumulator) {
	b, pitch := h.b, h.partialPitch()
	own := h.warpK.MulAdd(h.sumRows(), b.LaneColumn()).MulAdd(pitch, h.warpStrip.MulAdd(stripColumns, b.LaneRow()).Mul(4))
	start := ptx.Shared(h.shared.Add(own))
	for strip, acc := range sums {
		for i, sum := range acc {
			row, exists := ptx.ColumnOffset(i), b.True()
			if h.sumRows() < mmaRows {
				exists = b.LaneColumn().Lt(h.sumRows() - row)
			}
			if row < h.sumRows() {
				b.When(exists, func() { start.Plus(row*pitch + 4*(strip*stripColumns+8*ptx.RowHalf(i))).Store(sum) })
			}
		}
	}
}

// loadResult loads what a vector of the block's tile depends on, and returns the function that computes and stores it.
func (h *block) loadResult(row, column ptx.Value) (store func()) {
	e := &h.Epilogue
	m := h.firstRow.Add(row)
	n, valid := h.columnAt(column)
	valid = valid.And(m.Lt(h.endRow))
	cursor := e.Columns.At(&h.p.Iter, n.To(e.Columns.IndexType())).Plus(h.rowCursor(m))
	inputs := e.Formula.Load(cursor, valid)
	var total []ptx.Value
	for rank := range h.SplitK {
		at := ptx.Shared(h.shared.Add(row.MulAdd(h.partialPitch(), column.Mul(4))))
		if h.SplitK > 1 {
			at = at.MapToRank(rank)
		}
		for part := range h.WarpsK * h.stackedTerms() {
			partial := at.Plus(part*h.Rows*h.partialPitch()).LoadVector(ptx.F32, e.Columns.Width)
			if total != nil {
				partial = addEach(total, partial)
			}
			total = partial
		}
	}
	return func() {
		cursor.Store(operandC, valid, e.Formula.Run(h.b, cursor, &h.p.Scalars, e.Formula.Unpack(inputs, total))[0]...)
	}
}
