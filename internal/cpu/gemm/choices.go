package gemm

import (
	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/workers"
)

// Choices lists ways to solve problems that together write one result: with
// either factor along the vector lanes, and without a workspace if they would
// like one. names are the factors', for the configurations.
func Choices(pool *workers.Pool, names [2]string, problems ...Problem) []backend.Choice {
	var choices []backend.Choice
	for side, name := range names {
		schemes := make([]*scheme, len(problems))
		for i, p := range problems {
			if side == 0 {
				p = p.transposed()
			}
			schemes[i] = newScheme(p)
		}
		choices = append(choices, choiceOf(pool, "pack-"+name, schemes, true))
		if choices[len(choices)-1].Workspace > 0 {
			choices = append(choices, choiceOf(pool, "pack-"+name+",lean", schemes, false))
		}
	}
	return choices
}

func choiceOf(pool *workers.Pool, config string, schemes []*scheme, workspace bool) backend.Choice {
	choice := backend.Choice{Config: config}
	kernels := make([]kernel, len(schemes))
	for i, s := range schemes {
		k := &kernels[i]
		*k = kernel{scheme: s, pool: pool, task: s.schedule(pool.Threads(), workspace)}
		used := k.place(&choice.Prepared)
		choice.Workspace = max(choice.Workspace, used)
		choice.Seconds += Seconds(s.nominalCycles(workspace), pool.Threads())
	}
	prepares := choice.Prepared > 0
	choice.Build = func() (backend.Kernel, error) {
		built := make([]*kernel, len(kernels))
		for i, k := range kernels {
			built[i] = k.build()
		}
		result := backend.Kernel{Launch: inTurn(built, (*kernel).launch)}
		if prepares {
			result.Prepare = inTurn(built, (*kernel).prepare)
		}
		return result, nil
	}
	return choice
}

func inTurn(kernels []*kernel, do func(*kernel, *backend.Frame)) func(*backend.Frame) error {
	return func(f *backend.Frame) error {
		for _, k := range kernels {
			do(k, f)
		}
		return nil
	}
}
