package main

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/bench"
	"github.com/tenslet/tenslet/internal/cuda"
	"github.com/tenslet/tenslet/internal/cuda/driver"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/optest"
	"github.com/tenslet/tenslet/internal/plan"
)

const (
	vendorSolver = "vendor"
	// A timed graph runs the problem on each of dataSets copies of its tensors, so that inputs do not stay in L2.
	dataSets = 4
	rounds   = 9
	// launchNoise is how many seconds the host may add to a single run.
	launchNoise = 100e-6
)

// withVendor is the GPU with one more solver, which wraps the vendor's library for one problem.
type withVendor struct {
	backend.Device
	vendor backend.Solver
}

func (a *withVendor) Solvers() []backend.Solver {
	return append(slices.Clip(a.Device.Solvers()), a.vendor)
}

// vendorChoices lists a vendor's kernels for a problem.
type vendorChoices func(op ir.Op, exact bool) ([]backend.Choice, error)

// timedPlan is a plan, captured in a CUDA graph, and its time for one run.
type timedPlan struct {
	*plan.Plan
	graph   driver.Graph
	seconds float64
}

func byTime(a, b *timedPlan) int { return cmp.Compare(a.seconds, b.seconds) }

// comparison is one problem's plans and data.
type comparison struct {
	name string
	task
	op              ir.Op
	queue           *plan.Queue
	stream          *cuda.Stream
	fixture         *optest.Fixture
	ours, baselines []*timedPlan // ours starts with the cost model's choice
	runs            int          // in each graph
	measured        bool
	err             error
}

// unfused is a fused convolution without its epilogue, which is its baseline. It is nil for other problems.
func (c *comparison) unfused() *ir.Conv {
	conv, ok := c.op.(*ir.Conv)
	if !ok || conv.Program.Empty() {
		return nil
	}
	conv = ir.Clone(conv)
	conv.Formula = ir.Formula{}
	return conv
}

// prepare builds the plans and checks ours. It times nothing, so problems are prepared in parallel.
func (c *comparison) prepare(device *cuda.Device, vendor vendorChoices, o options) (err error) {
	a := c.beside(device, vendor)
	if c.queue, err = plan.NewQueue(a); err != nil {
		return err
	}
	c.stream, _ = c.queue.Stream.(*cuda.Stream)
	if err := c.stream.Begin(); err != nil {
		return err
	}
	defer c.stream.End()
	if err := c.build(a, o.choices); err != nil {
		return err
	}
	if c.fixture, err = optest.NewFixture(c.queue, c.op, optest.Case{}, optest.Reals, 1); err != nil {
		return err
	}
	// A vendor's first run loads its kernels.
	for _, e := range c.baselines {
		if err := c.queue.Run(e.Plan, c.fixture.Args()); err != nil {
			return err
		}
	}
	if err := errors.Join(c.stream.Wait(), c.queue.Release()); err != nil {
		return err
	}
	return c.fixture.Check(c.ours[0].Plan)
}

// beside adds a vendor that takes the whole problem, but none of the steps that tenslet expands it into.
// The planner shows its solvers a copy of the operation, so that is known by its text.
func (c *comparison) beside(device backend.Device, choices vendorChoices) backend.Device {
	return &withVendor{device, backend.Solver{Name: vendorSolver, Propose: func(op ir.Op) ([]backend.Choice, error) {
		if ir.Format(op) != ir.Format(c.op) || c.unfused() != nil {
			return nil, backend.ErrOtherOp
		}
		return choices(op, c.exact)
	}}}
}

// build compiles the baselines, and the first few of tenslet's choices.
func (c *comparison) build(device backend.Device, choices int) error {
	allowed := plan.Options{Allow: backend.AnyMathMode}
	if c.exact {
		allowed.Allow &^= backend.TF32 | backend.FastAccum
	}
	best, err := plan.Select(device, ir.GraphOf(c.op), allowed)
	if err != nil {
		return err
	}
	for _, selection := range best.Alternatives() {
		side := &c.ours
		if selection.ChoiceID.Solver == vendorSolver {
			side = &c.baselines
		} else if len(c.ours) >= choices || selection.Seconds > 4*best.Seconds {
			continue
		}
		p, err := selection.Build()
		if err != nil {
			return err
		}
		*side = append(*side, &timedPlan{Plan: p})
	}
	if unfused := c.unfused(); unfused != nil {
		p, err := plan.Compile(device, ir.GraphOf(unfused), allowed)
		if err != nil {
			return err
		}
		c.baselines = []*timedPlan{{Plan: p}}
	}
	if c.baselines == nil {
		return fmt.Errorf("the vendor offers nothing:\n%s", best.Explain())
	}
	return nil
}

// close frees the tensors and the stream, and keeps the times.
func (c *comparison) close() (err error) {
	if c.fixture != nil {
		err = c.fixture.Close()
	}
	if c.queue != nil {
		err = errors.Join(err, c.queue.Close())
	}
	c.fixture, c.queue = nil, nil
	return err
}

