package mixed

import (
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// packKernel prepares constant weights, a strip in each block. They keep their width, and are only put in the
// order in which lanes decode them: one 16-byte load gives a lane its fragments, and one mask each pair.
// The order does not depend on the tiling, so plans for any number of rows share the memory.
type packKernel struct{ B weights }

type packParams struct {
	N, K   int32
	Strips kernel.Divisor
	B      weightParams
}

func (packKernel) Name() string { return "mixed_pack" }

func (k packKernel) Generate(b *ptx.Builder, p *packParams) {
	const warps = 8
	b.Threads = warps * kernel.WarpSize
	matrix, strip := p.Strips.DivMod(b.Block(0))
	start, sizeK := p.B.Prepared.strip(matrix, strip), b.Param(&p.K)
	// element reads what a tensor has for one of the strip's columns at a k, or 0 if that is out of bounds.
	element := func(t *tensorParams, size int, column, k ptx.Value) ptx.Value {
		n := strip.MulAdd(stripColumns, column)
		return kernel.LoadWords(ptx.Global(t.along(t.column(matrix, n), k)), size, n.Lt(b.Param(&p.N)).And(k.Lt(sizeK)))[0]
	}
	bits, chunkK := k.B.bits(), k.B.chunkK()
	b.For(b.Warp().Mul(chunkK), sizeK, warps*chunkK, func(first ptx.Value) {
		words := b.Vars(ir.VectorBytes/4, ptx.U32, 0)
		for pair := range chunkK / stepK * fragmentPairs {
			column, at := b.LaneRow().Add(pair%2*8), first.Add(b.LaneColumn()).Add(pair/2*8)
			low := element(&p.B.Values, 1, column, at)
			high := low.Shr(bits)
			if bits == 8 {
				high = element(&p.B.Values, 1, column, at.Add(1))
			}
			word := words[pair*bits/16]
			word.Set(word.Or(low.And(1<<bits - 1).Or(high.Shl(16)).Shl(pair * bits % 16)))
		}
		ptx.Global(start.Add(first.Div(chunkK).MulWide(chunkBytes)).Add(b.Lane().MulWide(ir.VectorBytes))).Store(words...)
	})
	for i, t := range k.B.Tables {
		if !t.present() {
			continue
		}
		entries, column := b.Int(1), b.Thread().Rem(stripColumns)
		if t.Span > 0 {
			entries = sizeK.Add(t.Span - 1).Div(t.Span)
		}
		own := start.Add(b.Param(&p.B.Prepared.TableOffsets[i])).Add(t.offsetInEntry(column).To(ptx.U64))
		b.For(b.Thread().Div(stripColumns), entries, b.Threads/stripColumns, func(entry ptx.Value) {
			size := t.Type.Size()
			kernel.StoreWords(ptx.Global(own.Add(entry.MulWide(t.entryBytes()))), size, element(&p.B.Tables[i], size, column, entry.Mul(t.Span)))
		})
	}
	if b.Arch.Has(ptx.DependentLaunch) { // a GEMM loads them as soon as this kernel's blocks have ended
		b.Emit("fence.acq_rel.gpu")
	}
}
