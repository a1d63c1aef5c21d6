// Command digest prints a line for each choice that each solver proposes for the case table and
// for random problems: its estimate, its workspace, and a digest of the PTX or HIP that it generates.
// A change that should alter no kernel and no choice leaves the output the same.
//
//	go run ./internal/audit/digest [-family NAME] [-random N] [-device cpu|sm90|sm89|sm80|sm75|sm52|hip]
package main

import (
	"bytes"
	"crypto/sha256"
	"flag"
	"fmt"
	"hash"
	"log"
	"math/rand/v2"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu"
	"github.com/tenslet/tenslet/internal/cuda"
	"github.com/tenslet/tenslet/internal/cuda/cudatest"
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/optest"
	"github.com/tenslet/tenslet/internal/plan"
	"github.com/tenslet/tenslet/internal/ptx"
	"github.com/tenslet/tenslet/internal/rocm/kernel"
)

// sources digests the kernels that are loaded, less their names.
type sources struct {
	digest hash.Hash
	known  map[string][sha256.Size]byte
}

type ptxTarget struct {
	*cudatest.Simulator
	*sources
}

func (t ptxTarget) Load(key string, generate func() (*ptx.Kernel, error)) (gpu.Function, error) {
	if _, ok := t.known[key]; !ok {
		k, err := generate()
		if err != nil {
			return nil, err
		}
		t.known[key] = sha256.Sum256(bytes.ReplaceAll(k.Text(), []byte(k.Name), nil))
	}
	_, _ = fmt.Fprint(t.digest, t.known[key])
	return nil, nil //nolint:nilnil // nothing is launched
}

type hipTarget struct{ *sources }

func (hipTarget) ComputeUnits() int { return 60 }

func (t hipTarget) Load(text string) (uintptr, error) {
	_, _ = fmt.Fprint(t.digest, text)
	return 0, nil
}

// printer is a device whose solvers print what they propose.
type printer struct {
	backend.Host
	solvers []backend.Solver
}

func (printer) Info() backend.Info          { return backend.Info{} }
func (p printer) Solvers() []backend.Solver { return p.solvers }

func newPrinter(device string, solvers []backend.Solver, s *sources) (p printer) {
	for _, solver := range solvers {
		printing := solver
		printing.Propose = func(op ir.Op) ([]backend.Choice, error) {
			choices, err := solver.Propose(op)
			for _, c := range choices {
				if s.digest.Reset(); c.Build != nil && device != "cpu" {
					if _, err := c.Build(); err != nil {
						_, _ = fmt.Fprint(s.digest, "failed")
					}
				}
				fmt.Printf("%s %s %q %.6g s %d bytes %x: %s\n", device, solver.Name, c.Config, c.Seconds, c.Workspace, s.digest.Sum(nil)[:6], ir.Format(op))
			}
			return choices, err
		}
		p.solvers = append(p.solvers, printing)
	}
	return p
}

func main() {
	family, only := flag.String("family", "", "only this family"), flag.String("device", "", "only this device")
	random := flag.Int("random", 30, "random problems for each family")
	flag.Parse()
	s := &sources{digest: sha256.New()}
	onTier := func(tier ptx.Arch) []backend.Solver { return cuda.Solvers(ptxTarget{cudatest.Simulate(tier), s}) }
	for _, device := range []struct {
		name    string
		solvers []backend.Solver
	}{
		{"cpu", cpu.New(2).Solvers()}, {"sm90", onTier(ptx.Hopper)}, {"sm89", onTier(ptx.Ada)}, {"sm80", onTier(ptx.Ampere)},
		{"sm75", onTier(ptx.Turing)}, {"sm52", onTier(ptx.Maxwell)}, {"hip", kernel.Solvers(hipTarget{s})},
	} {
		p := newPrinter(device.name, device.solvers, s)
		s.known = map[string][sha256.Size]byte{}
		for _, f := range optest.Families() {
			if *only != "" && *only != device.name || *family != "" && *family != f.Name {
				continue
			}
			for _, problem := range problemsOf(f, *random) {
				op, err := ir.Parse(problem)
				if err != nil {
					log.Fatal(err)
				}
				// A refusal shows as the lack of a line.
				_, _ = plan.Select(p, ir.GraphOf(op), plan.Options{Allow: backend.AnyMathMode})
			}
		}
	}
}

func problemsOf(f optest.Family, random int) (problems []string) {
	for _, c := range f.Cases {
		problems = append(problems, c.Problem)
	}
	r := rand.New(rand.NewPCG(1, 0))
	for range random {
		problems = append(problems, f.Draw(r))
	}
	return problems
}
