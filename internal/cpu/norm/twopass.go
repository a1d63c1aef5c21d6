package norm

import (
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/vec"
	"github.com/tenslet/tenslet/internal/cpu/workers"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
)

// partial is a row's statistics over some of its terms: two numbers, whose meaning is the method's.
type partial struct{ first, second float64 }

// method is one operation's arithmetic. It takes memory by value, which keeps that off the heap.
type method[T vec.Float] interface {
	// Load reads a block's per-row inputs, before the reduction and Finish.
	Load(f *backend.Frame, m memory[T])
	// EmitReduce adds to a pass the reduction of a chunk of each row. Begin
	// initialises its accumulators, and End converts them to partials.
	EmitReduce(p *pass[T])
	Begin(f *backend.Frame, m memory[T])
	End(m memory[T], into []partial)
	// Merge combines two partial statistics, given their counts.
	Merge(totals []partial, terms int, later []partial, laterTerms int)
	// Finish sets the coefficients, and writes whatever small outputs there are.
	Finish(f *backend.Frame, m memory[T], totals []partial)
	// EmitFinish adds to a pass over the rows what End and Finish do, for rows that are one chunk and one statistic. It reports whether it can.
	EmitFinish(p *pass[T]) bool
	// EmitOutput adds to a pass the code that applies the coefficients.
	EmitOutput(p *pass[T])
}

// twoPass runs a method's reduction and output passes over every
// block. No size depends on the thread count, so neither do the bits.
type twoPass[T vec.Float] struct {
	*geometry
	method method[T]
	tasks  vec.Split // of the blocks, when there is one split
	// pipelined, if not nil, fuses one block's output pass with the next one's reduction, so that loads and stores overlap.
	reduction, output, pipelined *pass[T]
	// finish, if not nil, replaces End and Finish, whose scalar code would take longer than short rows.
	finish *pass[T]
	// beginReadsAll says that Begin reads the whole chunk, which must then be prefetched a block earlier.
	beginReadsAll bool
	// caches asks for the byElement vector, and termSums for each task's two byPosition
	// vectors, at the start of the workspace. The method has reserved bytes there in all.
	caches, termSums bool
	reserved         int
}

func newTwoPass[T vec.Float](g *geometry) twoPass[T] {
	// A task's first reduction and last output are not pipelined, so it takes several blocks if there are plenty.
	perTask := max(vec.TaskElements/(g.blocks.Size*g.terms), g.blockCount()/enoughTasks, min(g.blockCount()/32, 8))
	return twoPass[T]{geometry: g, tasks: vec.SplitEvenly(g.blockCount(), perTask, 1)}
}

// choice returns the choice whose kernel runs the method that build returns, and then the loop after.
func (s twoPass[T]) choice(pool *workers.Pool, op ir.Op, build func() (m method[T], after workers.Loop)) backend.Choice {
	s.stage(op)
	s.reserved = backend.AlignUp(s.reserved)
	workspace := s.reserved
	if s.splits.Count() > 1 {
		workspace += s.rows() * (s.splits.Count()*int(unsafe.Sizeof(partial{})) + coefficients*vec.TypeOf[T]().Size())
	}
	return backend.Choice{Seconds: vec.Seconds(op), Workspace: workspace, Build: func() (backend.Kernel, error) {
		s := s
		var after workers.Loop
		s.method, after = build()
		s.compile()
		if s.splits.Count() == 1 {
			return pool.Kernel(workers.For(s.tasks.Count(), s.wholeBlocks), after), nil
		}
		splits := s.blockCount() * s.splits.Count()
		return pool.Kernel(workers.For(splits, s.reduceSplit), workers.For(s.blockCount(), s.mergeSplits), workers.For(splits, s.applySplit), after), nil
	}}
}

