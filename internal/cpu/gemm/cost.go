package gemm

import (
	"github.com/tenslet/tenslet/internal/cpu/block"
	"github.com/tenslet/tenslet/internal/cpu/isa"
	"github.com/tenslet/tenslet/internal/cpu/ukernel"
	"github.com/tenslet/tenslet/internal/ir"
)

// The costs here are in cycles, and were fitted on Zen 5. They only rank choices.

// NominalThreads stands in for the pool's size wherever a decision could change a result's bits.
const NominalThreads = 2

// perBlock is the Go code that runs around the kernels of one block.
const perBlock = 500

// Seconds turns the cycles that NominalThreads would take into a time. It
// ignores the pool's size, so that the planner chooses alike on any number of threads.
func Seconds(nominalCycles float64) float64 {
	const cyclesPerSecond = 3e9
	return nominalCycles / cyclesPerSecond
}

// Makespan is the time that the threads take for equal tasks, with the pool's overheads.
func Makespan(task float64, tasks, threads int) float64 {
	const perTask, handOver = 400, 4000
	total := (task + perTask) * float64(block.CeilDiv(tasks, threads))
	if tasks > 1 && threads > 1 {
		total += handOver + task/16 // threads never run quite evenly
	}
	return total
}

// FetchCycles is the time to load bytes into L2, given the size of the working set that they belong to.
func FetchCycles(bytes, workingSet int) float64 {
	const lastLevel = 16 << 20 // which other cores and programs share
	switch {
	case workingSet <= isa.Processor().L2*3/4:
		return 0
	case workingSet <= lastLevel/2:
		return float64(bytes) / 16
	case workingSet <= lastLevel:
		return float64(bytes) / 11
	}
	return float64(bytes) / 6
}

// instructionsPerVector is 1 with SIMD, and the lane count for the scalar portable kernels.
func instructionsPerVector(uk *ukernel.Kernels) float64 {
	if uk.Set == isa.Portable {
		return float64(uk.Lanes)
	}
	return 1
}

// MicroKernelCycles estimates the time of an m×n×k GEMM on packed operands. A tile is bound by FMAs, loads or FMA latency.
func MicroKernelCycles(uk *ukernel.Kernels, m, n, k int) float64 {
	const perTile, latency = 40, 4
	tile := func(m, n int) float64 {
		if m == 0 || n == 0 {
			return 0
		}
		vectors := block.CeilDiv(n, uk.Lanes)
		return (max(float64(m*vectors)/2, float64(m+vectors+1)/2, latency)*float64(k) + perTile) * instructionsPerVector(uk)
	}
	tileRow := func(m int) float64 {
		return float64(n/uk.NR)*tile(m, uk.NR) + tile(m, n%uk.NR)
	}
	if rest := m % ukernel.MR; rest > 0 && rest <= 2 && m > ukernel.MR {
		return float64(m/ukernel.MR-1)*tileRow(ukernel.MR) + tileRow(4) + tileRow(rest+2)
	}
	return float64(m/ukernel.MR)*tileRow(ukernel.MR) + tileRow(m%ukernel.MR)
}

// AliasedStoreCycles is lost on each element that is transposed into a result's planes, if they all map to one set of L1. It was measured on Zen 2.
func AliasedStoreCycles(uk *ukernel.Kernels, result *ir.Tensor) float64 {
	if uk.Set != isa.AVX512 && result.Strides[1]*result.Type.Size()%4096 == 0 {
		return 1.5
	}
	return 0
}
