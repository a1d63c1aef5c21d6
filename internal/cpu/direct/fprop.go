package direct

import (
	"fmt"
	"math"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/block"
	"github.com/tenslet/tenslet/internal/cpu/gemm"
	"github.com/tenslet/tenslet/internal/cpu/isa"
	"github.com/tenslet/tenslet/internal/cpu/pack"
	"github.com/tenslet/tenslet/internal/cpu/ukernel"
	"github.com/tenslet/tenslet/internal/cpu/workers"
	"github.com/tenslet/tenslet/internal/ir"
)

// fprop runs fprop or dgrad. In its GEMM, M is a block's pixels, N the output channels, and K taps × input
// channels. The accumulator buffer is [pixel][output channel], with the phases interleaved as in the result.
type fprop struct {
	problem
	phases  []phase
	weights *pack.Packer
	// A task takes this many blocks, and output channels of each group.
	taskBlocks, taskK int

	// offsets has the staging buffer's offset for each index of the GEMM's K.
	offsets                   []int
	regions                   [][]region
	output                    *gemm.Output
	accAt, tempAt, prefetchAt int
	scratch                   block.Layout
}

// phase is a phase's taps, and the range of the GEMM's K that they occupy.
type phase struct {
	along phaseTaps
	taps  box
	ks    block.Range
}

// maxKC lets a panel of weights stay in L2 while the next is prefetched.
const maxKC = 512

func fpropChoice(p problem) (backend.Choice, error) {
	w, k := fprop{problem: p}, 0
	if w.gemmK() > maxBytes/8 {
		return backend.Choice{}, fmt.Errorf("a GEMM K of %d is too long for the offset tables", w.gemmK())
	}
	for at := range (box{{To: len(w.axes[0].phases)}, {To: len(w.axes[1].phases)}, {To: len(w.axes[2].phases)}}).all {
		next := phase{along: w.tapsOfPhase(at)}
		next.taps = next.along.taps()
		next.ks = block.Span(k, w.C/w.pairing*next.taps.count())
		w.phases, k = append(w.phases, next), next.ks.To
	}
	source := pack.Source{
		Type: w.Filter.Type, Rows: pack.Space{{Size: w.C, Stride: w.CStride}}, Columns: pack.Space{{Size: w.K, Stride: w.KStride}},
	}
	source.Rows = append(source.Rows, pack.SpaceOf(w.Filter, []int{2, 3, 4})...)
	w.weights = pack.New(w.uk, source, w.stagedChannels()*w.conv.Taps(), w.uk.NR)
	choice := backend.Choice{Seconds: gemm.Seconds(w.schedule(gemm.NominalThreads))}
	switch choice.Build = w.build; {
	case w.Filter.Constant:
		choice.Prepared, choice.Packing = w.packedBytes(), &backend.Packing{Operands: []ir.Tensor{*w.Filter}, Key: w.packingKey}
	case w.packedBytes() > maxPackedBytes:
		return backend.Choice{}, fmt.Errorf("the weights would take %d bytes to pack", w.packedBytes())
	default:
		choice.Workspace = w.packedBytes()
	}
	return choice, nil
}

func (w *fprop) tasks(blocks, outChannels int) int {
	return block.CeilDiv(w.Groups, w.taskGroups) * block.CeilDiv(w.blocks(), blocks) * block.CeilDiv(w.K, outChannels)
}

// schedule sets the task size, which changes no bits, and estimates the cycles of a launch.
func (w *fprop) schedule(threads int) float64 {
	best := math.Inf(1)
	for parts := 1; parts <= 2*threads; parts *= 2 {
		outChannels := min(block.RoundUp(block.CeilDiv(w.K, parts), maxNR), w.K)
		perBlock := w.blockCycles(outChannels)
		for _, each := range []int{1, 2, 4, 8} {
			blocks := block.CeilDiv(w.blocks(), block.CeilDiv(each*threads, w.tasks(w.blocks(), outChannels)))
			if cycles := gemm.Makespan(float64(w.input.bytes())/32+float64(blocks)*perBlock, w.tasks(blocks, outChannels), threads); cycles < best {
				best, w.taskBlocks, w.taskK = cycles, blocks, outChannels
			}
		}
	}
	if !w.Filter.Constant {
		const perTap = 60 // to scatter some channels of it
		bytes := w.packedBytes() / w.panels()
		each := w.weights.Cycles + 4/float64(w.uk.Lanes) + perTap/float64(min(w.stagedChannels(), w.C)*w.uk.NR)
		best += gemm.Makespan(float64(bytes/size)*each+3*gemm.FetchCycles(bytes, w.packedBytes()), w.panels(), threads)
	}
	return best
}

