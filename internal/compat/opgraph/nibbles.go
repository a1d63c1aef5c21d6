package opgraph

import (
	"slices"

	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/quantize"
)

// A 4-bit tensor is kept as bytes, virtual or not. A node reads an unpacked copy, unless it is
// a product that takes the bytes, and writes an F32 temporary that is packed afterwards.

// bytes returns the layout of a 4-bit tensor's bytes, and the axis along which they hold two numbers.
func (t *Tensor) bytes() (d ir.Desc, axis int, err error) {
	if d = t.As(ir.U8); t.Virtual {
		d = d.PackedIn(d.Order())
	}
	axis = -1
	for i, size := range d.Shape() {
		switch {
		case size == 1:
		case d.Strides[i] == 1 && size%2 == 0 && axis < 0:
			axis, d.Dims[i] = i, size/2
		case d.Strides[i]%2 == 0:
			d.Strides[i] /= 2
		default:
			return d, axis, t.splitsBytes()
		}
	}
	if axis < 0 {
		return d, axis, t.splitsBytes()
	}
	return d, axis, nil
}

func (t *Tensor) splitsBytes() error {
	return unsupportedf("4-bit tensor %d is %v; it needs an axis of even size with stride 1, and even strides on the others", t.UID, t.Desc)
}

// checkFormats refuses 4-bit, E8M0 and swizzled tensors where a node does not know them.
func checkFormats(n Node) error {
	var scale *Tensor
	takesNibbles := false
	switch n := n.(type) {
	case *Dequantize:
		if scale, takesNibbles = n.Scale, true; n.X.Offsets != nil && n.Scale.Swizzled {
			return unsupportedf("tensor %d is ragged, and has swizzled scales", n.X.UID)
		}
	case *Quantize:
		scale, takesNibbles = n.Scale, true
	case *Pointwise, *Matmul, *Conv, *GroupedMatmul:
		takesNibbles = true
	}
	for _, t := range slices.Concat(inputs(n), outputs(n)) {
		switch {
		case t.Packing == ir.Unpacked && !t.E8M0 && !t.Swizzled:
		case t.ByValue || t.Offsets != nil || t.Blocked.Present() || hasComplex(n):
			return unsupportedf("tensor %d is 4-bit, E8M0 or swizzled, and so cannot be ragged, vectorised, passed by value or used with complex ones", t.UID)
		case (t.E8M0 || t.Swizzled) != (t == scale) || t.Packing != ir.Unpacked && (t == scale || !takesNibbles):
			return unsupportedf("tensor %d: only block scales are E8M0 or swizzled, and only the operands of products, pointwise operations and block scaling are 4-bit", t.UID)
		case t.Packing != ir.Unpacked:
			if _, _, err := t.bytes(); err != nil {
				return err
			}
		}
	}
	return nil
}

// swapped exchanges two axes.
func swapped(t ir.Tensor, i, j int) ir.Tensor {
	t.Dims[i], t.Dims[j], t.Strides[i], t.Strides[j] = t.Dims[j], t.Dims[i], t.Strides[j], t.Strides[i]
	return t
}

// readBytes returns a 4-bit tensor as it is stored.
func (t *translator) readBytes(tensor *Tensor) (bytes ir.Tensor, axis int) {
	d, axis, _ := tensor.bytes() // checkFormats has passed it
	if tensor.Virtual {
		return t.virtual[tensor.UID], axis
	}
	return t.memory(tensor).With(d), axis
}

func (t *translator) readNibbles(tensor *Tensor) ir.Tensor {
	bytes, axis := t.readBytes(tensor)
	last := bytes.Rank - 1
	return swapped(quantize.Unpack(t.Graph, ir.ScaledOperand{Values: swapped(bytes, axis, last), Packing: tensor.Packing}), axis, last)
}

// packNibbles stores what a node has written to a 4-bit tensor's temporary.
func (t *translator) packNibbles(tensor *Tensor) {
	if d, _, _ := tensor.bytes(); tensor.Virtual {
		t.virtual[tensor.UID] = t.Graph.Temp(d)
	}
	bytes, axis := t.readBytes(tensor)
	last := bytes.Rank - 1
	quantize.Pack(t.Graph, swapped(bytes, axis, last), tensor.Packing, swapped(t.unpacked[tensor.UID], axis, last))
}
