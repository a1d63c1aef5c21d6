package winograd

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/block"
	"github.com/tenslet/tenslet/internal/cpu/gemm"
	"github.com/tenslet/tenslet/internal/cpu/isa"
	"github.com/tenslet/tenslet/internal/cpu/pack"
	"github.com/tenslet/tenslet/internal/cpu/ukernel"
	"github.com/tenslet/tenslet/internal/cpu/workers"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
)

// MaxSegments bounds the segments of a 1-D filter, each of which adds to the error.
const MaxSegments = 5

// weightsBlockBytes bounds the transformed weights of a KC block.
const weightsBlockBytes = 128 << 10

// algorithms1D returns the smallest algorithm that holds the filter, and the one that takes it in segments.
func algorithms1D(c *ir.Conv) ([]*ukernel.Winograd, error) {
	taps := c.W.Dims[2]
	if c.Pass == ir.Wgrad {
		return nil, errors.New("wgrad is for 2-D only")
	}
	var algorithms []*ukernel.Winograd
	held := false
	for _, a := range ukernel.Winograd1D {
		switch {
		case taps <= a.Taps && !held:
			algorithms, held = append(algorithms, a), true
		case a.Taps == a.Advance && a.Taps+1 < taps && taps <= MaxSegments*a.Taps:
			algorithms = append(algorithms, a)
		}
	}
	if taps < 3 || len(algorithms) == 0 || c.Stride[0] != 1 {
		return nil, fmt.Errorf("the filter has %d taps at stride %d, not 3 to %d at stride 1", taps, c.Stride[0], 4*MaxSegments)
	}
	return algorithms, nil
}

// asSequence views a convolution as 1-D, if it filters along only one axis. The axes
// inside that one are then the phases of a dilation, and those outside it more of the batch.
func asSequence(c *ir.Conv) (line *ir.Conv, ok bool) {
	if c.X.Rank == 3 {
		return c, true
	}
	along, outer, inner := slices.Index(c.W.Shape()[2:], c.Taps()), c.X.Dims[0], 1
	if along < 0 || c.Taps() == 1 || c.Pass == ir.Wgrad || c.Program.Uses(expr.Index) || c.X.Count() == 0 {
		return nil, false
	}
	for axis, size := range c.X.Shape()[2:] {
		switch {
		case c.Stride[axis] != 1 || axis != along && (c.Pad[axis] != 0 || c.Y.Dims[2+axis] != size):
			return nil, false
		case axis < along:
			outer *= size
		case axis > along:
			inner *= size
		}
	}
	line, ok = ir.Clone(c), max(c.Dilation[along], c.Pad[along]) <= math.MaxInt32/inner
	order := []int{0}
	for axis := range c.X.Rank - 2 {
		order = append(order, 2+axis)
	}
	order = slices.Insert(order, 1+along, 1)
	for _, o := range ir.Operands(line) {
		dims := []int{outer, o.Dims[1], o.Dims[2+along] * inner}
		if o.Tensor == &line.W {
			dims[0], dims[2] = o.Dims[0], c.Taps()
		}
		view, reshaped := o.Permute(order...).Reshape(dims...)
		*o.Tensor, ok = view, ok && reshaped
	}
	line.Window = ir.Window{Stride: ir.Spatial{1}, Dilation: ir.Spatial{c.Dilation[along] * inner}, Pad: ir.Spatial{c.Pad[along] * inner}}
	return line, ok
}

// sequence runs 1-D fprop, or dgrad as an fprop over dy.
//
// A dilation d is d interleaved sequences, its phases: tile u of phase φ has the outputs (u·m + i)·d + φ.
// A filter longer than the algorithm's is cut into segments of m taps. Segment s of tile u then reads
// the transformed inputs of tile u + s, so segments add to each point's K and need no transforms of their own.
//
// The weights are packed as [group][panel][C][segment][tap][NR], and each task transforms a KC block of a panel
// at a time. In 1-D that costs a few percent, and transformed weights would take twice the memory and bandwidth.
type sequence struct {
	problem
	source *ir.Tensor
	copier pack.Copier
	view   *pack.Packer
	// Output 0 has its first tap at position origin of the source.
	origin             int
	dilation, segments int
	weights            *pack.Packer
	flipped            bool
	kBlock, kc         int

	// A task takes this many tiles of each of this many phases, and this many output channels.
	taskTiles, taskPhases, taskK int

	// The GEMMs' indirection buffers.
	aRows, aColumns, cRows               []int
	output                               *gemm.Output
	pixelsAt, inputsAt, accAt, weightsAt int
	scratch                              block.Layout
}

