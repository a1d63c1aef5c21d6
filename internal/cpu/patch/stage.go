package patch

import (
	"math"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/block"
	"github.com/tenslet/tenslet/internal/cpu/gather"
	"github.com/tenslet/tenslet/internal/cpu/taps"
	"github.com/tenslet/tenslet/internal/cpu/ukernel"
	"github.com/tenslet/tenslet/internal/ir"
)

// axis says what the results along one spatial axis read. They take turns among
// the phases, and output q of each reads within reach of origin + q·stride.
type axis struct {
	phases                         []taps.Line
	outputs, origin, stride, reach int
}

func newAxis(c *ir.Conv, which int) axis {
	forward := taps.Forward(c, which)
	a := axis{phases: []taps.Line{forward}, outputs: c.Y.Dims[2+which], origin: math.MaxInt, stride: forward.Stride}
	if c.Pass == ir.BackwardData {
		a.phases, a.outputs, a.stride = nil, block.Count(c.X.Dims[2+which], forward.Stride), 1
		for phase := range forward.Stride {
			a.phases = append(a.phases, taps.Reaching(forward, phase))
		}
	}
	last := math.MinInt
	for _, t := range a.phases {
		if t.Count > 0 {
			a.origin, last = min(a.origin, t.Origin), max(last, t.Origin+(t.Count-1)*t.Dilation)
		}
	}
	a.reach = last - a.origin + 1
	return a
}

// extent is the inputs that so many outputs read.
func (a *axis) extent(outputs int) int { return (outputs-1)*a.stride + a.reach }

// window is part of an image, and of the padding around it.
type window struct {
	image          int
	channels, rows block.Range
	left           int
}

// loop is one axis of a copy: a count, the bytes between steps in the patch, and the elements in the tensor.
type loop struct{ count, bytes, stride int }

// stager copies windows of a tensor to a patch: as planes, or with the channels interleaved.
type stager struct {
	k                    *ukernel.Kernels
	tensor               *ir.Tensor
	channel, row, column loop
	planar               bool
	mover                gather.Mover
	watch                *gather.Gatherer
}

func newStager(k *ukernel.Kernels, t *ir.Tensor, channels, rows, columns int, interleave bool) stager {
	s := stager{
		k: k, tensor: t, planar: !interleave && (t.Strides[4] <= t.Strides[1] || t.Dims[1] == 1), watch: gather.Watch(k, t, []int{0, 3, 4}, []int{1}),
		channel: loop{channels, size, t.Strides[1]}, row: loop{rows, columns * size, t.Strides[3]}, column: loop{columns, size, t.Strides[4]},
	}
	if s.planar {
		s.channel.bytes, s.mover = block.OddLines(rows*s.row.bytes), gather.NewMover(k, t.Type, s.row.stride, s.column.stride)
		return s
	}
	if s.column.bytes = channels * size; channels >= k.Lanes {
		s.column.bytes = block.OddLines(s.column.bytes)
	}
	s.row.bytes, s.mover = columns*s.column.bytes, gather.NewMover(k, t.Type, s.column.stride, s.channel.stride)
	return s
}

func (s *stager) offset(channel, row, column int) int {
	return channel*s.channel.bytes + row*s.row.bytes + column*s.column.bytes
}

// planes is how many the patch has, and the bytes between them.
func (s *stager) planes() (count, bytes int) {
	if s.planar {
		return s.channel.count, s.channel.bytes
	}
	return 1, s.row.count * s.row.bytes
}

func (s *stager) bytes() int {
	count, bytes := s.planes()
	return count * bytes
}

// clear zeroes a patch. The padding at the sides then stays zero.
func (s *stager) clear(at unsafe.Pointer) { clear(unsafe.Slice((*byte)(at), s.bytes())) }

func inside(r block.Range, count int) block.Range {
	from := min(max(r.From, 0), r.To)
	return block.Range{From: from, To: max(min(r.To, count), from)}
}

// stage fills a patch that was cleared, and has since held only windows with the same left side.
func (s *stager) stage(f *backend.Frame, at, temp unsafe.Pointer, w window) {
	t := s.tensor
	rows, columns := inside(w.rows, t.Dims[3]), inside(block.Span(w.left, s.column.count), t.Dims[4])
	planes, planeBytes := s.planes()
	for _, margin := range [...]block.Range{{From: w.rows.From, To: rows.From}, w.rows.After(rows)} {
		if margin.Len() > 0 {
			s.k.Zero(unsafe.Add(at, (margin.From-w.rows.From)*s.row.bytes), planeBytes, planes, margin.Len()*s.row.bytes/size)
		}
	}
	channel, row, column := s.channel, s.row, s.column
	channel.count, row.count, column.count = w.channels.Len(), rows.Len(), columns.Len()
	outer, lines, lanes := row, column, channel
	if s.planar {
		outer, lines, lanes = channel, row, column
	}
	first, base := w.image*t.Strides[0]+w.channels.From*channel.stride+rows.From*row.stride+columns.From*column.stride, f.Pointer(t)
	to := gather.Target{LineBytes: lines.bytes, Temp: temp}
	for i := 0; i < outer.count && lines.count > 0 && lanes.count > 0; i++ {
		to.At = unsafe.Add(at, s.offset(0, rows.From-w.rows.From, columns.From-w.left)+i*outer.bytes)
		s.mover.Move(&to, base, first+i*outer.stride, lines.count, lanes.count)
	}
}

// foresee lists what stage will read.
func (s *stager) foresee(to *gather.Footprint, f *backend.Frame, w window) {
	if t, rows := s.tensor, inside(w.rows, s.tensor.Dims[3]); rows.Len() > 0 {
		s.watch.Foresee(to, f.Pointer(t), 0, rows.Shifted(w.image*t.Dims[3]).Times(t.Dims[4]), w.channels, gather.Whole)
	}
}

// cycles estimates the time to stage a whole patch.
func (s *stager) cycles() float64 {
	lines, lanes := s.column.count, s.channel.count
	if s.planar {
		lines, lanes = s.row.count, s.column.count
	}
	return float64(s.channel.count*s.row.count*s.column.count) * s.mover.Cycles(lines, lanes)
}