func (w *fprop) blockCycles(outChannels int) float64 {
	pixels, cycles := w.axes[1].blockSize*w.axes[2].blockSize, 0.0
	for _, p := range w.phases {
		parts := block.CeilDiv(max(p.ks.Len(), 1), maxKC)
		cycles += float64(w.taskGroups*parts) * w.microKernelCycles(pixels, outChannels*w.pairing, p.ks.Len()/parts)
	}
	// Border pixels skip about this much of the padding.
	cycles *= 1 - 0.7*min(float64(w.C)/32, 1)*(1-w.axes[0].validFraction()*w.axes[1].validFraction()*w.axes[2].validFraction())
	cycles += w.input.cycles() + gemm.FetchCycles(w.input.bytes(), w.Input.Bytes())/2
	cycles += gemm.FetchCycles(w.taskGroups*w.padded(outChannels)*w.gemmK()*size, w.packedBytes()) / 4 // mostly hidden by prefetching
	results := pixels * len(w.phases) * w.taskGroups * outChannels
	if len(w.phases) == 1 {
		cycles += float64(results) * gemm.AliasedStoreCycles(w.uk, w.conv.Result())
	}
	store := pack.NewCopier(w.uk, ir.F32, w.conv.Result().Strides[4], w.conv.Result().Strides[1])
	return cycles + float64(results)*store.Cycles(pixels, min(w.taskGroups*outChannels, maxNR)) + gemm.FetchCycles(results*size, w.conv.Result().Bytes())/2
}

func (w fprop) build() (backend.Kernel, error) {
	w.schedule(w.pool.Threads())
	for i := range w.phases {
		for tap := range w.phases[i].taps.all {
			for channel := 0; channel < w.C; channel += w.pairing {
				w.offsets = append(w.offsets, w.tapOffset(&w.phases[i].along, channel, tap))
			}
		}
	}
	w.regions, w.output = w.findRegions(), gemm.NewOutput(w.uk, w.conv, ir.F32, []int{0, 2, 3, 4}, []int{1})
	w.scratch.Take(w.input.bytes())
	w.accAt = w.scratch.Take(len(w.phases) * w.axes[1].blockSize * w.axes[2].blockSize * w.accPixel())
	w.tempAt, w.prefetchAt = w.scratch.Take(pack.TempBytes), w.scratch.Take(pack.PrefetchListBytes)

	packWeights, convolve := workers.For(w.panels(), w.packPanel), workers.For(w.tasks(w.taskBlocks, w.taskK), w.task)
	if w.Filter.Constant {
		return backend.Kernel{Prepare: w.pool.Kernel(packWeights).Launch, Launch: w.pool.Kernel(convolve).Launch}, nil
	}
	return w.pool.Kernel(packWeights, convolve), nil
}

// blockGEMM is a task's work on one block, for some output channels of each of its groups.
type blockGEMM struct {
	*fprop
	f                   *backend.Frame
	memory              unsafe.Pointer
	list                *pack.PrefetchList
	groups, outChannels block.Range
	regions             []region
}

func (w *fprop) task(f *backend.Frame, worker *workers.Worker, i int) {
	p := blockGEMM{fprop: w, f: f, memory: worker.Scratch(int(w.scratch))}
	p.groups, i = block.Unravel(i, w.Groups, w.taskGroups)
	blocks, i := block.Unravel(i, w.blocks(), w.taskBlocks)
	all, _ := block.Unravel(i, w.K, w.taskK)
	temp := unsafe.Add(p.memory, w.tempAt)
	p.list = (*pack.PrefetchList)(unsafe.Add(p.memory, w.prefetchAt))
	w.input.clear(p.memory)
	for b := blocks.From; b < blocks.To; b++ {
		w.input.stage(f, p.memory, temp, w.window(b, p.groups))
		outputs, image := w.block(b)
		results := w.resultsOf(outputs)
		p.regions = w.regions[b%len(w.regions)]
		for n := all.From; n < all.To; n += maxNC {
			p.outChannels = block.UpTo(n, maxNC, all.To)
			channels := block.Range{From: p.groups.From*w.K + p.outChannels.From, To: (p.groups.To-1)*w.K + p.outChannels.To}
			if p.list.Reset(); isLarge(w.conv.Result()) {
				w.output.Prefetch(p.list, f, pixelsOf(w.conv.Result(), image, results[0].From, results[1]), channels)
			}
			if b+1 < blocks.To && p.outChannels.To == all.To && isLarge(w.Input) {
				w.input.prefetch(p.list, f, w.window(b+1, p.groups))
			}
			p.multiply(outputs.count())
			for z := results[0].From; z < results[0].To; z++ {
				pixels := pixelsOf(w.conv.Result(), image, z, results[1])
				w.output.Store(f, pixels, channels, unsafe.Add(p.memory, w.accAt+(z-results[0].From)*pixels.Len()*w.accPixel()), w.accPixel(), temp)
			}
		}
	}
}

