// Package integer holds the CPU's solvers for exact maps and reductions of integers.
// They take every valid problem, and work on tiles: of the inputs' own type if they share one, or else widened to 64 bits.
package integer

import (
	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/vec"
	"github.com/tenslet/tenslet/internal/cpu/workers"
	"github.com/tenslet/tenslet/internal/ir"
)

const (
	// tile is how many elements are widened at once; four tiles take half of a 32 KB L1 cache.
	tile = 512
)

// Solvers lists the solvers of this package.
func Solvers(pool *workers.Pool) []backend.Solver {
	return []backend.Solver{
		backend.SolverOf("int-map", 1, func(m *ir.IntMap) ([]backend.Choice, error) {
			if m.Op == ir.IntCopy && m.In[0].Type == m.Out.Type { // a map moves the bits, with no 64-bit tiles
				return []backend.Choice{{Expand: func(g *ir.Graph) { g.Add(ir.Copy(m.Out, m.In[0])) }}}, nil
			}
			return []backend.Choice{{Seconds: vec.Seconds(m), Build: func() (backend.Kernel, error) { return buildMap(pool, m), nil }}}, nil
		}),
		backend.SolverOf("int-reduce", 1, func(r *ir.IntReduce) ([]backend.Choice, error) { return proposeReduce(pool, r), nil }),
	}
}
