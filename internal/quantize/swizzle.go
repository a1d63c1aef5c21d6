package quantize

import (
	"slices"

	"github.com/tenslet/tenslet/internal/ir"
)

// NVIDIA's block-scaled tensor cores take a matrix of scales in tiles of 128 rows and 4 columns, in row-major
// order. Within a tile, scale (r, c) is at (r mod 32)·16 + ⌊r/32⌋·4 + c. The padding holds zeros.
const (
	tileRows    = 128
	tileColumns = 4
)

// MaxSwizzledRank is the greatest rank of a batch of swizzled matrices.
const MaxSwizzledRank = ir.MaxRank - 3

// Padded is d, packed, with its last two dimensions rounded up to whole tiles.
func Padded(d ir.Desc) ir.Desc {
	for i, tile := range [...]int{tileRows, tileColumns} {
		size := &d.Dims[d.Rank-2+i]
		*size = (*size + tile - 1) / tile * tile
	}
	return d.Packed()
}

// tiles views a padded temporary and the swizzled memory as […, tile row, 4, 32, tile column, 4].
func tiles(padded, memory ir.Tensor) (plain, swizzled ir.Tensor) {
	r := padded.Rank - 2
	dims := slices.Concat(padded.Shape()[:r], []int{padded.Dims[r] / tileRows, 4, 32, padded.Dims[r+1] / tileColumns, tileColumns})
	plain = padded.With(ir.Packed(padded.Type, dims...))
	swizzled = memory.With(plain.Desc)
	for axis := range r {
		swizzled.Strides[axis] = max(swizzled.Strides[axis], memory.Strides[axis])
	}
	copy(swizzled.Strides[r+1:], []int{tileColumns, 4 * tileColumns, tileRows * tileColumns, 1})
	return plain, swizzled
}

func unpadded(padded ir.Tensor, d ir.Desc) ir.Tensor {
	padded.Dims = d.Dims
	return padded
}

// Unswizzle returns a row-major copy of swizzled scales. Of their strides, only a batch stride that leaves a gap counts.
func Unswizzle(g *ir.Graph, memory ir.Tensor) ir.Tensor {
	padded := g.Temp(Padded(memory.Desc))
	g.Add(ir.Copy(tiles(padded, memory)))
	return unpadded(padded, memory.Desc)
}

// UnswizzleStacked is Unswizzle for a batch that was swizzled as one matrix, with its members side by side.
// Transformer Engine stores the scales of columns so. No stride counts.
func UnswizzleStacked(g *ir.Graph, memory ir.Tensor) ir.Tensor {
	padded := g.Temp(Padded(memory.Desc))
	plain, swizzled := tiles(padded, memory)
	r, stride := padded.Rank-2, tileRows*padded.Dims[padded.Rank-1]
	for axis := r - 1; axis >= 0; axis-- {
		swizzled.Strides[axis], stride = stride, stride*padded.Dims[axis]
	}
	swizzled.Strides[r] = stride
	g.Add(ir.Copy(plain, swizzled))
	return unpadded(padded, memory.Desc)
}

// Swizzle is the inverse of Unswizzle. It returns the tensor to write, and what to call after writing it.
func Swizzle(g *ir.Graph, memory ir.Tensor) (scales ir.Tensor, finish func()) {
	padded := g.Temp(Padded(memory.Desc))
	if !padded.SameShape(memory.Desc) {
		g.Add(ir.Fill(padded, ir.Fixed(0)))
	}
	return unpadded(padded, memory.Desc), func() {
		plain, swizzled := tiles(padded, memory)
		g.Add(ir.Copy(swizzled, plain))
	}
}
