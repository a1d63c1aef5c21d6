package miopendriver

import (
	"errors"
	"strconv"
	"strings"

	"github.com/tenslet/tenslet/internal/activation"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
)

var poolFlags = []flag{
	{"input", "", ""}, {"batchsize", "n", "100"}, {"in_channels", "c", "3"}, {"in_d", "D", "0"}, {"in_h", "H", "32"}, {"in_w", "W", "32"},
	{"win_d", "Z", "3"}, {"win_h", "y", "3"}, {"win_w", "x", "3"}, {"pad_d", "o", "0"}, {"pad_h", "p", "0"}, {"pad_w", "q", "0"},
	{"pool_stride_d", "s", "1"}, {"pool_stride_h", "v", "1"}, {"pool_stride_w", "u", "1"},
	{"mode", "m", "max"}, {"index_position", "M", "0"}, {"index_type", "I", "miopenIndexUint8"}, {"forw", "F", "0"},
}

// image reads the flags of a tensor that has a depth only if it is not 0.
func (v *values) image(element ir.DType) ir.Desc {
	axes := 2 + min(v.integer("in_d", 0), 1)
	sizes := v.spatial("in_", axes, 1)
	return v.shaped(element, v.integer("batchsize", 1), v.integer("in_channels", 1), sizes[:axes])
}

func splitAtX(text string) (numbers []int) {
	for word := range strings.SplitSeq(strings.ToLower(text), "x") {
		number, err := strconv.Atoi(word)
		if err != nil || number < 1 {
			return nil
		}
		numbers = append(numbers, number)
	}
	return numbers
}

// poolInput reads NxCxHxW, and after a comma strides written alike or a layout.
func poolInput(v *values, element ir.DType) ir.Desc {
	if v.text("input") == "" {
		return v.image(element)
	}
	sizes, rest, _ := strings.Cut(v.text("input"), ",")
	dims := splitAtX(sizes)
	if len(dims) == 4 || len(dims) == 5 {
		d := v.shaped(element, dims[0], dims[1], dims[2:])
		switch strings.ToUpper(rest) {
		case "", "NCHW", "NCDHW":
			return d
		case "NHWC", "NDHWC":
			return d.ChannelsLast()
		}
		if d, err := ir.Strided(element, dims, splitAtX(rest)); err == nil {
			return d
		}
	}
	v.wrong("input", "4 or 5 sizes such as 8x3x32x32, perhaps with a comma and then strides or a layout")
	return ir.Packed(element, 1, 1, 1, 1)
}

func poolOps(v *values, element ir.DType) []ir.Op {
	x := ir.Tensor{Desc: poolInput(v, element)}
	axes := x.Rank - 2
	p := ir.Pooling{Mode: ir.PoolMode(v.choice("mode", "max", "avg", "avg_in")), Size: v.spatial("win_", axes, 1), ImageIndices: v.boolean("index_position")}
	p.Stride, p.Pad, p.PadAfter = v.spatial("pool_stride_", axes, 1), v.spatial("pad_", axes, 0), v.spatial("pad_", axes, 0)
	copy(p.Dilation[:axes], []int{1, 1, 1})
	shape, err := p.OutputShape(x.Desc)
	if v.fail(err); v.err != nil {
		return nil
	}
	y, indices := ir.Tensor{Desc: ir.Packed(element, shape...).PackedLike(x.Desc)}, ir.Tensor{}
	width := v.choice("index_type", "miopenIndexUint8", "miopenIndexUint16", "miopenIndexUint32", "miopenIndexUint64", "0", "1", "2", "3") % 4
	if p.Mode == ir.PoolMax {
		types, places := []ir.DType{ir.U8, ir.U16, ir.U32, ir.I64}, p.Taps(axes)
		if p.ImageIndices {
			places = ir.AxesFrom(2, x.Rank).Count(x.Desc)
		}
		// MIOpen's own log leaves the type out, so the default has to grow.
		for !v.set.Changed("index_type") && width < 3 && places > 1<<(8<<width) {
			width++
		}
		indices.Desc = y.As(types[width])
	}
	forward, backward := &ir.Pool{X: x, Y: y, Indices: indices, Pooling: p}, &ir.PoolBackward{Indices: indices, DY: y, DX: x, Pooling: p}
	return [][]ir.Op{{forward, backward}, {forward}, {backward}}[v.choice("forw", "0", "1", "2")]
}

var normFlags = []flag{
	{"batchsize", "n", "32"}, {"in_channels", "c", "3"}, {"in_d", "D", "0"}, {"in_h", "H", "32"}, {"in_w", "W", "32"}, {"layout", "L", ""},
	{"mode", "m", "0"}, {"forw", "F", "1"}, {"back", "b", "0"}, {"save", "s", "0"}, {"run", "r", "0"}, {"inverse_variance", "I", "0"},
	{"activ_mode", "f", "0"}, {"activ_alpha", "x", "1"}, {"activ_beta", "y", "1"}, {"activ_gamma", "z", "1"},
}

