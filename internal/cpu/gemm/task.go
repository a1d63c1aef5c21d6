package gemm

import (
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/block"
	"github.com/tenslet/tenslet/internal/cpu/gather"
	"github.com/tenslet/tenslet/internal/cpu/ukernel"
	"github.com/tenslet/tenslet/internal/cpu/workers"
)

// box is part of a product's loops.
type box struct{ groups, rows, columns, depth block.Range }

// cursor walks a task's part of a product, one block of B at a time.
type cursor struct {
	*kernel
	f      *backend.Frame
	memory unsafe.Pointer
	// now and next are blocks of part, in one group each. After the last, next has no group.
	part, now, next box
	slice           int
	// panels is the block of B, packed.
	panels unsafe.Pointer
}

func (k *kernel) multiplyPart(f *backend.Frame, w *workers.Worker, i int) {
	c := cursor{kernel: k, f: f, memory: w.Scratch(int(k.scratch.bytes))}
	c.part.rows, i = block.Pick(i, k.rows, k.task.rows)
	c.part.columns, i = block.Pick(i, k.columns, k.task.columns)
	c.part.groups, c.slice = block.Pick(i, k.groups, k.task.groups)
	c.part.depth = block.UpTo(c.slice*k.sliceDepth, k.sliceDepth, k.depth)
	c.next = box{
		block.Span(c.part.groups.From, 1), firstOf(c.part.rows, k.rowBlock),
		firstOf(c.part.columns, k.blockWidth), firstOf(c.part.depth, k.depthBlock),
	}
	for c.next.groups.Len() > 0 {
		c.now = c.next
		c.advance()
		c.multiplyBlock()
	}
}

func (c *cursor) advance() {
	next, part := &c.next, &c.part
	var more bool
	if c.keptA {
		more = !wraps(&next.columns, part.columns, c.blockWidth) || !wraps(&next.depth, part.depth, c.depthBlock)
	} else {
		more = !wraps(&next.depth, part.depth, c.depthBlock) || !wraps(&next.rows, part.rows, c.rowBlock) || !wraps(&next.columns, part.columns, c.blockWidth)
	}
	if !more && wraps(&next.groups, part.groups, 1) {
		next.groups = block.Range{}
	}
}

// hasA reports whether the rows of A for a block are still there from an earlier one.
func (c *cursor) hasA(b *box) bool { return c.keptA && b.columns.From > c.part.columns.From }

func firstOf(r block.Range, most int) block.Range { return block.UpTo(r.From, most, r.To) }

// wraps moves r to the next block of within, and reports whether that is the first again.
func wraps(r *block.Range, within block.Range, size int) bool {
	if r.To == within.To {
		*r = firstOf(within, size)
		return true
	}
	*r = block.UpTo(r.To, size, within.To)
	return false
}

func (c *cursor) at(offset int) unsafe.Pointer { return unsafe.Add(c.memory, offset) }

func (c *cursor) multiplyBlock() {
	group, columns := c.now.groups.From, c.now.columns
	switch c.panels = c.at(c.scratch.b); {
	case c.depth == 0:
	case c.bInPlace:
		if c.b.IsMatrix() {
			columns.From = columns.To - columns.Len()%c.k.Panel
		}
		for column := columns.From; column < columns.To; column += c.k.Panel {
			if panel := block.UpTo(column, c.k.Panel, columns.To); !c.liesInPlace(panel) {
				c.pack(panel)
			}
		}
	case c.task.b == byEachTask:
		c.pack(columns)
	default:
		c.panels = c.packedB(c.f, group, c.now.depth, columns.From)
	}
	for band := c.bandFrom(c.now.rows.From, c.now.rows); band.Len() > 0; band = c.bandFrom(band.To, c.now.rows) {
		c.multiplyBand(band)
	}
}

func (c *cursor) bandFrom(row int, rows block.Range) block.Range {
	if c.overlap != nil {
		rows.To = min(rows.To, block.RoundUp(row+1, c.overlap.run))
	}
	if rows.To-row <= maxBandRows {
		return block.Range{From: row, To: rows.To}
	}
	return block.Span(row, bandRows)
}

// liesInPlace reports whether a panel of B is whole vectors within one run.
func (c *cursor) liesInPlace(panel block.Range) bool {
	run := c.b.Lanes.Inner().Size
	return panel.Len()%c.k.Lanes == 0 && panel.From%run+panel.Len() <= run
}

func (c *cursor) packedPanel(column int) unsafe.Pointer {
	return unsafe.Add(c.panels, (column-c.now.columns.From)*c.now.depth.Len()*c.k.Size)
}

func (c *cursor) pack(columns block.Range) {
	packPanels(c.k, c.b, c.packedPanel(columns.From), c.at(c.scratch.temp),
		c.f.Pointer(c.B.Tensor), c.bGroups.Offset(c.now.groups.From), c.now.depth, columns)
}

