package norm

import (
	"slices"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/vec"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
)

// vector names an array in a task's scratch memory.
type vector int

// Those before rowVectors have one element for each row of the block.
const (
	// The coefficients are all that applying the statistics needs.
	coefficient0 vector = iota
	coefficient1
	coefficient2
	coefficient3
	firstSum
	secondSum
	rowInput0
	rowInput1
	rowVectors

	firstByPosition  // one element for each position in a row
	secondByPosition // likewise
	byElement        // as large as the block
	firstTransposed  // a tensor's block, transposed; one for each such tensor

	coefficients = int(coefficient3 + 1)
)

// memory is a task's vectors for one block.
type memory[T vec.Float] struct {
	span
	rowData                    []T
	stride                     int
	byPosition                 [2][]T
	elements, transposeBuffers []T
}

func (m *memory[T]) vector(v vector) []T { return m.rowData[int(v)*m.stride:][:m.rows] }

// pass is a vector program over the elements of a span, or over its rows.
type pass[T vec.Float] struct {
	g      *geometry
	layout vec.Layout
	shape  ir.Desc
	byRow  bool
	// next says that the operands now being added belong to the next block.
	next    bool
	b       expr.Builder
	in, out []vec.Operand
	// reads and writes are the operands that are in scratch memory.
	reads, writes []local
	results       []expr.Value
	scalars       []ir.Scalar
	nest          *vec.LoopNest
}

// local is a vector of this block or of the next.
type local struct {
	vector
	next bool
	// prefetched, if not nil, makes it instead a tensor's next block, which is only prefetched.
	prefetched *ir.Tensor
}

func newPass[T vec.Float](g *geometry) *pass[T] { return &pass[T]{g: g, layout: g.layout, shape: g.x} }

// newRowPass starts a pass with one element for each index of axes.
func newRowPass[T vec.Float](g *geometry, axes []int) *pass[T] {
	return &pass[T]{g: g, layout: vec.Layout{Shape: g.x.Shape(), Columns: axes}, shape: g.x, byRow: true}
}

func (p *pass[T]) input(operand vec.Operand) expr.Value {
	p.in = append(p.in, operand)
	return p.b.Input(len(p.in) - 1)
}

// tensor reads t, broadcast along its dimensions of 1.
func (p *pass[T]) tensor(t ir.Tensor) expr.Value {
	if t = t.BroadcastLike(p.shape); p.next {
		t.Offset += p.g.blockStride(&t)
	}
	return p.input(p.operand(&t, vec.Access{}, false))
}

// operand is t's transposed copy, if it can have one.
func (p *pass[T]) operand(t *ir.Tensor, access vec.Access, written bool) vec.Operand {
	i := p.g.stagedIndex(t, written)
	if i < 0 || p.byRow {
		return vec.Operand{Tensor: t, Access: access}
	}
	if staged := (local{vector: firstTransposed + vector(i)}); written {
		p.writes = append(p.writes, staged)
	} else {
		p.reads = append(p.reads, staged)
	}
	return vec.Operand{Access: vec.Access{Type: t.Type, Step: 1, NoAlias: written}}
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

// isBroadcast reports whether v is constant along the vector lanes.
func (p *pass[T]) isBroadcast(v vector) bool {
	return !p.byRow && v != byElement && (v < rowVectors) != p.g.columnReduce
}

func (p *pass[T]) access(v vector) vec.Access {
	if p.isBroadcast(v) {
		return vec.PerRow(vec.TypeOf[T]())
	}
	return vec.Dense(vec.TypeOf[T]())
}

func (p *pass[T]) vector(v vector) expr.Value {
	p.reads = append(p.reads, local{vector: v, next: p.next})
	return p.input(vec.Operand{Access: p.access(v)})
}

func (p *pass[T]) output(operand vec.Operand, value expr.Value) {
	p.out, p.results = append(p.out, operand), append(p.results, value)
}

func (p *pass[T]) set(v vector, value expr.Value) {
	p.writes = append(p.writes, local{vector: v, next: p.next})
	access := p.access(v)
	access.NoAlias = v != byElement && !slices.Contains(p.reads, local{vector: v}) // the next block overwrites that one in place
	p.output(vec.Operand{Access: access}, value)
}

func (p *pass[T]) reduce(v vector, by ir.Reducer, value expr.Value) {
	p.writes = append(p.writes, local{vector: v, next: p.next})
	p.output(vec.Operand{Access: p.access(v).Reducing(by)}, value)
}

// store writes t, unless it is absent.
func (p *pass[T]) store(t ir.Tensor, value expr.Value) {
	if t.Present() {
		p.output(vec.Operand{Tensor: new(t.BroadcastLike(p.shape))}, value)
	}
}

// stream writes the operation's large output, with non-temporal stores if that pays.
func (p *pass[T]) stream(op ir.Op, t *ir.Tensor, value expr.Value) {
	p.output(p.operand(t, vec.Access{NoAlias: true, Stream: vec.ShouldStream(op, t)}, true), value)
}

// prefetchNext prefetches the next block of the staged inputs, so that their transposes do not stall.
func (p *pass[T]) prefetchNext() {
	for i := range p.g.staged {
		if t := &p.g.staged[i].Tensor; !p.g.staged[i].written && len(p.in)+len(p.out) < vec.MaxOperands {
			p.reads = append(p.reads, local{prefetched: t})
			p.input(vec.Operand{Access: vec.Access{Type: t.Type, Step: 1, PrefetchDistance: p.g.blocks.Size * p.g.terms * t.Type.Size()}})
		}
	}
}

func (p *pass[T]) compile() *pass[T] {
	if len(p.out) > 0 {
		p.nest = vec.NewLoopNest(p.b.Program(p.results...), vec.TypeOf[T](), p.layout, p.in, p.out)
	}
	return p
}

// run does the pass on m's span. One that has no outputs does nothing.
func (p *pass[T]) run(f *backend.Frame, m *memory[T]) { p.runPipelined(f, m, m) }

func (p *pass[T]) runPipelined(f *backend.Frame, this, next *memory[T]) {
	if p.nest == nil {
		return
	}
	b := vec.Block{Column: this.row, Rows: 1, Columns: this.rows}
	if !p.byRow {
		b = p.g.nestBlock(this.span)
	}
	var buffer [vec.MaxOperands]vec.Rows
	locals := buffer[:0]
	for _, list := range [...][]local{p.reads, p.writes} {
		for _, l := range list {
			m, v, stride := this, l.vector, 0
			if l.next {
				m = next
			}
			if v < firstTransposed && p.isBroadcast(v) {
				stride = 1
			}
			switch {
			case l.prefetched != nil:
				locals = append(locals, vec.Rows{At: unsafe.Add(f.Pointer(l.prefetched), m.row*p.g.terms*l.prefetched.Type.Size()), Stride: b.Columns})
			case v >= firstTransposed:
				locals = append(locals, m.transposed(p.g, v))
			case v == byElement:
				locals = append(locals, vec.RowsOf(m.elements, vec.Padded(b.Columns)))
			case v >= firstByPosition:
				locals = append(locals, vec.RowsOf(m.byPosition[v-firstByPosition][m.term:], stride))
			default:
				locals = append(locals, vec.RowsOf(m.vector(v), stride))
			}
		}
	}
	p.nest.Run(f, b, p.scalars, locals...)
}