func normOps(v *values, element ir.DType) []ir.Op {
	x := v.laidOut("layout", v.image(element))
	axes := []ir.Axes{ir.AxesOf(0), ir.AxesFrom(0, x.Rank) &^ ir.AxesOf(1)}[v.choice("mode", "0", "1")]
	each, epsilon := ir.Tensor{Desc: axes.Reduced(x.Desc).As(element.Compute())}, ir.Fixed(1e-5)
	flagged := func(name string) ir.Tensor { return map[bool]ir.Tensor{true: each}[v.boolean(name)] }
	saved, running := flagged("save"), flagged("run")
	// The numbers are miopenActivationMode_t's, of which MIOpen fuses these.
	kind := []activation.Kind{activation.Identity, activation.ReLU, activation.ClippedReLU, activation.Clamp}[v.choice("activ_mode", "0", "3", "7", "10")]
	f := activation.Of(kind, v.number("activ_alpha"), v.number("activ_beta"))
	var ops []ir.Op
	switch v.choice("forw", "0", "1", "2") {
	case 1:
		n := &ir.Norm{X: x, Y: x, Scale: each, Bias: each, Mean: saved, InvStd: saved, Axes: axes, Epsilon: epsilon, Momentum: ir.Fixed(0.1)}
		n.RunningMean, n.RunningVariance, n.NextMean, n.NextVariance = running, running, running, running
		if kind != activation.Identity {
			n.Formula = f.Forward(x, x).Formula
			n.In = nil
		}
		ops = append(ops, n)
	case 2:
		ops = append(ops, inference(x, each, epsilon, v.boolean("inverse_variance"), f))
	}
	if v.boolean("back") {
		if kind != activation.Identity {
			ops = append(ops, f.Backward(x, x, x))
		}
		ops = append(ops, &ir.NormBackward{X: x, DY: x, DX: x, Scale: each, DScale: each, DBias: each, Mean: saved, InvStd: saved, Axes: axes, Epsilon: epsilon})
	}
	if ops == nil {
		v.fail(errors.New("--forw and --back are both 0, which leaves nothing to do"))
	}
	return ops
}

// inference squares its random variances, which would otherwise be negative half the time.
func inference(x, each ir.Tensor, epsilon ir.Scalar, inverted bool, f activation.Function) *ir.Map {
	m := ir.NewMapper(x.Desc)
	parameter := func(number ir.Buffer) expr.Value { return m.Read(ir.Tensor{Desc: each.Desc, Buffer: number}) }
	centred, spread := m.Read(x).Sub(parameter(1)), parameter(2)
	if !inverted {
		spread = m.Const(1).Div(spread.Mul(spread).Add(m.Scalar(epsilon)).Apply(expr.Sqrt))
	}
	m.Write(x, f.Kind.Apply(centred.Mul(spread).Mul(parameter(3)).Add(parameter(4)), m.Scalar(f.Parameters[0]), m.Scalar(f.Parameters[1])))
	return m.Map()
}

var gemmFlags = []flag{
	{"a_h", "m", "256"}, {"b_w", "n", "256"}, {"a_w", "k", "256"}, {"transA", "u", "0"}, {"transB", "v", "0"},
	{"alpha", "A", "1"}, {"beta", "B", "0"}, {"batch_count", "b", "1"}, {"isColMajor", "C", "0"}, {"forw", "F", ""},
}

func gemmOps(v *values, element ir.DType) []ir.Op {
	rows, columns, depth, byColumn := v.integer("a_h", 1), v.integer("b_w", 1), v.integer("a_w", 1), v.boolean("isColMajor")
	matrix := func(t ir.DType, height, width int, transposed bool) ir.Tensor {
		d := v.shaped(t, v.integer("batch_count", 1), height, []int{width})
		if transposed != byColumn {
			d = d.PackedIn([]int{0, 2, 1})
		}
		return ir.Tensor{Desc: d}
	}
	m := &ir.Matmul{
		A: matrix(element, rows, depth, v.boolean("transA")), B: matrix(element, depth, columns, v.boolean("transB")),
		C: matrix(ir.ProductType(element), rows, columns, false),
	}
	if alpha, beta := v.number("alpha"), v.number("beta"); alpha != 1 || beta != 0 {
		var b expr.Builder
		result := b.Input(0).Mul(b.Scalar(0))
		if m.Scalars = []ir.Scalar{ir.Fixed(alpha)}; beta != 0 {
			result, m.In, m.Scalars = result.Add(b.Input(1).Mul(b.Scalar(1))), []ir.Tensor{m.C}, append(m.Scalars, ir.Fixed(beta))
		}
		m.Program = b.Program(result)
	}
	return []ir.Op{m}
}
