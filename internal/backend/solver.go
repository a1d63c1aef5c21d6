package backend

import (
	"errors"
	"strings"
	"unsafe"

	"github.com/tenslet/tenslet/internal/ir"
)

// ErrOtherOp is a solver's refusal of a kind of operation that it never
// computes. Explanations leave it out.
var ErrOtherOp = errors.New("not this solver's operation")

// Solver is one way to compute some operations. Accepting a problem promises a right answer.
type Solver struct {
	// Name is stored in tuning databases and saved plans, so it never changes.
	Name string
	// Revision rises when stored timings or configurations stop applying.
	Revision int
	// Propose is pure and cheap. Given a valid operation with something to
	// write, it returns choices, or a refusal that gives its reason with the
	// numbers. It does not change op, and may keep it.
	Propose func(op ir.Op) ([]Choice, error)
	// NonRecursive keeps the solver from being applied to the operations of its own expansions.
	NonRecursive bool
}

// SolverOf returns a solver for one kind of operation.
func SolverOf[O ir.Op](name string, revision int, propose func(O) ([]Choice, error)) Solver {
	return Solver{Name: name, Revision: revision, Propose: func(op ir.Op) ([]Choice, error) {
		if typed, ok := op.(O); ok {
			return propose(typed)
		}
		return nil, ErrOtherOp
	}}
}

// MathMode is the set of numerical relaxations that a choice uses. With none, it multiplies
// exactly in the storage type, accumulates in the compute type, and gives the same
// bits on every run and for any number of threads.
type MathMode uint8

// The math modes.
const (
	TF32             MathMode = 1 << iota // f32 operands are reduced to 10 fraction bits
	Winograd                              // Winograd convolution; see docs/reference/numerics.md
	Nondeterministic                      // the order of summation may vary
	FastAccum                             // tensor cores accumulate FP8 products with only 13 fraction bits
	PromotedAccum                         // likewise, but their sums are added to f32 accumulators after each 128 terms
	QuantizedA                            // a float A is rounded to 8 bits, where ir.ScaledMatmul.QuantizeA asks for it
	FlushToZero                           // subnormal bf16 operands, products and sums count as 0

	AnyMathMode = TF32 | Winograd | Nondeterministic | FastAccum | PromotedAccum | QuantizedA | FlushToZero
)

// UserMathMode is what the tf32 and exact options of the Go API and the CLI
// allow. The two must agree in order to share stored rankings.
func UserMathMode(tf32, exact bool) MathMode {
	switch {
	case exact:
		return Nondeterministic
	case tf32:
		return AnyMathMode
	}
	return AnyMathMode &^ TF32
}

// String's names are stored in tuning databases, so FastAccum is still "shortsums".
// PromotedAccum, whose errors are smaller, is not named beside it.
func (m MathMode) String() string {
	if m&FastAccum != 0 {
		m &^= PromotedAccum
	}
	var names []string
	for i, name := range [...]string{"tf32", "winograd", "nondeterministic", "shortsums", "promoted", "quantized", "ftz"} {
		if m&(1<<i) != 0 {
			names = append(names, name)
		}
	}
	if names == nil {
		return "exact"
	}
	return strings.Join(names, "+")
}

// Choice is one configuration of a solver for one problem. It has either Build or Expand.
type Choice struct {
	// Config distinguishes the choice among its solver's. It has no spaces, and
	// may be empty when there is only one.
	Config   string
	MathMode MathMode
	// Seconds estimates the time of one launch; the planner takes the least.
	Seconds float64
	// Workspace is the number of bytes that a launch needs at Frame.Workspace.
	// They are uninitialised.
	Workspace int
	// Prepared is the number of bytes at Frame.Prepared that Kernel.Prepare
	// fills with prepacked constant operands, as Packing describes.
	Prepared int
	Packing  *Packing
	// Build compiles the kernel, or returns a NotLoadedError. The planner builds several at once.
	Build func() (Kernel, error)
	// Expand adds to g simpler operations, and temporaries for them, that
	// together compute the problem. The planner solves each in turn, and adds
	// their times, workspaces and math modes to the choice's own. The
	// expansion must stay right when an inplace input is an output's memory.
	// Temporaries that depend only on constant operands are computed once.
	Expand func(g *ir.Graph)
}

// Packing describes prepared memory, so that plans can share it and let go of the operands.
type Packing struct {
	// Operands are those that Prepare reads. Launch is not given their
	// addresses, unless it has them as other operands too or StillRead is set.
	Operands  []ir.Tensor
	StillRead bool
	// Key names the packing. Choices with equal keys prepare the same bytes from the same
	// addresses, so a key covers the operands' types and strides, but not M or the batch.
	Key func() string
}

// Kernel is a compiled choice. Several streams may launch it at once.
type Kernel struct {
	// Launch queues the work. It never allocates, compiles or waits.
	Launch func(*Frame) error
	// Prepare, if not nil, fills Frame.Prepared before the first Launch that
	// uses that memory. It reads only Packing.Operands, and has no workspace or scalars.
	Prepare func(*Frame) error
}

// Frame holds the run-time arguments of a launch. A kernel that changes one,
// to launch another within it, restores it.
type Frame struct {
	Stream              Stream
	Buffers             []unsafe.Pointer
	Scalars             []float64
	Workspace, Prepared unsafe.Pointer
	// WentForwards says that the previous launch took its tiles in increasing order, so that
	// the ends of its tensors are still in L2. A kernel that can then takes its own in reverse.
	WentForwards bool
}

// Pointer returns the address of t's first element, or nil if t is absent or empty.
func (f *Frame) Pointer(t *ir.Tensor) unsafe.Pointer {
	if t.Type == 0 {
		return nil
	}
	for _, size := range t.Dims[:t.Rank] {
		if size == 0 {
			return nil
		}
	}
	return unsafe.Add(f.Buffers[t.Buffer], t.Offset*t.Type.Size())
}

// Scalar returns the value of s.
func (f *Frame) Scalar(s ir.Scalar) float64 { return s.Resolve(f.Scalars) }
