package norm_test

import (
	"fmt"
	"testing"

	"github.com/tenslet/tenslet/internal/cpu/vec/vectest"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/optest"
)

var solvers = vectest.Solvers{Family: "norm", Prefixes: []string{"softmax", "norm"}}

func TestTable(t *testing.T) { solvers.Table(t) }

// These shapes reach each partition: several blocks, chunks and splits,
// row and column reductions, and one or several rows a statistic.
func TestSeveralTasks(t *testing.T) {
	const (
		batch = "[{17,20,7,7|3,2,150,150}]{|:nhwc}"
		block = "[2,4,6,{30|1500}]{|:(36000,6,1,24)}"
	)
	solvers.Check(t,
		"softmax axes=1 x=f32[{70,1000|1,140000|2,5,7000|1,700,130}]{| log}",
		"softmax-backward axes=1 y=f32[{70,1000|1,140000|1,700,130}]",
		"softmax axes=1 x=f32[{150,500|2,3,70000}] y=@x{| log}",
		"norm axes=1 epsilon=1e-5 x={f32|bf16}[130,700] y=@x scale=f32[1,700] mean=f32[130,1]",
		"softmax axes=0,2 x=f16[40,50,5]",
		"norm axes=0,2 epsilon=1e-5 x=f32[6,50,130]",
		"norm axes=0,2,3 epsilon=1e-5 x=f32"+batch,
		"norm axes=2,3 epsilon=1e-5 scale=f32[1,4,6,1] bias=f32[1,4,6,1] mean=f32[2,4,1,1] x=f32"+block,
		"norm-backward axes=2,3 scale=f32[1,4,6,1] dscale=f32[1,4,6,1] dbias=f32[1,4,6,1] mean=f32[2,4,1,1] invstd=f32[2,4,1,1] x=f32"+block+" dx=f32"+block,
		"norm-backward axes=0,2,3 scale=f32[1,20,1,1] dscale=f32[1,20,1,1] mean=f32[1,20,1,1] invstd=f32[1,20,1,1] x=f32[{17,20,7,7|5,20,30,30}]{|:nhwc} dx=f32[{17,20,7,7|5,20,30,30}]{|:nhwc}",
		"norm-backward axes=1 scale=f32[1,300] dscale=f32[1,300] dbias=f32[1,300] mean=f32[400,1] invstd=f32[400,1] x=f32[400,300]{|:t} dx=f32[400,300]{|:t}",
	)
}

func TestShortRows(t *testing.T) {
	solvers.Check(t,
		"softmax axes=1 x={f32[700,21]|f16[300,3]|f64[200,16]}{| y=@x| log}",
		"softmax-backward axes=1 y=f32[700,10]",
		"softmax axes=1 x={f32|f16|f64}[130,9,{2|3|20}]{| y=@x| log}", "softmax axes=1 x=f32[3,900,2]",
		"norm axes=1 epsilon=1e-5 x=f32[130,5,{2|7}] addend=f32[130,5,{2|7}] scale=f32[1,{5,1|1,1}] invstd=f32[130,1,{2|7}]",
		"norm-backward axes=1 scale=f32[1,5,1] dscale=f32[1,5,1] mean=f32[130,1,3] invstd=f32[130,1,3] x=f32[130,5,3] dx=f32[130,5,3]",
		"norm axes=1 epsilon=1e-5 x={f32|bf16}[300,32] y=f64[300,32]{|:t} scale=f32[1,32] mean=f32[300,1]",
		"norm axes=0,2 epsilon=1e-5 x=f32[3,200,5] scale=f32[1,200,1]",
		"norm-backward axes=1 scale=f32[1,24] dscale=f32[1,24] dbias=f32[1,24] mean=f32[400,1] invstd=f32[400,1] x=f32[400,24] dx=f32[400,24]",
	)
}

func TestRandomSmallSlabs(t *testing.T) {
	solvers.Random(t, 60, func(r optest.Rand) string {
		d := ir.Packed(optest.OneOf(r, ir.F32, ir.F32, ir.BF16, ir.F64), 64+r.IntN(80), 2+r.IntN(12), optest.OneOf(r, 1, 2, 1+r.IntN(24)))
		statistics, parameters := ir.AxesOf(1).Reduced(d.As(ir.F32)), optest.OneOf[ir.Axes](r, 5, 3, 7).Reduced(d.As(ir.F32))
		x := d.String() + optest.OneOf(r, "", "", ":nhwc")
		both := fmt.Sprintf("x=%s epsilon=1e-3 scale=%v invstd=%v %s", x, parameters, statistics, optest.OneOf(r, "rms", fmt.Sprint("mean=", statistics)))
		return optest.OneOf(r, "softmax y=@x x="+x, "softmax log x="+x, "softmax-backward y="+x, "norm y=@x "+both, fmt.Sprint("norm ", both, " bias=", parameters),
			fmt.Sprintf("norm-backward %s dy=%s dx=@dy", both, x)) + " axes=1"
	})
}

// The case table's random tensors fit one block.
func TestRandomLargeTensors(t *testing.T) {
	solvers.Random(t, 20, func(r optest.Rand) string {
		dims := []int{optest.OneOf(r, 1, 3, 20), optest.OneOf(r, 2, 33, 100), 0}
		dims[2] = 1 + r.IntN(100000/dims[0]/dims[1])
		element, layout := optest.OneOf(r, ir.F32, ir.F32, ir.BF16, ir.F64), optest.OneOf(r, "", ":nhwc")
		kind := optest.OneOf(r, [2]ir.Axes{5, 5}, [2]ir.Axes{4, 3}, [2]ir.Axes{2, 5}, [2]ir.Axes{4, 5}, [2]ir.Axes{6, 5})
		d := ir.Packed(element, dims...)
		x, statistics, parameters := d.String()+layout, kind[0].Reduced(d.As(ir.F32)), kind[1].Reduced(d.As(ir.F32))
		both := fmt.Sprintf("x=%s epsilon=1e-3 scale=%v mean=%v invstd=%[3]v", x, parameters, statistics)
		return optest.OneOf(r, "softmax y=@x x="+x, "softmax log x="+x, "softmax-backward y="+x, "norm y=@x "+both,
			fmt.Sprintf("norm-backward %s dy=%s dx=@dy dscale=%v dbias=%[3]v", both, x, parameters)) + fmt.Sprint(" axes=", kind[0])
	})
}
