package gather

import (
	"unsafe"

	"github.com/tenslet/tenslet/internal/cpu/block"
	"github.com/tenslet/tenslet/internal/cpu/ukernel"
	"github.com/tenslet/tenslet/internal/cpu/vec"
	"github.com/tenslet/tenslet/internal/ir"
)

// Elements that need two steps go through a piece of this size.
const (
	pieceLines, pieceLanes = 32, 64
	// TempBytes is the scratch memory that a Target needs.
	TempBytes = 2 * pieceLines * pieceLanes * 8
)

// method is how a rectangle of the source becomes lines of adjacent lanes.
type method uint8

const (
	copying                method = iota // the lanes are adjacent
	thinning                             // the lanes are 2 apart
	transposing                          // the lines are adjacent
	thinningAndTransposing               // the lines are 2 apart
	picking                              // one element at a time
)

// mover copies rectangles with given strides.
type mover struct {
	k                      *ukernel.Kernels
	from                   ir.DType
	size                   int
	converts               bool
	method                 method
	lineStride, laneStride int
}

func newMover(k *ukernel.Kernels, from ir.DType, lineStride, laneStride int) mover {
	m := mover{k: k, from: from, size: from.Size(), converts: from.Size() != k.Size, lineStride: lineStride, laneStride: laneStride}
	switch {
	case laneStride == 1:
		m.method = copying
	case laneStride == 2:
		m.method = thinning
	case lineStride == 1:
		m.method = transposing
	case lineStride == 2 && !m.converts:
		m.method = thinningAndTransposing
	default:
		m.method = picking
	}
	return m
}

// Cycles estimates the time for each element of a rectangle.
func (m *mover) Cycles(lines, lanes int) float64 {
	const perRectangle = 80
	width := m.k.Lanes
	vectors := func(n int) float64 { return float64((n + width - 1) / width) }
	total := [...]float64{
		copying:                float64(lines) * (2 + 2*vectors(lanes)),
		thinning:               float64(lines) * (2 + 5*vectors(lanes)),
		transposing:            vectors(lines) * vectors(lanes) * float64(width) * 6,
		thinningAndTransposing: vectors(lines) * vectors(lanes) * float64(width) * 14,
		picking:                6 * float64(lines*lanes),
	}[m.method]
	if m.converts {
		total = 2 * (total + perRectangle)
	}
	return (total + perRectangle) / float64(lines*lanes)
}

// Mover copies rectangles that lie wholly within a tensor.
type Mover struct{ mover }

// NewMover is for elements of a type that lie so many elements apart.
func NewMover(k *ukernel.Kernels, from ir.DType, lineStride, laneStride int) Mover {
	return Mover{newMover(k, from, lineStride, laneStride)}
}

// Move copies lines × lanes elements, which start offset elements after base, to a target with no panels.
func (m *Mover) Move(to *Target, base unsafe.Pointer, offset, lines, lanes int) {
	m.move(&rectangle{dst: to.At, dstLine: to.LineBytes, temp: to.Temp, base: base, offset: offset}, block.Range{To: lines}, block.Range{To: lanes})
}

// rectangle places line 0 and lane 0 in the target and in the source, where they may be out of bounds.
type rectangle struct {
	dst, base, temp unsafe.Pointer
	dstLine, offset int
}

func (m *mover) move(r *rectangle, lines, lanes block.Range) {
	if lines.Len() <= 0 || lanes.Len() <= 0 {
		return
	}
	b := ukernel.Block{
		Dst: unsafe.Add(r.dst, lines.From*r.dstLine+lanes.From*m.k.Size), DstRow: r.dstLine,
		Src:    unsafe.Add(r.base, (r.offset+lines.From*m.lineStride+lanes.From*m.laneStride)*m.size),
		SrcRow: m.lineStride * m.size, Rows: lines.Len(), Columns: lanes.Len(),
	}
	if m.converts {
		m.convert(&b, r.temp)
		return
	}
	switch m.method {
	case copying:
		m.k.Copy(&b)
	case thinning:
		m.k.CopyEvens(&b)
	case transposing:
		b.SrcRow, b.Rows, b.Columns = m.laneStride*m.size, b.Columns, b.Rows
		m.k.Transpose(&b)
	case thinningAndTransposing:
		m.thinAndTranspose(&b, r.temp)
	case picking:
		m.pick(b.Dst, b.DstRow/m.size, b.Src, b.Rows, b.Columns)
	}
}

