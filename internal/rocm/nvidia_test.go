package rocm_test

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/bench"
	"github.com/tenslet/tenslet/internal/cuda"
	"github.com/tenslet/tenslet/internal/cuda/cudatest"
	"github.com/tenslet/tenslet/internal/cuda/driver"
	"github.com/tenslet/tenslet/internal/dynlib"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/lower"
	"github.com/tenslet/tenslet/internal/optest"
	"github.com/tenslet/tenslet/internal/optest/suite"
	"github.com/tenslet/tenslet/internal/plan"
	"github.com/tenslet/tenslet/internal/ptx"
	"github.com/tenslet/tenslet/internal/rocm/kernel"
	"github.com/tenslet/tenslet/internal/tunedb"
)

// hipOnNVIDIA is an NVIDIA GPU whose only solvers are the HIP kernels, compiled by the NVRTC that TENSLET_TEST_NVRTC names.
type hipOnNVIDIA struct {
	*cuda.Device
	nvrtc     compiler
	prologue  string
	functions sync.Map // source text to what loads it
}

func openHIPOnNVIDIA(t testing.TB) *hipOnNVIDIA {
	gpu, library := cudatest.GPU(t, ptx.Maxwell), os.Getenv("TENSLET_TEST_NVRTC")
	if library == "" {
		t.Skip("TENSLET_TEST_NVRTC is not set")
	}
	return &hipOnNVIDIA{Device: gpu, nvrtc: compiler{must(dynlib.Open(library)), "nvrtc", "CUBIN"}, prologue: string(must(os.ReadFile("standin/testdata/nvrtc.hip")))}
}

func (d *hipOnNVIDIA) Solvers() []backend.Solver {
	return append(kernel.Solvers(d), lower.UnfusedAttention()...)
}

func (d *hipOnNVIDIA) ComputeUnits() int { return d.Limits().SMs }

func (d *hipOnNVIDIA) Load(text string) (uintptr, error) {
	once, _ := d.functions.LoadOrStore(text, sync.OnceValues(func() (uintptr, error) {
		code, err := d.nvrtc.compile(d.prologue+text, fmt.Sprint("-arch=sm_", d.Capability()))
		if err != nil {
			return 0, err
		}
		var function driver.Function
		err = d.AdoptStream(0).Within(func() error {
			module, err := driver.LoadModule(code)
			if err == nil {
				function, err = module.Function(kernel.Entry, 0)
			}
			return err
		})
		return uintptr(function), err
	}))
	load, _ := once.(func() (uintptr, error))
	return load()
}

type hipStream struct {
	*cuda.Stream
	words  kernel.Words
	launch driver.Launch
}

func (d *hipOnNVIDIA) NewStream() (backend.Stream, error) {
	stream, err := d.Device.NewStream()
	own, _ := stream.(*cuda.Stream)
	return &hipStream{Stream: own}, err
}

func (s *hipStream) Staging() *kernel.Words { return &s.words }

func (s *hipStream) Launch(function uintptr, blocks int) error {
	s.launch = driver.Launch{Grid: [3]uint32{uint32(blocks), 1, 1}, Block: [3]uint32{kernel.Threads, 1, 1}, Stream: s.Handle(), Params: unsafe.Pointer(&s.words)}
	return driver.Function(function).Launch(&s.launch)
}

// fastestOnly offers each solver's fastest choice, which halves the kernels that the table compiles.
type fastestOnly struct{ *hipOnNVIDIA }

func (d fastestOnly) Solvers() []backend.Solver {
	solvers := d.hipOnNVIDIA.Solvers()
	for i, s := range solvers {
		solvers[i].Propose = func(op ir.Op) ([]backend.Choice, error) {
			choices, err := s.Propose(op)
			slices.SortStableFunc(choices, func(a, b backend.Choice) int { return cmp.Compare(a.Seconds, b.Seconds) })
			return choices[:min(len(choices), 1)], err
		}
	}
	return solvers
}

