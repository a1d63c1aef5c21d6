package lower

import "github.com/tenslet/tenslet/internal/backend"

func normSolvers() []backend.Solver { return nil }
