package gemm

import (
	"slices"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/block"
	"github.com/tenslet/tenslet/internal/cpu/pack"
	"github.com/tenslet/tenslet/internal/cpu/ukernel"
	"github.com/tenslet/tenslet/internal/cpu/workers"
)

// compact multiplies a batch of tiny matrices, with one product in each vector lane: the compact, or
// interleaved, layout of batched BLAS. A block of each operand is transposed to [element][product] first.
type compact struct {
	Problem
	uk              *ukernel.Kernels
	groups, m, n, k int
	a, b            *pack.Packer
	// These are the packed matrices' strides, in rows of lanes.
	aRow, aColumn, bRow, bColumn int
	// A block is width products, and a task perTask.
	width, perTask int

	output  *Output
	scratch layout
}

// maxCompactElements bounds the three matrices of a product together.
const maxCompactElements = 1024

func compactChoice(pool *workers.Pool, p Problem) (backend.Choice, bool) {
	p = p.withLongAxesAsGroups().inResultOrder()
	uk := ukernel.For(p.Op.Accumulator().Size())
	c := compact{Problem: p, uk: uk, groups: count(p.Groups), m: count(p.M), n: count(p.N), k: count(p.K)}
	if !p.Op.Accumulator().IsFloat() || c.groups < uk.Lanes || c.k == 0 || max(c.m, c.n, c.k) > maxCompactElements || c.elements() > maxCompactElements {
		return backend.Choice{}, false
	}
	const blockBytes, taskElements = 24 << 10, 32 << 10
	c.width = block.Balanced(c.groups, blockBytes/(c.elements()*uk.Size), uk.CompactWidth())
	c.perTask = c.width * block.CeilDiv(taskElements, c.width*c.elements())
	used := min(c.width, c.groups)
	c.a, c.aRow, c.aColumn = c.packer(p.A, p.M, p.K, strideOfA)
	c.b, c.bRow, c.bColumn = c.packer(p.B, p.K, p.N, strideOfB)
	const perResult, bytesPerCycle = 1.0, 8
	blocks := float64(block.CeilDiv(min(c.perTask, c.groups), c.width))
	task := blocks * (perBlock + perResult*float64(used*c.m*c.n) + 1.25*instructionsPerVector(uk)*float64(c.width/uk.Lanes*c.m*c.n*(c.k+1)))
	for _, operand := range []*pack.Packer{c.a, c.b} {
		each := operand.Cycles
		if operand.Columns.Inner().Stride == 1 { // a block then reads a little of many long rows
			each += float64(uk.Size) / bytesPerCycle
		}
		if each *= float64(used * operand.Rows.Count()); !isShared(operand) {
			each *= blocks
		}
		task += each
	}
	return backend.Choice{
		Config: "compact", Seconds: Seconds(Makespan(task, block.CeilDiv(c.groups, c.perTask), NominalThreads)),
		Build: func() (backend.Kernel, error) { return c.build(pool), nil },
	}, true
}

// packer packs a matrix's elements in column-major order if they then make fewer loops, and so larger transposes.
func (c *compact) packer(o Operand, rows, columns []Axis, stride func(Axis) int) (p *pack.Packer, rowStride, columnStride int) {
	elements, rowStride, columnStride := slices.Concat(rows, columns), count(columns), 1
	if other := slices.Concat(columns, rows); len(spaceOf(other, stride).Coalesced()) < len(spaceOf(elements, stride).Coalesced()) {
		elements, rowStride, columnStride = other, 1, count(rows)
	}
	return pack.New(c.uk, o.source(elements, c.Groups, stride), count(elements), min(c.width, c.groups)), rowStride, columnStride
}

// withLongAxesAsGroups makes a batch of a tall or wide product, in which one operand is shared.
func (p Problem) withLongAxesAsGroups() Problem {
	const long = 32
	side := &p.M
	if count(p.N) > count(p.M) {
		side = &p.N
	}
	if count(p.Groups) < count(*side) {
		p.Groups = slices.Concat(p.Groups, slices.DeleteFunc(slices.Clone(*side), func(a Axis) bool { return a.Size < long }))
		*side = slices.DeleteFunc(slices.Clone(*side), func(a Axis) bool { return a.Size >= long })
	}
	return p
}

// isShared reports whether all products have the same operand, which a task then packs once.
func isShared(operand *pack.Packer) bool {
	return len(operand.Columns) == 1 && operand.Columns[0].Stride == 0 && operand.Bounds == nil
}

func (c *compact) elements() int { return c.m*c.k + c.k*c.n + c.m*c.n }

func (c compact) build(pool *workers.Pool) backend.Kernel {
	c.output = NewOutput(c.uk, c.Op, c.Op.Accumulator(), resultAxes(c.M, c.N), resultAxes(c.Groups))
	l := &c.scratch
	l.aRow = block.OddLines(c.width * c.uk.Size)
	l.a, l.b, l.c = l.bytes.Take(c.m*c.k*l.aRow), l.bytes.Take(c.k*c.n*l.aRow), l.bytes.Take(c.m*c.n*l.aRow)
	l.temp = l.bytes.Take(pack.TempBytes)
	return pool.Kernel(workers.For(block.CeilDiv(c.groups, c.perTask), c.task))
}

func (c *compact) task(f *backend.Frame, w *workers.Worker, i int) {
	all, _ := block.Unravel(i, c.groups, c.perTask)
	l, memory := &c.scratch, w.Scratch(int(c.scratch.bytes))
	a := pack.Target{At: unsafe.Add(memory, l.a), RowBytes: l.aRow, Temp: unsafe.Add(memory, l.temp)}
	b := pack.Target{At: unsafe.Add(memory, l.b), RowBytes: l.aRow, Temp: a.Temp}
	for first := all.From; first < all.To; first += c.width {
		groups := block.UpTo(first, c.width, all.To)
		if first == all.From && groups.Len() < c.width { // stale lanes could hold subnormals, which are slow
			c.uk.Zero(a.At, l.aRow, (c.m+c.n)*c.k, c.width)
		}
		if first == all.From || !isShared(c.a) {
			c.a.Pack(&a, f.Pointer(c.A.Tensor), 0, block.Span(0, c.m*c.k), groups)
		}
		if first == all.From || !isShared(c.b) {
			c.b.Pack(&b, f.Pointer(c.B.Tensor), 0, block.Span(0, c.k*c.n), groups)
		}
		call := ukernel.Compact{
			A: a.At, B: b.At, C: unsafe.Add(memory, l.c), M: c.m, N: c.n, K: c.k,
			ARow: c.aRow * l.aRow, AColumn: c.aColumn * l.aRow, BRow: c.bRow * l.aRow, BColumn: c.bColumn * l.aRow, CColumn: l.aRow,
		}
		c.uk.Compact(call, groups.Len())
		c.output.Store(f, block.Span(0, c.m*c.n), groups, call.C, l.aRow, a.Temp)
	}
}
