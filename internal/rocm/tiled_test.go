package rocm_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/bench"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/optest"
	"github.com/tenslet/tenslet/internal/plan"
	"github.com/tenslet/tenslet/internal/rocm"
	"github.com/tenslet/tenslet/internal/rocm/standin"
)

func isTiled(solver string) bool {
	return slices.Contains([]string{"hip.gemm", "hip.attention", "hip.attention-backward", "hip.rows", "hip.transpose"}, solver)
}

// tiledCases gives each choice problems that reach what the small cases of the table do not: every tile, with
// each way to load its operands; several tiles, steps and splits; and head dimensions of several chunks and slices.
var tiledCases = map[string][]string{
	"hip.gemm/128x128": {
		"matmul a=f16[124,36]{|:t} b=f16[36,244]{|:t}", "matmul a=f32[2,125,19]{|:t} b=f32[2,19,123] program=max(add(x0,x1),0) in=f32[123]",
		"conv pass={forward|weights} x=bf16[1,12,11,11]{:nchw|:nhwc} w=bf16[120,12,3,3] pad=1",
	},
	"hip.gemm/256x16":      {"matmul a={i8[260,20] b=i8[20,8] c=i32[260,8]|f32[260,20]:t b=f32[20,8]|f32[250,19] b=f32[19,7]}"},
	"hip.gemm/16x256":      {"conv pass=data x=f16[1,3,31,30] w=f16[5,3,3,3] stride=2 pad=1", "matmul a=f16[3,24] b=f16[24,500]{|:t}"},
	"hip.gemm/64x64-split": {"matmul a=f16[60,200] b=f16[200,56] program=add(x0,x1) in=f16[56]", "matmul a=f64[2,5,530] b=f64[2,530,7] program=add(x0,x1) in=@c", "conv pass=data x=f32[1,2,5,4] w=f32[130,2,3,3] stride=2 pad=1"},
	"hip.gemm/gemv": {
		"matmul a=f16[{1|3|8},520] b=f16[520,{36|37}]{|:t} program=add(x0,x1) in=f16[1,1]", "matmul a={f32|f64}[2,44,70]{|:t} b={f32|f64}[2,70,3]",
		"conv pass={forward|data} x=bf16[1,7,9,8]{:nchw|:nhwc} w=bf16[8,7,3,3] pad=1 stride=2", "matmul a=i8[2,600] b=i8[600,9]:t c=i32[2,9]",
	},
	"hip.gemm/gemv-split": {"matmul a=f32[2,1100] b=f32[1100,{12|13}]{|:t} program=add(x0,x1) in=@c"},
	"hip.attention": {
		"attention q=f16[1,1,5,132] k=f16[1,1,70,132] v=f16[1,1,70,{200|260}] logsumexp=f32[1,1,5]",
		"attention q=f32[1,2,70,67] k=f32[1,1,9,67] v=f32[1,1,9,131] bias=f32[1,1,70,9] causal=bottomright",
	},
	"hip.attention-backward": {
		"attention-backward q=bf16[1,2,5,{132|200}] k=bf16[1,1,66,{132|200}] v=bf16[1,1,66,72]",
		"attention-backward q=f32[1,1,66,67] k=f32[1,1,6,67] v=f32[1,1,6,130] bias=f32[1,1,66,6] dbias=f32[1,1,66,6] causal=topleft",
	},
	"hip.rows/resident": {"norm x=f16[3,{320|1030|11000|16384}] axes=1", "norm x=f32[1,32,10,9]:(2880,10,1,320) axes=2,3 scale=f32[1,32,10,1]"},
	"hip.rows/split": {
		"norm x=f32[2,2,8300] y=@x axes=1,2 scale=f32[1,2,1] mean=f32[2,1,1] invstd=f32[2,1,1]", "norm x=f16[{300|4200},33] axes=0 y=@x mean=f32[1,33]", "norm x=f16[300,33] axes=0 {rms|addend=f16[300,33]}",
		"norm-backward x=f32[300,33] axes=0 mean=f32[1,33] invstd=f32[1,33]", "softmax x=f32[300,33] axes=0 {log|log=false}", "softmax-backward y=f64[1,4200] axes=1",
	},
	"hip.transpose": {"map program=x0 in=f16[2,35,5,9] out={f16|f32}[2,35,5,9]:nhwc"},
}

// checkTiledCases runs a GEMM, which has no shuffles, on one of the devices, and the others on all.
func checkTiledCases(t *testing.T, devices ...backend.Device) {
	for choice, problems := range tiledCases {
		for _, c := range optest.Problems(optest.Small, problems...) {
			for i, d := range devices {
				if strings.HasPrefix(choice, "hip.gemm") && i != len(c.Problem)%len(devices) {
					continue
				}
				q := must(plan.NewQueue(d))
				results, err := optest.Verify(q, c, 1, func(id plan.ChoiceID) bool { return id.String() == choice })
				if err != nil || len(results) != 1 || results[0].Err != nil {
					t.Errorf("%s on %s: %s: %v, %+v", choice, d.Info().Name, c.Problem, err, results)
				}
				must(0, q.Close())
			}
		}
	}
}

func onlyHIP(t *testing.T) bool {
	t.Helper()
	return standin.InChild(t, func() []string { return standin.Build(t, 7).Without(t, "libMIOpen", "libhipblaslt").Env() })
}

// The two GPUs have wavefronts of 64 and 32 threads.
func TestTiledKernels(t *testing.T) {
	if onlyHIP(t) {
		checkTiledCases(t, must(rocm.Open(0)), must(rocm.Open(1)))
	}
}

func TestDiffusionPlansOntoTiledKernels(t *testing.T) {
	if !onlyHIP(t) {
		return
	}
	d := must(rocm.Open(0))
	if d.MIOpen.Err == nil || d.BLAS.Err == nil {
		t.Skip("this machine has a ROCm of its own")
	}
	for _, layer := range slices.Concat(bench.Diffusion(1024, "nchw"), bench.Diffusion(1024, "nhwc")) {
		problems := []string{layer}
		if bare, _, _ := strings.Cut(layer, " program="); strings.HasPrefix(layer, "conv") {
			problems = append(problems, bare+" pass=data", bare+" pass=weights")
		} else if strings.HasPrefix(layer, "attention") {
			problems = append(problems, strings.Replace(layer, "attention", "attention-backward", 1))
		}
		for _, problem := range problems {
			op := must(ir.Parse(problem))
			s := must(plan.Select(d, ir.GraphOf(op), plan.Options{}))
			// The operands are linear in the sequence length. Split-K may take a fixed amount more.
			limit := ir.Traffic(op)
			if s.ChoiceID.Solver == "hip.gemm" {
				limit += 32 << 20
			}
			if solvers := s.Solvers(); len(solvers) != 1 || !isTiled(solvers[0]) || s.Workspace > limit {
				t.Errorf("%s takes %v, and %d bytes of workspace", problem, solvers, s.Workspace)
			}
		}
	}
}
