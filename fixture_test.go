package tenslet_test

import (
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/tenslet/tenslet"
	"github.com/tenslet/tenslet/internal/devices/public"
)

var openTestDevice = sync.OnceValues(func() (*tenslet.Device, error) { return public.Open("") })

// fixture runs a test on TENSLET_DEVICE, or the best device present.
type fixture struct {
	*testing.T
	dev *tenslet.Device
	s   *tenslet.Stream
	rng *rand.Rand
}

func newFixture(t *testing.T) fixture {
	dev, err := openTestDevice()
	if err != nil {
		t.Fatal(err)
	}
	return fixture{t, dev, dev.Stream().With(tenslet.Options{Exact: true}), rand.New(rand.NewPCG(1, 2))}
}

func (f fixture) ok(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

// tensor repeats the values to fill a new tensor.
func (f fixture) tensor(d tenslet.Desc, values ...float64) tenslet.Tensor {
	f.Helper()
	t, err := f.dev.NewTensor(d)
	f.ok(err)
	if len(values) > 0 {
		f.ok(tenslet.Write(t, slices.Repeat(values, d.Count()/len(values))))
	}
	return t
}

func f32(dims ...int) tenslet.Desc { return tenslet.NewDesc(tenslet.F32, dims...) }

func (f fixture) vector(values ...float64) tenslet.Tensor {
	return f.tensor(f32(len(values)), values...)
}

// integers holds small ones, whose sums are exact.
func (f fixture) integers(d tenslet.Desc) tenslet.Tensor {
	values := make([]float64, d.Count())
	for i := range values {
		values[i] = float64(f.rng.IntN(5) - 2)
	}
	return f.tensor(d, values...)
}

func (f fixture) read(t tenslet.Tensor) []float64 {
	f.Helper()
	values, err := tenslet.Read[float64](t)
	f.ok(err)
	return values
}

// eval returns a new tensor of what build computes.
func (f fixture) eval(build func(g *tenslet.Graph) tenslet.Value) (out tenslet.Tensor) {
	f.Helper()
	f.ok(f.s.Do(func(g *tenslet.Graph) {
		v := build(g)
		f.ok(g.Err())
		out = f.tensor(v.Desc(), math.NaN())
		g.Store(g.Var(out), v)
	}))
	return out
}

func (f fixture) want(what string, t tenslet.Tensor, want ...float64) {
	f.Helper()
	near := func(x, y float64) bool {
		return x == y || math.Abs(x-y) <= 2e-6*math.Abs(y) || math.IsNaN(x) && math.IsNaN(y)
	}
	if got := f.read(t); !slices.EqualFunc(got, want, near) {
		f.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func (f fixture) refused(want string, err error) {
	f.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		f.Errorf("got error %v, want one with %q", err, want)
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
