package igemm

import (
	"slices"

	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ptx"
)

// multistageKernel is the mma.sync GEMM for operands that load 16 bytes at a time, after CUTLASS's
// multistage mainloop: cp.async fills a ring of swizzled stages, and each warp multiplies a large
// tile while ldmatrix loads its next fragments. Without cp.async, a k-tile waits in registers.
type multistageKernel struct {
	Indexing     indexing
	Tile         tileShape
	WarpM, WarpN int
	Stages       int
	BlocksPerSM  int
	MMAType      ptx.OperandType
	A, B         operandLoad
	Epilogue     epilogue
	Extension    extension
	// PackedStores says that the epilogue is storePacked.
	PackedStores bool
	Persistent   bool
	// CachedA and CachedB say that cp.async keeps the operand in L1.
	CachedA, CachedB bool
	// ExtraBytes follow the stages, for the epilogue.
	ExtraBytes int
}

func (multistageKernel) Name() string { return "multistage_mma" }

func (k multistageKernel) warps() int { return k.Tile.M / k.WarpM * k.Tile.N / k.WarpN }

func (k multistageKernel) threads() int { return k.warps() * kernel.WarpSize }

func (k multistageKernel) kBytes() int { return k.Tile.K * k.MMAType.Size() }

func (k multistageKernel) stageBytes() int { return k.operandBytes() + k.slotBytes(true) }

func (k multistageKernel) operandBytes() int { return (k.Tile.M + k.Tile.N) * k.kBytes() }

func (k multistageKernel) sharedBytes() int { return k.Stages*k.stageBytes() + k.ExtraBytes }

// fragments are a warp's operands for one instruction's K: 16 bytes for each 16 rows of M, and of N.
type fragments struct{ a, b []ptx.Value }

func (k multistageKernel) Generate(b *ptx.Builder, p *gatherParams) { k.generate(b, p, nil) }

func (k multistageKernel) generate(b *ptx.Builder, p *gatherParams, more *extensionParams) {
	b.Threads, b.MinBlocks = k.threads(), k.BlocksPerSM
	x := k.Indexing.indexer(b, &p.Index)
	if k.Persistent {
		k.persistentLoop(x, p)
	} else {
		work := k.Extension.Groups.blockWorkTile(x, &p.Scheduler, more, k.Tile)
		ring := b.AllocShared(k.sharedBytes(), ptx.SharedAlignment)
		m := k.newMainloop(x, p, more, work, ring)
		b.WaitForPriorGrids()
		m.scales.fetchFinal()
		m.prefetch(0, k.Stages)
		acc := k.newAccumulators(b)
		m.run(acc)
		row, column := k.warpOrigin(b)
		m.scales.applyFinal(acc, row, column)
		k.store(x, p, work, acc, ring)
	}
	x.trimParams(max(k.B.Access.end(), k.Epilogue.Access.end(), k.Extension.Scales.FirstMap+2))
}

// persistentLoop takes work tiles in a grid-stride loop. Each one's first k-tiles load during the epilogue of the one before.
func (k multistageKernel) persistentLoop(x *indexer, p *gatherParams) {
	b := x.b
	ring, acc := b.AllocShared(k.sharedBytes(), ptx.SharedAlignment), k.newAccumulators(b)
	free := min((k.sharedBytes()-k.stagingBytes())/k.stageBytes(), k.Stages) // the stages that the epilogue leaves alone
	index := b.Var(ptx.S32, b.Block(0))
	b.WaitForPriorGrids()
	b.DoWhile(func() ptx.Value {
		exists := index.Lt(b.Param(&p.Scheduler.WorkTiles))
		work := p.Scheduler.workTile(x, k.Tile, index)
		work.firstKTile, work.endKTile = exists.Select(work.firstKTile, 0), exists.Select(work.endKTile, 0)
		m := k.newMainloop(x, p, nil, work, ring)
		m.prefetch(0, free)
		b.If(index.Ne(b.Block(0)), func() {
			previous := k.Indexing.indexer(b, &p.Index)
			k.store(previous, p, p.Scheduler.workTile(previous, k.Tile, index.Sub(b.Blocks(0))), acc, ring)
		})
		if free < k.Stages {
			b.Sync() // the epilogue has left the other stages
		}
		for _, sum := range slices.Concat(acc...) {
			sum.Set(0)
		}
		b.If(exists, func() {
			m.prefetch(free, k.Stages)
			m.run(acc)
		})
		index.Set(index.Add(b.Blocks(0)))
		return exists
	})
	b.WaitCopies(0)
}

func (k multistageKernel) warpOrigin(b *ptx.Builder) (row, column ptx.Value) {
	warp, across := b.Thread().Shr(5), k.Tile.N/k.WarpN
	return warp.Div(across).Mul(k.WarpM), warp.Rem(across).Mul(k.WarpN)
}

func (k multistageKernel) newAccumulators(b *ptx.Builder) []ptx.Accumulator {
	acc := make([]ptx.Accumulator, k.WarpM/mmaM)
	for i := range acc {
		acc[i] = b.NewAccumulator(k.MMAType.Accumulator(), k.WarpN)
	}
	return acc
}

// multistageMainloop emits the mainloop of one work tile.
type multistageMainloop struct {
	multistageKernel
	b            *ptx.Builder
	work         workTile
	ring         ptx.Value
	copyA, copyB *tileCopier
	scales       multistageScales
	next, end    ptx.Value // the range of K that is still to be fetched
}

