package miopen

import (
	"cmp"
	"math"

	"github.com/tenslet/tenslet/internal/activation"
	"github.com/tenslet/tenslet/internal/cabi"
	"github.com/tenslet/tenslet/internal/compat/opgraph"
	"github.com/tenslet/tenslet/internal/ir"
)

// reader makes sense of a record that is being finalized, and keeps the first thing wrong with it.
type reader struct {
	*record
	err error
}

func (r *reader) fail(err error) { r.err = cmp.Or(r.err, err) }

func (r *reader) require(names ...attribute) {
	for _, name := range names {
		if r.Settings[name].count() == 0 {
			r.fail(cabi.Badf("the %v needs %v", r.Kind, name))
		}
	}
}

// meanings returns those of the records that an attribute names, which must all be Ts.
func meanings[T any](r *reader, name attribute) []T {
	var list []T
	for _, link := range r.Settings[name].Links {
		meaning, ok := link.meaning.(T)
		if list = append(list, meaning); !ok {
			r.fail(cabi.Badf("%v cannot be a %v", name, link.Kind))
		}
	}
	return list
}

func optionalLink[T any](r *reader, name attribute) (meaning T) {
	if list := meanings[T](r, name); len(list) > 0 {
		meaning = list[0]
	}
	return meaning
}

func requiredLink[T any](r *reader, name attribute) T {
	r.require(name)
	return optionalLink[T](r, name)
}

func (r *reader) tensor(name attribute) *opgraph.Tensor {
	return requiredLink[*opgraph.Tensor](r, name)
}

func (r *reader) ifGiven(name attribute) *opgraph.Tensor {
	return optionalLink[*opgraph.Tensor](r, name)
}

// integers reads whole numbers, which may be written as fractions.
func (r *reader) integers(name attribute) []int {
	s := r.Settings[name]
	values := make([]int, s.count())
	for i := range values {
		if s.Type != ofFraction {
			values[i] = s.integer(i)
		} else if above, below := s.integer(2*i), s.integer(2*i+1); below > 0 && above%below == 0 {
			values[i] = above / below
		} else {
			r.fail(cabi.Unsupportedf("%v is %d/%d, not a whole number", name, above, below))
		}
	}
	return values
}

// spatial reads a number, at least least, for each of the axes that another attribute counts.
func (r *reader) spatial(name, axesName attribute, least int) (s ir.Spatial) {
	values, axes := r.integers(name), r.integer(axesName)
	if r.fail(checkSpatialAxes(axes)); len(values) != axes {
		r.fail(cabi.Badf("%v has %d elements for %d spatial dimensions", name, len(values), axes))
	}
	if copy(s[:], values); r.err == nil {
		r.fail(atLeast(least, name.String(), s, axes))
	}
	return s
}

// meaningOf gives an operation a node; the descriptor of an operation's parameters means a node with no tensors yet.
func (r *reader) meaningOf() any {
	switch r.Kind {
	case backendTensorDescriptor:
		return r.graphTensor()
	case backendConvolutionDescriptor:
		return r.convolution()
	case backendPointwiseDescriptor:
		return r.pointwise()
	case backendMatmulDescriptor:
		r.require(attrMatmulCompType)
		return opgraph.Matmul{Padding: r.number(attrMatmulPaddingValue)}
	case backendReductionDescriptor:
		r.require(attrReductionOperator, attrReductionCompType)
		return opgraph.Reduction{Kind: reductionKinds[r.integer(attrReductionOperator)]}
	case backendResampleDescriptor:
		return r.pooling()
	case backendRngDescriptor:
		return r.distribution()
	default:
		if node := r.node(); node != nil {
			return node
		}
		return r.planning()
	}
}

