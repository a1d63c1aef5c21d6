package optest

import (
	"strings"
	"testing"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/plan"
	"github.com/tenslet/tenslet/internal/ref"
)

// faulty is the oracle with a fault added after each matmul.
type faulty struct {
	backend.Device
	fault func(c ref.View, f *backend.Frame)
}

func (d *faulty) Solvers() []backend.Solver {
	return []backend.Solver{backend.SolverOf("faulty", 1, func(m *ir.Matmul) ([]backend.Choice, error) {
		launch := func(f *backend.Frame) error {
			err := ref.Apply(m, ref.Env{Frame: f})
			d.fault(ref.Env{Frame: f}.View(&m.C), f)
			return err
		}
		return []backend.Choice{{Workspace: 8, Build: func() (backend.Kernel, error) { return backend.Kernel{Launch: launch}, nil }}}, nil
	})}
}

func TestFaultsAreCaught(t *testing.T) {
	for want, fault := range map[string]func(ref.View, *backend.Frame){
		"on real numbers: c[1 2]": func(c ref.View, _ *backend.Frame) { c.Set(ir.F16.Round(c.Get(1, 2)), 1, 2) },
		"c[0 0] is NaN":           func(c ref.View, f *backend.Frame) { c.Set(ir.F32.Load(f.Workspace), 0, 0) },
		"byte 12 of c's buffer":   func(c ref.View, _ *backend.Frame) { c.Set(0, 0, 3) },
		"byte -4 of c's buffer":   func(c ref.View, _ *backend.Frame) { c.Set(0, 0, -1) },
		"of a's buffer":           func(_ ref.View, f *backend.Frame) { ir.F32.Store(f.Buffers[0], 9) },
		"outside the workspace":   func(_ ref.View, f *backend.Frame) { ir.U8.Store(unsafe.Add(f.Workspace, 8), 0) },
	} {
		q, _ := plan.NewQueue(&faulty{ref.Device(), fault})
		verdicts, err := Verify(q, Case{Problem: "matmul a=f32[2,9] b=f32[9,3] c=f32[2,3]:(4,1)"}, 1, nil)
		if err != nil || verdicts[0].Err == nil || !strings.Contains(verdicts[0].Err.Error(), want) {
			t.Errorf("got %v, %v; want %q", verdicts, err, want)
		}
	}
}
