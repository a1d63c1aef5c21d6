// Package attention is FlashAttention for NVIDIA GPUs:
//
//	forward:  S = scale·QKᵀ, P = softmax(S), O = PV
//	backward: dV = PᵀdO, dP = dO·Vᵀ, dS = P∘(dP − rowsum(dO∘O)), dQ = scale·dS·K, dK = scale·dSᵀQ
//
// S is computed a tile at a time and never stored. The algorithm is written once,
// over three mainloops: FMAs, mma.sync (as FlashAttention-2) and wgmma with TMA (as
// FlashAttention-3). decode.go is a kernel of its own, for few queries.
// Only attention.fused, which adds to dQ atomically, is not deterministic.
package attention

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/lower"
	"github.com/tenslet/tenslet/internal/ptx"
)

// Solvers lists the solvers of this package.
func Solvers(t gpu.Target) []backend.Solver {
	solvers := []backend.Solver{
		{Name: "attention.widen", Revision: 1, Propose: func(op ir.Op) ([]backend.Choice, error) { return widen(t, op) }},
		backend.SolverOf("attention.fused", 1, func(a *ir.AttentionBackward) ([]backend.Choice, error) { return proposeFused(t, a) }),
		backend.SolverOf("attention.bias-parts", 1, proposePartialDBias), // "parts" are partial sums
		backend.SolverOf("attention.decode", 1, func(a *ir.Attention) ([]backend.Choice, error) { return proposeDecode(t, a) }),
		backend.SolverOf("attention.fp8", 1, func(a *ir.Attention) ([]backend.Choice, error) { return proposeFP8(t, a) }),
		{Name: "attention.bf16x6", Revision: 1, Propose: func(op ir.Op) ([]backend.Choice, error) { return proposeBF16x6(t, op) }},
		backend.SolverOf("attention.gather", 1, lower.GatherCache),
	}
	for _, tier := range []ptx.Arch{ptx.Hopper, ptx.Ampere, ptx.Maxwell} {
		solvers = append(solvers, backend.Solver{
			Name: "attention." + mainloopNames[tier], Revision: 1,
			Propose: func(op ir.Op) ([]backend.Choice, error) { return propose(t, tier, op) },
		})
	}
	return solvers
}

// checkLowered refuses other operations, and features that the planner must lower first.
func checkLowered(op ir.Op) error {
	switch a := op.(type) {
	case *ir.Attention:
		return a.CheckLowered()
	case *ir.AttentionBackward:
		return a.CheckLowered()
	}
	return backend.ErrOtherOp
}

// choiceBuilder collects the kernels of a choice, and adds up their estimated times.
type choiceBuilder struct {
	backend.Choice
	target  gpu.Target
	mmaRows int
	steps   []gpu.Step
}

func (s *choiceBuilder) addMemoryBound(step gpu.Step, bytes int) {
	s.steps, s.Seconds = append(s.steps, step), s.Seconds+s.target.Limits().StreamingSeconds(bytes, 0.8)
}

// addLaunches configures the launches in place, and adds those that have work.
func (s *choiceBuilder) addLaunches(launches ...launch) error {
	for i := range launches {
		l := &launches[i]
		l.mmaRows = s.mmaRows
		if err := l.configure(s.target.Limits()); err != nil {
			return err
		}
		if l.heads()*l.rows() > 0 {
			s.steps, s.Seconds = append(s.steps, l), s.Seconds+l.seconds(s.target.Limits())
		}
	}
	return nil
}

func (s *choiceBuilder) choices(err error) ([]backend.Choice, error) {
	if err != nil {
		return nil, err
	}
	s.Build = gpu.Steps(s.target, s.steps...)
	return []backend.Choice{s.Choice}, nil
}

func propose(t gpu.Target, tier ptx.Arch, op ir.Op) ([]backend.Choice, error) {
	if tier == ptx.Maxwell {
		if _, err := proposeTiled(t, ptx.Ampere, 0, op); err == nil {
			return nil, errors.New("attention.mma takes the problem, and is ten times as fast")
		}
	}
	choices, err := proposeTiled(t, tier, 0, op)
	if err == nil && tier == ptx.Ampere {
		choices = append(choices, proposeLargerTiles(t, op)...)
	}
	return choices, err
}

func proposeTiled(t gpu.Target, tier ptx.Arch, mmaRows int, op ir.Op) ([]backend.Choice, error) {
	s, err := choiceBuilder{target: t, mmaRows: mmaRows}, checkLowered(op)
	if a, ok := op.(*ir.Attention); ok && err == nil {
		return s.proposeForward(tier, a.PackGQA())
	}
	if a, ok := op.(*ir.AttentionBackward); ok && err == nil {
		s.Workspace = statsBytes(&a.AttentionInputs)
		s.addMemoryBound(preprocessProgram(a, tier != ptx.Maxwell && !a.ModifiesScores(), false), a.O.Bytes()+a.DO.Bytes())
		err = s.addLaunches(append(rowSumLaunches(a, tier), backwardLaunches(a, tier)...)...)
	}
	return s.choices(err)
}

func (s *choiceBuilder) proposeForward(tier ptx.Arch, a *ir.Attention) ([]backend.Choice, error) {
	launches := []launch{forwardLaunch(a, tier)}
	unsplit, err := s.choices(s.addLaunches(launches...))
	if err != nil || s.mmaRows != 0 {
		return unsplit, err
	}
	split, err := proposeSplit(s.target, a, launches[0])
	return append(unsplit, split...), err
}

func proposeFused(t gpu.Target, a *ir.AttentionBackward) ([]backend.Choice, error) {
	if err := cmp.Or(a.CheckLowered(), checkFusable(a)); err != nil {
		return nil, err
	}
	s, dQBytes, dKdV := choiceBuilder{target: t}, dQAccumBytes(&a.AttentionInputs), backwardLaunches(a, ptx.Hopper)[1]
	s.Workspace, s.MathMode, dKdV.FusedDQ = backend.AlignUp(statsBytes(&a.AttentionInputs))+dQBytes, backend.Nondeterministic, true
	s.addMemoryBound(preprocessProgram(a, !a.ModifiesScores(), true), a.O.Bytes()+a.DO.Bytes()+dQBytes)
	err := s.addLaunches(append(rowSumLaunches(a, ptx.Hopper), dKdV)...)
	s.addMemoryBound(convertDQProgram(a), dQBytes+a.DQ.Bytes())
	return s.choices(err)
}

// widen converts FP8 operands to BF16, which holds them exactly, for the tensor cores.
func widen(t gpu.Target, op ir.Op) ([]backend.Choice, error) {
	if err := checkLowered(op); err != nil {
		return nil, err
	}
	if q := ir.Operands(op)[0]; !q.Type.IsFP8() || t.Limits().Arch.CheckMMA(ptx.BF16) != nil {
		return nil, fmt.Errorf("it is for 8-bit floats on tensor cores, and q is %v on sm_%d", q.Type, t.Limits().Arch)
	}
	if a, ok := op.(*ir.Attention); ok && !a.IsPadded() {
		return nil, errors.New("the cache is paged or ragged")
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
		if a, ok := wide.(*ir.Attention); ok {
			a.QuantizeP = false
		}
		g.Add(wide)
	}}}, nil
}
