package index

import (
	"unsafe"

	"github.com/tenslet/tenslet/internal/cpu/vec"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
)

// Where many short rows share one list of indices, a block is a stack of them, and each index moves its row of them all at once.
const (
	minStack, maxStackedRowBytes = 16, 512
	// A stack takes about this much of L1, so that the cache lines that neighbouring indices share are read once.
	stackBytes = 16 << 10
)

// stackKernel does one index's rows of a stack.
type stackKernel func(dense, base vec.Rows, rows int)

// stacked is an access whose blocks are stacks. It keeps the order of the indices, so it serves updates that collide.
type stacked struct {
	access
	along loop
}

// newStacked returns nil unless a stack pays.
func newStacked(name string, a ir.IndexedAccess) *stacked {
	s := &stacked{access: access{IndexedAccess: a, name: name, nest: newNest(a.Axis, a.Dense, a.Index, a.Base)}}
	if s.along, s.columns = s.nest.along(a.Axis), s.nest.pop(); isInner(s.along, s.columns) {
		s.columns, s.rows = loop{size: 1}, s.columns
	} else {
		s.rows = s.nest.pop()
	}
	rowBytes := s.columns.size * a.Dense.Type.Size()
	slab, shared := max(s.along.size*rowBytes, 1), s.rows.strides[index] == 0 && s.columns.strides[index] == 0
	if !shared || s.rows.size < minStack || rowBytes > maxStackedRowBytes || s.columns.size == 1 && s.along.size > 4*minStack {
		return nil
	}
	s.height, s.width, s.depth = max(stackBytes/slab, minStack), s.columns.size, s.along.size
	return s
}

// step is an operand's stride along the columns, in elements.
func (s *stacked) step(operand int) int { return s.columns.strides[operand] / s.Dense.Type.Size() }

func eachIndex[I integer](s *stacked, run stackKernel) blockKernel {
	denseStride, baseStride := s.rows.strides[dense]/s.Dense.Type.Size(), s.rows.strides[base]/s.Dense.Type.Size()
	return func(a axis, b block) unsafe.Pointer {
		for i := range s.along.size {
			at := element[I](b.at[index], i, s.along.strides[index])
			offset := a.offset(int(*at))
			if offset < 0 {
				return unsafe.Pointer(at)
			}
			run(vec.Rows{At: unsafe.Add(b.at[dense], i*s.along.strides[dense]), Stride: denseStride},
				vec.Rows{At: unsafe.Add(b.at[base], offset+i*s.along.strides[base]), Stride: baseStride}, b.rows.size)
		}
		return nil
	}
}

func (s *stacked) blockKernel(run stackKernel) blockKernel {
	if s.Index.Type == ir.I32 {
		return eachIndex[int32](s, run)
	}
	return eachIndex[int64](s, run)
}

func (s *stacked) take() blockKernel {
	size, to, from := s.Dense.Type.Size(), s.step(dense), s.step(base)
	return s.blockKernel(func(dense, base vec.Rows, rows int) { vec.Move(size, dense, to, base, from, rows, s.width) })
}

// put returns nil for the modes and types that have no stackKernel.
func (s *stacked) put(mode ir.PutMode) blockKernel {
	t, to, from := s.Dense.Type, s.step(base), s.step(dense)
	switch {
	case mode == ir.PutReplace:
		return s.blockKernel(func(dense, base vec.Rows, rows int) { vec.Move(t.Size(), base, to, dense, from, rows, s.width) })
	case mode == ir.PutAdd && t.IsFloat() && (s.width == 1 || to == 1 && from == 1):
		size, op := t.Size(), adds[t]
		offsets := make([]int, s.height)
		for row := range offsets {
			offsets[row] = row * s.rows.strides[base]
		}
		return s.blockKernel(func(dense, base vec.Rows, rows int) {
			(&vec.Runs{Dst: base.At, Src: dense.At, SrcStride: dense.Stride * size, Offsets: &offsets[0], Count: rows, Bytes: s.width * size}).Do(op)
		})
	case t.IsFloat() && s.width >= vectorRow/2 && to == 1 && from == 1:
		var b expr.Builder
		both := []vec.Access{vec.Dense(t), vec.Dense(t)}
		k := vec.Compile(b.Program(b.Input(0).Apply(putOps[mode], b.Input(1))), t, both, both[:1])
		return s.blockKernel(func(dense, base vec.Rows, rows int) { k.Run(rows, s.width, nil, base, dense, base) })
	case mode != ir.PutAdd || t.IsFloat():
		return nil
	}
	return s.blockKernel(addStack(s.width, to, from))
}

// addStack is for integers of 64 bits.
func addStack(columns, to, from int) stackKernel {
	const size = 8
	return func(dense, base vec.Rows, rows int) {
		for c := range columns {
			addStrided(unsafe.Add(base.At, c*to*size), unsafe.Add(dense.At, c*from*size), base.Stride*size, dense.Stride*size, rows)
		}
	}
}

//go:noinline
func addStrided(y, x unsafe.Pointer, yStep, xStep, count int) {
	for to, from := 0, 0; count > 0; to, from, count = to+yStep, from+xStep, count-1 {
		*(*uint64)(unsafe.Add(y, to)) += *(*uint64)(unsafe.Add(x, from))
	}
}
