package recurrent

import (
	"fmt"
	"sync"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/ir"
)

// Loop returns the solver that builds one turn from a device's matmul and map
// solvers, and launches it again and again with moving addresses. The time to
// plan it does not grow with the number of steps.
func Loop(name string, parts []backend.Solver) backend.Solver {
	return backend.Solver{Name: name, Revision: 1, Propose: func(op ir.Op) ([]backend.Choice, error) {
		sweep, ok := SweepOf(op)
		if !ok {
			return nil, backend.ErrOtherOp
		}
		exact, err := newLoop(sweep, parts, 0)
		if err != nil {
			return nil, err
		}
		choices := []backend.Choice{exact.choice("")}
		if ir.Operands(op)[0].Type != ir.F32 {
			return choices, nil
		}
		if fast, err := newLoop(sweep, parts, backend.TF32); err == nil && fast.numerics != 0 {
			choices = append(choices, fast.choice("tf32"))
		}
		return choices, nil
	}}
}

// loop has a frame of its own, in which each distinct view is a buffer and each scalar a slot.
type loop struct {
	turns   int
	stages  []stage
	views   []moving[ir.Tensor, int]
	scalars []moving[ir.Scalar, float64]

	seconds  float64
	numerics backend.Numerics
	// The stages' rearranged weights lie in the plan's prepared memory if they are
	// constant, and otherwise in the workspace, before the stages' own.
	lasting, passing, workspace int
}

// moving is an argument at the first turn, and its change with each turn.
type moving[T, Step any] struct {
	first T
	step  Step
}

type stage struct {
	backend.Choice
	kernel backend.Kernel
	// prepared is the offset of the stage's rearranged weights.
	prepared int
	constant bool
}

// minTurnsToPrepare is how many uses repay rearranging the weights first.
const minTurnsToPrepare = 8

func newLoop(sweep Sweep, parts []backend.Solver, allow backend.Numerics) (*loop, error) {
	l := &loop{turns: sweep.Turns}
	for d := range sweep.Directions {
		second := sweep.Turn(d, 1)
		for i, op := range sweep.Turn(d, 0) {
			product, isProduct := op.(*ir.Matmul)
			constant := isProduct && product.B.Constant
			l.adopt(op, second[i])
			if isProduct {
				product.B.Constant = constant || l.turns >= minTurnsToPrepare
			}
			best, err := fastest(op, parts, allow)
			if err != nil {
				return nil, err
			}
			l.add(best, constant)
		}
	}
	return l, nil
}

func (l *loop) add(c backend.Choice, constant bool) {
	prepared := &l.passing
	if constant {
		prepared = &l.lasting
	}
	l.stages = append(l.stages, stage{Choice: c, prepared: *prepared, constant: constant})
	*prepared, l.workspace = *prepared+backend.AlignUp(c.Prepared), max(l.workspace, c.Workspace)
	l.seconds, l.numerics = l.seconds+c.Seconds*float64(l.turns), l.numerics|c.Numerics
}

// adopt renumbers op's arguments into the loop's frame; later is op at the next turn.
func (l *loop) adopt(op, later ir.Op) {
	laterOperands, laterScalars := ir.Operands(later), ir.Scalars(later)
	base := len(l.views)
	for i, o := range ir.Operands(op) {
		view := moving[ir.Tensor, int]{*o.Tensor, (laterOperands[i].Offset - o.Offset) * o.Type.Size()}
		at := base
		for at < len(l.views) && !l.views[at].first.SameView(view.first) {
			at++
		}
		if at == len(l.views) {
			l.views = append(l.views, view)
		}
		o.Unaligned = !o.Aligned() || view.step%ir.VectorBytes != 0
		o.Buffer, o.Offset, o.Constant = ir.Buffer(at), 0, false
	}
	for i, s := range ir.Scalars(op) {
		l.scalars = append(l.scalars, moving[ir.Scalar, float64]{*s, laterScalars[i].Value - s.Value})
		*s = ir.Scalar{Slot: len(l.scalars)}
	}
}

func fastest(op ir.Op, parts []backend.Solver, allow backend.Numerics) (best backend.Choice, err error) {
	for _, solver := range parts {
		choices, _ := solver.Propose(op) // a refusal gives none
		for _, c := range choices {
			if c.Build != nil && c.Numerics&^allow == 0 && (best.Build == nil || c.Seconds < best.Seconds) {
				best = c
			}
		}
	}
	if best.Build == nil {
		return best, fmt.Errorf("no one kernel computes %s", ir.Format(op))
	}
	return best, nil
}

func (l *loop) choice(config string) backend.Choice {
	return backend.Choice{Config: config, Numerics: l.numerics, Seconds: l.seconds, Workspace: l.passing + l.workspace, Prepared: l.lasting, Build: l.build}
}

func (l *loop) build() (backend.Kernel, error) {
	stages := append([]stage(nil), l.stages...)
	for i := range stages {
		var err error
		if stages[i].kernel, err = stages[i].Build(); err != nil {
			return backend.Kernel{}, err
		}
	}
	frames := sync.Pool{New: func() any {
		return &backend.Frame{Buffers: make([]unsafe.Pointer, len(l.views)), Scalars: make([]float64, len(l.scalars))}
	}}
	inOwnFrame := func(do func(stages []stage, outer, f *backend.Frame) error) func(*backend.Frame) error {
		return func(outer *backend.Frame) error {
			f, _ := frames.Get().(*backend.Frame)
			f.Stream = outer.Stream
			err := do(stages, outer, f)
			clear(f.Buffers)
			f.Stream, f.Workspace, f.Prepared = nil, nil, nil
			frames.Put(f)
			return err
		}
	}
	k := backend.Kernel{Launch: inOwnFrame(l.run)}
	if l.lasting > 0 {
		k.Prepare = inOwnFrame(l.prepare)
	}
	return k, nil
}

// prepare rearranges the constant weights.
func (l *loop) prepare(stages []stage, outer, f *backend.Frame) error {
	for i := range l.views {
		if view := &l.views[i].first; view.Constant {
			f.Buffers[i] = outer.Pointer(view)
		}
	}
	for _, s := range stages {
		if s.constant && s.kernel.Prepare != nil {
			f.Prepared = region(outer.Prepared, s.prepared, s.Prepared)
			if err := s.kernel.Prepare(f); err != nil {
				return err
			}
		}
	}
	return nil
}

// region is part of a stretch of memory. An empty one is nil, since a pointer just past Go memory is invalid.
func region(base unsafe.Pointer, offset, bytes int) unsafe.Pointer {
	if bytes == 0 {
		return nil
	}
	return unsafe.Add(base, offset)
}

func (l *loop) run(stages []stage, outer, f *backend.Frame) error {
	f.Workspace = region(outer.Workspace, l.passing, l.workspace)
	for turn := range l.turns {
		for i := range l.views {
			f.Buffers[i] = unsafe.Add(outer.Pointer(&l.views[i].first), turn*l.views[i].step)
		}
		for i, s := range l.scalars {
			f.Scalars[i] = outer.Scalar(s.first) + float64(turn)*s.step
		}
		for i := range stages {
			s := &stages[i]
			if s.constant {
				f.Prepared = region(outer.Prepared, s.prepared, s.Prepared)
			} else if f.Prepared = region(outer.Workspace, s.prepared, s.Prepared); turn == 0 && s.kernel.Prepare != nil {
				if err := s.kernel.Prepare(f); err != nil {
					return err
				}
			}
			if err := s.kernel.Launch(f); err != nil {
				return err
			}
		}
	}
	return nil
}
