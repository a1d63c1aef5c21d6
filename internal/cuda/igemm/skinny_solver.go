package igemm

import (
	"fmt"
	"math/bits"

	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ptx"
)

// maxSkinny is the greatest extent that the shortest of M, N and K may have.
const maxSkinny = 32

// An iteration has at most so many loads and FMAs, which bounds its registers and the time to compile it.
const maxSkinnyLoads, maxSkinnyFMAs = 20, 128

// skinnyWays lists the ways to share K, and whether they lie in lanes.
var skinnyWays = []struct {
	ways    int
	inLanes bool
}{{1, false}, {8, true}, {32, true}, {skinnyThreads, true}, {8, false}, {32, false}}

func (s solvers) proposeSkinny(g *gemm) (shortlist, error) {
	if sizeM, sizeN, sizeK := g.size(dimM), g.size(dimN), g.size(dimK); min(sizeM, sizeN, sizeK) > maxSkinny {
		return nil, fmt.Errorf("the GEMM's M=%d, N=%d and K=%d are all more than %d", sizeM, sizeN, sizeK, maxSkinny)
	}
	p, err := s.newDirectGEMM(g, 0)
	if err != nil {
		return nil, err
	}
	var list shortlist
	for _, k := range p.threadTiles(skinnyKernel{Indexing: p.table.indexing, Accumulator: accumulatorType(g.op), A: p.loadA, B: p.loadB, Epilogue: p.epilogue}) {
		for _, sharing := range skinnyWays {
			if k.Ways, k.WaysInLanes = sharing.ways, sharing.inLanes; k.Ways > 1 && k.Ways*k.Tile.K > g.size(dimK) || !k.fit(g) {
				continue
			}
			d := p.grid(k.Tile, skinnyThreads/k.Ways)
			for _, t := range p.splits(d, k.stepK(), s.SMs*k.BlocksPerSM) {
				s.offer(&list, p.gemm, p.problemCosts, t, s.skinnySeconds(p, &k, d, t), func() gemmKernel {
					k := k
					k.Epilogue = p.epilogueFor(t)
					return gemmKernel{k.config(), p.program(k, d, t)}
				})
			}
		}
	}
	return list, nil
}

// threadTiles lists the kernel with each thread tile that suits the problem, and the loads for it.
func (p *directGEMM) threadTiles(k skinnyKernel) (kernels []skinnyKernel) {
	alongKA, alongKB, alongN := p.widestVector(p.a, dimK), p.widestVector(p.b, dimK), p.widestVector(p.b, dimN)
	extents := func(dim gemmDim) []int {
		if size := p.size(dim); size <= 4 {
			return []int{kernel.CeilPowerOfTwo(size)}
		}
		return []int{1, 4, 8}
	}
	add := func(m, n int, loadB operandLoad) {
		k.Tile, k.A.KMajor, k.A.Vector, k.B = tileShape{m, n, alongKA}, true, alongKA, loadB
		if loadB.KMajor {
			k.Tile.K = max(alongKA, alongKB)
		}
		for k.Tile.K > 1 && (k.loads()[0]+k.loads()[1] > maxSkinnyLoads || m*n*k.Tile.K > maxSkinnyFMAs) {
			if k.Tile.K, k.A.Vector = k.Tile.K/2, min(k.A.Vector, k.Tile.K/2); loadB.KMajor {
				k.B.Vector = min(k.B.Vector, k.Tile.K)
			}
		}
		kernels = append(kernels, k)
	}
	for _, m := range extents(dimM) {
		for _, n := range extents(dimN) {
			add(m, n, operandLoad{k.B.Access, k.B.Type, true, alongKB})
		}
		if alongN > 1 {
			add(m, alongN, operandLoad{k.B.Access, k.B.Type, false, alongN})
		}
	}
	return kernels
}

// loads is the number of a thread's loads of A and of B, for its tile's K.
func (k *skinnyKernel) loads() [2]int {
	return [2]int{k.Tile.M * k.Tile.K / k.A.Vector, k.Tile.N * k.Tile.K / k.B.Vector}
}

// fit sets the unrolling and the occupancy. It reports whether the kernel has the registers and shared memory that it needs.
func (k *skinnyKernel) fit(g *gemm) bool {
	const wordsInFlight, longK = 40, 16
	sums, loaded := k.Tile.M*k.Tile.N*k.Accumulator.Size()/4, 0
	registers := 24 + sums + 2*k.Indexing.Modes[dimK]
	for i, l := range [...]operandLoad{k.A, k.B} {
		loaded += k.loads()[i] * kernel.CeilDiv(l.Vector*l.Type.Size(), 4)
		registers += [...]int{k.Tile.M, k.Tile.N}[i] * (1 + k.Indexing.wordsPerNumber() + l.Access.Bounds)
	}
	loads := k.loads()[0] + k.loads()[1]
	if k.Unroll = 1; g.size(dimK) > longK*k.Tile.K || k.Ways > 1 {
		most := min(wordsInFlight/loaded, maxSkinnyLoads/loads, maxSkinnyFMAs/(sums*k.Tile.K), 4)
		k.Unroll = 1 << (bits.Len(uint(max(most, 1))) - 1)
	}
	registers += k.Unroll * (loaded + loads/2)
	if k.Ways > 1 && !k.WaysInLanes && skinnyThreads/k.Ways >= kernel.WarpSize {
		registers = max(registers, 24+sums*k.Ways) // every thread adds up all the ways
	}
	if k.BlocksPerSM = 2; registers <= 64 && len(k.Epilogue.Inputs) <= 2 && len(k.Epilogue.Program.Nodes) <= 5 {
		k.BlocksPerSM = 4
	}
	return sums <= 32 && registers <= 120
}

