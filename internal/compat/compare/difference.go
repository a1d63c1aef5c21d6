package compare

import (
	"bytes"
	"math"
	"slices"
	"strings"
	"unsafe"

	"github.com/tenslet/tenslet/internal/ir"
)

// eachElement visits the offset in bytes of each of an operand's distinct elements, in the order of memory.
func eachElement(o ir.Operand, visit func(at int)) {
	order, size := o.Order(), o.Type.Size()
	var walk func(depth, at int)
	walk = func(depth, at int) {
		if depth == len(order) {
			visit(at)
			return
		}
		count, step := o.Dims[order[depth]], o.Strides[order[depth]]*size
		if step == 0 {
			count = 1
		}
		for i := range count {
			walk(depth+1, at+i*step)
		}
	}
	walk(0, o.Offset*size)
}

// difference is how far a tensor is from a reference.
type difference struct {
	// count leaves out the elements that the reference left alone.
	count, unequal int
	// finite is the greatest difference between finite elements, and scale the greatest finite magnitude on either side.
	finite, scale float64
	// unbounded says that an element is finite on only one side, and not for lying at the edge of the type's range.
	unbounded bool
	// worst is the pair of elements that differ most.
	worst [2]float64
}

func isFinite(x float64) bool { return x-x == 0 }

// differ leaves out the elements that poisoned, if it is not nil, still has poison in. With padded, it also leaves out either side's −∞.
func differ(o ir.Operand, got, reference, poisoned []byte, padded bool) (d difference) {
	poison := bytes.Repeat([]byte{poisonByte}, o.Type.Size())
	eachElement(o, func(at int) {
		a, b := o.Type.Load(unsafe.Pointer(&got[at])), o.Type.Load(unsafe.Pointer(&reference[at]))
		if poisoned != nil && bytes.HasPrefix(poisoned[at:], poison) || padded && (math.IsInf(a, -1) || math.IsInf(b, -1)) {
			return
		}
		switch d.count++; {
		case isFinite(a) && isFinite(b):
			if math.Abs(a-b) > d.finite && !d.unbounded {
				d.worst = [2]float64{a, b}
			}
			d.finite, d.scale = max(d.finite, math.Abs(a-b)), max(d.scale, math.Abs(a), math.Abs(b))
			if a != b {
				d.unequal++
			}
		case isFinite(a) && isFinite(o.Type.Round(2*a)), isFinite(b) && isFinite(o.Type.Round(2*b)):
			d.unbounded, d.worst = true, [2]float64{a, b}
		}
	})
	return d
}

// hasPaddedRows reports whether an output has attention's statistics for queries past a length. They mean nothing, and either
// library may write −∞ there. It knows statistics by their count, since a later step may convert or reshape them.
func hasPaddedRows(g *ir.Graph, output ir.Desc) bool {
	return slices.ContainsFunc(g.Ops, func(op ir.Op) bool {
		a, ok := op.(*ir.Attention)
		return ok && a.QueryLengths.Present() && output.Count() == a.StatisticsDesc().Count()
	})
}

// relative is the greatest difference over the greatest magnitude. For integers that differ by more
// than a rounding it is the share of those that do, since an index or a mask can flip on a tie.
func (d difference) relative(t ir.DType) float64 {
	switch {
	case d.unbounded:
		return math.MaxFloat32
	case d.unequal == 0:
		return 0
	case t.IsFloat():
		return d.finite / d.scale
	case d.finite <= 1 && d.scale > 1:
		return min(integerShare, float64(d.unequal)/float64(d.count))
	}
	return float64(d.unequal) / float64(d.count)
}

const (
	// roundings is how many of roundoff's units two right results may differ by.
	roundings    = 4
	integerShare = 0.01
)

func boundOf(t ir.DType, unit float64) float64 {
	switch {
	case t.IsFP8():
		return roundings*unit + spacing(t)
	case t.IsFloat():
		return roundings * unit
	}
	return integerShare
}

// spacing is that of a float type near 1.
func spacing(t ir.DType) float64 {
	step := 1.0
	for t.Round(1+step/2) != 1 {
		step /= 2
	}
	return step
}

// roundoff is the spacing of the narrowest floats that a graph's values are rounded to on their way, with room for a long sum in f32 or f64.
func roundoff(g *ir.Graph, tf32 bool) float64 {
	unit := 0x1p-42
	for _, op := range g.Ops {
		for _, o := range ir.Operands(op) {
			switch {
			case o.Type == ir.F32 && ir.FLOPs(op) > 0 && tf32:
				unit = max(unit, spacing(ir.F16))
			case o.Type == ir.F32 && ir.FLOPs(op) > 0: // as by Winograd or an FFT
				unit = max(unit, 0x1p-15)
			case o.Type == ir.F32:
				unit = max(unit, 0x1p-17)
			case o.Type.IsFP8() && !g.Temporary[o.Buffer] && !strings.HasPrefix(op.Name(), "attention"):
				unit = max(unit, spacing(ir.BF16)) // the tensor cores' sums; attention also rounds P to 8 bits
			case o.Type.IsFloat() && o.Type != ir.F64:
				unit = max(unit, spacing(o.Type))
			}
		}
	}
	return unit
}
