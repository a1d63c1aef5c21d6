package sim

import (
	"slices"

	"github.com/tenslet/tenslet/internal/ptx"
)

// transfer is asynchronous work that reports to an mbarrier.
type transfer struct {
	done   *mbarrier
	finish func()
	// isLoad says that it fills the shared memory of done's block.
	isLoad bool
}

// finishTransfer completes the oldest transfer that a warp waits for, or if there is none and force is set, the oldest.
func (m *machine) finishTransfer(force bool) bool {
	i := slices.IndexFunc(m.transfers, func(t transfer) bool { return t.done.awaited })
	if i < 0 && (!force || len(m.transfers) == 0) {
		return false
	}
	done := m.transfers[max(i, 0)].done
	m.finishTransfers(done, done.phase)
	return true
}

// finishTransfers completes an mbarrier's transfers in order until its phase ends.
func (m *machine) finishTransfers(done *mbarrier, phase int) {
	m.idlePolls = 0
	m.transfers = slices.DeleteFunc(m.transfers, func(t transfer) bool {
		if t.done != done || done.phase != phase {
			return false
		}
		t.finish()
		return true
	})
}

// finishTransfers completes the bulk stores of a block that exits, and fails if a copy still uses its shared memory.
func (b *block) finishTransfers(m *machine) {
	m.transfers = slices.DeleteFunc(m.transfers, func(t transfer) bool {
		if t.done.owner == b && t.isLoad {
			failf("the block ends while a bulk copy into its shared memory is under way")
		}
		return t.done.owner == b
	})
	for _, w := range b.warps {
		for _, s := range w.bulk {
			if s.data == nil {
				failf("the block ends while a bulk store by warp %d still reads its shared memory", w.index)
			}
			s.write(s.data)
		}
	}
}

// asyncCopy is one lane's cp.async. The end of dst, past src, becomes zeros.
type asyncCopy struct {
	lane, group int
	serial      int
	dst, src    []byte
}

func (w *warp) finishCopies(due func(*asyncCopy) bool) {
	kept := w.copies[:0]
	for i := range w.copies {
		if c := &w.copies[i]; due(c) {
			clear(c.dst[copy(c.dst, c.src):])
		} else {
			kept = append(kept, *c)
		}
	}
	w.copies = kept
}

func (d *decoder) copyAsync() {
	d.require(ptx.Ampere)
	d.ignore("async")
	d.ignoreOrdering()
	switch d.take("bulk", "commit_group", "wait_group", "wait_all", "mbarrier") {
	case "bulk":
		d.copyBulk()
	case "commit_group":
		d.eachLane(func(w *warp, i int) { w.copyGroups[i]++ })
	case "wait_group":
		d.awaitCopies(d.immediate(0))
	case "wait_all":
		d.awaitCopies(-1)
	case "mbarrier":
		d.ignore("arrive", "b64")
		d.arriveAfterCopies(d.pointer(0, d.takeSpace()), d.has("noinc"))
	default:
		d.ignore("ca", "cg")
		d.startCopy(d.pointer(0, d.takeSpace()), d.pointer(1, d.takeSpace()), d.immediate(2))
	}
}

func (d *decoder) startCopy(to, from pointer, size int) {
	last := d.Args[len(d.Args)-1]
	limit, isPredicate := d.slotOf(last), last.Kind == ptx.Register && last.Class == ptx.Predicate
	d.eachLane(func(w *warp, i int) {
		b, offset := to.locate(w, i, size, size)
		w.copySerial++
		c := asyncCopy{lane: i, group: w.copyGroups[i], serial: w.copySerial, dst: b.writeAsync(offset, size)}
		switch read := choose(isPredicate, size*(^w.int(limit, i)&1), w.int(limit, i)); {
		case read < 0 || read > size:
			failf("a copy of %d bytes reads %d", size, read)
		case read > 0:
			w.checkPriorGrids()
			checkAligned("the address", from.address(w, i), size)
			c.src = w.m.global.at(from.address(w, i), read)
		}
		fillBytes(c.dst, poisonByte)
		w.copies = append(w.copies, c)
	})
	d.checkingBanks(to, size)
}

