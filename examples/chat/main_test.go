package main

import (
	"cmp"
	"io"
	"math"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tenslet/tenslet"
	"github.com/tenslet/tenslet/internal/bridge"
	"github.com/tenslet/tenslet/internal/cuda/cudatest"
	"github.com/tenslet/tenslet/internal/devices/public"
	"github.com/tenslet/tenslet/internal/hub"
	"github.com/tenslet/tenslet/internal/ptx"
	"github.com/tenslet/tenslet/npy"
)

func open(t testing.TB, device *tenslet.Device, name, weights string) *model {
	t.Helper()
	repo, err := hub.Open(name, io.Discard)
	if err != nil {
		t.Fatal(err)
	}
	m, err := load(t.Context(), device, repo, precisions[weights], 256)
	if err != nil {
		t.Fatal(err)
	}
	return m
}

// bounds are on the relative RMS error of the logits. The weights are bf16, so the floats hold them.
var bounds = map[string]float64{"f32": 1e-5, "bf16": 1e-5, "f16": 1e-5, "int8": 0.04, "int4": 0.4}

// checkLogits reads tokens in parts of the given sizes. checks/record/llama.py made testdata: a random Llama, and what transformers gives for it.
func checkLogits(t *testing.T, device *tenslet.Device, weights string, sizes ...int) *model {
	t.Helper()
	recorded, err := npy.LoadNPZ(tenslet.CPU(), "testdata/recorded.npz")
	if err != nil {
		t.Fatal(err)
	}
	ids, _ := tenslet.Read[int64](recorded["ids"])
	want, _ := tenslet.Read[float32](recorded["logits"])
	m, got := open(t, device, "testdata", weights), []float32{}
	for _, size := range sizes {
		logits, err := m.read(ids[m.length:][:size], true)
		if err != nil {
			t.Fatal(err)
		}
		got = append(got, logits...)
	}
	var squares, errors float64
	for i, x := range got {
		squares, errors = squares+math.Pow(float64(want[i]), 2), errors+math.Pow(float64(x-want[i]), 2)
	}
	e := math.Sqrt(errors / squares)
	if t.Logf("%s: error %.2g, with %d plans", weights, e, len(m.passes)); !(e <= bounds[weights]) || len(m.passes) != 2 {
		t.Errorf("want an error of at most %g, with 2 plans", bounds[weights])
	}
	return m
}

func TestLogitsMatchTransformers(t *testing.T) {
	for weights := range bounds {
		checkLogits(t, tenslet.CPU(), weights, chunk, 5, 1, 1, 3, 1)
	}
}

// A decode step's products are each one launch on the stored integers, with the residual sum fused.
func TestOnNVIDIA(t *testing.T) {
	check := func(t *testing.T, d cudatest.Device, precisions ...string) {
		device, err := bridge.Of(new(tenslet.Device)).NewDevice(d)
		if err != nil {
			t.Fatal(err)
		}
		for _, weights := range precisions {
			m := checkLogits(t, device, weights, 5, 1, 1)
			steps := m.passes[passKind{1, true}].plan.Explain()
			const perLayer, others = 11, 10
			launches, products := strings.Count(steps, "chosen:"), len(regexp.MustCompile(`chosen: +mixed`).FindAllString(steps, -1))
			if m.precision.Bits > 0 && (products != 4*m.Layers+1 || launches > perLayer*m.Layers+others) {
				t.Errorf("%s: %d launches, of which %d are products:\n%s", weights, launches, products, steps)
			}
		}
	}
	t.Run("sim", func(t *testing.T) { check(t, cudatest.Simulate(ptx.Hopper), "int8", "int4") })
	t.Run("gpu", func(t *testing.T) { check(t, cudatest.GPU(t, 0), "f32", "f16", "int8", "int4") })
}

func TestRepliesMatchTransformers(t *testing.T) {
	var out strings.Builder
	o := options{model: "testdata", weights: "f32", device: "cpu", system: "Be brief.", context: 256, maxTokens: 8}
	if err := run(t.Context(), o, strings.NewReader("\ufeffHello\r\n\r\nAnd again\r\n"), &out); err != nil {
		t.Fatal(err)
	}
	if want, _ := os.ReadFile("testdata/replies.txt"); out.String() != string(want) {
		t.Errorf("got %q, want %q", &out, want)
	}
	o.context = 10
	if err := run(t.Context(), o, strings.NewReader("Hello"), &out); err == nil || !strings.Contains(err.Error(), "full") {
		t.Errorf("a full context gives %v", err)
	}
}

// BenchmarkDecode compares a step at position 64 with summing as many bytes as the prepared
// weights take. The two take turns, and each figure is the least. TENSLET_TEST_CHAT_MODEL names the model, and TENSLET_DEVICE the device.
func BenchmarkDecode(b *testing.B) {
	device, err := public.Open("")
	if err != nil {
		b.Fatal(err)
	}
	for _, weights := range []string{"f32", "f16", "int8", "int4"} {
		b.Run(weights, func(b *testing.B) {
			m := open(b, device, cmp.Or(os.Getenv("TENSLET_TEST_CHAT_MODEL"), "testdata"), weights)
			timed := func(f func() error) float64 {
				start := time.Now()
				if err := f(); err != nil {
					b.Fatal(err)
				}
				return time.Since(start).Seconds() * 1e3
			}
			step := func() error {
				m.length = 64
				_, err := m.read([]int64{1}, true)
				return err
			}
			first := timed(step)
			bytes := m.passes[passKind{1, true}].plan.Memory().Prepared
			data, _ := tenslet.FromSlice(m.device, slices.Repeat([]float32{1}, bytes/4), bytes/4)
			sum, _ := m.device.NewTensor(tenslet.NewDesc(tenslet.F32, 1))
			g := tenslet.NewGraph()
			g.Store(g.Var(sum), g.Var(data).Sum(0))
			reading, err := m.device.Compile(g)
			decode, read := math.Inf(1), math.Inf(1)
			for b.Loop() {
				decode, read = min(decode, timed(step)), min(read, timed(func() error { return cmp.Or(err, m.device.Stream().Run(reading), m.device.Stream().Wait()) }))
			}
			for unit, value := range map[string]float64{"ns/op": 0, "ms/first": first, "ms/token": decode, "ms/read": read, "MB": float64(bytes) / 1e6, "%": 100 * read / decode} {
				b.ReportMetric(value, unit)
			}
		})
	}
}
