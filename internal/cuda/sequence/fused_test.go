package sequence_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda/cudatest"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/optest"
	"github.com/tenslet/tenslet/internal/plan"
	"github.com/tenslet/tenslet/internal/ptx"
)

// checkWith runs a network with a pick for its layers, which the case table leaves to the cost model.
func checkWith(t *testing.T, d cudatest.Device, pick plan.Pick, problem string) {
	t.Parallel()
	op, err := ir.Parse(problem)
	if err != nil {
		t.Fatal(err)
	}
	p, err := plan.Compile(d, ir.GraphOf(op), plan.Options{Allow: backend.TF32, Advise: func(ir.Op) []plan.Pick {
		return []plan.Pick{pick, {Solver: pick.Solver, Config: "rearranged"}}
	}})
	if err != nil {
		t.Fatal(err)
	}
	if !strings.Contains(p.Explain(), "chosen:   "+pick.String()) {
		t.Fatalf("%v was not chosen:\n%s", pick, p.Explain())
	}
	q, err := plan.NewQueue(d)
	if err != nil {
		t.Fatal(err)
	}
	trial, err := optest.NewTrial(q, op, optest.Case{}, optest.Reals, 1)
	if err != nil {
		t.Fatal(err)
	}
	for _, err := range []error{trial.Check(p), trial.CheckRepeatable(p, 2), trial.Close(), q.Close()} {
		if err != nil {
			t.Error(err)
		}
	}
}

func checkSplit(t *testing.T, d cudatest.Device, split int, pass, x, network string) {
	problem := fmt.Sprintf("rnn x=%s %s training", x, network)
	if pass == "backward" {
		problem = fmt.Sprintf("rnn-backward-data dx=%s %s", x, network)
	}
	t.Run(fmt.Sprint("split", split, " ", problem), func(t *testing.T) {
		checkWith(t, d, plan.Pick{Solver: "cuda.fused-steps", Config: fmt.Sprint("split", split)}, problem)
	})
}

func TestEverySplit(t *testing.T) {
	hopper := []ptx.Arch{ptx.Hopper}
	cudatest.Interpret(t, hopper, func(t *testing.T, d cudatest.Device) {
		checkSplit(t, d, 1, "forward", "f32[2,3,4]", "cell=tanh hidden=292") // more chunks than stages
		checkSplit(t, d, 2, "forward", "bf16[2,3,8]", "cell=gru hidden=72 bidirectional biasr=f32[216]")
		checkSplit(t, d, 4, "forward", "f32[2,3,8]", "cell=lstm hidden=100")
		checkSplit(t, d, 2, "backward", "f16[2,66,8]", "cell=gru hidden=24")
		checkSplit(t, d, 8, "backward", "f32[2,3,8]", "cell=lstm hidden=60 lengths=2,0,1")
	})
	cudatest.OnCard(t, hopper, func(t *testing.T, d cudatest.Device) {
		for _, split := range []int{1, 2, 4, 8} {
			for _, pass := range []string{"forward", "backward"} {
				checkSplit(t, d, split, pass, "f32[5,3,8]", "cell=relu hidden=600 bidirectional lengths=5,0,2")
				if split < 8 || pass == "backward" {
					checkSplit(t, d, split, pass, "f16[3,70,8]", "cell=lstm hidden=264")
					checkSplit(t, d, split, pass, "bf16[20,2,8]", "cell=gru hidden=840")
				}
			}
		}
	})
}
