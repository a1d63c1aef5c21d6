package igemm

import (
	"fmt"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// proposeIndirect offers 16-bit MMAs. FP8 stays narrow in shared memory if both operands are K-major, and then may have MMAs of its own.
func (s solvers) proposeIndirect(op *ir.IndirectMatmul) ([]backend.Choice, error) {
	k := indirectKernel{indirectProblem: newIndirectProblem(op)}
	a, b, d := k.Matrices[ir.IndirectA], k.Matrices[ir.IndirectB], k.Matrices[ir.IndirectD]
	isFP8 := func(f indirectForm) bool { return f.Type == ir.E4M3 || f.Type == ir.E5M2 }
	isNarrow := func(f indirectForm) bool { return isFP8(f) || f.Packing == ir.E2M1 }
	scalesElements, wide := k.Matrices[ir.IndirectAScale].scalesElements() || k.Matrices[ir.IndirectBScale].scalesElements(), ir.F16
	switch {
	case !d.Type.IsFloat() || op.Compute() == ir.F64:
		return nil, fmt.Errorf("it computes floats in f32, and not %v in %v", d.Type, op.Compute())
	case a.Type == b.Type && a.Type.IsHalf() && !scalesElements:
		wide = a.Type
	case !isNarrow(a) || !isNarrow(b):
		return nil, fmt.Errorf("it multiplies 16-bit floats of one type, or FP8 and FP4, and not %v by %v", a.Type, b.Type)
	case scalesElements:
		wide = ir.BF16
	}
	wideMMA, _ := mmaType(wide)
	if err := s.Arch.CheckMMA(wideMMA); err != nil {
		return nil, err
	}
	if !isFP8(a) || !isFP8(b) || a.Layout != ir.RowMajor || b.Layout != ir.RowMajor || scalesElements || !s.Arch.Has(ptx.FP8Conversion) {
		k.Staged = [...]ir.DType{wide, wide}
		return []backend.Choice{s.indirectMMAChoice(op, k)}, nil
	}
	k.Staged = [...]ir.DType{a.Type, b.Type}
	choices := []backend.Choice{s.indirectMMAChoice(op, k)}
	if !s.Arch.Has(ptx.WarpgroupMMA) { // Hopper's tensor cores take FP8 only from wgmma
		k.FP8MMA = true
		choices = append(choices, s.indirectMMAChoice(op, k))
	}
	return choices, nil
}

func (s solvers) indirectMMAChoice(op *ir.IndirectMatmul, k indirectKernel) backend.Choice {
	main := k.mainloop()
	blocksPerSM := main.BlocksPerSM
	if s.SharedBytesEach(blocksPerSM) < indirectStages*main.stageBytes() {
		blocksPerSM = 1
	}
	choice := s.indirectChoice(op, k, ptx.F32, blocksPerSM, s.MMASyncRate(0.5))
	if k.FP8MMA {
		choice.Config, choice.MathMode, choice.Seconds = "promoted", backend.PromotedAccum, choice.Seconds/2
	}
	return choice
}

// indirectChoice launches a kernel that does about so many operations a second.
func (s solvers) indirectChoice(op *ir.IndirectMatmul, k gpu.Generator[indirectParams], compute ptx.Type, blocksPerSM int, rate float64) backend.Choice {
	program := gpu.Program[indirectParams]{
		Kernel: k, Grid: gpu.Grid{blocksPerSM * s.SMs}, Params: indirectParams{Groups: int32(op.M.Count())},
		Bind: func(p *indirectParams, f *backend.Frame) error {
			pointer := func(t *ir.Tensor) gpu.Pointer { return gpu.PointerOf(f.Pointer(t)) }
			for place := range op.Data {
				p.Data[place], p.Leading[place] = pointer(&op.Data[place]), pointer(&op.Leading[place])
			}
			p.Sizes, p.Data[ir.IndirectD] = [...]gpu.Pointer{pointer(&op.M), pointer(&op.N), pointer(&op.K)}, pointer(&op.D)
			p.Scalars.Bind(f, op.Scalars, compute)
			return nil
		},
	}
	// The sizes are unknown, so the estimate only ranks the choices: it takes each group to be 1024³.
	return backend.Choice{Seconds: float64(op.M.Count()) * (2 << 30) / rate, Build: gpu.Steps(s.target, &program)}
}
