package attention

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// maxDecodeRows is the most queries of a GQA group's heads for which the decode kernel
// competes with the tiled ones. It takes more where those would have to copy the cache.
const maxDecodeRows = 4 * warpRows

// segmentTiles is how many tiles an SM reads in the time of a segment's prologue and epilogue.
const segmentTiles = 24

// decodeShape is the warps of a block, and the stages of each.
type decodeShape struct {
	warps, stages int
	// half uses one of the two blocks that fit an SM. It has half as many results
	// to merge, and leaves room for the next kernel's block to start early.
	half bool
}

var decodeShapes = []decodeShape{{4, 2, false}, {8, 2, false}, {4, 3, true}}

func (s decodeShape) String() string {
	name := fmt.Sprintf("warps%d,stages%d", s.warps, s.stages)
	if s.half {
		name += ",half"
	}
	return name
}

// decodeLaunch is one configuration of the decode kernel for one problem.
type decodeLaunch struct {
	launch
	kernel                          decodeKernel
	rowTiles, ranges, rangesPerHead int
	blocks                          int // on an SM
}

func checkDecodable(a *ir.Attention, limits *gpu.Limits) error {
	s := a.Sizes()
	switch rows := s.Queries * s.GroupSize(); {
	case !limits.Arch.Has(ptx.AsyncCopy):
		return fmt.Errorf("it needs sm_%d, and the device is sm_%d", ptx.Ampere, limits.Arch)
	case rows > maxDecodeRows && !a.HasNarrowCache() && !a.IsOpen():
		return fmt.Errorf("%d queries share a KV head; the most is %d", rows, maxDecodeRows)
	case a.HasDropout() || a.DropoutMask.Present():
		return errors.New("it has no dropout")
	case a.Q.Type == ir.F64:
		return errors.New("it has no f64")
	case max(s.HeadDim, s.ValueHeadDim) > maxHeadDim:
		return fmt.Errorf("head dimensions of %d and %d; the most is %d", s.HeadDim, s.ValueHeadDim, maxHeadDim)
	case s.Keys == 0 || a.Q.Count() == 0 || max(s.Keys, rows/4, s.Batch*s.KVHeads*(s.Keys/mmaK+1)) >= maxLength/4:
		return fmt.Errorf("%d queries on %d keys in each of %d heads are none, or too many for 32-bit indices", s.Queries, s.Keys, s.Batch*s.Heads)
	}
	for _, c := range a.Cache() {
		if elements := ir.VectorBytes / c.Type.Size(); !hasVectorRows(c.Tensor, elements) || a.IsOpen() && c.RowStep%elements != 0 {
			return errUnalignedRows(c.Tensor)
		}
	}
	return nil
}

func proposeDecode(t gpu.Target, a *ir.Attention) (choices []backend.Choice, err error) {
	limits, l := t.Limits(), forwardLaunch(a, ptx.Ampere)
	if err := cmp.Or(a.CheckLowered(), checkDecodable(a, limits), l.checkIndices()); err != nil {
		return nil, err
	}
	l.describeOperands()
	l.HeadDims, l.BlockM, l.BlockN = l.paddedHeadDims(), warpRows, mmaK
	if l.cachePanels(0)+l.cachePanels(1) <= 2 && l.operandParts() == 1 && !l.modifies() {
		l.BlockN *= 2 // a stage of 8 KB
	}
	if l.Cache.PageRows = l.BlockN; l.Cache.Layout == paged {
		l.Cache.PageRows = commonPowerOfTwo(l.BlockN, a.K.Dims[2])
	}
	for _, shape := range decodeShapes {
		if d := newDecodeLaunch(l, shape, limits); d != nil {
			choices = append(choices, backend.Choice{Config: shape.String(), Seconds: d.estimate(limits), Workspace: d.workspace(), Build: gpu.Steps(t, d)})
		}
	}
	if choices == nil {
		return nil, fmt.Errorf("head dimensions of %d and %d do not fit %d bytes of shared memory", l.headDim(0), l.headDim(1), limits.SharedBytes)
	}
	return choices, nil
}

// maxWarps is how many warps the registers of an SM hold without spilling.
func (k decodeKernel) maxWarps() int {
	if k.HeadDims[1]*k.BlockN > 128*mmaK || k.modifies() || k.operandParts() > 1 || k.Cache.PageRows < mmaK {
		return 8
	}
	return 12
}

// newDecodeLaunch returns nil if the shape does not fit an SM.
func newDecodeLaunch(l launch, shape decodeShape, limits *gpu.Limits) *decodeLaunch {
	l.Stages = shape.stages
	k, s := decodeKernel{config: l.config, Warps: shape.warps}, l.inputs.Sizes()
	for k.Blocks = k.maxWarps() / k.Warps; k.sharedBytes() > limits.SharedBytesEach(k.Blocks); k.Blocks-- {
		if k.Blocks == 1 {
			return nil
		}
	}
	d := &decodeLaunch{launch: l, kernel: k, rowTiles: kernel.CeilDiv(s.Queries*s.GroupSize(), warpRows), blocks: k.Blocks}
	if shape.half {
		if d.blocks = 1; k.Blocks != 2 {
			return nil
		}
	}
	d.divide(limits.SMs * d.blocks / d.rowTiles)
	return d
}

