package winograd

import (
	"fmt"
	"math"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/block"
	"github.com/tenslet/tenslet/internal/cpu/gemm"
	"github.com/tenslet/tenslet/internal/cpu/isa"
	"github.com/tenslet/tenslet/internal/cpu/pack"
	"github.com/tenslet/tenslet/internal/cpu/taps"
	"github.com/tenslet/tenslet/internal/cpu/ukernel"
	"github.com/tenslet/tenslet/internal/cpu/workers"
	"github.com/tenslet/tenslet/internal/ir"
)

// fprop runs fprop, or dgrad as an fprop over dy with the filter
// flipped and C and K swapped. Each point's GEMM is tiles × C by C × K.
//
// The transformed weights are in blocks of [point][panel][C][NR], ordered by group, then K block, then C block.
type fprop struct {
	problem
	// channels is those of one tap along the depth, where c counts those of all.
	channels int
	input    *inputTransform
	// overhang is the outputs that the first tile has above and left of the result.
	overhang [2]int
	weights  *pack.Packer
	flipped  bool
	// pretransformed says that the weights are all transformed beforehand, and not a block at a time by each task.
	pretransformed bool
	cBlock, kBlock int
	// pointBytes is the point stride in a block of weights.
	pointBytes int
	// A task takes this many tiles and output channels.
	taskTiles, taskK int

	output                     *gemm.Output
	inputsAt, accAt, weightsAt int
	scratch                    block.Layout
}

const (
	// maxNC bounds the columns of a GEMM that are accumulated at once.
	maxNC = 64
	// maxInputBytes bounds a task's transformed tiles.
	maxInputBytes = 5 << 20
	// maxPretransformedBytes bounds the transformed weights that a launch makes.
	maxPretransformedBytes = 64 << 20
)

func fpropChoices(p *problem) []backend.Choice {
	perTask, pretransformed := newFprop(*p, false), newFprop(*p, true)
	lean := perTask.choice(",lean", perTask.schedule(gemm.NominalThreads))
	lean.Build = perTask.build
	full := pretransformed.choice("", pretransformed.schedule(gemm.NominalThreads))
	full.Build = pretransformed.build
	switch bytes := pretransformed.blocks() * pretransformed.blockBytes(); {
	case p.W.Constant:
		full.Prepared, full.Packing = bytes, &backend.Packing{Operands: []ir.Tensor{p.W}, Key: pretransformed.packingKey}
		// A network holds them for good and reads them from DRAM on every run, which one layer's time does not show.
		const dramBytesPerCycle = 5 // 15 GB/s, as one Zen 2 core reads
		full.Seconds += gemm.Seconds(float64(bytes-p.W.Count()*size) / dramBytesPerCycle)
	case bytes <= maxPretransformedBytes:
		full.Workspace = bytes
	default:
		return []backend.Choice{lean}
	}
	return []backend.Choice{full, lean}
}

func newFprop(p problem, pretransformed bool) *fprop {
	w := &fprop{problem: p, pretransformed: pretransformed, flipped: p.Flip}
	source, origin, depth := &p.X, [2]int{-p.Pad[1], -p.Pad[2]}, taps.Fprop(p.Conv, 0)
	kStride, cStride := p.W.Strides[0], p.W.Strides[1]
	if p.Pass == ir.Dgrad {
		source, w.flipped, w.c, w.k = &p.Y, !p.Flip, p.k, p.c
		kStride, cStride, depth = cStride, kStride, taps.Dgrad(depth, 0)
		for axis := range origin {
			if origin[axis] += p.Winograd.Taps - 1; p.Stride[1+axis] == 1 {
				origin[axis] = -origin[axis]
				continue
			}
			// A tile of stride-2 dgrad starts at an odd position of the padded result, to which only the middle tap contributes.
			w.overhang[axis] = 1 - p.Pad[1+axis]%2
			origin[axis] = (p.Pad[1+axis] - w.overhang[axis] - 1) / 2
		}
	}
	w.cover(p.Result(), w.overhang)
	w.channels, w.c = w.c, w.c*depth.Count
	w.input = w.newInputTransform(source, w.channels, p.Input, origin, p.Advance, depth)
	w.kBlock = block.Balanced(w.k, maxNC, p.uk.NR)
	if w.cBlock = block.Balanced(w.c, 512, 1); !pretransformed {
		w.cBlock = block.Balanced(w.c, 36*64/p.points, 1)
	}
	w.pointBytes = block.OddLines(w.cBlock * w.kBlock * size)
	w.weights = pack.New(p.uk, pack.Source{
		Type: p.W.Type, Offset: depth.First * p.W.Strides[2],
		Rows: pack.Space{
			{Size: depth.Count, Stride: depth.Step * p.W.Strides[2]}, {Size: w.channels, Stride: cStride},
			{Size: p.W.Dims[3], Stride: p.W.Strides[3]}, {Size: p.W.Dims[4], Stride: p.W.Strides[4]},
		},
		Columns: pack.Space{{Size: w.k, Stride: kStride}},
	}, w.stagedChannels()*p.planeTaps(), w.kBlock)
	return w
}

