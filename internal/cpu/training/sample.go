package training

import (
	"fmt"
	"math"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/vec"
	"github.com/tenslet/tenslet/internal/cpu/workers"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
)

// sampling is a GridSample, or a GridSampleBackward with y standing for dy.
type sampling struct {
	x, grid, y, dx, dGrid ir.Tensor
	halfPixel, backward   bool
}

func proposeSampling(pool *workers.Pool, op ir.Op) ([]backend.Choice, error) {
	var s sampling
	switch op := op.(type) {
	case *ir.GridSample:
		s = sampling{x: op.X, grid: op.Grid, y: op.Y, halfPixel: op.HalfPixel}
	case *ir.GridSampleBackward:
		s = sampling{op.X, op.Grid, op.DY, op.DX, op.DGrid, op.HalfPixel, true}
	default:
		return nil, backend.ErrOtherOp
	}
	compute := ir.ComputeType(op)
	for _, o := range ir.Operands(op) {
		if o.Type != compute {
			return nil, fmt.Errorf("%s is %v, not %v", o.Name, o.Type, compute)
		}
	}
	return []backend.Choice{{Seconds: 4e-9 * float64(s.y.Count()) / float64(pool.Threads()), Build: func() (backend.Kernel, error) {
		if compute == ir.F64 {
			return newSampler[float64](s).kernel(pool), nil
		}
		return newSampler[float32](s).kernel(pool), nil
	}}}, nil
}

const (
	// vectorChannels is the fewest adjacent channels that repay a call of a vector kernel.
	vectorChannels = 32
	// scatterChannels is how many channels one task of the image's gradient takes.
	scatterChannels = 64
)

// sampler is bilinear sampling. It computes each point's weights once, for all channels.
type sampler[T vec.Float] struct {
	sampling
	// addScaled is y += s·x, and dot is sum += x·y; bilinear adds four scaled rows.
	addScaled, dot, bilinear *vec.Kernel
}

func newSampler[T vec.Float](s sampling) *sampler[T] {
	var b expr.Builder
	t := vec.TypeOf[T]()
	row := vec.Dense(t)
	sum := b.Input(0).Mul(b.Scalar(0))
	for i := 1; i < 4; i++ {
		sum = sum.Add(b.Input(i).Mul(b.Scalar(i)))
	}
	return &sampler[T]{
		s, vec.Compile(b.Program(b.Input(0).Mul(b.Scalar(0))), t, []vec.Access{row}, []vec.Access{row.Reducing(ir.Sum)}),
		vec.Compile(b.Program(b.Input(0).Mul(b.Input(1))), t, []vec.Access{row, row}, []vec.Access{vec.PerRow(t).Reducing(ir.Sum)}),
		vec.Compile(b.Program(sum), t, []vec.Access{row, row, row, row}, []vec.Access{row}),
	}
}

func (s *sampler[T]) kernel(pool *workers.Pool) backend.Kernel {
	images, rows := s.x.Dims[0], s.x.Dims[0]*s.grid.Dims[1]
	var loops []workers.Loop
	if !s.backward {
		loops = append(loops, workers.For(rows, s.gather))
	}
	if s.dx.Present() && s.dx.Count() > 0 {
		loops = append(loops, workers.For(images*s.channelGroups(), s.scatter))
	}
	if s.dGrid.Present() && s.dGrid.Count() > 0 {
		loops = append(loops, workers.For(rows, s.gridGradient))
	}
	return pool.Kernel(loops...)
}

func (s *sampler[T]) channelGroups() int {
	return (s.x.Dims[1] + scatterChannels - 1) / scatterChannels
}

// image is the memory of a tensor of rank 4.
type image[T vec.Float] struct {
	elements []T
	strides  *[ir.MaxRank]int
}

func (s *sampler[T]) open(f *backend.Frame, t *ir.Tensor) image[T] {
	return image[T]{unsafe.Slice((*T)(f.Pointer(t)), t.Span()), &t.Strides}
}

// from returns the memory from an element on.
func (m image[T]) from(n, c, h, w int) []T {
	return m.elements[n*m.strides[0]+c*m.strides[1]+h*m.strides[2]+w*m.strides[3]:]
}

// lerp is a point's linear interpolation along one axis: count pixels from first, their weights, and the weights' derivatives.
type lerp[T vec.Float] struct {
	first, count         int
	weights, derivatives [2]T
}

// axis maps coordinates to positions, of which the last pixel has last.
type axis[T vec.Float] struct{ stretch, middle, last T }

func (s *sampler[T]) axis(size int) axis[T] {
	a := axis[T]{T(size-1) / 2, T(size-1) / 2, T(size - 1)}
	if s.halfPixel {
		a.stretch = T(size) / 2
	}
	return a
}

func (a axis[T]) position(coordinate T) T { return coordinate*a.stretch + a.middle }

