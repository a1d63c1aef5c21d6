package gemm

import (
	"math"

	"github.com/tenslet/tenslet/internal/cpu/block"
	"github.com/tenslet/tenslet/internal/cpu/isa"
	"github.com/tenslet/tenslet/internal/cpu/pack"
	"github.com/tenslet/tenslet/internal/cpu/ukernel"
)

// packing says when an operand is packed.
type packing uint8

const (
	byEachTask packing = iota // a block at a time, into scratch memory
	byLaunch                  // all of it, into the workspace
	byPrepare                 // all of it, once
)

// schedule is how the work is partitioned among threads. It changes no bits.
type schedule struct {
	a, b packing
	// The size of a task.
	groups, m, n int
	cycles       float64
}

func (s *blocking) packedBytes() (a, b int) {
	return s.groups * s.m * s.k * s.uk.Size, s.groups * s.k * block.RoundUp(s.n, s.uk.Lanes) * s.uk.Size
}

// packings lists an operand's options. Packing a whole im2col matrix (explicit im2col) is not among them.
func (s *blocking) packings(f Operand, packedBytes int, inPlace bool) []packing {
	small := packedBytes <= 16*max(f.Tensor.Span(), 1<<12) && packedBytes > 0 && !inPlace
	switch {
	case small && f.Tensor.Constant:
		return []packing{byPrepare}
	case small && s.workspace && f.Bounds == nil && packedBytes <= 64<<20:
		return []packing{byEachTask, byLaunch}
	}
	return []packing{byEachTask}
}

func (s *blocking) nominalCycles() float64 {
	return s.schedule(NominalThreads).cycles
}

// schedule finds the packings and the task size with the least estimated time.
func (s *blocking) schedule(threads int) schedule {
	aBytes, bBytes := s.packedBytes()
	best, partitions, perStore := schedule{cycles: math.Inf(1)}, s.partitions(threads), s.storeCycles()
	for _, a := range s.packings(s.A, aBytes, s.aInPlace || s.overlap != nil) {
		for _, b := range s.packings(s.B, bBytes, s.bInPlace) {
			for _, c := range partitions {
				c.a, c.b = a, b
				if c.cycles = s.cycles(c, threads, perStore); c.cycles < best.cycles {
					best = c
				}
			}
		}
	}
	return best
}

// partitions lists task sizes that give each thread 1, 2, 4 or 8 tasks.
func (s *blocking) partitions(threads int) []schedule {
	list := []schedule{{groups: s.groups, m: s.m, n: s.n}}
	for _, perThread := range []int{1, 2, 4, 8} {
		tasks := block.CeilDiv(perThread*threads, s.splitK.Count)
		groups := block.CeilDiv(s.groups, tasks)
		parts := block.CeilDiv(tasks, block.CeilDiv(s.groups, groups))
		for nParts := 1; nParts <= parts && threads > 1; nParts++ {
			if parts%nParts == 0 {
				list = append(list, schedule{
					groups: groups, m: min(s.m, block.RoundUp(block.CeilDiv(s.m, parts/nParts), ukernel.MR)),
					n: min(s.n, block.RoundUp(block.CeilDiv(s.n, nParts), s.uk.NR)),
				})
			}
		}
	}
	return list
}

// keepsA reports whether a task packs its rows of A once, and reuses them from the cache for all its NC blocks.
func (s *blocking) keepsA(c schedule) bool {
	return c.a == byEachTask && !s.aInPlace && s.overlap == nil && c.n > s.nc &&
		c.m*s.kc*s.uk.Size <= min(isa.Processor().L2*2/5, 1<<20) && c.m*c.n*s.uk.Size <= maxCBufferBytes
}

func (s *blocking) tasks(c schedule) int {
	return s.splitK.Count * block.CeilDiv(s.groups, c.groups) * block.CeilDiv(s.m, c.m) * block.CeilDiv(s.n, c.n)
}

// sharedRowCycles is lost on each row of C that threads divide, when the macro-kernel runs along N: the
// hardware prefetches into another core's part. On two Zen 2 cores it was 60 to 210 over four 1×1 layers.
const sharedRowCycles = 128

// perGroup is what it takes to find a group's operands and result, and to pack their edges. A 1×20×20 product takes 1,700 cycles on Zen 2.
const perGroup = 600

func (s *blocking) cycles(c schedule, threads int, perStore float64) float64 {
	k, load := float64(min(s.kPerSplit, s.k)), float64(s.uk.Size)/16
	aCycles, bCycles := load/2, load/2 // mostly hidden by prefetching
	if s.groups > 1 && (s.a.Bounds != nil || s.b.Bounds != nil) {
		aCycles, bCycles = load, load // each group takes a small part of every pixel or plane
	}
	switch {
	case s.overlap != nil:
		aCycles += s.overlap.cycles()
	case c.a == byEachTask && !s.aInPlace:
		if aCycles += s.a.Cycles; s.hasNarrowPanels() && s.a.Rows.Inner().Stride == 1 {
			aCycles += 2 * load // it reads a little of many planes
		}
	case s.aInPlace && s.hasNarrowPanels() && s.a.Columns[0].Stride*s.uk.Size >= 2<<10:
		aCycles += 4 * load // a strip has a line of many pages
	case s.groups == 1 && (!s.aInPlace || s.a.Columns[0].Stride == 1):
		aCycles /= 2 // contiguous rows, which the hardware prefetches
	}
	if c.b == byEachTask && !s.bInPlace {
		bCycles += s.b.Cycles + load/2
	}
	packs := block.CeilDiv(c.n, s.nc)
	if s.keepsA(c) {
		packs = 1
	}
	task := (s.multiplyCycles(c.m, c.n)+perBlock)*max(k/float64(s.kc), 1) +
		k*(aCycles*float64(c.m*packs)+bCycles*float64(c.n)) +
		perStore*float64(c.m)*float64(c.n)
	if s.k == 0 { // no FMAs hide the stores' misses
		task += 1.5 * float64(c.m) * float64(c.n)
	}
	if s.groups > 1 {
		task += perGroup
	}
	if c.n < s.n && s.hasNarrowPanels() {
		task += sharedRowCycles * float64(c.m)
	}
	total := Makespan(task*float64(c.groups), s.tasks(c), threads)
	packAll := func(g *pack.Packer, length int) float64 {
		elements := s.k * length * s.groups // which are written and read again
		return Makespan(((g.Cycles+2*load)*float64(elements)+2*FetchCycles(elements*s.uk.Size, elements*s.uk.Size))/float64(threads), threads, threads)
	}
	if c.a == byLaunch {
		total += packAll(s.a, s.m)
	}
	if c.b == byLaunch {
		total += packAll(s.b, s.n)
	}
	return total
}

// storeCycles is the cost of storing an element through the C buffer, beyond that of a fused store.
func (s *blocking) storeCycles() float64 {
	lanes := float64(s.uk.Lanes)
	if s.fused != nil && s.fused.columnSegment >= min(s.n, 2*s.uk.NR) {
		return 0
	}
	rows, columns := resultAxes(s.Groups, s.M), resultAxes(s.N)
	cycles := 6 / lanes
	if isColumnMajor(s.Op.Result(), rows, columns) {
		cycles, columns = (4+s.uk.TransposeCycles())/lanes, rows
	}
	inner := pack.SpaceOf(s.Op.Result(), columns).Inner()
	if inner.Stride == 2 && s.uk.Set == isa.AVX512 {
		cycles += 6 / lanes
	} else if inner.Stride != 1 {
		cycles += 1.5
	}
	return cycles + 4/float64(inner.Size)
}
