package plan

import (
	"cmp"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/ir"
)

// Plan is a compiled Selection. Any number of queues may run it at once. The
// device memory that it holds is freed when it becomes unreachable.
type Plan struct {
	*Selection
	// Preparations lists what must be computed from constant operands before the first run, sources first.
	// Their buffers are numbered after the graph's.
	Preparations []Preparation

	id       uint64
	launches []launch
	// access has an entry for each buffer: what the launches do with it.
	access   []access
	operands []stepOperand
	uses     []bufferUse
	outputs  []int // the uses that are written
	checkers []ir.ScalarChecker

	// prepared makes the preparations for callers that do not bring them.
	preparing sync.Mutex
	prepared  atomic.Pointer[[]unsafe.Pointer]
	// unaligned builds the plan for arguments that are not all at multiples of ir.VectorBytes.
	unaligned func() (*Plan, error)
}

var lastPlanID atomic.Uint64

type access struct {
	touched bool
	// start and end bound the bytes that are written.
	start, end int
}

// Buffers is the number of the plan's buffers, those of its Preparations included.
func (p *Plan) Buffers() int { return len(p.access) }

// Touches reports whether each run needs a buffer, as it does not one that is only a source of Preparations.
func (p *Plan) Touches(b ir.Buffer) bool { return p.access[b].touched }

// Written returns the range of bytes that a run may change in one of the caller's buffers, or else zeros.
func (p *Plan) Written(b ir.Buffer) (start, end int) { return p.access[b].start, p.access[b].end }

func (p *Plan) graphBuffers() int { return len(p.graph.Temporary) }

// kernel is a candidate, built once for all the launches that use it.
type kernel struct {
	backend.Kernel
	*candidate
}

// launch is one kernel with the arguments of its frame.
type launch struct {
	*kernel
	step                int // of the root schedule
	buffers             []address
	slots               []int
	workspace, prepared address
}

// Compile is Select and then Build.
func Compile(device backend.Device, g *ir.Graph, options Options) (*Plan, error) {
	selection, err := Select(device, g, options)
	if err != nil {
		return nil, err
	}
	return selection.Build()
}

// builder flattens a selection's schedules into a plan's launches.
type builder struct {
	*Plan
	step      int
	kernels   map[*candidate]*kernel
	constants map[*Selection]**Plan
	// preparedIn finds a preparation's buffer by its key and sources.
	preparedIn map[string]ir.Buffer
	jobs       []job
}

// Build compiles the selection's kernels, several at once.
func (s *Selection) Build() (*Plan, error) { return s.build(true) }

func (s *Selection) build(wait bool) (*Plan, error) {
	p := &Plan{Selection: s, id: lastPlanID.Add(1), access: make([]access, len(s.graph.Temporary)), launches: make([]launch, 0, len(s.root.steps))}
	b := builder{Plan: p, kernels: map[*candidate]*kernel{}}
	b.flatten(s.root, nil, nil, 0)
	if err := b.runJobs(wait); err != nil {
		return nil, err
	}
	p.collectUses()
	for _, op := range s.graph.Ops {
		if checker, ok := op.(ir.ScalarChecker); ok {
			p.checkers = append(p.checkers, checker)
		}
	}
	p.unaligned = Lazy(s.buildUnaligned)
	return p, nil
}

// flatten lists the kernels of s, whose workspace starts at offset base. For an
// expansion, outer and slots give the addresses and scalars of the operation that it replaces.
func (b *builder) flatten(s *schedule, outer []address, slots []int, base int) {
	workspace := address{inWorkspace, base}
	for _, c := range s.constants {
		for len(outer) <= int(c.buffer) {
			outer = append(outer, nowhere)
		}
		outer[c.buffer] = b.addConstant(c, outer)
	}
	locate := func(a address) address {
		switch {
		case s.tempOf != nil && s.tempOf[a.buffer] >= 0:
			return workspace.plus(s.placed[s.tempOf[a.buffer]].offset + a.offset)
		case s == b.root:
			return a
		}
		return outer[a.buffer].plus(a.offset)
	}
	for i := range s.steps {
		st := &s.steps[i]
		l := launch{buffers: make([]address, len(st.buffers)), slots: st.slots, workspace: nowhere, prepared: nowhere}
		for j, a := range st.buffers {
			if l.buffers[j] = nowhere; st.operandsIn(a.buffer) > 0 {
				l.buffers[j] = locate(a)
			}
		}
		if s == b.root {
			b.step = i
		} else {
			l.slots = make([]int, len(st.slots))
			for j, slot := range st.slots {
				l.slots[j] = slots[slot-1]
			}
		}
		offset := s.placed[len(s.temps)+i].offset
		if st.chosen.expansion != nil {
			b.flatten(st.chosen.expansion, l.buffers, l.slots, base+offset)
			continue
		}
		if st.chosen.Workspace > 0 {
			l.workspace = workspace.plus(offset)
		}
		b.add(l, st)
	}
}

