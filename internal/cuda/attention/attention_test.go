package attention_test

import (
	"testing"

	"github.com/tenslet/tenslet/internal/cuda"
	"github.com/tenslet/tenslet/internal/cuda/attention"
	"github.com/tenslet/tenslet/internal/cuda/cudatest"
	"github.com/tenslet/tenslet/internal/optest"
	"github.com/tenslet/tenslet/internal/plan"
	"github.com/tenslet/tenslet/internal/ptx"
)

var solvers = cudatest.Solvers{Of: attention.Solvers, Families: []string{"attention"}}

// The table meets only the decode kernel's usual shape.
func TestCases(t *testing.T) {
	usual := solvers
	usual.Keep = func(c plan.ChoiceID) bool { return c.Solver != "attention.decode" || c.Config == "warps4,stages2" }
	usual.Test(t)
}

func only(solver string) cudatest.Solvers {
	s := solvers
	s.Keep = func(c plan.ChoiceID) bool { return c.Solver == solver }
	return s
}

func TestDecodeShapes(t *testing.T) {
	only("attention.decode").TestProblems(t, []ptx.Arch{ptx.Hopper, ptx.Ampere}, optest.Problems(optest.Small,
		"attention q=f16[35,2,1,16] k=e4m3[160,1,16,16] keypages=i32[35,5] keylengths=i32[35]",
		"attention q=bf16[1,2,1,16] k=bf16[1,2,1300,16] keylengths=i32[1]",
		"attention q=bf16[5,1,1,16] k=bf16[5,1,600,16]",
		"attention q=bf16[1,4,5,128] k=bf16[1,1,900,128] causal=bottomright"))
}

// Three warpgroups are chosen where they save a wave: on the interpreter's four SMs, or on Hopper's 132.
func TestFP8OnThreeWarpgroups(t *testing.T) {
	const rest = " quantizep scale=0.5{| causal=bottomright}"
	fp8 := only("attention.fp8")
	fp8.TestProblems(t, cudatest.Tiers[:1], optest.Problems(optest.Small, "attention q=e4m3[1,4,150,96] k=e4m3[1,2,300,96] o=f32[1,4,150,96]"+rest))
	cudatest.OnGPU(t, cudatest.Tiers[:1], func(t *testing.T, d cudatest.Device) {
		for _, c := range optest.Problems(optest.Large, "attention q=e4m3[4,33,380,128] k=e4m3[4,11,700,128] o=f32[4,33,380,128] keylengths=i32[4]"+rest) {
			fp8.Verify(t, d, c)
		}
	})
}

func TestMMASyncTiles(t *testing.T) {
	solvers.TestProblems(t, []ptx.Arch{ptx.Ampere}, optest.Problems(optest.Small,
		"attention q=bf16[1,1,136,32] k=bf16[1,1,80,32] causal=topleft logsumexp=f32[1,1,136]",
		"attention-backward q=f16[1,2,72,32] k=f16[1,1,136,32] causal=bottomright"))
	solvers.TestProblems(t, []ptx.Arch{ptx.Turing}, optest.Problems(optest.Small, "{attention|attention-backward} q=f16[1,1,20,32] k=f16[1,1,140,32]"))
	// With 99 KB, these have one stage, or overlay the stages on the resident operands.
	card, _ := cuda.CardNamed("rtx3090")
	for _, c := range optest.Problems(optest.Small, "{attention|attention-backward} q=f16[1,1,72,128] causal=topleft") {
		only("attention.mma").Verify(t, cudatest.WithLimits(card.Limits(card.Arch())), c)
	}
}

func TestGradients(t *testing.T) {
	cudatest.Everywhere(t, cudatest.Tiers[2:], func(t *testing.T, d cudatest.Device) { solvers.Suite(d).Gradients(t) })
}

func TestRandom(t *testing.T) {
	cudatest.OnGPU(t, cudatest.Tiers[:1], func(t *testing.T, d cudatest.Device) { solvers.Suite(d).Random(t) })
}

func TestDropoutOfManyScores(t *testing.T) {
	defer func(usual int) { *attention.Counter32Limit = usual }(*attention.Counter32Limit)
	*attention.Counter32Limit = 0
	solvers.TestProblems(t, cudatest.Tiers[:1], optest.Problems(optest.Small, "{attention|attention-backward} q=bf16[1,2,18,128] k=bf16[1,1,72,128] dropout=0.3"))
}
