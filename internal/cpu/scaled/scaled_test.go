package scaled_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/tenslet/tenslet/internal/cpu"
	"github.com/tenslet/tenslet/internal/cpu/isa"
	"github.com/tenslet/tenslet/internal/cpu/vec/vectest"
	"github.com/tenslet/tenslet/internal/optest"
	"github.com/tenslet/tenslet/internal/plan"
)

var solvers = vectest.Solvers{Family: "scaled", Prefixes: []string{"cpu.scaled", "lower."}}

func TestTable(t *testing.T) { solvers.Table(t) }

func TestRepeatableOnEveryInstructionSet(t *testing.T) {
	solvers.Check(t,
		"scaled-matmul a=f32[{1|5|151},576] b=u8[288,270]:t:const bpacking=uint4 bscale=f32[9,270]:const bzero=u8[9,270]:const{| quantizea=true}",
		"scaled-matmul a=f32[{2|20},601] b={i8|bf16}[601,300]:const bscale=f32[1,300]:const{| quantizea=true}",
		"scaled-matmul a=bf16[{1|20},601] b=bf16[601,70]:const",
		"scaled-matmul a={u8|i8}[2,7,48] azero=i8[2,7,1] b=i8[48,70]:const bzero=i8[1,70]:const",
		"scaled-matmul a={u8|i8}[{1|5},{1024|1601}] b={u8|i8}[{1024|1601},33]:const",
		"scaled-matmul a=u8[151,300] azero=u8[151,1] b=i8[300,270]:const bzero=i8[1,270]:const")
}

// The extremes fill the 16-bit sums of a tile of one row.
func TestOneRowOfExtremes(t *testing.T) {
	for set := range isa.Each() {
		q, err := plan.NewQueue(cpu.New(1))
		if err != nil {
			t.Fatal(err)
		}
		for _, a := range []float64{-128, -1, 127} {
			for _, b := range []float64{-128, -1, 127} {
				c := optest.Case{Problem: "scaled-matmul a=i8[1,1600] b=i8[1600,1]:const", Data: map[string][]float64{"a": {a}, "b": {b}}, Want: map[string][]float64{"c": {1600 * a * b}}}
				results, err := optest.Verify(q, c, 1, func(plan.ChoiceID) bool { return true })
				for _, r := range results {
					err = errors.Join(err, r.Err)
				}
				if err != nil || len(results) == 0 {
					t.Errorf("%v: %v times %v: %d choices: %v", set, a, b, len(results), err)
				}
			}
		}
	}
}

func TestDotProducts(t *testing.T) {
	problems := []string{
		"conv x=T[1,{3|32},4,4]{|:nhwc} w=T[18,{3|32},3,3]{|:nhwc}:const pad=1,1{| flip=true}",
		"conv x=T[2,5,13,11]{|:nhwc} w=T[20,5,3,2]{|:const} pad=2,0 stride={1|2},1 dilation=1,2",
		"conv x=T[2,16,7,6]:nhwc w=T[20,16,{1|3},{1|2}]{|:nhwc}:const stride={1|2},1 dilation=1,{1|2}{| flip=true}",
		"conv x=T[1,3,5,6,7] w=T[9,3,2,3,3]:const pad=0,1,1",
		"conv x=T[1,41,9,9]:nhwc w=T[24,41,1,1]:const y={f32|T}[1,24,9,9]{|:nhwc} program=relu(mul(x0,x1)) in=f32[24,1,1]",
		"matmul a=T[{1|3},5,70]{|:t} b=T[70,33]{|:t}:const", "matmul a=T[{1|2|3|4|6|7},601] b=T[601,70]:const",
		"matmul a=T[5,70] b=T[2,70,9]:const", "matmul a=T[40,271] b=T[271,70]{|:t}",
	}
	for set := range isa.Each() {
		q, err := plan.NewQueue(cpu.New(2))
		if err != nil {
			t.Fatal(err)
		}
		for element, served := range map[string]bool{
			"i8":   set != isa.Portable && (set != isa.NEON || isa.HasDotProduct()),
			"bf16": set == isa.AVX512 && isa.HasBF16(),
		} {
			for _, line := range problems {
				for _, c := range optest.Problems(optest.Small, strings.ReplaceAll(line, "T", element)) {
					results, err := optest.Verify(q, c, 1, func(id plan.ChoiceID) bool { return id.Solver == "cpu.dot" })
					// AVX-512 VNNI leaves some to the GEMM.
					if left := element == "i8" && set == isa.AVX512 && isa.HasVNNI(); err != nil || served != (len(results) > 0) && !left {
						t.Errorf("%v: %v: %d choices: %v", set, c, len(results), err)
					}
					for _, r := range results {
						if r.Err != nil {
							t.Errorf("%v: %v: %v", set, c, r.Err)
						}
					}
				}
			}
		}
	}
}
