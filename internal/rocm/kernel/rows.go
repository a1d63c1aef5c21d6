package kernel

import (
	"cmp"
	_ "embed"
	"fmt"
	"slices"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/ir"
)

//go:embed rows.hip
var rowProgram string

// mode is a run of axes that every tensor steps through as one.
type mode struct {
	size    int
	reduced bool
	// axis is the fastest of them.
	axis int
}

// modesOf merges the axes of tensors of one shape, in the first one's order from its fastest.
func modesOf(tensors []ir.Tensor, reduced ir.Axes) (modes []mode) {
	for _, axis := range slices.Backward(tensors[0].Order()) {
		size, last := tensors[0].Dims[axis], len(modes)-1
		apart := func(t ir.Tensor) bool { return t.Strides[axis] != t.Strides[modes[last].axis]*modes[last].size }
		switch {
		case size == 1:
		case last >= 0 && modes[last].reduced == reduced.Has(axis) && !slices.ContainsFunc(tensors, apart):
			modes[last].size *= size
		default:
			modes = append(modes, mode{size, reduced.Has(axis), axis})
		}
	}
	return modes
}

func sizesOf(modes []mode) []int {
	sizes := make([]int, max(len(modes), 1))
	sizes[0] = 1
	for i, m := range modes {
		sizes[i] = m.size
	}
	return sizes
}

// offsetIn is an element offset of t, from the coordinates of some modes.
func (s *source) offsetIn(t ir.Tensor, modes []mode, coordinates []string) string {
	strides := make([]int, len(coordinates))
	for i, m := range modes {
		strides[i] = t.Strides[m.axis]
	}
	return s.dot("Offset", strides, coordinates)
}

// rowFormula is an operation as rows.hip computes it.
type rowFormula struct {
	// shape is the data, whose layout the threads follow.
	shape ir.Tensor
	axes  ir.Axes
	// values is how many a thread keeps of each element.
	values int
	// define defines the formula's macros.
	define func(*rowSource)
}

// rowLayout is how threads share the rows. A row has terms, each a vector of width elements.
type rowLayout struct {
	op ir.Op
	rowFormula
	// tensors are the operands that broadcast to the shape.
	tensors          []ir.Tensor
	kept, reduced    []mode
	rows, terms      int
	width, items     int
	lowBits, rowBits int
}

// A thread holds at most so many bytes of values, and at most half as many of each if the row is split anyway.
// Its vectors are a multiple of minItems, which is GROUP in rows.hip.
const (
	maxValueBytes = 256
	maxItems      = 16
	minItems      = 4
)

func newRowLayout(op ir.Op, f rowFormula) rowLayout {
	l := rowLayout{op: op, rowFormula: f, tensors: []ir.Tensor{f.shape}, width: 1}
	for _, o := range ir.Operands(op) {
		l.tensors = append(l.tensors, o.BroadcastLike(f.shape.Desc))
	}
	modes := modesOf(l.tensors, f.axes)
	for _, m := range modes {
		if m.reduced {
			l.reduced = append(l.reduced, m)
		} else {
			l.kept = append(l.kept, m)
		}
	}
	// run is how many terms lie together in memory.
	run := 1
	if len(modes) > 0 && modes[0].reduced {
		for l.width = vectorWidth; modes[0].size%l.width != 0; {
			l.width /= 2
		}
		run = modesOf(l.tensors[:1], f.axes)[0].size / l.width
	}
	l.rows, l.terms = product(sizesOf(l.kept)), product(sizesOf(l.reduced))/l.width
	// Where runs are short, a block takes neighbouring rows too, so that 32 threads read together.
	if len(l.kept) > 0 && run < 32 && run < l.terms {
		l.rowBits = min(log2(l.rows), log2(32/run))
	}
	laneBits := min(log2(ceilDiv(l.terms, minItems)), log2(Threads)-l.rowBits)
	l.lowBits, l.rowBits = min(log2(run), laneBits), log2(Threads)-laneBits
	itemBytes := l.width * ir.ComputeType(op).Size()
	l.items = ceilDiv(l.terms, minItems<<laneBits) * minItems
	if l.items > min(maxItems, maxValueBytes/f.values/itemBytes) {
		l.items = min(maxItems, maxValueBytes/2/itemBytes)
	}
	return l
}

