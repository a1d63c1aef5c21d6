package vec

import (
	"slices"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
)

// MaxOperands bounds a loop nest's inputs and outputs together.
const MaxOperands = 20

// Operand is an input or output of a LoopNest. With a Tensor, that sets Type and Step.
// Without, it is local: memory that the caller passes with each block.
type Operand struct {
	Tensor *ir.Tensor
	Access
	// Transposed says that the tensor is contiguous along the rows, not the columns.
	// It is then staged through a local buffer of one block.
	Transposed bool
}

// Layout views a shape as a matrix: its rows count through some axes in
// row-major order, and its columns through the others.
type Layout struct {
	Shape         []int
	Rows, Columns []int
}

// Block is part of a matrix: Rows × Columns elements, from (Row, Column).
type Block struct{ Row, Column, Rows, Columns int }

// shortRowBytes is the longest row that Move copies faster than a kernel.
const shortRowBytes = 256

// LoopNest runs a program on blocks of tensors that have one shape and any strides.
type LoopNest struct {
	kernel        *Kernel
	operands      []Operand
	inputs        int
	rows, columns loops
	// moves says that the program only copies one type, which is done bit for bit with no kernel.
	moves bool
	// patterns, if not nil, has one for each operand that is gathered or scattered.
	patterns []*pattern
}

// loop is one axis, or several coalesced ones.
type loop struct {
	size, axis int
	strides    [MaxOperands]int
}

// loops has the innermost first.
type loops []loop

// CoalesceAxes cuts a list of axes, outermost first, into the longest groups that are
// one stride in every tensor. It leaves out the axes of size 1, and keeps apart
// those whose coordinates p reads.
func CoalesceAxes(p expr.Program, shape, axes []int, operands []Operand) [][]int {
	indexed := func(axis int) bool { return slices.Contains(p.Nodes, expr.Node{Op: expr.Index, Slot: axis}) }
	var groups [][]int
	outer := -1
	for _, axis := range axes {
		if shape[axis] == 1 {
			continue
		}
		uneven := func(o Operand) bool {
			return o.Tensor != nil && o.Tensor.Strides[outer] != o.Tensor.Strides[axis]*shape[axis]
		}
		if outer < 0 || indexed(axis) || indexed(outer) || slices.ContainsFunc(operands, uneven) {
			groups = append(groups, nil)
		}
		groups[len(groups)-1], outer = append(groups[len(groups)-1], axis), axis
	}
	return groups
}

// Count is the number of positions that some axes of a shape have together.
func Count(shape, axes []int) int {
	count := 1
	for _, axis := range axes {
		count *= shape[axis]
	}
	return count
}

func newLoops(shape, axes []int, operands []Operand, p expr.Program) loops {
	var n loops
	for _, group := range slices.Backward(CoalesceAxes(p, shape, axes, operands)) {
		l := loop{size: Count(shape, group), axis: group[len(group)-1]}
		for i, o := range operands {
			if o.Tensor != nil {
				l.strides[i] = o.Tensor.Strides[l.axis]
			}
		}
		n = append(n, l)
	}
	if n == nil {
		n = loops{{size: 1, axis: ir.MaxRank}}
	}
	return n
}

// locate adds a position's offsets to each operand's, sets its coordinates, and
// returns how many iterations of the innermost loop are left.
func (n loops) locate(position int, offsets []int, origin []float64) (left int) {
	for i := range n {
		l, index := &n[i], position
		if i < len(n)-1 {
			position, index = position/l.size, position%l.size
		}
		for j := range offsets {
			offsets[j] += index * l.strides[j]
		}
		origin[l.axis] = float64(index)
		if i == 0 {
			left = l.size - index
		}
	}
	return left
}

// NewLoopNest compiles p. The tensors have the layout's shape, and must not change afterwards.
func NewLoopNest(p expr.Program, compute ir.DType, l Layout, in, out []Operand) *LoopNest {
	ln := &LoopNest{operands: slices.Concat(in, out), inputs: len(in)}
	ln.rows, ln.columns = newLoops(l.Shape, l.Rows, ln.operands, p), newLoops(l.Shape, l.Columns, ln.operands, p)
	for i := range ln.operands {
		if o := &ln.operands[i]; o.Tensor != nil {
			o.Type = o.Tensor.Type
		}
	}
	if from, to := &ln.operands[0], &ln.operands[len(in)]; p.IsCopy() && from.Type == to.Type && !to.Reduce {
		fromStep, short := ln.step(0, ln.columns), ln.columns[0].size*to.Type.Size() <= shortRowBytes
		ln.moves = from.Type != compute || fromStep > 1 || ln.step(len(in), ln.columns) > 1 || short && fromStep == 1
	}
	ln.planGathers(p)
	accesses := make([]Access, len(ln.operands))
	for i := range ln.operands {
		o := &ln.operands[i]
		o.Step = ln.step(i, ln.columns)
		if accesses[i] = o.Access; o.Transposed || ln.patterns != nil && ln.patterns[i] != nil {
			accesses[i] = Access{Type: o.Type, Step: 1, InRange: o.InRange}
		}
	}
	ln.kernel = compile(p, compute, accesses[:len(in)], accesses[len(in):], ln.rows[0].axis, ln.columns[0].axis)
	return ln
}

