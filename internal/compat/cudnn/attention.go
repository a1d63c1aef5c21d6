package cudnn

import (
	"cmp"
	"slices"

	"github.com/tenslet/tenslet/internal/cabi"
	"github.com/tenslet/tenslet/internal/compat/graphdesc"
	"github.com/tenslet/tenslet/internal/compat/opgraph"
	"github.com/tenslet/tenslet/internal/ir"
)

// The graph API's operations for attention and its parts.

var (
	sdpaSchema = slices.Concat(
		linkRange(attrOperationSdpaFwdQdesc, attrOperationSdpaFwdSubgraph),
		one(typeInt64, attrOperationSdpaFwdSubgraphInputUid, attrOperationSdpaFwdSubgraphOutputUid),
		linkRange(attrOperationSdpaFwdSoftmaxDesc, attrOperationSdpaFwdDropoutRngDumpDesc), numbers(attrOperationSdpaFwdDropoutProbability),
		linkRange(attrOperationSdpaFwdCuSeqLenQdesc, attrOperationSdpaFwdAmaxOdesc),
		// These two ask for other roundings.
		one(typeBoolean, attrOperationSdpaFwdUnfuseFma), one(typeDataType, attrOperationSdpaFwdCompType))
	sdpaBackwardSchema = slices.Concat(
		linkRange(attrOperationSdpaBwdQdesc, attrOperationSdpaBwdDsinkDesc), links(attrOperationSdpaBwdSubgraph, attrOperationSdpaBwdDbiasDesc),
		one(typeInt64, attrOperationSdpaBwdMaxTotalSeqLenQ, attrOperationSdpaBwdMaxTotalSeqLenKv, attrOperationSdpaBwdSubgraphInputUid, attrOperationSdpaBwdSubgraphOutputUid),
		linkRange(attrOperationSdpaBwdCuSeqLenQdesc, attrOperationSdpaBwdDropoutOffsetDesc), numbers(attrOperationSdpaBwdDropoutProbability))
	softmaxSchema  = slices.Concat(linkRange(attrOperationSoftmaxXdesc, attrOperationSoftmaxSinkDesc), one(typeBoolean, attrOperationSoftmaxStatsLog2))
	bandMaskSchema = slices.Concat(
		linkRange(attrOperationDiagonalBandMaskXdesc, attrOperationDiagonalBandMaskYdesc), one(typePointwiseMode, attrOperationDiagonalBandMaskComparisonMode),
		links(attrOperationDiagonalBandMaskCuSeqLenKvdesc, attrOperationDiagonalBandMaskCuSeqLenQdesc))
)

// ropeSchema relies on both directions numbering their input, output, angles, scale and width attributes consecutively.
func ropeSchema(input attribute) []field {
	return slices.Concat(linkRange(input, input+2), numbers(input+3), one(typeInt64, input+4))
}

func (r *reader) ropeNode(input attribute) *opgraph.RoPE {
	return &opgraph.RoPE{
		X: r.Tensor(input), Y: r.Tensor(input + 1), Angles: r.Tensor(input + 2), Scale: r.Number(input + 3), Width: r.Integer(input + 4),
		Backward: input == attrOperationRopeBwdDydesc,
	}
}

func (r *reader) softmaxNode() *opgraph.Softmax {
	return &opgraph.Softmax{
		X: r.Tensor(attrOperationSoftmaxXdesc), Y: r.Tensor(attrOperationSoftmaxYdesc), Sinks: r.OptionalTensor(attrOperationSoftmaxSinkDesc),
		Statistics: opgraph.Statistics{
			Stats: r.OptionalTensor(attrOperationSoftmaxStatsDesc), Log2: r.Integer(attrOperationSoftmaxStatsLog2) != 0,
			Max: r.OptionalTensor(attrOperationSoftmaxMaxDesc), Sum: r.OptionalTensor(attrOperationSoftmaxSumExpDesc),
		},
	}
}

