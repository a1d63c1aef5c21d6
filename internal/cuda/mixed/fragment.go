package mixed

import (
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// A lane's fragment of a k-step of a strip is four pairs of weights. Pair i is of
// column LaneRow + 8·(i%2), at k = LaneColumn + 8·(i/2) and the next.
const fragmentPairs = 4

// memo holds the registers that have been computed for some places.
type memo map[[3]int][]ptx.Value

func (m memo) get(place [3]int, compute func() []ptx.Value) []ptx.Value {
	if m[place] == nil {
		m[place] = compute()
	}
	return m[place]
}

// laneOffsets is where a lane's first reads of a stage lie.
type laneOffsets struct {
	chunks, activations ptx.Value
	tables              [tableCount]ptx.Value
}

func (h *block) laneOffsets() (own laneOffsets) {
	b, lane := h.b, h.b.Lane()
	// ptxas would compute each again from the thread's index, while a k-tile's loads wait. It does not repeat a shuffle.
	keep := func(offset ptx.Value) ptx.Value {
		if h.TMA {
			return offset.ShuffleFrom(lane)
		}
		return offset
	}
	if chunkK := h.B.chunkK(); h.B.Layout == prepared {
		own.chunks = keep(h.warpStrip.MulAdd(h.tileK()/chunkK, h.warpK.Mul(h.WarpK/chunkK)).MulAdd(chunkBytes, lane.Mul(ir.VectorBytes)))
	}
	for i, t := range h.B.Tables {
		if t.Span > 0 {
			own.tables[i] = keep(h.warpStrip.MulAdd(t.entries(h.tileK()), h.warpK.Mul(h.WarpK).Div(t.Span)).MulAdd(t.entryBytes(), b.LaneRow().Mul(2*t.Type.Size())))
		}
	}
	if h.Method == mmaSync {
		own.activations = keep(h.laneOffset(h.plane(), lane.Rem(8), lane.Div(8).Mul(8)))
	}
	return own
}

// fragments reads a warp's weights from one stage. Its strips and its k count from the warp's first.
type fragments struct {
	*block
	stage                                ptx.Value
	chunks, tableWords, factors, addends memo
}

func (h *block) fragmentsOf(stage ptx.Value) *fragments {
	return &fragments{h, stage, memo{}, memo{}, memo{}, memo{}}
}

// codesOf returns pair i of a fragment, as it is stored.
func (f *fragments) codesOf(strip, k, i int) codes {
	b, bits := f.b, f.B.bits()
	start := f.stage.Add(f.layout.values)
	if chunkK := f.B.chunkK(); f.B.Layout == prepared {
		perStrip := f.tileK() / chunkK
		words := f.chunks.get([3]int{strip, k / chunkK}, func() []ptx.Value {
			return ptx.Shared(start.Add(f.own.chunks)).Plus((strip*perStrip+k/chunkK)*chunkBytes).LoadVector(ptx.U32, 4)
		})
		at := (k%chunkK/stepK*fragmentPairs + i) * bits
		return codes{words[at/16], at % 16}
	}
	perColumn, perByte := f.B.pitch(f.tiling), 1
	if f.B.Layout == nMajor {
		perColumn, perByte = perByte, perColumn
	}
	perElement := f.B.Packing.PerElement()
	own := f.warpStrip.MulAdd(stripColumns, b.LaneRow()).MulAdd(perColumn, f.warpK.MulAdd(f.WarpK, b.LaneColumn()).Div(perElement).Mul(perByte))
	at := ptx.Shared(start.Add(own)).Plus((strip*stripColumns+i%2*8)*perColumn + (k+i/2*8)/perElement*perByte)
	switch {
	case bits == 4:
		return codes{word: at.Load(ptx.U8).Mul(0x1001).As(ptx.U32)}
	case f.B.Layout == nMajor:
		return codes{word: at.Plus(perByte).Load(ptx.U8).MulAdd(1<<16, at.Load(ptx.U8)).As(ptx.U32)}
	default:
		both := at.Load(ptx.U16)
		return codes{word: both.Permute(both, 0x1100)}
	}
}

// entryOf is the index of the entry of a table that serves k.
func (f *fragments) entryOf(index, k int) int {
	if span := f.B.Tables[index].Span; span > 0 {
		return k / span
	}
	return 0
}

// entry returns a table's elements for the lane's two columns, as they are stored.
func (f *fragments) entry(index, strip, k int) []ptx.Value {
	t := f.B.Tables[index]
	if t.Span == 0 {
		return f.columnEntries[index][strip]
	}
	return f.tableWords.get([3]int{index, strip, k / t.Span}, func() []ptx.Value {
		entries := t.entries(f.tileK())
		at := ptx.Shared(f.stage.Add(f.own.tables[index])).Plus(f.layout.tables[index] + (strip*entries+k/t.Span)*t.entryBytes())
		return kernel.LoadWords(at, 2*t.Type.Size(), f.b.True())
	})
}

// factor is entry, as two F32s.
func (f *fragments) factor(index, strip, k int) []ptx.Value {
	return f.factors.get([3]int{index, strip, f.entryOf(index, k)}, func() []ptx.Value {
		if index == scales {
			return decodeScales(f.B.Tables[index].Type, f.entry(index, strip, k))
		}
		return kernel.UnpackFirst(f.B.Tables[index].Type, 2, ptx.F32, f.entry(index, strip, k)...)
	})
}

// narrowScales is the entry of the scales, as two of the weights' type.
func (f *fragments) narrowScales(strip, k int) []ptx.Value {
	return f.factors.get([3]int{tableCount, strip, f.entryOf(scales, k)}, func() []ptx.Value {
		first, second := f.pairs.scales(f.B.Tables[scales].Type, f.entry(scales, strip, k))
		return []ptx.Value{first, second}
	})
}

// subtractsInF32 reports whether the weights less their zero points need an f32 to hold them.
func (k *gemmKernel) subtractsInF32() bool {
	return k.B.Tables[zeros].present() && !pairs{t: k.pairType()}.subtractsExactly(k.B.format, k.B.Tables[zeros].Type)
}

// scalesInF32 reports whether ScalesWeights needs f32, so as to round only once.
func (k *gemmKernel) scalesInF32() bool {
	t := k.B.Tables[scales].Type
	return k.subtractsInF32() || t != k.pairType() && !t.IsFP8() && (t != ir.U8 || k.pairType() != ir.BF16)
}

// decoded returns pair i of a fragment, in units and less any zero points that it can hold.
func (f *fragments) decoded(strip, k, i int) ptx.Value {
	c := f.codesOf(strip, k, i)
	if !f.B.isInteger() {
		return f.pairs.floats(f.B.format, c)
	}
	addend := f.addends.get([3]int{i % 2, strip, f.entryOf(zeros, k)}, func() []ptx.Value {
		var zero codes
		if f.B.Tables[zeros].present() && !f.subtractsInF32() {
			both := f.entry(zeros, strip, k)[0]
			zero.word = both.Permute(both, 0x1111*(i%2))
		}
		return []ptx.Value{f.pairs.addend(f.B.format, c.shift, f.B.Tables[zeros].Type, zero)}
	})
	return f.pairs.integers(f.B.format, c, addend[0])
}

// widened is decoded as two F32s, less any other zero points, and times the scales if ScalesWeights.
func (f *fragments) widened(strip, k, i int) []ptx.Value {
	values, unit := kernel.Unpack(f.pairs.t, ptx.F32, f.decoded(strip, k, i)), f.pairs.unit(f.B.format)
	for j, x := range values {
		if f.subtractsInF32() {
			x = x.MulAdd(unit, f.factor(zeros, strip, k)[i%2].Unary("neg"))
		} else if unit != 1 {
			x = x.Mul(unit)
		}
		if f.ScalesWeights {
			x = x.Mul(f.factor(scales, strip, k)[i%2])
		}
		values[j] = x
	}
	return values
}

// operand returns a fragment for the tensor cores.
func (f *fragments) operand(strip, k int) []ptx.Value {
	fragment := make([]ptx.Value, fragmentPairs)
	for i := range fragment {
		switch unit := f.pairs.unit(f.B.format); {
		case f.subtractsInF32() || f.ScalesWeights && f.scalesInF32():
			fragment[i] = kernel.Pack(f.pairs.t, f.widened(strip, k, i)...)[0]
		case f.ScalesWeights:
			x, scale := f.decoded(strip, k, i), f.narrowScales(strip, k)[i%2]
			if unit != 1 {
				x = f.pairs.mul(x, f.pairs.constant(unit))
			}
			fragment[i] = f.pairs.mul(x, ptx.Join(scale, scale))
		default:
			fragment[i] = f.decoded(strip, k, i)
		}
	}
	return fragment
}

// scaleColumns gives the sums the factors that the mainloop left out: the unit, and scales that do not vary along K.
func (h *block) scaleColumns(sums []ptx.Accumulator) {
	t, unit := h.B.Tables[scales], h.pairs.unit(h.B.format)
	for strip, acc := range sums {
		var factors []ptx.Value
		if t.present() && t.Span == 0 && !h.ScalesWeights {
			factors = decodeScales(t.Type, h.columnEntries[scales][strip])
		}
		for i := range acc {
			if unit != 1 && !h.ScalesWeights && !h.subtractsInF32() {
				acc[i] = acc[i].Mul(unit)
			}
			if factors != nil {
				acc[i] = acc[i].Mul(factors[ptx.RowHalf(i)])
			}
		}
	}
}
