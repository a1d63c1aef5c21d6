package gemm

import (
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/block"
	"github.com/tenslet/tenslet/internal/cpu/pack"
	"github.com/tenslet/tenslet/internal/cpu/ukernel"
	"github.com/tenslet/tenslet/internal/cpu/workers"
)

// longDots is a GEMM with a small M and N and a long K, as split-K dot products. Operands that are not K-major are packed a KC block at a time.
type longDots struct {
	Problem
	uk              *ukernel.Kernels
	groups, m, n, k int
	// K is the columns of both.
	a, b          *pack.Packer
	splitK        SplitK
	kc, kPerSplit int
	// No block crosses a multiple of segment, which is contiguous in the operands that are read in place.
	segment int

	aGroups, bGroups pack.Space
	scratch          layout
}

const (
	minLongK, maxLongDots = 1024, 64
	// A KC block of both operands takes about this much of L1.
	longDotsBytes = 24 << 10
)

func longDotsChoice(pool *workers.Pool, config string, p Problem) (backend.Choice, bool) {
	p = p.inResultOrder()
	p.K = inMemoryOrder(p.K, strideOfB)
	uk := ukernel.For(p.Op.Accumulator().Size())
	d := longDots{Problem: p, uk: uk, groups: count(p.Groups), m: count(p.M), n: count(p.N), k: count(p.K)}
	if !p.Op.Accumulator().IsFloat() || d.k < minLongK || d.m > maxGEMVM || d.n > maxLongDots {
		return backend.Choice{}, false
	}
	const minKC, taskElements = 256, 32 << 10
	a, b := p.A.source(p.M, p.K, strideOfA).Simplified(), p.B.source(p.N, p.K, strideOfB).Simplified()
	limit := max(longDotsBytes/((d.m+d.n)*uk.Size), minKC)
	if d.segment = d.k; d.inPlace(&a) && d.inPlace(&b) {
		limit = max(limit, minLongK, 4*minLongK/d.m)
	}
	for _, operand := range []*pack.Source{&a, &b} {
		if d.inPlace(operand) {
			d.segment = min(d.segment, operand.Columns.Inner().Size)
		}
	}
	d.kc = block.Balanced(d.segment, limit, 8*uk.Lanes)
	d.splitK = NewSplitK(uk, d.groups*d.m, d.n, d.k*(d.m+d.n)/taskElements/d.groups, maxSplitBytes)
	d.kPerSplit = d.splitK.Partition(d.k, d.kc)
	d.a = pack.New(uk, a, d.m, d.kc)
	d.b = pack.New(uk, b, d.n, d.kc)
	each := 1.5*DotxfCycles(uk, d.m, d.n, d.kc) + perBlock + float64((d.m+d.n)*d.kc*uk.Size)/32
	for _, operand := range []*pack.Packer{d.a, d.b} {
		if !d.inPlace(&operand.Source) {
			each += operand.Cycles * float64(operand.Rows.Count()*d.kc)
		}
	}
	cycles := Makespan(each*float64(d.kPerSplit/d.kc), d.groups*d.splitK.Count, NominalThreads)
	return backend.Choice{
		Config: config, Seconds: Seconds(cycles), Workspace: d.splitK.Bytes(),
		Build: func() (backend.Kernel, error) { return d.build(pool), nil },
	}, true
}

func (d *longDots) inPlace(p *pack.Source) bool {
	const minSegment = 512
	inner := p.Columns.Inner()
	return p.Bounds == nil && len(p.Rows) == 1 && inner.Stride == 1 && inner.Size >= minSegment && p.Type.Size() == d.uk.Size
}

func (d longDots) build(pool *workers.Pool) backend.Kernel {
	d.aGroups, d.bGroups = spaceOf(d.Groups, strideOfA).Coalesced(), spaceOf(d.Groups, strideOfB).Coalesced()
	l := &d.scratch
	l.aRow, l.cRow = block.OddLines(d.kc*d.uk.Size), maxLongDots*d.uk.Size
	l.a, l.b, l.c = l.bytes.Take(d.m*l.aRow), l.bytes.Take(d.n*l.aRow), l.bytes.Take(d.m*l.cRow)
	l.partial, l.temp = l.bytes.Take(d.m*l.cRow), l.bytes.Take(pack.TempBytes)
	output := NewOutput(d.uk, d.Op, d.Op.Accumulator(), resultAxes(d.Groups, d.M), resultAxes(d.N))
	return pool.Kernel(workers.For(d.groups*d.splitK.Count, d.task), d.splitK.Reduction(output))
}

// blockOf returns some columns of one group of an operand, which it packs if need be.
func (d *longDots) blockOf(p *pack.Packer, to *pack.Target, base unsafe.Pointer, offset int, ks block.Range) ukernel.Matrix {
	if d.inPlace(&p.Source) {
		return ukernel.Matrix{At: unsafe.Add(base, (p.Offset+offset+p.Columns.Offset(ks.From))*d.uk.Size), RowStride: p.Rows[0].Stride * d.uk.Size}
	}
	p.Pack(to, base, offset, block.Span(0, p.Rows.Count()), ks)
	return ukernel.Matrix{At: to.At, RowStride: to.RowBytes}
}

func (d *longDots) task(f *backend.Frame, w *workers.Worker, i int) {
	all, group := block.Unravel(i, d.k, d.kPerSplit)
	l, memory := &d.scratch, w.Scratch(int(d.scratch.bytes))
	a := pack.Target{At: unsafe.Add(memory, l.a), RowBytes: l.aRow, Temp: unsafe.Add(memory, l.temp)}
	b := pack.Target{At: unsafe.Add(memory, l.b), RowBytes: l.aRow, Temp: a.Temp}
	// Rows are added whole, with the columns past N, so that no store is masked.
	sums := ukernel.Block{
		Dst: unsafe.Add(memory, l.c), Src: unsafe.Add(memory, l.partial), DstRow: l.cRow, SrcRow: l.cRow, Rows: d.m, Columns: d.splitK.RowBytes / d.uk.Size,
	}
	d.uk.Zero(sums.Dst, l.cRow, 2*d.m, maxLongDots)
	for ks := (block.Range{To: all.From}); ks.To < all.To; {
		ks = firstOf(block.FirstSegment(all.After(ks), d.segment), d.kc)
		d.uk.Dots(ukernel.Matrix{At: sums.Src, RowStride: l.cRow},
			d.blockOf(d.a, &a, f.Pointer(d.A.Tensor), d.aGroups.Offset(group), ks),
			d.blockOf(d.b, &b, f.Pointer(d.B.Tensor), d.bGroups.Offset(group), ks), d.m, d.n, ks.Len())
		d.uk.Accumulate(&sums)
	}
	sums.Src, sums.Dst, sums.DstRow = sums.Dst, d.splitK.At(f, all.From/d.kPerSplit, group*d.m, 0), d.splitK.RowBytes
	d.uk.Copy(&sums)
}
