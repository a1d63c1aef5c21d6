package igemm

import (
	"slices"

	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
)

// gemmsOf returns the GEMMs that together compute op, or nil if it is no matmul or convolution.
// Only a dgrad that is both strided and dilated needs more than one.
func gemmsOf(op ir.Op) []*gemm {
	switch op := op.(type) {
	case *ir.Matmul:
		return []*gemm{matmulGEMM(op)}
	case *ir.Conv:
		all := []*gemm{}
		if op.Pass == ir.Dgrad {
			for _, phases := range launchPhases(op) {
				all = append(all, dgradGEMM(op, phases))
			}
		} else {
			all = append(all, fpropOrWgradGEMM(op))
		}
		if isPointwise(op) {
			all[0] = all[0].coalesced()
		}
		return all
	}
	return nil
}

// matmulGEMM folds a batch axis into M if B is broadcast along it, and into N if A is, where that leaves
// one mode. Otherwise each matrix would end in a partial tile, and read the shared operand for itself.
func matmulGEMM(m *ir.Matmul) *gemm {
	g := &gemm{op: m}
	sizeM, sizeN, sizeK := m.Sizes()
	row, column, k := coordOf(g.newMode(dimM, sizeM)), coordOf(g.newMode(dimN, sizeN)), coordOf(g.newMode(dimK, sizeK))
	// outer is the axis of a dimension's slowest mode.
	outer := [numDims]int{dimM: m.C.Rank - 2, dimN: m.C.Rank - 1}
	folds := func(axis int, dim gemmDim, own, shared *ir.Tensor) bool {
		gap := func(t ir.Tensor) bool { return t.Strides[axis] != t.Strides[outer[dim]]*t.Dims[outer[dim]] }
		return shared.Strides[axis] == 0 && own.Strides[axis] != 0 && m.C.Dims[axis] > 1 && g.size(dim)*m.C.Dims[axis] <= maxIndex &&
			(g.size(dim) == 1 || !gap(*own) && !gap(m.C) && !slices.ContainsFunc(m.In, gap))
	}
	at := make([]affine, m.C.Rank-2, ir.MaxRank)
	for i := range slices.Backward(at) {
		dim := dimBatch
		if folds(i, dimM, &m.A, &m.B) {
			dim = dimM
		} else if folds(i, dimN, &m.B, &m.A) {
			dim = dimN
		}
		at[i], outer[dim] = coordOf(g.newMode(dim, m.C.Dims[i])), i
	}
	g.a, g.b = newOperand(&m.A, append(at, row, k)), newOperand(&m.B, append(at, k, column))
	g.setResult(append(at, row, column))
	return g.coalesced()
}

// isPointwise reports whether a convolution is a matmul: 1×1, with stride 1 and no padding.
func isPointwise(op *ir.Conv) bool {
	for axis := range op.X.Rank - 2 {
		if op.Stride[axis] != 1 || op.Pad[axis] != 0 || op.X.Dims[2+axis] != op.Y.Dims[2+axis] {
			return false
		}
	}
	return op.Taps() == 1
}

// convCoords holds the index maps of a convolution's three tensors.
type convCoords struct{ x, w, y [2 + ir.MaxSpatial]affine }

func (at *convCoords) setChannels(op *ir.Conv, image, group, c, k mode) {
	at.x[0], at.y[0] = coordOf(image), coordOf(image)
	at.x[1], at.w[1] = coordOf(c).plus(op.W.Dims[1], group), coordOf(c)
	at.y[1] = coordOf(k).plus(op.W.Dims[0]/op.Groups, group)
	at.w[0] = at.y[1]
}

// filterIndex is where a tap lies along one of W's spatial axes.
func filterIndex(op *ir.Conv, axis int, tap affine) affine {
	if op.Flip {
		return affine{constant: op.W.Dims[axis] - 1}.plusAffine(-1, tap)
	}
	return tap
}

