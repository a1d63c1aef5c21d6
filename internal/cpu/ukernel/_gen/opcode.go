package main

// condition is a test of the flags, as each architecture spells it.
type condition struct{ x86, arm string }

var (
	equal, notEqual       = condition{"EQ", "EQ"}, condition{"NE", "NE"}
	less, lessEqual       = condition{"LT", "LT"}, condition{"LE", "LE"}
	greater, greaterEqual = condition{"GT", "GT"}, condition{"GE", "GE"}
	// These are unsigned.
	below, belowEqual = condition{"CS", "LO"}, condition{"LS", "LS"}
	above, aboveEqual = condition{"HI", "HI"}, condition{"CC", "HS"}
)

// scalarOp is an integer instruction dst = dst op src, as each architecture spells it.
type scalarOp struct{ x86, arm string }

var (
	opAdd, opAnd, opMul, opInc = scalarOp{"ADD", "ADD"}, scalarOp{"AND", "AND"}, scalarOp{"IMUL", "MUL"}, scalarOp{"INC", "ADD"}
	// Only these set the flags on both architectures. The last two leave dst alone.
	opSub, opDec, opCmp, opTest = scalarOp{"SUB", "SUBS"}, scalarOp{"DEC", "SUBS"}, scalarOp{"CMP", "CMP"}, scalarOp{"TEST", "TST"}
)

// opcode is a vector instruction. Go's assembler lacks most of NEON, so Arm's is an encoding, with a name for the listing.
type opcode struct {
	x86, arm string
	encoding uint32
	// anySize says that the encoding is complete. Otherwise it is for 32-bit lanes, and bit 22 makes them 64.
	anySize bool
	// swapped says that Arm takes the two sources in the other order.
	swapped bool
}

// Each is dst = a op b, or dst = op a.
var (
	fadd  = opcode{x86: "VADDP#", arm: "fadd", encoding: 0x4e20d400}
	fsub  = opcode{x86: "VSUBP#", arm: "fsub", encoding: 0x4ea0d400}
	fmul  = opcode{x86: "VMULP#", arm: "fmul", encoding: 0x6e20dc00}
	fdiv  = opcode{x86: "VDIVP#", arm: "fdiv", encoding: 0x6e20fc00}
	fsqrt = opcode{x86: "VSQRTP#", arm: "fsqrt", encoding: 0x6ea1f800}
	// These give NaN if b is NaN. If only a is, x86 gives b and Arm gives NaN.
	fmin = opcode{x86: "VMINP#", arm: "fmin", encoding: 0x4ea0f400}
	fmax = opcode{x86: "VMAXP#", arm: "fmax", encoding: 0x4e20f400}

	roundToEven = opcode{x86: "VROUNDP# $8,", arm: "frintn", encoding: 0x4e218800}
	floor       = opcode{x86: "VROUNDP# $9,", arm: "frintm", encoding: 0x4e219800}
	ceil        = opcode{x86: "VROUNDP# $10,", arm: "frintp", encoding: 0x4ea18800}
	trunc       = opcode{x86: "VROUNDP# $11,", arm: "frintz", encoding: 0x4ea19800}
	// On x86 these are for 32-bit lanes only.
	intToFloat = opcode{x86: "VCVTDQ2PS", arm: "scvtf", encoding: 0x4e21d800}
	roundToInt = opcode{x86: "VCVTPS2DQ", arm: "fcvtns", encoding: 0x4e21a800}

	and    = opcode{x86: "VANDPS", arm: "and", encoding: 0x4e201c00, anySize: true}
	or     = opcode{x86: "VORPS", arm: "orr", encoding: 0x4ea01c00, anySize: true}
	xor    = opcode{x86: "VXORPS", arm: "eor", encoding: 0x6e201c00, anySize: true}
	andNot = opcode{x86: "VANDNPS", arm: "bic", encoding: 0x4e601c00, anySize: true, swapped: true} // ^a & b
	iadd   = opcode{x86: "VPADD@", arm: "add", encoding: 0x4ea08400}
	// These are for 32-bit lanes only.
	isub = opcode{x86: "VPSUBD", arm: "sub", encoding: 0x6ea08400}
	imul = opcode{x86: "VPMULLD", arm: "mul", encoding: 0x4ea09c00}
	imax = opcode{x86: "VPMAXSD", arm: "smax", encoding: 0x4ea06400}
	// For these b is an immediate, and Go's assembler knows Arm's form.
	shiftLeft  = opcode{x86: "VPSLL@", arm: "VSHL"}
	shiftRight = opcode{x86: "VPSRL@", arm: "VUSHR"}
)

// Fused multiply-adds. Arm has only the first three, and does the rest through a scratch register.
var (
	fma       = opcode{x86: "VFMADD231P#", arm: "fmla", encoding: 0x4e20cc00}         // dst += a·b
	fnma      = opcode{x86: "VFNMADD231P#", arm: "fmls", encoding: 0x4ea0cc00}        // dst −= a·b
	fmaScalar = opcode{x86: "VFMADD231P#", arm: "fmla by lane", encoding: 0x4f801000} // dst += a·b, with b from loadMultiplier
	fma213    = opcode{x86: "VFMADD213P#"}                                            // dst = dst·a + b
	fms213    = opcode{x86: "VFMSUB213P#"}                                            // dst = dst·a − b
	fma132    = opcode{x86: "VFMADD132P#"}                                            // dst = dst·b + a
)

// predicate is a comparison of vectors: VCMP's immediate, and how Arm gets the same.
type predicate struct {
	x86     int
	arm     opcode
	negated bool
}

var (
	fcmeq = opcode{arm: "fcmeq", encoding: 0x4e20e400}
	fcmlt = opcode{arm: "fcmgt", encoding: 0x6ea0e400, swapped: true}
	fcmle = opcode{arm: "fcmge", encoding: 0x6e20e400, swapped: true}

	isEqual, notEqualTo       = predicate{0x00, fcmeq, false}, predicate{0x04, fcmeq, true}
	isLess, notLess           = predicate{0x11, fcmlt, false}, predicate{0x15, fcmlt, true}
	isLessEqual, notLessEqual = predicate{0x12, fcmle, false}, predicate{0x16, fcmle, true}
	isGreater                 = predicate{0x1e, opcode{arm: "fcmgt", encoding: fcmlt.encoding}, false}
	isGreaterEqual            = predicate{0x1d, opcode{arm: "fcmge", encoding: fcmle.encoding}, false}
	// On Arm these only compare a vector with itself.
	isOrdered, isUnordered = predicate{0x07, fcmeq, false}, predicate{0x03, fcmeq, true}
)

// moveKind is a vector move, by its x86 name. Arm has one move for all three.
type moveKind string

const (
	unaligned   moveKind = "VMOVUPS"
	aligned     moveKind = "VMOVAPS"
	nonTemporal moveKind = "VMOVNTPS"
)
