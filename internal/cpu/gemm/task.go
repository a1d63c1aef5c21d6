package gemm

import (
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/block"
	"github.com/tenslet/tenslet/internal/cpu/gather"
	"github.com/tenslet/tenslet/internal/cpu/ukernel"
	"github.com/tenslet/tenslet/internal/cpu/workers"
)

// cursor is the part of a product that a thread is at.
type cursor struct {
	*kernel
	f                    *backend.Frame
	memory               unsafe.Pointer
	group                int
	rows, columns, depth block.Range
	// panels is the block of B, packed.
	panels unsafe.Pointer
}

func (k *kernel) multiplyPart(f *backend.Frame, w *workers.Worker, i int) {
	rows, i := block.Pick(i, k.rows, k.task.rows)
	columns, i := block.Pick(i, k.columns, k.task.columns)
	groups, _ := block.Pick(i, k.groups, k.task.groups)
	width := block.Even(k.task.columns, k.columnBlock, k.k.Panel)
	c := cursor{kernel: k, f: f, memory: w.Scratch(int(k.scratch.bytes))}
	for c.group = groups.From; c.group < groups.To; c.group++ {
		for column := columns.From; column < columns.To; column += width {
			for row := rows.From; row < rows.To; row += k.rowBlock {
				c.rows, c.columns = block.UpTo(row, k.rowBlock, rows.To), block.UpTo(column, width, columns.To)
				for depth := 0; depth < max(k.depth, 1); depth += k.depthBlock {
					c.depth = block.UpTo(depth, k.depthBlock, k.depth)
					c.multiplyBlock()
				}
			}
		}
	}
}

func (c *cursor) at(offset int) unsafe.Pointer { return unsafe.Add(c.memory, offset) }

func (c *cursor) multiplyBlock() {
	switch c.panels = c.at(c.scratch.b); {
	case c.depth.Len() == 0:
	case c.task.b == byEachTask:
		packPanels(c.k, c.b, c.panels, c.at(c.scratch.temp), c.f.Pointer(c.B.Tensor), c.bGroups.Offset(c.group), c.depth, c.columns)
	default:
		c.panels = c.packedB(c.f, c.group, c.depth, c.columns.From)
	}
	for row := c.rows.From; row < c.rows.To; row += bandRows {
		c.multiplyBand(block.UpTo(row, bandRows, c.rows.To))
	}
}

// bandOfA returns rows of A for the block's depth, and the bytes between their elements.
func (c *cursor) bandOfA(rows block.Range) (a ukernel.Matrix, columnBytes int) {
	size := c.k.Size
	switch {
	case c.depth.Len() == 0:
		return ukernel.Downwards(c.memory, 0), 0
	case c.aInPlace:
		row, column := c.a.Lines[0].Stride, c.a.Lanes[0].Stride
		offset := c.a.Offset + c.aGroups.Offset(c.group) + rows.From*row + c.depth.From*column
		return ukernel.Downwards(unsafe.Add(c.f.Pointer(c.A.Tensor), offset*size), row*size), column * size
	case c.task.a != byEachTask:
		return ukernel.Downwards(c.packedA(c.f, c.group, rows.From, c.depth.From), c.scheme.depth*size), size
	}
	to := gather.Target{At: c.at(c.scratch.a), LineBytes: c.scratch.aRow, Temp: c.at(c.scratch.temp)}
	c.a.Gather(&to, c.f.Pointer(c.A.Tensor), c.aGroups.Offset(c.group), rows, c.depth)
	return ukernel.Downwards(to.At, to.LineBytes), size
}

func (c *cursor) multiplyBand(rows block.Range) {
	k, last := c.k, c.depth.To == c.scheme.depth
	a, columnBytes := c.bandOfA(rows)
	sums := c.at(c.scratch.sums)
	if c.scheme.depth > c.depthBlock {
		sums = unsafe.Add(sums, (rows.From-c.rows.From)*c.scratch.sumsRow)
	}
	// The result's rows count through the groups too.
	resultRows := block.Range{From: c.group*c.scheme.rows + rows.From, To: c.group*c.scheme.rows + rows.To}
	unstored := c.columns.From
	storeUpTo := func(column int) {
		if last && unstored < column {
			from := unsafe.Add(sums, (unstored-c.columns.From)*k.Size)
			c.output.Store(c.f, resultRows, block.Range{From: unstored, To: column}, from, c.scratch.sumsRow, c.at(c.scratch.temp))
		}
	}
	for column := c.columns.From; column < c.columns.To; column += k.Panel {
		width, offset := min(k.Panel, c.columns.To-column), (column-c.columns.From)*k.Size
		tile := ukernel.Tile{
			Columns: width, Depth: c.depth.Len(), A: a, AColumn: columnBytes,
			B: ukernel.Matrix{At: unsafe.Add(c.panels, offset*c.depth.Len()), Row: block.RoundUp(width, k.Lanes) * k.Size},
			C: ukernel.Downwards(unsafe.Add(sums, offset), c.scratch.sumsRow),
		}
		switch {
		case c.wraps:
			c.addIntegers(&tile, rows.Len())
		case last && c.direct.holds(column, width):
			storeUpTo(column)
			c.storeDirectly(tile, resultRows, column)
			unstored = column + width
		default:
			steps := [...]ukernel.Step{k.Adding(tile.C)}
			tile.Steps = steps[:min(c.depth.From, 1)]
			k.Down(&tile, rows.Len())
		}
	}
	storeUpTo(c.columns.To)
}

// storeDirectly computes the last block of depth for a panel, whose earlier sums are at tile.C.
func (c *cursor) storeDirectly(tile ukernel.Tile, rows block.Range, column int) {
	a, sums := tile.A, tile.C
	var steps [1 + maxSteps]ukernel.Step
	for row, height := rows.From, 0; row < rows.To; row += height {
		height = min(rows.To-row, c.direct.rowsFrom(row))
		tile.A.At = unsafe.Add(a.At, (row-rows.From)*a.Row)
		steps[0] = c.k.Adding(ukernel.Downwards(unsafe.Add(sums.At, (row-rows.From)*sums.Row), sums.Row))
		tile.Steps = c.direct.aim(&tile, c.f, row, column, steps[:min(c.depth.From, 1)])
		c.k.Down(&tile, height)
	}
}

// addIntegers adds a panel's products, exact as float32s, to the 32-bit sums at tile.C.
func (c *cursor) addIntegers(tile *ukernel.Tile, rows int) {
	sums := tile.C
	tile.C = ukernel.Downwards(c.at(c.scratch.fresh), c.k.Panel*c.k.Size)
	c.k.Down(tile, rows)
	for i := range rows {
		totals := unsafe.Slice((*int32)(unsafe.Add(sums.At, i*sums.Row)), tile.Columns)
		if c.depth.From == 0 {
			clear(totals)
		}
		for j, x := range unsafe.Slice((*float32)(unsafe.Add(tile.C.At, i*tile.C.Row)), len(totals)) {
			totals[j] += int32(x)
		}
	}
}