func (s *sampler[T]) lerp(coordinate T, size int) lerp[T] {
	a := s.axis(size)
	at, stretch := a.position(coordinate), a.stretch
	if inside := at >= -1 && at < T(size); !inside || size == 0 { // NaN too lies outside
		return lerp[T]{}
	}
	floor := T(math.Floor(float64(at)))
	if floor < 0 {
		return lerp[T]{0, 1, [2]T{at + 1}, [2]T{stretch}}
	}
	return lerp[T]{int(floor), min(2, size-int(floor)), [2]T{1 - (at - floor), at - floor}, [2]T{-stretch, stretch}}
}

func (s *sampler[T]) point(grid image[T], n, p, q int) (rows, columns lerp[T]) {
	return s.lerp(grid.from(n, p, q, 1)[0], s.x.Dims[2]), s.lerp(grid.from(n, p, q, 0)[0], s.x.Dims[3])
}

// tap is one pixel's weight in one point, with their offsets in the image and in the output row.
type tap[T vec.Float] struct {
	pixel, point int
	weight       T
}

// blockPoints points have their taps computed before the loop over channels.
const blockPoints = 256

// taps lists, in scratch memory, the taps of a block of points that starts at column first of output row p.
func (s *sampler[T]) taps(w *workers.Worker, grid, x, y image[T], n, p, first int) []tap[T] {
	taps := (*[4 * blockPoints]tap[T])(w.Scratch(4 * blockPoints * int(unsafe.Sizeof(tap[T]{}))))[:0]
	for q := first; q < min(first+blockPoints, s.grid.Dims[2]); q++ {
		rows, columns := s.point(grid, n, p, q)
		for i := range rows.count {
			for j := range columns.count {
				taps = append(taps, tap[T]{(rows.first+i)*x.strides[2] + (columns.first+j)*x.strides[3], q * y.strides[3], rows.weights[i] * columns.weights[j]})
			}
		}
	}
	return taps
}

// apply computes dx += weight·dy for each tap, for the given channels from c on.
func (s *sampler[T]) apply(taps []tap[T], x, y image[T], n, p, c, channels int) {
	if x.strides[1] == 1 && y.strides[1] == 1 && channels >= vectorChannels {
		for _, t := range taps {
			to, from := x.from(n, c, 0, 0)[t.pixel:], y.from(n, c, p, 0)[t.point:]
			s.addScaled.Run(1, channels, []float64{float64(t.weight)}, vec.RowsOf(from, 0), vec.RowsOf(to, 0))
		}
		return
	}
	for channel := c; channel < c+channels && len(taps) > 0; channel++ {
		pixels, points := x.from(n, channel, 0, 0), y.from(n, channel, p, 0)
		for _, t := range taps {
			pixels[t.pixel] += t.weight * points[t.point]
		}
	}
}

// clearRow zeroes the given channels, from c on, of row h.
func (m image[T]) clearRow(n, c, channels, h, width int) {
	outer, outerStep, inner, innerStep := channels, m.strides[1], width, m.strides[3]
	if outerStep < innerStep {
		outer, outerStep, inner, innerStep = inner, innerStep, outer, outerStep
	}
	for i := range outer {
		line := m.from(n, c, h, 0)[i*outerStep:]
		for j := range inner {
			line[j*innerStep] = 0
		}
	}
}

// cell is a point whose four pixels are inside the image: the offsets in bytes of the first and of the output, and their weights.
type cell[T vec.Float] struct {
	pixel, point int
	weights      [4]T
}

// gather computes one row of points. It lists a block of them as cells, and then takes one channel or one cell at a time.
func (s *sampler[T]) gather(f *backend.Frame, w *workers.Worker, item int) {
	x, grid, y := s.open(f, &s.x), s.open(f, &s.grid), s.open(f, &s.y)
	n, p, channels, size := item/s.grid.Dims[1], item%s.grid.Dims[1], s.x.Dims[1], s.x.Type.Size()
	if channels == 0 || s.grid.Dims[2] == 0 {
		return
	}
	cells, outputs := vec.Scratch[cell[T]](w, blockPoints), y.from(n, 0, p, 0)
	right, below := x.strides[3]*size, x.strides[2]*size
	for q := 0; q < s.grid.Dims[2]; {
		inside := s.listCells(cells[:min(blockPoints, s.grid.Dims[2]-q)], grid.from(n, p, q, 0))
		if len(inside) == 0 {
			s.gatherClipped(x, grid, outputs[q*y.strides[3]:], n, p, q)
			q++
			continue
		}
		pixels, points := unsafe.Pointer(&x.from(n, 0, 0, 0)[0]), unsafe.Pointer(&outputs[q*y.strides[3]])
		if q += len(inside); x.strides[1] != 1 || y.strides[1] != 1 || channels < 2*vectorChannels {
			for c := range channels {
				interpolate(inside, unsafe.Add(points, c*y.strides[1]*size), unsafe.Add(pixels, c*x.strides[1]*size), right, below)
			}
			continue
		}
		for _, c := range inside {
			at := func(offset int) vec.Rows { return vec.Rows{At: unsafe.Add(pixels, c.pixel+offset)} }
			s.bilinear.Run(1, channels, []float64{float64(c.weights[0]), float64(c.weights[1]), float64(c.weights[2]), float64(c.weights[3])},
				at(0), at(right), at(below), at(below+right), vec.Rows{At: unsafe.Add(points, c.point)})
		}
	}
}

