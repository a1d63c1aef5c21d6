package window_test

import (
	"fmt"
	"math"
	"testing"

	"github.com/tenslet/tenslet/internal/cpu/vec/vectest"
	"github.com/tenslet/tenslet/internal/ir"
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
		"{lrn|lrn-backward} x=f32[2,37,25,25]{|:nhwc} size={4 beta=0.6|5 beta=0.75} alpha=0.3 k=2",
		"lrn x=f32[1,5,40] size=3 alpha=0.3 beta=3 k=-2",
		"pool x=f16[1,2,5000] mode=average"+window,
	)
}

func TestPaddingIsNeverTheMaximum(t *testing.T) {
	solvers.Verify(t, optest.Case{
		Problem: "pool x=f32[1,2,5,20] indices=u8[1,2,3,10] size=3 stride=2 pad=1", Data: map[string][]float64{"x": {math.Inf(-1)}},
	})
}

// The case table's random images are too narrow for the kernels that go along rows.
func TestRandomWideImages(t *testing.T) {
	solvers.Random(t, 100, func(r optest.Rand) string {
		element, n, c := optest.OneOf(r, ir.F32, ir.F32, ir.F64, ir.F16), 1+r.IntN(2), optest.OneOf(r, 1, 3, 17)
		size, stride := [2]int{1 + r.IntN(5), 1 + r.IntN(5)}, [2]int{1 + r.IntN(3), 1 + r.IntN(2)}
		pad, h, w := [2]int{r.IntN(size[0]), r.IntN(size[1])}, 5+r.IntN(400/c), 12+r.IntN(70)
		out := []int{n, c, (h+2*pad[0]-size[0])/stride[0] + 1, (w+2*pad[1]-size[1])/stride[1] + 1}
		x, y := optest.RandomLayout(r, element, n, c, h, w), optest.RandomLayout(r, element, out...)
		indices := "indices=" + optest.RandomLayout(r, optest.OneOf(r, ir.I32, ir.U32, ir.U16, ir.I64), out...) + optest.OneOf(r, "", " imageindices")
		return optest.OneOf(r,
			fmt.Sprintf("pool x=%s y=%s %s", x, y, optest.OneOf(r, "", "skipnan", indices, "mode=average", "mode=average-padded")),
			fmt.Sprintf("pool-backward dx=%s dy=%s %s", x, y, optest.OneOf(r, indices, "mode=average")),
		) + fmt.Sprintf(" size=%d,%d stride=%d,%d pad=%d,%d", size[0], size[1], stride[0], stride[1], pad[0], pad[1])
	})
}

func TestNaNsInWideImages(t *testing.T) {
	x := []float64{1, math.NaN(), 3, -2, math.Inf(-1), 0, 7, 2, 5, 1, 4, -1, 6, 2, 3, 8, 1}
	for _, c := range optest.Problems(optest.Small, "pool x=f32[1,16,6,40]{|:nhwc} size=3 pad=1 {stride=1|stride=2|indices=u8[1,16,6,40]|stride=2 indices=u8[1,16,3,20]}{| skipnan}") {
		c.Data = map[string][]float64{"x": x}
		solvers.Verify(t, c)
	}
}
