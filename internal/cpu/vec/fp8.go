package vec

import (
	"math"

	"github.com/tenslet/tenslet/internal/ir"
)

// fp8 describes an 8-bit format, whose bytes a float32 graph handles as the numbers 0 to 255.
type fp8 struct {
	fractionBits, bias int
	nan                float64 // the byte that is written for NaN; 128 in the formats with no −0
}

var fp8Formats = map[ir.DType]fp8{ir.E4M3: {3, 7, 127}, ir.E5M2: {2, 15, 127}, ir.E4M3FNUZ: {3, 8, 128}, ir.E5M2FNUZ: {2, 16, 128}}

// wholeBits is the number whose last bit counts 1.
const wholeBits = 1 << 23

func (v value) shifted(op opcode, bits int) value {
	return v.g.add(node{instruction: instruction{op: op, count: int32(bits)}, a: v})
}

// fromFP8 puts the exponent and fraction in a float32's fields, and scales away the difference in bias.
func (v value) fromFP8(t ir.DType) value {
	f := fp8Formats[t]
	top := v.by(opAdd, wholeBits).shifted(opShiftLeft, 24)
	size := top.abs().shifted(opShiftRight, 1+f.fractionBits).by(opMul, math.Ldexp(1, 127-f.bias))
	largest := t.Round(math.Inf(1))
	switch {
	case f.nan == 128:
		return size.withSignOf(top).with(opOr, v.by(opEqual, 128))
	case t == ir.E5M2:
		const infinity = 1 << 16
		return size.by(opEqual, infinity).by(opAnd, math.Inf(1)).with(opAdd, size).withSignOf(top).with(opOr, size.by(opGreater, infinity))
	}
	return size.withSignOf(top).with(opOr, size.by(opGreater, largest))
}

// toFP8 rounds by adding a number whose last bit is the format's at that size.
func (v value) toFP8(t ir.DType) value {
	f := fp8Formats[t]
	size := v.abs().by(opMin, t.Round(math.Inf(1)))
	unit := size.by(opAnd, math.Inf(1)).by(opMax, math.Ldexp(1, 1-f.bias)).by(opMul, math.Ldexp(1, 23-f.fractionBits))
	fields := size.with(opAdd, unit).with(opSub, unit).by(opMul, math.Ldexp(1, f.bias-127))
	code, negative := fields.shifted(opShiftRight, 23-f.fractionBits).by(opOr, wholeBits).by(opSub, wholeBits), v.negative()
	if f.nan == 128 {
		negative = negative.with(opAnd, code.by(opGreater, 0))
	}
	return v.with(opEqual, v).choose(negative.by(opAnd, 128).with(opAdd, code), v.g.constant(f.nan))
}
