package training_test

import (
	"testing"

	"github.com/tenslet/tenslet/internal/cpu/vec/vectest"
)

func TestRepeatableOnEveryInstructionSet(t *testing.T) {
	vectest.Solvers{Family: "training", Prefixes: []string{"cpu.noise", "cpu.grid-sample", "cpu.affine-grid"}}.Check(t,
		"dropout x=bf16[70001] mask=u8[70001] p=0.2 seedlow=5", "random out=f32[40001] from=normal b=1",
		"{grid-sample|grid-sample-backward} x={f32|f64}[2,{3|70},5,6]{|:nhwc} grid={f32|f64}[2,2,300,2]",
		"{affine-grid grid|affine-grid-backward dgrid}={f32|f64}[3,{1,40|31,20},2]{| halfpixel}")
}
