package gpu

import (
	"errors"
	"fmt"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/ptx"
)

// Generator is a kernel's configuration: a value whose fields decide all of its
// code, and that holds no sizes, strides or scalars. Those are fields of P, the
// kernel's parameters, so that a new shape compiles nothing. The configuration
// printed with %T and %v is the kernel's key, so it holds no pointers.
type Generator[P any] interface {
	// Name is the entry point's name, which profilers show after "tenslet_".
	Name() string
	Generate(b *ptx.Builder, p *P)
}

// Program is one launch of a kernel.
type Program[P any] struct {
	Kernel Generator[P]
	Grid   Grid
	// Params holds what is known when planning.
	Params P
	// Bind adds the run's addresses and scalars to a copy of Params.
	Bind func(p *P, f *backend.Frame) error
	// Reverse, if not nil, makes a launch go through its tensors from their ends, with the same result. It is
	// used after a launch that went forwards, so that this one starts on what that one has left in the L2 cache.
	Reverse func(p *P)
}

// Build compiles the kernel, unless the target has it already.
func (p *Program[P]) Build(t Target) (backend.Kernel, error) {
	return p.BuildRepeated(t, 1, func(*P, int) {})
}

// BuildRepeated is Build for a kernel that each run launches count times. Bind
// runs once, and vary changes the parameters before launch i.
func (p *Program[P]) BuildRepeated(t Target, count int, vary func(p *P, i int)) (backend.Kernel, error) {
	if p.Grid[0] >= 1<<31 || max(p.Grid[1], p.Grid[2]) > MaxGridYZ {
		return backend.Kernel{}, fmt.Errorf("a grid of %v blocks is too large", p.Grid)
	}
	function, err := t.Load(keyOf(p.Kernel), func() (*ptx.Kernel, error) {
		layout := new(P)
		b := ptx.New("tenslet_"+p.Kernel.Name(), t.Limits().Arch, layout)
		p.Kernel.Generate(b, layout)
		return b.Finish()
	})
	if err != nil {
		return backend.Kernel{}, err
	}
	grid := Grid{max(p.Grid[0], 1), max(p.Grid[1], 1), max(p.Grid[2], 1)}
	return backend.Kernel{Launch: func(f *backend.Frame) error {
		stream, ok := f.Stream.(Stream)
		if !ok {
			return errors.New("the stream is not an NVIDIA device's")
		}
		params := (*P)(stream.Staging())
		*params = p.Params
		err := p.Bind(params, f)
		if f.WentForwards = p.Reverse == nil || !f.WentForwards; !f.WentForwards {
			p.Reverse(params)
		}
		for i := 0; i < count && err == nil; i++ {
			vary(params, i)
			err = function.Launch(stream, grid)
		}
		return err
	}}, nil
}

// Step is a Program of any parameter type.
type Step interface {
	Build(t Target) (backend.Kernel, error)
}

// Steps returns a Choice's Build for programs that are launched in order.
func Steps(t Target, steps ...Step) func() (backend.Kernel, error) {
	return func() (backend.Kernel, error) {
		if len(steps) == 1 {
			return steps[0].Build(t)
		}
		kernels := make([]backend.Kernel, len(steps))
		for i, step := range steps {
			var err error
			if kernels[i], err = step.Build(t); err != nil {
				return backend.Kernel{}, err
			}
		}
		return backend.Kernel{Launch: func(f *backend.Frame) error {
			for _, k := range kernels {
				if err := k.Launch(f); err != nil {
					return err
				}
			}
			return nil
		}}, nil
	}
}
