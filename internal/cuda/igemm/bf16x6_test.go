package igemm_test

import (
	"math"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/tenslet/tenslet/internal/cuda/cudatest"
	"github.com/tenslet/tenslet/internal/optest"
	"github.com/tenslet/tenslet/internal/plan"
	"github.com/tenslet/tenslet/internal/ptx"
)

// Each tile, with each of the four ways to load an operand.
func TestBF16x6Tiles(t *testing.T) {
	withChoices(t, 1000)
	cudatest.Everywhere(t, []ptx.Arch{ptx.Hopper}, func(t *testing.T, d cudatest.Device) {
		if s, ok := d.(*cudatest.Simulator); ok {
			s.BankConflict = func(opcode string) {
				if opcode != "st.shared.v2.f32" { // the epilogue's
					t.Fatalf("a bank conflict in %s", opcode)
				}
			}
		}
		for problem, config := range map[string]string{
			"matmul a=f32[132,136] b=f32[136,132] program=gelu(add(x0,x1)) in=f32[132]": "128x128x32",
			"matmul a=f32[3,68,40]:t b=f32[3,40,132]:t":                                 "64x128x32",
			"conv x=f32[2,9,7,7] w=f32[70,9,1,1]":                                       "64x64x32",
			"matmul a=f32[68,40]:t b=f32[40,68]:t":                                      "64x64x32",
			"conv x=f32[1,5,4,5,6] w=f32[70,5,2,3,3] pad=1":                             "128x128x32",
			"conv pass=data x=f32[1,36,9,7]:nhwc w=f32[8,36,3,3]:nhwc pad=1 stride=2":   "128x32x32",
			"conv pass=weights x=f32[4,9,9,7] w=f32[7,9,3,3] pad=1":                     "128x64x32,split2",
		} {
			verify(t, d, problem, func(p plan.ChoiceID) bool { return p.String() == "dense.bf16x6/"+config })
		}
	})
}

// The oracle's bound for FMAs holds over the whole range of f32.
func TestBF16x6KeepsEveryValue(t *testing.T) {
	const m, n, k = 20, 40, 72
	rng := rand.New(rand.NewPCG(1, 2))
	draw := func(count int, value func(i int) float64) (values []float64) {
		for i := range count {
			values = append(values, float64(float32(value(i))))
		}
		return values
	}
	between := func(low, high int) func(int) float64 {
		return func(int) float64 {
			return math.Ldexp((1+rng.Float64())*float64(1-2*rng.IntN(2)), low+rng.IntN(high-low+1))
		}
	}
	positive := func(int) float64 { return 1 + rng.Float64() }
	sometimes := func(special ...float64) func(int) float64 {
		return func(i int) float64 {
			if i%97 == 0 {
				return special[rng.IntN(len(special))]
			}
			return float64(rng.IntN(8)) / 7
		}
	}
	// oneEach has a value in each row of a, and identity picks it.
	oneEach := func(value func(int) float64) func(int) float64 {
		return func(i int) float64 { return map[bool]float64{true: value(i)}[i%k == i/k] }
	}
	identity := func(i int) float64 { return map[bool]float64{true: 1}[i%n == i/n] }
	integer := func(limit int) func(int) float64 { return func(int) float64 { return float64(rng.IntN(limit)) } }
	inf := math.Inf(1)
	var cases []optest.Case
	for _, c := range []struct {
		name string
		a, b func(int) float64
	}{
		{"positive", positive, positive},
		{"widely spread", between(-30, 30), between(-30, 30)},
		{"subnormal by large", between(-149, -140), between(60, 80)},
		{"large by nearly subnormal", between(60, 80), between(-130, -112)},
		{"subnormal results", between(-72, -66), between(-72, -66)},
		{"large results", between(55, 58), between(55, 58)},
		{"the largest floats", sometimes(math.MaxFloat32, -0x1.fep127), between(-20, -8)},
		{"the largest by subnormal", between(120, 126), between(-149, -127)},
		{"not finite", sometimes(inf, -inf, math.NaN()), sometimes(inf, 0x1p-149, -1)},
		{"24-bit integers", oneEach(integer(1 << 24)), integer(2)},
		{"12-bit integers", oneEach(integer(1 << 12)), integer(1 << 12)},
		{"identity", between(-149, 126), identity},
	} {
		one := optest.Case{Name: c.name, Problem: "matmul a=f32[20,72] b=f32[72,40]", Data: map[string][]float64{"a": draw(m*k, c.a), "b": draw(k*n, c.b)}}
		if c.name == "identity" {
			one.Want = map[string][]float64{"c": draw(m*n, func(i int) float64 { return one.Data["a"][i/n*k+i%n] })}
		}
		cases = append(cases, one)
	}
	cases = append(cases,
		optest.Case{Problem: "matmul a=f32[4,4096] b=f32[4096,4]", Data: map[string][]float64{"a": draw(1021, positive), "b": draw(1019, positive)}},
		optest.Case{Problem: "conv x=f32[1,3,6,6] w=f32[5,3,3,3] pad=1", Data: map[string][]float64{"x": draw(108, sometimes(inf, 1e38)), "w": draw(135, between(-9, -5))}})
	withChoices(t, 1)
	own := table
	own.Keep = func(p plan.ChoiceID) bool { return strings.HasSuffix(p.Solver, "bf16x6") }
	cudatest.Everywhere(t, []ptx.Arch{ptx.Hopper}, func(t *testing.T, d cudatest.Device) {
		if s, ok := d.(*cudatest.Simulator); ok {
			s.AlignAddends = true
		}
		for _, c := range cases {
			t.Run(c.String(), func(t *testing.T) {
				if choices := own.Verify(t, d, c); len(choices) < 2 {
					t.Errorf("only %v are offered", choices)
				}
			})
		}
	})
}
