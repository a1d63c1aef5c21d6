package attention

import (
	"slices"

	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ptx"
)

// synchronous is the common part of the mainloops with no warp specialisation and no asynchronous GEMMs.
type synchronous struct{}

func (synchronous) releaseResident(ptx.Value) {}
func (synchronous) releaseStreamed(int)       {}
func (synchronous) waitGEMMs(int)             {}

func (synchronous) columnStat(which int, t *workTile) ptx.Address {
	return statAt(&t.p.QueryStats, which, t.batch, t.columnHead, t.laneColumn())
}

// mmaMainloop multiplies with mma.sync, while cp.async loads the next streamed tiles into a double buffer.
type mmaMainloop struct {
	*generator
	synchronous
	resident, streamed ptx.Value
	stage              ptx.Value
	// prefetched holds, with Prefetch, the thread's vectors of each streamed operand's next tile.
	prefetched [2][]ptx.Value
	// next has the firstVector of each streamed operand's next tile. Advancing it spares 64-bit multiplications.
	next [2]ptx.Value
	// nextStats points, with StagedStats, to the thread's vector of the next tile's statistics.
	nextStats ptx.Value
	// pending starts the next tiles' copies, among the first MMAs, which hide their address arithmetic.
	pending func()
	// held has the fragments of the resident operands that are InRegisters.
	held [2][][]ptx.Value
}

func (m *mmaMainloop) run(consume func(warp ptx.Value)) {
	b := m.b
	b.Threads = m.mmaWarps() * kernel.WarpSize
	m.resident = b.AllocShared(m.mmaSharedBytes(), ptx.SharedAlignment)
	m.streamed = m.resident.Add(m.mmaTileBytes() - m.mmaStages()*m.operandBytes(2, m.BlockN))
	m.stage, m.next, b.MinBlocks = b.Var(ptx.S32, 0), [2]ptx.Value(b.Vars(2, ptx.U64, 0)), 1
	m.nextStats = b.Var(ptx.U64, 0)
	for i := 0; m.Prefetch && i < m.streams(); i++ {
		m.prefetched[i] = b.Vars(m.panels(i)*m.BlockN*rowBytes/4/b.Threads, ptx.U32, 0)
	}
	b.WaitForPriorGrids()
	consume(b.Warp())
	b.WaitCopies(0)
}

// rowChunks is the number of threads that copy a row of a panel.
const rowChunks = rowBytes / 16

// firstVector is the address of the thread's first vector of the tile that begins at a row.
func (m *mmaMainloop) firstVector(operand int, t *workTile, head, first ptx.Value) ptx.Value {
	return m.p.Operands[operand].at(t.batch, head, first.Add(m.b.Thread().Div(rowChunks))).Add(m.b.Thread().Rem(rowChunks).MulWide(16))
}

// copyTile starts copying rows of an operand to a swizzled tile, with zeros from row limit on. src is their firstVector.
func (m *mmaMainloop) copyTile(operand int, to, src ptx.Value, rows int, t *workTile, head, first, limit ptx.Value) {
	b, v := m.b, &m.p.Operands[operand]
	row, chunk, rowsAtOnce := b.Thread().Div(rowChunks), b.Thread().Rem(rowChunks), b.Threads/rowChunks
	dst := ptx.Shared(to.Add(ptx.Swizzle(b.Thread().Mul(16), rowBytes)))
	room, dimRoom := limit.Sub(first).Sub(row), b.Param(&m.p.HeadDims[operand%2]).Sub(chunk.Mul(8))
	for done := 0; done < rows; done += rowsAtOnce {
		from, inRange := ptx.Global(src), b.True()
		src = v.advance(src, 2, b.Int(rowsAtOnce))
		if operand >= 2 && m.Cache.Layout != padded {
			at := t.find(operand-2, first.Add(row).Add(done))
			from, inRange = ptx.Global(v.at(at.page, head, at.row).Add(chunk.MulWide(16))), at.inRange
		}
		for panel := range m.panels(operand % 2) {
			offset, valid := (panel*rows+done)*rowBytes, room.Gt(done).And(dimRoom.Gt(panel*panelWidth)).And(inRange)
			if m.Prefetch && operand >= 2 {
				assign(m.prefetched[operand-2][offset/4/b.Threads:][:4], from.Plus(panel*rowBytes).LoadOr(ptx.U32, 4, valid, 0))
			} else {
				b.CopyAsync(dst.Plus(offset), from.Plus(panel*rowBytes), 16, valid)
			}
		}
	}
}

