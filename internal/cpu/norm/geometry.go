package norm

import (
	"slices"

	"github.com/tenslet/tenslet/internal/cpu/vec"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
)

// geometry views a tensor as a matrix of rows × terms, where the terms of a row are reduced together. rowsPerStat consecutive
// rows share one statistic: a group norm, for instance, has a row for each channel where that keeps the vector loops long.
type geometry struct {
	x                  ir.Desc
	keptAxes, rowAxes  []int
	termAxes           []int
	terms, rowsPerStat int
	// columnReduce says that each vector lane holds a different row, as in an NHWC batch norm, so the loop nest sees
	// the transpose. The rows then come in slabs of slabRows that are adjacent in memory; otherwise all are one slab.
	columnReduce bool
	// abreast, if not 0, says that this holds only after a transpose into scratch memory, because the rows have too few
	// terms to vectorise, and too few lie side by side. In x they then come in runs of so many.
	abreast  int
	layout   vec.Layout
	slabRows int
	// A block is rows of one slab that are processed together, a chunk of their terms at a time.
	blocks vec.Split
	slabs  int
	chunk  int
	// splits divides the terms among tasks, as split-K does, when a block is too large for one.
	splits vec.Split
	// staged lists the tensors that have a transposed copy.
	staged []stagedTensor
}

// Sizes in elements.
const (
	shortRow             = 64
	minRowTerms          = 40 // shorter rows are faster transposed: 3 times at 10 terms, and as fast at 48
	maxAbreast, minSlabs = 128, 8
	smallSlab            = 1 << 10
	transposedTarget     = 4 << 10
	blockTarget          = 16 << 10
	segmentTarget        = 4 << 10
	segmentsTarget       = 256 << 10
	slabTarget           = 32 << 10 // for a column reduction, whose terms are far apart in memory
	maxBlock             = 2 << 20  // a core's part of L3
	maxRows              = 4 << 10
	rowChunk             = 64 << 10
	columnChunk          = 128 // these terms are added serially
	enoughBlocks         = 16
	enoughTasks          = 128
)

// newGeometry takes the reduced axes. Those that are also in separate become row axes, and
// their partials are merged afterwards. Rows of fewer than minTerms terms are transposed.
func newGeometry(x ir.Desc, axes, separate ir.Axes, minTerms int) *geometry {
	g := &geometry{x: x}
	order := slices.DeleteFunc(x.Order(), func(axis int) bool { return x.Dims[axis] == 1 })
	separate |= shortInnerAxes(x, order, axes&^separate)
	var mergedAxes []int
	outer := 0 // the kept axes outside the innermost axis of the terms
	for _, axis := range order {
		switch {
		case !axes.Has(axis):
			g.keptAxes = append(g.keptAxes, axis)
		case separate.Has(axis):
			mergedAxes = append(mergedAxes, axis)
		default:
			g.termAxes, outer = append(g.termAxes, axis), len(g.keptAxes)
		}
	}
	g.rowAxes = slices.Concat(g.keptAxes, mergedAxes)
	g.terms, g.rowsPerStat = g.count(g.termAxes), g.count(mergedAxes)
	g.columnReduce = len(order) > 0 && !slices.Contains(g.termAxes, order[len(order)-1])
	if abreast := g.count(g.rowAxes[outer:]); g.suitsTranspose(order, abreast, minTerms) {
		g.columnReduce, g.abreast, outer = true, abreast, 0
	}
	if g.rowsPerStat == 1 && g.terms*g.count(g.rowAxes[outer:]) < smallSlab {
		outer = 0 // the loop nest joins the slabs
	}
	if g.layout = (vec.Layout{Shape: x.Shape(), Rows: g.rowAxes, Columns: g.termAxes}); g.columnReduce {
		g.layout.Rows, g.layout.Columns = slices.Concat(g.rowAxes[:outer], g.termAxes), g.rowAxes[outer:]
	} else {
		outer = 0
	}
	g.slabs, g.slabRows = g.count(g.rowAxes[:outer]), g.count(g.rowAxes[outer:])
	g.partition()
	return g
}