// packingKey includes the instruction set, on which the transform's rounding depends.
func (w *fprop) packingKey() string {
	return fmt.Sprint("winograd ", w.uk.Set, w.Winograd.Name, w.Filter.Matrix, w.flipped, w.Groups, w.W.Strides[0], w.weights.Key())
}

// stagedChannels is how many input channels of a block of weights are packed at once.
func (w *fprop) stagedChannels() int {
	return min(stageBytes/(w.planeTaps()*w.kBlock*size), 16)
}

func (w *fprop) blockBytes() int { return w.points * w.pointBytes }

func (w *fprop) blocks() int {
	return w.Groups * block.CeilDiv(w.k, w.kBlock) * block.CeilDiv(w.c, w.cBlock)
}

// schedule sets the task size, which changes no bits, and estimates the cycles of a launch.
func (w *fprop) schedule(threads int) float64 {
	best := math.Inf(1)
	// A task's transformed tiles should fit L2. If too few would, take many instead, to amortise loading the weights.
	const enough, plenty = 18, 66
	limit := min(isa.Processor().L2*2/3/(w.points*(w.padded(w.c)+w.kBlock)*size), plenty)
	if limit < enough {
		limit = min(maxInputBytes/(w.points*w.padded(w.c)*size), plenty)
	}
	for tiles := 1; tiles <= min(limit, w.tiles); tiles++ {
		if tiles%ukernel.MR != 0 && block.Balanced(w.tiles, tiles, 1) != tiles {
			continue
		}
		for parts := 1; parts <= 4*threads; parts *= 2 {
			outChannels := block.RoundUp(block.CeilDiv(w.k, parts), w.kBlock)
			tasks := w.Groups * block.CeilDiv(w.tiles, tiles) * block.CeilDiv(w.k, outChannels)
			if cycles := gemm.Makespan(w.taskCycles(tiles, min(outChannels, w.k)), tasks, threads); cycles < best {
				best, w.taskTiles, w.taskK = cycles, tiles, outChannels
			}
		}
	}
	if w.pretransformed && !w.W.Constant {
		bytes := w.blocks() * w.blockBytes()
		best += gemm.Makespan(w.weightsCycles(w.cBlock, w.kBlock)+2*gemm.FetchCycles(w.blockBytes(), bytes), w.blocks(), threads)
		best += float64(bytes) / 16 // to move between the cores
	}
	return best
}

func (w *fprop) weightsCycles(channels, outChannels int) float64 {
	elements := channels * outChannels * w.planeTaps()
	return float64(channels)*w.transformCycles(w.Filter, outChannels) + float64(elements)*w.weights.Cycles + gemm.FetchCycles(elements*size, w.W.Bytes())
}

