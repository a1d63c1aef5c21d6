// Package gpu is what NVIDIA solvers run on: a real GPU through the driver,
// or the PTX interpreter.
package gpu

import (
	"math"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/ptx"
)

// Limits are the facts that solvers and their cost models go by.
type Limits struct {
	// Arch is the tier: the instructions that kernels may use. It may be forced below the GPU's.
	Arch ptx.Arch
	// PortableTMA says that the tier has no TMA, but that the GPU runs it in ptx.Kernel's Portable form: sm_100 and later.
	PortableTMA bool
	SMs         int
	FMALanes    int // f32 FMAs that an SM does in a cycle
	SharedBytes int // the most that one block may have
	L2Bytes     int
	// Sustained rates: bytes a second, and FLOPs a second in f32 FMAs and in the tier's fastest 16-bit and int8 MMAs.
	Bandwidth, FMARate, TensorRate, Int8Rate float64
	// F64TensorRate is that of f64 MMAs, or 0 where they are no faster than FMAs.
	F64TensorRate float64
}

// ReservedSharedBytes is what the driver adds to each block's shared memory. An SM has that much more than Limits.SharedBytes.
func ReservedSharedBytes(arch ptx.Arch) int {
	if arch >= ptx.Ampere {
		return 1 << 10
	}
	return 0
}

// SharedBytesEach is the most shared memory that each of so many blocks on one SM may have.
func (l *Limits) SharedBytesEach(blocks int) int {
	reserved := ReservedSharedBytes(l.Arch)
	return (l.SharedBytes+reserved)/blocks - reserved
}

// MMASyncRate is the 16-bit FLOPs a second of an mma.sync kernel that reaches a fraction of Hopper's TensorRate.
// What holds it there is shared memory and instruction issue, which take as many cycles on other GPUs;
// their slower tensor cores may set the limit instead.
func (l *Limits) MMASyncRate(fractionOnHopper float64) float64 {
	const hopperFLOPsPerCycle, busy = 3072, 0.85
	if l.Arch.Has(ptx.WarpgroupMMA) {
		return fractionOnHopper * l.TensorRate
	}
	return min(fractionOnHopper*hopperFLOPsPerCycle*float64(l.SMs)/l.CycleSeconds(), busy*l.TensorRate)
}

// LaunchSeconds is about the least time that a kernel takes in a stream.
const LaunchSeconds = 2e-6

// StreamingSeconds estimates a kernel that moves the given bytes at a fraction of the bandwidth.
func (l *Limits) StreamingSeconds(bytes int, efficiency float64) float64 {
	return LaunchSeconds + float64(bytes)/(l.Bandwidth*efficiency)
}

// CycleSeconds is the length of a clock cycle.
func (l *Limits) CycleSeconds() float64 { return float64(2*l.FMALanes*l.SMs) / l.FMARate }

// Overlapped is the time of three things that overlap, though never perfectly.
func Overlapped(a, b, c float64) float64 { return math.Cbrt(a*a*a + b*b*b + c*c*c) }

// Grid is the number of blocks along x, y and z; a 0 counts as 1. y and z go up to MaxGridYZ.
type Grid [3]int

// MaxGridYZ is the most blocks along y or z.
const MaxGridYZ = 65535

// Target compiles and launches kernels. It is safe for concurrent use.
type Target interface {
	Limits() *Limits
	// Load returns the kernel for key, calling generate only the first time.
	Load(key string, generate func() (*ptx.Kernel, error)) (Function, error)
	// EncodeTensorMap fills m, which need not be aligned, for a tensor at no address yet.
	EncodeTensorMap(m *TensorMap, layout *TensorLayout) error
	// SetTensorAddress points a map, at a multiple of 64 bytes, at a tensor.
	SetTensorAddress(m *TensorMap, address unsafe.Pointer) error
}

// Function is a loaded kernel.
type Function interface {
	// Launch queues the kernel on a stream that has begun, with the parameters in its Staging.
	Launch(s Stream, grid Grid) error
}

// Stream is what a Target's frames hold.
type Stream interface {
	backend.Stream
	// Staging is ptx.MaxParamStructBytes of host memory, at a multiple of 64, where a launch's parameters are assembled.
	Staging() unsafe.Pointer
}

// Pointer is a device address among a kernel's parameters.
type Pointer uint64

// PointerOf converts what backend.Frame gives.
func PointerOf(p unsafe.Pointer) Pointer { return Pointer(uintptr(p)) }