// suitsTranspose reports whether x is a packed [slab][term][row], with many small slabs.
func (g *geometry) suitsTranspose(order []int, abreast, minTerms int) bool {
	if len(g.termAxes) == 0 || g.rowsPerStat != 1 || g.count(g.rowAxes) < max(shortRow, minSlabs*abreast) || !g.x.SameLayout(g.x.PackedIn(g.x.Order())) {
		return false
	}
	if first := slices.Index(order, g.termAxes[0]); !slices.Equal(order[first:][:len(g.termAxes)], g.termAxes) {
		return false
	}
	return g.terms < minTerms && abreast == 1 || g.terms <= columnChunk && 1 < abreast && abreast < maxAbreast && g.terms*abreast <= smallSlab
}

// shortInnerAxes returns the innermost reduced axes, if they make a short loop and enough other terms lie outside a kept axis.
func shortInnerAxes(x ir.Desc, order []int, terms ir.Axes) ir.Axes {
	var inner ir.Axes
	for _, axis := range slices.Backward(order) {
		if !terms.Has(axis) {
			break
		}
		inner |= ir.AxesOf(axis)
	}
	if inner.Count(x) < shortRow && (terms&^inner).Count(x) >= 16 {
		return inner
	}
	return 0
}

func (g *geometry) count(axes []int) int { return vec.Count(g.x.Shape(), axes) }
func (g *geometry) rows() int            { return g.slabs * g.slabRows }
func (g *geometry) blockCount() int      { return g.slabs * g.blocks.Count() }

func (g *geometry) partition() {
	rows, unit := blockTarget/g.terms, g.rowsPerStat
	if g.chunk = rowChunk; g.columnReduce {
		if g.chunk, rows = columnChunk, max(slabTarget/g.terms, 256); g.terms > 4*columnChunk {
			rows = maxRows
		}
		if g.slabRows < vec.ShortLoop { // rows are coalesced, so each lane adds only a part of the terms
			g.chunk *= 8
		}
		if g.abreast > 0 {
			unit = max(g.abreast, 128/g.abreast*g.abreast)
			rows = max(transposedTarget/g.terms, unit)
		}
		for unit%16 != 0 && unit < 256 && g.abreast == 0 {
			unit *= 2
		}
	} else if loops := vec.CoalesceAxes(expr.Program{}, g.x.Shape(), g.termAxes, []vec.Operand{{Tensor: &ir.Tensor{Desc: g.x}}}); len(loops) > 1 {
		// A row's terms lie in several contiguous segments, as in an NCHW batch norm. Taking adjacent rows together lengthens them.
		rows = max(rows, min(segmentTarget/g.count(loops[len(loops)-1]), segmentsTarget/g.terms))
	}
	g.blocks = vec.SplitEvenly(g.slabRows, min(rows, maxRows), unit)
	g.splits = vec.Split{Total: g.terms, Size: g.terms}
	if elements := g.blocks.Size * g.terms; elements > maxBlock || elements > 2*vec.TaskElements && g.blockCount() < enoughBlocks {
		splits := min(max(enoughTasks/g.blockCount(), 2), elements/vec.TaskElements)
		g.splits = vec.SplitEvenly(g.terms, max(g.terms/splits, 32), 16)
	}
}

// span is some terms of some consecutive rows of one slab.
type span struct{ row, rows, term, terms int }

func (g *geometry) blockSpan(i int) span {
	first, count := g.blocks.Chunk(i % g.blocks.Count())
	return span{i/g.blocks.Count()*g.slabRows + first, count, 0, g.terms}
}

func (g *geometry) nestBlock(s span) vec.Block {
	if g.columnReduce {
		return vec.Block{Row: s.row/g.slabRows*g.terms + s.term, Column: s.row % g.slabRows, Rows: s.terms, Columns: s.rows}
	}
	return vec.Block{Row: s.row, Column: s.term, Rows: s.rows, Columns: s.terms}
}

// variesWithin reports whether a parameter has a dimension above 1 on one of the axes.
func variesWithin(parameter ir.Desc, axes []int) bool {
	return slices.ContainsFunc(axes, func(axis int) bool { return parameter.Dims[axis] > 1 })
}

// slabAxes are the axes that index a slab's rows.
func (g *geometry) slabAxes() []int {
	if g.columnReduce {
		return g.layout.Columns
	}
	return g.layout.Rows
}

// blockStride is the distance in t from one block to the next, if t has a constant stride within a slab.
func (g *geometry) blockStride(t *ir.Tensor) int {
	axes := g.slabAxes()
	return g.blocks.Size * t.Strides[axes[len(axes)-1]]
}
