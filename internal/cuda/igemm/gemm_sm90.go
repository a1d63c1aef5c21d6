package igemm

import (
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ptx"
)

// tmaKernel is a persistent, warp-specialised GEMM, like CUTLASS's cooperative sm_90 kernel.
// The last warpgroup is the producer: one warp for each operand fills the pipeline's stages by TMA.
// The others are consumers: each takes its part of the tile's M through the wgmma mainloop and the epilogue.
type tmaKernel struct {
	Indexing       indexing
	Tile           tileShape
	ConsumerGroups int
	Stages         int
	A, B           tmaLoad
	Epilogue       epilogue
	Store          tmaStore
	Maps           int // affine maps in the parameters
	Extension      extension
	// MMASync makes it a portable kernel, for the GPUs after Hopper: see mmaSyncMainloop.
	MMASync bool
}

// tmaLoad is how TMA loads one operand's tile.
type tmaLoad struct {
	Type ptx.OperandType
	// The affine maps from FirstMap on give a box's Rank coordinates, and then its Taps im2col offsets.
	FirstMap, Rank, Taps int
	MNMajor              bool
	// RowBytes is the length of a k-tile. MaxBoxExtent, if not 0, limits a box along M or N.
	RowBytes, MaxBoxExtent int
	// Multicast makes a cluster of two blocks that share this operand's tile. Each loads half of it for both.
	Multicast bool
}

type tmaParams struct {
	A, B, Result, Source gpu.TensorMap
	Scheduler            schedulerParams
	// LoadedRows is how much of a tile's M and N is loaded. The other accumulators hold garbage, and are never stored.
	LoadedRows [numDims]int32
	Halo       haloParams
	Epilogue   epilogueParams
	Index      indexParams
}

// boxExtent is how much of a tile's M or N extent one box covers.
func (l tmaLoad) boxExtent(extent int) int {
	switch {
	case l.MaxBoxExtent > 0:
		return gcd(extent, l.MaxBoxExtent)
	case l.Multicast:
		return extent / 2
	}
	return extent
}

// descriptor is wgmma's matrix descriptor for the operand's tile at an address.
func (l tmaLoad) descriptor(address ptx.Value, extent int) ptx.Descriptor {
	t := ptx.Tile{Address: address, RowBytes: l.RowBytes}
	if box := l.boxExtent(extent); l.MNMajor {
		t.RowBytes, t.Transposed, t.PanelBytes = box*l.Type.Size(), true, box*l.RowBytes
	}
	return t.Descriptor()
}

func (k tmaKernel) clusterSize() int {
	if k.A.Multicast || k.B.Multicast {
		return 2
	}
	return 1
}

// clusterTile is the output tile of a whole cluster.
func (k tmaKernel) clusterTile() tileShape {
	t := k.Tile
	if k.A.Multicast {
		t.N *= 2
	} else if k.B.Multicast {
		t.M *= 2
	}
	return t
}

// stageBytes holds a k-tile of A and then one of B.
func (k tmaKernel) stageBytes() int {
	if k.B.Rank == 0 { // haloKernel's B has a pipeline of its own
		return k.Tile.M * k.A.RowBytes
	}
	return (k.Tile.M + k.Tile.N) * k.A.RowBytes
}

func (k tmaKernel) consumerWarps() int { return k.ConsumerGroups * ptx.WarpgroupSize / kernel.WarpSize }

// warpStagingBytes is each consumer warp's shared memory for the epilogue.
func (k tmaKernel) warpStagingBytes() int {
	switch {
	case k.Epilogue.SplitK:
		return 0
	case k.Store.Buffers > 0:
		return k.Store.Buffers * k.Store.boxBytes()
	}
	return stagingBytes
}

// sourceBarrierBytes holds an mbarrier for each consumer warp, at which its boxes of the source land.
func (k tmaKernel) sourceBarrierBytes() int {
	return min(k.Store.Source, 1) * k.consumerWarps() * ptx.MBarrierBytes
}

// reallocatesRegisters reports whether consumers need setmaxnreg to exceed the 168 registers
// that they start with: for 128 accumulators each, and an extension or an epilogue longer than bias and ReLU.
func (k tmaKernel) reallocatesRegisters(formula expr.Program) bool {
	return k.ConsumerGroups > 1 && k.mainloopRegisters() > 96 && (len(formula.Nodes) > 5 || k.Extension != extension{})
}

func (k tmaKernel) Name() string {
	if k.MMASync {
		return "tma_mma"
	}
	return "wgmma"
}

// tmaBlock emits one thread block of a tmaKernel.
type tmaBlock struct {
	tmaKernel
	b                               *ptx.Builder
	p                               *tmaParams
	x                               *indexer
	stages, staging, sourceBarriers ptx.Value // in shared memory
	// A stage is full when each producer's bytes have landed, and empty when the cluster's consumer warps have all read it.
	pipeline ptx.Pipeline
	tmaExtension
}

