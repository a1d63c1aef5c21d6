package norm

import (
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/vec"
	"github.com/tenslet/tenslet/internal/cpu/workers"
	"github.com/tenslet/tenslet/internal/ir"
)

// summary is what is known of a cell's terms: two numbers, whose meaning is the method's.
type summary struct{ first, second float64 }

// method is one operation's arithmetic. It takes memory by value, which keeps that off the heap.
type method[T vec.Float] interface {
	// load readies a group for gather and finish.
	load(f *backend.Frame, m memory[T])
	// gather summarises a chunk of each cell's terms.
	gather(f *backend.Frame, m memory[T], into []summary)
	// merge joins the summaries of so many terms and so many later ones.
	merge(total summary, terms int, later summary, laterTerms int) summary
	// finish sets the coefficients, and writes whatever small outputs there are.
	finish(f *backend.Frame, m memory[T], totals []summary)
	apply(f *backend.Frame, m memory[T])
}

// sweep takes a method through every group. No split depends on the number of threads, so neither do the bits.
type sweep[T vec.Float] struct {
	*geometry
	method method[T]
	tasks  vec.Split // of the groups, when there is one part
	// keeps asks for a byElement vector, and termSums for a task's own two vectors
	// by term, at the start of the workspace. The method has reserved bytes there in all.
	keeps, termSums bool
	reserved        int
}

func newSweep[T vec.Float](g *geometry) sweep[T] {
	perTask := max(vec.TaskElements/(g.groups.Size*g.terms), g.groupCount()/enoughTasks)
	return sweep[T]{geometry: g, tasks: vec.Evenly(g.groupCount(), perTask, 1)}
}

// choice returns the choice whose kernel runs the method that build returns, and then after, unless it is nil.
func (s sweep[T]) choice(pool *workers.Pool, op ir.Op, build func() (m method[T], after func(*backend.Frame))) backend.Choice {
	s.reserved = backend.AlignUp(s.reserved)
	workspace := s.reserved
	if s.parts.Count() > 1 {
		workspace += s.cells() * (s.parts.Count()*int(unsafe.Sizeof(summary{})) + coefficients*vec.TypeOf[T]().Size())
	}
	return backend.Choice{Seconds: vec.Seconds(op), Workspace: workspace, Build: func() (backend.Kernel, error) {
		s := s
		var after func(*backend.Frame)
		s.method, after = build()
		whole, gather, finish, apply := s.wholeGroups, s.gatherPart, s.finishParts, s.applyPart
		return backend.Kernel{Launch: func(f *backend.Frame) error {
			if s.parts.Count() == 1 {
				pool.Run(f, s.tasks.Count(), whole)
			} else {
				pool.Run(f, s.groupCount()*s.parts.Count(), gather)
				pool.Run(f, s.groupCount(), finish)
				pool.Run(f, s.groupCount()*s.parts.Count(), apply)
			}
			if after != nil {
				after(f)
			}
			return nil
		}}, nil
	}}
}

// scratch returns a task's memory, and room for two summaries of each cell.
func (s *sweep[T]) scratch(w *workers.Worker) (m memory[T], totals, later []summary) {
	m.stride = vec.Padded(s.groups.Size)
	perSummary, elements := int(unsafe.Sizeof(summary{}))/vec.TypeOf[T]().Size(), 0
	if s.keeps {
		b := s.block(s.group(0))
		elements = b.Rows * vec.Padded(b.Columns)
	}
	all := vec.Scratch[T](w, m.stride*(int(cellVectors)+2*perSummary)+elements)
	summaries := unsafe.Slice((*summary)(unsafe.Pointer(&vec.Take(&all, 2*m.stride*perSummary)[0])), 2*m.stride)
	m.cellData, m.elements = vec.Take(&all, int(cellVectors)*m.stride), all
	return m, summaries[:m.stride], summaries[m.stride:]
}

func (s *sweep[T]) wholeGroups(f *backend.Frame, w *workers.Worker, task int) {
	m, totals, later := s.scratch(w)
	if s.termSums {
		sums := unsafe.Slice((*T)(f.Workspace), 2*s.terms*s.tasks.Count())[2*s.terms*task:][:2*s.terms]
		clear(sums)
		m.byTerm = [2][]T{sums[:s.terms], sums[s.terms:]}
	}
	first, count := s.tasks.Piece(task)
	for i := range count {
		m.span = s.group(first + i)
		s.gatherSpan(f, m, totals[:m.cells], later[:m.cells])
		s.method.finish(f, m, totals[:m.cells])
		s.method.apply(f, m)
	}
	vec.Fence()
}

