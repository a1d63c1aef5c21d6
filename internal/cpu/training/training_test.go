package training_test

import (
	"testing"

	"github.com/tenslet/tenslet/internal/cpu"
	"github.com/tenslet/tenslet/internal/optest"
	"github.com/tenslet/tenslet/internal/optest/suite"
)

var family = suite.Suite{Device: cpu.New(3), MaxSize: optest.Large, Families: []string{"training"}}

func TestCases(t *testing.T)     { family.Cases(t) }
func TestGradients(t *testing.T) { family.Gradients(t) }
func TestRandom(t *testing.T)    { family.Random(t) }
