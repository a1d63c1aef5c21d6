// Package kernel computes, with HIP source that it writes, what AMD's libraries
// have no call for. In most kernels each thread computes its own results; those for GEMMs, attention
// and norms work in blocks, through shared memory. Sizes are arguments, so a new shape seldom compiles anything.
package kernel

import (
	_ "embed"
	"fmt"
	"math"
	"strings"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/ir"
)

// Limits on a launch: threads in a block, and 8-byte words of arguments.
const (
	Threads  = 256
	MaxWords = 500
)

// Entry is the name of every kernel.
const Entry = "run"

// Words is a kernel's one parameter.
type Words [MaxWords]int64

// Target compiles and launches kernels.
type Target interface {
	// Load returns the function of a source text.
	Load(text string) (uintptr, error)
	// ComputeUnits counts HIP's multiprocessors, which on RDNA are pairs of compute units.
	ComputeUnits() int
}

// Stream is what a Target's frames hold.
type Stream interface {
	// Staging is where a launch's arguments are put together.
	Staging() *Words
	Launch(function uintptr, blocks int) error
}

// A mid-range GPU.
const (
	launchSeconds = 5e-6
	bandwidth     = 1e12
	peakFLOPs     = 2e13
)

// Seconds estimates AMD's own kernel for an operation. The estimates only order the solvers.
func Seconds(op ir.Op) float64 {
	return launchSeconds + float64(ir.Traffic(op))/bandwidth + ir.FLOPs(op)/peakFLOPs
}

// The slowdown of these kernels over Seconds: the memory-bound ones, and the untiled convolution and matmul.
const (
	streaming = 2
	untiled   = 50
)

// Solvers lists the kernels.
func Solvers(t Target) []backend.Solver {
	return []backend.Solver{
		solver(t, "hip.map", streaming, mapKernel), solver(t, "hip.random", streaming, randomKernel),
		solver(t, "hip.conv", untiled, convKernel), solver(t, "hip.matmul", untiled, matmulKernel),
		solver(t, "hip.pool", streaming, poolKernel), poolBackwardSolver(t), reduceSolver(t), ctcSolver(t),
		solver(t, "hip.grid-sample", streaming, sampleKernel), sampleBackwardSolver(t),
		solver(t, "hip.gather", streaming, rowCopyKernel[*ir.Gather]), solver(t, "hip.scatter", streaming, rowCopyKernel[*ir.Scatter]),
		solver(t, "hip.int-map", streaming, intMapKernel), intReduceSolver(t),
		solver(t, "hip.take", streaming, takeKernel), putSolver(t), solver(t, "hip.sorted-put", streaming, sortedPutKernel),
		sortSolver(t), scanSolver(t), solver(t, "hip.resample", streaming, resampleKernel),
		gemmSolver(t), attentionSolver(t), attentionBackwardSolver(t), rowSolver(t), transposeSolver(t),
	}
}

func solver[O ir.Op](t Target, name string, slowness float64, write func(O) *source) backend.Solver {
	return backend.SolverOf(name, 1, func(op O) ([]backend.Choice, error) {
		return []backend.Choice{{Seconds: slowness * Seconds(op), Build: func() (backend.Kernel, error) { return build(t, write(op)) }}}, nil
	})
}

//go:embed prelude.hip
var prelude string

// source is a kernel being written. Its body runs once for each i below count.
type source struct {
	body strings.Builder
	// helpers follow the prelude.
	helpers string
	compute ir.DType
	count   int
	words   []int64
	// binds set the words that only a launch knows.
	binds []func(*Words, *backend.Frame)
	// launches is the number of launches. If counterWord is not 0, that argument counts them.
	launches, counterWord int
	// program, if not empty, is a kernel that works in blocks. Then count is the number of blocks, and body defines the program's macros.
	program string
	// wideOffsets says that an Offset has 64 bits. halfFullWord, if not 0, has room for an argument of 32.
	wideOffsets  bool
	halfFullWord int
}

func newSource(compute ir.DType, count int) *source {
	return &source{compute: compute, count: count, launches: 1, words: []int64{int64(count)}}
}

func (s *source) line(format string, args ...any) { fmt.Fprintf(&s.body, format+"\n", args...) }

// number is an argument with a value that is known now.
func (s *source) number(n int) string {
	s.words = append(s.words, int64(n))
	return fmt.Sprintf("a.w[%d]", len(s.words)-1)
}

