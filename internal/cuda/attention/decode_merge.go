package attention

import (
	"math"

	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ptx"
)

// A partial result, of a warp or of a thread block, has for each of the tile's rows Σ exp(S − max)·V,
// and then max and Σ exp(S − max). A block whose head has further ranges leaves its result in the workspace,
// and the last of them to arrive merges them all, in the order of the ranges.

// partialPitch is the bytes of a row. The padding spreads the rows over the banks.
func (c config) partialPitch() int { return 4 * (c.HeadDims[1] + 8) }
func (c config) partialBytes() int { return warpRows * c.partialPitch() }

// partial is four columns of a row of a partial result.
type partial struct {
	rowMax, sum ptx.Value
	o           []ptx.Value
}

// storeWarpResult overwrites the warp's pipeline, all of whose copies have arrived and been read.
func (d *decoder) storeWarpResult(s *softmax, acc ptx.Accumulator) {
	b := d.b
	for half := range 2 {
		rowMax := s.quadMax(s.rowMax[half])
		factor := rowMax.Ne(s.negInf()).Select(s.expDiff(s.staleMax[half], rowMax), 1)
		row := d.pipeline.Add(b.LaneRow().Add(8 * half).Mul(d.partialPitch()))
		var values []ptx.Value
		for _, x := range acc.Row(half) {
			values = append(values, x.Mul(factor))
		}
		for i := 0; i < len(values); i += 4 {
			x := values[i:]
			if d.OperandTypes[3].Size() == 1 { // see cacheBlocks
				ptx.Shared(row.Add(d.quadLane().Mul(16))).Plus(16*i).Store(x[0], x[2], x[1], x[3])
				continue
			}
			at := ptx.Shared(row.Add(d.quadLane().Mul(8))).Plus(16 * i)
			at.Store(x[:2]...)
			at.Plus(32).Store(x[2:4]...)
		}
		sum := kernel.WarpReduce(4, kernel.Elementwise(expr.Add), s.rowSum[half])[0]
		statistics := []ptx.Value{rowMax.Mul(s.remainingScale()), sum.Mul(factor)}
		b.When(d.quadLane().Eq(0), func() { ptx.Shared(row).Plus(4 * d.HeadDims[1]).Store(statistics...) })
	}
}

// merge is the online softmax's combination of partial results.
func (d *decoder) merge(parts ...partial) partial {
	total := partial{rowMax: parts[0].rowMax, sum: d.float(0), o: []ptx.Value{d.float(0), d.float(0), d.float(0), d.float(0)}}
	for _, p := range parts[1:] {
		total.rowMax = total.rowMax.Max(p.rowMax)
	}
	offset := total.rowMax.Ne(d.negInf()).Select(total.rowMax, 0)
	for _, p := range parts {
		weight := d.exp2(p.rowMax.Sub(offset).Mul(math.Log2E))
		total.sum = p.sum.MulAdd(weight, total.sum)
		for i, x := range p.o {
			total.o[i] = x.MulAdd(weight, total.o[i])
		}
	}
	return total
}

// eachVector shares out the tile's rows that have a query, four columns at a time.
func (d *decoder) eachVector(visit func(row, column ptx.Value)) {
	b, vectors := d.b, d.HeadDims[1]/4
	rows := b.Param(&d.p.Rows.Max).Mul(b.Param(&d.p.Group.N)).Sub(b.Block(0).Mul(warpRows)).Min(warpRows)
	b.For(b.Thread(), rows.Mul(vectors), b.Threads, func(i ptx.Value) { visit(i.Div(vectors), i.Rem(vectors).Mul(4)) })
}

func (d *decoder) loadPartial(statistics, vector ptx.Address, exists ptx.Value) partial {
	pair := statistics.Plus(4*d.HeadDims[1]).LoadOr(ptx.F32, 2, exists, 0)
	return partial{exists.Select(pair[0], d.negInf()), pair[1], vector.LoadOr(ptx.F32, 4, exists, 0)}
}

