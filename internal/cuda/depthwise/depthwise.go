// Package depthwise computes convolutions whose groups have one input channel,
// or a few, on NVIDIA GPUs.
package depthwise

import (
	"fmt"
	"math"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/ir"
)

// Solvers lists the solvers of this package.
func Solvers(t gpu.Target) []backend.Solver {
	return []backend.Solver{
		backend.SolverOf("cuda.depthwise", 1, func(c *ir.Conv) ([]backend.Choice, error) { return proposeDepthwise(t, c) }),
		backend.SolverOf("cuda.narrow-groups", 1, func(c *ir.Conv) ([]backend.Choice, error) { return proposeNarrow(t, c) }),
	}
}

func proposeDepthwise(t gpu.Target, c *ir.Conv) ([]backend.Choice, error) {
	switch factor, _ := c.Factors(); {
	case c.W.Dims[1] != 1 || c.Groups == 1 && c.W.Dims[0] > 1:
		return nil, fmt.Errorf("%d groups of %d channels are not depthwise", c.Groups, c.W.Dims[1])
	case !factor.Type.IsFloat():
		return nil, fmt.Errorf("it does not multiply %v", factor.Type)
	case c.W.Span() > math.MaxInt32:
		return nil, fmt.Errorf("the filter spans %d elements", c.W.Span())
	case c.Pass == ir.BackwardData && c.W.Dims[0] != c.Groups:
		return nil, fmt.Errorf("the data gradient takes one filter for each channel, not %d", c.W.Dims[0]/c.Groups)
	case c.Pass == ir.BackwardWeights:
		return proposeWeights(t, c.In3D())
	}
	return proposeSliding(t, c.In3D())
}
