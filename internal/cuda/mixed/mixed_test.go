package mixed_test

import (
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/tenslet/tenslet/half"
	"github.com/tenslet/tenslet/internal/cuda"
	"github.com/tenslet/tenslet/internal/cuda/cudatest"
	"github.com/tenslet/tenslet/internal/cuda/mixed"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/optest"
	"github.com/tenslet/tenslet/internal/plan"
	"github.com/tenslet/tenslet/internal/ptx"
)

var (
	solvers  = cudatest.Solvers{Of: mixed.Solvers, Families: []string{"scaled"}}
	tiers    = []ptx.Arch{ptx.Hopper, ptx.Ampere, ptx.Turing}
	problems = flag.Int("problems", 4, "how many problems TestRandom draws for each tier")
	seed     = flag.Uint64("seed", 1, "TestRandom's seed")
)

func withChoices(t *testing.T, n int) {
	old := mixed.MaxChoices
	mixed.MaxChoices = n
	t.Cleanup(func() { mixed.MaxChoices = old })
}

// The interpreter runs each solver's first choice, and a GPU all that are offered.
func TestCases(t *testing.T) {
	test := func(t *testing.T, d cudatest.Device) { solvers.Suite(d).Cases(t) }
	t.Run("gpu", func(t *testing.T) { cudatest.OnGPU(t, tiers, test) })
	withChoices(t, 1)
	cudatest.Interpret(t, tiers[:1], test)
}

// unassembled runs a test in the interpreter without ptxas, which takes most of the time, and on a GPU.
// Between them the first tier and the last have all the ways to decode.
func unassembled(t *testing.T, test func(*testing.T, cudatest.Device)) {
	for _, tier := range []ptx.Arch{ptx.Hopper, ptx.Turing} {
		t.Run(fmt.Sprint("sim/sm", tier), func(t *testing.T) { test(t, cudatest.Simulate(tier)) })
	}
	t.Run("gpu", func(t *testing.T) { cudatest.OnGPU(t, tiers, test) })
}

func verify(t *testing.T, d cudatest.Device, c optest.Case) {
	t.Helper()
	if len(solvers.Verify(t, d, c)) == 0 {
		t.Errorf("no solver takes %s", c.Problem)
	}
}

func each(count int, value func(i int) float64) (values []float64) {
	for i := range count {
		values = append(values, value(i))
	}
	return values
}

// Each column holds one stored byte throughout, so that an infinity or a NaN shows only in its own.
func TestEveryCode(t *testing.T) {
	withChoices(t, 1)
	unsigned, signed, one := optest.Range(0, 255), optest.Range(-128, 127), []float64{1}
	backwards := func(x []float64) []float64 { return each(len(x), func(i int) float64 { return x[len(x)-1-i] }) }
	data := map[string]map[string][]float64{
		"u8[16,256]:const bpacking={int4|uint4|e2m1}":                  {"b": unsigned},
		"u8[16,256]:const bpacking={int4|uint4} bzero=u8[1,256]:const": {"b": unsigned, "bzero": backwards(unsigned)},
		"u8[16,256]:const bpacking={int4|uint4} bzero=i8[1,256]:const": {"b": unsigned, "bzero": signed},
		"u8[32,256]:const bzero=u8[1,256]:const":                       {"b": unsigned, "bzero": backwards(unsigned)},
		"i8[32,256]:const bzero=i8[1,256]:const":                       {"b": signed, "bzero": backwards(signed)},
		"i8[32,256] bzero=u8[1,256]":                                   {"b": signed, "bzero": backwards(unsigned)},
		"e4m3[32,256]:const":                                           {"b": each(256, func(i int) float64 { return float64(half.E4M3(i).Float32()) })},
		"e5m2[32,256]:const":                                           {"b": each(256, func(i int) float64 { return float64(half.E5M2(i).Float32()) })},
		"e4m3[32,256] bscale=u8[2,256]":                                {"b": {1.0 / 32}, "bscale": unsigned},
	}
	unassembled(t, func(t *testing.T, d cudatest.Device) {
		for weights, fixed := range data {
			fixed["a"] = one
			for _, c := range optest.Problems(optest.Small, "scaled-matmul a={f16|f32}[1,32] b="+weights+" c=f32[1,256]") {
				c.Data = fixed
				verify(t, d, c)
			}
		}
	})
}

