// Package rocm is the back end for AMD GPUs. Matmuls go to hipBLASLt, and to MIOpen
// whatever it computes as the IR defines; package kernel has fallback and fix-up kernels
// for the rest. docs/guides/rocm.md says what has been tested.
package rocm

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/dynlib"
	"github.com/tenslet/tenslet/internal/logging"
	"github.com/tenslet/tenslet/internal/lower"
	"github.com/tenslet/tenslet/internal/rocm/amd"
	"github.com/tenslet/tenslet/internal/rocm/kernel"
)

// ErrUnavailable is wrapped by the error for a machine with no usable ROCm or no AMD GPU.
var ErrUnavailable = amd.ErrUnavailable

var errClosed = errors.New("the device is closed")

// Device is one AMD GPU.
type Device struct {
	*amd.ROCm
	// Architecture is the instruction set, such as gfx1100.
	Architecture string

	ordinal int32
	units   int32
	info    backend.Info
	solvers []backend.Solver
	closed  atomic.Bool

	// These are nil where the library, or ZLUDA, is absent.
	miopen *miopen
	blas   *blas
	zluda  *zluda

	modules sync.Map // source text to *module
}

// Count is the number of GPUs, which is 0 only with an error.
func Count() (int, error) {
	hip, _ := amd.Runtime()
	var count int32
	err := hip.Err
	if err == nil {
		err = hip.Call("hipGetDeviceCount", uintptr(unsafe.Pointer(&count)))
	}
	if err == nil && count < 1 {
		err = errors.New("HIP sees none")
	}
	if err != nil {
		return 0, fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	return int(count), nil
}

// Open opens a GPU by its HIP ordinal.
func Open(ordinal int) (*Device, error) { return open(ordinal, false) }

// OpenForCUDA is Open for callers whose streams are CUDA's if they run under
// ZLUDA. There, what AMD's libraries decline falls back to PTX kernels.
func OpenForCUDA(ordinal int) (*Device, error) { return open(ordinal, UnderZLUDA()) }

func open(ordinal int, underZLUDA bool) (*Device, error) {
	count, err := Count()
	if err != nil {
		return nil, err
	}
	if ordinal < 0 || ordinal >= count {
		return nil, fmt.Errorf("%w as number %d: there are %d", ErrUnavailable, ordinal, count)
	}
	// Loading makes a handle of hipBLASLt's to ask its version, which allocates.
	hip, _ := amd.Runtime()
	d := &Device{ROCm: &amd.ROCm{HIP: hip}, ordinal: int32(ordinal)}
	if err := d.within(func() error { d.ROCm = amd.Load(); return nil }); err != nil {
		return nil, err
	}
	if underZLUDA {
		d.zluda, err = openZLUDA(ordinal)
	} else if d.Compiler.Err != nil {
		err = fmt.Errorf("%w: %w", ErrUnavailable, d.Compiler.Err)
	}
	if err != nil {
		return nil, err
	}
	if err := d.within(d.start); err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return d, nil
}

// start names the device and gathers its solvers.
func (d *Device) start() (err error) {
	name := new([256]byte)
	if err := d.HIP.Call("hipDeviceGetName", uintptr(unsafe.Pointer(name)), uintptr(len(name)-1), uintptr(d.ordinal)); err != nil {
		return err
	}
	if d.Architecture, err = d.ArchitectureOf(int(d.ordinal)); err != nil {
		return err
	}
	const multiprocessorCount = 63
	if err := d.HIP.Call("hipDeviceGetAttribute", uintptr(unsafe.Pointer(&d.units)), multiprocessorCount, uintptr(d.ordinal)); err != nil {
		return err
	}
	d.info = backend.Info{Kind: "rocm", Name: dynlib.String(unsafe.Pointer(name))}
	d.info.Fingerprint = fmt.Sprintf("%s, %s, HIP %s, MIOpen %s, hipBLASLt %s, ZLUDA %t",
		d.info.Name, d.Architecture, d.HIP.Version, d.MIOpen.Version, d.BLAS.Version, d.zluda != nil)
	if d.miopen, err = openMIOpen(d); err == nil {
		d.solvers = d.miopen.solvers()
	} else {
		logging.Errorf("going without MIOpen: %v", err)
	}
	if d.blas, err = openBLAS(d); err == nil {
		d.solvers = append(d.solvers, d.blas.solvers()...)
	} else {
		logging.Infof("going without hipBLASLt: %v", err)
	}
	if d.Compiler.Err == nil {
		d.solvers = append(d.solvers, kernel.Solvers(d)...)
	}
	d.solvers = slices.Concat(d.solvers, lower.UnfusedAttention(), d.zluda.solvers())
	return nil
}

// Info implements backend.Device.
func (d *Device) Info() backend.Info { return d.info }

// ComputeUnits implements kernel.Target.
func (d *Device) ComputeUnits() int { return int(d.units) }

// Solvers implements backend.Device.
func (d *Device) Solvers() []backend.Solver { return d.solvers }

// binding makes a GPU the thread's current device for a while.
type binding struct{ found, own int32 }

func (b *binding) enter(d *Device) error {
	if d.closed.Load() {
		return errClosed
	}
	runtime.LockOSThread()
	err := d.HIP.Call("hipGetDevice", uintptr(unsafe.Pointer(&b.found)))
	if b.own = d.ordinal; err == nil && b.found != b.own {
		err = d.HIP.Call("hipSetDevice", uintptr(b.own))
	}
	if err != nil {
		runtime.UnlockOSThread()
	}
	return err
}

func (b *binding) leave(d *Device) {
	if b.found != b.own {
		_ = d.HIP.Call("hipSetDevice", uintptr(b.found)) // it was the thread's a moment ago
	}
	runtime.UnlockOSThread()
}

// within runs work on a locked thread that has this GPU, and that may allocate and load while a stream is capturing a graph.
func (d *Device) within(work func() error) error {
	var b binding
	if err := b.enter(d); err != nil {
		return err
	}
	defer b.leave(d)
	const relaxed = 2
	mode := int32(relaxed)
	exchange := func() error { return d.HIP.Call("hipThreadExchangeStreamCaptureMode", uintptr(unsafe.Pointer(&mode))) }
	if err := exchange(); err != nil {
		return err
	}
	defer func() { _ = exchange() }() // it worked a moment ago
	return work()
}

// Alloc implements backend.Device.
func (d *Device) Alloc(bytes int) (unsafe.Pointer, error) {
	if bytes == 0 {
		return nil, nil
	}
	var address uintptr
	if err := d.within(func() error { return d.HIP.Call("hipMalloc", uintptr(unsafe.Pointer(&address)), uintptr(bytes)) }); err != nil {
		return nil, fmt.Errorf("allocating %d bytes: %w", bytes, err)
	}
	return dynlib.Pointer(address), nil
}

// Free implements backend.Device.
func (d *Device) Free(p unsafe.Pointer) error {
	if p == nil {
		return nil
	}
	return d.within(func() error { return d.HIP.Call("hipFree", uintptr(p)) })
}

// Close waits for the GPU's work, and releases the handles and kernels. Later calls on the device fail.
func (d *Device) Close() error {
	err := d.within(func() error {
		if d.closed.Swap(true) {
			return nil
		}
		return errors.Join(d.HIP.Call("hipDeviceSynchronize"), d.miopen.close(), d.blas.close(), d.unloadModules(), d.zluda.close())
	})
	if errors.Is(err, errClosed) {
		return nil
	}
	return err
}
