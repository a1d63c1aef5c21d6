package tenslet

import (
	"cmp"
	"slices"

	"github.com/tenslet/tenslet/internal/ir"
)

// Packing says how 4-bit numbers lie in a U8 tensor: two to a byte along a
// product's K, the first in the low bits. The zero value is no packing.
type Packing uint8

// The packings.
const (
	PackedInt4  = Packing(ir.Int4)  // −8 to 7, in two's complement
	PackedUint4 = Packing(ir.Uint4) // 0 to 15
	PackedE2M1  = Packing(ir.E2M1)  // the 4-bit float of MXFP4 and NVFP4
)

// Scaled is an operand of [Graph.ScaledMatmul], whose elements are (Values − ZeroPoints) · Scales.
type Scaled struct {
	// Values is I8, U8 or a float of up to 32 bits.
	Values  Value
	Packing Packing
	// Scales and ZeroPoints are optional, and only integers have ZeroPoints. Each has an element for each
	// block of the last two axes, and broadcasts. A U8 scale x stands for 2^(x−127), as in the MX formats.
	Scales, ZeroPoints Value
	// Block is the size of a block along those axes, in unpacked elements: {M, K} for a, and {K, N} for b. The
	// last block may be short. 0 divides the axis evenly among the scales, so it cannot catch transposed ones.
	Block [2]int
}

// ScaledMatmul holds the options of [Graph.ScaledMatmul].
type ScaledMatmul struct {
	// QuantizeA allows a float a to be rounded to 8 significant bits, which is faster: on a CPU to integers,
	// with a scale for each block of a row, and on NVIDIA to BF16. [Options.Exact] overrides it.
	QuantizeA bool
	// GroupEnds makes a grouped GEMM, as in a mixture of experts. It is I32 [groups], for up to 1,024, and
	// holds the cumulative sum of their sizes. a is [M, K] and b is [groups, K, N]. A row is multiplied by
	// the first group whose end exceeds its index; rows past every end give zeros.
	// If b is [K, N], the groups divide K in that way instead, as the gradient of their weights needs,
	// and the result is [groups, M, N]. Both operands must then be floats.
	GroupEnds Value
}

// ScaledMatmul is [Graph.Matmul] for operands that differ in type or are quantised. The result has
// a's type if that is F16 or BF16, and is otherwise F32; but integers with no scales give an exact I32,
// and their zero points must not vary along K. Each operand has 2 to 6 dimensions. It is fastest if b
// comes from Params, and has no gradient.
func (g *Graph) ScaledMatmul(a, b Scaled, m ScaledMatmul) Value {
	const name = "scaled-matmul"
	if !g.require(name, "a", a.Values) || !g.require(name, "b", b.Values) || !g.optional(name, a.Scales, a.ZeroPoints, b.Scales, b.ZeroPoints, m.GroupEnds) {
		return Value{g: g}
	}
	op := &ir.ScaledMatmul{
		A: a.Values.tensor, AScale: a.Scales.tensor, AZero: a.ZeroPoints.tensor, APacking: ir.Packing(a.Packing), ABlockM: a.Block[0], ABlockK: a.Block[1],
		B: b.Values.tensor, BScale: b.Scales.tensor, BZero: b.ZeroPoints.tensor, BPacking: ir.Packing(b.Packing), BBlockK: b.Block[0], BBlockN: b.Block[1],
		Ends: m.GroupEnds.tensor, QuantizeA: m.QuantizeA,
	}
	result, err := op.BroadcastBatches()
	if err != nil {
		return g.failf("%s: %w", name, err)
	}
	op.C = g.temp(result)
	g.add(op)
	return g.exactIfInteger(g.value(op.C))
}

// setQuantizeA applies the options that override each product's own.
func (o Options) setQuantizeA(program *ir.Graph) {
	for _, op := range program.Ops {
		if m, ok := op.(*ir.ScaledMatmul); ok && m.A.Type.IsWideFloat() && m.B.Type.IsInteger() {
			m.QuantizeA = (m.QuantizeA || o.QuantizeActivations) && !o.Exact
		}
	}
}

