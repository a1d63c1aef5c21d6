package scaled

import "unsafe"

// format is how a panel stores its weights. Integers are unsigned, with the zero points moved to match.
type format int

const (
	uint4s format = iota
	uint8s
	float16s
	bfloat16s
)

func (f format) bits() int { return [...]int{4, 8, 16, 16}[f] }

// mode is the arithmetic of a product.
type mode int

const (
	quantizedNibbles mode = iota // A rounded to bytes, times 4-bit weights
	quantizedBytes               // the same, times 8-bit weights
	exact                        // integers, in int32
	bf16Pairs                    // bf16 operands, in AVX-512 BF16's dot products
	widened                      // weights widened to float32
)

// These follow the generator's.
const (
	widenedRows, widenedStep = 3, 8
	dotStep, nibbleDepth     = 16, 32
	termBytes                = 12
	// vnniVariants is added to a mode to select its kernels on VNNI.
	vnniVariants = 4
)

// tile is the argument of the kernels that multiply some rows by blocks of a panel.
//
// widen takes 1 to widenedRows rows of float32s, aRow bytes apart, and adds their product to c. Given
// no rows, it stores the panel's weights to c, scaled, as the rows of a panel for package ukernel.
//
// dot takes the rows as quantize leaves them. It adds their product to c, or stores it if the mode is exact.
type tile struct {
	a, terms, b, c unsafe.Pointer
	aRow, cRow     int
	// zeros is the first block's zero points, and zeroStep the distance to the next's.
	zeros                 unsafe.Pointer
	zeroStep, headerBytes int
	blocks, depth         int
}

// row is the argument of quantize, which rounds blocks of float32s to integers. Each dotStep of
// them go dstStep bytes after the last. For each block it stores a scale, and then the integers'
// sum, as float32s. In the exact mode it subtracts shift instead, and stores no scale but
// two int32s: the sum, and for words the row's term in Winograd's inner product.
// For bf16 pairs it only narrows.
//
// copyBytes is the exact mode's quantize for a row of bytes, whose blocks are srcStep apart and share their terms. It XORs them with flip.
//
// moveSigns follows either, for an exact tile of one row of words. It puts the row at dst, and its term, in the form that dot then takes.
type row struct {
	src, dst, terms    unsafe.Pointer
	dstStep, termsStep int
	blocks, depth      int
	shift              float32
	flip               uint32
	srcStep            int
}
