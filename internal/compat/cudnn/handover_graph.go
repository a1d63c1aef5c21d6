package cudnn

import (
	"bytes"
	"cmp"
	"errors"
	"math"
	"slices"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cabi"
	"github.com/tenslet/tenslet/internal/cabi/handover"
	"github.com/tenslet/tenslet/internal/compat/graphdesc"
	"github.com/tenslet/tenslet/internal/compat/opgraph"
	"github.com/tenslet/tenslet/internal/compat/shim"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/plan"
)

// A backend descriptor is a list of attributes, which is replayed to the vendor's library when it is needed there.
// Engines do not carry over, so for a plan of tenslet's the vendor's heuristics choose again.

// twinBuilder replays one descriptor, with all that it links to.
type twinBuilder struct {
	*handover.Call
	twins map[*record]uint64
	// workspace, if not 0, replaces a variant pack's.
	workspace uint64
	// These are for the plan that is being chosen: the handle of its graph, and the most workspace that it may need.
	graphHandle cabi.Handle
	limit       int
}

// Replay implements handover.Replayer.
func (d *backendDesc) Replay(c *handover.Call) (uint64, error) {
	return (&twinBuilder{Call: c}).record(d.record)
}

func (p *twinBuilder) link(r *record) (uint64, error) {
	if twin, ok := p.twins[r]; ok {
		return twin, nil
	} else if handover.Adopted(r.Owner) != nil {
		return p.Twin(r.Owner)
	}
	twin, err := p.record(r)
	if err == nil && p.twins == nil {
		p.twins = map[*record]uint64{r: twin}
	} else if err == nil {
		p.twins[r] = twin
	}
	return twin, err
}

func (p *twinBuilder) record(r *record) (twin uint64, err error) {
	switch parsed := r.Parsed.(type) {
	case engineConfig:
		err = p.chooseConfig(parsed.engine, math.MaxInt, func(config uint64) error {
			defer p.Discard(p.Mark())
			twin = config
			_, err := p.planOf(config)
			return err
		})
		return twin, err
	case *executionPlan:
		// Only sendExecute can give the vendor more workspace than the program was told of.
		limit := parsed.workspaceBytes()
		if _, executing := p.Context(); executing != nil {
			limit = max(limit, maxScratch)
		}
		err = p.chooseConfig(parsed.engine, limit, func(config uint64) (err error) {
			twin, err = p.planOf(config)
			return err
		})
		return twin, err
	}
	twin, err = p.create(r.Kind)
	for i := 0; err == nil && i < len(r.Settings); i++ {
		if s := &r.Settings[i]; isCallers(r, s) {
			err = p.setting(twin, s)
		}
	}
	if err == nil && p.workspace != 0 && r.Kind == backendVariantPackDescriptor {
		err = p.setWord(twin, attrVariantPackWorkspace, typeVoidPtr, p.workspace)
	}
	if err == nil && r.Finalized {
		err = p.Vendor("cudnnBackendFinalize", twin)
	}
	return twin, err
}

// isCallers tells an attribute that the caller set from a result of finalizing.
func isCallers(r *record, s *setting) bool {
	return !r.IsReadOnly(s.Name) && (s.Type != typeChar || !bytes.HasPrefix(s.Data, []byte(emptyDocument)))
}

func (p *twinBuilder) create(k kind) (uint64, error) {
	return p.Create("cudnnBackendCreateDescriptor", uint64(k), 0)
}

func (p *twinBuilder) set(twin uint64, name attribute, t valueType, count int, array uint64) error {
	return p.Vendor("cudnnBackendSetAttribute", twin, uint64(name), uint64(t), uint64(count), array)
}

func (p *twinBuilder) setWord(twin uint64, name attribute, t valueType, word uint64) error {
	return p.set(twin, name, t, 1, handover.Address(p.Call, &word))
}

func (p *twinBuilder) setting(twin uint64, s *setting) error {
	switch {
	case s.Type == typeBackendDescriptor:
		links := make([]uint64, len(s.Links))
		for i, link := range s.Links {
			var err error
			if links[i], err = p.link(link); err != nil {
				return err
			}
		}
		return p.set(twin, s.Name, s.Type, len(links), handover.Array(p.Call, links))
	case s.Type == typeHandle:
		h, err := p.Twin(p.contextOr(elementsOf[cabi.Handle](s)[0]))
		if err != nil {
			return err
		}
		return p.setWord(twin, s.Name, s.Type, h)
	case s.Name == attrTensorConstantValue:
		return p.setWord(twin, s.Name, s.Type, handover.Array(p.Call, s.Data))
	case s.Name == attrVariantPackOverrideShapes || s.Name == attrVariantPackOverrideStrides:
		return p.set(twin, s.Name, s.Type, 1, handover.Address(p.Call, vectorsOf(elementsOf[axisList](s))))
	}
	return p.set(twin, s.Name, s.Type, s.Count(), handover.Array(p.Call, s.Data))
}

