package compare

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"time"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cabi/handover"
	"github.com/tenslet/tenslet/internal/cabi/report"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/plan"
)

// buffer is one of the program's, as a graph uses it.
type buffer struct {
	number        ir.Buffer
	address       unsafe.Pointer
	bytes         int
	read, written []ir.Operand
	// An output has what the program had there, what each library makes of that, and what the vendor makes of poison.
	before, ours, theirs, poisoned []byte
}

func (b *buffer) overlaps(other *buffer) bool {
	return uintptr(b.address) < uintptr(other.address)+uintptr(other.bytes) && uintptr(other.address) < uintptr(b.address)+uintptr(b.bytes)
}

// buffersOf lists the caller's buffers. An operand counts as read only if the graph has not written its buffer yet.
func buffersOf(g *ir.Graph, addresses []unsafe.Pointer) (buffers []*buffer) {
	for _, op := range g.Ops {
		operands := slices.DeleteFunc(ir.Operands(op), func(o ir.Operand) bool { return g.Temporary[o.Buffer] || o.Count() == 0 })
		for _, writes := range []bool{false, true} {
			for _, o := range operands {
				i := slices.IndexFunc(buffers, func(b *buffer) bool { return b.number == o.Buffer })
				if i < 0 {
					i, buffers = len(buffers), append(buffers, &buffer{number: o.Buffer, address: addresses[o.Buffer]})
				}
				b := buffers[i]
				b.bytes = max(b.bytes, o.Offset*o.Type.Size()+o.Bytes())
				o.Name = op.Name() + "'s " + o.Name
				if writes && o.Written {
					b.written = append(b.written, o)
				} else if !writes && o.Read && !slices.ContainsFunc(b.written, func(w ir.Operand) bool { return w.SameView(*o.Tensor) }) {
					b.read = append(b.read, o)
				}
			}
		}
	}
	return buffers
}

// hasIndirection reports whether a graph takes offsets from memory, as for ragged tensors and arrays of pointers.
func hasIndirection(g *ir.Graph) bool {
	return slices.ContainsFunc(g.Ops, func(op ir.Op) bool {
		switch op := op.(type) {
		case *ir.Gather:
			return !g.Temporary[op.Memory.Buffer]
		case *ir.Scatter:
			return op.Open && !g.Temporary[op.Memory.Buffer]
		}
		return false
	})
}

// measurement is a trial in progress.
type measurement struct {
	*trial
	buffers, outputs []*buffer
	private          uintptr
}

// measure runs both libraries on the program's buffers, and leaves those as it found them.
func (t *trial) measure(rival handover.Rival, c *report.Comparison) error {
	if hasIndirection(t.plan.Graph()) {
		return errors.New("only the device knows the extent of its tensors")
	}
	m := &measurement{trial: t, buffers: buffersOf(t.plan.Graph(), t.args.Buffers), private: rival.Private}
	for _, b := range m.buffers {
		if b.address == nil {
			return errors.New("a pointer is null")
		} else if b.written != nil {
			m.outputs = append(m.outputs, b)
		}
	}
	return t.runner.OutsideCapture(func() error { return m.run(rival, c) })
}

// run has the vendor go first, since only that run is sure to find its scratch tensors as the program left them.
func (m *measurement) run(rival handover.Rival, c *report.Comparison) (err error) {
	if err := m.download(func(b *buffer) *[]byte { return &b.before }); err != nil {
		return err
	}
	err = rival.Run()
	if _, ran := errors.AsType[handover.Status](err); err != nil && !ran {
		return err
	}
	defer func() { err = errors.Join(err, m.restore()) }()
	if err != nil {
		return err
	}
	if err := cmp.Or(m.download(func(b *buffer) *[]byte { return &b.theirs }), m.restore()); err != nil {
		return err
	}
	err = m.runner.Do(func(q *plan.Queue) error { return q.Run(m.plan, &m.args) })
	if err = cmp.Or(err, m.download(func(b *buffer) *[]byte { return &b.ours })); err != nil {
		return err
	}
	if c.Seconds, c.VendorSeconds, err = m.time(rival); err != nil || isRandom(m.plan.Graph()) {
		return err
	}
	return m.judge(rival, c)
}

func (m *measurement) restore() error { return m.upload(func(b *buffer) []byte { return b.before }) }

func (m *measurement) download(into func(*buffer) *[]byte) error {
	return m.runner.Do(func(q *plan.Queue) (err error) {
		for _, b := range m.outputs {
			*into(b) = make([]byte, b.bytes)
			err = cmp.Or(err, q.Stream.Download(*into(b), b.address))
		}
		return err
	})
}

func (m *measurement) upload(from func(*buffer) []byte) error {
	return m.runner.Do(func(q *plan.Queue) (err error) {
		for _, b := range m.outputs {
			err = cmp.Or(err, q.Stream.Upload(b.address, from(b)))
		}
		return err
	})
}

// poisonByte makes an ordinary number of every type, so that an element that the vendor reads and updates does not keep it.
const poisonByte = 0x3b

