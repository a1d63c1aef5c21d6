package igemm

import (
	"fmt"

	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// narrowTiles lists each warp tile's M and N.
var narrowTiles = [][2]int{{64, 32}, {32, 64}, {64, 16}, {16, 64}, {32, 32}, {64, 8}, {32, 16}, {16, 32}, {16, 16}, {16, 8}}

const (
	// maxNarrow is the greatest extent that the shorter of M and N may have.
	maxNarrow = 64
	// maxNarrowLoads bounds a lane's loads for one k-tile.
	maxNarrowLoads = 32
	// mmaSyncPeak is the fraction of Hopper's TensorRate that mma.sync can reach.
	mmaSyncPeak = 0.78
)

func (s solvers) proposeNarrow(g *gemm) (shortlist, error) {
	if t := g.a.tensor.Type; !t.IsHalf() && t != ir.F32 {
		return nil, fmt.Errorf("it does not multiply %v", t)
	}
	return s.narrowCandidates(g, false)
}

func (s solvers) proposeNarrowBF16x6(g *gemm) (shortlist, error) {
	if g.a.tensor.Type != ir.F32 {
		return nil, fmt.Errorf("it splits f32, not %v", g.a.tensor.Type)
	}
	if rate := s.MMASyncRate(mmaSyncPeak) / float64(len(kernel.BF16x6Products)); rate < s.FMARate {
		return nil, fmt.Errorf("six products on the tensor cores give %.0f TFLOP/s, and FMAs %.0f", rate/1e12, s.FMARate/1e12)
	}
	return s.narrowCandidates(g, true)
}

func (s solvers) narrowCandidates(g *gemm, bf16x6 bool) (shortlist, error) {
	operandType, mathMode := mmaType(g.a.tensor.Type)
	if bf16x6 {
		operandType, mathMode = ptx.BF16, 0
	}
	if err := s.Arch.CheckMMA(operandType); err != nil {
		return nil, err
	}
	// Without wgmma, no other kernel has the tensor cores for exact f32.
	if sizeM, sizeN := g.size(dimM), g.size(dimN); min(sizeM, sizeN) > maxNarrow && (!bf16x6 || s.Arch.Has(ptx.WarpgroupMMA)) {
		return nil, fmt.Errorf("the GEMM's M=%d and N=%d are both more than %d", sizeM, sizeN, maxNarrow)
	}
	p, err := s.newDirectGEMM(g, mathMode)
	if err != nil {
		return nil, err
	}
	vectorsA, vectorsB := [2]int{p.widestVector(p.a, dimM), p.widestVector(p.a, dimK)}, [2]int{p.widestVector(p.b, dimN), p.widestVector(p.b, dimK)}
	var list shortlist
	for _, tile := range narrowTiles {
		if tile[0] >= 2*max(p.size(dimM), mmaM) || tile[1] >= 2*max(p.size(dimN), mmaN) {
			continue
		}
		k := narrowKernel{
			Indexing: p.table.indexing, Tile: tileShape{tile[0], tile[1], 4 * ir.VectorBytes / p.loadA.Type.Size()}, BF16x6: bf16x6,
			A: p.loadA.withVectors(vectorsA, tile[0]/8), B: p.loadB.withVectors(vectorsB, tile[1]/8), Epilogue: p.epilogue,
		}
		if !k.fit() {
			continue
		}
		d := p.grid(k.Tile, narrowWarps)
		for _, t := range p.splits(d, k.Tile.K, s.SMs*k.BlocksPerSM) {
			s.offer(&list, p.gemm, p.problemCosts, t, s.narrowSeconds(p, &k, d, t), func() gemmKernel {
				k := k
				k.Epilogue = p.epilogueFor(t)
				return gemmKernel{k.Tile.String(), p.program(k, d, t)}
			})
		}
	}
	return list, nil
}

// withVectors takes the widest vectors along M or N and along K, and chooses those for a lane with so many lines.
func (l operandLoad) withVectors(widest [2]int, lines int) operandLoad {
	if l.KMajor, l.Vector = true, widest[1]; min(widest[0], lines) > l.Vector {
		l.KMajor, l.Vector = false, min(widest[0], lines)
	}
	return l
}

// loads is the number of a lane's loads of A and of B, for one k-tile.
func (k *narrowKernel) loads() [2]int {
	return [2]int{k.Tile.M / 8 * k.laneK() / k.A.Vector, k.Tile.N / 8 * k.laneK() / k.B.Vector}
}

// fit sets the occupancy, and reports whether there are registers enough. Its margins were found by what ptxas compiles without spilling.
func (k *narrowKernel) fit() bool {
	registers, loads := 36+k.Tile.M*k.Tile.N/kernel.WarpSize+2*k.Indexing.Modes[dimK]+2*k.Indexing.StridePhases, k.loads()
	for i, l := range [...]operandLoad{k.A, k.B} {
		lines, _ := l.along()
		registers += loads[i]*max(l.Vector*l.Type.Size()/4, 1) + loads[i]/2
		registers += [...]int{k.Tile.M, k.Tile.N}[i] / 8 / lines * (k.Indexing.wordsPerNumber() + l.Access.Bounds)
	}
	if k.BF16x6 {
		registers = max(registers+12+k.Tile.N/8*6, 100)
	}
	if k.BlocksPerSM = min(512/(kernel.CeilDiv(registers, 8)*8), 6); len(k.Epilogue.Inputs) > 2 || len(k.Epilogue.Program.Nodes) > 5 {
		k.BlocksPerSM = min(k.BlocksPerSM, 3)
	}
	return loads[0]+loads[1] <= maxNarrowLoads && k.BlocksPerSM >= 2
}

// narrowSeconds takes for each k-tile the slowest of the tensor cores, instruction issue, L1 and L2. A warp's loads and MMAs do not overlap.
func (s solvers) narrowSeconds(p *directGEMM, k *narrowKernel, d directGrid, t tiling) float64 {
	const mmaFLOPs = 2 * mmaM * mmaN * 16 // of 16-bit operands; TF32's take as long
	area, words := k.Tile.area()/kernel.WarpSize, float64(k.Tile.M+k.Tile.N)/2
	mmas := area / 2
	instructions := mmas + float64(k.Tile.M)/2 // A's registers come from two loads, and must be moved together
	if k.BF16x6 {
		mmas = area / 4 * float64(len(kernel.BF16x6Products))
		instructions = mmas + area + 6.5*words
	} else if k.A.Type == ir.F32 {
		instructions += words // for rounding
	}
	lines := 0.0
	for i, l := range [...]operandLoad{k.A, k.B} {
		alongMN, alongK := l.along()
		loads, decodes, maps := float64(k.loads()[i]), float64(k.laneK()/alongK), float64(1+l.Access.Bounds)
		if k.sharesDecoding(l) {
			instructions, lines, decodes = instructions+decodes*(maps+3), lines+decodes*maps, 1
		}
		instructions += loads*(3+2*float64(l.Access.Bounds)+float64(l.Vector*l.Type.Size())/8) + decodes*float64(k.Indexing.Modes[dimK])*(2+maps)
		if l.Type.IsHalf() && alongK == 1 {
			instructions += float64([...]int{k.Tile.M, k.Tile.N}[i]) / 2 // to pack
		}
		lines += loads * cacheLines(laneRun{8, p.strides[i][dimM+gemmDim(i)] * float64(alongMN)}, laneRun{4, p.strides[i][dimK] * float64(k.laneK())})
	}
	tensor := mmas * mmaFLOPs * float64(s.SMs) / s.MMASyncRate(mmaSyncPeak) / s.cycle()
	issue := narrowInstructionCycles * 128 / float64(max(s.FMALanes, 96)) // 64 FMA lanes leave slots for the rest
	perKTile := overlapped(overlapped(tensor, issue*instructions), narrowLineCycles*lines)

	stores := area / float64(k.Epilogue.Vector)
	once := issue*(80+float64(3*(k.Tile.M*k.Indexing.Modes[dimM]+k.Tile.N*k.Indexing.Modes[dimN]))+
		stores*float64(6+4*len(k.Epilogue.Inputs))+area*float64(1+len(k.Epilogue.Program.Nodes))) +
		narrowStoreCycles*stores*cacheLines(laneRun{8, p.strides[2][dimM]}, laneRun{4, vecWidth * p.strides[2][dimN]})
	kTiles, blocks := float64(t.kTilesPerSplit)*p.meanKFraction, d.blocks*t.splits
	sharingA := min(float64(d.tilesN), narrowWarps)
	busy := max(float64(kernel.CeilDiv(blocks, s.SMs)*narrowWarps)*(kTiles*perKTile+once),
		s.l2Cycles(p, [2]float64{float64(d.tilesN) / sharingA, max(float64(d.tilesM)*sharingA/narrowWarps, 1)}))
	alone := kTiles*(narrowLatency+narrowAloneFactor*max(tensor, issue*instructions)) + narrowAloneFactor*once + narrowBlockCycles
	return s.directSeconds(p, busy, float64(kernel.CeilDiv(blocks, s.SMs*k.BlocksPerSM))*alone)
}