// inPlace is the address of an element of a factor that has no window.
func (c *cursor) inPlace(f Factor, g *gather.Gatherer, groups gather.Space, line, lane int) unsafe.Pointer {
	offset := g.Offset + groups.Offset(c.now.groups.From) + g.Lines.Offset(line) + g.Lanes.Offset(lane)
	return unsafe.Add(c.f.Pointer(f.Tensor), offset*c.k.Size)
}

// bandOfA returns rows of A for the block's depth, and the bytes between their elements.
func (c *cursor) bandOfA(rows block.Range) (a ukernel.Matrix, columnBytes int) {
	size, group, depth := c.k.Size, c.now.groups.From, c.now.depth
	switch {
	case c.depth == 0:
		return ukernel.Downwards(c.memory, 0), 0
	case c.aInPlace:
		return ukernel.Downwards(c.inPlace(c.A, c.a, c.aGroups, rows.From, depth.From), c.a.Lines[0].Stride*size), c.a.Lanes[0].Stride * size
	case c.task.a != byEachTask:
		return ukernel.Downwards(c.packedA(c.f, group, rows.From, depth.From), c.depth*size), size
	}
	to := gather.Target{At: c.at(c.scratch.a), LineBytes: c.scratch.aRow, Temp: c.at(c.scratch.temp)}
	if o := c.overlap; o != nil {
		lanes := block.Span(0, o.Lanes.Count())
		to.LineBytes = lanes.Len() * size
		o.Gather(&to, c.f.Pointer(c.A.Tensor), c.aGroups.Offset(group), o.lines(rows), lanes)
		return ukernel.Downwards(to.At, o.step*to.LineBytes), size
	}
	if c.keptA {
		to.At = unsafe.Add(to.At, (rows.From-c.part.rows.From)*to.LineBytes)
	}
	if !c.hasA(&c.now) {
		c.a.Gather(&to, c.f.Pointer(c.A.Tensor), c.aGroups.Offset(group), rows, depth)
	}
	return ukernel.Downwards(to.At, to.LineBytes), size
}

func (c *cursor) panelOfB(column, width int) ukernel.Matrix {
	if c.bInPlace && c.liesInPlace(block.Span(column, width)) {
		return ukernel.Matrix{At: c.inPlace(c.B, c.b, c.bGroups, c.now.depth.From, column), Row: c.b.Lines[0].Stride * c.k.Size}
	}
	return ukernel.Matrix{At: c.packedPanel(column), Row: block.RoundUp(width, c.k.Lanes) * c.k.Size}
}

// sumsOf is where a band's sums wait, from the block's first column. The rows count through the groups too.
func (c *cursor) sumsOf(rows block.Range) (at unsafe.Pointer, rowBytes int) {
	if c.slices.Count > 1 {
		return c.slices.At(c.f, c.slice, rows.From, c.now.columns.From), c.slices.RowBytes
	}
	at = c.at(c.scratch.sums)
	if c.depth > c.depthBlock {
		at = unsafe.Add(at, (rows.From-c.now.groups.From*c.rows-c.now.rows.From)*c.scratch.sumsRow)
		if c.keptA {
			at = unsafe.Add(at, (c.now.columns.From-c.part.columns.From)*c.k.Size)
		}
	}
	return at, c.scratch.sumsRow
}

func (c *cursor) multiplyBand(band block.Range) {
	k, columns, rows := c.k, c.now.columns, band.Shifted(c.now.groups.From*c.rows)
	last, earlier := c.slices.Count == 1 && c.now.depth.To == c.depth, min(c.now.depth.From-c.part.depth.From, 1)
	sums, rowBytes := c.sumsOf(rows)
	unstored := columns.From
	storeUpTo := func(column int) {
		if last && unstored < column {
			from := unsafe.Add(sums, (unstored-columns.From)*k.Size)
			c.output.Store(c.f, rows, block.Range{From: unstored, To: column}, from, rowBytes, c.at(c.scratch.temp))
		}
	}
	var steps [1 + maxSteps]ukernel.Step
	tile := ukernel.Tile{Depth: c.now.depth.Len()}
	a, aColumn := c.bandOfA(band)
	tile.AColumn, tile.Ahead = aColumn, c.foresee(band)
	column := columns.From
	if panels := columns.Len() / k.Panel; c.streams && panels > 0 && !last {
		next := k.Panel * k.Size
		tile.Columns, tile.A, tile.B, tile.C = k.Panel, ukernel.Matrix{At: a.At, Row: a.Row}, c.panelOfB(column, k.Panel), ukernel.Matrix{At: sums, Row: rowBytes, Next: next}
		tile.B.Next, steps[0], tile.Steps = next, k.Adding(tile.C), steps[:earlier]
		k.Line(&tile, rows.Len(), panels)
		column += panels * k.Panel
	}
	for ; column < columns.To; column += k.Panel {
		width := min(k.Panel, columns.To-column)
		waiting := ukernel.Downwards(unsafe.Add(sums, (column-columns.From)*k.Size), rowBytes)
		tile.Columns, tile.A, tile.B, tile.C = width, a, c.panelOfB(column, width), waiting
		switch {
		case c.integers:
			c.addIntegers(&tile, rows.Len())
		case last && c.direct.holds(column, width):
			storeUpTo(column)
			for down := block.WithinRun(rows, c.direct.rowRun); down.Len() > 0; down = block.WithinRun(rows.After(down), c.direct.rowRun) {
				tile.A.At = unsafe.Add(a.At, (down.From-rows.From)*a.Row)
				steps[0] = k.Adding(ukernel.Downwards(unsafe.Add(waiting.At, (down.From-rows.From)*rowBytes), rowBytes))
				tile.Steps = c.direct.aim(&tile, c.f, down.From, column, steps[:earlier])
				k.Down(&tile, down.Len())
			}
			unstored = column + width
		default:
			steps[0], tile.Steps = k.Adding(waiting), steps[:earlier]
			k.Down(&tile, rows.Len())
		}
	}
	storeUpTo(columns.To)
}

