package cudnn

import (
	"math"
	"slices"

	"github.com/tenslet/tenslet/internal/cabi"
	"github.com/tenslet/tenslet/internal/ir"
)

var elementTypes = [...]ir.DType{
	dataFloat: ir.F32, dataDouble: ir.F64, dataHalf: ir.F16, dataBfloat16: ir.BF16, dataFp8E4m3: ir.E4M3, dataFp8E5m2: ir.E5M2,
	dataInt8: ir.I8, dataUint8: ir.U8, dataInt32: ir.I32, dataUint32: ir.U32, dataInt64: ir.I64, dataBoolean: ir.Bool,
	dataFastFloatForFp8: ir.F32,
}

func (t dataType) element() (ir.DType, error) {
	switch {
	case !t.valid():
		return 0, cabi.Badf("%d is not a data type", int32(t))
	case int(t) >= len(elementTypes) || elementTypes[t] == 0:
		return 0, cabi.Unsupportedf("%v: vectorised, 4-bit, scale-only and complex types are not implemented", t)
	}
	return elementTypes[t], nil
}

func dataTypeOf(t ir.DType) dataType {
	if t == 0 {
		return dataFloat
	}
	return dataType(slices.Index(elementTypes[:], t))
}

// tensorDesc is cudnnTensorDescriptor_t.
type tensorDesc struct{ ir.Desc }

// or returns the descriptor of an optional argument.
func (t *tensorDesc) or(absent ir.Desc) ir.Desc {
	if t == nil {
		return absent
	}
	return t.Desc
}

// describeTensor checks a legacy descriptor's numbers. Without strides it is row-major.
func describeTensor(t dataType, dims, strides []int) (ir.Desc, error) {
	element, err := t.element()
	repeats := false
	for i, stride := range strides {
		repeats = repeats || stride == 0 && dims[i] != 1
	}
	switch {
	case err != nil:
		return ir.Desc{}, err
	case slices.Min(dims) < 1 || repeats:
		return ir.Desc{}, cabi.Badf("dimensions %v must be positive, and strides %v must be 0 only where they are 1", dims, strides)
	case len(strides) > 0 && slices.Min(strides) < 0:
		return ir.Desc{}, cabi.Unsupportedf("strides %v are negative", strides)
	case strides != nil:
		return ir.Strided(element, dims, strides)
	}
	d := ir.Packed(element, dims...)
	return d, d.Validate()
}

func describeIn(format tensorFormat, t dataType, dims []int) (ir.Desc, error) {
	d, err := describeTensor(t, dims, nil)
	switch {
	case err == nil && format == tensorNchwVectC:
		err = cabi.Unsupportedf("%v is not implemented; use NHWC", format)
	case format == tensorNhwc:
		d = d.ChannelsLast()
	}
	return d, err
}

// readDims copies an array that has one number for each of a descriptor's dimensions.
func readDims(first *int32, rank, least int, name string) ([]int, error) {
	switch {
	case rank > ir.MaxRank:
		return nil, cabi.Unsupportedf("%d dimensions; the limit is %d", rank, ir.MaxRank)
	case rank < least:
		return nil, cabi.Badf("%d dimensions; there must be at least %d", rank, least)
	}
	return cabi.Ints(first, rank, name)
}

// putDims stores as many values as the caller has room for.
func putDims(first *int32, room int, values []int) error {
	if room < 0 {
		return cabi.Badf("%d dimensions are requested", room)
	}
	if values = values[:min(room, len(values))]; len(values) > 0 && slices.Max(values) > math.MaxInt32 {
		return cabi.Unsupportedf("%v do not fit in 32 bits", values)
	}
	cabi.PutInts(first, values)
	return nil
}

func putEach(values []int, outputs ...*int32) {
	for i, out := range outputs {
		cabi.Put(out, int32(values[i]))
	}
}

func (t *tensorDesc) assign(d ir.Desc, err error) error {
	if err == nil {
		t.Desc = d
	}
	return err
}

func createTensorDescriptor(out *cabi.Handle) error { return issue(out, tensorDesc{}) }
func destroyTensorDescriptor(t cabi.Handle) error   { return retire[tensorDesc](t) }

