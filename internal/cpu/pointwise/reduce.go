package pointwise

import (
	"math"
	"slices"
	"sync"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/lines"
	"github.com/tenslet/tenslet/internal/cpu/vec"
	"github.com/tenslet/tenslet/internal/cpu/workers"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
)

// reduction gives each task a block of outputs and one split of the reduced axes, which it
// reduces a chunk at a time. With several splits, a second pass merges their partial
// results from the workspace. No size depends on the thread count, so neither do the bits.
type reduction[T vec.Float] struct {
	*ir.Reduce
	kept, reduced []int
	// columnReduce says that the outputs lie along the vector lanes, and the reduced axes down the rows.
	columnReduce   bool
	blocks, splits vec.Split
	chunk, row     int // row is the length of the innermost coalesced reduced loop
	// argReduce says that each extreme's position is found (argmin or argmax): for Indices, or to tell when all terms are NaN.
	argReduce                                   bool
	reduce, find, findNaN, finish, storeIndices *vec.LoopNest
	countdown                                   []T
	// lines, if not nil, does the work of reduce.
	lines *lines.Kernel
}

const (
	maxChunk = 16 << 10
	// A column reduction adds its terms serially, so its chunks are short, for accuracy.
	maxColumnChunk = 256
	// Searching a line in Go ends with a mispredicted branch, which so many terms repay.
	minSearchedLine = 64
	// enoughTasks keeps any likely number of threads busy.
	enoughTasks = 128
)

func proposeReduce[T vec.Float](pool *workers.Pool, op *ir.Reduce) []backend.Choice {
	r := reduction[T]{Reduce: ir.Clone(op), argReduce: op.Indices.Present() || op.SkipNaN && op.By >= ir.Min}
	r.chooseAxes()
	r.chooseLines()
	r.partition()
	choice := backend.Choice{Seconds: vec.Seconds(op) + vec.ProgramSeconds(op.Program, op.In[0].Count())}
	if r.splits.Count() > 1 {
		choice.Workspace = r.splits.Count() * r.blocks.Total * (8 + vec.TypeOf[T]().Size())
	}
	choice.Build = func() (backend.Kernel, error) {
		r := r
		r.compile()
		if r.splits.Count() <= 1 {
			return pool.Kernel(workers.For(r.blocks.Count(), r.reduceSplit)), nil
		}
		return pool.Kernel(workers.For(r.blocks.Count()*r.splits.Count(), r.reduceSplit), workers.For(r.blocks.Count(), r.mergeSplits)), nil
	}
	return []backend.Choice{choice}
}

// chooseAxes follows the memory order of the largest input, except that positions count in row-major order.
func (r *reduction[T]) chooseAxes() {
	largest := slices.MaxFunc(r.In, func(a, b ir.Tensor) int { return min(a.Count(), a.Span()) - min(b.Count(), b.Span()) })
	for _, axis := range largest.Order() {
		if r.Out.Dims[axis] == 1 {
			r.reduced = append(r.reduced, axis)
		} else {
			r.kept = append(r.kept, axis)
		}
	}
	if r.Indices.Present() {
		slices.Sort(r.reduced)
	}
	shape, operands := largest.Shape(), vec.Operands(r.In)
	kept, reduced := vec.CoalesceAxes(r.Program, shape, r.kept, operands), vec.CoalesceAxes(r.Program, shape, r.reduced, operands)
	// A row reduction ends each row with a horizontal one.
	const perRow = 60
	terms := float64(max(vec.Count(shape, r.reduced), 1))
	r.columnReduce = fusedCost(r.Program, shape, kept, operands) < fusedCost(r.Program, shape, reduced, operands)+perRow/terms
	if r.row = 1; len(reduced) > 0 {
		r.row = max(vec.Count(shape, reduced[len(reduced)-1]), 1)
	}
}

// chooseLines takes plain reductions whose lines would fill vec's tiles poorly.
func (r *reduction[T]) chooseLines() {
	const longLine, fewTerms = 128, 16
	x, manyAbreast := &r.In[0], 128
	if r.SkipNaN || !r.Program.IsCopy() || len(r.In) != 1 || x.Type != vec.TypeOf[T]() {
		return
	}
	if r.By != ir.Sum && r.row > maxColumnChunk { // keeping NaNs lengthens a strip's chain of dependent instructions
		manyAbreast = 64
	}
	if k := lines.Reducing(r.By, x, r.kept, r.reduced); k != nil && (k.Abreast > 1 || r.row < longLine) && (k.Abreast < manyAbreast || r.row < fewTerms) {
		r.lines = k
	}
}

