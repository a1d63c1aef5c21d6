package main

import (
	"errors"
	"strings"
	"testing"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda"
	"github.com/tenslet/tenslet/internal/cuda/cudatest"
	"github.com/tenslet/tenslet/internal/cuda/standin"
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

// The stand-in's kernels do nothing, and its events are all 10 µs apart.
func TestComparisonOnStandInDriver(t *testing.T) {
	standin.Run(t, func(*standin.State) {
		device, err := cuda.Open(0, 0)
		if err != nil {
			t.Fatal(err)
		}
		memory := &arena{device: device}
		for _, problem := range []string{"matmul a=f16[8,8] b=f16[8,8]", "conv x=f16[2,8,9,9] w=f16[8,8,3,3]"} {
			c, launches := &comparison{}, 0
			if c.op, err = ir.Parse(problem); err != nil {
				t.Fatal(err)
			}
			err = c.prepare(device, func(op ir.Op, exact bool) ([]backend.Choice, error) {
				whole, _ := op.(ir.EpilogueOp)
				return []backend.Choice{vendorChoice(whole, exact, 1000, func(*backend.Frame, *cuda.Stream) error { launches++; return nil })}, nil
			}, options{choices: 2})
			if err == nil || !strings.Contains(err.Error(), "wrong") {
				t.Fatalf("%s: outputs that were never written gave %v", problem, err)
			}
			err = errors.Join(c.stream.Within(func() error { return c.measure(memory) }), c.close())
			// One launch loads the vendor's kernel and one is timed; its graph has the rest.
			if err != nil || c.runs != 32 || launches != 2+c.runs || c.ours[0].seconds != c.baselines[0].seconds || c.ours[0].seconds <= 0 {
				t.Errorf("%s: %d launches, %d runs of %g s: %v", problem, launches, c.runs, c.ours[0].seconds, err)
			}
		}
	})
}