// listCells stops at the first point that is not one.
func (s *sampler[T]) listCells(cells []cell[T], points []T) []cell[T] {
	height, width, size := s.axis(s.x.Dims[2]), s.axis(s.x.Dims[3]), int(unsafe.Sizeof(T(0)))
	for i := range cells {
		u, v := width.position(points[i*s.grid.Strides[2]]), height.position(points[i*s.grid.Strides[2]+s.grid.Strides[3]])
		if inside := u >= 0 && u < width.last && v >= 0 && v < height.last; !inside {
			return cells[:i]
		}
		c, left, top := &cells[i], int(u), int(v)
		u, v = u-T(left), v-T(top)
		c.pixel, c.point = (top*s.x.Strides[2]+left*s.x.Strides[3])*size, i*s.y.Strides[3]*size
		c.weights[0], c.weights[1], c.weights[2], c.weights[3] = (1-v)*(1-u), (1-v)*u, v*(1-u), v*u
	}
	return cells
}

// interpolate is a function of its own so that its loop stays in registers.
//
//go:noinline
func interpolate[T vec.Float](cells []cell[T], points, pixels unsafe.Pointer, right, below int) {
	p01, p10, p11 := unsafe.Add(pixels, right), unsafe.Add(pixels, below), unsafe.Add(pixels, below+right)
	for i := range cells {
		c := &cells[i]
		*(*T)(unsafe.Add(points, c.point)) = c.weights[0]**(*T)(unsafe.Add(pixels, c.pixel)) + c.weights[1]**(*T)(unsafe.Add(p01, c.pixel)) +
			c.weights[2]**(*T)(unsafe.Add(p10, c.pixel)) + c.weights[3]**(*T)(unsafe.Add(p11, c.pixel))
	}
}

func (s *sampler[T]) gatherClipped(x, grid image[T], out []T, n, p, q int) {
	rows, columns := s.point(grid, n, p, q)
	for c := range s.x.Dims[1] {
		var sum T
		for i := range rows.count {
			for j := range columns.count {
				sum += rows.weights[i] * columns.weights[j] * x.from(n, c, rows.first+i, columns.first+j)[0]
			}
		}
		out[c*s.y.Strides[1]] = sum
	}
}

// scatter computes a group of one image's channels, so that no two tasks add to one element.
func (s *sampler[T]) scatter(f *backend.Frame, w *workers.Worker, item int) {
	dx, grid, dy := s.open(f, &s.dx), s.open(f, &s.grid), s.open(f, &s.y)
	n, c := item/s.channelGroups(), item%s.channelGroups()*scatterChannels
	channels := min(scatterChannels, s.x.Dims[1]-c)
	for h := range s.x.Dims[2] {
		dx.clearRow(n, c, channels, h, s.x.Dims[3])
	}
	for p := range s.grid.Dims[1] {
		for first := 0; first < s.grid.Dims[2]; first += blockPoints {
			s.apply(s.taps(w, grid, dx, dy, n, p, first), dx, dy, n, p, c, channels)
		}
	}
}

// dotChannels is the dot product of a and b over the channels. acc is scratch memory for the vector kernel.
func (s *sampler[T]) dotChannels(a []T, aStep int, b []T, bStep int, acc *T) (sum T) {
	count := s.x.Dims[1]
	if aStep == 1 && bStep == 1 && count >= vectorChannels {
		*acc = 0
		s.dot.Run(1, count, nil, vec.RowsOf(a, 0), vec.RowsOf(b, 0), vec.Rows{At: unsafe.Pointer(acc)})
		return *acc
	}
	for c := range count {
		sum += a[c*aStep] * b[c*bStep]
	}
	return sum
}

// gridGradient computes dGrid for one row of points.
func (s *sampler[T]) gridGradient(f *backend.Frame, w *workers.Worker, item int) {
	x, grid, dy, dGrid := s.open(f, &s.x), s.open(f, &s.grid), s.open(f, &s.y), s.open(f, &s.dGrid)
	n, p, acc := item/s.grid.Dims[1], item%s.grid.Dims[1], (*T)(w.Scratch(8))
	for q := range s.grid.Dims[2] {
		var alongX, alongY T
		rows, columns := s.point(grid, n, p, q)
		for i := 0; i < rows.count && s.x.Dims[1] > 0; i++ {
			for j := range columns.count {
				sum := s.dotChannels(x.from(n, 0, rows.first+i, columns.first+j), x.strides[1], dy.from(n, 0, p, q), dy.strides[1], acc)
				alongX += sum * rows.weights[i] * columns.derivatives[j]
				alongY += sum * rows.derivatives[i] * columns.weights[j]
			}
		}
		dGrid.from(n, p, q, 0)[0], dGrid.from(n, p, q, 1)[0] = alongX, alongY
	}
}
