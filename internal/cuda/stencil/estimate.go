package stencil

import (
	"math"

	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
)

// The model's constants. Those of time are fitted to depthwise convolutions on an H200.
const (
	maxInstructions = 3000 // in a tile's code, to bound the time that it takes to compile
	baseRegisters   = 30
	maxRegisters    = 200
	issueEfficiency = 0.7
	missSeconds     = 0.62e-6 // DRAM latency, once a tile
	hitSeconds      = 0.31e-6 // cache latency, once a row
	launchSeconds   = 1e-6
	blockSeconds    = 0.24e-6 // to start a block, and again to stage its filters
	lineCycles      = 1.36    // of L1, for each line that a warp touches
	rereadFraction  = 0.028   // of the traffic, for each time that a row is read
	soloSeconds     = 0.78e-6 // more for a block alone on its SM, whose warps tend to wait together
	emptyFraction   = 0.22    // of a block's time, for each that an SM has room for and lacks
	lineBytes       = 128
	sectorBytes     = 32
)

// tileCost is what one thread spends on one tile.
type tileCost struct {
	// code is the instructions of the unrolled part, which runs `repeats` times.
	code, repeats, instructions float64
	// loads and stores are numbers of instructions, and rowWords the registers that hold one row.
	loads, stores, rowWords float64
	// rows is the number of input rows in the unrolled part.
	rows float64
	// reread is the input rows loaded, over those that are new.
	reread float64
}

func (t *Tiling) tileCost(d Cost) (c tileCost) {
	s := t.Config
	rows, rowRefs := 1.0, 1.0
	c.repeats = float64(s.GroupInputs * s.Depth.Taps)
	if s.Looped {
		c.repeats *= float64(s.Rows.Taps)
	} else {
		rows, rowRefs = float64(len(s.Rows.appendInputs(make([]int, 0, usualInputs)))), float64(s.Rows.tapRefCount())
	}
	c.repeats /= float64(d.TapGroups)
	perRow := 6.0
	for _, input := range s.Inputs {
		for _, p := range s.Columns.appendLoads(make([]vectorLoad, 0, usualInputs), max(input.Width, 1)) {
			words := float64(kernel.CeilDiv(p.length*s.Channels*input.Type.Size(), 4))
			c.loads, c.rowWords, perRow = c.loads+rows*c.repeats, c.rowWords+words, perRow+2+math.Ceil(words/2)
			if input.Width == 0 {
				perRow += 1.5
			}
			if input.Type.Size() < 4 {
				perRow += float64(p.length * s.Channels)
			}
		}
	}
	c.code = rows*perRow + rowRefs*float64(s.Columns.tapRefCount()*s.Channels)*d.PerTap
	c.stores = float64(s.Elements() / s.Out.Width)
	epilogue := float64(s.Elements())*d.PerOutput + 5*c.stores + 60
	c.instructions, c.code = (c.code+8)*c.repeats+epilogue, c.code+epilogue
	c.rows = rows
	c.reread = rows * c.repeats / float64(s.GroupInputs*max(s.Rows.step(), 1))
	return c
}

