package mixed

import (
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ptx"
)

// multiplier accumulates a warp's products.
type multiplier interface {
	// multiply adds the warp's part of a k-tile, whose weights are in a stage.
	multiply(stage, activations ptx.Value)
	// sums returns an accumulator for each strip, transposed: its rows are the weights' columns.
	sums() []ptx.Accumulator
}

func (h *block) newMultiplier() multiplier {
	switch h.Method {
	case fma:
		return fmaMultiplier{h, h.newAccumulators(4 * h.Rows)}
	case wgmma:
		m := wgmmaMultiplier{block: h, acc: h.newAccumulators(h.Rows)}
		if h.scalesSums() {
			m.running, m.scales = h.newAccumulators(h.Rows), h.b.Vars(2*h.WarpStrips, ptx.F32, 0)
		}
		return m
	default:
		return h.newMMAMultiplier()
	}
}

func (h *block) newMMAMultiplier() mmaMultiplier {
	return mmaMultiplier{h, h.newAccumulators(max(h.Rows, mmaRows))}
}

func (h *block) newAccumulators(n int) []ptx.Accumulator {
	acc := make([]ptx.Accumulator, h.WarpStrips)
	for i := range acc {
		acc[i] = h.b.NewAccumulator(ptx.F32, n)
	}
	return acc
}

func (h *block) operandType() ptx.OperandType { return ptx.OperandType(h.pairs.t.String()) }

// laneOffset is the offset of a row, and of a k within the warp's part.
func (h *block) laneOffset(p panels, row, k ptx.Value) ptx.Value {
	return p.offset(row.Rem(p.rows), h.warpK.MulAdd(h.WarpK, k).Mul(p.size))
}

type mmaMultiplier struct {
	*block
	acc []ptx.Accumulator
}

// scalesSums reports whether block scales are applied to sums.
func (k *gemmKernel) scalesSums() bool { return k.B.Tables[scales].Span > 0 && !k.ScalesWeights }

// promotes reports whether the tensor cores start a new sum for each run of K, which is then added to the others in f32.
// They truncate what they add to a large sum, which would lose the last terms of an f32.
func (k *gemmKernel) promotes() bool { return k.scalesSums() || k.A.Terms > 1 }

// run is the length of K over which an accumulator takes consecutive MMAs.
func (k *gemmKernel) run() int {
	const longest = 64
	switch {
	case k.Method == wgmma && k.scalesSums():
		return min(k.B.Tables[scales].Span, k.WarpK/2)
	case k.Method == wgmma:
		return k.WarpK / 2
	case k.scalesSums():
		return min(k.B.Tables[scales].Span, k.WarpK, longest)
	case k.promotes():
		return min(k.WarpK, longest/2)
	}
	return stepK
}

// operands reads a stage as it is needed, and keeps what it has read.
type operands struct {
	*fragments
	activations ptx.Value
	known       memo
}

// read loads all that the warp needs of a stage of prepared weights, ahead of the arithmetic.
func (m mmaMultiplier) read(stage ptx.Value) operands {
	o := operands{m.fragmentsOf(stage), stage, memo{}}
	for k := 0; k < m.WarpK; k += stepK {
		for strip := range m.acc {
			o.codesOf(strip, k, 0)
			for i, t := range m.B.Tables {
				if t.Span > 0 {
					o.entry(i, strip, k)
				}
			}
		}
		for row := 0; row < m.Rows; row += mmaRows {
			m.fragment(o.known, stage, 0, row, k)
		}
	}
	return o
}

func (m mmaMultiplier) multiply(stage, activations ptx.Value) {
	m.multiplyOperands(operands{m.fragmentsOf(stage), activations, memo{}})
}

func (m mmaMultiplier) multiplyOperands(f operands) {
	weights := memo{}
	product := func(strip, row, first int) {
		acc := m.acc[strip].Columns(row, mmaRows)
		sum := acc
		if m.promotes() {
			sum = m.b.NewAccumulator(ptx.F32, mmaRows)
		}
		for k := first; k < first+m.run(); k += stepK {
			w := weights.get([3]int{strip, k}, func() []ptx.Value { return f.operand(strip, k) })
			for plane := range m.planes() {
				m.b.MMA(m.operandType(), sum, w, m.fragment(f.known, f.activations, plane, row, k))
			}
		}
		for i := range acc {
			if m.scalesSums() {
				acc[i].Set(sum[i].MulAdd(f.factor(scales, strip, first)[ptx.RowHalf(i)], acc[i]))
			} else if m.promotes() {
				acc[i].Set(sum[i].Add(acc[i]))
			}
		}
	}
	// The inner loop's fragments stay in registers, so it is over the operand that has the fewer.
	tiles, strips := kernel.CeilDiv(m.Rows, mmaRows), len(m.acc)
	for k := 0; k < m.WarpK; k += m.run() {
		for i := range strips * tiles {
			if tiles*m.planes() <= 2*strips {
				product(i/tiles, i%tiles*mmaRows, k)
			} else {
				product(i%strips, i/strips*mmaRows, k)
			}
		}
	}
}