func sequenceChoices(p *problem) []backend.Choice {
	s := newSequence(*p)
	choice := s.choice("", s.schedule(gemm.NominalThreads))
	choice.Build = s.build
	switch bytes := s.weightBytes(); {
	case p.W.Constant:
		choice.Prepared, choice.Packing = bytes, &backend.Packing{Operands: []ir.Tensor{p.W}, Key: s.packingKey}
	case bytes <= maxPretransformedBytes:
		choice.Workspace = bytes
	default:
		return nil
	}
	return []backend.Choice{choice}
}

func newSequence(p problem) *sequence {
	taps := p.W.Dims[2]
	s := &sequence{problem: p, source: &p.X, origin: -p.Pad[0], dilation: p.Dilation[0], flipped: p.Flip, segments: block.CeilDiv(taps, p.Winograd.Taps)}
	kStride, cStride := p.W.Strides[0], p.W.Strides[1]
	if p.Pass == ir.Dgrad {
		s.source, s.origin, s.flipped, s.c, s.k = &p.Y, p.Pad[0]-(taps-1)*s.dilation, !p.Flip, p.k, p.c
		kStride, cStride = cStride, kStride
	}
	s.points, s.kBlock = p.Points, block.Balanced(s.k, maxNC, p.uk.NR)
	s.kc = block.Balanced(s.segments*s.c, weightsBlockBytes/(s.points*p.uk.NR*size), 4)
	s.tiles = block.CeilDiv(block.CeilDiv(s.length(), s.dilation), p.Outputs)
	s.copier = pack.NewCopier(p.uk, s.source.Type, s.source.Strides[2], s.source.Strides[1])
	s.weights = pack.New(p.uk, pack.Source{
		Type:    p.W.Type,
		Rows:    pack.Space{{Size: s.c, Stride: cStride}, {Size: taps, Stride: p.W.Strides[2]}},
		Columns: pack.Space{{Size: s.k, Stride: kStride}},
	}, s.stagedChannels()*taps, p.uk.NR)
	return s
}

func (s *sequence) packingKey() string {
	return fmt.Sprint("winograd 1-D ", s.uk.NR, s.paddedTaps(), s.flipped, s.Groups, s.W.Strides[0], s.W.Dims[2], s.weights.Key())
}

func (s *sequence) length() int { return s.Result().Dims[2] }
func (s *sequence) phases() int { return min(s.dilation, s.length()) }

func (s *sequence) paddedTaps() int  { return s.segments * s.Winograd.Taps }
func (s *sequence) panels() int      { return s.Groups * block.CeilDiv(s.k, s.uk.NR) }
func (s *sequence) panelBytes() int  { return s.c * s.paddedTaps() * s.uk.NR * size }
func (s *sequence) weightBytes() int { return s.panels() * s.panelBytes() }

// pointBytes is the point stride in a KC block of transformed weights.
func (s *sequence) pointBytes() int { return block.OddLines(s.kc * s.uk.NR * size) }

// stagedChannels is how many input channels of a panel are packed at once.
func (s *sequence) stagedChannels() int { return stageBytes / (s.paddedTaps() * s.uk.NR * size) }

// pixels is the inputs of one phase that so many tiles read.
func (s *sequence) pixels(tiles int) int { return (tiles+s.segments-2)*s.Advance + s.Inputs }

func (s *sequence) tasks(tiles, phases, outChannels int) int {
	return s.Groups * s.X.Dims[0] * block.CeilDiv(s.tiles, tiles) * block.CeilDiv(s.phases(), phases) * block.CeilDiv(s.k, outChannels)
}

// schedule sets the task size, which changes no bits, and estimates the cycles of a launch.
func (s *sequence) schedule(threads int) float64 {
	// Amortising the weights' transform gains more than keeping a task's tiles in L2.
	const maxRows, maxTileBytes, maxPhases = 144, 2 << 20, 16
	rows := min(maxTileBytes/(s.points*s.padded(s.c)*size), maxRows)
	s.taskPhases = block.Balanced(s.phases(), min(rows/s.segments, max(maxPhases, rows/(s.tiles+s.segments-1))), 1)
	best := math.Inf(1)
	for tiles := min(rows/s.taskPhases, s.tiles); tiles > 0; tiles-- {
		if tiles*s.taskPhases%ukernel.MR != 0 && block.Balanced(s.tiles, tiles, 1) != tiles && tiles > 1 {
			continue
		}
		for parts := 1; parts <= 2*threads; parts *= 2 {
			outChannels := block.RoundUp(block.CeilDiv(s.k, parts), s.kBlock)
			cycles := gemm.Makespan(s.taskCycles(tiles, min(outChannels, s.k)), s.tasks(tiles, s.taskPhases, outChannels), threads)
			if cycles < best {
				best, s.taskTiles, s.taskK = cycles, tiles, outChannels
			}
		}
	}
	if !s.W.Constant {
		perElement := s.weights.Cycles + 0.5 + gemm.FetchCycles(2*size, 2*s.weightBytes())
		best += gemm.Makespan(perElement*float64(s.W.Count())/float64(s.panels()), s.panels(), threads) + float64(s.weightBytes())/16
	}
	return best
}

