package ref

import "github.com/tenslet/tenslet/internal/ir"

func evaluateNorm(ir.Op, Env) []Output { return nil }
