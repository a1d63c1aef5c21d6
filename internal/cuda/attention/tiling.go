package attention

import (
	"fmt"
	"math"

	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

const (
	maxDepth  = 256 // on tensor cores
	maxTile   = 256 // rows or columns
	maxLength = 1 << 28
)

// configure chooses the kernel for a launch, or says why its engine cannot run it.
func (l *launch) configure(limits *gpu.Limits) error {
	if l.columns() == 0 {
		l.bias, l.dBias = ir.Tensor{}, ir.Tensor{}
	}
	l.describeOperands()
	if l.Engine == ptx.Maxwell {
		l.tileForFMA()
	} else if err := l.tileForTensorCores(limits); err != nil {
		return err
	}
	steps := kernel.CeilDiv(l.columns(), l.Columns) * l.inputs.Sizes().Group()
	if max(l.rows(), l.columns(), l.heads()*kernel.CeilDiv(l.rows()+maxTile, summaryRows)/4, steps, l.depth(0), l.depth(1)) >= maxLength {
		return fmt.Errorf("%d heads of %d×%d scores are too many for 32-bit indices", l.heads(), l.rows(), l.columns())
	}
	return nil
}

func (l *launch) tileForFMA() {
	width := 128
	l.Rows, l.Columns = 64, 32
	if l.Pass == keyPass {
		width /= 2
	}
	if l.Factors[0] == ir.F64 {
		width, l.Columns = 32, 16
	}
	for width > depthStep && width/2 >= max(l.outputs[0].Dims[3], l.outputs[1].Dims[3]) {
		width /= 2
	}
	l.Depths = [2]int{width, width}
}

func (l *launch) checkTensorCores(limits *gpu.Limits) error {
	switch {
	case limits.Arch < l.Engine:
		return fmt.Errorf("it needs sm_%d, and the device is sm_%d", l.Engine, limits.Arch)
	case !l.Factors[0].IsHalf():
		return fmt.Errorf("q is %v, not f16 or bf16", l.Factors[0])
	case max(l.depth(0), l.depth(1)) > maxDepth:
		return fmt.Errorf("depths of %d and %d; the most is %d", l.depth(0), l.depth(1), maxDepth)
	case l.bias.Strides[3]*l.bias.Type.Size() > math.MaxInt32:
		return fmt.Errorf("the bias has a stride of %d", l.bias.Strides[3])
	}
	for _, t := range l.factors {
		if t.Present() && (!hasVectorRows(t, 8) || t.Count() == 0) {
			return fmt.Errorf("the rows of %v are not whole, aligned runs of 16 bytes", t.Desc)
		}
	}
	return nil
}

// tileRegisters is how many registers a lane needs for its sums, scores and weights.
func (c config) tileRegisters() int {
	registers := c.Columns
	if c.Pass == forward {
		registers = c.Columns * 3 / 4
	}
	for i, out := range c.Outputs {
		if out.Type != 0 {
			registers += c.Depths[i] / 2
		}
	}
	return registers
}

// spareRegisters is how many it needs besides, by what ptxas does without spilling.
func (c config) spareRegisters() int {
	spare := 32
	if c.Engine == ptx.Ampere {
		spare = 72
	}
	if c.Bias.Type != 0 || c.DBias.Type != 0 || c.AmaxDS || c.Ragged {
		spare += 16
	}
	if c.Bias.Type != 0 && !c.Bias.Vector {
		spare += 16
	}
	if c.Dropout != noDropout {
		spare += 40
	}
	return spare
}

// tileForTensorCores takes the widest tile of columns that fits.
func (l *launch) tileForTensorCores(limits *gpu.Limits) error {
	if err := l.checkTensorCores(limits); err != nil {
		return err
	}
	l.Depths = [2]int{roundUp(l.depth(0), depthStep), roundUp(l.depth(1), depthStep)}
	registers, widths := 240, []int{128, 96, 80, 64, 48, 32, 16}
	if l.Rows = 2 * groupRows; l.Engine == ptx.Ampere {
		l.Rows, registers, widths = groupRows, 255, []int{64, 32, 16}
	}
	for _, l.Columns = range widths {
		if l.Stages = l.stages(limits.SharedBytes); l.Stages >= 2 && (l.tileRegisters()+l.spareRegisters() <= registers || l.Columns == 16) {
			return l.checkLayouts()
		}
	}
	return fmt.Errorf("depths of %d and %d do not fit %d bytes of shared memory", l.depth(0), l.depth(1), limits.SharedBytes)
}

func (l *launch) checkLayouts() error {
	if l.Engine == ptx.Ampere {
		l.Stages = 2
		return nil
	}
	for i, t := range l.factors {
		if t.Present() {
			if err := l.layout(i).Check(); err != nil {
				return err
			}
		}
	}
	return nil
}

// seconds estimates the launch as waves of blocks that each work on whole tiles.
func (l *launch) seconds(limits *gpu.Limits) float64 {
	rate := map[ptx.Arch]float64{ptx.Maxwell: 0.2 * limits.FMARate, ptx.Ampere: 0.35 * limits.TensorRate, ptx.Hopper: 0.8 * limits.TensorRate}[l.Engine]
	depth := l.depth(0) + l.depth(1) + l.outputs[0].Dims[3]
	if l.Pass == keyPass {
		depth += l.outputs[1].Dims[3]
	}
	if l.Fused {
		depth, rate = depth+l.depth(0), 0.9*rate
	}
	tasks := l.heads() * kernel.CeilDiv(l.rows(), l.Rows) * l.blocksPerTask()
	columns := l.inputs.Pairs() / float64(max(l.heads()*l.rows(), 1))
	if l.Split {
		columns /= float64(l.parted.parts)
	}
	columns += float64(l.Columns)
	return gpu.LaunchSeconds + float64(roundUp(tasks, limits.Processors))*float64(l.Rows)*columns*2*float64(depth)/rate
}
