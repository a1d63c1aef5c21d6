package dense

import (
	"github.com/tenslet/tenslet/internal/cpu/gather"
	"github.com/tenslet/tenslet/internal/cpu/gemm"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
)

// factorNames gives the factors A and B of each pass.
var factorNames = [...][2]string{ir.Forward: {"x", "w"}, ir.BackwardData: {"y", "w"}, ir.BackwardWeights: {"y", "x"}}

// convProblems states a convolution as one product, or for a strided
// backward-data pass as one for each phase.
func convProblems(c *ir.Conv) []gemm.Problem {
	c = c.In3D()
	switch c.Pass {
	case ir.BackwardData:
		return dataProblems(c)
	case ir.BackwardWeights:
		return []gemm.Problem{weightsProblem(c)}
	default:
		return []gemm.Problem{forwardProblem(c)}
	}
}

// A result's axes, once its channels are split into groups and the channels of a group.
const (
	batchAxis, groupAxis, channelAxis       = 0, 1, 2 // of X or Y
	filterGroupAxis, filterAxis, inputsAxis = 0, 1, 2 // of W
	firstSpatialAxis                        = 3
)

// taps is filter positions along one axis that are evenly spaced in both the
// filter and the tensor that it slides over.
type taps struct {
	count int
	// first and step index the filter.
	first, step int
	// For output position p, tap t reads position origin + p·stride + t·dilation.
	origin, stride, dilation int
}

// allTaps is the taps of the forward pass.
func allTaps(c *ir.Conv, axis int) taps {
	t := taps{count: c.W.Dims[2+axis], step: 1, origin: -c.Pad[axis], stride: c.Stride[axis], dilation: c.Dilation[axis]}
	if c.Flip {
		t.first, t.step = t.count-1, -1
	}
	return t
}

func forwardProblem(c *ir.Conv) gemm.Problem {
	return correlation(withGroups(c, 1), &c.X, c.W, [...]taps{allTaps(c, 0), allTaps(c, 1), allTaps(c, 2)})
}

// correlation slides a filter over an input. op's result is [N, G, K/G, …], and
// the filter is indexed as [K, C/G, …] is, with its groups groupStride apart.
func correlation(op *ir.Conv, input *ir.Tensor, filter ir.Tensor, along [ir.MaxSpatial]taps) gemm.Problem {
	result := op.Result()
	filters, channels := result.Dims[channelAxis], input.Dims[1]/op.Groups
	filterStride, channelStride, groupStride := filter.Strides[0], filter.Strides[1], filter.Dims[0]/op.Groups*filter.Strides[0]
	if op.Pass == ir.BackwardData {
		filterStride, channelStride = channelStride, filterStride
	}
	p := gemm.Problem{
		Op: op, A: gemm.Factor{Tensor: input, Window: &gather.Window{}}, B: gemm.Factor{Tensor: &filter},
		Groups:  []gemm.Axis{{Size: op.Groups, A: channels * input.Strides[1], B: groupStride, Result: groupAxis}},
		Rows:    []gemm.Axis{{Size: result.Dims[batchAxis], A: input.Strides[0], Result: batchAxis}},
		Columns: []gemm.Axis{{Size: filters, B: filterStride, Result: channelAxis}},
		Depth:   []gemm.Axis{{Size: channels, A: input.Strides[1], B: channelStride}},
	}
	for axis, t := range along {
		stride := input.Strides[2+axis]
		p.A.Offset += t.origin * stride
		p.B.Offset += t.first * filter.Strides[2+axis]
		p.A.Window.Origin[axis], p.A.Window.Limit[axis] = t.origin, input.Dims[2+axis]
		p.Rows = append(p.Rows, gemm.Axis{
			Size: result.Dims[firstSpatialAxis+axis], A: t.stride * stride, Result: firstSpatialAxis + axis,
			Slide: gather.Slide{Along: axis, Step: t.stride},
		})
		p.Depth = append(p.Depth, gemm.Axis{
			Size: t.count, A: t.dilation * stride, B: t.step * filter.Strides[2+axis], Slide: gather.Slide{Along: axis, Step: t.dilation},
		})
	}
	joinChannelsToRows(input, p.A.Window, &p.Depth[0], p.Rows, p.Depth)
	return p
}

// joinChannelsToRows treats a row of pixels with few, interleaved channels as
// one long axis, so that a row of taps is gathered as one run and not as many short ones.
func joinChannelsToRows(input *ir.Tensor, w *gather.Window, channels *gemm.Axis, sides ...[]gemm.Axis) {
	const last, few = ir.MaxSpatial - 1, 32
	n := channels.Size
	if n < 2 || n >= few || input.Strides[1] != 1 || input.Strides[2+last] != n {
		return
	}
	for _, side := range sides {
		for i := range side {
			if side[i].Along == last {
				side[i].Step *= n
			}
		}
	}
	channels.Slide = gather.Slide{Along: last, Step: 1}
	w.Origin[last] *= n
	w.Limit[last] *= n
}

