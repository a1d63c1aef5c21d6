package igemm

import (
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ptx"
)

// partialN is the N of a promoted kernel's partial sums, which must fit in registers beside the accumulators.
func (k tmaKernel) partialN() int {
	if k.Tile.N > 192 {
		return k.Tile.N / 2
	}
	return k.Tile.N
}

// mainloopRegisters counts a consumer's accumulators, partial sums and scales of columns.
func (k tmaKernel) mainloopRegisters() int {
	registers := k.Tile.M * k.Tile.N / (k.ConsumerGroups * ptx.WarpgroupSize)
	if k.Extension.Promote {
		registers += k.partialN() / 2
	}
	if k.Extension.Scales.inMainloop().Span == 1 {
		registers += k.partialN() / 4
	}
	return registers
}

// maxMainloopRegisters leaves room for addresses, out of the 224 of a consumer.
const maxMainloopRegisters = 200

// Fitted to the times that checks/gpu/scaled_speed.py prints on an H100.
const (
	wgmmaLatencyCycles    = 70.0  // from a wgmma's end to its warpgroup's next instruction
	promotedKTileCycles   = 60.0  // for a k-tile's barriers,
	promotedClusterCycles = 25.0  // more with multicast,
	scaledKTileCycles     = 130.0 // and for a 128×128 tile or larger, its slot of scales
	scaleLoadCycles       = 0.9   // for a warp to read a word of columns' scales, which delays the wgmmas' reads
	scaleCopyCycles       = 135.0 // for a producer warp to issue one copy of scales
)

// promotedCycles is the time of a k-tile: the tensor cores', or that of a warpgroup, which waits for its wgmmas and then promotes.
func (k tmaKernel) promotedCycles() float64 {
	n, length := k.partialN(), float64(k.A.RowBytes)/swizzleBytes
	all, fragments := mmaCycles(k.Tile, n)*length, k.Tile.area()/float64(k.ConsumerGroups*wgmmaM*n)
	own := all/float64(k.ConsumerGroups) + fragments*(wgmmaLatencyCycles+float64(n/2*k.Extension.Scales.promotionOps())) + promotedKTileCycles
	cycles := max(all, own) + float64(k.clusterSize()-1)*promotedClusterCycles
	if s := k.Extension.Scales; s.PerKTile {
		if cycles += scaledKTileCycles * min(k.Tile.area()/(128*128), 1); s.Span == 1 {
			cycles += float64(k.consumerWarps()*k.Tile.N/4) * scaleLoadCycles
		}
		cycles = max(cycles, float64(s.copies(scaleThreads))*scaleCopyCycles)
	}
	return cycles
}

// scaleSlots is the stages of the scales' pipeline. Small tiles need more to cover memory's latency.
func (k tmaKernel) scaleSlots() int {
	switch {
	case !k.Extension.Scales.PerKTile:
		return 1
	case k.Tile.M*k.Tile.N > 128*128:
		return 4
	}
	return 8
}

// extensionBytes is the shared memory that newExtension takes.
func (k tmaKernel) extensionBytes() int {
	bytes := k.Extension.Groups.tableBytes()
	if k.Extension.Scales.present() {
		bytes += k.scaleSlots() * (k.Extension.Scales.slotBytes() + 2*ptx.MBarrierBytes)
	}
	if bytes > 0 {
		bytes += 2 * ptx.MBarrierBytes // for alignment
	}
	return bytes
}

// tmaExtension is what a tmaBlock keeps for its kernel's extension.
type tmaExtension struct {
	more   *extensionParams
	groups groupTable
	// The scales have a pipeline of their own. A slot is full when each lane of their producer
	// warps has had its copies land, and empty when the block's consumer warps have all read it.
	slots         ptx.Value
	scalePipeline ptx.Pipeline
}

// newExtension lays out its shared memory, and builds the table of groups. A Sync must follow.
func (h *tmaBlock) newExtension(more *extensionParams) {
	b := h.b
	if h.more = more; h.Extension.Scales.present() {
		h.slots = b.AllocShared(h.scaleSlots()*h.Extension.Scales.slotBytes(), 16)
		h.scalePipeline = b.NewPipeline(ptx.PipelineParams{Stages: h.scaleSlots(), Producers: scaleThreads, Consumers: h.consumerWarps()})
	}
	if g := h.Extension.Groups; g.Entries > 0 {
		h.groups = g.newTable(h.x, &more.Groups, h.clusterTile(), b.AllocShared(g.tableBytes(), 16))
	}
}

func (h *tmaBlock) slotAt(state ptx.PipelineState) ptx.Value {
	return state.Index.MulAdd(h.Extension.Scales.slotBytes(), h.slots)
}