// Three bf16s must hold all 24 bits of an f32, and an infinity must stay one.
func TestF32ActivationsAreExact(t *testing.T) {
	withChoices(t, 1)
	a := []float64{1 + 0x1p-23, -(2 - 0x1p-23), 0x1.555556p100, 0x1.abcdeep-90, math.MaxFloat32, math.Inf(-1), math.NaN(), 0}
	c := optest.Case{Problem: "scaled-matmul a=f32[8,1] b=i8[1,1]", Data: map[string][]float64{"a": a, "b": {1}}, Want: map[string][]float64{"c": a}}
	unassembled(t, func(t *testing.T, d cudatest.Device) { verify(t, d, c) })
}

// choicesOf lists all that the solvers offer for a problem.
func choicesOf(t *testing.T, d cudatest.Device, problem string) (ids []plan.ChoiceID) {
	op, err := ir.Parse(problem)
	if err != nil {
		t.Fatalf("%s: %v", problem, err)
	}
	for _, s := range mixed.Solvers(d) {
		choices, _ := s.Propose(op)
		for _, c := range choices {
			ids = append(ids, plan.ChoiceID{Solver: s.Name, Config: c.Config})
		}
	}
	return ids
}

func verifyChoice(t *testing.T, d cudatest.Device, problem string, id plan.ChoiceID) {
	t.Helper()
	only := solvers
	only.Keep = func(other plan.ChoiceID) bool { return other == id }
	if len(only.Verify(t, d, optest.Case{Problem: problem, Repeat: true})) == 0 {
		t.Errorf("%v was not tried on %s", id, problem)
	}
}

// A random problem takes any of its configurations, and not just the fastest.
func TestRandom(t *testing.T) {
	withChoices(t, math.MaxInt)
	cudatest.Everywhere(t, tiers, func(t *testing.T, d cudatest.Device) {
		r := rand.New(rand.NewPCG(*seed, uint64(d.Limits().Arch)))
		for range *problems {
			problem := randomProblem(r)
			ids := choicesOf(t, d, problem)
			if len(ids) == 0 {
				t.Fatalf("no solver takes %s", problem)
			}
			verifyChoice(t, d, problem, optest.OneOf(r, ids...))
		}
	})
}

func randomProblem(r *rand.Rand) string {
	m, n := 1+r.IntN(optest.OneOf(r, 2, 16, 40, 150)), (1+r.IntN(17))*optest.OneOf(r, 1, 4, 16)
	k, constant := (1+r.IntN(20))*optest.OneOf(r, 2, 32, 32, 64), optest.OneOf(r, ":const", ":const", "")
	var batchA, batchB []int
	line := "scaled-matmul"
	switch r.IntN(8) {
	case 0:
		batchA, m = []int{2}, (m+1)/2
	case 1:
		batchA, batchB, m = []int{2}, []int{2}, (m+1)/2
	case 2:
		batchB, n = []int{optest.OneOf(r, 1, 3, 37)}, min(n, 48)
		line += fmt.Sprintf(" ends=i32[%d]", batchB[0])
	}
	tensor := func(t ir.DType, dims ...int) string {
		if r.IntN(3) == 0 {
			return optest.RandomLayout(r, t, dims...)
		}
		return ir.Packed(t, dims...).String()
	}
	b, packing := optest.OneOf(r, ir.U8, ir.U8, ir.U8, ir.U8, ir.I8, ir.E4M3, ir.E5M2), ir.Unpacked
	if b == ir.U8 {
		packing = optest.OneOf(r, ir.Int4, ir.Uint4, ir.E2M1, ir.Unpacked)
	}
	ofB := func(t ir.DType, k, n int) string {
		dims := slices.Concat(batchB, []int{k, n})
		return optest.OneOf(r, tensor(t, dims...), ir.Packed(t, dims...).String()+":t") + constant
	}
	line += fmt.Sprintf(" a=%s b=%s bpacking=%v", tensor(optest.OneOf(r, ir.F16, ir.BF16, ir.F32), append(batchA, m, k)...), ofB(b, k/packing.PerElement(), n), packing)
	blockK, blockN := optest.OneOf(r, 32, 128, k, 16, 64, 96, 256), optest.OneOf(r, 1, 1, 1, 5, 128)
	table := func(t ir.DType) string {
		return ofB(t, optest.OneOf(r, (k+blockK-1)/blockK, (k+blockK-1)/blockK, (k+blockK-1)/blockK, 1), (n+blockN-1)/blockN)
	}
	if line += fmt.Sprintf(" bblockk=%d bblockn=%d", blockK, blockN); r.IntN(8) > 0 {
		line += " bscale=" + table(optest.OneOf(r, ir.F16, ir.BF16, ir.F32, ir.U8, ir.E4M3))
	}
	if b.IsInteger() && packing != ir.E2M1 && r.IntN(2) == 0 {
		line += " bzero=" + table(optest.OneOf(r, b, b, ir.I8, ir.F16, ir.F32))
	}
	dims := slices.Concat(batchA, []int{m, n})
	return line + optest.OneOf(r, "", "", "", " quantizea=true") + " c=" + tensor(ir.F32, dims...) +
		optest.OneOf(r, "", "", fmt.Sprintf(" program=gelu(add(add(x0,x1),x2)) in=f16[%d],%s", n, tensor(ir.F32, dims...)), " program=add(mul(x0,s0),x1) scalars=? in=@c")
}