// newBlock lays out shared memory and the pipeline. A Sync must follow.
func (k tmaKernel) newBlock(b *ptx.Builder, p *tmaParams, producers int) *tmaBlock {
	h := &tmaBlock{tmaKernel: k, b: b, p: p, x: k.Indexing.indexer(b, &p.Index)}
	h.stages = b.AllocShared(k.Stages*k.stageBytes(), ptx.SharedAlignment)
	h.staging = b.AllocShared(k.consumerWarps()*k.warpStagingBytes(), ptx.SharedAlignment)
	h.pipeline = b.NewPipeline(ptx.PipelineParams{Stages: k.Stages, Producers: producers, Consumers: k.consumerWarps(), Multicast: k.clusterSize()})
	return h
}

func (k tmaKernel) Generate(b *ptx.Builder, p *tmaParams) { k.generate(b, p, nil) }

func (k tmaKernel) generate(b *ptx.Builder, p *tmaParams, more *extensionParams) {
	b.Threads, b.MinBlocks = (k.ConsumerGroups+1)*ptx.WarpgroupSize, 1
	if k.MMASync {
		b.Arch, b.Portable = ptx.Hopper, true
	}
	h := k.newBlock(b, p, 2)
	if k.Store.Source > 0 {
		h.sourceBarriers = b.AllocShared(k.sourceBarrierBytes(), ptx.MBarrierBytes)
	}
	b.If(b.Thread().Eq(kernel.WarpSize), func() {
		b.PrefetchTensorMap(b.ParamAddress(&p.A))
		b.PrefetchTensorMap(b.ParamAddress(&p.B))
		if k.Store.Buffers > 0 {
			b.PrefetchTensorMap(b.ParamAddress(&p.Result))
		}
		if k.Store.Source > 0 {
			b.PrefetchTensorMap(b.ParamAddress(&p.Source))
			for warp := range k.consumerWarps() {
				h.sourceFull(b.Int(warp)).Init(1)
			}
			b.FenceMBarrierInit()
		}
	})
	h.newExtension(more)
	if k.clusterSize() > 1 {
		b.Cluster = k.clusterSize()
		b.SyncCluster() // both blocks' barriers are initialised
	} else {
		b.Sync() // the barriers are initialised
	}
	warp := b.Warp()
	b.IfElse(warp.Ge(k.consumerWarps()), func() {
		if k.reallocatesRegisters(k.Epilogue.Program) {
			b.DeallocRegisters(56)
		}
		b.If(warp.Eq(k.consumerWarps()), func() { h.produce(k.A, &p.A, dimM) })
		b.If(warp.Eq(k.consumerWarps()+1), func() { h.produce(k.B, &p.B, dimN) })
		if k.Extension.Scales.present() {
			b.If(warp.Ge(k.consumerWarps()+2), h.produceScales)
		}
	}, func() {
		if k.reallocatesRegisters(k.Epilogue.Program) {
			b.AllocRegisters(224)
		}
		h.consume(warp)
	})
	h.x.trimParams(k.Maps)
}

func (h *tmaBlock) sourceFull(warp ptx.Value) ptx.MBarrier {
	return ptx.MBarrier{Address: warp.MulAdd(ptx.MBarrierBytes, h.sourceBarriers)}
}

// forEachWorkTile runs body on this block's part of each of its cluster's work tiles.
func (h *tmaBlock) forEachWorkTile(body func(workTile)) {
	own := func(work workTile) {
		if h.A.Multicast {
			work.n = h.b.ClusterRank().MulAdd(h.Tile.N, work.n)
		} else if h.B.Multicast {
			work.m = h.b.ClusterRank().MulAdd(h.Tile.M, work.m)
		}
		body(work)
	}
	if h.Extension.Groups.Entries > 0 {
		h.groups.persistentLoop(&h.p.Scheduler, h.clusterSize(), own)
	} else {
		h.p.Scheduler.persistentLoop(h.x, h.clusterTile(), h.clusterSize(), own)
	}
}

