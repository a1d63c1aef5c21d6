package kernel

import (
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ptx"
)

// WarpSize is the number of lanes in a warp.
const WarpSize = 32

// Combiner merges two partial results, each a tuple of values. It is commutative.
type Combiner func(a, b []ptx.Value) []ptx.Value

// Each is the Combiner that applies Add, Mul, Min or Max to each member of the tuples.
func Each(op expr.Op) Combiner {
	return func(a, b []ptx.Value) []ptx.Value {
		merged := make([]ptx.Value, len(a))
		for i := range merged {
			merged[i] = Apply(op, a[i], b[i])
		}
		return merged
	}
}

// WarpReduce combines values over each aligned group of lanes, a power of two,
// and gives the result to all of them. The whole warp must call it.
func WarpReduce(lanes int, combine Combiner, values ...ptx.Value) []ptx.Value {
	return butterfly(1, lanes, combine, values)
}

// butterfly combines the lanes whose indices differ only in the bits from first up to, but without, end.
func butterfly(first, end int, combine Combiner, values []ptx.Value) []ptx.Value {
	for distance := first; distance < end; distance *= 2 {
		others := make([]ptx.Value, len(values))
		for i, v := range values {
			others[i] = v.ShuffleXor(distance)
		}
		values = combine(values, others)
	}
	return values
}

// BlockReduce combines values over the block, whose Threads are a power of two
// and all call it, and gives the result to all of them.
func BlockReduce(combine Combiner, values ...ptx.Value) []ptx.Value {
	return GroupReduce(1, values[0].Builder().Threads, combine, values...)
}

// GroupReduce combines values over groups of count threads that lie stride
// apart, and gives each thread its group's result. Both are powers of two, and
// stride·count divides the block's Threads, which all call it. The order is
// fixed. Each call has shared memory of its own, and may stand in a loop.
func GroupReduce(stride, count int, combine Combiner, values ...ptx.Value) []ptx.Value {
	span := stride * count
	values = butterfly(stride, min(span, WarpSize), combine, values)
	if span <= WarpSize || count == 1 {
		return values
	}
	// Each group has one partial result left in every `step` threads, and
	// `copies` lanes hold the same one. They share out the reading.
	b, step := values[0].Builder(), max(stride, WarpSize)
	partials, copies := span/step, step/stride
	thread := b.Thread()
	column, copyIndex := thread.Rem(stride), thread.Rem(step).Div(stride)
	slots := make([]ptx.Value, len(values))
	slot := func(i int, row ptx.Value) ptx.Address {
		return ptx.Shared(slots[i].Add(row.Mul(stride).Add(column).Mul(values[i].Type().Size())))
	}
	for i, v := range values {
		slots[i] = b.AllocShared(b.Threads/copies*v.Type().Size(), 8)
		at := slot(i, thread.Div(step))
		b.When(copyIndex.Eq(0), func() { at.Store(v) })
	}
	b.Sync() // the partial results are written
	readers := min(copies, partials)
	firstRow := thread.Div(span).Mul(partials).Add(copyIndex.Rem(readers))
	var total []ptx.Value
	for row := 0; row < partials; row += readers {
		next := make([]ptx.Value, len(values))
		for i, v := range values {
			next[i] = slot(i, firstRow).Plus(row * stride * v.Type().Size()).Load(v.Type())
		}
		if row > 0 {
			next = combine(total, next)
		}
		total = next
	}
	b.Sync() // and read, so that a loop may write them again
	return butterfly(stride, stride*readers, combine, total)
}