func (m *mmaMainloop) tile(i int, stage ptx.Value) ptx.Value {
	if m.OneStage {
		return m.streamed.Add(m.operandBytes(i, m.BlockN))
	}
	return m.streamed.Add(stage.Mul(m.operandBytes(2, m.BlockN))).Add(m.operandBytes(i, m.BlockN))
}

func (m *mmaMainloop) seek(t *workTile, column, head ptx.Value) {
	for i := range m.streams() {
		m.next[i].Set(m.firstVector(2+i, t, head, column))
	}
	if thread, vectors := m.b.Thread(), m.BlockN/4; m.StagedStats {
		m.nextStats.Set(t.p.QueryStats.at(t.batch, head, thread.Div(vectors), thread.Rem(vectors).MulAdd(4, column)))
	}
}

func (m *mmaMainloop) columnStat(which int, t *workTile) ptx.Address {
	if !m.StagedStats {
		return m.synchronous.columnStat(which, t)
	}
	return m.stagedStats(m.stage, m.b.LaneColumn().Mul(4)).Plus(4 * which * m.BlockN)
}

func (m *mmaMainloop) stagedStats(stage, offset ptx.Value) ptx.Address {
	return ptx.Shared(stage.MulAdd(m.stagedStatsBytes(), m.resident).Add(offset)).Plus(m.mmaTileBytes())
}

// copyNext starts copying a streamed operand's next tile to the stage that is not in use.
func (m *mmaMainloop) copyNext(i int, t *workTile, column, head, limit ptx.Value) {
	m.copyTile(2+i, m.tile(i, m.stage.Xor(1)), m.next[i], m.BlockN, t, head, column, limit)
	m.next[i].Set(m.p.Operands[2+i].advance(m.next[i], 2, m.b.Int(m.BlockN)))
}

// copyStreamed is copyNext for every streamed operand, or with OneStage for K.
func (m *mmaMainloop) copyStreamed(t *workTile, column, head, limit ptx.Value) {
	for i := range min(m.streams(), m.mmaStages()) {
		m.copyNext(i, t, column, head, limit)
	}
	if m.StagedStats {
		offset := m.b.Thread().Mul(16)
		to, wanted := m.stagedStats(m.stage.Xor(1), offset), column.Lt(limit)
		m.b.When(offset.Lt(m.stagedStatsBytes()), func() { m.b.CopyAsync(to, ptx.Global(m.nextStats), 16, wanted) })
		m.nextStats.Set(m.nextStats.Add(4 * m.BlockN))
	}
	m.b.CommitCopies()
}

// storePrefetched completes copyStreamed, if that left the tiles in registers.
func (m *mmaMainloop) storePrefetched() {
	for i, words := range m.prefetched {
		for at := 0; at < len(words); at += 4 {
			own := m.tile(i, m.stage.Xor(1)).Add(ptx.Swizzle(m.b.Thread().Mul(16), rowBytes))
			ptx.Shared(own).Plus(4 * at * m.b.Threads).Store(words[at : at+4]...)
		}
	}
}

func (m *mmaMainloop) waitResident(t *workTile) {
	m.b.WaitCopies(0)
	m.b.Sync() // the previous work tile's resident operands have been read
	for i := range m.residents() {
		m.copyTile(i, m.resident.Add(m.operandBytes(i, m.BlockM)), m.firstVector(i, t, t.head, t.firstRow), m.BlockM, t, t.head, t.firstRow, t.rowLimit)
	}
	m.seek(t, t.column, t.columnHead)
	if !m.Overlaid {
		m.copyStreamed(t, t.column, t.columnHead, t.columnLimit)
	}
	if m.InRegisters == 0 {
		return
	}
	m.b.CommitCopies()
	m.b.WaitCopies(0)
	m.b.Sync() // the resident operands have arrived
	for i := range m.InRegisters {
		m.held[i] = nil
		for d := 0; d < m.HeadDims[i]; d += mmaK {
			m.held[i] = append(m.held[i], m.residentFragments(i, d))
		}
	}
	if m.Overlaid {
		m.b.Sync() // every warp has read them
		m.copyStreamed(t, t.column, t.columnHead, t.columnLimit)
	}
}

// residentFragments loads 16 dimensions of the warp's rows of a resident operand: four registers for each tile of rows.
func (m *mmaMainloop) residentFragments(i, dim int) (words []ptx.Value) {
	rows := m.fragmentsOf(m.resident.Add(m.operandBytes(i, m.BlockM)).Add(m.warp.Mul(m.rowTiles()*warpRows*rowBytes)), m.BlockM, true)
	for tile := range m.rowTiles() {
		words = append(words, rows.load(tile*warpRows, dim, false)...)
	}
	return words
}

