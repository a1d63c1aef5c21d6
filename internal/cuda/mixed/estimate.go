package mixed

import (
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// pieces is how many a thread has of a k-tile. A scale that is gathered counts twice.
func (k *gemmKernel) pieces() (count int) {
	if k.TMA {
		return 0
	}
	ofRows := func(rows, rowBytes int) int {
		return kernel.CeilDiv(rows*k.passBytes(rows, rowBytes)/ir.VectorBytes, k.threads())
	}
	switch rowBytes := k.tileK() * k.B.bits() / 8; k.B.Layout {
	case prepared:
		count = ofRows(k.strips(), stripColumns*rowBytes)
	case kMajor:
		count = ofRows(k.columns(), rowBytes)
	case nMajor:
		count = kernel.CeilDiv(rowBytes*k.strips(), k.threads())
	case gathered:
		count = 2 * ofRows(k.columns(), rowBytes)
	}
	if k.Method != wgmma {
		count += ofRows(k.Rows, k.tileK()*k.A.Type.Size())
	}
	if k.A.Gathered {
		count += 2
	}
	for _, t := range k.B.Tables {
		if entries := t.entries(k.tileK()); k.B.Layout == prepared {
			count += min(entries, 1)
		} else {
			count += 2 * kernel.CeilDiv(entries*k.columns(), k.threads())
		}
	}
	return count
}

// registers is about how many a thread needs, so as not to spill.
func (k *gemmKernel) registers() int {
	const perPiece, others = 4, 16
	accumulators, fragments := k.WarpStrips*max(k.Rows, mmaRows)/2, 12*k.WarpStrips+8*k.planes()
	switch k.Method {
	case fma:
		accumulators, fragments = 2*k.WarpStrips*k.Rows, 20*k.WarpStrips+4*k.Rows
	case wgmma:
		fragments = k.WarpStrips * (k.WarpK/4 + 12)
	case mmaSync:
		if k.hasProducer() && k.Rows <= mmaRows && k.WarpStrips > 2 { // it decodes them a few at a time
			fragments -= 4 * k.WarpStrips
		}
		if k.splits() {
			fragments += 10 * k.planes()
		}
	}
	for _, t := range k.B.Tables {
		if t.present() {
			fragments += 2 * k.WarpStrips
		}
	}
	// ptxas overlaps the runs of mma.sync, each with its own sums: the more of them, the shorter they are.
	if k.promotes() && (k.Rows > fewRows || k.run() == stepK) {
		fragments += accumulators
	}
	if k.Method == mmaSync && k.promotes() && k.Rows > 2*fewRows && k.run() <= 2*stepK {
		fragments += accumulators
	}
	return accumulators + fragments + perPiece*k.pieces() + others
}

// instructions is about how many a warp issues for a k-step of a strip, as counted in the machine code.
func (k *gemmKernel) instructions() float64 {
	perPair := 2.25
	if !k.B.isInteger() {
		perPair = 5.25
	}
	if k.B.Layout != prepared {
		perPair += 2
	}
	switch {
	case k.Method == fma:
		return fragmentPairs * (perPair + 4 + float64(2*k.Rows))
	case k.subtractsInF32() || k.ScalesWeights && k.scalesInF32():
		perPair += 6
	case k.ScalesWeights:
		perPair++
	}
	perTile := float64(k.planes()) * (1 + 0.5/float64(k.WarpStrips))
	if k.Method == wgmma {
		perTile = 2 * mmaRows / float64(k.Rows)
	}
	if k.splits() {
		perTile += float64((3+8*(k.A.Terms-1))*min(k.Rows, mmaRows)) / float64(mmaRows*k.strips())
	}
	if k.promotes() {
		perTile += 4 * stepK / float64(k.run())
	}
	return fragmentPairs*perPair + perTile*float64(kernel.CeilDiv(k.Rows, mmaRows))
}

// usableSMs is how many SMs clusters of a size are sure to fill. Each stays within a GPC, which leaves some over.
func usableSMs(l *gpu.Limits, cluster int) int {
	switch cluster {
	case 3: // on an H100, 40 of them take two waves
		return l.SMs - l.SMs/5
	case 4, 8:
		return l.SMs - l.SMs/11
	}
	return l.SMs
}

// These are fitted to the times of bench/gpu -weights -choices on an H200.
const (
	issuedPerCycle = 3.05 // by an SM with 128 FMA lanes, of its 4
	// An mma.sync takes the issue slots of mmaSlots more instructions, and a warp's loop has perWarp.
	mmaSlots, perWarp                     = 1.8, 8.0
	l2BytesPerCycle, partialBytesPerCycle = 64.0, 40.0 // to an SM
	// dramCycles is the latency of a load while DRAM is busy.
	dramCycles = 1850.0
	// stallCycles passes between a k-tile's last products and the next one's first, and barrierCycles more if the warps meet there.
	stallCycles, barrierCycles   = 140.0, 580.0
	startSeconds, clusterSeconds = 0.65e-6, 0.65e-6
	// lateSeconds is the cost of leaving no room for the next kernel to start, and load, before this one ends.
	lateSeconds = 0.95e-6
	// A wgmma takes as long as if it had wgmmaExtraRows more, at wgmmaPeak times the rate of a dense GEMM.
	wgmmaExtraRows, wgmmaPeak = 49.0, 1.42
	// crowding slows blocks that could each have an SM, but of which two may be put on one.
	crowding = 0.1
)

// kTileCycles is an SM's time for one k-tile, while it has so many blocks.
func (k *gemmKernel) kTileCycles(l *gpu.Limits, resident float64) float64 {
	const perCopy, perGather = 4, 60
	stageBytes, stalls := float64(k.stageLayout().bytes), stallCycles+barrierCycles
	copies := perCopy * stageBytes / chunkBytes
	if k.TMA {
		copies, stalls = 0, stallCycles
	} else if k.A.Gathered || k.B.Layout == gathered {
		copies = perGather * stageBytes / chunkBytes
	}
	perStep := k.instructions()
	tensor := float64(2*max(k.Rows, mmaRows)*k.columns()*k.tileK()*k.planes()*l.SMs) / l.CycleSeconds()
	switch k.Method {
	case mmaSync:
		tensor /= l.MMASyncRate(0.7)
		perStep += mmaSlots * float64(k.planes()*kernel.CeilDiv(k.Rows, mmaRows))
	case wgmma:
		tensor *= (1 + wgmmaExtraRows/float64(k.Rows)) / (wgmmaPeak * l.TensorRate)
	case fma:
		tensor = 0
	}
	issue := (float64((k.strips()-k.SpareStrips)*k.tileK()/stepK)*perStep + copies + perWarp*float64(k.warps())) / issuedPerCycle * 192 / float64(l.FMALanes+64)
	return max(gpu.Overlapped(issue, tensor, stageBytes/l2BytesPerCycle)+stalls/resident, dramCycles/float64(k.ahead())/resident)
}

// estimate overlaps the times of DRAM and of the busiest SM, and chooses the trigger by them.
func (p *problem) estimate(l *gpu.Limits, c *candidate) {
	blocks, matrices := c.blocks(), p.matrices
	if c.Grouped { // the others return at once
		matrices = min(matrices, p.m)
		blocks = c.columnBlocks * c.SplitK * max(matrices, p.m/c.Rows+matrices/2)
	}
	perSM, room := kernel.CeilDiv(blocks, usableSMs(l, c.SplitK)), c.MinBlocks
	if c.sharedBytes() < l.SharedBytesEach(2) && c.registers() <= c.maxRegisters(2) {
		room = 2
	}
	resident := float64(min(perSM, room))
	cycles := float64(c.kTiles)*c.kTileCycles(l, resident) + dramCycles/resident + float64(c.partialBytes())/partialBytesPerCycle
	bytes := matrices*p.matrixBytes + p.op.A.Count()*c.A.Type.Size() + p.op.C.Count()*p.op.C.Type.Size()
	dram, sm := float64(bytes)/l.Bandwidth, float64(perSM)*cycles*l.CycleSeconds()
	if perSM < room && c.Rows > fewRows {
		sm *= 1 + crowding
	}
	if c.seconds = startSeconds + gpu.Overlapped(dram, sm, 0); c.SplitK > 1 {
		c.seconds += clusterSeconds
	}
	if perSM >= room && l.Arch.Has(ptx.DependentLaunch) {
		c.seconds += lateSeconds
	}
	// The next kernel's first loads compete with this one's last, so it starts once those are issued. But where DRAM is the
	// limit, some blocks would have ended by then, and their SMs would each get two of its blocks while others got none.
	if c.trigger = c.kTiles - c.ahead() - 1; sm < 1.5*dram {
		c.trigger = min(c.trigger-2, c.kTiles*5/8)
	}
	c.trigger = max(c.trigger, 0)
}