// runPoisoned finds the elements that the vendor leaves alone, such as padded rows, in the outputs that nothing reads.
func (m *measurement) runPoisoned(rival handover.Rival) error {
	isRead := func(b *buffer) bool {
		return slices.ContainsFunc(m.buffers, func(other *buffer) bool { return other.read != nil && other.overlaps(b) })
	}
	err := m.upload(func(b *buffer) []byte {
		if isRead(b) {
			return b.before
		}
		return slices.Repeat([]byte{poisonByte}, b.bytes)
	})
	if err == nil {
		err = rival.Run()
	}
	err = cmp.Or(err, m.download(func(b *buffer) *[]byte { return &b.poisoned }), m.restore())
	for _, b := range m.outputs {
		if isRead(b) {
			b.poisoned = nil
		}
	}
	return err
}

// A time is the least of so many, taken in turns. One that is long enough needs no more.
const (
	timings  = 5
	longTime = 20 * time.Millisecond
)

func (m *measurement) time(rival handover.Rival) (ours, theirs float64, err error) {
	best := [2]time.Duration{math.MaxInt64, math.MaxInt64}
	err = m.runner.Do(func(q *plan.Queue) error {
		for i := 0; i < timings && (i == 0 || min(best[0], best[1]) < longTime); i++ {
			for side, run := range [...]func() error{func() error { return q.Run(m.plan, &m.args) }, rival.Run} {
				took, err := q.Stream.Time(run)
				if err != nil {
					return err
				}
				best[side] = min(best[side], max(took, 1))
			}
		}
		return nil
	})
	if err != nil {
		return 0, 0, err
	}
	return best[0].Seconds(), best[1].Seconds(), nil
}

// judge fills in the output whose difference is the greatest part of its bound. Before it finds fault, it leaves out what the vendor does
// not write. And since rounding is large beside a sum that cancels, it adds what the output moves by when each input moves by a rounding.
func (m *measurement) judge(rival handover.Rival, c *report.Comparison) (err error) {
	unit := roundoff(m.plan.Graph(), m.plan.Allowed()&backend.TF32 != 0 && !m.device.Info().HostMemory)
	if m.worst(c, unit, nil); !c.Disagrees() {
		return nil
	}
	var perturbed map[*buffer][]byte
	if err = m.runPoisoned(rival); err == nil {
		perturbed, err = m.runPerturbed(unit)
	}
	if err != nil {
		err, c.Difference = fmt.Errorf("%s differs by %.3g, which could not be examined: %w", c.Output, c.Difference, err), 0
	} else if m.worst(c, unit, perturbed) == 0 {
		err = errors.New("the vendor's library wrote none of its outputs")
	}
	return err
}

// worst returns the number of elements compared.
func (m *measurement) worst(c *report.Comparison, unit float64, perturbed map[*buffer][]byte) (compared int) {
	c.Output, c.Difference, c.Bound = "", 0, 0
	for _, b := range m.outputs {
		for _, o := range b.written {
			if uintptr(b.address) == m.private {
				continue
			}
			d := differ(o, b.ours, b.theirs, b.poisoned, hasPaddedRows(m.plan.Graph(), o.Desc))
			difference, bound := d.relative(o.Type), boundOf(o.Type, unit)
			if perturbed != nil && o.Type.IsFloat() && d.scale > 0 {
				bound = min(bound+roundings*differ(o, perturbed[b], b.ours, nil, false).finite/d.scale, math.MaxFloat32/2)
			}
			if compared += d.count; c.Output == "" || difference/bound > c.Difference/c.Bound {
				c.Output, c.Difference, c.Bound = o.Name, difference, bound
				c.Worst = fmt.Sprintf("%.6g against %.6g", d.worst[0], d.worst[1])
			}
		}
	}
	return compared
}

// runPerturbed runs the plan on copies of its buffers, whose floats are off by a relative amount, and returns the outputs.
func (m *measurement) runPerturbed(unit float64) (outputs map[*buffer][]byte, err error) {
	args, outputs, random := m.args, map[*buffer][]byte{}, rand.New(rand.NewPCG(1, 1))
	args.Buffers = slices.Clone(args.Buffers)
	err = m.runner.Do(func(q *plan.Queue) (err error) {
		for _, b := range m.buffers {
			floats := slices.DeleteFunc(slices.Clone(b.read), func(o ir.Operand) bool { return !o.Type.IsFloat() })
			if len(floats) == 0 && b.written == nil {
				continue
			}
			data := slices.Clone(b.before)
			if data == nil {
				data = make([]byte, b.bytes)
				err = q.Stream.Download(data, b.address)
			}
			original := slices.Clone(data)
			for _, o := range floats {
				eachElement(o, func(at int) {
					o.Type.Store(unsafe.Pointer(&data[at]), o.Type.Load(unsafe.Pointer(&original[at]))*(1+unit*float64(2*random.IntN(2)-1)))
				})
			}
			memory, failure := m.device.Alloc(b.bytes)
			if failure != nil {
				return failure
			}
			defer func() { err = errors.Join(err, m.device.Free(memory)) }()
			if err := cmp.Or(err, q.Stream.Upload(memory, data)); err != nil {
				return err
			}
			args.Buffers[b.number], outputs[b] = memory, data
		}
		err = q.Run(m.plan, &args)
		for _, b := range m.outputs {
			err = cmp.Or(err, q.Stream.Download(outputs[b], args.Buffers[b.number]))
		}
		return err
	})
	return outputs, err
}