// divide chooses the ranges, so many of which run at once. One that lies
// within a head has one prologue and epilogue, which is worth idling a few SMs.
func (d *decodeLaunch) divide(atOnce int) {
	const shortHead = 8 // tiles for each warp
	s := d.inputs.Sizes()
	heads, warpTiles := s.Batch*s.KVHeads, kernel.CeilDiv(s.Keys, d.BlockN*d.kernel.Warps)
	d.ranges = max(min(atOnce, heads*kernel.CeilDiv(warpTiles, minRangeTiles), maxRanges), 1)
	each := max(d.ranges/heads, 1)
	isBalanced := 4*each*heads >= 3*roundUp(each*heads, d.ranges)
	if d.hasEqualLengths() && (isBalanced || warpTiles <= shortHead) && heads <= gpu.MaxGridYZ {
		d.ranges, d.rangesPerHead = each*heads, each
	} else if heads <= d.ranges && 8*each*heads >= 7*d.ranges { // the lengths may yet be equal
		d.ranges = each * heads
	}
}

func (d *decodeLaunch) hasEqualLengths() bool {
	return d.inputs.Q.Dims[0] == 1 || !d.lengths[0].Present() && !d.lengths[1].Present()
}

func (d *decodeLaunch) counterBytes() int { return backend.AlignUp(8 * d.rowTiles * d.ranges) }

func (d *decodeLaunch) workspace() int {
	if d.ranges == 1 || d.rangesPerHead == 1 {
		return 0
	}
	return d.counterBytes() + 2*d.rowTiles*d.ranges*d.partialBytes()
}

// tileSeconds is how long a warp scheduler takes to issue a tile's instructions.
func (k decodeKernel) tileSeconds() float64 {
	const perKey, perElement = 11e-9, 0.066e-9
	return float64(k.BlockN*k.operandParts()) * (perKey + perElement*float64(k.HeadDims[0]+k.HeadDims[1]))
}

// estimate is fitted to an H200's times.
func (d *decodeLaunch) estimate(limits *gpu.Limits) float64 {
	const tileLatency, prologue, vectorSeconds, arrival, exposed = 0.75e-6, 2.4e-6, 0.5e-6, 1e-6, 1e-6
	k, s, perSM := d.kernel, d.inputs.Sizes(), d.blocks
	if d.rangesPerHead == 1 {
		perSM = k.Blocks
	}
	heads, blocks := s.Batch*s.KVHeads, min(d.ranges*d.rowTiles, limits.SMs*perSM)
	tiles := float64(heads * d.rowTiles * kernel.CeilDiv(visibleKeys(d.inputs), k.BlockN))
	perWarp := tiles / float64(blocks*k.Warps)
	mainloop := gpu.Overlapped(cacheSeconds(d.inputs, limits, 1), tiles/float64(4*min(blocks, limits.SMs))*k.tileSeconds(),
		max(perWarp-1, 0)*max(tileLatency, k.tileSeconds()))
	// A thread takes so many vectors of the result in turn.
	vectors := float64(kernel.CeilDiv(min(s.Queries*s.GroupSize(), warpRows)*k.HeadDims[1]/4, k.Warps*kernel.WarpSize))
	laterSegments := max(float64(heads*d.rowTiles)/float64(blocks)-1, 0)
	seconds := gpu.LaunchSeconds + vectors*vectorSeconds + gpu.Overlapped(mainloop, (laterSegments+0.5)*(prologue+vectors*vectorSeconds), 0)
	if perSM == 1 { // no other block loads meanwhile
		seconds += laterSegments * exposed
	}
	if others := kernel.CeilDiv(d.ranges, heads) - 1; others > fewMerged {
		seconds += arrival + vectors*1.2e-6*float64(kernel.CeilDiv(others, mergedAtOnce))
	} else if d.workspace() > 0 {
		seconds += arrival + vectors*0.7e-6
	}
	return seconds
}

// Build implements gpu.Step.
func (d *decodeLaunch) Build(t gpu.Target) (backend.Kernel, error) {
	s := d.inputs.Sizes()
	program := gpu.Program[decodeParams]{
		Kernel: d.kernel, Grid: gpu.Grid{d.rowTiles, d.ranges},
		Params: decodeParams{
			params: d.problemParams(), Batch: int32(s.Batch), KVHeads: int32(s.KVHeads),
			RangesPerHead: int32(d.rangesPerHead), PaddingTiles: int32(segmentTiles / d.blocks),
		},
		Bind: func(p *decodeParams, f *backend.Frame) error {
			p.Counters = gpu.PointerOf(f.Workspace)
			p.Partials = p.Counters + gpu.Pointer(d.counterBytes())
			return d.bind(t, &p.params, f)
		},
	}
	if d.hasEqualLengths() {
		program.Params.EqualLengths = 1
	}
	return program.Build(t)
}
