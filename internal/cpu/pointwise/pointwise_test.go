package pointwise_test

import (
	"testing"

	"github.com/tenslet/tenslet/internal/cpu/vec/vectest"
)

var solvers = vectest.Solvers{Family: "pointwise", Prefixes: []string{"map", "reduce"}}

func TestTable(t *testing.T) { solvers.Table(t) }

func TestSeveralTasks(t *testing.T) {
	solvers.Check(t,
		"map program=tanh(add(x0,x1)) in={f32|bf16}[3,33,1001],f32[33,1]",
		"map program=add(x0,i2) in=f16[2,150,301]:t out=f32[2,150,301]",
		"map program=neg(x0) in=f64[1600000] out=f64[1600000]{|:unaligned}",
		"reduce in=f32[300,500] out=f32[{1,1|300,1|1,500}]",
		"reduce by=max in=f16[300,500] out=f16[{1,1|1,500}] indices=i32[{1,1|1,500}]{| skipnan}",
	)
}
