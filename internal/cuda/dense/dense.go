// Package dense computes convolutions and matmuls on NVIDIA GPUs, all as one
// implicit matrix product whose operands are linear functions of mixed-radix
// indices: see contraction.
//
// The gather kernels load any layout, and multiply with FMAs or mma.sync. The
// Hopper kernel loads with TMA and multiplies with wgmma. A few expansions
// rearrange operands for them when that is quicker than gathering.
package dense

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// Solvers lists the solvers for convolution and matmul.
func Solvers(t gpu.Target) []backend.Solver {
	s := solvers{t, t.Limits()}
	return []backend.Solver{
		contractionSolver("dense.wgmma", s.proposeHopper),
		contractionSolver("dense.mma", s.proposeMMA),
		contractionSolver("dense.fma", s.proposeFMA),
		backend.SolverOf("dense.patch", 1, s.proposePatch),
		backend.SolverOf("dense.fold", 1, s.proposeFold),
		backend.SolverOf("dense.relayout", 1, s.proposeRelayout),
	}
}

type solvers struct {
	target gpu.Target
	*gpu.Limits
}

// candidate is one way to compute a contraction.
type candidate struct {
	config    string
	numerics  backend.Numerics
	seconds   float64
	workspace int
	// programs is called only for a candidate that is built.
	programs func() ([]gpu.Step, error)
	target   gpu.Target
}

// MaxChoices bounds the choices that each solver offers, and so what a search
// compiles. Calibrating the cost model raises it.
var MaxChoices = 3

// contractionSolver offers the best few candidates, and always one that needs no workspace.
func contractionSolver(name string, propose func(*contraction) ([]candidate, error)) backend.Solver {
	return backend.Solver{Name: name, Revision: 1, Propose: func(op ir.Op) ([]backend.Choice, error) {
		parts := contractionsOf(op)
		if parts == nil {
			return nil, backend.ErrOtherOp
		}
		var ranked [][]candidate
		for _, c := range parts {
			candidates, err := rank(c, propose)
			if err != nil {
				return nil, err
			}
			ranked = append(ranked, candidates)
		}
		return choicesOf(ranked), nil
	}}
}

// rank returns a contraction's candidates, quickest first.
func rank(c *contraction, propose func(*contraction) ([]candidate, error)) ([]candidate, error) {
	if err := c.check(); err != nil {
		return nil, err
	}
	candidates, err := propose(c)
	if err == nil && len(candidates) == 0 {
		err = errors.New("the result has more than 2^31 tiles")
	}
	slices.SortStableFunc(candidates, func(a, b candidate) int { return cmp.Compare(a.seconds, b.seconds) })
	return candidates, err
}

func needsNoWorkspace(c candidate) bool { return c.workspace == 0 }

func choicesOf(ranked [][]candidate) []backend.Choice {
	if len(ranked) > 1 {
		var each []candidate
		for _, candidates := range ranked {
			each = append(each, candidates[slices.IndexFunc(candidates, needsNoWorkspace)])
		}
		return []backend.Choice{inTurn(fmt.Sprintf("%dresidues", len(each)), each...)}
	}
	var choices []backend.Choice
	free := slices.IndexFunc(ranked[0], needsNoWorkspace)
	for i, c := range ranked[0] {
		if i < MaxChoices || i == free {
			choices = append(choices, inTurn(c.config, c))
		}
	}
	return choices
}

// inTurn is the choice that runs each candidate after the other.
func inTurn(config string, candidates ...candidate) backend.Choice {
	choice := backend.Choice{Config: config}
	for _, c := range candidates {
		choice.Seconds, choice.Numerics, choice.Workspace = choice.Seconds+c.seconds, choice.Numerics|c.numerics, max(choice.Workspace, c.workspace)
	}
	choice.Build = func() (backend.Kernel, error) {
		var steps []gpu.Step
		for _, c := range candidates {
			more, err := c.programs()
			if err != nil {
				return backend.Kernel{}, err
			}
			steps = append(steps, more...)
		}
		return gpu.Steps(candidates[0].target, steps...)()
	}
	return choice
}

// maxPartialBytes is how much more than its tensors' own size a problem's split sums may take.
const maxPartialBytes = 32 << 20

// affordable reports whether a tiling's units can be counted and its splits stored.
func affordable(c *contraction, t tiling) bool {
	return t.units() <= maxCount && partialBytes(c, t) <= min(maxPartialBytes+c.out.tensor.Bytes(), maxCount)
}

// withFinish completes a candidate whose main kernel is known.
func (s solvers) withFinish(c *contraction, costs problemCosts, t tiling, config string, seconds float64, main func() (gpu.Step, error)) candidate {
	if t.finished {
		config += fmt.Sprintf(",split%d", t.splits)
		seconds += s.finishSeconds(c, costs, t)
	}
	return candidate{config: config, seconds: seconds, workspace: partialBytes(c, t), target: s.target, programs: func() ([]gpu.Step, error) {
		step, err := main()
		if t.finished {
			return []gpu.Step{step, finishProgram(c, t)}, err
		}
		return []gpu.Step{step}, err
	}}
}

// factorOf gives the tensor cores' name for a type, and the liberty that using them takes.
func factorOf(t ir.DType) (ptx.Factor, backend.Numerics) {
	switch t {
	case ir.F16:
		return ptx.F16, 0
	case ir.BF16:
		return ptx.BF16, 0
	case ir.F32:
		return ptx.TF32, backend.TF32
	case ir.I8:
		return ptx.Int8, 0
	case ir.E4M3:
		return ptx.E4M3, backend.ShortSums
	case ir.E5M2:
		return ptx.E5M2, backend.ShortSums
	default:
		return "", 0
	}
}
