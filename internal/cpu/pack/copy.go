package pack

import (
	"unsafe"

	"github.com/tenslet/tenslet/internal/cpu/block"
	"github.com/tenslet/tenslet/internal/cpu/isa"
	"github.com/tenslet/tenslet/internal/cpu/ukernel"
	"github.com/tenslet/tenslet/internal/cpu/vec"
	"github.com/tenslet/tenslet/internal/ir"
)

// A copy that takes two steps goes through a temporary tile of this size.
const (
	tempRows, tempColumns = 32, 64
	// TempBytes is the scratch memory that a Target needs.
	TempBytes = 2 * tempRows * tempColumns * 8
)

// method is how a strided rectangle becomes row-major.
type method uint8

const (
	byCopy             method = iota // the column stride is 1
	byStride2Copy                    // the column stride is 2
	byTranspose                      // the row stride is 1
	byStride2Transpose               // the row stride is 2
	byScalarCopy                     // one element at a time
)

// Copier copies rectangles with fixed strides, and no bounds test.
type Copier struct {
	uk                      *ukernel.Kernels
	from                    ir.DType
	size                    int
	converts                bool
	method                  method
	rowStride, columnStride int
}

// NewCopier takes the source's type, and its strides in elements.
func NewCopier(uk *ukernel.Kernels, from ir.DType, rowStride, columnStride int) Copier {
	m := Copier{uk: uk, from: from, size: from.Size(), converts: from.Size() != uk.Size, rowStride: rowStride, columnStride: columnStride}
	switch {
	case columnStride == 1:
		m.method = byCopy
	case columnStride == 2:
		m.method = byStride2Copy
	case rowStride == 1:
		m.method = byTranspose
	case rowStride == 2 && !m.converts:
		m.method = byStride2Transpose
	default:
		m.method = byScalarCopy
	}
	return m
}

// Cycles estimates the time for each element of a rectangle.
func (m *Copier) Cycles(rows, columns int) float64 {
	const perRectangle = 80
	width := m.uk.Lanes
	vectors := func(n int) float64 { return float64((n + width - 1) / width) }
	total := [...]float64{
		byCopy:             float64(rows) * (2 + 2*vectors(columns)),
		byStride2Copy:      float64(rows) * (2 + 5*vectors(columns)),
		byTranspose:        vectors(rows) * vectors(columns) * float64(width) * m.uk.TransposeCycles(),
		byStride2Transpose: vectors(rows) * vectors(columns) * float64(width) * 14,
		byScalarCopy:       3 * float64(rows*columns),
	}[m.method]
	if m.method == byTranspose && min(rows, columns) <= 4 {
		total = 1.2 * float64(rows*columns)
	} else if m.method == byTranspose && min(rows, columns) < width && m.uk.Set == isa.AVX2 {
		total *= 1.5 // in overlapping half vectors
	}
	if m.method == byCopy && 2*columns*m.size <= cacheLine && magnitude(m.rowStride)*m.size >= 4<<10 {
		total += 4 * float64(rows) // each row misses the TLB, and uses little of its line
	}
	if m.converts {
		total = 2 * (total + perRectangle)
	}
	return (total + perRectangle) / float64(rows*columns)
}

// Copy copies rows × columns elements, which start offset elements after base, to a target with one panel.
func (m *Copier) Copy(to *Target, base unsafe.Pointer, offset, rows, columns int) {
	m.copyRectangle(&rectangle{dst: to.At, dstRow: to.RowBytes, temp: to.Temp, base: base, offset: offset}, block.Range{To: rows}, block.Range{To: columns})
}

// rectangle has the addresses of element (0, 0) in the target and in the source, where it may be out of bounds.
type rectangle struct {
	dst, base, temp unsafe.Pointer
	dstRow, offset  int
}

