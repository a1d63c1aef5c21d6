package norm_test

import (
	"testing"

	"github.com/tenslet/tenslet/internal/cuda/cudatest"
	"github.com/tenslet/tenslet/internal/cuda/norm"
)

var solvers = cudatest.Solvers{Of: norm.Solvers, Families: []string{"norm"}}

func TestCases(t *testing.T) { solvers.Test(t) }

// TestRandom needs a card: most random problems make a kernel of their own.
func TestRandom(t *testing.T) { solvers.Suite(cudatest.Card(t, 0)).Random(t) }