// dataProblems splits X by its positions' remainders modulo the stride. Each
// such phase is a correlation of Y with just the taps that reach it.
func dataProblems(c *ir.Conv) []gemm.Problem {
	var problems []gemm.Problem
	var split func(op *ir.Conv, axis int, along [ir.MaxSpatial]taps)
	split = func(op *ir.Conv, axis int, along [ir.MaxSpatial]taps) {
		if axis == ir.MaxSpatial {
			problems = append(problems, correlation(op, &c.Y, c.W, along))
			return
		}
		for phase := range min(c.Stride[axis], c.X.Dims[2+axis]) {
			along[axis] = tapsReaching(allTaps(c, axis), phase)
			split(thinned(op, firstSpatialAxis+axis, phase, c.Stride[axis]), axis+1, along)
		}
	}
	split(withGroups(c, 1), 0, [ir.MaxSpatial]taps{})
	return problems
}

// tapsReaching returns the forward taps that read positions phase + q·stride, as
// taps that slide over the output with q. The last forward tap comes first.
func tapsReaching(forward taps, phase int) taps {
	reaching := taps{stride: 1, dilation: 1}
	for t := forward.count - 1; t >= 0; t-- {
		shift, index := phase-forward.origin-t*forward.dilation, forward.first+t*forward.step
		if shift%forward.stride != 0 {
			continue
		}
		switch reaching.count++; reaching.count {
		case 1:
			reaching.first, reaching.origin = index, shift/forward.stride
		case 2:
			reaching.step, reaching.dilation = index-reaching.first, shift/forward.stride-reaching.origin
		}
	}
	return reaching
}

func weightsProblem(c *ir.Conv) gemm.Problem {
	filters, channels := c.W.Dims[0]/c.Groups, c.W.Dims[1]
	p := gemm.Problem{
		Op: withGroups(c, 0), A: gemm.Factor{Tensor: &c.Y}, B: gemm.Factor{Tensor: &c.X, Window: &gather.Window{}},
		Groups:  []gemm.Axis{{Size: c.Groups, A: filters * c.Y.Strides[1], B: channels * c.X.Strides[1], Result: filterGroupAxis}},
		Rows:    []gemm.Axis{{Size: filters, A: c.Y.Strides[1], Result: filterAxis}},
		Columns: []gemm.Axis{{Size: channels, B: c.X.Strides[1], Result: inputsAxis}},
		Depth:   []gemm.Axis{{Size: c.X.Dims[0], A: c.Y.Strides[0], B: c.X.Strides[0]}},
	}
	for axis := range ir.MaxSpatial {
		t, stride := allTaps(c, axis), c.X.Strides[2+axis]
		if c.Flip {
			t.origin, t.dilation = t.origin+(t.count-1)*t.dilation, -t.dilation
		}
		p.B.Offset += t.origin * stride
		p.B.Window.Origin[axis], p.B.Window.Limit[axis] = t.origin, c.X.Dims[2+axis]
		p.Columns = append(p.Columns, gemm.Axis{
			Size: t.count, B: t.dilation * stride, Result: firstSpatialAxis + axis, Slide: gather.Slide{Along: axis, Step: t.dilation},
		})
		p.Depth = append(p.Depth, gemm.Axis{
			Size: c.Y.Dims[2+axis], A: c.Y.Strides[2+axis], B: t.stride * stride, Slide: gather.Slide{Along: axis, Step: t.stride},
		})
	}
	joinChannelsToRows(&c.X, p.B.Window, &p.Columns[0], p.Columns, p.Depth)
	return p
}

// withGroups splits an axis of the result into the groups and what each has.
func withGroups(c *ir.Conv, axis int) *ir.Conv {
	each := c.Result().Dims[axis] / c.Groups
	return viewResult(c, func(t *ir.Tensor) {
		*t = t.Insert(axis, c.Groups)
		t.Dims[axis+1], t.Strides[axis] = each, each*t.Strides[axis+1]
	}, func(b *expr.Builder, old int) expr.Value {
		switch {
		case old < axis:
			return b.Index(old)
		case old > axis:
			return b.Index(old + 1)
		}
		return b.Index(axis).Mul(b.Const(float64(each))).Add(b.Index(axis + 1))
	})
}

// thinned keeps the positions phase + q·stride along an axis of the result.
func thinned(c *ir.Conv, axis, phase, stride int) *ir.Conv {
	if stride == 1 {
		return c
	}
	return viewResult(c, func(t *ir.Tensor) {
		*t = t.Slice(axis, phase, (t.Dims[axis]-phase+stride-1)/stride)
		t.Strides[axis] *= stride
	}, func(b *expr.Builder, old int) expr.Value {
		if old != axis {
			return b.Index(old)
		}
		return b.Index(axis).Mul(b.Const(float64(stride))).Add(b.Const(float64(phase)))
	})
}

// viewResult changes the view of the result and of the epilogue's inputs.
// coordinate gives an old coordinate in terms of the new.
func viewResult(c *ir.Conv, view func(*ir.Tensor), coordinate func(b *expr.Builder, old int) expr.Value) *ir.Conv {
	c = ir.Clone(c)
	view(c.Result())
	for i := range c.In {
		view(&c.In[i])
	}
	if c.Program.Uses(expr.Index) {
		b := &expr.Builder{}
		c.Program = b.Program(b.Inline(c.Program, func(n expr.Node) expr.Value {
			if n.Op == expr.Index {
				return coordinate(b, n.Slot)
			}
			if n.Op == expr.Scalar {
				return b.Scalar(n.Slot)
			}
			return b.Input(n.Slot)
		})...)
	}
	return c
}