// measure times every plan once, and those that may be the fastest as graphs.
// Then it alternates between the cost model's choice and the fastest baseline.
func (c *comparison) measure(memory *arena) error {
	all := slices.Concat(c.ours, c.baselines)
	sets, err := c.copies(memory, slices.MaxFunc(all, func(a, b *timedPlan) int { return a.Workspace - b.Workspace }).Workspace)
	if err != nil {
		return err
	}
	for _, e := range all {
		once, err := c.stream.Time(func() error { return c.queue.Run(e.Plan, &sets[0]) })
		if err != nil {
			return err
		}
		e.seconds = once.Seconds()
	}
	fastest := slices.MinFunc(c.baselines, byTime).seconds
	c.baselines = slices.DeleteFunc(c.baselines, func(e *timedPlan) bool { return e.seconds > 1.5*fastest+launchNoise })
	c.runs = runsInGraph(min(fastest, c.ours[0].seconds), max(fastest, c.ours[0].seconds))
	all = slices.Concat(c.ours, c.baselines)
	for _, e := range all {
		if err := c.capture(e, sets); err != nil {
			return err
		}
		defer func() { _ = e.graph.Destroy() }()
	}
	if err := c.replay(all, 2, slices.Min); err != nil {
		return err
	}
	slices.SortStableFunc(c.baselines, byTime)
	return c.replay([]*timedPlan{c.ours[0], c.baselines[0]}, rounds, bench.Median)
}

// arena is the device memory of the comparison that is being measured. Allocating it for each would take longer than timing.
type arena struct {
	device backend.Device
	start  unsafe.Pointer
	bytes  int
}

func (a *arena) reserve(bytes int) (err error) {
	if bytes <= a.bytes {
		return nil
	}
	if a.start != nil {
		if err := a.device.Free(a.start); err != nil {
			return err
		}
	}
	a.bytes = 0
	if a.start, err = a.device.Alloc(bytes); err == nil {
		a.bytes = bytes
	}
	return err
}

// copies returns arguments for each data set, sharing one workspace.
func (c *comparison) copies(memory *arena, workspace int) (sets []plan.Args, err error) {
	operands, used := ir.Operands(c.op), backend.AlignUp(workspace)
	total := used
	for _, o := range operands {
		total += dataSets * backend.AlignUp(o.Bytes())
	}
	if err := memory.reserve(total); err != nil {
		return nil, err
	}
	original := *c.fixture.Args()
	original.Workspace, original.WorkspaceBytes = memory.start, workspace
	for range dataSets {
		args := original
		args.Buffers = slices.Clone(original.Buffers)
		for _, o := range operands {
			args.Buffers[o.Buffer], used = unsafe.Add(memory.start, used), used+backend.AlignUp(o.Bytes())
			err = cmp.Or(err, c.stream.Handle().Copy(args.Buffers[o.Buffer], original.Buffers[o.Buffer], o.Bytes()))
		}
		sets = append(sets, args)
	}
	return sets, err
}

// runsInGraph makes the faster side's graph last about 400 µs. All of a problem's graphs have as many runs, to share their launch's cost alike.
func runsInGraph(faster, slower float64) int {
	if slower > 2e-3 {
		return 1
	}
	return dataSets * min(max(int(400e-6/dataSets/max(faster, 1e-6)), 1), 8)
}

func (c *comparison) capture(e *timedPlan, sets []plan.Args) (err error) {
	e.graph, err = c.stream.Handle().Capture(func() (err error) {
		for i := 0; i < c.runs && err == nil; i++ {
			err = c.queue.Run(e.Plan, &sets[i%dataSets])
		}
		return err
	})
	return err
}

// replay launches the plans' graphs in turn for some rounds, with events between them, and summarises each one's times.
func (c *comparison) replay(plans []*timedPlan, rounds int, summary func([]float64) float64) (err error) {
	events := make([]driver.Event, rounds*len(plans)+1)
	for i := range events {
		if events[i], err = driver.NewEvent(); err != nil {
			return err
		}
		defer func() { _ = events[i].Destroy() }()
	}
	stream := c.stream.Handle()
	// Time gives the host a head start.
	_, err = c.stream.Time(func() error {
		err := events[0].Record(stream)
		for i, event := range events[1:] {
			err = cmp.Or(err, plans[i%len(plans)].graph.Launch(stream), event.Record(stream))
		}
		return err
	})
	for i, e := range plans {
		var times []float64
		for at := i; at < len(events)-1; at += len(plans) {
			elapsed, sinceErr := events[at+1].Since(events[at])
			times, err = append(times, elapsed.Seconds()/float64(c.runs)), cmp.Or(err, sinceErr)
		}
		e.seconds = summary(times)
	}
	return err
}
