package ukernel

import (
	"unsafe"

	"github.com/tenslet/tenslet/internal/ir"
)

// DotxfN is the columns of a Dotxf.
const DotxfN = 4

// Dotxf is a GEMV of fused dot products, as in BLIS: C[i, j] = Σₖ A[i, k]·B[j][k], with the lanes along K.
type Dotxf struct {
	A, C     Matrix
	B        [DotxfN]unsafe.Pointer
	K        int
	Prefetch Prefetch
}

// DotxfM is the most rows that share each load of B.
func (k *Kernels) DotxfM() int { return len(k.dotxf) }

// Widening returns kernels whose Dotxf reads B as another type, for a K of whole vectors, or nil if there are none.
func (k *Kernels) Widening(t ir.DType) *Kernels {
	widening := *k
	widening.rowDots = nil
	if widening.dotxf = map[ir.DType][]func(*Dotxf){ir.F16: k.dotxfF16, ir.BF16: k.dotxfBF16}[t]; widening.dotxf == nil {
		return nil
	}
	return &widening
}

// Dotxf computes so many rows.
func (k *Kernels) Dotxf(d *Dotxf, rows int) {
	a, c := d.A.At, d.C.At
	for row := 0; row < rows; row += len(k.dotxf) {
		d.A.At, d.C.At = unsafe.Add(a, row*d.A.RowStride), unsafe.Add(c, row*d.C.RowStride)
		k.dotxf[min(rows-row, len(k.dotxf))-1](onStack(d))
	}
	d.A.At, d.C.At = a, c
}

// rowDots is the argument of the kernels for one row of A. They take groups of DotxfN rows of B, or of one.
type rowDots struct {
	a, b, c            unsafe.Pointer
	bStride, k, groups int
	// ahead is the prefetch distance in bytes.
	ahead int
}

// Dots is C = A·Bᵀ, for an A of m × kSize and a B of n × kSize. It may write C's rows up to a multiple of DotxfN.
func (k *Kernels) Dots(c, a, b Matrix, m, n, kSize int) {
	if m == 1 && k.rowDots != nil {
		// The hardware would find the next group's short rows too late. Two groups of long ones do not fit L1.
		whole, ahead := n-n%DotxfN, DotxfN*b.RowStride
		if kSize*k.Size > 3<<10 {
			ahead = 512
		}
		if whole > 0 {
			k.rowDots(onStack(&rowDots{a.At, b.At, c.At, b.RowStride, kSize, n / DotxfN, ahead}))
		}
		if whole < n {
			k.rowDot(onStack(&rowDots{a.At, unsafe.Add(b.At, whole*b.RowStride), unsafe.Add(c.At, whole*k.Size), b.RowStride, kSize, n - whole, 0}))
		}
		return
	}
	call := Dotxf{A: a, C: c, K: kSize}
	for column := 0; column < n; column += DotxfN {
		for j := range call.B {
			call.B[j] = unsafe.Add(b.At, min(column+j, n-1)*b.RowStride)
		}
		call.C.At = unsafe.Add(c.At, column*k.Size)
		k.Dotxf(&call, m)
	}
}

func portableDotxf[T Float](d *Dotxf) {
	var s0, s1, s2, s3 T
	column := func(j int) []T { return rowOf[T](d.B[j], 0, d.K) }
	b0, b1, b2, b3 := column(0), column(1), column(2), column(3)
	for k, a := range rowOf[T](d.A.At, 0, d.K) {
		s0, s1, s2, s3 = s0+a*b0[k], s1+a*b1[k], s2+a*b2[k], s3+a*b3[k]
	}
	*(*[DotxfN]T)(d.C.At) = [...]T{s0, s1, s2, s3}
}
