//go:build unix

package backend

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// mapPages returns nil if the system refuses.
func mapPages(bytes int) unsafe.Pointer {
	memory, err := unix.MmapPtr(-1, 0, nil, uintptr(bytes), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		return nil
	}
	return memory
}

func unmapPages(memory unsafe.Pointer, bytes int) error {
	return unix.MunmapPtr(memory, uintptr(bytes))
}
