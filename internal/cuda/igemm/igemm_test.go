package igemm_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda/cudatest"
	"github.com/tenslet/tenslet/internal/cuda/igemm"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/optest"
	"github.com/tenslet/tenslet/internal/plan"
	"github.com/tenslet/tenslet/internal/ptx"
)

var table = cudatest.Solvers{Of: igemm.Solvers, Families: []string{"conv", "matmul"}}

func withChoices(t *testing.T, n int) {
	old := igemm.MaxChoices
	igemm.MaxChoices = n
	t.Cleanup(func() { igemm.MaxChoices = old })
}

// The interpreter is slow, so it runs each solver's first choice on the oldest tier that has it.
func TestInterpreted(t *testing.T) {
	withChoices(t, 1)
	for solver, tier := range map[string]ptx.Arch{
		"fma": ptx.Maxwell, "mma": ptx.Ampere, "multistage": ptx.Ada, "wgmma": ptx.Hopper, "stem": ptx.Hopper, "patch": ptx.Hopper, "inplace": ptx.Hopper, "relayout": ptx.Hopper,
	} {
		t.Run(solver, func(t *testing.T) {
			one := table
			one.Keep = func(p plan.ChoiceID) bool { return p.Solver == "dense."+solver }
			cudatest.Interpret(t, []ptx.Arch{tier}, func(t *testing.T, d cudatest.Device) { one.Suite(d).Cases(t) })
		})
	}
}

func TestOnGPU(t *testing.T) {
	cudatest.OnGPU(t, cudatest.AllTiers, func(t *testing.T, d cudatest.Device) {
		t.Run("cases", table.Suite(d).Cases)
		t.Run("gradients", table.Suite(d).Gradients)
	})
}

// Each random problem needs new kernels, and interpreting them is faster than compiling them.
func TestRandomInterpreted(t *testing.T) {
	withChoices(t, 1)
	onTensorCores := table
	onTensorCores.Keep = func(p plan.ChoiceID) bool { return p.Solver != "dense.fma" }
	onTensorCores.Suite(cudatest.Simulate(ptx.Hopper)).Random(t)
}

func verify(t *testing.T, d cudatest.Device, problem string, keep func(plan.ChoiceID) bool) {
	q, err := plan.NewQueue(d)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = q.Close() }()
	results, err := optest.Verify(q, optest.Case{Problem: problem}, 1, keep)
	if err != nil || len(results) == 0 {
		t.Errorf("%s: %d choices: %v", problem, len(results), err)
	}
	for _, v := range results {
		if v.Err != nil {
			t.Errorf("%v: %v", v.ChoiceID, v.Err)
		}
	}
}

// tileProblems are ragged on every side, and large enough for every tile.
var tileProblems = optest.Problems(optest.Large,
	"conv pass={forward|data|weights} x=f16[3,264,13,11]:nhwc w=f16[280,264,3,3]:nhwc pad=1 stride=2",
	"conv pass={forward|data|weights} x=f16[3,264,15,15] w=f16[280,264,3,3] pad=1 stride=2",
	"conv pass={forward|weights} x=f32[2,9,5,7,6] w=f32[264,9,3,2,3] pad=1 stride=1,2,1",
	"conv x={f16|f32}[3,72,13,12] w={f16|f32}[200,72,3,3]:nhwc pad=1 program=relu(add(x0,x1)) in=f32[200,1,1]",
	"conv pass={forward|data} x=bf16[3,96,13,11]:nhwc w=bf16[96,96,3,3]:nhwc pad=1",
	"conv pass=weights x=f32[16,72,5,6]:(1,480,96,16) w=f32[136,72,3,3] y=f32[16,136,3,4]:(1,192,64,16)",
	"matmul a=bf16[2,296,200]:t b=bf16[2,200,328] program=add(x0,x1) in=bf16[328]")

func usesWGMMA(p plan.ChoiceID) bool {
	return slices.Contains([]string{"dense.wgmma", "dense.patch", "dense.inplace"}, p.Solver)
}

// The cost model never picks most tiles for small problems, so this tries them all.
func TestEveryTileOnGPU(t *testing.T) {
	withChoices(t, 1000)
	cudatest.OnGPU(t, []ptx.Arch{ptx.Hopper}, func(t *testing.T, d cudatest.Device) {
		for _, c := range tileProblems {
			t.Run(c.Problem, func(t *testing.T) {
				t.Parallel()
				verify(t, d, c.Problem, usesWGMMA)
			})
		}
	})
}

