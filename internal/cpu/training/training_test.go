package training_test

import (
	"testing"

	"github.com/tenslet/tenslet/internal/cpu"
	"github.com/tenslet/tenslet/internal/cpu/vec/vectest"
	"github.com/tenslet/tenslet/internal/optest"
	"github.com/tenslet/tenslet/internal/optest/suite"
)

var family = suite.Suite{Device: cpu.New(3), MaxSize: optest.Large, Families: []string{"training"}}

func TestCases(t *testing.T)     { family.Cases(t) }
func TestGradients(t *testing.T) { family.Gradients(t) }
func TestRandom(t *testing.T)    { family.Random(t) }

func TestRepeatableOnEveryInstructionSet(t *testing.T) {
	vectest.Solvers{Family: "training", Prefixes: []string{"cpu.noise", "cpu.grid-sample"}}.Check(t,
		"dropout x=bf16[70001] mask=u8[70001] p=0.2 seedlow=5", "random out=f32[40001] from=normal b=1",
		"grid-sample x=f32[2,40,5,6]:nhwc grid=f32[2,7,8,2]", "grid-sample-backward x=f32[2,70,5,6]:nhwc grid=f32[2,7,8,2]")
}
