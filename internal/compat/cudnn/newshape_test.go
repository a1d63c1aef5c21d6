package cudnn

import (
	"bufio"
	"compress/gzip"
	"os"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"github.com/tenslet/tenslet/internal/cabi"
	"github.com/tenslet/tenslet/internal/compat/graphdesc"
	"github.com/tenslet/tenslet/internal/compat/shim/shimtest"
	"github.com/tenslet/tenslet/internal/cuda"
	"github.com/tenslet/tenslet/internal/ir"
)

// pytorch makes the calls that PyTorch does for a shape that it has not met.
type pytorch struct {
	testing.TB
	*shimtest.GPU
	handle cabi.Handle
	// made is destroyed after each shape. PyTorch keeps the last 10,000 plans.
	made, plans []cabi.Handle
	// avoid lists the notes of the engines that it passes over.
	avoid []backendNumericalNote
	// afterConvolution, if not nil, is told whether a kernel was compiled meanwhile.
	afterConvolution func(compiled bool)
}

func newPyTorch(t testing.TB, gpu *shimtest.GPU) *pytorch {
	p := &pytorch{TB: t, GPU: gpu}
	p.check(create(&p.handle))
	t.Cleanup(func() {
		for _, plan := range p.plans {
			p.check(backendDestroyDescriptor(plan))
		}
		p.check(destroy(p.handle))
	})
	return p
}

func (p *pytorch) check(err error) {
	if err != nil {
		p.Helper()
		p.Fatal(err)
	}
}

// given is the arguments of a SetAttribute call.
type given struct {
	name  attribute
	t     valueType
	count int
	array unsafe.Pointer
}

func give[T any](name attribute, t valueType, values ...T) given {
	return given{name, t, len(values), unsafe.Pointer(&values[0])}
}

func link(name attribute, to ...cabi.Handle) given { return give(name, typeBackendDescriptor, to...) }

// descriptor is finalized unless it has no attributes.
func (p *pytorch) descriptor(k kind, attributes ...given) cabi.Handle {
	p.made = append(p.made, 0)
	d := &p.made[len(p.made)-1]
	p.check(backendCreateDescriptor(int32(k), d))
	for _, a := range attributes {
		p.check(backendSetAttribute(*d, int32(a.name), int32(a.t), a.count, a.array))
	}
	if len(attributes) > 0 {
		p.check(backendFinalize(*d))
	}
	return *d
}

func read[T any](p *pytorch, d cabi.Handle, name attribute, t valueType, into []T) []T {
	var count int64
	p.check(backendGetAttribute(d, int32(name), int32(t), len(into), &count, unsafe.Pointer(unsafe.SliceData(into))))
	if into == nil {
		return make([]T, count)
	}
	return into[:count]
}

// configs returns what the heuristics recommend, less those with a note to avoid.
func (p *pytorch) configs(operations ...cabi.Handle) []cabi.Handle {
	graph := p.descriptor(backendOperationgraphDescriptor, link(attrOperationgraphOps, operations...), give(attrOperationgraphHandle, typeHandle, p.handle))
	heuristics := p.descriptor(backendEngineheurDescriptor, link(attrEngineheurOperationGraph, graph), give(attrEngineheurMode, typeHeurMode, heurModeInstant))
	configs := read[cabi.Handle](p, heuristics, attrEngineheurResults, typeBackendDescriptor, nil)
	for i := range configs {
		configs[i] = p.descriptor(backendEnginecfgDescriptor)
	}
	return slices.DeleteFunc(read(p, heuristics, attrEngineheurResults, typeBackendDescriptor, configs), func(config cabi.Handle) bool {
		e := read(p, config, attrEnginecfgEngine, typeBackendDescriptor, []cabi.Handle{p.descriptor(backendEngineDescriptor)})[0]
		notes := read(p, e, attrEngineNumericalNote, typeNumericalNote, make([]backendNumericalNote, 10))
		return slices.ContainsFunc(notes, func(n backendNumericalNote) bool { return slices.Contains(p.avoid, n) })
	})
}

