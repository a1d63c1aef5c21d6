package igemm_test

import (
	"testing"

	"github.com/tenslet/tenslet/internal/cuda/cudatest"
	"github.com/tenslet/tenslet/internal/cuda/igemm"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/optest"
)

func TestSolversLeaveSharedGEMMsAlone(t *testing.T) {
	for _, tier := range cudatest.Tiers {
		solvers := igemm.Solvers(cudatest.H100(tier))
		for _, family := range optest.Families() {
			for _, c := range family.Cases {
				op, err := ir.Parse(c.Problem)
				if err != nil || ir.WritesNothing(op) {
					continue
				}
				for _, solver := range solvers {
					_, _ = solver.Propose(op)
				}
				if !igemm.SharedGEMMsAreIntact(op) {
					t.Errorf("sm_%d: a solver changed the GEMM of %s", tier, c.Problem)
				}
			}
		}
	}
}

func TestBatchesThatShareAnOperandAreFolded(t *testing.T) {
	for problem, want := range map[string][3]int{
		"a=f16[2,3,9,16] b=f16[16,24] program=add(x0,x1) in=f16[24]":   {1, 54, 24},
		"a=f16[2,3,9,16] b=f16[2,1,16,24]":                             {2, 27, 24},
		"a=f16[5,1,16]:(64,16,1) b=f16[16,24]":                         {1, 5, 24},
		"a=f16[24,16] b=f16[3,16,9]:t c=f16[3,24,9]:t":                 {1, 27, 24},
		"a=f16[3,9,16]:(160,16,1) b=f16[16,24]":                        {3, 9, 24},
		"a=f16[3,9,16] b=f16[16,24] program=add(x0,x1) in=f16[1,9,24]": {3, 9, 24},
	} {
		op, err := ir.Parse("matmul " + problem)
		if err != nil {
			t.Fatal(err)
		}
		all, err := igemm.Contractions(op, 1)
		if err != nil {
			t.Fatal(err)
		}
		if got := [3]int{all[0].Size(igemm.Batch), all[0].Size(igemm.M), all[0].Size(igemm.N)}; got != want {
			t.Errorf("%s has batch, M and N of %v, want %v", problem, got, want)
		}
	}
}
