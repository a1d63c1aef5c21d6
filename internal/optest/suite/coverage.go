package suite

import (
	"errors"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/isa"
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/optest"
	"github.com/tenslet/tenslet/internal/plan"
	"github.com/tenslet/tenslet/internal/ptx"
)

// oldestTier lists the NVIDIA solvers that do not apply on every tier.
var oldestTier = map[string]ptx.Arch{
	"dense.mma": ptx.Turing, "dense.multistage": ptx.Turing, "dense.relayout": ptx.Turing, "cuda.depthwise.banded": ptx.Ampere, "cuda.narrow-groups": ptx.Ampere,
	"attention.mma": ptx.Turing, "attention.widen": ptx.Ampere,
	"dense.wgmma": ptx.Hopper, "dense.inplace": ptx.Hopper, "dense.patch": ptx.Hopper, "dense.stem": ptx.Turing,
	"attention.wgmma": ptx.Hopper, "attention.fused": ptx.Hopper, "cuda.fused-steps": ptx.Turing,
	"dense.bf16x6": ptx.Hopper, "dense.narrow": ptx.Turing, "dense.adjoint": ptx.Turing, "dense.blocked-wgrad": ptx.Turing,
	"dense.promoted": ptx.Ada, "dense.scaled": ptx.Turing, "dense.scaled-relayout": ptx.Turing,
	"mixed.mma": ptx.Turing, "mixed.fma": ptx.Turing, "mixed.relayout": ptx.Turing, "mixed.wgmma": ptx.Hopper,
}

// leastSize lists the solvers that refuse Small cases.
var leastSize = map[string]optest.Size{"dense.adjoint": optest.Large, "dense.blocked-wgrad": optest.Large, "dense.slices": optest.Huge}

// innerSolvers gives the family of each solver whose operations arise only inside expansions.
var innerSolvers = map[string]string{
	"cpu.recurrence": "sequence", "cuda.recurrence": "sequence", "cuda.fused-steps": "sequence", "cuda.repack": "sequence",
	"cuda.sorted-put": "index", "hip.sorted-put": "index",
}

// applies reports whether any problem line can reach a solver on the device's hardware.
func applies(device backend.Device, solver string) bool {
	if strings.HasPrefix(solver, "dense.indirect") {
		return false // its operands hold device addresses; cuBLASLt's TestGroupsOnGPUs checks it
	}
	if target, ok := device.(gpu.Target); ok {
		arch := target.Limits().Arch
		if solver == "dense.tma-mma" {
			return target.Limits().PortableTMA
		}
		if solver == "dense.narrow-bf16x6" { // the cards for HPC have the tensor cores' rate that it needs
			return arch >= ptx.Ampere && target.Limits().F64TensorRate > 0
		}
		return arch >= oldestTier[solver]
	}
	if solver == "cpu.scaled" || solver == "cpu.dot" {
		return isa.Active() != isa.Portable && (solver == "cpu.scaled" || isa.Active() != isa.NEON || isa.HasDotProduct())
	}
	return solver != "cpu.quads" || isa.Active() == isa.AVX512 && isa.HasVNNI()
}

// coverage records the solvers that a test has checked against the oracle.
type coverage struct {
	mu      sync.Mutex
	solvers map[string]bool
	// filtered says that -run or -skip left some cases out.
	filtered bool
}

func (c *coverage) add(results []optest.Result) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, r := range results {
		for _, name := range r.Solvers {
			c.solvers[name] = true
		}
	}
}

func (c *coverage) isEmpty() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.solvers) == 0
}

// run is t.Run, and notes a subtest that is filtered out, unless c is nil.
func (c *coverage) run(t *testing.T, name string, test func(*testing.T)) {
	started := false
	t.Run(name, func(t *testing.T) {
		started = true
		test(t)
	})
	if !started && c != nil {
		c.filtered = true
	}
}

// require makes t fail, once its subtests have ended, if it has checked no choice or missed one of the solvers.
func require(t *testing.T, solvers []string) *coverage {
	c := &coverage{solvers: map[string]bool{}}
	t.Cleanup(func() {
		missed := slices.DeleteFunc(solvers, func(name string) bool { return c.solvers[name] })
		switch {
		case c.filtered || t.Failed():
		case len(missed) > 0:
			t.Errorf("no case was checked with %v", missed)
		case len(c.solvers) == 0:
			t.Error("no case was checked with any solver")
		}
	})
	return c
}

// required lists the solvers that the suite's cases must reach: those that it keeps, of its own families.
func (s Suite) required() (names []string) {
	for _, solver := range s.Device.Solvers() {
		if applies(s.Device, solver.Name) && s.MaxSize >= leastSize[solver.Name] && (s.Keep == nil || s.Keep(plan.ChoiceID{Solver: solver.Name})) && s.covers(solver) {
			names = append(names, solver.Name)
		}
	}
	return names
}

// covers reports whether a solver is for the suite's families, or for none at all, which must not go unseen.
func (s Suite) covers(solver backend.Solver) bool {
	elsewhere := false
	for family, ops := range smallOps() {
		if innerSolvers[solver.Name] == family || slices.ContainsFunc(ops, func(op ir.Op) bool {
			_, err := solver.Propose(op)
			return !errors.Is(err, backend.ErrOtherOp)
		}) {
			if s.has(family) {
				return true
			}
			elsewhere = true
		}
	}
	return !elsewhere
}

// smallOps holds the Small cases of each family that write something.
var smallOps = sync.OnceValue(func() map[string][]ir.Op {
	ops := map[string][]ir.Op{}
	for _, family := range families() {
		for _, c := range family.Cases {
			if op, err := ir.Parse(c.Problem); err == nil && c.Size == optest.Small && !ir.WritesNothing(op) {
				ops[family.Name] = append(ops[family.Name], op)
			}
		}
	}
	return ops
})
