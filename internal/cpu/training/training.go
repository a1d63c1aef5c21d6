// Package training holds the CPU's dropout, random fills, affine grids and grid sampling.
package training

import (
	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/workers"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/lower"
)

// Solvers lists the solvers of this package.
func Solvers(pool *workers.Pool) []backend.Solver {
	return []backend.Solver{
		{Name: "cpu.affine-grid", Revision: 1, Propose: lower.AffineGridByMatmul},
		{Name: "cpu.noise", Revision: 1, Propose: func(op ir.Op) ([]backend.Choice, error) { return proposeRandom(pool, op) }},
		{Name: "cpu.grid-sample", Revision: 1, Propose: func(op ir.Op) ([]backend.Choice, error) { return proposeSampling(pool, op) }},
	}
}
