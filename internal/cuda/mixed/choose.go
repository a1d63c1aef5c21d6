package mixed

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// MaxChoices is how many configurations a solver offers. Benchmarks and tests raise it before they plan.
var MaxChoices = 4

// candidate is a kernel with its grid.
type candidate struct {
	gemmKernel
	// rowBlocks counts those of all the matrices, and kTiles those of one block.
	columnBlocks, rowBlocks, kTiles int
	// prefetch and trigger are those of gemmParams, in k-tiles.
	prefetch, trigger int
	seconds           float64
}

func (c *candidate) blocks() int { return c.columnBlocks * c.rowBlocks * c.SplitK }

func (c *candidate) String() string {
	name := fmt.Sprintf("%dx%dx%d-warps%dx%d-stages%d", c.Rows, c.columns(), c.tileK(), c.WarpsN, c.WarpsK, c.Stages)
	if c.TMA {
		name += "-tma"
	}
	if c.MinBlocks == 1 {
		name += "-alone"
	}
	if c.SplitK > 1 {
		name += fmt.Sprint("-split", c.SplitK)
	}
	if c.prefetch > 0 {
		name += fmt.Sprint("-prefetch", c.prefetch)
	}
	return name
}

// shape is a tiling for any format. A warp's K is in units of the least that it can be: a chunk, or its share of leastTileK.
type shape struct{ warpStrips, warpsN, warpsK, units int }

// leastTileK fills a panel of 16-bit activations.
const leastTileK = panelRowBytes / 2

// With few rows, warps divide K as well as N. The wider a block, the less often the activations are read from L2.
var (
	fewRowShapes = []shape{{4, 2, 4, 1}, {2, 4, 4, 1}, {2, 4, 2, 2}, {2, 4, 2, 1}, {4, 1, 8, 1}, {2, 2, 4, 2}, {2, 2, 4, 1}, {2, 1, 8, 2}, {2, 1, 8, 1}, {1, 1, 8, 1}, {2, 1, 4, 1}}
	mmaShapes    = []shape{{4, 4, 1, 1}, {2, 4, 1, 1}, {2, 4, 2, 1}, {2, 2, 2, 1}, {2, 1, 4, 1}}
	wgmmaShapes  = []shape{{2, 8, 1, 1}, {2, 4, 1, 1}, {1, 8, 1, 1}, {1, 8, 1, 2}, {2, 4, 1, 2}, {1, 4, 1, 1}, {1, 4, 1, 2}}
)

// tilings lists a method's tilings for about m rows, with no split.
func (p *problem) tilings(method method, m int) (list []tiling) {
	add := func(shapes []shape, rows int) {
		for _, s := range shapes {
			unit := max(p.base.B.chunkK(), leastTileK/s.warpsK)
			list = append(list, tiling{rows, s.warpStrips, s.warpsN, s.warpsK, s.units * unit, 1})
		}
	}
	rows := kernel.CeilPowerOfTwo(m)
	switch method {
	case fma:
		add(fewRowShapes, min(rows, mmaRows))
	case mmaSync:
		add(fewRowShapes, min(rows, fewRows))
		// The terms of 16 rows of f32 take the room of 48 rows.
		for size := 64 / p.base.A.Type.Size(); size <= min(rows, 64); size *= 2 {
			add(mmaShapes, size)
		}
	case wgmma:
		for size := 32; size <= min(max(rows, 32), 256); size *= 2 {
			add(wgmmaShapes, size)
		}
	}
	return list
}

// rowsEach is about how many rows a matrix has.
func (p *problem) rowsEach() int {
	if p.base.Grouped {
		return min(2*kernel.CeilDiv(p.m, p.matrices), p.m)
	}
	return p.m
}

func (p *problem) propose(t gpu.Target, m method) ([]backend.Choice, error) {
	limits, splits := t.Limits(), []int{1}
	if err := p.check(limits.Arch, m); err != nil {
		return nil, err
	}
	if limits.Arch.Has(ptx.Clusters) {
		splits = append(splits, 2, 3, 4, 8)
	}
	var candidates []*candidate
	for _, tiling := range p.tilings(m, p.rowsEach()) {
		for blocks := 2; blocks > 0; blocks-- {
			k := p.kernel(limits.Arch, m, tiling, blocks)
			if !k.fit(limits) {
				continue
			}
			for _, k.SplitK = range splits {
				if c := p.candidate(limits, k); c != nil {
					candidates = append(candidates, c)
				}
			}
		}
	}
	if len(candidates) == 0 {
		return nil, errors.New("no tiling fits the registers, the shared memory and the grid")
	}
	slices.SortStableFunc(candidates, func(a, b *candidate) int { return cmp.Compare(a.seconds, b.seconds) })
	choices := make([]backend.Choice, min(len(candidates), MaxChoices))
	for i := range choices {
		choices[i] = p.choice(t, candidates[i])
	}
	return choices, nil
}

