package lower

import "github.com/tenslet/tenslet/internal/backend"

func sequenceSolvers() []backend.Solver { return nil }