func (l rowLayout) splitSize() int { return Threads >> l.rowBits * l.items }
func (l rowLayout) splits() int    { return ceilDiv(l.terms, l.splitSize()) }
func (l rowLayout) groups() int    { return ceilDiv(l.rows, 1<<l.rowBits) }

// rowSlowdown puts these kernels just behind MIOpen's batch norm with its fix-up kernels.
const rowSlowdown = 2.1

func rowSolver(t Target) backend.Solver {
	return backend.Solver{Name: "hip.rows", Revision: 1, Propose: func(op ir.Op) ([]backend.Choice, error) {
		if n, ok := op.(*ir.NormBackward); ok && n.DX.Present() && n.InvStd.Present() && cmp.Or(n.DScale, n.DBias).Present() {
			return splitGradients(n)
		}
		f, err := rowFormulaOf(op)
		if err != nil {
			return nil, err
		}
		l := newRowLayout(op, f)
		if max(l.rows, l.terms) > 1<<30 {
			return nil, fmt.Errorf("there are %d rows of %d vectors; the limit of each is 2^30", l.rows, l.terms)
		} else if err := checkGrid(l.groups() * l.splits()); err != nil {
			return nil, err
		}
		choice, stages := backend.Choice{Config: "resident", Seconds: rowSlowdown * Seconds(op)}, []rowStage{reduces | applies}
		if l.splits() > 1 {
			choice.Config, choice.Workspace, stages = "split", 2*ir.ComputeType(op).Size()*l.rows*(l.splits()+1), []rowStage{reduces, merges | applies}
			if l.splits() > maxMergedSplits*Threads>>l.rowBits {
				stages = []rowStage{reduces, merges, applies}
			}
			choice.Seconds *= 1.5
		}
		choice.Build = func() (backend.Kernel, error) {
			var sources []*source
			for _, stage := range stages {
				sources = append(sources, l.kernel(stage))
			}
			return build(t, sources...)
		}
		return []backend.Choice{choice}, nil
	}}
}

// rowStage is what one kernel of rows.hip does.
type rowStage int

const (
	reduces rowStage = 1 << iota
	merges
	applies
)

// maxMergedSplits is the most splits for each lane that cost less to merge in every block than in a kernel of their own.
const maxMergedSplits = 4

// rowSource is a kernel of rows.hip. Tensor i's offsets are the variables rowOffset<i> and termOffset<i>.
type rowSource struct {
	*source
	rowLayout
}

func (l rowLayout) kernel(stage rowStage) *source {
	splitSize, splits, blocksToRow := l.splitSize(), l.splits(), l.splits()
	if stage == merges {
		l.lowBits, blocksToRow = min(log2(splits), log2(Threads)), 1
		l.rowBits = log2(Threads) - l.lowBits
	}
	s := &rowSource{newBlockSource(ir.ComputeType(l.op), l.groups()*blocksToRow, rowProgram), l}
	s.constant("REDUCES", stage&reduces != 0)
	s.constant("MERGES", stage&merges != 0)
	s.constant("APPLIES", stage&applies != 0)
	s.constant("WIDTH", l.width)
	s.constant("ITEMS", l.items)
	s.constant("LOW_BITS", s.int32(l.lowBits))
	s.constant("ROW_BITS", s.int32(l.rowBits))
	s.constant("ROWS", s.int32(l.rows))
	s.constant("TERMS", s.int32(l.terms))
	s.constant("SPLITS", s.int32(splits))
	s.constant("SPLIT_SIZE", s.int32(splitSize))
	s.defineOffset(l.op)
	s.line("#define PARTIALS(part) (%s + 2 * (row * (SPLITS + 1ll) + (part)))", s.workspace("real"))
	s.macro("WORK_TILE(block)", func() {
		at := s.decode("work", "block", s.divisors([]int{l.groups(), blocksToRow}))
		s.line("const int group = %s, split = %s;", at[0], at[1])
	})
	s.macro("SET_TERM(index)", func() {
		sizes := sizesOf(l.reduced)
		sizes[0] /= l.width
		at := s.decode("termMode", "index", s.divisors(sizes))
		at[0] += " * WIDTH"
		s.declareOffsets("termOffset", l.reduced, at)
	})
	s.macro("ROW_OFFSETS(index)", func() {
		s.declareOffsets("rowOffset", l.kept, s.decode("rowMode", "index", s.divisors(sizesOf(l.kept))))
	})
	l.define(s)
	return s.source
}