func (s *sequence) taskCycles(tiles, outChannels int) float64 {
	transform := func(t *ukernel.Transform, count, channels int) float64 {
		perVector := float64(len(t.Matrix)*len(t.Matrix[0]))/4 + float64(len(t.Matrix)+len(t.Matrix[0]))
		if s.uk.Set == isa.Portable {
			perVector *= 8
		}
		return perVector * float64(count*block.CeilDiv(channels, s.uk.Lanes))
	}
	rows, elements, k := tiles*s.taskPhases, s.pixels(tiles)*s.taskPhases*s.c, s.segments*s.c
	cycles := transform(s.Input, (tiles+s.segments-1)*s.taskPhases, s.c) + transform(s.Filter, k, outChannels) + transform(s.Output, rows, outChannels)
	cycles += float64(rows*s.Outputs*outChannels) / 4
	cycles += float64(elements)*s.copier.Cycles(s.pixels(tiles), s.c) + gemm.FetchCycles(elements*size, s.source.Bytes())/2
	gemms := float64(s.points*block.CeilDiv(k, s.kc)) * (gemm.MicroKernelCycles(s.uk, rows, outChannels, s.kc) + perPoint*float64(block.CeilDiv(outChannels, s.kBlock)))
	fetch := 0.75 * gemm.FetchCycles(s.c*s.paddedTaps()*outChannels*size, s.weightBytes())
	return cycles + max(gemms, fetch) + min(gemms, fetch)/3
}

func (s sequence) build() (backend.Kernel, error) {
	s.schedule(s.pool.Threads())
	s.view = pack.View(s.uk, s.source, []int{0, 2}, []int{1})
	s.output = gemm.NewOutput(s.uk, s.Conv, ir.F32, []int{0, 2}, []int{1})
	pixel := s.padded(s.c) * size
	for row := range s.taskTiles*s.taskPhases + ukernel.MR {
		row = min(row, s.taskTiles*s.taskPhases-1)
		s.aRows, s.cRows = append(s.aRows, row*pixel), append(s.cRows, row*s.kBlock*size)
	}
	for k := range s.segments * s.c {
		s.aColumns = append(s.aColumns, k%s.segments*s.taskPhases*pixel+k/s.segments*size)
	}
	s.scratch.Take(commonBytes)
	s.pixelsAt = s.scratch.Take(s.pixels(s.taskTiles) * s.taskPhases * pixel)
	s.inputsAt = s.scratch.Take(s.points * s.inputsOf(nil).point)
	s.accAt = s.scratch.Take(s.points * s.accOf(nil).point)
	s.weightsAt = s.scratch.Take(s.points * s.pointBytes())
	packWeights, convolve := workers.For(s.panels(), s.packPanel), workers.For(s.tasks(s.taskTiles, s.taskPhases, s.taskK), s.task)
	if s.W.Constant {
		return backend.Kernel{Prepare: s.pool.Kernel(packWeights).Launch, Launch: s.pool.Kernel(convolve).Launch}, nil
	}
	return s.pool.Kernel(packWeights, convolve), nil
}

// inputsOf and accOf lay out a task's transformed tiles. To the transforms, its phases are more channels.
func (s *sequence) inputsOf(at unsafe.Pointer) transformed {
	tile := s.taskPhases * s.padded(s.c) * size
	return transformed{at, block.OddLines((s.taskTiles + s.segments - 1) * tile), tile}
}

func (s *sequence) accOf(at unsafe.Pointer) transformed {
	tile := s.taskPhases * s.kBlock * size
	return transformed{at, block.OddLines(s.taskTiles * tile), tile}
}

func (s *sequence) panelOf(f *backend.Frame, group, k int) unsafe.Pointer {
	base := f.Workspace
	if s.W.Constant {
		base = f.Prepared
	}
	return unsafe.Add(base, (group*block.CeilDiv(s.k, s.uk.NR)+k/s.uk.NR)*s.panelBytes())
}