func (s *twoPass[T]) compile() {
	s.reduction, s.output = newPass[T](s.geometry), newPass[T](s.geometry)
	s.method.EmitReduce(s.reduction)
	s.method.EmitOutput(s.output)
	even := len(vec.CoalesceAxes(expr.Program{}, s.x.Shape(), s.slabAxes(), s.reduction.in)) == 1
	operands := len(s.reduction.in) + len(s.reduction.out) + len(s.output.in) + len(s.output.out)
	if even && s.abreast == 0 && s.splits.Count() == 1 && s.tasks.Size > 1 && s.blocks.Count() > 1 && operands <= vec.MaxOperands {
		s.pipelined = newPass[T](s.geometry)
		s.method.EmitOutput(s.pipelined)
		s.pipelined.next = true
		s.method.EmitReduce(s.pipelined)
		s.prefetchForReduce(s.pipelined.in[len(s.output.in):])
		s.pipelined.compile()
	}
	if s.abreast > 0 {
		s.reduction.prefetchNext()
		if finish := newRowPass[T](s.geometry, s.rowAxes); s.method.EmitFinish(finish) {
			s.finish = finish.compile()
		}
	} else {
		vec.SetPrefetch(s.reduction.in)
		vec.SetPrefetch(s.output.in)
	}
	s.reduction.compile()
	s.output.compile()
}

func (s *twoPass[T]) prefetchForReduce(operands []vec.Operand) {
	vec.SetPrefetch(operands)
	for i, operand := range operands {
		if operand.PrefetchDistance != 0 && (s.beginReadsAll || s.columnReduce) {
			operands[i].PrefetchDistance = min(s.blockStride(operand.Tensor)*operand.Tensor.Type.Size(), 1<<30)
		}
	}
}

// scratch returns a task's memory, with the row vectors of two blocks, and two partials for each row.
func (s *twoPass[T]) scratch(w *workers.Worker) (m memory[T], totals, later []partial) {
	m.stride = vec.Padded(s.blocks.Size)
	perPartial, elements := int(unsafe.Sizeof(partial{}))/vec.TypeOf[T]().Size(), 0
	if s.caches {
		b := s.nestBlock(s.blockSpan(0))
		elements = b.Rows * vec.Padded(b.Columns)
	}
	transposeBuffers := len(s.staged) * s.transposeElements()
	all := vec.Scratch[T](w, m.stride*(2*int(rowVectors)+2*perPartial)+elements+transposeBuffers)
	m.transposeBuffers = vec.Take(&all, transposeBuffers)
	partials := unsafe.Slice((*partial)(unsafe.Pointer(&vec.Take(&all, 2*m.stride*perPartial)[0])), 2*m.stride)
	m.rowData, m.elements = vec.Take(&all, 2*int(rowVectors)*m.stride), all
	return m, partials[:m.stride], partials[m.stride:]
}

func (s *twoPass[T]) wholeBlocks(f *backend.Frame, w *workers.Worker, task int) {
	m, totals, later := s.scratch(w)
	if s.termSums {
		sums := unsafe.Slice((*T)(f.Workspace), 2*s.terms*s.tasks.Count())[2*s.terms*task:][:2*s.terms]
		clear(sums)
		m.byPosition = [2][]T{sums[:s.terms], sums[s.terms:]}
	}
	first, count := s.tasks.Chunk(task)
	previous := m
	previous.rowData = m.rowData[int(rowVectors)*m.stride:]
	for i := range count {
		m.span = s.blockSpan(first + i)
		var pending *memory[T]
		switch {
		case i > 0 && s.pipelined != nil && m.rows == previous.rows && m.row%s.slabRows > 0:
			pending = &previous
		case i > 0:
			s.write(f, &previous)
		}
		m.transpose(f, s.geometry, false)
		s.reduceSpan(f, m, pending, totals[:m.rows], later[:m.rows])
		if s.finish != nil {
			s.finish.run(f, &m)
		} else {
			s.method.Finish(f, m, totals[:m.rows])
		}
		m, previous = previous, m
	}
	s.write(f, &previous)
	vec.Fence()
}

func (s *twoPass[T]) write(f *backend.Frame, m *memory[T]) {
	s.output.run(f, m)
	m.transpose(f, s.geometry, true)
}

// reduceSpan reduces m's span, and writes the previous block's output if that is pending.
func (s *twoPass[T]) reduceSpan(f *backend.Frame, m memory[T], pending *memory[T], totals, later []partial) {
	s.method.Load(f, m)
	start, chunks := m.term, vec.Split{Total: m.terms, Size: s.chunk}
	for i := range chunks.Count() {
		done, terms := chunks.Chunk(i)
		m.term, m.terms = start+done, terms
		if s.method.Begin(f, m); pending == nil {
			s.reduction.run(f, &m)
		} else {
			pending.term, pending.terms = m.term, m.terms
			s.pipelined.runPipelined(f, pending, &m)
		}
		switch {
		case s.finish != nil:
		case i == 0:
			s.method.End(m, totals)
		default:
			s.method.End(m, later)
			s.method.Merge(totals, done, later, terms)
		}
	}
}

