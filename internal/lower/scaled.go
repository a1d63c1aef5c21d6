package lower

import (
	"errors"
	"math"
	"slices"
	"sync"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/quantize"
)

// hasOuterScales reports whether op multiplies 8-bit floats, with at most a scale for each row of A and each
// column of B, and has room for those in its epilogue.
func hasOuterScales(op *ir.ScaledMatmul) bool {
	isOuter := func(s ir.ScaledOperand) bool {
		last := s.Scale.Rank - 1
		return s.Values.Type.IsFP8() && (!s.Scale.Present() || s.Scale.Type.IsFloat() && s.Scale.Dims[last] == 1 && (s.Scale.Dims[last-1] == 1 || s.Block[0] == 1))
	}
	return !op.Ends.Present() && isOuter(op.Left()) && isOuter(op.Right()) && len(op.In)+3 <= ir.MaxFormulaInputs && len(op.Program.Nodes)+4 <= expr.MaxNodes
}

// scaleAccumulators applies outer scales in a Matmul's epilogue.
func scaleAccumulators(op *ir.ScaledMatmul) ([]backend.Choice, error) {
	if !hasOuterScales(op) {
		return nil, errors.New("it takes 8-bit floats whose scales do not vary along K")
	}
	var b expr.Builder
	epilogue, x := ir.Formula{In: slices.Clone(op.In), Scalars: op.Scalars}, b.Input(0)
	for _, scale := range []ir.Tensor{op.AScale, op.BScale} {
		if scale.Present() {
			epilogue.In = append(epilogue.In, scale.BroadcastLike(op.C.Desc))
			x = x.Mul(b.Input(len(epilogue.In)))
		}
	}
	if !op.Program.Empty() {
		scaled := x
		x = b.Inline(op.Program, func(n expr.Node) expr.Value {
			switch {
			case n.Op == expr.Scalar:
				return b.Scalar(n.Slot)
			case n.Op == expr.Index:
				return b.Index(n.Slot)
			case n.Slot == 0:
				return scaled
			}
			return b.Input(n.Slot)
		})[0]
	}
	if len(epilogue.In) > 0 || !op.Program.Empty() {
		epilogue.Program = b.Program(x)
	}
	return []backend.Choice{{Expand: func(g *ir.Graph) { g.Add(&ir.Matmul{A: op.A, B: op.B, C: op.C, Formula: epilogue}) }}}, nil
}

func dequantizeOperands(op *ir.ScaledMatmul) ([]backend.Choice, error) {
	if hasOuterScales(op) {
		return nil, errors.New("the scales can go in an epilogue")
	}
	return []backend.Choice{{Expand: func(g *ir.Graph) { scaledMatmul(g, op) }}}, nil
}

// scaledMatmul dequantises the operands, which for constants happens once, and multiplies them with a Matmul.
func scaledMatmul(g *ir.Graph, op *ir.ScaledMatmul) {
	a, b := op.Left(), op.Right()
	switch {
	case op.GroupsK():
		raggedKMatmul(g, op, a, b)
	case op.Ends.Present() && prefersTiles(op):
		tiledMatmul(g, op, a, b)
	case op.Ends.Present():
		groupedMatmul(g, op, a, b)
	default:
		multiplierOf(g, op, a)(b, op.C, op.Formula)
	}
}

// multiplierOf returns a function that adds c = epilogue(a·bᵀ). What depends only on a is computed once.
func multiplierOf(g *ir.Graph, op *ir.ScaledMatmul, a ir.ScaledOperand) func(b ir.ScaledOperand, c ir.Tensor, epilogue ir.Formula) {
	if op.Accumulator() == ir.I32 {
		left := centredBytes(g, a)
		return func(b ir.ScaledOperand, c ir.Tensor, epilogue ir.Formula) {
			accum := c.As(ir.I32)
			if !epilogue.Program.Empty() && ir.ComputeType(op) == ir.F32 {
				accum.Type = ir.F32
			}
			applyEpilogue(g, integerProduct(g, left, centredBytes(g, b), accum), c, epilogue)
		}
	}
	t := operandType(op)
	left := quantize.Dequantize(g, a, t)
	return func(b ir.ScaledOperand, c ir.Tensor, epilogue ir.Formula) {
		g.Add(&ir.Matmul{A: left, B: quantize.Dequantize(g, b, t).Transposed(), C: c, Formula: epilogue})
	}
}

// operandType is a 16-bit type if the operands can be multiplied in one, as tensor cores need, and otherwise F32.
func operandType(op *ir.ScaledMatmul) ir.DType {
	if op.RoundsB() {
		return op.A.Type
	}
	for _, t := range []ir.DType{ir.BF16, ir.F16} {
		if holds(t, op.Left()) && holds(t, op.Right()) {
			return t
		}
	}
	return ir.F32
}