// kernel has all but the stages, for a tiling of which an SM is to hold so many blocks.
func (p *problem) kernel(arch ptx.Arch, m method, t tiling, blocks int) gemmKernel {
	k := p.base
	if k.Method, k.tiling, k.MinBlocks = m, t, blocks; m == fma {
		k.A.Terms = 1
	}
	k.TMA = arch.Has(ptx.TMA) && k.B.Layout == prepared && k.A.Type != ir.F32 && m != fma && p.isMatrix() && k.fitsBoxes()
	if k.TMA && k.Rows > 1 { // the swizzle repeats every 8 rows
		k.Rows = max(k.Rows, mmaRows)
	}
	if scale := k.B.Tables[scales]; scale.Span > 0 || scale.present() && k.subtractsInF32() {
		scaling := k
		scaling.ScalesWeights = true
		// wgmma would wait for each block's sums, and a second set of many would crowd the registers.
		better := m == wgmma || k.Rows > 2*fewRows || scaling.instructions() < k.instructions()
		k.ScalesWeights = m == fma || k.subtractsInF32() || better && p.mayScaleWeights(k)
	}
	return k
}

// fit chooses the stages, and reports whether MinBlocks fit an SM.
func (k *gemmKernel) fit(l *gpu.Limits) bool {
	least, most, registers := 3, 6, k.registers()
	if k.MinBlocks == 1 || k.TMA {
		most = 8
	}
	bytes, stageBytes := l.SharedBytesEach(k.MinBlocks), k.stageLayout().bytes
	switch {
	case k.Method == wgmma:
		least, bytes = 4, bytes-2*most*ptx.MBarrierBytes
	case k.TMA:
		bytes -= 2 * most * ptx.MBarrierBytes
	case !l.Arch.Has(ptx.AsyncCopy): // a k-tile waits in registers
		if least, most, registers = 2, 2, registers+stageBytes/4/k.threads(); k.promotes() {
			registers += k.Rows // twice as many MMAs are under way
		}
	}
	k.Stages = min((bytes-k.termBytes())/stageBytes, most)
	return k.Stages >= least && k.partialBytes() <= bytes && registers <= k.maxRegisters(k.MinBlocks)
}

// maxRegisters is what a thread may have if an SM holds so many blocks. Each scheduler has registers of its own.
func (k *gemmKernel) maxRegisters(blocks int) int {
	const schedulers, registersPerLane = 4, 512
	return min(registersPerLane/kernel.CeilDiv(k.allWarps()*blocks, schedulers)&^7, 255)
}

// candidate gives a kernel its grid. It is nil if there is none.
func (p *problem) candidate(l *gpu.Limits, k gemmKernel) *candidate {
	kTiles := kernel.CeilDiv(kernel.CeilDiv(p.k, k.tileK()), k.SplitK)
	columnBlocks, rowBlocks := kernel.CeilDiv(p.strips(), k.strips()), p.matrices*kernel.CeilDiv(p.m, k.Rows)
	if k.Grouped {
		rowBlocks = min(p.m/k.Rows+p.matrices+1, p.m)
	}
	if tiles := columnBlocks * rowBlocks; tiles >= 1<<31 || k.SplitK > 1 && (tiles*k.SplitK > 2*l.SMs || (k.SplitK-1)*kTiles*k.tileK() >= p.k) {
		return nil
	}
	// If there are SMs to spare, more blocks share the strips.
	columnBlocks = max(columnBlocks, min(usableSMs(l, k.SplitK)/(rowBlocks*k.SplitK), p.strips()))
	if spare := k.strips() - kernel.CeilDiv(p.strips(), columnBlocks); k.hasProducer() && k.WarpsN == 2 && spare < k.WarpStrips {
		k.SpareStrips = spare
	}
	c := &candidate{gemmKernel: k, columnBlocks: columnBlocks, rowBlocks: rowBlocks, kTiles: kTiles}
	if !k.TMA && k.B.Layout == prepared && l.Arch.Has(ptx.TMA) {
		c.prefetch = k.ahead()
	}
	p.estimate(l, c)
	return c
}