func (m *Copier) copyRectangle(r *rectangle, rows, columns block.Range) {
	if rows.Len() <= 0 || columns.Len() <= 0 {
		return
	}
	b := ukernel.Block{
		Dst: unsafe.Add(r.dst, rows.From*r.dstRow+columns.From*m.uk.Size), DstRow: r.dstRow,
		Src:    unsafe.Add(r.base, (r.offset+rows.From*m.rowStride+columns.From*m.columnStride)*m.size),
		SrcRow: m.rowStride * m.size, Rows: rows.Len(), Columns: columns.Len(),
	}
	if m.converts {
		m.convert(&b, r.temp)
		return
	}
	switch m.method {
	case byCopy:
		m.uk.Copy(&b)
	case byStride2Copy:
		m.uk.CopyEvens(&b)
	case byTranspose:
		b.SrcRow, b.Rows, b.Columns = m.columnStride*m.size, b.Columns, b.Rows
		m.uk.Transpose(&b)
	case byStride2Transpose:
		m.transposeStride2(&b, r.temp)
	case byScalarCopy:
		m.copyScalar(b.Dst, b.DstRow/m.size, b.Src, b.Rows, b.Columns)
	}
}

// copyScalar copies one element at a time, with the smaller source stride innermost.
func (m *Copier) copyScalar(dst unsafe.Pointer, dstStride int, src unsafe.Pointer, rows, columns int) {
	if magnitude(m.columnStride) <= magnitude(m.rowStride) {
		vec.Move(m.size, vec.Rows{At: dst, Stride: dstStride}, 1, vec.Rows{At: src, Stride: m.rowStride}, m.columnStride, rows, columns)
	} else {
		vec.Move(m.size, vec.Rows{At: dst, Stride: 1}, dstStride, vec.Rows{At: src, Stride: m.columnStride}, m.rowStride, columns, rows)
	}
}

func (m *Copier) transposeStride2(b *ukernel.Block, temp unsafe.Pointer) {
	for column := 0; column < b.Columns; column += tempColumns {
		for row := 0; row < b.Rows; row += tempRows {
			tile := ukernel.Block{
				Dst: temp, DstRow: tempRows * m.size, Src: unsafe.Add(b.Src, (2*row+column*m.columnStride)*m.size), SrcRow: m.columnStride * m.size,
				Rows: min(tempColumns, b.Columns-column), Columns: min(tempRows, b.Rows-row),
			}
			m.uk.CopyEvens(&tile)
			tile.Src, tile.SrcRow = temp, tile.DstRow
			tile.Dst, tile.DstRow = unsafe.Add(b.Dst, row*b.DstRow+column*m.size), b.DstRow
			m.uk.Transpose(&tile)
		}
	}
}

// convert widens a rectangle to float32.
func (m *Copier) convert(b *ukernel.Block, temp unsafe.Pointer) {
	const wide = 4
	widen := func(dst unsafe.Pointer, dstStride int, src unsafe.Pointer, srcStride, rows, columns int) {
		vec.LoadRows(unsafe.Slice((*float32)(dst), 1), dstStride, vec.Rows{At: src, Stride: srcStride}, m.from, rows, columns)
	}
	if m.method == byCopy {
		widen(b.Dst, b.DstRow/wide, b.Src, m.rowStride, b.Rows, b.Columns)
		return
	}
	for row := 0; row < b.Rows; row += tempRows {
		for column := 0; column < b.Columns; column += tempColumns {
			rows, columns := min(tempRows, b.Rows-row), min(tempColumns, b.Columns-column)
			dst, src := unsafe.Add(b.Dst, row*b.DstRow+column*wide), unsafe.Add(b.Src, (row*m.rowStride+column*m.columnStride)*m.size)
			switch m.method {
			case byStride2Copy:
				widen(temp, 2*tempColumns, src, m.rowStride, rows, 2*columns-1)
				m.uk.CopyEvens(&ukernel.Block{Dst: dst, DstRow: b.DstRow, Src: temp, SrcRow: 2 * tempColumns * wide, Rows: rows, Columns: columns})
			case byTranspose:
				widen(temp, tempRows, src, m.columnStride, columns, rows)
				m.uk.Transpose(&ukernel.Block{Dst: dst, DstRow: b.DstRow, Src: temp, SrcRow: tempRows * wide, Rows: columns, Columns: rows})
			default:
				m.copyScalar(temp, tempColumns, src, rows, columns)
				widen(dst, b.DstRow/wide, temp, tempColumns, rows, columns)
			}
		}
	}
}

func (m *Copier) zero(r *rectangle, rows, columns block.Range) {
	if rows.Len() > 0 && columns.Len() > 0 {
		m.uk.Zero(unsafe.Add(r.dst, rows.From*r.dstRow+columns.From*m.uk.Size), r.dstRow, rows.Len(), columns.Len())
	}
}
