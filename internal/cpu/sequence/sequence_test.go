package sequence_test

import (
	"testing"

	"github.com/tenslet/tenslet/internal/cpu"
	"github.com/tenslet/tenslet/internal/cpu/vec/vectest"
	"github.com/tenslet/tenslet/internal/optest"
	"github.com/tenslet/tenslet/internal/optest/suite"
)

var family = suite.Suite{Device: cpu.New(3), MaxSize: optest.Large, Families: []string{"sequence"}}

func TestCases(t *testing.T)     { family.Cases(t) }
func TestGradients(t *testing.T) { family.Gradients(t) }
func TestRandom(t *testing.T)    { family.Random(t) }

func TestRepeatableOnEveryInstructionSet(t *testing.T) {
	vectest.Solvers{Family: "sequence", Prefixes: []string{"cpu.ctc", "lower.rnn"}}.Check(t,
		"ctc x=f32[30,5,9] gradient=f32[30,5,9] labels=i32[5,11] input=log-probabilities",
		"rnn x=f32[6,9,20] cell=lstm hidden=70 bidirectional training", "rnn-backward-data dx=f32[6,9,20] cell=gru hidden=70")
}
