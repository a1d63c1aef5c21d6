package cudnn

import (
	"slices"
	"sync"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cabi"
	"github.com/tenslet/tenslet/internal/compat/front"
	"github.com/tenslet/tenslet/internal/compat/graphdesc"
	"github.com/tenslet/tenslet/internal/compat/opgraph"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/plan"
)

// operationGraph is a translated graph and its engines, best first. An engine is an outline.
type operationGraph struct {
	source *record
	*opgraph.Program
	device  backend.Device
	engines []*plan.Outline
	// recommended is how many of the first engines the heuristics give.
	recommended int
}

const (
	// maxEngines stops short of index 23, which PyTorch's errata rules drop.
	maxEngines = 23
	// Callers that benchmark compile and time all that the heuristics give, so
	// those give, for each set of liberties, only a few near the best estimate.
	maxRivals   = 4
	maxSlowdown = 3
	// worthTF32 is the seconds that rounding to TF32 must save for the heuristics to put it first. Callers
	// allow it by default and take the first engine, and a gain of less than a launch is lost in the host's time.
	worthTF32 = 2e-6
)

// device is that of the handle that an attribute holds, or without one the thread's.
func (r *reader) device(name attribute) backend.Device {
	var session *front.Session
	if r.find(name) == nil {
		var err error
		session, err = front.SessionOn(0)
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
	g := &operationGraph{source: r.record, device: r.device(attrOperationgraphHandle)}
	nodes := graphdesc.Meanings[opgraph.Node](r, attrOperationgraphOps)
	if r.Err == nil {
		g.Program, r.Err = opgraph.Translate(nodes)
	}
	if r.Err == nil {
		r.Err = g.listEngines()
	}
	r.putIntegers(attrOperationgraphEngineGlobalCount, typeInt64, len(g.engines))
	return g
}

// listEngines plans with every liberty, and then with fewer: nobody says what is allowed, and
// callers choose by the notes. The best engine for each set of liberties is always kept.
func (g *operationGraph) listEngines() error {
	var rest []*plan.Outline
	for _, allow := range []backend.Numerics{backend.AnyNumerics, backend.TF32 | backend.Winograd, backend.Nondeterministic, 0} {
		outline, err := front.Sketch(g.device, g.Graph, plan.Options{Allow: allow})
		if err != nil && g.engines == nil {
			return err
		} else if err != nil {
			continue
		}
		if outline.Numerics&backend.TF32 != 0 {
			exact, err := front.Sketch(g.device, g.Graph, plan.Options{Allow: allow &^ backend.TF32})
			if err == nil && exact.Seconds <= outline.Seconds+worthTF32 {
				g.engines = addEngine(g.engines, exact)
			}
		}
		for i, o := range outline.Alternatives() {
			if near := i < maxRivals && o.Seconds <= maxSlowdown*outline.Seconds; near {
				g.engines = addEngine(g.engines, o)
			} else {
				rest = append(rest, o)
			}
		}
	}
	g.recommended = len(g.engines)
	for _, o := range rest {
		g.engines = addEngine(g.engines, o)
	}
	g.engines = g.engines[:min(len(g.engines), maxEngines)]
	return nil
}

func addEngine(engines []*plan.Outline, o *plan.Outline) []*plan.Outline {
	if slices.ContainsFunc(engines, func(e *plan.Outline) bool { return e.Pick == o.Pick && e.Numerics == o.Numerics }) {
		return engines
	}
	return append(engines, o)
}

// fallback is the index of the exact engine that needs the least workspace, for callers short of memory.
func (g *operationGraph) fallback() int {
	best := 0
	for i, e := range g.engines {
		if b := g.engines[best]; e.Numerics == 0 && (b.Numerics != 0 || e.Workspace < b.Workspace) {
			best = i
		}
	}
	return best
}

func (r *reader) heuristics() {
	r.Require(attrEngineheurMode)
	g := graphdesc.Required[*operationGraph](r, attrEngineheurOperationGraph)
	if r.Err != nil {
		return
	}
	var configs []*record
	for i := range g.engines {
		if isFallback := r.Integer(attrEngineheurMode) == int(heurModeFallback); isFallback && i == g.fallback() || !isFallback && i < g.recommended {
			config, err := g.configOf(i)
			r.Fail(err)
			configs = append(configs, config)
		}
	}
	r.putLinks(attrEngineheurResults, configs...)
}

// configOf makes the finalized engine configuration that a caller could make for engine i.
func (g *operationGraph) configOf(i int) (*record, error) {
	e, config := &record{kind: backendEngineDescriptor, offered: true}, &record{kind: backendEnginecfgDescriptor, offered: true}
	e.putLinks(attrEngineOperationGraph, g.source)
	e.putIntegers(attrEngineGlobalIndex, typeInt64, i)
	config.putLinks(attrEnginecfgEngine, e)
	if err := e.finalize(); err != nil {
		return nil, err
	}
	return config, config.finalize()
}

type engine struct {
	graph *operationGraph
	*plan.Outline
}

func (r *reader) engine() engine {
	r.Require(attrEngineGlobalIndex)
	g, i := graphdesc.Required[*operationGraph](r, attrEngineOperationGraph), r.Integer(attrEngineGlobalIndex)
	if r.Err == nil && (i < 0 || i >= len(g.engines)) {
		r.Fail(failf(statusBadParamOutOfBound, "engine %d of %d", i, len(g.engines)))
	}
	if r.Err != nil {
		return engine{}
	}
	e := engine{g, g.engines[i]}
	r.putIntegers(attrEngineNumericalNote, typeNumericalNote, e.notes()...)
	return e
}

func (e engine) notes() (notes []int) {
	if e.Numerics&backend.TF32 != 0 || !e.graph.device.Info().HostMemory && multipliesNarrowTypes(e.Principal) {
		notes = append(notes, int(numericalNoteTensorCore))
	}
	if e.Numerics&backend.Nondeterministic != 0 {
		notes = append(notes, int(numericalNoteNondeterministic))
	}
	if e.Numerics&backend.Winograd != 0 {
		notes = append(notes, int(numericalNoteWinograd))
	}
	return notes
}

func multipliesNarrowTypes(op ir.Op) bool {
	return op != nil && ir.FLOPs(op) > 0 && ir.Operands(op)[0].Type.Size() < 4
}

// engineConfig is an engine, there being no knobs to turn.
type engineConfig struct{ engine }

func (r *reader) engineConfig() engineConfig {
	e := graphdesc.Required[engine](r, attrEnginecfgEngine)
	if knobs := r.find(attrEnginecfgKnobChoices); knobs != nil && knobs.count() > 0 {
		r.Fail(cabi.Unsupportedf("%d knobs are chosen, but engines have none", knobs.count()))
	}
	if r.Err == nil {
		r.putIntegers(attrEnginecfgWorkspaceSize, typeInt64, e.Workspace)
		r.putIntegers(attrEnginecfgSharedMemoryUsed, typeInt32, 0)
	}
	return engineConfig{e}
}

type executionPlan struct {
	engine
	built *plan.Plan

	// refits serve the runs on other devices, and those whose numbers, passed by value, are not what raising attention assumed.
	mu     sync.Mutex
	refits []refit
}

type refit struct {
	device  backend.Device
	program *opgraph.Program
	built   *plan.Plan
}

// maxRefits bounds the plans kept for a caller whose window keeps changing.
const maxRefits = 16

func (p *executionPlan) refit(device backend.Device, pack *opgraph.Pack) (refit, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	// The literal program holds for any pack, so it must not hide a fused one.
	fits := func(r refit) bool { return r.device == device && r.program != p.graph.Literal && r.program.Holds(pack) }
	if i := slices.IndexFunc(p.refits, fits); i >= 0 {
		return p.refits[i], nil
	}
	r := refit{device: device, program: p.graph.Program}
	if !r.program.Holds(pack) {
		r.program = p.graph.Refit(pack)
	}
	if i := slices.IndexFunc(p.refits, func(old refit) bool { return old.device == device && old.program == r.program }); i >= 0 {
		return p.refits[i], nil
	}
	outline, err := front.Sketch(device, r.program.Graph, plan.Options{Allow: p.Numerics})
	if err != nil {
		return r, err
	}
	if r.built, err = front.Build(outline); err == nil {
		p.refits = append(p.refits[max(len(p.refits)+1-maxRefits, 0):], r)
	}
	return r, err
}

func (r *reader) executionPlan() *executionPlan {
	if r.find(attrExecutionPlanEngineConfig) == nil && r.find(attrExecutionPlanJsonRepresentation) != nil {
		r.Fail(r.deserialise())
	}
	p := &executionPlan{engine: graphdesc.Required[engineConfig](r, attrExecutionPlanEngineConfig).engine}
	if r.Err == nil {
		p.built, r.Err = front.Build(p.Outline)
	}
	if r.Err != nil {
		return nil
	}
	r.putIntegers(attrExecutionPlanWorkspaceSize, typeInt64, p.Workspace)
	return p
}

// variantPack holds its whole descriptor, since PyTorch makes one for each execution.
type variantPack struct {
	opgraph.Pack
	workspace unsafe.Pointer

	record   record
	settings [3]setting
	room     [9]uint64 // for four tensors
}

func newVariantPack() *record {
	p := new(variantPack)
	room := unsafe.Slice((*byte)(unsafe.Pointer(&p.room)), unsafe.Sizeof(p.room))
	p.record = record{kind: backendVariantPackDescriptor, settings: p.settings[:0], room: room, meaning: p}
	return &p.record
}

// wordsOf views a setting's elements, which are of eight bytes.
func wordsOf[T any](s *setting) []T {
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(s.data))), len(s.data)/8)
}

