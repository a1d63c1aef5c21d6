package window_test

import (
	"math"
	"testing"

	"github.com/tenslet/tenslet/internal/cpu/vec/vectest"
	"github.com/tenslet/tenslet/internal/optest"
)

var solvers = vectest.Solvers{Family: "window", Prefixes: []string{"pool", "lrn"}}

func TestTable(t *testing.T) { solvers.Table(t) }

func TestSeveralTasks(t *testing.T) {
	const window = " size=3 stride=2 pad=1"
	solvers.Check(t,
		"pool x=f32[2,40,50,51]{|:nhwc} mode={max|average}"+window,
		"pool x=f32[2,40,50,51]{|:nhwc} indices=i32[2,40,25,26]{|:nhwc} imageindices"+window,
		"pool-backward dx=f32[2,40,50,51]{|:nhwc} indices={i32[2,40,25,26] imageindices|u8[2,40,25,26]}"+window,
		"pool-backward dx=f32[2,40,50,51]{|:nhwc} mode=average"+window,
		"pool-backward dx=f32[2,3,5,6] indices=u8[2,3,1,1] size=5,6",
		"pool x=f32[2,3,5,6] indices=u8[2,3,1,1] size=5,6 skipnan",
		"pool x={f32|f64|bf16}[1,3,120,{13|130}] mode={max|average} size=3,4 stride={1|2} pad=1",
		"{lrn|lrn-backward} x=f32[2,37,25,25]{|:nhwc} size={4|5} alpha=0.3 beta=0.75 k=2",
		"lrn x=f32[1,5,40] size=3 alpha=0.3 beta=3 k=-2",
		"pool x=f16[1,2,5000] mode=average"+window,
	)
}

func TestPaddingIsNeverTheMaximum(t *testing.T) {
	solvers.Verify(t, optest.Case{
		Problem: "pool x=f32[1,2,5,20] indices=u8[1,2,3,10] size=3 stride=2 pad=1", Data: map[string][]float64{"x": {math.Inf(-1)}},
	})
}