// partialRow is the address in the workspace of a row of one range's result. A range has two
// places: one for its first head if that began earlier, and then one for its last if that goes on.
func (d *decoder) partialRow(ofRange, isFirst, row ptx.Value) ptx.Value {
	place := d.b.Block(0).MulAdd(d.b.Blocks(1), ofRange).MulAdd(2, isFirst.To(ptx.S32))
	return d.b.Param(&d.dp.Partials).Add(place.MulAdd(warpRows, row).MulWide(d.partialPitch()))
}

// mergeResults merges the warps' results, and the ranges' if the block is the last of them.
func (d *decoder) mergeResults(seg *segment) {
	b, isWhole := d.b, seg.ranges.Eq(1)
	d.eachVector(func(row, column ptx.Value) {
		first := d.pipelines.Add(row.Mul(d.partialPitch()))
		var parts []partial
		for warp := range d.decodeKernel.Warps {
			offset := warp * d.decodeKernel.pipelineBytes()
			parts = append(parts, d.loadPartial(ptx.Shared(first).Plus(offset), ptx.Shared(first.Add(column.Mul(4))).Plus(offset), b.True()))
		}
		total := d.merge(parts...)
		b.IfElse(isWhole, func() { d.finish(seg, row, column, total) }, func() {
			to := d.partialRow(b.Block(1), b.Block(1).Eq(seg.firstRange), row)
			ptx.Global(to.Add(column.MulWide(4))).Store(total.o...)
			b.When(column.Eq(0), func() { ptx.Global(to).Plus(4*d.HeadDims[1]).Store(total.rowMax, total.sum) })
		})
	})
	b.If(isWhole.Not(), func() {
		b.If(d.arrive(seg), func() {
			d.eachVector(func(row, column ptx.Value) { d.finish(seg, row, column, d.mergeRanges(seg, row, column)) })
		})
	})
}

// So many ranges' results are loaded together, after the first's: the fewer if that is all of them.
const fewMerged, mergedAtOnce = 3, 15

func (d *decoder) mergeRanges(seg *segment, row, column ptx.Value) partial {
	b, step := d.b, 2*d.partialBytes()
	load := func(from ptx.Value, offset int, exists ptx.Value) partial {
		return d.loadPartial(ptx.Global(from).Plus(offset).Coherent(), ptx.Global(from.Add(column.MulWide(4))).Plus(offset).Coherent(), exists)
	}
	from, left := b.Var(ptx.U64, d.partialRow(seg.firstRange, b.True(), row)), b.Var(ptx.S32, seg.ranges.Sub(1))
	first := load(from, 0, b.True())
	total := partial{b.Var(ptx.F32, first.rowMax), b.Var(ptx.F32, first.sum), b.Vars(4, ptx.F32, 0)}
	assign(total.o, first.o)
	mergeNext := func(count int) ptx.Value {
		parts := []partial{total}
		for i := range count {
			parts = append(parts, load(from, d.partialBytes()+i*step, left.Gt(i)))
		}
		merged := d.merge(parts...)
		assign(append([]ptx.Value{total.rowMax, total.sum}, total.o...), append([]ptx.Value{merged.rowMax, merged.sum}, merged.o...))
		from.Set(from.Add(count * step))
		left.Set(left.Sub(count))
		return left.Gt(0)
	}
	b.IfElse(left.Le(fewMerged), func() { mergeNext(fewMerged) }, func() { b.DoWhile(func() ptx.Value { return mergeNext(mergedAtOnce) }) })
	return total
}

