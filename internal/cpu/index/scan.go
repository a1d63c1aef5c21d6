package index

import (
	"slices"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/lines"
	"github.com/tenslet/tenslet/internal/cpu/vec"
	"github.com/tenslet/tenslet/internal/cpu/workers"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
)

// The operands of a Scan's or Resample's nest.
const (
	output = iota
	input
)

// accumulator is what a Scan accumulates in.
type accumulator interface{ float64 | int64 }

// number is what its loops read and write.
type number interface{ vec.Float | int64 }

const (
	// A scan of fewer than fewLines lines cuts them into segments, so that more threads have work. That takes a
	// first pass for the segments' totals, so it is only for lines that no level 2 cache holds.
	fewLines       = 8
	segmentLength  = 1 << 16
	mostSegments   = 256
	scanWidth      = 1024 // lines that advance together, where they lie side by side
	stagedElements = 2048 // of a 16-bit line, converted at a time
)

// scanner scans lines of T. A 16-bit float is staged as a float32.
type scanner[T number, A accumulator] struct {
	*ir.Scan
	lines         nest
	along, across loop
	segments      vec.Split
	identity      A
	// row advances lines that lie side by side by one element, if they are floats.
	row *vec.Kernel
}

func scanKernel(pool *workers.Pool, s *ir.Scan) (int, func() backend.Kernel) {
	switch {
	case s.X.Type == ir.F64:
		return planScan[float64, float64](pool, s)
	case s.X.Type.IsFloat():
		return planScan[float32, float64](pool, s)
	}
	return planScan[int64, int64](pool, s)
}

func planScan[T number, A accumulator](pool *workers.Pool, op *ir.Scan) (workspace int, build func() backend.Kernel) {
	s := &scanner[T, A]{Scan: op, lines: newNest(op.Axis, op.Y, op.X), identity: A(vec.Identity(op.By))}
	s.along = s.lines.along(op.Axis)
	count := s.lines.count()
	s.across, s.segments = s.lines.pop(), vec.Split{Total: s.along.size, Size: s.along.size}
	if count < fewLines && s.along.size >= 4*segmentLength {
		s.segments.Size = max(segmentLength, (s.along.size+mostSegments-1)/mostSegments)
		workspace = 8 * count * s.segments.Count()
	}
	return workspace, func() backend.Kernel {
		if loop, ok := s.inStrips(count); ok && workspace == 0 {
			return pool.Kernel(loop)
		}
		if !isInner(s.along, s.across) && s.across.size >= fewLines {
			return pool.Kernel(s.lines.blocks(s.along, s.across, s.along.size, scanWidth, s.columns()))
		}
		if workspace == 0 {
			return pool.Kernel(s.lines.blocks(s.across, s.along, vec.TaskElements/s.along.size, s.along.size, s.wholeLines))
		}
		if pool.Threads() == 1 { // in order, so that each segment is still in the cache for its second pass
			return pool.Kernel(workers.For(1, func(f *backend.Frame, w *workers.Worker, _ int) {
				for i := range 2 * count * s.segments.Count() {
					s.segment(f, w, i/2, i%2 == 0)
				}
			}))
		}
		pass := func(onlyTotal bool) workers.Loop {
			return workers.For(count*s.segments.Count(), func(f *backend.Frame, w *workers.Worker, i int) { s.segment(f, w, i, onlyTotal) })
		}
		return pool.Kernel(pass(true), pass(false))
	}
}

// from returns the addresses of the ith element of a line in the order of the scan, and the strides in that order.
func (s *scanner[T, A]) from(line pointers, i int) (pointers, strides) {
	step := s.along.strides
	if s.Reverse {
		return line.plus(s.along.size-1-i, step), strides{-step[0], -step[1]}
	}
	return line.plus(i, step), step
}

func (s *scanner[T, A]) combine(a, b A) A {
	if s.By == ir.Sum {
		return a + b
	}
	return a * b
}

func (s *scanner[T, A]) wholeLines(_ *backend.Frame, w *workers.Worker, b block) {
	for line := range b.rows.size {
		s.run(w, b.at.plus(line, b.rows.strides), 0, s.along.size, s.identity, false)
	}
}

