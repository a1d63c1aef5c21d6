package cudatest

import (
	"errors"
	"fmt"
	"sync"
	"time"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda"
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/ptx"
	"github.com/tenslet/tenslet/internal/ptx/sim"
)

// Simulator is an NVIDIA device whose kernels run in the interpreter, before their launches return.
type Simulator struct {
	limits  gpu.Limits
	solvers []backend.Solver
	memory  sim.Memory
	// BankConflict, if set before a stream is made, is told of each instruction that meets one.
	BankConflict func(opcode string)
	// AlignAddends, if set before a stream is made, is sim.Launch's.
	AlignAddends bool

	mu      sync.Mutex
	kernels map[string]*kernel
}

// Simulate returns a device of the given tier, with so few SMs that persistent kernels loop on small problems.
func Simulate(tier ptx.Arch) *Simulator { return newSimulator(tier, 4) }

// H100 returns a device of the given tier with all of an H100's SMs, which plans as that GPU does.
func H100(tier ptx.Arch) *Simulator { return newSimulator(tier, 132) }

func newSimulator(tier ptx.Arch, sms int) *Simulator {
	// The rates are an H100's for each SM, so that cost models choose as they would there.
	limits := gpu.Limits{
		Arch: tier, SMs: sms, FMALanes: 128, L2Bytes: sms * 384 << 10,
		SharedBytes: map[ptx.Arch]int{ptx.Maxwell: 48, ptx.Turing: 64, ptx.Ampere: 99, ptx.Ada: 99, ptx.Hopper: 227}[tier] << 10,
		Bandwidth:   float64(sms) * 22e9, FMARate: float64(sms) * 450e9, TensorRate: float64(sms) * 6e12,
	}
	if !tier.Has(ptx.WarpgroupMMA) {
		limits.TensorRate = float64(sms) * 4.5e12
	}
	if limits.Int8Rate = 2 * limits.TensorRate; tier == ptx.Ampere || tier == ptx.Hopper {
		limits.F64TensorRate = float64(sms) * 440e9
	}
	return WithLimits(limits)
}

// WithLimits returns a device with any limits, such as a cuda.Card's.
func WithLimits(limits gpu.Limits) *Simulator {
	s := &Simulator{kernels: map[string]*kernel{}, limits: limits}
	s.solvers = cuda.Solvers(s)
	return s
}

// Info implements backend.Device.
func (s *Simulator) Info() backend.Info {
	name := fmt.Sprintf("PTX interpreter, sm_%d", s.limits.Arch)
	return backend.Info{Kind: "cuda", Name: name, Fingerprint: name}
}

// Solvers implements backend.Device.
func (s *Simulator) Solvers() []backend.Solver { return s.solvers }

// Alloc returns memory that is full of NaNs.
func (s *Simulator) Alloc(bytes int) (unsafe.Pointer, error) {
	p, err := backend.Host{}.Alloc(bytes)
	if p != nil {
		memory := unsafe.Slice((*byte)(p), bytes)
		for i := range memory {
			memory[i] = 0xff
		}
		s.memory.Add(memory)
	}
	return p, err
}

// Free implements backend.Device.
func (s *Simulator) Free(p unsafe.Pointer) error {
	if p == nil {
		return nil
	}
	return s.memory.Remove(p)
}

// NewStream implements backend.Device.
func (s *Simulator) NewStream() (backend.Stream, error) {
	staging, err := backend.Host{}.Alloc(ptx.MaxParamStructBytes)
	return &stream{memory: &s.memory, staging: staging, bankConflict: s.BankConflict, alignAddends: s.AlignAddends}, err
}

// Close implements backend.Device.
func (s *Simulator) Close() error { return nil }

// Limits implements gpu.Target.
func (s *Simulator) Limits() *gpu.Limits { return &s.limits }

// EncodeTensorMap implements gpu.Target.
func (s *Simulator) EncodeTensorMap(m *gpu.TensorMap, layout *gpu.TensorLayout) error {
	if !s.limits.Arch.Has(ptx.TMA) && !s.limits.PortableTMA {
		return fmt.Errorf("sm_%d has no TMA", s.limits.Arch)
	}
	return sim.EncodeTensorMap(m, layout)
}

// SetTensorAddress implements gpu.Target.
func (s *Simulator) SetTensorAddress(m *gpu.TensorMap, address unsafe.Pointer) error {
	return sim.SetTensorAddress(m, address)
}

type kernel struct {
	once    sync.Once
	source  *ptx.Kernel
	program *sim.Program
	err     error
	// resident is how many blocks a GPU with the simulator's limits is sure to hold.
	resident int
}

// Load implements gpu.Target.
func (s *Simulator) Load(key string, generate func() (*ptx.Kernel, error)) (gpu.Function, error) {
	s.mu.Lock()
	k := s.kernels[key]
	if k == nil {
		k = &kernel{}
		s.kernels[key] = k
	}
	s.mu.Unlock()
	k.once.Do(func() {
		switch k.source, k.err = generate(); {
		case k.err != nil:
		case k.source.SharedBytes > s.limits.SharedBytes:
			k.err = fmt.Errorf("%s needs %d bytes of shared memory, and a block may have %d", key, k.source.SharedBytes, s.limits.SharedBytes)
		default:
			k.resident = s.limits.SMs * max(k.source.MinBlocks, 1)
			k.program, k.err = sim.Decode(k.source)
		}
	})
	return k, k.err
}

// Unload frees the kernels, each of which takes megabytes, but remembers whether each one built,
// so that loading it again costs nothing. They can no longer be launched.
func (s *Simulator) Unload() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, k := range s.kernels {
		k.source, k.program = nil, nil
	}
}

// Kernels returns what has been loaded, by key. No Load may be under way.
func (s *Simulator) Kernels() map[string]*ptx.Kernel {
	s.mu.Lock()
	defer s.mu.Unlock()
	sources := map[string]*ptx.Kernel{}
	for key, k := range s.kernels {
		if k.program != nil {
			sources[key] = k.source
		}
	}
	return sources
}

func (k *kernel) Launch(on gpu.Stream, grid gpu.Grid) error {
	s, ok := on.(*stream)
	if !ok || s.depth == 0 {
		return errors.New("the stream is not the interpreter's, or has not begun")
	}
	if k.program == nil {
		return errors.New("the kernel has been unloaded")
	}
	params := unsafe.Slice((*byte)(s.staging), k.source.ParamBytes)
	return k.program.Run(sim.Launch{Grid: grid, Params: params, Memory: s.memory, Resident: k.resident, BankConflict: s.bankConflict, AlignAddends: s.alignAddends})
}

type stream struct {
	memory  *sim.Memory
	staging unsafe.Pointer
	depth   int

	bankConflict func(opcode string)
	alignAddends bool
}

func (s *stream) Staging() unsafe.Pointer { return s.staging }
func (s *stream) Wait() error             { return nil }
func (s *stream) Close() error            { return nil }
func (s *stream) End()                    { s.depth-- }

func (s *stream) Begin() error {
	s.depth++
	return nil
}

func (s *stream) Upload(dst unsafe.Pointer, src []byte) error {
	memory, err := s.memory.Bytes(dst, len(src))
	copy(memory, src)
	return err
}

func (s *stream) Download(dst []byte, src unsafe.Pointer) error {
	memory, err := s.memory.Bytes(src, len(dst))
	copy(dst, memory)
	return err
}

func (s *stream) Time(queue func() error) (time.Duration, error) {
	s.depth++
	defer s.End()
	start := time.Now()
	err := queue()
	return time.Since(start), err
}
