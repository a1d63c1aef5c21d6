package ptx

// RoundToTF32 rounds the bits of an f32 to the nearest TF32 operand, keeping NaN and infinity;
// tensor cores would truncate them. On Hopper ties go to even, as in TMA's loads, so all kernels
// see the same operands. On Ampere they go away from zero, and subnormals are truncated.
func (v Value) RoundToTF32() Value {
	if v.b.Arch >= Hopper {
		return v.b.Op("cvt.rn.tf32.f32", U32, v)
	}
	// Add half a unit before that truncation, in two instructions. cvt.rna takes more, and would make ∞ of a NaN with only low bits set.
	const signAndExponent = uint32(0xff800000)
	return v.As(U32).And(signAndExponent).As(F32).MulAdd(0x1p-11, v.As(F32)).As(U32)
}
