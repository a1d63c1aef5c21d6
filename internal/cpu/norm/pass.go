package norm

import (
	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/vec"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
)

// vector names a list of numbers in a task's memory.
type vector int

// Those up to cellVectors have a number for each cell of the group.
const (
	// The coefficients are all that applying the statistics needs.
	coefficient0 vector = iota
	coefficient1
	coefficient2
	coefficient3
	firstSum
	secondSum
	given0
	given1
	given2
	cellVectors

	firstByTerm  // a number for each term
	secondByTerm // likewise
	byElement    // a number for each element of the group

	coefficients = int(coefficient3 + 1)
)

// memory is a task's vectors, as they serve one group.
type memory[T vec.Float] struct {
	span
	cellData []T
	stride   int
	byTerm   [2][]T
	elements []T
}

func (m *memory[T]) vector(v vector) []T { return m.cellData[int(v)*m.stride:][:m.cells] }

// pass is a program over the elements of a span, or over its cells.
type pass[T vec.Float] struct {
	g      *geometry
	layout vec.Layout
	shape  ir.Desc
	byCell bool
	// ahead says that what is being added to the pass concerns the next group.
	ahead   bool
	b       expr.Builder
	in, out []vec.Port
	// reads and writes are the vectors of the local ports.
	reads, writes []local
	results       []expr.Value
	scalars       []ir.Scalar
	grid          *vec.Grid
}

// local is a vector of this group or of the next.
type local struct {
	vector
	ahead bool
}

func newPass[T vec.Float](g *geometry) *pass[T] { return &pass[T]{g: g, layout: g.layout, shape: g.x} }

// newCellPass starts a pass over one row, whose columns count through axes.
func newCellPass[T vec.Float](g *geometry, axes []int) *pass[T] {
	return &pass[T]{g: g, layout: vec.Layout{Shape: g.x.Shape(), Columns: axes}, shape: g.x, byCell: true}
}

func (p *pass[T]) input(port vec.Port) expr.Value {
	p.in = append(p.in, port)
	return p.b.Input(len(p.in) - 1)
}

// tensor reads t, which repeats along its dimensions of 1.
func (p *pass[T]) tensor(t ir.Tensor) expr.Value {
	if t = t.Over(p.shape); p.ahead {
		t.Offset += p.g.groupStride(&t)
	}
	return p.input(vec.Port{Tensor: &t})
}

func (p *pass[T]) tensorOr(t ir.Tensor, absent float64) expr.Value {
	if !t.Present() {
		return p.b.Const(absent)
	}
	return p.tensor(t)
}

// sum reads x + addend.
func (p *pass[T]) sum(x, addend ir.Tensor) expr.Value {
	if addend.Present() {
		return p.tensor(x).Add(p.tensor(addend))
	}
	return p.tensor(x)
}

func (p *pass[T]) scalar(s ir.Scalar) expr.Value {
	p.scalars = append(p.scalars, s)
	return p.b.Scalar(len(p.scalars) - 1)
}

// runsDown reports whether v has a number for each row of the grid, and none for each column.
func (p *pass[T]) runsDown(v vector) bool {
	return !p.byCell && v != byElement && (v < cellVectors) != p.g.across
}

func (p *pass[T]) access(v vector) vec.Access {
	if p.runsDown(v) {
		return vec.PerRow(vec.TypeOf[T]())
	}
	return vec.Dense(vec.TypeOf[T]())
}

func (p *pass[T]) vector(v vector) expr.Value {
	p.reads = append(p.reads, local{v, p.ahead})
	return p.input(vec.Port{Access: p.access(v)})
}

func (p *pass[T]) output(port vec.Port, value expr.Value) {
	p.out, p.results = append(p.out, port), append(p.results, value)
}

func (p *pass[T]) set(v vector, value expr.Value) {
	p.writes = append(p.writes, local{v, p.ahead})
	access := p.access(v)
	access.Private = v != byElement // which the next group takes over in place
	p.output(vec.Port{Access: access}, value)
}

func (p *pass[T]) fold(v vector, by ir.Reducer, value expr.Value) {
	p.writes = append(p.writes, local{v, p.ahead})
	p.output(vec.Port{Access: p.access(v).Folding(by)}, value)
}

// store writes t, unless it is absent.
func (p *pass[T]) store(t ir.Tensor, value expr.Value) {
	if t.Present() {
		p.output(vec.Port{Tensor: new(t.Over(p.shape))}, value)
	}
}

// stream writes the operation's large output.
func (p *pass[T]) stream(op ir.Op, t *ir.Tensor, value expr.Value) {
	p.output(vec.Port{Tensor: t, Access: vec.Access{Private: true, Stream: vec.Streams(op, t)}}, value)
}

func (p *pass[T]) compile() *pass[T] {
	if len(p.out) > 0 {
		p.grid = vec.NewGrid(p.b.Program(p.results...), vec.TypeOf[T](), p.layout, p.in, p.out)
	}
	return p
}

// run does the pass on m's span. One that has no outputs does nothing.
func (p *pass[T]) run(f *backend.Frame, m *memory[T]) { p.runBoth(f, m, m) }

func (p *pass[T]) runBoth(f *backend.Frame, this, next *memory[T]) {
	if p.grid == nil {
		return
	}
	b := vec.Block{Column: this.cell, Rows: 1, Columns: this.cells}
	if !p.byCell {
		b = p.g.block(this.span)
	}
	var room [vec.MaxPorts]vec.Rows
	locals := room[:0]
	for _, list := range [...][]local{p.reads, p.writes} {
		for _, l := range list {
			m, v, stride := this, l.vector, 0
			if l.ahead {
				m = next
			}
			if p.runsDown(v) {
				stride = 1
			}
			switch {
			case v == byElement:
				locals = append(locals, vec.RowsOf(m.elements, vec.Padded(b.Columns)))
			case v >= firstByTerm:
				locals = append(locals, vec.RowsOf(m.byTerm[v-firstByTerm][m.term:], stride))
			default:
				locals = append(locals, vec.RowsOf(m.vector(v), stride))
			}
		}
	}
	p.grid.Run(f, b, p.scalars, locals...)
}
