package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/tenslet/tenslet/internal/bench"
	"github.com/tenslet/tenslet/internal/ir"
)

// row is one problem. Rows of a group share a geometric mean.
type row struct {
	group, name, problem string
	// repeats, if not 0, is how often a network has the layer; the group's times then add up instead.
	repeats int
}

// layer is a square convolution with "same" padding.
type layer struct {
	name                                                    string
	channels, filters, size, taps, stride, dilation, groups int
}

const batch = 64

func (l layer) problem(pass, dtype, layout string) string {
	return fmt.Sprintf("conv pass=%s x=%s[%d,%d,%d,%[5]d]:%s w=%[2]s[%[7]d,%d,%d,%[9]d]:%[6]s stride=%[10]d dilation=%d pad=%d groups=%d",
		pass, dtype, batch, l.channels, l.size, layout, l.filters, l.channels/l.groups, l.taps, l.stride, l.dilation, l.dilation*(l.taps-1)/2, l.groups)
}

var resNetRows = []layer{
	{"stem", 3, 64, 224, 7, 2, 1, 1}, {"1x1a", 64, 256, 56, 1, 1, 1, 1}, {"3x3a", 64, 64, 56, 3, 1, 1, 1}, {"3x3b", 128, 128, 28, 3, 1, 1, 1},
	{"3x3s2", 256, 256, 28, 3, 2, 1, 1}, {"3x3c", 256, 256, 14, 3, 1, 1, 1}, {"1x1d", 1024, 256, 14, 1, 1, 1, 1}, {"3x3d", 512, 512, 7, 3, 1, 1, 1},
}

var wideRows = []layer{{"dilated", 512, 256, 33, 3, 1, 12, 1}, {"unet", 320, 320, 64, 3, 1, 1, 1}}

// otherRows come from other networks, and played no part in fitting the cost model.
var otherRows = []layer{
	{"vgg", 256, 512, 28, 3, 1, 1, 1}, {"inception", 64, 96, 35, 3, 1, 1, 1}, {"yolo", 32, 64, 80, 3, 2, 1, 1},
	{"expand", 112, 672, 14, 1, 1, 1, 1}, {"project", 576, 160, 10, 1, 1, 1, 1}, {"hrnet", 32, 32, 64, 3, 1, 1, 1},
}

// planarProblems are what makes NCHW hard: strides, a third spatial axis, and larger filters.
var planarProblems = [][2]string{
	{"1x1s2", "x=%s[64,512,28,28] w=%[1]s[1024,512,1,1] stride=2"},
	{"3x3s2", "x=%s[64,128,56,56] w=%[1]s[128,128,3,3] stride=2 pad=1"},
	{"5x5", "x=%s[64,64,27,27] w=%[1]s[192,64,5,5] pad=2"},
	{"3x3x3", "x=%s[8,128,8,28,28] w=%[1]s[128,128,3,3,3] pad=1"},
}

func planar(dtype string) (rows []row) {
	for _, p := range planarProblems {
		for _, pass := range passes {
			rows = append(rows, row{group: "planar-" + dtype, name: p[0] + "/" + pass, problem: "conv pass=" + pass + " " + fmt.Sprintf(p[1], dtype)})
		}
	}
	return rows
}

// fused adds bias and ReLU to ResNet's rows. Their peer is tenslet's own bare convolution.
func fused(layout string) (rows []row) {
	for _, l := range resNetRows {
		problem := fmt.Sprintf("%s program=relu(add(x0,x1)) in=f16[%d,1,1]", l.problem("forward", "f16", layout), l.filters)
		rows = append(rows, row{group: "fused-" + layout, name: l.name, problem: problem})
	}
	return rows
}

var passes = []string{"forward", "data", "weights"}

var narrowRows = []layer{
	{"groups32", 256, 256, 28, 3, 1, 1, 32}, {"depthwise3", 144, 144, 56, 3, 1, 1, 144},
	{"depthwise7", 192, 192, 28, 7, 1, 1, 192}, {"depthwise31", 128, 128, 56, 31, 1, 1, 128},
}

func everyPass(group, dtype, layout string, layers ...layer) (rows []row) {
	for _, l := range layers {
		for _, pass := range passes {
			rows = append(rows, row{group: group, name: l.name + "/" + pass, problem: l.problem(pass, dtype, layout)})
		}
	}
	return rows
}

// resNet50 lists the network's 53 convolutions, each shape once.
func resNet50() (rows []row) {
	layers, _ := bench.Network{Batch: batch, Type: ir.F16, ChannelsLast: true}.ResNet50()
	for _, l := range layers {
		problem := ir.Format(l.Op)
		if i := slices.IndexFunc(rows, func(r row) bool { return r.problem == problem }); i >= 0 {
			rows[i].repeats++
		} else {
			rows = append(rows, row{"network", l.Name, problem, 1})
		}
	}
	return rows
}

func matmuls() (rows []row) {
	for _, s := range [][3]int{{4096, 4096, 4096}, {8192, 3072, 768}, {16, 4096, 4096}, {512, 768, 768}} {
		rows = append(rows, row{group: "linear", name: fmt.Sprintf("%dx%dx%d", s[0], s[1], s[2]),
			problem: fmt.Sprintf("matmul a=bf16[%d,%d] b=bf16[%[2]d,%d]:t program=add(x0,x1) in=bf16[%[3]d]", s[0], s[2], s[1])})
	}
	for _, types := range [][2]string{{"bf16", "bf16"}, {"e4m3", "bf16"}, {"i8", "i32"}, {"f32", "f32"}} {
		rows = append(rows, row{group: "square-" + types[0], name: "4096",
			problem: fmt.Sprintf("matmul a=%s[4096,4096] b=%[1]s[4096,4096]:t c=%s[4096,4096]", types[0], types[1])})
	}
	return rows
}

func suite() []row {
	rows := append(matmuls(), resNet50()...)
	for _, format := range []string{"f16-nhwc", "bf16-nhwc", "f16-nchw", "f32-nchw"} {
		dtype, layout, _ := strings.Cut(format, "-")
		rows = append(rows, everyPass("resnet-"+format, dtype, layout, resNetRows...)...)
	}
	rows = append(rows, everyPass("wide", "f16", "nhwc", wideRows...)...)
	rows = append(rows, everyPass("other", "f16", "nhwc", otherRows...)...)
	rows = slices.Concat(rows, planar("f16"), planar("f32"), fused("nhwc"), fused("nchw"))
	for _, l := range narrowRows {
		rows = append(rows, everyPass(l.name, "f16", "nhwc", l)...)
	}
	return rows
}