// packPanel packs a panel of the weights, flips them if need be, and pads them with zeros to whole segments.
func (s *sequence) packPanel(f *backend.Frame, worker *workers.Worker, i int) {
	outChannels, group := block.Unravel(i, s.k, s.uk.NR)
	t, uk, taps, row := newThread(f, worker.Scratch(commonBytes)), s.uk, s.W.Dims[2], s.uk.NR*size
	if outChannels.Len() < uk.NR {
		uk.Zero(t.stage, 0, 1, stageBytes/size)
	}
	for c := 0; c < s.c; c += s.stagedChannels() {
		channels, channelBytes := block.UpTo(c, s.stagedChannels(), s.c), s.paddedTaps()*row
		s.weights.Pack(&pack.Target{At: t.stage, RowBytes: row, Temp: t.temp}, f.Pointer(&s.W),
			group*s.W.Dims[0]/s.Groups*s.W.Strides[0], channels.Times(taps), outChannels)
		for tap := range s.paddedTaps() {
			to, from := unsafe.Add(s.panelOf(f, group, outChannels.From), c*channelBytes+tap*row), tap
			if tap >= taps {
				uk.Zero(to, channelBytes, channels.Len(), uk.NR)
				continue
			}
			if s.flipped {
				from = taps - 1 - tap
			}
			uk.Copy(&ukernel.Block{Dst: to, DstRow: channelBytes, Src: unsafe.Add(t.stage, from*row), SrcRow: taps * row, Rows: channels.Len(), Columns: uk.NR})
		}
	}
}

// part is a task's tiles and phases of one sequence.
type part struct {
	image, group  int
	tiles, phases block.Range
}

func (s *sequence) task(f *backend.Frame, worker *workers.Worker, i int) {
	var p part
	p.phases, i = block.Unravel(i, s.phases(), s.taskPhases)
	p.tiles, i = block.Unravel(i, s.tiles, s.taskTiles)
	p.image, i = i%s.X.Dims[0], i/s.X.Dims[0]
	outChannels, group := block.Unravel(i, s.k, s.taskK)
	p.group = group
	t := newThread(f, worker.Scratch(int(s.scratch)))
	inputs, acc := s.inputsOf(t.at(s.inputsAt)), s.accOf(t.at(s.accAt))
	s.uk.Transform(s.Input, &ukernel.TransformArgs{
		Dst: inputs.tilesAt(0, 0, 0), Src: s.stage(&t, &p),
		Count: p.tiles.Len() + s.segments - 1, Vectors: inputs.tile / size / s.uk.Lanes,
	})
	for k := outChannels.From; k < outChannels.To; k += s.kBlock {
		some := block.UpTo(k, s.kBlock, outChannels.To)
		s.prefetch(&t, &p, some.Shifted(group*s.k), some.To == outChannels.To)
		s.multiply(&t, acc, inputs, s.panelOf(f, group, k), p.tiles.Len()*s.taskPhases, some.Len())
		s.write(&t, acc, &p, some.Shifted(group*s.k))
	}
}

// stage returns a part's inputs as float32 [pixel][phase][channel], with zeros for padding. It copies them if it must.
func (s *sequence) stage(t *thread, p *part) ukernel.Tiles {
	x, lanes, pixels := s.source, s.padded(s.c), s.pixels(p.tiles.Len())
	first := s.origin + p.tiles.From*s.Advance*s.dilation + p.phases.From
	offset := p.image*x.Strides[0] + p.group*s.c*x.Strides[1]
	tiles := ukernel.Tiles{At: t.at(s.pixelsAt), ColumnStride: s.taskPhases * lanes * size}
	tiles.TileStride = s.Advance * tiles.ColumnStride
	runs, run := pixels, s.taskPhases // of consecutive positions
	if s.taskPhases == s.dilation {
		runs, run = 1, pixels*s.dilation
		if x.Type == ir.F32 && x.Strides[1] == 1 && x.Strides[2] == lanes && lanes == s.c && first >= 0 && first+run <= x.Dims[2] {
			tiles.At = unsafe.Add(t.f.Pointer(x), (offset+first*lanes)*size)
			return tiles
		}
	}
	for r := range runs {
		to, position := unsafe.Add(tiles.At, r*tiles.ColumnStride), first+r*s.dilation
		inside := block.Inside(position, 1, run, x.Dims[2])
		if inside.Len() < run || lanes > s.c {
			s.uk.Zero(to, lanes*size, run, lanes)
		}
		if inside.Len() > 0 {
			target := pack.Target{At: unsafe.Add(to, inside.From*lanes*size), RowBytes: lanes * size, Temp: t.temp}
			s.copier.Copy(&target, t.f.Pointer(x), offset+(position+inside.From)*x.Strides[2], inside.Len(), s.c)
		}
	}
	return tiles
}

