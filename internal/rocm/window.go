package rocm

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/ir"
)

var poolIndexTypes = map[ir.DType]uintptr{ir.U8: 0, ir.U16: 1, ir.U32: 2, ir.I32: 2, ir.I64: 3}

func checkPooling(p *ir.Pooling, x, y, indices ir.Tensor) error {
	even := *p
	even.PadAfter = p.Pad
	if shape, err := even.OutputShape(x.Desc); x.Rank != 4 || err != nil || !y.SameShape(ir.Packed(y.Type, shape...)) {
		return errors.New("it pools in 2-D, with even padding")
	}
	if indices.Present() {
		// MIOpen keeps the type's greatest value for itself.
		if places := float64(p.Taps(2)); p.ImageIndices || indices.Type.Round(places+1) <= places {
			return fmt.Errorf("indices of %v must be positions in the window, with a value to spare", indices.Type)
		}
	}
	return cmp.Or(checkPacked(singleOrHalf, x, y), checkPacked([]ir.DType{indices.Type}, indices))
}

// pooling relies on MIOpen numbering the modes, and the positions in a window, as the IR does.
func (o *objects) pooling(p *ir.Pooling, indices ir.Tensor) uintptr {
	const windowPositions = 0
	d := o.create("miopenCreatePoolingDescriptor", "miopenDestroyPoolingDescriptor")
	o.call("miopenSet2dPoolingDescriptor", d, uintptr(p.Mode), uintptr(p.Size[0]), uintptr(p.Size[1]), uintptr(p.Pad[0]), uintptr(p.Pad[1]),
		uintptr(p.Stride[0]), uintptr(p.Stride[1]))
	o.call("miopenSetPoolingIndexType", d, poolIndexTypes[cmp.Or(indices.Type, ir.U32)])
	o.call("miopenSetPoolingWorkSpaceIndexMode", d, windowPositions)
	return d
}

func checkPool(p *ir.Pool) error {
	if p.Mode == ir.PoolMax {
		return errors.New("its maxima are not known to keep the rules for NaN, −Inf and ties")
	}
	return checkPooling(&p.Pooling, p.X, p.Y, p.Indices)
}

func (m *miopen) pool(o *objects, p *ir.Pool) call {
	d, x, y := o.pooling(&p.Pooling, p.Indices), o.tensor(p.X.Packed()), o.tensor(p.Y.Packed())
	return func(_ *Stream, f *backend.Frame) error {
		return o.library.Call("miopenPoolingForward", m.handle, d, one, x, address(f, &p.X), zero, y, address(f, &p.Y), 0, 0, 0)
	}
}

func checkPoolBackward(p *ir.PoolBackward) error {
	if p.X.Present() {
		return errors.New("it takes the maxima's indices, not x")
	}
	return checkPooling(&p.Pooling, p.DX, p.DY, p.Indices)
}

// poolBackward passes the gradients for x and y too, which MIOpen asks for and does not read.
func (m *miopen) poolBackward(o *objects, p *ir.PoolBackward) call {
	d, x, y := o.pooling(&p.Pooling, p.Indices), o.tensor(p.DX.Packed()), o.tensor(p.DY.Packed())
	return func(_ *Stream, f *backend.Frame) error {
		dy, dx := address(f, &p.DY), address(f, &p.DX)
		return o.library.Call("miopenPoolingBackward", m.handle, d, one, y, dy, y, dy, x, dx, zero, x, dx, address(f, &p.Indices))
	}
}

func checkLRN(l *ir.LRN) error {
	if l.X.Rank != 4 || l.Within {
		return errors.New("it normalises 2-D images across their channels")
	}
	return checkPacked(singleOrHalf, l.X, l.Y)
}

func (m *miopen) lrn(o *objects, l *ir.LRN) call {
	const acrossChannels = 1
	d, x := o.create("miopenCreateLRNDescriptor", "miopenDestroyLRNDescriptor"), o.tensor(l.X.Packed())
	return func(_ *Stream, f *backend.Frame) error {
		if err := o.library.Check("miopenSetLRNDescriptor", m.setLRN(d, acrossChannels, uint32(l.Size), f.Scalar(l.Alpha), f.Scalar(l.Beta), f.Scalar(l.K))); err != nil {
			return err
		}
		return o.library.Call("miopenLRNForward", m.handle, d, one, x, address(f, &l.X), zero, x, address(f, &l.Y), 0, 0)
	}
}
