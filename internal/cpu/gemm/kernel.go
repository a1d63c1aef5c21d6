package gemm

import (
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/block"
	"github.com/tenslet/tenslet/internal/cpu/isa"
	"github.com/tenslet/tenslet/internal/cpu/pack"
	"github.com/tenslet/tenslet/internal/cpu/ukernel"
	"github.com/tenslet/tenslet/internal/cpu/workers"
	"github.com/tenslet/tenslet/internal/ir"
)

// kernel is a blocking with a schedule. When packed whole, the operands are
//
//	A: [group][M][K]
//	B: [group][KC block][panel][KC][NR], with the last panel only as many vectors wide as it needs
type kernel struct {
	*blocking
	pool *workers.Pool
	task schedule
	// aOffset and bOffset locate operands that are packed whole, in the workspace or the prepared memory.
	aOffset, bOffset int

	aGroups, bGroups pack.Space
	output           *Output
	// int32C says that KC blocks are accumulated in int32, because float32 could not hold the sum over all of K exactly.
	int32C bool
	// taskNC is NC, balanced over a task's columns. The C buffer holds partial sums for bufferM rows.
	taskNC, bufferM int
	// mc is the rows of A that are multiplied by all of a block's panels before the next are.
	mc int
	// prefetchA and prefetchB say that the operand is too large to stay in the cache.
	prefetchA, prefetchB bool
	// prefetchC says the same of a result that goes through the C buffer, and prefetchInputs of a fused epilogue's inputs.
	prefetchC, prefetchInputs bool
	// keptA is keepsA(task). The NC loop is then innermost.
	keptA bool
	// skinny says that M ≤ MR and B is in place, so that one micro-kernel call covers all of B's full panels.
	skinny bool
	// alongN says that the macro-kernel's inner loop runs over the panels. See strips.go.
	alongN  bool
	scratch layout

	// A packing task takes this many rows of A or columns of B.
	aTaskRows, bTaskColumns int
}

// layout is the offsets of a thread's scratch buffers, and the row strides of a and c, in bytes.
type layout struct {
	a, b, c, partial, temp, prefetchList, tail, compensation int
	aRow, cRow                                               int
	bytes                                                    block.Layout
}

// allocate assigns offsets to the operands that are packed whole, and returns the workspace size.
func (g *kernel) allocate(prepared *int) (workspace int) {
	if g.splitK.Count > 1 {
		workspace = backend.AlignUp(g.splitK.Bytes())
	}
	take := func(p packing, bytes int) (offset int) {
		if used := [...]*int{byLaunch: &workspace, byPrepare: prepared}[p]; used != nil {
			offset, *used = *used, *used+backend.AlignUp(bytes)
		}
		return offset
	}
	a, b := g.packedBytes()
	g.aOffset, g.bOffset = take(g.task.a, a), take(g.task.b, b)
	return workspace
}

