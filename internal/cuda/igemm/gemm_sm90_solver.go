package igemm

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// tmaTiles lists each tile's M, N and consumer warpgroups.
var tmaTiles = [][3]int{
	{128, 256, 2}, {256, 128, 2}, {128, 192, 2}, {256, 96, 2}, {128, 160, 2}, {128, 128, 2}, {256, 64, 2},
	{128, 96, 2}, {128, 64, 2}, {256, 32, 2}, {128, 32, 2},
	{64, 256, 1}, {64, 192, 1}, {64, 128, 1}, {64, 64, 1}, {64, 32, 1},
}

// tmaGEMM is a GEMM whose operands TMA can load, perhaps with A and B swapped.
type tmaGEMM struct {
	*gemm
	a, b   tmaTensor
	result *tmaTensor // nil unless TMA can store it
	// source, if sourceSlot is not 0, is that input of the epilogue: see tmaStore.Source.
	source     *tmaTensor
	sourceSlot int
	swapAB     bool
	rowBytes   int
	problemCosts
}

// newTMAGEMM pads and reshapes a GEMM for TMA, or says why TMA cannot load it. rowBytes is the longest k-tile wanted.
func newTMAGEMM(g *gemm, rowBytes int) (*tmaGEMM, error) {
	g = g.reshapeable()
	size := g.a.tensor.Type.Size()
	if !g.pixelsInK {
		// Halve the k-tile where a full one would be largely padding.
		if inner := g.shape[dimK][0] * size; inner <= swizzleBytes/2 || inner == 3*swizzleBytes/2 && len(g.shape[dimK]) > 1 {
			rowBytes = swizzleBytes / 2
		}
		// The K tail must lie outside the tensors, where TMA fills in zeros, and not in the next group.
		if conv, ok := g.op.(*ir.Conv); ok && g.convAxes && conv.Pass != ir.Wgrad && conv.Groups > 1 && g.shape[dimK][0]*size%rowBytes != 0 {
			return nil, fmt.Errorf("a group of %d channels is not a multiple of %d bytes", g.shape[dimK][0], rowBytes)
		}
		g.pad(dimK, rowBytes/size)
	}
	// A box may not span two of wgrad's taps, nor modes that are unevenly spaced in memory.
	for _, dim := range []gemmDim{dimM, dimN} {
		o := map[gemmDim]operand{dimM: g.a, dimN: g.b}[dim]
		if predicated := len(o.predicatedAxes()) > 0; predicated && g.pixelsInK {
			g.pad(dim, g.im2colBoxChannels(dim))
		} else if predicated && o.axes[0].at.dependsOn(dimK) {
			g.pad(dim, tapBoxChannels(g.shape[dim][0]))
		} else if _, err := g.flatten(o.axes, dim); err != nil && !g.convAxes {
			g = g.hoistedToBatch(dim)
		}
	}
	m := &tmaGEMM{gemm: g, rowBytes: rowBytes}
	var errA, errB error
	m.a, errA = g.tmaOperand(g.a, dimM)
	m.b, errB = g.tmaOperand(g.b, dimN)
	switch {
	case errA != nil || errB != nil:
	case g.ragged == dimK:
		errA, errB = m.a.withRaggedK(rowBytes/size), m.b.withRaggedK(rowBytes/size)
	case g.ragged == dimM && m.a.mnMajor:
		errA = fmt.Errorf("TMA cannot start a group at any row of %v, whose rows have stride 1", g.a.tensor.Desc)
	}
	if errA != nil || errB != nil {
		return nil, cmp.Or(errA, errB)
	}
	if result, err := g.tmaResult(g.out); err == nil && canUseTMAStore(g, result.mnMajor) {
		m.result = &result
		m.sourceSlot, m.source = g.tmaSource(m.result)
	}
	return m, g.check()
}