// fragment returns the two registers of a k-step of 8 rows of a plane.
func (m mmaMultiplier) fragment(known memo, start ptx.Value, plane, row, k int) []ptx.Value {
	first := k / (2 * stepK) * 2 * stepK
	return known.get([3]int{plane, row, first}, func() []ptx.Value {
		at := m.plane().along(start, m.own.activations, first)
		return at.Plus(plane*m.planeBytes()+row*panelRowBytes).LoadMatrices(4, false)
	})[(k-first)/8:][:2]
}

func (m mmaMultiplier) sums() []ptx.Accumulator { return m.acc }

// wgmmaMultiplier dequantises a run of K while the tensor cores multiply the run before it.
type wgmmaMultiplier struct {
	*block
	acc []ptx.Accumulator
	// If it scalesSums, these are the sums of the run that is under way, and their two scales for each strip.
	running []ptx.Accumulator
	scales  []ptx.Value
}

func (m wgmmaMultiplier) multiply(stage, activations ptx.Value) {
	f, tile := m.fragmentsOf(stage), ptx.Tile{Address: activations, RowBytes: panelRowBytes}.Descriptor()
	for first := 0; first < m.WarpK; first += m.run() {
		if !m.scalesSums() {
			m.b.WaitWGMMA(1) // the last k-tile's wgmmas have read these registers
		}
		at := first * m.A.Type.Size()
		gemms := make([]ptx.WGMMA, m.WarpStrips)
		for strip := range gemms {
			gemms[strip] = ptx.WGMMA{TypeA: m.operandType(), Accum: m.acc[strip], B: tile.Plus(at/panelRowBytes*m.Rows*panelRowBytes + at%panelRowBytes)}
			for k := first; k < first+m.run(); k += stepK {
				gemms[strip].RegistersA = append(gemms[strip].RegistersA, f.operand(strip, k)...)
			}
		}
		if m.scalesSums() {
			m.retire()
			for strip := range gemms {
				gemms[strip].Accum, gemms[strip].Overwrite = m.running[strip], true
				for half, scale := range f.factor(scales, strip, first) {
					m.scales[2*strip+half].Set(scale)
				}
			}
		}
		m.b.WarpgroupGEMM(m.run()/stepK, gemms...)
	}
}

// retire waits for the run that is under way, and adds its sums to the others if they were kept apart.
func (m wgmmaMultiplier) retire() {
	m.b.WaitWGMMA(0)
	for strip, sums := range m.running {
		for i, total := range m.acc[strip] {
			total.Set(sums[i].MulAdd(m.scales[2*strip+ptx.RowHalf(i)], total))
		}
	}
}

func (m wgmmaMultiplier) sums() []ptx.Accumulator {
	m.retire()
	return m.acc
}

// fmaMultiplier is for what the tensor cores do not take. A lane multiplies its own fragment by
// every row, and has a sum for each: element 2·row + half of a strip's accumulator.
type fmaMultiplier struct {
	*block
	acc []ptx.Accumulator
}

func (m fmaMultiplier) multiply(stage, activations ptx.Value) {
	b, f := m.b, m.fragmentsOf(stage)
	for k := 0; k < m.WarpK; k += stepK / 2 {
		x := make([][]ptx.Value, m.Rows)
		for row := range x {
			x[row] = kernel.Load(m.copied().along(activations, m.laneOffset(m.copied(), b.Int(row), b.LaneColumn()), k), m.A.Type, 2, ptx.F32, b.True())
		}
		for strip, acc := range m.acc {
			for half := range 2 {
				w := f.widened(strip, k/stepK*stepK, k%stepK/4+half)
				for row := range x {
					sum := acc[2*row+half]
					sum.Set(w[1].MulAdd(x[row][1], w[0].MulAdd(x[row][0], sum)))
				}
			}
		}
	}
}

func (m fmaMultiplier) sums() []ptx.Accumulator {
	result := make([]ptx.Accumulator, len(m.acc))
	for strip, acc := range m.acc {
		totals := kernel.WarpReduce(4, addEach, acc...)
		for i := range 4 {
			own, row := totals[ptx.RowHalf(i)], m.b.LaneColumn().Add(ptx.ColumnOffset(i))
			for other := 1; other < m.Rows; other++ {
				own = row.Eq(other).Select(totals[2*other+ptx.RowHalf(i)], own)
			}
			result[strip] = append(result[strip], own)
		}
	}
	return result
}
