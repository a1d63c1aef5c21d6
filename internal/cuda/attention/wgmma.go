package attention

import (
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// In shared memory, a tensor-core operand is panels of 64 elements of the head dimension,
// each a ptx.Tile with the 128-byte swizzle and a row for each query or key.
const (
	panelWidth  = 64
	rowBytes    = 128
	mmaK        = 16 // the K of one MMA
	swizzleRows = 8  // after which the swizzle repeats
	maxStages   = 4
	// barrierBytes is enough for the barriers.
	barrierBytes = 256
)

func (c config) panels(i int) int {
	if c.isFP8() {
		return 1
	}
	return kernel.CeilDiv(c.HeadDims[i], panelWidth) * c.parts()
}

// streamedRows is the rows of a streamed tile. With FP8 GEMMs, V is transposed.
func (c config) streamedRows(i int) int {
	if c.isFP8() && i == 1 {
		return c.HeadDims[1]
	}
	return c.BlockN
}

// operandBytes is the size of so many rows of the first few operands.
func (c config) operandBytes(operands, rows int) (bytes int) {
	for i := range operands {
		bytes += c.panels(i) * rows * rowBytes
	}
	return bytes
}

func (c config) statsTileBytes() int {
	if c.Pass == dKdVPass && c.Tier == ptx.Hopper {
		return c.usedStats() * c.BlockN * 4
	}
	return 0
}

// stages is how many pipeline stages of the streamed operands fit shared memory beside the resident ones.
func (c config) stages(sharedBytes int) int {
	room := sharedBytes - c.fusedBytes() - c.operandBytes(c.residents(), c.BlockM)
	if c.Tier == ptx.Hopper {
		room -= barrierBytes
	}
	return min(room/(c.operandBytes(2, c.BlockN)+c.statsTileBytes()), maxStages)
}

func (c config) operandType() ptx.OperandType {
	if c.OperandTypes[0] == ir.F16 {
		return ptx.F16
	}
	return ptx.BF16
}

// stagedTiles is a pipeline, its stages in shared memory, and a consumer thread's position in it.
type stagedTiles struct {
	ptx.Consumer
	pipeline  ptx.Pipeline
	tiles     ptx.Value
	tileBytes int
}

func (s *stagedTiles) tileAt(index ptx.Value) ptx.Value { return s.tiles.Add(index.Mul(s.tileBytes)) }

// wgmmaMainloop is warp-specialised: one producer thread issues the TMA loads,
// and there is a consumer warpgroup for each 64 rows.
type wgmmaMainloop struct {
	*generator
	// resident has one stage, which is full for a whole work tile. The streamed operands have
	// a pipeline each, so that K's stage can be refilled while V's is still being read.
	resident stagedTiles
	streamed [2]stagedTiles
	// stats has a tile of the queries' statistics for each stage of streamed[0], under the same barriers.
	stats ptx.Value
	// With FusedDQ, the consumers exchange dS among themselves, and stage dQ for TMA.
	dS        stagedTiles
	dQStaging ptx.Value
}

func (m *wgmmaMainloop) warpgroup() ptx.Value { return m.warp.Shr(2) }

// allocate lays out shared memory: all tiles first, so that their alignment wastes none, and then the barriers.
func (m *wgmmaMainloop) allocate() (all []*stagedTiles) {
	b, warps := m.b, m.BlockM/warpRows
	var params []ptx.PipelineParams
	add := func(s *stagedTiles, stages, tileBytes, producers int) {
		s.tiles, s.tileBytes = b.AllocShared(stages*tileBytes, ptx.SharedAlignment), tileBytes
		all, params = append(all, s), append(params, ptx.PipelineParams{Stages: stages, Producers: producers, Consumers: warps})
	}
	add(&m.resident, 1, m.operandBytes(m.residents(), m.BlockM), 1)
	for i := range m.streamed {
		add(&m.streamed[i], m.Stages, m.panels(i)*m.streamedRows(i)*rowBytes, 1)
	}
	if m.FusedDQ {
		add(&m.dS, 2, m.dSTileBytes(), warps)
		m.dQStaging = b.AllocShared(warps*m.dQStagingBytes(), rowBytes)
	}
	m.stats = b.AllocShared(m.Stages*m.statsTileBytes(), 16)
	for i, s := range all {
		s.pipeline = b.NewPipeline(params[i])
	}
	return all
}

func (m *wgmmaMainloop) run(consume func(warp ptx.Value)) {
	b, consumers := m.b, m.BlockM/ptx.WGMMARows
	b.Threads, b.MinBlocks = (consumers+1)*ptx.WarpgroupSize, 1
	all := m.allocate()
	b.Sync() // the barriers are initialised
	b.WaitForPriorGrids()
	warp := b.Warp()
	b.IfElse(warp.Lt(4), func() {
		if consumers > 1 {
			b.DeallocRegisters(m.producerRegisters())
		}
		b.If(warp.Eq(0), func() {
			if m.Cache.Layout == paged {
				m.produce()
			} else {
				b.If(b.Elect(), m.produce)
			}
		})
	}, func() {
		if consumers > 1 {
			b.AllocRegisters(m.registers())
		}
		for _, s := range all {
			s.Consumer = s.pipeline.Consumer()
		}
		if consume(warp.Sub(4)); m.FusedDQ {
			b.WaitBulkRead(0) // shared memory must outlive TMA's reads of dQ
		}
	})
}

// produce is the producer thread, or for a paged cache the whole warp. A work tile's first streamed tile is loaded before its
// resident operands, whose stage the previous work tile releases last.
func (m *wgmmaMainloop) produce() {
	resident, first, second := m.resident.pipeline.Producer(), m.streamed[0].pipeline.Producer(), m.streamed[1].pipeline.Producer()
	m.eachWorkTile(func(t *workTile) {
		iterations := t.iterationsLeft.Copy()
		t.eachIteration(func() {
			m.loadStreamed(0, first, t)
			m.b.If(t.iterationsLeft.Eq(iterations), func() { m.loadResident(resident, t) })
			if m.streams() > 1 {
				m.loadStreamed(1, second, t)
			}
		})
	})
}

func (m *wgmmaMainloop) loadResident(producer ptx.Producer, t *workTile) {
	isLeader := m.b.True()
	if m.Cache.Layout == paged {
		isLeader = m.b.Lane().Eq(0)
	}
	m.b.If(isLeader, func() {
		producer.Acquire() // the previous work tile's GEMMs have read the resident operands
		full := producer.ExpectTx(m.resident.tileBytes)
		for i := range m.residents() {
			m.loadPanels(i, m.resident.tiles.Add(m.operandBytes(i, m.BlockM)), m.BlockM, full, t.firstRow, t.head, t.batch)
		}
	})
	producer.Advance()
}

// loadCached loads the box that starts at a row of the cache. What is out of range gets a page for which TMA fills zeros.
func (m *wgmmaMainloop) loadCached(i int, to ptx.Value, full ptx.MBarrier, t *workTile, at cacheRow) {
	m.loadPanels(2+i, to, m.BlockN, full, at.inRange.Select(at.row, 0), t.columnHead, at.inRange.Select(at.page, -1))
}

// loadPages is loadStreamed for a paged cache. Each lane looks up and loads PageRows keys.
func (m *wgmmaMainloop) loadPages(i int, producer ptx.Producer, t *workTile) {
	b, s, row := m.b, &m.streamed[i], m.b.Lane().Mul(m.Cache.PageRows)
	at := t.find(i, t.column.Add(row))
	b.If(b.Lane().Eq(0), func() {
		producer.Acquire() // every consumer warp has read the stage's previous tile
		producer.ExpectTx(s.tileBytes)
	})
	b.SyncWarp() // the stage is empty
	b.If(row.Lt(m.BlockN), func() { m.loadCached(i, s.tileAt(producer.Index).Add(row.Mul(rowBytes)), producer.Full(), t, at) })
	producer.Advance()
}

func (m *wgmmaMainloop) loadStreamed(i int, producer ptx.Producer, t *workTile) {
	if m.Cache.Layout == paged {
		m.loadPages(i, producer, t)
		return
	}
	s, statsBytes := &m.streamed[i], (1-i)*m.statsTileBytes()
	producer.Acquire() // every consumer warp has read the stage's previous tile
	full := producer.ExpectTx(s.tileBytes + statsBytes)
	switch {
	case m.Cache.Layout == ragged:
		m.loadCached(i, s.tileAt(producer.Index), full, t, t.find(i, t.column))
	case m.isFP8() && i == 1:
		box := ptx.Box{Map: m.b.ParamAddress(&m.p.Maps[3]), Coords: []ptx.Value{t.column, m.b.Int(0), t.columnHead, t.batch}}
		box.Load(ptx.Shared(s.tileAt(producer.Index)), full, 0)
	default:
		m.loadPanels(2+i, s.tileAt(producer.Index), m.BlockN, full, t.column, t.columnHead, t.batch)
	}
	for which := 0; statsBytes > 0 && which < m.usedStats(); which++ {
		from := statAt(&m.p.QueryStats, which, t.batch, t.columnHead, t.column)
		m.b.LoadBulk(m.statsTile(producer.Index, which, m.b.Int(0)), from, statsBytes/m.usedStats(), full)
	}
	producer.Advance()
}

func (m *wgmmaMainloop) loadPanels(operand int, to ptx.Value, rows int, full ptx.MBarrier, coords ...ptx.Value) {
	for panel := range m.panels(operand % 2) {
		box := ptx.Box{Map: m.b.ParamAddress(&m.p.Maps[operand]), Coords: append([]ptx.Value{m.b.Int(panel * panelWidth)}, coords...)}
		box.Load(ptx.Shared(to).Plus(panel*rows*rowBytes), full, 0)
	}
}

func (m *wgmmaMainloop) statsTile(stage ptx.Value, which int, column ptx.Value) ptx.Address {
	return ptx.Shared(m.stats.Add(stage.Mul(m.statsTileBytes())).Add(column.Mul(4))).Plus(which * m.BlockN * 4)
}

// The rest runs in the consumers.

func (m *wgmmaMainloop) columnStat(which int, _ *workTile) ptx.Address {
	return m.statsTile(m.streamed[0].Index, which, m.b.LaneColumn())
}

func (m *wgmmaMainloop) waitResident(*workTile) {
	m.resident.Wait()
	m.resident.Advance()
}

func (m *wgmmaMainloop) releaseResident(last ptx.Value) { m.resident.ReleaseIf(last, m.resident.Index) }

func (m *wgmmaMainloop) waitStreamed(i int, t *workTile, column ptx.Value) {
	m.streamed[i].Wait()
	if m.VarLen && (i == 1 || m.residents() > 1) {
		rows := t.columnLimit.Sub(column)
		m.b.If(rows.Lt(m.BlockN), func() { m.clearPadding(i, rows.Max(0)) })
	}
}

// clearPadding zeroes a tile's rows past the sequence length, since a P of 0 would not
// cancel a NaN there. Each warpgroup clears them all, so that none waits for another.
func (m *wgmmaMainloop) clearPadding(i int, rows ptx.Value) {
	b, s, zero := m.b, &m.streamed[i], m.b.Int(0)
	b.For(rows.Mul(rowBytes).Add(b.Thread().Rem(ptx.WarpgroupSize).Mul(16)), m.BlockN*rowBytes, ptx.WarpgroupSize*16, func(offset ptx.Value) {
		for panel := range m.panels(i) {
			ptx.Shared(s.tileAt(s.Index).Add(offset)).Plus(panel*m.BlockN*rowBytes).Store(zero, zero, zero, zero)
		}
	})
	b.FenceProxyAsync()
	b.SyncNamed(m.warpgroup().Add(1), ptx.WarpgroupSize) // the warpgroup's zeros are stored before its wgmma reads them
}

func (m *wgmmaMainloop) releaseStreamed(i int) {
	m.streamed[i].Release()
	m.streamed[i].Advance()
}

// streamedTile is operand i's current tile: K-major for QKᵀ, and transposed for PV.
func (m *wgmmaMainloop) streamedTile(i int, transposed bool) ptx.Descriptor {
	s := &m.streamed[i]
	first := ptx.Tile{Address: s.tiles, RowBytes: rowBytes, Transposed: transposed, PanelBytes: m.BlockN * rowBytes}
	return first.Descriptor().Plus(s.Index.Mul(s.tileBytes))
}

func (m *wgmmaMainloop) gemmQK(i int, _ *workTile, scores ptx.Accumulator) {
	resident := ptx.Tile{Address: m.resident.tiles.Add(m.operandBytes(i, m.BlockM)), RowBytes: rowBytes, PanelBytes: m.BlockM * rowBytes}
	steps, w := m.HeadDims[i]*m.OperandTypes[0].Size()/ptx.MMAKBytes, ptx.WGMMA{
		TypeA: m.operandType(), Accum: scores, Overwrite: true,
		A: resident.Descriptor().Plus(m.warpgroup().Mul(ptx.WGMMARows * rowBytes)), B: m.streamedTile(i, false),
	}
	if m.isFP8() {
		w.TypeA, w.TypeB = fp8Operands[m.OperandTypes[0]], fp8Operands[m.OperandTypes[2]]
	}
	if panels := m.panels(i) / m.parts(); m.BF16x6 {
		m.multiplyParts(steps, w, panels*m.BlockM*rowBytes, panels*m.BlockN*rowBytes)
	} else {
		m.b.WarpgroupGEMM(steps, w)
	}
}

// gemmPV overwrites acc if the operands are FP8.
func (m *wgmmaMainloop) gemmPV(i int, _ *workTile, acc ptx.Accumulator, a []ptx.Value) {
	switch {
	case m.isFP8():
		m.b.WarpgroupGEMM(m.BlockN/ptx.MMAKBytes, ptx.WGMMA{
			TypeA: ptx.E4M3, TypeB: fp8Operands[m.OperandTypes[3]], Accum: acc, Overwrite: true, RegistersA: a, B: m.streamedTile(i, false),
		})
	case m.BF16x6:
		m.addParts(i, acc, a)
	default:
		m.b.WarpgroupGEMM(m.BlockN/mmaK, ptx.WGMMA{TypeA: m.operandType(), Accum: acc, RegistersA: a, B: m.streamedTile(i, true)})
	}
}

func (m *wgmmaMainloop) waitGEMMs(pending int) { m.b.WaitWGMMA(pending) }
