//go:build unix

package vec

import (
	"os"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tenslet/tenslet/internal/ir"
)

// Rows that end where memory ends are read and written without a fault.
func TestRowsAtTheEndOfMemory(t *testing.T) {
	page := os.Getpagesize()
	memory, err := unix.Mmap(-1, 0, 2*page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Munmap(memory) })
	if err := unix.Mprotect(memory[page:], unix.PROT_NONE); err != nil {
		t.Fatal(err)
	}
	onEachSet(t, func(t *testing.T) {
		for storage := ir.F32; storage <= ir.Bool; storage++ {
			for n := 1; n < 140; n++ {
				last := Rows{At: unsafe.Pointer(&memory[page-n*storage.Size()])}
				ones, single, double := make([]float32, n), make([]float32, n), make([]float64, n)
				Fill(ones, 1)
				clear(memory[:page])
				StoreRows(last, storage, ones, 0, 1, n)
				LoadRows(single, 0, last, storage, 1, n)
				LoadRows(double, 0, last, storage, 1, n)
				if Sum(single) != float32(n) || Sum(double) != float64(n) {
					t.Fatalf("%d ones of %v read back as %v and %v", n, storage, single, double)
				}
			}
		}
	})
}
