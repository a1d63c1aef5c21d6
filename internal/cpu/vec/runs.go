package vec

import (
	"math/bits"
	"unsafe"

	"github.com/tenslet/tenslet/internal/cpu/isa"
)

// Runs is Count runs of adjacent bytes on each of two sides, which are equal or do not overlap. Distances are in bytes.
// An indexed side has its runs at Offsets, and no stride.
type Runs struct {
	Dst, Src             unsafe.Pointer
	DstStride, SrcStride int
	Offsets              *int
	Count, Bytes         int
}

// RunOp is what is done with each run, in order.
type RunOp int

// Gather indexes the source, and the ones after it the destination. The generator has the same order.
const (
	Copy RunOp = iota
	Gather
	Scatter
	ScatterAddF32
	ScatterAddF64
)

// From longRun bytes on, Go's copy repays its call.
const longRun = 512

// Do needs at least one run, of at least one byte.
func (r *Runs) Do(op RunOp) {
	if set := isa.Active(); set != isa.Portable && (r.Bytes < longRun || op > Scatter) {
		moveRuns(int(op), min(1<<(bits.Len(uint(r.Bytes))-1), set.VectorBytes(), 32), r)
		return
	}
	for i := range r.Count {
		to, from := i*r.DstStride, i*r.SrcStride
		if op == Gather {
			from = unsafe.Slice(r.Offsets, r.Count)[i]
		} else if op != Copy {
			to = unsafe.Slice(r.Offsets, r.Count)[i]
		}
		switch dst, src := unsafe.Add(r.Dst, to), unsafe.Add(r.Src, from); op {
		case ScatterAddF32:
			arithmetic(opAdd, unsafe.Slice((*float32)(dst), r.Bytes/4), unsafe.Slice((*float32)(src), r.Bytes/4))
		case ScatterAddF64:
			arithmetic(opAdd, unsafe.Slice((*float64)(dst), r.Bytes/8), unsafe.Slice((*float64)(src), r.Bytes/8))
		default:
			copy(unsafe.Slice((*byte)(dst), r.Bytes), unsafe.Slice((*byte)(src), r.Bytes))
		}
	}
}