// forEachSlot runs body for each k-tile of a work tile that has a slot of scales: every one, or only the first.
func (h *tmaBlock) forEachSlot(work workTile, body func(kTile ptx.Value)) {
	if h.Extension.Scales.PerKTile {
		h.b.For(work.firstKTile, work.endKTile, 1, body)
	} else {
		h.b.If(work.firstKTile.Lt(work.endKTile), func() { body(work.firstKTile) })
	}
}

// scaleThreads are the producer warpgroup's last two warps.
const scaleThreads = 2 * kernel.WarpSize

// produceScales is what they do.
func (h *tmaBlock) produceScales() {
	b, producer := h.b, h.scalePipeline.Producer()
	h.forEachWorkTile(func(work workTile) {
		fetch := h.Extension.Scales.copier(h.x, &h.more.Scales, work, b.Thread().Rem(scaleThreads), scaleThreads)
		h.forEachSlot(work, func(kTile ptx.Value) {
			producer.Acquire() // the consumers have read this slot
			fetch(h.slotAt(producer.PipelineState), kTile.Mul(h.Tile.K), b.True())
			producer.Full().ArriveAfterCopies()
			producer.Advance()
		})
	})
	b.CommitCopies()
	b.WaitCopies(0) // the warp outlives its copies
}

// promotedMainloop follows DeepGEMM: a warpgroup waits for the wgmmas of one fragment's k-tile, and
// adds their sums to its accumulators while the other warpgroup has the tensor cores.
func (c *tmaConsumer) promotedMainloop(work workTile, acc []ptx.Accumulator) {
	b, s, n := c.b, c.Extension.Scales.inMainloop(), c.partialN()
	c.loadSource(work, len(acc))
	partial := b.NewAccumulator(ptx.F32, n)
	b.For(work.firstKTile, work.endKTile, 1, func(ptx.Value) {
		c.operands.Wait() // TMA has written A and B
		offset, slot := c.operands.Index.Mul(c.stageBytes()), b.Int(0)
		for first := 0; first < c.Tile.N; first += n {
			var columns []ptx.Value
			for i, fragment := range acc {
				b.WarpgroupGEMM(c.A.RowBytes/ptx.MMAKBytes, ptx.WGMMA{
					TypeA: c.A.Type, TypeB: c.B.Type, Accum: partial, Overwrite: true,
					A: c.tileA.Plus(offset).Plus(i * wgmmaM * c.A.RowBytes), B: c.tileB.Plus(offset).Plus(first * c.A.RowBytes),
				})
				if s.PerKTile && i == 0 && first == 0 {
					c.scales.Wait() // the slot's copies have landed
					slot = c.slotAt(c.scales.PipelineState)
				}
				if i == 0 {
					columns = s.readColumns(slot, b.Int(0), first, n)
				}
				factors := s.factors(s.readRows(slot, c.warpRow().Add(i*wgmmaM)), columns, n)
				b.WaitWGMMA(0) // the partial sums are final
				if i == len(acc)-1 && first+n == fragment.N() {
					c.operands.Release()
				}
				promote(fragment.Columns(first, n), partial, factors)
			}
		}
		if c.operands.Advance(); s.PerKTile {
			c.releaseSlot()
		}
	})
}

// warpRow is the first row of the warp's first fragment in the tile.
func (c *tmaConsumer) warpRow() ptx.Value { return c.warp.And(3).MulAdd(mmaM, c.firstRow) }

func (c *tmaConsumer) releaseSlot() {
	c.b.SyncWarp() // every lane has read the slot
	c.scales.Release()
	c.scales.Advance()
}

// scaleAccumulators applies scales that do not vary along K.
func (c *tmaConsumer) scaleAccumulators(work workTile, acc []ptx.Accumulator) {
	if s := c.Extension.Scales; s.present() && !s.PerKTile {
		c.forEachSlot(work, func(ptx.Value) {
			c.scales.Wait() // the slot's copies have landed
			s.scaleAccumulators(acc, c.slotAt(c.scales.PipelineState), c.warpRow(), c.b.Int(0), wgmmaM)
			c.releaseSlot()
		})
	}
}

// skip releases a work tile's stages unread, for a warpgroup whose rows all lie past the end of their group.
func (c *tmaConsumer) skip(work workTile) {
	pass := func(consumer ptx.Consumer) {
		consumer.Wait()
		c.b.SyncWarp() // no lane still waits for a phase that the release lets the producer move past
		consumer.Release()
		consumer.Advance()
	}
	s := c.Extension.Scales
	c.b.For(work.firstKTile, work.endKTile, 1, func(ptx.Value) {
		if pass(c.operands); s.PerKTile {
			pass(c.scales)
		}
	})
	if s.present() && !s.PerKTile {
		c.forEachSlot(work, func(ptx.Value) { pass(c.scales) })
	}
}