func (r *reduction[T]) partition() {
	outputs, terms := r.Out.Count(), vec.Count(r.In[0].Shape(), r.reduced)
	switch {
	case r.lines != nil:
		r.blocks, r.chunk = r.lines.Blocks(outputs, terms, 4<<10), maxColumnChunk
	case r.columnReduce:
		r.blocks = vec.SplitEvenly(outputs, 4<<10, 64)
		r.chunk = min(maxColumnChunk, vec.TaskElements/r.blocks.Size)
	default:
		r.blocks = vec.SplitEvenly(outputs, min(vec.TaskElements/r.row, 4<<10), 1)
		if r.chunk = maxChunk; r.row < maxChunk {
			r.chunk = r.row * max(min(maxChunk, 4*vec.TaskElements/r.blocks.Size)/r.row, 1)
		}
	}
	splits := min(vec.Split{Total: enoughTasks, Size: r.blocks.Count()}.Count(), max(terms/max(vec.TaskElements/r.blocks.Size, 64), 1))
	r.splits = vec.SplitEvenly(terms, vec.Split{Total: terms, Size: splits}.Count(), 64)
}

// rewritten returns the term's program with its result passed through a function.
func (r *reduction[T]) rewritten(function func(term expr.Value) expr.Value) expr.Program {
	var b expr.Builder
	term := b.Inline(r.Program, func(n expr.Node) expr.Value {
		return [...]func(int) expr.Value{expr.Input: b.Input, expr.Scalar: b.Scalar, expr.Index: b.Index}[n.Op](n.Slot)
	})
	return b.Program(function(term[0]))
}

func (r *reduction[T]) compile() {
	t, in := vec.TypeOf[T](), vec.Operands(r.In)
	layout, perOutput, perTerm := vec.Layout{Shape: r.In[0].Shape(), Rows: r.kept, Columns: r.reduced}, vec.PerRow(t), vec.Dense(t)
	if r.columnReduce {
		layout.Rows, layout.Columns, perOutput, perTerm = r.reduced, r.kept, perTerm, perOutput
	}
	vec.SetPrefetch(in)
	skips := r.SkipNaN && r.argReduce
	r.reduce = vec.NewLoopNest(r.rewritten(func(term expr.Value) expr.Value {
		if skips {
			return term.Apply(expr.Equal, term).Select(term, term.Const(vec.Identity(r.By)))
		}
		return term
	}), t, layout, in, []vec.Operand{{Access: perOutput.Reducing(r.By)}})
	if r.argReduce {
		r.countdown = countdown[T]()
		find := func(matches func(term, extreme expr.Value) expr.Value) *vec.LoopNest {
			return vec.NewLoopNest(r.rewritten(func(term expr.Value) expr.Value {
				b := term.Builder()
				return matches(term, b.Input(len(in))).Select(b.Input(len(in)+1), b.Const(0))
			}), t, layout, append(r.prefetchingNextChunk(in), vec.Operand{Access: perOutput}, vec.Operand{Access: perTerm}), []vec.Operand{{Access: perOutput.Reducing(ir.Max)}})
		}
		r.find = find(func(term, extreme expr.Value) expr.Value { return term.Apply(expr.Equal, extreme) })
		r.findNaN = find(func(term, _ expr.Value) expr.Value { return term.Apply(expr.NotEqual, term) })
	}
	store := func(p expr.Program, from ir.DType, to *ir.Tensor) *vec.LoopNest {
		return vec.NewLoopNest(p, from, vec.Layout{Shape: to.Shape(), Columns: r.kept}, []vec.Operand{{Access: vec.Dense(from)}}, []vec.Operand{{Tensor: to}})
	}
	if r.Finish.Empty() {
		r.Finish = expr.Copy()
	}
	if r.finish = store(r.Finish, t, &r.Out); r.Indices.Present() {
		r.storeIndices = store(expr.Copy(), ir.F64, &r.Indices)
	}
}

// prefetchingNextChunk keeps memory busy during the second pass over a chunk, if the next chunk follows it in memory.
func (r *reduction[T]) prefetchingNextChunk(in []vec.Operand) []vec.Operand {
	in = slices.Clone(in)
	follows := r.blocks.Size == 1 || r.chunk >= r.splits.Total
	if r.columnReduce {
		follows = r.blocks.Count() == 1
	}
	for i, operand := range in {
		if in[i].PrefetchDistance = 0; operand.PrefetchDistance != 0 && follows {
			in[i].PrefetchDistance = r.blocks.Size * min(r.chunk, r.splits.Total) * operand.Tensor.Type.Size()
		}
	}
	return in
}

var countdown32, countdown64 = sync.OnceValue(newCountdown[float32]), sync.OnceValue(newCountdown[float64])

// countdown returns maxChunk − i for each position i in a chunk, so that a max reduction finds the first match.
func countdown[T vec.Float]() []T {
	if numbers, ok := any(countdown32()).([]T); ok {
		return numbers
	}
	numbers, _ := any(countdown64()).([]T)
	return numbers
}

func newCountdown[T vec.Float]() []T {
	numbers := make([]T, maxChunk)
	for i := range numbers {
		numbers[i] = T(maxChunk - i)
	}
	return numbers
}

// results is the partial results of some outputs, and the positions of their extremes.
type results[T vec.Float] struct {
	values    []T
	positions []float64
}