// plan keeps an execution plan, and destroys the other descriptors.
func (p *pytorch) plan(config cabi.Handle) cabi.Handle {
	plan := p.descriptor(backendExecutionPlanDescriptor, link(attrExecutionPlanEngineConfig, config))
	for _, d := range p.made[:len(p.made)-1] {
		p.check(backendDestroyDescriptor(d))
	}
	if p.made, p.plans = p.made[:0], append(p.plans, plan); len(p.plans) > 10000 {
		p.check(backendDestroyDescriptor(p.plans[0]))
		p.plans = p.plans[1:]
	}
	return plan
}

func (p *pytorch) execute(plan cabi.Handle, uids []int, pointers ...unsafe.Pointer) {
	pack := p.descriptor(backendVariantPackDescriptor, give(attrVariantPackDataPointers, typeVoidPtr, pointers...),
		give(attrVariantPackUniqueIds, typeInt64, uids...), give(attrVariantPackWorkspace, typeVoidPtr, p.Workspace))
	p.check(backendExecute(must(cabi.Get[handle](p.handle, "handle")), plan, pack))
}

// conv1D is a layer over lengths of its narrow side: x, or if it is transposed, dy.
type conv1D struct {
	t                                            dataType
	in, out, taps, stride, dilation, groups, pad int
	transposed                                   bool
}

func (c conv1D) operation(p *pytorch, length int) cabi.Handle {
	tensor := func(uid int, dims ...int) cabi.Handle {
		d := ir.Packed(ir.F32, dims...)
		return p.descriptor(backendTensorDescriptor, give(attrTensorDataType, typeDataType, c.t), give(attrTensorDimensions, typeInt64, dims...),
			give(attrTensorStrides, typeInt64, d.Strides[:4]...), give(attrTensorUniqueId, typeInt64, uid), give(attrTensorByteAlignment, typeInt64, 32))
	}
	spatial := func(name attribute, along int, across int) given { return give(name, typeInt64, across, along) }
	conv := p.descriptor(backendConvolutionDescriptor, give(attrConvolutionCompType, typeDataType, dataFloat),
		give(attrConvolutionConvMode, typeConvolutionMode, crossCorrelation), give(attrConvolutionSpatialDims, typeInt64, 2),
		spatial(attrConvolutionPrePaddings, c.pad, 0), spatial(attrConvolutionPostPaddings, c.pad, 0),
		spatial(attrConvolutionDilations, c.dilation, 1), spatial(attrConvolutionFilterStrides, c.stride, 1))
	x, w, y := tensor('x', 1, c.in, 1, length*c.stride), tensor('w', c.out, c.in/c.groups, 1, c.taps), tensor('y', 1, c.out, 1, length)
	if c.transposed {
		return p.descriptor(backendOperationConvolutionBackwardDataDescriptor, link(attrOperationConvolutionBwdDataDx, x), link(attrOperationConvolutionBwdDataW, w),
			link(attrOperationConvolutionBwdDataDy, y), link(attrOperationConvolutionBwdDataConvDesc, conv),
			give(attrOperationConvolutionBwdDataAlpha, typeFloat, float32(1)), give(attrOperationConvolutionBwdDataBeta, typeFloat, float32(0)))
	}
	return p.descriptor(backendOperationConvolutionForwardDescriptor, link(attrOperationConvolutionForwardX, x), link(attrOperationConvolutionForwardW, w),
		link(attrOperationConvolutionForwardY, y), link(attrOperationConvolutionForwardConvDesc, conv),
		give(attrOperationConvolutionForwardAlpha, typeFloat, float32(1)), give(attrOperationConvolutionForwardBeta, typeFloat, float32(0)))
}

