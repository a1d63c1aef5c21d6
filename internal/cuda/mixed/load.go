package mixed

import (
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

const lineBytes = 128

// loader starts copying one operand's part of the k-tile at k to a stage. It returns the stores of what it holds in registers.
type loader func(k, stage ptx.Value) (stores []func())

// piece is what a thread copies of each k-tile in one go: a 16-byte vector, or one scale.
type piece struct {
	from ptx.Value // the global address, for the k-tile at 0
	to   ptx.Value // the offset in a stage
	// The piece is within the operand in the k-tiles that start before end. In the others it is zeros.
	end ptx.Value
}

// endOf is a piece's end, given its k within a k-tile and whether its other coordinates are in bounds.
func (h *block) endOf(k, inBounds ptx.Value) ptx.Value { return inBounds.Select(h.endK.Sub(k), 0) }

// tileCopy is a thread's share of a tile.
type tileCopy struct {
	pieces []piece
	// repeats locates the vectors that are copied with each piece, itself included.
	repeats []repeat
	// exists is false in the threads that are left over.
	exists ptx.Value
}

// repeat is the distance from a piece to a vector further along its row. Being constant, it takes no registers.
type repeat struct{ from, to, k int }

// divide deals rows × perRow pieces out to the threads, and has describe locate each. Both are powers of two.
func (h *block) divide(rows, perRow int, describe func(row, i ptx.Value) piece) tileCopy {
	c, thread := tileCopy{repeats: []repeat{{}}, exists: h.b.True()}, h.b.Thread()
	for first := 0; first < rows*perRow; first += h.threads() {
		c.pieces = append(c.pieces, describe(thread.Div(perRow).Add(first/perRow), thread.Rem(perRow).Add(first%perRow)))
	}
	if rows*perRow < h.threads() {
		c.exists = thread.Lt(rows * perRow)
	}
	return c
}

// passBytes is how much of each row the threads copy at once: no less than a cache line, if the row has that.
func (t tiling) passBytes(rows, rowBytes int) int {
	return min(max(t.threads()/rows*ir.VectorBytes, lineBytes), rowBytes)
}

// divideRows is divide for rows of vectors along K, where a thread takes several of one row. Both functions are given an offset in the row.
func (h *block) divideRows(rows, rowBytes int, describe func(row, at ptx.Value) piece, repeatAt func(at int) repeat) tileCopy {
	pass := h.passBytes(rows, rowBytes)
	c := h.divide(rows, pass/ir.VectorBytes, func(row, i ptx.Value) piece { return describe(row, i.Mul(ir.VectorBytes)) })
	for at := pass; at < rowBytes; at += pass {
		c.repeats = append(c.repeats, repeatAt(at))
	}
	return c
}

// vectorLoader copies aligned vectors. offset gives the bytes from the k-tile at 0 to the one at k.
func (h *block) vectorLoader(c tileCopy, offset func(k ptx.Value) ptx.Value) loader {
	b := h.b
	return func(k, stage ptx.Value) (stores []func()) {
		moved := offset(k)
		for _, p := range c.pieces {
			source, target := ptx.Global(p.from.Add(moved)), ptx.Shared(stage.Add(p.to))
			for _, r := range c.repeats {
				from, to, valid := source.Plus(r.from), target.Plus(r.to), k.Add(r.k).Lt(p.end)
				if b.Arch.Has(ptx.AsyncCopy) {
					size := valid.Select(b.Int(ir.VectorBytes), 0) // CopyAsync would select under the predicate, which costs five instructions
					b.When(c.exists, func() { b.Emit("cp.async.cg.shared.global", to, from, ir.VectorBytes, size) })
					continue
				}
				words := kernel.LoadWords(from, ir.VectorBytes, valid.And(c.exists))
				stores = append(stores, func() { b.When(c.exists, func() { to.Store(words...) }) })
			}
		}
		return stores
	}
}

// gatherLoader copies vectors along K an element at a time. An element has size bytes, and holds perElement numbers.
func (h *block) gatherLoader(c tileCopy, size, perElement int, stride ptx.Value) loader {
	b := h.b
	return func(k, stage ptx.Value) []func() {
		b.For(b.Int(0), ir.VectorBytes/4, 1, func(word ptx.Value) {
			first := word.MulAdd(4/size*perElement, k)
			for _, p := range c.pieces {
				for _, r := range c.repeats {
					bits := b.Const(ptx.U32, 0)
					for i := range 4 / size {
						at := first.Add(r.k + i*perElement)
						from := ptx.Global(at.Div(perElement).To(ptx.U64).MulAdd(stride, p.from))
						bits = bits.Or(kernel.LoadWords(from, size, at.Lt(p.end).And(c.exists))[0].Shl(8 * size * i))
					}
					to := ptx.Shared(word.MulAdd(4, stage.Add(p.to))).Plus(r.to)
					b.When(c.exists, func() { to.Store(bits) })
				}
			}
		})
		return nil
	}
}

// activations describes A.
type activations struct {
	Type ir.DType
	// Terms is how many bf16s an f32 is split into, for the tensor cores. Three hold it exactly.
	Terms int
	// Gathered says that its rows are not made of aligned 16-byte vectors.
	Gathered bool
}

// Shared memory holds activations as panels of some rows × panelRowBytes, in wgmma's 128-byte swizzle.
const panelRowBytes = 128

// panels is a k-tile of activations, whose elements have size bytes.
type panels struct{ rows, size int }

// copied is what a stage holds.
func (k *gemmKernel) copied() panels { return panels{k.Rows, k.A.Type.Size()} }

// offset is where a byte of a row lies.
func (p panels) offset(row, at ptx.Value) ptx.Value {
	return at.Div(panelRowBytes).MulAdd(p.rows, row).MulAdd(panelRowBytes, at.Rem(panelRowBytes).Xor(row.Rem(8).Mul(ir.VectorBytes)))
}

// along is the address k elements along from an offset, whose own position has none of k's bits.
func (p panels) along(start, offset ptx.Value, k int) ptx.Address {
	at := k * p.size
	return ptx.Shared(start.Add(offset.Xor(at % panelRowBytes))).Plus(at / panelRowBytes * p.rows * panelRowBytes)
}

func (h *block) activationRepeat(at int) repeat { return repeat{at, at * h.Rows, at / h.A.Type.Size()} }

func (h *block) activationLoader() loader {
	size := h.A.Type.Size()
	stride := h.b.Const(ptx.U64, size)
	if h.A.Gathered {
		stride = h.b.Param(&h.p.StrideA)
	}
	c := h.divideRows(h.Rows, h.tileK()*size, func(row, at ptx.Value) piece {
		m, k := h.firstRow.Add(row), at.Div(size)
		start := kernel.Advance(h.b.Param(&h.p.Iter.Pointers[operandA]), h.rowCursor(m).Offsets(operandA)[0], h.A.Type)
		return piece{k.To(ptx.U64).MulAdd(stride, start), h.copied().offset(row, at), h.endOf(k, m.Lt(h.endRow))}
	}, h.activationRepeat)
	if h.A.Gathered {
		return h.gatherLoader(c, size, 1, stride)
	}
	return h.vectorLoader(c, func(k ptx.Value) ptx.Value { return k.MulWide(size) })
}
