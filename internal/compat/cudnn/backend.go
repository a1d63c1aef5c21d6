package cudnn

import (
	"slices"
	"unsafe"

	"github.com/tenslet/tenslet/internal/cabi"
	"github.com/tenslet/tenslet/internal/cabi/handover"
	"github.com/tenslet/tenslet/internal/compat/graphdesc"
	"github.com/tenslet/tenslet/internal/compat/opgraph"
)

// backendDesc is cudnnBackendDescriptor_t.
type backendDesc struct{ *record }

func newRecord(k kind) (*record, error) {
	switch {
	case k == backendVariantPackDescriptor:
		return newVariantPack(), nil
	case k == backendEngineDescriptor || k == backendEnginecfgDescriptor: // most are only filled in by the library
		return &record{Kind: k}, nil
	case k.Schema() != nil:
		return &record{Kind: k, Settings: make([]setting, 0, 4)}, nil
	case !k.valid():
		return nil, cabi.Badf("%d is not a kind of descriptor", int32(k))
	}
	return nil, cabi.Unsupportedf("%v is not implemented", k)
}

func backendCreateDescriptor(k int32, out *cabi.Handle) error {
	r, err := newRecord(kind(k))
	if err == nil {
		r.Owner = cabi.New(&backendDesc{r})
		*out = r.Owner
	}
	return err
}

func lookUp(h cabi.Handle, name string) (*backendDesc, error) {
	if h == 0 {
		return nil, failf(statusBadParamNullPointer, "%s is null", name)
	} else if handover.AnyAdopted() && handover.Adopted(h) != nil {
		return nil, handover.Adopted(h) // so that whatever links to it is handed over too
	}
	return cabi.Get[backendDesc](h, name)
}

func lookUpRecord(h cabi.Handle, name string) (*record, error) {
	d, err := lookUp(h, name)
	if err != nil {
		return nil, err
	}
	return d.record, nil
}

func finalizedAs[T any](h cabi.Handle, name string) (parsed T, err error) {
	r, err := lookUpRecord(h, name)
	if err != nil {
		return parsed, err
	}
	return graphdesc.ParsedAs[T](r, name)
}

func backendDestroyDescriptor(h cabi.Handle) error {
	if h == 0 {
		return failf(statusBadParamNullPointer, "descriptor is null")
	}
	return cabi.Destroy[backendDesc](h, "descriptor")
}

func backendInitialize(h cabi.Handle) error {
	d, err := lookUp(h, "descriptor")
	if err == nil {
		d.record, _ = newRecord(d.Kind) // the kind has been created before
		d.Owner = h
	}
	return err
}

func backendFinalize(h cabi.Handle) error {
	r, err := lookUpRecord(h, "descriptor")
	switch {
	case err != nil:
		return err
	case !r.Finalized:
		return finalize(r)
	case r.Owner == 0 && (r.Kind == backendEngineDescriptor || r.Kind == backendEnginecfgDescriptor):
		return nil // callers finalize what the heuristics return
	}
	return cabi.Badf("the %v is already finalized", r.Kind)
}

func backendSetAttribute(h cabi.Handle, name, t int32, count int, array unsafe.Pointer) error {
	r, err := lookUpRecord(h, "descriptor")
	if err != nil {
		return err
	}
	s, err := r.CopyIn(attribute(name), valueType(t), count, array, lookUpRecord)
	switch {
	case err != nil:
	case s.Name == attrTensorConstantValue:
		s.Data, err = copyConstant(r, array)
	case s.Name == attrVariantPackOverrideShapes || s.Name == attrVariantPackOverrideStrides:
		s.Data, err = copyVectors(s.Name, array)
	}
	if err != nil {
		return err
	}
	return r.Set(s)
}

// writeOnly lists the attributes that are set through pointers to the caller's own memory.
var writeOnly = []attribute{attrVariantPackOverrideShapes, attrVariantPackOverrideStrides, attrTensorConstantValue, attrOperationReductionIdentityValues}

func getAttribute(r *record, name attribute, t valueType) (setting, error) {
	s, err := r.Get(name, t)
	switch conv, isConv := r.Parsed.(*opgraph.Conv); {
	case err != nil:
	case slices.Contains(writeOnly, name):
		err = cabi.Unsupportedf("%v can only be set", name)
	case name == attrExecutionPlanJsonRepresentation && r.Find(name) == nil:
		s.Data, err = serialise(r)
	case name == attrOperationgraphEngineGlobalCount || name == attrEnginecfgWorkspaceSize:
		s.Data, err = deferredAttribute(r)
	case isConv && len(s.Links) == 1:
		s.Links = slices.Clone(s.Links)
		s.Links[0], err = withGroupAxis(conv, s.Links[0])
	}
	return s, err
}

func backendGetAttribute(h cabi.Handle, name, t int32, capacity int, countOrNil *int64, array unsafe.Pointer) error {
	r, err := lookUpRecord(h, "descriptor")
	if err != nil {
		return err
	}
	s, err := getAttribute(r, attribute(name), valueType(t))
	count := min(capacity, s.Count())
	switch {
	case err != nil:
	case capacity < 0:
		err = cabi.Badf("%d elements are requested", capacity)
	case capacity == 0 || array == nil:
		count = s.Count()
	case s.Type == typeBackendDescriptor:
		err = fillDescriptors(unsafe.Slice((*cabi.Handle)(array), count), s)
	default:
		copy(unsafe.Slice((*byte)(array), count*graphdesc.Size(s.Type)), s.Data)
	}
	if err == nil {
		cabi.Put(countOrNil, int64(count))
	}
	return err
}

// fillDescriptors points the caller's own descriptors at a setting's linked records.
func fillDescriptors(handles []cabi.Handle, s setting) error {
	targets := make([]*backendDesc, len(handles))
	for i, h := range handles {
		var err error
		if targets[i], err = lookUp(h, "an element of the array"); err != nil {
			return err
		}
		if targets[i].Kind != s.Links[i].Kind {
			return failf(statusBadParamDescriptorType, "%v is read into a %v, not a %v", s.Name, s.Links[i].Kind, targets[i].Kind)
		}
	}
	for i, target := range targets {
		target.record = s.Links[i]
		handover.Changed(handles[i])
	}
	return nil
}