// inWorkspace returns one split's partial results for a block of outputs.
func (r *reduction[T]) inWorkspace(f *backend.Frame, block, split int) results[T] {
	first, count := r.blocks.Chunk(block)
	all := r.splits.Count() * r.blocks.Total
	first += split * r.blocks.Total
	return results[T]{
		values:    unsafe.Slice((*T)(unsafe.Add(f.Workspace, 8*all)), all)[first:][:count],
		positions: unsafe.Slice((*float64)(f.Workspace), all)[first:][:count],
	}
}

func (r *reduction[T]) reduceSplit(f *backend.Frame, w *workers.Worker, i int) {
	block, split := i%r.blocks.Count(), i/r.blocks.Count()
	first, count := r.blocks.Chunk(block)
	scratch := vec.Scratch[float64](w, 5*vec.Padded(count))
	take := func() []T { return unsafe.Slice((*T)(unsafe.Pointer(&vec.Take(&scratch, count)[0])), count) }
	total, next, found := results[T]{take(), vec.Take(&scratch, count)}, results[T]{take(), vec.Take(&scratch, count)}, take()
	if r.splits.Count() > 1 {
		total = r.inWorkspace(f, block, split)
	}
	start, terms := r.splits.Chunk(split)
	r.reduceChunk(f, total, found, first, start, min(terms, r.chunk))
	for done := r.chunk; done < terms; done += r.chunk {
		r.reduceChunk(f, next, found, first, start+done, min(terms-done, r.chunk))
		r.merge(total, next)
	}
	if r.splits.Count() <= 1 {
		r.store(f, total, first)
	}
}

func (r *reduction[T]) reduceChunk(f *backend.Frame, into results[T], found []T, first, start, terms int) {
	b, perOutput := vec.Block{Row: first, Column: start, Rows: len(found), Columns: terms}, 1
	if r.columnReduce {
		b, perOutput = vec.Block{Row: start, Column: first, Rows: terms, Columns: len(found)}, 0
	}
	if r.lines != nil {
		r.lines.Reduce(unsafe.Pointer(&into.values[0]), f.Pointer(&r.In[0]), lines.Span{Line: first, Lines: len(found), Term: start, Terms: terms})
	} else {
		vec.Fill(into.values, T(vec.Identity(r.By)))
		r.reduce.Run(f, b, r.Scalars, vec.RowsOf(into.values, perOutput))
	}
	if !r.argReduce {
		return
	}
	if r.lines != nil && r.lines.Abreast > 1 && r.row >= minSearchedLine {
		for i, extreme := range into.values {
			into.positions[i] = float64(lines.Find(r.lines, f.Pointer(&r.In[0]), first+i, start, extreme))
		}
		return
	}
	clear(found)
	locals := [...]vec.Rows{vec.RowsOf(into.values, perOutput), vec.RowsOf(r.countdown, 1-perOutput), vec.RowsOf(found, perOutput)}
	r.find.Run(f, b, r.Scalars, locals[:]...)
	if !r.SkipNaN && slices.Contains(found, 0) {
		r.findNaN.Run(f, b, r.Scalars, locals[:]...)
	}
	for i, number := range found {
		if number == 0 { // there are no terms, or only NaNs to skip
			if number = maxChunk; terms > 0 {
				into.values[i] = T(math.NaN())
			}
		}
		into.positions[i] = float64(start + maxChunk - int(number))
	}
}

// merge combines into total the partial results of later terms.
func (r *reduction[T]) merge(total, later results[T]) {
	if !r.argReduce {
		op := [...]expr.Op{ir.Sum: expr.Add, ir.Product: expr.Mul, ir.Min: expr.Min, ir.Max: expr.Max}[r.By]
		vec.Apply(op, total.values, total.values, later.values)
		return
	}
	for i, v := range later.values {
		best := total.values[i]
		wins := r.By == ir.Max && v > best || r.By == ir.Min && v < best
		if isNaN := math.IsNaN(float64(v)); isNaN != math.IsNaN(float64(best)) {
			wins = isNaN != r.SkipNaN
		}
		if wins {
			total.values[i], total.positions[i] = v, later.positions[i]
		}
	}
}

func (r *reduction[T]) mergeSplits(f *backend.Frame, _ *workers.Worker, block int) {
	total := r.inWorkspace(f, block, 0)
	for split := 1; split < r.splits.Count(); split++ {
		r.merge(total, r.inWorkspace(f, block, split))
	}
	r.store(f, total, block*r.blocks.Size)
}

func (r *reduction[T]) store(f *backend.Frame, total results[T], first int) {
	b := vec.Block{Column: first, Rows: 1, Columns: len(total.values)}
	r.finish.Run(f, b, r.Scalars, vec.RowsOf(total.values, 0))
	if r.storeIndices != nil {
		r.storeIndices.Run(f, b, nil, vec.RowsOf(total.positions, 0))
	}
}
