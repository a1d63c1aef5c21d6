package cudnn

import (
	"bytes"
	"encoding/json"
	"slices"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cabi"
	"github.com/tenslet/tenslet/internal/compat/graphdesc"
	"github.com/tenslet/tenslet/internal/compat/opgraph"
	"github.com/tenslet/tenslet/internal/plan"
)

const (
	formatVersion = 1
	// emptyDocument is the stored form of the descriptors that hold nothing.
	emptyDocument = `{"tenslet":1}`
)

// savedPlan is a plan's JSON: its graph as the caller described it, and the
// engine's name. Loading plans again, so it may be on another device.
type savedPlan struct {
	Version    int              `json:"tenslet"`
	Solver     string           `json:"solver"`
	Config     string           `json:"config"`
	Numerics   backend.MathMode `json:"numerics"`
	Operations []savedRecord    `json:"operations"`
}

type savedRecord struct {
	Kind     kind           `json:"kind"`
	Settings []savedSetting `json:"attributes"`
}

type savedSetting struct {
	Name  attribute     `json:"name"`
	Type  valueType     `json:"type"`
	Data  []byte        `json:"data,omitempty"`
	Links []savedRecord `json:"links,omitempty"`
}

func save(records []*record) (saved []savedRecord) {
	for _, r := range records {
		s := savedRecord{Kind: r.Kind}
		for _, setting := range r.Settings {
			if setting.Type != typeHandle && setting.Name != attrOperationReductionIdentityValues { // addresses in this process
				s.Settings = append(s.Settings, savedSetting{setting.Name, setting.Type, setting.Data, save(setting.Links)})
			}
		}
		saved = append(saved, s)
	}
	return saved
}

// serialise returns a finalized plan as a C string.
func serialise(r *record) ([]byte, error) {
	p, _ := r.Parsed.(*executionPlan)
	operations := save(p.graph.source.Links(attrOperationgraphOps))
	text, err := json.Marshal(savedPlan{formatVersion, p.ChoiceID.Solver, p.ChoiceID.Config, p.MathMode, operations})
	return append(text, 0), err
}

// maxDepth is the deepest nesting: an operation, its subgraph, an operation in that, its tensor, and that tensor's offsets.
const maxDepth = 5

// describesGraph tells operations, their parameters, subgraphs and tensors from the kinds that plan or run a graph.
func (k backendDescriptorType) describesGraph() bool {
	return !slices.Contains([]kind{
		backendEngineheurDescriptor, backendEngineDescriptor, backendEnginecfgDescriptor,
		backendExecutionPlanDescriptor, backendVariantPackDescriptor,
	}, k)
}

// restore checks saved records as if a caller were setting their attributes, and finalizes them.
func restore(saved []savedRecord, depth int) (records []*record, err error) {
	for _, s := range saved {
		if !s.Kind.describesGraph() || s.Kind == backendOperationgraphDescriptor && depth != 2 {
			return nil, cabi.Badf("the saved plan holds a %v", s.Kind)
		}
		r, err := newRecord(s.Kind)
		if err != nil {
			return nil, err
		}
		for _, a := range s.Settings {
			if err := restoreSetting(r, a, depth); err != nil {
				return nil, err
			}
		}
		if err := finalize(r); err != nil {
			return nil, err
		}
		records = append(records, r)
	}
	return records, nil
}

func restoreSetting(r *record, a savedSetting, depth int) (err error) {
	s, isLink := setting{Name: a.Name, Type: a.Type, Data: a.Data}, a.Type == typeBackendDescriptor
	if len(a.Data)%graphdesc.Size(a.Type) != 0 || a.Type == typeHandle || a.Type == typeChar ||
		isLink && (len(a.Data) > 0 || depth == maxDepth) || !isLink && len(a.Links) > 0 {
		return cabi.Badf("the saved plan's %v is malformed", a.Name)
	}
	if s.Links, err = restore(a.Links, depth+1); err != nil {
		return err
	}
	if err := r.Admit(s.Name, s.Type, s.Count()); err != nil {
		return err
	}
	return r.Set(s)
}

// deserialise sets a plan's engine configuration from its JSON.
func (r *reader) deserialise() error {
	var saved savedPlan
	text, _, _ := bytes.Cut(r.Find(attrExecutionPlanJsonRepresentation).Data, []byte{0})
	if err := json.Unmarshal(text, &saved); err != nil {
		return cabi.Badf("the saved plan: %w", err)
	}
	if saved.Version != formatVersion {
		return failf(statusSerializationVersionMismatch, "the plan was not saved by this library in format %d", formatVersion)
	}
	if len(saved.Operations) > opgraph.MaxNodes {
		return cabi.Unsupportedf("the saved plan has %d operations; the limit is %d", len(saved.Operations), opgraph.MaxNodes)
	}
	operations, err := restore(saved.Operations, 1)
	if err != nil {
		return err
	}
	graph := &record{Kind: backendOperationgraphDescriptor}
	graph.PutLinks(attrOperationgraphOps, operations...)
	if r.Find(attrExecutionPlanHandle) != nil {
		graph.PutIntegers(attrOperationgraphHandle, typeHandle, r.Integer(attrExecutionPlanHandle))
	}
	if err := finalize(graph); err != nil {
		return err
	}
	g, _ := graph.Parsed.(*operationGraph)
	if err := g.needEngines(); err != nil {
		return err
	}
	config, err := g.configOf(saved.engineIn(g))
	if err == nil {
		r.PutLinks(attrExecutionPlanEngineConfig, config)
	}
	return err
}

// engineIn returns the index of the saved engine, or else of the best whose math mode is no looser, or else −1.
func (s *savedPlan) engineIn(g *operationGraph) int {
	same := func(o engineFacts) bool {
		return o.ChoiceID == plan.ChoiceID{Solver: s.Solver, Config: s.Config} && o.MathMode == s.Numerics
	}
	if i := slices.IndexFunc(g.engines, same); i >= 0 {
		return i
	}
	return slices.IndexFunc(g.engines, func(o engineFacts) bool { return o.MathMode&^s.Numerics == 0 })
}