func (s *source) numbers(values ...int) []string {
	names := make([]string, len(values))
	for i, value := range values {
		names[i] = s.number(value)
	}
	return names
}

// bound is an argument that each launch takes from its frame.
func (s *source) bound(value func(*backend.Frame) int64) string {
	slot := len(s.words)
	s.binds = append(s.binds, func(w *Words, f *backend.Frame) { w[slot] = value(f) })
	return s.number(0)
}

// repeat launches the kernel several times in a row, and returns the argument that counts them from 0.
func (s *source) repeat(launches int) string {
	s.launches, s.counterWord = launches, len(s.words)
	return s.number(0)
}

// scalar is a double.
func (s *source) scalar(scalar ir.Scalar) string {
	return "as_double(" + s.bound(func(f *backend.Frame) int64 { return int64(math.Float64bits(f.Scalar(scalar))) }) + ")"
}

func addressOf(p unsafe.Pointer) int64 { return int64(uintptr(p)) }

func (s *source) workspace(cType string) string {
	return fmt.Sprintf("GLOBAL(%s, %s)", cType, s.bound(func(f *backend.Frame) int64 { return addressOf(f.Workspace) }))
}

// split declares a variable for each coordinate of a position, counted over
// the given axes of dims with the last fastest. The other axes' are 0.
func (s *source) split(prefix, position string, dims, axes []int) []string {
	names, count := make([]string, len(dims)), 1
	for axis := range names {
		names[axis] = "0"
	}
	for _, axis := range axes {
		count *= dims[axis]
	}
	// Dividing in 32 bits is several times faster.
	word := map[bool]string{true: "unsigned", false: "u64"}[count <= math.MaxUint32]
	s.line("%s %s_left = %s;", word, prefix, position)
	for k := len(axes) - 1; k >= 0; k-- {
		axis := axes[k]
		names[axis] = fmt.Sprint(prefix, axis)
		s.line("i64 %[1]s = %[2]s_left %% (%[3]s)%[4]s; %[2]s_left /= (%[3]s)%[4]s;", names[axis], prefix, word, s.number(dims[axis]))
	}
	return names
}

func (s *source) text() string {
	suffix := map[ir.DType]string{ir.F32: "name##f", ir.F64: "name"}[s.compute]
	return fmt.Sprintf(`typedef %s real;
#define REAL(name) %s
%s
struct Args { i64 w[%d]; };
%s`, storage[s.compute], suffix, prelude+s.helpers, len(s.words), s.entry())
}

func (s *source) entry() string {
	if s.program != "" {
		return s.body.String() + s.program
	}
	return fmt.Sprintf(`extern "C" __global__ void %s(struct Args a) {
for (i64 i = (i64)blockIdx.x * %[2]d + threadIdx.x; i < a.w[0]; i += (i64)gridDim.x * %[2]d) {
%[3]s}
}
`, Entry, Threads, s.body.String())
}

func (s *source) blocks() int {
	if s.program != "" {
		return s.count
	}
	return min(s.count/Threads+1, maxBlocks)
}

// maxBlocks is plenty to fill a GPU; a grid-stride loop covers the rest.
const maxBlocks = 1 << 16

// build compiles kernels that run one after another.
func build(t Target, sources ...*source) (backend.Kernel, error) {
	functions := make([]uintptr, len(sources))
	for i, s := range sources {
		if len(s.words) > MaxWords {
			return backend.Kernel{}, fmt.Errorf("the kernel has %d arguments; the limit is %d", len(s.words), MaxWords)
		}
		var err error
		if functions[i], err = t.Load(s.text()); err != nil {
			return backend.Kernel{}, err
		}
	}
	return backend.Kernel{Launch: func(f *backend.Frame) error {
		stream, ok := f.Stream.(Stream)
		if !ok {
			return fmt.Errorf("the stream is a %T, not an AMD GPU's", f.Stream)
		}
		for i, s := range sources {
			words := stream.Staging()
			copy(words[:], s.words)
			for _, bind := range s.binds {
				bind(words, f)
			}
			for launch := range s.launches {
				if s.counterWord != 0 {
					words[s.counterWord] = int64(launch)
				}
				if err := stream.Launch(functions[i], s.blocks()); err != nil {
					return err
				}
			}
		}
		return nil
	}}, nil
}
