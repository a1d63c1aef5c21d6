package attention_test

import (
	"testing"

	"github.com/tenslet/tenslet/internal/cuda/attention"
	"github.com/tenslet/tenslet/internal/cuda/cudatest"
)

var solvers = cudatest.Solvers{Of: attention.Solvers, Families: []string{"attention"}}

func TestCases(t *testing.T) { solvers.Test(t) }

func TestGradients(t *testing.T) {
	cudatest.Everywhere(t, cudatest.Tiers[2:], func(t *testing.T, d cudatest.Device) { solvers.Suite(d).Gradients(t) })
}

func TestRandom(t *testing.T) {
	cudatest.OnCard(t, cudatest.Tiers[:1], func(t *testing.T, d cudatest.Device) { solvers.Suite(d).Random(t) })
}
