package main

import (
	"testing"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda"
	"github.com/tenslet/tenslet/internal/cuda/cudatest"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

func TestVendorIsAskedForTheWholeProblemOnly(t *testing.T) {
	for _, problem := range []string{
		"matmul a=bf16[64,64] b=bf16[64,64]:t program=add(x0,x1) in=bf16[64]",
		"conv x=f16[8,3,32,32]:nhwc w=f16[16,3,7,7]:nhwc stride=2 pad=3",
		"conv pass=weights x=f32[2,32,8,8] w=f32[32,32,3,3]",
	} {
		op, err := ir.Parse(problem)
		if err != nil {
			t.Fatal(err)
		}
		c, asked := &comparison{op: op}, 0
		device := c.beside(cudatest.Simulate(ptx.Hopper), func(op ir.Op, exact bool) ([]backend.Choice, error) {
			asked++
			whole, _ := op.(ir.EpilogueOp)
			return []backend.Choice{vendorChoice(whole, exact, 0, func(*backend.Frame, *cuda.Stream) error { return nil })}, nil
		})
		if err := c.build(device, 1); err != nil || asked != 1 || len(c.baselines) != 1 || len(c.ours) != 1 {
			t.Errorf("%s: asked %d times, for %d baselines beside %d of ours: %v", problem, asked, len(c.baselines), len(c.ours), err)
		}
	}
}
