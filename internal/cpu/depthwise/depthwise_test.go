package depthwise_test

import (
	"fmt"
	"testing"

	"github.com/tenslet/tenslet/internal/cpu/vec/vectest"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/optest"
)

var solvers = vectest.Solvers{Family: "conv", Prefixes: []string{"depthwise"}}

const everyPass = "conv pass={forward|data|weights} "

func TestTable(t *testing.T) { solvers.Table(t) }

func TestSeveralTasks(t *testing.T) {
	solvers.Check(t,
		everyPass+"x=f32[2,{24|48},30,33]{|:nhwc} w=f32[{24|48},1,3,3] groups={24|48} pad=1 stride={1|2}",
		"conv pass=data x=f32[1,{3|24},9,{1|2|20|21}]:nhwc w=f32[{3|24},1,3,{3|4|7}] groups={3|24} pad=1,3 stride=2 {flip|dilation=1}",
		everyPass+"x=f32[1,24,20,9]:nhwc w=f32[24,1,7,1] groups=24 pad=3,0 stride={1|2}",
		"conv pass=weights x=f32[2,{8|21|90},9,7]:nhwc w=f32[{8|21|90},1,3,3] y=f32[2,{8|21|90},9,7]{|:nhwc} groups={8|21|90} pad=1",
		everyPass+"x={f32|f16}[1,24,29,{33|300}]:nhwc w={f32|f16}[24,1,5,5] groups=24 dilation={2|3} pad=4{| flip}",
		"conv x=f32[3,200,{13|14},{13|14}] w=f32[200,1,3,3] groups=200 pad=1",
		everyPass+"x=f32[2,1030,4,4]{|:nhwc} w=f32[1030,1,3,3] groups=1030 pad=1",
		everyPass+"x=f16[1,16,3000]{|:nhwc} w=f16[16,1,4] groups=16 pad=3",
		"conv x=f32[1,32,9,9]{|:nhwc} w=f32[32,1,3,3]:const groups=32 program=relu(add(add(x0,x1),x2)) in=f32[32,1,1],f32[1,32,7,7]{|:nhwc}",
	)
}

func TestRandomWindows(t *testing.T) { solvers.Random(t, 150, randomProblem) }

func randomProblem(r optest.Rand) string {
	t, channels, multiplier := optest.OneOf(r, ir.F32, ir.F32, ir.F64, ir.BF16), optest.OneOf(r, 3, 16, 20, 32, 72), optest.OneOf(r, 1, 1, 1, 2)
	x, w, y := []int{1 + r.IntN(2), channels}, []int{channels * multiplier, 1}, []int{0, channels * multiplier}
	y[0] = x[0]
	axes, stride, dilation, pad := 1+r.IntN(3), optest.OneOf(r, 1, 1, 2, 2, 3, 4), optest.OneOf(r, 1, 1, 2, 3), r.IntN(5)
	for range axes {
		size := optest.OneOf(r, 3, 1+r.IntN(9/axes))
		extent := (size-1)*dilation + 1
		input := max(extent-2*pad, 1) + r.IntN([]int{48, 24, 5}[axes-1])
		x, w, y = append(x, input), append(w, size), append(y, (input+2*pad-extent)/stride+1)
	}
	return fmt.Sprintf("conv pass=%v x=%s w=%s y=%s groups=%d stride=%d dilation=%d pad=%d flip=%v", ir.Pass(r.IntN(3)),
		optest.RandomLayout(r, t, x...), optest.RandomLayout(r, t, w...), optest.RandomLayout(r, t, y...), channels, stride, dilation, pad, r.IntN(2) == 0)
}
