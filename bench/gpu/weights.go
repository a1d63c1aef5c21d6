package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"sync"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/bench"
	"github.com/tenslet/tenslet/internal/cuda"
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/cuda/mixed"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/optest"
	"github.com/tenslet/tenslet/internal/plan"
)

// weightRow is a layer with narrow weights. Its baseline is the same layer in f16.
type weightRow struct {
	group   string
	m, k, n int
	// a is the activations' type, and b the rest of the problem.
	a, b string
}

func (r weightRow) name() string { return fmt.Sprintf("%s/%dx%dx%d", r.group, r.m, r.k, r.n) }

func (r weightRow) problems() [2]string {
	return [2]string{
		fmt.Sprintf("scaled-matmul a=%s[%d,%d] %s", r.a, r.m, r.k, r.b),
		fmt.Sprintf("matmul a=f16[%d,%d] b=f16[%[2]d,%d]:t", r.m, r.k, r.n),
	}
}

func weightRows(narrow, wide int, manyRows ...int) (rows []weightRow) {
	add := func(group, a string, k, n int, b string, ms ...int) {
		for _, m := range ms {
			rows = append(rows, weightRow{group, m, k, n, a, fmt.Sprintf(b, n, k, k/2, k/128, k/32, k/16)})
		}
	}
	const int4 = "b=u8[%[3]d,%[1]d]:t:const bpacking=int4 bscale=f16[%[4]d,%[1]d]:const"
	add("int4", "f16", narrow, wide, int4, 1, 2, 4, 8, 16)
	add("int4", "f16", wide, narrow, int4, 1, 8, 16)
	add("int4-prefill", "f16", narrow, wide, int4, manyRows...)
	add("int4-prefill", "f16", wide, narrow, int4, manyRows[len(manyRows)/2])
	add("int4-square", "f16", narrow, narrow, int4, 1, 16)
	add("int4-small", "f16", narrow/8*3, wide/8*5, int4, 1, 16)
	add("int4-small", "f16", narrow/8*5, narrow/4, int4, 1, 16)
	add("int4-bf16-zeros", "bf16", narrow, wide, "b=u8[%[3]d,%[1]d]:t:const bpacking=uint4 bscale=bf16[%[4]d,%[1]d]:const bzero=u8[%[4]d,%[1]d]:const", 1, 16)
	add("int4-f32", "f32", narrow, wide, "b=u8[%[3]d,%[1]d]:t:const bpacking=uint4 bscale=f32[%[5]d,%[1]d]:const bzero=u8[1]:const", 1, 16)
	add("int4-as-stored", "f16", narrow, wide, "b=u8[%[3]d,%[1]d]:t bpacking=int4 bscale=f16[%[4]d,%[1]d]:t", 1, 16)
	add("int8", "f16", narrow, wide, "b=i8[%[2]d,%[1]d]:t:const bscale=f32[1,%[1]d]:const", 1, 16)
	add("nvfp4", "bf16", narrow, wide, "b=u8[%[3]d,%[1]d]:t:const bpacking=e2m1 bscale=e4m3[%[6]d,%[1]d]:const", 1, 16)
	add("mxfp8", "bf16", narrow, wide, "b=e4m3[%[2]d,%[1]d]:t:const bscale=u8[%[5]d,%[1]d]:const", 1, 16)
	return rows
}

// rotation is a problem's checked plans. They take turns on copies of its tensors, prepared ones included, that together overflow L2.
type rotation struct {
	spec    optest.Case
	allow   backend.MathMode
	op      ir.Op
	queue   *plan.Queue
	fixture *optest.Fixture
	plans   []*plan.Plan
	sets    []plan.Args
	owned   []unsafe.Pointer
	err     error
}