// step is an operand's distance from one column to the next.
func (ln *LoopNest) step(operand int, columns loops) int {
	switch o := &ln.operands[operand]; {
	case o.Tensor == nil:
		return o.Step
	case columns[0].size == 1:
		return 1
	}
	return columns[0].strides[operand]
}

// Run computes a block. locals gives, in order, each local operand at the block's
// first element, and the buffer of each transposed one.
func (ln *LoopNest) Run(f *backend.Frame, b Block, scalars []ir.Scalar, locals ...Rows) {
	var values [originSlot + ir.MaxRank + 1]float64
	for i, s := range scalars {
		values[i] = f.Scalar(s)
	}
	var operands [MaxOperands]Rows
	for row := 0; row < b.Rows; {
		var rowOffsets [MaxOperands]int
		rows := min(b.Rows-row, ln.rows.locate(b.Row+row, rowOffsets[:len(ln.operands)], values[originSlot:]))
		for column := 0; column < b.Columns; {
			offsets, local, staged := rowOffsets, 0, false
			left := ln.columns.locate(b.Column+column, offsets[:len(ln.operands)], values[originSlot:])
			columns := min(b.Columns-column, left)
			for i := range ln.operands {
				o := &ln.operands[i]
				if t := o.Tensor; t != nil {
					operands[i] = Rows{unsafe.Add(f.Buffers[t.Buffer], (t.Offset+offsets[i])*t.Type.Size()), ln.rows[0].strides[i]}
				} else {
					l := locals[local]
					operands[i] = Rows{unsafe.Add(l.At, (row*l.Stride+column*o.Step)*o.Type.Size()), l.Stride}
				}
				if staged = staged || o.Transposed; o.Tensor == nil || o.Transposed {
					local++
				}
			}
			switch {
			case ln.patterns != nil:
				(&gathering{ln, rows, columns, ln.columns[0].size - left, values[:], operands[:len(ln.operands)]}).run()
			case ln.moves:
				from, to := &ln.operands[0], &ln.operands[ln.inputs]
				moveHinted(to.Type.Size(), operands[ln.inputs], to.Step, operands[0], from.Step, rows, columns, hints{from.PrefetchDistance != 0, to.Stream})
			case staged:
				ln.runTransposed(rows, columns, values[:], operands[:len(ln.operands)], locals)
			default:
				ln.kernel.Run(rows, columns, values[:], operands[:len(ln.operands)]...)
			}
			column += columns
		}
		row += rows
	}
}

func (ln *LoopNest) runTransposed(rows, columns int, scalars []float64, operands, locals []Rows) {
	var staged [MaxOperands]Rows
	for i := range ln.operands {
		o := &ln.operands[i]
		if staged[i] = operands[i]; o.Transposed {
			staged[i] = locals[0]
		}
		if o.Transposed && i < ln.inputs {
			transpose(o.Type.Size(), staged[i], Rows{operands[i].At, o.Step}, columns, rows, hints{prefetch: o.PrefetchDistance != 0})
		}
		if o.Transposed || o.Tensor == nil {
			locals = locals[1:]
		}
	}
	ln.kernel.Run(rows, columns, scalars, staged[:len(ln.operands)]...)
	for i := ln.inputs; i < len(ln.operands); i++ {
		if o := &ln.operands[i]; o.Transposed {
			transpose(o.Type.Size(), Rows{operands[i].At, o.Step}, staged[i], rows, columns, hints{stream: o.Stream})
		}
	}
}

// Operands makes an operand of each tensor.
func Operands(tensors []ir.Tensor) []Operand {
	operands := make([]Operand, len(tensors))
	for i := range tensors {
		operands[i].Tensor = &tensors[i]
	}
	return operands
}