func (r *reader) node() opgraph.Node {
	switch r.Kind {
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
		m := requiredLink[opgraph.Matmul](r, attrOperationMatmulDesc)
		m.A, m.B, m.C = r.tensor(attrOperationMatmulAdesc), r.tensor(attrOperationMatmulBdesc), r.tensor(attrOperationMatmulCdesc)
		m.Rows, m.Columns = r.ifGiven(attrOperationMatmulGemmMOverrideDesc), r.ifGiven(attrOperationMatmulGemmNOverrideDesc)
		m.Depth = r.ifGiven(attrOperationMatmulGemmKOverrideDesc)
		return &m
	case backendOperationReductionDescriptor:
		n := requiredLink[opgraph.Reduction](r, attrOperationReductionDesc)
		n.X, n.Y = r.tensor(attrOperationReductionXdesc), r.tensor(attrOperationReductionYdesc)
		return &n
	case backendOperationGenStatsDescriptor:
		return &opgraph.Moments{X: r.tensor(attrOperationGenstatsXdesc), Sum: r.tensor(attrOperationGenstatsSumdesc), Squares: r.tensor(attrOperationGenstatsSqsumdesc)}
	case backendOperationResampleFwdDescriptor, backendOperationResampleBwdDescriptor:
		return r.poolNode()
	case backendOperationNormForwardDescriptor:
		return r.normNode()
	case backendOperationNormBackwardDescriptor:
		return r.normBackwardNode()
	case backendOperationReshapeDescriptor:
		return &opgraph.Reshape{X: r.tensor(attrOperationReshapeXdesc), Y: r.tensor(attrOperationReshapeYdesc)}
	case backendOperationConcatDescriptor:
		r.require(attrOperationConcatInputDescs)
		return &opgraph.Concat{In: meanings[*opgraph.Tensor](r, attrOperationConcatInputDescs), Y: r.tensor(attrOperationConcatOutputDesc), Axis: r.integer(attrOperationConcatAxis)}
	case backendOperationRngDescriptor:
		n := requiredLink[opgraph.Random](r, attrOperationRngDesc)
		n.Y, n.Offset = r.tensor(attrOperationRngYdesc), r.ifGiven(attrOperationRngOffsetDesc)
		n.Seed, n.SeedTensor = uint64(r.integer(attrOperationRngSeed)), r.ifGiven(attrOperationRngSeed)
		return &n
	default:
		return nil
	}
}

func (r *reader) graphTensor() *opgraph.Tensor {
	r.require(attrTensorDataType, attrTensorDimensions, attrTensorStrides, attrTensorUniqueId)
	d, err := ir.Strided(dataType(r.integer(attrTensorDataType)).element(), r.integers(attrTensorDimensions), r.integers(attrTensorStrides))
	if r.fail(cmp.Or(err, (&tensorDesc{}).set(d))); r.integer(attrTensorVectorCount) != 1 {
		r.fail(cabi.Unsupportedf("vectorised tensors"))
	}
	return &opgraph.Tensor{
		Desc: d, UID: int64(r.integer(attrTensorUniqueId)), Virtual: r.integer(attrTensorIsVirtual) != 0, ByValue: r.integer(attrTensorIsByValue) != 0,
	}
}

type graphConvolution struct {
	ir.Window
	axes       int
	transposed bool
}

func (r *reader) convolution() graphConvolution {
	r.require(attrConvolutionCompType, attrConvolutionConvMode)
	const axes = attrConvolutionSpatialDims
	return graphConvolution{ir.Window{
		Stride: r.spatial(attrConvolutionFilterStrides, axes, 1), Dilation: r.spatial(attrConvolutionDilations, axes, 1),
		Pad: r.spatial(attrConvolutionPrePaddings, axes, 0), PadAfter: r.spatial(attrConvolutionPostPaddings, axes, 0),
	}, r.integer(axes), convolutionMode(r.integer(attrConvolutionConvMode)) == modeTranspose}
}

func (r *reader) convNode(pass ir.Pass, alpha, x, w, y attribute) *opgraph.Conv {
	g := requiredLink[graphConvolution](r, alpha+2)
	c := &opgraph.Conv{Pass: pass, X: r.tensor(x), W: r.tensor(w), Y: r.tensor(y), Window: g.Window, Alpha: r.number(alpha), Beta: r.number(alpha + 1)}
	if r.err == nil && c.X.Rank != g.axes+2 {
		r.fail(cabi.Badf("the convolution has %d spatial dimensions, but x has shape %v", g.axes, c.X.Shape()))
	}
	if g.transposed {
		c.X, c.Y, c.Pass = c.Y, c.X, transposedPasses[pass]
	}
	return c
}

