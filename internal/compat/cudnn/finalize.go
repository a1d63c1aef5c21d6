package cudnn

import (
	"cmp"
	"slices"

	"github.com/tenslet/tenslet/internal/cabi"
	"github.com/tenslet/tenslet/internal/compat/opgraph"
	"github.com/tenslet/tenslet/internal/ir"
)

// reader gives meaning to a record that is being finalized, keeping the first error.
type reader struct {
	*record
	err error
}

func (r *reader) fail(err error) { r.err = cmp.Or(r.err, err) }

func (r *reader) require(names ...attribute) {
	for _, name := range names {
		if r.find(name) == nil {
			r.fail(cabi.Badf("%v has not been set", name))
		}
	}
}

// meanings returns what the descriptors that an attribute links to were finalized as.
func meanings[T any](r *reader, name attribute) []T {
	s := r.find(name)
	if s == nil {
		return nil
	}
	list := make([]T, len(s.links))
	for i, other := range s.links {
		var ok bool
		if list[i], ok = other.meaning.(T); !other.finalized {
			r.fail(failf(statusBadParamNotFinalized, "%v is not finalized", name))
		} else if !ok {
			r.fail(failf(statusBadParamDescriptorType, "%v cannot be a %v", name, other.kind))
		}
	}
	return list
}

// optional is meanings for a single link; an absent one gives the zero value.
func optional[T any](r *reader, name attribute) (meaning T) {
	if list := meanings[T](r, name); len(list) > 0 {
		meaning = list[0]
	}
	return meaning
}

func required[T any](r *reader, name attribute) T {
	r.require(name)
	return optional[T](r, name)
}

func (r *reader) tensor(name attribute) *opgraph.Tensor  { return required[*opgraph.Tensor](r, name) }
func (r *reader) ifGiven(name attribute) *opgraph.Tensor { return optional[*opgraph.Tensor](r, name) }

func (rec *record) finalize() error {
	r := reader{record: rec}
	meaning := r.meaning()
	if r.err == nil {
		rec.meaning, rec.finalized = meaning, true
	}
	return r.err
}

func (r *reader) meaning() any {
	switch r.kind {
	case backendVariantPackDescriptor:
		return r.variantPack()
	case backendTensorDescriptor:
		return r.tensorPort()
	case backendConvolutionDescriptor:
		return r.convolution()
	case backendPointwiseDescriptor:
		return r.pointwise()
	case backendMatmulDescriptor:
		r.require(attrMatmulCompType)
		return opgraph.Matmul{Padding: r.number(attrMatmulPaddingValue)}
	case backendReductionDescriptor:
		r.require(attrReductionOperator)
		return reductions[r.integer(attrReductionOperator)]
	case backendResampleDescriptor:
		return r.pooling()
	case backendRngDescriptor:
		return r.distribution()
	case backendOperationgraphDescriptor:
		return r.operationGraph()
	case backendEngineheurDescriptor:
		r.heuristics()
	case backendEngineDescriptor:
		return r.engine()
	case backendEnginecfgDescriptor:
		return r.engineConfig()
	case backendExecutionPlanDescriptor:
		return r.executionPlan()
	case backendKernelCacheDescriptor:
		r.putText(attrKernelCacheJsonRepresentation, []byte(emptyDocument))
	case backendDevicepropDescriptor:
		r.putText(attrDevicepropJsonRepresentation, []byte(emptyDocument))
	default:
		return r.operation()
	}
	return nil
}

func (r *reader) tensorPort() *opgraph.Tensor {
	r.require(attrTensorDataType, attrTensorDimensions, attrTensorStrides, attrTensorUniqueId, attrTensorByteAlignment)
	element, errType := dataType(r.integer(attrTensorDataType)).element()
	d, errShape := ir.Strided(element, r.integers(attrTensorDimensions), r.integers(attrTensorStrides))
	t := &opgraph.Tensor{
		Desc: d, UID: int64(r.integer(attrTensorUniqueId)),
		Virtual: r.integer(attrTensorIsVirtual) != 0, ByValue: r.integer(attrTensorIsByValue) != 0,
	}
	alignment := r.integer(attrTensorByteAlignment)
	t.Unaligned = alignment%ir.VectorBytes != 0
	switch r.fail(cmp.Or(errType, errShape)); {
	case d.Rank == 0 || slices.Contains(d.Shape(), 0) || alignment < 1:
		r.fail(cabi.Badf("tensor %d has shape %v and alignment %d; all must be positive", t.UID, d.Shape(), alignment))
	case t.Virtual && t.ByValue:
		r.fail(cabi.Badf("tensor %d is both virtual and passed by value", t.UID))
	case r.integer(attrTensorVectorCount) != 1 || r.integer(attrTensorReorderingMode) != 0 && !t.Virtual:
		r.fail(cabi.Unsupportedf("tensor %d is vectorised or reordered", t.UID))
	}
	return t
}

// spatial reads an attribute that has a whole number for each spatial axis.
func (r *reader) spatial(name attribute, axes int) (values ir.Spatial) {
	r.require(name)
	list := r.integers(name)
	if s := r.find(name); s != nil && s.typ == typeFraction {
		list = r.wholeFractions(name, list)
	}
	if axes > ir.MaxSpatial {
		r.fail(cabi.Unsupportedf("%d spatial axes; the limit is %d", axes, ir.MaxSpatial))
	} else if len(list) != axes || axes == 0 {
		r.fail(cabi.Badf("%v is %v, for %d spatial axes", name, list, axes))
	}
	copy(values[:], list)
	return values
}

func (r *reader) wholeFractions(name attribute, words []int) (values []int) {
	for pair := range slices.Chunk(words, 2) {
		if pair[1] < 1 || pair[0]%pair[1] != 0 {
			r.fail(cabi.Unsupportedf("%v holds %d/%d, which is not a whole number", name, pair[0], pair[1]))
			return nil
		}
		values = append(values, pair[0]/pair[1])
	}
	return values
}
