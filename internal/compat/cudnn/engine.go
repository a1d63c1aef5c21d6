package cudnn

import (
	"encoding/binary"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cabi"
	"github.com/tenslet/tenslet/internal/compat/graphdesc"
	"github.com/tenslet/tenslet/internal/compat/opgraph"
	"github.com/tenslet/tenslet/internal/compat/shim"
	"github.com/tenslet/tenslet/internal/cuda"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/plan"
)

// operationGraph is a translated graph and its engines, best first. An engine is a selection of solvers.
type operationGraph struct {
	source *record
	*opgraph.Program
	device backend.Device
	// ruledOut is the math modes that the graph's compute types forbid.
	ruledOut backend.MathMode
	// engines and recommended are set once needEngines has succeeded.
	engines []engineFacts
	// recommended is the number of leading engines that the heuristics return.
	recommended int
	// selections has the engines' solvers until a plan is made. Callers keep plans by the thousand, and a plan keeps its graph.
	selections atomic.Pointer[[]*plan.Selection]
	// plans counts those made. A caller that makes several is going to time them.
	plans atomic.Int32
	// offersInterims says that each engine has an interim variant: see firstInterim.
	offersInterims bool
	// Such a graph has a hint. If that came from another graph, hinted is set and the list is deferred: see firstDeferred.
	hint   *hint
	hinted [len(deferredModes)]func() *plan.Plan
	list   func() error
}

// engineFacts is what callers can ask of an engine.
type engineFacts struct {
	ChoiceID    plan.ChoiceID
	MathMode    backend.MathMode
	narrowTypes bool // it multiplies types of under 32 bits
	Workspace   int
}

func factsOf(s *plan.Selection) engineFacts {
	return engineFacts{s.ChoiceID, s.MathMode, multipliesNarrowTypes(s.MainOp), s.Workspace}
}

const (
	// maxEngines stops short of index 23, which PyTorch's errata rules drop.
	maxEngines = 23
	// maxEngineIndex bounds the indices by which callers name the vendor's engines.
	maxEngineIndex = 255
	// Engine firstInterim+i is engine i with leave to use other kernels while its own compile, and so with the note
	// that it is nondeterministic. Only convolutions have them: callers take other forward passes to be deterministic.
	firstInterim = 1024
	// Callers that benchmark compile and time every engine that the heuristics return, so for
	// each math mode those return only a few near the best estimate.
	maxAlternatives = 4
	maxSlowdown     = 3
	// worthTF32 is the time in seconds that TF32 must save to be ranked first. Callers allow TF32 by default and
	// take the first engine, and a gain of less than a launch is hidden by host overhead.
	worthTF32 = 2e-6
)

// device is that of the handle that an attribute holds, or without one the thread's.
func (r *reader) device(name attribute) backend.Device {
	var session *shim.Session
	if r.Find(name) == nil {
		var err error
		session, err = shim.SessionOn(0)
		r.Fail(err)
	} else if h, err := cabi.Get[handle](cabi.Handle(r.Integer(name)), name.String()); err != nil {
		r.Fail(err)
	} else {
		session = h.Session
	}
	if r.Err != nil {
		return nil
	}
	return session.Device
}

func (r *reader) operationGraph() *operationGraph {
	r.Require(attrOperationgraphOps)
	g := &operationGraph{source: r.Record, device: r.device(attrOperationgraphHandle)}
	nodes := graphdesc.Linked[opgraph.Node](r, attrOperationgraphOps)
	if r.Err == nil {
		g.Program, r.Err = opgraph.Translate(nodes)
	}
	if r.Err == nil {
		g.ruledOut = g.accumulationRuledOut()
		r.Err = g.listOrDefer()
	}
	if mask, random := maskOf(r.Record); r.Err == nil && random {
		r.Err = mask.Claim(g.doubtBackward)
	}
	return g
}

func (g *operationGraph) listOrDefer() error {
	isConv := func(op ir.Op) bool { _, is := op.(*ir.Conv); return is }
	gpu, isGPU := g.device.(*cuda.Device)
	if !isGPU || !shim.OffersInterims(gpu) || !slices.ContainsFunc(g.Graph.Ops, isConv) {
		_, err := g.listEngines()
		return err
	}
	key := hintKey{gpu, plan.ShapeClass(g.Graph)}
	learn := func() (*hint, error) {
		recommended, err := g.listEngines()
		if err != nil || !isConv(recommended[0].MainOp) {
			return nil, err
		}
		h := hintOf(recommended)
		key.remember(h)
		return h, nil
	}
	h := key.recall()
	if h == nil {
		h, err := learn()
		g.hint, g.offersInterims = h, h != nil
		return err
	}
	selector, err := shim.NewSelector(g.device, g.Graph)
	g.followHint(h, selector)
	g.list = sync.OnceValue(func() error { _, err := learn(); return err })
	return err
}

