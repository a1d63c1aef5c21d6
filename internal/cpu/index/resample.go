package index

import (
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/vec"
	"github.com/tenslet/tenslet/internal/cpu/workers"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
)

const (
	// tapsAtOnce is the most taps of one vector kernel.
	tapsAtOnce = 4
	// resampleWidth bounds a block's columns, so that a row stays in the level 1 cache for the next output.
	resampleWidth = 2048
	// stackedRows are as many streams as the hardware prefetches well.
	stackedRows = 8
	// Lines that are contiguous are transposed so many at a time, within so much scratch memory.
	stagedLines = 256
	stagedBytes = 512 << 10
)

// resampler computes in T.
type resampler[T vec.Float] struct {
	*ir.Resample
	// inputStride is X's along the axis, in bytes.
	inputStride int
	// sums[n][from][to] adds up n weighted rows of X, from 0 or from a partial sum, to Y or to a partial sum.
	sums [tapsAtOnce + 1][2][2]*vec.Kernel
}

func resampleKernel(pool *workers.Pool, r *ir.Resample) (int, func() backend.Kernel) {
	return 0, func() backend.Kernel {
		if r.Compute() == ir.F64 {
			return pool.Kernel(resampleLoop[float64](r))
		}
		return pool.Kernel(resampleLoop[float32](r))
	}
}

func resampleLoop[T vec.Float](op *ir.Resample) workers.Loop {
	r, lines := &resampler[T]{Resample: op}, newNest(op.Axis, op.Y, op.X)
	along, across := lines.along(op.Axis), lines.popLong()
	r.inputStride, along.strides[input] = along.strides[input], 0 // the taps say where
	dense := strides{output: op.Y.Type.Size(), input: op.X.Type.Size()}
	staged := min(across.size, stagedLines, stagedBytes/(along.size*dense[output]+op.X.Dims[op.Axis]*dense[input]))
	switch {
	case !isInner(along, across) && across.size >= fewLines:
		r.compile(across.strides)
		return r.rowsLoop(lines, along, across)
	case staged >= vectorRow:
		r.compile(dense)
		return lines.blocks(along, across, along.size, staged, r.transposed)
	}
	return lines.blocks(across, along, vec.TaskElements/along.size, vec.TaskElements, r.byElements)
}

// rowsLoop is for lines that lie side by side. Short rows are stacked along the next loop, so that a call of a vector kernel does enough.
func (r *resampler[T]) rowsLoop(lines nest, along, across loop) workers.Loop {
	if 4*across.size > resampleWidth {
		width := min(across.size, resampleWidth)
		return lines.blocks(along, across, vec.TaskElements/width, width, func(f *backend.Frame, w *workers.Worker, b block) {
			r.byRows(f, b, loop{size: 1}, r.inputStride, w.Scratch(b.columns.size*sizeOf[T]()))
		})
	}
	stack := lines.pop()
	depth := min(stack.size, resampleWidth/across.size, stackedRows)
	return lines.blocks(stack, along, depth, vec.TaskElements/(depth*across.size), func(f *backend.Frame, w *workers.Worker, b block) {
		outputs := block{at: b.at, rows: b.columns, columns: across, row: b.column}
		r.byRows(f, outputs, b.rows, r.inputStride, w.Scratch(depth*across.size*sizeOf[T]()))
	})
}

func (r *resampler[T]) compile(across strides) {
	x := vec.Access{Type: r.X.Type, Step: across[input] / r.X.Type.Size()}
	y := vec.Access{Type: r.Y.Type, Step: across[output] / r.Y.Type.Size(), NoAlias: true}
	partial, taps := vec.Dense(vec.TypeOf[T]()), r.Weights.Dims[1]
	ends := 1 + min((taps-1)/tapsAtOnce, 1)
	for n := range min(taps, tapsAtOnce) + 1 {
		for from := range ends {
			var b expr.Builder
			in, sum := []vec.Access{partial}, [2]expr.Value{b.Const(0), b.Input(0)}[from]
			for t := range n {
				in = append(in, x)
				if term := b.Input(1 + t).Mul(b.Scalar(t)); t+from == 0 {
					sum = term
				} else {
					sum = term.Add(sum)
				}
			}
			for to := range ends {
				r.sums[n][from][to] = vec.Compile(b.Program(sum), partial.Type, in, []vec.Access{[2]vec.Access{y, partial}[to]})
			}
		}
	}
}

// taps are a run's tables.
type taps[T vec.Float] struct {
	first, weights                    unsafe.Pointer
	firstStride, outputStride, stride int
	count, last                       int
}

func (r *resampler[T]) taps(f *backend.Frame) taps[T] {
	return taps[T]{
		f.Pointer(&r.First), f.Pointer(&r.Weights), 4 * r.First.Strides[0], sizeOf[T]() * r.Weights.Strides[0], sizeOf[T]() * r.Weights.Strides[1],
		r.Weights.Dims[1], r.X.Dims[r.Axis] - 1,
	}
}

