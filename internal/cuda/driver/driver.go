// Package driver calls NVIDIA's driver API, found at run time. Calls act on
// the calling thread's current context, so callers lock their thread.
package driver

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/dynlib"
	"github.com/tenslet/tenslet/internal/ptx"
)

// ErrUnavailable is wrapped by the error for a machine with no driver or no GPU.
var ErrUnavailable = errors.New("no NVIDIA GPU is available")

// Error is a driver call's failure.
type Error struct {
	Call string
	Code int
}

const (
	codeOutOfMemory  = 2
	codeGridTooLarge = 720
	codeNotSupported = 801
)

func (e *Error) Error() string {
	var text unsafe.Pointer
	_ = cuGetErrorString.call(uintptr(e.Code), uintptr(unsafe.Pointer(&text))) // an unknown code leaves it null
	return fmt.Sprintf("%s: %s (CUDA error %d)", e.Call, dynlib.String(text), e.Code)
}

// Is makes a failed allocation match backend.ErrOutOfMemory, and a refused cooperative launch ptx.ErrTooManyBlocks.
func (e *Error) Is(target error) bool {
	return target == backend.ErrOutOfMemory && e.Code == codeOutOfMemory || target == ptx.ErrTooManyBlocks && e.Code == codeGridTooLarge
}

// entry is a driver function. Those that an old driver lacks fail when called.
type entry struct{ dynlib.Func }

var entries []*entry

func declare(name string) *entry {
	e := &entry{dynlib.Func{Name: name}}
	entries = append(entries, e)
	return e
}

//go:uintptrescapes
func (e *entry) call(args ...uintptr) error {
	code := codeNotSupported
	if e.Address != 0 {
		code = int(int32(e.Call(args...)))
	}
	if code != 0 {
		return &Error{e.Name, code}
	}
	return nil
}

// fetch calls a function whose first argument receives its result.
func fetch[T any](e *entry, args ...uintptr) (T, error) {
	var pin runtime.Pinner
	defer pin.Unpin()
	result := new(T)
	pin.Pin(result)
	err := e.call(append([]uintptr{uintptr(unsafe.Pointer(result))}, args...)...)
	return *result, err
}

var (
	cuInit             = declare("cuInit")
	cuGetErrorString   = declare("cuGetErrorString")
	cuDriverGetVersion = declare("cuDriverGetVersion")
)

var library *dynlib.Library

// Load finds and starts the driver, once. Nothing else may be called unless it succeeds.
var Load = sync.OnceValue(func() (err error) {
	name := "libcuda.so.1"
	if runtime.GOOS == "windows" {
		name = "nvcuda.dll"
	}
	if library, err = dynlib.Open(name); err != nil {
		return fmt.Errorf("%w: the driver did not load: %w", ErrUnavailable, err)
	}
	for _, e := range entries {
		e.Func, _ = library.Func(e.Name)
	}
	if err := cuInit.call(0); err != nil {
		return fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	return nil
})

// Library returns the driver, for functions that this package does not wrap.
func Library() *dynlib.Library { return library }

// Version is the newest CUDA that the driver supports, as 1000·major + 10·minor.
func Version() (int, error) {
	version, err := fetch[int32](cuDriverGetVersion)
	return int(version), err
}
