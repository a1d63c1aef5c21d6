package ref

import "github.com/tenslet/tenslet/internal/ir"

func evaluateTraining(ir.Op, Env) []Output { return nil }
