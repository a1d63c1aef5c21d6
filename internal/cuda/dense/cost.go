package dense

import (
	"math"

	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// cycle is the length in seconds of a multiprocessor's cycle under load.
func (s solvers) cycle() float64 { return 256 * float64(s.Processors) / s.FMARate / 0.85 }

// memorySeconds is the time to move each tensor once.
func (s solvers) memorySeconds(c *contraction) float64 {
	return float64(ir.Traffic(c.op)) / s.Bandwidth
}

// softMax is the time of two activities that mostly overlap.
func softMax(a, b float64) float64 { return math.Pow(math.Pow(a, 4)+math.Pow(b, 4), 0.25) }

// storeCycles is a multiprocessor's time for each result that goes through writeStrip or writeQuads.
func storeCycles(c *contraction) float64 {
	switch {
	case c.contiguous(c.out, columns, quad):
		return 0.12
	case c.innerStep(c.out, columns) == 1:
		return 0.2
	}
	return 1.2
}

// meanSteps is the number of steps in a unit, averaged over the phases.
func meanSteps(c *contraction, t tiling) float64 {
	return float64(t.stepsPerSplit) * c.meanDepth() / float64(max(c.count(depth), 1))
}

func (s solvers) finishSeconds(c *contraction, t tiling) float64 {
	results := float64(c.out.tensor.Count())
	return gpu.LaunchSeconds + float64(partialBytes(c, t))/(1.5*s.Bandwidth) + results*storeCycles(c)*s.cycle()/float64(s.Processors)
}

func (s solvers) gatherSeconds(c *contraction, k gatherKernel, t tiling) float64 {
	area := float64(k.Tile.Rows * k.Tile.Columns)
	flops := 2 * area * float64(k.Tile.Depth) * float64(s.Processors) / s.cycle()
	step := flops / (0.7 * s.FMARate) * float64(k.Sum.Size()/4)
	if k.Factor != "" {
		step = flops / (0.55 * s.TensorRate) * float64(k.Factor.Size()) / 2
	}
	for _, side := range []struct {
		loading
		operand
		space
		extent int
	}{{k.A, c.a, rows, k.Tile.Rows}, {k.B, c.b, columns, k.Tile.Columns}} {
		loads := float64(side.extent*k.Tile.Depth) / float64(side.Vector*kernel.WarpSize)
		perLoad := 4 + float64(side.View.Guards)
		if side.Vector == 1 {
			perLoad += float64(min(c.innerStep(side.operand, depth), c.innerStep(side.operand, side.space), 16))
		}
		step += loads * perLoad
	}
	unit := meanSteps(c, t)*(step+100) + area*storeCycles(c) + 3000/float64(k.blocks())
	waves := float64(kernel.CeilDiv(t.units(), s.Processors))
	latency := meanSteps(c, t) * 700
	return gpu.LaunchSeconds + softMax(max(waves*unit, latency)*s.cycle(), s.memorySeconds(c))
}

func (s solvers) hopperSeconds(m *mapped, k hopperKernel, t tiling) float64 {
	height, width := float64(k.Tile.Rows), float64(k.Tile.Columns)
	instructions := height / wgmmaRows * rowBytes / ptx.StepBytes
	// An instruction takes a cycle for 2 columns, and reads both factors from shared memory at 128 bytes a cycle.
	multiply := instructions * max(width/2, (wgmmaRows+width)/4)
	loaded := func(f feed, extent float64, s space) float64 {
		extent = min(extent, float64(m.count(s)))
		if f.Shared {
			extent *= 0.6
		}
		return extent * rowBytes
	}
	slots := s.Processors / k.clusterSize()
	busy := min(float64(t.units())/float64(slots), 1)
	load := (loaded(k.A, height, rows) + loaded(k.B, width, columns)) / min(60, 42/busy)
	store := height * width * 0.04 * float64(m.out.tensor.Type.Size()) / 2
	if k.Output.Partial {
		store = min(height, float64(m.count(rows))) * width * 0.2
	} else if k.Store.Buffers == 0 {
		store = height * width * storeCycles(m.contraction) * 2 / float64(k.Groups)
	}
	unit := meanSteps(m.contraction, t)*max(softMax(multiply, load), 150) + store + 400
	waves := float64(kernel.CeilDiv(t.units(), slots))
	return gpu.LaunchSeconds + float64(k.clusterSize()-1)*0.3e-6 + softMax(waves*unit*s.cycle(), s.memorySeconds(m.contraction))
}
