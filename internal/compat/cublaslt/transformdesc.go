package cublaslt

import (
	"errors"
	"strconv"
	"unsafe"

	"github.com/tenslet/tenslet/internal/cabi"
	"github.com/tenslet/tenslet/internal/dynlib"
)

// transformDesc is a cublasLtMatrixTransformDesc_t.
type transformDesc struct {
	tag            tag
	scaleType      dataType
	pointerMode    pointerMode
	transA, transB operation
}

func newTransformDesc(scaleType int32) transformDesc {
	return transformDesc{tag: transformTag, scaleType: dataType(scaleType)}
}

func (*transformDesc) kind() tag { return transformTag }

func (d *transformDesc) field(name transformAttribute) []byte {
	switch name {
	case matrixTransformDescScaleType:
		return bytesOf(&d.scaleType)
	case matrixTransformDescPointerMode:
		return bytesOf(&d.pointerMode)
	case matrixTransformDescTransa:
		return bytesOf(&d.transA)
	case matrixTransformDescTransb:
		return bytesOf(&d.transB)
	}
	return nil
}

func matrixTransformDescCreate(out *cabi.Handle, scaleType int32) error {
	*out = cabi.New(new(newTransformDesc(scaleType)))
	return nil
}

func matrixTransformDescInit(h cabi.Handle, size int, scaleType int32) error {
	return initialise(h, size, newTransformDesc(scaleType))
}

func matrixTransformDescDestroy(h cabi.Handle) error {
	return release[transformDesc](h, "transformDesc")
}

func matrixTransformDescSetAttribute(h cabi.Handle, name int32, value unsafe.Pointer, size int) error {
	d, err := resolve[transformDesc](h, "transformDesc")
	if err != nil {
		return err
	}
	return set(d.field(transformAttribute(name)), transformAttribute(name), value, size)
}

func matrixTransformDescGetAttribute(h cabi.Handle, name int32, value unsafe.Pointer, size int, writtenOrNil *uint64) error {
	d, err := resolve[transformDesc](h, "transformDesc")
	if err != nil {
		return err
	}
	return get(d.field(transformAttribute(name)), transformAttribute(name), value, size, writtenOrNil)
}

// besideVendor is added to the variant of the libraries that are preloaded beside the vendor's.
const besideVendor = 100

// resolveTransform also reads the vendor's descriptors. Beside its library they
// are the only ones, since its libcublas makes them for layouts that never come here.
func resolveTransform(c *cabi.Call, h cabi.Handle) (*transformDesc, error) {
	d, err := resolve[transformDesc](h, "transformDesc")
	if !errors.Is(err, cabi.ErrForeign) {
		return d, err
	}
	if c.Variant < besideVendor {
		return nil, cabi.Badf("transformDesc is not initialised")
	}
	vendor, err := dynlib.Open("libcublasLt.so." + strconv.Itoa(int(c.Variant-besideVendor)))
	if err != nil {
		return nil, err
	}
	getAttribute, err := vendor.Func("cublasLtMatrixTransformDescGetAttribute")
	if err != nil {
		return nil, err
	}
	d = new(newTransformDesc(0))
	for name := matrixTransformDescScaleType; name <= matrixTransformDescTransb; name++ {
		field := d.field(name)
		if s := status(getAttribute.Call(uintptr(h), uintptr(name), uintptr(unsafe.Pointer(&field[0])), uintptr(len(field)), 0)); s != statusSuccess {
			return nil, cabi.Badf("reading %v from the vendor's transformDesc: %v", name, s)
		}
	}
	return d, nil
}
