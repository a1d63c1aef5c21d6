package miopen

import (
	"testing"
	"unsafe"

	"github.com/tenslet/tenslet/internal/cabi"
	"github.com/tenslet/tenslet/internal/ir"
)

// BenchmarkCachedConvolution is for profiles. `make hosttime` has the figures that include the way in from C.
func BenchmarkCachedConvolution(b *testing.B) {
	var handleID, convID cabi.Handle
	if create(&handleID) != nil || createConvolutionDescriptor(&convID) != nil {
		b.Fatal("no handle")
	}
	h, d, t := must(cabi.Get[handle](handleID, "")), must(cabi.Get[convDesc](convID, "")), &tensorDesc{Desc: ir.Packed(ir.F32, 1, 1, 1, 1)}
	x, w, y := must(h.Device.Alloc(4)), must(h.Device.Alloc(4)), must(h.Device.Alloc(4))
	alpha, beta := unsafe.Pointer(new(float32(1))), unsafe.Pointer(new(float32(0)))
	b.ReportAllocs()
	for b.Loop() {
		if err := convolutionForward(h, alpha, t, x, t, w, d, convolutionFwdAlgoGEMM, beta, t, y, nil, 0); err != nil {
			b.Fatal(err)
		}
	}
}