// Quantization describes the integers of [Graph.QuantizeWeights].
type Quantization struct {
	// Bits is 4 or 8.
	Bits int
	// Block is how many weights along K share a scale; 0 means all. The CPU's kernels want a multiple of 32.
	Block int
	// ZeroPoints maps each block's range, extended to hold 0, onto unsigned integers.
	// Otherwise the integers are signed, and the weight of largest magnitude maps to −8 or −128, so a scale may be negative.
	ZeroPoints bool
}

// QuantizeWeights rounds the weights w[…, K, N] to the nearest integers on F32 scales, as the b
// of [Graph.ScaledMatmul]. If w is a Param that happens once. With 4 bits, K must be even.
// A block that holds a NaN or an infinity gives NaN.
func (g *Graph) QuantizeWeights(w Value, q Quantization) Scaled {
	if g.require("quantize-weights", "w", w) {
		switch t := w.tensor; {
		case q.Bits != 4 && q.Bits != 8 || q.Block < 0:
			g.failf("quantize-weights: Bits is %d and Block %d; Bits must be 4 or 8, and Block cannot be negative", q.Bits, q.Block)
		case t.Rank < 2 || t.Rank > ir.MaxRank-2 || t.Count() == 0 || !t.Type.IsFloat() || q.Bits == 4 && t.Dims[t.Rank-2]%2 != 0:
			g.failf("quantize-weights: w is %v; it must be floats of shape […, K, N] with 2 to %d dimensions, not empty, and with an even K for 4 bits", w, ir.MaxRank-2)
		}
	}
	if !g.own() {
		return Scaled{Values: Value{g: g}}
	}
	x := w.T().converted(ir.F32)
	outer, k := x.Shape()[:x.tensor.Rank-1], x.tensor.Dims[x.tensor.Rank-1]
	size := min(cmp.Or(q.Block, k), k)
	blocks := (k + size - 1) / size
	along := func(v Value, dims ...int) Value { return v.Reshape(slices.Concat(outer, dims)...) }
	if blocks*size > k {
		x = g.Pad(x, Pad{After: append(make([]int, len(outer)), blocks*size-k)})
	}
	x = along(x, blocks, size)
	zero, levels := g.Const(0), float64(int(1)<<q.Bits)
	low, high := g.Reduce(x, Reduce{By: Min, Axes: []int{-1}}).Min(zero), g.Reduce(x, Reduce{By: Max, Axes: []int{-1}}).Max(zero)
	scale, least, t := low.Neg().Greater(high).Select(low, high).Div(g.Const(-levels/2)), -levels/2, I8
	if q.ZeroPoints {
		half := g.Const(0.5) // high − low could overflow
		scale, least, t = high.Mul(half).Sub(low.Mul(half)).Div(g.Const((levels-1)/2)), 0, U8
	}
	s := Scaled{Scales: along(scale, blocks).T(), Block: [2]int{size, 1}}
	divisor := scale.Equal(zero).Select(g.Const(1), scale)
	if x = x.Div(divisor).Round(); q.ZeroPoints {
		point := low.Neg().Div(divisor).Round()
		x, s.ZeroPoints = x.Add(point), along(point.Cast(U8), blocks).T()
	}
	x = along(x.Max(g.Const(least)).Min(g.Const(least+levels-1)).Cast(t), blocks*size).Slice(-1, 0, k)
	if q.Bits == 4 {
		nibble := func(i int) Value {
			v := x.Slice(-1, i, k).Step(-1, 2)
			return v.Less(zero).Select(v.Add(g.Const(16)), v)
		}
		if x, s.Packing = nibble(1).Mul(g.Const(16)).Add(nibble(0)).Cast(U8), PackedInt4; q.ZeroPoints {
			s.Packing = PackedUint4
		}
	}
	s.Values = x.T()
	return s
}
