package attention

import (
	"cmp"
	"fmt"
	"math"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// proposeLargerTiles returns choices with more than 64 rows in a block, on a GPU without wgmma.
func proposeLargerTiles(t gpu.Target, op ir.Op) (choices []backend.Choice) {
	if t.Limits().Arch.Has(ptx.WarpgroupMMA) {
		return nil
	}
	for _, rows := range []int{128, 256} {
		if more, err := proposeTiled(t, ptx.Ampere, rows, op); err == nil {
			more[0].Config = fmt.Sprintf("%drows", rows)
			choices = append(choices, more[0])
		}
	}
	return choices
}

// tileForMMA takes, of the mma.sync mainloop's forms that fit, the one that mmaRate finds fastest.
func (l *launch) tileForMMA(limits *gpu.Limits) error {
	c := l.config
	if c.BlockM = ptx.WGMMARows; l.Pass != rowSumPass {
		c.BlockM = cmp.Or(l.mmaRows, c.BlockM)
	}
	if c.BlockM > ptx.WGMMARows && l.rows() <= c.BlockM/2 {
		return fmt.Errorf("%d rows do not need a tile of %d", l.rows(), c.BlockM)
	}
	if c.BlockM > 2*ptx.WGMMARows && l.Pass != forward {
		return fmt.Errorf("the statistics are not padded to %d rows", c.BlockM)
	}
	c.StagedStats = l.Pass == dKdVPass && limits.Arch.Has(ptx.AsyncCopy)
	fastest := 0.0
	c.eachMMAForm(limits.Arch, func(c *config) {
		leanest := c.BlockN == 16 && !c.TwoRowTiles && c.InRegisters == 0 && !c.Prefetch // which may spill, rather than refuse
		if rate := c.mmaRate(limits); rate > fastest && c.mmaSharedBytes() <= limits.SharedBytes &&
			(leanest || c.tileRegisters()+c.fragmentRegisters()+c.spareRegisters() <= c.registers()) {
			l.config, fastest = *c, rate
		}
	})
	if fastest == 0 {
		return l.errNoRoom(limits)
	}
	return nil
}

// eachMMAForm visits the ways to run blocks of four or eight warps on BlockM rows, the simplest first.
func (c config) eachMMAForm(arch ptx.Arch, visit func(*config)) {
	async, plain := arch.Has(ptx.AsyncCopy), c.isPlain()
	options := func(allowed bool) []bool {
		if allowed {
			return []bool{false, true}
		}
		return []bool{false}
	}
	for _, c.TwoRowTiles = range options(plain) {
		for _, c.BlockN = range [...]int{64, 32, 16} {
			// Four rows for each warp are copied at once.
			if warps := c.mmaWarps(); warps != 4 && warps != 8 || c.BlockN < 4*warps {
				continue
			}
			for c.InRegisters = 0; c.InRegisters == 0 || plain && c.InRegisters <= c.residents(); c.InRegisters++ {
				for _, c.Overlaid = range options(c.InRegisters == c.residents()) {
					for _, other := range options(!async || c.Pass == forward) {
						c.OneStage, c.Prefetch = other && async, other && !async
						visit(&c)
					}
				}
			}
		}
	}
}

// isPlain says that nothing but the softmax and its masks comes between the GEMMs.
func (c config) isPlain() bool {
	return c.Pass != rowSumPass && !c.modifies() && c.Dropout == noDropout && c.DropoutMask.Type == 0 && c.DBias.Type == 0 && !c.AmaxDS
}

func (c config) rowTiles() int {
	if c.TwoRowTiles {
		return 2
	}
	return 1
}

func (c config) mmaStages() int {
	if c.OneStage {
		return 1
	}
	return 2
}

func (c config) mmaWarps() int { return c.BlockM / warpRows / c.rowTiles() }

func (c config) mmaTileBytes() int {
	resident, streamed := c.operandBytes(c.residents(), c.BlockM), c.mmaStages()*c.operandBytes(2, c.BlockN)
	if c.Overlaid {
		return max(resident, streamed)
	}
	return resident + streamed
}

// stagedStatsBytes is the size of the statistics in each stage.
func (c config) stagedStatsBytes() int {
	if c.StagedStats {
		return c.usedStats() * c.BlockN * 4
	}
	return 0
}

func (c config) mmaSharedBytes() int { return c.mmaTileBytes() + 2*c.stagedStatsBytes() }

// fragmentRegisters is what InRegisters takes.
func (c config) fragmentRegisters() (registers int) {
	for _, dim := range c.HeadDims[:c.InRegisters] {
		registers += c.rowTiles() * dim / 4
	}
	return registers
}

// mmaRate is the FLOP/s of the mma.sync mainloop, from the SM's cycles for one warp's iteration. The
// constants are fitted to twenty forms of each pass, on Hopper at head dimensions 64 and 128.
func (c config) mmaRate(limits *gpu.Limits) float64 {
	const (
		ldmatrixCycles, scoreCycles, iterationCycles = 4, 1.5, 12
		clockFraction, hopperFLOPsPerCycle           = 0.9, 2730
		// On the time, where a scheduler has one warp; where all warps wait at the same barriers; with no copy in flight.
		oneWarpEach, oneBlock, synchronous = 1.2, 1.04, 1.15
	)
	products, loaded := 0, 0 // in dimensions
	for i, dim := range c.HeadDims {
		if i < c.residents() {
			products += dim
		}
		if i < c.residents() && i >= c.InRegisters {
			loaded += dim
		}
		if c.Outputs[i].Type != 0 {
			products += dim
		}
	}
	flops, cycle := float64(2*c.rowTiles()*warpRows*c.BlockN*products), limits.CycleSeconds()/clockFraction
	tensor := flops / min(hopperFLOPsPerCycle, limits.TensorRate*cycle/float64(limits.SMs))
	shared := ldmatrixCycles * float64(c.BlockN/16*products+c.rowTiles()*loaded) / mmaK
	cycles := math.Hypot(tensor, shared) + scoreCycles*float64(c.rowTiles()*c.BlockN/2) + iterationCycles
	if c.mmaWarps() == 8 {
		cycles *= oneBlock
	} else if c.mmaSharedBytes() > limits.SharedBytesEach(2) {
		cycles *= oneWarpEach
	}
	if !c.Prefetch && !limits.Arch.Has(ptx.AsyncCopy) {
		cycles *= synchronous
	}
	return flops / cycles * float64(limits.SMs) / cycle
}
