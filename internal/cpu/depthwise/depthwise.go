// Package depthwise holds solvers for the CPU.
package depthwise

import (
	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/workers"
)

// Solvers lists the solvers of this package.
func Solvers(*workers.Pool) []backend.Solver { return nil }
