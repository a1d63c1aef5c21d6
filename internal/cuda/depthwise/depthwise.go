// Package depthwise holds solvers for NVIDIA GPUs.
package depthwise

import (
	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda/gpu"
)

// Solvers lists the solvers of this package.
func Solvers(gpu.Target) []backend.Solver { return nil }
