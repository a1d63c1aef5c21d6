package ukernel

import (
	"math"
	"unsafe"

	"github.com/tenslet/tenslet/internal/cpu/isa"
)

// Float is an element type that has kernels.
type Float interface{ float32 | float64 }

// portableLanes is as many accumulators as the compiler keeps in registers for each of two rows.
const portableLanes = 4

func portableKernels[T Float]() *Kernels {
	return &Kernels{
		Set: isa.Portable, Size: int(unsafe.Sizeof(T(0))), Lanes: portableLanes, NR: 2 * portableLanes,
		gemm:          []func(*GEMM){portableGEMM[T], portableGEMM[T]},
		gemmIndirectK: []func(*GEMM){portableGEMM[T], portableGEMM[T]},
		igemm:         []func(*GEMM){portableGEMM[T], portableGEMM[T]},
		copy:          []func(*Block){portableCopy[T], portableCopyEvens[T]},
		gemmIndirectB: portableGEMM[T],
		dotxf:         []func(*Dotxf){portableDotxf[T]},
		compact:       portableCompact[T],
		copyToPanels:  portableCopyToPanels[T],
		accumulate:    portableAccumulate[T],
		scaleRows:     portableScaleRows[T],
		transpose:     portableTranspose[T],
		peak:          portablePeak[T],
	}
}

func element[T any](base unsafe.Pointer, offset int) *T { return (*T)(unsafe.Add(base, offset)) }

func rowOf[T Float](base unsafe.Pointer, offset, count int) []T {
	return unsafe.Slice(element[T](base, offset), count)
}

func portableGEMM[T Float](t *GEMM) {
	for portableTiles[T](t); t.moreStrips > 0; portableTiles[T](t) {
		t.nextStrip()
		t.moreStrips, t.position = t.moreStrips-1, 0
	}
}

func portableTiles[T Float](t *GEMM) {
	for ; t.position < -t.minusEnd; t.position += t.advance {
		for i := 0; i < t.m; i += 2 {
			var acc [2][2 * portableLanes]T
			for j := 0; j < t.N; j += portableLanes {
				multiplyTwoRows(t, i, min(i+1, t.m-1), j, acc[0][j:], acc[1][j:])
			}
			for r := range min(2, t.m-i) {
				epilogueRow(t, i+r, acc[r][:t.N])
			}
		}
	}
}

func multiplyTwoRows[T Float](t *GEMM, first, second, column int, upper, lower []T) {
	var u0, u1, u2, u3, l0, l1, l2, l3 T
	a, b := t.position*t.A.TileStride+first*t.A.RowStride, t.position*t.B.TileStride+column*int(unsafe.Sizeof(u0))
	below := (second - first) * t.A.RowStride
	start := a
	if t.ARowOffsets != nil {
		offsets := unsafe.Slice(t.ARowOffsets, t.position+MR)[t.position:]
		start, below = offsets[first], offsets[second]-offsets[first]
	}
	for k := range t.K {
		if t.AKOffsets != nil {
			a = start + unsafe.Slice(t.AKOffsets, t.K)[k]
		}
		x, y, row := *element[T](t.A.At, a), *element[T](t.A.At, a+below), element[[portableLanes]T](t.B.At, b)
		u0, u1, u2, u3 = u0+x*row[0], u1+x*row[1], u2+x*row[2], u3+x*row[3]
		l0, l1, l2, l3 = l0+y*row[0], l1+y*row[1], l2+y*row[2], l3+y*row[3]
		a, b = a+t.AColumnStride, b+t.B.RowStride
		if t.BRowSteps != nil {
			b += unsafe.Slice(t.BRowSteps, t.K)[k] - t.B.RowStride
		}
	}
	upper[0], upper[1], upper[2], upper[3] = u0, u1, u2, u3
	lower[0], lower[1], lower[2], lower[3] = l0, l1, l2, l3
}

func epilogueRow[T Float](t *GEMM, i int, acc []T) {
	rowOffset := 0
	if t.CRowOffsets != nil {
		rowOffset = unsafe.Slice(t.CRowOffsets, t.position+MR)[t.position+i]
	}
	for _, op := range t.PostOps {
		alpha, offset := T(math.Float64frombits(op.alpha)), rowOffset+t.position*op.Matrix.TileStride+i*op.Matrix.RowStride
		size := int(unsafe.Sizeof(alpha))
		if size == 4 {
			alpha = T(math.Float32frombits(uint32(op.alpha)))
		}
		for j := range acc {
			switch op.Kind {
			case AddMatrix:
				acc[j] += alpha * *element[T](op.Matrix.At, offset+j*size)
			case AddPerRow:
				acc[j] += alpha * *element[T](op.Matrix.At, offset)
			case Scale:
				acc[j] *= alpha
			case ReLU:
				acc[j] = max(acc[j], 0)
			}
		}
	}
	copy(rowOf[T](t.C.At, rowOffset+t.position*t.C.TileStride+i*t.C.RowStride, len(acc)), acc)
}

func portableCopy[T Float](b *Block) {
	for i := range b.Rows {
		copy(rowOf[T](b.Dst, i*b.DstRow, b.Columns), rowOf[T](b.Src, i*b.SrcRow, b.Columns))
	}
}

func portableCopyToPanels[T Float](b *Block) {
	type row = [2 * portableLanes]T
	bytes := int(unsafe.Sizeof(row{}))
	for i := range b.Rows {
		for panel := range b.Columns / len(row{}) {
			*element[row](b.Dst, panel*b.DstRow+i*bytes) = *element[row](b.Src, i*b.SrcRow+panel*bytes)
		}
	}
}

func portableCopyEvens[T Float](b *Block) {
	for i := range b.Rows {
		dst, src := rowOf[T](b.Dst, i*b.DstRow, b.Columns), rowOf[T](b.Src, i*b.SrcRow, 2*b.Columns-1)
		for j := range dst {
			dst[j] = src[2*j]
		}
	}
}

func portableAccumulate[T Float](b *Block) {
	for i := range b.Rows {
		dst := rowOf[T](b.Dst, i*b.DstRow, b.Columns)
		for j, x := range rowOf[T](b.Src, i*b.SrcRow, b.Columns) {
			dst[j] += x
		}
	}
}

func portableTranspose[T Float](b *Block) {
	for i := range b.Rows {
		for j, x := range rowOf[T](b.Src, i*b.SrcRow, b.Columns) {
			*element[T](b.Dst, j*b.DstRow+i*int(unsafe.Sizeof(x))) = x
		}
	}
}

func portablePeak[T Float](b *Block) {
	data := rowOf[T](b.Src, 0, 10)
	s0, s1, s2, s3, s4, s5, s6, s7, x, y := data[0], data[1], data[2], data[3], data[4], data[5], data[6], data[7], data[8], data[9]
	for range b.Rows * MR {
		s0, s1, s2, s3, s4, s5, s6, s7 = s0*x+y, s1*x+y, s2*x+y, s3*x+y, s4*x+y, s5*x+y, s6*x+y, s7*x+y
	}
	data[0] = (s0 + s1 + s2 + s3 + s4 + s5 + s6 + s7) / 8
}
