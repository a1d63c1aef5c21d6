// Package gather copies blocks of an implicit matrix, such as a convolution's
// unfolded input, into dense memory of the compute type. It cuts each block
// into rectangles that the vector kernels can copy or transpose.
package gather

import (
	"slices"

	"github.com/tenslet/tenslet/internal/ir"
)

// Slide says that each index of an axis moves Step along spatial
// axis Along of the tensor. The zero Slide moves nowhere.
type Slide struct{ Along, Step int }

// Axis is one loop over a tensor. Its Stride is in elements, and may be negative.
type Axis struct {
	Size, Stride int
	Slide
}

// Space is nested loops, outermost first. An index counts through them in row-major order.
type Space []Axis

// Through is the loops over some axes of a tensor, merged.
func Through(t *ir.Tensor, axes []int) Space {
	var space Space
	for _, axis := range axes {
		space = append(space, Axis{Size: t.Dims[axis], Stride: t.Strides[axis]})
	}
	return space.Merged()
}

// Count is the number of indices.
func (s Space) Count() int {
	count := 1
	for _, a := range s {
		count *= a.Size
	}
	return count
}

// Merged returns the same loops in as few axes as possible, and at least one.
func (s Space) Merged() Space {
	merged := Space{{Size: 1, Stride: 1}}
	for _, a := range s {
		switch last := &merged[len(merged)-1]; {
		case a.Size == 1:
		case last.Size == 1:
			*last = a
		case last.Stride == a.Size*a.Stride && last.Step == a.Size*a.Step && (a.Step == 0 || last.Along == a.Along):
			*last = Axis{last.Size * a.Size, a.Stride, a.Slide}
		default:
			merged = append(merged, a)
		}
	}
	return merged
}

// Inner is the innermost axis.
func (s Space) Inner() Axis { return s[len(s)-1] }

// Offset is the distance in elements from index 0 to an index.
func (s Space) Offset(index int) int {
	offset := 0
	for i := len(s) - 1; i > 0; i-- {
		offset += index % s[i].Size * s[i].Stride
		index /= s[i].Size
	}
	return offset + index*s[0].Stride
}

// place is an element's offset and its coordinates in the window.
type place struct {
	offset int
	at     ir.Spatial
}

// locate returns the place of an index, and how many steps are left along one axis.
func (s Space) locate(index, axis int) (p place, left int) {
	for i := len(s) - 1; i >= 0; i-- {
		a, position := &s[i], index
		if index < a.Size {
			index = 0
		} else {
			index, position = index/a.Size, index%a.Size
		}
		p.offset += position * a.Stride
		p.at[a.Along] += position * a.Step
		if i == axis {
			left = a.Size - position
		}
	}
	return p, left
}

// Window bounds a tensor's spatial axes. An element whose coordinate, Origin
// plus its slides, is not from 0 to Limit−1 is zero and is never read.
type Window struct{ Origin, Limit ir.Spatial }

// Source is a matrix whose element (line, lane) is Offset + Lines.Offset(line) +
// Lanes.Offset(lane) elements from a tensor's first.
type Source struct {
	Type         ir.DType
	Offset       int
	Lines, Lanes Space
	// Window is nil if every element is in bounds.
	Window *Window
}

// Simplified drops the bounds that nothing crosses, and merges axes.
func (s Source) Simplified() Source {
	s.Lines, s.Lanes = slices.Clone(s.Lines), slices.Clone(s.Lanes)
	var crossed [ir.MaxSpatial]bool
	if s.Window != nil {
		w, first, last := *s.Window, s.Window.Origin, s.Window.Origin
		for _, a := range slices.Concat(s.Lines, s.Lanes) {
			first[a.Along] += min((a.Size-1)*a.Step, 0)
			last[a.Along] += max((a.Size-1)*a.Step, 0)
		}
		s.Window = nil
		for axis := range crossed {
			if crossed[axis] = first[axis] < 0 || last[axis] >= w.Limit[axis]; crossed[axis] {
				s.Window = &w
			} else {
				w.Origin[axis], w.Limit[axis] = 0, 1
			}
		}
	}
	for _, space := range []Space{s.Lines, s.Lanes} {
		for i := range space {
			if !crossed[space[i].Along] {
				space[i].Slide = Slide{}
			}
		}
	}
	s.Lines, s.Lanes = s.Lines.Merged(), s.Lanes.Merged()
	return s
}

// IsMatrix reports whether a simplified source has only one stride each way, and no padding.
func (s Source) IsMatrix() bool { return s.Window == nil && len(s.Lines) == 1 && len(s.Lanes) == 1 }