func (p *pytorch) convolve(c conv1D, length int) {
	before, _ := cuda.Compiled()
	p.execute(p.plan(p.configs(c.operation(p, length))[0]), []int{'x', 'w', 'y'}, p.Buffers[:3]...)
	if after, _ := cuda.Compiled(); p.afterConvolution != nil {
		p.afterConvolution(after > before)
	}
}

// hiFiGAN runs the distinct layers of HiFi-GAN V1's generator.
func (p *pytorch) hiFiGAN(t dataType, frames int) {
	p.convolve(conv1D{t, 80, 512, 7, 1, 1, 1, 3, false}, frames)
	channels, length := 512, frames
	for _, rate := range []int{8, 8, 2, 2} {
		p.convolve(conv1D{t, channels / 2, channels, 2 * rate, rate, 1, 1, rate / 2, true}, length)
		channels, length = channels/2, length*rate
		for _, taps := range []int{3, 7, 11} {
			for _, dilation := range []int{1, 3, 5} {
				p.convolve(conv1D{t, channels, channels, taps, 1, dilation, 1, taps / 2 * dilation, false}, length)
			}
		}
	}
	p.convolve(conv1D{t, channels, 1, 7, 1, 1, 1, 3, false}, length)
}

// attention returns the first graph of a trace, with as many keys as the length.
func (p *pytorch) attention(trace string) func(length int) {
	type described struct {
		kind       kind
		attributes []given
	}
	r, file := &replay{descriptors: map[string]cabi.Handle{}}, must(os.Open("testdata/traces/"+trace+".txt.gz"))
	defer func() { p.check(file.Close()) }()
	var descriptors []described // a link is an index, plus 1
	var uids []int
	for lines := bufio.NewScanner(must(gzip.NewReader(file))); lines.Scan() && !strings.HasPrefix(lines.Text(), "execute"); {
		switch words, number := strings.Fields(lines.Text()), must(enumerators()); words[0] {
		case "create":
			descriptors = append(descriptors, described{kind: kind(number[words[2]])})
			r.descriptors[words[1]] = cabi.Handle(len(descriptors))
		case "set":
			d, t := &descriptors[r.descriptors[words[1]]-1], valueType(number[words[3]])
			a := given{attribute(number[words[2]]), t, len(words) - 4, unsafe.Pointer(unsafe.SliceData(r.encode(t, words[4:])))}
			if d.attributes = append(d.attributes, a); a.name == attrVariantPackUniqueIds {
				uids = unsafe.Slice((*int)(a.array), a.count)
			}
		}
	}
	graph := slices.IndexFunc(descriptors, func(d described) bool { return d.kind == backendOperationgraphDescriptor })
	pointers, numbers := slices.Clone(p.Buffers[:len(uids)]), new([64]float32)
	return func(length int) {
		handles, attributes := make([]cabi.Handle, graph), []given(nil)
		for i, d := range descriptors[:graph+1] {
			attributes = append(attributes[:0], d.attributes...)
			for j, a := range attributes {
				if graphdesc.Size(a.t) != 8 {
					continue
				}
				values := slices.Clone(unsafe.Slice((*int)(a.array), a.count))
				for k, value := range values {
					if a.t == typeBackendDescriptor {
						values[k] = int(handles[value-1])
					} else if (a.name == attrTensorDimensions || a.name == attrTensorStrides) && value%160 == 0 { // no other size has a factor of 5
						values[k] = value / 160 * length
					}
				}
				if attributes[j].array = unsafe.Pointer(&values[0]); a.name == attrOperationgraphOps {
					plan := p.plan(p.configs(unsafe.Slice((*cabi.Handle)(attributes[j].array), a.count)...)[0])
					p.passByValue(plan, uids, pointers, numbers)
					p.execute(plan, uids, pointers...)
					return
				}
			}
			handles[i] = p.descriptor(d.kind, attributes...)
		}
	}
}