func (k *skinnyKernel) config() string {
	config := k.Tile.String()
	if k.adjacentColumns() > 1 {
		config += ",vectors"
	}
	switch {
	case k.WaysInLanes:
		return fmt.Sprint(config, ",lanes", k.Ways)
	case k.Ways > 1:
		return fmt.Sprint(config, ",ways", k.Ways)
	}
	return config
}

// skinnySeconds takes the slowest of instruction issue, L1, L2 and the latency of each iteration's loads.
func (s solvers) skinnySeconds(p *directGEMM, k *skinnyKernel, d directGrid, t tiling) float64 {
	// spread is how so many adjacent threads divide among K, N, M and the batch.
	spread := func(threads int) (lanes [numDims]float64) {
		if lanes[dimK] = 1; k.WaysInLanes {
			lanes[dimK] = float64(min(k.Ways, threads))
		} else if k.Ways > 1 {
			lanes[dimK] = max(float64(threads*k.Ways)/skinnyThreads, 1)
		}
		tiles := float64(threads) / lanes[dimK]
		lanes[dimN] = min(tiles, float64(d.tilesN))
		lanes[dimM] = min(tiles/lanes[dimN], float64(d.tilesM))
		lanes[dimBatch] = min(tiles/lanes[dimN]/lanes[dimM], float64(t.batches))
		return lanes
	}
	warp, block := spread(kernel.WarpSize), spread(skinnyThreads)
	along := func(operand int, dim gemmDim) laneRun {
		return laneRun{warp[dim], p.strides[operand][dim] * float64([numDims]int{1, 1, k.adjacentColumns(), k.Tile.K}[dim])}
	}
	area, iterations := k.Tile.area(), float64(t.kTilesPerSplit)*p.meanKFraction
	instructions, lines := area*float64(k.Tile.K*k.Accumulator.Size()/4), 0.0
	for i, l := range [...]operandLoad{k.A, k.B} {
		dim := dimM + gemmDim(i)
		loads, decodes := float64(k.loads()[i]), k.Tile.K
		if l.KMajor {
			decodes /= l.Vector
		}
		instructions += loads*float64(3+2*l.Access.Bounds) + float64(decodes*(k.Indexing.Modes[dimK]*(3+l.Access.Bounds)+1))
		if l.Type.Size() < 4 {
			instructions += loads * float64(l.Vector) // to convert
		}
		lines += loads * cacheLines(along(i, dimK), along(i, dim), along(i, dimBatch))
	}
	stores := area / float64(min(k.adjacentColumns(), k.Epilogue.Vector))
	once := 60 + float64(k.Tile.M*12*k.Indexing.Modes[dimM]+k.Tile.N/k.adjacentColumns()*12*k.Indexing.Modes[dimN]) +
		stores*float64(6+4*len(k.Epilogue.Inputs)) + area*float64(len(k.Epilogue.Program.Nodes)+4*bits.Len(uint(k.Ways-1)))
	storeLines := skinnyStoreCycles * stores * cacheLines(along(2, dimN), along(2, dimM), along(2, dimBatch)) * warp[dimK] / float64(k.Ways)
	steps, blocks := iterations*float64(k.Unroll), d.blocks*t.splits
	perWarp := overlapped(directInstructionCycles*(steps*instructions+once)*128/float64(s.FMALanes), steps*lines*skinnyLineCycles+storeLines)
	if k.Accumulator == ptx.F64 && s.F64TensorRate == 0 {
		perWarp = max(perWarp, steps*area*float64(k.Tile.K)*16) // two lanes a cycle
	}
	busy := max(float64(kernel.CeilDiv(blocks, s.SMs))*skinnyThreads/kernel.WarpSize*perWarp,
		s.l2Cycles(p, [2]float64{float64(d.tilesN) / block[dimN], float64(d.tilesM) / block[dimM]}))
	latency := directMissLatency
	if min(p.strides[0][dimK], p.strides[1][dimK])*float64(k.stepK()) <= swizzleBytes/4 && k.Ways == 1 && p.size(dimK) <= maxSkinny {
		latency = directHitLatency
	}
	return s.directSeconds(p, busy, float64(kernel.CeilDiv(blocks, s.SMs*k.BlocksPerSM))*(iterations*latency+directBlockCycles))
}
