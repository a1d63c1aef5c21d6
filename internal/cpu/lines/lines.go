// Package lines reduces and scans lines that are too short, or lie too few side by side, to fill the tiles of package vec.
//
// It views a tensor as [slab][term][line]. A strip is as many adjacent lines as fill a vector, or a half, quarter or
// eighth of one, and the last strip of a slab overlaps the one before. Assembly reads four strips at a time, in place.
package lines

import (
	"math"
	"unsafe"

	"github.com/tenslet/tenslet/internal/cpu/isa"
	"github.com/tenslet/tenslet/internal/cpu/vec"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
)

// Op is what is computed along each line, in order unless the line is contiguous.
type Op uint8

// Integers are widened to int64, and wrap around.
const (
	// Sum adds floats in their own type.
	Sum Op = iota
	// Max and Min give NaN if any term is.
	Max
	Min
	// Scan is the inclusive cumulative sum, which accumulates in 64 bits.
	Scan
)

// maxAbreast bounds the lines of a slab.
const maxAbreast = 512

// stripsAtOnce is as the generator has it.
const stripsAtOnce = 4

// key names a kernel, whose strips have so many lines.
type key struct {
	op      Op
	element ir.DType
	width   int
}

// strip is the offsets in bytes of a strip's first term, and of its results.
type strip struct{ x, result int }

// call is a kernel's argument, for so many groups of stripsAtOnce strips.
type call struct {
	x, y                unsafe.Pointer
	strips              *strip
	groups, step, terms int
	// Max takes its terms and gives its results xor invert, which can make it Min.
	invert uint64
	// A sum of int64s sets spread to the OR of each term plus 2³¹.
	spread [4]uint64
}

// Kernel computes an Op on the lines of one tensor. Its distances are in bytes.
type Kernel struct {
	// Abreast is the lines of a slab.
	Abreast int

	kernel                  func(*call)
	step                    int
	invert                  uint64
	slabStride, slabResults int
	// strips lists those of so many slabs, with perSlab for each.
	strips         []strip
	slabs, perSlab int
}

// Reducing is New for a reduction.
func Reducing(by ir.Reducer, x *ir.Tensor, kept, reduced []int) *Kernel {
	if by == ir.Product {
		return nil
	}
	return New([...]Op{ir.Sum: Sum, ir.Min: Min, ir.Max: Max}[by], x, kept, reduced)
}

// New takes x's axes, outermost first. It returns nil for other layouts and types, and on the portable instruction set.
func New(op Op, x *ir.Tensor, kept, reduced []int) *Kernel {
	coalesce := func(axes []int) [][]int {
		return vec.CoalesceAxes(expr.Program{}, x.Shape(), axes, []vec.Operand{{Tensor: x}})
	}
	size, outer, along := x.Type.Size(), coalesce(kept), coalesce(reduced)
	stride := func(loop []int) int { return x.Strides[loop[len(loop)-1]] * size }
	k := &Kernel{Abreast: 1}
	if last := len(outer) - 1; last >= 0 && stride(outer[last]) == size {
		k.Abreast, outer = vec.Count(x.Shape(), outer[last]), outer[:last]
	}
	if len(outer) > 1 || len(along) != 1 || k.Abreast > maxAbreast || x.Count() == 0 || isa.Active() == isa.Portable {
		return nil
	}
	if k.step = stride(along[0]); len(outer) > 0 {
		k.slabStride = stride(outer[0])
	}
	if op == Min {
		if op, k.invert = Max, math.MaxUint64; x.Type.IsFloat() {
			k.invert = 1 << (8*size - 1)
		}
	}
	width := 1
	for 2*width <= k.Abreast && kernels[key{op, x.Type, 2 * width}] != nil {
		width *= 2
	}
	if k.kernel = kernels[key{op, x.Type, width}]; k.kernel == nil {
		return nil
	}
	k.listStrips(op, x.Type, width)
	return k
}

