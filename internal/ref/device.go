package ref

import (
	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/ir"
)

// Device returns the oracle as a back end, for testing what lies above back ends.
func Device() backend.Device { return device{} }

type device struct{ backend.Host }

func (device) Info() backend.Info {
	return backend.Info{Kind: "ref", Name: "float64 oracle", Fingerprint: "ref", HostMemory: true}
}

func (device) Solvers() []backend.Solver {
	return []backend.Solver{{Name: "ref", Propose: func(op ir.Op) ([]backend.Choice, error) {
		launch := func(f *backend.Frame) error { return Apply(op, Env{Frame: f}) }
		return []backend.Choice{{Build: func() (backend.Kernel, error) { return backend.Kernel{Launch: launch}, nil }}}, nil
	}}}
}