// build returns the parallel loops to run once on constant operands, and those of each launch.
func (g kernel) build() (prepare, launch []workers.Loop) {
	acc := g.Op.Accumulator()
	if acc == ir.I32 && !g.uk.VNNI {
		if g.int32C = g.k > g.kc; !g.int32C {
			acc = ir.F32
		}
	}
	g.aGroups, g.bGroups = spaceOf(g.Groups, strideOfA).Coalesced(), spaceOf(g.Groups, strideOfB).Coalesced()
	g.output = NewOutput(g.uk, g.Op, acc, resultAxes(g.Groups, g.M), resultAxes(g.N))
	// A small block would spend longer building the prefetch list than waiting for memory.
	worthwhile := min(g.m, mcUnit)*g.kc*min(g.n, g.nc) >= 1<<15 && g.k > 0 && g.m > ukernel.MR
	// A is consumed slowly, so prefetching it from L3 costs 2 to 5% and saves nothing. Constant weights are seldom in L3.
	g.prefetchA = worthwhile && (g.A.Tensor.Bytes() > 4*isa.Processor().L2 || g.A.Tensor.Constant && g.A.Tensor.Bytes() > isa.Processor().L2/2)
	// The hardware prefetcher does better on an unpacked B. A prepared one is a single range, and gains 7 to 15% even at M ≤ MR.
	g.prefetchB = (worthwhile || g.task.b == byPrepare) && !g.bInPlace && g.B.Tensor.Bytes() > isa.Processor().L2/4
	g.skinny = g.overlap == nil && g.bInPlace && g.b.IsMatrix() && g.m <= ukernel.MR
	g.alongN = g.k > 0 && (g.m <= ukernel.MR || g.kc <= streamedRows || g.hasNarrowPanels())
	g.prefetchC = worthwhile && g.output.largeResult != nil && (g.fused == nil || g.fused.columnSegment < min(g.n, 2*g.uk.NR))
	// Whole rows of a result that exceeds L3 are one range. On Zen 2, prefetching it gained 7 to 31% on 1×1 layers.
	g.prefetchC = g.prefetchC || worthwhile && g.hasNarrowPanels() && g.Op.Result().Bytes() > 8<<20 && 2*g.uk.NR < g.n && g.n <= g.nc
	g.prefetchInputs = worthwhile && g.output.largeInputs != nil && !g.prefetchC
	g.layOutScratch()

	parts, blocks := 4*g.pool.Threads(), g.splitK.Count*block.CeilDiv(g.kPerSplit, g.kc)
	g.aTaskRows, g.bTaskColumns = block.RoundUp(block.CeilDiv(g.m, parts), mcUnit), g.nc
	if g.groups*blocks < parts {
		g.bTaskColumns = block.RoundUp(block.CeilDiv(g.n, parts), g.uk.NR)
	}
	var loops [byPrepare + 1][]workers.Loop // by packing
	loops[g.task.a] = append(loops[g.task.a], workers.For(g.groups*block.CeilDiv(g.m, g.aTaskRows), g.packPartOfA))
	loops[g.task.b] = append(loops[g.task.b], workers.For(g.groups*blocks*block.CeilDiv(g.n, g.bTaskColumns), g.packPartOfB))
	prepare, launch = loops[byPrepare], loops[byLaunch]
	launch = append(launch, workers.For(g.tasks(g.task), g.multiplyPart))
	if g.splitK.Count > 1 {
		launch = append(launch, g.splitK.Reduction(g.output))
	}
	return prepare, launch
}

// chooseMC takes as many rows as fit L2, and fewer if A or C goes through scratch memory.
// Starting a panel costs about 200 cycles: 4% of a GEMM with a short K, at MC = 48.
func (g *kernel) chooseMC() int {
	const cBytes = 1 << 20
	maxUnits := 5
	if !g.aInPlace && g.task.a == byEachTask || g.fused == nil {
		maxUnits = maxPackedUnits
	}
	rows := min(min(isa.Processor().L2, 2<<20)/4/g.scratch.aRow, cBytes/g.scratch.cRow)
	return mcUnit * max(min(rows/mcUnit, maxUnits), 1)
}

func (g *kernel) maxMC() int { return g.mc * maxLastMC / mcUnit }

