package vec

import (
	"strings"

	"github.com/tenslet/tenslet/internal/cpu/isa"
	"github.com/tenslet/tenslet/internal/ir"
)

func machines() map[machine]map[string]uintptr {
	all := map[machine]map[string]uintptr{
		{isa.NEON, ir.F32}: byName(namesNEONF32, handlersNEONF32()),
		{isa.NEON, ir.F64}: byName(namesNEONF64, handlersNEONF64()),
	}
	// Arm's cores stop caching a long run of stores by themselves.
	for _, handlers := range all {
		for name, address := range handlers {
			if storage, ok := strings.CutPrefix(name, "write_"); ok {
				handlers["writeStreaming_"+storage] = address
			}
		}
	}
	return all
}

func resumeOn(_ isa.Set, compute ir.DType, s *state) {
	if compute == ir.F32 {
		resumeNEONF32(s)
	} else {
		resumeNEONF64(s)
	}
}

// Fence makes a task's streaming stores visible to other threads. Only amd64 has such stores.
func Fence() {}

func transposeStrip(size, _ int, s *strip) {
	switch size {
	case 1:
		transpose1By16(s)
	case 2:
		transpose2By16(s)
	case 4:
		transpose4By16(s)
	default:
		transpose8By16(s)
	}
}

//go:noescape
func transpose1By16(args *strip)

//go:noescape
func transpose2By16(args *strip)

//go:noescape
func transpose4By16(args *strip)

//go:noescape
func transpose8By16(args *strip)

//go:noescape
func withStackRoom(args *run)