var graphOperators = map[pointwiseMode]opgraph.Operator{
	pointwiseAdd: opgraph.Add, pointwiseAddSquare: opgraph.AddSquare, pointwiseDiv: opgraph.Div, pointwiseMax: opgraph.Max,
	pointwiseMin: opgraph.Min, pointwiseMod: opgraph.Mod, pointwiseMul: opgraph.Mul, pointwisePow: opgraph.Pow, pointwiseSub: opgraph.Sub,
	pointwiseAbs: opgraph.Abs, pointwiseCeil: opgraph.Ceil, pointwiseCos: opgraph.Cos, pointwiseExp: opgraph.Exp,
	pointwiseFloor: opgraph.Floor, pointwiseLog: opgraph.Log, pointwiseNeg: opgraph.Neg, pointwiseRsqrt: opgraph.Rsqrt,
	pointwiseSin: opgraph.Sin, pointwiseSqrt: opgraph.Sqrt, pointwiseTan: opgraph.Tan, pointwiseErf: opgraph.Erf,
	pointwiseIdentity: opgraph.Identity, pointwiseReciprocal: opgraph.Reciprocal, pointwiseGenIndex: opgraph.Index,
	pointwiseCmpEq: opgraph.Equal, pointwiseCmpNeq: opgraph.NotEqual, pointwiseCmpGt: opgraph.Greater, pointwiseCmpGe: opgraph.GreaterEqual,
	pointwiseCmpLt: opgraph.Less, pointwiseCmpLe: opgraph.LessEqual, pointwiseLogicalAnd: opgraph.And, pointwiseLogicalOr: opgraph.Or,
	pointwiseLogicalNot: opgraph.Not, pointwiseBinarySelect: opgraph.Select,
}

const noUpperClip = math.MaxFloat32

func (r *reader) pointwise() opgraph.Pointwise {
	r.require(attrPointwiseMode, attrPointwiseMathPrec)
	mode, op := pointwiseMode(r.integer(attrPointwiseMode)), opgraph.Activate
	if plain, ok := graphOperators[mode]; ok {
		return opgraph.Pointwise{Op: plain, Axis: r.integer(attrPointwiseAxis), Integer: !dataType(r.integer(attrPointwiseMathPrec)).element().IsFloat()}
	}
	if mode >= pointwiseReluBwd {
		mode, op = mode-pointwiseReluBwd+pointwiseReluFwd, opgraph.ActivateBackward
	}
	return opgraph.Pointwise{Op: op, Activation: map[pointwiseMode]activation.Function{
		pointwiseReluFwd: r.rectifier(), pointwiseTanhFwd: activation.Of(activation.Tanh), pointwiseSigmoidFwd: activation.Of(activation.Sigmoid),
		pointwiseEluFwd: activation.Of(activation.ELU, r.number(attrPointwiseEluAlpha)), pointwiseGeluFwd: activation.Of(activation.GELU),
		pointwiseSoftplusFwd:       activation.Of(activation.Softplus, r.number(attrPointwiseSoftplusBeta)),
		pointwiseSwishFwd:          activation.Of(activation.Swish, r.number(attrPointwiseSwishBeta)),
		pointwiseGeluApproxTanhFwd: activation.Of(activation.GELUTanh),
	}[mode]}
}

func (r *reader) rectifier() activation.Function {
	low, high, slope := r.number(attrPointwiseReluLowerClip), r.number(attrPointwiseReluUpperClip), r.number(attrPointwiseReluLowerClipSlope)
	switch {
	case high < noUpperClip:
	case low == 0 && slope == 0:
		return activation.Of(activation.ReLU)
	default:
		high = math.Inf(1)
	}
	return activation.Of(activation.LeakyClamp, low, high, slope)
}

func (r *reader) pointwiseNode() *opgraph.Pointwise {
	p := requiredLink[opgraph.Pointwise](r, attrOperationPointwisePwDescriptor)
	p.Alpha1, p.Alpha2 = r.number(attrOperationPointwiseAlpha1), r.number(attrOperationPointwiseAlpha2)
	if p.Op == opgraph.ActivateBackward {
		if r.ifGiven(attrOperationPointwiseXdesc) == nil && r.ifGiven(attrOperationPointwiseYdesc) != nil && p.Activation.Kind != activation.ReLU {
			r.fail(cabi.Unsupportedf("this activation's gradient from y; give x"))
		}
		if p.X = cmp.Or(r.ifGiven(attrOperationPointwiseXdesc), r.ifGiven(attrOperationPointwiseYdesc)); p.X == nil {
			r.require(attrOperationPointwiseXdesc)
		}
		p.B, p.Y = r.tensor(attrOperationPointwiseDydesc), r.tensor(attrOperationPointwiseDxdesc)
		return &p
	}
	if p.X, p.Y = r.tensor(attrOperationPointwiseXdesc), r.tensor(attrOperationPointwiseYdesc); p.Op.Arity() >= 2 {
		p.B = r.tensor(attrOperationPointwiseBdesc)
	}
	if p.Op.Arity() == 3 {
		p.T = r.tensor(attrOperationPointwiseTdesc)
	}
	return &p
}

