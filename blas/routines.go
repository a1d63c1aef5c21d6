package blas

import "gonum.org/v1/gonum/blas"

// routines holds gonum's own, in one precision. They take small problems, bad
// arguments, and the diagonal blocks that are left when the others have been halved into products.
type routines[T float] struct {
	plainGemv  func(tA blas.Transpose, m, n int, alpha T, a []T, lda int, x []T, incX int, beta T, y []T, incY int)
	plainGemm  func(tA, tB blas.Transpose, m, n, k int, alpha T, a []T, lda int, b []T, ldb int, beta T, c []T, ldc int)
	plainSymm  func(s blas.Side, ul blas.Uplo, m, n int, alpha T, a []T, lda int, b []T, ldb int, beta T, c []T, ldc int)
	plainSyrk  func(ul blas.Uplo, t blas.Transpose, n, k int, alpha T, a []T, lda int, beta T, c []T, ldc int)
	plainSyr2k func(ul blas.Uplo, t blas.Transpose, n, k int, alpha T, a []T, lda int, b []T, ldb int, beta T, c []T, ldc int)
	plainTrmm  func(s blas.Side, ul blas.Uplo, tA blas.Transpose, d blas.Diag, m, n int, alpha T, a []T, lda int, b []T, ldb int)
	plainTrsm  func(s blas.Side, ul blas.Uplo, tA blas.Transpose, d blas.Diag, m, n int, alpha T, a []T, lda int, b []T, ldb int)
}

// Below these sizes a call's fixed costs outweigh what it gains. Tests lower them.
var (
	leastProduct = 24 * 24 * 24 // multiplications
	leastMatrix  = 512 << 10    // elements, for a product with a vector
	leastSide    = 16           // of a triangle worth halving
)

func (r *routines[T]) gemv(tA blas.Transpose, m, n int, alpha T, a []T, lda int, x []T, incX int, beta T, y []T, incY int) {
	matrixA := matrix[T]{a, m, n, lda, false}.under(tA)
	vectorX, vectorY := matrix[T]{x, matrixA.columns, 1, incX, false}, matrix[T]{y, matrixA.rows, 1, incY, false}
	if !isTranspose(tA) || !valid(matrixA, vectorX, vectorY) || m*n < leastMatrix || alpha == 0 ||
		!multiply(alpha, vectorX.t(), matrixA.t(), beta, vectorY.t()) {
		r.plainGemv(tA, m, n, alpha, a, lda, x, incX, beta, y, incY)
	}
}

func (r *routines[T]) gemm(tA, tB blas.Transpose, m, n, k int, alpha T, a []T, lda int, b []T, ldb int, beta T, c []T, ldc int) {
	left, right, result := operand(a, m, k, lda, tA), operand(b, k, n, ldb, tB), matrix[T]{c, m, n, ldc, false}
	if !isTranspose(tA) || !isTranspose(tB) || !valid(left, right, result) {
		r.plainGemm(tA, tB, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc)
		return
	}
	r.product(alpha, left, right, beta, result)
}

// product sets c to alpha·a·b + beta·c.
func (r *routines[T]) product(alpha T, a, b matrix[T], beta T, c matrix[T]) {
	if c.transposed {
		a, b, c = b.t(), a.t(), c.t()
	}
	if alpha == 0 || float64(c.rows*c.columns)*float64(a.columns) < float64(leastProduct) || !multiply(alpha, a, b, beta, c) {
		r.plainGemm(a.op(), b.op(), c.rows, c.columns, a.columns, alpha, a.data, a.stride, b.data, b.stride, beta, c.data, c.stride)
	}
}

// onLeft returns the order of a square matrix on one side of b, and b as if that were on its left.
func onLeft[T float](s blas.Side, b matrix[T]) (int, matrix[T]) {
	if s == blas.Right {
		b = b.t()
	}
	return b.rows, b
}

// split is where an order is halved, at a multiple of leastSide.
func split(order int) int { return (order/leastSide + 1) / 2 * leastSide }

func (r *routines[T]) symm(s blas.Side, ul blas.Uplo, m, n int, alpha T, a []T, lda int, b []T, ldb int, beta T, c []T, ldc int) {
	order, in := onLeft(s, matrix[T]{b, m, n, ldb, false})
	_, out := onLeft(s, matrix[T]{c, m, n, ldc, false})
	square := matrix[T]{a, order, order, lda, false}
	if !isSide(s) || !isUplo(ul) || !valid(square, in, out) || order <= leastSide || alpha == 0 {
		r.plainSymm(s, ul, m, n, alpha, a, lda, b, ldb, beta, c, ldc)
		return
	}
	first, corner, second := square.quarters(split(order), ul == blas.Upper)
	if ul == blas.Lower {
		corner = corner.t()
	}
	diagonal := func(a, in, out matrix[T]) {
		rows, columns := out.stored()
		r.symm(s, ul, rows, columns, alpha, a.data, lda, in.data, ldb, beta, out.data, ldc)
	}
	inTop, inBottom := in.halves(first.rows)
	outTop, outBottom := out.halves(first.rows)
	diagonal(first, inTop, outTop)
	diagonal(second, inBottom, outBottom)
	r.product(alpha, corner, inBottom, 1, outTop)
	r.product(alpha, corner.t(), inTop, 1, outBottom)
}

