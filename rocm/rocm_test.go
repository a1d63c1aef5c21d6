package rocm_test

import (
	"errors"
	"slices"
	"testing"

	"github.com/tenslet/tenslet"
	"github.com/tenslet/tenslet/internal/rocm/standin"
	"github.com/tenslet/tenslet/rocm"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func TestOtherDevicesAreRefused(t *testing.T) {
	if _, err := rocm.Open(-1); !errors.Is(err, rocm.ErrUnavailable) {
		t.Errorf("Open(-1): %v", err)
	}
	x := must(tenslet.FromSlice(tenslet.CPU(), []float32{1}))
	_, errAddress := rocm.Address(x)
	_, errStream := rocm.AdoptStream(tenslet.CPU(), 0)
	_, errTensor := rocm.AdoptTensor(nil, 256, x.Desc())
	if errAddress == nil || errStream == nil || errTensor == nil {
		t.Error(errAddress, errStream, errTensor)
	}
}

func TestOnStandIns(t *testing.T) {
	if !standin.InChild(t, func() []string { return standin.Build(t, 6).Env() }) {
		return
	}
	dev := must(rocm.Open(must(rocm.Count()) - 1))
	x, w := must(tenslet.FromSlice(dev, []float32{1, 2, 3}, 1, 1, 3)), must(tenslet.FromSlice(dev, []float32{1, 10}, 1, 1, 2))
	owner := must(tenslet.FromSlice(dev, []float32{7, 0, 0}))
	y, s := must(rocm.AdoptTensor(dev, must(rocm.Address(owner))+4, tenslet.NewDesc(tenslet.F32, 1, 1, 2))), must(rocm.AdoptStream(dev, 0))
	err := s.Do(func(g *tenslet.Graph) { g.Store(g.Var(y), g.Conv(g.Var(x), g.Var(w), tenslet.Conv{}).Scale(2).ReLU()) })
	if err := errors.Join(err, s.Close()); err != nil {
		t.Fatal(err)
	}
	if got := must(tenslet.Read[float32](owner)); !slices.Equal(got, []float32{7, 42, 64}) {
		t.Errorf("got %v", got)
	}
	if err := dev.Close(); err != nil {
		t.Fatal(err)
	}
	if _, err := tenslet.Read[float32](owner); err == nil {
		t.Error("read from a closed device")
	}
}
