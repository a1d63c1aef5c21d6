package vec

import (
	"unsafe"

	"github.com/tenslet/tenslet/internal/cpu/isa"
	"github.com/tenslet/tenslet/internal/ir"
)

func nativeSet() isa.Set { return isa.Portable }

func handler(isa.Set, ir.DType, string) uintptr { return 0 }

func resume(isa.Set, *state) bool { return false }

func transposeNative(_ int, _ unsafe.Pointer, _ int, _ unsafe.Pointer, _, _, _ int) bool {
	return false
}
