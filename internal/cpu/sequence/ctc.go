package sequence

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

func proposeCTC(pool *workers.Pool, op *ir.CTC) ([]backend.Choice, error) {
	if op.Input != ir.LogProbabilities || op.X.Type != op.Compute() {
		return nil, fmt.Errorf("x holds %v in %v, not log-probabilities in %v", op.Input, op.X.Type, op.Compute())
	}
	l := newCTCLayout(op, pool.Threads())
	cells := float64(op.X.Dims[0]) * float64(op.X.Dims[1]) * float64(l.places+op.X.Dims[2])
	return []backend.Choice{{Seconds: 2e-9 * cells / float64(l.lanes), Workspace: l.integerBytes + l.lanes*l.laneBytes, Build: func() (backend.Kernel, error) {
		if op.X.Type == ir.F64 {
			return newCTC[float64](l).kernel(pool), nil
		}
		return newCTC[float32](l).kernel(pool), nil
	}}}, nil
}

// ctcLayout divides the workspace: packed copies of the integers, and then the
// rows of each lane. A lane is one task, which takes every lanes-th sample.
type ctcLayout struct {
	*ir.CTC
	// places is the longest path, of labels with a blank around each.
	places, lanes           int
	integerBytes, laneBytes int
}

// margin is the room on each side of a row, where a step looks past the path's ends.
const margin = 2

// The rows of a lane. A row of arrivals for each frame follows them, and then a row of classes.
const (
	emissionRow = iota
	skipRow
	shareRow
	firstStateRow
	secondStateRow
	fixedRows
)

func newCTCLayout(op *ir.CTC, threads int) ctcLayout {
	l := ctcLayout{CTC: op, places: 2*op.LabelLimit() + 1, lanes: min(threads, op.X.Dims[1])}
	l.integerBytes = backend.AlignUp(4 * (op.Labels.Count() + 3*op.X.Dims[1]))
	l.laneBytes = backend.AlignUp(op.X.Type.Size() * ((fixedRows+op.X.Dims[0])*(l.places+2*margin) + op.X.Dims[2]))
	return l
}

// targets is the integers in the workspace; starts has where each sample's labels begin.
type targets struct{ labels, lengths, frames, starts []int32 }

func (l *ctcLayout) targets(f *backend.Frame) targets {
	batch := l.X.Dims[1]
	all := unsafe.Slice((*int32)(f.Workspace), l.integerBytes/4)
	return targets{all[3*batch:][:l.Labels.Count()], all[:batch], all[batch:][:batch], all[2*batch:][:batch]}
}

// gather packs the integers and checks them.
func (l *ctcLayout) gather(f *backend.Frame) error {
	t := l.targets(f)
	pack := func(dst []int32, src *ir.Tensor) {
		columns, elements := src.Dims[src.Rank-1], unsafe.Slice((*int32)(f.Pointer(src)), src.Span())
		for i := range dst {
			dst[i] = elements[i/columns*src.Strides[0]+i%columns*src.Strides[src.Rank-1]]
		}
	}
	pack(t.labels, &l.Labels)
	pack(t.lengths, &l.LabelLengths)
	start := int32(0)
	for b, length := range t.lengths {
		t.frames[b], t.starts[b] = int32(l.X.Dims[0]), start
		if start += length; l.Labels.Rank == 2 {
			start = int32((b + 1) * l.Labels.Dims[1])
		}
	}
	if l.InputLengths.Present() {
		pack(t.frames, &l.InputLengths)
	}
	return l.CheckData(t.labels, t.lengths, t.frames)
}

// ctc runs the forward and backward recursions in logarithms, a frame at a time.
type ctc[T vec.Float] struct {
	ctcLayout
	// step takes the states at a place, its neighbour, the one beyond, the cost of
	// skipping to that one, and the emission. It gives the arrival, ln Σ exp of the
	// three, and the new state, which is the arrival plus the emission.
	step *vec.Kernel
	// share is exp(arrival + state − likelihood).
	share *vec.Kernel
}

func newCTC[T vec.Float](l ctcLayout) *ctc[T] {
	var b expr.Builder
	t := vec.TypeOf[T]()
	row, lowest := vec.Dense(t), -math.MaxFloat32
	if t == ir.F64 {
		lowest = -math.MaxFloat64
	}
	terms := []expr.Value{b.Input(0), b.Input(1), b.Input(2).Add(b.Input(3))}
	peak := terms[0].Apply(expr.Max, terms[1]).Apply(expr.Max, terms[2]).Apply(expr.Max, b.Const(lowest))
	scaled := func(i int) expr.Value { return terms[i].Sub(peak).Apply(expr.Exp) }
	arrival := scaled(0).Add(scaled(1)).Add(scaled(2)).Apply(expr.Log).Add(peak)
	return &ctc[T]{
		l, vec.Compile(b.Program(arrival, arrival.Add(b.Input(4))), t, []vec.Access{row, row, row, row, row}, []vec.Access{row, row}),
		vec.Compile(b.Program(b.Input(0).Add(b.Input(1)).Sub(b.Scalar(0)).Apply(expr.Exp)), t, []vec.Access{row, row}, []vec.Access{row}),
	}
}

