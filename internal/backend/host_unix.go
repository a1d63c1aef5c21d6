//go:build unix

package backend

import "syscall"

// systemCanSupply reports whether the kernel would grant a mapping of this size now.
func systemCanSupply(bytes int) bool {
	memory, err := syscall.Mmap(-1, 0, bytes, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_ANON|syscall.MAP_PRIVATE)
	return err == nil && syscall.Munmap(memory) == nil
}
