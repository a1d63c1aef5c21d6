package igemm

import (
	"errors"
	"fmt"

	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// bf16x6Tiles lists each tile's M and N.
var bf16x6Tiles = [][2]int{{128, 128}, {128, 64}, {64, 128}, {128, 32}, {64, 64}}

func (s solvers) proposeBF16x6(g *gemm) (shortlist, error) {
	switch {
	case g.a.tensor.Type != ir.F32:
		return nil, fmt.Errorf("it splits f32, not %v", g.a.tensor.Type)
	case !s.Arch.Has(ptx.WarpgroupMMA):
		return nil, fmt.Errorf("wgmma needs sm_90, and the tier is sm_%d", s.Arch)
	case g.size(dimK) == 0:
		return nil, errEmpty
	case g.needsIndex64() || !g.offsetsFit(g.a) || !g.offsetsFit(g.b):
		return nil, errors.New("it takes only 32-bit offsets")
	}
	g = g.withCoalescedStores()
	table := newIndexTable(g)
	k := bf16x6Kernel{Indexing: table.indexing}
	k.A, k.B = newOperandLoad(g, table, g.a, dimM, vecWidth, false), newOperandLoad(g, table, g.b, dimN, vecWidth, false)
	k.Epilogue = newEpilogue(g, table)
	costs, gaps := s.costsOf(g, 0), g.laneGaps()
	if stride := g.innerStride(g.out, dimN); stride > 1 && stride <= vecWidth { // a stride phase of NCHW fills part of each sector
		costs.storeCycles = min(costs.storeCycles, 2*float64(stride)*scalarStoreCycles)
	}
	var list shortlist
	for _, tile := range bf16x6Tiles {
		k.Tile = tileShape{tile[0], tile[1], kernel.BF16x6MaxK}
		for _, t := range tilings(g, k.Tile, s.SMs) {
			s.offer(&list, g, costs, t, s.bf16x6Seconds(costs, gaps, &k, t), func() gemmKernel {
				k, t := k, t
				if t.splitK {
					k.Epilogue = epilogue{SplitK: true}
				}
				return gemmKernel{k.Tile.String(), func() (gpu.Step, error) {
					program := gatherProgram(g, k, t, table)
					program.Grid[0] = min(t.workTiles(), s.SMs)
					return program, nil
				}}
			})
		}
	}
	return list, nil
}

// bf16x6Seconds takes for each k-tile the slowest of the tensor cores, shared memory with L1, and half of a producer
// warp's loads and splitting, which do not overlap. Its constants are fitted with those of cost.go.
func (s solvers) bf16x6Seconds(costs problemCosts, gaps [2]int, k *bf16x6Kernel, t tiling) float64 {
	const (
		rowCycles       = 3.6  // of shared memory and L1, for each row of a k-tile,
		gatherRowCycles = 1.22 // more if it is gathered element by element,
		gapCycles       = 0.47 // and for each element between lanes
		latency         = 980.0
		splitCycles     = 6.4 // of a producer for each row,
		addressCycles   = 3.5 // and more if it is gathered,
		boundsCycles    = 2.3 // with each bounds predicate
		storeFactor     = 1.03
		partialFactor   = 0.29
		tileCycles      = 170.0
		startCycles     = 330.0
	)
	wgmmas := float64(2 * len(kernel.BF16x6Products) * partRowBytes / ptx.MMAKBytes)
	tensor, shared := wgmmas*float64(k.groupN())/2, wgmmas*float64(wgmmaM+k.groupN())*sharedReadCyclesPerRow
	producing := latency
	for i, l := range [...]operandLoad{k.A, k.B} {
		rows := float64([...]int{k.Tile.M, k.Tile.N}[i])
		shared, producing = shared+rows*rowCycles, producing+rows*splitCycles
		if l.Vector == 1 {
			shared += rows * (gatherRowCycles + gapCycles*float64(min(gaps[i], kernel.WarpSize)))
			producing += rows * (addressCycles + boundsCycles*float64(l.Access.Bounds))
		}
	}
	perKTile := overlapped(max(tensor, shared), producing/2)
	store := storeFactor * k.Tile.area() * costs.storeCycles
	if t.splitK {
		store = partialFactor * k.Tile.area() * partialCycles
	}
	return s.seconds(costs, waves(t, s.SMs)*(float64(t.kTilesPerSplit)*costs.meanKFraction*perKTile+store+tileCycles)+producing/2+startCycles)
}
