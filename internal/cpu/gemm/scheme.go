package gemm

import (
	"math"

	"github.com/tenslet/tenslet/internal/cpu/block"
	"github.com/tenslet/tenslet/internal/cpu/gather"
	"github.com/tenslet/tenslet/internal/cpu/isa"
	"github.com/tenslet/tenslet/internal/cpu/ukernel"
	"github.com/tenslet/tenslet/internal/ir"
)

const (
	// bandRows of A are gathered and multiplied at once: whole tiles, and whole squares to transpose.
	bandRows = 48
	// maxDepthBytes bounds the part of a row of A that one tile multiplies.
	maxDepthBytes = 2048
	// maxExactDepth products of 8-bit integers add up exactly in a float32.
	maxExactDepth = 1024
	// maxSumBytes bounds a thread's unfinished sums.
	maxSumBytes = 2 << 20
)

// scheme is how a problem is blocked, whatever the number of threads.
type scheme struct {
	Problem
	k                            *ukernel.Kernels
	groups, rows, columns, depth int
	a, b                         *gather.Gatherer
	// aInPlace says that the kernels read A where it is.
	aInPlace bool
	// direct is nil unless tiles can go from registers to the result.
	direct                  *direct
	depthBlock, columnBlock int
}

// newScheme sums in the memory order of whichever factor that makes cheaper.
func newScheme(p Problem) *scheme {
	result := p.Op.Result()
	byResult := func(a Axis) int { return result.Strides[a.Result] }
	p.Groups, p.Rows, p.Columns = inMemoryOrder(p.Groups, byResult), inMemoryOrder(p.Rows, byResult), inMemoryOrder(p.Columns, byResult)
	var best *scheme
	for _, stride := range []func(Axis) int{strideOfA, strideOfB} {
		p.Depth = inMemoryOrder(p.Depth, stride)
		if s := blocked(p); best == nil || s.nominalCycles(true) < best.nominalCycles(true) {
			best = s
		}
		if len(p.Depth) < 2 {
			break
		}
	}
	return best
}

func blocked(p Problem) *scheme {
	k := ukernel.For(p.Op.Accumulator().Size())
	s := &scheme{Problem: p, k: k, groups: count(p.Groups), rows: count(p.Rows), columns: count(p.Columns), depth: count(p.Depth)}
	s.depthBlock = block.Even(s.depth, maxDepthBytes/k.Size, k.Lanes)
	if p.Op.Accumulator() == ir.I32 {
		s.depthBlock = block.Even(s.depth, maxExactDepth, k.Lanes)
	}
	s.depthBlock = max(min(s.depthBlock, s.depth), 1)
	blockBytes := min(isa.Processor().L2, 2<<20) * 3 / 8
	s.columnBlock = block.Even(s.columns, min(blockBytes/(s.depthBlock*k.Size), 2048), k.Panel)
	s.a = gather.New(k, p.A.source(p.Rows, p.Depth, strideOfA), min(bandRows, s.rows), s.depthBlock)
	s.b = gather.New(k, p.B.source(p.Depth, p.Columns, strideOfB), s.depthBlock, k.Panel)
	s.aInPlace = s.a.IsMatrix() && s.a.Type.Size() == k.Size && (s.a.Lanes[0].Stride == 1 || s.rows*s.depth <= 1024)
	if d := newDirect(k, p.Op, resultAxes(p.Groups, p.Rows), resultAxes(p.Columns)); d != nil && d.rowRun >= min(s.rows, 2*ukernel.TileRows) {
		s.direct = d
	}
	return s
}

// packing says when a factor is put in the kernels' form.
type packing uint8

const (
	byEachTask packing = iota // a block at a time, into scratch memory
	byLaunch                  // all of it, into the workspace
	byPrepare                 // all of it, once
)

// schedule is how a scheme's work is shared among threads. It changes no result.
type schedule struct {
	a, b packing
	// A task takes so many groups, rows and columns.
	groups, rows, columns int
	cycles                float64
}

func (s *scheme) packedBytes() (a, b int) {
	return s.groups * s.rows * s.depth * s.k.Size, s.groups * s.depth * block.RoundUp(s.columns, s.k.Lanes) * s.k.Size
}

