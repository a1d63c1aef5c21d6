package igemm

import (
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// scaleTensor holds an operand's F32 scales, one for each block of its M or N by blockK of K. tensor is nil if it has none.
type scaleTensor struct {
	tensor *ir.Tensor
	// offset takes the batch's coordinates, and the block's as M and K, for either operand.
	offset affine
	// A block that spans its whole axis is wholeAxis long.
	block, blockK int
}

// wholeAxis exceeds every index.
const wholeAxis = 1<<31 - 1

func (s *scaleTensor) variesAlongK() bool { return s.tensor != nil && s.blockK != wholeAxis }

type scaleParams struct {
	First         gpu.Pointer
	Block, BlockK kernel.Divisor
}

func (s *scaleTensor) params() scaleParams {
	return scaleParams{Block: kernel.NewDivisor(s.block), BlockK: kernel.NewDivisor(s.blockK)}
}

// scaling is how a kernel applies scales. cp.async gathers those of a tile into
// a slot of shared memory: one for each RowSpan rows, and then one for each Span columns.
type scaling struct {
	// Rows and Columns count the slot's scales. Either may be 0.
	Rows, Columns int
	// RowSpan is 1 or a multiple of mmaM, and Span 1 or a multiple of mmaN.
	RowSpan, Span int
	// Vector is how many scales of rows, and of columns, one copy takes.
	Vector [2]int
	// PerKTile scales each k-tile's partial sums as they are promoted. Otherwise the final accumulators are scaled.
	PerKTile bool
	// FirstMap is the map of A's offsets. B's follows it.
	FirstMap int
}

const scaleBytes = 4

func (g *gemm) scaling(tile tileShape, warpN int) (s scaling) {
	a, b := &g.scales[0], &g.scales[1]
	if s.PerKTile = a.variesAlongK() || b.variesAlongK(); a.tensor != nil {
		if s.RowSpan = 1; s.PerKTile && g.ragged != dimM { // a group starts at any row
			s.RowSpan = a.span(tile.M, mmaM)
		}
		s.Rows, s.Vector[0] = tile.M/s.RowSpan, g.scaleVector(a, dimM)
	}
	if b.tensor != nil {
		s.Span = b.span(warpN, mmaN)
		s.Columns, s.Vector[1] = tile.N/s.Span, g.scaleVector(b, dimN)
	}
	return s
}

// span is how many rows or columns share a scale in every tile of so many, if that is a multiple of unit, and otherwise 1.
func (s *scaleTensor) span(extent, unit int) int {
	if s.block == wholeAxis {
		return extent
	} else if span := gcd(s.block, extent); span%unit == 0 {
		return span
	}
	return 1
}

// scaleVector is 16 bytes of scales if each k-tile copies them, and every tile's are made of such aligned vectors.
func (g *gemm) scaleVector(s *scaleTensor, dim gemmDim) int {
	const vector = ir.VectorBytes / scaleBytes
	rest := s.offset
	rest.coeff[dimM][0] = 0
	if s.variesAlongK() && s.block == 1 && s.offset.coeff[dimM][0] == 1 && dim != g.ragged && g.size(dim)%vector == 0 && g.alwaysMultiple(rest, vector) && s.tensor.Aligned() {
		return vector
	}
	return 1
}

// firstColumn is the place in a slot of the columns' scales, which may be copied as vectors.
func (s scaling) firstColumn() int {
	return kernel.CeilDiv(s.Rows*scaleBytes, ir.VectorBytes) * ir.VectorBytes
}

// copies is the most instructions that one of so many threads issues to fill a slot.
func (s scaling) copies(threads int) int {
	return kernel.CeilDiv(s.Rows, threads*max(s.Vector[0], 1)) + kernel.CeilDiv(s.Columns, threads*max(s.Vector[1], 1))
}

func (s scaling) present() bool { return s.Rows+s.Columns > 0 }

// inMainloop is s if it scales each k-tile, and otherwise none.
func (s scaling) inMainloop() scaling {
	if s.PerKTile {
		return s
	}
	return scaling{}
}

// slotBytes keeps what follows a slot aligned with the banks.
func (s scaling) slotBytes() int {
	return kernel.CeilDiv(s.firstColumn()+s.Columns*scaleBytes, swizzleBytes) * swizzleBytes
}

// promotionOps is the instructions that promoting one accumulator takes.
func (s scaling) promotionOps() int {
	if s.PerKTile && s.RowSpan == 1 && s.Span == 1 {
		return 2
	}
	return 1
}

// addScaleMaps appends the maps of g's scales, if it has any, and returns scaling.FirstMap.
func (g *gemm) addScaleMaps(table *indexTable) (first int) {
	if g.scales[0].tensor != nil || g.scales[1].tensor != nil {
		first = table.maps
		table.add(g.scales[0].offset, 0)
		table.add(g.scales[1].offset, 0)
	}
	return first
}

// copier returns a function with which so many threads start copying to a slot a work tile's scales at some k, where wanted holds.
func (s scaling) copier(x *indexer, p *[2]scaleParams, work workTile, thread ptx.Value, threads int) func(slot, k, wanted ptx.Value) {
	b, counts := x.b, [2]int{s.Rows, s.Columns}
	var offsets [2][]ptx.Value
	for operand, count := range counts {
		start, span, vector := [...]ptx.Value{work.m, work.n}[operand], [...]int{s.RowSpan, s.Span}[operand], s.Vector[operand]
		last := b.Param(&x.p.Size[dimM+gemmDim(operand)]).Sub(vector)
		for first := 0; first < count; first += threads * vector {
			block := p[operand].Block.Div(thread.MulAdd(vector, first).Min(count-vector).MulAdd(span, start).Min(last))
			offsets[operand] = append(offsets[operand], x.addTerms(x.origin(s.FirstMap+operand, false), s.FirstMap+operand, dimM, []ptx.Value{block}))
		}
	}
	return func(slot, k, wanted ptx.Value) {
		for operand, count := range counts {
			if count == 0 {
				continue
			}
			alongK := b.Int(0)
			if s.PerKTile {
				alongK = x.addTerms(alongK, s.FirstMap+operand, dimK, []ptx.Value{p[operand].BlockK.Div(k)})
			}
			vectors, bytes := count/s.Vector[operand], s.Vector[operand]*scaleBytes
			base, to := pointerAt(b.Param(&p[operand].First), alongK, ir.F32), ptx.Shared(thread.MulAdd(bytes, slot)).Plus(operand*s.firstColumn())
			for i, offset := range offsets[operand] {
				exists := b.True()
				if (i+1)*threads > vectors {
					exists = thread.Lt(vectors - i*threads)
				}
				from := elementAt(base, offset, ir.F32)
				b.When(exists, func() { b.CopyAsync(to.Plus(i*threads*bytes), from, bytes, wanted) })
			}
		}
	}
}

// readRows loads from a slot the scales of a lane's upper and lower row, in the fragment that starts at a row of the tile.
func (s scaling) readRows(slot, row ptx.Value) []ptx.Value {
	if s.Rows == 0 {
		return nil
	} else if s.RowSpan > 1 {
		shared := ptx.Shared(row.Div(s.RowSpan).MulAdd(scaleBytes, slot)).Load(ptx.F32)
		return []ptx.Value{shared, shared}
	}
	at := ptx.Shared(row.Add(row.Builder().LaneRow()).MulAdd(scaleBytes, slot))
	return []ptx.Value{at.Load(ptx.F32), at.Plus(8 * scaleBytes).Load(ptx.F32)}
}

// readColumns loads from a slot the scales of a lane's columns, two in each mmaN, among
// the n that start first columns past a warp's column. It repeats a Value for those that share a scale.
func (s scaling) readColumns(slot, warpColumn ptx.Value, first, n int) (scales []ptx.Value) {
	if s.Columns == 0 {
		return nil
	}
	own := warpColumn.Div(s.Span)
	if s.Span == 1 {
		own = own.Add(slot.Builder().LaneColumn())
	}
	at := ptx.Shared(own.MulAdd(scaleBytes, slot)).Plus(s.firstColumn())
	for column := first; column < first+n; column += mmaN {
		switch {
		case s.Span == 1:
			scales = append(scales, at.Plus(column*scaleBytes).LoadVector(ptx.F32, 2)...)
		case column == first || column%s.Span == 0:
			shared := at.Plus(column / s.Span * scaleBytes).Load(ptx.F32)
			scales = append(scales, shared, shared)
		default:
			scales = append(scales, scales[len(scales)-2:]...)
		}
	}
	return scales
}

// scaleFactors holds, for each register of a fragment, the values that scale it: at most two.
type scaleFactors [][]ptx.Value

// factors combines scales for a fragment of n columns. Where rows or columns share a scale, it is multiplied by the others' first.
func (s scaling) factors(rows, columns []ptx.Value, n int) scaleFactors {
	factors, products := make(scaleFactors, n/2), map[[2]ptx.Value]ptx.Value{}
	for i := range factors {
		if columns != nil {
			factors[i] = append(factors[i], columns[i/4*2+i%2])
		}
		if rows != nil {
			factors[i] = append(factors[i], rows[ptx.RowHalf(i)])
		}
		if len(factors[i]) == 2 && max(s.RowSpan, s.Span) > 1 {
			pair := [2]ptx.Value(factors[i])
			if !products[pair].Valid() {
				products[pair] = pair[0].Mul(pair[1])
			}
			factors[i] = []ptx.Value{products[pair]}
		}
	}
	return factors
}

// promote adds partial sums, times their factors, to the accumulators.
func promote(acc, partial ptx.Accumulator, factors scaleFactors) {
	for i, sum := range partial {
		switch f := factors[i]; len(f) {
		case 0:
			acc[i].Set(sum.Add(acc[i]))
		case 1:
			acc[i].Set(sum.MulAdd(f[0], acc[i]))
		default:
			acc[i].Set(sum.Mul(f[0]).MulAdd(f[1], acc[i]))
		}
	}
}

// scaleAccumulators applies a slot's scales to a warp's final fragments, which start at a row and column of the tile, rowStep apart.
func (s scaling) scaleAccumulators(acc []ptx.Accumulator, slot, row, column ptx.Value, rowStep int) {
	columns := s.readColumns(slot, column, 0, acc[0].N())
	for i, fragment := range acc {
		for j, factors := range s.factors(s.readRows(slot, row.Add(i*rowStep)), columns, fragment.N()) {
			for _, factor := range factors {
				fragment[j].Set(fragment[j].Mul(factor))
			}
		}
	}
}