func (s *sweep[T]) gatherSpan(f *backend.Frame, m memory[T], totals, later []summary) {
	s.method.load(f, m)
	start, chunks := m.term, vec.Split{Total: m.terms, Size: s.chunk}
	m.terms = min(m.terms, s.chunk)
	s.method.gather(f, m, totals)
	for i := 1; i < chunks.Count(); i++ {
		done, terms := chunks.Piece(i)
		m.term, m.terms = start+done, terms
		s.method.gather(f, m, later)
		s.mergeAll(totals, done, later, terms)
	}
}

func (s *sweep[T]) mergeAll(totals []summary, terms int, later []summary, laterTerms int) {
	for i := range totals {
		totals[i] = s.method.merge(totals[i], terms, later[i], laterTerms)
	}
}

// summaries is a group's for one part, in the workspace.
func (s *sweep[T]) summaries(f *backend.Frame, group span, part int) []summary {
	all := unsafe.Slice((*summary)(unsafe.Add(f.Workspace, s.reserved)), s.parts.Count()*s.cells())
	return all[part*s.cells()+group.cell:][:group.cells]
}

// coefficient is one of a group's, in the workspace.
func (s *sweep[T]) coefficient(f *backend.Frame, group span, i int) []T {
	start := unsafe.Add(f.Workspace, s.reserved+s.parts.Count()*s.cells()*int(unsafe.Sizeof(summary{})))
	return unsafe.Slice((*T)(start), coefficients*s.cells())[i*s.cells()+group.cell:][:group.cells]
}

func (s *sweep[T]) part(task int) span {
	group := s.group(task / s.parts.Count())
	group.term, group.terms = s.parts.Piece(task % s.parts.Count())
	return group
}

func (s *sweep[T]) gatherPart(f *backend.Frame, w *workers.Worker, task int) {
	m, _, later := s.scratch(w)
	m.span = s.part(task)
	s.gatherSpan(f, m, s.summaries(f, m.span, task%s.parts.Count()), later[:m.cells])
}

func (s *sweep[T]) finishParts(f *backend.Frame, w *workers.Worker, group int) {
	m, _, _ := s.scratch(w)
	m.span = s.group(group)
	totals := s.summaries(f, m.span, 0)
	for part := 1; part < s.parts.Count(); part++ {
		done, terms := s.parts.Piece(part)
		s.mergeAll(totals, done, s.summaries(f, m.span, part), terms)
	}
	s.method.load(f, m)
	s.method.finish(f, m, totals)
	for i := range coefficients {
		copy(s.coefficient(f, m.span, i), m.vector(vector(i)))
	}
}

// applyPart goes backwards, since what was read last is likeliest to be in a cache.
func (s *sweep[T]) applyPart(f *backend.Frame, w *workers.Worker, task int) {
	m, _, _ := s.scratch(w)
	m.span = s.part(s.groupCount()*s.parts.Count() - 1 - task)
	for i := range coefficients {
		copy(m.vector(vector(i)), s.coefficient(f, m.span, i))
	}
	s.method.apply(f, m)
	vec.Fence()
}

// sums is the part of a method whose summaries are two plain sums.
type sums[T vec.Float] struct{ sum *pass[T] }

func (s sums[T]) gather(f *backend.Frame, m memory[T], into []summary) {
	first, second := m.vector(firstSum), m.vector(secondSum)
	clear(first)
	clear(second)
	s.sum.run(f, &m)
	for i := range into {
		into[i] = summary{float64(first[i]), float64(second[i])}
	}
}

func (sums[T]) merge(total summary, _ int, later summary, _ int) summary {
	return summary{total.first + later.first, total.second + later.second}
}

// share gives each cell the summary of its whole fan.
func share[T vec.Float](m method[T], cells []summary, g *geometry) {
	for ; g.fan > 1 && len(cells) > 0; cells = cells[g.fan:] {
		vec.Fill(cells[:g.fan], pooled(m, cells[:g.fan], g.terms))
	}
}

// pooled merges the summaries of the cells that share a statistic.
func pooled[T vec.Float](m method[T], cells []summary, terms int) summary {
	total := cells[0]
	for i, cell := range cells[1:] {
		total = m.merge(total, (i+1)*terms, cell, terms)
	}
	return total
}