func (w *fprop) taskCycles(tiles, outChannels int) float64 {
	cBlocks := block.CeilDiv(w.c, w.cBlock)
	gemms := float64(w.points*cBlocks) * (gemm.MicroKernelCycles(w.uk, tiles, outChannels, w.cBlock) + perPoint*float64(block.CeilDiv(outChannels, w.kBlock)))
	inputs, acc := w.points*tiles*w.c*size, w.points*tiles*w.kBlock*size
	cycles := float64(tiles) * (float64(w.input.depth.Count)*w.transformCycles(w.Input, w.channels) + w.transformCycles(w.Output, outChannels))
	cycles += w.input.cycles(tiles, w.c) + float64(block.CeilDiv(outChannels, w.kBlock))*w.rowCycles(tiles, w.Outputs)
	cycles += gemm.FetchCycles(inputs, 2*inputs) + gemm.FetchCycles(acc, 2*acc)*float64(outChannels)/float64(w.kBlock)
	if result := w.Result(); result.Strides[1] != 1 { // a task writes a little of many planes
		results := tiles * w.Outputs * w.Outputs * outChannels
		cycles += gemm.FetchCycles(results*size, result.Bytes()) + float64(results)*gemm.AliasedStoreCycles(w.uk, result)
	}
	if !w.pretransformed {
		return cycles + gemms + w.weightsCycles(w.c, outChannels) + float64(cBlocks-1)*w.transformCycles(w.Output, outChannels)*float64(tiles)/2
	}
	// The weights are prefetched, in order, during the GEMMs.
	fetch := 0.75 * gemm.FetchCycles(w.points*w.c*outChannels*size, w.blocks()*w.blockBytes()+inputs+acc)
	return cycles + max(gemms, fetch) + min(gemms, fetch)/3
}

func (w fprop) build() (backend.Kernel, error) {
	w.schedule(w.pool.Threads())
	w.output = gemm.NewOutput(w.uk, w.Conv, ir.F32, []int{0, 2, 3, 4}, []int{1})
	w.scratch.Take(commonBytes)
	w.inputsAt = w.scratch.Take(w.points * w.inputsOf(nil).point)
	w.accAt = w.scratch.Take(w.points * w.bufferOf(nil, w.kBlock).point)
	if !w.pretransformed {
		w.weightsAt = w.scratch.Take(w.blockBytes())
	}
	tasks := w.Groups * block.CeilDiv(w.tiles, w.taskTiles) * block.CeilDiv(w.k, w.taskK)
	pretransform, convolve := workers.For(w.blocks(), w.pretransform), workers.For(tasks, w.task)
	switch {
	case !w.pretransformed:
		return w.pool.Kernel(convolve), nil
	case w.W.Constant:
		return backend.Kernel{Prepare: w.pool.Kernel(pretransform).Launch, Launch: w.pool.Kernel(convolve).Launch}, nil
	}
	return w.pool.Kernel(pretransform, convolve), nil
}

// bufferOf lays out a task's transformed tiles, with the given channels.
func (w *fprop) bufferOf(at unsafe.Pointer, channels int) transformed {
	tile := w.padded(channels) * size
	return transformed{at, block.OddLines(w.taskTiles * tile), tile}
}

// inputsOf has room for the last tap's transform to write whole vectors.
func (w *fprop) inputsOf(at unsafe.Pointer) transformed {
	return w.bufferOf(at, w.c-w.channels+w.padded(w.channels))
}

func (w *fprop) pretransformedBlock(f *backend.Frame, group, k, c int) unsafe.Pointer {
	index := (group*block.CeilDiv(w.k, w.kBlock)+k/w.kBlock)*block.CeilDiv(w.c, w.cBlock) + c/w.cBlock
	if w.W.Constant {
		return unsafe.Add(f.Prepared, index*w.blockBytes())
	}
	return unsafe.Add(f.Workspace, index*w.blockBytes())
}

func (w *fprop) pretransform(f *backend.Frame, worker *workers.Worker, i int) {
	channels, i := block.Unravel(i, w.c, w.cBlock)
	outChannels, group := block.Unravel(i, w.k, w.kBlock)
	t := newThread(f, worker.Scratch(commonBytes))
	w.transformWeights(&t, w.pretransformedBlock(f, group, outChannels.From, channels.From), group, outChannels, channels)
}

