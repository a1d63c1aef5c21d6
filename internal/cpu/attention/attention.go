// Package attention is FlashAttention-2 on the CPU: it computes a block of scores at a time, with an online
// softmax, and recomputes them in the backward pass. The bits are the same for any number of threads.
package attention

import (
	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/gemm"
	"github.com/tenslet/tenslet/internal/cpu/workers"
	"github.com/tenslet/tenslet/internal/ir"
)

// One thread sustains about threadRate FLOPs a second. On Zen 2 it takes these seconds to start a head.
const threadRate, perHead, perBackwardHead = 50e9, 0.6e-6, 1.5e-6

func seconds(op ir.Op, s ir.AttentionSizes, perHead float64) float64 {
	return 1e-6 + (ir.FLOPs(op)/threadRate+perHead*float64(s.Batch*s.Heads))/gemm.NominalThreads
}

// Solvers lists the solvers of this package.
func Solvers(pool *workers.Pool) []backend.Solver {
	return []backend.Solver{
		backend.SolverOf("attention", 1, func(a *ir.Attention) ([]backend.Choice, error) {
			if err := a.CheckLowered(); err != nil {
				return nil, err
			}
			build := newForward[float32]
			if a.Q.Type == ir.F64 {
				build = newForward[float64]
			}
			return []backend.Choice{{Seconds: seconds(a, a.Sizes(), perHead), Build: func() (backend.Kernel, error) { return build(pool, a), nil }}}, nil
		}),
		backend.SolverOf("attention-backward", 1, func(a *ir.AttentionBackward) ([]backend.Choice, error) {
			if err := a.CheckLowered(); err != nil {
				return nil, err
			}
			build := newBackward[float32]
			if a.Q.Type == ir.F64 {
				build = newBackward[float64]
			}
			choice := func(config string, split bool, cost float64) backend.Choice {
				return backend.Choice{
					Config: config, Seconds: cost * seconds(a, a.Sizes(), perBackwardHead), Workspace: workspaceLen(a) * a.Q.Type.Compute().Size(),
					Build: func() (backend.Kernel, error) { return build(pool, a, split), nil },
				}
			}
			heads, threads := max(a.K.Dims[0]*a.K.Dims[1], 1), pool.Threads()
			rounds := (heads + threads - 1) / threads
			return []backend.Choice{choice("heads", false, float64(rounds*threads)/float64(heads)), choice("tiles", true, 7.0/5)}, nil
		}),
	}
}
