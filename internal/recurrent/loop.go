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
	// The workspace holds the stages' prepared weights, and then their own workspace.
	prepared, workspace int
}

// moving is an argument at the first turn, and its change with each turn.
type moving[T, Step any] struct {
	first T
	step  Step
}

type stage struct {
	backend.Choice
	kernel backend.Kernel
	// prepared is the offset of the stage's prepared memory.
	prepared int
}

// minTurnsToPrepare is how many uses repay rearranging the weights first.
const minTurnsToPrepare = 4

func newLoop(sweep Sweep, parts []backend.Solver, allow backend.Numerics) (*loop, error) {
	l := &loop{turns: sweep.Turns}
	for d := range sweep.Directions {
		second := sweep.Turn(d, 1)
		for i, op := range sweep.Turn(d, 0) {
			l.adopt(op, second[i])
			best, err := fastest(op, parts, allow)
			if err != nil {
				return nil, err
			}
			l.stages = append(l.stages, stage{Choice: best, prepared: l.prepared})
			l.prepared, l.workspace = l.prepared+backend.AlignUp(best.Prepared), max(l.workspace, best.Workspace)
			l.seconds, l.numerics = l.seconds+best.Seconds*float64(l.turns), l.numerics|best.Numerics
		}
	}
	return l, nil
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
	if product, ok := op.(*ir.Matmul); ok {
		product.B.Constant = l.turns >= minTurnsToPrepare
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
	return backend.Choice{Config: config, Numerics: l.numerics, Seconds: l.seconds, Workspace: l.prepared + l.workspace, Build: l.build}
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
	return backend.Kernel{Launch: func(outer *backend.Frame) error {
		f, _ := frames.Get().(*backend.Frame)
		err := l.run(stages, outer, f)
		clear(f.Buffers)
		f.Stream, f.Workspace, f.Prepared = nil, nil, nil
		frames.Put(f)
		return err
	}}, nil
}

// region is part of a workspace. An empty one is nil, since a pointer just past Go memory is invalid.
func region(workspace unsafe.Pointer, offset, bytes int) unsafe.Pointer {
	if bytes == 0 {
		return nil
	}
	return unsafe.Add(workspace, offset)
}

func (l *loop) run(stages []stage, outer, f *backend.Frame) error {
	f.Stream, f.Workspace = outer.Stream, region(outer.Workspace, l.prepared, l.workspace)
	for turn := range l.turns {
		for i := range l.views {
			f.Buffers[i] = unsafe.Add(outer.Pointer(&l.views[i].first), turn*l.views[i].step)
		}
		for i, s := range l.scalars {
			f.Scalars[i] = outer.Scalar(s.first) + float64(turn)*s.step
		}
		for i := range stages {
			s := &stages[i]
			f.Prepared = region(outer.Workspace, s.prepared, s.Prepared)
			if turn == 0 && s.kernel.Prepare != nil {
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
