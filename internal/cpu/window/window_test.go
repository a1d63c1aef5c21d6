package window_test

import (
	"testing"

	"github.com/tenslet/tenslet/internal/cpu/vec/vectest"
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
		"pool x=f16[1,2,5000] mode=average"+window,
	)
}