// produce is the producer warp of operand A (dimM) or B (dimN). One elected thread issues all its TMA loads.
func (h *tmaBlock) produce(l tmaLoad, tensorMap *gpu.TensorMap, dim gemmDim) {
	b := h.b
	extent, destination := h.Tile.M, h.stages
	if dim == dimN {
		extent, destination = h.Tile.N, h.stages.Add(h.Tile.M*h.A.RowBytes)
	}
	boxExtent, first, multicastMask := l.boxExtent(extent), b.Int(0), 0
	boxes := extent / boxExtent
	if l.Multicast {
		boxes, first, multicastMask = boxes/2, b.ClusterRank().Mul(extent/2), 0b11
	}
	b.If(b.Elect(), func() {
		producer := h.pipeline.Producer()
		h.forEachWorkTile(func(work workTile) {
			start := map[gemmDim]ptx.Value{dimM: work.m, dimN: work.n}[dim].Add(first)
			origins := h.boxOrigins(l, dim, start, boxExtent, boxes)
			b.For(work.firstKTile, work.endKTile, 1, func(kTile ptx.Value) {
				alongK := h.boxAlongK(l, work, kTile)
				producer.Acquire() // no wgmma in the cluster still reads this stage
				full := producer.ExpectTx(b.Param(&h.p.LoadedRows[dim]).Mul(h.A.RowBytes))
				to := ptx.Shared(producer.Index.MulAdd(h.stageBytes(), destination).Add(first.Mul(h.A.RowBytes)))
				for i, origin := range origins {
					at := addEach(origin, alongK)
					box := ptx.Box{Map: b.ParamAddress(tensorMap), Coords: at[:l.Rank]}
					if l.Taps > 0 {
						box.Im2colOffsets = at[l.Rank:]
					}
					box.Load(to.Plus(i*boxExtent*h.A.RowBytes), full, multicastMask)
				}
				producer.Advance()
			})
		})
		if h.clusterSize() > 1 {
			producer.Tail() // the other block no longer arrives at this one's barriers
		}
	})
}

// boxAlongK returns what a k-tile adds to a box's coordinates.
func (h *tmaBlock) boxAlongK(l tmaLoad, work workTile, kTile ptx.Value) []ptx.Value {
	if work.endK.Valid() {
		// See tmaTensor.withRaggedK. A short k-tile's box starts before its second axis does, so TMA fills it out with zeros.
		k := kTile.MulAdd(h.Tile.K, work.firstK)
		return []ptx.Value{h.b.Int(0), work.endK.Sub(k).Sub(h.Tile.K).Min(0), k}
	}
	coords, alongK := h.x.decode(dimK, kTile.Mul(h.Tile.K)), make([]ptx.Value, l.Rank+l.Taps)
	for i := range alongK {
		alongK[i] = h.x.addTerms(h.b.Int(0), l.FirstMap+i, dimK, coords)
	}
	return alongK
}

// boxOrigins returns each box's coordinates at k = 0. A box wholly out of bounds repeats
// the last valid one, so that no im2col offset overflows; its results are never stored.
func (h *tmaBlock) boxOrigins(l tmaLoad, dim gemmDim, start ptx.Value, boxExtent, boxes int) [][]ptx.Value {
	last := h.b.Param(&h.p.Index.Size[dim]).Sub(1)
	if dim != h.Extension.Groups.Ragged { // a group may start at any row
		last = last.Div(boxExtent).Mul(boxExtent)
	}
	origins := make([][]ptx.Value, boxes)
	for box := range origins {
		coords := h.x.decode(dim, start.Add(box*boxExtent).Min(last))
		for i := range l.Rank + l.Taps {
			origins[box] = append(origins[box], h.x.addTerms(h.x.origin(l.FirstMap+i, false), l.FirstMap+i, dim, coords))
		}
	}
	return origins
}

// tmaConsumer emits a consumer warp.
type tmaConsumer struct {
	*tmaBlock
	warp             ptx.Value
	firstRow         ptx.Value      // of the warpgroup, in the tile
	tileA, tileB     ptx.Descriptor // in stage 0
	operands, scales ptx.Consumer
}

// consume is a consumer warpgroup's mainloop and epilogue.
func (h *tmaBlock) consume(warp ptx.Value) {
	b, groupM := h.b, h.Tile.M/h.ConsumerGroups
	c := &tmaConsumer{tmaBlock: h, warp: warp, firstRow: warp.Shr(2).Mul(groupM)}
	c.tileA = h.A.descriptor(c.firstRow.MulAdd(h.A.RowBytes, h.stages), h.Tile.M)
	c.tileB = h.B.descriptor(h.stages.Add(h.Tile.M*h.A.RowBytes), h.Tile.N)
	if c.operands = h.pipeline.Consumer(); h.Extension.Scales.present() {
		c.scales = h.scalePipeline.Consumer()
	}
	sourcePhase := b.Var(ptx.S32, 0)
	h.forEachWorkTile(func(work workTile) {
		compute := func() {
			acc := h.newAccumulators(groupM, h.Tile.N)
			if h.Store.Buffers > 0 && h.Extension != (extension{}) {
				h.Store.prefetch(epilogueWriter{h.Epilogue, h.x, &h.p.Epilogue}, work.m.Add(c.warpRow()), work.n, acc)
			}
			switch {
			case h.MMASync:
				c.mmaSyncMainloop(work, acc)
			case h.Extension.Promote:
				c.promotedMainloop(work, acc)
			default:
				c.mainloop(work, acc)
			}
			if c.scaleAccumulators(work, acc); h.Store.Source > 0 {
				h.sourceFull(warp).Wait(sourcePhase) // TMA has written the source
				sourcePhase.Set(sourcePhase.Xor(1))
			}
			h.epilogue(work, warp, work.m.Add(c.firstRow), work.n, acc)
		}
		if work.endM.Valid() && h.clusterTile().M > groupM {
			b.IfElse(work.m.Add(c.firstRow).Lt(work.endM), compute, func() { c.skip(work) })
		} else {
			compute()
		}
	})
	if h.Store.Buffers > 0 {
		b.WaitBulkRead(0) // shared memory must outlive the TMA stores that read it
	}
}