func (r *routines[T]) syrk(ul blas.Uplo, t blas.Transpose, n, k int, alpha T, a []T, lda int, beta T, c []T, ldc int) {
	factor, result := operand(a, n, k, lda, t), matrix[T]{c, n, n, ldc, false}
	if !isUplo(ul) || !isTranspose(t) || !valid(factor, result) || n <= leastSide || alpha == 0 {
		r.plainSyrk(ul, t, n, k, alpha, a, lda, beta, c, ldc)
		return
	}
	first, corner, second := result.quarters(split(n), ul == blas.Upper)
	top, bottom := factor.halves(first.rows)
	r.syrk(ul, t, first.rows, k, alpha, top.data, lda, beta, first.data, ldc)
	r.syrk(ul, t, second.rows, k, alpha, bottom.data, lda, beta, second.data, ldc)
	if ul == blas.Lower {
		corner = corner.t()
	}
	r.product(alpha, top, bottom.t(), beta, corner)
}

func (r *routines[T]) syr2k(ul blas.Uplo, t blas.Transpose, n, k int, alpha T, a []T, lda int, b []T, ldb int, beta T, c []T, ldc int) {
	one, other, result := operand(a, n, k, lda, t), operand(b, n, k, ldb, t), matrix[T]{c, n, n, ldc, false}
	if !isUplo(ul) || !isTranspose(t) || !valid(one, other, result) || n <= leastSide || alpha == 0 {
		r.plainSyr2k(ul, t, n, k, alpha, a, lda, b, ldb, beta, c, ldc)
		return
	}
	first, corner, second := result.quarters(split(n), ul == blas.Upper)
	oneTop, oneBottom := one.halves(first.rows)
	otherTop, otherBottom := other.halves(first.rows)
	r.syr2k(ul, t, first.rows, k, alpha, oneTop.data, lda, otherTop.data, ldb, beta, first.data, ldc)
	r.syr2k(ul, t, second.rows, k, alpha, oneBottom.data, lda, otherBottom.data, ldb, beta, second.data, ldc)
	if ul == blas.Lower {
		corner = corner.t()
	}
	r.product(alpha, oneTop, otherBottom.t(), beta, corner)
	r.product(alpha, otherTop, oneBottom.t(), 1, corner)
}

// triangle is a halved triangular problem, with A on the left and B's halves
// called free and bound. Their product's halves are own·free and corner·free + mixed·bound.
type triangle[T float] struct{ own, corner, mixed, free, bound matrix[T] }

// halveTriangle reports false for a problem that gonum should have.
func halveTriangle[T float](s blas.Side, ul blas.Uplo, tA blas.Transpose, d blas.Diag, m, n int, alpha T, a []T, lda int, b []T, ldb int) (triangle[T], bool) {
	order, vectors := onLeft(s, matrix[T]{b, m, n, ldb, false})
	square := matrix[T]{a, order, order, lda, false}.under(tA)
	named := isSide(s) && isUplo(ul) && isTranspose(tA) && (d == blas.Unit || d == blas.NonUnit)
	if !named || !valid(square, vectors) || order <= leastSide || alpha == 0 {
		return triangle[T]{}, false
	}
	if s == blas.Right {
		square = square.t()
	}
	upper := (ul == blas.Upper) != square.transposed
	first, corner, second := square.quarters(split(order), upper)
	top, bottom := vectors.halves(first.rows)
	if upper {
		return triangle[T]{second, corner, first, bottom, top}, true
	}
	return triangle[T]{first, corner, second, top, bottom}, true
}

func (r *routines[T]) trmm(s blas.Side, ul blas.Uplo, tA blas.Transpose, d blas.Diag, m, n int, alpha T, a []T, lda int, b []T, ldb int) {
	t, ok := halveTriangle(s, ul, tA, d, m, n, alpha, a, lda, b, ldb)
	if !ok {
		r.plainTrmm(s, ul, tA, d, m, n, alpha, a, lda, b, ldb)
		return
	}
	m, n = t.bound.stored()
	r.trmm(s, ul, tA, d, m, n, alpha, t.mixed.data, lda, t.bound.data, ldb)
	r.product(alpha, t.corner, t.free, 1, t.bound)
	m, n = t.free.stored()
	r.trmm(s, ul, tA, d, m, n, alpha, t.own.data, lda, t.free.data, ldb)
}

func (r *routines[T]) trsm(s blas.Side, ul blas.Uplo, tA blas.Transpose, d blas.Diag, m, n int, alpha T, a []T, lda int, b []T, ldb int) {
	t, ok := halveTriangle(s, ul, tA, d, m, n, alpha, a, lda, b, ldb)
	if !ok {
		r.plainTrsm(s, ul, tA, d, m, n, alpha, a, lda, b, ldb)
		return
	}
	m, n = t.free.stored()
	r.trsm(s, ul, tA, d, m, n, alpha, t.own.data, lda, t.free.data, ldb)
	r.product(-1, t.corner, t.free, alpha, t.bound)
	m, n = t.bound.stored()
	r.trsm(s, ul, tA, d, m, n, 1, t.mixed.data, lda, t.bound.data, ldb)
}

func isSide(s blas.Side) bool  { return s == blas.Left || s == blas.Right }
func isUplo(ul blas.Uplo) bool { return ul == blas.Upper || ul == blas.Lower }

func isTranspose(t blas.Transpose) bool {
	return t == blas.NoTrans || t == blas.Trans || t == blas.ConjTrans
}
