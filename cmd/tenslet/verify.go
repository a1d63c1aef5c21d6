package main

import (
	"errors"
	"fmt"
	"hash/fnv"
	"iter"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"

	"github.com/spf13/cobra"

	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/optest"
	"github.com/tenslet/tenslet/internal/plan"
)

func init() { commands = append(commands, newVerifyCommand) }

type verifyFlags struct {
	problemFlags
	random, jobs int
	seed         uint64
	families     []string
	size         string
}

func newVerifyCommand(a *app) *cobra.Command {
	var f verifyFlags
	c := &cobra.Command{
		Use:   "verify [PROBLEM...]",
		Short: "Check every kernel of the device against the float64 oracle",
		Long: `Verify runs every kernel that accepts a problem, on small integers and on real
numbers, with poisoned outputs and guard bytes. With no problem it runs the
built-in table of cases and gradients, or --random ones. A failure prints its
problem, which verify accepts again with the same --seed.

` + problemHelp,
		RunE: func(_ *cobra.Command, args []string) error { return f.run(a, args) },
	}
	f.addTo(c)
	c.Flags().IntVar(&f.random, "random", 0, "check this many random problems")
	c.Flags().Uint64Var(&f.seed, "seed", 1, "seed of the random problems and data")
	c.Flags().StringSliceVar(&f.families, "family", nil, "only these families: "+strings.Join(familyNames(), ", "))
	c.Flags().StringVar(&f.size, "size", "large", "the largest cases of the table to run: small, large or huge (gigabytes)")
	c.Flags().IntVarP(&f.jobs, "jobs", "j", 1, "problems checked at once")
	a.addJSONFlag(c)
	return c
}

func familyNames() (names []string) {
	for _, family := range optest.Families() {
		names = append(names, family.Name)
	}
	return names
}

// check is a case, or else a gradient.
type check struct {
	optest.Case
	gradient *optest.Gradient
}

type verifyFailure struct {
	Problem string `json:"problem"`
	Solver  string `json:"solver,omitempty"`
	Error   string `json:"error"`
}

type verifyReport struct {
	Version  int             `json:"version"`
	Device   string          `json:"device"`
	Seed     uint64          `json:"seed"`
	Problems int             `json:"problems"`
	Kernels  int             `json:"kernels"`
	Failures []verifyFailure `json:"failures"`
}

func (f *verifyFlags) run(a *app, args []string) error {
	if f.random < 0 || f.jobs < 1 || f.jobs > 256 {
		return fmt.Errorf("--random is %d and --jobs %d; they must be at least 0, and from 1 to 256", f.random, f.jobs)
	}
	q, err := a.openQueue()
	if err != nil {
		return err
	}
	checks, total, err := f.checks(a, args, q)
	if err != nil {
		return err
	}
	queues := make(chan *plan.Queue, f.jobs)
	for range f.jobs {
		own, err := plan.NewQueue(q.Device)
		if err != nil {
			return err
		}
		a.closers = append(a.closers, own.Close)
		queues <- own
	}
	report := verifyReport{Version: 1, Device: q.Device.Info().Name, Seed: f.seed, Problems: total, Failures: []verifyFailure{}}
	bar := a.newProgress(total)
	var running sync.WaitGroup
	var reporting sync.Mutex
	for c := range checks {
		q := <-queues
		running.Go(func() {
			kernels, failures := c.run(q, f.seed)
			reporting.Lock()
			defer reporting.Unlock()
			report.Kernels, report.Failures = report.Kernels+kernels, append(report.Failures, failures...)
			for _, failure := range failures {
				bar.clear()
				a.printf("FAIL '%s'\n     %s\n", failure.Problem, strings.TrimPrefix(failure.Solver+": "+failure.Error, ": "))
			}
			bar.next(c.String())
			queues <- q
		})
	}
	running.Wait()
	bar.clear()
	a.printf("%s: %d problems, %d kernel checks, %d failures\n", report.Device, total, report.Kernels, len(report.Failures))
	if err := a.printJSON(report); err != nil || len(report.Failures) == 0 {
		return err
	}
	return exitStatus(1)
}

// run draws the data from the seed and the problem's text alone, so that a failure can be repeated by itself.
func (c check) run(q *plan.Queue, seed uint64) (kernels int, failures []verifyFailure) {
	if c.gradient != nil {
		if err := c.gradient.Check(q, seed); err != nil {
			failures = append(failures, verifyFailure{Problem: c.Name, Error: err.Error()})
		}
		return 1, failures
	}
	hash := fnv.New64a()
	if op, err := ir.Parse(c.Problem); err == nil {
		hash.Write([]byte(ir.Format(op)))
	}
	verdicts, err := optest.Verify(q, c.Case, seed^hash.Sum64(), nil)
	if err != nil {
		verdicts = []optest.Verdict{{Err: err}}
	}
	for _, v := range verdicts {
		if v.Err != nil {
			failures = append(failures, verifyFailure{c.Problem, v.Pick.String(), v.Err.Error()})
		}
	}
	return len(verdicts), failures
}

func (f *verifyFlags) checks(a *app, args []string, q *plan.Queue) (iter.Seq[check], int, error) {
	var list []check
	if len(args) > 0 || f.file != "" {
		if f.random > 0 {
			return nil, 0, errors.New("give either problems or --random, not both")
		}
		problems, err := f.problems(a, args, q.Device.Info())
		for _, p := range problems {
			list = append(list, check{Case: optest.Case{Problem: ir.Format(p.Op)}})
		}
		return slices.Values(list), len(list), err
	}
	families, err := f.chosenFamilies()
	if err != nil || f.random > 0 {
		return f.randomChecks(families), f.random, err
	}
	size := slices.Index([]string{"small", "large", "huge"}, f.size)
	if size < 0 {
		return nil, 0, fmt.Errorf("--size is %.30q, not small, large or huge", f.size)
	}
	for _, family := range families {
		for _, c := range family.Cases {
			if c.Size <= optest.Size(size) {
				list = append(list, check{Case: c})
			}
		}
		for _, g := range family.Gradients {
			list = append(list, check{optest.Case{Name: "gradient of " + g.Name}, &g})
		}
	}
	return slices.Values(list), len(list), nil
}

func (f *verifyFlags) chosenFamilies() ([]optest.Family, error) {
	for _, name := range f.families {
		if !slices.Contains(familyNames(), name) {
			return nil, fmt.Errorf("--family %.30q is not one of %s", name, strings.Join(familyNames(), ", "))
		}
	}
	families := slices.DeleteFunc(optest.Families(), func(family optest.Family) bool {
		return len(f.families) > 0 && !slices.Contains(f.families, family.Name) || f.random > 0 && family.Random == nil
	})
	if len(families) == 0 {
		return nil, errors.New("none of those families has random problems")
	}
	return families, nil
}

// randomChecks takes the families in turn.
func (f *verifyFlags) randomChecks(families []optest.Family) iter.Seq[check] {
	return func(yield func(check) bool) {
		for i := range f.random {
			problem := families[i%len(families)].Random(rand.New(rand.NewPCG(f.seed, uint64(i))))
			if !yield(check{Case: optest.Case{Problem: problem}}) {
				return
			}
		}
	}
}
