package cudnn

import "github.com/tenslet/tenslet/internal/compat/opgraph"

// operation returns what the descriptor of an operation or of its parameters stands for, and nil for other kinds.
func (r *reader) operation() any {
	switch r.kind {
	case backendOperationSoftmaxDescriptor:
		return &opgraph.Softmax{
			X: r.Tensor(attrOperationSoftmaxXdesc), Y: r.Tensor(attrOperationSoftmaxYdesc), Stats: r.IfGiven(attrOperationSoftmaxStatsDesc),
			Max: r.IfGiven(attrOperationSoftmaxMaxDesc), Sum: r.IfGiven(attrOperationSoftmaxSumExpDesc),
		}
	case backendOperationPagedCacheLoadDescriptor:
		return &opgraph.PagedLoad{
			Cache: r.Tensor(attrOperationPagedCacheLoadContainerDesc), Table: r.Tensor(attrOperationPagedCacheLoadPageTableDesc),
			Lengths: r.IfGiven(attrOperationPagedCacheLoadSequenceDesc), Y: r.Tensor(attrOperationPagedCacheLoadYdesc),
		}
	case backendOperationBnFinalizeStatisticsDescriptor:
		return r.statisticsNode()
	case backendOperationBnBwdWeightsDescriptor:
		return r.batchGradientsNode()
	case backendOperationSdpaFwdDescriptor:
		return r.attentionNode()
	case backendOperationSdpaBwdDescriptor:
		return r.attentionBackwardNode()
	default:
		return r.Common(r.kind.String())
	}
}

func (r *reader) statisticsNode() *opgraph.BatchStatistics {
	r.Require(attrOperationBnFinalizeStatsMode)
	return &opgraph.BatchStatistics{
		Given: r.Integer(attrOperationBnFinalizeStatsMode) == int(bnFinalizeStatisticsInference),
		Sum:   r.IfGiven(attrOperationBnFinalizeYSumDesc), Squares: r.IfGiven(attrOperationBnFinalizeYSqSumDesc),
		Scale: r.Tensor(attrOperationBnFinalizeScaleDesc), Bias: r.Tensor(attrOperationBnFinalizeBiasDesc),
		Count: r.IfGiven(attrOperationBnFinalizeAccumCountDesc), Epsilon: r.Tensor(attrOperationBnFinalizeEpsilonDesc),
		Momentum:    r.IfGiven(attrOperationBnFinalizeExpAverateFactorDesc),
		RunningMean: r.IfGiven(attrOperationBnFinalizePrevRunningMeanDesc), RunningVariance: r.IfGiven(attrOperationBnFinalizePrevRunningVarDesc),
		NextMean: r.IfGiven(attrOperationBnFinalizeUpdatedRunningMeanDesc), NextVariance: r.IfGiven(attrOperationBnFinalizeUpdatedRunningVarDesc),
		Mean: r.IfGiven(attrOperationBnFinalizeSavedMeanDesc), InvStd: r.IfGiven(attrOperationBnFinalizeSavedInvStdDesc),
		Factor: r.Tensor(attrOperationBnFinalizeEqScaleDesc), Shift: r.Tensor(attrOperationBnFinalizeEqBiasDesc),
	}
}

func (r *reader) batchGradientsNode() *opgraph.BatchGradients {
	return &opgraph.BatchGradients{
		X: r.Tensor(attrOperationBnBwdWeightsXDesc), DY: r.Tensor(attrOperationBnBwdWeightsDyDesc), Scale: r.Tensor(attrOperationBnBwdWeightsBnScaleDesc),
		Mean: r.Tensor(attrOperationBnBwdWeightsMeanDesc), InvStd: r.Tensor(attrOperationBnBwdWeightsInvstdDesc),
		DScale: r.Tensor(attrOperationBnBwdWeightsDbnScaleDesc), DBias: r.Tensor(attrOperationBnBwdWeightsDbnBiasDesc),
		OfDY: r.IfGiven(attrOperationBnBwdWeightsEqDyScaleDesc), OfX: r.IfGiven(attrOperationBnBwdWeightsEqXScaleDesc), Shift: r.IfGiven(attrOperationBnBwdWeightsEqBias),
	}
}

func (r *reader) attentionNode() *opgraph.Attention {
	return &opgraph.Attention{
		Attending: opgraph.Attending{
			Q: r.Tensor(attrOperationSdpaFwdQdesc), K: r.Tensor(attrOperationSdpaFwdKdesc), V: r.Tensor(attrOperationSdpaFwdVdesc),
			Scale:        r.IfGiven(attrOperationSdpaFwdScaledesc),
			QueryLengths: r.IfGiven(attrOperationSdpaFwdSeqLenQdesc), KeyLengths: r.IfGiven(attrOperationSdpaFwdSeqLenKvdesc),
			KeyPages: r.IfGiven(attrOperationSdpaFwdPageTableKdesc), ValuePages: r.IfGiven(attrOperationSdpaFwdPageTableVdesc),
		},
		O: r.Tensor(attrOperationSdpaFwdOdesc), Stats: r.IfGiven(attrOperationSdpaFwdStatsdesc),
	}
}

func (r *reader) attentionBackwardNode() *opgraph.AttentionBackward {
	return &opgraph.AttentionBackward{
		Attending: opgraph.Attending{
			Q: r.Tensor(attrOperationSdpaBwdQdesc), K: r.Tensor(attrOperationSdpaBwdKdesc), V: r.Tensor(attrOperationSdpaBwdVdesc),
			Scale:        r.IfGiven(attrOperationSdpaBwdScaledesc),
			QueryLengths: r.IfGiven(attrOperationSdpaBwdSeqLenQdesc), KeyLengths: r.IfGiven(attrOperationSdpaBwdSeqLenKvdesc),
		},
		O: r.Tensor(attrOperationSdpaBwdOdesc), Stats: r.Tensor(attrOperationSdpaBwdStatsdesc), DO: r.Tensor(attrOperationSdpaBwdDoddesc),
		DQ: r.Tensor(attrOperationSdpaBwdDqdesc), DK: r.Tensor(attrOperationSdpaBwdDkdesc), DV: r.Tensor(attrOperationSdpaBwdDvdesc),
	}
}