// finish adds the row's attention sink, and stores O and the statistics.
func (d *decoder) finish(seg *segment, row, column ptx.Value, total partial) {
	b := d.b
	head, query := d.packedRow(seg.columnHead, row)
	exists := query.Lt(seg.rowLimit)
	if d.Sinks != 0 {
		sink := kernel.Load(ptx.Global(d.p.Sinks.at(seg.batch, head, query)), d.Sinks, 1, ptx.F32, exists)[0]
		total = d.merge(total, partial{rowMax: sink, sum: d.float(1)})
	}
	exists = exists.And(total.sum.Ne(0))
	inverse := exists.Select(kernel.Reciprocal(total.sum), 0)
	scale, first := d.p.Descales.times(inverse, descaleV), d.p.Outputs[1].at(seg.batch, head, query, column)
	width := 1
	if d.Outputs[1].Vector {
		width = len(total.o)
	}
	for i := 0; i < len(total.o); i += width {
		var values []ptx.Value
		for _, x := range total.o[i:][:width] {
			values = append(values, exists.Select(x.Mul(scale), 0))
		}
		to, words := ptx.Global(d.p.Outputs[1].advance(first, 3, b.Int(i))), kernel.Pack(d.Outputs[1].Type, values...)
		b.When(column.Add(i).Lt(b.Param(&d.p.HeadDims[1])), func() { kernel.StoreWords(to, width*d.Outputs[1].Type.Size(), words...) })
	}
	views := &d.p.Statistics
	b.If(views[statLSE].present(b).Or(views[statMax].present(b)).Or(views[statInverseSum].present(b)), func() {
		rowMax := exists.Select(total.rowMax, d.negInf())
		statistics := [statisticCount]ptx.Value{statLSE: exists.Select(rowMax.Add(kernel.Apply(expr.Log, total.sum)), rowMax), statMax: rowMax, statInverseSum: inverse}
		storeStatistics(views, statistics, column.Eq(0), seg.batch, head, query)
	})
}

// A workspace starts with any bits, and zeroing the counters would take a launch. So a counter in use
// is counterTag plus its count, and any other value stands for 0. The last arrival removes the tag.
// Read as f16, f32 or f64, it is a NaN with a payload that no arithmetic produces.
const (
	counterTag = uint64(0x7ff5_7dc9_7fa3_7c00)
	maxRanges  = 1<<10 - 1
)

func (d *decoder) counter(seg *segment) ptx.Address {
	return ptx.Global(d.b.Param(&d.dp.Counters).Add(d.b.Block(0).MulAdd(d.b.Blocks(1), seg.firstRange).MulWide(8)))
}

// loadCounter gives thread 0 the counter, if the segment needs one. Elsewhere it gives the tag.
func (d *decoder) loadCounter(seg *segment) ptx.Value {
	b := d.b
	counter, at := b.Var(ptx.U64, counterTag), d.counter(seg)
	b.When(b.Thread().Eq(0).And(seg.ranges.Gt(1)), func() { b.Emit("ld.relaxed.gpu.global.u64", counter, at) })
	return counter
}

// initCounter tags a counter that was loaded without the tag. If the exchange fails, another block has just done so.
func (d *decoder) initCounter(seg *segment, old ptx.Value) {
	d.b.If(old.Xor(counterTag).Gt(maxRanges), func() {
		d.b.Op("atom.relaxed.gpu.global.cas.b64", ptx.U64, d.counter(seg), old, d.b.Const(ptx.U64, counterTag))
	})
}

// arrive counts the block's result, and reports to all its threads whether that was the last.
func (d *decoder) arrive(seg *segment) ptx.Value {
	b := d.b
	b.Sync() // the block's result is stored before its arrival
	b.If(b.Thread().Eq(0), func() {
		count, _ := b.Op("atom.acq_rel.gpu.global.add.u64", ptx.U64, d.counter(seg), b.Const(ptx.U64, 1)).Halves()
		isLast := count.And(maxRanges).As(ptx.S32).Add(1).Eq(seg.ranges)
		b.When(isLast, func() { d.counter(seg).Store(b.Const(ptx.U64, 0)) })
		ptx.Shared(d.isLast).Store(isLast.To(ptx.S32))
	})
	b.Sync() // the flag is stored, and the other blocks' results are visible
	return ptx.Shared(d.isLast).Load(ptx.S32).Ne(0)
}
