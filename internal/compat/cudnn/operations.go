package cudnn

import (
	"math"
	"slices"

	"github.com/tenslet/tenslet/internal/activation"
	"github.com/tenslet/tenslet/internal/cabi"
	"github.com/tenslet/tenslet/internal/compat/opgraph"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/reduction"
)

// operation returns the node that an operation's descriptor stands for, and nil for other kinds.
func (r *reader) operation() opgraph.Node {
	switch r.kind {
	case backendOperationConvolutionForwardDescriptor:
		return r.convNode(ir.Forward, attrOperationConvolutionForwardAlpha,
			attrOperationConvolutionForwardX, attrOperationConvolutionForwardW, attrOperationConvolutionForwardY)
	case backendOperationConvolutionBackwardDataDescriptor:
		return r.convNode(ir.BackwardData, attrOperationConvolutionBwdDataAlpha,
			attrOperationConvolutionBwdDataDx, attrOperationConvolutionBwdDataW, attrOperationConvolutionBwdDataDy)
	case backendOperationConvolutionBackwardFilterDescriptor:
		return r.convNode(ir.BackwardWeights, attrOperationConvolutionBwdFilterAlpha,
			attrOperationConvolutionBwdFilterX, attrOperationConvolutionBwdFilterDw, attrOperationConvolutionBwdFilterDy)
	case backendOperationPointwiseDescriptor:
		return r.pointwiseNode()
	case backendOperationMatmulDescriptor:
		return r.matmulNode()
	case backendOperationReductionDescriptor:
		return &opgraph.Reduction{
			Kind: required[reduction.Kind](r, attrOperationReductionDesc), X: r.tensor(attrOperationReductionXdesc), Y: r.tensor(attrOperationReductionYdesc),
		}
	case backendOperationGenStatsDescriptor:
		return &opgraph.Moments{
			X: r.tensor(attrOperationGenstatsXdesc), Sum: r.tensor(attrOperationGenstatsSumdesc), Squares: r.tensor(attrOperationGenstatsSqsumdesc),
		}
	case backendOperationResampleFwdDescriptor, backendOperationResampleBwdDescriptor:
		return r.poolNode()
	case backendOperationNormForwardDescriptor:
		return r.normNode()
	case backendOperationNormBackwardDescriptor:
		return r.normBackwardNode()
	case backendOperationReshapeDescriptor:
		return &opgraph.Reshape{X: r.tensor(attrOperationReshapeXdesc), Y: r.tensor(attrOperationReshapeYdesc)}
	case backendOperationConcatDescriptor:
		return &opgraph.Concat{
			In: meanings[*opgraph.Tensor](r, attrOperationConcatInputDescs), Y: r.tensor(attrOperationConcatOutputDesc), Axis: r.integer(attrOperationConcatAxis),
		}
	case backendOperationSoftmaxDescriptor:
		return &opgraph.Softmax{
			X: r.tensor(attrOperationSoftmaxXdesc), Y: r.tensor(attrOperationSoftmaxYdesc), Stats: r.ifGiven(attrOperationSoftmaxStatsDesc),
			Max: r.ifGiven(attrOperationSoftmaxMaxDesc), Sum: r.ifGiven(attrOperationSoftmaxSumExpDesc),
		}
	case backendOperationRngDescriptor:
		return r.randomNode()
	case backendOperationSdpaFwdDescriptor:
		return r.attentionNode()
	case backendOperationSdpaBwdDescriptor:
		return r.attentionBackwardNode()
	default:
		return nil
	}
}

// The descriptors of an operation's parameters mean a node that has no tensors yet.

func (r *reader) convolution() opgraph.Conv {
	r.require(attrConvolutionCompType, attrConvolutionConvMode, attrConvolutionSpatialDims)
	axes := r.integer(attrConvolutionSpatialDims)
	c := opgraph.Conv{Flip: r.integer(attrConvolutionConvMode) == int(convolution), Window: ir.Window{
		Stride: r.spatial(attrConvolutionFilterStrides, axes), Dilation: r.spatial(attrConvolutionDilations, axes),
		Pad: r.spatial(attrConvolutionPrePaddings, axes), PadAfter: r.spatial(attrConvolutionPostPaddings, axes),
	}}
	if r.err == nil {
		r.fail(checkWindow(c.Window, axes))
	}
	return c
}

// convNode relies on each pass numbering its alpha, beta and convolution one after another.
func (r *reader) convNode(pass ir.Pass, alpha, x, w, y attribute) *opgraph.Conv {
	c := required[opgraph.Conv](r, alpha+2)
	c.Pass, c.Alpha, c.Beta = pass, r.number(alpha), r.number(alpha+1)
	c.X, c.W, c.Y = r.tensor(x), r.tensor(w), r.tensor(y)
	if r.err == nil && axesOf(c.Window) != c.X.Rank-2 {
		r.fail(cabi.Badf("the convolution has %d spatial axes, but x has shape %v", axesOf(c.Window), c.X.Shape()))
	}
	return &c
}

