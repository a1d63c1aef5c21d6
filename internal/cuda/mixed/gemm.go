package mixed

import (
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// The weights are the MMA's A operand, so that few rows waste little of it and wgmma can read
// them from registers. One instruction takes a strip of the weights, and a k-step of that.
const (
	stripColumns = ptx.AccumulatorRows
	stepK        = 16
	mmaRows      = 8
)

// method is the instruction that multiplies.
type method string

const (
	mmaSync method = "mma"
	wgmma   method = "wgmma"
	fma     method = "fma"
)

// tiling divides the work. A warp takes all the block's Rows, WarpStrips strips, and WarpK of each k-tile.
type tiling struct {
	Rows, WarpStrips, WarpsN, WarpsK, WarpK int // powers of two
	// SplitK blocks form a cluster, and divide the k-tiles.
	SplitK int
}

func (t tiling) warps() int   { return t.WarpsN * t.WarpsK }
func (t tiling) threads() int { return t.warps() * kernel.WarpSize }
func (t tiling) strips() int  { return t.WarpStrips * t.WarpsN }
func (t tiling) columns() int { return t.strips() * stripColumns }
func (t tiling) tileK() int   { return t.WarpK * t.WarpsK }

// gemmKernel is a multistage GEMM: k-tiles of the activations and of the stored weights are copied
// to shared memory some stages ahead, by TMA or by all threads, and each warp dequantises its own weights in registers.
type gemmKernel struct {
	Method method
	tiling
	Stages, MinBlocks int
	A                 activations
	B                 weights
	// ScalesWeights applies block scales to the weights. Otherwise they are applied to each block's sums, in f32.
	ScalesWeights bool
	// TMA says that TMA loads both operands, of which B is prepared.
	TMA bool
	// SpareStrips is how many strips the second of two warps along N leaves out, since no block has them.
	SpareStrips int
	Grouped     bool
	Epilogue    epilogue
}

type gemmParams struct {
	Maps tmaParams
	// M is the rows for each matrix of B.
	M, N, K int32
	// ColumnBlocks blocks divide the strips: each has BlockStrips, and the first ExtraStrips one more.
	ColumnBlocks, RowBlocks  kernel.Divisor
	BlockStrips, ExtraStrips int32
	// SplitLength is the K of each block of a cluster: whole k-tiles.
	SplitLength int32
	// Prefetch is how much of K a block fetches of prepared weights into L2, before it waits for the kernel before it.
	Prefetch int32
	// Trigger is how much of K a block multiplies before it lets the next kernel start.
	Trigger int32
	Groups  groupParams
	StrideA uint64 // along K, in bytes
	B       weightParams
	Scalars kernel.Scalars
	Iter    kernel.IterParams
}

func (k gemmKernel) Name() string { return "mixed_" + string(k.Method) }

// ahead is how many k-tiles are on their way while one is multiplied. wgmma may still be reading the one before it.
func (k *gemmKernel) ahead() int {
	if k.Method == wgmma {
		return k.Stages - 2
	}
	return k.Stages - 1
}

// stageLayout is the offsets in a stage, which starts with the activations.
type stageLayout struct {
	values int
	tables [tableCount]int
	bytes  int
}

func (k *gemmKernel) stageLayout() (l stageLayout) {
	l.values = k.Rows * k.tileK() * k.A.Type.Size()
	l.bytes = l.values + k.B.tileBytes(k.tiling)
	for i, t := range k.B.Tables {
		if k.TMA {
			l.bytes = kernel.CeilDiv(l.bytes, boxAlignment) * boxAlignment
		}
		l.tables[i] = l.bytes
		l.bytes += k.strips() * t.entries(k.tileK()) * t.entryBytes()
	}
	alignment := panelRowBytes
	if k.Method == wgmma || k.TMA && k.Rows > 1 {
		alignment = ptx.SharedAlignment
	}
	l.bytes = kernel.CeilDiv(l.bytes, alignment) * alignment
	return l
}

func (k *gemmKernel) sharedBytes() int {
	return max(k.Stages*k.stageLayout().bytes+k.termBytes(), k.partialBytes())
}

// block emits one thread block of a gemmKernel.
type block struct {
	gemmKernel
	b      *ptx.Builder
	p      *gemmParams
	pairs  pairs
	layout stageLayout
	shared ptx.Value
	// arrivals waits for the activations that TMA loads.
	arrivals ptx.Consumer
	// The block's work: a matrix of B, and ranges of its strips, of the rows and of K.
	matrix, firstStrip, endStrip, firstRow, endRow, firstK, endK ptx.Value
	// rank is the block's in its cluster. The warp's work starts at warpStrip of the block's strips, and is part warpK of a k-tile.
	rank, warp, warpStrip, warpK ptx.Value
	own                          laneOffsets
	// columnEntries holds the tables that do not vary along K, for each of the warp's strips.
	columnEntries [tableCount][][]ptx.Value
}

func (k gemmKernel) Generate(b *ptx.Builder, p *gemmParams) {
	b.Threads, b.MinBlocks = k.allWarps()*kernel.WarpSize, k.MinBlocks
	h := &block{gemmKernel: k, b: b, p: p, pairs: pairs{b, k.pairType()}, layout: k.stageLayout()}
	h.shared = b.AllocShared(k.sharedBytes(), ptx.SharedAlignment)
	if k.Grouped { // the matrix depends on what earlier kernels write
		b.WaitForPriorGridsOnly()
	}
	h.locate()
	h.own = h.laneOffsets()
	if k.TMA {
		h.finish(h.tmaMainloop())
	} else {
		h.finish(h.mainloop())
	}
	k.Epilogue.Rows.TrimParams(b)
}

// waitForInputs waits for the kernel before this one, unless the block did so to find its group.
func (h *block) waitForInputs() {
	if !h.Grouped {
		h.b.WaitForPriorGridsOnly()
	}
}

// trigger lets the next kernel start, once the block has come far enough along K.
func (h *block) trigger(k ptx.Value) {
	h.b.When(k.Sub(h.firstK).Ge(h.b.Param(&h.p.Trigger)), h.b.LaunchDependents)
}

// pairType is the type to which weights are decoded.
func (k *gemmKernel) pairType() ir.DType {
	if k.Method == fma || k.A.Type == ir.F16 {
		return ir.F16
	}
	return ir.BF16
}

// locate finds the block's and the warp's work. Blocks are numbered by rank, then by columns, rows and matrix.
func (h *block) locate() {
	b, p := h.b, h.p
	if h.rank = b.Int(0); h.SplitK > 1 {
		b.Cluster, h.rank = h.SplitK, b.ClusterRank()
	}
	h.warp = b.Warp()
	// Warps that are four apart share a scheduler, so each scheduler has a share of the SpareStrips.
	h.warpStrip, h.warpK = h.warp.Div(h.WarpsK).Rem(h.WarpsN).Mul(h.WarpStrips), h.warp.Rem(h.WarpsK)
	rowBlock, columnBlock := p.ColumnBlocks.DivMod(b.Block(0).Div(h.SplitK))
	stripOf := func(i ptx.Value) ptx.Value { return i.MulAdd(b.Param(&p.BlockStrips), i.Min(b.Param(&p.ExtraStrips))) }
	h.firstStrip, h.endStrip = stripOf(columnBlock), stripOf(columnBlock.Add(1))
	h.firstK = h.rank.Mul(b.Param(&p.SplitLength))
	h.endK = h.firstK.Add(b.Param(&p.SplitLength)).Min(b.Param(&p.K))
	if h.Grouped {
		h.locateGroup(rowBlock)
		return
	}
	h.matrix, rowBlock = p.RowBlocks.DivMod(rowBlock)
	start := h.matrix.Mul(b.Param(&p.M))
	h.firstRow, h.endRow = rowBlock.MulAdd(h.Rows, start), start.Add(b.Param(&p.M))
}

// mainloop returns the warp's sums, a strip's in each accumulator.
func (h *block) mainloop() []ptx.Accumulator {
	b, stageBytes := h.b, h.layout.bytes
	// DRAM would idle from the last kernel's last load until this one's first. Prefetches need not wait for it.
	h.prefetchWeights()
	loaders := h.weightLoaders()
	if h.Method == wgmma {
		loaders = append(loaders, h.tmaLoader())
	} else {
		loaders = append(loaders, h.activationLoader())
	}
	h.waitForInputs()
	// load starts copying a k-tile. What goes through registers reaches the stage when the result is called.
	load := func(k, stage ptx.Value) (store func()) {
		var stores []func()
		for _, l := range loaders {
			stores = append(stores, l(k, h.shared.Add(stage))...)
		}
		b.CommitCopies()
		return func() {
			for _, store := range stores {
				store()
			}
		}
	}
	b.For(b.Int(0), h.ahead(), 1, func(i ptx.Value) { load(i.MulAdd(h.tileK(), h.firstK), i.Mul(stageBytes))() })
	h.loadColumnEntries()
	m := h.newMultiplier()
	reading, writing := b.Var(ptx.S32, 0), b.Var(ptx.S32, h.ahead()*stageBytes)
	activationsOf := func(stage ptx.Value) ptx.Value { return stage }
	if h.splits() {
		write, parity := h.termWriter(), b.Var(ptx.S32, 0)
		activationsOf = func(stage ptx.Value) ptx.Value {
			parity.Set(parity.Xor(h.termBytes() / 2))
			buffer := h.shared.Add(h.Stages * stageBytes).Add(parity)
			write(stage, buffer)
			return buffer
		}
	}
	b.For(h.firstK, h.endK, h.tileK(), func(k ptx.Value) {
		b.WaitCopies(h.ahead() - 1)
		activations := activationsOf(h.shared.Add(reading))
		b.Sync() // this k-tile has arrived, and no warp still reads the stage that is written next
		store := load(k.Add(h.ahead()*h.tileK()), writing)
		if h.trigger(k); h.Method == wgmma {
			h.arrivals.Wait()
			h.arrivals.Advance()
		}
		m.multiply(h.shared.Add(reading), activations)
		store()
		for _, stage := range []ptx.Value{reading, writing} {
			stage.Set(stage.Lt((h.Stages-1)*stageBytes).Select(stage.Add(stageBytes), 0))
		}
	})
	b.WaitCopies(0)
	return m.sums()
}
