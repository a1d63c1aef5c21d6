package training

import (
	"fmt"
	"math"
	"slices"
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
	vectorChannels = 64
	// scatterChannels is how many channels one task of the image's gradient takes.
	scatterChannels = 64
)

// sampler is bilinear sampling. It computes each point's weights once, for all channels.
type sampler[T vec.Float] struct {
	sampling
	// These work on the adjacent channels of a cell's four pixels: a weighted sum of them, its transpose, and their dot products with a fifth row.
	bilinear, spread, dots *vec.Kernel
}

func newSampler[T vec.Float](s sampling) *sampler[T] {
	var b expr.Builder
	t := vec.TypeOf[T]()
	rows := slices.Repeat([]vec.Access{vec.Dense(t)}, 5)
	sum := b.Input(0).Mul(b.Scalar(0))
	var shares, products []expr.Value
	for i := range 4 {
		if shares, products = append(shares, b.Input(0).Mul(b.Scalar(i))), append(products, b.Input(i).Mul(b.Input(4))); i > 0 {
			sum = sum.Add(b.Input(i).Mul(b.Scalar(i)))
		}
	}
	sums := func(a vec.Access) []vec.Access { return slices.Repeat([]vec.Access{a.Reducing(ir.Sum)}, 4) }
	return &sampler[T]{
		s, vec.Compile(b.Program(sum), t, rows[:4], rows[:1]),
		vec.Compile(b.Program(shares...), t, rows[:1], sums(rows[0])), vec.Compile(b.Program(products...), t, rows, sums(vec.PerRow(t))),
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

// eachPoint walks row p of image n's points. It lists as cells those with all four pixels inside x, a block at a time.
func (s *sampler[T]) eachPoint(w *workers.Worker, grid image[T], x *ir.Tensor, n, p int, inside func(cells []cell[T], q int), clipped func(rows, columns lerp[T], q int)) {
	cells := vec.Scratch[cell[T]](w, blockPoints)
	for q := 0; q < s.grid.Dims[2]; {
		listed := s.listCells(cells[:min(blockPoints, s.grid.Dims[2]-q)], grid.from(n, p, q, 0), x)
		if len(listed) > 0 {
			inside(listed, q)
		} else {
			rows, columns := s.point(grid, n, p, q)
			clipped(rows, columns, q)
		}
		q += max(len(listed), 1)
	}
}

// listCells stops at the first point that is not one.
func (s *sampler[T]) listCells(cells []cell[T], points []T, x *ir.Tensor) []cell[T] {
	height, width, size := s.axis(x.Dims[2]), s.axis(x.Dims[3]), int(unsafe.Sizeof(T(0)))
	for i := range cells {
		u, v := width.position(points[i*s.grid.Strides[2]]), height.position(points[i*s.grid.Strides[2]+s.grid.Strides[3]])
		if inside := u >= 0 && u < width.last && v >= 0 && v < height.last; !inside {
			return cells[:i]
		}
		c, left, top := &cells[i], int(u), int(v)
		c.pixel, c.point = (top*x.Strides[2]+left*x.Strides[3])*size, i*s.y.Strides[3]*size
		c.u, c.v, c.du, c.dv = u-T(left), v-T(top), 0, 0
	}
	return cells
}

// plane is where the cells' offsets start in one channel of x and y.
func (s *sampler[T]) plane(x, y image[T], n, c, p, q int) plane {
	size := int(unsafe.Sizeof(T(0)))
	return plane{unsafe.Pointer(&x.from(n, c, 0, 0)[0]), unsafe.Pointer(&y.from(n, c, p, q)[0]), x.strides[3] * size, x.strides[2] * size}
}

func inVectors[T vec.Float](x, y image[T], channels int) bool {
	return x.strides[1] == 1 && y.strides[1] == 1 && channels >= vectorChannels
}

// gather computes one row of points.
func (s *sampler[T]) gather(f *backend.Frame, w *workers.Worker, item int) {
	x, y := s.open(f, &s.x), s.open(f, &s.y)
	n, p, channels := item/s.grid.Dims[1], item%s.grid.Dims[1], s.x.Dims[1]
	s.eachPoint(w, s.open(f, &s.grid), &s.x, n, p, func(cells []cell[T], q int) {
		if !inVectors(x, y, channels) {
			for c := range channels {
				interpolate(cells, s.plane(x, y, n, c, p, q))
			}
			return
		}
		for i, at := 0, s.plane(x, y, n, 0, p, q); i < len(cells); i++ {
			weights, rows := cells[i].weights(), cells[i].rows(at)
			s.bilinear.Run(1, channels, weights[:], rows[:]...)
		}
	}, func(rows, columns lerp[T], q int) {
		for c := range channels {
			var sum T
			for i := range rows.count {
				for j := range columns.count {
					sum += rows.weights[i] * columns.weights[j] * x.from(n, c, rows.first+i, columns.first+j)[0]
				}
			}
			y.from(n, c, p, q)[0] = sum
		}
	})
}

// scatter computes a group of one image's channels, so that no two tasks add to one element.
func (s *sampler[T]) scatter(f *backend.Frame, w *workers.Worker, item int) {
	dx, dy := s.open(f, &s.dx), s.open(f, &s.y)
	n, first := item/s.channelGroups(), item%s.channelGroups()*scatterChannels
	channels := min(scatterChannels, s.x.Dims[1]-first)
	for h := range s.x.Dims[2] {
		dx.clearRow(n, first, channels, h, s.x.Dims[3])
	}
	for p := range s.grid.Dims[1] {
		s.eachPoint(w, s.open(f, &s.grid), &s.dx, n, p, func(cells []cell[T], q int) {
			if !inVectors(dx, dy, channels) {
				for c := range channels {
					spread(cells, s.plane(dx, dy, n, first+c, p, q))
				}
				return
			}
			for i, at := 0, s.plane(dx, dy, n, first, p, q); i < len(cells); i++ {
				weights, rows := cells[i].weights(), cells[i].rows(at)
				s.spread.Run(1, channels, weights[:], rows[4], rows[0], rows[1], rows[2], rows[3])
			}
		}, func(rows, columns lerp[T], q int) {
			for i := range rows.count {
				for j := range columns.count {
					for c := first; c < first+channels; c++ {
						dx.from(n, c, rows.first+i, columns.first+j)[0] += rows.weights[i] * columns.weights[j] * dy.from(n, c, p, q)[0]
					}
				}
			}
		})
	}
}

// gridGradient computes dGrid for one row of points.
func (s *sampler[T]) gridGradient(f *backend.Frame, w *workers.Worker, item int) {
	x, dy, dGrid := s.open(f, &s.x), s.open(f, &s.y), s.open(f, &s.dGrid)
	n, p, channels := item/s.grid.Dims[1], item%s.grid.Dims[1], s.x.Dims[1]
	s.eachPoint(w, s.open(f, &s.grid), &s.x, n, p, func(cells []cell[T], q int) {
		vectors := inVectors(x, dy, channels)
		for c := 0; c < channels && !vectors; c++ {
			differentiate(cells, s.plane(x, dy, n, c, p, q))
		}
		for i := 0; i < len(cells) && vectors; i++ {
			var d [4]T
			r, sums := cells[i].rows(s.plane(x, dy, n, 0, p, q)), vec.OnStack(&d)[:]
			s.dots.Run(1, channels, nil, r[0], r[1], r[2], r[3], r[4], vec.RowsOf(sums, 0), vec.RowsOf(sums[1:], 0), vec.RowsOf(sums[2:], 0), vec.RowsOf(sums[3:], 0))
			cells[i].addSlopes(1, d[0], d[1], d[2], d[3])
		}
		points, uStretch, vStretch := dGrid.from(n, p, q, 0), s.axis(s.x.Dims[3]).stretch, s.axis(s.x.Dims[2]).stretch
		for i, step, next := 0, dGrid.strides[2], dGrid.strides[3]; i < len(cells); i++ {
			points[i*step], points[i*step+next] = cells[i].du*uStretch, cells[i].dv*vStretch
		}
	}, func(rows, columns lerp[T], q int) {
		var alongX, alongY T
		for i := range rows.count {
			for j := range columns.count {
				var sum T
				for c := range channels {
					sum += x.from(n, c, rows.first+i, columns.first+j)[0] * dy.from(n, c, p, q)[0]
				}
				alongX += sum * rows.weights[i] * columns.derivatives[j]
				alongY += sum * rows.derivatives[i] * columns.weights[j]
			}
		}
		dGrid.from(n, p, q, 0)[0], dGrid.from(n, p, q, 1)[0] = alongX, alongY
	})
}
