package cpu

import (
	"unsafe"

	"github.com/tenslet/tenslet/internal/cpu/workers"
)

// Alloc implements backend.Device. Large allocations ask for huge pages.
func (d *Device) Alloc(bytes int) (unsafe.Pointer, error) {
	memory, err := d.Host.Alloc(bytes)
	if err == nil {
		workers.PreferHugePages(unsafe.Slice((*byte)(memory), bytes))
	}
	return memory, err
}