func (r *reader) matmulNode() *opgraph.Matmul {
	m := required[opgraph.Matmul](r, attrOperationMatmulDesc)
	m.A, m.B, m.C = r.tensor(attrOperationMatmulAdesc), r.tensor(attrOperationMatmulBdesc), r.tensor(attrOperationMatmulCdesc)
	m.Rows, m.Columns = r.ifGiven(attrOperationMatmulGemmMOverrideDesc), r.ifGiven(attrOperationMatmulGemmNOverrideDesc)
	m.Depth = r.ifGiven(attrOperationMatmulGemmKOverrideDesc)
	return &m
}

var operators = map[pointwiseMode]opgraph.Operator{
	pointwiseAdd: opgraph.Add, pointwiseAddSquare: opgraph.AddSquare, pointwiseDiv: opgraph.Div, pointwiseMax: opgraph.Max,
	pointwiseMin: opgraph.Min, pointwiseMod: opgraph.Mod, pointwiseMul: opgraph.Mul, pointwisePow: opgraph.Pow,
	pointwiseSub: opgraph.Sub, pointwiseAbs: opgraph.Abs, pointwiseCeil: opgraph.Ceil, pointwiseCos: opgraph.Cos,
	pointwiseExp: opgraph.Exp, pointwiseFloor: opgraph.Floor, pointwiseLog: opgraph.Log, pointwiseNeg: opgraph.Neg,
	pointwiseRsqrt: opgraph.Rsqrt, pointwiseSin: opgraph.Sin, pointwiseSqrt: opgraph.Sqrt, pointwiseTan: opgraph.Tan,
	pointwiseErf: opgraph.Erf, pointwiseIdentity: opgraph.Identity, pointwiseReciprocal: opgraph.Reciprocal,
	pointwiseAtan2: opgraph.Atan2, pointwiseCmpEq: opgraph.Equal, pointwiseCmpNeq: opgraph.NotEqual,
	pointwiseCmpGt: opgraph.Greater, pointwiseCmpGe: opgraph.GreaterEqual, pointwiseCmpLt: opgraph.Less,
	pointwiseCmpLe: opgraph.LessEqual, pointwiseLogicalAnd: opgraph.And, pointwiseLogicalOr: opgraph.Or,
	pointwiseLogicalNot: opgraph.Not, pointwiseGenIndex: opgraph.Index, pointwiseBinarySelect: opgraph.Select,
}

func (r *reader) pointwise() opgraph.Pointwise {
	r.require(attrPointwiseMode, attrPointwiseMathPrec)
	mode := pointwiseMode(r.integer(attrPointwiseMode))
	precision, _ := dataType(r.integer(attrPointwiseMathPrec)).element() // the operands' types decide the rest
	op, plain := operators[mode]
	switch {
	case plain:
		return opgraph.Pointwise{Op: op, Axis: r.integer(attrPointwiseAxis), Integer: precision != 0 && !precision.IsFloat()}
	case mode >= pointwiseReluBwd:
		return opgraph.Pointwise{Op: opgraph.ActivateBackward, Activation: r.activation(mode - pointwiseReluBwd + pointwiseReluFwd)}
	}
	return opgraph.Pointwise{Op: opgraph.Activate, Activation: r.activation(mode)}
}

func (r *reader) activation(forward pointwiseMode) activation.Function {
	switch forward {
	case pointwiseTanhFwd:
		return activation.Of(activation.Tanh)
	case pointwiseSigmoidFwd:
		return activation.Of(activation.Sigmoid)
	case pointwiseEluFwd:
		return activation.Of(activation.ELU, r.number(attrPointwiseEluAlpha))
	case pointwiseGeluFwd:
		return activation.Of(activation.GELU)
	case pointwiseGeluApproxTanhFwd:
		return activation.Of(activation.GELUTanh)
	case pointwiseSoftplusFwd:
		return activation.Of(activation.Softplus, r.number(attrPointwiseSoftplusBeta))
	case pointwiseSwishFwd:
		return activation.Of(activation.Swish, r.number(attrPointwiseSwishBeta))
	}
	low, high, slope := r.number(attrPointwiseReluLowerClip), r.number(attrPointwiseReluUpperClip), r.number(attrPointwiseReluLowerClipSlope)
	if high >= math.MaxFloat32 {
		high = math.Inf(1) // how callers spell no upper clip
	}
	if low == 0 && slope == 0 && math.IsInf(high, 1) {
		return activation.Of(activation.ReLU)
	}
	return activation.Of(activation.LeakyClamp, low, high, slope)
}