func setTensor4dDescriptor(t *tensorDesc, format tensorFormat, element dataType, n, c, h, w int) error {
	return t.assign(describeIn(format, element, []int{n, c, h, w}))
}

func setTensor4dDescriptorEx(t *tensorDesc, element dataType, n, c, h, w, nStride, cStride, hStride, wStride int) error {
	return t.assign(describeTensor(element, []int{n, c, h, w}, []int{nStride, cStride, hStride, wStride}))
}

func setTensorNdDescriptor(t *tensorDesc, element dataType, rank int, dimA, strideA *int32) error {
	dims, err := readDims(dimA, rank, 2, "dimA")
	if err != nil {
		return err
	}
	strides, _ := cabi.Ints(strideA, rank, "strideA") // its length and address are known to be good
	return t.assign(describeTensor(element, dims, strides))
}

func setTensorNdDescriptorEx(t *tensorDesc, format tensorFormat, element dataType, rank int, dimA *int32) error {
	dims, err := readDims(dimA, rank, 2, "dimA")
	if err != nil {
		return err
	}
	return t.assign(describeIn(format, element, dims))
}

func getTensor4dDescriptor(t *tensorDesc, elementOrNil *dataType, nOrNil, cOrNil, hOrNil, wOrNil, nStrideOrNil, cStrideOrNil, hStrideOrNil, wStrideOrNil *int32) error {
	cabi.Put(elementOrNil, dataTypeOf(t.Type))
	putEach(t.Dims[:], nOrNil, cOrNil, hOrNil, wOrNil)
	putEach(t.Strides[:], nStrideOrNil, cStrideOrNil, hStrideOrNil, wStrideOrNil)
	return nil
}

func getTensorNdDescriptor(t *tensorDesc, room int, elementOrNil *dataType, rankOrNil, dimsOrNil, stridesOrNil *int32) error {
	if err := putDims(stridesOrNil, room, t.Strides[:t.Rank]); err != nil {
		return err
	}
	cabi.Put(elementOrNil, dataTypeOf(t.Type))
	cabi.Put(rankOrNil, int32(t.Rank))
	return putDims(dimsOrNil, room, t.Shape())
}

func getTensorSizeInBytes(t *tensorDesc, bytes *int) error {
	if !t.Present() {
		return cabi.Badf("the descriptor has not been set")
	}
	*bytes = t.Bytes()
	return nil
}

// filterDesc is cudnnFilterDescriptor_t.
type filterDesc struct {
	ir.Desc
	format tensorFormat
}

func createFilterDescriptor(out *cabi.Handle) error { return issue(out, filterDesc{}) }
func destroyFilterDescriptor(f cabi.Handle) error   { return retire[filterDesc](f) }

func (f *filterDesc) set(element dataType, format tensorFormat, dims []int) error {
	d, err := describeIn(format, element, dims)
	if err == nil {
		*f = filterDesc{d, format}
	}
	return err
}

func setFilter4dDescriptor(f *filterDesc, element dataType, format tensorFormat, k, c, h, w int) error {
	return f.set(element, format, []int{k, c, h, w})
}

func setFilterNdDescriptor(f *filterDesc, element dataType, format tensorFormat, rank int, dimA *int32) error {
	dims, err := readDims(dimA, rank, 3, "filterDimA")
	if err != nil {
		return err
	}
	return f.set(element, format, dims)
}

func getFilter4dDescriptor(f *filterDesc, elementOrNil *dataType, formatOrNil *tensorFormat, kOrNil, cOrNil, hOrNil, wOrNil *int32) error {
	putEach(f.Dims[:], kOrNil, cOrNil, hOrNil, wOrNil)
	return getFilterNdDescriptor(f, 0, elementOrNil, formatOrNil, nil, nil)
}

func getFilterNdDescriptor(f *filterDesc, room int, elementOrNil *dataType, formatOrNil *tensorFormat, rankOrNil, dimsOrNil *int32) error {
	cabi.Put(formatOrNil, f.format)
	return getTensorNdDescriptor(&tensorDesc{f.Desc}, room, elementOrNil, rankOrNil, dimsOrNil, nil)
}

func getFilterSizeInBytes(f *filterDesc, bytes *int) error {
	return getTensorSizeInBytes(&tensorDesc{f.Desc}, bytes)
}
