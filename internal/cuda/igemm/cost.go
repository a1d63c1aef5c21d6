package igemm

import (
	"math"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// The cost model counts an SM's cycles: for each k-tile the slower of the MMAs and
// the loads, then the epilogue, times the waves of work tiles; memory
// bandwidth bounds the whole. Its constants are a robust least-squares fit of the logarithms of
// several choices' times on an H200, for the benchmark's suite and 1,250 problems of the corpus's tuning part.
const (
	launchMicroseconds = 0.85
	index64Factor      = 1.25 // not fitted: it makes slices with 32-bit offsets, whose times are known, go first
	clockFraction      = 0.8  // of the top clock, under load
	bandwidthFraction  = 0.9

	// For each result: a vectorised, coalesced scalar or scattered store; a TMA store; a split-K partial.
	vectorStoreCycles        = 0.13
	scalarStoreCycles        = 0.19
	scatterCycles            = 2.5
	tmaStoreCyclesPerByte    = 0.03
	transposedTMAStoreFactor = 1.31 // for rows of one sector
	partialCycles            = 0.1
	reduceMicroseconds       = 0.985
	reduceRoundCycles        = 540.0 // for each 32 splits, which reduceKernel adds at a time
	reduceBandwidth          = 0.47  // relative to memory's, since the partials are in L2

	// wgmma reads shared memory at 128 bytes a cycle, and competes with TMA's writes.
	sharedReadCyclesPerRow  = 0.25
	sharedWriteCyclesPerRow = 0.16
	rowLoadCycles           = 0.87 // for TMA to load one row of 128 bytes
	multicastFraction       = 0.27 // of that for a multicast row
	im2colRowCycles         = 0.85 // more in im2col mode,
	outOfBoundsRowCycles    = 3.6  // more for a row out of bounds,
	shortRowCycles          = 5.0  // and for one partly so
	cacheLineCycles         = 1.95 // for L2 to serve a line to every SM at once
	boxCycles               = 12.0
	loadLatencyCycles       = 1200.0
	workTileCycles          = 360.0
	soloKTileCycles         = 35.0 // for one consumer warpgroup's waits, which no other's wgmmas fill
	firstLoadCycles         = 530.0
	clusterKTileCycles      = 61.0 // for each block's waits on the other
	clusterMicroseconds     = 0.21
	unsharedGroupsFactor    = 1.1 // on groups without multicast, whose blocks drift apart and share less in L2

	haloMMAFactor        = 1.17 // on the MMA cycles, which compete with the producers' stores
	haloWorkTileCycles   = 730.0
	subtileCycles        = 2900.0 // for a warp to load and transpose a subtile of an image
	pixelBlockCycles     = 2300.0 // likewise for all the channels of a pixel block
	fmaEfficiency        = 0.67   // of the peak that the gather kernels' mainloops reach
	mmaEfficiency        = 0.44
	gatherStoreFactor    = 1.5
	gatherExposedCycles  = 120.0 // of each work tile, if a block has its SM to itself
	gatherLoadCycles     = 4.0   // for each load by a warp,
	gatherBoundsCycles   = 1.57  // each of its bounds predicates,
	gatherGapCycles      = 0.3   // and each element between its lanes
	gatherKTileCycles    = 150.0
	gatherWorkTileCycles = 2000.0
	gatherHalfLatency    = 300.0 // more for single 16-bit elements, which cp.async does not copy
	gatherLatency        = 350.0

	f64ReadFactor      = 1.12 // on dense.multistage's reads of shared memory, which have no ldmatrix
	repeatedRowCycles  = 12.0 // for L2 to serve the same row to every SM
	unalignedRowCycles = 2.1  // for a K-major row that is not made of whole vectors

	rsMMAFactor             = 1.04  // on the MMA cycles, which the loads do not overlap
	imageLoadCycles         = 0.48  // for each load by a warp,
	imageLineCycles         = 0.71  // and each cache line that it touches
	imageLatencyCycles      = 860.0 // the least that a k-tile takes,
	imageIssueCycles        = 12.0  // and more for each of a thread's loads
	matrixLoadCycles        = 1.76  // likewise for a matrix that TMA cannot load
	matrixLineCycles        = 0.74
	matrixLatencyCycles     = 1300.0
	transposedPartialCycles = 0.038
	transposeCycles         = 0.18  // for each result,
	transposedStoreFactor   = 0.074 // plus this fraction of its store cycles
	rsWorkTileCycles        = 730.0
)

// problemCosts are the costs that do not depend on the tile.
type problemCosts struct {
	mathMode      backend.MathMode
	memorySeconds float64 // to move each tensor once
	storeCycles   float64 // for each result that goes through storeFragment or storeVectors
	meanKFraction float64 // mean K over greatest K, among the stride phases
	index64       bool
}

func (s solvers) costsOf(g *gemm, mathMode backend.MathMode) problemCosts {
	costs := problemCosts{
		memorySeconds: float64(ir.Traffic(g.op)) / (bandwidthFraction * s.Bandwidth), storeCycles: scatterCycles,
		mathMode: mathMode, meanKFraction: g.meanK() / float64(max(g.size(dimK), 1)), index64: g.needsIndex64(),
	}
	switch {
	case g.contiguous(g.out, dimN, vecWidth):
		costs.storeCycles = vectorStoreCycles
	case g.innerStride(g.out, dimN) == 1:
		costs.storeCycles = scalarStoreCycles
	case g.stridePhases != nil:
		costs.storeCycles *= 4 // each stride phase writes only part of a sector
	}
	return costs
}

// seconds is the time of a kernel whose busiest SM takes so many cycles.
func (s solvers) seconds(costs problemCosts, cycles float64) float64 {
	seconds := launchMicroseconds*1e-6 + overlapped(cycles*s.cycle(), costs.memorySeconds)
	if costs.index64 {
		return index64Factor * seconds
	}
	return seconds
}

// cycle is an SM's clock period under load, in seconds.
func (s solvers) cycle() float64 { return s.CycleSeconds() / clockFraction }

// overlapped is the time of two activities that mostly overlap: a smooth maximum, (a⁴ + b⁴)^¼.
func overlapped(a, b float64) float64 { return math.Sqrt(math.Hypot(a*a, b*b)) }

func waves(t tiling, slots int) float64 { return float64(kernel.CeilDiv(t.workTiles(), slots)) }

func (t tileShape) area() float64 { return float64(t.M * t.N) }

func (s solvers) reduceSeconds(g *gemm, costs problemCosts, t tiling) float64 {
	storing := float64(g.out.tensor.Count()) * costs.storeCycles * s.cycle() / float64(s.SMs)
	return reduceMicroseconds*1e-6 + float64(t.splits)/32*reduceRoundCycles*s.cycle() + float64(partialBytes(g, t))/(reduceBandwidth*s.Bandwidth) + storing
}

// gatherSeconds takes the GEMM's laneGaps.
func (s solvers) gatherSeconds(costs problemCosts, gaps [2]int, k gatherKernel, t tiling) float64 {
	flops := 2 * k.Tile.area() * float64(k.Tile.K) * float64(s.SMs) / s.cycle()
	perKTile := flops / (fmaEfficiency * s.FMARate) * float64(k.Accumulator.Size()/4)
	if k.MMAType == ptx.FP64 {
		perKTile = flops / s.F64TensorRate
	} else if k.MMAType != "" {
		perKTile = flops / s.MMASyncRate(mmaEfficiency) * float64(k.MMAType.Size()) / 2
	}
	loading := func(l operandLoad, extent int, gap int) float64 {
		perLoad := gatherLoadCycles + gatherBoundsCycles*float64(l.Access.Bounds)
		if l.Vector == 1 {
			perLoad += gatherGapCycles * float64(min(gap, 16))
		}
		return perLoad * float64(extent*k.Tile.K) / float64(l.Vector*kernel.WarpSize)
	}
	perKTile += loading(k.A, k.Tile.M, gaps[0])
	perKTile += loading(k.B, k.Tile.N, gaps[1])
	kTiles := float64(t.kTilesPerSplit) * costs.meanKFraction
	perTile := kTiles*(perKTile+gatherKTileCycles) + gatherStoreFactor*k.Tile.area()*costs.storeCycles*float64(k.Accumulator.Size()/4)
	// Blocks on the same SM hide each other's latency.
	if k.blocksPerSM() == 1 {
		perTile += gatherExposedCycles
	}
	latency := gatherLatency
	if k.A.Type.Size() < 4 && min(k.A.Vector, k.B.Vector) == 1 {
		latency += gatherHalfLatency
	}
	waiting := waves(t, s.SMs*k.blocksPerSM()) * (kTiles*latency + gatherWorkTileCycles)
	return s.seconds(costs, overlapped(waves(t, s.SMs)*perTile, waiting))
}

// mmaCycles is the time of one k-tile's wgmmas, each 64 × width. Each takes width/2 cycles, unless shared memory limits it.
func mmaCycles(tile tileShape, width int) float64 {
	instructions := tile.area() / float64(width*wgmmaM) * swizzleBytes / ptx.MMAKBytes
	reading := instructions*float64(wgmmaM+width)*sharedReadCyclesPerRow + float64(tile.M+tile.N)*sharedWriteCyclesPerRow
	return max(instructions*float64(width)/2, reading)
}

// loadCycles is TMA's time for one k-tile of an operand that has count rows of length elements.
func loadCycles(l tmaLoad, extent, count, length int) float64 {
	rows, perRow := l.loadedRows(extent, count), l.RowBytes/l.Type.Size()
	if l.MNMajor && l.MaxBoxExtent == narrowBoxChannels {
		rows, perRow = rows*perRow/narrowBoxChannels, narrowBoxChannels
	}
	outOfBoundsRows := 0.0
	if tiles := kernel.CeilDiv(count, extent); l.MaxBoxExtent == 0 && l.Taps == 0 {
		outOfBoundsRows = float64(tiles*rows-count) / float64(tiles)
	}
	cycles := float64(rows)*rowLoadCycles + outOfBoundsRows*outOfBoundsRowCycles + float64(extent/l.boxExtent(extent))*boxCycles
	if l.Taps > 0 {
		cycles += float64(rows) * im2colRowCycles
	}
	if length%perRow != 0 {
		cycles += float64(rows) * shortRowCycles / float64(kernel.CeilDiv(length, perRow))
	}
	if l.Multicast {
		return cycles * multicastFraction
	}
	return cycles
}

func (s solvers) tmaSeconds(m *tmaGEMM, k tmaKernel, t tiling) float64 {
	mma := mmaCycles(k.Tile, k.Tile.N) * float64(m.rowBytes) / swizzleBytes
	switch {
	case k.Extension.Promote:
		mma = k.promotedCycles()
	case k.MMASync:
		mma = s.mmaSyncCycles(k)
	case k.ConsumerGroups == 1:
		mma += soloKTileCycles
	}
	load := loadCycles(k.A, k.Tile.M, m.size(dimM), m.a.axes[0].size) + loadCycles(k.B, k.Tile.N, m.size(dimN), m.b.axes[0].size)
	perKTile := max(overlapped(mma, load), loadLatencyCycles/float64(k.Stages-1))
	if k.clusterSize() > 1 {
		perKTile += clusterKTileCycles
	}
	store := k.Tile.area() * tmaStoreCyclesPerByte * float64(m.out.tensor.Type.Size())
	switch {
	case k.Store.Transposed:
		store *= transposedTMAStoreFactor
	case k.Epilogue.SplitK:
		store = float64(min(k.Tile.M, m.size(dimM))*k.Tile.N) * partialCycles
	case k.Store.Buffers == 0:
		store = k.Tile.area() * m.storeCycles * 2 / float64(k.ConsumerGroups)
	}
	perTile := float64(t.kTilesPerSplit)*m.meanKFraction*perKTile + store + workTileCycles
	// The last tile's stores overlap nothing.
	busiest := waves(t, s.SMs/k.clusterSize())*perTile + store + firstLoadCycles
	if m.ends != nil && k.clusterSize() == 1 {
		busiest *= unsharedGroupsFactor
	}
	lines := float64(k.A.loadedRows(t.M, m.size(dimM))+k.B.loadedRows(t.N, m.size(dimN))) * float64(m.rowBytes) / swizzleBytes
	served := float64(t.workTiles()*t.kTilesPerSplit) * m.meanKFraction * lines * cacheLineCycles / float64(s.SMs)
	return s.seconds(m.problemCosts, overlapped(busiest, served)) + float64(k.clusterSize()-1)*clusterMicroseconds*1e-6
}

func (s solvers) haloSeconds(costs problemCosts, k haloKernel, t tiling, p haloParams) float64 {
	width := k.Tile.N
	if k.WarpgroupsAlongN {
		width /= 2
	}
	mma := haloMMAFactor * float64(p.Taps) * overlapped(mmaCycles(k.Tile, wgmmaN(width, haloThreads)), float64(k.Tile.M)*rowLoadCycles)
	transpose := float64(int(p.PixelBlocks)*k.Tile.K/subtileChannels) / transposeWarps * subtileCycles
	blocks := float64(t.kTilesPerSplit) / float64(p.Taps)
	perTile := overlapped(blocks*mma+k.Tile.area()*costs.storeCycles+haloWorkTileCycles, blocks*transpose)
	return s.seconds(costs, waves(t, s.SMs)*perTile+max(transpose, subtileCycles))
}

func (s solvers) haloWgradSeconds(costs problemCosts, t tiling, pixelBlocks, warpPixels int) float64 {
	mma := float64(wgradTile.N / 2 * wgradTileK / 16)
	transpose := float64(kernel.CeilDiv(pixelBlocks, 4)+wgradTileK/warpPixels/4) * pixelBlockCycles
	perTile := float64(t.kTilesPerSplit)*overlapped(mma, transpose) + mma + wgradTile.area()*partialCycles
	return s.seconds(costs, waves(t, s.SMs)*perTile)
}

// rsSeconds takes the cache lines that a warp's load touches, in the image and in the matrix.
func (s solvers) rsSeconds(costs problemCosts, k rsKernel, t tiling, lines [2]float64) float64 {
	groups, tileM := float64(k.consumerGroups()), float64(k.Tile.M)
	loads := float64(16 * k.perWord()) // by each warp in a k-tile
	memory := groups * (4 * loads * (imageLoadCycles + imageLineCycles*lines[0]))
	wait := imageLatencyCycles + imageIssueCycles*loads
	if k.MatrixLoadBytes != 0 {
		matrixLoads := tileM * 4 / float64(k.MatrixLoadBytes)
		memory += matrixLoads * (matrixLoadCycles + matrixLineCycles*lines[1])
		wait = max(wait, math.Ceil(matrixLoads/rsProducerWarps/32)*matrixLatencyCycles)
	}
	perKTile := overlapped(groups*2*tileM*rsMMAFactor+memory, wait)
	store := k.Tile.area() * (transposeCycles + costs.storeCycles*transposedStoreFactor)
	if t.splitK {
		store = k.Tile.area() * transposedPartialCycles
	}
	return s.seconds(costs, waves(t, s.SMs)*(float64(t.kTilesPerSplit)*costs.meanKFraction*perKTile+store+rsWorkTileCycles))
}
