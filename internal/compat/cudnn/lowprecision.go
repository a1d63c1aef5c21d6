package cudnn

import (
	"slices"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cabi"
	"github.com/tenslet/tenslet/internal/cabi/handover"
	"github.com/tenslet/tenslet/internal/compat/opgraph"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/quantize"
)

// The graph API's block scaling, 4-bit types and mixtures of experts.

var (
	quantizeSchema = slices.Concat(
		linkRange(attrOperationBlockScaleQuantizeXdesc, attrOperationBlockScaleQuantizeScaleDesc),
		one(typeDataType, attrOperationBlockScaleQuantizeMathPrec), upTo(ir.MaxRank, typeInt32, attrOperationBlockScaleQuantizeBlockSize))
	// Scales are always taken with their signs.
	dequantizeSchema = slices.Concat(
		linkRange(attrOperationBlockScaleDequantizeXdesc, attrOperationBlockScaleDequantizeYdesc), one(typeBoolean, attrOperationBlockScaleDequantizeNegScale),
		one(typeDataType, attrOperationBlockScaleDequantizeMathPrec), upTo(ir.MaxRank, typeInt32, attrOperationBlockScaleDequantizeBlockSize))
	groupedMatmulSchema = slices.Concat(
		one(typeMoeGroupedMatmulMode, attrOperationMoeGroupedMatmulMode), one(typeDataType, attrOperationMoeGroupedMatmulMathPrec),
		linkRange(attrOperationMoeGroupedMatmulTokenDesc, attrOperationMoeGroupedMatmulTokenKsDesc), one(typeInt32, attrOperationMoeGroupedMatmulTopK))
	groupedMatmulBackwardSchema = slices.Concat(
		one(typeDataType, attrOperationMoeGroupedMatmulBwdMathPrec),
		linkRange(attrOperationMoeGroupedMatmulBwdTokenDesc, attrOperationMoeGroupedMatmulBwdDoutputDesc))
)

var packings = map[dataType]ir.Packing{dataFp4E2m1: ir.E2M1, dataInt4: ir.Int4, dataUint4: ir.Uint4}

// graphElement is element, with the types that only graphs have.
func (t dataType) graphElement() (ir.DType, error) {
	if packing, ok := packings[t]; ok {
		return quantize.UnpackedType(packing), nil
	} else if t == dataFp8E8m0 {
		return ir.U8, nil
	}
	return t.part().element()
}

// accumulationRuledOut is fast accumulation, if a matmul that is no part of attention has not asked for it by its compute type.
func (g *operationGraph) accumulationRuledOut() backend.MathMode {
	isMatmul := func(op ir.Op) bool {
		_, plain := op.(*ir.Matmul)
		_, scaled := op.(*ir.ScaledMatmul)
		return plain || scaled
	}
	wantsFullSums := func(op *record) bool {
		if matmul := op.Links(attrOperationMatmulDesc); len(matmul) > 0 {
			return dataType(matmul[0].Integer(attrMatmulCompType)) != dataFastFloatForFp8
		}
		return op.Find(attrOperationMoeGroupedMatmulWeightDesc) != nil && dataType(op.Integer(attrOperationMoeGroupedMatmulMathPrec)) != dataFastFloatForFp8
	}
	if slices.ContainsFunc(g.Graph.Ops, isMatmul) && slices.ContainsFunc(g.source.Links(attrOperationgraphOps), wantsFullSums) {
		return backend.FastAccum
	}
	return 0
}

func (r *reader) quantizeNode() *opgraph.Quantize {
	r.Require(attrOperationBlockScaleQuantizeBlockSize)
	return &opgraph.Quantize{
		X: r.Tensor(attrOperationBlockScaleQuantizeXdesc), Y: r.Tensor(attrOperationBlockScaleQuantizeYdesc),
		Scale: r.Tensor(attrOperationBlockScaleQuantizeScaleDesc), Block: r.Integers(attrOperationBlockScaleQuantizeBlockSize),
	}
}

func (r *reader) dequantizeNode() *opgraph.Dequantize {
	r.Require(attrOperationBlockScaleDequantizeBlockSize)
	return &opgraph.Dequantize{
		X: r.Tensor(attrOperationBlockScaleDequantizeXdesc), Y: r.Tensor(attrOperationBlockScaleDequantizeYdesc),
		Scale: r.Tensor(attrOperationBlockScaleDequantizeScaleDesc), Block: r.Integers(attrOperationBlockScaleDequantizeBlockSize),
	}
}

// routing knows that the offsets may include the last group's end from release 9.28. Beside the vendor's library, the caller sees its version.
func (r *reader) routing(offsets attribute) opgraph.Routing {
	return opgraph.Routing{Offsets: r.Tensor(offsets), Recent: releaseOf(&cabi.Call{Variant: 9})[1] >= 28 && !handover.Possible()}
}

func (r *reader) groupedMatmulNode() *opgraph.GroupedMatmul {
	n := &opgraph.GroupedMatmul{
		Tokens: r.Tensor(attrOperationMoeGroupedMatmulTokenDesc), Weights: r.Tensor(attrOperationMoeGroupedMatmulWeightDesc),
		Y: r.Tensor(attrOperationMoeGroupedMatmulOutputDesc), Routing: r.routing(attrOperationMoeGroupedMatmulFirstTokenOffsetDesc),
	}
	mode := moeGroupedMatmulMode(r.Integer(attrOperationMoeGroupedMatmulMode))
	if mode != moeGroupedMatmulModeNone {
		n.Index = r.Tensor(attrOperationMoeGroupedMatmulTokenIndexDesc)
	}
	if mode == moeGroupedMatmulModeScatter {
		r.Require(attrOperationMoeGroupedMatmulTopK)
		n.Slots, n.TopK = r.Tensor(attrOperationMoeGroupedMatmulTokenKsDesc), r.Integer(attrOperationMoeGroupedMatmulTopK)
	}
	return n
}

func (r *reader) groupedMatmulBackwardNode() *opgraph.GroupedMatmulBackward {
	return &opgraph.GroupedMatmulBackward{
		Tokens: r.Tensor(attrOperationMoeGroupedMatmulBwdTokenDesc), DY: r.Tensor(attrOperationMoeGroupedMatmulBwdDoutputDesc),
		DWeights: r.Tensor(attrOperationMoeGroupedMatmulBwdDweightDesc), Routing: r.routing(attrOperationMoeGroupedMatmulBwdFirstTokenOffsetDesc),
	}
}
