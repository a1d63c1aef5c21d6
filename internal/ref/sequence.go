package ref

import "github.com/tenslet/tenslet/internal/ir"

func evaluateSequence(ir.Op, Env) []Output { return nil }