// Split-K needs more SMs than the usual simulator has.
func TestClustersAndBanks(t *testing.T) {
	withChoices(t, math.MaxInt)
	d := cudatest.H100(ptx.Hopper)
	for problem, config := range map[string]string{
		"a=f16[16,2304] b=u8[1152,24]:t:const bpacking=int4 bscale=f16[18,24]:const":            "mixed.mma/16x128x256-warps4x2-stages4-tma-split2",
		"a=f32[8,2048] b=u8[1024,32]:t bpacking=uint4 bscale=f32[1,32]":                         "mixed.mma/8x32x256-warps1x4-stages6-split8",
		"a=bf16[70,384] b=i8[384,16] bscale=f32[1,16] program=add(x0,x1) in=@c":                 "mixed.wgmma/128x256x64-warps8x1-stages6-alone-split3",
		"a=f16[130,384] b=i8[384,16]:const":                                                     "mixed.wgmma/64x64x128-warps4x1-stages4-tma-split3",
		"a=f16[20,320] b=u8[160,16]:t:const bpacking=e2m1 bscale=u8[10,16]:const":               "mixed.wgmma/32x64x128-warps4x1",
		"a=f16[40,256] b=u8[3,128,16]:const bpacking=int4 bscale=f16[3,2,16]:const ends=i32[3]": "mixed.wgmma/32x64x64-warps4x1-stages8-tma-split2",
	} {
		problem = "scaled-matmul " + problem
		d.BankConflict = func(opcode string) { t.Fatalf("%s has a bank conflict in %s", opcode, problem) }
		solver, config, _ := strings.Cut(config, "/")
		ids := choicesOf(t, d, problem)
		i := slices.IndexFunc(ids, func(id plan.ChoiceID) bool { return id.Solver == solver && strings.HasPrefix(id.Config, config) })
		if i < 0 {
			t.Fatalf("%s has no %s, only %v", problem, config, ids)
		}
		verifyChoice(t, d, problem, ids[i])
	}
}

// On every card a layer is one launch with no workspace, and its prepared weights are no wider than the stored ones.
func TestLayersAreOneLaunch(t *testing.T) {
	for _, card := range cuda.Cards {
		d := cudatest.WithLimits(card.Limits(card.Arch()))
		for _, c := range optest.Problems(optest.Huge, "scaled-matmul a={f16|bf16|f32}[{1|16|100|4096},4096] b=u8[2048,14336]:t{|:const} bpacking=int4 bscale=f16[32,14336]{|:const}") {
			op, err := ir.Parse(c.Problem)
			if err != nil {
				t.Fatal(err)
			}
			s, err := plan.Select(d, ir.GraphOf(op), plan.Options{})
			if err != nil || !strings.HasPrefix(s.ChoiceID.Solver, "mixed.") || s.Workspace > 0 {
				t.Fatalf("%s: %s: %+v, %v", card.Name, c.Problem, s, err)
			}
			for _, solver := range mixed.Solvers(d) {
				choices, _ := solver.Propose(op)
				if stored := (2048 + 32*2) * 14336; len(choices) > 0 && choices[0].Prepared > stored {
					t.Errorf("%s prepares %d bytes from %d", c.Problem, choices[0].Prepared, stored)
				}
			}
		}
	}
}