// inStrips has package lines do a plain sum of count lines, unless they are contiguous and too few to overlap.
func (s *scanner[T, A]) inStrips(count int) (workers.Loop, bool) {
	kept := slices.DeleteFunc(s.X.Order(), func(axis int) bool { return axis == s.Axis })
	x := s.X
	if x.Type == ir.U64 {
		x.Type = ir.I64
	}
	k := lines.New(lines.Scan, &x, kept, []int{s.Axis})
	if k == nil || s.By != ir.Sum || s.Exclusive || !s.X.SameLayout(s.Y.Desc) || k.Abreast == 1 && count < 4 {
		return workers.Loop{}, false
	}
	// Strips pass over a slab several times, so wide ones that exceed the cache go a row at a time.
	if x.Type.IsFloat() && k.Abreast >= 128 && k.Abreast*s.along.size > vec.TaskElements {
		return workers.Loop{}, false
	}
	blocks := k.Blocks(count, s.along.size, count)
	return workers.For(blocks.Count(), func(f *backend.Frame, _ *workers.Worker, i int) {
		span := lines.Span{Terms: s.along.size}
		span.Line, span.Lines = blocks.Chunk(i)
		k.Scan(f.Pointer(&s.Y), f.Pointer(&s.X), span, s.Reverse)
	}), true
}

// segment finds one segment's total, or scans it from the totals of those before it.
func (s *scanner[T, A]) segment(f *backend.Frame, w *workers.Worker, i int, onlyTotal bool) {
	line, segment := i/s.segments.Count(), i%s.segments.Count()
	totals := unsafe.Slice(element[A](f.Workspace, i-segment, 8), s.segments.Count())
	at := s.lines.at(f, line/s.across.size).plus(line%s.across.size, s.across.strides)
	first, count := s.segments.Chunk(segment)
	if onlyTotal {
		totals[segment] = s.run(w, at, first, count, s.identity, true)
		return
	}
	carry := s.identity
	for _, total := range totals[:segment] {
		carry = s.combine(carry, total)
	}
	s.run(w, at, first, count, carry, false)
}

// run takes count elements of a line from the first, in the order of the scan, and returns the total.
func (s *scanner[T, A]) run(w *workers.Worker, line pointers, first, count int, carry A, onlyTotal bool) A {
	if !s.X.Type.IsHalf() {
		at, step := s.from(line, first)
		if onlyTotal {
			return total[T](at[input], step[input], count, carry, s.By)
		}
		if s.By == ir.Sum && !s.Exclusive && step == (strides{sizeOf[T](), sizeOf[T]()}) {
			return cumulativeSum(unsafe.Slice((*T)(at[output]), count), unsafe.Slice((*T)(at[input]), count), carry)
		}
		return prefix[T, T](at, step, count, carry, s.By, s.Exclusive)
	}
	// The results stay in f64 until they are stored, so that they are rounded once.
	staged := vec.Scratch[float64](w, stagedElements+stagedElements/2)
	wide, narrow := staged[:stagedElements], unsafe.Slice((*float32)(unsafe.Pointer(&staged[stagedElements])), stagedElements)
	for end := first + count; first < end; first += stagedElements {
		n := min(stagedElements, end-first)
		lowest, at, step := first, pointers{unsafe.Pointer(&wide[0]), unsafe.Pointer(&narrow[0])}, strides{8, 4}
		if s.Reverse {
			lowest, at, step = s.along.size-first-n, at.plus(n-1, step), strides{-8, -4}
		}
		memory := line.plus(lowest, s.along.strides)
		vec.Load(narrow[:n], memory[input], s.X.Type, s.X.Strides[s.Axis])
		if onlyTotal {
			carry = total[float32](at[input], step[input], n, carry, s.By)
			continue
		}
		carry = prefix[float64, float32](at, step, n, carry, s.By, s.Exclusive)
		roundToOdd(narrow[:n], wide)
		vec.Store(memory[output], s.Y.Type, s.Y.Strides[s.Axis], narrow[:n])
	}
	return carry
}