func (c *ctc[T]) kernel(pool *workers.Pool) backend.Kernel {
	task := workers.Task(func(f *backend.Frame, _ *workers.Worker, lane int) {
		t := c.targets(f)
		for b := lane; b < c.X.Dims[1]; b += c.lanes {
			s := sample[T]{
				ctc: c, frame: f, b: b, frames: int(t.frames[b]), labels: t.labels[t.starts[b]:][:t.lengths[b]],
				memory: unsafe.Slice((*T)(unsafe.Add(f.Workspace, c.integerBytes+lane*c.laneBytes)), c.laneBytes/c.X.Type.Size()),
				scores: unsafe.Slice((*T)(f.Pointer(&c.X)), c.X.Span()),
			}
			s.run()
		}
	})
	return backend.Kernel{Launch: func(f *backend.Frame) error {
		if err := c.gather(f); err != nil {
			return err
		}
		pool.Run(f, c.lanes, task)
		return nil
	}}
}

type sample[T vec.Float] struct {
	*ctc[T]
	frame          *backend.Frame
	b, frames      int
	labels         []int32
	memory, scores []T
}

func (s *sample[T]) pathLength() int { return 2*len(s.labels) + 1 }

// row returns row i from the place shift, which is within the margin.
func (s *sample[T]) row(i, shift int) []T { return s.memory[i*(s.places+2*margin)+margin+shift:] }

func (s *sample[T]) class(place int) int {
	if place%2 == 0 {
		return s.Blank
	}
	return int(s.labels[place/2])
}

// frameScores returns the memory from a frame's first score on.
func (s *sample[T]) frameScores(t int) []T { return s.scores[t*s.X.Strides[0]+s.b*s.X.Strides[1]:] }

// begin makes every state impossible but that of one place.
func (s *sample[T]) begin(place int) {
	never := T(math.Inf(-1))
	for _, i := range [...]int{firstStateRow, secondStateRow} {
		row := s.row(i, -margin)[:s.pathLength()+2*margin]
		for j := range row {
			row[j] = never
		}
	}
	s.row(firstStateRow, 0)[place] = 0
}

// advance takes the states through frame t, on the given turn, from the
// neighbours on one side (−1 or 1). It returns the new states.
func (s *sample[T]) advance(t, turn, side int, arrivals []T) []T {
	scores, emissions := s.frameScores(t), s.row(emissionRow, 0)
	for place := range s.pathLength() {
		emissions[place] = scores[s.class(place)*s.X.Strides[2]]
	}
	from, to := firstStateRow+turn%2, firstStateRow+1-turn%2
	rows := func(row []T) vec.Rows { return vec.RowsOf(row, 0) }
	s.step.Run(1, s.pathLength(), nil, rows(s.row(from, 0)), rows(s.row(from, side)), rows(s.row(from, 2*side)),
		rows(s.row(skipRow, 1+side)), rows(emissions), rows(arrivals), rows(s.row(to, 0)))
	return s.row(to, 0)
}

func (s *sample[T]) run() {
	last, skips := s.pathLength()-1, s.row(skipRow, 0)
	for place := range last + 1 + margin {
		if skips[place] = T(math.Inf(-1)); place >= 2 && place <= last && s.class(place) != s.class(place-2) {
			skips[place] = 0
		}
	}
	s.begin(0)
	states := s.row(firstStateRow, 0)
	for t := range s.frames {
		states = s.advance(t, t, -1, s.row(fixedRows+t, 0))
	}
	likelihood := float64(states[last])
	if last > 0 {
		likelihood = logAdd(likelihood, float64(states[last-1]))
	}
	s.Loss.Type.Store(unsafe.Add(s.frame.Pointer(&s.Loss), s.b*s.Loss.Strides[0]*s.Loss.Type.Size()), -likelihood)
	if s.Gradient.Present() {
		s.differentiate(likelihood)
	}
}

func logAdd(a, b float64) float64 {
	if peak := max(a, b); !math.IsInf(peak, -1) {
		return peak + math.Log1p(math.Exp(min(a, b)-peak))
	}
	return a
}

func (s *sample[T]) differentiate(likelihood float64) {
	g, classes := &s.Gradient, s.row(fixedRows+s.X.Dims[0], -margin)[:s.X.Dims[2]]
	s.begin(s.pathLength() - 1)
	for t := s.X.Dims[0] - 1; t >= 0; t-- {
		if t < s.frames && !math.IsInf(likelihood, -1) {
			shares := s.row(shareRow, 0)[:s.pathLength()]
			states := s.advance(t, s.frames-1-t, 1, shares)
			s.share.Run(1, len(shares), []float64{likelihood}, vec.RowsOf(s.row(fixedRows+t, 0), 0), vec.RowsOf(states, 0), vec.RowsOf(shares, 0))
			s.slopes(classes, shares, s.frameScores(t))
		} else {
			clear(classes)
		}
		vec.Store(unsafe.Add(s.frame.Pointer(g), (t*g.Strides[0]+s.b*g.Strides[1])*g.Type.Size()), g.Type, g.Strides[2], classes)
	}
}

// slopes sets a frame's gradient from the share of each place in the path.
func (s *sample[T]) slopes(classes, shares, scores []T) {
	if s.With == ir.Logits {
		vec.Load(classes, unsafe.Pointer(&scores[0]), s.X.Type, s.X.Strides[2])
		vec.Apply(expr.Exp, classes, classes, nil)
	} else {
		clear(classes)
	}
	for place, share := range shares {
		class := s.class(place)
		if s.With == ir.Probabilities && share != 0 {
			share = T(float64(share) * math.Exp(-float64(scores[class*s.X.Strides[2]])))
		}
		classes[class] -= share
	}
}
