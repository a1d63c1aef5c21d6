package main

import (
	"fmt"
	"slices"

	"github.com/tenslet/tenslet/internal/bench"
	"github.com/tenslet/tenslet/internal/bench/corpus"
	"github.com/tenslet/tenslet/internal/ir"
)

// group is rows that are summarised together.
type group struct {
	name, title string
	rows        []row
}

// task is a problem, and whether both sides must do without TF32 and fast FP8 accumulation.
type task struct {
	problem string
	exact   bool
}

// row is one task.
type row struct {
	name string
	task
	// count, if not 0, is how many of a network's layers have this shape. It weights the group's total time.
	count int
}

// layer is a square convolution with "same" padding, from c to k channels with an r×r filter.
type layer struct {
	name                                    string
	c, k, size, r, stride, dilation, groups int
}

const batch = 64

func (l layer) problem(pass ir.Pass, dtype, layout string) string {
	return fmt.Sprintf("conv pass=%v x=%s[%d,%d,%d,%[5]d]:%s w=%[2]s[%[7]d,%d,%d,%[9]d]:%[6]s stride=%[10]d dilation=%d pad=%d groups=%d",
		pass, dtype, batch, l.c, l.size, layout, l.k, l.c/l.groups, l.r, l.stride, l.dilation, l.dilation*(l.r-1)/2, l.groups)
}

var passes = []ir.Pass{ir.Fprop, ir.Dgrad, ir.Wgrad}

func newRow(name, problem string) row { return row{name: name, task: task{problem: problem}} }

// exactly rules out reduced precision in the rows.
func exactly(rows ...row) []row {
	for i := range rows {
		rows[i].exact = true
	}
	return rows
}

// resNetSample is eight of ResNet-50's layers.
var resNetSample = []layer{
	{"stem", 3, 64, 224, 7, 2, 1, 1}, {"1x1a", 64, 256, 56, 1, 1, 1, 1}, {"3x3a", 64, 64, 56, 3, 1, 1, 1}, {"3x3b", 128, 128, 28, 3, 1, 1, 1},
	{"3x3s2", 256, 256, 28, 3, 2, 1, 1}, {"3x3c", 256, 256, 14, 3, 1, 1, 1}, {"1x1d", 1024, 256, 14, 1, 1, 1, 1}, {"3x3d", 512, 512, 7, 3, 1, 1, 1},
}

var largeLayers = []layer{{"dilated", 512, 256, 33, 3, 1, 12, 1}, {"unet", 320, 320, 64, 3, 1, 1, 1}}

// otherLayers come from other networks.
var otherLayers = []layer{
	{"vgg", 256, 512, 28, 3, 1, 1, 1}, {"inception", 64, 96, 35, 3, 1, 1, 1}, {"yolo", 32, 64, 80, 3, 2, 1, 1},
	{"expand", 112, 672, 14, 1, 1, 1, 1}, {"project", 576, 160, 10, 1, 1, 1, 1}, {"hrnet", 32, 32, 64, 3, 1, 1, 1},
}

// allPasses leaves out the stem's dgrad, which training never runs: the image needs no gradient.
func allPasses(dtype string, layers ...layer) (rows []row) {
	for _, l := range layers {
		for _, pass := range passes {
			if l.name != "stem" || pass != ir.Dgrad {
				rows = append(rows, newRow(l.name+"/"+corpus.PassNames[pass], l.problem(pass, dtype, "nhwc")))
			}
		}
	}
	return rows
}

// resNet50 lists some passes of the network's 53 convolutions, each shape once, without the stem's dgrad.
func resNet50(dtype ir.DType, channelsLast bool, passes ...ir.Pass) (rows []row) {
	for _, pass := range passes {
		layers, _ := bench.Network{Batch: batch, Type: dtype, ChannelsLast: channelsLast, Pass: pass}.ResNet50() // these are valid
		if pass == ir.Dgrad {
			layers = layers[1:]
		}
		for _, l := range layers {
			problem := ir.Format(l.Op)
			if i := slices.IndexFunc(rows, func(r row) bool { return r.problem == problem }); i >= 0 {
				rows[i].count++
			} else {
				rows = append(rows, row{l.Name + "/" + corpus.PassNames[pass], task{problem: problem}, 1})
			}
		}
	}
	return rows
}

// hardNCHW has what makes NCHW hard: strides, a third spatial axis, and larger filters.
func hardNCHW(dtype string) (rows []row) {
	for _, p := range [][2]string{
		{"1x1s2", "x=%s[64,512,28,28] w=%[1]s[1024,512,1,1] stride=2"},
		{"3x3s2", "x=%s[64,128,56,56] w=%[1]s[128,128,3,3] stride=2 pad=1"},
		{"5x5", "x=%s[64,64,27,27] w=%[1]s[192,64,5,5] pad=2"},
		{"3x3x3", "x=%s[8,128,8,28,28] w=%[1]s[128,128,3,3,3] pad=1"},
	} {
		for _, pass := range passes {
			rows = append(rows, newRow(p[0]+"/"+corpus.PassNames[pass], fmt.Sprintf("conv pass=%v ", pass)+fmt.Sprintf(p[1], dtype)))
		}
	}
	return rows
}

