package cuda_test

import (
	"errors"
	"fmt"
	"log"
	"slices"
	"testing"

	"github.com/tenslet/tenslet"
	"github.com/tenslet/tenslet/cuda"
)

func ExampleOpen() {
	dev, err := cuda.Open(0)
	if errors.Is(err, cuda.ErrUnavailable) {
		dev = tenslet.CPU()
	} else if err != nil {
		log.Fatal(err)
	}
	a, _ := tenslet.FromSlice(dev, []float32{1, 2, 3, 4}, 2, 2)
	c, _ := dev.NewTensor(a.Desc())
	if err := dev.Stream().Matmul(c, a, a.T(), tenslet.Epilogue{}); err != nil {
		log.Fatal(err)
	}
	fmt.Println(tenslet.Read[float32](c))
	// Output: [5 11 11 25] <nil>
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func TestOtherDevicesAreRefused(t *testing.T) {
	if _, err := cuda.Open(-1); !errors.Is(err, cuda.ErrUnavailable) {
		t.Errorf("Open(-1): %v", err)
	}
	x := must(tenslet.FromSlice(tenslet.CPU(), []float32{1}))
	if _, err := cuda.Address(x); err == nil {
		t.Error("a CPU tensor has a GPU address")
	}
	for _, dev := range []*tenslet.Device{nil, tenslet.CPU()} {
		if _, err := cuda.AdoptStream(dev, 0); err == nil {
			t.Error("adopted a stream")
		}
		if _, err := cuda.AdoptTensor(dev, 256, x.Desc()); err == nil {
			t.Error("adopted memory")
		}
	}
}

func TestAdoptedStreamAndMemory(t *testing.T) {
	dev, err := cuda.Open(0)
	if err != nil {
		t.Skip(err)
	}
	owner := must(tenslet.FromSlice(dev, []float32{1, 2, 3, 4, 5}))
	tail := must(cuda.AdoptTensor(dev, must(cuda.Address(owner))+4, tenslet.NewDesc(tenslet.F32, 4)))
	s := must(cuda.AdoptStream(dev, 0))
	err = s.Do(func(g *tenslet.Graph) { g.Store(g.Var(tail), g.Var(tail).Scale(10)) })
	if err := errors.Join(err, s.Close(), tail.Free()); err != nil {
		t.Fatal(err)
	}
	if got := must(tenslet.Read[float32](owner)); !slices.Equal(got, []float32{1, 20, 30, 40, 50}) {
		t.Errorf("got %v", got)
	}
	if err := tenslet.CPU().Stream().Copy(owner, owner); err == nil {
		t.Error("the CPU accepted a GPU's tensor")
	}
	if err := dev.Close(); err != nil {
		t.Fatal(err)
	}
	if _, err := tenslet.Read[float32](owner); err == nil {
		t.Error("read from a closed device")
	}
}

// The tensors add up to more than any card holds, and none is freed by hand.
func TestOutOfMemoryAndDroppedTensors(t *testing.T) {
	dev, err := cuda.Open(0)
	if err != nil {
		t.Skip(err)
	}
	if _, err := dev.NewTensor(tenslet.NewDesc(tenslet.F32, 1<<40)); !errors.Is(err, tenslet.ErrOutOfMemory) {
		t.Errorf("4 TB: %v", err)
	}
	for range 1200 {
		x := must(dev.NewTensor(tenslet.NewDesc(tenslet.F32, 1<<26)))
		if got := must(tenslet.Read[float32](x.Slice(0, 1<<26-1, 1<<26))); got[0] != 0 {
			t.Fatalf("a new tensor holds %v", got)
		}
	}
	if err := dev.Close(); err != nil {
		t.Error(err)
	}
}
