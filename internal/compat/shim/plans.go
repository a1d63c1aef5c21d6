package shim

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cabi/report"
	"github.com/tenslet/tenslet/internal/graph"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/plan"
	"github.com/tenslet/tenslet/internal/tunedb"
)

// Select is TrySelect with the tuning database's rankings.
func Select(device backend.Device, g *ir.Graph, options plan.Options) (*plan.Selection, error) {
	return TrySelect(device, g, tunedb.WithRankings(device, options))
}

// TrySelect optimises a graph and selects its solvers, with exactly these options. A refusal names the problem, for the report.
func TrySelect(device backend.Device, g *ir.Graph, options plan.Options) (*plan.Selection, error) {
	return selectPlan(device, g, options, "")
}

// selectPlan takes the family of the graph, or "" for those of its operations.
func selectPlan(device backend.Device, g *ir.Graph, options plan.Options, family string) (*plan.Selection, error) {
	s, err := newSelector(device, g, family)
	if err != nil {
		return nil, err
	}
	return s.selectWith(options)
}

// Selector is Select for one graph in many math modes, at little more than the cost of one.
type Selector struct {
	device            backend.Device
	source, optimised *ir.Graph
	planners          []*plan.Planner
	selections        []*plan.Selection
}

// NewSelector optimises a graph, or refuses it.
func NewSelector(device backend.Device, g *ir.Graph) (*Selector, error) {
	return newSelector(device, g, "")
}

func newSelector(device backend.Device, g *ir.Graph, family string) (*Selector, error) {
	if err := backend.CheckHeadroom(); err != nil {
		return nil, err
	}
	if err := checkPolicy(device, g, family); err != nil {
		return nil, cmp.Or(g.Validate(), refuse(g, err))
	}
	optimised, err := graph.Compile(g, graph.Options{})
	if err != nil {
		return nil, err
	}
	return &Selector{device: device, source: g, optimised: optimised.Graph}, nil
}

// Select returns an earlier call's selection if the two modes differ in nothing that a solver offers.
func (s *Selector) Select(allow backend.MathMode) (*plan.Selection, error) {
	if i := slices.IndexFunc(s.planners, func(p *plan.Planner) bool { return p.Allow == allow || p.SameUnder(allow) }); i >= 0 {
		return s.selections[i], nil
	}
	return s.selectWith(tunedb.WithRankings(s.device, plan.Options{Allow: allow}))
}

// SelectAmong is Select with plan.Options.Among. It is safe for concurrent use, and Select does not reuse its answers.
func (s *Selector) SelectAmong(choices []plan.ChoiceID, allow backend.MathMode) (*plan.Selection, error) {
	fresh := Selector{device: s.device, source: s.source, optimised: s.optimised}
	return fresh.selectWith(tunedb.WithRankings(s.device, plan.Options{Allow: allow, Among: choices}))
}

func (s *Selector) selectWith(options plan.Options) (*plan.Selection, error) {
	options.CopyInputs = !plan.IsOneCall(s.source)
	var planner *plan.Planner
	if s.planners == nil {
		planner = plan.NewPlanner(s.device, options)
	} else {
		planner = s.planners[0].Under(options)
	}
	selection, err := planner.Select(s.optimised)
	if err == nil {
		if err := checkSolvers(s.device, selection); err != nil {
			return nil, refuse(s.source, err)
		}
		s.planners, s.selections = append(s.planners, planner), append(s.selections, selection)
	} else if errors.Is(err, plan.ErrUnsupported) {
		err = refuse(s.source, err)
	}
	return selection, err
}

// Build compiles a selection, and records the compile time in the report.
func Build(selection *plan.Selection) (*plan.Plan, error) {
	if err := backend.CheckHeadroom(); err != nil {
		return nil, err
	}
	start := time.Now()
	p, err := selection.Pruned().Build()
	report.Compiled(time.Since(start))
	return p, markExecution(err)
}

// SelectFor selects solvers by their estimates, in the default math mode, for the graph that describe builds.
func SelectFor(device backend.Device, describe func(*ir.Graph) error) (*plan.Selection, error) {
	return selectFor(device, describe, 0, "")
}

func selectFor(device backend.Device, describe func(*ir.Graph) error, allow backend.MathMode, family string) (*plan.Selection, error) {
	g := &ir.Graph{}
	if err := describe(g); err != nil {
		return nil, err
	}
	return selectPlan(device, g, plan.Options{Allow: allow}, family)
}

type deviceKey[K comparable] struct {
	device backend.Device
	key    K
}

// Cache holds a value for each device and key. Clients recreate their descriptors for each call, so keys are
// the descriptors' contents. The zero value is an empty cache, safe for concurrent use.
type Cache[K comparable, V any] struct {
	cache plan.Cache[deviceKey[K], outcome[V]]
}

type outcome[V any] struct {
	value   V
	refusal error
}

// Lookup is Get for a value that is there already. It copies a key, which may have a kilobyte, only once.
func (c *Cache[K, V]) Lookup(s *Session, key *K) (V, bool) {
	var full deviceKey[K]
	full.device, full.key = s.Device, *key
	found, ok := c.cache.LookupAt(&full)
	return found.value, ok && found.refusal == nil
}

// Get returns the value for the session's device and key, calling create if there is none.
// A refusal is kept too, since `tenslet exec` meets it again on each call that it hands over.
func (c *Cache[K, V]) Get(s *Session, key K, create func() (V, error)) (V, error) {
	if value, ok := c.Lookup(s, &key); ok {
		return value, nil
	}
	found, err := c.cache.Get(deviceKey[K]{s.Device, key}, func() (outcome[V], error) {
		value, err := create()
		if IsRefusal(err) {
			return outcome[V]{refusal: err}, nil
		}
		return outcome[V]{value: value}, err
	})
	return found.value, cmp.Or(err, found.refusal)
}

// Plans is a Cache of plans.
type Plans[K comparable] struct {
	// Allow is the math mode of the plans.
	Allow backend.MathMode
	// Family, if not "", is the one of Families that the plans are in, whatever their operations.
	Family string
	cache  Cache[K, *plan.Plan]
}

// Lookup is Get for a plan that is there already.
func (p *Plans[K]) Lookup(s *Session, key *K) (*plan.Plan, bool) { return p.cache.Lookup(s, key) }

// Get returns the plan for key. describe must depend on nothing but the key.
func (p *Plans[K]) Get(s *Session, key K, describe func(*ir.Graph) error) (*plan.Plan, error) {
	return p.cache.Get(s, key, func() (*plan.Plan, error) {
		chosen, err := selectFor(s.Device, describe, p.Allow, p.Family)
		if err != nil {
			return nil, err
		}
		return Build(chosen)
	})
}
