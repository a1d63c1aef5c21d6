package igemm

import (
	"slices"

	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// partsTile is one operand's three parts in the first stage of a bf16x6Kernel, each a swizzled ptx.Tile.
type partsTile struct {
	operandLoad
	// extent is along M or N, and groupExtent is how much of it a consumer warpgroup multiplies.
	extent, groupExtent int
	address             ptx.Value
}

func (t partsTile) partBytes() int { return t.extent * partRowBytes }

// kMajor is the parts' layout, in which a thread's values are adjacent: it loads either
// vectors, or single elements from consecutive indices of the strided dimension.
func (t partsTile) kMajor() bool { return t.KMajor == (t.Vector > 1) }

// panel is the extent of an MN-major panel.
func (t partsTile) panel() int { return min(t.groupExtent, swizzleBytes/2) }

// descriptor is the first part's, from a multiple of groupExtent on.
func (t partsTile) descriptor(first ptx.Value) ptx.Descriptor {
	return tmaLoad{Type: ptx.BF16, MNMajor: !t.kMajor(), RowBytes: partRowBytes, MaxBoxExtent: t.panel()}.descriptor(first.MulAdd(partRowBytes, t.address), t.extent)
}

// offset is where an element lies in a part.
func (t partsTile) offset(mn, k ptx.Value) ptx.Value {
	if t.kMajor() {
		return ptx.Swizzle(mn.MulAdd(partRowBytes, k.Mul(2)), partRowBytes)
	}
	panel := t.panel()
	return ptx.Swizzle(mn.Div(panel).MulAdd(kernel.BF16x6MaxK, k).MulAdd(panel, mn.Rem(panel)).Mul(2), 2*panel)
}

// partsLoader is a producer warpgroup's copy of an operand to a partsTile. As in tileLoader, a row runs along
// the contiguous (fast) dimension, and a thread keeps its position in the row. A warp takes consecutive rows.
// Each lane computes the dimTerms of one of them, and they share those through a table in shared memory.
type partsLoader struct {
	partsTile
	x    *indexer
	base ptx.Value
	dim  gemmDim

	fast, firstRow, laneRow ptx.Value // the thread's index along the fast dimension, the warp's first row, and the lane's among the warp's
	rowsPerLoad, warpRows   int
	table                   ptx.Value
}

func newPartsLoader(t partsTile, x *indexer, base ptx.Value, dim gemmDim) *partsLoader {
	b := x.b
	fastExtent, rows := t.extent, kernel.BF16x6MaxK
	if t.KMajor {
		fastExtent, rows = rows, fastExtent
	}
	lanesPerRow, warp := fastExtent/t.Vector, b.Thread().Shr(5).And(3)
	warpsPerRow := max(lanesPerRow/kernel.WarpSize, 1)
	l := &partsLoader{partsTile: t, x: x, base: base, dim: dim, rowsPerLoad: max(kernel.WarpSize/lanesPerRow, 1), warpRows: rows * warpsPerRow / 4}
	l.fast, l.firstRow, l.laneRow = b.Thread().Rem(lanesPerRow).Mul(t.Vector), warp.Div(warpsPerRow).Mul(l.warpRows), b.Lane().Div(lanesPerRow)
	tableBytes := kernel.WarpSize * 4 * l.entryWords()
	l.table = b.Thread().Shr(5).And(bf16x6ProducerWarps-1).MulAdd(tableBytes, b.AllocShared(bf16x6ProducerWarps*tableBytes, ir.VectorBytes))
	return l
}

// entryWords is the size of a dimTerms in the table.
func (l *partsLoader) entryWords() int { return kernel.CeilPowerOfTwo(1 + max(l.Access.Bounds, 1)) }

// writeTable fills the warp's table for a tile that starts at an index of the strided dimension.
func (l *partsLoader) writeTable(dim gemmDim, start ptx.Value) {
	b := l.x.b
	entry := l.x.terms(l.Access, dim, start.Add(l.firstRow).Add(b.Lane()), dim != dimK)
	for len(entry) < l.entryWords() {
		entry = append(entry, entry[0])
	}
	b.SyncWarp() // the old entries have been read
	ptx.Shared(b.Lane().MulAdd(4*len(entry), l.table)).Store(entry...)
	b.SyncWarp() // the new ones are written
}

// begin starts a work tile at an index of M or N. It returns a function that loads the thread's elements of the k-tile from k on.
func (l *partsLoader) begin(start ptx.Value) func(k ptx.Value) []ptx.Value {
	x := l.x
	var own dimTerms
	if l.KMajor {
		l.writeTable(l.dim, start)
	} else {
		own = x.terms(l.Access, l.dim, start.Add(l.fast), true)
	}
	return func(k ptx.Value) (values []ptx.Value) {
		if l.KMajor {
			own = x.terms(l.Access, dimK, k.Add(l.fast), false)
		} else {
			l.writeTable(dimK, k)
		}
		column, entries := pointerAt(l.base, own[0], ir.F32), ptx.Shared(l.laneRow.MulAdd(4*l.entryWords(), l.table))
		for row := 0; row < l.warpRows; row += l.rowsPerLoad {
			entry := entries.Plus(4*l.entryWords()*row).LoadVector(ptx.S32, l.entryWords())
			values = append(values, kernel.Load(elementAt(column, entry[0], ir.F32).ReadOnly(), ir.F32, l.Vector, ptx.F32, x.inBounds(l.Access, own, entry))...)
		}
		return values
	}
}

// store splits the thread's elements of a k-tile, and stores the parts in the stage at an offset.
func (l *partsLoader) store(stage ptx.Value, values []ptx.Value) {
	run, rowsApart := l.Vector, l.rowsPerLoad
	if l.Vector == 1 {
		run, rowsApart = ir.VectorBytes/2, ir.VectorBytes/2
	}
	row := l.firstRow.Add(l.laneRow)
	for adjacent := range slices.Chunk(values, run) {
		offset := l.offset(l.fast, row)
		if l.KMajor {
			offset = l.offset(row, l.fast)
		}
		for i, words := range kernel.SplitBF16(adjacent...) {
			ptx.Shared(l.address.Add(stage).Add(offset)).Plus(i * l.partBytes()).Store(words...)
		}
		row = row.Add(rowsApart)
	}
}
