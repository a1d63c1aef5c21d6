package cudnn

import (
	"testing"
	"unsafe"

	"github.com/tenslet/tenslet/internal/cabi"
	"github.com/tenslet/tenslet/internal/compat/opgraph"
	"github.com/tenslet/tenslet/internal/compat/shim"
	"github.com/tenslet/tenslet/internal/ir"
)

// These time the host's side of a cached call, on tensors too small to matter.

func hostHandle(b *testing.B) *handle {
	h := &handle{must(shim.NewSession())}
	if !h.Device.Info().HostMemory {
		b.Skip("the tensors are in the host's memory; set TENSLET_DEVICE=cpu")
	}
	return h
}

// BenchmarkExecute makes the seven calls of one execution in PyTorch.
func BenchmarkExecute(b *testing.B) {
	h, cell := hostHandle(b), ir.Packed(ir.F32, 1)
	g := &operationGraph{device: h.Device, Program: must(opgraph.Translate([]opgraph.Node{&opgraph.Pointwise{
		Op: opgraph.Add, X: &opgraph.Tensor{Desc: cell, UID: 1}, B: &opgraph.Tensor{Desc: cell, UID: 2}, Y: &opgraph.Tensor{Desc: cell, UID: 3}, Alpha1: 1, Alpha2: 1,
	}}))}
	check := func(err error) {
		if err != nil {
			b.Fatal(err)
		}
	}
	check(g.listOrDefer())
	built := &executionPlan{engine: engine{graph: g, engineFacts: g.engines[0]}}
	check(built.build())
	p := cabi.New(&backendDesc{&record{Finalized: true, Parsed: built}})
	data, uids := make([]float32, 3), []int64{1, 2, 3}
	pointers := addresses{unsafe.Pointer(&data[0]), unsafe.Pointer(&data[1]), unsafe.Pointer(&data[2]), nil}
	var pack cabi.Handle
	b.ReportAllocs()
	for b.Loop() {
		check(backendCreateDescriptor(int32(backendVariantPackDescriptor), &pack))
		check(backendSetAttribute(pack, int32(attrVariantPackDataPointers), int32(typeVoidPtr), 3, unsafe.Pointer(&pointers[0])))
		check(backendSetAttribute(pack, int32(attrVariantPackUniqueIds), int32(typeInt64), 3, unsafe.Pointer(&uids[0])))
		check(backendSetAttribute(pack, int32(attrVariantPackWorkspace), int32(typeVoidPtr), 1, unsafe.Pointer(&pointers[3])))
		check(backendFinalize(pack))
		check(backendExecute(h, p, pack))
		check(backendDestroyDescriptor(pack))
	}
}

func BenchmarkLegacy(b *testing.B) {
	h, t, one, zero := hostHandle(b), &tensorDesc{Desc: ir.Packed(ir.F32, 1, 1, 1, 1)}, float32(1), float32(0)
	data := make([]float32, 8)
	at := func(i int) unsafe.Pointer { return unsafe.Pointer(&data[i]) }
	alpha, beta := unsafe.Pointer(&one), unsafe.Pointer(&zero)
	w, d := &filterDesc{tensorDesc: *t}, &convDesc{groups: 1, Window: ir.Window{Stride: ir.Spatial{1, 1}, Dilation: ir.Spatial{1, 1}}}
	network, part := &rnnDesc{}, tensorDesc{}
	if err := setRNNDescriptorV8(network, 0, lstm, rnnDoubleBias, bidirectional, linearInput, dataFloat, dataFloat, 0, 8, 8, 8, 2, 0, 0); err != nil {
		b.Fatal(err)
	}
	for name, call := range map[string]func() error{
		"convolution": func() error { return convolutionForward(h, alpha, t, at(0), w, at(1), d, 1, nil, 0, beta, t, at(2)) },
		"batch norm": func() error {
			return batchNormalizationForwardTraining(h, batchnormSpatial, alpha, beta, t, at(0), t, at(1), t, at(2), at(3), 0.1, at(4), at(5), 1, at(6), at(7))
		},
		"weight parameters": func() error { return getRNNWeightParams(h, network, 1, 1<<20, 1<<20, 5, &part, nil, &part, nil) },
		"descriptor": func() error {
			dims := [...]int32{1, 1, 1, 1}
			return setTensorNdDescriptor(t, dataFloat, 4, &dims[0], &dims[0])
		},
	} {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				if err := call(); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