func (w *fprop) transformWeights(t *thread, to unsafe.Pointer, group int, outChannels, channels block.Range) {
	uk, side, count, tap := w.uk, w.Winograd.Taps, w.planeTaps(), w.kBlock*size
	staged := ukernel.Tiles{At: t.stage, RowStride: side * tap, ColumnStride: tap, TileStride: count * tap}
	if w.flipped {
		staged.At, staged.RowStride, staged.ColumnStride = unsafe.Add(t.stage, (count-1)*tap), -staged.RowStride, -tap
	}
	for c := channels.From; c < channels.To; c += w.stagedChannels() {
		some := block.UpTo(c, w.stagedChannels(), channels.To)
		if outChannels.Len()%uk.Lanes != 0 {
			uk.Zero(t.stage, tap, some.Len()*count, w.kBlock)
		}
		w.weights.Pack(&pack.Target{At: t.stage, RowBytes: tap, Temp: t.temp}, t.f.Pointer(&w.W),
			group*w.W.Dims[0]/w.Groups*w.W.Strides[0], some.Times(count), outChannels)
		for k := 0; k < outChannels.Len(); k += uk.NR {
			g := ukernel.TransformArgs{
				Dst: ukernel.Tiles{
					At:        unsafe.Add(to, (k*w.cBlock+(c-channels.From)*uk.NR)*size),
					RowStride: w.Points * w.pointBytes, ColumnStride: w.pointBytes, TileStride: uk.NR * size,
				},
				Src: staged, Count: some.Len(), Vectors: block.CeilDiv(min(uk.NR, outChannels.Len()-k), uk.Lanes), Temp: t.temp,
			}
			g.Src.At = unsafe.Add(staged.At, k*size)
			uk.Transform(w.Filter, &g)
		}
	}
}

func (w *fprop) task(f *backend.Frame, worker *workers.Worker, i int) {
	tiles, i := block.Unravel(i, w.tiles, w.taskTiles)
	outChannels, group := block.Unravel(i, w.k, w.taskK)
	t := newThread(f, worker.Scratch(int(w.scratch)))
	inputs, acc := w.inputsOf(t.at(w.inputsAt)), w.bufferOf(t.at(w.accAt), w.kBlock)
	for tap := range w.input.depth.Count {
		to := inputs
		to.at = unsafe.Add(to.at, tap*w.channels*size)
		w.input.apply(&t, to, tiles, block.Span(group*w.channels, w.channels), tap)
	}
	for k := outChannels.From; k < outChannels.To; k += w.kBlock {
		some := block.UpTo(k, w.kBlock, outChannels.To)
		for c := 0; c < w.c; c += w.cBlock {
			channels, weights := block.UpTo(c, w.cBlock, w.c), t.at(w.weightsAt)
			if w.pretransformed {
				weights = w.pretransformedBlock(f, group, k, c)
			} else {
				w.transformWeights(&t, weights, group, some, channels)
			}
			w.prefetch(&t, group, tiles, some, channels, some.To == outChannels.To)
			w.multiply(&t, acc, inputs, weights, tiles.Len(), some.Len(), channels)
		}
		w.write(&t, acc, tiles, some.Shifted(group*w.k))
	}
}

// prefetch lists what is needed after a block of input channels: the next weights
// to transform, and after the last block the result and the next task's input.
func (w *fprop) prefetch(t *thread, group int, tiles, outChannels, channels block.Range, lastOutChannels bool) {
	t.pending.Reset()
	nextOutChannels, next := outChannels, block.UpTo(channels.To, w.cBlock, w.c)
	if next.Len() == 0 {
		nextOutChannels, next = block.UpTo(outChannels.To, w.kBlock, w.k), block.UpTo(0, w.cBlock, w.c)
	}
	// Tensors that fit L2 were left there by the previous layer.
	if channels.To == w.c && w.X.Bytes()+w.Y.Bytes() > 2*isa.Processor().L2 {
		w.eachSpan(w.Result(), tiles, [2]int{-w.overhang[0], -w.overhang[1]}, w.Outputs, w.Outputs, func(image int) int { return image % w.depths }, func(pixels block.Range) {
			w.output.Prefetch(t.pending, t.f, pixels, outChannels.Shifted(group*w.k))
		})
		if lastOutChannels {
			w.input.prefetch(t, block.UpTo(tiles.To, w.taskTiles, w.tiles), block.Span(group*w.channels, w.channels), w.input.depth.Count-1)
		}
	}
	if !w.pretransformed && w.W.Dims[2] == 1 {
		w.prefetchWeights(t, group, nextOutChannels, next)
	}
}

