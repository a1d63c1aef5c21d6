package ref

import "github.com/tenslet/tenslet/internal/ir"

func evaluateWindow(ir.Op, Env) []Output { return nil }
