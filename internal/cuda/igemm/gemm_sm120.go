package igemm

import (
	"errors"
	"fmt"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/ptx"
)

// mmaSyncTiles are those of tmaTiles that suit consumers with mma.sync and 168 registers.
var mmaSyncTiles = [][3]int{{256, 128, 2}, {128, 128, 2}, {256, 64, 2}, {128, 96, 2}, {128, 64, 2}, {128, 32, 2}, {64, 128, 1}, {64, 64, 1}, {64, 32, 1}}

// proposeTMAWithMMA offers tmaKernel where there is TMA but no wgmma. With 99 KB of shared memory, the large tiles need short k-tiles.
func (s solvers) proposeTMAWithMMA(g *gemm) (shortlist, error) {
	typeA, mathMode := mmaType(g.a.tensor.Type)
	typeB, _ := mmaType(g.b.tensor.Type)
	switch {
	case !s.PortableTMA:
		return nil, errNoPortableTMA
	case typeA == "" || typeB == "":
		return nil, fmt.Errorf("it does not multiply %v by %v", g.a.tensor.Type, g.b.tensor.Type)
	case g.size(dimK) == 0:
		return nil, errEmpty
	}
	g = g.withCoalescedStores()
	short, err := newTMAGEMM(g, swizzleBytes/2)
	if err != nil {
		return nil, err
	}
	var list shortlist
	s.offerMMASync(&list, short, mathMode)
	if long, err := newTMAGEMM(g, swizzleBytes); err == nil && long.rowBytes > short.rowBytes {
		s.offerMMASync(&list, long, mathMode)
	}
	return list, nil
}

func (s solvers) offerMMASync(list *shortlist, m *tmaGEMM, mathMode backend.MathMode) {
	const leastStages = 3
	m.problemCosts = s.costsOf(m.gemm, mathMode)
	for _, tile := range mmaSyncTiles {
		k, suits := m.kernelFor(tile)
		if k.MMASync = true; !suits || k.reallocatesRegisters(m.op.Epilogue().Program) {
			continue
		}
		for _, t := range tilings(m.gemm, k.Tile, s.SMs) {
			if k := s.withSharedMemory(m, k, t); k.Stages >= leastStages {
				s.offer(list, m.gemm, m.problemCosts, t, s.tmaSeconds(m, k, t), func() gemmKernel { return s.describeTMA(m, k, t) })
			}
		}
	}
}

var errNoPortableTMA = errors.New("it is for GPUs with TMA and no wgmma")

// mmaSyncCycles is the time of a k-tile, by dense.multistage's estimates of the tensor cores, shared memory and L2.
func (s solvers) mmaSyncCycles(k tmaKernel) float64 {
	const barrierCycles = 40
	copied := float64(k.stageBytes()) / swizzleBytes
	read := float64((k.Tile.M+k.consumerWarps()*k.Tile.N)*k.A.RowBytes) / swizzleBytes
	return overlapped(overlapped(s.tensorCycles(k.A.Type, k.Tile), Multistage.SharedLine*(copied+read)), Multistage.CacheLine*copied) + barrierCycles
}

// swizzledTile describes the operand's part of a stage, for ldmatrix.
func (l tmaLoad) swizzledTile(extent, offset int) swizzledTile {
	size := l.Type.Size()
	t := swizzledTile{kMajor: !l.MNMajor, extent: extent, extentK: l.RowBytes / size, size: size, rowBytes: l.RowBytes, offset: offset}
	if l.MNMajor {
		t.rowBytes = l.boxExtent(extent) * size
	}
	return t
}

// mmaSyncMainloop gives each warp the fragments that wgmma would, so that the epilogues serve both.
// Every warp then reads all of B's tile, which shared memory allows beside these GPUs' slower tensor cores.
func (c *tmaConsumer) mmaSyncMainloop(work workTile, acc []ptx.Accumulator) {
	b, tileA := c.b, c.A.swizzledTile(c.Tile.M, 0)
	readB := c.B.swizzledTile(c.Tile.N, c.Tile.M*c.A.RowBytes).reader(b.Int(0), c.Tile.N, false)
	var readA []func(stage ptx.Value, step int) []ptx.Value
	for i := range acc {
		readA = append(readA, tileA.reader(c.warpRow().Add(i*wgmmaM), mmaM, true))
	}
	b.For(work.firstKTile, work.endKTile, 1, func(ptx.Value) {
		c.operands.Wait() // TMA has written A and B
		stage := c.operands.Index.MulAdd(c.stageBytes(), c.stages)
		for step := range c.A.RowBytes / ptx.MMAKBytes {
			var wordsA []ptx.Value
			for _, read := range readA {
				wordsA = append(wordsA, read(stage, step)...)
			}
			wordsB := readB(stage, step)
			for n := range c.Tile.N / mmaN {
				for i, fragment := range acc {
					b.MixedMMA(c.A.Type, c.B.Type, fragment.Columns(n*mmaN, mmaN), wordsA[4*i:][:4], wordsB[2*n:][:2])
				}
			}
		}
		b.FenceProxyAsync() // without it, the release is issued while the last ldmatrix is under way
		b.SyncWarp()        // every lane has read the stage
		c.operands.Release()
		c.operands.Advance()
	})
}
