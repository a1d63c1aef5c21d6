// Package index holds the CPU's kernels that work along one axis: gather, scatter, sort, scan and resample.
// They take every valid problem.
package index

import (
	"slices"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/vec"
	"github.com/tenslet/tenslet/internal/cpu/workers"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
)

// Solvers lists the solvers of this package.
func Solvers(pool *workers.Pool) []backend.Solver {
	return []backend.Solver{
		solver("cpu.take", pool, takeKernel), solver("cpu.put", pool, putKernel), solver("cpu.sort", pool, sortKernel),
		solver("cpu.scan", pool, scanKernel), solver("cpu.resample", pool, resampleKernel),
	}
}

// solver has one choice, which plan gives with its workspace in bytes.
func solver[O ir.Op](name string, pool *workers.Pool, plan func(*workers.Pool, O) (workspace int, build func() backend.Kernel)) backend.Solver {
	return backend.SolverOf(name, 1, func(op O) ([]backend.Choice, error) {
		workspace, build := plan(pool, op)
		return []backend.Choice{{Seconds: vec.Seconds(op), Workspace: workspace, Build: func() (backend.Kernel, error) { return build(), nil }}}, nil
	})
}

// strides has a distance in bytes for each of up to three operands.
type strides [3]int

// pointers has an address in each operand.
type pointers [3]unsafe.Pointer

func (p pointers) plus(i int, s strides) pointers {
	return pointers{unsafe.Add(p[0], i*s[0]), unsafe.Add(p[1], i*s[1]), unsafe.Add(p[2], i*s[2])}
}

// advance adds in place, since Go copies arrays through memory.
func (p *pointers) advance(s *strides) {
	for i := range p {
		p[i] = unsafe.Add(p[i], s[i])
	}
}

// loop is one axis, or several coalesced ones.
type loop struct {
	size    int
	strides strides
}

// nest is a loop nest over some operands, with the outermost loop first.
type nest struct {
	operands []ir.Tensor
	loops    []loop
}

// newNest runs over the first operand's axes in the order of its memory, but for one axis, or -1.
func newNest(skipped int, operands ...ir.Tensor) nest {
	n, lead := nest{operands: operands}, operands[0]
	axes := slices.DeleteFunc(lead.Order(), func(axis int) bool { return axis == skipped })
	for _, group := range vec.CoalesceAxes(expr.Program{}, lead.Shape(), axes, vec.Operands(operands)) {
		n.loops = append(n.loops, loop{vec.Count(lead.Shape(), group), n.along(group[len(group)-1]).strides})
	}
	return n
}

// along is the loop over one axis of the first operand.
func (n *nest) along(axis int) loop {
	l := loop{size: n.operands[0].Dims[axis]}
	for i, t := range n.operands {
		l.strides[i] = t.Strides[axis] * t.Type.Size()
	}
	return l
}

// pop removes the innermost loop, and gives one of a single step if there is none.
func (n *nest) pop() loop {
	if len(n.loops) == 0 {
		return loop{size: 1}
	}
	inner := n.loops[len(n.loops)-1]
	n.loops = n.loops[:len(n.loops)-1]
	return inner
}

// popLong is pop, but takes the next loop if the innermost is short and that is longer, as for three channels last.
func (n *nest) popLong() loop {
	inner := n.pop()
	if last := len(n.loops) - 1; last >= 0 && inner.size < fewLines && n.loops[last].size > inner.size {
		inner, n.loops[last] = n.loops[last], inner
	}
	return inner
}

// count is the number of iterations.
func (n *nest) count() int {
	count := 1
	for _, l := range n.loops {
		count *= l.size
	}
	return count
}

// at returns the operands' addresses in iteration i.
func (n *nest) at(f *backend.Frame, i int) (p pointers) {
	for j := range n.operands {
		p[j] = f.Pointer(&n.operands[j])
	}
	for j := len(n.loops) - 1; i > 0; j-- {
		l := &n.loops[j]
		p, i = p.plus(i%l.size, l.strides), i/l.size
	}
	return p
}

// isInner reports whether a is the better inner loop than b for the first operand.
func isInner(a, b loop) bool { return b.size == 1 || a.size > 1 && a.strides[0] < b.strides[0] }

// block is rows × columns elements of a nest's two innermost loops.
type block struct {
	at            pointers
	rows, columns loop
	// outer is the iteration of the other loops, and row and column are where the block starts.
	outer, row, column int
}

// blocks is a parallel loop over the nest's iterations, and blocks of at most height × width of two more loops.
func (n *nest) blocks(rows, columns loop, height, width int, run func(*backend.Frame, *workers.Worker, block)) workers.Loop {
	return n.deepBlocks(rows, columns, height, width, 1, run)
}

// deepBlocks is for a run that does depth elements for each one of its block.
func (n *nest) deepBlocks(rows, columns loop, height, width, depth int, run func(*backend.Frame, *workers.Worker, block)) workers.Loop {
	down, across := vec.SplitEvenly(rows.size, height, 1), vec.SplitEvenly(columns.size, width, min(width, 16))
	perMatrix := down.Count() * across.Count()
	tasks := vec.Split{Total: n.count() * perMatrix, Size: max(vec.TaskElements/(down.Size*across.Size)/depth, 1)}
	return workers.For(tasks.Count(), func(f *backend.Frame, w *workers.Worker, task int) {
		first, count := tasks.Chunk(task)
		for i := first; i < first+count; i++ {
			b := block{rows: rows, columns: columns, outer: i / perMatrix}
			b.row, b.rows.size = down.Chunk(i % perMatrix / across.Count())
			b.column, b.columns.size = across.Chunk(i % across.Count())
			b.at = n.at(f, b.outer).plus(b.row, rows.strides).plus(b.column, columns.strides)
			run(f, w, b)
		}
	})
}

// word is an element's bits.
type word interface {
	uint8 | uint16 | uint32 | uint64
}

// bySize picks among a function's instances for elements of 1, 2, 4 and 8 bytes.
func bySize[F any](t ir.DType, one, two, four, eight F) F {
	return [...]F{1: one, 2: two, 4: four, 8: eight}[t.Size()]
}

// element is the address of element i of those that lie stride bytes apart.
func element[T any](first unsafe.Pointer, i, stride int) *T { return (*T)(unsafe.Add(first, i*stride)) }

func sizeOf[T any]() int { return int(unsafe.Sizeof(*new(T))) }
