// Package suite runs the case table as Go tests. Each back end's tests call it.
package suite

import (
	"hash/crc32"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"testing"

	"pgregory.net/rapid"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/optest"
	"github.com/tenslet/tenslet/internal/plan"
)

// Suite is the case table on one device.
type Suite struct {
	Device backend.Device
	// MaxSize is Small, or Large for all the cases that need little memory. With
	// TENSLET_TEST_HUGE=1 in the environment, Large extends to Huge, and on a GPU to Vast.
	MaxSize optest.Size
	// Families selects families by name; nil is all of them.
	Families []string
	// Keep, if not nil, selects the choices to check. It is also asked about each solver, with no Config.
	Keep func(plan.ChoiceID) bool
	// Parallel runs the cases concurrently, each on its own stream.
	Parallel bool

	coverage *coverage
}

var families = sync.OnceValue(optest.Families)

func (s Suite) has(family string) bool {
	return s.Families == nil || slices.Contains(s.Families, family)
}

func (s Suite) eachFamily(t *testing.T, test func(*testing.T, optest.Family)) {
	for _, family := range families() {
		if s.has(family.Name) {
			s.coverage.run(t, family.Name, func(t *testing.T) { test(t, family) })
		}
	}
}

func (s Suite) queue(t *testing.T) *plan.Queue {
	if s.Parallel {
		t.Parallel()
	}
	q, err := plan.NewQueue(s.Device)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := q.Close(); err != nil {
			t.Error(err)
		}
	})
	return q
}

// reporter is what testing.T and rapid.T share.
type reporter interface {
	Errorf(format string, args ...any)
}

func (s Suite) verify(t reporter, q *plan.Queue, c optest.Case) {
	results, err := optest.Verify(q, c, 1, s.Keep)
	if err != nil {
		t.Errorf("%s: %v", c.Problem, err)
	}
	s.coverage.add(results)
	for _, v := range results {
		if v.Err != nil {
			t.Errorf("%v: %s: %v", v.ChoiceID, c.Problem, v.Err)
		}
	}
}

// Cases checks every choice of every solver on each case. It fails
// if no case reaches a solver that the suite keeps and the device allows.
func (s Suite) Cases(t *testing.T) {
	s.coverage = require(t, s.required())
	s.eachFamily(t, func(t *testing.T, family optest.Family) { s.run(t, family.Cases) })
}

// Categories checks the edge cases of each optest.Category, and that each deterministic
// choice repeats its bits. It takes one in so many of them, or with TENSLET_TEST_HUGE=1 all.
func (s Suite) Categories(t *testing.T, oneIn int) {
	if hugeWanted() {
		oneIn = 1
	}
	s.coverage = require(t, nil)
	for _, category := range optest.Categories() {
		s.coverage.run(t, category.Name, func(t *testing.T) {
			s.eachFamily(t, func(t *testing.T, family optest.Family) { s.run(t, subsample(casesOf(category, family), oneIn)) })
		})
	}
}

// derived caches casesOf by its arguments' names, since deriving the cases takes longer than checking a sample of them.
var derived sync.Map

func casesOf(category optest.Category, family optest.Family) []optest.Case {
	derive := sync.OnceValue(func() []optest.Case { return category.Cases(family) })
	once, _ := derived.LoadOrStore([2]string{category.Name, family.Name}, derive)
	return once.(func() []optest.Case)()
}

// subsample keeps one case in so many, and of the Long ones a tenth of that, by a hash of their text.
func subsample(cases []optest.Case, oneIn int) (kept []optest.Case) {
	for _, c := range cases {
		period := oneIn
		if c.Size == optest.Long && oneIn > 1 {
			period *= 10
		}
		if c.Repeat = true; int(crc32.ChecksumIEEE([]byte(c.String()))>>1)%period == 0 {
			kept = append(kept, c)
		}
	}
	return kept
}

func hugeWanted() bool { return os.Getenv("TENSLET_TEST_HUGE") == "1" }

func (s Suite) run(t *testing.T, cases []optest.Case) {
	onHost := s.Device.Info().HostMemory
	switch {
	case s.MaxSize != optest.Large:
	case !hugeWanted():
		s.MaxSize = optest.Long
	case onHost:
		s.MaxSize = optest.Huge
	default:
		s.MaxSize = optest.Vast
	}
	for _, c := range cases {
		if c.Size <= s.MaxSize && (c.Size != optest.Far || onHost || hugeWanted()) {
			own := s
			own.Parallel = s.Parallel && c.Size != optest.Far && c.Size < optest.Huge
			s.coverage.run(t, c.String(), func(t *testing.T) { own.verify(t, own.queue(t), c) })
		}
	}
}

// Gradients checks the backward operations against finite differences.
func (s Suite) Gradients(t *testing.T) {
	s.eachFamily(t, func(t *testing.T, family optest.Family) {
		for _, g := range family.Gradients {
			t.Run(g.Name, func(t *testing.T) {
				if err := g.Check(s.queue(t), 1); err != nil {
					t.Error(err)
				}
			})
		}
	})
}

// Random checks random problems as a property test: -rapid.checks sets how
// many, and a failure is shrunk and gives its -rapid.seed.
func (s Suite) Random(t *testing.T) {
	s.coverage = require(t, nil)
	s.eachFamily(t, func(t *testing.T, family optest.Family) {
		q := s.queue(t)
		rapid.Check(t, func(t *rapid.T) {
			s.verify(t, q, optest.Case{Problem: family.Random(shrinking{t})})
		})
		// A solver that takes few problems may by chance have met none.
		const spareDraws = 200
		for i, r := 0, rand.New(rand.NewPCG(1, 2)); i < spareDraws && s.coverage.isEmpty(); i++ {
			s.verify(t, q, optest.Case{Problem: family.Random(r)})
		}
	})
}

type shrinking struct{ t *rapid.T }

func (s shrinking) IntN(n int) int { return rapid.IntRange(0, n-1).Draw(s.t, "choice") }