// MIOpen names attributes for these but declares no values, so they have the numbers of cuDNN, whose API it follows.
var (
	graphPoolModes = map[int]ir.PoolMode{2: ir.PoolAveragePadded, 3: ir.PoolMax, 4: ir.PoolAverage}
	graphNorms     = [...]opgraph.NormKind{opgraph.LayerNorm, opgraph.InstanceNorm, opgraph.BatchNorm, opgraph.GroupNorm, opgraph.RMSNorm}
)

const (
	zeroPadding    = 0
	inferencePhase = 0
)

func (r *reader) pooling() ir.Pooling {
	r.require(attrResampleMode)
	const axes = attrResampleSpatialDims
	mode, known := graphPoolModes[r.integer(attrResampleMode)]
	p := ir.Pooling{Mode: mode, Size: r.spatial(attrResampleWindowDims, axes, 1), Window: ir.Window{
		Stride: r.spatial(attrResampleStrides, axes, 1), Pad: r.spatial(attrResamplePrePaddings, axes, 0), PadAfter: r.spatial(attrResamplePostPaddings, axes, 0),
	}}
	if !known || mode == ir.PoolAveragePadded && r.integer(attrResamplePaddingMode) != zeroPadding {
		r.fail(cabi.Unsupportedf("resampling mode %d with padding mode %d", r.integer(attrResampleMode), r.integer(attrResamplePaddingMode)))
	}
	for axis, size := range p.Size {
		p.Dilation[axis] = min(size, 1)
	}
	p.SkipNaN = mode == ir.PoolMax && r.integer(attrResampleNanPropagation) == int(notPropagateNan)
	return p
}

func (r *reader) poolNode() *opgraph.Pool {
	if r.Kind == backendOperationResampleFwdDescriptor {
		return &opgraph.Pool{
			Pooling: requiredLink[ir.Pooling](r, attrOperationResampleFwdDesc), Indices: r.ifGiven(attrOperationResampleFwdIdxdesc),
			X: r.tensor(attrOperationResampleFwdXdesc), Y: r.tensor(attrOperationResampleFwdYdesc),
			Alpha: r.number(attrOperationResampleFwdAlpha), Beta: r.number(attrOperationResampleFwdBeta),
		}
	}
	return &opgraph.Pool{
		Pooling: requiredLink[ir.Pooling](r, attrOperationResampleBwdDesc), Backward: true, Indices: r.ifGiven(attrOperationResampleBwdIdxdesc),
		X: r.ifGiven(attrOperationResampleBwdXdesc), Y: r.tensor(attrOperationResampleBwdDydesc), DX: r.tensor(attrOperationResampleBwdDxdesc),
		Alpha: r.number(attrOperationResampleBwdAlpha), Beta: r.number(attrOperationResampleBwdBeta),
	}
}

func (r *reader) normNode() *opgraph.Norm {
	r.require(attrOperationNormFwdMode, attrOperationNormFwdPhase)
	kind := graphNorms[r.integer(attrOperationNormFwdMode)]
	return &opgraph.Norm{
		Kind: kind, Given: kind == opgraph.BatchNorm && r.integer(attrOperationNormFwdPhase) == inferencePhase,
		X: r.tensor(attrOperationNormFwdXdesc), Y: r.tensor(attrOperationNormFwdYdesc),
		Scale: r.ifGiven(attrOperationNormFwdScaleDesc), Bias: r.ifGiven(attrOperationNormFwdBiasDesc),
		Mean: r.ifGiven(attrOperationNormFwdMeanDesc), InvStd: r.ifGiven(attrOperationNormFwdInvVarianceDesc),
		Epsilon: r.ifGiven(attrOperationNormFwdEpsilonDesc), Momentum: r.ifGiven(attrOperationNormFwdExpAvgFactorDesc),
		RunningMean: r.ifGiven(attrOperationNormFwdInputRunningMeanDesc), RunningVariance: r.ifGiven(attrOperationNormFwdInputRunningVarDesc),
		NextMean: r.ifGiven(attrOperationNormFwdOutputRunningMeanDesc), NextVariance: r.ifGiven(attrOperationNormFwdOutputRunningVarDesc),
	}
}

func (r *reader) normBackwardNode() *opgraph.NormBackward {
	r.require(attrOperationNormBwdMode)
	return &opgraph.NormBackward{
		Kind: graphNorms[r.integer(attrOperationNormBwdMode)], X: r.tensor(attrOperationNormBwdXdesc), DY: r.tensor(attrOperationNormBwdDydesc),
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