// prepare builds and checks the first so many of the choices of a solver.
func (r *rotation) prepare(device backend.Device, problem, solver string, choices int) (err error) {
	if r.op, err = ir.Parse(problem); err != nil {
		return err
	}
	if r.queue, err = plan.NewQueue(device); err != nil {
		return err
	}
	if err := r.queue.Stream.Begin(); err != nil {
		return err
	}
	defer r.queue.Stream.End()
	best, err := plan.Select(device, ir.GraphOf(r.op), plan.Options{Allow: r.allow})
	if err != nil {
		return err
	}
	if r.fixture, err = optest.NewFixture(r.queue, r.op, r.spec, optest.Reals, 1); err != nil {
		return err
	}
	for _, s := range best.Alternatives() {
		if len(r.plans) < choices && regexp.MustCompile(solver).MatchString(s.ChoiceID.Solver) {
			p, err := s.Build()
			if err == nil && s.ChoiceID.Solver != vendorSolver { // some of which accumulate in half precision
				err = r.fixture.Check(p)
			}
			if r.plans = append(r.plans, p); err != nil {
				return fmt.Errorf("%v: %w", s.ChoiceID, err)
			}
		}
	}
	if r.plans == nil {
		return fmt.Errorf("%s offers nothing:\n%s", solver, best.Explain())
	}
	return nil
}

// copyTensors makes the sets. The plans all prepare the same bytes, so they share those.
func (r *rotation) copyTensors(totalBytes int) (err error) {
	const leastSets, mostSets = 2, 64
	alloc := func(bytes int) unsafe.Pointer {
		p, allocErr := r.queue.Device.Alloc(bytes)
		r.owned, err = append(r.owned, p), cmp.Or(err, allocErr)
		return p
	}
	args := *r.fixture.Args()
	args.WorkspaceBytes = slices.MaxFunc(r.plans, func(a, b *plan.Plan) int { return a.Workspace - b.Workspace }).Workspace
	args.Workspace, args.Prepared = alloc(args.WorkspaceBytes), true
	r.sets = slices.Repeat([]plan.Args{args}, min(max(totalBytes/ir.Traffic(r.op), leastSets), mostSets))
	for i := range r.sets {
		r.sets[i].Buffers = make([]unsafe.Pointer, r.plans[0].Buffers())
	}
	for _, o := range ir.Operands(r.op) {
		data := make([]byte, o.Bytes())
		err = cmp.Or(err, r.queue.Stream.Download(data, args.Buffers[o.Buffer]))
		for _, set := range r.sets {
			if set.Buffers[o.Buffer] = alloc(len(data)); err == nil {
				err = r.queue.Stream.Upload(set.Buffers[o.Buffer], data)
			}
		}
	}
	for _, set := range r.sets {
		for _, preparation := range r.plans[0].Preparations {
			if set.Buffers[preparation.Buffer] = alloc(preparation.Bytes); err == nil {
				err = preparation.Run(r.queue, set.Buffers)
			}
		}
	}
	return err
}

// seconds times one run of a plan, as the median of some passes over the sets. Where it can, it replays them as a CUDA graph.
func (r *rotation) seconds(p *plan.Plan, passes int) (float64, error) {
	runs, stream := len(r.sets)*passes, r.queue.Stream
	queue := func() (err error) {
		for i := 0; i < runs && err == nil; i++ {
			err = r.queue.Run(p, &r.sets[i%len(r.sets)])
		}
		return err
	}
	if err := stream.Begin(); err != nil {
		return 0, err
	}
	defer stream.End()
	if err := queue(); err != nil {
		return 0, err
	}
	if recorder, ok := stream.(backend.Recorder); ok {
		recording, err := recorder.Record(queue)
		if err != nil {
			return 0, err
		}
		defer func() { _ = recording.Close() }()
		queue = recording.Replay
	}
	times := make([]float64, passes)
	for i := range times {
		elapsed, err := stream.Time(queue)
		if times[i] = elapsed.Seconds() / float64(runs); err != nil {
			return 0, err
		}
	}
	return bench.Median(times), nil
}

func (r *rotation) close() (err error) {
	for _, p := range r.owned {
		err = errors.Join(err, r.queue.Device.Free(p))
	}
	if r.fixture != nil {
		err = errors.Join(err, r.fixture.Close())
	}
	if r.queue != nil {
		err = errors.Join(err, r.queue.Close())
	}
	return err
}

