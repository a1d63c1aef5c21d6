package ir_test

import (
	"strings"
	"testing"

	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/optest"
)

func TestEveryCaseRoundTrips(t *testing.T) {
	for _, family := range optest.Families() {
		for _, c := range family.Cases {
			op, err := ir.Parse(c.Problem)
			if err != nil {
				t.Errorf("%s: %v", c.Problem, err)
				continue
			}
			line := ir.Format(op)
			if again, err := ir.Parse(line); err != nil || ir.Format(again) != line {
				t.Errorf("%s does not read back: %v", line, err)
			}
		}
	}
}

// The line is a key in users' tuning databases, so its spelling is fixed.
func TestFormatIsStable(t *testing.T) {
	op, err := ir.Parse("conv  w=f16[8,2,3,3]:nhwc:const x=f16[1,4,9,9]:nhwc groups=2 stride=2 pad=1 padafter=1,0 program=relu(mul(x0,s0)) scalars=?")
	const want = "conv x=f16[1,4,9,9]:nhwc w=f16[8,2,3,3]:nhwc:const y=f16[1,8,5,4]:nhwc stride=2,2 pad=1,1 padafter=1,0 groups=2 program=max(mul(x0,s0),0) scalars=?"
	if err != nil {
		t.Fatal(err)
	}
	if got := ir.Format(op); got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}

func TestRefusalsGiveTheNumbers(t *testing.T) {
	for line, want := range map[string]string{
		"conv x=f32[1,1,4,4] w=f32[1,1,3,3] dilation=2 stride=2":      "the filter spans 5, more than the padded input's 4",
		"conv x=f32[1,3,4,4] w=f32[2,4,3,3]":                          "x has 3 channels in 1 groups, but w takes 4",
		"conv x=f32[1,3,4,4] w=f32[2,3,3,3] y=f32[1,2,3,3]":           "y has shape [1 2 3 3]",
		"conv x=f32[1,3,4,4] w=f16[2,3,3,3]":                          "f32 and f16",
		"conv x=f32[1,3,4,4] w=f32[2,3,3,3] stride=0":                 "stride 0",
		"conv x=f32[1,3,4,4] w=f32[2,3,3,3] pad=-1":                   "padding -1",
		"conv x=f32[1,3,4,4] w=f32[2,3,3,3] pad=9223372036854775807":  "exceeds 2^31",
		"conv x=f32[1,3,4,4] w=f32[2,3,1,1] y=f32[1,2,4,4]:(0,0,4,1)": "elements of an output overlap",
		"conv x=f32[1,2,4] w=f32[2,2,1] y=@x":                         "output y overlaps x",
		"conv x=f32[4294967297,4294967297,4] w=f32[2,3,3]":            "more than 2^46 elements",
		"conv x=f32[1,3,4,4] w=f32[2,3,3,3] x=f32[1]":                 "x is given twice",
		"matmul a=f32[2,3] b=f32[4,5]":                                "has 3 columns, but b [4 5] has 4 rows",
		"matmul a=f32[2,2,3] b=f32[3,3,5]":                            "do not broadcast",
		"matmul a=f32[2,3] b=f32[3,5] program=x1":                     "reads x1",
		"matmul a=f32[1,1,1,1,1,1,1,2,3] b=f32[3,5]":                  "rank 9",
		"matmul a=f33[2,3]":                                           `"f33" is not one of f32`,
		"frobnicate":                                                  "no operation",
	} {
		if _, err := ir.Parse(line); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", line, err, want)
		}
	}
}
