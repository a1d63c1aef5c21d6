package backend

import (
	"fmt"
	"runtime"
	"runtime/metrics"
	"sync"
	"sync/atomic"
	"unsafe"
)

// The Go runtime ends the process when the system refuses it memory. So the
// system is asked first, and must have some to spare for the runtime itself.
const (
	// headroom is two of the 64 MB arenas by which the heap grows.
	headroom = 128 << 20
	// askEvery is the bytes allocated for each question, which takes about 2 µs.
	askEvery = 1 << 20
)

func errNoHostMemory(bytes int) error {
	return fmt.Errorf("%w: the host cannot supply %d bytes and keep %d MB free", ErrOutOfMemory, bytes, headroom>>20)
}

func systemCanSupply(bytes int) bool {
	memory := mapPages(bytes + headroom)
	return memory != nil && unmapPages(memory, bytes+headroom) == nil
}

// heapCanSupply collects garbage, and reports whether the heap, which never
// returns address space, has ample. What it has may be in pieces.
func heapCanSupply(bytes int) bool {
	runtime.GC()
	idle := []metrics.Sample{{Name: "/memory/classes/heap/free:bytes"}, {Name: "/memory/classes/heap/released:bytes"}}
	metrics.Read(idle)
	return (idle[0].Value.Uint64()+idle[1].Value.Uint64())/4 > uint64(bytes)+askEvery
}

var unasked atomic.Int64

// Alloc returns zeroed memory that the garbage collector owns.
func (Host) Alloc(bytes int) (unsafe.Pointer, error) {
	if bytes == 0 {
		return nil, nil
	}
	if bytes < 0 || bytes >= askEvery || unasked.Add(int64(bytes)) >= askEvery {
		if bytes < 0 || !systemCanSupply(bytes) && !heapCanSupply(bytes) {
			return nil, errNoHostMemory(bytes)
		}
		unasked.Store(0)
	}
	start := unsafe.Pointer(unsafe.SliceData(make([]byte, bytes+Alignment)))
	return unsafe.Add(start, -uintptr(start)%Alignment), nil
}

// Free leaves the memory to the garbage collector.
func (Host) Free(unsafe.Pointer) error { return nil }

// HostPages is an allocator for a C program's process, where all that is
// allocated is freed. Large blocks bypass Go's heap, so that Free returns them to the system.
type HostPages struct {
	sizes sync.Map // of the large blocks, by address
}

// Alloc is as Device.Alloc.
func (h *HostPages) Alloc(bytes int) (unsafe.Pointer, error) {
	if bytes < askEvery {
		return Host{}.Alloc(bytes)
	}
	var memory unsafe.Pointer
	if systemCanSupply(bytes) {
		memory = mapPages(bytes)
	}
	if memory == nil {
		return nil, errNoHostMemory(bytes)
	}
	h.sizes.Store(uintptr(memory), bytes)
	return memory, nil
}

// Free is as Device.Free.
func (h *HostPages) Free(memory unsafe.Pointer) error {
	size, _ := h.sizes.LoadAndDelete(uintptr(memory))
	if bytes, large := size.(int); large {
		return unmapPages(memory, bytes)
	}
	return nil
}

// reserve is untouched memory, held in good times for the runtime to live on in bad.
var reserve struct {
	sync.Mutex
	memory unsafe.Pointer
}

// CheckHeadroom returns ErrOutOfMemory if the rest of the process has left too
// little memory to plan and compile in safety.
func CheckHeadroom() error {
	const bytes = headroom * 3 / 4
	reserve.Lock()
	defer reserve.Unlock()
	if reserve.memory == nil && systemCanSupply(bytes) {
		reserve.memory = mapPages(bytes)
	}
	if systemCanSupply(0) {
		return nil
	}
	if reserve.memory != nil && unmapPages(reserve.memory, bytes) == nil {
		reserve.memory = nil
	}
	return fmt.Errorf("%w: the host has less than %d MB free", ErrOutOfMemory, headroom>>20)
}