func (p *variantPack) finalize() error {
	uids, pointers := p.record.find(attrVariantPackUniqueIds), p.record.find(attrVariantPackDataPointers)
	switch {
	case uids == nil || pointers == nil:
		return cabi.Badf("%v and %v must both be set", attrVariantPackUniqueIds, attrVariantPackDataPointers)
	case len(uids.data) != len(pointers.data):
		return cabi.Badf("the variant pack has %d numbers and %d addresses", uids.count(), pointers.count())
	}
	p.UIDs, p.Pointers = wordsOf[int64](uids), wordsOf[unsafe.Pointer](pointers)
	if workspace := p.record.find(attrVariantPackWorkspace); workspace != nil {
		p.workspace = wordsOf[unsafe.Pointer](workspace)[0]
	}
	p.record.finalized = true
	return nil
}

func finalizedAs[T any](h cabi.Handle, name string) (meaning T, err error) {
	d, err := lookUp(h, name)
	if err != nil {
		return meaning, err
	}
	meaning, ok := d.meaning.(T)
	if !d.finalized {
		err = failf(statusBadParamNotFinalized, "%s is not finalized", name)
	} else if !ok {
		err = failf(statusBadParamDescriptorType, "%s is a %v", name, d.kind)
	}
	return meaning, err
}

func backendExecute(h *handle, planHandle, packHandle cabi.Handle) error {
	p, err := finalizedAs[*executionPlan](planHandle, "executionPlan")
	if err != nil {
		return err
	}
	pack, err := finalizedAs[*variantPack](packHandle, "variantPack")
	if err != nil {
		return err
	}
	r := refit{p.graph.device, p.graph.Program, p.built}
	if r.device != h.Device || !r.program.Holds(&pack.Pack) {
		if r, err = p.refit(h.Device, &pack.Pack); err != nil {
			return err
		}
	}
	const usual = 16
	args := plan.Args{Workspace: pack.workspace, WorkspaceBytes: p.Workspace}
	if args.Buffers, args.Scalars, err = r.program.Bind(&pack.Pack, make(memory, 0, usual), make([]float64, 0, usual)); err != nil {
		return err
	}
	return h.Run(r.built, &args)
}