func (d *decoder) awaitCopies(pending int) {
	d.out.run = func(w *warp, mask uint32) {
		w.finishCopies(func(c *asyncCopy) bool { return mask>>c.lane&1 != 0 && c.group < w.copyGroups[c.lane]-pending })
	}
}

func (d *decoder) arriveAfterCopies(at pointer, counted bool) {
	d.out.run = func(w *warp, mask uint32) {
		serial := w.copySerial
		for mask != 0 {
			done, together, arrivals := at.mbarrier(w, firstLane(mask)), uint32(0), 0
			for i := range each(mask) {
				if at.mbarrier(w, i) == done {
					together, arrivals = together|1<<i, arrivals+1
				}
			}
			if mask &^= together; !counted {
				done.pending += arrivals
			}
			w.m.transfers = append(w.m.transfers, transfer{done: done, finish: func() {
				w.finishCopies(func(c *asyncCopy) bool { return together>>c.lane&1 != 0 && c.serial <= serial })
				done.count(arrivals, 0)
			}})
		}
	}
}

// bulkStore is one lane's bulk copy from shared to global memory.
type bulkStore struct {
	lane, group  int
	offset, size int
	swizzle      int
	data         []byte // once read
	write        func(data []byte)
}

func (d *decoder) copyBulk() {
	d.require(ptx.Hopper)
	switch d.take("commit_group", "wait_group", "prefetch") {
	case "commit_group":
		d.eachLane(func(w *warp, i int) { w.bulkGroups[i]++ })
	case "wait_group":
		d.awaitStores(d.immediate(0), d.has("read"))
	case "prefetch":
		if !d.has("tensor") {
			source := d.contiguous(d.pointer(0, globalSpace), d.arg(1))
			d.eachLane(func(w *warp, i int) { source(w, i) })
		}
		d.mods = nil
	default:
		isTensor := d.has("tensor")
		d.ignore("1d", "2d", "3d", "4d", "5d", "tile", "bulk_group", "mbarrier::complete_tx::bytes")
		if to, from := d.takeSpace(), d.takeSpace(); to == globalSpace {
			d.storeBulk(isTensor)
		} else {
			d.loadBulk(to, from, isTensor)
		}
	}
}

func (d *decoder) awaitStores(pending int, onlyRead bool) {
	d.out.run = func(w *warp, mask uint32) {
		w.bulk = slices.DeleteFunc(w.bulk, func(s *bulkStore) bool {
			if mask>>s.lane&1 == 0 || s.group >= w.bulkGroups[s.lane]-pending {
				return false
			}
			if s.data == nil {
				s.data = make([]byte, s.size)
				for at := 0; at < s.size; at += 16 {
					copy(s.data[at:], w.block.readAsync(swizzled(s.offset+at, s.swizzle), 16))
				}
			}
			if !onlyRead {
				s.write(s.data)
				w.m.idlePolls = 0
			}
			return !onlyRead
		})
	}
}

// region is the source of a bulk load, or the destination of a bulk store.
type region struct {
	size, swizzle, alignment int
	roundsToTF32             bool
	// visit calls copyRange with each contiguous range that is in bounds, and its offset in the region.
	visit func(copyRange func(at int, memory []byte))
}

// contiguous decodes the address and size of a bulk copy with no tensor map.
func (d *decoder) contiguous(at pointer, bytes slot) func(w *warp, lane int) region {
	return func(w *warp, i int) region {
		size := w.int(bytes, i)
		if size <= 0 || size%16 != 0 {
			failf("a bulk copy of %d bytes", size)
		}
		var memory []byte
		if at.space == globalSpace {
			checkAligned("the address", at.address(w, i), 16)
			memory = w.m.global.at(at.address(w, i), size)
		} else {
			b, offset := at.locate(w, i, size, 16)
			memory = b.readAsync(offset, size)
		}
		return region{size: size, alignment: 16, visit: func(copyRange func(int, []byte)) { copyRange(0, memory) }}
	}
}

