package igemm

import (
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// multistageShape is a block's tile, its k-tile in bytes, a warp's tile, and the blocks that share an SM.
type multistageShape struct{ m, n, kBytes, warpM, warpN, blocks int }

var multistageShapes = []multistageShape{
	{128, 256, 64, 64, 64, 1}, {256, 128, 64, 64, 64, 1}, {128, 256, 128, 64, 64, 1}, {256, 128, 128, 64, 64, 1},
	{128, 128, 64, 64, 64, 2}, {256, 64, 64, 64, 64, 2}, {64, 256, 64, 64, 64, 2},
	{128, 128, 128, 32, 64, 1}, {128, 128, 64, 32, 64, 1},
	{128, 64, 64, 32, 64, 2}, {64, 128, 64, 32, 64, 2}, {128, 64, 128, 32, 64, 2}, {64, 128, 128, 32, 64, 2},
	{64, 64, 64, 32, 32, 3}, {64, 64, 128, 32, 32, 2}, {32, 64, 128, 16, 32, 2}, {64, 32, 128, 16, 32, 2},
}

// threeQuarterShapes fill the last wave where those above do not.
var threeQuarterShapes = []multistageShape{
	{96, 128, 64, 48, 64, 2}, {128, 96, 64, 64, 48, 2}, {96, 128, 128, 48, 64, 1}, {96, 128, 128, 48, 32, 1},
	{192, 128, 64, 48, 64, 1}, {128, 192, 64, 64, 48, 1}, {192, 64, 64, 48, 64, 2}, {64, 192, 64, 64, 48, 2},
}

var allMultistageShapes = slices.Concat(multistageShapes, threeQuarterShapes)

// f64Shapes have half the warp tile, as each accumulator takes two registers.
var f64Shapes = []multistageShape{
	{128, 128, 128, 32, 64, 1}, {128, 64, 128, 32, 64, 2}, {64, 128, 128, 32, 64, 2}, {64, 64, 128, 32, 32, 2}, {32, 64, 128, 16, 32, 3}, {64, 32, 128, 16, 32, 3},
	{64, 96, 128, 16, 48, 2}, {32, 32, 128, 16, 16, 4},
}

const maxMultistageStages = 4

func (s solvers) proposeMultistage(g *gemm) (shortlist, error) {
	operandType, mathMode := s.mmaSyncType(g.a.tensor.Type)
	switch {
	case s.Arch.Has(ptx.WarpgroupMMA) && !g.eludesWGMMA():
		return nil, errors.New("it is for what wgmma cannot multiply")
	case operandType == "" || !sameOrFP8(g.a.tensor.Type, g.b.tensor.Type):
		return nil, fmt.Errorf("it does not multiply %v by %v", g.a.tensor.Type, g.b.tensor.Type)
	case g.size(dimBatch)*g.size(dimM)*g.size(dimN) == 0 || g.size(dimK) == 0:
		return nil, errEmpty
	case g.needsIndex64() || !g.offsetsFit(g.a) || !g.offsetsFit(g.b):
		return nil, errors.New("it takes only 32-bit offsets")
	}
	if err := s.Arch.CheckMMA(operandType); err != nil {
		return nil, err
	}
	g = g.withCoalescedStores()
	table, size := newIndexTable(g), operandType.Size()
	k := multistageKernel{Indexing: table.indexing, MMAType: operandType}
	k.A, k.B = newVectorLoad(g, table, g.a, dimM, size), newVectorLoad(g, table, g.b, dimN, size)
	if size < 8 && (k.A.Vector == 1 || k.B.Vector == 1) {
		return nil, errors.New("an operand is not made of aligned vectors of 16 bytes, or of four 16-bit elements")
	}
	if k.A.splitByGroups(g, dimM) || k.B.splitByGroups(g, dimN) {
		return nil, errors.New("a group may start within one of an operand's vectors")
	}
	k.Epilogue = newEpilogue(g, table)
	canPack := k.Epilogue.canPack(g) && operandType != ptx.FP64
	if size == 2 && s.Arch.Has(ptx.AsyncCopy) {
		k.CachedA, k.CachedB = g.hitsL1(g.a, dimM), g.hitsL1(g.b, dimN)
	}
	firstScaleMap := g.addScaleMaps(table)
	costs := s.costsOf(g, mathMode)
	var list shortlist
	shapes := multistageShapes
	if operandType == ptx.FP64 {
		shapes = f64Shapes
	} else if g.gemmExtension == (gemmExtension{}) && (size == 2 || k.A.KMajor && k.B.KMajor) {
		shapes = allMultistageShapes
	}
	for _, shape := range shapes {
		k.Extension = g.extension(tileShape{M: shape.m, N: shape.n}, shape.warpN)
		if k.Extension.Scales.FirstMap = firstScaleMap; !k.fit(shape, s.Limits) {
			continue
		}
		k.PackedStores = canPack && swizzleBytes%(2*k.WarpN) == 0
		for _, t := range tilings(g, k.Tile, s.SMs) {
			k, slots := k, s.SMs*k.BlocksPerSM
			if t.splitK {
				k.Epilogue, k.PackedStores = epilogue{SplitK: true}, false
			}
			for _, k.Persistent = range [...]bool{false, true} {
				if k.Persistent && !k.canPersist(g, t, slots) {
					continue
				}
				k.makeRoomForEpilogue(s.Limits)
				s.offer(&list, g, costs, t, s.multistageSeconds(g, costs, &k, t.expected(g)), func() gemmKernel {
					k, t := k, t
					return gemmKernel{k.config(), func() (gpu.Step, error) {
						program := gatherProgram(g, k, t, table)
						if k.Persistent {
							program.Grid = gpu.Grid{slots}
						}
						return extend(program, g, t), nil
					}}
				})
			}
		}
	}
	return list, nil
}

// canPersist reports whether a persistent kernel can take a tiling, and might gain. It deals out
// work tiles in turn, so they must be equal; and past a few k-tiles there is little latency left to hide.
func (k multistageKernel) canPersist(g *gemm, t tiling, slots int) bool {
	const maxKBytes = 2048
	return g.gemmExtension == gemmExtension{} && k.MMAType != ptx.FP64 && g.stridePhases == nil && !t.splitK &&
		slots < t.workTiles() && t.workTiles() <= maxIndex/2 && t.kTilesPerSplit*k.kBytes() <= maxKBytes
}

// newVectorLoad loads 16 bytes at once or, failing that, four 16-bit elements, as in the 14×14 planes of an NCHW tensor, or one f64.
func newVectorLoad(g *gemm, table *indexTable, o operand, dim gemmDim, size int) operandLoad {
	vector := ir.VectorBytes / size
	if size == 2 && !g.hasVectors(o, dim, vector) {
		vector /= 2
	}
	return newOperandLoad(g, table, o, dim, vector, size == 1)
}

func (g *gemm) hasVectors(o operand, dim gemmDim, vector int) bool {
	return g.contiguous(o, dimK, vector) || g.contiguous(o, dim, vector)
}

func (k multistageKernel) config() string {
	config := k.Tile.String() + ",warps" + strconv.Itoa(k.warps())
	if k.Persistent {
		config += ",persistent"
	}
	return config
}

// hitsL1 reports whether an operand is an image of few channels under many taps. L1 gains 8% with 16 and 4×4, and nothing with 64 and 3×3.
func (g *gemm) hitsL1(o operand, dim gemmDim) bool {
	return g.reads(o, dim) >= 12 && o.tensor.Dims[1] <= 32
}

// reads is how often the GEMM reads each of an operand's elements: an image's, about once for each of the filter's taps.
func (g *gemm) reads(o operand, dim gemmDim) float64 {
	return float64(g.size(dimBatch)) * float64(g.size(dim)) * g.meanK() / float64(o.tensor.Count())
}

// makeRoomForEpilogue sets ExtraBytes. A persistent kernel's epilogue takes as few of the stages as it can.
func (k *multistageKernel) makeRoomForEpilogue(limits *gpu.Limits) {
	ring := k.Stages * k.stageBytes()
	if k.ExtraBytes = max(k.stagingBytes()-ring, 0); k.Persistent {
		k.ExtraBytes = min(k.stagingBytes(), (limits.SharedBytesEach(k.BlocksPerSM)-ring)&-ptx.SharedAlignment)
	}
}

// eludesWGMMA reports whether the operands are f64, f32 that is not K-major, or 16-bit floats in rows that TMA cannot address.
func (g *gemm) eludesWGMMA() bool {
	switch t := g.a.tensor.Type; {
	case t == ir.F32:
		return g.innerStride(g.a, dimK) != 1 || g.innerStride(g.b, dimK) != 1
	case t.IsHalf():
		return !g.hasVectors(g.a, dimM, ir.VectorBytes/2) || !g.hasVectors(g.b, dimN, ir.VectorBytes/2)
	default:
		return t == ir.F64
	}
}

func sameOrFP8(a, b ir.DType) bool {
	typeB, _ := mmaType(b)
	return a == b || a.IsFP8() && b.IsFP8() && typeB != ""
}

// offsetsFit reports whether what each dimension adds to an operand's offset is itself a 32-bit number.
func (g *gemm) offsetsFit(o operand) bool {
	least, greatest := g.valueRange(o.offset())
	return max(greatest, 0)-min(least, 0) <= maxIndex
}

// fit gives the kernel a shape, with as many stages as there is room for. It reports whether the GPU can run it without spilling.
func (k *multistageKernel) fit(shape multistageShape, limits *gpu.Limits) bool {
	k.Tile, k.WarpM, k.WarpN, k.BlocksPerSM = tileShape{shape.m, shape.n, shape.kBytes / k.MMAType.Size()}, shape.warpM, shape.warpN, shape.blocks
	async := limits.Arch.Has(ptx.AsyncCopy)
	if k.Stages = min((limits.SharedBytesEach(shape.blocks)-k.slotBytes(false))/k.stageBytes(), maxMultistageStages); !async {
		k.Stages = min(k.Stages, 2)
	}
	// Accumulators, two sets of fragments, and what each copy holds. The rest was found by what ptxas compiles without spilling.
	registers := k.WarpM*k.WarpN/kernel.WarpSize*k.MMAType.Accumulator().Size()/4 + (k.WarpM+k.WarpN)/2 + 24 + k.extensionRegisters()
	if k.MMAType == ptx.TF32 {
		registers += 29 // for rounding
	}
	for i, l := range [...]operandLoad{k.A, k.B} {
		tile := k.swizzledTile(l, [...]int{k.Tile.M, k.Tile.N}[i], 0)
		if !tile.efficient() {
			return false
		}
		if !l.KMajor && k.MMAType == ptx.TF32 {
			registers += 4 // for the addresses of single words
		}
		if parts := l.parts(); parts > 1 && l.KMajor {
			registers += 8 // for a second k
		} else if parts > 1 {
			registers += 2 + tile.copies()*(1+l.Access.Bounds)
		}
		if registers += tile.copies() * (1 + l.Access.Bounds); !async {
			registers += 4 * tile.copies()
		}
	}
	return k.Stages >= 2 && registers <= min(255, 1<<16/(k.threads()*k.BlocksPerSM))
}

// MultistageCosts are the constants of dense.multistage's cost model. Times are in cycles of an SM.
type MultistageCosts struct {
	MMA         float64 // on the time of the MMAs at the sustained rate
	SharedLine  float64 // for each 128 bytes that are written to shared memory or read from it
	HalvedLine  float64 // more for 128 bytes that are copied 8 at a time
	ShortLine   float64 // more for 128 bytes of an MN-major tile whose rows have 64
	Instruction float64 // for each of a warp's instructions
	CacheLine   float64 // for L2 to serve 128 bytes to every SM at once
	Latency     float64 // of a copy
	DRAMLatency float64 // more for one that misses L2
	WorkTile    float64 // before a block's first MMA and after its last store
	Persistent  float64 // the same, for each work tile of a persistent kernel
	Store       float64 // on the cycles of the general epilogue
	PackedStore float64 // the same, for storePacked
	Partial     float64 // the same, for split-K
	Reduce      float64 // before split-K's second kernel begins
	Unhidden    float64 // the part of a block's time alone that others on its SM do not hide
}

// Multistage is bench/fit's result on Hopper held to an RTX 3090's limits.
var Multistage = MultistageCosts{
	MMA: 1.13, SharedLine: 0.889, HalvedLine: 3.8, ShortLine: 0.424, Instruction: 0.326, CacheLine: 1.66, Latency: 839, DRAMLatency: 463,
	WorkTile: 2880, Persistent: 1430, Store: 1.19, PackedStore: 0.847, Partial: 0.964, Reduce: 1200, Unhidden: 0.183,
}

// hopperMultistage is fitted with cost.go's constants, to the problems that wgmma leaves.
var hopperMultistage = MultistageCosts{
	MMA: 0.97, SharedLine: 0.76, HalvedLine: 4, Instruction: 0.33, CacheLine: 1.7, Latency: 540, WorkTile: 610,
	Persistent: 1000, Store: 1.9, PackedStore: 1.1, Partial: 1.8, Reduce: 660, Unhidden: 0.059,
}

func (s solvers) multistageCosts() *MultistageCosts {
	if s.Arch.Has(ptx.WarpgroupMMA) {
		return &hopperMultistage
	}
	return &Multistage
}

// tensorCycles is the time of a k-tile's mma.syncs.
func (s solvers) tensorCycles(t ptx.OperandType, tile tileShape) float64 {
	rate := s.TensorRate * 2 / float64(t.Size())
	switch t {
	case ptx.Int8:
		rate = s.Int8Rate
	case ptx.FP64:
		rate = s.F64TensorRate
	default:
	}
	return s.multistageCosts().MMA * 2 * tile.area() * float64(tile.K*s.SMs) / rate / s.cycle()
}

// multistageSeconds takes for each k-tile the slowest of the tensor cores, shared memory, instruction issue and L2.
func (s solvers) multistageSeconds(g *gemm, costs problemCosts, k *multistageKernel, t tiling) float64 {
	c, tensor := s.multistageCosts(), s.tensorCycles(k.MMAType, k.Tile)
	if s.Arch.Has(ptx.WarpgroupMMA) && k.MMAType != ptx.FP64 {
		tensor /= mmaSyncPeak
	}
	copied, read := float64(k.stageBytes())/swizzleBytes, float64(k.warps()*(k.WarpM+k.WarpN)*k.kBytes())/swizzleBytes
	// A copy of half a vector passes through L1, and takes an instruction of its own.
	halves := float64(((k.A.parts()-1)*k.Tile.M+(k.B.parts()-1)*k.Tile.N)*k.kBytes()) / swizzleBytes
	short := 0.0
	for _, tile := range [...]swizzledTile{k.swizzledTile(k.A, k.Tile.M, 0), k.swizzledTile(k.B, k.Tile.N, 0)} {
		if !tile.kMajor && tile.rowBytes < swizzleBytes {
			short += float64(tile.extent*k.kBytes()) / swizzleBytes
		}
	}
	instructions := k.Tile.area()/(mmaM*mmaN)*float64(k.kBytes()/ptx.MMAKBytes) + read/4 +
		(copied+halves)/4*float64(3+k.A.Access.Bounds+k.B.Access.Bounds) + float64(k.warps()*12*k.Indexing.Modes[dimK])
	if k.MMAType == ptx.TF32 {
		instructions += 3 * read // for rounding
	}
	if k.Extension.Promote {
		instructions += k.Tile.area() / kernel.WarpSize * float64(k.kBytes()/ptx.MMAKBytes*k.Extension.Scales.promotionOps())
	}
	if k.MMAType == ptx.FP64 {
		read *= f64ReadFactor
	}
	// See newTileCopier: an operand of under half a tile has its first row copied again and again.
	repeated := float64(max(k.Tile.M-2*g.size(dimM), 0) + max(k.Tile.N-2*g.size(dimN), 0))
	serving := c.CacheLine*copied + repeatedRowCycles*repeated
	for i, l := range [...]operandLoad{k.A, k.B} {
		if l.KMajor && l.parts() > 1 && s.Arch.Has(ptx.WarpgroupMMA) {
			serving += unalignedRowCycles * float64([...]int{k.Tile.M, k.Tile.N}[i])
		}
	}
	perKTile := overlapped(overlapped(tensor, c.SharedLine*(copied+read)+c.HalvedLine*halves+c.ShortLine*short), overlapped(c.Instruction*instructions, serving))
	store, fixed, extra := c.Store*k.Tile.area()*costs.storeCycles, c.WorkTile, 0.0
	if t.splitK {
		store, extra = c.Partial*float64(min(k.Tile.M, g.size(dimM))*k.Tile.N)*partialCycles, c.Reduce
	} else if k.PackedStores {
		store = c.PackedStore * k.Tile.area() * costs.storeCycles
	}
	if k.Persistent {
		fixed, extra = c.Persistent, c.WorkTile
	}
	streamed := 0 // the bytes that no earlier k-tile brings to L2
	if g.reads(g.a, dimM) < 2 {
		streamed += g.a.tensor.Bytes()
	}
	if g.reads(g.b, dimN) < 2 {
		streamed += g.b.tensor.Bytes()
	}
	latency := c.Latency + c.DRAMLatency*min(float64(streamed)/float64(s.L2Bytes), 1)
	// A block alone waits for copies that its stages do not cover. Blocks on the same SM hide that.
	together := func(blocks int, kTiles float64) float64 {
		alone := kTiles*overlapped(perKTile, latency/float64(k.Stages-1)) + store + fixed
		if blocks <= 1 {
			return float64(blocks) * alone
		}
		return max(alone, float64(blocks)*(kTiles*perKTile+store)) + c.Unhidden*alone
	}
	slots, kTiles := s.SMs*k.BlocksPerSM, float64(t.kTilesPerSplit)*costs.meanKFraction
	last := kernel.CeilDiv(t.workTiles()%slots, s.SMs)
	if k.Persistent { // whose last work tiles go to neighbouring blocks, on the same SMs
		last = min(t.workTiles()%slots, k.BlocksPerSM)
	}
	cycles := max(float64(t.workTiles()/slots)*together(k.BlocksPerSM, kTiles)+together(last, kTiles), together(1, float64(t.kTilesPerSplit)))
	return s.seconds(costs, cycles+extra)
}