// loadSource starts loading the epilogue's source, if it has one.
func (c *tmaConsumer) loadSource(work workTile, fragments int) {
	if c.Store.Source > 0 {
		w, staging := epilogueWriter{c.Epilogue, c.x, &c.p.Epilogue}, c.warp.MulAdd(c.warpStagingBytes(), c.staging)
		c.Store.loadSource(w, &c.p.Source, work.m.Add(c.warpRow()), work.n, fragments, staging, c.sourceFull(c.warp))
	}
}

// mainloop keeps one k-tile's wgmmas in flight, so each iteration releases the previous one's stage.
func (c *tmaConsumer) mainloop(work workTile, acc []ptx.Accumulator) {
	b, consumer := c.b, c.operands
	previous := b.Var(ptx.S32, -1)
	b.For(work.firstKTile, work.endKTile, 1, func(ptx.Value) {
		consumer.Wait() // TMA has written A and B
		offset := consumer.Index.Mul(c.stageBytes())
		c.multiply(c.tileA.Plus(offset), c.tileB.Plus(offset), acc)
		if c.Store.Source > 0 {
			b.If(previous.Lt(0), func() { c.loadSource(work, len(acc)) }) // which waits for stores, while the wgmmas run
		}
		b.WaitWGMMA(1) // the previous stage has been read
		consumer.ReleaseIf(previous.Ge(0), previous)
		previous.Set(consumer.Index)
		consumer.Advance()
	})
	b.WaitWGMMA(0) // the accumulators are final, and the last stage has been read
	consumer.ReleaseIf(previous.Ge(0), previous)
}

// newAccumulators returns a warpgroup's m × n accumulators, zeroed: one fragment for each 64 of m.
func (h *tmaBlock) newAccumulators(m, n int) []ptx.Accumulator {
	acc := make([]ptx.Accumulator, m/wgmmaM)
	for i := range acc {
		acc[i] = h.b.NewAccumulator(h.A.Type.Accumulator(), n)
	}
	return acc
}

// wgmmaN is the N of one instruction, for a warpgroup's n. ptxas wants each wgmma to fit
// the registers that a thread starts with, which are only 128 with four warpgroups.
func wgmmaN(n, threads int) int {
	if threads == haloThreads && n > 192 {
		return n / 2
	}
	return n
}

// multiply issues one k-tile's wgmmas, as one commit group.
func (h *tmaBlock) multiply(tileA, tileB ptx.Descriptor, acc []ptx.Accumulator) {
	var wgmmas []ptx.WGMMA
	for i, fragment := range acc {
		n := wgmmaN(fragment.N(), h.b.Threads)
		for first := 0; first < fragment.N(); first += n {
			wgmmas = append(wgmmas, ptx.WGMMA{
				TypeA: h.A.Type, TypeB: h.B.Type, Accum: fragment.Columns(first, n),
				A: tileA.Plus(i * wgmmaM * h.A.RowBytes), B: tileB.Plus(first * h.A.RowBytes),
			})
		}
	}
	h.b.WarpgroupGEMM(h.A.RowBytes/ptx.MMAKBytes, wgmmas...)
}

// epilogue stores a warp's fragments. Its warpgroup's part of the tile starts at row and column.
func (h *tmaBlock) epilogue(work workTile, warp, row, column ptx.Value, acc []ptx.Accumulator) {
	w, staging := epilogueWriter{h.Epilogue, h.x, &h.p.Epilogue}, warp.MulAdd(h.warpStagingBytes(), h.staging)
	for i, fragment := range acc {
		warpRow := row.Add(warp.And(3).Mul(mmaM)).Add(i * wgmmaM)
		if h.Store.Buffers > 0 {
			h.Store.store(w, &h.p.Result, work, warpRow, column, fragment, i, staging)
		} else {
			w.storeFragment(work, warpRow, column, fragment, staging)
		}
	}
}