func (k multistageKernel) newMainloop(x *indexer, p *gatherParams, more *extensionParams, work workTile, ring ptx.Value) *multistageMainloop {
	b := x.b
	m := &multistageMainloop{
		multistageKernel: k, b: b, work: work, ring: ring,
		copyA: newTileCopier(k.swizzledTile(k.A, k.Tile.M, 0), x, k.A, b.Param(&p.A), dimM, work.m),
		copyB: newTileCopier(k.swizzledTile(k.B, k.Tile.N, k.Tile.M*k.kBytes()), x, k.B, b.Param(&p.B), dimN, work.n),
	}
	m.copyA.cached, m.copyB.cached = k.CachedA, k.CachedB
	if work.endK.Valid() {
		m.next, m.end = b.Var(ptx.S32, work.firstK), work.endK
	} else {
		m.next, m.end = b.Var(ptx.S32, work.firstKTile.Mul(k.Tile.K)), work.endKTile.Mul(k.Tile.K).Min(x.sizeK)
	}
	m.scales = k.newScales(x, more, work)
	return m
}

// fetch starts loading the next k-tile into a stage, or zeros past the last one.
func (m *multistageMainloop) fetch(stage ptx.Value) {
	m.copyA.fetch(stage, m.next, m.end)
	m.copyB.fetch(stage, m.next, m.end)
	m.scales.fetch(stage, m.next, m.end)
	m.b.CommitCopies()
	m.next.Set(m.next.Min(m.end).Add(m.Tile.K))
}

// prefetch starts filling some of the stages. Without cp.async only the first one's k-tile can be on its way.
func (m *multistageMainloop) prefetch(first, end int) {
	if m.b.Arch.Has(ptx.AsyncCopy) && first < end {
		m.b.For(m.ring.Add(first*m.stageBytes()), m.ring.Add(end*m.stageBytes()), m.stageBytes(), m.fetch)
	} else if first == 0 && end > 0 {
		m.fetch(m.ring)
	}
}

// arrive completes the thread's part of the oldest k-tile on its way, which is for the given stage.
func (m *multistageMainloop) arrive(stage ptx.Value, pending int) {
	m.copyA.finish(stage)
	m.copyB.finish(stage)
	m.b.WaitCopies(pending)
}

// run adds the work tile's products to acc, once every stage has been prefetched. It leaves the stages free.
func (m *multistageMainloop) run(acc []ptx.Accumulator) {
	b, stage := m.b, m.b.Var(ptx.S32, m.ring)
	row, column := m.warpOrigin(b)
	readA, readB := m.copyA.tile.reader(row, m.WarpM, true), m.copyB.tile.reader(column, m.WarpN, false)
	read := func(step int) fragments { return fragments{readA(stage, step), readB(stage, step)} }
	if m.arrive(stage, m.Stages-1); !b.Arch.Has(ptx.AsyncCopy) {
		m.fetch(stage.Add(m.stageBytes()))
	}
	b.Sync() // the first k-tile has arrived
	register := m.MMAType.Register()
	first := fragments{b.Vars(m.WarpM/register.Size(), register, 0), b.Vars(m.WarpN/register.Size(), register, 0)}
	first.set(read(0))
	b.For(m.work.firstKTile, m.work.endKTile, 1, func(ptx.Value) {
		current, factors := first, m.scales.factors(stage, row, column)
		for step := 1; step < m.kBytes()/ptx.MMAKBytes; step++ {
			ahead := read(step)
			m.multiply(b, acc, current, factors)
			current = ahead
		}
		// The k-tile's last fragments are in registers, so its stage is refilled while they are multiplied.
		freed, following := stage.Copy(), stage.Add(m.stageBytes())
		stage.Set(following.Eq(m.ring.Add(m.Stages*m.stageBytes())).Select(m.ring, following))
		m.arrive(stage, m.Stages-2)
		b.Sync() // the next k-tile has arrived, and every warp has read this one
		first.set(read(0))
		m.fetch(freed)
		m.multiply(b, acc, current, factors)
	})
	b.WaitCopies(0)
	b.Sync() // the epilogue reuses the stages
}

func (f fragments) set(from fragments) {
	setEach(f.a, from.a)
	setEach(f.b, from.b)
}

func setEach(variables, values []ptx.Value) {
	for i, v := range variables {
		v.Set(values[i])
	}
}

// multiply issues a warp's MMAs in serpentine order, so that each shares an operand with the one before.
// With factors, it promotes each MMA's sums at once: that takes few registers, and the FMAs issue while the next MMA runs.
func (k multistageKernel) multiply(b *ptx.Builder, acc []ptx.Accumulator, f fragments, factors []scaleFactors) {
	if k.MMAType == ptx.TF32 {
		f = fragments{roundedToTF32(f.a), roundedToTF32(f.b)}
	}
	perA := len(f.a) / len(acc)
	for n := range k.WarpN / mmaN {
		for i := range acc {
			if n%2 == 1 {
				i = len(acc) - 1 - i
			}
			sums, tileA, tileB := acc[i].Columns(n*mmaN, mmaN), f.a[perA*i:][:perA], f.b[perA/2*n:][:perA/2]
			if factors != nil {
				sums = b.NewAccumulator(ptx.F32, mmaN)
			}
			if k.A.Type != k.B.Type {
				typeB, _ := mmaType(k.B.Type)
				b.MixedMMA(k.MMAType, typeB, sums, tileA, tileB)
			} else {
				b.MMA(k.MMAType, sums, tileA, tileB)
			}
			if factors != nil {
				promote(acc[i].Columns(n*mmaN, mmaN), sums, factors[i][n*len(sums):])
			}
		}
	}
}

func roundedToTF32(words []ptx.Value) (rounded []ptx.Value) {
	for _, word := range words {
		rounded = append(rounded, word.RoundToTF32())
	}
	return rounded
}
