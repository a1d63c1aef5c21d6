package opgraph

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/quantize"
)

// Dequantize is Y = X·Scale, where each scale serves a block. Block has the blocks' sizes along the last
// axes. If it has only one, that is along the axis which Scale's shape implies.
type Dequantize struct {
	X, Scale, Y *Tensor
	Block       []int
}

// Quantize is quantize.Blocks, with scales that are rounded up. Block is as in Dequantize.
type Quantize struct {
	X, Y, Scale *Tensor
	Block       []int
}

func (n *Dequantize) tensors() (in, out []*Tensor) { return []*Tensor{n.X, n.Scale}, []*Tensor{n.Y} }

func (n *Quantize) tensors() (in, out []*Tensor) { return []*Tensor{n.X}, []*Tensor{n.Y, n.Scale} }

// blocking is the size of a tensor's blocks along each axis.
type blocking []int

// counts is scale with a dimension for each block of x. It reports false if scale has another, which is not that padded to whole tiles.
func (b blocking) counts(x, scale *Tensor, mayRepeat bool) (ir.Desc, bool) {
	d := scale.Desc
	for axis, size := range b {
		d.Dims[axis] = (x.Dims[axis]-1)/size + 1
	}
	padded := d
	if scale.Swizzled {
		padded = b.alongRows(ir.Tensor{Desc: quantize.Padded(b.alongRows(ir.Tensor{Desc: d}).Desc)}).Desc
	}
	for axis, size := range scale.Shape() {
		switch {
		case size == d.Dims[axis], size == padded.Dims[axis]:
		case size == 1 && mayRepeat && (!scale.Swizzled || axis < d.Rank-2):
			d.Dims[axis] = 1
		default:
			return d, false
		}
	}
	return d, true
}

// blockingOf returns the blocks of the quantised tensor x, and scale without its padding.
func blockingOf(x, wide, scale *Tensor, sizes []int, mayRepeat bool) (blocking, ir.Desc, error) {
	switch {
	case !x.SameShape(wide.Desc) || scale.Rank != x.Rank || len(sizes) == 0 || len(sizes) > x.Rank || slices.Min(sizes) < 1:
		return nil, ir.Desc{}, fmt.Errorf("block scaling: x and y have shapes %v and %v, the scales %v and the blocks %v", x.Shape(), wide.Shape(), scale.Shape(), sizes)
	case x.Rank < 2 || x.Rank > quantize.MaxSwizzledRank:
		return nil, ir.Desc{}, unsupportedf("block scaling takes 2 to %d dimensions, not shape %v", quantize.MaxSwizzledRank, x.Shape())
	}
	firstAxes := []int{x.Rank - len(sizes)}
	if len(sizes) == 1 && scale.Swizzled {
		firstAxes = scale.Order()
	} else if len(sizes) == 1 {
		firstAxes = x.Order()
	}
	for _, first := range slices.Backward(firstAxes) {
		b := blocking(slices.Repeat([]int{1}, x.Rank))
		copy(b[first:], sizes)
		if counts, ok := b.counts(x, scale, mayRepeat); ok {
			return b, counts, b.check(scale)
		}
	}
	return nil, ir.Desc{}, fmt.Errorf("block scaling: blocks of %v in shape %v do not give the scales' shape %v", sizes, x.Shape(), scale.Shape())
}

// axes lists those along which a block has more than one element.
func (b blocking) axes() (axes []int) {
	for axis, size := range b {
		if size > 1 {
			axes = append(axes, axis)
		}
	}
	return axes
}

func (b blocking) check(scale *Tensor) error {
	switch axes := b.axes(); {
	case len(axes) > 2:
		return unsupportedf("blocks of %v span more than two axes", b)
	case scale.Swizzled && (len(axes) != 1 || axes[0] < len(b)-2 || scale.Type.Size() != 1):
		return unsupportedf("swizzled scales have 8 bits, and blocks along one of the last two axes; these are %v, for blocks of %v", scale.Type, b)
	}
	return nil
}