func (r *reader) pointwiseNode() *opgraph.Pointwise {
	p := required[opgraph.Pointwise](r, attrOperationPointwisePwDescriptor)
	p.Alpha1, p.Alpha2 = r.number(attrOperationPointwiseAlpha1), r.number(attrOperationPointwiseAlpha2)
	p.X = r.tensor(attrOperationPointwiseXdesc)
	if p.Op == opgraph.ActivateBackward {
		p.B, p.Y = r.tensor(attrOperationPointwiseDydesc), r.tensor(attrOperationPointwiseDxdesc)
		return &p
	}
	p.Y = r.tensor(attrOperationPointwiseYdesc)
	if p.Op.Arity() >= 2 {
		p.B = r.tensor(attrOperationPointwiseBdesc)
	}
	if p.Op.Arity() == 3 {
		p.T = r.tensor(attrOperationPointwiseTdesc)
	}
	return &p
}

func (r *reader) pooling() ir.Pooling {
	r.require(attrResampleMode, attrResampleSpatialDims)
	mode, padding, axes := resampleMode(r.integer(attrResampleMode)), paddingMode(r.integer(attrResamplePaddingMode)), r.integer(attrResampleSpatialDims)
	if mode == resampleNearest || mode == resampleBilinear {
		r.fail(cabi.Unsupportedf("%v is not implemented; the pooling modes are", mode))
	}
	p := ir.Pooling{Size: r.spatial(attrResampleWindowDims, axes), Window: ir.Window{
		Stride: r.spatial(attrResampleStrides, axes), Pad: r.spatial(attrResamplePrePaddings, axes), PadAfter: r.spatial(attrResamplePostPaddings, axes),
	}}
	if r.err != nil {
		return p
	}
	copy(p.Dilation[:], slices.Repeat([]int{1}, axes))
	// Repeating the edge, like padding with −Inf, never changes a maximum.
	ignored := padding != zeroPad
	switch mode {
	case resampleMaxpool:
		p.Mode, p.SkipNaN = ir.PoolMax, r.integer(attrResampleNanPropagation) == int(notPropagateNan)
	case resampleAvgpoolExcludePadding:
		p.Mode, ignored = ir.PoolAverage, true
	default:
		p.Mode, ignored = ir.PoolAveragePadded, padding == zeroPad
	}
	if !ignored && (p.Pad != ir.Spatial{} || p.PadAfter != ir.Spatial{}) {
		r.fail(cabi.Unsupportedf("%v with %v is not implemented", mode, padding))
	}
	r.fail(checkWindow(p.Window, axes))
	return p
}

func (r *reader) poolNode() *opgraph.Pool {
	if r.kind == backendOperationResampleFwdDescriptor {
		return &opgraph.Pool{
			Pooling: required[ir.Pooling](r, attrOperationResampleFwdDesc), Indices: r.ifGiven(attrOperationResampleFwdIdxdesc),
			X: r.tensor(attrOperationResampleFwdXdesc), Y: r.tensor(attrOperationResampleFwdYdesc),
			Alpha: r.number(attrOperationResampleFwdAlpha), Beta: r.number(attrOperationResampleFwdBeta),
		}
	}
	return &opgraph.Pool{
		Pooling: required[ir.Pooling](r, attrOperationResampleBwdDesc), Backward: true, Indices: r.ifGiven(attrOperationResampleBwdIdxdesc),
		X: r.ifGiven(attrOperationResampleBwdXdesc), Y: r.tensor(attrOperationResampleBwdDydesc), DX: r.tensor(attrOperationResampleBwdDxdesc),
		Alpha: r.number(attrOperationResampleBwdAlpha), Beta: r.number(attrOperationResampleBwdBeta),
	}
}

// An adaptive layer norm is a layer norm whose scale and bias vary by sample.
var normKinds = [...]opgraph.NormKind{
	layerNorm: opgraph.LayerNorm, instanceNorm: opgraph.InstanceNorm, batchNorm: opgraph.BatchNorm,
	groupNorm: opgraph.GroupNorm, rmsNorm: opgraph.RMSNorm, adaLayerNorm: opgraph.LayerNorm,
}

