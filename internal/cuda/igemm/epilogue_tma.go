package igemm

import (
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// tmaStore is the fast epilogue, for results that are strided matrices. A warp applies
// the formula to its accumulators in registers and stages them in shared memory, from where
// TMA stores them asynchronously, in boxes of mmaM rows of RowBytes.
type tmaStore struct {
	// Buffers is how many boxes a warp may have in flight; 0 means the kernel has no such epilogue.
	Buffers, RowBytes int
	// FirstMap is the first of the Rank affine maps that give a box's coordinates.
	FirstMap, Rank int
	// Transposed says that the result is M-major. A box is then staged with a row for each column.
	Transposed bool
	// Source, if not 0, is the formula's slot of an input that TMA loads into the buffers during the
	// mainloop, where the results then replace it: a residual, or the C of αAB + βC. Every box has a buffer.
	Source int
}

func (s tmaStore) boxBytes() int { return mmaM * s.RowBytes }

// layout is the tensor map of the result or the source.
func (s tmaStore) layout(m *tmaTensor) gpu.TensorLayout {
	if size := m.tensor.Type.Size(); s.Transposed {
		return m.layout(mmaM*size, s.RowBytes/size)
	}
	return m.layout(s.RowBytes, mmaM)
}

// boxAt is the box whose first element is at row and column.
func (s tmaStore) boxAt(x *indexer, tensorMap *gpu.TensorMap, row, column ptx.Value) ptx.Box {
	at := []ptx.Value{column, row}
	if s.Transposed {
		at = []ptx.Value{row, column}
	}
	for i := 2; i < s.Rank; i++ {
		at = append(at, x.origin(s.FirstMap+i, false))
	}
	return ptx.Box{Map: x.b.ParamAddress(tensorMap), Coords: at}
}

// loadSource starts loading the source for a warp's fragments from row and column on, each box as soon as its buffer is free.
func (s tmaStore) loadSource(w epilogueWriter, tensorMap *gpu.TensorMap, row, column ptx.Value, fragments int, staging ptx.Value, full ptx.MBarrier) {
	b, boxes := w.x.b, s.Buffers/fragments
	b.If(b.Elect(), func() {
		full.ArriveExpectTx(s.Buffers * s.boxBytes())
		for i := range s.Buffers {
			b.WaitBulkRead(s.Buffers - 1 - i) // TMA has read the previous tile's results
			box := s.boxAt(w.x, tensorMap, row.Add(i/boxes*wgmmaM), column.Add(i%boxes*s.RowBytes/w.Type.Size()))
			box.Load(ptx.Shared(staging).Plus(i*s.boxBytes()), full, 0)
		}
	})
}

// maxTMAStoreNodes bounds the formula's length, since this epilogue unrolls it for every accumulator.
const maxTMAStoreNodes = 16

// canUseTMAStore requires 2- or 4-byte results, a short formula, and few inputs that load in pairs along N.
// A transposed result may have an odd N, so its vectors are loaded an element at a time.
func canUseTMAStore(g *gemm, transposed bool) bool {
	for _, in := range g.inputs {
		offset := in.offset()
		singly := transposed && !offset.dependsOn(dimM) && offset.coeff[dimN][0] == 1
		if offset.dependsOn(dimN) && (len(g.shape[dimN]) > 1 || !singly && !g.contiguous(in, dimN, 2)) {
			return false
		}
	}
	size := g.out.tensor.Type.Size()
	return (size == 2 || size == 4) && len(g.inputs) <= fewInputs && len(g.op.Epilogue().Program.Nodes) <= maxTMAStoreNodes
}

// store writes a warp's nth fragment of the tile, whose first element is at row and column.
func (s tmaStore) store(w epilogueWriter, tensorMap *gpu.TensorMap, work workTile, row, column ptx.Value, acc ptx.Accumulator, nth int, staging ptx.Value) {
	b := w.x.b
	inputs := newFragmentInputs(w, row, column, s)
	groupsPerBox := s.RowBytes / w.Type.Size() / mmaN
	boxes := acc.N() / mmaN / groupsPerBox
	leader := b.Elect()
	for box := range boxes {
		buffer, firstColumn := staging.Add((nth*boxes+box)%s.Buffers*s.boxBytes()), column.Add(box*groupsPerBox*mmaN)
		var loaded [][2][][]ptx.Value
		for group := range groupsPerBox {
			loaded = append(loaded, inputs.load(box*groupsPerBox+group))
		}
		if s.Source > 0 {
			source := kernel.Unpack(w.Inputs[s.Source-1].Type, kernel.ComputeType(w.Compute), s.unstage(buffer, w.Type.Size())...)
			for i := range 2 * groupsPerBox {
				loaded[i/2][i%2][s.Source-1] = source[2*i:][:2]
			}
		}
		var words []ptx.Value // by group, then upper and lower row
		for group, in := range loaded {
			for half := range 2 {
				words = append(words, w.pack(w.apply(acc.Pair((box*groupsPerBox+group)*mmaN, half), in[half]))...)
			}
		}
		if s.Source == 0 {
			b.WaitBulkRead(s.Buffers - 1)
		}
		b.SyncWarp() // TMA, or every lane, has read what the buffer held
		s.stage(buffer, words, w.Type.Size())
		b.FenceProxyAsync()
		b.SyncWarp() // every lane has written the buffer and fenced
		storeBox := func() {
			b.If(leader, func() {
				s.boxAt(w.x, tensorMap, row, firstColumn).Store(ptx.Shared(buffer))
				b.CommitBulk()
			})
		}
		if !work.endM.Valid() {
			storeBox()
			continue
		}
		b.IfElse(row.Add(mmaM).Le(work.endM), storeBox, func() {
			s.copyRows(w, buffer, row, work.endM, firstColumn)
			b.If(leader, b.CommitBulk) // an empty group, since WaitBulkRead counts one for each box
		})
	}
}

// copyRows stores a staged box's rows before endM by ordinary stores, since TMA clips only at the tensor's end.
func (s tmaStore) copyRows(w epilogueWriter, buffer, firstRow, endM, firstColumn ptx.Value) {
	b, x, size := w.x.b, w.x, w.Type.Size()
	column := b.Lane().Mul(ir.VectorBytes).Rem(s.RowBytes).Div(size).Add(firstColumn)
	inBounds := column.Lt(b.Param(&x.p.Size[dimN]))
	b.For(b.Lane().Mul(ir.VectorBytes), endM.Sub(firstRow).Mul(s.RowBytes), kernel.WarpSize*ir.VectorBytes, func(offset ptx.Value) {
		first := x.addTerms(x.origin(w.Access.FirstMap, true), w.Access.FirstMap, dimM, []ptx.Value{offset.Div(s.RowBytes).Add(firstRow)})
		to := elementAt(b.Param(&w.p.Tensors[0]), first.Add(column.To(first.Type())), w.Type)
		words := ptx.Shared(buffer.Add(ptx.Swizzle(offset, s.RowBytes))).LoadVector(ptx.U32, 4)
		b.When(inBounds, func() { to.Store(words...) })
	})
}

// prefetch starts loading into L1 the inputs that are vectors along M or N, for a warp's fragments
// from row and column on. Without it, store waits for L2 at each box, while the tensor cores idle.
// Plain kernels do without: their tiles may be short, and it made those of ResNet-50 slower.
func (s tmaStore) prefetch(w epilogueWriter, row, column ptx.Value, acc []ptx.Accumulator) {
	const sectorBytes = 32
	b, x := w.x.b, w.x
	for i, in := range w.Inputs {
		dim, index := dimN, b.Lane().Mul(sectorBytes/in.Type.Size()).Min(acc[0].N()-1).Add(column)
		if in.PerRow {
			dim, index = dimM, b.Lane().Div(mmaM).Min(len(acc)-1).MulAdd(wgmmaM, row).Add(b.Lane().Rem(mmaM))
		} else if !in.PerColumn {
			continue
		}
		v := access{FirstMap: w.Access.FirstMap + 1 + i, Offsets: 1}
		offset := x.mapsAt(v, dim, x.decode(dim, index.Min(b.Param(&x.p.Size[dim]).Sub(1))), true)[0]
		elementAt(b.Param(w.p.input(i)), offset, in.Type).PrefetchL1()
	}
}

// places returns the lane's addresses in a swizzled buffer, in the order of a box's words:
// for 2-byte elements those of four matrices at a time, and otherwise those of two words.
func (s tmaStore) places(buffer ptx.Value, elementBytes int) (places []ptx.Address) {
	lane := buffer.Builder().Lane()
	switch {
	case s.Transposed:
		own := ptx.Swizzle(lane.Shr(4).MulAdd(8, lane.And(7)).Mul(32).Add(lane.And(8).Mul(2)), 32)
		for pair := range s.RowBytes / 32 {
			places = append(places, ptx.Shared(buffer.Add(own)).Plus(2*mmaN*32*pair))
		}
	case elementBytes == 2:
		own := ptx.Swizzle(lane.And(15).Mul(s.RowBytes).Add(lane.Shr(4).Mul(16)), s.RowBytes)
		for pair := range s.RowBytes / 32 {
			places = append(places, ptx.Shared(buffer.Add(own.Xor(32*pair))))
		}
	default:
		own := ptx.Swizzle(lane.Shr(2).Mul(s.RowBytes).Add(lane.And(3).Mul(8)), s.RowBytes)
		for group := range s.RowBytes / 32 {
			at := ptx.Shared(buffer.Add(own.Xor(32 * group)))
			places = append(places, at, at.Plus(8*s.RowBytes))
		}
	}
	return places
}

// stage writes a box's words to a buffer.
func (s tmaStore) stage(buffer ptx.Value, words []ptx.Value, elementBytes int) {
	for i, at := range s.places(buffer, elementBytes) {
		if elementBytes == 2 {
			at.StoreMatrices(s.Transposed, words[4*i:][:4]...)
		} else {
			at.Store(words[2*i:][:2]...)
		}
	}
}

// unstage is the inverse of stage.
func (s tmaStore) unstage(buffer ptx.Value, elementBytes int) (words []ptx.Value) {
	for _, at := range s.places(buffer, elementBytes) {
		if elementBytes == 2 {
			words = append(words, at.LoadMatrices(4, s.Transposed)...)
		} else {
			words = append(words, at.LoadVector(ptx.U32, 2)...)
		}
	}
	return words
}

// fragmentInputs loads the epilogue's inputs in the accumulator fragment's layout.
type fragmentInputs struct {
	epilogueWriter
	// For the thread's upper and lower row: its bounds predicate, and each input's first address or preloaded value.
	inBounds    [2]ptx.Value
	first       [2][]ptx.Address
	perRow      [2][][]ptx.Value
	columnsLeft ptx.Value // N minus the thread's first column
	store       tmaStore
}

func newFragmentInputs(w epilogueWriter, row, column ptx.Value, s tmaStore) fragmentInputs {
	b := w.x.b
	own := column.Add(b.LaneColumn())
	f := fragmentInputs{epilogueWriter: w, columnsLeft: b.Param(&w.x.p.Size[dimN]).Sub(own), store: s}
	for half := 0; half < 2 && w.Access.Offsets > 1; half++ {
		p := w.rowTerms(row.Add(b.LaneRow()).Add(8 * half))
		f.inBounds[half] = p[w.Access.Offsets].Eq(0)
		for i, in := range w.Inputs {
			var first ptx.Address
			if !in.Preloaded {
				first = elementAt(b.Param(w.p.input(i)), p[1+i].Add(own.To(p[1+i].Type())), in.Type)
			}
			f.first[half], f.perRow[half] = append(f.first[half], first), append(f.perRow[half], p[1+i:][:1])
		}
	}
	return f
}

// load returns each input's values for a group of mmaN columns, in the upper and the lower row. It leaves out the source.
func (f fragmentInputs) load(group int) (values [2][][]ptx.Value) {
	for half := range values {
		for i, first := range f.first[half] {
			in, pair := f.Inputs[i], f.perRow[half][i]
			switch {
			case in.Preloaded || i+1 == f.store.Source:
			case in.PerColumn && half == 1:
				pair = values[0][i]
			case in.PerColumn && f.store.Transposed:
				pair = nil
				for column := group * mmaN; len(pair) < 2; column++ {
					inBounds := f.inBounds[half].And(f.columnsLeft.Gt(column))
					pair = append(pair, kernel.Load(first.Plus(column*in.Type.Size()), in.Type, 1, kernel.ComputeType(f.Compute), inBounds)...)
				}
			default:
				inBounds := f.inBounds[half].And(f.columnsLeft.Gt(group * mmaN))
				pair = kernel.Load(first.Plus(group*mmaN*in.Type.Size()), in.Type, 2, kernel.ComputeType(f.Compute), inBounds)
			}
			values[half] = append(values[half], pair)
		}
	}
	return values
}
