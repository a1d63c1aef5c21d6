package igemm_test

import (
	"strings"
	"testing"

	"github.com/tenslet/tenslet/internal/cuda/cudatest"
	"github.com/tenslet/tenslet/internal/plan"
	"github.com/tenslet/tenslet/internal/ptx"
)

// Both shapes of the instruction, both layouts of each operand, and each kind of epilogue.
func TestF64TensorCores(t *testing.T) {
	withChoices(t, 1000)
	for tier, configs := range map[ptx.Arch]map[string]string{
		ptx.Hopper: {
			"matmul a=f64[40,86] b=f64[86,72] program=relu(add(x0,x1)) in=f64[72]":      "multistage/128x128x16,warps8",
			"matmul a=f64[70,38]:t b=f64[38,21]:t":                                      "multistage/128x64x16,warps4",
			"conv x=f64[1,6,9,7]:nhwc w=f64[10,6,3,3]:nhwc pad=1":                       "multistage/64x128x16,warps4",
			"conv pass=weights x=f64[4,2,9,7]:nhwc w=f64[4,2,3,3]:nhwc pad=1":           "multistage/32x64x16,warps4,split4",
			"conv x=f64[2,5,9,7] w=f64[7,5,3,3] pad=1":                                  "multistage/64x64x16,warps4",
			"conv pass=data x=f64[2,5,9,7] w=f64[7,5,3,3] pad=1 stride=2":               "multistage/32x32x16,warps4",
			"conv pass=weights x=f64[1,5,9,7] w=f64[7,5,3,3] pad=1":                     "multistage/64x32x16,warps4",
			"matmul a=f64[71,37]:t b=f64[37,101]":                                       "multistage/64x96x16,warps8",
			"matmul a=f64[71,37] b=f64[37,67]":                                          "multistage/128x64x16,warps4",
			"conv pass=data x=f64[1,5,9,7] w=f64[7,5,3,3] pad=1 stride=2":               "mma/64x64x16",
			"conv x=f64[2,5,9,7] w=f64[7,5,3,3] pad=1 program=add(x0,x1) in=f32[7,1,1]": "mma/128x128x16",
		},
		ptx.Ampere: {
			"matmul a=f64[40,38] b=f64[38,72]": "multistage/128x128x16,warps8",
			"matmul a=f64[13,19] b=f64[19,7]":  "mma/64x32x16",
		},
	} {
		cudatest.Everywhere(t, []ptx.Arch{tier}, func(t *testing.T, d cudatest.Device) {
			if d.Limits().F64TensorRate == 0 {
				t.Skip("the GPU has no fast f64 MMAs")
			}
			for problem, config := range configs {
				if s, ok := d.(*cudatest.Simulator); ok {
					s.BankConflict = nil
					if strings.HasPrefix(config, "multistage") {
						s.BankConflict = func(opcode string) { t.Fatalf("%s has a bank conflict in %s", opcode, problem) }
					}
				}
				verify(t, d, problem, func(p plan.ChoiceID) bool { return p.String() == "dense."+config })
			}
		})
	}
}
