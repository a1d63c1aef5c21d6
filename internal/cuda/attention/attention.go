// Package attention computes attention and its gradients on NVIDIA GPUs, a tile
// of scores at a time. The algorithm is written once, over three engines that
// load and multiply: FMAs, mma.sync and wgmma. Each sum belongs to one thread,
// so every kernel is deterministic.
package attention

import (
	"fmt"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// Solvers lists the solvers of this package.
func Solvers(t gpu.Target) []backend.Solver {
	solvers := []backend.Solver{{Name: "attention.widen", Revision: 1, Propose: func(op ir.Op) ([]backend.Choice, error) { return widen(t, op) }}}
	for _, engine := range []ptx.Arch{ptx.Hopper, ptx.Ampere, ptx.Maxwell} {
		solvers = append(solvers, backend.Solver{
			Name: "attention." + engineNames[engine], Revision: 1,
			Propose: func(op ir.Op) ([]backend.Choice, error) { return propose(t, engine, op) },
		})
	}
	return solvers
}

func propose(t gpu.Target, engine ptx.Arch, op ir.Op) ([]backend.Choice, error) {
	var choice backend.Choice
	var launches []launch
	var steps []gpu.Step
	switch a := op.(type) {
	case *ir.Attention:
		if err := a.CheckBare(); err != nil {
			return nil, err
		}
		launches = []launch{forwardLaunch(a, engine)}
	case *ir.AttentionBackward:
		if err := a.CheckBare(); err != nil {
			return nil, err
		}
		launches, steps = backwardLaunches(a, engine), []gpu.Step{summaryProgram(a, engine != ptx.Maxwell && !a.Bias.Present())}
		choice.Workspace, choice.Seconds = summaryBytes(&a.AttentionInputs), t.Limits().StreamingSeconds(a.O.Bytes()+a.DO.Bytes(), 0.8)
	default:
		return nil, backend.ErrOtherOp
	}
	for i := range launches {
		l := &launches[i]
		if err := l.configure(t.Limits()); err != nil {
			return nil, err
		}
		if l.heads()*l.rows() > 0 {
			steps, choice.Seconds = append(steps, l), choice.Seconds+l.seconds(t.Limits())
		}
	}
	choice.Build = gpu.Steps(t, steps...)
	return []backend.Choice{choice}, nil
}

// widen copies 8-bit factors to BF16, which holds them exactly, for the tensor cores.
func widen(t gpu.Target, op ir.Op) ([]backend.Choice, error) {
	var err error
	switch a := op.(type) {
	case *ir.Attention:
		err = a.CheckBare()
	case *ir.AttentionBackward:
		err = a.CheckBare()
	default:
		return nil, backend.ErrOtherOp
	}
	switch q := ir.Operands(op)[0]; {
	case err != nil:
		return nil, err
	case !q.Type.IsFP8() || t.Limits().Arch < ptx.Ampere:
		return nil, fmt.Errorf("it is for 8-bit floats on tensor cores, and q is %v on sm_%d", q.Type, t.Limits().Arch)
	}
	return []backend.Choice{{Expand: func(g *ir.Graph) {
		wide := ir.Clone(op)
		for _, o := range ir.Operands(wide) {
			if o.Name == "q" || o.Name == "k" || o.Name == "v" || o.Name == "do" {
				copied := g.Temp(o.As(ir.BF16).Packed())
				g.Add(ir.Copy(copied, *o.Tensor))
				*o.Tensor = copied
			}
		}
		g.Add(wide)
	}}}, nil
}
