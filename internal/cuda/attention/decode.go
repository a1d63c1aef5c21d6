package attention

import (
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// decodeKernel is the forward pass for few queries, where reading the KV cache takes all the time.
//
// The queries of a GQA group's heads are packed as the 16 rows of one MMA tile; the grid's x has further
// such row tiles. The keys of all sequences and KV heads are cut into tiles of BlockN, and the grid's y
// divides those evenly (stream-K), by the lengths of the run. Within a thread block, each warp takes
// every Warps-th tile through a cp.async pipeline and an online softmax of its own, so that the
// mainloop has no block barrier. The warps' results are then merged, and then the blocks'.
type decodeKernel struct {
	config
	Warps, Blocks int // of a block, and on an SM
}

type decodeParams struct {
	params
	Partials, Counters gpu.Pointer // in the workspace, by row tile and range
	Batch, KVHeads     int32
	// EqualLengths is 1 if all sequences have the same number of tiles. Then if RangesPerHead
	// is not 0, each KV head has up to so many ranges, and no range has tiles of two.
	EqualLengths, RangesPerHead int32
	// PaddingTiles take as long as a segment's prologue and epilogue. Stream-K counts them
	// after each head's own, or a block with many short sequences would finish last.
	PaddingTiles int32
}

func (decodeKernel) Name() string { return "attention_decode" }

// decoder holds the state of a decodeKernel's generation.
type decoder struct {
	*mmaMainloop
	decodeKernel decodeKernel
	dp           *decodeParams
	// In shared memory: the packed queries, the warps' pipelines, the warp's own, and the last arrival's flag.
	queries, pipelines, pipeline, isLast ptx.Value
	warpIndex                            ptx.Value
}

// cachePanels is the number of 128-byte panels in a row of K or V.
func (c config) cachePanels(i int) int {
	return kernel.CeilDiv(c.HeadDims[i]*c.OperandTypes[2+i].Size(), rowBytes)
}

// A stage has the tiles of K and V. The scales of all stages come after the last.
func (k decodeKernel) tileOffset(i int) int { return i * k.cachePanels(0) * k.BlockN * rowBytes }
func (k decodeKernel) stageBytes() int {
	return (k.cachePanels(0) + k.cachePanels(1)) * k.BlockN * rowBytes
}

// pipelineBytes is a warp's shared memory, which later holds its partial result.
func (k decodeKernel) pipelineBytes() int {
	scales := 0
	if k.Cache.Scales != [2]bool{} {
		scales = 2 * k.BlockN * 4
	}
	return roundUp(max(k.Stages*(k.stageBytes()+scales), k.partialBytes()), rowBytes)
}

func (k decodeKernel) queryPartBytes() int { return k.panels(0) * warpRows * rowBytes }

func (k decodeKernel) sharedBytes() int {
	return k.operandParts()*k.queryPartBytes() + k.Warps*k.pipelineBytes() + 4
}

func (k decodeKernel) Generate(b *ptx.Builder, p *decodeParams) {
	b.Threads, b.MinBlocks = k.Warps*kernel.WarpSize, k.Blocks
	g := &generator{config: k.config, b: b, p: &p.params, compute: ptx.F32, warp: b.Int(0)}
	d := &decoder{mmaMainloop: &mmaMainloop{generator: g}, decodeKernel: k, dp: p, warpIndex: b.Warp()}
	g.mainloop = d.mmaMainloop
	d.queries = b.AllocShared(k.operandParts()*k.queryPartBytes(), rowBytes)
	d.pipelines, d.isLast = b.AllocShared(k.Warps*k.pipelineBytes(), rowBytes), b.AllocShared(4, 4)
	d.pipeline = d.pipelines.Add(d.warpIndex.Mul(k.pipelineBytes()))
	// Without lengths to read, a block finds its first segment while the previous kernel ends.
	b.If(p.Rows.Lengths.present(b).Or(p.Columns.Lengths.present(b)), b.WaitForPriorGridsOnly)
	d.eachSegment(func(seg *segment) {
		b.WaitForPriorGrids()
		step := k.Warps * k.BlockN
		var first []tileLookUps
		for stage := range k.Stages {
			first = append(first, d.lookUpTile(seg, seg.column.Add(stage*step)))
		}
		// One stage of copies hides the latency of these loads. More would delay them.
		queries, counter := d.loadQueries(seg), d.loadCounter(seg)
		d.copyStage(seg, b.Int(0), first[0])
		s, acc := seg.newSoftmax(g.newSoftmaxScale()), b.NewAccumulator(ptx.F32, k.HeadDims[1])
		d.stageQueries(queries)
		d.initCounter(seg, counter)
		b.Sync() // the queries are staged
		for stage := 1; stage < k.Stages; stage++ {
			d.copyStage(seg, b.Int(stage), first[stage])
		}
		stage := b.Var(ptx.S32, 0)
		b.While(func() ptx.Value { return seg.column.Lt(seg.end) }, func() {
			next := d.lookUpTile(seg, seg.column.Add(k.Stages*step))
			b.WaitCopies(k.Stages - 1)
			b.SyncWarp() // every lane's copies to the stage have arrived
			d.attend(s, acc, stage)
			b.SyncWarp() // the stage has been read
			d.copyStage(seg, stage, next)
			stage.Set(stage.Lt(k.Stages-1).Select(stage.Add(1), 0))
			seg.column.Set(seg.column.Add(step))
		})
		d.storeWarpResult(s, acc)
		b.Sync() // the warps' results are stored
		d.mergeResults(seg)
		b.Sync() // and read, before the next segment's copies overwrite them
	})
}

// packedRow gives the head and the query of a row of the block's tile.
func (d *decoder) packedRow(kvHead, row ptx.Value) (head, query ptx.Value) {
	query, inGroup := d.p.Group.DivMod(d.b.Block(0).Mul(warpRows).Add(row))
	return kvHead.MulAdd(d.b.Param(&d.p.Group.N), inGroup), query
}

// loadQueries gives the bits of the thread's elements of one row of Q, in pairs. Against
// an 8-bit K, each 16 elements are ordered as widenBytes leaves them: the even ones first.
func (d *decoder) loadQueries(seg *segment) (elements []ptx.Value) {
	b, v, perRow := d.b, &d.p.Operands[0], d.b.Threads/warpRows
	row, word := b.Thread().Div(perRow), b.Thread().Rem(perRow)
	head, query := d.packedRow(seg.columnHead, row)
	first, apart := word.Mul(2), 1
	if d.OperandTypes[2].Size() == 1 {
		first, apart = word.Shr(3).Mul(16).Add(word.And(3).Mul(4)).Add(word.Shr(2).And(1)), 2
	}
	from, room := v.at(seg.batch, head, query, first), query.Lt(seg.rowLimit).Select(b.Param(&d.p.HeadDims[0]).Sub(first), 0)
	for dim := 0; dim < d.HeadDims[0]; dim += 2 * perRow {
		for _, at := range []int{dim, dim + apart} {
			elements = append(elements, kernel.LoadWords(ptx.Global(v.advance(from, 3, b.Int(at))), d.OperandTypes[0].Size(), room.Gt(at))...)
		}
	}
	return elements
}

// stageQueries stores them in shared memory, as an A operand.
func (d *decoder) stageQueries(elements []ptx.Value) {
	perRow := d.b.Threads / warpRows
	to := ptx.Swizzle(d.b.Thread().Div(perRow).MulAdd(rowBytes, d.b.Thread().Rem(perRow).Mul(4)), rowBytes)
	var values []ptx.Value
	for _, bits := range elements {
		values = append(values, kernel.UnpackFirst(d.OperandTypes[0], 1, ptx.F32, bits)...)
	}
	for part, words := range d.split(0, values) {
		for i, w := range words {
			bytes := 4 * i * perRow
			ptx.Shared(d.queries.Add(to.Xor(bytes % rowBytes))).Plus(part*d.decodeKernel.queryPartBytes() + bytes/rowBytes*warpRows*rowBytes).Store(w)
		}
	}
}

// copyRows is how many rows one cp.async of a warp covers, 128 bytes of each.
const copyRows = kernel.WarpSize * 16 / rowBytes

// tileLookUps holds the lookUps of a lane's copies of one tile, which are loaded a mainloop iteration before their use.
type tileLookUps struct {
	column ptx.Value
	// keys has the first of each run of PageRows keys, or the lane's own if a page has fewer than copyRows.
	keys            []ptx.Value
	entries         [2][]ptx.Value
	scaleKeyEntries [2]ptx.Value
}

func (d *decoder) lookUpTile(seg *segment, column ptx.Value) (l tileLookUps) {
	l.column = column
	for row := 0; row < d.BlockN; row += max(d.Cache.PageRows, copyRows) {
		key := column.Add(row)
		if d.Cache.PageRows < copyRows {
			key = key.Add(d.b.Lane().Shr(3))
		}
		l.keys, l.entries[0] = append(l.keys, key), append(l.entries[0], seg.lookUp(0, key))
		if d.Cache.OwnValueList {
			l.entries[1] = append(l.entries[1], seg.lookUp(1, key))
		} else {
			l.entries[1] = l.entries[0]
		}
	}
	for i, scaled := range d.Cache.Scales {
		if l.scaleKeyEntries[i] = l.entries[i][0]; scaled && d.Cache.PageRows < d.BlockN {
			l.scaleKeyEntries[i] = seg.lookUp(i, column.Add(d.b.Lane()))
		}
	}
	return l
}

func (d *decoder) cacheTile(i int, stage ptx.Value) ptx.Value {
	return d.pipeline.Add(stage.Mul(d.decodeKernel.stageBytes())).Add(d.decodeKernel.tileOffset(i))
}

func (d *decoder) scalesTile(i int, stage ptx.Value) ptx.Value {
	return d.pipeline.Add(stage.Mul(2 * d.BlockN * 4)).Add(d.Stages*d.decodeKernel.stageBytes() + i*d.BlockN*4)
}

// copyStage starts copying a tile of K and V, if it is one of the segment's. Rows past its end or out of range are zeros.
func (d *decoder) copyStage(seg *segment, stage ptx.Value, l tileLookUps) {
	b := d.b
	b.If(l.column.Lt(seg.end), func() {
		for i := range l.entries {
			if d.Cache.Layout == openRagged {
				aligned := d.p.Operands[2+i].at(l.entries[i][0]).And(ir.VectorBytes - 1).Eq(0)
				b.IfElse(aligned, func() { d.copyVectors(i, seg, stage, l) }, func() { d.copyElements(i, seg, stage, l) })
			} else {
				d.copyVectors(i, seg, stage, l)
			}
			if key := l.column.Add(b.Lane()); d.Cache.Scales[i] {
				at := seg.locate(i, key, l.scaleKeyEntries[i])
				from, to := ptx.Global(d.p.Cache.Scales[i].at(at.page, seg.columnHead, at.row)), ptx.Shared(d.scalesTile(i, stage).Add(b.Lane().Mul(4)))
				b.When(b.Lane().Lt(d.BlockN), func() { b.CopyAsync(to, from, 4, at.inRange.And(key.Lt(seg.end))) })
			}
		}
	})
	b.CommitCopies()
}

func (d *decoder) copyVectors(i int, seg *segment, stage ptx.Value, l tileLookUps) {
	b, v, run := d.b, &d.p.Operands[2+i], d.BlockN/len(l.keys)
	laneRow, laneBytes := b.Lane().Shr(3), b.Lane().And(7).Mul(16)
	room, bytesRoom := seg.end.Sub(l.column).Sub(laneRow), b.Param(&d.p.HeadDims[i]).Mul(d.OperandTypes[2+i].Size()).Sub(laneBytes)
	tile, offset := d.cacheTile(i, stage), ptx.Swizzle(b.Lane().Mul(16), rowBytes)
	for j, key := range l.keys {
		at := seg.locate(i, key, l.entries[i][j])
		if d.Cache.PageRows >= copyRows {
			at.row = at.row.Add(laneRow)
		}
		from := v.at(at.page, seg.columnHead, at.row).Add(laneBytes.To(ptx.U64))
		for row := j * run; row < (j+1)*run; row += copyRows {
			to := ptx.Shared(tile.Add(offset.Xor(row % 8 * 16))).Plus(row * rowBytes)
			for panel := range d.cachePanels(i) {
				valid := at.inRange.And(room.Gt(row)).And(bytesRoom.Gt(panel * rowBytes))
				b.CopyAsync(to.Plus(panel*d.BlockN*rowBytes), ptx.Global(from).Plus(panel*rowBytes), 16, valid)
			}
			from = v.advance(from, 2, b.Int(copyRows))
		}
	}
}

// copyElements is for a sequence of an open cache whose start is not aligned.
func (d *decoder) copyElements(i int, seg *segment, stage ptx.Value, l tileLookUps) {
	b, size := d.b, d.OperandTypes[2+i].Size()
	b.For(b.Lane(), d.BlockN*d.HeadDims[i], kernel.WarpSize, func(index ptx.Value) {
		row, dim := index.Rem(d.BlockN), index.Div(d.BlockN)
		valid, bytes := l.column.Add(row).Lt(seg.end).And(dim.Lt(b.Param(&d.p.HeadDims[i]))), dim.Mul(size)
		element := kernel.LoadWords(ptx.Global(d.p.Operands[2+i].at(l.entries[i][0], seg.columnHead, l.column.Add(row), dim)), size, valid)
		offset := bytes.Div(rowBytes).MulAdd(d.BlockN, row).MulAdd(rowBytes, bytes.Rem(rowBytes))
		kernel.StoreWords(ptx.Shared(d.cacheTile(i, stage).Add(ptx.Swizzle(offset, rowBytes))), size, element...)
	})
}

// attend adds one tile of keys to the warp's softmax and output.
func (d *decoder) attend(s *softmax, acc ptx.Accumulator, stage ptx.Value) {
	scores := d.b.NewAccumulator(ptx.F32, d.BlockN)
	d.queriesTimesKeys(scores, d.cacheTile(0, stage))
	d.scaleColumns(0, scores, stage)
	s.updateMax(scores, acc)
	s.exponentiate(scores)
	d.scaleColumns(1, scores, stage)
	d.weightsTimesValues(acc, d.split(1, scores), d.cacheTile(1, stage))
}

// scaleColumns applies the scales of K to S, or those of V to P.
func (d *decoder) scaleColumns(i int, scores ptx.Accumulator, stage ptx.Value) {
	for j := 0; d.Cache.Scales[i] && j < len(scores); j += 4 {
		pair := ptx.Shared(d.scalesTile(i, stage).Add(d.b.LaneColumn().Mul(4))).Plus(4*ptx.ColumnOffset(j)).LoadVector(ptx.F32, 2)
		for n, x := range scores[j : j+4] {
			x.Set(x.Mul(pair[n%2]))
		}
	}
}
