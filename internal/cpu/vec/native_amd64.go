package vec

import (
	"github.com/tenslet/tenslet/internal/cpu/isa"
	"github.com/tenslet/tenslet/internal/ir"
)

func machines() map[machine]map[string]uintptr {
	return map[machine]map[string]uintptr{
		{isa.AVX2, ir.F32}:   byName(namesAVX2F32, handlersAVX2F32()),
		{isa.AVX2, ir.F64}:   byName(namesAVX2F64, handlersAVX2F64()),
		{isa.AVX512, ir.F32}: byName(namesAVX512F32, handlersAVX512F32()),
		{isa.AVX512, ir.F64}: byName(namesAVX512F64, handlersAVX512F64()),
	}
}

func resumeOn(set isa.Set, compute ir.DType, s *state) {
	switch {
	case set == isa.AVX512 && compute == ir.F32:
		resumeAVX512F32(s)
	case set == isa.AVX512:
		resumeAVX512F64(s)
	case compute == ir.F32:
		resumeAVX2F32(s)
	default:
		resumeAVX2F64(s)
	}
}

// Fence makes a task's streaming stores visible to other threads. A task that made any calls it before it ends.
func Fence() { fence(nil) }
