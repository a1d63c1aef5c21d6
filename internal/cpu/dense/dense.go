// Package dense holds the CPU's solvers for convolution and matmul. It states
// each as products of implicit matrices, which package gemm computes.
package dense

import (
	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/gemm"
	"github.com/tenslet/tenslet/internal/cpu/patch"
	"github.com/tenslet/tenslet/internal/cpu/planar"
	"github.com/tenslet/tenslet/internal/cpu/winograd"
	"github.com/tenslet/tenslet/internal/cpu/workers"
	"github.com/tenslet/tenslet/internal/ir"
)

// Solvers lists the solvers of this package.
func Solvers(pool *workers.Pool) []backend.Solver {
	return []backend.Solver{
		backend.SolverOf("cpu.matmul", 1, func(m *ir.Matmul) ([]backend.Choice, error) {
			return gemm.Choices(pool, [2]string{"a", "b"}, matmulProblem(m)), nil
		}),
		backend.SolverOf("cpu.conv", 1, func(c *ir.Conv) ([]backend.Choice, error) {
			return gemm.Choices(pool, factorNames[c.Pass], convProblems(c)...), nil
		}),
		planar.Solver(pool),
		patch.Solver(pool),
		winograd.Solver(pool),
		backend.SolverOf("cpu.quads", 1, proposeQuads),
	}
}

// matmulProblem counts a batch that repeats one factor as more rows or columns of the other.
func matmulProblem(m *ir.Matmul) gemm.Problem {
	row, column := m.C.Rank-2, m.C.Rank-1
	rows, columns, depth := m.Sizes()
	p := gemm.Problem{
		Op: m, A: gemm.Factor{Tensor: &m.A}, B: gemm.Factor{Tensor: &m.B},
		Rows:    []gemm.Axis{{Size: rows, A: m.A.Strides[row], Result: row}},
		Columns: []gemm.Axis{{Size: columns, B: m.B.Strides[column], Result: column}},
		Depth:   []gemm.Axis{{Size: depth, A: m.A.Strides[column], B: m.B.Strides[row]}},
	}
	for axis := range row {
		switch batch := (gemm.Axis{Size: m.C.Dims[axis], A: m.A.Strides[axis], B: m.B.Strides[axis], Result: axis}); {
		case batch.B == 0:
			p.Rows = append(p.Rows, batch)
		case batch.A == 0:
			p.Columns = append(p.Columns, batch)
		default:
			p.Groups = append(p.Groups, batch)
		}
	}
	return p
}