func (s *rowSource) declareOffsets(prefix string, modes []mode, coordinates []string) {
	for i, t := range s.tensors {
		if s.indexOf(t) == i {
			s.line("const Offset %s%d = %s;", prefix, i, s.offsetIn(t, modes, coordinates))
		}
	}
}

// indexOf is the number of a tensor's offsets, which those of one layout share.
func (s *rowSource) indexOf(t ir.Tensor) int {
	strides := t.BroadcastLike(s.shape.Desc).Strides
	return slices.IndexFunc(s.tensors, func(u ir.Tensor) bool { return u.BroadcastLike(s.shape.Desc).Strides == strides })
}

// perRow is the row's first element of t, as an lvalue.
func (s *rowSource) perRow(t ir.Tensor) string {
	return fmt.Sprintf("%s[rowOffset%d]", s.pointer(t), s.indexOf(t))
}

// loadPerRow is the value of perRow, or 0 if t is absent.
func (s *rowSource) loadPerRow(t ir.Tensor) string {
	if !t.Present() {
		return "0"
	}
	return "(real)" + converted(t.Type, 0, s.perRow(t))
}

func (s *rowSource) storePerRow(t ir.Tensor, value string) {
	if t.Present() {
		s.line("%s = %s;", s.perRow(t), converted(t.Type, 1, "("+value+")"))
	}
}

// access is how the current term's elements of a tensor are reached: as one vector, or else one at a time.
type access struct {
	name, at string
	vector   bool
}

// access defines a tensor's macros, under a name. An absent tensor's access has none.
func (s *rowSource) access(name string, t ir.Tensor) access {
	if !t.Present() {
		return access{}
	}
	t = t.BroadcastLike(s.shape.Desc)
	a := access{name, fmt.Sprintf("rowOffset%d + termOffset%[1]d", s.indexOf(t)), s.width == 1}
	if s.width > 1 {
		inner := s.reduced[0]
		misaligns := func(m mode) bool { return m != inner && t.Strides[m.axis]%s.width != 0 }
		if a.vector = t.Strides[inner.axis] == 1 && t.Aligned() && !slices.ContainsFunc(slices.Concat(s.kept, s.reduced), misaligns); !a.vector {
			a.at += " + " + s.dot("Offset", []int{t.Strides[inner.axis]}, []string{"j"})
		}
	}
	s.defineVector(name, t, map[bool]int{false: 1, true: s.width}[a.vector])
	return a
}

// get is element j, or a default if the tensor is absent.
func (a access) get(absent string) string {
	switch {
	case a.name == "":
		return absent
	case a.vector:
		return fmt.Sprintf("(real)%[1]s_GET(%[1]s_loaded, j)", a.name)
	}
	return fmt.Sprintf("(real)%[1]s_GET(%[1]s_AT(%s), 0)", a.name, a.at)
}

// eachElement opens a loop over the elements j of the current term, whose vectors it first loads.
func (s *rowSource) eachElement(inputs ...access) {
	for _, a := range inputs {
		if a.vector {
			s.line("const %[1]s_VECTOR %[1]s_loaded = %[1]s_AT(%s);", a.name, a.at)
		}
	}
	s.line("UNROLL for (int j = 0; j < WIDTH; j++) {")
}

// defineLoad defines LOAD, which sets the two values that a thread keeps of each element.
func (s *rowSource) defineLoad(u, v string, inputs ...access) {
	s.macro("LOAD(u, v)", func() {
		s.eachElement(inputs...)
		s.line("u[j] = %s, v[j] = %s;\n}", u, v)
	})
}

// defineStore defines COMPUTE, which replaces u with the result, and STORE. value declares element j of the result.
func (s *rowSource) defineStore(t ir.Tensor, value func() string, inputs ...access) {
	s.macro("COMPUTE(u, v)", func() {
		s.eachElement(inputs...)
		s.line("u[j] = %s;\n}", value())
	})
	out := s.access("OUT", t)
	s.macro("STORE(u)", func() {
		s.line("OUT_VECTOR out = {{0}};")
		if s.eachElement(); out.vector {
			s.line("OUT_SET(out, j, u[j]);\n}\nOUT_AT(%s) = out;", out.at)
		} else {
			s.line("OUT_SET(out, 0, u[j]);\nOUT_AT(%s) = out;\n}", out.at)
		}
	})
}
