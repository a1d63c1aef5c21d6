package pointwise

import (
	"slices"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

const threads = 256

// mapProblem is a map over a space whose first operands are its outputs.
type mapProblem struct {
	*ir.Map
	space   *kernel.IterSpace
	formula kernel.Formula
}

func newMapProblem(m *ir.Map) mapProblem {
	shape := m.Out[0].Desc
	formula, operands := kernel.NewFormula(&m.Formula, kernel.ComputeType(ir.ComputeType(m)), shape, slices.Clone(m.Out))
	if m.Program.IsCopy() && len(m.In) == 1 && m.In[0].Type == m.Out[0].Type {
		operands[0].Type, formula.Compute = kernel.Bits(m.In[0].Type)
		operands[1].Type = operands[0].Type
	}
	return mapProblem{m, kernel.NewCollapsedIterSpace(shape, 0, operands...), formula}
}

type mapParams struct {
	// Counts are the ranges of the kernel's indexers.
	Counts [2]int64
	// Tiles are the numbers of tiles along them, for a kernel that has tiles.
	Tiles   [2]kernel.Divisor
	Scalars kernel.Scalars
	Table   kernel.IterParams
}

// choice launches k. Its time is that of the traffic or of the instructions, whichever is more.
func (m mapProblem) choice(t gpu.Target, k gpu.Generator[mapParams], blocks int, params mapParams, efficiency float64) []backend.Choice {
	params.Table = m.space.Table
	program := &gpu.Program[mapParams]{Kernel: k, Grid: gpu.Grid{blocks}, Params: params, Bind: func(p *mapParams, f *backend.Frame) error {
		m.space.Bind(&p.Table, f)
		p.Scalars.Bind(f, m.Scalars, m.formula.Compute)
		return nil
	}}
	arithmetic := 2 * float64(m.Out[0].Count()*kernel.Cost(m.Program, m.formula.Compute)) / t.Limits().FMARate
	seconds := max(t.Limits().StreamingSeconds(ir.Traffic(m.Map), efficiency), arithmetic)
	return []backend.Choice{{Seconds: seconds, Build: gpu.Steps(t, program)}}
}

// transposedAxis is the axis other than the first along which an input is contiguous, or -1.
func (m mapProblem) transposedAxis(input int) int {
	operand := m.formula.FirstInput + input
	for axis := 1; axis < m.space.Rank && m.space.Stride(operand, 0) > 1; axis++ {
		if m.space.Stride(operand, axis) == 1 {
			return axis
		}
	}
	return -1
}

func proposeFlat(t gpu.Target, op *ir.Map) []backend.Choice {
	m := newMapProblem(op)
	axes, maxElements := m.space.Select(nil), m.formula.MaxElements(16)
	k := flatKernel{Formula: m.formula, Indexer: m.space.WidestIndexer(0, maxElements, axes...)}
	efficiency := 1.0
	if len(axes) > 0 {
		// A scalar tail lets a contiguous output have full vectors whatever its count.
		if full := m.space.Indexer(min(maxElements, m.space.FullWidth(0)), axes...); full.Access[0] == kernel.Flat {
			k.Indexer = full
		}
	}
	for i := range m.In {
		if axis := m.transposedAxis(i); axis >= 0 && m.space.Count(0) >= minTileSize {
			// Each lane's load is a cache line of its own, unless the input's axis is very short.
			efficiency = min(efficiency, 0.3*max(5/float64(m.space.Count(axis)), 1))
		}
	}
	k.Unroll = max(min(maxElements/k.Indexer.Width, 32/(k.Indexer.Width*op.Out[0].Type.Size()), 8), 1)
	count := m.space.Count(axes...)
	return m.choice(t, k, kernel.CeilDiv(count, threads*k.Unroll*k.Indexer.Width), mapParams{Counts: [2]int64{int64(count)}}, efficiency)
}

// flatKernel runs over the indices in the order of the first output's memory.
// A thread takes Unroll vectors, a block's width apart.
type flatKernel struct {
	Formula kernel.Formula
	Indexer kernel.Indexer
	Unroll  int
}

func (flatKernel) Name() string { return "map" }

func (k flatKernel) Generate(b *ptx.Builder, p *mapParams) {
	b.Threads = threads
	k.Indexer.TrimParams(b)
	width, index := k.Indexer.Width, k.Indexer.IndexType()
	count := k.Indexer.Index(b, &p.Counts[0])
	inVectors := count.And(-width)
	first := b.Block(0).To(index).Mul(threads * k.Unroll).Add(b.Thread().To(index)).Mul(width)
	b.WaitForPriorGrids()
	k.mapVectors(b, p, k.Indexer, k.Unroll, first, inVectors)
	if width > 1 && k.Indexer.Access[0] == kernel.Flat {
		b.If(b.Block(0).Eq(0).And(inVectors.Ne(count)), func() {
			k.mapVectors(b, p, k.Indexer.Scalar(), 1, inVectors.Add(b.Thread().To(index)), count)
		})
	}
}

// mapVectors starts all its loads before it waits for any.
func (k flatKernel) mapVectors(b *ptx.Builder, p *mapParams, indexer kernel.Indexer, vectors int, first, end ptx.Value) {
	cursors, valid, fragments := make([]kernel.Cursor, vectors), make([]ptx.Value, vectors), make([][]kernel.Fragment, vectors)
	for u := range vectors {
		ahead := u * threads * indexer.Width
		cursors[u], valid[u] = indexer.AtOffset(&p.Table, first, ahead), end.Sub(first).Gt(ahead)
		fragments[u] = k.Formula.Load(cursors[u], valid[u])
	}
	for u, c := range cursors {
		for out, values := range k.Formula.Run(b, c, &p.Scalars, k.Formula.Unpack(fragments[u])) {
			c.Store(out, valid[u], values...)
		}
	}
}