// prefetch lists a block's result, and with the last block the next task's inputs.
func (s *sequence) prefetch(t *thread, p *part, outChannels block.Range, last bool) {
	t.pending.Reset()
	if s.taskPhases != s.dilation || s.X.Bytes()+s.Y.Bytes() <= isa.Processor().L2 {
		return
	}
	positions := p.tiles.Times(s.Advance * s.dilation)
	s.output.Prefetch(t.pending, t.f, block.UpTo(positions.From, positions.Len(), s.length()).Shifted(p.image*s.length()), outChannels)
	length := s.source.Dims[2]
	next := block.UpTo(max(s.origin+positions.From+s.pixels(p.tiles.Len())*s.dilation, 0), positions.Len(), length)
	if last && next.Len() > 0 {
		s.view.Prefetch(t.pending, t.f.Pointer(s.source), 0, next.Shifted(p.image*length), block.Span(p.group*s.c, s.c), pack.Whole)
	}
}

// multiply runs every point's GEMM. During each KC block it prefetches
// the next one's weights, unless they stay in L2, and a fraction of the pending list.
func (s *sequence) multiply(t *thread, acc, inputs transformed, weights unsafe.Pointer, rows, outChannels int) {
	uk, row, k := s.uk, s.uk.NR*size, len(s.aColumns)
	pendingBytes := t.pending.Bytes()/(block.CeilDiv(outChannels, uk.NR)*block.CeilDiv(k, s.kc)) + 1
	var postOps [1]ukernel.PostOp
	call := ukernel.GEMM{ARowOffsets: &s.aRows[0], CRowOffsets: &s.cRows[0]}
	filter := ukernel.TransformArgs{
		Dst: ukernel.Tiles{At: t.at(s.weightsAt), ColumnStride: s.pointBytes(), TileStride: row},
		Src: ukernel.Tiles{ColumnStride: row, TileStride: s.Winograd.Taps * row},
	}
	for column := 0; column < outChannels; column += uk.NR {
		call.N = min(uk.NR, s.padded(outChannels-column))
		for first := 0; first < k; first += s.kc {
			call.K, call.AKOffsets, call.PostOps = min(s.kc, k-first), &s.aColumns[first], postOps[:min(first, 1)]
			filter.Src.At, filter.Count, filter.Vectors = unsafe.Add(weights, (column/uk.NR*k+first)*filter.Src.TileStride), call.K, call.N/uk.Lanes
			uk.Transform(s.Filter, &filter)
			if t.active.Reset(); s.weightBytes() > isa.Processor().L2/4 {
				t.active.Add(uintptr(filter.Src.At)+uintptr(call.K*filter.Src.TileStride), s.kc*filter.Src.TileStride, 1, 0)
			}
			t.active.Take(t.pending, pendingBytes)
			call.Prefetch = t.active.Over(uk, s.points*ukernel.GEMMIterations(rows, call.K))
			for point := range s.points {
				call.A.At, call.C.At = unsafe.Add(inputs.at, point*inputs.point), unsafe.Add(acc.at, point*acc.point+column*size)
				call.B = ukernel.Matrix{At: unsafe.Add(filter.Dst.At, point*filter.Dst.ColumnStride), RowStride: row}
				postOps[0] = uk.Adding(call.C)
				uk.LoopM(&call, rows)
			}
		}
	}
}

// write applies the output transform to as many tiles at a time as stay in L1, and stores the outputs that are inside the result.
func (s *sequence) write(t *thread, acc transformed, p *part, outChannels block.Range) {
	step := max(stageBytes/4/(s.Outputs*acc.tile), 1)
	for tile := p.tiles.From; tile < p.tiles.To; tile += step {
		pixels := block.UpTo(tile, step, p.tiles.To).Times(s.Outputs)
		s.uk.Transform(s.Output, &ukernel.TransformArgs{
			Dst: ukernel.Tiles{At: t.stage, ColumnStride: acc.tile, TileStride: s.Outputs * acc.tile},
			Src: acc.tilesAt(0, tile-p.tiles.From, 0), Count: pixels.Len() / s.Outputs, Vectors: acc.tile / size / s.uk.Lanes,
		})
		runs, run := pixels.Len(), p.phases.Len()
		if s.taskPhases == s.dilation {
			runs, run = 1, runs*run
		}
		for r := range runs {
			if positions := block.UpTo((pixels.From+r)*s.dilation+p.phases.From, run, s.length()); positions.Len() > 0 {
				s.output.Store(t.f, positions.Shifted(p.image*s.length()), outChannels, unsafe.Add(t.stage, r*acc.tile), s.kBlock*size, t.temp)
			}
		}
	}
}