// fused adds a bias and ReLU epilogue. The baseline is tenslet's own convolution without it.
func fused(layout string) (rows []row) {
	for _, l := range resNetSample {
		rows = append(rows, newRow(l.name, fmt.Sprintf("%s program=relu(add(x0,x1)) in=f16[%d,1,1]", l.problem(ir.Fprop, "f16", layout), l.k)))
	}
	return rows
}

func linearLayers() (rows []row) {
	for _, s := range []struct{ m, n, k int }{{4096, 4096, 4096}, {8192, 3072, 768}, {16, 4096, 4096}, {512, 768, 768}} {
		rows = append(rows, newRow(fmt.Sprintf("%dx%dx%d", s.m, s.n, s.k),
			fmt.Sprintf("matmul a=bf16[%d,%d] b=bf16[%[2]d,%d]:t program=add(x0,x1) in=bf16[%[3]d]", s.m, s.k, s.n)))
	}
	return rows
}

func squareMatmuls() (rows []row) {
	for _, types := range [][2]string{{"bf16", "bf16"}, {"e4m3", "bf16"}, {"i8", "i32"}, {"f32", "f32"}} {
		rows = append(rows, newRow(types[0], fmt.Sprintf("matmul a=%s[4096,4096] b=%[1]s[4096,4096]:t c=%s[4096,4096]", types[0], types[1])))
	}
	return rows
}

// unusual has types, shapes and sizes that the tensor cores' usual tiles do not suit.
func unusual() []row {
	return append(exactly(
		newRow("f64", "matmul a=f64[4096,4096] b=f64[4096,4096]"),
		newRow("f32", "matmul a=f32[4096,4096] b=f32[4096,4096]"),
		newRow("gemv", "matmul a=f32[1,4096] b=f32[4096,4096]"),
		newRow("gemv-t", "matmul a=f32[1,4096] b=f32[4096,4096]:t"),
		newRow("f32-conv", "conv x=f32[64,256,14,14] w=f32[256,256,3,3] pad=1")),
		newRow("tiny", "matmul a=bf16[65536,4,4] b=bf16[65536,4,4]"),
		newRow("tall", "matmul a=f16[655360,10] b=f16[10,10]:t"),
		newRow("3d-wgrad", "conv pass=weights x=bf16[2,32,96,96,96]:nhwc w=bf16[32,32,3,3,3]:nhwc pad=1"),
		newRow("tf32-dgrad", "conv pass=data x=f32[2,2560,32,32] w=f32[1280,2560,3,3] pad=1"))
}

func suite() []group {
	return []group{
		{"infer-f16-nhwc", "ResNet-50 fprop, f16 NHWC", resNet50(ir.F16, true, ir.Fprop)},
		{"infer-f16-nchw", "ResNet-50 fprop, f16 NCHW", resNet50(ir.F16, false, ir.Fprop)},
		{"infer-tf32-nchw", "ResNet-50 fprop, TF32 NCHW", resNet50(ir.F32, false, ir.Fprop)},
		{"train-f16-nhwc", "ResNet-50 training, f16 NHWC", resNet50(ir.F16, true, passes...)},
		{"train-f16-nchw", "ResNet-50 training, f16 NCHW", resNet50(ir.F16, false, passes...)},
		{"train-tf32-nchw", "ResNet-50 training, TF32 NCHW", resNet50(ir.F32, false, passes...)},
		{"resnet-bf16-nhwc", "Eight ResNet-50 layers, bf16 NHWC", allPasses("bf16", resNetSample...)},
		{"other", "Six layers of other networks, f16 NHWC", allPasses("f16", otherLayers...)},
		{"wide", "Two large layers, f16 NHWC", allPasses("f16", largeLayers...)},
		{"planar-f16", "Strided, 5×5 and 3-D, f16 NCHW", hardNCHW("f16")},
		{"planar-f32", "Strided, 5×5 and 3-D, TF32 NCHW", hardNCHW("f32")},
		{"groups32", "32 groups 3×3, f16 NHWC", allPasses("f16", layer{"groups32", 256, 256, 28, 3, 1, 1, 32})},
		{"depthwise3", "Depthwise 3×3, f16 NHWC", allPasses("f16", layer{"depthwise3", 144, 144, 56, 3, 1, 1, 144})},
		{"depthwise7", "Depthwise 7×7, f16 NHWC", allPasses("f16", layer{"depthwise7", 192, 192, 28, 7, 1, 1, 192})},
		{"depthwise31", "Depthwise 31×31, f16 NHWC", allPasses("f16", layer{"depthwise31", 128, 128, 56, 31, 1, 1, 128})},
		{"linear", "Matmul with bias, bf16", linearLayers()},
		{"square", "Matmul 4096³: bf16, FP8, int8, TF32", squareMatmuls()},
		{"unusual", "f64, exact f32, tiny and tall products, 3-D", unusual()},
		{"fused-nhwc", "Fused bias + ReLU against no epilogue, NHWC", fused("nhwc")},
		{"fused-nchw", "Fused bias + ReLU against no epilogue, NCHW", fused("nchw")},
	}
}
