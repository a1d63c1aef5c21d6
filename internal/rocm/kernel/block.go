package kernel

import (
	"fmt"
	"math"
	"math/bits"
	"slices"
	"strings"

	"github.com/tenslet/tenslet/internal/ir"
)

// A kernel that works in blocks is a program in a .hip file, and macros that fit it to a problem.
// None depends on the size of a wavefront: a shuffle stays within 32 lanes, and all else waits at a barrier.

// maxGrid is the most blocks of a launch, since HIP counts its threads in 32 bits.
const maxGrid = math.MaxUint32 / Threads

// newBlockSource starts the macros for a program.
func newBlockSource(compute ir.DType, blocks int, program string) *source {
	s := newSource(compute, blocks)
	s.program = program
	s.line("#define THREADS %d", Threads)
	s.line(`#define KERNEL(blocks) extern "C" __global__ void LAUNCH_BOUNDS(THREADS, blocks) %s(struct Args a)`, Entry)
	return s
}

func checkGrid(blocks int) error {
	if blocks > maxGrid {
		return fmt.Errorf("it would take %d blocks; the limit is %d", blocks, maxGrid)
	}
	return nil
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }

// log2 rounds up.
func log2(n int) int { return bits.Len(uint(max(n, 1) - 1)) }

func product(sizes []int) int {
	n := 1
	for _, size := range sizes {
		n *= size
	}
	return n
}

// constant defines a macro as a number or a truth value.
func (s *source) constant(name string, value any) {
	if truth, ok := value.(bool); ok {
		value = map[bool]int{true: 1}[truth]
	}
	s.line("#define %s (%v)", name, value)
}

// macro defines one as the lines that write adds.
func (s *source) macro(signature string, write func()) {
	before := s.body.Len()
	write()
	text := s.body.String()
	s.body.Reset()
	s.line("%s#define %s \\\n%s", text[:before], signature, strings.ReplaceAll(text[before:], "\n", " \\\n"))
}

// argument is n as a C type of 32 bits, or as an Offset. Two of 32 bits share a word, since scalar registers are few.
func (s *source) argument(cType string, n int) string {
	if cType == "Offset" && s.wideOffsets {
		return "(Offset)" + s.number(n)
	}
	if word := s.halfFullWord; word != 0 {
		s.words[word], s.halfFullWord = s.words[word]|int64(n)<<32, 0
		return fmt.Sprintf("(%s)(a.w[%d] >> 32)", cType, word)
	}
	s.halfFullWord = len(s.words)
	return fmt.Sprintf("(%s)%s", cType, s.number(int(uint32(n))))
}

func (s *source) int32(n int) string { return s.argument("int", n) }

// divisor is a size as C, with the word for dividing by it.
type divisor struct{ size, magic string }

func (s *source) divisorOf(n int) divisor {
	d := uint64(max(n, 1))
	shift := log2(n)
	return divisor{s.int32(n), s.number(shift<<32 | int((1<<shift-d)<<32/d+1))}
}

// divisors lists those that decode needs for a shape.
func (s *source) divisors(shape []int) (all []divisor) {
	for _, size := range shape[:len(shape)-1] {
		all = append(all, s.divisorOf(size))
	}
	return all
}

// decode declares the coordinates of an index below 2³¹, fastest first, given the extents of all but the slowest.
func (s *source) decode(prefix, index string, extents []divisor) (coordinates []string) {
	for i := range len(extents) + 1 {
		coordinates = append(coordinates, fmt.Sprint(prefix, i))
	}
	s.line("unsigned %s = %s;", coordinates[0], index)
	for i, d := range extents {
		s.line("unsigned %[2]s = DIVIDE(%[1]s, %[3]s); %[1]s -= %[2]s * %[4]s;", coordinates[i], coordinates[i+1], d.magic, d.size)
	}
	return coordinates
}

// dot is Σ coefficient · coordinate, in a C type.
func (s *source) dot(cType string, coefficients []int, coordinates []string) string {
	sum := "0"
	for i, coordinate := range coordinates {
		if coefficients[i] != 0 {
			sum += fmt.Sprintf(" + %s * %s", coordinate, s.argument(cType, coefficients[i]))
		}
	}
	return sum
}

// defineOffset defines Offset, an unsigned type that counts the elements of op's tensors. Negative terms wrap.
func (s *source) defineOffset(op ir.Op) {
	s.wideOffsets = slices.ContainsFunc(ir.Operands(op), func(o ir.Operand) bool { return o.Span() > math.MaxInt32 })
	s.line("typedef %s Offset;", map[bool]string{false: "unsigned", true: "u64"}[s.wideOffsets])
}

// defineVector defines macros that move so many elements of t with one instruction:
//
//	NAME_VECTOR          their type
//	NAME_AT(offset)      those at an offset, which is a multiple of the width
//	NAME_GET(v, j)       element j's value
//	NAME_SET(v, j, x)    stores a real as element j of a vector that started as zeros
//
// Narrow elements stay packed in words, so that nothing waits for a load until its values are needed.
func (s *source) defineVector(name string, t ir.Tensor, width int) {
	size, word, perWord := t.Type.Size(), storage[t.Type], 1
	if size < 4 && size*width >= 4 {
		word, perWord = "unsigned", 4/size
	}
	vector, bytes := fmt.Sprintf("%s_x%d", strings.ReplaceAll(word, " ", "_"), width/perWord), min(size*width, ir.VectorBytes)
	if definition := fmt.Sprintf("typedef struct ALIGNED(%d) { %s e[%d]; } %s;", bytes, word, width/perWord, vector); !strings.Contains(s.body.String(), definition) {
		s.line("%s", definition)
	}
	s.line("#define %s_VECTOR %s", name, vector)
	s.line("#define %s_AT(offset) (*(%s *)__builtin_assume_aligned(%s + (offset), %d))", name, vector, s.pointer(t), bytes)
	get, set := "(v).e[j]", "(v).e[j] = "+converted(t.Type, 1, "(x)")
	if perWord > 1 {
		packed, shift := fmt.Sprintf("(v).e[(j) / %d]", perWord), fmt.Sprintf("(j) %% %d * %d", perWord, 8*size)
		get = fmt.Sprintf("(%s)(%s >> %s)", storage[t.Type], packed, shift)
		set = fmt.Sprintf("%s |= ((unsigned)(%s) & %#x) << %s", packed, converted(t.Type, 1, "(x)"), 1<<(8*size)-1, shift)
	}
	s.line("#define %s_GET(v, j) %s", name, converted(t.Type, 0, get))
	s.line("#define %s_SET(v, j, x) %s", name, set)
}

// epilogue declares the result of a formula that reads no coordinates, given the values of all its inputs.
func (s *source) epilogue(f *ir.Formula, inputs ...string) string {
	return s.evaluate(&ir.Formula{Program: f.Program, Scalars: f.Scalars}, nil, inputs...)[0]
}