func (g *kernel) layOutScratch() {
	l, size := &g.scratch, g.uk.Size
	g.taskNC, g.bufferM, g.keptA = block.Balanced(g.task.n, g.nc, g.uk.NR), g.task.m, g.keepsA(g.task)
	l.aRow, l.cRow = block.OddLines(g.kc*size), block.OddLines(g.taskNC*size)
	g.mc = g.chooseMC()
	aRows, cRows := g.maxMC(), g.maxMC()
	if g.keptA {
		aRows = g.task.m
	}
	switch {
	case g.k <= g.kc || g.splitK.Count > 1:
	case g.keptA:
		l.cRow, cRows = block.OddLines(g.task.n*size), g.task.m
	default:
		g.bufferM = block.Balanced(g.task.m, maxCBufferBytes/l.cRow, mcUnit)
		cRows = g.bufferM
	}
	aBytes := aRows * l.aRow
	if g.overlap != nil {
		aBytes = max(aBytes, g.overlap.filterRows*g.overlap.pitch)
	}
	l.a, l.b, l.c = l.bytes.Take(aBytes), l.bytes.Take(g.kc*g.taskNC*size), l.bytes.Take(cRows*l.cRow)
	l.partial, l.temp = l.bytes.Take(g.maxMC()*g.uk.NR*size), l.bytes.Take(pack.TempBytes)
	l.compensation = l.bytes.Take(g.taskNC * size)
	l.prefetchList, l.tail = l.bytes.Take(pack.PrefetchListBytes), l.bytes.Take(g.nTail*l.aRow)
}

func packedAt(f *backend.Frame, when packing, offset int) unsafe.Pointer {
	if when == byPrepare {
		return unsafe.Add(f.Prepared, offset)
	}
	return unsafe.Add(f.Workspace, offset)
}

func (g *kernel) packedA(f *backend.Frame, group, row, k int) unsafe.Pointer {
	return packedAt(f, g.task.a, g.aOffset+((group*g.m+row)*g.k+k)*g.uk.Size)
}

func (g *kernel) packedB(f *backend.Frame, group int, ks block.Range, column int) unsafe.Pointer {
	return packedAt(f, g.task.b, g.bOffset+((group*g.k+ks.From)*block.RoundUp(g.n, g.uk.Lanes)+column*ks.Len())*g.uk.Size)
}

func (g *kernel) packPartOfA(f *backend.Frame, w *workers.Worker, i int) {
	rows, group := block.Unravel(i, g.m, g.aTaskRows)
	to := pack.Target{At: g.packedA(f, group, rows.From, 0), RowBytes: g.k * g.uk.Size, Temp: w.Scratch(pack.TempBytes)}
	g.a.Pack(&to, f.Pointer(g.A.Tensor), g.aGroups.Offset(group), rows, block.Range{To: g.k})
}

func (g *kernel) packPartOfB(f *backend.Frame, w *workers.Worker, i int) {
	columns, i := block.Unravel(i, g.n, g.bTaskColumns)
	ks, i := block.Unravel(i, g.kPerSplit, g.kc)
	split, group := block.Unravel(i, g.k, g.kPerSplit)
	if ks = block.UpTo(split.From+ks.From, ks.Len(), split.To); ks.Len() <= 0 {
		return
	}
	packPanels(g.uk, g.b, g.packedB(f, group, ks, columns.From), w.Scratch(pack.TempBytes),
		f.Pointer(g.B.Tensor), g.bGroups.Offset(group), ks, columns)
}

// packPanels packs a block of B into NR-wide panels, and pads the last with zeros to a whole vector.
func packPanels(uk *ukernel.Kernels, b *pack.Packer, dst, temp, base unsafe.Pointer, offset int, ks, columns block.Range) {
	rest := columns.Len() % uk.NR
	whole := block.Range{From: columns.From, To: columns.To - rest}
	to := pack.Target{At: dst, RowBytes: uk.NR * uk.Size, PanelBytes: ks.Len() * uk.NR * uk.Size, PanelWidth: uk.NR, Temp: temp}
	b.Pack(&to, base, offset, ks, whole)
	if rest == 0 {
		return
	}
	width := block.RoundUp(rest, uk.Lanes)
	to.At, to.RowBytes = unsafe.Add(dst, whole.Len()*ks.Len()*uk.Size), width*uk.Size
	if width > rest {
		uk.Zero(unsafe.Add(to.At, (width-uk.Lanes)*uk.Size), to.RowBytes, ks.Len(), uk.Lanes)
	}
	b.Pack(&to, base, offset, ks, block.Range{From: whole.To, To: columns.To})
}
