package igemm

import (
	"math"

	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// indirectForm is the compile-time part of an ir.IndirectMatrix. Its Type is 0 if the matrix is absent.
type indirectForm struct {
	Type, Leading ir.DType
	Packing       ir.Packing
	Layout        ir.IndirectLayout
	// Shared says that the parameter is the matrix's address, and not that of a vector of addresses.
	Shared bool
}

// A scale applies in one of three places: to elements as they are widened, to each k-tile's sums, or to the whole sums.
func (f indirectForm) scalesElements() bool { return f.Layout >= ir.SwizzledScales16 }
func (f indirectForm) scalesKTiles() bool   { return f.Layout >= ir.Scales1x128 && !f.scalesElements() }
func (f indirectForm) scalesSums() bool     { return f.Type != 0 && f.Layout < ir.Scales1x128 }

func (f indirectForm) variesInTile() bool { return f.Layout == ir.PerRow || f.Layout == ir.Scales1x128 }

func (f indirectForm) bits() int { return 8 * f.Type.Size() / f.Packing.PerElement() }

// indirectMatrix is one group's matrix. One at a null address has no rows.
type indirectMatrix struct {
	indirectForm
	base, leading, rows, columns ptx.Value
}

// integerAt reads an element of a vector of integers as a U64, or 0 where valid is false.
func integerAt(vector ptx.Value, t ir.DType, index, valid ptx.Value) ptx.Value {
	at := ptx.Global(vector.Add(index.MulWide(t.Size())))
	if t == ir.I32 {
		return at.LoadOr(ptx.S32, 1, valid, 0)[0].To(ptx.S64).As(ptx.U64)
	}
	return at.LoadOr(ptx.U64, 1, valid, 0)[0]
}

// offset is that of element (i, j), as a U64.
func (x indirectMatrix) offset(i, j ptx.Value) ptx.Value {
	paddedBlocks := func(block int) ptx.Value { return x.columns.Add(4*block - 1).Div(4 * block).Mul(4) }
	switch x.Layout {
	case ir.OneNumber:
		return i.Builder().Const(ptx.U64, 0)
	case ir.PerRow:
		return i.To(ptx.U64)
	case ir.PerColumn:
		return j.To(ptx.U64)
	case ir.RowMajor:
		return i.To(ptx.U64).MulAdd(x.leading, j.To(ptx.U64))
	case ir.ColumnMajor:
		return j.To(ptx.U64).MulAdd(x.leading, i.To(ptx.U64))
	case ir.Scales1x128:
		return j.Div(128).MulWide(x.rows).Add(i.To(ptx.U64))
	case ir.Scales128x128:
		return i.Div(128).MulWide(paddedBlocks(128)).Add(j.Div(128).To(ptx.U64))
	}
	size := 16 << (x.Layout - ir.SwizzledScales16)
	block := j.Div(size)
	inRow := block.And(-4).Mul(128).Add(block.And(3)).To(ptx.U64)
	inTile := i.And(31).MulAdd(16, i.Shr(5).And(3).Mul(4)).To(ptx.U64)
	return i.And(-128).MulWide(paddedBlocks(size)).Add(inTile).Add(inRow)
}

// bytes is the distance to the byte that holds an offset's element.
func (x indirectMatrix) bytes(offset ptx.Value) ptx.Value {
	return offset.Div(x.Packing.PerElement()).Mul(x.Type.Size())
}

func (x indirectMatrix) at(offset ptx.Value) ptx.Address {
	return ptx.Global(x.base.Add(x.bytes(offset)))
}

func (x indirectMatrix) has(i, j ptx.Value) ptx.Value { return i.Lt(x.rows).And(j.Lt(x.columns)) }

// load reads an element, or 0 outside the matrix.
func (x indirectMatrix) load(i, j ptx.Value, as ptx.Type) ptx.Value {
	offset := x.offset(i, j)
	if x.Packing == ir.E2M1 {
		return decodeE2M1(x.code(offset, x.has(i, j))).To(as)
	}
	return kernel.Load(x.at(offset), x.Type, 1, as, x.has(i, j))[0]
}

// code reads the bits of an element of up to 32.
func (x indirectMatrix) code(offset, valid ptx.Value) ptx.Value {
	word := kernel.LoadWords(x.at(offset), x.Type.Size(), valid)[0]
	if x.Packing != ir.Unpacked {
		return word.Shr(offset.To(ptx.U32).And(1).Mul(4)).And(15)
	}
	return word
}

// decodeE2M1 converts the low four bits. Placed in an F32's fields, they lack only the difference of the biases.
func decodeE2M1(code ptx.Value) ptx.Value {
	return code.And(7).Shl(22).Or(code.And(8).Shl(28)).As(ptx.F32).Mul(0x1p126)
}

// loadScale is load as F32, with a U8 as E8M0.
func (x indirectMatrix) loadScale(i, j ptx.Value) ptx.Value {
	if x.Type != ir.U8 {
		return x.load(i, j, ptx.F32)
	}
	exponent := kernel.LoadWords(x.at(x.offset(i, j)), 1, x.has(i, j))[0]
	return exponent.Ne(255).Select(exponent.Shl(23).Max(1<<22).As(ptx.F32), math.NaN())
}

func (x indirectMatrix) store(i, j, value ptx.Value) {
	at, words := x.at(x.offset(i, j)), kernel.Pack(x.Type, value)
	i.Builder().When(x.has(i, j), func() { kernel.StoreWords(at, x.Type.Size(), words...) })
}

// indirectCopier copies the k-tiles of A or B to a swizzledTile, with zeros outside the matrix.
type indirectCopier struct {
	tile          swizzledTile
	staged        ir.DType
	source, scale indirectMatrix
	row, k        ptx.Value // of the thread's first vector, in the first k-tile
	step          int       // the rows between its vectors
	// vectorised says that each vector is aligned, and wholly inside or outside the matrix.
	vectorised ptx.Value
	// start is the address of the first vector, and stride the bytes between vectors.
	start, stride ptx.Value
}

func newIndirectCopier(t swizzledTile, staged ir.DType, source, scale indirectMatrix, firstRow ptx.Value) indirectCopier {
	row, k, step := t.position(firstRow.Builder().Thread())
	c, contiguous := indirectCopier{tile: t, staged: staged, source: source, scale: scale, row: firstRow.Add(row), k: k, step: step}, source.rows
	if t.kMajor {
		contiguous = source.columns
	}
	c.vectorised = source.leading.Or(contiguous.To(ptx.U64)).And(c.vector() - 1).Or(source.base.And(c.sourceBytes() - 1)).Eq(0)
	b := row.Builder()
	c.start, c.stride = source.base.Add(source.bytes(source.offset(c.row, k))), source.bytes(source.offset(b.Int(step), b.Int(0)))
	return c
}

// vector is the number of elements in 16 bytes of the tile, and sourceBytes their size in global memory.
func (c indirectCopier) vector() int      { return ir.VectorBytes / c.tile.size }
func (c indirectCopier) sourceBytes() int { return c.vector() * c.source.bits() / 8 }

// element returns the coordinates of element e of the vector that starts at (row, k).
func (c indirectCopier) element(row, k ptx.Value, e int) (ptx.Value, ptx.Value) {
	if c.tile.kMajor {
		return row, k.Add(e)
	}
	return row.Add(e), k
}

// fetch starts copying the k-tile that begins at first. Only aligned vectors of the staged type go by cp.async.
func (c indirectCopier) fetch(stage, first ptx.Value) {
	b, t, x, k := stage.Builder(), c.tile, c.source, first.Add(c.k)
	own := stage.Add(ptx.Swizzle(b.Thread().Mul(ir.VectorBytes), t.rowBytes))
	destination := func(i ptx.Value) ptx.Address {
		return ptx.Shared(i.MulAdd(t.threads*ir.VectorBytes, own)).Plus(t.offset)
	}
	b.IfElse(c.vectorised, func() {
		var loaded [][]ptx.Value
		address := c.start.Add(x.bytes(x.offset(b.Int(0), first)))
		for i := range t.copies() {
			row, from := c.row.Add(i*c.step), ptx.Global(address)
			if address = address.Add(c.stride); x.Type == c.staged {
				b.CopyAsync(destination(b.Int(i)), from, ir.VectorBytes, x.has(row, k))
			} else {
				loaded = append(loaded, c.widen(kernel.LoadWords(from, c.sourceBytes(), x.has(row, k)), row, k))
			}
		}
		for i, words := range loaded {
			destination(b.Int(i)).Store(words...)
		}
	}, func() {
		b.For(b.Int(0), t.copies(), 1, func(i ptx.Value) {
			row := i.MulAdd(c.step, c.row)
			destination(i).Store(c.widen(c.gather(row, k), row, k)...)
		})
	})
}

// gather loads a vector's words an element at a time.
func (c indirectCopier) gather(row, k ptx.Value) []ptx.Value {
	x, bits := c.source, c.source.bits()
	words, first := make([]ptx.Value, c.sourceBytes()/4), x.offset(row, k)
	for e := range c.vector() {
		value := x.code(first.Add(e), x.has(c.element(row, k, e)))
		if word := &words[e*bits/32]; word.Valid() {
			*word = word.Or(value.Shl(e * bits % 32))
		} else {
			*word = value
		}
	}
	return words
}

// widen converts a vector's words to the staged type, times any scales of 8 bits. Their products are exact in bf16.
func (c indirectCopier) widen(words []ptx.Value, row, k ptx.Value) []ptx.Value {
	if c.source.Type == c.staged {
		return words
	}
	var values []ptx.Value
	if c.source.Packing == ir.Unpacked {
		values = kernel.Unpack(c.source.Type, ptx.F32, words...)
	}
	for e := len(values); e < c.vector(); e++ {
		values = append(values, decodeE2M1(words[0].Shr(4*e)))
	}
	var scale ptx.Value
	for e := 0; c.scale.scalesElements() && e < len(values); e++ {
		if e == 0 || !c.tile.kMajor {
			scale = c.scale.loadScale(c.element(row, k, e))
		}
		values[e] = values[e].Mul(scale)
	}
	return kernel.Pack(c.staged, values...)
}
