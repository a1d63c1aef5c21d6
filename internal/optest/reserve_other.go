//go:build !linux && !darwin

package optest

import (
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
)

func reserve(bytes int) (memory unsafe.Pointer, release func() error, err error) {
	memory, err = backend.Host{}.Alloc(bytes)
	return memory, func() error { return nil }, err
}
