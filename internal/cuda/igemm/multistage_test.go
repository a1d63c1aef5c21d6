package igemm_test

import (
	"strings"
	"testing"

	"github.com/tenslet/tenslet/internal/cuda/cudatest"
	"github.com/tenslet/tenslet/internal/optest"
	"github.com/tenslet/tenslet/internal/plan"
	"github.com/tenslet/tenslet/internal/ptx"
)

var mmaSyncTiers = []ptx.Arch{ptx.Ada, ptx.Ampere, ptx.Turing}

// Small cases get small tiles and few k-tiles. These go round the ring of stages, in each layout of shared memory.
func TestMultistageTilesInterpreted(t *testing.T) {
	withChoices(t, 1000)
	for tier, configs := range map[ptx.Arch]map[string]string{
		ptx.Ada: {
			"matmul a=bf16[136,168] b=bf16[168,72]":                                  "multistage/128x256x32,warps8",
			"matmul a=f32[72,84]:t b=f32[84,136]":                                    "multistage/128x128x32,warps8",
			"matmul a=e4m3[24,272] b=e4m3[272,40]:t c=bf16[24,40]":                   "multistage/64x64x64,warps4",
			"conv pass=weights x=f16[3,8,9,7]:nhwc w=f16[24,8,3,3]:nhwc pad=1":       "multistage/128x128x32,warps4",
			"conv pass=data x=f16[1,8,9,7]:nhwc w=f16[40,8,3,3]:nhwc pad=1 stride=2": "multistage/64x64x32,warps4",
			"conv x=f16[3,40,6,6] w=f16[24,40,1,1]":                                  "multistage/64x128x32,warps4",
			"conv pass=weights x=f16[3,40,6,6] w=f16[24,40,1,1]":                     "multistage/64x64x32,warps4",
			"matmul a=f16[200,72]:t b=f16[72,136]":                                   "multistage/96x128x32,warps4",
			"matmul a=bf16[136,72] b=bf16[72,200]":                                   "multistage/128x192x32,warps8",
			"conv x=f16[2,8,11,10]:nhwc w=f16[24,8,5,3]:nhwc pad=2,1":                "multistage/192x64x32,warps4",
			"conv pass=data x=f16[1,8,9,7]:nhwc w=f16[40,8,1,1] pad=1 stride=2":      "multistage/64x64x32,warps4",
			"conv x=f16[1,3,12,12] w=f16[16,3,5,5] pad=2 stride=2":                   "stem/2x2x1",
		},
		ptx.Turing: {
			"matmul a=f16[72,136]:t b=f16[136,72]:t": "multistage/128x128x32,warps8",
			"matmul a=i8[24,208] b=i8[208,40]:t":     "multistage/64x64x64,warps4",
			"matmul a=f16[44,100]:t b=f16[100,40]:t": "multistage/64x64x32,warps4",
			"conv x=f16[1,5,6,6] w=f16[8,5,3,3]":     "mma/64x32x32",
		},
	} {
		cudatest.Interpret(t, []ptx.Arch{tier}, func(t *testing.T, d cudatest.Device) {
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

func TestEveryMultistageTileOnGPU(t *testing.T) {
	withChoices(t, 1000)
	problems := optest.Problems(optest.Large,
		"conv pass={forward|data|weights} x=f16[3,264,13,11]:nhwc w=f16[280,264,3,3]:nhwc pad=1 stride=2",
		"matmul a=f16[2,296,1000]{|:t} b=f16[2,1000,328] program=add(x0,x1) in=f16[328]",
		"conv x=f16[64,72,14,14] w=f16[520,72,1,1]",
		"matmul a=i8[296,1008] b=i8[1008,328]:t")
	cudatest.OnGPU(t, mmaSyncTiers, func(t *testing.T, d cudatest.Device) {
		for _, c := range problems {
			t.Run(c.Problem, func(t *testing.T) {
				t.Parallel()
				verify(t, d, c.Problem, func(p plan.ChoiceID) bool { return p.Solver == "dense.multistage" })
			})
		}
	})
}

// The simulator's four SMs each take several work tiles, with every kind of epilogue.
func TestPersistentMultistageInterpreted(t *testing.T) {
	withChoices(t, 1000)
	cudatest.Interpret(t, []ptx.Arch{ptx.Ampere, ptx.Turing}, func(t *testing.T, d cudatest.Device) {
		for problem, tile := range map[string]string{
			"matmul a=f16[3,200,40] b=f16[3,40,72] program=relu(add(x0,x1)) in=f32[72]": "128x64x32,warps4",
			"matmul a=f16[296,72] b=f16[72,168]:t program=add(x0,x1) in=f16[296,168]":   "64x64x32,warps4",
			"conv pass=data x=f16[4,8,17,15]:nhwc w=f16[8,8,3,3]:nhwc pad=1":            "64x64x32,warps4",
		} {
			verify(t, d, problem, func(p plan.ChoiceID) bool { return p.String() == "dense.multistage/"+tile+",persistent" })
		}
	})
}