func (w *fprop) prefetchWeights(t *thread, group int, outChannels, channels block.Range) {
	if w.Pass == ir.Dgrad {
		outChannels, channels = channels, outChannels
	}
	first, size, count := uintptr(t.f.Pointer(&w.W)), w.W.Type.Size(), w.planeTaps()
	stride := w.W.Strides[0] * size
	first += uintptr((group*w.W.Dims[0]/w.Groups+outChannels.From)*stride + channels.From*w.W.Strides[1]*size)
	switch {
	case outChannels.Len() == 0 || channels.Len() == 0:
	case w.W.Strides[1] == count:
		t.pending.Add(first, channels.Len()*count*size, outChannels.Len(), stride)
	case w.W.Strides[1] == 1:
		t.pending.Add(first, channels.Len()*size, outChannels.Len()*count, stride/count)
	}
}

// multiply accumulates a block of input channels into every point's GEMM. During each it
// prefetches the next point's weights, unless they stay in L2, and a fraction of the pending list.
func (w *fprop) multiply(t *thread, acc, inputs transformed, weights unsafe.Pointer, tiles, outChannels int, channels block.Range) {
	uk := w.uk
	largeWeights := w.pretransformed && w.blocks()*w.blockBytes() > isa.Processor().L2*5/8
	bytesPerPoint := t.pending.Bytes()/w.points + 1
	var postOps [1]ukernel.PostOp
	call := ukernel.GEMM{K: channels.Len(), AColumnStride: size, EvenOdd: true, PostOps: postOps[:min(channels.From, 1)]}
	iterations := ukernel.GEMMIterations(tiles, call.K*block.CeilDiv(outChannels, uk.NR))
	if !largeWeights {
		call.Prefetch = t.pending.Over(uk, w.points*iterations)
	}
	for point := range w.points {
		b := unsafe.Add(weights, point*w.pointBytes)
		call.A = ukernel.RowMajor(unsafe.Add(inputs.at, point*inputs.point+channels.From*size), inputs.tile)
		if largeWeights {
			t.active.Reset()
			t.active.Add(uintptr(b)+uintptr(w.pointBytes), w.pointBytes, 1, 0)
			t.active.Take(t.pending, bytesPerPoint)
			call.Prefetch = t.active.Over(uk, iterations)
		}
		for k := 0; k < outChannels; k += uk.NR {
			call.N = min(uk.NR, w.padded(outChannels-k))
			call.B = ukernel.Matrix{At: unsafe.Add(b, k*w.cBlock*size), RowStride: uk.NR * size}
			call.C = ukernel.RowMajor(unsafe.Add(acc.at, point*acc.point+k*size), acc.tile)
			postOps[0] = uk.Adding(call.C)
			uk.LoopM(&call, tiles)
		}
	}
}

// write applies the output transform, a strip at a time, and stores the pixels that are inside the result.
func (w *fprop) write(t *thread, acc transformed, tiles, outChannels block.Range) {
	result, side := w.Result(), w.Outputs
	height, width, pixel := result.Dims[3], result.Dims[4], w.padded(outChannels.Len())*size
	limit := stageBytes / (side * side * pixel)
	for tile := tiles.From; tile < tiles.To; {
		s := w.stripAt(tile, min(limit, tiles.To-tile))
		row := s.count * side * pixel
		w.uk.Transform(w.Output, &ukernel.TransformArgs{
			Dst: ukernel.Tiles{At: t.stage, RowStride: row, ColumnStride: pixel, TileStride: side * pixel},
			Src: acc.tilesAt(w.Points, tile-tiles.From, 0), Count: s.count, Vectors: pixel / size / w.uk.Lanes, Temp: t.temp,
		})
		top, left := s.row*side-w.overhang[0], s.column*side-w.overhang[1]
		columns := block.Range{From: max(left, 0), To: min(left+s.count*side, width)}
		for y := max(top, 0); y < min(top+side, height); y++ {
			from := unsafe.Add(t.stage, (y-top)*row+(columns.From-left)*pixel)
			w.output.Store(t.f, columns.Shifted((s.image*height+y)*width), outChannels, from, pixel, t.temp)
		}
		tile += s.count
	}
}
