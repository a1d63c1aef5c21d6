package gemm

import (
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/gather"
	"github.com/tenslet/tenslet/internal/cpu/ukernel"
	"github.com/tenslet/tenslet/internal/cpu/workers"
)

// block is the part of a product that a thread is at.
type block struct {
	*kernel
	f                    *backend.Frame
	memory               unsafe.Pointer
	group                int
	rows, columns, depth gather.Range
	// panels is the block of B, packed.
	panels unsafe.Pointer
}

func (k *kernel) multiplyPart(f *backend.Frame, w *workers.Worker, i int) {
	rows, i := cut(i, k.rows, k.task.rows)
	columns, i := cut(i, k.columns, k.task.columns)
	groups, _ := cut(i, k.groups, k.task.groups)
	width := evenBlock(k.task.columns, k.columnBlock, k.k.Panel)
	b := block{kernel: k, f: f, memory: w.Scratch(k.scratch.bytes)}
	for b.group = groups.From; b.group < groups.To; b.group++ {
		for column := columns.From; column < columns.To; column += width {
			for row := rows.From; row < rows.To; row += k.rowBlock {
				b.rows, b.columns = upTo(row, k.rowBlock, rows.To), upTo(column, width, columns.To)
				for depth := 0; depth < max(k.depth, 1); depth += k.depthBlock {
					b.depth = upTo(depth, k.depthBlock, k.depth)
					b.multiplyBlock()
				}
			}
		}
	}
}

func (b *block) at(offset int) unsafe.Pointer { return unsafe.Add(b.memory, offset) }

func (b *block) multiplyBlock() {
	switch b.panels = b.at(b.scratch.b); {
	case b.depth.Len() == 0:
	case b.task.b == byEachTask:
		packPanels(b.k, b.b, b.panels, b.at(b.scratch.temp), b.f.Pointer(b.B.Tensor), b.bGroups.Offset(b.group), b.depth, b.columns)
	default:
		b.panels = b.packedB(b.f, b.group, b.depth, b.columns.From)
	}
	for row := b.rows.From; row < b.rows.To; row += bandRows {
		b.multiplyBand(upTo(row, bandRows, b.rows.To))
	}
}

// bandOfA returns rows of A for the block's depth, and the bytes between their elements.
func (b *block) bandOfA(rows gather.Range) (a ukernel.Matrix, columnBytes int) {
	size := b.k.Size
	switch {
	case b.depth.Len() == 0:
		return downwards(b.memory, 0), 0
	case b.aInPlace:
		row, column := b.a.Lines[0].Stride, b.a.Lanes[0].Stride
		offset := b.a.Offset + b.aGroups.Offset(b.group) + rows.From*row + b.depth.From*column
		return downwards(unsafe.Add(b.f.Pointer(b.A.Tensor), offset*size), row*size), column * size
	case b.task.a != byEachTask:
		return downwards(b.packedA(b.f, b.group, rows.From, b.depth.From), b.scheme.depth*size), size
	}
	to := gather.Target{At: b.at(b.scratch.a), LineBytes: b.scratch.aRow, Temp: b.at(b.scratch.temp)}
	b.a.Gather(&to, b.f.Pointer(b.A.Tensor), b.aGroups.Offset(b.group), rows, b.depth)
	return downwards(to.At, to.LineBytes), size
}

func (b *block) multiplyBand(rows gather.Range) {
	k, last := b.k, b.depth.To == b.scheme.depth
	a, columnBytes := b.bandOfA(rows)
	sums := b.at(b.scratch.sums)
	if b.scheme.depth > b.depthBlock {
		sums = unsafe.Add(sums, (rows.From-b.rows.From)*b.scratch.sumsRow)
	}
	// The result's rows count through the groups too.
	resultRows := gather.Range{From: b.group*b.scheme.rows + rows.From, To: b.group*b.scheme.rows + rows.To}
	unstored := b.columns.From
	storeUpTo := func(column int) {
		if last && unstored < column {
			from := unsafe.Add(sums, (unstored-b.columns.From)*k.Size)
			b.output.Store(b.f, resultRows, gather.Range{From: unstored, To: column}, from, b.scratch.sumsRow, b.at(b.scratch.temp))
		}
	}
	for column := b.columns.From; column < b.columns.To; column += k.Panel {
		width, offset := min(k.Panel, b.columns.To-column), (column-b.columns.From)*k.Size
		tile := ukernel.Tile{
			Columns: width, Depth: b.depth.Len(), A: a, AColumn: columnBytes,
			B: ukernel.Matrix{At: unsafe.Add(b.panels, offset*b.depth.Len()), Row: roundUp(width, k.Lanes) * k.Size},
			C: downwards(unsafe.Add(sums, offset), b.scratch.sumsRow),
		}
		switch {
		case b.wraps:
			b.addIntegers(&tile, rows.Len())
		case last && b.direct.holds(column, width):
			storeUpTo(column)
			b.storeDirectly(tile, resultRows, column)
			unstored = column + width
		default:
			steps := [...]ukernel.Step{adding(k, tile.C)}
			tile.Steps = steps[:min(b.depth.From, 1)]
			runDown(k, &tile, rows.Len())
		}
	}
	storeUpTo(b.columns.To)
}

// storeDirectly computes the last block of depth for a panel, whose earlier sums are at tile.C.
func (b *block) storeDirectly(tile ukernel.Tile, rows gather.Range, column int) {
	a, sums := tile.A, tile.C
	var steps [1 + maxSteps]ukernel.Step
	for row, height := rows.From, 0; row < rows.To; row += height {
		height = min(rows.To-row, b.direct.rowsFrom(row))
		tile.A.At = unsafe.Add(a.At, (row-rows.From)*a.Row)
		steps[0] = adding(b.k, downwards(unsafe.Add(sums.At, (row-rows.From)*sums.Row), sums.Row))
		tile.Steps = b.direct.aim(&tile, b.f, row, column, steps[:min(b.depth.From, 1)])
		runDown(b.k, &tile, height)
	}
}

// addIntegers adds a panel's products, exact as float32s, to the 32-bit sums at tile.C.
func (b *block) addIntegers(tile *ukernel.Tile, rows int) {
	sums := tile.C
	tile.C = downwards(b.at(b.scratch.fresh), b.k.Panel*b.k.Size)
	runDown(b.k, tile, rows)
	for i := range rows {
		totals := unsafe.Slice((*int32)(unsafe.Add(sums.At, i*sums.Row)), tile.Columns)
		if b.depth.From == 0 {
			clear(totals)
		}
		for j, x := range unsafe.Slice((*float32)(unsafe.Add(tile.C.At, i*tile.C.Row)), len(totals)) {
			totals[j] += int32(x)
		}
	}
}