func TestTiledKernelsOnNVIDIA(t *testing.T) {
	d := openHIPOnNVIDIA(t)
	t.Run("choices", func(t *testing.T) { checkTiledCases(t, d) })
	tiled := suite.Suite{
		Device: d, MaxSize: optest.Large, Parallel: true, Families: []string{"conv", "matmul", "norm", "attention", "pointwise"},
		Keep: func(id plan.ChoiceID) bool { return isTiled(id.Solver) },
	}
	if os.Getenv("TENSLET_TEST_HUGE") != "1" {
		tiled.Device = fastestOnly{d}
	}
	t.Run("table", tiled.Cases)
	t.Run("edges", func(t *testing.T) { tiled.Categories(t, 5) })
}

// diffusionSample is up to 16 distinct layers of Stable Diffusion of each kind, gradients included.
func diffusionSample() map[string][]string {
	layers := map[string][]string{}
	for _, layer := range slices.Concat(bench.Diffusion(512, "nchw"), bench.Diffusion(512, "nhwc")) {
		kind := strings.Fields(layer)[0]
		if slices.Contains(layers[kind], layer) {
			continue
		}
		layers[kind] = append(layers[kind], layer)
		if bare, _, _ := strings.Cut(layer, " program="); kind == "conv" {
			layers["dgrad"], layers["wgrad"] = append(layers["dgrad"], bare+" pass=data"), append(layers["wgrad"], bare+" pass=weights")
		} else if kind == "attention" {
			layers["attention-backward"] = append(layers["attention-backward"], strings.Replace(layer, kind, "attention-backward", 1))
		}
	}
	for kind, all := range layers {
		layers[kind] = nil
		for i := 0; i < len(all); i += len(all)/16 + 1 {
			layers[kind] = append(layers[kind], all[i])
		}
	}
	return layers
}

// checked is a plan whose result has been checked, with its data.
type checked struct {
	id      plan.ChoiceID
	plan    *plan.Plan
	queue   *plan.Queue
	fixture *optest.Fixture
}

func buildAndCheck(b *testing.B, q *plan.Queue, problem string) checked {
	op := must(ir.Parse(problem))
	s := must(plan.Select(q.Device, ir.GraphOf(op), plan.Options{}))
	c := checked{s.ChoiceID, must(s.Build()), q, must(optest.NewFixture(q, op, optest.Case{}, optest.Reals, 1))}
	b.Cleanup(func() { must(0, c.fixture.Close()) })
	if err := c.fixture.Check(c.plan); err != nil {
		b.Fatalf("%v: %s: %v", c.id, problem, err)
	}
	return c
}

func (c checked) seconds() float64 {
	samples := must(tunedb.Measure(c.queue, c.plan, c.fixture.Args(), 3*time.Millisecond))
	return samples[len(samples)/2].Seconds()
}

// BenchmarkTiledKernelsOnNVIDIA gives the HIP kernels' speed as a share of the PTX kernels' that use no tensor cores,
// on layers of Stable Diffusion, with outputs checked.
func BenchmarkTiledKernelsOnNVIDIA(b *testing.B) {
	d := openHIPOnNVIDIA(b)
	hip, fma := must(plan.NewQueue(d)), must(plan.NewQueue(d.Device))
	layers := diffusionSample()
	for _, kind := range slices.Sorted(maps.Keys(layers)) {
		b.Run(kind, func(b *testing.B) {
			var pairs [][2]checked
			for _, problem := range layers[kind] {
				pairs = append(pairs, [2]checked{buildAndCheck(b, hip, problem), buildAndCheck(b, fma, problem)})
			}
			var shares []float64
			logs := 0.0
			for i, pair := range pairs {
				ours, theirs := pair[0].seconds(), pair[1].seconds()
				shares, logs = append(shares, theirs/ours), logs+math.Log(theirs/ours)
				fmt.Printf("%5.2f %8.1f µs  %s  %s  %s\n", theirs/ours, ours*1e6, pair[0].id, pair[1].id, layers[kind][i])
			}
			slices.Sort(shares)
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(math.Exp(logs/float64(len(shares))), "geomean")
			b.ReportMetric(shares[len(shares)/2], "median")
			b.ReportMetric(shares[0], "worst")
		})
	}
}
