package igemm_test

import (
	"testing"

	"github.com/tenslet/tenslet/internal/cuda/cudatest"
	"github.com/tenslet/tenslet/internal/cuda/igemm"
	"github.com/tenslet/tenslet/internal/plan"
	"github.com/tenslet/tenslet/internal/ptx"
)

func verifyChoices(t *testing.T, tier ptx.Arch, choices map[string]string) {
	withChoices(t, 1000)
	cudatest.Everywhere(t, []ptx.Arch{tier}, func(t *testing.T, d cudatest.Device) {
		for problem, choice := range choices {
			verify(t, d, problem, func(p plan.ChoiceID) bool { return p.String() == "dense."+choice })
		}
	})
}

// Each order of a tile's rows and columns, with vectors along K, along M or N, and none.
func TestNarrow(t *testing.T) {
	verifyChoices(t, ptx.Hopper, map[string]string{
		"conv x=bf16[2,16,3,7,6]:nhwc w=bf16[24,16,2,3,3]:nhwc pad=1 program=relu(add(x0,x1)) in=f32[24,1,1,1]": "narrow/64x32x32",
		"conv x=f16[2,14,7,6]:nhwc w=f16[10,14,3,3] y=f16[2,10,7,6] pad=1":                                      "narrow/16x32x32",
		"conv pass=data x=f16[2,8,7,6]:nhwc w=f16[16,8,3,3]:nhwc pad=1 stride=2":                                "narrow/16x8x32",
		"conv pass=weights x=f16[3,8,7,6]:nhwc w=f16[24,8,3,3]:nhwc pad=1":                                      "narrow/32x64x32,split4",
		"conv pass=weights x=f32[1,8,7,6]:nhwc w=f32[8,4,3,3]:nhwc pad=1 groups=2":                              "narrow/16x64x16",
		"matmul a=bf16[9,15,17] b=bf16[9,17,7]":                                                                 "narrow/16x8x32",
		"conv x=f32[2,8,7,6]:nhwc w=f32[20,8,3,3]:nhwc pad=1":                                                   "narrow-bf16x6/64x32x16",
		"conv pass=weights x=f32[2,5,7,6] w=f32[9,5,3,3] pad=1":                                                 "narrow-bf16x6/16x32x16",
	})
	verifyChoices(t, ptx.Turing, map[string]string{"matmul a=f16[72,40]:t b=f16[40,8]": "narrow/64x8x32"})
}

func TestFewChannels(t *testing.T) {
	igemm.BlockSmallImages(t)
	verifyChoices(t, ptx.Hopper, map[string]string{
		"conv x=f16[2,14,3,5,8]:nhwc w=f16[6,14,3,2,3]:const pad=1 program=relu(add(x0,x1)) in=f16[6,1,1,1]": "adjoint/1x2x2,rows",
		"conv pass=data x=f32[2,5,9,8] w=f32[3,5,3,5] pad=2,1 padafter=0,4 flip":                             "adjoint",
		"conv pass=weights x=bf16[2,9,24] w=bf16[2,9,7] pad=3 program=add(x0,x1) in=bf16[9,1]":               "adjoint",
		"conv pass=weights x=f16[2,8,5,16]:nhwc w=f16[24,8,3,3] pad=1 program=add(x0,x1) in=@w":              "blocked-wgrad/4",
		"conv pass=weights x=f32[2,3,5,15] w=f32[20,3,2,5] y=f32[2,20,4,8]:nhwc pad=2 stride=2":              "blocked-wgrad/2",
		"conv pass=data x=f16[1,20,9,11] w=f16[26,20,3,3] stride=2 pad=1 flip":                               "stem/2x2x1,rows",
		"conv pass=data x=f32[1,3,3,5,11]:nhwc w=f32[1,3,2,3,4]:const pad=1":                                 "stem/1x2x4,rows",
		"conv x=f16[1,16,6,8] w=f16[16,16,3,3] pad=1":                                                        "relayout/result",
	})
}

// wgmma takes TF32 only K-major, and TMA only rows of whole vectors.
func TestMultistageOnHopper(t *testing.T) {
	verifyChoices(t, ptx.Hopper, map[string]string{
		"conv pass=weights x=f32[1,8,9,7]:nhwc w=f32[24,8,3,3]:nhwc pad=1": "multistage/128x128x32,warps8",
		"conv x=f16[1,20,7,7]:nhwc w=f16[36,20,1,1]:nhwc":                  "multistage/64x32x64,warps4",
		"conv x=bf16[2,24,6,6] w=bf16[40,24,1,1]":                          "multistage/64x64x32,warps4",
	})
}