// contextOr prefers the handle of the call, since the one that a graph was made with may be gone.
func (p *twinBuilder) contextOr(recorded cabi.Handle) cabi.Handle {
	if h, context := p.Context(); context != nil {
		return h
	}
	return recorded
}

// vectorsOf undoes copyVectors. Each array has a spare element, so that its end is a valid pointer.
func vectorsOf(lists []axisList) *cppVector[cppVector[int]] {
	inner := make([]cppVector[int], len(lists)+1)
	for i, list := range lists {
		values := append(slices.Clone(list.values[:list.rank]), 0)
		inner[i] = cppVector[int]{&values[0], &values[list.rank], &values[list.rank]}
	}
	return &cppVector[cppVector[int]]{&inner[0], &inner[len(lists)], &inner[len(lists)]}
}

func get[T any](p *twinBuilder, twin uint64, name attribute, t valueType, values []T) ([]T, error) {
	count := new(int)
	err := p.Vendor("cudnnBackendGetAttribute", twin, uint64(name), uint64(t), uint64(len(values)), handover.Address(p.Call, count), handover.Array(p.Call, values))
	return values[:min(*count, len(values))], err
}

// maxConfigs is how many of the results of each of the vendor's heuristics are tried.
const maxConfigs = 32

// chooseConfig offers accept the vendor's configurations for an engine's graph, best first, but for those with looser
// numerics than the engine's or more workspace than the limit, until it takes one.
func (p *twinBuilder) chooseConfig(e engine, limit int, accept func(config uint64) error) error {
	if e.graph.Exchange != nil {
		return errors.New("its peers expect tenslet's statistics")
	} else if _, random := maskOf(e.graph.source); random && !p.Trial {
		return handover.ErrStateIsOurs
	}
	p.limit, p.graphHandle = limit, cabi.Handle(e.graph.source.Integer(attrOperationgraphHandle))
	search := func() error {
		graph, err := p.link(e.graph.source)
		if err != nil {
			return err
		}
		err = errors.New("the vendor's library has no engine with the same numerics")
		for _, mode := range []backendHeurMode{heurModeA, heurModeFallback} {
			configs, failure := p.heuristics(graph, mode)
			err = cmp.Or(failure, err)
			for _, config := range configs {
				mark := p.Mark()
				if p.isAsStrict(config, e) {
					if err = accept(config); err == nil {
						return nil
					}
				}
				p.Discard(mark)
			}
		}
		return err
	}
	if h, err := cabi.Get[handle](p.contextOr(p.graphHandle), ""); err == nil {
		return h.OutsideCapture(search)
	}
	return search()
}

func (p *twinBuilder) heuristics(graph uint64, mode backendHeurMode) ([]uint64, error) {
	heuristic, err := p.create(backendEngineheurDescriptor)
	if err != nil {
		return nil, err
	}
	err = cmp.Or(p.setWord(heuristic, attrEngineheurOperationGraph, typeBackendDescriptor, graph), p.setWord(heuristic, attrEngineheurMode, typeHeurMode, uint64(mode)))
	if err == nil {
		err = p.Vendor("cudnnBackendFinalize", heuristic)
	}
	configs := make([]uint64, maxConfigs)
	for i := 0; err == nil && i < len(configs); i++ {
		configs[i], err = p.create(backendEnginecfgDescriptor)
	}
	if err != nil {
		return nil, err
	}
	if configs, err = get(p, heuristic, attrEngineheurResults, typeBackendDescriptor, configs); err != nil {
		return nil, err
	}
	return configs, nil
}

