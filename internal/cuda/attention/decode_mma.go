package attention

import (
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// The decode kernel's GEMMs. K and V are widened in registers to a 16-bit type that holds them
// exactly. Under an f32 Q, every operand is split into BF16 parts whose sum it is.

// mmaType is the operands' type in QKᵀ for i = 0, and in PV for 1. P times V's scales could leave F16's range.
func (c config) mmaType(i int) ir.DType {
	if c.OperandTypes[0] == ir.F16 && (i == 0 || !c.Cache.Scales[1]) {
		return ir.F16
	}
	return ir.BF16
}

// operandParts is the number of parts of Q and P.
func (c config) operandParts() int {
	if c.OperandTypes[0] == ir.F32 {
		return kernel.BF16Parts
	}
	return 1
}

// split packs Q for i = 0, or P for 1, as the parts of an A operand.
func (d *decoder) split(i int, values []ptx.Value) [][]ptx.Value {
	if d.operandParts() > 1 {
		return splitByTruncation(values)
	}
	return [][]ptx.Value{kernel.Pack(d.mmaType(i), values...)}
}

// widenBytes converts bytes 0 and 2 of a word to one pair of a 16-bit type, and bytes 1 and 3 to another.
func widenBytes(word ptx.Value, from, to ir.DType) (pairs [2]ptx.Value) {
	b := word.Builder()
	fma := func(t ir.DType, x ptx.Value, factor uint32, y ptx.Value) ptx.Value {
		return b.Op("fma.rn."+t.String()+"x2", ptx.U32, x, b.Const(ptx.U32, factor*0x10001).InRegister(), y.InRegister())
	}
	switch {
	case from == ir.I8 && to == ir.F16: // (1024 + 128 + x) − 1152
		biased := word.Xor(uint32(0x80808080))
		for i, bytes := range []int{0x4240, 0x4341} {
			pairs[i] = fma(to, biased.Permute(b.Const(ptx.U32, 0x64), bytes), 0x3c00, b.Const(ptx.U32, uint32(0xe480e480)))
		}
		return pairs
	case from == ir.I8: // (128 + the low seven bits) − (128 + the sign bit)
		plus128 := func(x ptx.Value, mask uint32) ptx.Value { // given And and Or, ptxas would move the mask each time
			return b.Op("lop3.b32", ptx.U32, x, b.Const(ptx.U32, mask), b.Const(ptx.U32, 0x43004300), 0xf0&0xcc|0xaa)
		}
		for i := range pairs {
			x := word.Shr(8 * i)
			pairs[i] = fma(to, plus128(x, 0x00800080), 0xbf80, plus128(x, 0x007f007f))
		}
		return pairs
	case from == ir.E4M3 && b.Arch.Has(ptx.FP8Conversion):
		even, odd := word.Permute(word, 0x3120).Halves()
		pairs = [2]ptx.Value{b.Op("cvt.rn.f16x2.e4m3x2", ptx.U32, even), b.Op("cvt.rn.f16x2.e4m3x2", ptx.U32, odd)}
	case from == ir.E4M3: // in F16's fields, the number is 2⁸ too small; a magnitude of all ones carries into NaN's exponent
		for i, x := range []ptx.Value{word.Shl(8), word} {
			magnitude := x.Shr(1).And(0x3f803f80)
			bits := x.And(uint32(0x80008000)).Or(magnitude).Or(magnitude.Add(0x00800080).And(0x40004000))
			pairs[i] = fma(ir.F16, bits, 0x5c00, b.Const(ptx.U32, 0))
		}
	case from == ir.E5M2: // the high byte of an F16
		pairs = [2]ptx.Value{word.Shl(8).And(uint32(0xff00ff00)), word.And(uint32(0xff00ff00))}
	default:
		x := kernel.Unpack(from, ptx.F32, word)
		return [2]ptx.Value(kernel.Pack(to, x[0], x[2], x[1], x[3]))
	}
	for i := 0; to == ir.BF16 && i < len(pairs); i++ { // the high halves are exact, and prmt is faster than cvt
		x := kernel.Unpack(ir.F16, ptx.F32, pairs[i])
		pairs[i] = x[0].As(ptx.U32).Permute(x[1].As(ptx.U32), 0x7632)
	}
	return pairs
}

// cacheParts gives the parts of a 16-bit B operand. Only F16 under an f32 Q has two, and the second is always finite.
func (d *decoder) cacheParts(i int, words []ptx.Value) [][]ptx.Value {
	if d.OperandTypes[2+i] != ir.F16 || d.mmaType(i) == ir.F16 {
		return [][]ptx.Value{words}
	}
	values := kernel.Unpack(ir.F16, ptx.F32, words...)
	high := kernel.Pack(ir.BF16, values...)
	for j, x := range kernel.Unpack(ir.BF16, ptx.F32, high...) {
		values[j] = values[j].Sub(x).Min(256) // which turns ∞ − ∞ into a number
	}
	return [][]ptx.Value{high, kernel.Pack(ir.BF16, values...)}
}

// multiplyParts adds the product of two 16×16 blocks to acc. Tensor cores truncate, so the
// products of parts are summed apart, the smallest first, and then added with one rounding.
func (d *decoder) multiplyParts(i int, acc ptx.Accumulator, a, b [][]ptx.Value) {
	t, sum := map[ir.DType]ptx.OperandType{ir.F16: ptx.F16, ir.BF16: ptx.BF16}[d.mmaType(i)], acc
	if len(a) > 1 {
		sum = d.b.NewAccumulator(ptx.F32, acc.N())
	}
	for order := len(a) - 1; order >= 0; order-- {
		for j := range min(order+1, len(b)) {
			mma16x16(t, sum, a[order-j], b[j])
		}
	}
	if len(a) > 1 {
		addTo(acc, sum)
	}
}

// floatBlock loads 16×16 of an f32 K or V, in the order of a B operand's elements.
func (d *decoder) floatBlock(i int, tile ptx.Value, key, dim int) (values []ptx.Value) {
	at := func(row, column ptx.Value, down, across int) ptx.Address {
		bytes := 4 * (dim + across)
		offset := ptx.Swizzle(row.Mul(rowBytes).Add(column.Mul(4)), rowBytes).Xor(bytes % rowBytes)
		return ptx.Shared(tile.Add(offset)).Plus((bytes/rowBytes*d.BlockN + key + down) * rowBytes)
	}
	n, k := d.b.LaneRow(), d.b.LaneColumn()
	for word := range 4 {
		if i == 0 {
			values = append(values, at(n, k, word/2*8, word%2*8).LoadVector(ptx.F32, 2)...)
		} else {
			values = append(values, at(k, n, word%2*8, word/2*8).Load(ptx.F32), at(k.Add(1), n, word%2*8, word/2*8).Load(ptx.F32))
		}
	}
	return values
}

// blockWidth is how much of the head dimension cacheBlocks loads.
func (c config) blockWidth(i int) int { return max(ptx.MMAKBytes/c.OperandTypes[2+i].Size(), mmaK) }

// cacheBlocks loads 16 keys of K or V, and gives the parts of a B operand for each 16 of the head dimension.
func (d *decoder) cacheBlocks(i int, tile fragments, key, dim int) [][][]ptx.Value {
	t := d.OperandTypes[2+i]
	if t == ir.F32 {
		return [][][]ptx.Value{splitByTruncation(d.floatBlock(i, tile.tile, key, dim))}
	}
	words := tile.load(key, dim*t.Size()/2, i == 1)
	if t.Size() == 2 {
		return [][][]ptx.Value{d.cacheParts(i, words)}
	}
	var w [4][2]ptx.Value
	for j, word := range words {
		w[j] = widenBytes(word, t, d.mmaType(i))
	}
	if i == 0 { // a word is four elements of one key
		return [][][]ptx.Value{{{w[0][0], w[0][1], w[2][0], w[2][1]}}, {{w[1][0], w[1][1], w[3][0], w[3][1]}}}
	}
	// A word is two elements of two keys, so the output has its even columns first.
	return [][][]ptx.Value{{{w[0][0], w[1][0], w[0][1], w[1][1]}}, {{w[2][0], w[3][0], w[2][1], w[3][1]}}}
}

func (d *decoder) queriesTimesKeys(scores ptx.Accumulator, tile ptx.Value) {
	keys, step := d.fragmentsOf(tile, d.BlockN, false), d.blockWidth(0)
	for dim := 0; dim < d.HeadDims[0]; dim += step {
		queries := make([][][]ptx.Value, step/mmaK)
		for part := range d.operandParts() {
			rows := d.fragmentsOf(d.queries.Add(part*d.decodeKernel.queryPartBytes()), warpRows, true)
			for j := range queries {
				queries[j] = append(queries[j], rows.load(0, dim+j*mmaK, false))
			}
		}
		for key := 0; key < d.BlockN; key += 16 {
			for j, block := range d.cacheBlocks(0, keys, key, dim) {
				d.multiplyParts(0, scores.Columns(key, 16), queries[j], block)
			}
		}
	}
}

func (d *decoder) weightsTimesValues(acc ptx.Accumulator, p [][]ptx.Value, tile ptx.Value) {
	values := d.fragmentsOf(tile, d.BlockN, true)
	for key := 0; key < d.BlockN; key += mmaK {
		var weights [][]ptx.Value
		for _, part := range p {
			weights = append(weights, part[key/4:][:4])
		}
		for dim := 0; dim < d.HeadDims[1]; dim += d.blockWidth(1) {
			for j, block := range d.cacheBlocks(1, values, key, dim) {
				d.multiplyParts(1, acc.Columns(dim+16*j, 16), weights, block)
			}
		}
	}
}
