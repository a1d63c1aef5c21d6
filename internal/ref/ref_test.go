package ref_test

import (
	"testing"

	"github.com/tenslet/tenslet/internal/optest/suite"
	"github.com/tenslet/tenslet/internal/ref"
)

// The oracle is held to the cases' independent answers and to finite differences.
var oracle = suite.Suite{Device: ref.Device()}

func TestCases(t *testing.T)     { oracle.Cases(t) }
func TestGradients(t *testing.T) { oracle.Gradients(t) }
func TestRandom(t *testing.T)    { oracle.Random(t) }
