package window_test

import (
	"testing"

	"github.com/tenslet/tenslet/internal/cuda/cudatest"
	"github.com/tenslet/tenslet/internal/cuda/window"
)

var solvers = cudatest.Solvers{Of: window.Solvers, Families: []string{"window"}}

func TestCases(t *testing.T) { solvers.Test(t) }

// TestRandom needs a card: most random problems make a kernel of their own.
func TestRandom(t *testing.T) { solvers.Suite(cudatest.Card(t, 0)).Random(t) }
