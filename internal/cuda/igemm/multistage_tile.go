package igemm

import (
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// swizzledTile is one operand's part of a stage of multistageKernel, in rows of 64 or 128 bytes that are swizzled
// as ptx.Swizzle says. A K-major tile has a row for each index of M or N. An MN-major one is a
// sequence of panels, each with a row for each index of K. Either way, thread t copies the vectors
// t, t + threads, …, and they all have the same k: it decodes one index of K for each k-tile.
type swizzledTile struct {
	kMajor          bool
	extent, extentK int
	size            int // of an element
	rowBytes        int
	threads         int
	offset          int // in the stage
}

func (k multistageKernel) swizzledTile(l operandLoad, extent, offset int) swizzledTile {
	t := swizzledTile{l.KMajor, extent, k.Tile.K, k.MMAType.Size(), k.kBytes(), k.threads(), offset}
	if !t.kMajor {
		t.rowBytes = min(t.threads/t.extentK*ir.VectorBytes, extent*t.size, swizzleBytes)
	}
	return t
}

// efficient reports whether the tile's rows are long enough to load whole pairs of sectors, and to be read with no bank conflicts.
func (t swizzledTile) efficient() bool {
	return t.rowBytes == swizzleBytes || t.rowBytes == swizzleBytes/2 && (t.kMajor || t.size == 2)
}

// copies is the number of vectors that each thread copies.
func (t swizzledTile) copies() int { return t.extent * t.extentK * t.size / ir.VectorBytes / t.threads }

// position returns where a thread's first vector lies in the tile, and how far apart along M or N its vectors are.
func (t swizzledTile) position(thread ptx.Value) (index, k ptx.Value, step int) {
	lanes, vector := t.rowBytes/ir.VectorBytes, ir.VectorBytes/t.size
	row, along := thread.Div(lanes), thread.Rem(lanes).Mul(vector)
	if t.kMajor {
		return row, along, t.threads / lanes
	}
	if k = row.Rem(t.extentK); t.size == 4 {
		// Row 2q + h of each eight holds k = q + 4h, which puts the words of one fragment in different banks.
		k = k.And(-8).Add(k.Shr(1).And(3)).Add(k.And(1).Mul(4))
	} else if t.size == 8 {
		// The ks that reader gives one instruction lie two rows apart.
		k = k.And(4).Mul(2).Add(k.And(8).Shr(1)).Add(k.And(1).Mul(2)).Add(k.Shr(1).And(1))
	}
	return row.Div(t.extentK).MulAdd(lanes*vector, along), k, t.threads / t.extentK * vector
}

// reader returns a function that loads a warp's fragments for one instruction's K, for count rows of M or N from first on.
// Each 16 rows are four 8-row matrices, which mma.sync takes along M first for A, and along K first for B.
func (t swizzledTile) reader(first ptx.Value, count int, isA bool) func(stage ptx.Value, step int) []ptx.Value {
	lane := first.Builder().Lane()
	halfMN, halfK := lane.Shr(3).And(1), lane.Shr(4)
	if !isA {
		halfMN, halfK = halfK, halfMN
	}
	// own is the lane's offset for the first fragment. The others differ by an exclusive or within a row, and by whole rows.
	var own ptx.Value
	at := func(stage ptx.Value, row, inRow int) ptx.Address {
		return ptx.Shared(stage.Add(own.Xor(inRow % t.rowBytes))).Plus(t.offset + (inRow/t.rowBytes*t.extentK+row)*t.rowBytes)
	}
	offset := func(row, inRow ptx.Value) ptx.Value {
		return ptx.Swizzle(inRow.Div(t.rowBytes).MulAdd(t.extentK, row).MulAdd(t.rowBytes, inRow.Rem(t.rowBytes)), t.rowBytes)
	}
	var load func(stage ptx.Value, index, step int) []ptx.Value
	switch {
	case t.size == 8:
		// In step s, a quad takes k = 2s + {0, 1, 8, 9} of the 16, which lie in different banks.
		quad := lane.And(3)
		if own = offset(quad.Mul(2), first.Add(lane.Shr(2)).Mul(8)); t.kMajor {
			own = offset(first.Add(lane.Shr(2)), quad.Shr(1).MulAdd(8, quad.And(1)).Mul(8))
		}
		load = func(stage ptx.Value, index, step int) (words []ptx.Value) {
			for _, i := range [...]int{index, index + 8} {
				row, inRow := step/2*8+step%2, 8*i^step%2*ir.VectorBytes
				if t.kMajor {
					row, inRow = i, step*ir.VectorBytes
				}
				words = append(words, at(stage, row, inRow).Load(ptx.F64))
			}
			return words
		}
	case t.kMajor:
		own = offset(halfMN.MulAdd(8, first).Add(lane.And(7)), halfK.Mul(ir.VectorBytes))
		load = func(stage ptx.Value, index, step int) []ptx.Value {
			return at(stage, index, step*ptx.MMAKBytes).LoadMatrices(4, false)
		}
	case t.size == 2:
		own = offset(halfK.MulAdd(8, lane.And(7)), halfMN.MulAdd(8, first).Mul(2))
		load = func(stage ptx.Value, index, step int) []ptx.Value {
			if count&(count-1) != 0 { // then first has bits in common with index
				own, index = offset(halfK.MulAdd(8, lane.And(7)), halfMN.MulAdd(8, first).Add(index).Mul(2)), 0
			}
			return at(stage, 16*step, 2*index).LoadMatrices(4, true)
		}
	default: // ldmatrix transposes only 16-bit elements
		own = offset(lane.And(3).Mul(2), first.Add(lane.Shr(2)).Mul(4))
		load = func(stage ptx.Value, index, step int) (words []ptx.Value) {
			for i := range 4 {
				mn, k := i%2, i/2
				if !isA {
					mn, k = k, mn
				}
				words = append(words, at(stage, 8*step+k, 4*(index+8*mn)^k*ir.VectorBytes).Load(ptx.U32))
			}
			return words
		}
	}
	return func(stage ptx.Value, step int) (words []ptx.Value) {
		for index := 0; index < count; index += 16 {
			words = append(words, load(stage, index, step)...)
		}
		return words
	}
}

// parts is the number of copies that each 16 bytes take: 1 or 2.
func (l operandLoad) parts() int { return ir.VectorBytes / (l.Vector * l.Type.Size()) }

// tileCopier copies one operand's k-tiles to a swizzledTile. What M or N adds to each vector's
// offset and coordinates is computed once, before the mainloop.
type tileCopier struct {
	tile swizzledTile
	operandLoad
	x      *indexer
	base   ptx.Value
	parts  []vectorPart
	cached bool
}

// vectorPart is the whole, or one half, of each of a thread's 16-byte vectors.
type vectorPart struct {
	k, own  ptx.Value // its k in a k-tile, and its offset in a stage
	fixed   []dimTerms
	waiting [][]ptx.Value // without cp.async, its words of the k-tile on its way
}

func newTileCopier(t swizzledTile, x *indexer, l operandLoad, base ptx.Value, dim gemmDim, start ptx.Value) *tileCopier {
	b := x.b
	c := &tileCopier{tile: t, operandLoad: l, x: x, base: base, parts: make([]vectorPart, l.parts())}
	// Past the end of M or N it copies earlier vectors again, which needs no predicate: those results are dropped.
	// They are reflected in the last one, since L2 serves the copies of a single vector one at a time.
	last := b.Param(&x.p.Size[dim]).Sub(1)
	if !t.kMajor {
		last = last.And(-l.Vector)
	}
	for i := range c.parts {
		index, k, step := t.position(b.Thread())
		part := vectorPart{k: k, own: ptx.Swizzle(b.Thread().Mul(ir.VectorBytes), t.rowBytes)}
		if len(c.parts) > 1 {
			half := b.Thread().Shr(3).And(1).Xor(i) // so that 16 lanes write to different banks
			if part.own = half.MulAdd(ir.VectorBytes/2, part.own); t.kMajor {
				part.k = half.MulAdd(l.Vector, k)
			} else {
				index = half.MulAdd(l.Vector, index)
			}
		}
		for j := range t.copies() {
			reflected := last.Sub(last.Sub(start).Sub(index).Sub(j * step).Unary("abs")).Max(0)
			if part.fixed = append(part.fixed, x.mapsAt(l.Access, dim, x.decode(dim, reflected), true)); !b.Arch.Has(ptx.AsyncCopy) {
				part.waiting = append(part.waiting, b.Vars(4/len(c.parts), ptx.U32, 0))
			}
		}
		c.parts[i] = part
	}
	return c
}

func (c *tileCopier) destination(stage ptx.Value, part vectorPart, i int) ptx.Address {
	return ptx.Shared(stage.Add(part.own)).Plus(c.tile.offset + i*c.tile.threads*ir.VectorBytes)
}

// fetch starts copying the k-tile that begins at first, with zeros from end on.
func (c *tileCopier) fetch(stage, first, end ptx.Value) {
	for _, part := range c.parts {
		x, k := c.x, first.Add(part.k)
		moving, wanted := x.mapsAt(c.Access, dimK, x.decode(dimK, k), false), k.Lt(end)
		column := pointerAt(c.base, moving[0], c.Type)
		for i, fixed := range part.fixed {
			from, inBounds := elementAt(column, fixed[0], c.Type).ReadOnly(), wanted
			if c.Access.Bounds > 0 {
				inBounds = inBounds.And(x.inBounds(c.Access, fixed, moving))
			}
			switch to, bytes := c.destination(stage, part, i), ir.VectorBytes/len(c.parts); {
			case part.waiting != nil:
				setEach(part.waiting[i], from.LoadOr(ptx.U32, bytes/4, inBounds, 0))
			case c.cached:
				x.b.CopyAsyncCached(to, from, bytes, inBounds)
			default:
				x.b.CopyAsync(to, from, bytes, inBounds)
			}
		}
	}
}

// finish stores the k-tile that waits in registers, if there is one.
func (c *tileCopier) finish(stage ptx.Value) {
	for _, part := range c.parts {
		for i, words := range part.waiting {
			c.destination(stage, part, i).Store(words...)
		}
	}
}