// at returns the position and weight of tap t of output o.
func (k *taps[T]) at(o, t int) (int, T) {
	return min(max(int(*element[int32](k.first, o, k.firstStride))+t, 0), k.last), *(*T)(unsafe.Add(k.weights, o*k.outputStride+t*k.stride))
}

// byRows does a stack of blocks whose rows are outputs: each is a weighted sum of rows of X.
func (r *resampler[T]) byRows(f *backend.Frame, b block, stack loop, inputStride int, scratch unsafe.Pointer) {
	taps, partial := r.taps(f), vec.Rows{At: scratch, Stride: b.columns.size}
	xStep, yStep := stack.strides[input]/r.X.Type.Size(), stack.strides[output]/r.Y.Type.Size()
	var weights [tapsAtOnce]float64
	operands := [tapsAtOnce + 2]vec.Rows{partial}
	for row := range b.rows.size {
		n, from := 0, 0
		for t := range taps.count {
			position, weight := taps.at(b.row+row, t)
			if weight == 0 {
				continue
			}
			if n == tapsAtOnce {
				operands[1+n] = partial
				r.sums[n][from][1].Run(stack.size, b.columns.size, weights[:], operands[:]...)
				n, from = 0, 1
			}
			weights[n], operands[1+n] = float64(weight), vec.Rows{At: unsafe.Add(b.at[input], position*inputStride), Stride: xStep}
			n++
		}
		operands[1+n] = vec.Rows{At: unsafe.Add(b.at[output], row*b.rows.strides[output]), Stride: yStep}
		r.sums[n][from][0].Run(stack.size, b.columns.size, weights[:], operands[:n+2]...)
	}
}

// transposed does a block whose columns are whole lines, by way of copies in which they lie side by side.
func (r *resampler[T]) transposed(f *backend.Frame, w *workers.Worker, b block) {
	inputs, outputs, lines := r.X.Dims[r.Axis], b.rows.size, b.columns.size
	width, xSize, ySize := vec.Padded(lines)|16, r.X.Type.Size(), r.Y.Type.Size() // an odd number of cache lines
	partial := w.Scratch(width * (sizeOf[T]() + inputs*xSize + outputs*ySize))
	x := vec.Rows{At: unsafe.Add(partial, width*sizeOf[T]()), Stride: width}
	y := vec.Rows{At: unsafe.Add(x.At, width*inputs*xSize), Stride: width}
	from, to := vec.Rows{At: b.at[input], Stride: b.columns.strides[input] / xSize}, vec.Rows{At: b.at[output], Stride: b.columns.strides[output] / ySize}
	if step := r.X.Strides[r.Axis]; step == 1 {
		vec.Transpose(xSize, x, from, lines, inputs)
	} else {
		vec.Move(xSize, vec.Rows{At: x.At, Stride: 1}, width, from, step, lines, inputs)
	}
	b.at[input], b.at[output], b.rows.strides[output] = x.At, y.At, width*ySize
	r.byRows(f, b, loop{size: 1}, width*xSize, partial)
	if step := r.Y.Strides[r.Axis]; step == 1 {
		vec.Transpose(ySize, to, y, outputs, lines)
	} else {
		vec.Move(ySize, vec.Rows{At: to.At, Stride: step}, to.Stride, y, 1, outputs, lines)
	}
}

// byElements does a block whose rows are lines, where they are too few or too long to transpose.
func (r *resampler[T]) byElements(f *backend.Frame, w *workers.Worker, b block) {
	taps, sums := r.taps(f), vec.Scratch[T](w, b.columns.size)
	for line := range b.rows.size {
		p := b.at.plus(line, b.rows.strides)
		if r.X.Type == vec.TypeOf[T]() {
			taps.sum(sums, b.column, p[input], r.inputStride)
		} else {
			taps.sumConverted(sums, b.column, p[input], r.inputStride, r.X.Type)
		}
		vec.Store(p[output], r.Y.Type, r.Y.Strides[r.Axis], sums)
	}
}

// sum computes the outputs from first on, of the line at x. Its loop has no call, and so stays in registers.
//
//go:noinline
func (k *taps[T]) sum(sums []T, first int, x unsafe.Pointer, stride int) {
	for i := range sums {
		var sum T
		position, weights := int(*element[int32](k.first, first+i, k.firstStride)), (first+i)*k.outputStride
		for end := position + k.count; position < end; position, weights = position+1, weights+k.stride {
			if weight := *(*T)(unsafe.Add(k.weights, weights)); weight != 0 {
				sum += weight * *(*T)(unsafe.Add(x, min(max(position, 0), k.last)*stride))
			}
		}
		sums[i] = sum
	}
}

func (k *taps[T]) sumConverted(sums []T, first int, x unsafe.Pointer, stride int, from ir.DType) {
	clear(sums)
	for i := range sums {
		for t := range k.count {
			if position, weight := k.at(first+i, t); weight != 0 {
				sums[i] += weight * T(from.Load(unsafe.Add(x, position*stride)))
			}
		}
	}
}
