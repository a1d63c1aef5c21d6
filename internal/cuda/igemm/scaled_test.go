package igemm_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/tenslet/tenslet/internal/cuda/cudatest"
	"github.com/tenslet/tenslet/internal/optest"
	"github.com/tenslet/tenslet/internal/plan"
	"github.com/tenslet/tenslet/internal/ptx"
)

// scaledProblems each reach one form of the extension, and go round the stages and the slots of scales.
const (
	rowScaled    = "scaled-matmul a=e4m3[137,656] ascale=f32[137,1] b=e4m3[656,168]:t bscale=f32[1,168] c=bf16[137,168]"
	rowEpilogue  = "matmul a=e4m3[137,656] b=e5m2[656,168]:t c=bf16[137,168] program=mul(mul(x0,x1),x2) in=f32[137,1],f32[168]"
	blockScaled  = "scaled-matmul a=e4m3[137,1168] ascale=f32[137,10]:t ablockk=128 b=e4m3[1168,200]:t bscale=f32[10,2]:t bblockk=128 bblockn=128 c=bf16[137,200]"
	vectorScaled = "scaled-matmul a=e5m2[137,640] ascale=f32[137,5] b=e4m3[640,168]:t bscale=f32[5,168] c=f32[137,168] program=add(x0,x1) in=f32[168]"
	// The scales of these two are copied four at a time.
	blockVectors = "scaled-matmul a=e4m3[140,1168] ascale=f32[140,10]:t ablockk=128 b=e4m3[1168,328]:t bscale=f32[10,3]:t bblockk=128 bblockn=128 c=bf16[140,328]"
	bothVectors  = "scaled-matmul a=e4m3[140,640] ascale=f32[140,5]:t b=e4m3[640,168]:t bscale=f32[5,168] c=bf16[140,168]"
	grouped      = "scaled-matmul a=bf16[300,328] b=bf16[3,328,264] ends=i32[3] program=add(x0,x1) in=bf16[264]"
	groupedRows  = "scaled-matmul a=e4m3[300,144] ascale=f32[300,1] b=e4m3[3,144,136]:(19584,1,144) bscale=f32[3,1,136] ends=i32[3] c=bf16[300,136]"
	groupedBlock = "scaled-matmul a=e4m3[300,640] ascale=f32[300,5] b=e4m3[3,640,136]:(87040,1,640) bscale=f32[3,5,2] bblockn=128 ends=i32[3] c=bf16[300,136]"
	raggedK      = "scaled-matmul a=bf16[136,700]:t b=bf16[700,136] ends=i32[3]"
)

func isExtended(p plan.ChoiceID) bool {
	return p.Solver == "dense.scaled" || p.Solver == "dense.promoted"
}

// The case table's small problems get small tiles. These are the ones that could spill, and the clusters.
func TestScaledTilesInterpreted(t *testing.T) {
	withChoices(t, 1000)
	for tier, problems := range map[ptx.Arch]map[string][]string{
		ptx.Hopper: {
			rowScaled:    {"128x256x128,shareB"},
			rowEpilogue:  {"128x256x128"},
			blockScaled:  {"256x128x128,shareA", "64x64x128,flip"},
			vectorScaled: {"128x160x128,shareB"},
			blockVectors: {"256x96x128,flip", "128x256x128"},
			bothVectors:  {"128x128x128"},
			grouped:      {"128x256x64,shareA", "128x256x64,shareB"},
			groupedRows:  {"128x256x128,promoted"},
			groupedBlock: {"128x192x128"},
			raggedK:      {"128x256x64,shareB"},
		},
		ptx.Ada: {
			rowScaled:    {"128x128x64,warps4"},
			rowEpilogue:  {"128x128x64,warps8"},
			vectorScaled: {"128x64x64,warps4"},
			bothVectors:  {"128x64x64,warps4"},
			groupedBlock: {"64x128x64,warps4"},
			raggedK:      {"128x128x32,warps4"},
		},
	} {
		cudatest.Interpret(t, []ptx.Arch{tier}, func(t *testing.T, d cudatest.Device) {
			for problem, configs := range problems {
				for _, config := range configs {
					t.Run(config, func(t *testing.T) {
						verify(t, d, problem, func(p plan.ChoiceID) bool { return isExtended(p) && p.Config == config })
					})
				}
			}
		})
	}
}

func TestBatchThatSharesB(t *testing.T) {
	withChoices(t, 1)
	cudatest.Everywhere(t, []ptx.Arch{ptx.Hopper}, func(t *testing.T, d cudatest.Device) {
		for _, c := range optest.Problems(optest.Small,
			"scaled-matmul a=e4m3[2,3,10,256] ascale=f32{[2,3,10,2]|[1,1,1,2]|[2,3,1,1]|[1,3,10,1]|[2,3,5,1]} b=e4m3[2,3,256,16]:(0,0,1,256) bscale=f32[1,1,1,16] "+
				"c=bf16[2,3,10,16] program=add(x0,x1) in=f32{[16]|[10,1]}") {
			verify(t, d, c.Problem, isExtended)
		}
	})
}

// The table of groups is scanned 128 entries at a time, and searched in levels. Most of these groups are empty.
func TestManyGroups(t *testing.T) {
	withChoices(t, 1)
	cudatest.Everywhere(t, []ptx.Arch{ptx.Hopper, ptx.Turing}, func(t *testing.T, d cudatest.Device) {
		for _, groups := range []int{126, 127, 1024} {
			verify(t, d, fmt.Sprintf("scaled-matmul a=f16[20,16] b=f16[%d,16,8] ends=i32[%[1]d]", groups), isExtended)
		}
		verify(t, d, "scaled-matmul a=f16[140,8] b=f16[2,8,2560] ends=i32[2]", isExtended) // wider than a group of the rasterisation
		verify(t, d, "scaled-matmul a=f16[8,50]:t b=f16[50,8] ends=i32[130]", isExtended)
	})
}

func TestEveryScaledTileOnGPU(t *testing.T) {
	withChoices(t, 1000)
	problems := optest.Problems(optest.Large, rowScaled, rowEpilogue, blockScaled, vectorScaled, blockVectors, bothVectors, grouped, groupedRows, groupedBlock, raggedK)
	cudatest.OnGPU(t, []ptx.Arch{ptx.Hopper, ptx.Ada}, func(t *testing.T, d cudatest.Device) {
		for _, c := range problems {
			t.Run(c.Problem, func(t *testing.T) {
				t.Parallel()
				// Flipping, multicast and split-K are each tried alone, which halves the kernels to compile.
				verify(t, d, c.Problem, func(p plan.ChoiceID) bool {
					return isExtended(p) && strings.Count(p.Config, ",f")+strings.Count(p.Config, ",s") < 2
				})
			})
		}
	})
}
