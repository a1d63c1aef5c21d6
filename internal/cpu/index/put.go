package index

import (
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/vec"
	"github.com/tenslet/tenslet/internal/cpu/workers"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
)

// eachLine does a block of any strides with a function of one row.
func eachLine(line func(a axis, p pointers, columns loop) unsafe.Pointer) blockKernel {
	return func(a axis, b block) unsafe.Pointer {
		for row := range b.rows.size {
			if bad := line(a, b.at.plus(row, b.rows.strides), b.columns); bad != nil {
				return bad
			}
		}
		return nil
	}
}

func putElements[T word, I integer](a axis, p pointers, columns loop) unsafe.Pointer {
	y, updates, indices, s := p[base], p[dense], p[index], columns.strides
	for i := range columns.size {
		at := element[I](indices, i, s[index])
		offset := a.offset(int(*at))
		if offset < 0 {
			return unsafe.Pointer(at)
		}
		*(*T)(unsafe.Add(y, offset+i*s[base])) = *element[T](updates, i, s[dense])
	}
	return nil
}

func combineElements[T vec.Float | int64 | uint64, I integer](mode ir.PutMode) blockKernel {
	return eachLine(func(a axis, p pointers, columns loop) unsafe.Pointer { return combine[T, I](mode, a, p, columns) })
}

//go:noinline
func combine[T vec.Float | int64 | uint64, I integer](mode ir.PutMode, a axis, p pointers, columns loop) unsafe.Pointer {
	if mode == ir.PutAdd && columns.strides == (strides{dense: sizeOf[T](), index: sizeOf[I]()}) {
		return add(a, p[base], unsafe.Slice((*I)(p[index]), columns.size), unsafe.Slice((*T)(p[dense]), columns.size))
	}
	s := columns.strides
	for i := range columns.size {
		at := element[I](p[index], i, s[index])
		offset := a.offset(int(*at))
		if offset < 0 {
			return unsafe.Pointer(at)
		}
		switch y, update := (*T)(unsafe.Add(p[base], offset+i*s[base])), *element[T](p[dense], i, s[dense]); mode {
		case ir.PutAdd:
			*y += update
		case ir.PutMul:
			*y *= update
		case ir.PutMin:
			*y = min(*y, update)
		default:
			*y = max(*y, update)
		}
	}
	return nil
}

// add is combine for a sum of adjacent updates, whose loop stays in registers.
//
//go:noinline
func add[T vec.Float | int64 | uint64, I integer](a axis, y unsafe.Pointer, indices []I, updates []T) unsafe.Pointer {
	for i, update := range updates[:len(indices)] {
		offset := a.offset(int(indices[i]))
		if offset < 0 {
			return unsafe.Pointer(&indices[i])
		}
		*(*T)(unsafe.Add(y, offset)) += update
	}
	return nil
}

// vectorRow is where a call of a vector kernel starts to beat a loop.
const vectorRow = 32

var putOps = [...]expr.Op{ir.PutAdd: expr.Add, ir.PutMul: expr.Mul, ir.PutMin: expr.Min, ir.PutMax: expr.Max}

func combineRows[T vec.Float, I integer](mode ir.PutMode) blockKernel {
	apply := func(dense, indexed []T) { vec.Apply(putOps[mode], indexed, indexed, dense) }
	return func(a axis, b block) unsafe.Pointer { return eachRow[T, I](a, b, apply) }
}

// adds are the types whose runs vec can add.
var adds = map[ir.DType]vec.RunOp{ir.F32: vec.ScatterAddF32, ir.F64: vec.ScatterAddF64}

func putBlock[I integer](k *access, mode ir.PutMode) blockKernel {
	t := k.Dense.Type
	switch vectors := isRowwise(k.columns, t) && k.columns.size >= vectorRow; {
	case mode == ir.PutReplace && k.suitsRuns():
		return moveRuns[I](vec.Scatter, t, k.columns)
	case mode == ir.PutAdd && k.suitsRuns() && adds[t] != 0:
		return moveRuns[I](adds[t], t, k.columns)
	case mode == ir.PutReplace:
		return eachLine(bySize(t, putElements[uint8, I], putElements[uint16, I], putElements[uint32, I], putElements[uint64, I]))
	case t == ir.F32 && vectors:
		return combineRows[float32, I](mode)
	case t == ir.F64 && vectors:
		return combineRows[float64, I](mode)
	case t == ir.F32:
		return combineElements[float32, I](mode)
	case t == ir.F64:
		return combineElements[float64, I](mode)
	case t == ir.I64:
		return combineElements[int64, I](mode)
	}
	return combineElements[uint64, I](mode)
}

func putKernel(pool *workers.Pool, p *ir.Put) (int, func() backend.Kernel) {
	return sizeOf[failure](), func() backend.Kernel {
		if s := newStacked("scatter", p.Access()); s != nil {
			if run := s.put(p.Mode); run != nil {
				return s.kernel(pool, run)
			}
		}
		k, choose := newAccess("scatter", p.Access()), putBlock[int64]
		if p.MayCollide() {
			k = newOrderedAccess("scatter", p.Access(), pool.Threads())
		}
		if p.Index.Type == ir.I32 {
			choose = putBlock[int32]
		}
		return k.kernel(pool, choose(k, p.Mode))
	}
}
