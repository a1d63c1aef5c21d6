package workers

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// PreferHugePages asks the system to back whatever huge pages lie within memory
// as such. They spare the TLB, and keep a block's lines from colliding in a
// physically indexed cache.
func PreferHugePages(memory []byte) {
	skip := int(-uintptr(unsafe.Pointer(unsafe.SliceData(memory))) % hugePage)
	if whole := (len(memory) - skip) / hugePage * hugePage; whole > 0 {
		_ = unix.Madvise(memory[skip:skip+whole], unix.MADV_HUGEPAGE) // it is only advice
	}
}
