package backend

import (
	"fmt"
	"time"
	"unsafe"
)

// Host is the memory and streams of a device that computes in the host's
// memory before each call returns. Such a Device embeds it.
type Host struct{}

// Alloc returns memory that the garbage collector owns.
func (Host) Alloc(bytes int) (unsafe.Pointer, error) {
	if bytes == 0 {
		return nil, nil
	}
	// The Go runtime ends the process when an allocation fails, so ask the system first.
	const worthAsking = 1 << 28
	if bytes < 0 || bytes >= worthAsking && !systemCanSupply(bytes) {
		return nil, fmt.Errorf("%w: %d bytes", ErrOutOfMemory, bytes)
	}
	start := unsafe.Pointer(unsafe.SliceData(make([]byte, bytes+Alignment)))
	return unsafe.Add(start, -uintptr(start)%Alignment), nil
}

// Free leaves the memory to the garbage collector.
func (Host) Free(unsafe.Pointer) error { return nil }

// NewStream returns a stream with no state.
func (Host) NewStream() (Stream, error) { return hostStream{}, nil }

// Close does nothing.
func (Host) Close() error { return nil }

type hostStream struct{}

func (hostStream) Begin() error { return nil }
func (hostStream) End()         {}
func (hostStream) Wait() error  { return nil }
func (hostStream) Close() error { return nil }

func (hostStream) Upload(dst unsafe.Pointer, src []byte) error {
	copy(unsafe.Slice((*byte)(dst), len(src)), src)
	return nil
}

func (hostStream) Download(dst []byte, src unsafe.Pointer) error {
	copy(dst, unsafe.Slice((*byte)(src), len(dst)))
	return nil
}

func (hostStream) Time(queue func() error) (time.Duration, error) {
	start := time.Now()
	err := queue()
	return time.Since(start), err
}