// operandsIn counts the operands in a buffer that have elements.
func (st *step) operandsIn(b ir.Buffer) (n int) {
	for _, o := range st.operands {
		if o.Buffer == b && !isEmpty(o.Tensor) {
			n++
		}
	}
	return n
}

func (b *builder) add(l launch, st *step) {
	if l.step, l.kernel = b.step, b.kernels[st.chosen]; l.kernel == nil {
		l.kernel = &kernel{candidate: st.chosen}
		b.kernels[st.chosen], b.jobs = l.kernel, append(b.jobs, l.build)
	}
	if l.Prepared > 0 {
		b.addPacking(&l, st)
		b.access[l.prepared.buffer].touched = true
	}
	for _, a := range l.buffers {
		if a.buffer >= 0 {
			b.access[a.buffer].touched = true
		}
	}
	b.launches = append(b.launches, l)
}

func (k *kernel) build(wait bool) (err error) {
	// On a worker goroutine no caller could recover, and the host program would die.
	defer func() {
		if fault := recover(); fault != nil {
			err = fmt.Errorf("internal error building %v: %v", k.ChoiceID, fault)
		}
	}()
	if wait {
		k.Kernel, err = backend.BuildNow(k.Build)
	} else {
		k.Kernel, err = k.Build()
	}
	if err != nil {
		return fmt.Errorf("building %v: %w", k.ChoiceID, err)
	}
	return nil
}

// job builds something, and waits for kernels that are not loaded only if told to.
type job func(wait bool) error

// runJobs starts no goroutine for kernels that are loaded, which would take longer than building them.
func (b *builder) runJobs(wait bool) error {
	if !b.device.Info().NeverWaits {
		return inParallel(b.jobs, wait)
	}
	for i, job := range b.jobs {
		if err := job(false); wait && isNotLoaded(err) {
			return inParallel(b.jobs[i:], true)
		} else if err != nil {
			return err
		}
	}
	return nil
}

func inParallel(jobs []job, wait bool) error {
	if len(jobs) == 1 {
		return jobs[0](wait)
	}
	errs := make([]error, len(jobs))
	var next atomic.Int64
	work := func() {
		for i := int(next.Add(1)) - 1; i < len(errs); i = int(next.Add(1)) - 1 {
			errs[i] = jobs[i](wait)
		}
	}
	var workers sync.WaitGroup
	for range min(len(errs), runtime.GOMAXPROCS(0)) - 1 {
		workers.Go(work)
	}
	work()
	workers.Wait()
	return cmp.Or(errs...)
}

// buildUnaligned plans again within the same workspace and math mode, assuming
// no alignment of the caller's buffers, and preparing nothing.
func (s *Selection) buildUnaligned() (*Plan, error) {
	g := *s.graph
	g.Ops = slices.Clone(g.Ops)
	for i, op := range g.Ops {
		g.Ops[i] = ir.Clone(op)
		for _, operand := range ir.Operands(g.Ops[i]) {
			operand.Unaligned, operand.Constant = !g.Temporary[operand.Buffer], false
		}
	}
	options := s.options
	options.Allow, options.Among = s.MathMode, nil
	bounded := options
	bounded.LimitWorkspace, bounded.MaxWorkspace = true, s.Workspace
	if p, err := Compile(s.device, &g, bounded); err == nil {
		return p, nil
	}
	return Compile(s.device, &g, options)
}
