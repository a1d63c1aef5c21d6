// Package pointwise holds solvers for the CPU.
package pointwise

import (
	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/workers"
)

// Solvers lists the solvers of this package.
func Solvers(*workers.Pool) []backend.Solver { return nil }