// isAsStrict reads a configuration's notes as PyTorch does.
func (p *twinBuilder) isAsStrict(config uint64, e engine) bool {
	theirs, err := p.create(backendEngineDescriptor)
	if err == nil {
		_, err = get(p, config, attrEnginecfgEngine, typeBackendDescriptor, []uint64{theirs})
	}
	if err != nil {
		return false
	}
	notes, err := get(p, theirs, attrEngineNumericalNote, typeNumericalNote, make([]backendNumericalNote, 32))
	return err == nil && !slices.ContainsFunc(notes, func(note backendNumericalNote) bool {
		switch note {
		case numericalNoteTensorCore:
			return e.MathMode&backend.TF32 == 0 && !e.narrowTypes && slices.ContainsFunc(e.graph.Graph.Ops, multiplies)
		case numericalNoteNondeterministic:
			return e.MathMode&backend.Nondeterministic == 0 && !findsOnlyExtremes(e.graph.Graph)
		default:
			return note == numericalNoteDownConvertInputs
		}
	})
}

func multiplies(op ir.Op) bool { return ir.FLOPs(op) > 0 }

// findsOnlyExtremes reports whether a graph has minima or maxima, and otherwise only maps. The order of the vendor's atomics cannot change those.
func findsOnlyExtremes(g *ir.Graph) (found bool) {
	for _, op := range g.Ops {
		if r, ok := op.(*ir.Reduce); ok && (r.By == ir.Min || r.By == ir.Max) {
			found = true
		} else if _, ok := op.(*ir.Map); !ok {
			return false
		}
	}
	return found
}

func (p *twinBuilder) planOf(config uint64) (uint64, error) {
	twin, err := p.create(backendExecutionPlanDescriptor)
	h, errHandle := p.Twin(p.contextOr(p.graphHandle))
	if err = cmp.Or(err, errHandle); err != nil {
		return 0, err
	}
	if h != 0 {
		err = p.setWord(twin, attrExecutionPlanHandle, typeHandle, h)
	}
	if err = cmp.Or(err, p.setWord(twin, attrExecutionPlanEngineConfig, typeBackendDescriptor, config)); err != nil {
		return 0, err
	}
	if err := p.Vendor("cudnnBackendFinalize", twin); err != nil {
		return 0, err
	}
	bytes, err := p.workspaceOf(twin)
	if err == nil && bytes > p.limit {
		err = errors.New("the vendor's plans need too much workspace")
	}
	return twin, err
}

func (p *twinBuilder) workspaceOf(plan uint64) (int, error) {
	bytes := []int{0}
	_, err := get(p, plan, attrExecutionPlanWorkspaceSize, typeInt64, bytes)
	return bytes[0], err
}

func recordOf(h cabi.Handle) *record {
	object, _ := cabi.Lookup(h)
	if d, ok := object.(*backendDesc); ok {
		return d.record
	}
	return nil
}

// sendExecute gives the twin of one of tenslet's plans the workspace that it needs.
func sendExecute(c *handover.Call) error {
	r, pack := recordOf(c.Handle("executionPlan")), recordOf(c.Handle("variantPack"))
	if r == nil || !r.Finalized {
		return c.Send()
	}
	ours, isPlan := r.Parsed.(*executionPlan)
	if !isPlan {
		return c.Send()
	}
	if _, random := maskOf(ours.graph.source); random && !c.Trial {
		return handover.ErrStateIsOurs
	}
	p := &twinBuilder{Call: c}
	twin, err := c.Twin(c.Handle("executionPlan"))
	if err != nil {
		return err
	}
	bytes, err := p.workspaceOf(twin)
	switch {
	case err != nil:
		return err
	case bytes <= ours.workspaceBytes() && !c.Trial || bytes == 0:
		return c.Send()
	case pack == nil || handover.Adopted(c.Handle("variantPack")) != nil:
		return errors.New("the vendor's plan needs more workspace than the variant pack has")
	}
	if p.workspace, err = c.Scratch(uint64(bytes)); err != nil {
		return err
	}
	if twin, err = p.record(pack); err != nil {
		return err
	}
	c.Replace("variantPack", twin)
	return c.Send()
}

// sendSetAttribute also keeps the sizes and links of a descriptor that the vendor has taken over, for maskOf.
func sendSetAttribute(c *handover.Call) error {
	if err := graphdesc.SendSetAttribute(c); err != nil {
		return err
	}
	r, count, array := recordOf(c.Handle("descriptor")), c.Arg("elementCount"), c.Pointer("arrayOfElements")
	switch s := (setting{Name: attribute(c.Arg("attributeName")), Type: valueType(c.Arg("attributeType"))}); {
	case r == nil || r.Finalized:
	case s.Type == typeBackendDescriptor:
		for _, h := range handlesAt(array, count) {
			s.Links = append(s.Links, cmp.Or(recordOf(h), &record{}))
		}
		r.Put(s)
	case s.Name == attrTensorDimensions:
		s.Data = slices.Clone(unsafe.Slice((*byte)(array), count*8))
		r.Put(s)
	}
	return nil
}

