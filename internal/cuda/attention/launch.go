package attention

import (
	"cmp"
	"errors"
	"slices"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// unbounded is a window larger than any sequence.
const unbounded = 1 << 30

// launch is one pass over one problem. The tensors that it does not use are absent.
type launch struct {
	config
	mmaRows            int // BlockM of the mma.sync mainloop, or 0 for the least
	inputs             *ir.AttentionInputs
	operands           [4]ir.Tensor
	inWorkspace        [4]bool // says that an earlier kernel has prepared the operand
	outputs            [2]ir.Tensor
	statistics         [statisticCount]ir.Tensor
	bias, dBias        ir.Tensor
	dropoutMask, sinks ir.Tensor
	modInputs          []ir.Tensor
	lengths            [2]ir.Tensor // of the rows and the columns
	descales           [descaleCount]ir.Tensor
	amaxDS, scaleO     ir.Tensor
	amax               [2]ir.Tensor    // of O and P
	partials           *splitWorkspace // with split-KV, replaces the outputs and statistics
}

func newLaunch(a *ir.AttentionInputs, pass pass, tier ptx.Arch) launch {
	return launch{
		config: config{Pass: pass, Tier: tier, Dropout: dropoutOf(a), ScoreMod: a.ScoreMod, Cache: cacheConfigOf(a)}, inputs: a,
		dropoutMask: a.DropoutMask, modInputs: slices.Clone(a.ModInputs),
		operands: [4]ir.Tensor{a.Q, {}, a.K, a.V}, bias: a.Bias, lengths: [2]ir.Tensor{a.QueryLengths, a.KeyLengths},
		descales: [descaleCount]ir.Tensor{descaleQ: a.DescaleQ, descaleK: a.DescaleK, descaleV: a.DescaleV},
	}
}

func forwardLaunch(a *ir.Attention, tier ptx.Arch) launch {
	l := newLaunch(&a.AttentionInputs, forward, tier)
	l.outputs[1], l.statistics = a.O, [...]ir.Tensor{statLSE: a.LogSumExp, statMax: a.Max, statInverseSum: a.InverseSum}
	l.sinks = a.Sinks
	return l
}

// rowSumLaunches come after the preprocess kernel and before the backwardLaunches.
func rowSumLaunches(a *ir.AttentionBackward, tier ptx.Arch) []launch {
	if !a.ModifiesScores() || a.Sizes().Keys == 0 {
		return nil
	}
	l := newLaunch(&a.AttentionInputs, rowSumPass, tier)
	l.Dropout, l.dropoutMask = noDropout, ir.Tensor{}
	return []launch{l}
}

func backwardLaunches(a *ir.AttentionBackward, tier ptx.Arch) []launch {
	queries := newLaunch(&a.AttentionInputs, dQPass, tier)
	queries.operands[1], queries.descales[descaleDO] = a.DO, a.DescaleDO
	keys := queries
	queries.outputs[0], queries.dBias, queries.amaxDS = a.DQ, a.DBias, a.AmaxDS
	keys.Pass, keys.operands, keys.outputs = dKdVPass, [4]ir.Tensor{a.K, a.V, a.Q, a.DO}, [2]ir.Tensor{a.DK, a.DV}
	keys.lengths, keys.modInputs = [2]ir.Tensor{a.KeyLengths, a.QueryLengths}, slices.Clone(a.ModInputs)
	for _, t := range keys.perScore() {
		*t = t.Transposed()
	}
	if a.ReducesDBias(2) {
		queries.dBias, keys.dBias, keys.DBiasReduction.Columns = ir.Tensor{}, a.DBias.Transposed(), true
	} else {
		queries.DBiasReduction = dBiasReduction{Batch: a.ReducesDBias(0), Heads: a.ReducesDBias(1), Columns: a.ReducesDBias(3)}
	}
	dims, most := keys.paddedHeadDims(), maxHeadDim
	if a.Q.Type == ir.F32 { // each accumulator needs a second, for promotion
		most /= 2
	}
	if tier == ptx.Maxwell || dims[0]+dims[1] <= most {
		return []launch{queries, keys}
	}
	values := keys // dK and dV together would not fit the registers
	values.outputs[0], keys.outputs[1] = ir.Tensor{}, ir.Tensor{}
	values.dBias, values.DBiasReduction = ir.Tensor{}, dBiasReduction{}
	return []launch{queries, keys, values}
}

// perScore lists the inputs that are shaped like S.
func (l *launch) perScore() []*ir.Tensor {
	tensors := []*ir.Tensor{&l.bias, &l.dropoutMask}
	for i := range l.modInputs {
		tensors = append(tensors, &l.modInputs[i])
	}
	return slices.DeleteFunc(tensors, func(t *ir.Tensor) bool { return !t.Present() })
}

func roundUp(n, multiple int) int { return kernel.CeilDiv(n, multiple) * multiple }

// hasVectorRows reports whether t's rows can be moved so many elements at a time.
func hasVectorRows(t ir.Tensor, elements int) bool {
	for axis, size := range t.Dims[:3] {
		if size > 1 && t.Strides[axis]%elements != 0 {
			return false
		}
	}
	return t.Present() && t.Aligned() && t.Strides[3] == 1 && t.Dims[3]%elements == 0 && t.Dims[3] > 0
}

func (l *launch) rows() int         { return l.operands[0].Dims[2] }
func (l *launch) headDim(i int) int { return [...]int{l.inputs.K.Dims[3], l.inputs.V.Dims[3]}[i] }
func (l *launch) heads() int        { return l.operands[0].Dims[0] * l.operands[0].Dims[1] }

func (l *launch) columns() int {
	if l.Pass == dKdVPass {
		return l.inputs.Q.Dims[2]
	}
	return l.inputs.Sizes().Keys
}

// describeOperands fills in the parts of the config that the tensors decide.
func (l *launch) describeOperands() {
	for i, t := range l.operands {
		l.OperandTypes[i] = t.Type
	}
	accessOf := func(t ir.Tensor, elements int) access {
		return access{Type: t.Type, Vector: l.Tier != ptx.Maxwell && hasVectorRows(t, elements)}
	}
	l.ModInputs = nil
	for _, t := range l.modInputs {
		how := accessOf(t, 2)
		how.PerRow = t.Dims[3] == 1 || t.Strides[3] == 0
		l.ModInputs = append(l.ModInputs, how)
	}
	l.DropoutMask, l.Sinks = accessOf(l.dropoutMask, 2), l.sinks.Type
	for i, t := range l.outputs {
		l.Outputs[i] = accessOf(t, 8)
	}
	l.Bias, l.DBias, l.AmaxDS = accessOf(l.bias, 2), accessOf(l.dBias, 2), l.amaxDS.Present()
	l.VarLen = l.Tier == ptx.Hopper && !l.inWorkspace[3] && (l.lengths[1].Present() || l.Cache.Layout != padded)
}

func (l *launch) layout(operand int) *gpu.TensorLayout {
	t, rows := l.operands[operand], l.BlockM
	if operand >= 2 {
		rows = cmp.Or(l.Cache.PageRows, l.streamedRows(operand-2))
	}
	layout := &gpu.TensorLayout{ElementBytes: t.Type.Size(), Box: []int{rowBytes / t.Type.Size(), rows, 1, 1}, Swizzle: rowBytes}
	for axis := 3; axis >= 0; axis-- {
		stride := t.Type.Size() * t.Strides[axis]
		if t.Dims[axis] == 1 {
			stride = ir.VectorBytes
		}
		layout.Dims, layout.StrideBytes = append(layout.Dims, t.Dims[axis]), append(layout.StrideBytes, stride)
	}
	return layout
}

// window gives params.WindowLow and WindowHigh.
func (l *launch) window() (low, high int32) {
	low, high = -unbounded, unbounded
	bounded := func(distance int) int32 { return int32(min(max(distance, -unbounded), unbounded)) }
	if l.inputs.Causal != ir.NotCausal {
		high = bounded(l.inputs.Diagonal)
	}
	if l.inputs.Window > 0 {
		low = bounded(l.inputs.Diagonal + 1 - min(l.inputs.Window, 2*ir.MaxElements))
	}
	if l.Pass == dKdVPass {
		return -high, -low
	}
	return low, high
}

// workItems divides a head's tiles. They are paired only if that leaves no SM idle.
func (l *launch) workItems(limits *gpu.Limits) (perHead int, pairs bool) {
	tiles := kernel.CeilDiv(l.rows(), l.BlockM)
	if a := l.inputs; a.Causal != ir.NotCausal && a.Window == 0 && l.independentHeads()*tiles > limits.SMs {
		return kernel.CeilDiv(tiles, 2), true
	}
	return tiles, false
}

// persistentBlocks is how many thread blocks take the work items in turn. If a head's last
// item is the quickest, their number must have no factor in common with a head's items.
func (l *launch) persistentBlocks(items, perHead int, limits *gpu.Limits) int {
	blocks := min(items, limits.SMs)
	for factor := 2; l.IdleWarpgroup && blocks < items && factor <= perHead; factor++ {
		if perHead%factor == 0 && blocks%factor == 0 {
			blocks, factor = blocks-1, 1
		}
	}
	return blocks
}

// blocksPerTile is the number of KV splits, or of thread blocks along the outputs' head dimension.
func (l *launch) blocksPerTile() int {
	if l.SplitKV {
		return l.partials.splits
	}
	blocks := 1
	for i, out := range l.outputs {
		blocks = max(blocks, kernel.CeilDiv(out.Dims[3], l.HeadDims[i]))
	}
	return blocks
}

// problemParams are those that do not depend on the tiles.
func (l *launch) problemParams() params {
	s := l.inputs.Sizes()
	p := params{
		RNG:      dropoutParams{Heads: int32(s.Heads), Queries: int32(s.Queries), Keys: int32(s.Keys)},
		HeadDims: [2]int32{int32(s.HeadDim), int32(s.ValueHeadDim)},
		Heads:    kernel.NewDivisor(l.operands[0].Dims[1]), Group: kernel.NewDivisor(s.GroupSize()),
		Cache: cacheParams{PageSize: kernel.NewDivisor(l.inputs.K.Dims[2])},
	}
	if p.WindowLow, p.WindowHigh = l.window(); l.inputs.Causal == ir.BottomRight {
		p.BottomRight = 1
	}
	return p
}

// Build implements gpu.Step.
func (l *launch) Build(t gpu.Target) (backend.Kernel, error) {
	s, limits := l.inputs.Sizes(), t.Limits()
	perHead, pairs := l.workItems(limits)
	program := gpu.Program[params]{Kernel: l.config, Grid: gpu.Grid{l.independentHeads() * perHead, l.blocksPerTile()}, Params: l.problemParams()}
	p := &program.Params
	p.WorkItems, p.Tiles, p.ItemsPerHead = int32(l.heads()*perHead), int32(kernel.CeilDiv(l.rows(), l.BlockM)), kernel.NewDivisor(perHead)
	if l.SplitKV {
		p.SplitColumns = int32(roundUp(kernel.CeilDiv(l.columns(), l.partials.splits), l.BlockN))
	}
	if l.DBiasReduction.Heads {
		p.Heads = kernel.NewDivisor(s.Batch)
	}
	if pairs {
		p.Pairs = 1
	}
	var err error
	if l.Tier == ptx.Hopper {
		if !l.DBiasReduction.acrossTiles() {
			program.Grid[0] = l.persistentBlocks(program.Grid[0], perHead, limits)
		}
		for i, operand := range l.operands {
			if operand.Present() {
				err = errors.Join(err, t.EncodeTensorMap(&p.Maps[i], l.layout(i)))
			}
		}
	}
	if err != nil {
		return backend.Kernel{}, err
	}
	program.Bind = func(p *params, f *backend.Frame) error { return l.bind(t, p, f) }
	return program.Build(t)
}

func (l *launch) bind(t gpu.Target, p *params, f *backend.Frame) error {
	for i := range l.operands {
		var address unsafe.Pointer
		if l.inWorkspace[i] {
			address = inWorkspace(&l.operands[i], f)
		} else {
			address = f.Pointer(&l.operands[i])
		}
		p.Operands[i] = viewAt(gpu.PointerOf(address), &l.operands[i].Desc)
		if l.Tier == ptx.Hopper && l.operands[i].Present() {
			if err := t.SetTensorAddress(&p.Maps[i], address); err != nil {
				return err
			}
		}
	}
	for i := range l.outputs {
		p.Outputs[i] = viewOf(&l.outputs[i], f)
	}
	for i := range l.statistics {
		p.Statistics[i] = viewOf(&l.statistics[i], f)
	}
	if l.SplitKV {
		p.Statistics[statLSE] = view{}
		p.Outputs[1], p.Statistics[statMax], p.Statistics[statInverseSum] = l.partials.views(f)
	}
	for i := range l.descales {
		p.Descales[i] = gpu.PointerOf(f.Pointer(&l.descales[i]))
	}
	if l.Cache != (cacheConfig{}) {
		p.bindCache(l.inputs, f)
	}
	p.Rows, p.Columns = seqLen{viewOf(&l.lengths[0], f), int32(l.rows())}, seqLen{viewOf(&l.lengths[1], f), int32(l.columns())}
	p.Bias, p.DBias, p.QueryStats = viewOf(&l.bias, f), viewOf(&l.dBias, f), statsView(l.inputs, f)
	p.DropoutMask, p.Sinks = viewOf(&l.dropoutMask, f), viewOf(&l.sinks, f)
	for i := range l.modInputs {
		p.ModInputs[i] = viewOf(&l.modInputs[i], f)
	}
	p.ModScalars.Bind(f, l.inputs.ModScalars, kernel.ComputeType(l.OperandTypes[0]))
	p.ScaleO, p.Amax[0], p.Amax[1] = gpu.PointerOf(f.Pointer(&l.scaleO)), gpu.PointerOf(f.Pointer(&l.amax[0])), gpu.PointerOf(f.Pointer(&l.amax[1]))
	p.AmaxDS, p.Scale64 = gpu.PointerOf(f.Pointer(&l.amaxDS)), f.Scalar(l.inputs.Scale)
	p.Scale32, p.DQAccum = float32(p.Scale64), dQAccumView(l.inputs, f)
	return p.RNG.bind(l.inputs, f)
}
