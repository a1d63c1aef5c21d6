package cudnn

import (
	"errors"
	"slices"
	"sync"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cabi"
	"github.com/tenslet/tenslet/internal/compat/graphdesc"
	"github.com/tenslet/tenslet/internal/compat/opgraph"
	"github.com/tenslet/tenslet/internal/compat/shim"
	"github.com/tenslet/tenslet/internal/plan"
)

type executionPlan struct {
	engine
	built shim.Built

	// specialisations are the plans for other devices, and for by-value scalars that fail the fused attention's guards.
	mu              sync.Mutex
	specialisations []specialisation

	// overridden holds the plans for other shapes and strides, by overrideKey.
	overridden plan.Cache[string, *executionPlan]
}

type specialisation struct {
	device  backend.Device
	program *opgraph.Program
	built   *plan.Plan
}

// maxSpecialisations bounds the plans kept for a caller whose attention window keeps changing.
const maxSpecialisations = 16

func (p *executionPlan) specialise(device backend.Device, pack *opgraph.Pack) (specialisation, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	// The unfused program has no guards, so it must not shadow a fused one.
	fits := func(r specialisation) bool {
		return r.device == device && r.program != p.graph.Unfused && r.program.GuardsHold(pack)
	}
	if i := slices.IndexFunc(p.specialisations, fits); i >= 0 {
		return p.specialisations[i], nil
	}
	r := specialisation{device: device, program: p.graph.Program}
	if !r.program.GuardsHold(pack) {
		r.program = p.graph.Respecialise(pack)
	}
	if i := slices.IndexFunc(p.specialisations, func(old specialisation) bool { return old.device == device && old.program == r.program }); i >= 0 {
		return p.specialisations[i], nil
	}
	selection, err := shim.Select(device, r.program.Graph, plan.Options{Allow: p.MathMode})
	if err != nil {
		return r, err
	}
	if r.built, err = shim.Build(selection); err == nil {
		p.specialisations = append(p.specialisations[max(len(p.specialisations)+1-maxSpecialisations, 0):], r)
	}
	return r, err
}

func (r *reader) executionPlan() *executionPlan {
	if r.Find(attrExecutionPlanEngineConfig) == nil && r.Find(attrExecutionPlanJsonRepresentation) != nil {
		r.Fail(r.deserialise())
	}
	p := &executionPlan{engine: graphdesc.Required[engineConfig](r, attrExecutionPlanEngineConfig).engine}
	if r.Err == nil {
		r.Err = p.build()
	}
	if r.Err != nil {
		return nil
	}
	r.PutIntegers(attrExecutionPlanWorkspaceSize, typeInt64, p.workspaceBytes())
	return p
}

func (p *executionPlan) build() error {
	e, built, err := p.resolve()
	if err != nil {
		return err
	}
	isFirst := p.graph.plans.Add(1) == 1
	if !isFirst {
		timesEngines.Store(true)
	}
	if p.engine = e; built != nil {
		p.built = shim.AlreadyBuilt(built)
		p.graph.selections.Store(nil) // a query may have made the list
		return nil
	}
	selection, err := p.takeSelection()
	if err == nil {
		p.built, err = shim.BuildSoon(selection, isFirst && p.interim)
	}
	return err
}

// variantPack embeds its record and storage in one allocation, since PyTorch creates one for each execution.
type variantPack struct {
	opgraph.Pack
	workspace unsafe.Pointer
	overrides []opgraph.Override

	record   record
	settings [3]setting
	arena    [9]uint64 // for four tensors
}

func newVariantPack() *record {
	p := new(variantPack)
	arena := unsafe.Slice((*byte)(unsafe.Pointer(&p.arena)), unsafe.Sizeof(p.arena))
	p.record = record{Kind: backendVariantPackDescriptor, Settings: p.settings[:0], Arena: arena, Parsed: p}
	return &p.record
}

// elementsOf views a setting's bytes, if it was set.
func elementsOf[T any](s *setting) []T {
	if s == nil {
		return nil
	}
	first := (*T)(unsafe.Pointer(unsafe.SliceData(s.Data)))
	return unsafe.Slice(first, uintptr(len(s.Data))/unsafe.Sizeof(*first))
}

func (p *variantPack) finalize() error {
	var uids, pointers, workspace *setting
	for i := range p.record.Settings {
		switch s := &p.record.Settings[i]; s.Name {
		case attrVariantPackUniqueIds:
			uids = s
		case attrVariantPackDataPointers:
			pointers = s
		case attrVariantPackWorkspace:
			workspace = s
		default:
			if err := p.readOverrides(); err != nil {
				return err
			}
		}
	}
	switch {
	case uids == nil && pointers == nil && len(p.overrides) > 0:
		p.record.Finalized = true // it serves a workspace query
		return nil
	case uids == nil || pointers == nil:
		return cabi.Badf("%v and %v must both be set", attrVariantPackUniqueIds, attrVariantPackDataPointers)
	case len(uids.Data) != len(pointers.Data):
		return cabi.Badf("the variant pack has %d UIDs and %d addresses", uids.Count(), pointers.Count())
	}
	p.UIDs, p.Pointers = elementsOf[int64](uids), elementsOf[unsafe.Pointer](pointers)
	if workspace != nil {
		p.workspace = elementsOf[unsafe.Pointer](workspace)[0]
	}
	p.record.Finalized = true
	return nil
}

