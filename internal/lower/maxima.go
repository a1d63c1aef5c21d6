package lower

import (
	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/ir"
)

// PoolIndices is the lowering of a pooling's gradient from X, for a device that
// offers it beside a slower kernel that needs no workspace.
func PoolIndices(p *ir.PoolBackward) ([]backend.Choice, error) { return findMaxima(p) }