func (r *reader) bandMaskNode() *opgraph.BandMask {
	r.Require(attrOperationDiagonalBandMaskComparisonMode)
	mask := &opgraph.BandMask{
		X: r.Tensor(attrOperationDiagonalBandMaskXdesc), Y: r.Tensor(attrOperationDiagonalBandMaskYdesc), Fill: r.OptionalTensor(attrOperationDiagonalBandMaskBdesc),
		QueryLengths: r.lengths(attrOperationDiagonalBandMaskSeqLenQdesc, attrOperationDiagonalBandMaskCuSeqLenQdesc),
		KeyLengths:   r.lengths(attrOperationDiagonalBandMaskSeqLenKvdesc, attrOperationDiagonalBandMaskCuSeqLenKvdesc),
		Left:         r.OptionalTensor(attrOperationDiagonalBandMaskLeftBoundDesc), Shift: r.OptionalTensor(attrOperationDiagonalBandMaskShiftRightBoundDesc),
		Compare: graphdesc.Operator(pointwiseMode(r.Integer(attrOperationDiagonalBandMaskComparisonMode)).String()),
	}
	r.Fail(mask.Check())
	return mask
}

// lengths reads sequence lengths, which may be given as cumulative lengths instead.
func (r *reader) lengths(name, cumulativeName attribute) *opgraph.Tensor {
	lengths, cumulative := r.OptionalTensor(name), r.OptionalTensor(cumulativeName)
	if cumulative == nil {
		return lengths
	} else if lengths != nil {
		r.Fail(cabi.Badf("%v and %v are both set", name, cumulativeName))
	}
	marked := *cumulative
	marked.Cumulative = true
	return &marked
}

// scoreMod relies on a subgraph's attribute being followed by those of its input and output.
func (r *reader) scoreMod(subgraph attribute) *opgraph.ScoreMod {
	if r.Find(subgraph) == nil {
		return nil
	}
	r.Require(subgraph+1, subgraph+2)
	mod, err := opgraph.NewScoreMod(graphdesc.Required[opgraph.Subgraph](r, subgraph), int64(r.Integer(subgraph+1)), int64(r.Integer(subgraph+2)))
	r.Fail(err)
	return mod
}

// dropout relies on a seed's attribute being followed by the offset's.
func (r *reader) dropout(probability, seed attribute, dump *opgraph.Tensor) *opgraph.Random {
	p := r.Number(probability)
	if !(0 <= p && p < 1) {
		r.Fail(cabi.Badf("%v is %g; it must lie in [0, 1)", probability, p))
	} else if p == 0 && dump == nil {
		return nil
	}
	return &opgraph.Random{From: ir.Bernoulli, A: 1 - p, SeedTensor: r.Tensor(seed), Offset: r.Tensor(seed + 1), Y: dump}
}

// scalars returns the product of the scalar tensors that the attributes name.
func (r *reader) scalars(names ...attribute) opgraph.Ratio {
	var tensors []*opgraph.Tensor
	for _, name := range names {
		tensors = append(tensors, r.scalar(name))
	}
	return opgraph.ProductOf(tensors...)
}

func (r *reader) scalar(name attribute) *opgraph.Tensor {
	t := r.OptionalTensor(name)
	if t != nil && t.Count() != 1 {
		r.Fail(cabi.Unsupportedf("%v has shape %v; only a single number is implemented", name, t.Shape()))
	}
	return t
}

// blockScales returns the descales of Q, K and V if they are MXFP8's.
func (r *reader) blockScales() (scales [3]*opgraph.Tensor) {
	if q := r.OptionalTensor(attrOperationSdpaFwdDescaleQdesc); q == nil || !q.E8M0 {
		return scales
	}
	if r.Find(attrOperationSdpaFwdPageTableKdesc) != nil || r.Find(attrOperationSdpaFwdPageTableVdesc) != nil {
		r.Fail(cabi.Unsupportedf("MXFP8 attention takes no paged cache"))
	}
	return [...]*opgraph.Tensor{r.Tensor(attrOperationSdpaFwdDescaleQdesc), r.Tensor(attrOperationSdpaFwdDescaleKdesc), r.Tensor(attrOperationSdpaFwdDescaleVdesc)}
}

