package dense_test

import (
	"testing"

	"github.com/tenslet/tenslet/internal/cuda/cudatest"
	"github.com/tenslet/tenslet/internal/cuda/dense"
)

var table = cudatest.Solvers{Of: dense.Solvers, Families: []string{"conv", "matmul"}}

func TestCases(t *testing.T) { table.Test(t) }