// The widest tiles are the ones that could spill, and small cases use no clusters or split-K.
func TestChosenTilesInterpreted(t *testing.T) {
	withChoices(t, 1000)
	cudatest.Interpret(t, []ptx.Arch{ptx.Hopper}, func(t *testing.T, d cudatest.Device) {
		const biased = " program=relu(add(x0,x1)) in=f16[136,1,1]"
		for problem, configs := range map[string][]string{
			"matmul a=bf16[648,136] b=bf16[136,200] program=gelu(add(x0,x1)) in=bf16[200]": {"128x256x64,shareB", "256x128x64,flip"},
			"conv x=f16[2,8,9,9]:nhwc w=f16[136,8,2,2]:nhwc":                               {"128x64x32,shareA"},
			"conv x=f16[2,8,9,8] w=f16[136,8,3,3]:nhwc pad=1" + biased:                     {"128x256x64", "128x224x64", "256x128x64", "64x384x64"},
			"conv x=f16[2,5,9,9] w=f16[136,5,3,3] pad=1 stride=2" + biased:                 {"256x128x64", "128x192x64"},
			"conv pass=weights x=f16[2,16,6,6] w=f16[136,16,3,3] pad=1":                    {"128x128x64", "96x192x64"},
			"conv pass=weights x=f32[16,3,4,8,4] w=f32[136,3,2,3,3] pad=1":                 {"256x128x32,split3", "96x192x32"},
			"conv pass=weights x=f16[5,8,12,12]:nhwc w=f16[8,8,1,2]:nhwc pad=1":            {"64x64x64,split3"},
			"conv pass=weights x=f16[2,32,3,5,4]:nhwc w=f16[24,32,3,3,3]:nhwc pad=1":       {"256x32x64,flip", "64x256x64"},
		} {
			verify(t, d, problem, func(p plan.ChoiceID) bool { return usesWGMMA(p) && slices.Contains(configs, p.Config) })
		}
	})
}

// Each block has several tiles, so that its buffers are loaded, stored and loaded again.
func TestTMAEpilogues(t *testing.T) {
	withChoices(t, 1000)
	const residual = " program=relu(add(add(x0,x1),x2)) in="
	cudatest.Everywhere(t, []ptx.Arch{ptx.Hopper}, func(t *testing.T, d cudatest.Device) {
		for problem, configs := range map[string][]string{
			"matmul a=f16[900,72] b=f16[72,264]" + residual + "f32[264],f16[900,264]:(272,1)":                {"128x256x64", "256x128x64,shareA", "128x96x64"},
			"matmul a=bf16[2,300,16] b=bf16[2,16,72] c=f32[2,300,72]" + residual + "f32[300,1],@c":           {"128x64x32"},
			"conv x=f16[3,64,15,15]:nhwc w=f16[72,64,3,3]:nhwc" + residual + "f32[72,1,1],@y":                {"64x64x64"},
			"matmul a=bf16[67,72] b=bf16[72,1160] program=add(mul(x0,x1),x2) in=f32[67,1],bf16[1160]":        {"256x32x64,flip", "128x96x64,flip"},
			"matmul a=f16[264,16] b=f16[16,50]:t c=f16[264,50]:t" + residual + "f32[50],f16[264,50]":         {"128x64x32"},
			"matmul a=e4m3[520,144] b=e4m3[144,168]:t c=bf16[520,168]" + residual + "f32[168],bf16[520,168]": {"128x160x128"},
		} {
			for _, config := range configs {
				verify(t, d, problem, func(p plan.ChoiceID) bool { return (usesWGMMA(p) || isExtended(p)) && p.Config == config })
			}
		}
	})
}

func TestIndex64(t *testing.T) {
	withChoices(t, 1)
	igemm.UseIndex64(t, 0)
	cudatest.Everywhere(t, []ptx.Arch{ptx.Hopper}, func(t *testing.T, d cudatest.Device) {
		for _, problem := range []string{
			"conv x=f16[2,24,6,6] w=f16[16,24,3,3]:nhwc pad=1 program=add(x0,x1) in=f16[2,16,6,6]",
			"conv pass=data x=f16[2,8,7,7]:nhwc w=f16[24,8,3,3]:nhwc stride=2",
			"conv pass=weights x=f16[2,24,6,6] w=f16[16,24,3,3] pad=1",
			"matmul a=bf16[24,32] b=bf16[32,40] program=add(x0,x1) in=bf16[24,40]",
		} {
			verify(t, d, problem, table.Suite(d).Keep)
		}
	})
}

func TestSlices(t *testing.T) {
	withChoices(t, 1)
	igemm.UseIndex64(t, 700)
	cudatest.Everywhere(t, []ptx.Arch{ptx.Hopper}, func(t *testing.T, d cudatest.Device) {
		for _, c := range optest.Problems(optest.Small,
			"conv pass={forward|data} x=f16[5,8,6,6] w=f16[8,8,3,3] pad=1 program=add(x0,x1) in=f16[5,8,6,6]",
			"conv pass=weights x=f16[5,8,6,6] w=f16[8,8,3,3] pad=1{| program=add(mul(x0,s0),x1) scalars=? in=@w}",
			"matmul {a=f32[100,8] b=f32[8,8]|a=f32[8,8] b=f32[8,100]:t c=f32[8,100]:t|a=f32[8,100]:t b=f32[100,8]|a=f32[13,8,8] b=f32[13,8,8]}") {
			verify(t, d, c.Problem, func(p plan.ChoiceID) bool { return p.Solver == "dense.slices" })
		}
	})
}

