package backend

import (
	"unsafe"

	"golang.org/x/sys/windows"
)

// mapPages returns nil if the system refuses.
func mapPages(bytes int) unsafe.Pointer {
	address, _ := windows.VirtualAlloc(0, uintptr(bytes), windows.MEM_RESERVE|windows.MEM_COMMIT, windows.PAGE_READWRITE)
	return unsafe.Add(nil, address)
}

func unmapPages(memory unsafe.Pointer, _ int) error {
	return windows.VirtualFree(uintptr(memory), 0, windows.MEM_RELEASE)
}
