package attention

import (
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ptx"
)

// segment is the consecutive tiles of one sequence and KV head that a thread block takes.
type segment struct {
	*workTile
	// The blocks of so many ranges, from firstRange on, share the head's tiles.
	firstRange, ranges ptx.Value
}

// sequenceAt finds the keys that a sequence's queries see, and returns their number of tiles, at least 1.
func (d *decoder) sequenceAt(batch ptx.Value) (t *workTile, tiles ptx.Value) {
	t = &workTile{generator: d.generator, batch: batch}
	t.findWindow()
	t.start, t.end = t.windowLow.Max(0).Min(t.columnLimit).And(-d.BlockN), t.rowLimit.Add(t.windowHigh).Min(t.columnLimit).Max(0)
	return t, t.end.Sub(t.start).Max(1).Add(d.BlockN - 1).Div(d.BlockN)
}

func warpSum(x ptx.Value) ptx.Value {
	return kernel.WarpReduce(kernel.WarpSize, func(a, b []ptx.Value) []ptx.Value { return []ptx.Value{a[0].Add(b[0])} }, x)[0]
}

// eachSequence visits the batch 32 at a time, with the padded tiles of the lane's sequence in all its KV heads.
func (d *decoder) eachSequence(visit func(tiles ptx.Value)) {
	b, count := d.b, d.b.Param(&d.dp.Batch)
	b.For(b.Int(0), count, kernel.WarpSize, func(first ptx.Value) {
		batch := first.Add(b.Lane())
		_, tiles := d.sequenceAt(batch.Min(count.Sub(1)))
		visit(batch.Lt(count).Select(tiles.Add(b.Param(&d.dp.PaddingTiles)).Mul(b.Param(&d.dp.KVHeads)), 0))
	})
}

// minRangeTiles, for each warp, is enough for a range to pay for merging its result.
const minRangeTiles = 2

func ceilDiv(a, b ptx.Value) ptx.Value { return a.Add(b).Sub(1).Div(b) }

// findRange gives the number of all tiles, how many are in a range, and the sequence in which the block's range
// starts, with the number of tiles before that sequence. With EqualLengths it also gives a head's tiles, padded.
func (d *decoder) findRange() (total, perRange, batch, before, perHead ptx.Value) {
	b, least := d.b, minRangeTiles*d.decodeKernel.Warps
	total, perRange, batch, before, perHead = b.Var(ptx.S32, 0), b.Var(ptx.S32, 0), b.Var(ptx.S32, 0), b.Var(ptx.S32, 0), b.Var(ptx.S32, 0)
	b.IfElse(b.Param(&d.dp.EqualLengths).Ne(0), func() {
		_, tiles := d.sequenceAt(b.Int(0))
		heads, ranges := b.Param(&d.dp.KVHeads).Mul(b.Param(&d.dp.Batch)), b.Param(&d.dp.RangesPerHead)
		padded := tiles.Add(b.Param(&d.dp.PaddingTiles))
		perRange.Set(ceilDiv(ranges.Ne(0).Select(tiles, padded.Mul(heads)), ranges.Ne(0).Select(ranges, b.Blocks(1))).Max(least))
		perHead.Set(ranges.Ne(0).Select(ceilDiv(tiles, perRange).Mul(perRange), padded))
		total.Set(perHead.Mul(heads))
		perSequence := perHead.Mul(b.Param(&d.dp.KVHeads))
		batch.Set(b.Block(1).Mul(perRange).Div(perSequence))
		before.Set(batch.Mul(perSequence))
	}, func() {
		d.eachSequence(func(tiles ptx.Value) { total.Set(total.Add(tiles)) })
		total.Set(warpSum(total))
		perRange.Set(ceilDiv(total, b.Blocks(1)).Max(least))
		first, running := b.Block(1).Mul(perRange), b.Var(ptx.S32, 0)
		d.eachSequence(func(tiles ptx.Value) {
			through := tiles // an inclusive scan
			for distance := 1; distance < kernel.WarpSize; distance *= 2 {
				through = through.Add(b.Lane().Ge(distance).Select(through.ShuffleFrom(b.Lane().Sub(distance).And(kernel.WarpSize-1)), 0))
			}
			isBefore := running.Add(through).Le(first)
			batch.Set(batch.Add(isBefore.To(ptx.S32)))
			before.Set(before.Add(isBefore.Select(tiles, 0)))
			running.Set(running.Add(through.ShuffleFrom(kernel.WarpSize - 1)))
		})
		batch.Set(warpSum(batch))
		before.Set(warpSum(before))
	})
	return total, perRange, batch, before, perHead
}

// eachSegment runs body for each segment of the block's range. A segment's column starts at the warp's first tile.
func (d *decoder) eachSegment(body func(*segment)) {
	b := d.b
	total, perRange, batch, before, perHead := d.findRange()
	position := b.Var(ptx.S32, b.Block(1).Mul(perRange))
	last := position.Add(perRange).Min(total)
	b.While(func() ptx.Value { return position.Lt(last) }, func() {
		t, tiles := d.sequenceAt(batch.Copy())
		padded := perHead.Ne(0).Select(perHead, tiles.Add(b.Param(&d.dp.PaddingTiles)))
		t.columnHead = position.Sub(before).Div(padded)
		headFirst := t.columnHead.MulAdd(padded, before)
		headEnd, lastTile := headFirst.Add(padded), headFirst.Add(tiles).Sub(1)
		hasTiles := position.Le(lastTile)
		t.column = b.Var(ptx.S32, position.Sub(headFirst).Add(d.warpIndex).MulAdd(d.BlockN, t.start))
		position.Set(headEnd.Min(last))
		t.end, t.packed = position.Sub(headFirst).MulAdd(d.BlockN, t.start).Min(t.end), new(packedRows)
		_, t.firstRow = d.packedRow(t.columnHead, b.Int(0))
		for half := range 2 {
			t.packed.head[half], t.packed.query[half] = d.packedRow(t.columnHead, b.LaneRow().Add(8*half))
		}
		firstRange := headFirst.Div(perRange)
		endsSequence := t.columnHead.Add(1).Eq(b.Param(&d.dp.KVHeads))
		batch.Set(batch.Add(endsSequence.To(ptx.S32)))
		before.Set(endsSequence.Select(headEnd, before))
		b.If(hasTiles, func() { body(&segment{t, firstRange, lastTile.Div(perRange).Sub(firstRange).Add(1)}) })
	})
}
