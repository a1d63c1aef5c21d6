package igemm

import (
	"slices"

	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// packedVector is the number of 16-bit results in one of storePacked's stores.
const packedVector = ir.VectorBytes / 2

// canPack reports whether storePacked takes g: its results are vectors of 16-bit numbers, and any inputs are vectors along N, such as a bias.
func (e epilogue) canPack(g *gemm) bool {
	return e.Type.Size() == 2 && e.Compute == ir.F32 && e.Vector == vecWidth && g.contiguous(g.out, dimN, packedVector) && len(e.Inputs) <= 2 &&
		!slices.ContainsFunc(e.Inputs, func(in epilogueInput) bool { return !in.PerColumn || in.PerRow || e.Access.Bounds > 0 })
}

// stagingBytes is how much of the end of its shared memory the kernel's epilogue uses.
func (k multistageKernel) stagingBytes() int {
	switch {
	case k.Epilogue.SplitK:
		return 0
	case k.PackedStores:
		return k.warps() * mmaM * k.WarpN * 2
	}
	return k.warps() * stagingBytes
}

// store is the epilogue.
func (k multistageKernel) store(x *indexer, p *gatherParams, work workTile, acc []ptx.Accumulator, shared ptx.Value) {
	w, staging := epilogueWriter{k.Epilogue, x, &p.Epilogue}, x.b.Thread().Shr(5).MulAdd(k.stagingBytes()/k.warps(), shared).Add(k.sharedBytes()-k.stagingBytes())
	if row, column := k.warpOrigin(x.b); k.PackedStores {
		w.storePacked(work, row, column, acc, staging)
	} else {
		w.storeFragments(work, row, column, acc, staging)
	}
}

// storePacked is storeFragments in half the instructions: it applies the epilogue and rounds
// in the accumulators' layout, so that 16-bit results pass through shared memory and are stored 16 bytes at a time.
func (w epilogueWriter) storePacked(work workTile, row, column ptx.Value, acc []ptx.Accumulator, staging ptx.Value) {
	b, lane, rowBytes := w.x.b, w.x.b.Lane(), 2*acc[0].N()
	lanesPerRow := rowBytes / ir.VectorBytes
	rowsPerPass := kernel.WarpSize / lanesPerRow
	column = column.Add(work.n)
	inputs := make([][][]ptx.Value, lanesPerRow)
	for tile := range inputs {
		for i, in := range w.Inputs {
			terms := w.columnTerms(column.Add(b.LaneColumn()).Add(tile * mmaN))
			address := elementAt(b.Param(w.p.input(i)), w.x.origin(w.Access.FirstMap+1+i, true).Add(terms[1+i]), in.Type)
			inputs[tile] = append(inputs[tile], kernel.Load(address, in.Type, 2, ptx.F32, terms[w.Access.Offsets].Eq(0)))
		}
	}
	columnTerms := w.columnTerms(lane.Rem(lanesPerRow).MulAdd(packedVector, column))
	written := ptx.Swizzle(b.LaneRow().MulAdd(rowBytes, b.LaneColumn().Mul(2)), rowBytes)
	var rowOfLane dimTerms
	for i, fragment := range acc {
		if i%2 == 0 {
			rowOfLane = w.rowTerms(work.ownRow(w.x, work.m.Add(row).Add(lane).Add(i*mmaM)))
		}
		for tile := range inputs {
			for half := range 2 {
				ptx.Shared(staging.Add(written.Xor(tile * ir.VectorBytes))).Plus(8 * half * rowBytes).Store(w.pack(w.apply(fragment.Pair(tile*mmaN, half), inputs[tile]))...)
			}
		}
		b.SyncWarp() // the fragment is staged
		for done := 0; done < mmaM; done += rowsPerPass {
			words := ptx.Shared(staging.Add(ptx.Swizzle(lane.MulAdd(ir.VectorBytes, done%8*rowBytes), rowBytes))).Plus(done&^7*rowBytes).LoadVector(ptx.U32, 4)
			rowTerms := rowOfLane.fromLane(lane.Div(lanesPerRow).Add(i%2*mmaM + done))
			address := elementAt(b.Param(&w.p.Tensors[0]), rowTerms[0].Add(columnTerms[0]), w.Type)
			b.When(w.x.inBounds(w.Access, rowTerms, columnTerms), func() { address.Store(words...) })
		}
		b.SyncWarp() // the fragment has been read
	}
}
