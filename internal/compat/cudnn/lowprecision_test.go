package cudnn

import (
	"testing"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cabi"
	"github.com/tenslet/tenslet/internal/compat/shim/shimtest"
	"github.com/tenslet/tenslet/internal/cuda/standin"
)

func TestFP8MatmulAccumulatesAsItsComputeTypeSays(t *testing.T) {
	standin.Run(t, func(*standin.State) {
		const n = 4096
		p := newPyTorch(t, shimtest.OpenGPU(t))
		matrix := func(uid int, element dataType, row, column int) cabi.Handle {
			return p.descriptor(backendTensorDescriptor, give(attrTensorDataType, typeDataType, element), give(attrTensorDimensions, typeInt64, 1, n, n),
				give(attrTensorStrides, typeInt64, n*n, row, column), give(attrTensorUniqueId, typeInt64, uid), give(attrTensorByteAlignment, typeInt64, 16))
		}
		for compute, want := range map[dataType]backend.MathMode{dataFloat: backend.PromotedAccum, dataFastFloatForFp8: backend.FastAccum} {
			matmul := p.descriptor(backendOperationMatmulDescriptor, link(attrOperationMatmulDesc, p.descriptor(backendMatmulDescriptor, give(attrMatmulCompType, typeDataType, compute))),
				link(attrOperationMatmulAdesc, matrix('a', dataFp8E4m3, n, 1)), link(attrOperationMatmulBdesc, matrix('b', dataFp8E4m3, 1, n)),
				link(attrOperationMatmulCdesc, matrix('c', dataBfloat16, n, 1)))
			if got := must(finalizedAs[*executionPlan](p.plan(p.configs(matmul)[0]), "plan")).MathMode; got != want {
				t.Errorf("%v takes math mode %v, want %v", compute, got, want)
			}
		}
	})
}
