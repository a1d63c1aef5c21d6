package onnx

import (
	"math"
	"math/rand/v2"
	"regexp"
	"slices"
	"testing"

	"github.com/tenslet/tenslet"
	"github.com/tenslet/tenslet/internal/bridge"
	"github.com/tenslet/tenslet/internal/cuda/cudatest"
	"github.com/tenslet/tenslet/internal/ptx"
)

// Quantised layers reach NVIDIA's tensor cores as they are stored, and agree with the CPU.
func TestQuantizedLayersOnNVIDIA(t *testing.T) {
	const m, k, n, block = 3, 64, 32, 32
	r := rand.New(rand.NewPCG(1, 2))
	random := func(t tenslet.DType, low, high float64, shape ...int) *array {
		values := make([]float64, product(shape))
		for i := range values {
			values[i] = low + (high-low)*r.Float64()
		}
		return arrayOf(t, shape, values)
	}
	type layer struct {
		x      *array
		graph  message
		kernel string
		option Option
	}
	plain, layers := WithOptions(tenslet.Options{}), map[string]layer{}
	for name, c := range map[string]struct {
		t      tenslet.DType
		option Option
	}{"f32": {tenslet.F32, plain}, "f16": {tenslet.F16, plain}, "f32 in f16": {tenslet.F32, WithPrecision(tenslet.F16)}} {
		add := func(kind string, graph ...message) {
			layers[kind+", "+name] = layer{random(c.t, -1, 1, m, k), slices.Concat(append(graph, outputOf("y", c.t))...), `mixed\.mma`, c.option}
		}
		add("MatMulNBits", initializerOf("w", random(tenslet.U8, 0, 255, n, k/block, block/2)), initializerOf("scale", random(c.t, 0, 1, n, k/block)),
			initializerOf("zero", random(tenslet.U8, 0, 255, n, 1)), initializerOf("bias", random(c.t, -1, 1, n)),
			nodeOf("y = com.microsoft.MatMulNBits x w scale zero _ bias", attr("K", k), attr("N", n), attr("bits", 4), attr("block_size", block)))
		add("int8 columns", initializerOf("w", random(tenslet.I8, -128, 127, k, n)), initializerOf("scale", random(c.t, 0, 1, n)),
			nodesOf("b = DequantizeLinear w scale; y = MatMul x b"))
		add("int4 blocks", nested(5, tensorHeader("w", typeInt4, k, n), nested(9, random(tenslet.U8, 0, 255, k*n/2).data)), initializerOf("scale", random(c.t, 0, 1, k/block, n)),
			nodeOf("b = DequantizeLinear w scale", attr("axis", 0), attr("block_size", block)), nodesOf("y = MatMul x b"))
	}
	const wide = 64 // dense.skinny is faster on a side of up to 32
	layers["MatMulInteger"] = layer{random(tenslet.U8, 0, 255, wide, k), slices.Concat(outputOf("y", tenslet.I32), initializerOf("w", random(tenslet.I8, -128, 127, k, wide)),
		initializerOf("zero", random(tenslet.U8, 0, 255)), nodesOf("y = MatMulInteger x w zero")), `dense\.(wgmma|mma)`, plain}

	gpu, err := bridge.Of(new(tenslet.Device)).NewDevice(cudatest.Simulate(ptx.Hopper))
	if err != nil {
		t.Fatal(err)
	}
	defer func(usual func() (*tenslet.Device, error)) { testDevice = usual }(testDevice)
	for name, l := range layers {
		t.Run(name, func(t *testing.T) {
			inputs, results := namedArrays{"x": l.x}, [][]float64{}
			var model *Model
			for _, dev := range []*tenslet.Device{tenslet.CPU(), gpu} {
				testDevice = func() (*tenslet.Device, error) { return dev, nil }
				model = mustOpen(t, modelOf(21, inputOf("x", l.x.dtype), l.graph), l.option)
				results = append(results, runArrays(t, model, inputs)["y"].floats())
			}
			for i, want := range results[0] {
				if got := results[1][i]; !(math.Abs(got-want) <= 0x1p-9*slices.Max(results[0])) {
					t.Fatalf("element %d is %v, and %v on the CPU", i, got, want)
				}
			}
			plans, err := model.Plans(t.Context(), inputs.on(t, gpu))
			if err != nil {
				t.Fatal(err)
			}
			if text := plans[0].Explain(); !regexp.MustCompile(`chosen: +` + l.kernel).MatchString(text) {
				t.Errorf("%s is not chosen:\n%s", l.kernel, text)
			}
		})
	}
}