// partials is a block's partial statistics for one split, in the workspace.
func (s *twoPass[T]) partials(f *backend.Frame, block span, split int) []partial {
	all := unsafe.Slice((*partial)(unsafe.Add(f.Workspace, s.reserved)), s.splits.Count()*s.rows())
	return all[split*s.rows()+block.row:][:block.rows]
}

// coefficient is a block's ith coefficient vector, in the workspace.
func (s *twoPass[T]) coefficient(f *backend.Frame, block span, i int) []T {
	start := unsafe.Add(f.Workspace, s.reserved+s.splits.Count()*s.rows()*int(unsafe.Sizeof(partial{})))
	return unsafe.Slice((*T)(start), coefficients*s.rows())[i*s.rows()+block.row:][:block.rows]
}

func (s *twoPass[T]) splitSpan(task int) span {
	block := s.blockSpan(task / s.splits.Count())
	block.term, block.terms = s.splits.Chunk(task % s.splits.Count())
	return block
}

func (s *twoPass[T]) reduceSplit(f *backend.Frame, w *workers.Worker, task int) {
	m, _, later := s.scratch(w)
	m.span = s.splitSpan(task)
	s.reduceSpan(f, m, nil, s.partials(f, m.span, task%s.splits.Count()), later[:m.rows])
}

func (s *twoPass[T]) mergeSplits(f *backend.Frame, w *workers.Worker, block int) {
	m, _, _ := s.scratch(w)
	m.span = s.blockSpan(block)
	totals := s.partials(f, m.span, 0)
	for split := 1; split < s.splits.Count(); split++ {
		done, terms := s.splits.Chunk(split)
		s.method.Merge(totals, done, s.partials(f, m.span, split), terms)
	}
	s.method.Load(f, m)
	s.method.Finish(f, m, totals)
	for i := range coefficients {
		copy(s.coefficient(f, m.span, i), m.vector(vector(i)))
	}
}

// applySplit goes backwards, since what was read last is likeliest to be in a cache.
func (s *twoPass[T]) applySplit(f *backend.Frame, w *workers.Worker, task int) {
	m, _, _ := s.scratch(w)
	m.span = s.splitSpan(s.blockCount()*s.splits.Count() - 1 - task)
	for i := range coefficients {
		copy(m.vector(vector(i)), s.coefficient(f, m.span, i))
	}
	s.output.run(f, &m)
	vec.Fence()
}

// sums implements the part of a method whose partials are two sums.
type sums[T vec.Float] struct{}

func (sums[T]) Begin(_ *backend.Frame, m memory[T]) {
	clear(m.vector(firstSum))
	clear(m.vector(secondSum))
}

func (sums[T]) End(m memory[T], into []partial) {
	first, second := m.vector(firstSum), m.vector(secondSum)
	for i := range into {
		into[i] = partial{float64(first[i]), float64(second[i])}
	}
}

func (sums[T]) Merge(totals []partial, _ int, later []partial, _ int) {
	for i, total := range totals {
		totals[i] = partial{total.first + later[i].first, total.second + later[i].second}
	}
}

// broadcastMerged gives each row the merged partial of all the rows that share its statistic.
func broadcastMerged[T vec.Float](m method[T], rows []partial, g *geometry) {
	for ; g.rowsPerStat > 1 && len(rows) > 0; rows = rows[g.rowsPerStat:] {
		vec.Fill(rows[:g.rowsPerStat], mergeRows(m, rows[:g.rowsPerStat], g.terms))
	}
}

// mergeRows merges the partials of rows that share a statistic, into the first.
func mergeRows[T vec.Float](m method[T], rows []partial, terms int) partial {
	for i := 1; i < len(rows); i++ {
		m.Merge(rows[:1], i*terms, rows[i:], terms)
	}
	return rows[0]
}
