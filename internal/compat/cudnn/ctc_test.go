package cudnn

import (
	"testing"
	"unsafe"

	"github.com/tenslet/tenslet/internal/cabi"
	"github.com/tenslet/tenslet/internal/compat/shim/shimtest"
	"github.com/tenslet/tenslet/internal/cuda/standin"
	"github.com/tenslet/tenslet/internal/ir"
)

// On a GPU the labels' length is only bounded, so an allocator may put the gradient within that bound.
func TestCTCGradientJustAfterItsLabels(t *testing.T) {
	standin.Run(t, func(*standin.State) {
		p := newPyTorch(t, shimtest.OpenGPU(t))
		h, at, x := must(cabi.Get[handle](p.handle, "handle")), p.Buffers, &tensorDesc{Desc: ir.Packed(ir.F32, 6, 2, 4)}
		for _, mode := range []ctcGradMode{ctcZeroOobGradients, ctcSkipOobGradients} {
			d := &ctcDesc{normalization: lossNormalizationSoftmax, impossible: mode, maxLabels: defaultMaxLabels}
			p.check(ctcLossV8(h, ctcLossAlgoDeterministic, d, x, at[0], at[1], at[2], at[3], at[4], x, unsafe.Add(at[1], 512), shimtest.WorkspaceBytes, p.Workspace))
		}
	})
}
