// Package blas runs gonum's matrix products on tenslet's CPU kernels. One line
// for each precision speeds up a program built on gonum:
//
//	blas32.Use(blas.Float32{})
//	blas64.Use(blas.Float64{})
//
// The level 3 routines and large matrix-vector products are tenslet's. The other
// routines, and products too small to gain, are gonum's own. So is the treatment of
// bad arguments: the BLAS interface has no errors, and gonum panics with its usual message.
package blas

import (
	"gonum.org/v1/gonum/blas"
	"gonum.org/v1/gonum/blas/gonum"
)

type inherited = gonum.Implementation

// accelerated has both precisions, for libraries such as gorgonia that take one value for all.
type accelerated struct{ inherited }

// Float32 implements gonum's blas.Float32. It is safe for concurrent use.
type Float32 struct{ accelerated }

// Float64 implements gonum's blas.Float64. It is safe for concurrent use.
type Float64 struct{ accelerated }

var (
	_ blas.Float32 = Float32{}
	_ blas.Float64 = Float64{}

	base   inherited
	single = routines[float32]{base.Sgemv, base.Sgemm, base.Ssymm, base.Ssyrk, base.Ssyr2k, base.Strmm, base.Strsm}
	double = routines[float64]{base.Dgemv, base.Dgemm, base.Dsymm, base.Dsyrk, base.Dsyr2k, base.Dtrmm, base.Dtrsm}
)

// Sgemv sets y to alpha·op(A)·x + beta·y.
func (accelerated) Sgemv(tA blas.Transpose, m, n int, alpha float32, a []float32, lda int, x []float32, incX int, beta float32, y []float32, incY int) {
	single.gemv(tA, m, n, alpha, a, lda, x, incX, beta, y, incY)
}

// Dgemv sets y to alpha·op(A)·x + beta·y.
func (accelerated) Dgemv(tA blas.Transpose, m, n int, alpha float64, a []float64, lda int, x []float64, incX int, beta float64, y []float64, incY int) {
	double.gemv(tA, m, n, alpha, a, lda, x, incX, beta, y, incY)
}

// Sgemm sets C to alpha·op(A)·op(B) + beta·C.
func (accelerated) Sgemm(tA, tB blas.Transpose, m, n, k int, alpha float32, a []float32, lda int, b []float32, ldb int, beta float32, c []float32, ldc int) {
	single.gemm(tA, tB, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc)
}

// Dgemm sets C to alpha·op(A)·op(B) + beta·C.
func (accelerated) Dgemm(tA, tB blas.Transpose, m, n, k int, alpha float64, a []float64, lda int, b []float64, ldb int, beta float64, c []float64, ldc int) {
	double.gemm(tA, tB, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc)
}

// Ssymm sets C to alpha·A·B + beta·C, or alpha·B·A + beta·C, for a symmetric A.
func (accelerated) Ssymm(s blas.Side, ul blas.Uplo, m, n int, alpha float32, a []float32, lda int, b []float32, ldb int, beta float32, c []float32, ldc int) {
	single.symm(s, ul, m, n, alpha, a, lda, b, ldb, beta, c, ldc)
}

// Dsymm sets C to alpha·A·B + beta·C, or alpha·B·A + beta·C, for a symmetric A.
func (accelerated) Dsymm(s blas.Side, ul blas.Uplo, m, n int, alpha float64, a []float64, lda int, b []float64, ldb int, beta float64, c []float64, ldc int) {
	double.symm(s, ul, m, n, alpha, a, lda, b, ldb, beta, c, ldc)
}

// Ssyrk sets a triangle of C to alpha·op(A)·op(A)ᵀ + beta·C.
func (accelerated) Ssyrk(ul blas.Uplo, t blas.Transpose, n, k int, alpha float32, a []float32, lda int, beta float32, c []float32, ldc int) {
	single.syrk(ul, t, n, k, alpha, a, lda, beta, c, ldc)
}

// Dsyrk sets a triangle of C to alpha·op(A)·op(A)ᵀ + beta·C.
func (accelerated) Dsyrk(ul blas.Uplo, t blas.Transpose, n, k int, alpha float64, a []float64, lda int, beta float64, c []float64, ldc int) {
	double.syrk(ul, t, n, k, alpha, a, lda, beta, c, ldc)
}

// Ssyr2k sets a triangle of C to alpha·(op(A)·op(B)ᵀ + op(B)·op(A)ᵀ) + beta·C.
func (accelerated) Ssyr2k(ul blas.Uplo, t blas.Transpose, n, k int, alpha float32, a []float32, lda int, b []float32, ldb int, beta float32, c []float32, ldc int) {
	single.syr2k(ul, t, n, k, alpha, a, lda, b, ldb, beta, c, ldc)
}

// Dsyr2k sets a triangle of C to alpha·(op(A)·op(B)ᵀ + op(B)·op(A)ᵀ) + beta·C.
func (accelerated) Dsyr2k(ul blas.Uplo, t blas.Transpose, n, k int, alpha float64, a []float64, lda int, b []float64, ldb int, beta float64, c []float64, ldc int) {
	double.syr2k(ul, t, n, k, alpha, a, lda, b, ldb, beta, c, ldc)
}

// Strmm sets B to alpha·op(A)·B, or alpha·B·op(A), for a triangular A.
func (accelerated) Strmm(s blas.Side, ul blas.Uplo, tA blas.Transpose, d blas.Diag, m, n int, alpha float32, a []float32, lda int, b []float32, ldb int) {
	single.trmm(s, ul, tA, d, m, n, alpha, a, lda, b, ldb)
}

// Dtrmm sets B to alpha·op(A)·B, or alpha·B·op(A), for a triangular A.
func (accelerated) Dtrmm(s blas.Side, ul blas.Uplo, tA blas.Transpose, d blas.Diag, m, n int, alpha float64, a []float64, lda int, b []float64, ldb int) {
	double.trmm(s, ul, tA, d, m, n, alpha, a, lda, b, ldb)
}

// Strsm sets B to alpha·op(A)⁻¹·B, or alpha·B·op(A)⁻¹, for a triangular A.
func (accelerated) Strsm(s blas.Side, ul blas.Uplo, tA blas.Transpose, d blas.Diag, m, n int, alpha float32, a []float32, lda int, b []float32, ldb int) {
	single.trsm(s, ul, tA, d, m, n, alpha, a, lda, b, ldb)
}

// Dtrsm sets B to alpha·op(A)⁻¹·B, or alpha·B·op(A)⁻¹, for a triangular A.
func (accelerated) Dtrsm(s blas.Side, ul blas.Uplo, tA blas.Transpose, d blas.Diag, m, n int, alpha float64, a []float64, lda int, b []float64, ldb int) {
	double.trsm(s, ul, tA, d, m, n, alpha, a, lda, b, ldb)
}