// stackArguments is how many buffers or scalars fit on the stack.
const stackArguments = 16

// bind returns the plan for a variant pack on a handle's device, and appends its arguments to args.
func (p *executionPlan) bind(h *handle, pack *variantPack, args plan.Args) (_ *plan.Plan, _ plan.Args, err error) {
	args.Workspace, args.WorkspaceBytes = pack.workspace, p.workspaceBytes()
	if len(pack.overrides) > 0 {
		if p, err = p.withOverrides(pack.overrides); err != nil {
			return nil, args, err
		}
		// The caller sized the workspace either for the plan or for the overrides.
		args.WorkspaceBytes = min(args.WorkspaceBytes, p.workspaceBytes())
	}
	r := specialisation{p.graph.device, p.graph.Program, p.built.For(h.Session, args.WorkspaceBytes)}
	if p.built.WasInterim() && p.graph.plans.Load() > 1 {
		r.built = p.built.Final()
	}
	if r.device != h.Device || !r.program.GuardsHold(&pack.Pack) {
		if r, err = p.specialise(h.Device, &pack.Pack); err != nil {
			return nil, args, err
		}
	}
	args.Buffers, args.Scalars, err = r.program.Bind(&pack.Pack, args.Buffers, args.Scalars)
	return r.built, args, err
}

func planAndPack(planHandle, packHandle cabi.Handle) (*executionPlan, *variantPack, error) {
	p, err := finalizedAs[*executionPlan](planHandle, "executionPlan")
	if err != nil {
		return nil, nil, err
	}
	pack, err := finalizedAs[*variantPack](packHandle, "variantPack")
	return p, pack, err
}

func backendExecute(h *handle, planHandle, packHandle cabi.Handle) error {
	p, pack, err := planAndPack(planHandle, packHandle)
	if err == nil && p.graph.Exchange != nil {
		pack, err = p.exchange(h, pack)
	}
	if err != nil {
		return err
	}
	built, args, err := p.bind(h, pack, plan.Args{Buffers: make(addresses, 0, stackArguments), Scalars: make([]float64, 0, stackArguments)})
	if err != nil {
		return err
	}
	return runOrWarmUp(h, built, &args)
}

func runOrWarmUp(h *handle, p *plan.Plan, args *plan.Args) error {
	err := h.Run(p, args)
	if err != nil && errors.Is(err, plan.ErrBadArgument) && hasDummyAddresses(args) && h.Capturing() {
		args.AllowOverlap = true
		err = h.Run(p, args)
	}
	return err
}

// hasDummyAddresses recognises how cudnn-frontend warms a plan up, in a capture that it throws away. It gives one address for
// every tensor and for its workspace, in which its own tensors come before the plan's part. It adds a slice's offset to that address.
func hasDummyAddresses(args *plan.Args) bool {
	workspace := uintptr(args.Workspace)
	dummy, uses, beyond := workspace, 0, false
	for _, p := range args.Buffers {
		switch at := uintptr(p); {
		case at > workspace:
			beyond = true
		case at < dummy:
			dummy, uses = at, 1
		case at == dummy:
			uses++
		}
	}
	return uses > 1 && (!beyond || dummy == workspace && dummy != 0)
}

func backendPopulateCudaGraph(h *handle, planHandle, packHandle cabi.Handle, graph uintptr) error {
	return recordCudaGraph(h, planHandle, packHandle, graph, false)
}

func backendUpdateCudaGraph(h *handle, planHandle, packHandle cabi.Handle, graph uintptr) error {
	return recordCudaGraph(h, planHandle, packHandle, graph, true)
}

func recordCudaGraph(h *handle, planHandle, packHandle cabi.Handle, graph uintptr, update bool) error {
	p, pack, err := planAndPack(planHandle, packHandle)
	switch {
	case err != nil:
		return err
	case !shim.HasCUDAGraphs(h.Device):
		return failf(statusNotSupportedCudaGraphNativeApi, "%s has no CUDA graphs", h.Device.Info().Name)
	case p.graph.Exchange != nil:
		return failf(statusNotSupportedCudaGraphNativeApi, "a norm with peer statistics can only be captured on a stream")
	case graph == 0:
		return failf(statusBadParamNullPointer, "graph is null")
	}
	p.built.Final()
	built, args, err := p.bind(h, pack, plan.Args{})
	if err == nil {
		err = h.Record(built, &args, graph, update)
	}
	if errors.Is(err, shim.ErrGraphMismatch) {
		return failure{err, statusBadParamCudaGraphMismatch}
	}
	return err
}