func (k *Kernel) listStrips(op Op, t ir.DType, width int) {
	const tableStrips = 128
	k.perSlab = vec.Split{Total: k.Abreast, Size: width}.Count()
	// A scan may be in place, so strips that overlap must be in one group. A slab's first strip is doubled if that pairs them.
	doubled, resultSize := 0, 8
	if op == Scan && k.Abreast%width != 0 {
		doubled = k.perSlab % 2
	}
	if t.IsFloat() {
		resultSize = t.Size()
	}
	if k.slabResults = k.Abreast * resultSize; op == Scan {
		k.slabResults = k.slabStride
	}
	k.perSlab += doubled
	k.slabs = stripsAtOnce * vec.Split{Total: tableStrips, Size: stripsAtOnce * k.perSlab}.Count()
	k.strips = make([]strip, k.slabs*k.perSlab)
	for i := range k.strips {
		slab, line := i/k.perSlab, min(max(i%k.perSlab-doubled, 0)*width, k.Abreast-width)
		k.strips[i] = strip{slab*k.slabStride + line*t.Size(), slab*k.slabResults + line*resultSize}
	}
}

// Blocks cuts lines of so many terms into whole slabs for the tasks, with at most limit lines in each.
func (k *Kernel) Blocks(lines, terms, limit int) vec.Split {
	unit := vec.Split{Total: stripsAtOnce, Size: k.perSlab}.Count() * k.Abreast
	return vec.SplitEvenly(lines, max(min(vec.TaskElements/terms, limit)/unit, 1)*unit, unit)
}

// Span is some terms of some lines, which make whole slabs.
type Span struct{ Line, Lines, Term, Terms int }

// Reduce sets the results of a span of the tensor at x, which has at least one term.
// It reports whether a Sum met an int64 outside int32's range.
func (k *Kernel) Reduce(results, x unsafe.Pointer, s Span) (large bool) {
	return k.run(results, unsafe.Add(x, s.Line/k.Abreast*k.slabStride+s.Term*k.step), s.Lines/k.Abreast, k.step, s.Terms)
}

// Find returns the first of a line's terms, from one on, that is a value or NaN. There must be one.
func Find[T vec.Float](k *Kernel, x unsafe.Pointer, line, term int, value T) int {
	x = unsafe.Add(x, line/k.Abreast*k.slabStride+line%k.Abreast*int(unsafe.Sizeof(value)))
	for step := k.step; ; term++ {
		if t := *(*T)(unsafe.Add(x, term*step)); t == value || math.IsNaN(float64(t)) {
			return term
		}
	}
}

// Scan sets a span of y, which has x's strides and may be x.
func (k *Kernel) Scan(y, x unsafe.Pointer, s Span, reverse bool) {
	first, step := s.Line/k.Abreast*k.slabStride+s.Term*k.step, k.step
	if reverse {
		first, step = first+(s.Terms-1)*step, -step
	}
	k.run(unsafe.Add(y, first), unsafe.Add(x, first), s.Lines/k.Abreast, step, s.Terms)
}

func (k *Kernel) run(y, x unsafe.Pointer, slabs, step, terms int) (large bool) {
	c := call{step: step, terms: terms, invert: k.invert}
	run := func(strips []strip) {
		if c.groups = len(strips) / stripsAtOnce; c.groups > 0 {
			c.strips = &strips[0]
			k.kernel(vec.OnStack(&c))
			large = large || (c.spread[0]|c.spread[1]|c.spread[2]|c.spread[3])>>32 != 0
		}
	}
	for slab := 0; slab < slabs; slab += k.slabs {
		c.x, c.y = unsafe.Add(x, slab*k.slabStride), unsafe.Add(y, slab*k.slabResults)
		strips := k.strips[:min(k.slabs, slabs-slab)*k.perSlab]
		if run(strips); len(strips)%stripsAtOnce != 0 { // the last group repeats a strip
			last := strips[len(strips)-1]
			group := [stripsAtOnce]strip{last, last, last, last}
			copy(group[:], strips[len(strips)&^(stripsAtOnce-1):])
			run(vec.OnStack(&group)[:])
		}
	}
	return large
}