// pick copies one element at a time, going along whichever way they are closer in the source.
func (m *mover) pick(dst unsafe.Pointer, dstStride int, src unsafe.Pointer, lines, lanes int) {
	if magnitude(m.laneStride) <= magnitude(m.lineStride) {
		vec.Move(m.size, vec.Rows{At: dst, Stride: dstStride}, 1, vec.Rows{At: src, Stride: m.lineStride}, m.laneStride, lines, lanes)
	} else {
		vec.Move(m.size, vec.Rows{At: dst, Stride: 1}, dstStride, vec.Rows{At: src, Stride: m.laneStride}, m.lineStride, lanes, lines)
	}
}

func (m *mover) thinAndTranspose(b *ukernel.Block, temp unsafe.Pointer) {
	for lane := 0; lane < b.Columns; lane += pieceLanes {
		for line := 0; line < b.Rows; line += pieceLines {
			piece := ukernel.Block{
				Dst: temp, DstRow: pieceLines * m.size, Src: unsafe.Add(b.Src, (2*line+lane*m.laneStride)*m.size), SrcRow: m.laneStride * m.size,
				Rows: min(pieceLanes, b.Columns-lane), Columns: min(pieceLines, b.Rows-line),
			}
			m.k.CopyEvens(&piece)
			piece.Src, piece.SrcRow = temp, piece.DstRow
			piece.Dst, piece.DstRow = unsafe.Add(b.Dst, line*b.DstRow+lane*m.size), b.DstRow
			m.k.Transpose(&piece)
		}
	}
}

// convert widens a rectangle to float32.
func (m *mover) convert(b *ukernel.Block, temp unsafe.Pointer) {
	const wide = 4
	widen := func(dst unsafe.Pointer, dstStride int, src unsafe.Pointer, srcStride, rows, columns int) {
		vec.LoadRows(unsafe.Slice((*float32)(dst), 1), dstStride, vec.Rows{At: src, Stride: srcStride}, m.from, rows, columns)
	}
	if m.method == copying {
		widen(b.Dst, b.DstRow/wide, b.Src, m.lineStride, b.Rows, b.Columns)
		return
	}
	for line := 0; line < b.Rows; line += pieceLines {
		for lane := 0; lane < b.Columns; lane += pieceLanes {
			lines, lanes := min(pieceLines, b.Rows-line), min(pieceLanes, b.Columns-lane)
			dst, src := unsafe.Add(b.Dst, line*b.DstRow+lane*wide), unsafe.Add(b.Src, (line*m.lineStride+lane*m.laneStride)*m.size)
			switch m.method {
			case thinning:
				widen(temp, 2*pieceLanes, src, m.lineStride, lines, 2*lanes-1)
				m.k.CopyEvens(&ukernel.Block{Dst: dst, DstRow: b.DstRow, Src: temp, SrcRow: 2 * pieceLanes * wide, Rows: lines, Columns: lanes})
			case transposing:
				widen(temp, pieceLines, src, m.laneStride, lanes, lines)
				m.k.Transpose(&ukernel.Block{Dst: dst, DstRow: b.DstRow, Src: temp, SrcRow: pieceLines * wide, Rows: lanes, Columns: lines})
			default:
				m.pick(temp, pieceLanes, src, lines, lanes)
				widen(dst, b.DstRow/wide, temp, pieceLanes, lines, lanes)
			}
		}
	}
}

func (m *mover) zero(r *rectangle, lines, lanes block.Range) {
	if lines.Len() > 0 && lanes.Len() > 0 {
		m.k.Zero(unsafe.Add(r.dst, lines.From*r.dstLine+lanes.From*m.k.Size), r.dstLine, lines.Len(), lanes.Len())
	}
}