// holds reports whether a 16-bit type has every dequantised value. BF16 has F32's range, and the 8 bits
// that a byte times a power of two needs; an E2M1 times an E4M3 has 6 bits, and lies between 2⁻¹⁰ and 2688.
func holds(t ir.DType, s ir.ScaledOperand) bool {
	switch {
	case s.Values.Type.Size() > 1 || s.Zero.Present():
		return s.IsPlain() && s.Values.Type == t
	case s.Scale.Type == ir.U8:
		return t == ir.BF16
	}
	return !s.Scale.Present() || s.Packing == ir.E2M1 && s.Scale.Type == ir.E4M3
}

func applyEpilogue(g *ir.Graph, accum, c ir.Tensor, epilogue ir.Formula) {
	if epilogue.Program.Empty() {
		epilogue.Program = expr.Copy()
	}
	epilogue.In = append([]ir.Tensor{accum}, epilogue.In...)
	g.Add(&ir.Map{Formula: epilogue, Out: []ir.Tensor{c}})
}

// byteOperand is an integer operand moved to I8, with what its zero point then is, unless that is 0.
type byteOperand struct {
	values, zero ir.Tensor
	// sums returns the sums along K.
	sums func() ir.Tensor
}

func centredBytes(g *ir.Graph, whole ir.ScaledOperand) byteOperand {
	s, shift := quantize.Distinct(whole), 0.0
	if s.K() == 0 {
		return byteOperand{}
	}
	values := quantize.Unpack(g, s)
	if unsigned := values; unsigned.Type == ir.U8 {
		shift = 128
		values = store(g, g.Temp(ir.Packed(ir.I8, s.Shape()...)), func(m *ir.MapBuilder) expr.Value { return m.Read(unsigned).Sub(m.Const(shift)) })
	}
	rows := rowReducer{Graph: g, shape: ir.Packed(ir.F64, s.Shape()...), axes: ir.AxesOf(values.Rank - 1)}
	o := byteOperand{values: values.BroadcastLike(ir.Packed(ir.I8, whole.Shape()...)), sums: sync.OnceValue(func() ir.Tensor {
		return rows.sum(func(m *ir.MapBuilder) expr.Value { return m.Read(values) })
	})}
	if s.Zero.Present() || shift != 0 {
		shape := rows.axes.Reduced(rows.shape)
		if row := shape.Rank - 2; !s.Zero.Present() || s.Zero.Dims[row] == 1 {
			shape.Dims[row] = 1
		}
		o.zero = g.Temp(shape.Packed())
		quantize.EachRegion(o.zero.Desc, [2]int{s.Block[0], 1}, func(elements, blocks func(ir.Tensor) ir.Tensor) {
			store(g, elements(o.zero), func(m *ir.MapBuilder) expr.Value { return m.ReadOr(blocks(s.Zero), 0).Sub(m.Const(shift)) })
		})
	}
	return o
}

// integerProduct is Σ (a − α)(b − β) = Σ a·b − α·Σ b − β·(Σ a − K·α), wrapped to 32 bits and stored as c says. The terms are exact in F64.
func integerProduct(g *ir.Graph, a, b byteOperand, c ir.Desc) ir.Tensor {
	out := g.Temp(c.Packed())
	if !a.values.Present() {
		g.Add(ir.Fill(out, ir.Fixed(0)))
		return out
	}
	if !a.zero.Present() && !b.zero.Present() {
		g.Add(&ir.Matmul{A: a.values, B: b.values.Transposed(), C: out})
		return out
	}
	products, k := g.Temp(out.As(ir.I32)), a.values.Dims[a.values.Rank-1]
	g.Add(&ir.Matmul{A: a.values, B: b.values.Transposed(), C: products})
	return store(g, out, func(m *ir.MapBuilder) expr.Value {
		sum, alpha := m.Read(products), m.ReadOr(a.zero, 0)
		if a.zero.Present() {
			sum = sum.Sub(alpha.Mul(m.Read(b.sums().Transposed())))
		}
		if b.zero.Present() {
			sum = sum.Sub(m.Read(b.zero.Transposed()).Mul(m.Read(a.sums()).Sub(alpha.Mul(m.Scalar(ir.Fixed(float64(k)))))))
		}
		if k <= math.MaxInt32/(math.MaxUint8*math.MaxUint8)/4 { // a zero point may have the other sign's range
			return sum
		}
		return sum.Sub(sum.Mul(m.Const(0x1p-32)).Add(m.Const(0.5)).Apply(expr.Floor).Mul(m.Const(0x1p32)))
	})
}