func (d *decoder) storeBulk(isTensor bool) {
	combine := (*warp).storeGlobal
	if d.has("reduce") {
		t := valueType{bits: 32, format: formats["f32"]} // a tensor map here has only a size
		if !isTensor {
			t = d.takeType()
		}
		op, size := d.atomicOp(t, false), t.bits/8
		combine = func(_ *warp, dst, src []byte) {
			for at := 0; at < len(dst); at += size {
				store(dst[at:], size, op(load(dst[at:], size), load(src[at:], size), 0))
			}
		}
	}
	var target func(w *warp, lane int) region
	if isTensor {
		target = d.box(0, nil, true)
	} else {
		target = d.contiguous(d.pointer(0, globalSpace), d.arg(2))
	}
	from := d.pointer(1, sharedSpace)
	d.eachLane(func(w *warp, i int) {
		w.checkPriorGrids()
		r := target(w, i)
		_, offset := from.locate(w, i, r.size, r.alignment)
		w.block.readAsync(offset, r.size)
		w.bulk = append(w.bulk, &bulkStore{
			lane: i, group: w.bulkGroups[i], offset: offset, size: r.size, swizzle: r.swizzle,
			write: func(data []byte) { r.visit(func(at int, memory []byte) { combine(w, memory, data[at:]) }) },
		})
	})
}

func (d *decoder) loadBulk(toSpace, fromSpace space, isTensor bool) {
	var source func(w *warp, lane int) region
	barrierArg, next := 2, 3
	switch {
	case !isTensor:
		source, barrierArg, next = d.contiguous(d.pointer(1, fromSpace), d.arg(2)), 3, 4
	case d.has("im2col"):
		source, next = d.box(1, d.vector(3), false), 4
	default:
		source = d.box(1, nil, false)
	}
	to, barrier, multicast := d.pointer(0, toSpace), d.pointer(barrierArg, toSpace), noSlot
	if d.has("multicast::cluster") {
		multicast = d.arg(next)
	}
	d.eachLane(func(w *warp, i int) {
		if !w.m.kernel.LoadsEarly {
			w.checkPriorGrids()
		}
		r := source(w, i)
		owner, offset := to.locate(w, i, r.size, r.alignment)
		barrierOwner, barrierOffset := barrier.locate(w, i, ptx.MBarrierBytes, ptx.MBarrierBytes)
		if barrierOwner != owner {
			failf("the destination is in rank %d and its mbarrier in rank %d", owner.rank, barrierOwner.rank)
		}
		ranks := uint32(1) << owner.rank
		if multicast != noSlot {
			ranks = uint32(uint16(w.regs[multicast][i]))
		}
		for rank := range each(ranks) {
			w.m.startLoad(r, w.block.peer(rank).mbarrierAt(barrierOffset), offset)
		}
	})
}

func (m *machine) startLoad(r region, done *mbarrier, offset int) {
	b := done.owner
	if slices.Contains(b.read[offset/16:(offset+r.size)/16], b.drains) { // an mbarrier's arrival does not wait for loads
		failf("a bulk copy overwrites shared memory at offset %d with no fence.proxy.async after its loads", offset)
	}
	fillBytes(b.writeAsync(offset, r.size), poisonByte)
	m.transfers = append(m.transfers, transfer{done: done, isLoad: true, finish: func() {
		data := make([]byte, r.size)
		r.visit(func(at int, memory []byte) { copy(data[at:], memory) })
		for at, tf32 := 0, formats["tf32"]; r.roundsToTF32 && at < r.size; at += 4 {
			if x := load(data[at:], 4); x&0x1fff != 0 {
				store(data[at:], 4, tf32.encode(float64(f32(x))))
			}
		}
		for at := 0; at < r.size; at += 16 {
			copy(b.writeAsync(swizzled(offset+at, r.swizzle), 16), data[at:])
		}
		done.count(0, -r.size)
	}})
}

// swizzled applies the pattern of a width of 32, 64 or 128 bytes, or of none,
// to an offset in shared memory: bits 7 and up flip bits 4 and up.
func swizzled(offset, width int) int { return offset ^ offset>>7&(max(width/16, 1)-1)<<4 }
