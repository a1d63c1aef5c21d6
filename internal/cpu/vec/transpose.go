package vec

import "unsafe"

// word is an element's bits.
type word interface {
	uint8 | uint16 | uint32 | uint64
}

// Transpose sets dst[c][r] to src[r][c], for src of rows × columns elements of
// 1, 2, 4 or 8 bytes. The two must not overlap. It suits blocks that fit a cache.
func Transpose(size int, dst, src Rows, rows, columns int) {
	transpose(size, dst, src, rows, columns, hints{})
}

// hints ask for the source to be prefetched, and for non-temporal stores.
type hints struct{ prefetch, stream bool }

func transpose(size int, dst, src Rows, rows, columns int, h hints) {
	moveHinted(size, dst, 1, Rows{src.At, 1}, src.Stride, columns, rows, h)
}

// Move copies rows × columns elements of 1, 2, 4 or 8 bytes, whose columns lie dstStep and srcStep elements apart.
func Move(size int, dst Rows, dstStep int, src Rows, srcStep, rows, columns int) {
	moveHinted(size, dst, dstStep, src, srcStep, rows, columns, hints{})
}

func moveHinted(size int, dst Rows, dstStep int, src Rows, srcStep, rows, columns int, h hints) {
	if rows > 1 && (columns == 1 || dstStep != 1 && dst.Stride == 1) {
		dst.Stride, dstStep, src.Stride, srcStep, rows, columns = dstStep, dst.Stride, srcStep, src.Stride, columns, rows
	}
	switch packs, transposes := dstStep == 1, dstStep == 1 && src.Stride == 1; {
	case rows <= 0 || columns <= 0:
	case packs && srcStep == 1:
		if dst.Stride == columns && src.Stride == columns {
			rows, columns = 1, rows*columns
		}
		(&Runs{Dst: dst.At, Src: src.At, DstStride: dst.Stride * size, SrcStride: src.Stride * size, Count: rows, Bytes: columns * size}).Do(Copy)
	case packs && (!transposes || rows*size != shuffleBytes) && decimate(size, dst, src, srcStep, rows, columns):
	case transposes && transposeNative(size, dst, Rows{src.At, srcStep}, columns, rows, h):
	case transposes && dst.Stride == columns && interleave(size, dst.At, Rows{src.At, srcStep}, columns, rows):
	case size == 1:
		move[uint8](dst, dstStep, src, srcStep, rows, columns)
	case size == 2:
		move[uint16](dst, dstStep, src, srcStep, rows, columns)
	case size == 4:
		move[uint32](dst, dstStep, src, srcStep, rows, columns)
	default:
		move[uint64](dst, dstStep, src, srcStep, rows, columns)
	}
}

func move[T word](dst Rows, dstStep int, src Rows, srcStep, rows, columns int) {
	size := int(unsafe.Sizeof(T(0)))
	if columns < min(rows, 16) { // the longer loop goes inside
		dst.Stride, dstStep, src.Stride, srcStep, rows, columns = dstStep, dst.Stride, srcStep, src.Stride, columns, rows
	}
	for r := range rows {
		moveRow[T](unsafe.Add(dst.At, r*dst.Stride*size), unsafe.Add(src.At, r*src.Stride*size), dstStep*size, srcStep*size, columns)
	}
}

// moveRow is a function of its own so that its loop stays in registers.
//
//go:noinline
func moveRow[T word](dst, src unsafe.Pointer, dstStep, srcStep, count int) {
	at := func(p unsafe.Pointer, offset int) *T { return (*T)(unsafe.Add(p, offset)) }
	for ; count > 4; count -= 4 {
		*at(dst, 0), *at(dst, dstStep) = *at(src, 0), *at(src, srcStep)
		dst, src = unsafe.Add(dst, 2*dstStep), unsafe.Add(src, 2*srcStep)
		*at(dst, 0), *at(dst, dstStep) = *at(src, 0), *at(src, srcStep)
		dst, src = unsafe.Add(dst, 2*dstStep), unsafe.Add(src, 2*srcStep)
	}
	for i := range count {
		*at(dst, i*dstStep) = *at(src, i*srcStep)
	}
}
