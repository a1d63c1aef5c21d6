package stencil

import (
	"math"
	"unsafe"

	"github.com/tenslet/tenslet/internal/cpu/isa"
	"github.com/tenslet/tenslet/internal/cpu/vec"
)

// padding is the arguments of the assembly that pads rows. Distances are in bytes.
type padding struct {
	src, dst unsafe.Pointer
	// masks has an element for each padded column, all ones where it is the input's.
	// picks has the numbers of the even lanes of two vectors, then of the odd ones.
	masks, picks unsafe.Pointer
	before       int
	// A phase has so many bytes, and those from insideFrom to insideTo hold no padding.
	bytes, insideFrom, insideTo int
	rows, srcRow, dstRow        int
	taps, srcTap                int
	planes, srcPlane, dstPlane  int
	value                       uint64
}

// padder copies rows of width elements to padded ones, where column j·phases + φ is element j of phase φ.
type padder[T vec.Float] struct {
	// op is Scaled, Max or MaxSkipNaN to make each row from several, and Weighted to copy.
	op                         Op
	set                        isa.Set
	left, width, phases, pitch int
	value                      T
	masks, picks               []T
}

func newPadder[T vec.Float](set isa.Set, op Op, left, width, phases, pitch int, value T) padder[T] {
	p := padder[T]{set: set, op: op, left: left, width: width, phases: phases, pitch: pitch, value: value}
	p.masks = make([]T, phases*pitch)
	for i := max(left, 0); i < min(left+width, len(p.masks)); i++ {
		p.masks[i] = fromCell[T](math.MaxUint64)
	}
	lanes := vectorBytes / vec.TypeOf[T]().Size()
	for i := range 2 * lanes {
		p.picks = append(p.picks, fromCell[T](uint64(2*(i%lanes)+i/lanes)))
	}
	return p
}

func (p *padder[T]) fill(s []T) {
	if p.value == 0 {
		clear(s)
	} else {
		vec.Fill(s, p.value)
	}
}

// source is planes of rows, each of which is made from taps rows of the input. Distances are in elements.
type source struct {
	at                 unsafe.Pointer
	planes, rows, taps int
	plane, row, tap    int
}

func (p *padder[T]) copy(dst []T, dstPlane int, src source) {
	size, dstRow := vec.TypeOf[T]().Size(), p.phases*p.pitch
	if width := nativeBytes(p.set); width > 0 {
		padNative(p.op, width, size, p.phases, &padding{
			src: src.at, taps: src.taps, srcTap: src.tap * size, dst: unsafe.Pointer(&dst[0]), masks: unsafe.Pointer(&p.masks[0]), picks: unsafe.Pointer(&p.picks[0]),
			before: p.left * size, bytes: p.pitch * size, value: cell(p.value),
			insideFrom: min(ceilDivide(max(p.left, 0)*size, p.phases*width)*width, p.pitch*size),
			insideTo:   min(floorDivide((p.left+p.width)*size, p.phases*width)*width, p.pitch*size),
			rows:       src.rows, srcRow: src.row * size, dstRow: dstRow * size, planes: src.planes, srcPlane: src.plane * size, dstPlane: dstPlane * size,
		})
		return
	}
	for i := range src.planes * src.rows {
		plane, row := i/src.rows, i%src.rows
		to := dst[plane*dstPlane+row*dstRow:][:dstRow]
		p.fill(to)
		for tap := range src.taps {
			p.addRow(to, unsafe.Slice((*T)(unsafe.Add(src.at, (plane*src.plane+row*src.row+tap*src.tap)*size)), p.width))
		}
	}
}

func (p *padder[T]) addRow(to, from []T) {
	for column := max(p.left, 0); column < min(p.left+p.width, len(to)); column++ {
		at := column%p.phases*p.pitch + column/p.phases
		if p.op == Weighted {
			to[at] = from[column-p.left]
		} else {
			combine(p.op, to[at:], from[column-p.left:][:1])
		}
	}
}