func (r *reader) normNode() *opgraph.Norm {
	r.require(attrOperationNormFwdMode, attrOperationNormFwdPhase)
	n := &opgraph.Norm{
		Kind: normKinds[r.integer(attrOperationNormFwdMode)], X: r.tensor(attrOperationNormFwdXdesc), Y: r.tensor(attrOperationNormFwdYdesc),
		Scale: r.ifGiven(attrOperationNormFwdScaleDesc), Bias: r.ifGiven(attrOperationNormFwdBiasDesc),
		Mean: r.ifGiven(attrOperationNormFwdMeanDesc), InvStd: r.ifGiven(attrOperationNormFwdInvVarianceDesc),
		Epsilon: r.ifGiven(attrOperationNormFwdEpsilonDesc), Momentum: r.ifGiven(attrOperationNormFwdExpAvgFactorDesc),
		RunningMean: r.ifGiven(attrOperationNormFwdInputRunningMeanDesc), RunningVariance: r.ifGiven(attrOperationNormFwdInputRunningVarDesc),
		NextMean: r.ifGiven(attrOperationNormFwdOutputRunningMeanDesc), NextVariance: r.ifGiven(attrOperationNormFwdOutputRunningVarDesc),
	}
	n.Given = n.Kind == opgraph.BatchNorm && r.integer(attrOperationNormFwdPhase) == int(normFwdInference)
	return n
}

func (r *reader) normBackwardNode() *opgraph.NormBackward {
	r.require(attrOperationNormBwdMode)
	return &opgraph.NormBackward{
		Kind: normKinds[r.integer(attrOperationNormBwdMode)], X: r.tensor(attrOperationNormBwdXdesc), DY: r.tensor(attrOperationNormBwdDydesc),
		Scale: r.ifGiven(attrOperationNormBwdScaleDesc), Epsilon: r.ifGiven(attrOperationNormBwdEpsilonDesc),
		Mean: r.ifGiven(attrOperationNormBwdMeanDesc), InvStd: r.ifGiven(attrOperationNormBwdInvVarianceDesc),
		DX: r.ifGiven(attrOperationNormBwdDxdesc), DScale: r.ifGiven(attrOperationNormBwdDscaleDesc), DBias: r.ifGiven(attrOperationNormBwdDbiasDesc),
	}
}

func (r *reader) distribution() opgraph.Random {
	r.require(attrRngDistribution)
	switch rngDistribution(r.integer(attrRngDistribution)) {
	case rngDistributionUniform:
		return opgraph.Random{From: ir.Uniform, A: r.number(attrRngUniformDistMinimum), B: r.number(attrRngUniformDistMaximum)}
	case rngDistributionNormal:
		return opgraph.Random{From: ir.Normal, A: r.number(attrRngNormalDistMean), B: r.number(attrRngNormalDistStandardDeviation)}
	default:
		return opgraph.Random{From: ir.Bernoulli, A: r.number(attrRngBernoulliDistProbability)}
	}
}

func (r *reader) randomNode() *opgraph.Random {
	n := required[opgraph.Random](r, attrOperationRngDesc)
	n.Y, n.Offset = r.tensor(attrOperationRngYdesc), r.ifGiven(attrOperationRngOffsetDesc)
	n.Seed, n.SeedTensor = uint64(r.integer(attrOperationRngSeed)), r.ifGiven(attrOperationRngSeed)
	return &n
}

func (r *reader) attentionNode() *opgraph.Attention {
	return &opgraph.Attention{
		Attending: opgraph.Attending{
			Q: r.tensor(attrOperationSdpaFwdQdesc), K: r.tensor(attrOperationSdpaFwdKdesc), V: r.tensor(attrOperationSdpaFwdVdesc),
			Scale:        r.ifGiven(attrOperationSdpaFwdScaledesc),
			QueryLengths: r.ifGiven(attrOperationSdpaFwdSeqLenQdesc), KeyLengths: r.ifGiven(attrOperationSdpaFwdSeqLenKvdesc),
		},
		O: r.tensor(attrOperationSdpaFwdOdesc), Stats: r.ifGiven(attrOperationSdpaFwdStatsdesc),
	}
}

func (r *reader) attentionBackwardNode() *opgraph.AttentionBackward {
	return &opgraph.AttentionBackward{
		Attending: opgraph.Attending{
			Q: r.tensor(attrOperationSdpaBwdQdesc), K: r.tensor(attrOperationSdpaBwdKdesc), V: r.tensor(attrOperationSdpaBwdVdesc),
			Scale:        r.ifGiven(attrOperationSdpaBwdScaledesc),
			QueryLengths: r.ifGiven(attrOperationSdpaBwdSeqLenQdesc), KeyLengths: r.ifGiven(attrOperationSdpaBwdSeqLenKvdesc),
		},
		O: r.tensor(attrOperationSdpaBwdOdesc), Stats: r.tensor(attrOperationSdpaBwdStatsdesc), DO: r.tensor(attrOperationSdpaBwdDoddesc),
		DQ: r.tensor(attrOperationSdpaBwdDqdesc), DK: r.tensor(attrOperationSdpaBwdDkdesc), DV: r.tensor(attrOperationSdpaBwdDvdesc),
	}
}
