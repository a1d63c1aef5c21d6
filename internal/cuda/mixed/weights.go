package mixed

import (
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// layout is how the weights lie in memory.
type layout string

const (
	prepared layout = "prepared" // by packKernel
	kMajor   layout = "k-major"  // aligned 16-byte vectors along K
	nMajor   layout = "n-major"  // aligned 16-byte vectors along N
	gathered layout = "gathered" // any strides
)

// The tables.
const (
	scales = iota
	zeros
	tableCount
)

// weights describes B.
type weights struct {
	format
	Layout layout
	Tables [tableCount]table
}

// table describes the scales or the zero points. In a stage and in prepared memory, a strip has an
// entry for each Span along K: 16 elements, with those of a lane's columns c and c+8 side by side.
type table struct {
	Type ir.DType // invalid if there is no table
	// Span is a power of two that divides the block size, or 0 if the table does not vary along K.
	Span int
	// KMajor says that the tensor's neighbours along K are nearer than those along N.
	KMajor bool
}

func (t table) present() bool { return t.Type != 0 }

func (t table) entryBytes() int { return stripColumns * t.Type.Size() }

// entries is how many entries a stage holds of each strip.
func (t table) entries(tileK int) int {
	if t.Span == 0 {
		return 0
	}
	return kernel.CeilDiv(tileK, t.Span)
}

// offsetInEntry is the offset of a column's element, in bytes.
func (t table) offsetInEntry(column ptx.Value) ptx.Value {
	return column.Rem(8).MulAdd(2, column.Div(8).Rem(2)).Mul(t.Type.Size())
}

// tensorParams is a tensor of B as [matrix, N, K], in blocks.
type tensorParams struct {
	Base           gpu.Pointer
	Strides        [3]uint64 // in bytes
	BlockN, BlockK kernel.Divisor
}

// column is the address of the element for column n, at k = 0.
func (t *tensorParams) column(matrix, n ptx.Value) ptx.Value {
	b := n.Builder()
	start := matrix.To(ptx.U64).MulAdd(b.Param(&t.Strides[0]), b.Param(&t.Base))
	return t.BlockN.Div(n).To(ptx.U64).MulAdd(b.Param(&t.Strides[1]), start)
}

// along moves a column's address to the element for k.
func (t *tensorParams) along(column, k ptx.Value) ptx.Value {
	return t.BlockK.Div(k).To(ptx.U64).MulAdd(k.Builder().Param(&t.Strides[2]), column)
}

// preparedParams is the prepared memory. Each strip of each matrix has Pitch bytes: its chunks, and then its tables' entries.
type preparedParams struct {
	Base         gpu.Pointer
	Pitch        uint64
	TableOffsets [tableCount]uint64
	Strips       int32
}

func (p *preparedParams) strip(matrix, strip ptx.Value) ptx.Value {
	b := strip.Builder()
	return matrix.MulAdd(b.Param(&p.Strips), strip).To(ptx.U64).MulAdd(b.Param(&p.Pitch), b.Param(&p.Base))
}

type weightParams struct {
	Prepared preparedParams
	Values   tensorParams
	Tables   [tableCount]tensorParams
}

// A chunk of prepared weights is a vector for each lane, with its fragments of some k-steps of a strip.
const chunkBytes = kernel.WarpSize * ir.VectorBytes

func (f format) chunkK() int { return chunkBytes * 8 / f.bits() / stripColumns }

// pitch is the bytes between the rows of a stage's weights, if they are not prepared. The padding avoids bank conflicts.
func (w weights) pitch(t tiling) int {
	if w.Layout == nMajor {
		return t.columns() | ir.VectorBytes
	}
	return t.tileK()*w.bits()/8 | ir.VectorBytes
}

// tileBytes is the size of a stage's weights.
func (w weights) tileBytes(t tiling) int {
	switch w.Layout {
	case prepared:
		return t.strips() * t.tileK() / w.chunkK() * chunkBytes
	case nMajor:
		return t.tileK() * w.bits() / 8 * w.pitch(t)
	default:
		return t.columns() * w.pitch(t)
	}
}

// preparedArray is the chunks of each strip, or a table's entries: units of so many bytes, which each serve a span of K.
type preparedArray struct {
	bytes, span int
	inStrip     ptx.Value
	inStage     int
}

func (h *block) preparedArrays() []preparedArray {
	arrays := []preparedArray{{chunkBytes, h.B.chunkK(), h.b.Const(ptx.U64, 0), h.layout.values}}
	for i, t := range h.B.Tables {
		if t.Span > 0 {
			arrays = append(arrays, preparedArray{t.entryBytes(), t.Span, h.b.Param(&h.p.B.Prepared.TableOffsets[i]), h.layout.tables[i]})
		}
	}
	return arrays
}

// prefetchWeights starts bringing the first of the block's prepared weights into L2.
func (h *block) prefetchWeights() {
	b, k := h.b, h.firstK
	if h.B.Layout != prepared || !b.Arch.Has(ptx.TMA) {
		return
	}
	end := k.Add(b.Param(&h.p.Prefetch)).Min(h.endK)
	for first := 0; first < h.strips(); first += h.warps() {
		strip := h.firstStrip.Add(h.warp).Add(first)
		b.If(strip.Lt(h.endStrip).And(k.Lt(end)), func() {
			b.If(b.Elect(), func() {
				for _, a := range h.preparedArrays() {
					unit := k.Div(a.span)
					from := h.p.B.Prepared.strip(h.matrix, strip).Add(a.inStrip).Add(unit.MulWide(a.bytes))
					b.PrefetchBulk(ptx.Global(from), end.Add(a.span-1).Div(a.span).Sub(unit).Mul(a.bytes))
				}
			})
		})
	}
}

func (h *block) weightLoaders() (loaders []loader) {
	if h.B.Layout == prepared {
		for _, a := range h.preparedArrays() {
			loaders = append(loaders, h.preparedLoader(a))
		}
		return loaders
	}
	for i, t := range h.B.Tables {
		if t.Span > 0 {
			loaders = append(loaders, h.tableLoader(i))
		}
	}
	return append(loaders, h.valueLoader())
}

func (h *block) preparedLoader(a preparedArray) loader {
	stripBytes := kernel.CeilDiv(h.tileK(), a.span) * a.bytes
	c := h.divideRows(h.strips(), stripBytes, func(row, at ptx.Value) piece {
		strip := h.firstStrip.Add(row)
		from := h.p.B.Prepared.strip(h.matrix, strip).Add(a.inStrip).Add(at.To(ptx.U64))
		return piece{from, row.MulAdd(stripBytes, at).Add(a.inStage), h.endOf(at.Div(a.bytes).Mul(a.span), strip.Lt(h.endStrip))}
	}, func(at int) repeat { return repeat{at, at, at / a.bytes * a.span} })
	return h.vectorLoader(c, func(k ptx.Value) ptx.Value { return k.Div(a.span).MulWide(a.bytes) })
}

// columnAt gives the n of one of the block's columns, and whether it has that column.
func (h *block) columnAt(column ptx.Value) (n, inBounds ptx.Value) {
	n = h.firstStrip.MulAdd(stripColumns, column)
	return n, n.Lt(h.endStrip.Mul(stripColumns).Min(h.b.Param(&h.p.N)))
}

// valueLoader copies weights as they lie.
func (h *block) valueLoader() loader {
	values, perByte, pitch := &h.p.B.Values, h.B.Packing.PerElement(), h.B.pitch(h.tiling)
	stride := h.b.Param(&values.Strides[2])
	// locate takes a column, and a byte along K.
	locate := func(column, at, to ptx.Value) piece {
		n, inBounds := h.columnAt(column)
		return piece{at.To(ptx.U64).MulAdd(stride, values.column(h.matrix, n)), to.Add(h.layout.values), h.endOf(at.Mul(perByte), inBounds)}
	}
	var c tileCopy
	if h.B.Layout == nMajor {
		c = h.divide(h.tileK()/perByte, h.strips(), func(at, strip ptx.Value) piece {
			column := strip.Mul(stripColumns)
			return locate(column, at, at.MulAdd(pitch, column))
		})
	} else {
		c = h.divideRows(h.columns(), h.tileK()/perByte, func(column, at ptx.Value) piece { return locate(column, at, column.MulAdd(pitch, at)) },
			func(at int) repeat { return repeat{at, at, at * perByte} })
	}
	if h.B.Layout == gathered {
		return h.gatherLoader(c, 1, perByte, stride)
	}
	return h.vectorLoader(c, func(k ptx.Value) ptx.Value { return k.Div(perByte).To(ptx.U64).Mul(stride) })
}

// tableLoader gathers a table as it lies. Its loads have one k-tile's time to arrive, so it prefetches the next ones.
func (h *block) tableLoader(index int) loader {
	b, t, tensor := h.b, h.B.Tables[index], &h.p.B.Tables[index]
	entries := t.entries(h.tileK())
	rows, perRow := entries, h.columns()
	if t.KMajor {
		rows, perRow = perRow, rows
	}
	var ks []ptx.Value
	c := h.divide(rows, perRow, func(entry, column ptx.Value) piece {
		if t.KMajor {
			entry, column = column, entry
		}
		n, inBounds := h.columnAt(column)
		ks = append(ks, entry.Mul(t.Span))
		to := column.Div(stripColumns).MulAdd(entries, entry).MulAdd(t.entryBytes(), t.offsetInEntry(column)).Add(h.layout.tables[index])
		return piece{tensor.column(h.matrix, n), to, h.endOf(entry.Mul(t.Span), inBounds)}
	})
	return func(k, stage ptx.Value) (stores []func()) {
		for i, p := range c.pieces {
			words := kernel.LoadWords(ptx.Global(tensor.along(p.from, k.Add(ks[i]))), t.Type.Size(), k.Lt(p.end).And(c.exists))
			later := k.Add(2 * h.tileK())
			b.When(later.Lt(p.end).And(c.exists), ptx.Global(tensor.along(p.from, later.Add(ks[i]))).Prefetch)
			to := ptx.Shared(stage.Add(p.to))
			stores = append(stores, func() { b.When(c.exists, func() { kernel.StoreWords(to, t.Type.Size(), words...) }) })
		}
		return stores
	}
}

// loadColumnEntries loads the lane's part of the tables that do not vary along K.
func (h *block) loadColumnEntries() {
	b := h.b
	for i, t := range h.B.Tables {
		for strip := 0; strip < h.WarpStrips && t.present() && t.Span == 0; strip++ {
			size, own := t.Type.Size(), h.warpStrip.Add(strip)
			var words []ptx.Value
			for half := range 2 {
				n, inBounds := h.columnAt(own.MulAdd(stripColumns, b.LaneRow()).Add(8 * half))
				from := h.p.B.Tables[i].column(h.matrix, n)
				if p := &h.p.B.Prepared; h.B.Layout == prepared {
					from = p.strip(h.matrix, h.firstStrip.Add(own)).Add(b.Param(&p.TableOffsets[i])).Add(t.offsetInEntry(n).To(ptx.U64))
				}
				words = append(words, kernel.LoadWords(ptx.Global(from), size, inBounds.And(h.firstK.Lt(h.endK)))...)
			}
			if size < 4 {
				words = []ptx.Value{words[0].Or(words[1].Shl(8 * size))}
			}
			h.columnEntries[i] = append(h.columnEntries[i], words)
		}
	}
}