// order is that of d's axes in memory, but with the blocks' axes last. It also returns the blocks' sizes along the last two.
func (b blocking) order(d ir.Desc) ([]int, [2]int) {
	order := d.Order()
	slices.SortStableFunc(order, func(i, j int) int { return cmp.Compare(min(b[i], 2), min(b[j], 2)) })
	return order, [2]int{b[order[len(order)-2]], b[order[len(order)-1]]}
}

// alongRows transposes matrices whose blocks run down the columns, as the swizzled layout has them along the rows.
func (b blocking) alongRows(t ir.Tensor) ir.Tensor {
	if b[len(b)-1] == 1 {
		return t.Transposed()
	}
	return t
}

func inverse(order []int) []int {
	undo := make([]int, len(order))
	for i, axis := range order {
		undo[axis] = i
	}
	return undo
}

func (n *Dequantize) emit(t *translator) error {
	sizes, stacked := n.attentionBlock()
	b, counts, err := blockingOf(n.X, n.Y, n.Scale, sizes, true)
	if err != nil {
		return err
	}
	scale := t.read(n.Scale)
	if unswizzle := quantize.Unswizzle; n.Scale.Swizzled && !n.Scale.Virtual {
		if stacked {
			unswizzle = quantize.UnswizzleStacked
		}
		scale = b.alongRows(unswizzle(t.Graph, b.alongRows(scale)))
	}
	if scale.Dims = counts.Dims; !n.Scale.E8M0 {
		scale = t.asFactor(scale)
	}
	order, block := b.order(n.X.Desc)
	element := n.Y.Type
	if !element.IsWideFloat() || n.Y.Packing != ir.Unpacked {
		element = ir.F32
	}
	y := quantize.Dequantize(t.Graph, ir.ScaledOperand{Values: t.read(n.X).Permute(order...), Scale: scale.Permute(order...), Block: block}, element)
	t.define(n.Y, y.Permute(inverse(order)...))
	if last := len(b) - 2; slices.Max(append([]int{1}, b[:last]...)) == 1 {
		t.noteQuantized(n.Y, quantized{x: n.X, scale: scale, block: [2]int(b[last:]), swizzled: n.Scale.Swizzled && !n.Scale.Virtual})
	}
	return nil
}

// asFactor converts to F32 a scale whose type the IR does not take, or would take for E8M0.
func (t *translator) asFactor(scale ir.Tensor) ir.Tensor {
	if !scale.Type.IsFloat() || scale.Type == ir.F64 {
		return t.convert(scale, ir.F32)
	}
	return scale
}

func (n *Quantize) emit(t *translator) error {
	b, counts, err := blockingOf(n.Y, n.X, n.Scale, n.Block, false)
	largest := quantize.Largest(n.Y.Type, n.Y.Packing)
	if err != nil {
		return err
	} else if largest == 0 || !n.Scale.E8M0 && !n.Scale.Type.IsFloat() {
		return unsupportedf("block scaling gives FP8, FP4, int8 or int4, with scales that are floats or E8M0; tensors %d and %d are not such", n.Y.UID, n.Scale.UID)
	}
	scale, finish := t.write(n.Scale), func() {}
	if n.Scale.Swizzled && !n.Scale.Virtual {
		scale, finish = quantize.Swizzle(t.Graph, b.alongRows(scale))
		scale = b.alongRows(scale)
	}
	if !scale.SameShape(counts) {
		t.Graph.Add(ir.Fill(scale, ir.Fixed(0)))
		scale.Dims = counts.Dims
	}
	order, block := b.order(n.X.Desc)
	quantize.Blocks{
		X: t.read(n.X).Permute(order...), Y: t.write(n.Y).Permute(order...), Scale: scale.Permute(order...), Block: block, Largest: largest, RoundUp: true,
	}.Add(t.Graph)
	finish()
	return nil
}