// roundToOdd narrows so that rounding again, to a 16-bit float, is the same as rounding once.
func roundToOdd(narrow []float32, wide []float64) {
	const dropped = 1<<29 - 1
	for i, bits := range unsafe.Slice((*uint64)(unsafe.Pointer(&wide[0])), len(narrow)) {
		bits = (bits | (bits&dropped + dropped)) &^ dropped
		narrow[i] = float32(*(*float64)(unsafe.Pointer(&bits)))
	}
}

func total[T number, A accumulator](x unsafe.Pointer, stride, count int, carry A, by ir.Reducer) A {
	i := 0
	for ; by == ir.Sum && i+4 <= count; i += 4 {
		carry += A(*element[T](x, i, stride)) + A(*element[T](x, i+1, stride)) + (A(*element[T](x, i+2, stride)) + A(*element[T](x, i+3, stride)))
	}
	for ; i < count; i++ {
		if by == ir.Sum {
			carry += A(*element[T](x, i, stride))
		} else {
			carry *= A(*element[T](x, i, stride))
		}
	}
	return carry
}

// prefix scans count elements. A sum takes two at a time, which halves its chain of dependent additions.
func prefix[Y, X number, A accumulator](at pointers, step strides, count int, carry A, by ir.Reducer, exclusive bool) A {
	x, y, xStep, yStep, i := at[input], at[output], step[input], step[output], 0
	for ; by == ir.Sum && i+2 <= count; i += 2 {
		a, b := A(*element[X](x, i, xStep)), A(*element[X](x, i+1, xStep))
		first, second := carry+a, carry+(a+b)
		if exclusive {
			*element[Y](y, i, yStep), *element[Y](y, i+1, yStep) = Y(carry), Y(first)
		} else {
			*element[Y](y, i, yStep), *element[Y](y, i+1, yStep) = Y(first), Y(second)
		}
		carry = second
	}
	for ; i < count; i++ {
		result := carry
		if by == ir.Sum {
			carry += A(*element[X](x, i, xStep))
		} else {
			carry *= A(*element[X](x, i, xStep))
		}
		if !exclusive {
			result = carry
		}
		*element[Y](y, i, yStep) = Y(result)
	}
	return carry
}

// cumulativeSum is prefix for the commonest case, with a loop that stays in registers.
func cumulativeSum[T number, A accumulator](y, x []T, carry A) A {
	i := 1
	for y = y[:len(x)]; i < len(x); i += 2 {
		a, b := A(x[i-1]), A(x[i])
		y[i-1], carry = T(carry+a), carry+(a+b)
		y[i] = T(carry)
	}
	if i == len(x) {
		carry += A(x[i-1])
		y[i-1] = T(carry)
	}
	return carry
}

// columns returns the kernel for lines that lie side by side, whose totals it keeps in scratch memory.
func (s *scanner[T, A]) columns() func(*backend.Frame, *workers.Worker, block) {
	if t := s.X.Type; t.IsFloat() {
		var b expr.Builder
		next := b.Input(1).Apply([...]expr.Op{ir.Sum: expr.Add, ir.Product: expr.Mul}[s.By], b.Input(0))
		result := next
		if s.Exclusive {
			result = b.Input(1)
		}
		access := func(operand int) vec.Access { return vec.Access{Type: t, Step: s.across.strides[operand] / t.Size()} }
		s.row = vec.Compile(b.Program(result, next), ir.F64, []vec.Access{access(input), vec.Dense(ir.F64)}, []vec.Access{access(output), vec.Dense(ir.F64)})
	}
	return func(_ *backend.Frame, w *workers.Worker, b block) {
		totals := vec.Scratch[A](w, b.columns.size)
		vec.Fill(totals, s.identity)
		at, step := s.from(b.at, 0)
		for i := range s.along.size {
			p := at.plus(i, step)
			if s.row != nil {
				s.row.Run(1, len(totals), nil, vec.Rows{At: p[input]}, vec.RowsOf(totals, 0), vec.Rows{At: p[output]}, vec.RowsOf(totals, 0))
				continue
			}
			for j, result := range totals {
				if totals[j] = s.combine(result, A(*element[T](p[input], j, b.columns.strides[input]))); !s.Exclusive {
					result = totals[j]
				}
				*element[T](p[output], j, b.columns.strides[output]) = T(result)
			}
		}
	}
}
