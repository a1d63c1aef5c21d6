package pointwise_test

import (
	"slices"
	"testing"

	"github.com/tenslet/tenslet/internal/cuda/cudatest"
	"github.com/tenslet/tenslet/internal/cuda/pointwise"
	"github.com/tenslet/tenslet/internal/optest"
	"github.com/tenslet/tenslet/internal/plan"
	"github.com/tenslet/tenslet/internal/ptx"
)

var solvers = cudatest.Solvers{Of: pointwise.Solvers, Families: []string{"pointwise", "integer"}}

func TestCases(t *testing.T) { solvers.Test(t) }

// TestRandom needs a GPU: most random problems make a kernel of their own.
func TestRandom(t *testing.T) { solvers.Suite(cudatest.GPU(t, 0)).Random(t) }

// Each width of narrow tile, in each size of element.
func TestFewTapsAreTransposedInTiles(t *testing.T) {
	cudatest.Everywhere(t, []ptx.Arch{ptx.Hopper, ptx.Maxwell}, func(t *testing.T, d cudatest.Device) {
		for _, problem := range []string{
			"map program=x0 in=f16[2,264,3,3] out=f16[2,264,3,3]:nhwc",
			"map program=x0 in=f16[2,264,2,2] out=f16[2,264,2,2]:nhwc",
			"map program=x0 in=f32[3,131,3] out=f32[3,131,3]:nhwc",
			"map program=x0 in=i8[2,144,8] out=i8[2,144,8]:nhwc",
			"map program=x0 in=f64[2,70,7] out=f64[2,70,7]:nhwc",
			"map program=add(x0,x1) in=bf16[3,40,4],f32[40,1] out=f32[3,40,4]:nhwc",
		} {
			if choices := solvers.Verify(t, d, optest.Case{Problem: problem}); !slices.Contains(choices, plan.ChoiceID{Solver: "cuda.map.tiled"}) {
				t.Errorf("%s has only %v", problem, choices)
			}
		}
	})
}
