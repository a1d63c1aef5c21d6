package plan

import (
	"math/bits"

	"github.com/tenslet/tenslet/internal/ir"
)

// ShapeClass is a key that is equal for graphs that the same solvers are likely to suit. Their tensors
// have the same layouts and alignments, and sizes within the same half of an octave. All else is equal.
func ShapeClass(g *ir.Graph) string {
	key := make([]byte, 0, 512)
	for _, op := range g.Ops {
		op = ir.Clone(op)
		var scratch [ir.UsualOperands]ir.Operand
		for _, o := range ir.AppendOperands(scratch[:0], op) {
			sizes := o.Desc
			for axis, stride := range sizes.Strides[:sizes.Rank] {
				inner := 0 // the axes with smaller strides
				for _, other := range sizes.Strides[:sizes.Rank] {
					if other < stride {
						inner++
					}
				}
				o.Dims[axis], o.Strides[axis] = sizeClass(sizes.Dims[axis]), (min(stride, 2)*ir.MaxRank+inner)*4+alignment(stride)
			}
			o.Offset, key = alignment(o.Offset), append(key, byte(o.Buffer))
		}
		key = ir.AppendKey(key, op)
	}
	return string(key)
}

// alignment is log₂ of the largest power of 2, up to 8, that divides n.
func alignment(n int) int { return bits.TrailingZeros(uint(n | 8)) }

// sizeClass keeps a small size, and of a larger one its two leading bits and its alignment.
func sizeClass(n int) int {
	if n < 16 {
		return n
	}
	shift := bits.Len(uint(n)) - 2
	return n>>shift<<shift | alignment(n)
}