// packings lists the ways open to a factor. Packing all of an unfolded input would be im2col, and is not one.
func packings(f Factor, packedBytes int, workspace bool) []packing {
	small := packedBytes <= 16*max(f.Tensor.Span(), 1<<12) && packedBytes > 0
	switch {
	case small && f.Tensor.Constant:
		return []packing{byPrepare}
	case small && workspace && f.Window == nil && packedBytes <= 64<<20:
		return []packing{byEachTask, byLaunch}
	}
	return []packing{byEachTask}
}

func (s *scheme) nominalCycles(workspace bool) float64 {
	return s.schedule(NominalThreads, workspace).cycles
}

// schedule finds the packings and the size of task that should finish soonest.
func (s *scheme) schedule(threads int, workspace bool) schedule {
	aBytes, bBytes := s.packedBytes()
	ofA := packings(s.A, aBytes, workspace)
	if s.aInPlace {
		ofA = []packing{byEachTask}
	}
	best := schedule{cycles: math.Inf(1)}
	for _, a := range ofA {
		for _, b := range packings(s.B, bBytes, workspace) {
			for _, c := range s.cuts(threads) {
				c.a, c.b = a, b
				if c.cycles = s.cycles(c, threads); c.cycles < best.cycles {
					best = c
				}
			}
		}
	}
	return best
}

// cuts lists sizes of task that give each thread from one to several.
func (s *scheme) cuts(threads int) []schedule {
	cuts := []schedule{{groups: s.groups, rows: s.rows, columns: s.columns}}
	for _, each := range []int{1, 2, 4, 8} {
		groups := block.Count(s.groups, each*threads)
		parts := block.Count(each*threads, block.Count(s.groups, groups))
		for across := 1; across <= parts && threads > 1; across++ {
			if parts%across == 0 {
				cuts = append(cuts, schedule{
					groups: groups, rows: min(s.rows, block.RoundUp(block.Count(s.rows, parts/across), ukernel.TileRows)),
					columns: min(s.columns, block.RoundUp(block.Count(s.columns, across), s.k.Panel)),
				})
			}
		}
	}
	return cuts
}

func (s *scheme) cycles(c schedule, threads int) float64 {
	depth, far := float64(s.depth), float64(s.k.Size)/16
	// A block packed by its task is read from memory while nothing else is done; one packed before, during the products.
	aCycles, bCycles := far/2, far/2
	if c.a == byEachTask && !s.aInPlace {
		aCycles += s.a.Cycles
	}
	if c.b == byEachTask {
		bCycles += s.b.Cycles
	}
	task := TileCycles(s.k, c.rows, c.columns, s.depth) +
		depth*(aCycles*float64(c.rows*block.Count(c.columns, s.columnBlock))+bCycles*float64(c.columns)) +
		s.storeCycles()*float64(c.rows)*float64(c.columns)
	tasks := block.Count(s.groups, c.groups) * block.Count(s.rows, c.rows) * block.Count(s.columns, c.columns)
	total := Makespan(task*float64(c.groups), tasks, threads)
	packAll := func(g *gather.Gatherer, lines int) float64 {
		return Makespan((g.Cycles+2*far)*depth*float64(lines)*float64(s.groups)/float64(threads), threads, threads)
	}
	if c.a == byLaunch {
		total += packAll(s.a, s.rows)
	}
	if c.b == byLaunch {
		total += packAll(s.b, s.columns)
	}
	return total
}

// storeCycles is the cost of an element of the result, beyond a direct store's.
func (s *scheme) storeCycles() float64 {
	lanes := float64(s.k.Lanes)
	if s.direct != nil && s.direct.columnRun >= min(s.columns, 2*s.k.Panel) {
		return 0
	}
	rows, columns := resultAxes(s.Groups, s.Rows), resultAxes(s.Columns)
	cycles := 6 / lanes
	if isTurned(s.Op.Result(), rows, columns) {
		cycles, columns = 10/lanes, rows
	}
	inner := matrixSide(s.Op.Result(), columns).Inner()
	if inner.Stride != 1 {
		cycles += 1.5
	}
	return cycles + 4/float64(inner.Size)
}