// weightsComparison times tenslet's narrow weights against a baseline solver's f16 ones.
type weightsComparison struct {
	device   backend.Device
	limits   *gpu.Limits
	baseline string
	passes   int
	options
}

// compareWeights runs the feed-forward layers of a Llama of 8 billion parameters.
func compareWeights(device *cuda.Device, v *vendors, o options) error {
	vendor := backend.SolverOf(vendorSolver, 0, func(op *ir.Matmul) ([]backend.Choice, error) { return v.choices(op, false) })
	return weightsComparison{&withVendor{device, vendor}, device.Limits(), vendorSolver, 3, o}.run(weightRows(4096, 14336, 32, 64, 128, 512, 4096), os.Stdout)
}

func (w weightsComparison) run(rows []weightRow, out io.Writer) (err error) {
	pattern, err := regexp.Compile(w.only)
	if err != nil {
		return err
	}
	mixed.MaxChoices = max(mixed.MaxChoices, w.choices)
	rows = slices.DeleteFunc(rows, func(r weightRow) bool { return !pattern.MatchString(r.name()) })
	rotations := map[string]*rotation{}
	var group sync.WaitGroup
	for _, row := range rows {
		for side, problem := range row.problems() {
			if rotations[problem] == nil {
				r := &rotation{}
				rotations[problem] = r
				group.Go(func() {
					r.err = r.prepare(w.device, problem, [...]string{"^mixed", w.baseline}[side], [...]int{w.choices, enginesTried}[side])
					if r.err == nil {
						r.err = r.copyTensors(8 * w.limits.L2Bytes)
					}
				})
			}
		}
	}
	group.Wait()
	report := fmt.Sprintf("%-32s %9s %9s %6s %9s  %s\n", "row: M, K, N", "ours µs", "f16 µs", "ratio", "bandwidth", "choice")
	for _, row := range rows {
		lines, rowErr := w.measure(row.name(), rotations[row.problems()[0]], rotations[row.problems()[1]])
		if rowErr != nil {
			lines, err = fmt.Sprintf("%-32s FAILED: %v\n", row.name(), rowErr), errors.New("some rows failed")
		}
		_, writeErr := io.WriteString(out, report+lines)
		report, err = "", cmp.Or(err, writeErr)
	}
	for _, r := range rotations {
		err = errors.Join(err, r.close())
	}
	return err
}

// measure times every plan once, and then alternates between the cost model's choice and the fastest baseline.
func (w weightsComparison) measure(name string, ours, baseline *rotation) (lines string, err error) {
	if err := cmp.Or(ours.err, baseline.err); err != nil {
		return "", err
	}
	timed := func(r *rotation, p *plan.Plan) float64 {
		seconds, timeErr := r.seconds(p, w.passes)
		err = cmp.Or(err, timeErr)
		return seconds
	}
	var baselines []float64
	for _, p := range baseline.plans {
		baselines = append(baselines, timed(baseline, p))
	}
	fastest := baseline.plans[slices.Index(baselines, slices.Min(baselines))]
	for i := 0; i < len(ours.plans) && w.choices > 1; i++ {
		p := ours.plans[i]
		lines += fmt.Sprintf("    %9.1f, estimated %9.1f  %v\n", 1e6*timed(ours, p), 1e6*p.Seconds, p.ChoiceID)
	}
	var times [2][]float64
	for range w.passes {
		times[0], times[1] = append(times[0], timed(ours, ours.plans[0])), append(times[1], timed(baseline, fastest))
	}
	own, other := bench.Median(times[0]), bench.Median(times[1])
	share := float64(ir.Traffic(ours.op)) / w.limits.Bandwidth / own
	return fmt.Sprintf("%-32s %9.1f %9.1f %6.2f %8.0f%%  %v\n", name, 1e6*own, 1e6*other, other/own, 100*share, ours.plans[0].ChoiceID) + lines, err
}