// On non-integer data, any change in the order of accumulation shows.
func TestSameBitsOnGPU(t *testing.T) {
	q, err := plan.NewQueue(cudatest.GPU(t, 0))
	if err != nil {
		t.Fatal(err)
	}
	for _, c := range optest.Problems(optest.Large, "conv pass={data|weights} x=f32[32,16,32,32] w=f32[16,16,3,3] pad=1") {
		op, _ := ir.Parse(c.Problem)
		trial, err := optest.NewFixture(q, op, c, optest.Reals, 1)
		for _, allow := range []backend.MathMode{0, backend.TF32} {
			var p *plan.Plan
			if err == nil {
				p, err = plan.Compile(q.Device, ir.GraphOf(op), plan.Options{Allow: allow})
			}
			if err == nil {
				err = trial.CheckRepeatable(p, 50)
			}
		}
		if err != nil {
			t.Errorf("%s: %v", c.Problem, err)
		}
	}
}

// manyInputs is an epilogue that reads n tensors, which take turns at being each of the given ones.
func manyInputs(n int, inputs ...string) string {
	program, in := "mul(x0,s0)", make([]string, n)
	for i := range in {
		program, in[i] = fmt.Sprintf("%s(%s,x%d)", [...]string{"add", "max", "sub"}[i%3], program, i+1), inputs[i%len(inputs)]
	}
	return " program=" + program + " in=" + strings.Join(in, ",") + " scalars=0.5"
}

func TestManyEpilogueInputs(t *testing.T) {
	withChoices(t, 1000)
	cudatest.Everywhere(t, []ptx.Arch{ptx.Hopper}, func(t *testing.T, d cudatest.Device) {
		for problem, choices := range map[string][]string{
			"matmul a=bf16[136,72] b=bf16[72,200]" + manyInputs(11, "f32[136,200]"):                                              {"wgmma/128x256x64", "wgmma/256x128x64,flip", "mma/128x128"},
			"matmul a=f32[24,16] b=f32[16,41]" + manyInputs(5, "f32[41]", "f16[24,1]", "f32[24,41]"):                             {"fma/"},
			"matmul a=f16[16,1024] b=f16[1024,24]" + manyInputs(11, "f16[24]", "f32[16,24]"):                                     {"wgmma/64x32x64,split"},
			"conv x=f16[2,8,9,8] w=f16[136,8,3,3]:nhwc pad=1" + manyInputs(11, "f16[136,1,1]", "f16[2,136,9,8]"):                 {"patch/128x256x64"},
			"conv x=f16[2,5,9,9] w=f16[136,5,3,3] pad=1 stride=2" + manyInputs(11, "f16[136,1,1]", "f16[2,136,5,5]"):             {"inplace/256x128x64", "stem/"},
			"conv pass=data x=f16[1,8,5,7,6]:nhwc w=f16[16,8,3,2,3]:nhwc pad=1 stride=2" + manyInputs(11, "f16[1,8,5,7,6]:nhwc"): {"wgmma/", "mma/"},
		} {
			for _, choice := range choices {
				op, _ := ir.Parse(problem)
				selection, err := plan.Select(d, ir.GraphOf(op), plan.Options{})
				if err != nil {
					t.Fatal(err)
				}
				all := selection.Alternatives()
				i := slices.IndexFunc(all, func(s *plan.Selection) bool { return strings.HasPrefix(s.ChoiceID.String(), "dense."+choice) })
				if i < 0 {
					t.Errorf("%s is not offered:\n%s", choice, selection.Explain())
					continue
				}
				verify(t, d, problem, func(p plan.ChoiceID) bool { return p == all[i].ChoiceID })
			}
		}
	})
}

// A constant filter is transposed, padded or packed once, and a run launches nothing for it.
func TestConstantWeightsArePrepared(t *testing.T) {
	withChoices(t, 1)
	cudatest.Everywhere(t, []ptx.Arch{ptx.Hopper}, func(t *testing.T, d cudatest.Device) {
		for problem, solver := range map[string]string{
			"conv x=f16[2,24,6,6]:nhwc w=f16[16,24,3,3]:const pad=1":                              "dense.relayout",
			"matmul a=f16[24,32] b=f16[32,41]:const":                                              "dense.relayout",
			"conv x=f16[2,3,12,12] w=f16[16,3,5,5]:const pad=2 stride=2":                          "dense.stem",
			"conv pass=data x=f16[2,3,12,12] w=f16[16,3,5,5]:const y=f16[2,16,4,4]:nhwc stride=2": "dense.stem",
		} {
			verify(t, d, problem, func(p plan.ChoiceID) bool { return p.Solver == solver })
			op, _ := ir.Parse(problem)
			selection, err := plan.Select(d, ir.GraphOf(op), plan.Options{})
			if err != nil {
				t.Fatal(err)
			}
			all := selection.Alternatives()
			p, err := all[slices.IndexFunc(all, func(s *plan.Selection) bool { return s.ChoiceID.Solver == solver })].Build()
			if err != nil || len(p.Preparations) != 1 || p.Touches(ir.Operands(op)[1].Buffer) {
				t.Errorf("%s reads its weights in each run (%v)", problem, err)
			}
		}
	})
}