// needEngines makes the list if it has been deferred.
func (g *operationGraph) needEngines() error {
	if g.list == nil {
		return nil
	}
	return g.list()
}

// listEngines returns the selections of those that it recommends.
func (g *operationGraph) listEngines() ([]*plan.Selection, error) {
	selections, recommended, err := g.selectAll()
	selections = selections[:min(len(selections), maxEngines)]
	g.recommended, g.engines = recommended, make([]engineFacts, len(selections))
	for i, s := range selections {
		g.engines[i] = factsOf(s)
	}
	g.selections.Store(&selections)
	return selections[:recommended], err
}

// selectAll selects in the loosest math mode and then in stricter ones, because callers state no math
// mode and filter by numerical notes. The best engine of each math mode is always recommended.
func (g *operationGraph) selectAll() (engines []*plan.Selection, recommended int, err error) {
	selector, err := shim.NewSelector(g.device, g.Graph)
	if err != nil {
		return nil, 0, err
	}
	var listed, rest []*plan.Selection
	for _, allow := range []backend.MathMode{backend.AnyMathMode, backend.TF32 | backend.Winograd, backend.Nondeterministic, 0} {
		allow &^= g.ruledOut
		selection, err := selector.Select(allow)
		if err != nil && engines == nil {
			return nil, 0, err
		} else if err != nil {
			continue
		}
		if selection.MathMode&backend.TF32 != 0 {
			exact, err := selector.Select(allow &^ backend.TF32)
			if err == nil && exact.Seconds <= selection.Seconds+worthTF32 {
				engines = addEngine(engines, exact)
			}
		}
		if slices.Contains(listed, selection) {
			continue
		}
		listed = append(listed, selection)
		for i, o := range selection.Alternatives() {
			if near := i < maxAlternatives && o.Seconds <= maxSlowdown*selection.Seconds; near {
				engines = addEngine(engines, o)
			} else {
				rest = append(rest, o)
			}
		}
	}
	recommended = len(engines)
	for _, o := range rest {
		engines = addEngine(engines, o)
	}
	return engines, recommended, nil
}

// takeSelection returns an engine's solvers. After the graph's first plan it must select again.
func (e engine) takeSelection() (_ *plan.Selection, err error) {
	var selections []*plan.Selection
	if kept := e.graph.selections.Swap(nil); kept != nil {
		selections = *kept
	} else if selections, _, err = e.graph.selectAll(); err != nil {
		return nil, err
	}
	i := slices.IndexFunc(selections, func(s *plan.Selection) bool { return s.ChoiceID == e.ChoiceID && s.MathMode == e.MathMode })
	if i < 0 { // tuning has changed an expansion's math mode since
		return shim.Select(e.graph.device, e.graph.Graph, plan.Options{Allow: e.MathMode})
	}
	return selections[i], nil
}

func addEngine(engines []*plan.Selection, o *plan.Selection) []*plan.Selection {
	if slices.ContainsFunc(engines, func(e *plan.Selection) bool { return e.ChoiceID == o.ChoiceID && e.MathMode == o.MathMode }) {
		return engines
	}
	return append(engines, o)
}

// fallback is the index of the exact engine that needs the least workspace, for callers short of memory.
func (g *operationGraph) fallback() int {
	best := 0
	for i, e := range g.engines {
		if b := g.engines[best]; e.MathMode == 0 && (b.MathMode != 0 || e.Workspace < b.Workspace) {
			best = i
		}
	}
	return best
}

// substitute is the index of the engine used when a caller names one of the vendor's, by an index that this graph lacks
// or with knobs. Callers do that for determinism, so it is the best exact, deterministic engine.
func (g *operationGraph) substitute() int {
	return max(slices.IndexFunc(g.engines, func(e engineFacts) bool { return e.MathMode == 0 }), 0)
}

func (g *operationGraph) substituteConfig() (*record, error) {
	if err := g.needEngines(); err != nil {
		return nil, err
	}
	return g.configOf(g.substitute())
}

func (r *reader) heuristics() {
	r.Require(attrEngineheurMode)
	g := graphdesc.Required[*operationGraph](r, attrEngineheurOperationGraph)
	if r.Err != nil {
		return
	}
	var indices []int
	switch {
	case r.Integer(attrEngineheurMode) == int(heurModeFallback):
		r.Fail(g.needEngines())
		indices = []int{g.fallback()}
	case g.list != nil:
		indices = g.hint.results()
	default:
		indices = g.results()
	}
	configs := make([]*record, 0, len(indices))
	for _, i := range indices {
		config, err := g.configOf(i)
		r.Fail(err)
		configs = append(configs, config)
	}
	r.PutLinks(attrEngineheurResults, configs...)
}

