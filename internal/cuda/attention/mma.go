package attention

import (
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ptx"
)

// lockstep is the part of an engine whose warps all load, all compute, and finish each product at once.
type lockstep struct{}

func (lockstep) finish(ptx.Value) {}
func (lockstep) release(int)      {}
func (lockstep) wait(int)         {}

func (lockstep) columnSummary(which int, t *task) ptx.Address {
	return summaryAt(&t.p.Summaries, which, t.sample, t.columnHead, t.laneColumn())
}

// mmaEngine multiplies with mma.sync, while cp.async fetches the next tile of columns.
type mmaEngine struct {
	*generator
	lockstep
	resident, streamed ptx.Value
	stage              ptx.Value
}

func (e *mmaEngine) run(work func(warp ptx.Value)) {
	b := e.b
	b.Threads = e.Rows / warpRows * kernel.WarpSize
	e.resident = b.AllocShared(e.operandBytes(e.residents(), e.Rows), ptx.SharedAlignment)
	e.streamed = b.AllocShared(2*e.operandBytes(2, e.Columns), ptx.SharedAlignment)
	e.stage, b.MinBlocks = b.Var(ptx.S32, 0), 1
	b.WaitForPriorGrids()
	work(b.Warp())
}

// fetch starts copying rows of an operand, with zeros from row limit on.
func (e *mmaEngine) fetch(operand int, to ptx.Value, rows int, sample, head, first, limit ptx.Value) {
	const chunks = rowBytes / 16
	b, v := e.b, &e.p.Factors[operand]
	row, chunk, rowsAtOnce := b.Thread().Div(chunks), b.Thread().Rem(chunks), b.Threads/chunks
	dst := ptx.Shared(to.Add(ptx.Swizzle(b.Thread().Mul(16), rowBytes)))
	src := v.at(sample, head, first.Add(row)).Add(chunk.MulWide(16))
	room, depthRoom := limit.Sub(first).Sub(row), b.Param(&e.p.Depths[operand%2]).Sub(chunk.Mul(8))
	for done := 0; done < rows; done += rowsAtOnce {
		from := ptx.Global(v.step(src, 2, b.Int(done)))
		for panel := range e.panels(operand % 2) {
			b.CopyAsync(dst.Plus((panel*rows+done)*rowBytes), from.Plus(panel*rowBytes), 16, room.Gt(done).And(depthRoom.Gt(panel*panelDepth)))
		}
	}
}

func (e *mmaEngine) tile(i int, stage ptx.Value) ptx.Value {
	return e.streamed.Add(stage.Mul(e.operandBytes(2, e.Columns))).Add(e.operandBytes(i, e.Columns))
}

// fetchColumns fills the stage that is not in use.
func (e *mmaEngine) fetchColumns(t *task, column, head ptx.Value) {
	for i := range e.streams() {
		e.fetch(2+i, e.tile(i, e.stage.Xor(1)), e.Columns, t.sample, head, column, t.columnLimit)
	}
	e.b.CommitCopies()
}

func (e *mmaEngine) begin(t *task) {
	e.b.Sync() // the last task's rows have been read
	for i := range e.residents() {
		e.fetch(i, e.resident.Add(e.operandBytes(i, e.Rows)), e.Rows, t.sample, t.head, t.firstRow, t.rowLimit)
	}
	e.fetchColumns(t, t.column, t.columnHead)
}

func (e *mmaEngine) acquire(i int, t *task, _ ptx.Value) {
	if i != 0 {
		return
	}
	e.b.WaitCopies(0)
	e.b.Sync() // this step's tiles have landed, and the last step's have been read
	e.stage.Set(e.stage.Xor(1))
	e.b.If(t.isLastStep().Not(), func() {
		column, head := t.following()
		e.fetchColumns(t, column, head)
	})
}

// fragments reads 16×16 blocks of a tile as four matrices, in the order that the lanes' rows and chunks give.
type fragments struct {
	tile, offset ptx.Value
	rows         int
}

// fragmentsOf orders the matrices down and then across, or across and then down.
func (e *mmaEngine) fragmentsOf(tile ptx.Value, rows int, downFirst bool) fragments {
	lane := e.b.Lane()
	down, across := lane.Shr(3).And(1), lane.Shr(4)
	if !downFirst {
		down, across = across, down
	}
	return fragments{tile, ptx.Swizzle(down.Mul(8).Add(lane.And(7)).Mul(rowBytes).Add(across.Mul(16)), rowBytes), rows}
}

func (f fragments) load(row, depth int, transpose bool) []ptx.Value {
	return ptx.Shared(f.tile.Add(f.offset.Xor(depth%panelDepth*2))).Plus((depth/panelDepth*f.rows+row)*rowBytes).LoadMatrices(4, transpose)
}

func (e *mmaEngine) compare(i int, _ *task, scores []ptx.Value) {
	rows := e.fragmentsOf(e.resident.Add(e.operandBytes(i, e.Rows)).Add(e.warp.Mul(warpRows*rowBytes)), e.Rows, true)
	columns := e.fragmentsOf(e.tile(i, e.stage), e.Columns, false)
	for _, s := range scores {
		s.Set(0)
	}
	for d := 0; d < e.Depths[i]; d += stepDepth {
		a := rows.load(0, d, false)
		for column := 0; column < e.Columns; column += 16 {
			e.multiply(scores[column/2:], a, columns.load(column, d, false))
		}
	}
}

func (e *mmaEngine) multiply(sums, a, twoTiles []ptx.Value) {
	e.b.MMA(e.factor(), sums[:4], a, twoTiles[:2])
	e.b.MMA(e.factor(), sums[4:8], a, twoTiles[2:])
}

func (e *mmaEngine) weights(scores []ptx.Value) []ptx.Value {
	return kernel.Pack(e.Factors[0], scores...)
}

func (e *mmaEngine) combine(i int, _ *task, sums, weights []ptx.Value) {
	columns := e.fragmentsOf(e.tile(i, e.stage), e.Columns, true)
	for column := 0; column < e.Columns; column += stepDepth {
		for d := 0; d < e.Depths[i]; d += 16 {
			e.multiply(sums[d/2:], weights[column/4:][:4], columns.load(column, d, true))
		}
	}
}