func (s solvers) proposeTMA(g *gemm) (shortlist, error) {
	typeA, mathMode := mmaType(g.a.tensor.Type)
	typeB, _ := mmaType(g.b.tensor.Type)
	switch {
	case !s.Arch.Has(ptx.WarpgroupMMA):
		return nil, fmt.Errorf("wgmma needs sm_90, and the tier is sm_%d", s.Arch)
	case typeA == "" || typeB == "":
		return nil, fmt.Errorf("wgmma does not multiply %v by %v", g.a.tensor.Type, g.b.tensor.Type)
	case g.size(dimK) == 0:
		return nil, errEmpty
	}
	var list shortlist
	kernels := make([]tmaKernel, 0, 32)
	for swap, oriented := range []*gemm{g, g.transposed()} {
		if swap == 1 && g.ragged == dimM {
			break
		}
		m, err := newTMAGEMM(oriented, swizzleBytes)
		if err != nil {
			return nil, err
		}
		m.swapAB, m.problemCosts = swap == 1, s.costsOf(m.gemm, mathMode)
		for _, k := range s.appendTMAKernels(kernels, m) {
			for _, t := range tilings(m.gemm, k.clusterTile(), s.SMs/k.clusterSize()) {
				k := s.withSharedMemory(m, k, t)
				s.offer(&list, m.gemm, m.problemCosts, t, s.tmaSeconds(m, k, t.expected(g)), func() gemmKernel { return s.describeTMA(m, k, t) })
			}
		}
	}
	return list, nil
}

func newTMALoad(from tmaTensor, rowBytes int) tmaLoad {
	operandType, _ := mmaType(from.tensor.Type)
	return tmaLoad{Type: operandType, Rank: len(from.axes), Taps: len(from.taps), MNMajor: from.mnMajor, RowBytes: rowBytes, MaxBoxExtent: from.maxBoxExtent}
}

// kernelFor reports too whether the problem fills over half of the tile each way, unless there is no smaller one.
func (m *tmaGEMM) kernelFor(tile [3]int) (k tmaKernel, suits bool) {
	k = tmaKernel{ConsumerGroups: tile[2], A: newTMALoad(m.a, m.rowBytes), B: newTMALoad(m.b, m.rowBytes)}
	k.Tile = tileShape{tile[0], tile[1], m.rowBytes / k.A.Type.Size()}
	return k, k.Tile.M < 2*max(m.size(dimM), 64) && k.Tile.N < 2*max(m.size(dimN), 32)
}

// appendTMAKernels lists the tile and cluster shapes that suit a problem.
func (s solvers) appendTMAKernels(kernels []tmaKernel, m *tmaGEMM) []tmaKernel {
	for _, tile := range tmaTiles {
		k, suits := m.kernelFor(tile)
		if !suits {
			continue
		}
		if k.Extension = m.extension(k.Tile, k.Tile.N); k.mainloopRegisters() > maxMainloopRegisters {
			continue
		}
		kernels = append(kernels, k)
		canMulticast := func(l tmaLoad, extent int) bool {
			return s.SMs > 1 && k.ConsumerGroups > 1 && (l.MaxBoxExtent == 0 || extent/l.boxExtent(extent)%2 == 0)
		}
		if multicast := k; m.size(dimM) > k.Tile.M && k.Tile.N >= k.Tile.M && canMulticast(k.B, k.Tile.N) {
			multicast.B.Multicast = true
			kernels = append(kernels, multicast)
		}
		if multicast := k; m.size(dimN) > k.Tile.N && (k.Tile.M >= k.Tile.N || m.ragged == dimM) && canMulticast(k.A, k.Tile.M) {
			multicast.A.Multicast = true
			kernels = append(kernels, multicast)
		}
	}
	return kernels
}

// maxStages is enough to cover memory's latency with the smallest tile.
const maxStages = 12

// sourceKTiles is the K from which a fourth stage gains more than loading the source by TMA does.
const sourceKTiles = 32

// withSharedMemory sizes the epilogue's buffers, and gives the rest of shared memory to pipeline stages.
func (s solvers) withSharedMemory(m *tmaGEMM, k tmaKernel, t tiling) tmaKernel {
	stagesLeft := func() int {
		return min((s.SharedBytes-k.consumerWarps()*k.warpStagingBytes()-k.sourceBarrierBytes()-k.extensionBytes())/(k.stageBytes()+2*ptx.MBarrierBytes), maxStages)
	}
	k.Epilogue.SplitK = t.splitK
	if m.result != nil && !t.splitK {
		rowBytes := k.Tile.N * m.out.tensor.Type.Size()
		if k.Store.RowBytes = gcd(rowBytes, swizzleBytes); k.MMASync { // whose GPUs have little shared memory
			k.Store.RowBytes = gcd(rowBytes, swizzleBytes/2)
		}
		// With a buffer for every box the consumers never wait for a store, but a deep enough pipeline comes first.
		k.Store.Buffers = rowBytes / k.Store.RowBytes * k.Tile.M / k.ConsumerGroups / wgmmaM
		most, stages := k.Store.Buffers, stagesLeft()
		if k.Store.Transposed = m.result.mnMajor; !k.MMASync && stages >= min(4, 3+t.kTilesPerSplit/sourceKTiles) {
			k.Store.Source = m.sourceSlot
		}
		for k.Store.Source == 0 && k.Store.Buffers%2 == 0 && k.Store.Buffers > 2 && stagesLeft() < min(4, 2+t.kTilesPerSplit/4) {
			k.Store.Buffers /= 2
		}
		if stagesLeft() == stages && k.Extension != (extension{}) {
			k.Store.Buffers = most
		}
	}
	k.Stages = stagesLeft()
	return k
}

