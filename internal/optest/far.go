package optest

import (
	"iter"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/ir"
)

// wideGap is the least number of bytes between the slices of an operand's
// outermost axis that a trial leaves untouched, and out of its own copy.
const wideGap = 1 << 20

// slicing says how a buffer whose slices lie far apart is held close together
// on the host. Each slice has guards of its own.
type slicing struct {
	count                int // 0 for a buffer that is held whole
	hostStep, deviceStep int // in bytes
}

// drawTogether closes the wide gaps in t, and returns how.
func drawTogether(t *ir.Tensor) slicing {
	axes := stepping(t)
	if len(axes) == 0 || t.Count() == 0 || t.Offset != 0 {
		return slicing{}
	}
	outer, size := axes[len(axes)-1], t.Type.Size()
	s := slicing{t.Dims[outer], backend.AlignUp(t.Slice(outer, 0, 1).Bytes()+size) + 2*guardBytes, t.Strides[outer] * size}
	if s.deviceStep < s.hostStep+wideGap {
		return slicing{}
	}
	t.Strides[outer] = s.hostStep / size
	return s
}

// deviceBytes is the size on the device of a region that has so many on the host.
func (s slicing) deviceBytes(host int) int { return host + max(s.count-1, 0)*(s.deviceStep-s.hostStep) }

// pieces cuts a region's bytes, and yields each part with its offset on the device.
func (s slicing) pieces(host []byte) iter.Seq2[int, []byte] {
	return func(yield func(int, []byte) bool) {
		last := max(s.count-1, 0)
		for i := range last {
			if !yield(i*s.deviceStep, host[i*s.hostStep:][:s.hostStep]) {
				return
			}
		}
		yield(last*s.deviceStep, host[last*s.hostStep:])
	}
}