func withSpatialBounds(o operand) operand {
	for i := 2; i < len(o.axes); i++ {
		o.axes[i].predicated = true
	}
	return o
}

// fpropOrWgradGEMM maps a convolution to GEMM dimensions, with the groups as the batch.
// The entries use cuDNN's letters, for x[N, C, H, W], w[K, C, R, S] and y[N, K, P, Q]:
//
//	        M            N            K
//	fprop   (N, P, Q)    K            (C, R, S)
//	wgrad   K            (C, R, S)    (N, P, Q)
func fpropOrWgradGEMM(op *ir.Conv) *gemm {
	g := &gemm{op: op, convAxes: true}
	pixels, outChannels, reduction := dimM, dimN, dimK
	if op.Pass == ir.Wgrad {
		pixels, outChannels, reduction = dimK, dimM, dimN
	}
	// Modes are ordered as in memory: C is the fastest if X is channels-last.
	var channel, image mode
	// If the batch axis has stride 1, a filter tap only shifts a tiled TMA box, and im2col is not needed.
	batchInnermost := op.Pass == ir.Wgrad && op.X.Dims[0] > 1 && op.X.Strides[0] == 1 && op.Y.Strides[0] == 1
	if g.pixelsInK = pixels == dimK && !batchInnermost; batchInnermost {
		image = g.newMode(pixels, op.X.Dims[0])
	}
	channelsLast := op.X.Strides[1] == 1 || batchInnermost
	if channelsLast {
		channel = g.newMode(reduction, op.W.Dims[1])
	}
	var at convCoords
	for axis := op.X.Rank - 1; axis >= 2; axis-- {
		position, tap := g.newMode(pixels, op.Y.Dims[axis]), g.newMode(reduction, op.W.Dims[axis])
		at.x[axis] = affine{constant: -op.Pad[axis-2]}.plus(op.Stride[axis-2], position).plus(op.Dilation[axis-2], tap)
		at.y[axis] = coordOf(position)
		at.w[axis] = filterIndex(op, axis, coordOf(tap))
	}
	if !channelsLast {
		channel = g.newMode(reduction, op.W.Dims[1])
	}
	if !batchInnermost {
		image = g.newMode(pixels, op.X.Dims[0])
	}
	at.setChannels(op, image, g.newMode(dimBatch, op.Groups), channel, g.newMode(outChannels, op.W.Dims[0]/op.Groups))
	x := withSpatialBounds(newOperand(&op.X, at.x[:]))
	if op.Pass == ir.Wgrad {
		g.a, g.b = newOperand(&op.Y, at.y[:]), x
		g.setResult(at.w[:])
	} else {
		g.a, g.b = x, newOperand(&op.W, at.w[:])
		g.setResult(at.y[:])
	}
	return g
}

// stridePhase describes one spatial axis of a strided dgrad, in polyphase form. Position
// i = q·stride + φ of dx is reached only by the taps r = ρ + t·stride, where
// ρ = (φ + pad) mod stride, from position q + (φ + pad)/stride − t of dy. So each phase
// φ is a smaller GEMM with no wasted taps, and φ is a batch mode. One more batch coordinate,
// the carry, is 1 when φ + (pad mod stride) ≥ stride; it keeps the index maps affine.
type stridePhase struct {
	stride    int
	carryFrom int // the least φ that carries
	// Phases with ρ ≥ shortFrom have only shortTaps taps, one fewer than the others.
	shortFrom, shortTaps int
}

// launchPhases lists the combinations of φ on the axes that are both strided
// and dilated, where ρ is not affine in φ. Each takes a launch of its own.
func launchPhases(op *ir.Conv) []ir.Spatial {
	all := []ir.Spatial{{}}
	for axis := range op.X.Rank - 2 {
		if op.Dilation[axis] == 1 {
			continue
		}
		for _, earlier := range all {
			for earlier[axis] = 1; earlier[axis] < min(op.Stride[axis], op.X.Dims[2+axis]); earlier[axis]++ {
				all = append(all, earlier)
			}
		}
	}
	return all
}

