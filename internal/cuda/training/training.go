// Package training holds solvers for NVIDIA GPUs.
package training

import (
	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda/gpu"
)

// Solvers lists the solvers of this package.
func Solvers(gpu.Target) []backend.Solver { return nil }
