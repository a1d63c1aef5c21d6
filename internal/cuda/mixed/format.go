package mixed

import (
	"math"

	"github.com/tenslet/tenslet/half"
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// format is how a weight, or an integer zero point, is stored.
type format struct {
	Type    ir.DType
	Packing ir.Packing
}

func (f format) bits() int { return 8 / f.Packing.PerElement() }

func (f format) isInteger() bool { return f.Type.IsInteger() && f.Packing != ir.E2M1 }

// bias is what flipping the sign bit adds to a signed integer, and 0 for an unsigned one.
func (f format) bias() int {
	if f.Type == ir.I8 || f.Packing == ir.Int4 {
		return 1 << (f.bits() - 1)
	}
	return 0
}

// codes is two stored numbers, each from bit shift of one half of a word on. The other bits are arbitrary.
type codes struct {
	word  ptx.Value
	shift int
}

// pairs computes on two f16s or bf16s in a register. All that it does to codes is exact.
type pairs struct {
	b *ptx.Builder
	t ir.DType
}

func inBothHalves(bits int) uint32 { return uint32(bits) * 0x10001 }

func (p pairs) constant(x float64) ptx.Value {
	bits := int(half.NewFloat16(x))
	if p.t == ir.BF16 {
		bits = int(half.NewBFloat16(x))
	}
	return p.b.Const(ptx.U32, inBothHalves(bits)).InRegister()
}

func (p pairs) mulAdd(x, y, z ptx.Value) ptx.Value {
	return p.b.Op("fma.rn."+p.t.String()+"x2", ptx.U32, x, y, z)
}

// mul is an FMA, since sm_80 has no other arithmetic on bf16.
func (p pairs) mul(x, y ptx.Value) ptx.Value {
	return p.mulAdd(x, y, p.constant(math.Copysign(0, -1)))
}

// maskedXor is x & mask ^ y in one instruction. ptxas makes two of them if both are constants.
func (p pairs) maskedXor(x ptx.Value, mask uint32, y ptx.Operand) ptx.Value {
	return p.b.Op("lop3.b32", ptx.U32, x, p.b.Const(ptx.U32, mask), p.b.Const(ptx.U32, y), 0xf0&0xcc^0xaa)
}

// An integer n becomes a float with no conversion instruction, by being put in the fraction's bits:
//
//	f16   under the exponent of 1024, it is 1024 + n
//	bf16  under an exponent of 0, it is the subnormal n·2⁻¹³³, up to n = 255
//
// One FMA then takes off the 1024, the bias and the zero point, and undoes a shift of 4. No
// bf16 is as large as 2¹³³, so there the result is short by a factor, which unit gives.
const (
	f16Magic, f16MagicBits = 1024, 0x6400
	bf16Unit               = 64
)

// unit is the number that a decoded 1 stands for.
func (p pairs) unit(f format) float64 {
	if p.t == ir.BF16 && f.isInteger() {
		return bf16Unit
	}
	return 1
}

// placement says that floats x, from integers at some shift, give the numbers x·slope − offset.
func (p pairs) placement(f format, shift int) (slope, offset float64) {
	slope = math.Ldexp(1, -shift%8)
	if p.t == ir.BF16 {
		return slope * 0x1p133 / bf16Unit, float64(f.bias()) / bf16Unit
	}
	return slope, slope*f16Magic + float64(f.bias())
}

// place puts integers in the fractions of floats.
func (p pairs) place(f format, c codes) ptx.Value {
	flipped := f.bias() << (c.shift % 8)
	if p.t == ir.F16 {
		flipped |= f16MagicBits
	}
	return p.maskedXor(c.word.Shr(c.shift/8*8), inBothHalves((1<<f.bits()-1)<<(c.shift%8)), inBothHalves(flipped))
}

// addend is what integers needs for codes at some shift, less zero points of a type unless it is absent.
func (p pairs) addend(f format, shift int, zeroType ir.DType, zeros codes) ptx.Value {
	_, offset := p.placement(f, shift)
	if !zeros.word.Valid() {
		return p.constant(-offset)
	}
	zero := format{Type: zeroType}
	zeroSlope, zeroOffset := p.placement(zero, 0)
	return p.mulAdd(p.place(zero, zeros), p.constant(-zeroSlope), p.constant(zeroOffset-offset))
}

// integers decodes integers, in units.
func (p pairs) integers(f format, c codes, addend ptx.Value) ptx.Value {
	slope, _ := p.placement(f, c.shift)
	return p.mulAdd(p.place(f, c), p.constant(slope), addend)
}

// subtractsExactly reports whether addend and integers can take off zero points of a type. A bf16 holds the integers up to 256.
func (p pairs) subtractsExactly(f format, zero ir.DType) bool {
	return zero.IsInteger() && (p.t == ir.F16 || f.Packing == ir.Uint4 || (f.bias() > 0) == (zero == ir.I8))
}

// floatLayout is the fields of a float. Magnitudes from special on are infinities and NaNs.
type floatLayout struct{ fractionBits, bias, special int }

var floatLayouts = map[format]floatLayout{
	{ir.U8, ir.E2M1}: {1, 1, 0}, {Type: ir.E4M3}: {3, 7, 0x7f}, {Type: ir.E5M2}: {2, 15, 0x7c},
	{Type: ir.F16}: {10, 15, 0}, {Type: ir.BF16}: {7, 127, 0},
}

// highHalves is the permutation that truncates two F32s to a pair of bf16s.
const highHalves = 0x7632

func shiftLeft(x ptx.Value, count int) ptx.Value {
	if count > 0 {
		return x.Shl(count)
	}
	return x.Shr(-count)
}

// floats decodes FP4 or FP8. With its fields moved to those of the wider type,
// a number lacks only the difference of the biases, even if it is subnormal.
func (p pairs) floats(f format, c codes) ptx.Value {
	switch {
	case p.t == ir.F16 && f.Type == ir.E5M2:
		return shiftLeft(c.word, 8-c.shift).And(inBothHalves(0xff00))
	case f.Type == ir.E4M3 && p.b.Arch.Has(ptx.FP8Conversion):
		first, second := c.word.Permute(c.word, 0x3120).Halves() // ptxas computes it once for a word's two pairs
		_, halves := asHalves(ir.E4M3, []ptx.Value{first, second}[c.shift/8:])
		if p.t == ir.F16 {
			return halves[0]
		}
		x := kernel.Unpack(ir.F16, ptx.F32, halves[0])
		return x[0].Permute(x[1], highHalves)
	}
	from, to, sign := floatLayouts[f], floatLayouts[format{Type: p.t}], 1<<(f.bits()-1)
	low := to.fractionBits - from.fractionBits
	bits := shiftLeft(c.word, low-c.shift).And(inBothHalves((sign - 1) << low))
	if from.special > 0 { // the carry out of a special magnitude is spread over the rest of the exponent
		carry := bits.Add(inBothHalves((sign - from.special) << low)).And(inBothHalves(sign << low))
		bits = carry.MulAdd(0x8000/(sign<<low)-1, bits)
	}
	bits = p.maskedXor(shiftLeft(c.word, 16-f.bits()-c.shift), inBothHalves(0x8000), bits)
	return p.mul(bits, p.constant(math.Ldexp(1, to.bias-from.bias)))
}

// asHalves returns two adjacent numbers as 16-bit floats, if the hardware converts them. Otherwise it changes nothing.
func asHalves(t ir.DType, words []ptx.Value) (ir.DType, []ptx.Value) {
	if b := words[0].Builder(); t == ir.E4M3 && b.Arch.Has(ptx.FP8Conversion) {
		return ir.F16, []ptx.Value{b.Op("cvt.rn.f16x2.e4m3x2", ptx.U32, words[0].To(ptx.B16))}
	}
	return t, words
}

// scales converts two adjacent scales, which the type holds exactly.
func (p pairs) scales(t ir.DType, words []ptx.Value) (first, second ptx.Value) {
	if t, words = asHalves(t, words); t != p.t {
		words = kernel.Pack(p.t, decodeScales(t, words)...)
	}
	return words[0].Halves()
}

// decodeScales converts two adjacent scales to F32. A U8 is E8M0.
func decodeScales(t ir.DType, words []ptx.Value) []ptx.Value {
	if t, words = asHalves(t, words); t != ir.U8 {
		return kernel.UnpackFirst(t, 2, ptx.F32, words...)
	}
	scales := kernel.UnpackFirst(t, 2, ptx.U32, words...)
	for i, exponent := range scales {
		power := exponent.Shl(23).Max(1 << 22).As(ptx.F32) // 2⁻¹²⁷ is subnormal
		scales[i] = power.MulAdd(0, power)                 // 255 gave an infinity, and means NaN
	}
	return scales
}