// foresee lists what to fetch during a band: its part of the result, the next
// band of A, and a share of the next block of B.
func (c *cursor) foresee(band block.Range) ukernel.Prefetch {
	if !c.fetchesA && !c.fetchesB && !c.fetchesResult && !c.fetchesInputs {
		return ukernel.Prefetch{}
	}
	f := (*gather.Footprint)(c.at(c.scratch.footprint))
	f.Reset()
	if c.fetchesResult && c.slices.Count == 1 && c.now.depth.To == c.depth {
		c.output.Foresee(f, c.f, band.Shifted(c.now.groups.From*c.rows), c.now.columns)
	}
	size, next := c.k.Size, &c.now
	rows := c.bandFrom(band.To, next.rows)
	if rows.Len() == 0 {
		next = &c.next
		rows = c.bandFrom(next.rows.From, next.rows)
	}
	if c.fetchesInputs && next.groups.Len() > 0 && c.slices.Count == 1 && next.depth.To == c.depth {
		foresee(c.output.farInputs, f, c.f, rows.Shifted(next.groups.From*c.rows), next.columns)
	}
	if group := next.groups.From; c.fetchesA && next.groups.Len() > 0 && !c.hasA(next) {
		if o := c.overlap; o != nil {
			o.Foresee(f, c.f.Pointer(c.A.Tensor), c.aGroups.Offset(group), o.lines(rows), block.Span(0, o.Lanes.Count()), gather.Whole)
		} else if c.task.a == byEachTask {
			c.a.Foresee(f, c.f.Pointer(c.A.Tensor), c.aGroups.Offset(group), rows, next.depth, gather.Whole)
		} else {
			f.Add(uintptr(c.packedA(c.f, group, rows.From, next.depth.From)), next.depth.Len()*size, rows.Len(), c.depth*size)
		}
	}
	// Only the last rows share in fetching B, so that it is still there when it is needed.
	parts := min(c.now.rows.Len(), 16*bandRows)
	part := band.Shifted(parts - c.now.rows.To)
	part.From = max(part.From, 0)
	if next, group := &c.next, c.next.groups.From; c.fetchesB && part.Len() > 0 && next.groups.Len() > 0 {
		if c.task.b == byEachTask {
			c.b.Foresee(f, c.f.Pointer(c.B.Tensor), c.bGroups.Offset(group), next.depth, next.columns, gather.Share{Range: part, Of: parts})
		} else {
			each := next.depth.Len() * block.RoundUp(next.columns.Len(), c.k.Lanes) * size / parts
			f.Add(uintptr(c.packedB(c.f, group, next.depth, next.columns.From))+uintptr(part.From*each), part.Len()*each, 1, 0)
		}
	}
	return f.Prefetch(c.k, ukernel.TileTurns(band.Len(), c.now.depth.Len()*block.Count(c.now.columns.Len(), c.k.Panel)))
}

// addIntegers adds a panel's products, exact as float32s, to the 32-bit sums at tile.C.
func (c *cursor) addIntegers(tile *ukernel.Tile, rows int) {
	sums, fresh, freshRow := tile.C, c.at(c.scratch.fresh), c.k.Panel*c.k.Size
	tile.C = ukernel.Downwards(fresh, freshRow)
	c.k.Down(tile, rows)
	for i := range rows {
		totals := unsafe.Slice((*int32)(unsafe.Add(sums.At, i*sums.Row)), tile.Columns)
		if c.now.depth.From == 0 {
			clear(totals)
		}
		for j, x := range unsafe.Slice((*float32)(unsafe.Add(fresh, i*freshRow)), len(totals)) {
			totals[j] += int32(x)
		}
	}
}
