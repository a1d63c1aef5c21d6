package plan

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
)

// Queue runs plans on a stream, for one goroutine at a time. It keeps a
// workspace for the runs that bring none.
type Queue struct {
	Device backend.Device
	Stream backend.Stream
	// Replay lets the queue record the launches of plans that run again and again, if Stream is a backend.Recorder.
	Replay bool

	frame backend.Frame
	// buffers has the addresses of the running plan's buffers: the caller's list, or if that has to be changed, own.
	buffers, own []unsafe.Pointer
	workspaceAt  unsafe.Pointer
	// staged lists the uses whose buffers are copied.
	staged []int
	sweep  sweep
	// nested runs the plans that a run needs on the way.
	nested  *Queue
	replays replays
	// scratch lists the queue's workspaces, the largest last. Outgrown ones
	// stay until Release, because a captured GPU graph may still refer to them.
	scratch      []unsafe.Pointer
	scratchBytes int
}

// NewQueue returns a queue on a new stream.
func NewQueue(device backend.Device) (*Queue, error) {
	stream, err := device.NewStream()
	if err != nil {
		return nil, err
	}
	return &Queue{Device: device, Stream: stream}, nil
}

func (q *Queue) inner() *Queue {
	if q.nested == nil {
		q.nested = &Queue{Device: q.Device}
	}
	q.nested.Stream = q.Stream
	return q.nested
}

// Run checks the arguments and queues the plan's kernels. After a plan's first
// run on a queue it allocates nothing.
func (q *Queue) Run(p *Plan, args *Args) error {
	aligned, err := q.checkArgs(p, args)
	switch {
	case err != nil:
		return err
	case aligned:
	case len(p.Preparations) > 0:
		// Other kernels might need the sources, which the caller may have dropped.
		q.stageUnaligned(p, args)
	default:
		if p, err = p.unaligned(); err != nil {
			return err
		}
		if _, err = q.checkArgs(p, args); err != nil {
			return err
		}
	}
	bytes := p.Workspace
	for _, use := range q.staged {
		bytes = backend.AlignUp(bytes) + p.uses[use].end
	}
	workspace, err := q.workspace(bytes, args)
	if err != nil {
		return err
	}
	var prepared []unsafe.Pointer
	if len(p.Preparations) > 0 && !args.Prepared {
		if prepared, err = q.ownPreparations(p, args); err != nil {
			return err
		}
	}
	if err := q.Stream.Begin(); err != nil {
		return err
	}
	defer q.end(p)
	q.buffers, q.workspaceAt = args.Buffers, workspace
	if prepared != nil || len(q.staged) > 0 || q.Replay && len(q.buffers) < p.Buffers() {
		q.own = slices.Grow(q.own[:0], p.Buffers())[:p.Buffers()]
		copy(q.own, args.Buffers)
		copy(q.own[p.graphBuffers():], prepared)
		q.buffers = q.own
	}
	if len(q.staged) > 0 {
		return q.runStaged(p, args)
	}
	return q.launchAll(p, args)
}

// end drops the queue's pointers, which would keep the caller's memory alive.
func (q *Queue) end(p *Plan) {
	if len(q.own) > 0 {
		clear(q.own)
		q.own = q.own[:0]
	}
	for i, all := 0, q.frame.Buffers[:cap(q.frame.Buffers)]; i < len(all); i++ {
		all[i] = nil
	}
	q.buffers, q.workspaceAt, q.frame.Workspace, q.frame.Prepared = nil, nil, nil, nil
	q.frame.WentForwards = false // so that every run of a plan makes the same launches
	q.Stream.End()
	runtime.KeepAlive(p)
}

func (q *Queue) launchAll(p *Plan, args *Args) error {
	if args.Timer != nil {
		return q.profile(p, *args)
	}
	if q.Replay && len(p.launches) >= minRecordedLaunches {
		if recorder, ok := q.Stream.(backend.Recorder); ok {
			return q.replay(p, args, recorder)
		}
	}
	return q.launch(p.launches, args)
}