// planLaunch chooses the block's shape and the grid, and estimates the time. It reports whether the configuration fits.
func (t *Tiling) planLaunch(limits *gpu.Limits, d Cost) bool {
	if baseRegisters+d.Registers > maxRegisters || d.TapGroups > Threads || d.MaxChannelThreads < 1 {
		return false
	}
	c := t.tileCost(d)
	registers := baseRegisters + d.Registers + int(c.rowWords)
	if t.Config.GroupInputs > 1 && !t.Config.Planar {
		registers += 2 * int(c.rowWords) // each column's address lasts through the loop over the group's channels
	}
	if c.code > maxInstructions || registers > maxRegisters {
		return false
	}
	t.Config.TapGroups, t.Config.MinBlocks = d.TapGroups, 1
	if registers <= 112 {
		t.Config.MinBlocks = 2
	}
	if registers+int(c.rowWords*c.rows) <= 80 {
		t.Config.MinBlocks = 3
	}
	coalescing := t.chooseBlockShape(d)
	channelBlocks, rounds := kernel.CeilDiv(t.problem.Operands[0].Dims[channelAxis], t.channelThreads*t.Config.Channels), kernel.CeilDiv(t.tileCount(), t.tileThreads)

	// Seconds for an SM to do one round of one block, and to start and end a block.
	cycle := limits.CycleSeconds()
	perInstruction := cycle * Threads / 128 / issueEfficiency
	wait := (missSeconds + (c.repeats-1)*hitSeconds) / float64(t.Config.MinBlocks)
	round := gpu.Overlapped(c.instructions*perInstruction, lineCycles*t.wavefronts(c)*Threads/kernel.WarpSize*cycle, wait)
	if t.Config.MinBlocks == 1 {
		round += soloSeconds
	}
	overhead := (d.PerChannelThread*float64(t.channelThreads)/Threads+40)*perInstruction + blockSeconds/float64(t.Config.MinBlocks)
	if d.PerChannelThread > 0 {
		overhead += blockSeconds
	}
	least := math.Inf(1)
	for _, waves := range []int{1, 2, 3, 4, 6, 8} {
		splits := min(max(waves*limits.SMs*t.Config.MinBlocks/channelBlocks, 1), gpu.MaxGridYZ)
		if d.MaxSplits > 0 {
			splits = min(splits, d.MaxSplits)
		}
		each := kernel.CeilDiv(rounds, splits)
		splits = kernel.CeilDiv(rounds, each)
		// An SM with fewer blocks than it has room for waits as long, and works less.
		blocks := float64(kernel.CeilDiv(channelBlocks*splits, limits.SMs))
		room := max(float64(t.Config.MinBlocks)-blocks, 0)
		if seconds := (blocks + emptyFraction*room) * (float64(each)*round + overhead); seconds < least {
			least, t.tilesPerBlock, t.Grid = seconds, each*t.tileThreads, gpu.Grid{channelBlocks, splits}
		}
	}
	traffic := float64(t.problem.Traffic) * (1 + rereadFraction*min(c.reread, 8)) / (limits.Bandwidth * coalescing)
	t.Seconds = launchSeconds + math.Hypot(least, traffic)
	return true
}

// chooseBlockShape divides the block between channels and tiles, for few idle threads and
// coalesced accesses. It returns the fraction of the bandwidth that those allow.
func (t *Tiling) chooseBlockShape(d Cost) (coalescing float64) {
	s, out := t.Config, t.problem.Operands[0]
	vectors, tileCount, best := out.Dims[channelAxis]/s.Channels, t.tileCount(), 0.0
	for channelThreads := 1; channelThreads <= min(d.MaxChannelThreads, vectors, Threads/d.TapGroups); channelThreads++ {
		tileThreads := min(Threads/d.TapGroups/channelThreads, tileCount)
		segment := channelThreads * s.Channels * out.Type.Size()
		if s.Planar {
			segment *= out.Dims[rowAxis] * out.Dims[columnAxis]
		}
		efficiency := min(1, math.Sqrt(math.Sqrt(float64(segment)/lineBytes)))
		if channelThreads == vectors {
			efficiency = 1
		} else if segment%sectorBytes != 0 {
			efficiency *= float64(segment) / float64(segment+sectorBytes)
		}
		busy := float64(vectors*tileCount) / float64(kernel.CeilDiv(vectors, channelThreads)*kernel.CeilDiv(tileCount, tileThreads))
		if busy*efficiency > 1.02*best {
			best, coalescing, t.channelThreads, t.tileThreads = busy*efficiency, efficiency, channelThreads, tileThreads
		}
	}
	return coalescing
}

// wavefronts is the number of cache lines that a warp's loads and stores touch for one tile each.
func (t *Tiling) wavefronts(c tileCost) float64 {
	s, tiles := t.Config, t.tiles()
	lines := func(tensor ir.Tensor) float64 {
		size := tensor.Type.Size()
		if !s.Planar {
			apart := min(max(tensor.Strides[channelAxis], 1)*s.Channels*size, lineBytes)
			return float64(kernel.WarpSize*apart) / float64(min(t.channelThreads*apart, lineBytes))
		}
		// A warp has one or more rows of tiles, and reads one row of the tensor for each.
		rowBytes, perRow := float64(tensor.Dims[columnAxis]*size), float64(tiles[2])
		apart := rowBytes * float64(tensor.Dims[rowAxis]) / float64(tiles[1])
		return min(max(kernel.WarpSize/perRow*min(rowBytes+lineBytes/2, apart)/lineBytes, 1), kernel.WarpSize)
	}
	return c.loads*lines(t.problem.Inputs[0]) + 2*c.stores*lines(t.problem.Operands[0])
}
