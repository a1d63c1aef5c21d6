package index

import (
	"fmt"
	"sync/atomic"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/vec"
	"github.com/tenslet/tenslet/internal/cpu/workers"
	"github.com/tenslet/tenslet/internal/ir"
)

// The operands of a Take's or Put's nest.
const (
	dense = iota
	index
	base
)

type integer interface{ int32 | int64 }

// axis is the indexed axis, as in ir.IndexedAccess, with its stride in bytes.
type axis struct{ size, limit, stride int }

// offset is the distance in bytes that an index stands for, or -1 if it is out of range.
func (a axis) offset(i int) int {
	if i += i >> 63 & a.size; uint(i) >= uint(a.limit) {
		return -1
	}
	return i * a.stride
}

// blockKernel does a block. It stops at an index that is out of range, and returns its address.
type blockKernel func(a axis, b block) unsafe.Pointer

// isRowwise reports whether each row of a block has one index, and is contiguous on both sides.
func isRowwise(columns loop, t ir.DType) bool {
	return columns.strides == strides{dense: t.Size(), base: t.Size()}
}

// moveRuns does a block with vec's runs. Its rows are contiguous, with one index each, or else they share a list of indices.
func moveRuns[I integer](op vec.RunOp, t ir.DType, columns loop) blockKernel {
	rowwise := isRowwise(columns, t)
	return func(a axis, b block) unsafe.Pointer {
		list, repeats, bytes := &b.columns, b.rows.size, t.Size()
		if rowwise {
			list, repeats, bytes = &b.rows, 1, b.columns.size*t.Size()
		}
		var offsets [256]int
		for first := 0; first < list.size; first += len(offsets) {
			p, some := b.at.plus(first, list.strides), offsets[:min(len(offsets), list.size-first)]
			if bad := listOffsets[I](a, some, p[index], list.strides[index], list.strides[base]); bad != nil {
				return bad
			}
			for i := range repeats {
				r := vec.Runs{
					Dst: unsafe.Add(p[base], i*b.rows.strides[base]), Src: unsafe.Add(p[dense], i*b.rows.strides[dense]),
					DstStride: list.strides[dense], SrcStride: list.strides[dense], Offsets: vec.OnStack(&offsets[0]), Count: len(some), Bytes: bytes,
				}
				if op == vec.Gather {
					r.Dst, r.Src = r.Src, r.Dst
				}
				r.Do(op)
			}
		}
		return nil
	}
}

// suitsRuns reports whether moveRuns takes such blocks.
func (k *access) suitsRuns() bool {
	return isRowwise(k.columns, k.Dense.Type) || k.rows.size >= fewLines && k.rows.strides[index] == 0
}

// listOffsets is a function of its own so that its loop stays in registers.
//
//go:noinline
func listOffsets[I integer](a axis, offsets []int, indices unsafe.Pointer, indexStride, baseStride int) unsafe.Pointer {
	for i, from, start := 0, 0, 0; i < len(offsets); i, from, start = i+1, from+indexStride, start+baseStride {
		position := int(*(*I)(unsafe.Add(indices, from)))
		if position += position >> 63 & a.size; uint(position) >= uint(a.limit) {
			return unsafe.Add(indices, from)
		}
		offsets[i] = start + position*a.stride
	}
	return nil
}

// eachRow calls do with each contiguous row of a block and the one that it is paired with.
func eachRow[T any, I integer](a axis, b block, do func(dense, indexed []T)) unsafe.Pointer {
	rows, indices, bases, s := b.at[dense], b.at[index], b.at[base], &b.rows.strides
	for row := range b.rows.size {
		at := element[I](indices, row, s[index])
		offset := a.offset(int(*at))
		if offset < 0 {
			return unsafe.Pointer(at)
		}
		do(unsafe.Slice(element[T](rows, row, s[dense]), b.columns.size), unsafe.Slice((*T)(unsafe.Add(bases, offset+row*s[base])), b.columns.size))
	}
	return nil
}

// access runs a Take or a Put.
type access struct {
	ir.IndexedAccess
	name          string
	nest          nest
	rows, columns loop
	height, width int
	// depth, if not 0, is the elements that a kernel moves for each one of its block.
	depth int
}

// newAccess is for elements that may be done in any order.
func newAccess(name string, a ir.IndexedAccess) *access {
	k := &access{IndexedAccess: a, name: name, nest: newNest(-1, a.Dense, a.Index, a.Base)}
	k.columns = k.nest.pop()
	k.rows, k.width = k.nest.pop(), vec.TaskElements
	if k.rows.size >= fewLines && k.rows.strides[index] == 0 && k.columns.strides[index] != 0 {
		k.width = 1024 // so that many rows share each index
	}
	k.height = vec.TaskElements / max(min(k.columns.size, k.width), 1)
	return k
}

// newOrderedAccess keeps each line along the axis in one task. The bits do not depend on how the lines are shared out.
func newOrderedAccess(name string, a ir.IndexedAccess, threads int) *access {
	const narrowest = 128 // elements, so that threads seldom share a cache line
	k := &access{IndexedAccess: a, name: name, nest: newNest(a.Axis, a.Dense, a.Index, a.Base)}
	along, across := k.nest.along(a.Axis), k.nest.pop()
	if isInner(along, across) {
		k.rows, k.columns, k.height, k.width = across, along, vec.TaskElements/along.size, along.size
		return k
	}
	parts := max(threads/max(k.nest.count(), 1), 1)
	k.rows, k.columns, k.height, k.width = along, across, along.size, max((across.size+parts-1)/parts, narrowest)
	return k
}

// failure is the workspace, where a task leaves an index that is out of range.
type failure struct {
	failed atomic.Bool
	index  atomic.Int64
}

func (k *access) kernel(pool *workers.Pool, run blockKernel) backend.Kernel {
	a := axis{k.Size, k.Limit, k.Stride * k.Dense.Type.Size()}
	loop := pool.Kernel(k.nest.deepBlocks(k.rows, k.columns, k.height, k.width, max(k.depth, 1), func(f *backend.Frame, _ *workers.Worker, b block) {
		bad := run(a, b)
		if bad == nil {
			return
		}
		report := (*failure)(f.Workspace)
		if report.failed.Store(true); k.Index.Type == ir.I32 {
			report.index.Store(int64(*(*int32)(bad)))
		} else {
			report.index.Store(*(*int64)(bad))
		}
	}))
	return backend.Kernel{Launch: func(f *backend.Frame) error {
		report := (*failure)(f.Workspace)
		report.failed.Store(false)
		switch err := loop.Launch(f); {
		case !report.failed.Load():
			return err
		case k.Limit < k.Size:
			return fmt.Errorf("%s: %w: a slice of %d from %d does not fit axis %d, of size %d", k.name, ir.ErrBadData, k.Dense.Dims[k.Axis], report.index.Load(), k.Axis, k.Size)
		}
		return fmt.Errorf("%s: %w: index %d is out of range for axis %d, of size %d", k.name, ir.ErrBadData, report.index.Load(), k.Axis, k.Size)
	}}
}
