package tenslet_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/tenslet/tenslet"
	"github.com/tenslet/tenslet/internal/cpu/isa"
)

func ExampleGraph_QuantizeWeights() {
	cpu := tenslet.CPU()
	weights, _ := tenslet.FromSlice(cpu, []float32{-4, 0.5, 1, 2, 0, 0, 0, 3}, 2, 4) // [N, K], as PyTorch keeps them
	x, _ := tenslet.FromSlice(cpu, []float32{1, 2, 3, 4}, 1, 4)
	y, _ := cpu.NewTensor(tenslet.NewDesc(tenslet.F32, 1, 2))

	g := tenslet.NewGraph()
	w := g.QuantizeWeights(g.Param(weights).T(), tenslet.Quantization{Bits: 4, Block: 32})
	g.Store(g.Var(y), g.ScaledMatmul(tenslet.Scaled{Values: g.Var(x)}, w, tenslet.ScaledMatmul{}))
	plan, _ := cpu.Compile(g)
	stream, _ := cpu.NewStream()
	_ = stream.Run(plan)
	_ = stream.Close()
	fmt.Println(tenslet.Read[float32](y))
	// Output: [8 12] <nil>
}

// Two experts take one token and two. The second product is the gradient of their weights.
func ExampleGraph_ScaledMatmul_groups() {
	cpu := tenslet.CPU()
	x, _ := tenslet.FromSlice(cpu, []float32{1, 2, 3}, 3, 1)
	w, _ := tenslet.FromSlice(cpu, []float32{10, 100}, 2, 1, 1)
	ends, _ := tenslet.FromSlice(cpu, []int32{1, 3}, 2)
	y, _ := cpu.NewTensor(tenslet.NewDesc(tenslet.F32, 3, 1))
	dw, _ := cpu.NewTensor(tenslet.NewDesc(tenslet.F32, 2, 1, 1))

	g := tenslet.NewGraph()
	grouped := func(a, b tenslet.Value) tenslet.Value {
		return g.ScaledMatmul(tenslet.Scaled{Values: a}, tenslet.Scaled{Values: b}, tenslet.ScaledMatmul{GroupEnds: g.Var(ends)})
	}
	product := grouped(g.Var(x), g.Var(w))
	g.Store(g.Var(y), product)
	g.Store(g.Var(dw), grouped(g.Var(x).T(), product).Mul(g.Const(2))) // of the sum of squares
	plan, _ := cpu.Compile(g)
	stream, _ := cpu.NewStream()
	_ = stream.Run(plan)
	_ = stream.Close()
	fmt.Println(tenslet.Read[float32](y))
	fmt.Println(tenslet.Read[float32](dw))
	// Output:
	// [10 200 300] <nil>
	// [20 2600] <nil>
}

