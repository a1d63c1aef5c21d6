package attention

import (
	"errors"
	"fmt"
	"math"

	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

const (
	maxHeadDim = 256 // on tensor cores
	maxTile    = 256 // rows or columns
	maxLength  = 1 << 28
)

// configure chooses the tile sizes of a launch, or says why its tier cannot run it.
func (l *launch) configure(limits *gpu.Limits) error {
	if l.columns() == 0 {
		l.bias, l.dBias, l.dropoutMask, l.modInputs, l.ScoreMod = ir.Tensor{}, ir.Tensor{}, ir.Tensor{}, nil, expr.Program{}
	}
	if err := l.checkIndices(); err != nil {
		return err
	}
	l.describeOperands()
	var err error
	switch {
	case l.Tier == ptx.Maxwell:
		l.tileForFMA()
	case l.isFP8() && l.inWorkspace[3]:
		err = l.tileForFP8(limits)
	default:
		err = l.tileForTensorCores(limits)
	}
	if err != nil {
		return err
	}
	iterations := kernel.CeilDiv(l.columns(), l.BlockN) * l.inputs.Sizes().GroupSize()
	if max(l.rows(), l.columns(), l.heads()*kernel.CeilDiv(l.rows()+maxTile, preprocessRows)/4, iterations, l.headDim(0), l.headDim(1)) >= maxLength {
		return fmt.Errorf("%d heads of %d×%d scores are too many for 32-bit indices", l.heads(), l.rows(), l.columns())
	}
	return nil
}

// checkIndices checks what kernels index with 32 bits, whatever their tiles.
func (l *launch) checkIndices() error {
	for _, t := range l.perScore() {
		if l.Tier != ptx.Maxwell && t.Strides[3]*t.Type.Size() > math.MaxInt32 {
			return fmt.Errorf("a bias or mask has a stride of %d", t.Strides[3])
		}
	}
	for _, t := range l.operands[2:] {
		if l.Cache.Layout != padded && max(t.Dims[0], t.Dims[2]) > math.MaxInt32-maxLength {
			return fmt.Errorf("a cache of shape %v is too large for 32-bit indices", t.Shape())
		}
	}
	return nil
}

func errUnalignedRows(t ir.Tensor) error {
	return fmt.Errorf("the rows of %v are not contiguous, aligned multiples of 16 bytes", t.Desc)
}

func (l *launch) paddedHeadDims() [2]int {
	return [2]int{roundUp(l.headDim(0), headDimAlignment), roundUp(l.headDim(1), headDimAlignment)}
}

func (l *launch) tileForFMA() {
	width := 128
	l.BlockM, l.BlockN = 64, 32
	if l.Pass == dKdVPass {
		width /= 2
	}
	if l.OperandTypes[0] == ir.F64 {
		width, l.BlockN = 32, 16
	}
	for width > headDimAlignment && width/2 >= max(l.outputs[0].Dims[3], l.outputs[1].Dims[3]) {
		width /= 2
	}
	l.HeadDims = [2]int{width, width}
}

func (l *launch) checkTensorCores(limits *gpu.Limits) error {
	switch {
	case l.Tier == ptx.Hopper && !limits.Arch.Has(ptx.WarpgroupMMA):
		return fmt.Errorf("it needs sm_%d, and the device is sm_%d", l.Tier, limits.Arch)
	case !l.OperandTypes[0].IsHalf():
		return fmt.Errorf("q is %v, not f16 or bf16", l.OperandTypes[0])
	case l.inputs.HasNarrowCache() || l.inputs.IsOpen():
		return errors.New("the cache is narrower than q, or open")
	case l.Tier == ptx.Hopper && l.Cache.Layout == paged && l.inputs.K.Dims[2]%swizzleRows != 0:
		return fmt.Errorf("a page of %d keys is not a multiple of %d", l.inputs.K.Dims[2], swizzleRows)
	case l.BF16x6 && max(l.rows(), l.columns()) >= maxLength/maxHeadDim:
		return fmt.Errorf("%d×%d scores are too many for 32-bit indices", l.rows(), l.columns())
	case max(l.headDim(0), l.headDim(1)) > maxHeadDim:
		return fmt.Errorf("head dimensions of %d and %d; the most is %d", l.headDim(0), l.headDim(1), maxHeadDim)
	}
	if err := limits.Arch.CheckMMA(l.operandType()); err != nil {
		return err
	}
	for _, t := range l.operands {
		if t.Present() && (!hasVectorRows(t, 8) || t.Count() == 0) {
			return errUnalignedRows(t)
		}
	}
	return nil
}

// tileRegisters is how many registers a thread needs for its output accumulators, and for S, P, dP and dS.
func (c config) tileRegisters() int {
	registers := c.BlockN
	if c.residents() == 1 {
		registers = c.BlockN * 3 / 4
	}
	if c.BF16x6 { // two more parts of P and of dS, and the sum that is promoted
		registers += c.residents()*c.BlockN*3/4 + min(max(c.HeadDims[0], c.HeadDims[1]), promotedColumns)/2
	}
	if len(c.ScoreMod.Results) == 2 && c.residents() == 2 {
		registers += c.BlockN / 2
	}
	for i, out := range c.Outputs {
		if out.Type != 0 {
			registers += c.HeadDims[i] / 2
		}
	}
	return registers * c.rowTiles()
}

// spareRegisters is how many more it needs, found by what ptxas compiles without spilling.
func (c config) spareRegisters() int {
	spare := 32
	if c.Tier == ptx.Ampere {
		copies := c.operandBytes(2, c.BlockN) / ir.VectorBytes / (c.mmaWarps() * kernel.WarpSize)
		if spare = 72; c.isPlain() && copies <= 8 && !c.Prefetch && !c.SplitKV && c.Cache.Layout == padded {
			spare = 63
		}
		if c.Pass == dKdVPass && !c.StagedStats { // whose loads from global memory start early
			spare += c.BlockN / 2
		}
	}
	if c.Prefetch {
		if spare += c.operandBytes(2, c.BlockN) / 4 / (c.mmaWarps() * kernel.WarpSize); max(c.HeadDims[0], c.HeadDims[1]) > 128 {
			spare += 16
		}
	}
	if c.modifies() || c.DropoutMask.Type != 0 || c.DBias.Type != 0 || c.AmaxDS || c.VarLen {
		spare += 20
	}
	for _, how := range append([]access{c.Bias, c.DropoutMask}, c.ModInputs...) {
		if how.Type != 0 && !how.Vector && !how.PerRow {
			spare += 16
		}
	}
	if c.DropoutMask.Type != 0 && c.Pass == dKdVPass { // which applies it twice
		spare += 16
	}
	if !c.ScoreMod.Empty() {
		spare += 16 + 12*len(c.ModInputs)
	}
	if c.DBiasReduction.acrossTiles() {
		spare += 24
	}
	if c.Dropout != noDropout {
		spare += c.dropoutRegisters()
	}
	return spare
}

// dropoutRegisters is how many Philox needs. Fewer do on Hopper, where wgmma reads its operands from shared memory.
func (c config) dropoutRegisters() int {
	if c.Tier == ptx.Hopper && c.Pass != forward {
		return 16
	}
	return 40
}

func (l *launch) tileForTensorCores(limits *gpu.Limits) error {
	if err := l.checkTensorCores(limits); err != nil {
		return err
	}
	l.HeadDims = l.paddedHeadDims()
	for i := 0; l.Tier == ptx.Hopper && i < len(l.HeadDims); i++ {
		l.HeadDims[i] = max(roundUp(l.headDim(i), mmaK), headDimAlignment)
	}
	if l.BlockM = 2 * ptx.WGMMARows; l.Tier == ptx.Ampere {
		return l.tileForMMA(limits)
	}
	fits := l.fitBlockN(limits)
	if l.BF16x6 && (!fits || l.BlockN < 32) { // the resident parts leave too little shared memory
		l.BlockM = ptx.WGMMARows
		fits = l.fitBlockN(limits)
	}
	if !fits {
		return l.errNoRoom(limits)
	}
	if l.Pass == dQPass || l.Pass == dKdVPass {
		l.fitShortSequences(limits)
	}
	// A bias or dropout leaves three consumer warpgroups too few registers to gain.
	if l.Pass == forward && !l.SplitKV && !l.scalesFirst() && l.Cache.Layout == padded && l.Dropout == noDropout && l.DropoutMask.Type == 0 {
		taller := *l
		if taller.BlockM = 3 * ptx.WGMMARows; taller.fitBlockN(limits) && taller.BlockN >= 64 && taller.seconds(limits) < l.seconds(limits) {
			*l = taller
		}
	}
	return l.checkLayouts()
}

func (l *launch) errNoRoom(limits *gpu.Limits) error {
	return fmt.Errorf("head dimensions of %d and %d do not fit %d bytes of shared memory", l.headDim(0), l.headDim(1), limits.SharedBytes)
}

// shortSequence is the length up to which the padding of the last tile is a large part of the
// backward pass, as at the 197 or 257 tokens of a vision transformer.
const shortSequence = 1024

// fitShortSequences lets a warpgroup that has only padding skip its GEMMs, and takes a narrower BlockN if that pads much less.
func (l *launch) fitShortSequences(limits *gpu.Limits) {
	const iterationColumns = 16 // an estimate of an iteration's fixed cost
	lastRows := (l.rows()-1)%l.BlockM + 1
	l.IdleWarpgroup = l.BlockM < l.rows() && l.rows() <= shortSequence && lastRows <= l.BlockM-ptx.WGMMARows && l.DBias.Type == 0
	cost := func(width int) int { return kernel.CeilDiv(l.columns(), width) * (width + iterationColumns) }
	for _, width := range []int{96, 80} {
		if l.BlockN < l.columns() && l.columns() <= shortSequence && width < l.BlockN && 8*cost(width) <= 7*cost(l.BlockN) {
			l.BlockN = width
			l.Stages = l.stages(limits.SharedBytes)
		}
	}
}

// registers is how many a consumer thread has.
func (c config) registers() int {
	const perSM = 1 << 16
	if consumers := c.BlockM / ptx.WGMMARows; c.Tier == ptx.Hopper && consumers > 1 {
		return (perSM/ptx.WarpgroupSize - c.producerRegisters()) / consumers &^ 7
	}
	return 255
}

func (c config) producerRegisters() int {
	switch {
	case c.Cache.Layout != padded:
		return 40
	case c.BlockM == 3*ptx.WGMMARows:
		return 32
	}
	return 24
}

// fitBlockN takes the largest BlockN that fits the registers, and two stages in shared memory.
func (l *launch) fitBlockN(limits *gpu.Limits) bool {
	for _, l.BlockN = range []int{128, 96, 80, 64, 48, 32, 16} {
		if l.Stages = l.stages(limits.SharedBytes); l.Stages >= 2 && (l.tileRegisters()+l.spareRegisters() <= l.registers() || l.BlockN == 16) {
			return true
		}
	}
	return false
}

func (l *launch) checkLayouts() error {
	if l.Cache.Layout == paged {
		if l.Cache.PageRows = commonPowerOfTwo(l.inputs.K.Dims[2], l.BlockN); l.inputs.Window > 0 {
			l.Cache.PageRows = min(l.Cache.PageRows, columnAlignment)
		}
	}
	for i, t := range l.operands {
		if t.Present() {
			if err := l.layout(i).Check(); err != nil {
				return err
			}
		}
	}
	return nil
}

// rate is the FLOP/s on whole tiles. The fractions of peak are from an H200 at head
// dimension 128; at 64, a third warpgroup gains a sixth by hiding more of the softmax.
func (c config) rate(limits *gpu.Limits) float64 {
	switch {
	case c.Tier == ptx.Maxwell:
		return 0.3 * limits.FMARate
	case c.Tier == ptx.Ampere:
		return c.mmaRate(limits)
	case c.takesTurns():
		return 1.42 * limits.TensorRate
	case c.isFP8():
		return 1.3 * limits.TensorRate
	case c.BF16x6:
		return (0.7 + 0.1*float64(c.BlockM/ptx.WGMMARows)) * limits.TensorRate / float64(len(kernel.BF16x6Products))
	case c.FusedDQ:
		return 0.8 * limits.TensorRate
	case c.BlockM == 3*ptx.WGMMARows && c.HeadDims[0] <= panelWidth:
		return 1.05 * limits.TensorRate
	case c.BlockM == 3*ptx.WGMMARows:
		return 0.96 * limits.TensorRate
	}
	return 0.92 * limits.TensorRate
}

// overheadColumns is the cost of a work tile's prologue and epilogue, in columns.
func (c config) overheadColumns() float64 {
	switch {
	case c.Tier != ptx.Hopper || c.Pass == forward || c.BF16x6:
		return 128
	case c.FusedDQ:
		return 200
	}
	return 240
}

// seconds estimates the launch as waves of blocks that each work on whole tiles.
func (l *launch) seconds(limits *gpu.Limits) float64 {
	if l.Pass == rowSumPass {
		return gpu.LaunchSeconds // it seldom has work
	}
	dim := l.headDim(0) + l.headDim(1) + l.outputs[0].Dims[3]
	if l.Pass == dKdVPass {
		dim += l.outputs[1].Dims[3]
	}
	if l.FusedDQ {
		dim += l.headDim(0)
	}
	columns := float64(roundUp(l.columns(), l.BlockN))
	if l.inputs.Causal != ir.NotCausal {
		columns = l.inputs.UnmaskedScores()/float64(max(l.inputs.Q.Dims[0]*l.inputs.Q.Dims[1]*l.rows(), 1)) + float64(l.BlockM+l.BlockN)/2
	}
	if l.Pass == dKdVPass {
		columns *= float64(l.inputs.Sizes().GroupSize())
	}
	if l.SplitKV {
		columns /= float64(l.partials.splits)
	}
	items, pairs := l.workItems(limits)
	tiles := roundUp(l.independentHeads()*items*l.blocksPerTile(), limits.SMs) * l.heads() / max(l.independentHeads(), 1)
	if pairs {
		tiles *= 2
	}
	seconds := float64(tiles*l.BlockM) * (columns + l.overheadColumns()) * 2 * float64(dim) / l.rate(limits)
	if l.Pass == forward && l.rows() <= maxDecodeRows {
		const latency = 2.3e-6 // of one work tile
		seconds = max(gpu.Overlapped(seconds, cacheSeconds(l.inputs, limits, 0.8), 0), latency)
	}
	return gpu.LaunchSeconds + seconds
}
