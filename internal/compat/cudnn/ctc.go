package cudnn

import (
	"cmp"
	"math"
	"math/bits"
	"slices"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cabi"
	"github.com/tenslet/tenslet/internal/compat/shim"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/plan"
)

// ctcDesc is cudnnCTCLossDescriptor_t.
type ctcDesc struct {
	compute       dataType
	normalization lossNormalizationMode
	impossible    ctcGradMode
	maxLabels     int
}

// defaultMaxLabels is the vendor's, for the setters that take none.
const defaultMaxLabels = 256

func createCTCLossDescriptor(out *cabi.Handle) error {
	return cabi.Create(out, ctcDesc{maxLabels: defaultMaxLabels})
}
func destroyCTCLossDescriptor(d cabi.Handle) error { return destroyOrNil[ctcDesc](d) }

func setCTCLossDescriptorV9(d *ctcDesc, compute dataType, normalization lossNormalizationMode, impossible ctcGradMode, maxLabels int) error {
	if maxLabels < 0 {
		return cabi.Badf("maxLabelLength is %d", maxLabels)
	}
	return cabi.Store(d, ctcDesc{compute, normalization, impossible, maxLabels})
}

// The older calls pass the gradient mode as a NaN policy, with the same numbers.
func setCTCLossDescriptorV8(d *ctcDesc, compute dataType, normalization lossNormalizationMode, mode nanPropagation, maxLabels int) error {
	return setCTCLossDescriptorV9(d, compute, normalization, ctcGradMode(mode), maxLabels)
}

func setCTCLossDescriptorEx(d *ctcDesc, compute dataType, normalization lossNormalizationMode, mode nanPropagation) error {
	return setCTCLossDescriptorV8(d, compute, normalization, mode, defaultMaxLabels)
}

func setCTCLossDescriptor(d *ctcDesc, compute dataType) error {
	return setCTCLossDescriptorEx(d, compute, lossNormalizationNone, notPropagateNan)
}

func getCTCLossDescriptorV9(d *ctcDesc, computeOrNil *dataType, normalizationOrNil *lossNormalizationMode, modeOrNil *ctcGradMode, maxLabelsOrNil *int32) error {
	cabi.Put(computeOrNil, d.compute)
	cabi.Put(normalizationOrNil, d.normalization)
	cabi.Put(modeOrNil, d.impossible)
	cabi.Put(maxLabelsOrNil, int32(d.maxLabels))
	return nil
}

func getCTCLossDescriptorV8(d *ctcDesc, computeOrNil *dataType, normalizationOrNil *lossNormalizationMode, modeOrNil *ctcGradMode, maxLabelsOrNil *int32) error {
	return getCTCLossDescriptorV9(d, computeOrNil, normalizationOrNil, modeOrNil, maxLabelsOrNil)
}

func getCTCLossDescriptorEx(d *ctcDesc, computeOrNil *dataType, normalizationOrNil *lossNormalizationMode, modeOrNil *ctcGradMode) error {
	return getCTCLossDescriptorV9(d, computeOrNil, normalizationOrNil, modeOrNil, nil)
}

func getCTCLossDescriptor(d *ctcDesc, compute *dataType) error { return cabi.Store(compute, d.compute) }

type ctcProblem struct {
	ctcDesc
	x, gradient ir.Desc
	// labels is the total length of the batch's labels. With upperBound it is only a bound, because the label lengths are in device memory.
	labels     int
	upperBound bool
}

// withDeviceLabels is the problem for labels in device memory.
func (d *ctcDesc) withDeviceLabels(x, gradient ir.Desc) ctcProblem {
	return ctcProblem{*d, x, gradient, x.Dims[1] * d.maxLabels, true}
}

func totalOf(lengths []int32) (total int) {
	for _, n := range lengths {
		total += max(int(n), 0)
	}
	return total
}

func (p ctcProblem) op(g *ir.Graph) *ir.CTC {
	batch := p.x.Dims[1]
	op := &ir.CTC{X: g.External(p.x), Loss: g.External(ir.Packed(p.x.Type, batch)), Gradient: g.External(p.gradient), MaxLabels: p.maxLabels}
	op.LabelLengths, op.InputLengths = g.External(ir.Packed(ir.I32, batch)), g.External(ir.Packed(ir.I32, batch))
	op.Labels = g.External(ir.Packed(ir.I32, p.labels))
	if p.normalization == lossNormalizationNone {
		op.Input, op.With = ir.Probabilities, ir.Probabilities
	}
	return op
}

var ctcs = [...]shim.Plans[ctcProblem]{ctcLossAlgoDeterministic: {}, ctcLossAlgoNonDeterministic: {Allow: backend.Nondeterministic}}

// Describe adds the vendor's conventions: a sequence with no valid alignment has loss 0, and its gradient may be left unwritten.
func (p ctcProblem) Describe(g *ir.Graph) error {
	op := p.op(g)
	costs, gradient := op.Loss, op.Gradient
	op.Loss = g.Temp(costs.Desc)
	g.Add(op)
	// The gradient may overlap the labels' upper bound, so a later step writes it. A plain copy would be elided.
	if skips := p.impossible == ctcSkipOobGradients; gradient.Present() && (skips || p.upperBound) {
		op.Gradient = g.Temp(gradient.Packed())
		m := ir.NewMapBuilder(gradient.Desc)
		ifImpossible := m.Const(0)
		if skips {
			ifImpossible = m.Read(gradient)
		}
		m.Write(gradient, isInfinite(m.Read(op.Loss.Insert(0, 1).Insert(2, 1))).Select(ifImpossible, m.Read(op.Gradient)))
		g.Add(m.Map())
	}
	m := ir.NewMapBuilder(costs.Desc)
	m.Write(costs, isInfinite(m.Read(op.Loss)).Select(m.Const(0), m.Read(op.Loss)))
	g.Add(m.Map())
	return nil
}

