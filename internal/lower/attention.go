package lower

import "github.com/tenslet/tenslet/internal/backend"

func attentionSolvers() []backend.Solver { return nil }