// multiply runs the KC and NR loops for a block with the given pixels in each phase, and prefetches the list meanwhile.
func (p *blockGEMM) multiply(pixels int) {
	uk, largeWeights := p.uk, p.taskGroups*p.taskK*p.gemmK()*size > isa.Processor().L2/2
	call := ukernel.GEMM{Prefetch: p.list.Over(uk, ukernel.GEMMIterations(pixels, p.groups.Len()*p.gemmK()*block.CeilDiv(p.outChannels.Len(), uk.NR)))}
	if p.pairing == 2 {
		call.Pairing = ukernel.KPairs
	}
	for group := p.groups.From; group < p.groups.To; group++ {
		call.A.At = unsafe.Add(p.memory, p.input.offset((group-p.groups.From)*p.C, ir.Spatial{}))
		for done, kc := 0, block.Balanced(p.gemmK(), maxKC, 4); done < p.gemmK(); done += kc {
			ks := block.UpTo(done, kc, p.gemmK())
			for n := p.outChannels.From; n < p.outChannels.To; n += uk.NR {
				panel := block.UpTo(n, uk.NR, p.outChannels.To)
				if largeWeights {
					call.Prefetch = p.prefetchWeights(group, panel, ks, pixels)
				}
				call.N, call.C.At = panel.Len(), unsafe.Add(p.memory, p.accAt+((group-p.groups.From)*p.K+n-p.outChannels.From)*size)
				p.multiplyRegions(&call, p.panel(p.f, group, panel, 0), ks)
			}
		}
	}
}

// multiplyRegions accumulates one KC block of one panel, for each region.
func (p *blockGEMM) multiplyRegions(call *ukernel.GEMM, weights ukernel.Matrix, ks block.Range) {
	t, postOps := *call, [...]ukernel.PostOp{p.uk.Adding(call.C)}
	for i := range p.regions {
		region := &p.regions[i]
		for _, kRange := range region.kRanges {
			if part := inside(kRange.Shifted(-ks.From), ks.Len()).Shifted(ks.From); part.Len() > 0 || kRange.Len() == 0 && ks.From == 0 {
				t.ARowOffsets, t.CRowOffsets, t.AKOffsets = &region.inputs[0], &region.outputs[0], &p.offsets[part.From]
				t.K, t.PostOps = part.Len(), postOps[:min(part.From-region.kRanges[0].From, 1)]
				t.B = ukernel.Matrix{At: unsafe.Add(weights.At, part.From*weights.RowStride), RowStride: weights.RowStride}
				p.uk.LoopM(&t, region.pixels())
			}
		}
	}
	call.Prefetch = t.Prefetch
}

// prefetchWeights replaces the prefetch list with the next block of weights.
func (p *blockGEMM) prefetchWeights(group int, panel, ks block.Range, pixels int) ukernel.Prefetch {
	first := ks.From
	if panel = block.UpTo(panel.To, p.uk.NR, p.outChannels.To); panel.Len() == 0 {
		panel, first = block.UpTo(p.outChannels.From, p.uk.NR, p.outChannels.To), ks.To
	}
	next := p.panel(p.f, group, panel, first)
	p.list.Reset()
	p.list.Add(uintptr(next.At), ks.Len()*next.RowStride, 1, 0)
	return p.list.Over(p.uk, ukernel.GEMMIterations(pixels, ks.Len())*3/4) // border regions may take fewer iterations
}
