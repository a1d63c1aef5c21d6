package plan

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/background"
	"github.com/tenslet/tenslet/internal/logging"
)

// A compilation takes tens or hundreds of milliseconds. Until it ends, a plan of kernels that are already
// loaded may serve, if its estimate is within interimSlowdown times the selection's plus interimSeconds.
const (
	interimSlowdown = 2
	interimSeconds  = 1e-3
	// interimWorkspace is what it may need however little the selection does. The queue supplies what the caller has not.
	interimWorkspace = 32 << 20
)

// compilers leaves most cores to the caller.
var compilers = make(chan struct{}, 2)

// Interim stands for a plan whose kernels are being compiled in the background. It is safe for concurrent use.
// The two plans sum in different orders, so results may change in their last bits when one takes over.
type Interim struct {
	current         atomic.Pointer[Plan]
	final           func() (*Plan, error)
	queued, settled atomic.Bool
}

// BuildSoon is Build for s.Pruned, but returns an Interim instead if that spares a wait for a compilation.
func (s *Selection) BuildSoon() (*Plan, *Interim, error) {
	pruned := s.Pruned()
	p, err := pruned.build(false)
	if !isNotLoaded(err) {
		return p, nil, err
	}
	if p = s.loadedSubstitute(); p == nil {
		p, err = pruned.Build()
		return p, nil, err
	}
	i := &Interim{final: Lazy(pruned.Build)}
	i.current.Store(p)
	i.Current()
	return nil, i, nil
}

// BuildIfLoaded is Build for s.Pruned, but returns nil if that would have to wait for a kernel, or fails.
func (s *Selection) BuildIfLoaded() *Plan {
	p, err := s.Pruned().build(false)
	if err != nil {
		return nil
	}
	return p
}

func isNotLoaded(err error) bool {
	_, is := errors.AsType[*backend.NotLoadedError](err)
	return is
}

// Current returns the best plan that is ready.
func (i *Interim) Current() *Plan {
	if !i.settled.Load() && !i.queued.Swap(true) {
		background.Go(func(ctx context.Context) {
			defer i.queued.Store(false) // a job that was cancelled starts again at the next run
			select {
			case compilers <- struct{}{}:
				defer func() { <-compilers }()
			case <-ctx.Done():
			}
			if ctx.Err() == nil {
				i.Final()
			}
		})
	}
	return i.current.Load()
}

// Settled reports whether Current has stopped changing.
func (i *Interim) Settled() bool { return i.settled.Load() }

// Final waits for the plan that was selected. If that cannot be built, the interim one stays.
func (i *Interim) Final() *Plan {
	if !i.settled.Load() {
		if p, err := i.final(); err == nil {
			i.current.Store(p)
		} else {
			logging.Errorf("a slower kernel stays in use: %v", err)
		}
		i.settled.Store(true)
	}
	return i.current.Load()
}

// loadedSubstitute returns the fastest plan that needs no compilation and no looser arithmetic than s, if it is tolerable.
func (s *Selection) loadedSubstitute() *Plan {
	search := substitution{
		allow: s.MathMode | backend.Nondeterministic, workspace: max(s.Workspace, interimWorkspace),
		seconds: interimSlowdown*s.Seconds + interimSeconds, found: map[*problem]*candidate{},
	}
	other := *s
	if other.root = search.schedule(s.root); other.root == nil {
		return nil
	}
	if other.summarise(); other.Seconds > search.seconds || other.Workspace > search.workspace {
		return nil
	}
	return other.BuildIfLoaded()
}

// substitution is a search among the candidates that a selection has kept.
type substitution struct {
	allow     backend.MathMode
	workspace int
	seconds   float64
	found     map[*problem]*candidate
}

// schedule returns s with a loaded candidate for each step, or nil.
func (search *substitution) schedule(s *schedule) *schedule {
	other := *s
	other.steps = slices.Clone(s.steps)
	for i := range other.steps {
		st := &other.steps[i]
		if st.chosen = search.candidate(st.problem); st.chosen == nil {
			return nil
		}
	}
	other.layOut()
	return &other
}

func (search *substitution) candidate(p *problem) *candidate {
	best, known := search.found[p]
	if known {
		return best
	}
	for _, c := range p.candidates {
		// Substitutes within an expansion only make it slower.
		if c.MathMode&^search.allow != 0 || c.Seconds > search.seconds || best != nil && c.Seconds >= best.Seconds {
			continue
		}
		if c = search.loaded(c); c != nil && c.Workspace <= search.workspace && (best == nil || c.Seconds < best.Seconds) {
			best = c
		}
	}
	search.found[p] = best
	return best
}

// loaded returns c, or a variant of its expansion, if that builds at once and prepares nothing.
func (search *substitution) loaded(c *candidate) *candidate {
	if c.expansion == nil {
		if c.Prepared > 0 || (&kernel{candidate: c}).build(false) != nil {
			return nil
		}
		return c
	}
	variant := *c
	if variant.expansion = search.schedule(c.expansion); variant.expansion == nil || c.expansion.constants != nil {
		return nil
	}
	before, _ := c.expansion.totals()
	after, mode := variant.expansion.totals()
	variant.Seconds, variant.MathMode, variant.Workspace = c.Seconds+after-before, c.MathMode|mode, variant.expansion.workspace
	return &variant
}