func TestScaledMatmulExplainsBadShapes(t *testing.T) {
	zeros := func(g *graph, dtype tenslet.DType, dims ...int) value {
		return g.Input(tenslet.NewDesc(dtype, dims...))
	}
	for want, weights := range map[string]func(*graph) tenslet.Scaled{
		"two numbers along K": func(g *graph) tenslet.Scaled {
			return tenslet.Scaled{Values: zeros(g, tenslet.U8, 64, 4), Packing: tenslet.PackedInt4}
		},
		"divides its axis evenly": func(g *graph) tenslet.Scaled {
			return tenslet.Scaled{Values: zeros(g, tenslet.I8, 64, 8), Scales: zeros(g, tenslet.F32, 3, 8)}
		},
		"with 2 to 6 dimensions": func(g *graph) tenslet.Scaled {
			return g.QuantizeWeights(zeros(g, tenslet.F32, 1, 1, 1, 1, 1, 1, 64, 8), tenslet.Quantization{Bits: 4})
		},
	} {
		g := tenslet.NewGraph()
		g.ScaledMatmul(tenslet.Scaled{Values: zeros(g, tenslet.F32, 2, 64)}, weights(g), tenslet.ScaledMatmul{})
		if err := g.Err(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

// roundTrip is the definition of QuantizeWeights, for one block.
func roundTrip(block []float32, q tenslet.Quantization) (rounded []float32) {
	round := func(x float32) float32 { return float32(math.RoundToEven(float64(x))) }
	low, high, levels := min(slices.Min(block), 0), max(slices.Max(block), 0), float32(int(1)<<q.Bits)
	scale, least := high/(-levels/2), -levels/2
	if q.ZeroPoints {
		scale = float32((float64(high) - float64(low)) / float64(levels-1))
		least = -round(-low / scale)
	} else if -low > high {
		scale = low / (-levels / 2)
	}
	for _, x := range block {
		if scale != 0 {
			x = min(max(round(x/scale), least), least+levels-1) * scale
		}
		rounded = append(rounded, x)
	}
	return rounded
}

func TestQuantizeWeightsRoundsToNearest(t *testing.T) {
	const n, k = 19, 70
	cpu, rng := tenslet.CPU(), rand.New(rand.NewPCG(1, 2))
	weights, identity := make([]float32, n*k), make([]float32, k*k)
	for i := range weights[k:] { // the first column is zeros
		weights[k+i] = float32(rng.NormFloat64()) + float32(i/k%3-1)*3
	}
	weights[k], weights[k+1] = 3e38, -2e38 // their difference is no f32
	for i := range k {
		identity[i*k+i] = 1
	}
	w, _ := tenslet.FromSlice(cpu, weights, n, k)
	x, _ := tenslet.FromSlice(cpu, identity, k, k)
	y, _ := cpu.NewTensor(tenslet.NewDesc(tenslet.F32, n, k))
	for _, q := range []tenslet.Quantization{
		{Bits: 4, Block: 32}, {Bits: 4, Block: 32, ZeroPoints: true}, {Bits: 4}, {Bits: 8}, {Bits: 8, Block: 64, ZeroPoints: true}, {Bits: 4, Block: 10, ZeroPoints: true},
	} {
		g := tenslet.NewGraph()
		g.Store(g.Var(y).T(), g.ScaledMatmul(tenslet.Scaled{Values: g.Var(x)}, g.QuantizeWeights(g.Param(w).T(), q), tenslet.ScaledMatmul{}))
		plan, err := cpu.Compile(g)
		if err != nil {
			t.Fatal(err)
		}
		stream, _ := cpu.NewStream()
		if err := stream.Run(plan); err != nil || stream.Close() != nil {
			t.Fatal(err)
		}
		var want []float32
		for column := range slices.Chunk(weights, k) {
			for block := range slices.Chunk(column, (q.Block+k-1)%k+1) {
				want = append(want, roundTrip(block, q)...)
			}
		}
		got, _ := tenslet.Read[float32](y)
		for i := range want {
			if !(math.Abs(float64(got[i]-want[i])) <= max(1e-5, 1e-6*math.Abs(float64(want[i])))) {
				t.Fatalf("%+v: weight %d, %v, became %v, not %v", q, i, weights[i], got[i], want[i])
			}
		}
	}
}

func TestScaledMatmulRefusals(t *testing.T) {
	type scaled = tenslet.Scaled
	for want, build := range map[string]func(g *tenslet.Graph, in func(tenslet.DType, ...int) tenslet.Value) (b scaled){
		"Bits is 3": func(g *tenslet.Graph, in func(tenslet.DType, ...int) tenslet.Value) scaled {
			return g.QuantizeWeights(in(tenslet.F32, 64, 4), tenslet.Quantization{Bits: 3})
		},
		"an even K": func(g *tenslet.Graph, in func(tenslet.DType, ...int) tenslet.Value) scaled {
			return g.QuantizeWeights(in(tenslet.F32, 63, 4), tenslet.Quantization{Bits: 4})
		},
		"has 128 rows": func(_ *tenslet.Graph, in func(tenslet.DType, ...int) tenslet.Value) scaled {
			return scaled{Values: in(tenslet.U8, 64, 4), Packing: tenslet.PackedInt4}
		},
		"scales have shape [3 4]; blocks of 32×1 need [2 4]": func(_ *tenslet.Graph, in func(tenslet.DType, ...int) tenslet.Value) scaled {
			return scaled{Values: in(tenslet.I8, 64, 4), Scales: in(tenslet.F32, 3, 4), Block: [2]int{32, 1}}
		},
		"blocks of 21×1 need [4 4]": func(_ *tenslet.Graph, in func(tenslet.DType, ...int) tenslet.Value) scaled {
			return scaled{Values: in(tenslet.I8, 64, 4), Scales: in(tenslet.F32, 3, 4)}
		},
		"only integers have them": func(_ *tenslet.Graph, in func(tenslet.DType, ...int) tenslet.Value) scaled {
			return scaled{Values: in(tenslet.F16, 64, 4), ZeroPoints: in(tenslet.U8, 4)}
		},
	} {
		g := tenslet.NewGraph()
		in := func(t tenslet.DType, dims ...int) tenslet.Value { return g.Input(tenslet.NewDesc(t, dims...)) }
		g.ScaledMatmul(scaled{Values: in(tenslet.F32, 2, 64)}, build(g, in), tenslet.ScaledMatmul{})
		if err := g.Err(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v; want %q", err, want)
		}
	}
}

// Beside 127, an activation of 0.25 rounds to 0 in 8 bits.
func TestActivationsAreQuantizedOnlyIfAllowed(t *testing.T) {
	if isa.Active() == isa.Portable || isa.Active() == isa.NEON && !isa.HasDotProduct() {
		t.Skip("there are no integer kernels")
	}
	cpu := tenslet.CPU()
	x, _ := tenslet.FromSlice(cpu, append(make([]float32, 254), 127, 0.25), 1, 256)
	w, _ := tenslet.FromSlice(cpu, slices.Repeat([]int8{1}, 256*256), 256, 256)
	y, _ := cpu.NewTensor(tenslet.NewDesc(tenslet.F32, 1, 256))
	for _, c := range []struct {
		options   tenslet.Options
		quantizeA bool
		want      float32
	}{
		{tenslet.Options{}, false, 127.25}, {tenslet.Options{}, true, 127}, {tenslet.Options{QuantizeActivations: true}, false, 127},
		{tenslet.Options{QuantizeActivations: true, Exact: true}, true, 127.25},
	} {
		g := tenslet.NewGraph()
		g.Store(g.Var(y), g.ScaledMatmul(tenslet.Scaled{Values: g.Var(x)}, tenslet.Scaled{Values: g.Param(w)}, tenslet.ScaledMatmul{QuantizeA: c.quantizeA}))
		g.Options = c.options
		plan, err := cpu.Compile(g)
		if err != nil {
			t.Fatal(err)
		}
		stream, _ := cpu.NewStream()
		if err := stream.Run(plan); err != nil || stream.Close() != nil {
			t.Fatal(err)
		}
		if got, _ := tenslet.Read[float32](y); got[0] != c.want || strings.Contains(plan.Explain(), ", quantized arithmetic") != (c.want == 127) {
			t.Errorf("%+v gives %v by\n%s", c, got[0], plan.Explain())
		}
	}
}
