package cuda_test

import (
	"fmt"
	"sync"
	"testing"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda"
	"github.com/tenslet/tenslet/internal/cuda/cudatest"
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/plan"
	"github.com/tenslet/tenslet/internal/ptx"
)

// tally is an H100 that only notes the kernels that it is asked for.
type tally struct {
	*cudatest.Simulator
	limits  gpu.Limits
	solvers []backend.Solver

	mu      sync.Mutex
	kernels map[string]bool
}

func newTally() *tally {
	d := &tally{Simulator: cudatest.Simulate(ptx.Hopper), kernels: map[string]bool{}}
	d.limits = *d.Simulator.Limits()
	times := 132 / d.limits.Processors
	d.limits.Processors, d.limits.L2Bytes = d.limits.Processors*times, d.limits.L2Bytes*times
	for _, rate := range []*float64{&d.limits.Bandwidth, &d.limits.FMARate, &d.limits.TensorRate} {
		*rate *= float64(times)
	}
	d.solvers = cuda.Solvers(d)
	return d
}

func (d *tally) Limits() *gpu.Limits       { return &d.limits }
func (d *tally) Solvers() []backend.Solver { return d.solvers }

func (d *tally) Load(key string, _ func() (*ptx.Kernel, error)) (gpu.Function, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.kernels[key] = true
	return nil, nil //nolint:nilnil // nothing is launched
}

// Kernels differ by alignment and by a few ranges of size, and never by the size itself.
func TestNewLengthsShareKernels(t *testing.T) {
	const most = 8
	for _, problem := range []string{
		"conv x=f32[1,128,1,%d] w=f32[16,128,1,3]", "conv x=f32[1,128,1,%d] w=f32[128,128,1,3]", "conv x=f16[1,128,1,%d] w=f16[128,128,1,3]",
		"norm x=f32[1,128,1,%d] scale=f32[1,128,1,1] bias=f32[1,128,1,1] axes=0,2,3 epsilon=1e-5",
		"matmul a=f16[%d,128] b=f16[128,128]", "softmax x=f32[128,%d] axes=1",
	} {
		d := newTally()
		var stalls []int
		for length := 1000; length < 1200; length++ {
			before := len(d.kernels)
			op, err := ir.Parse(fmt.Sprintf(problem, length))
			if err == nil {
				_, err = plan.Compile(d, ir.GraphOf(op), plan.Options{Allow: backend.AnyNumerics})
			}
			if err != nil {
				t.Fatal(err)
			}
			if len(d.kernels) > before {
				stalls = append(stalls, length)
			}
		}
		if t.Logf("%s compiles at %v", problem, stalls); len(stalls) == 0 || len(stalls) > most {
			t.Errorf("%d of 200 lengths compile; at most %d may", len(stalls), most)
		}
	}
}
