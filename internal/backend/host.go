package backend

import (
	"time"
	"unsafe"
)

// Host is the memory and streams of a device that computes in the host's
// memory before each call returns. Such a Device embeds it.
type Host struct{}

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