// results lists the indices that the heuristics return. The best engines with and without TF32 follow their interim variants.
func (g *operationGraph) results() []int {
	indices := make([]int, 0, g.recommended+2)
	for i, e := range g.engines[:g.recommended] {
		isBest := !slices.ContainsFunc(g.engines[:i], func(o engineFacts) bool { return (o.MathMode^e.MathMode)&backend.TF32 == 0 })
		if g.offersInterims && isBest {
			indices = append(indices, firstInterim+i)
		}
		indices = append(indices, i)
	}
	return indices
}

// configOf makes the finalized engine configuration that a caller could make for engine i.
func (g *operationGraph) configOf(i int) (*record, error) {
	e, config := &record{Kind: backendEngineDescriptor}, &record{Kind: backendEnginecfgDescriptor}
	e.PutLinks(attrEngineOperationGraph, g.source)
	e.PutIntegers(attrEngineGlobalIndex, typeInt64, i)
	config.PutLinks(attrEnginecfgEngine, e)
	if err := finalize(e); err != nil {
		return nil, err
	}
	return config, finalize(config)
}

type engine struct {
	graph *operationGraph
	engineFacts
	interim bool
	// deferred is the index of a deferred engine, or 0.
	deferred int
}

func (g *operationGraph) listedEngine(i int) (engine, error) {
	interim := g.offersInterims && firstInterim <= i && i < firstInterim+maxEngines
	if interim {
		i -= firstInterim
	}
	if i < 0 || i > maxEngineIndex {
		return engine{}, failf(statusBadParamOutOfBound, "engine index %d is outside 0 to %d", i, maxEngineIndex)
	}
	if err := g.needEngines(); err != nil {
		return engine{}, err
	}
	if i >= len(g.engines) {
		i = g.substitute()
	}
	return engine{graph: g, engineFacts: g.engines[i], interim: interim}, nil
}

func (r *reader) engine() engine {
	r.Require(attrEngineGlobalIndex)
	g, i := graphdesc.Required[*operationGraph](r, attrEngineOperationGraph), r.Integer(attrEngineGlobalIndex)
	if r.Err != nil {
		return engine{}
	}
	e, isDeferred := g.deferredEngine(i)
	if !isDeferred {
		if e, r.Err = g.listedEngine(i); r.Err != nil {
			return engine{}
		}
	}
	if shim.HasCUDAGraphs(g.device) && g.Exchange == nil {
		r.PutIntegers(attrEngineBehaviorNote, typeBehaviorNote, int(behaviorNoteSupportsCudaGraphNativeApi))
	}
	r.PutIntegers(attrEngineNumericalNote, typeNumericalNote, e.notes()...)
	return e
}

// workspaceBytes leaves room for alignment: cudnn-frontend puts its own tensors first in the workspace.
func (e engine) workspaceBytes() int {
	if e.Workspace == 0 {
		return 0
	}
	return e.Workspace + backend.Alignment
}

func (e engine) notes() (notes []int) {
	if e.MathMode&backend.TF32 != 0 || !e.graph.device.Info().HostMemory && e.narrowTypes {
		notes = append(notes, int(numericalNoteTensorCore))
	}
	if e.MathMode&backend.Nondeterministic != 0 || e.interim {
		notes = append(notes, int(numericalNoteNondeterministic))
	}
	if e.MathMode&backend.Winograd != 0 {
		notes = append(notes, int(numericalNoteWinograd))
	}
	return notes
}

func multipliesNarrowTypes(op ir.Op) bool {
	var scratch [ir.UsualOperands]ir.Operand
	return op != nil && ir.FLOPs(op) > 0 && ir.AppendOperands(scratch[:0], op)[0].Type.Size() < 4
}

// engineConfig is only an engine, since engines have no knobs.
type engineConfig struct{ engine }

// knobChoice is a setting of one of the vendor's knobs.
type knobChoice struct{}

func (r *reader) engineConfig() engineConfig {
	e := graphdesc.Required[engine](r, attrEnginecfgEngine)
	if knobs := graphdesc.Linked[knobChoice](r, attrEnginecfgKnobChoices); len(knobs) > 0 && r.Err == nil {
		// The link changes too, since callers read the notes through it.
		substitute, err := e.graph.substituteConfig()
		if r.Fail(err); err == nil {
			r.Put(*substitute.Find(attrEnginecfgEngine))
			e = graphdesc.Required[engine](r, attrEnginecfgEngine)
		}
	}
	if r.Err == nil {
		r.PutIntegers(attrEnginecfgSharedMemoryUsed, typeInt32, 0)
	}
	return engineConfig{e}
}

// deferredAttribute computes a graph's count of engines or a configuration's workspace, which may need the list of engines.
func deferredAttribute(r *record) (data []byte, err error) {
	var value int
	switch parsed := r.Parsed.(type) {
	case *operationGraph:
		err = parsed.needEngines()
		value = len(parsed.engines)
	case engineConfig:
		var e engine
		e, _, err = parsed.resolve()
		value = e.workspaceBytes()
	}
	return binary.LittleEndian.AppendUint64(nil, uint64(value)), err
}