// passByValue points the tensors that are passed by value at the scale, or else at the score of what is masked, once.
func (p *pytorch) passByValue(plan cabi.Handle, uids []int, pointers addresses, numbers *[64]float32) {
	if numbers[0] != 0 {
		return
	}
	_, tensors := operationsOf(plan)
	numbers[0], numbers[1] = 0.125, -3.4028235e38
	for i, uid := range uids {
		if uid == 5 {
			pointers[i] = unsafe.Pointer(&numbers[0])
		} else if tensors[uid].ByValue {
			pointers[i] = unsafe.Pointer(&numbers[1])
		}
	}
}

func (p *pytorch) lstm(mode forwardMode) func(length int) {
	const batch, width = 4, 256
	h, network, state := must(cabi.Get[handle](p.handle, "handle")), &rnnDesc{}, &tensorDesc{Desc: ir.Packed(ir.F16, 4, batch, width)}
	p.check(setRNNDescriptorV8(network, 0, lstm, rnnDoubleBias, bidirectional, linearInput, dataHalf, dataFloat, tensorOpMath, width, width, width, 2, 0, 1))
	reserved := must(h.Device.Alloc(1 << 30))
	p.Cleanup(func() { p.check(h.Device.Free(reserved)) })
	return func(length int) {
		var x, y sequenceDesc
		var weights, workspace, reserve int
		lengths, at := slices.Repeat([]int32{int32(length)}, batch), p.Buffers
		p.check(setRNNDataDescriptor(&x, dataHalf, rnnDataLayoutSeqMajorUnpacked, length, batch, width, &lengths[0], nil))
		p.check(setRNNDataDescriptor(&y, dataHalf, rnnDataLayoutSeqMajorUnpacked, length, batch, 2*width, &lengths[0], nil))
		p.check(getRNNWeightSpaceSize(h, network, &weights))
		p.check(getRNNTempSpaceSizes(h, network, mode, &x, &workspace, &reserve))
		p.check(rnnForward(h, network, mode, nil, &x, at[0], &y, at[1], state, at[2], at[3], state, at[4], at[5], weights, at[6], workspace, p.Workspace, reserve, reserved))
	}
}

// BenchmarkNewLength times all the calls for a layer at a length that is new, on a GPU or else on the stand-in for its driver.
func BenchmarkNewLength(b *testing.B) {
	gpu := shimtest.OpenGPU(b)
	conv := func(c conv1D) func(*pytorch) func(int) {
		return func(p *pytorch) func(int) { return func(length int) { p.convolve(c, length) } }
	}
	for _, layer := range []struct {
		name string
		of   func(*pytorch) func(length int)
	}{
		{"conv f32", conv(conv1D{dataFloat, 128, 128, 7, 1, 3, 1, 9, false})},
		{"conv f16", conv(conv1D{dataHalf, 128, 128, 7, 1, 3, 1, 9, false})},
		{"transposed f32", conv(conv1D{dataFloat, 256, 512, 16, 8, 1, 1, 4, true})},
		{"grouped f16", conv(conv1D{dataHalf, 768, 768, 31, 1, 1, 16, 15, false})},
		{"depthwise f16", conv(conv1D{dataHalf, 512, 512, 31, 1, 1, 512, 15, false})},
		{"attention", func(p *pytorch) func(int) { return p.attention("attention-inference") }},
		{"causal attention", func(p *pytorch) func(int) { return p.attention("attention-causal") }},
		{"lstm", func(p *pytorch) func(int) { return p.lstm(fwdModeInference) }},
		{"training lstm", func(p *pytorch) func(int) { return p.lstm(fwdModeTraining) }},
		{"HiFi-GAN", func(p *pytorch) func(int) { return func(length int) { p.hiFiGAN(dataFloat, length) } }},
	} {
		b.Run(layer.name, func(b *testing.B) { shimtest.NewLengths(b, layer.of(newPyTorch(b, gpu))) })
	}
}
