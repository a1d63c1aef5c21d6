package vec

import (
	"slices"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
)

// MaxPorts bounds a grid's inputs and outputs together.
const MaxPorts = ir.MaxFormulaInputs + ir.MaxMapOutputs + 2

// Port is an input or output of a Grid. With a Tensor, that sets Type and Step.
// Without, it is local: memory that the caller passes with each block.
type Port struct {
	Tensor *ir.Tensor
	Access
}

// Layout views a shape as a matrix: its rows count through some axes in
// row-major order, and its columns through the others.
type Layout struct {
	Shape         []int
	Rows, Columns []int
}

// Block is part of a matrix: Rows × Columns elements, from (Row, Column).
type Block struct{ Row, Column, Rows, Columns int }

// Grid runs a program on blocks of tensors that have one shape and any strides.
type Grid struct {
	kernel        *Kernel
	ports         []Port
	rows, columns nest
}

// level is one loop: several axes, where all tensors step evenly through them.
type level struct {
	size, axis int
	strides    [MaxPorts]int
}

// nest is loops, the innermost first.
type nest []level

func newNest(shape, axes []int, ports []Port, p expr.Program) nest {
	indexed := func(axis int) bool { return slices.Contains(p.Nodes, expr.Node{Op: expr.Index, Slot: axis}) }
	var n nest
	for _, axis := range slices.Backward(axes) {
		if shape[axis] == 1 {
			continue
		}
		next := level{size: shape[axis], axis: axis}
		merges := len(n) > 0 && !indexed(axis) && !indexed(n[len(n)-1].axis)
		for i, port := range ports {
			if port.Tensor != nil {
				next.strides[i] = port.Tensor.Strides[axis]
				merges = merges && next.strides[i] == n[len(n)-1].strides[i]*n[len(n)-1].size
			}
		}
		if merges {
			n[len(n)-1].size *= next.size
		} else {
			n = append(n, next)
		}
	}
	if n == nil {
		n = nest{{size: 1, axis: ir.MaxRank}}
	}
	return n
}

// locate adds a position's offsets to each port's, sets its coordinates, and
// returns how many positions from it on lie in one run of the innermost loop.
func (n nest) locate(position int, offsets []int, origin []float64) (run int) {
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
			run = l.size - index
		}
	}
	return run
}

// NewGrid compiles p. The tensors have the layout's shape, and must not change afterwards.
func NewGrid(p expr.Program, compute ir.DType, l Layout, in, out []Port) *Grid {
	g := &Grid{ports: slices.Concat(in, out)}
	g.rows, g.columns = newNest(l.Shape, l.Rows, g.ports, p), newNest(l.Shape, l.Columns, g.ports, p)
	accesses := make([]Access, len(g.ports))
	for i := range g.ports {
		port := &g.ports[i]
		if port.Tensor != nil {
			port.Type, port.Step = port.Tensor.Type, g.columns[0].strides[i]
			if g.columns[0].size == 1 {
				port.Step = 1
			}
		}
		accesses[i] = port.Access
	}
	g.kernel = compile(p, compute, accesses[:len(in)], accesses[len(in):], g.rows[0].axis, g.columns[0].axis)
	return g
}

// Run computes a block. locals gives the local ports in order, each at the block's first element.
func (g *Grid) Run(f *backend.Frame, b Block, scalars []ir.Scalar, locals ...Rows) {
	var values [originSlot + ir.MaxRank + 1]float64
	for i, s := range scalars {
		values[i] = f.Scalar(s)
	}
	var operands [MaxPorts]Rows
	for row, rows := 0, 0; row < b.Rows; row += rows {
		var rowOffsets [MaxPorts]int
		rows = min(b.Rows-row, g.rows.locate(b.Row+row, rowOffsets[:len(g.ports)], values[originSlot:]))
		for column, columns := 0, 0; column < b.Columns; column += columns {
			offsets, local := rowOffsets, 0
			columns = min(b.Columns-column, g.columns.locate(b.Column+column, offsets[:len(g.ports)], values[originSlot:]))
			for i := range g.ports {
				port := &g.ports[i]
				if t := port.Tensor; t != nil {
					operands[i] = Rows{unsafe.Add(f.Buffers[t.Buffer], (t.Offset+offsets[i])*t.Type.Size()), g.rows[0].strides[i]}
					continue
				}
				l := locals[local]
				operands[i] = Rows{unsafe.Add(l.At, (row*l.Stride+column*port.Step)*port.Type.Size()), l.Stride}
				local++
			}
			g.kernel.Run(rows, columns, values[:], operands[:len(g.ports)]...)
		}
	}
}

// Ports makes a port of each tensor.
func Ports(tensors []ir.Tensor) []Port {
	ports := make([]Port, len(tensors))
	for i := range tensors {
		ports[i].Tensor = &tensors[i]
	}
	return ports
}

// Epilogue finishes a convolution or matmul: it takes sums from a kernel's
// scratch memory through the operation's formula, if any, to the result.
type Epilogue struct {
	grid    *Grid
	scalars []ir.Scalar
}

// NewEpilogue views a's result as a matrix whose rows count through rowAxes and
// whose columns count through columnAxes, each outermost first; together they
// are all its axes. It is fast where the result's columns are consecutive. The
// sums are F32, F64 or I32.
func NewEpilogue(a ir.Anchor, sums ir.DType, rowAxes, columnAxes []int) *Epilogue {
	a = ir.Clone(a)
	formula, result := a.Epilogue(), a.Result()
	program, compute := formula.Program, ir.ComputeType(a)
	if program.Empty() {
		program = expr.Copy()
	}
	in := append([]Port{{Access: Dense(sums)}}, Ports(formula.In)...)
	layout := Layout{result.Shape(), rowAxes, columnAxes}
	return &Epilogue{NewGrid(program, compute, layout, in, []Port{{Tensor: result}}), formula.Scalars}
}

// Apply finishes a block of the result. The sums of each row are consecutive,
// and may be the result's own memory.
func (e *Epilogue) Apply(f *backend.Frame, b Block, sums Rows) { e.grid.Run(f, b, e.scalars, sums) }