func (q *Queue) profile(p *Plan, args Args) error {
	rest := p.launches
	for i, step := range p.root.steps {
		n := 0
		for n < len(rest) && rest[n].step == i {
			n++
		}
		launches := rest[:n]
		elapsed, err := q.Stream.Time(func() error { return q.launch(launches, &args) })
		if err != nil {
			return err
		}
		args.Timer(step.op, step.chosen.String(), elapsed)
		rest = rest[n:]
	}
	return nil
}

func (q *Queue) launch(launches []launch, args *Args) error {
	f := &q.frame
	f.Stream = q.Stream
	for i := range launches {
		if err := args.cancelled(); err != nil {
			return err
		}
		l := &launches[i]
		f.Buffers, f.Scalars = resolve(f.Buffers, l.buffers, q.buffers, q.workspaceAt), f.Scalars[:0]
		for _, slot := range l.slots {
			f.Scalars = append(f.Scalars, args.Scalars[slot-1])
		}
		f.Workspace, f.Prepared = l.workspace.in(nil, q.workspaceAt), l.prepared.in(q.buffers, nil)
		if err := l.Launch(f); err != nil {
			return fmt.Errorf("%v: %w", l.ChoiceID, err)
		}
	}
	return nil
}

func (a address) in(buffers []unsafe.Pointer, workspace unsafe.Pointer) unsafe.Pointer {
	switch {
	case a.buffer >= 0:
		return unsafe.Add(buffers[a.buffer], a.offset)
	case a.buffer == inWorkspace:
		return unsafe.Add(workspace, a.offset)
	}
	return nil
}

// resolve reuses the memory of pointers.
func resolve(pointers []unsafe.Pointer, addresses []address, buffers []unsafe.Pointer, workspace unsafe.Pointer) []unsafe.Pointer {
	if cap(pointers) < len(addresses) {
		pointers = make([]unsafe.Pointer, len(addresses))
	}
	pointers = pointers[:len(addresses)]
	for i, a := range addresses {
		pointers[i] = a.in(buffers, workspace)
	}
	return pointers
}

func (q *Queue) workspace(bytes int, args *Args) (unsafe.Pointer, error) {
	if bytes == 0 {
		return nil, nil
	}
	if skip := int(-uintptr(args.Workspace) % backend.Alignment); args.Workspace != nil && skip+bytes <= args.WorkspaceBytes {
		return unsafe.Add(args.Workspace, skip), nil
	}
	if bytes > q.scratchBytes {
		// Growing by half at least keeps the outgrown ones within twice the largest.
		size := max(bytes, q.scratchBytes+q.scratchBytes/2)
		memory, err := q.Device.Alloc(size)
		if err != nil && size > bytes {
			size = bytes
			memory, err = q.Device.Alloc(size)
		}
		if err != nil {
			return nil, fmt.Errorf("workspace of %d bytes: %w", bytes, err)
		}
		if q.Device.Info().HostMemory {
			_ = q.Release() // nothing else refers to them, and a failure only leaks
		}
		q.scratch, q.scratchBytes = append(q.scratch, memory), size
	}
	return q.scratch[len(q.scratch)-1], nil
}

// Reserve makes the queue's own workspace at least so large.
func (q *Queue) Reserve(bytes int) error {
	_, err := q.workspace(bytes, &Args{})
	return err
}

// Release frees the queue's own workspace. The queue stays usable.
func (q *Queue) Release() error {
	err := q.replays.closeAll()
	if q.nested != nil {
		err = errors.Join(err, q.nested.Release())
	}
	for _, memory := range q.scratch {
		err = errors.Join(err, q.Device.Free(memory))
	}
	q.scratch, q.scratchBytes = nil, 0
	return err
}

// Close releases the workspace and closes the stream.
func (q *Queue) Close() error { return errors.Join(q.Release(), q.Stream.Close()) }
