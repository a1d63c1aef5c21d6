package cudnn

import (
	"encoding/json"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/compat/shim"
	"github.com/tenslet/tenslet/internal/cuda"
	"github.com/tenslet/tenslet/internal/plan"
)

// Listing a convolution's engines asks every solver, and speech and language models bring a new length to each call. So
// once a program has listed a graph of the same plan.ShapeClass, the heuristics return deferred engines, which stand for places
// in a list that is made only if it is needed. For each math mode the first has the note that it is nondeterministic,
// and asks only the solvers that were best before. The others are exactly the engines that the list would have given.

// A deferred engine's index is firstDeferred + deferredPerMode·mode + place, where mode indexes deferredModes.
// Place 0 is the nondeterministic engine, and the others are the recommended engines in order.
const (
	firstDeferred   = 2048
	deferredPerMode = 1 + maxAlternatives
)

var deferredModes = [...]backend.MathMode{backend.AnyMathMode, backend.AnyMathMode &^ backend.TF32}

// nearBest is how much slower than the best engine another may be estimated, for its solvers to be asked again.
const nearBest = 1.03

// hint is what a list of engines says about others of its class. Only the build that stored one reads it.
type hint struct {
	Choices     [len(deferredModes)][]plan.ChoiceID
	Allow       [len(deferredModes)]backend.MathMode
	NarrowTypes bool
}

type hintKey struct {
	device *cuda.Device
	class  string
}

var hints plan.Cache[hintKey, *hint]

// recall returns the class's hint, from this run of the program or an earlier one, or nil.
func (k hintKey) recall() *hint {
	h, known := hints.Lookup(k)
	if !known {
		if text, ok := k.device.Recall(k.class); !ok || json.Unmarshal(text, &h) != nil {
			return nil
		}
		hints.Set(k, h)
	}
	return h
}

// remember replaces the class's hint, and stores its first.
func (k hintKey) remember(h *hint) {
	if _, known := hints.Lookup(k); !known {
		if text, err := json.Marshal(h); err == nil {
			k.device.Remember(k.class, text)
		}
	}
	hints.Set(k, h)
}

func hintOf(recommended []*plan.Selection) *hint {
	h := &hint{NarrowTypes: multipliesNarrowTypes(recommended[0].MainOp)}
	for mode, allow := range deferredModes {
		best := recommended[slices.IndexFunc(recommended, func(s *plan.Selection) bool { return s.MathMode&^allow == 0 })]
		for _, s := range recommended {
			if s.MathMode&^best.MathMode == 0 && s.Seconds <= nearBest*best.Seconds {
				h.Choices[mode] = append(h.Choices[mode], s.Choices()...)
			}
		}
		h.Allow[mode] = best.MathMode
	}
	return h
}

// followHint prepares, for each math mode, to plan with the solvers of h. That gives nil if it would have to wait for a kernel.
func (g *operationGraph) followHint(h *hint, selector *shim.Selector) {
	g.hint, g.offersInterims = h, true
	for mode, allow := range h.Allow {
		g.hinted[mode] = sync.OnceValue(func() *plan.Plan {
			selection, err := selector.SelectAmong(h.Choices[mode], allow&deferredModes[mode]&^g.ruledOut)
			if err != nil {
				return nil
			}
			return selection.BuildIfLoaded()
		})
	}
}

// timesEngines says that the program has made several plans of one graph. Until then it is given only the best
// engines, since callers read each result's notes, which takes as long as planning.
var timesEngines atomic.Bool

func (h *hint) results() (indices []int) {
	count := len(deferredModes) * deferredPerMode
	if h.NarrowTypes { // TF32 makes no difference
		count = deferredPerMode
	}
	for i := range count {
		if i%deferredPerMode <= 1 || timesEngines.Load() {
			indices = append(indices, firstDeferred+i)
		}
	}
	return indices
}

// deferredEngine returns the engine with an index, if that is a deferred one's. It has only the facts that its notes need.
func (g *operationGraph) deferredEngine(index int) (e engine, ok bool) {
	i := index - firstDeferred
	if !g.offersInterims || i < 0 || i >= len(deferredModes)*deferredPerMode {
		return e, false
	}
	facts := engineFacts{MathMode: deferredModes[i/deferredPerMode] & backend.TF32, narrowTypes: g.hint.NarrowTypes}
	return engine{graph: g, engineFacts: facts, interim: i%deferredPerMode == 0, deferred: index}, true
}

// resolve returns the engine that e stands for, and its plan if that has been built.
func (e engine) resolve() (engine, *plan.Plan, error) {
	if e.deferred == 0 {
		return e, nil, nil
	}
	g, mode, place := e.graph, (e.deferred-firstDeferred)/deferredPerMode, (e.deferred-firstDeferred)%deferredPerMode
	if hinted := g.hinted[mode]; e.interim && hinted != nil && hinted() != nil {
		return engine{graph: g, engineFacts: factsOf(hinted().Selection)}, hinted(), nil
	}
	if err := g.needEngines(); err != nil {
		return e, nil, err
	}
	allow := deferredModes[mode]
	if !e.interim {
		allow &^= backend.Nondeterministic
	}
	// One of the recommended engines is exact. A place past the last of them stands for the last.
	allowed := slices.DeleteFunc(slices.Clone(g.engines[:g.recommended]), func(o engineFacts) bool { return o.MathMode&^allow != 0 })
	return engine{graph: g, engineFacts: allowed[min(max(place, 1), len(allowed))-1], interim: e.interim}, nil, nil
}
