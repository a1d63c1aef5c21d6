package cpu_test

import (
	"testing"

	"github.com/tenslet/tenslet/internal/cpu"
	"github.com/tenslet/tenslet/internal/optest"
	"github.com/tenslet/tenslet/internal/optest/suite"
)

func table() suite.Suite {
	return suite.Suite{Device: cpu.New(3), MaxSize: optest.Small, Families: []string{"conv", "matmul"}}
}

func TestCases(t *testing.T)     { table().Cases(t) }
func TestGradients(t *testing.T) { table().Gradients(t) }
func TestRandom(t *testing.T)    { table().Random(t) }
