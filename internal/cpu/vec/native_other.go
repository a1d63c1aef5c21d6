//go:build !amd64 && !arm64

package vec

import (
	"unsafe"

	"github.com/tenslet/tenslet/internal/cpu/isa"
	"github.com/tenslet/tenslet/internal/ir"
)

func handler(isa.Set, ir.DType, string) uintptr { return 0 }

func resume(isa.Set, ir.DType, *state) bool { return false }

func transposeNative(int, Rows, Rows, int, int, hints) bool { return false }

// Fence makes a task's streaming stores visible to other threads. Only amd64 has such stores.
func Fence() {}

func withStackRoom(r *run) {
	var room [stackRoomBytes]byte
	runInRoom(r, unsafe.Pointer(&room))
}