// dgradGEMM has M = dx's pixels in one stride phase, N = input channels and K = (output channels, taps).
func dgradGEMM(op *ir.Conv, phases ir.Spatial) *gemm {
	g := &gemm{op: op, convAxes: true}
	axes := op.X.Rank - 2
	phased := false
	for axis := range axes {
		phased = phased || op.Stride[axis] > 1 && op.Dilation[axis] == 1
	}
	outChannel := g.newMode(dimK, op.W.Dims[0]/op.Groups)
	var at convCoords
	for axis := op.X.Rank - 1; axis >= 2; axis-- {
		stride, pad, taps, size := op.Stride[axis-2], op.Pad[axis-2], op.W.Dims[axis], op.X.Dims[axis]
		if !phased || op.Dilation[axis-2] > 1 {
			g.addFixedPhase(op, &at, axis, phases[axis-2], phased)
			continue
		}
		q, t := g.newMode(dimM, kernel.CeilDiv(size, stride)), g.newMode(dimK, kernel.CeilDiv(taps, stride))
		phase := g.newMode(dimBatch, min(stride, size))
		carry := mode{dimBatch, axes + 1 + phase.pos}
		g.stridePhases = append(g.stridePhases, stridePhase{stride, stride - pad%stride, (taps-1)%stride + 1, (taps - 1) / stride})
		at.x[axis] = coordOf(phase).plus(stride, q)
		at.y[axis] = affine{constant: pad / stride}.plus(1, q).plus(1, carry).plus(-1, t)
		if taps > 1 { // otherwise the index is 0 in the one phase that has a tap, and its stride must not keep the filter from being vectors
			at.w[axis] = filterIndex(op, axis, affine{constant: pad % stride}.plus(1, phase).plus(-stride, carry).plus(stride, t))
		}
	}
	at.setChannels(op, g.newMode(dimM, op.X.Dims[0]), g.newMode(dimBatch, op.Groups), g.newMode(dimN, op.W.Dims[1]), outChannel)
	g.a, g.b = withSpatialBounds(newOperand(&op.Y, at.y[:])), newOperand(&op.W, at.w[:])
	g.setResult(at.x[:])
	if phased {
		g.out = withSpatialBounds(g.out)
	}
	return g
}

// addFixedPhase adds the modes of a spatial axis for one stride phase: the positions i = q·stride + phase.
func (g *gemm) addFixedPhase(op *ir.Conv, at *convCoords, axis, phase int, phased bool) {
	stride, dilation, pad, taps := op.Stride[axis-2], op.Dilation[axis-2], op.Pad[axis-2], op.W.Dims[axis]
	common := gcd(stride, dilation)
	period := stride / common
	first := 0
	for first < taps && (phase+pad-first*dilation)%stride != 0 {
		first++
	}
	q, t := g.newMode(dimM, kernel.CeilDiv(op.X.Dims[axis]-phase, stride)), g.newMode(dimK, kernel.CeilDiv(taps-first, period))
	at.x[axis] = affine{constant: phase}.plus(stride, q)
	at.y[axis] = affine{constant: (phase + pad - first*dilation) / stride}.plus(1, q).plus(-dilation/common, t)
	at.w[axis] = filterIndex(op, axis, affine{constant: first}.plus(period, t))
	if phased {
		g.newMode(dimBatch, 1)
		g.stridePhases = append(g.stridePhases, stridePhase{stride: 1, carryFrom: 1, shortFrom: 1})
	}
}

func gcd(a, b int) int {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}

// meanK is K averaged over the stride phases.
func (g *gemm) meanK() float64 {
	sizeK := float64(g.size(dimK))
	for j, p := range g.stridePhases {
		if long := g.shape[dimK][1+j]; long > 0 {
			sizeK *= float64(p.shortFrom*long+(p.stride-p.shortFrom)*p.shortTaps) / float64(p.stride*long)
		}
	}
	return sizeK
}
