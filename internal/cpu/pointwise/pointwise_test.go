package pointwise_test

import (
	"fmt"
	"testing"

	"github.com/tenslet/tenslet/internal/cpu/vec/vectest"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/optest"
)

var solvers = vectest.Solvers{Family: "pointwise", Prefixes: []string{"map", "reduce"}}

func TestTable(t *testing.T) { solvers.Table(t) }

func TestSeveralTasks(t *testing.T) {
	solvers.Check(t,
		"map program=tanh(add(x0,x1)) in={f32|bf16}[3,33,1001],f32[33,1]",
		"map program=add(x0,i2) in=f16[2,150,301]:t out=f32[2,150,301]",
		"map program=x0 in=f64[1600000] out=f64[1600000]:unaligned",
		"reduce in=f32[300,500] out=f32[{1,1|300,1|1,500}]",
		"reduce by=max in=f16[300,500] out=f16[{1,1|1,500}] indices=i32[{1,1|1,500}]{| skipnan}",
	)
}

// The case table's random tensors fit one task.
func TestRandomLargeTensors(t *testing.T) {
	solvers.Random(t, 30, func(r optest.Rand) string {
		dims := []int{optest.OneOf(r, 1, 3, 20), optest.OneOf(r, 2, 24, 33, 100), 0}
		dims[2] = 1 + r.IntN(100000/dims[0]/dims[1])
		tensor := func(dims ...int) string {
			return optest.RandomLayout(r, optest.OneOf(r, ir.F32, ir.F32, ir.F16, ir.F64), dims...)
		}
		some := []int{optest.OneOf(r, 1, dims[0]), optest.OneOf(r, 1, dims[1]), optest.OneOf(r, 1, dims[2])}
		formula := fmt.Sprintf("program=sub(x0,x1) in=%s,%s", tensor(dims...), tensor(some...))
		return optest.OneOf(r, "map "+formula+" out="+tensor(dims...), "reduce "+formula+" out="+tensor(some...),
			fmt.Sprintf("reduce by=min in=%s out=%s indices=%v", tensor(dims...), tensor(some...), ir.Packed(ir.I32, some...)))
	})
}