func isInfinite(v expr.Value) expr.Value { return v.Apply(expr.Equal, v.Const(math.Inf(1))) }

func getCTCLossWorkspaceSizeV8(h *handle, algo ctcLossAlgo, d *ctcDesc, x, gradientOrNil *tensorDesc, bytes *int) error {
	return workspaceOf(h, &ctcs[algo], d.withDeviceLabels(x.Desc, gradientOrNil.or(ir.Desc{})), bytes)
}

func ctcLossV8(h *handle, algo ctcLossAlgo, d *ctcDesc, xDesc *tensorDesc, x, labels, labelLengths, inputLengths, costs unsafe.Pointer,
	gradientDescOrNil *tensorDesc, gradient unsafe.Pointer, bytes int, workspace unsafe.Pointer) error {
	p := d.withDeviceLabels(xDesc.Desc, onlyIf(gradient != nil, gradientDescOrNil.or(ir.Desc{})))
	switch {
	case labels == nil: // every target is empty
		p.labels, p.upperBound = 0, false
	case h.Device.Info().HostMemory && labelLengths != nil: // the CPU reads the whole list, so it needs the exact length
		p.labels, p.upperBound = totalOf(unsafe.Slice((*int32)(labelLengths), xDesc.Dims[1])), false
	}
	return run(h, &ctcs[algo], p, &plan.Args{Buffers: addresses{x, costs, gradient, labelLengths, inputLengths, labels}, Workspace: workspace, WorkspaceBytes: bytes})
}

// withHostLabels checks labels in the host's memory. It returns their problem,
// and what to upload: the two kinds of length, each padded to a stride, and then the labels.
func (d *ctcDesc) withHostLabels(x, gradient ir.Desc, labelArray, labelLengthArray, inputLengthArray *int32) (p ctcProblem, data []int32, stride int, err error) {
	if x.Rank != 3 {
		return p, nil, 0, cabi.Badf("probs has shape %v, not [frames, batch, classes]", x.Shape())
	}
	batch := x.Dims[1]
	labelLengths, inputLengths := unsafe.Slice(labelLengthArray, batch), unsafe.Slice(inputLengthArray, batch)
	// Rounding the limit up lets batches share a plan.
	p = ctcProblem{ctcDesc: *d, x: x, gradient: gradient}
	p.maxLabels = 1 << bits.Len32(uint32(max(slices.Max(labelLengths), 1)-1))
	p.labels = batch * p.maxLabels
	op := p.op(&ir.Graph{})
	labels, err := cabi.Slice(labelArray, totalOf(labelLengths), "labels")
	if err = cmp.Or(err, ir.Validate(op)); err != nil {
		return p, nil, 0, err
	}
	stride = backend.AlignUp(4*batch) / 4
	data = make([]int32, backend.AlignUp(4*(2*stride+op.Labels.Count()))/4)
	copy(data, labelLengths)
	copy(data[stride:], inputLengths)
	copy(data[2*stride:], labels)
	return p, data, stride, op.CheckData(labels, labelLengths, inputLengths)
}

func getCTCLossWorkspaceSize(h *handle, x, gradientOrNil *tensorDesc, labelsOrNil, labelLengths, inputLengths *int32, algo ctcLossAlgo, d *ctcDesc, bytes *int) error {
	p, data, _, err := d.withHostLabels(x.Desc, gradientOrNil.or(ir.Desc{}), labelsOrNil, labelLengths, inputLengths)
	if err == nil {
		err = workspaceOf(h, &ctcs[algo], p, bytes)
	}
	if err == nil {
		*bytes += 4 * len(data)
	}
	return err
}

func ctcLoss(h *handle, xDesc *tensorDesc, x unsafe.Pointer, labelsOrNil, labelLengths, inputLengths *int32, costs unsafe.Pointer,
	gradientDescOrNil *tensorDesc, gradient unsafe.Pointer, algo ctcLossAlgo, d *ctcDesc, workspace *byte, bytes int) error {
	p, data, stride, err := d.withHostLabels(xDesc.Desc, onlyIf(gradient != nil, gradientDescOrNil.or(ir.Desc{})), labelsOrNil, labelLengths, inputLengths)
	if err = cmp.Or(err, checkCapacity("the workspace", bytes, 4*len(data))); err != nil {
		return err
	}
	at := func(word int) unsafe.Pointer { return unsafe.Add(unsafe.Pointer(workspace), 4*word) }
	if err := h.Do(func(q *plan.Queue) error {
		if shim.Capturing(q.Stream) {
			return cabi.Unsupportedf("labels in the host's memory cannot be captured in a graph; use cudnnCTCLoss_v8")
		}
		return q.Stream.Upload(at(0), cabi.Bytes(data))
	}); err != nil {
		return err
	}
	return run(h, &ctcs[algo], p, &plan.Args{Buffers: addresses{x, costs, gradient, at(0), at(stride), at(2 * stride)}, Workspace: at(len(data)), WorkspaceBytes: bytes - 4*len(data)})
}
