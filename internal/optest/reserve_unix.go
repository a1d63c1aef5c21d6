//go:build linux || darwin

package optest

import (
	"fmt"
	"syscall"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
)

// reserve returns host memory that costs nothing until it is touched, and that release gives back at once.
func reserve(bytes int) (memory unsafe.Pointer, release func() error, err error) {
	mapping, err := syscall.Mmap(-1, 0, bytes, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_ANON|syscall.MAP_PRIVATE|syscall.MAP_NORESERVE)
	if err != nil {
		return nil, nil, fmt.Errorf("%w: %d bytes: %w", backend.ErrOutOfMemory, bytes, err)
	}
	return unsafe.Pointer(unsafe.SliceData(mapping)), func() error { return syscall.Munmap(mapping) }, nil
}