func (r *reader) attentionNode() *opgraph.Attention {
	blockScales := r.blockScales()
	scale := []attribute{attrOperationSdpaFwdScaledesc, attrOperationSdpaFwdDescaleQdesc, attrOperationSdpaFwdDescaleKdesc}
	descale := []attribute{attrOperationSdpaFwdScaleSdesc, attrOperationSdpaFwdDescaleSdesc, attrOperationSdpaFwdDescaleVdesc}
	if blockScales[0] != nil {
		scale, descale = scale[:1], descale[:2]
	}
	a := &opgraph.Attention{
		AttentionInputs: opgraph.AttentionInputs{
			Q: r.Tensor(attrOperationSdpaFwdQdesc), K: r.Tensor(attrOperationSdpaFwdKdesc), V: r.Tensor(attrOperationSdpaFwdVdesc),
			Scale:        r.scalars(scale...),
			QueryLengths: r.lengths(attrOperationSdpaFwdSeqLenQdesc, attrOperationSdpaFwdCuSeqLenQdesc),
			KeyLengths:   r.lengths(attrOperationSdpaFwdSeqLenKvdesc, attrOperationSdpaFwdCuSeqLenKvdesc),
			KeyPages:     r.OptionalTensor(attrOperationSdpaFwdPageTableKdesc), ValuePages: r.OptionalTensor(attrOperationSdpaFwdPageTableVdesc),
			ScoreMod: r.scoreMod(attrOperationSdpaFwdSubgraph), BlockMask: r.OptionalTensor(attrOperationSdpaFwdBlockMaskDesc),
			Dropout: r.dropout(attrOperationSdpaFwdDropoutProbability, attrOperationSdpaFwdDropoutSeedDesc, r.OptionalTensor(attrOperationSdpaFwdDropoutRngDumpDesc)),
		},
		O: opgraph.ScaledOutput{
			Y: r.Tensor(attrOperationSdpaFwdOdesc), Amax: r.scalar(attrOperationSdpaFwdAmaxOdesc), Scale: r.scalars(attrOperationSdpaFwdScaleOdesc),
			Descale: r.scalars(descale...),
		},
		P: opgraph.ScaledOutput{Amax: r.scalar(attrOperationSdpaFwdAmaxSdesc)}, RoundsP: true, BlockScales: blockScales,
	}
	for _, softmax := range graphdesc.Linked[*opgraph.Softmax](r, attrOperationSdpaFwdSoftmaxDesc) {
		if softmax != nil {
			a.Sinks, a.Statistics = softmax.Sinks, softmax.Statistics
		}
	}
	a.Stats = cmp.Or(a.Stats, r.OptionalTensor(attrOperationSdpaFwdStatsdesc))
	return a
}

func (r *reader) attentionBackwardNode() *opgraph.AttentionBackward {
	a := &opgraph.AttentionBackward{
		AttentionInputs: opgraph.AttentionInputs{
			Q: r.Tensor(attrOperationSdpaBwdQdesc), K: r.Tensor(attrOperationSdpaBwdKdesc), V: r.Tensor(attrOperationSdpaBwdVdesc),
			Scale:        r.scalars(attrOperationSdpaBwdScaledesc),
			QueryLengths: r.lengths(attrOperationSdpaBwdSeqLenQdesc, attrOperationSdpaBwdCuSeqLenQdesc),
			KeyLengths:   r.lengths(attrOperationSdpaBwdSeqLenKvdesc, attrOperationSdpaBwdCuSeqLenKvdesc),
			ScoreMod:     r.scoreMod(attrOperationSdpaBwdSubgraph), Dropout: r.dropout(attrOperationSdpaBwdDropoutProbability, attrOperationSdpaBwdDropoutSeedDesc, nil),
		},
		O: r.Tensor(attrOperationSdpaBwdOdesc), Stats: r.Tensor(attrOperationSdpaBwdStatsdesc), DO: r.Tensor(attrOperationSdpaBwdDoddesc),
		DQ: opgraph.ScaledOutput{Y: r.Tensor(attrOperationSdpaBwdDqdesc)}, DK: opgraph.ScaledOutput{Y: r.Tensor(attrOperationSdpaBwdDkdesc)},
		DV: opgraph.ScaledOutput{Y: r.Tensor(attrOperationSdpaBwdDvdesc)}, DBias: r.OptionalTensor(attrOperationSdpaBwdDbiasDesc),
		Sinks: r.OptionalTensor(attrOperationSdpaBwdSinkDesc), DSinks: r.OptionalTensor(attrOperationSdpaBwdDsinkDesc),
	}
	if a.DSinks != nil {
		r.Require(attrOperationSdpaBwdSinkDesc)
	}
	r.Fail(a.CheckBackward())
	return a
}