func (m *mmaMainloop) waitStreamed(i int, t *workTile, _ ptx.Value) {
	if i != 0 && !m.OneStage {
		return
	}
	m.storePrefetched()
	m.b.WaitCopies(0)
	m.b.Sync() // the tiles that are wanted have arrived, and the others have been read
	if i == 0 && m.OneStage {
		m.copyNext(1, t, t.column, t.columnHead, t.columnLimit)
		m.b.CommitCopies()
		return
	}
	m.stage.Set(m.stage.Xor(1))
	column, head := t.next()
	if m.Pass == dKdVPass {
		m.b.If(head.Ne(t.columnHead), func() { m.seek(t, column, head) })
	}
	if m.b.Arch.Has(ptx.AsyncCopy) && !m.OneStage && m.Cache.Layout == padded { // with no branch, so the last iteration copies zeros
		m.pending = func() { m.copyStreamed(t, column, head, t.isLastIteration().Select(m.b.Int(0), t.columnLimit)) }
		return
	}
	m.b.If(t.isLastIteration().Not(), func() { m.copyStreamed(t, column, head, t.columnLimit) })
}

// fragments loads 16×16 blocks of a swizzled tile by ldmatrix.x4.
type fragments struct {
	tile, offset ptx.Value
	rows         int
}

// fragmentsOf orders a block's four 8×8 matrices down and then across, or across and then down.
func (m *mmaMainloop) fragmentsOf(tile ptx.Value, rows int, downFirst bool) fragments {
	lane := m.b.Lane()
	down, across := lane.Shr(3).And(1), lane.Shr(4)
	if !downFirst {
		down, across = across, down
	}
	return fragments{tile, ptx.Swizzle(down.Mul(8).Add(lane.And(7)).Mul(rowBytes).Add(across.Mul(16)), rowBytes), rows}
}

func (f fragments) load(row, dim int, transpose bool) []ptx.Value {
	return ptx.Shared(f.tile.Add(f.offset.Xor(dim%panelWidth*2))).Plus((dim/panelWidth*f.rows+row)*rowBytes).LoadMatrices(4, transpose)
}

func (m *mmaMainloop) gemmQK(i int, _ *workTile, scores ptx.Accumulator) { m.gemmQKTiles(i, scores) }

// gemmQKTiles is gemmQK for each of the warp's tiles of rows.
func (m *mmaMainloop) gemmQKTiles(i int, scores ...ptx.Accumulator) {
	columns := m.fragmentsOf(m.tile(i, m.stage), m.BlockN, false)
	for _, s := range slices.Concat(scores...) {
		s.Set(0)
	}
	for d := 0; d < m.HeadDims[i]; d += mmaK {
		var a []ptx.Value
		if i < m.InRegisters {
			a = m.held[i][d/mmaK]
		} else {
			a = m.residentFragments(i, d)
		}
		for column := 0; column < m.BlockN; column += 16 {
			twoTiles := columns.load(column, d, false)
			for tile, s := range scores {
				mma16x16(m.operandType(), s.Columns(column, 16), a[4*tile:][:4], twoTiles)
			}
		}
		if m.pending != nil && d == mmaK {
			m.pending()
			m.pending = nil
		}
	}
}

// mma16x16 is two MMAs side by side.
func mma16x16(t ptx.OperandType, acc ptx.Accumulator, a, twoTiles []ptx.Value) {
	acc[0].Builder().MMA(t, acc.Columns(0, 8), a, twoTiles[:2])
	acc[0].Builder().MMA(t, acc.Columns(8, 8), a, twoTiles[2:])
}

func (m *mmaMainloop) gemmPV(i int, _ *workTile, acc ptx.Accumulator, a []ptx.Value) {
	m.gemmPVTiles(i, []ptx.Accumulator{acc}, [][]ptx.Value{a})
}

// gemmPVTiles is gemmPV for each of the warp's tiles of rows.
func (m *mmaMainloop) gemmPVTiles(i int, acc []ptx.Accumulator, a [][]ptx.Value) {
	columns := m.fragmentsOf(m.tile(i, m.stage), m.BlockN, true)
	for column := 0; column < m.BlockN; column += mmaK {
		for d := 0; d < m.HeadDims[i]; d += 16 {
			twoTiles := columns.load(column, d, true)
			for tile, o := range acc {
				mma16x16(m.operandType(), o.Columns(d, 16), a[tile][column/4:][:4], twoTiles)
			}
		}
	}
}