func (s solvers) describeTMA(m *tmaGEMM, k tmaKernel, t tiling) gemmKernel {
	config := k.Tile.String()
	if m.swapAB {
		config += ",flip"
	}
	if k.A.Multicast {
		config += ",shareA"
	} else if k.B.Multicast {
		config += ",shareB"
	}
	return gemmKernel{config, func() (gpu.Step, error) { return s.tmaProgram(m, k, t) }}
}

func (s solvers) tmaProgram(m *tmaGEMM, k tmaKernel, t tiling) (gpu.Step, error) {
	table := newIndexTable(m.gemm)
	k.Indexing, k.A.FirstMap, k.B.FirstMap = table.indexing, m.a.addTo(table), m.b.addTo(table)
	if !k.Epilogue.SplitK {
		k.Epilogue = newEpilogue(m.gemm, table)
	}
	k.Extension.Scales.FirstMap = m.addScaleMaps(table)
	params := tmaParams{Scheduler: t.scheduler(), Epilogue: t.epilogueParams()}
	err := errors.Join(s.encodeTensorMap(&params, m.gemm, k, m.a, dimM), s.encodeTensorMap(&params, m.gemm, k, m.b, dimN))
	if k.Store.Buffers > 0 {
		k.Store.FirstMap, k.Store.Rank, k.Epilogue.Vector = m.result.addTo(table), len(m.result.axes), 0
		layout := k.Store.layout(m.result)
		err = errors.Join(err, s.target.EncodeTensorMap(&params.Result, &layout))
	}
	if k.Store.Source > 0 {
		layout := k.Store.layout(m.source)
		err = errors.Join(err, s.target.EncodeTensorMap(&params.Source, &layout))
	}
	k.Maps, params.Index = table.maps, table.params
	bind, reverse := m.binder(), func(p *tmaParams) { p.Scheduler.Reversed = 1 }
	if m.ends != nil { // groups along K are taken longest first
		reverse = nil
	}
	return extend(&gpu.Program[tmaParams]{
		Kernel: k, Params: params, Grid: gpu.Grid{min(t.workTiles(), s.SMs/k.clusterSize()) * k.clusterSize()},
		Bind: func(p *tmaParams, f *backend.Frame) error {
			bind(&p.Epilogue, f)
			err := cmp.Or(s.target.SetTensorAddress(&p.A, addressOf(f, m.a.tensor)), s.target.SetTensorAddress(&p.B, addressOf(f, m.b.tensor)))
			if err == nil && k.Store.Buffers > 0 {
				err = s.target.SetTensorAddress(&p.Result, addressOf(f, m.result.tensor))
			}
			if err == nil && k.Store.Source > 0 {
				err = s.target.SetTensorAddress(&p.Source, addressOf(f, m.source.tensor))
			}
			return err
		},
		Reverse: reverse,
	}, m.gemm, t), err
}

// loadedRows is how much of a tile's M or N extent TMA loads. It zero-fills an out-of-bounds
// row many times more slowly than it loads one, so a single box is cut to the tensor's size.
func (l tmaLoad) loadedRows(extent, count int) int {
	if l.MaxBoxExtent > 0 || l.Multicast || l.Taps > 0 {
		return extent
	}
	return min(extent, count)
}

// encodeTensorMap sets the tensor map and LoadedRows of operand A (dimM) or B (dimN).
func (s solvers) encodeTensorMap(p *tmaParams, g *gemm, k tmaKernel, m tmaTensor, dim gemmDim) error {
	to, l, extent := &p.A, k.A, k.Tile.M
	if dim == dimN {
		to, l, extent = &p.B, k.B, k.Tile.N
	}
	rows := l.loadedRows(extent, g.size(dim))
	layout := m.layout(l.RowBytes, min(l.boxExtent(extent), rows))
	if l.MNMajor {
		layout = m.layout(l.boxExtent(extent)*l.Type.Size(), l.RowBytes/l.Type.Size())
	}
	p.LoadedRows[dim], layout.RoundToTF32 = int32(rows), l.Type == ptx.TF32
	return s.target.EncodeTensorMap(to, &layout)
}
