package blas_test

import (
	"fmt"

	"gonum.org/v1/gonum/blas/blas32"
	"gonum.org/v1/gonum/blas/blas64"
	"gonum.org/v1/gonum/mat"

	"github.com/tenslet/tenslet/blas"
)

func Example() {
	blas32.Use(blas.Float32{})
	blas64.Use(blas.Float64{})

	a := mat.NewDense(100, 100, nil)
	a.Apply(func(i, j int, _ float64) float64 { return float64(i + j) }, a)
	var square mat.Dense
	square.Mul(a, a)
	fmt.Println(square.At(0, 0))
	// Output: 328350
}
