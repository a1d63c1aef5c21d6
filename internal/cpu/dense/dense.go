// Package dense lists the CPU's solvers for matmul and for all but depthwise
// convolution, and maps both to the implicit GEMM of package gemm.
package dense

import (
	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/direct"
	"github.com/tenslet/tenslet/internal/cpu/gemm"
	"github.com/tenslet/tenslet/internal/cpu/planar"
	"github.com/tenslet/tenslet/internal/cpu/scaled"
	"github.com/tenslet/tenslet/internal/cpu/winograd"
	"github.com/tenslet/tenslet/internal/cpu/workers"
	"github.com/tenslet/tenslet/internal/ir"
)

// Solvers lists the solvers of this package.
func Solvers(pool *workers.Pool) []backend.Solver {
	return []backend.Solver{
		backend.SolverOf("cpu.matmul", 2, func(m *ir.Matmul) ([]backend.Choice, error) {
			return gemm.Choices(pool, [2]string{"a", "b"}, matmulProblem(m)), nil
		}),
		backend.SolverOf("cpu.conv", 2, func(c *ir.Conv) ([]backend.Choice, error) {
			return gemm.Choices(pool, operandNames[c.Pass], convProblems(c)...), nil
		}),
		planar.Solver(pool),
		direct.Solver(pool),
		winograd.Solver(pool),
		backend.SolverOf("cpu.subpixel", 1, proposeSubpixel),
		backend.SolverOf("cpu.zero-fill", 1, proposeZeroFill),
		backend.SolverOf("cpu.quads", 1, proposeVNNIReorder), // a stored name: a quad is a VNNI group
		backend.SolverOf("cpu.dot", 1, func(op ir.EpilogueOp) ([]backend.Choice, error) {
			if m, ok := op.(*ir.Matmul); ok && hasDotProducts(m.A.Type) {
				return scaled.DotChoice(pool, matmulProblem(m))
			}
			if c, ok := op.(*ir.Conv); ok && hasDotProducts(c.X.Type) && c.Pass == ir.Fprop {
				if problems := convProblems(c); len(problems) == 1 {
					return scaled.DotChoice(pool, problems[0])
				}
			}
			return nil, backend.ErrOtherOp
		}),
	}
}

func hasDotProducts(t ir.DType) bool { return t == ir.I8 || t == ir.BF16 }

// matmulProblem folds a batch axis into M if B is broadcast along it, and into N if A is.
func matmulProblem(m *ir.Matmul) gemm.Problem {
	row, column := m.C.Rank-2, m.C.Rank-1
	sizeM, sizeN, sizeK := m.Sizes()
	p := gemm.Problem{
		Op: m, A: gemm.Operand{Tensor: &m.A}, B: gemm.Operand{Tensor: &m.B},
		M: []gemm.Axis{{Size: sizeM, A: m.A.Strides[row], Result: row}},
		N: []gemm.Axis{{Size: sizeN, B: m.B.Strides[column], Result: column}},
		K: []gemm.Axis{{Size: sizeK, A: m.A.Strides[column], B: m.B.Strides[row]}},
	}
	for axis := range row {
		switch batch := (gemm.Axis{Size: m.C.Dims[axis], A: m.A.Strides[axis], B: m.B.Strides[axis], Result: axis}); {
		case batch.B == 0:
			p.M = append(p.M, batch)
		case batch.A == 0:
			p.N = append(p.N, batch)
		default:
			p.Groups = append(p.Groups, batch)
		}
	}
	return p
}
