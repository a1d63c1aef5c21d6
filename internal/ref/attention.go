package ref

import "github.com/tenslet/tenslet/internal/ir"

func evaluateAttention(ir.Op, Env) []Output { return nil }
