//go:build !amd64 && !arm64

package vec

import (
	"unsafe"

	"github.com/tenslet/tenslet/internal/cpu/isa"
)

func handler(isa.Set, int, string) uintptr { return 0 }

func resume(int, int, *state) {}

func transposeNative(int, Rows, Rows, int, int, hints) bool { return false }

// Fence does nothing here, where there are no non-temporal stores.
func Fence() {}

func withStackArena(r *invocation) {
	var arena [stackArenaBytes]byte
	runInArena(r, unsafe.Pointer(&arena))
}

func withGatherBuffer(g *gathering) {
	var buffer [gatherBytes]byte
	runGathered(g, unsafe.Pointer(&buffer))
}

func shuffleVectors(int, *shuffleArgs) {}

func moveRuns(int, int, *Runs) {}
