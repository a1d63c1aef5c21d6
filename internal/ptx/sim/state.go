package sim

import (
	"fmt"
	"iter"
	"math/bits"
	"slices"
)

const (
	warpSize = 32
	allLanes = 1<<warpSize - 1
	// poison is NaN as an f64, an f32, and either half of one.
	poison = 0x7ff7dead_7fff7fff
	// poisonByte is NaN in every format that tensor cores take.
	poisonByte = 0xff
)

// lanes is one register of a warp. Bits above an instruction's width mean nothing.
type lanes [warpSize]uint64

func (l *lanes) fill(x uint64) {
	for i := range l {
		l[i] = x
	}
}

func (l *lanes) set(mask uint32, x uint64) {
	if mask == allLanes {
		l.fill(x)
		return
	}
	for i := range each(mask) {
		l[i] = x
	}
}

func (l *lanes) blend(mask uint32, from *lanes) {
	for i := range each(mask) {
		l[i] = from[i]
	}
}

// mask gathers a predicate's lanes.
func (l *lanes) mask() (mask uint32) {
	for i := warpSize - 4; i >= 0; i -= 4 {
		mask = mask<<4 | uint32(l[i]&1|l[i+1]&1<<1|l[i+2]&1<<2|l[i+3]&1<<3)
	}
	return mask
}

// each yields the lanes of a mask.
func each(mask uint32) iter.Seq[int] {
	return func(yield func(int) bool) {
		for m := mask; m != 0 && yield(firstLane(m)); {
			m &= m - 1
		}
	}
}

func firstLane(mask uint32) int { return bits.TrailingZeros32(mask) % warpSize }

func bit(b bool) uint64 {
	if b {
		return 1
	}
	return 0
}

func fillBytes(memory []byte, x byte) {
	if len(memory) > 0 {
		memory[0] = x
	}
	for n := 1; n < len(memory); n *= 2 {
		copy(memory[n:], memory[:n])
	}
}

type cluster struct {
	blocks    []*block
	warps     []*warp // in the order in which they run
	liveWarps int
	barrier   warpBarrier
	// serial counts the launch's clusters from 1.
	serial int32
	// synchronised says that it has read global memory by an atomic or a polling load.
	synchronised bool
}

type block struct {
	cluster   *cluster
	rank      int
	index     [3]int
	warps     []*warp
	liveWarps int
	shared    []byte
	// written holds, for each 16 bytes of shared memory, the value of fences at the last ordinary store.
	written []uint32
	fences  uint32
	// read is the same for ordinary loads and drains: the proxy fences, barriers and wgmma waits, after which loads are taken to be complete.
	read      []uint32
	drains    uint32
	barriers  [16]warpBarrier
	mbarriers map[int]*mbarrier
	// freeRegisters counts, per lane, what setmaxnreg has released.
	freeRegisters int
}

type warp struct {
	m       *machine
	block   *block
	index   int
	regs    []lanes
	scratch lanes
	tensor  []tensorRegister
	warpProgress
}

// warpProgress is the part of a warp's state that is reset for each block.
type warpProgress struct {
	alive uint32
	paths []path
	pc    int
	// polling says that the warp has read something that others change since it last looped.
	polling bool
	// sawPriorGrids says that global memory may be touched.
	sawPriorGrids bool
	// The phases that the warp waits to see end.
	barrierPhase, clusterPhase int
	registerLimit              int

	copies     []asyncCopy
	copySerial int
	copyGroups [warpSize]int
	bulk       []*bulkStore
	bulkGroups [warpSize]int
	wgmmas     wgmmaQueue
}

func (w *warp) String() string { return fmt.Sprintf("block %v warp %d", w.block.index, w.index) }

func (m *machine) newCluster() *cluster {
	c := &cluster{}
	for rank := range m.clusterSize {
		size := m.kernel.SharedBytes
		b := &block{cluster: c, rank: rank, shared: make([]byte, size), mbarriers: map[int]*mbarrier{}}
		b.written, b.read = make([]uint32, size/16+1), make([]uint32, size/16+1)
		for index := range (m.kernel.Threads + warpSize - 1) / warpSize {
			w := &warp{block: b, index: index, regs: make([]lanes, m.slots), tensor: make([]tensorRegister, m.tensorSlots)}
			for value, s := range m.constants {
				w.regs[s].fill(value)
			}
			b.warps = append(b.warps, w)
		}
		c.blocks = append(c.blocks, b)
	}
	return c
}

// reset readies c to run the blocks from the given linear index.
func (c *cluster) reset(m *machine, first int) {
	c.warps, c.barrier = c.warps[:0], warpBarrier{}
	c.serial, c.synchronised = int32(m.started+1), false
	for rank, b := range c.blocks {
		at := first + rank
		b.index = [3]int{at % m.Grid[0], at / m.Grid[0] % m.Grid[1], at / m.Grid[0] / m.Grid[1]}
		b.liveWarps, b.barriers, b.freeRegisters, b.fences, b.drains = len(b.warps), [16]warpBarrier{}, 0, 1, 1
		fillBytes(b.shared, poisonByte)
		clear(b.written)
		clear(b.read)
		clear(b.mbarriers)
		for _, w := range b.warps {
			w.reset(m)
		}
		c.warps = append(c.warps, b.warps...)
	}
	c.liveWarps = len(c.warps)
	if m.started%2 == 1 { // a race may hide in one order
		slices.Reverse(c.warps)
	}
}

func (w *warp) reset(m *machine) {
	alive := uint32(uint64(1)<<min(m.kernel.Threads-w.index*warpSize, warpSize) - 1)
	w.m, w.warpProgress = m, warpProgress{
		alive: alive, paths: append(w.paths[:0], path{mask: alive}), sawPriorGrids: !m.kernel.DependentLaunch,
		registerLimit: m.kernel.MaxRegisters(),
		wgmmas:        wgmmaQueue{fences: 1},
	}
	clear(w.tensor)
	for s := range m.poisonedSlots {
		w.regs[s].fill(poison)
	}
	for _, s := range m.symbols {
		for lane := range warpSize {
			w.regs[s.slot][lane] = uint64(s.value(w, lane))
		}
	}
}

// exit ends some lanes, and with the last of them the warp.
func (w *warp) exit(mask uint32) {
	if w.alive &^= mask; w.alive != 0 {
		return
	}
	if len(w.wgmmas.pending) > 0 {
		failf("the warp ends with wgmma unfinished")
	}
	b := w.block
	b.liveWarps--
	b.cluster.liveWarps--
	w.m.idlePolls = 0
	for i := range b.barriers {
		b.barriers[i].release(b.liveWarps)
	}
	b.cluster.barrier.release(b.cluster.liveWarps)
	if b.liveWarps == 0 {
		b.finishTransfers(w.m)
	}
}
