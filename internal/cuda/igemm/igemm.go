// Package igemm computes convolutions and matmuls on NVIDIA GPUs as implicit GEMMs: see gemm.
//
//	dense.wgmma       tmaKernel         sm_90, warp-specialised; TMA (im2col for NHWC) loads both operands
//	dense.patch       haloKernel        sm_90, NCHW at stride 1, from a halo tile; haloWgradKernel is its wgrad
//	dense.inplace     rsKernel          sm_90, NCHW at any stride; wgmma takes the image from registers
//	dense.bf16x6      bf16x6Kernel      sm_90, f32 in any layout with no math mode; six products of bf16 parts
//	dense.multistage  multistageKernel  what wgmma does not serve, operands of 16-byte vectors; mma.sync on large warp tiles
//	dense.tma-mma     tmaKernel         sm_100 and sm_120; as dense.wgmma, but the consumers use mma.sync
//	dense.mma         gatherKernel      sm_75, any layout; mma.sync
//	dense.fma         gatherKernel      any GPU, layout and type; SIMT
//	dense.skinny      skinnyKernel      likewise, for a short M, N or K; a tile for each thread, with no shared memory
//	dense.narrow      narrowKernel      sm_75, a short M or N; mma.sync on a tile for each warp. dense.narrow-bf16x6 is for exact f32
//	dense.stem        spaceToDepth      few input channels: space-to-depth, then the fastest tensor-core kernel
//	dense.relayout                      copies operands to layouts that the others load faster
//	dense.promoted                      tmaKernel or multistageKernel on FP8, with sums promoted to f32: see gemmExtension
//	dense.scaled                        the same two with scales, or in groups; dense.scaled-relayout copies operands for it
//	dense.grouped-fma gatherKernel      groups in any layout; SIMT
//	dense.indirect    indirectKernel    sm_75, groups whose sizes and addresses are in device memory; mma.sync. dense.indirect-fma takes any type and GPU
//	dense.adjoint                       few output channels: exchanges x and y, for dense.stem
//	dense.blocked-wgrad                 few output channels: views several pixels of dy as one
//	dense.slices                        cuts tensors of over 2^31 elements into slices that take 32-bit offsets
//
// Tuning databases store the solver names on the left, and the words of configurations,
// so those keep older terms: flip is swapAB, shareA and shareB are multicast, and residues are stride phases.
package igemm

import (
	"errors"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// Solvers lists the solvers for convolution and matmul.
func Solvers(t gpu.Target) []backend.Solver {
	s := solvers{t, t.Limits()}
	relayout := backend.SolverOf("dense.relayout", 1, s.proposeRelayout)
	scaledRelayout := backend.SolverOf("dense.scaled-relayout", 1, s.proposeScaledRelayout)
	adjoint, blocked := backend.SolverOf("dense.adjoint", 1, s.proposeAdjoint), backend.SolverOf("dense.blocked-wgrad", 1, s.proposeBlockedWgrad)
	relayout.NonRecursive, scaledRelayout.NonRecursive, adjoint.NonRecursive, blocked.NonRecursive = true, true, true, true
	return []backend.Solver{
		s.gemmSolver("dense.wgmma", s.proposeTMA),
		s.gemmSolver("dense.inplace", s.proposeRS),
		s.gemmSolver("dense.bf16x6", s.proposeBF16x6),
		s.gemmSolver("dense.multistage", s.proposeMultistage),
		s.gemmSolver("dense.tma-mma", s.proposeTMAWithMMA),
		s.gemmSolver("dense.mma", s.proposeMMA),
		s.gemmSolver("dense.fma", s.proposeFMA),
		s.gemmSolver("dense.skinny", s.proposeSkinny),
		s.gemmSolver("dense.narrow", s.proposeNarrow),
		s.gemmSolver("dense.narrow-bf16x6", s.proposeNarrowBF16x6),
		backend.SolverOf("dense.patch", 1, s.proposeHalo),
		backend.SolverOf("dense.stem", 1, s.proposeSpaceToDepth),
		relayout,
		backend.SolverOf("dense.promoted", 1, s.proposePromoted),
		backend.SolverOf("dense.scaled", 1, s.proposeScaled),
		backend.SolverOf("dense.grouped-fma", 1, s.proposeGroupedFMA),
		backend.SolverOf("dense.indirect", 1, s.proposeIndirect),
		backend.SolverOf("dense.indirect-fma", 1, s.proposeIndirectFMA),
		scaledRelayout,
		adjoint,
		blocked,
		backend.SolverOf("dense.slices", 1, proposeSlices),
	}
}

type solvers struct {
	target gpu.Target
	*gpu.Limits
}

var errEmpty = errors.New("the GEMM is empty")

// mmaType returns the tensor cores' operand type for t, or "", and the math mode that using it needs.
func mmaType(t ir.DType) (ptx.OperandType, backend.MathMode) {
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
		return ptx.E4M3, backend.FastAccum
	case ir.E5M2:
		return ptx.E5M2, backend.FastAccum
	default:
		return "", 0
	}
}