// handlesAt views an array of handles, which is empty if it is invalid.
func handlesAt(array unsafe.Pointer, count uint64) []cabi.Handle {
	handles, _ := cabi.Slice((*cabi.Handle)(array), int(count), "")
	return handles
}

// sendGetAttribute hands over a GetAttribute call. The vendor fills the caller's own descriptors, and so takes them over.
func sendGetAttribute(c *handover.Call) error {
	handles := handlesAt(c.Pointer("arrayOfElements"), c.Arg("requestedElementCount"))
	if valueType(c.Arg("attributeType")) != typeBackendDescriptor || len(handles) == 0 {
		return c.Send()
	}
	twins, err := c.Twins(unsafe.Pointer(&handles[0]), len(handles))
	if err != nil {
		return err
	}
	c.Replace("arrayOfElements", twins)
	if err := c.Send(); err != nil {
		return err
	}
	for _, h := range handles {
		handover.Adopt(h, c.Reason())
	}
	return nil
}

// sendFinalize keeps a graph that draws a mask with the library that draws the other masks of its shape.
func sendFinalize(c *handover.Call) error {
	if r := recordOf(c.Handle("descriptor")); r != nil && r.Kind == backendOperationgraphDescriptor {
		if mask, random := maskOf(r); random {
			if err := mask.Cede(c.Reason()); err != nil {
				return err
			}
		}
	}
	return c.Send()
}

// doubtBackward says why tenslet might not serve another graph that must draw the same mask as g. Only attention's is foreseeable.
func (g *operationGraph) doubtBackward() error {
	for _, op := range g.source.Links(attrOperationgraphOps) {
		if a, ok := op.Parsed.(*opgraph.Attention); ok {
			if err := a.CheckBackward(); err != nil {
				return err
			}
		}
	}
	for _, op := range g.Graph.Ops {
		switch a := op.(type) {
		case *ir.AttentionBackward:
			return nil
		case *ir.Attention:
			if _, err := shim.Select(g.device, ir.GraphOf(backwardOf(a)), plan.Options{}); err != nil {
				return cabi.Unsupportedf("the backward pass could not be served: %v", err) //nolint:errorlint // the reason is this refusal
			}
			return nil
		}
	}
	return cabi.Unsupportedf("it draws random numbers outside a fused attention, which another graph may have to draw again")
}

func backwardOf(a *ir.Attention) ir.Op {
	like := func(t ir.Tensor) ir.Tensor { return ir.Tensor{Desc: t.Packed()} }
	in := a.AttentionInputs
	if s := a.Sizes(); !in.IsPadded() { // a backward graph pads them first
		in.K.Desc, in.V.Desc = ir.Packed(a.K.Type, s.Batch, s.KVHeads, s.Keys, s.HeadDim), ir.Packed(a.V.Type, s.Batch, s.KVHeads, s.Keys, s.ValueHeadDim)
		in.KVCache = ir.KVCache{}
	}
	return ir.AssignBuffers(ir.Clone(&ir.AttentionBackward{
		AttentionInputs: in, O: a.O, DO: ir.Tensor{Desc: a.O.As(a.Q.Type)}, LogSumExp: ir.Tensor{Desc: a.StatisticsDesc()},
		DQ: like(a.Q), DK: like(in.K), DV: like(in.V),
	}))
}

// maskOf returns the key of the dropout mask that a graph draws, if any. Attention's forward and
// backward graphs must draw the same one, and have only its batch, heads and queries to be matched by.
func maskOf(graph *record) (mask handover.State, random bool) {
	for _, op := range graph.Links(attrOperationgraphOps) {
		for _, draws := range [...]struct{ seed, shape attribute }{
			{attrOperationRngYdesc, attrOperationRngYdesc},
			{attrOperationSdpaFwdDropoutSeedDesc, attrOperationSdpaFwdQdesc}, {attrOperationSdpaBwdDropoutSeedDesc, attrOperationSdpaBwdQdesc},
		} {
			if shape := op.Links(draws.shape); op.Find(draws.seed) != nil && len(shape) > 0 {
				var dims [3]int
				copy(dims[:], elementsOf[int](shape[0].Find(attrTensorDimensions)))
				mask.Group, mask.Parts[0] = "graphs", dims
				return mask, true
			}
		}
	}
	return mask, false
}
