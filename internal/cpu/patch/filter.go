package patch

import (
	"fmt"
	"math"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/block"
	"github.com/tenslet/tenslet/internal/cpu/gather"
	"github.com/tenslet/tenslet/internal/cpu/gemm"
	"github.com/tenslet/tenslet/internal/cpu/isa"
	"github.com/tenslet/tenslet/internal/cpu/taps"
	"github.com/tenslet/tenslet/internal/cpu/ukernel"
	"github.com/tenslet/tenslet/internal/cpu/workers"
	"github.com/tenslet/tenslet/internal/ir"
)

// filtering is the forward or backward-data pass. The weights are packed as
// [group][panel][depth][lane], where the depth goes through each phase in turn.
// The sums are [row phase][row][column][column phase][filter], so that each row of the result is whole.
type filtering struct {
	problem
	phases  []phase
	weights *gather.Gatherer
	// A task takes so many blocks, and filters of each group.
	taskBlocks, taskFilters int

	pixels                      []int
	output                      *gemm.Output
	sumsAt, tempAt, footprintAt int
	scratch                     block.Layout
}

// phase has the taps that reach some of the result's rows and columns.
type phase struct {
	down, across taps.Line
	// sumsAt is the offset of its first pixel's sums.
	sumsAt int
	// depth is its part of the packed weights', and offsets finds each step of that in the patch.
	depth   block.Range
	offsets []int
}

const (
	// deepest is the depth of a panel that stays in the second-level cache while the next is fetched.
	deepest = 512
	// stageBytes holds weights on their way to being packed.
	stageBytes = 64 << 10
	// maxPackedBytes bounds the weights that a launch packs.
	maxPackedBytes = 64 << 20
)

func filterChoice(p problem) (backend.Choice, error) {
	w, depth := filtering{problem: p}, 0
	if w.depth() > maxBytes/8 {
		return backend.Choice{}, fmt.Errorf("sums of %d terms are too long for the tables", w.depth())
	}
	for i, down := range w.down.phases {
		for j, across := range w.across.phases {
			next := phase{down: down, across: across, sumsAt: (i*w.bandRows*w.rowPixels() + j) * w.sumsPixel()}
			next.depth = block.Span(depth, w.Channels/w.together*down.Count*across.Count)
			w.phases, depth = append(w.phases, next), next.depth.To
		}
	}
	w.weights = gather.New(w.k, gather.Source{
		Type:  w.Filter.Type,
		Lines: gather.Space{{Size: w.Channels, Stride: w.ChannelStride}, {Size: w.Filter.Dims[3], Stride: w.Filter.Strides[3]}, {Size: w.Filter.Dims[4], Stride: w.Filter.Strides[4]}},
		Lanes: gather.Space{{Size: w.Filters, Stride: w.FilterStride}},
	}, w.stagedChannels()*w.conv.Taps(), w.k.Panel)
	choice := backend.Choice{Seconds: gemm.Seconds(w.schedule(gemm.NominalThreads))}
	switch choice.Build = w.build; {
	case w.Filter.Constant:
		choice.Prepared = w.packedBytes()
	case w.packedBytes() > maxPackedBytes:
		return backend.Choice{}, fmt.Errorf("the weights would take %d bytes to pack", w.packedBytes())
	default:
		choice.Workspace = w.packedBytes()
	}
	return choice, nil
}

func (w *filtering) depth() int       { return w.Channels / w.together * w.conv.Taps() }
func (w *filtering) padded(n int) int { return block.RoundUp(n*w.together, w.k.Lanes) }
func (w *filtering) packedBytes() int { return w.Groups * w.padded(w.Filters) * w.depth() * size }
func (w *filtering) panels() int      { return w.Groups * block.Count(w.Filters, w.k.Panel) }
func (w *filtering) stagedChannels() int {
	return min(stageBytes/(w.conv.Taps()*widest*size), 16/w.together) * w.together
}

func (w *filtering) tasks(blocks, filters int) int {
	return block.Count(w.Groups, w.chunk) * block.Count(w.blocks(), blocks) * block.Count(w.Filters, filters)
}

// schedule sets the size of a task, which changes no result, and estimates the cycles that a launch takes.
func (w *filtering) schedule(threads int) float64 {
	best := math.Inf(1)
	for parts := 1; parts <= 2*threads; parts *= 2 {
		filters := min(block.RoundUp(block.Count(w.Filters, parts), widest), w.Filters)
		for _, each := range []int{1, 2, 4, 8} {
			blocks := block.Count(w.blocks(), block.Count(each*threads, w.tasks(w.blocks(), filters)))
			task := float64(w.input.bytes())/32 + float64(blocks)*w.blockCycles(filters)
			if cycles := gemm.Makespan(task, w.tasks(blocks, filters), threads); cycles < best {
				best, w.taskBlocks, w.taskFilters = cycles, blocks, filters
			}
		}
	}
	if !w.Filter.Constant {
		bytes := w.packedBytes() / w.panels()
		best += gemm.Makespan(float64(bytes/size)*(w.weights.Cycles+0.25)+3*gemm.FetchCycles(bytes, w.packedBytes()), w.panels(), threads)
	}
	return best
}

func (w *filtering) blockCycles(filters int) float64 {
	pixels := w.bandRows * w.across.outputs
	cycles := w.input.cycles() + gemm.FetchCycles(w.input.bytes(), w.Input.Bytes())/2
	cycles += gemm.FetchCycles(w.chunk*w.padded(filters)*w.depth()*size, w.packedBytes()) / 4 // mostly during the products
	for _, p := range w.phases {
		parts := block.Count(max(p.depth.Len(), 1), deepest)
		cycles += float64(w.chunk*parts) * w.tileCycles(pixels, filters*w.together, p.depth.Len()/parts)
	}
	results := pixels * len(w.phases) * w.chunk * filters
	store := gather.NewMover(w.k, ir.F32, w.conv.Result().Strides[4], w.conv.Result().Strides[1])
	return cycles + float64(results)*store.Cycles(pixels, min(w.chunk*filters, widest)) + gemm.FetchCycles(results*size, w.conv.Result().Bytes())/2
}

func (w filtering) build() (backend.Kernel, error) {
	w.schedule(w.pool.Threads())
	w.pixels, w.phases = w.pixelOffsets(), append([]phase(nil), w.phases...)
	for i := range w.phases {
		p := &w.phases[i]
		p.offsets = make([]int, p.depth.Len()+1)
		for tap := range p.down.Count * p.across.Count {
			first, step := w.depthOf(p, tap)
			for channel := range w.Channels / w.together {
				p.offsets[first+channel*step] = w.tapOffset(channel*w.together, p.down, p.across, tap/p.across.Count, tap%p.across.Count)
			}
		}
	}
	w.output = gemm.NewOutput(w.k, w.conv, ir.F32, []int{0, 2, 3, 4}, []int{1})
	w.scratch.Take(w.input.bytes())
	w.sumsAt = w.scratch.Take(len(w.down.phases) * w.bandRows * w.rowPixels() * w.sumsPixel())
	w.tempAt, w.footprintAt = w.scratch.Take(gather.TempBytes), w.scratch.Take(gather.FootprintBytes)

	pack, filter := workers.Task(w.packPanel), workers.Task(w.filterPart)
	packAll := func(f *backend.Frame) error {
		w.pool.Run(f, w.panels(), pack)
		return nil
	}
	kernel := backend.Kernel{Launch: func(f *backend.Frame) error {
		if !w.Filter.Constant {
			w.pool.Run(f, w.panels(), pack)
		}
		w.pool.Run(f, w.tasks(w.taskBlocks, w.taskFilters), filter)
		return nil
	}}
	if w.Filter.Constant {
		kernel.Prepare = packAll
	}
	return kernel, nil
}

// depthOf places a tap's channels within its phase's depth, which follows the patch's memory.
func (w *filtering) depthOf(p *phase, tap int) (first, step int) {
	if w.input.planar {
		return tap, p.down.Count * p.across.Count
	}
	return tap * w.Channels / w.together, 1
}

// panel finds the packed weights of some filters, from a step of the depth on, which wraps.
func (w *filtering) panel(f *backend.Frame, group int, filters block.Range, depth int) ukernel.Matrix {
	base, row := f.Workspace, w.padded(filters.Len())*size
	if w.Filter.Constant {
		base = f.Prepared
	}
	return ukernel.Matrix{At: unsafe.Add(base, (group*w.padded(w.Filters)+filters.From)*w.depth()*size+depth%w.depth()*row), Row: row}
}

// packPanel gathers all taps of a few channels at a time, in the order that suits their memory, and deals them out to the phases.
func (w *filtering) packPanel(f *backend.Frame, worker *workers.Worker, i int) {
	filters, group := block.Pick(i, w.Filters, w.k.Panel)
	stage, lanes, count := worker.Scratch(stageBytes+gather.TempBytes), block.RoundUp(filters.Len(), w.k.Lanes), w.conv.Taps()
	from := gather.Target{At: stage, LineBytes: lanes * size, Temp: unsafe.Add(stage, stageBytes)}
	if lanes > filters.Len() {
		w.k.Zero(stage, from.LineBytes, w.stagedChannels()*count, lanes)
	}
	for channel := 0; channel < w.Channels; channel += w.stagedChannels() {
		some := block.UpTo(channel, w.stagedChannels(), w.Channels)
		w.weights.Gather(&from, f.Pointer(w.Filter), group*w.GroupStride, some.Times(count), filters)
		for i := range w.phases {
			p := &w.phases[i]
			for tap := range p.down.Count * p.across.Count {
				row, column := p.down.First+tap/p.across.Count*p.down.Step, p.across.First+tap%p.across.Count*p.across.Step
				first, step := w.depthOf(p, tap)
				to := w.panel(f, group, filters, p.depth.From+first+channel/w.together*step)
				w.deal(ukernel.Block{
					Dst: to.At, DstRow: step * to.Row, Src: unsafe.Add(stage, (row*w.Filter.Dims[4]+column)*from.LineBytes), SrcRow: count * from.LineBytes,
					Rows: some.Len(), Columns: to.Row / size,
				})
			}
		}
	}
}

// deal copies a tap's channels, or interleaves them in pairs.
func (w *filtering) deal(b ukernel.Block) {
	if w.together == 1 {
		w.k.Copy(&b)
		return
	}
	second := unsafe.Add(b.Src, b.SrcRow)
	b.SrcRow, b.Rows, b.Columns = 2*b.SrcRow, b.Rows/2, b.Columns/2
	w.k.Spread(&b)
	b.Dst, b.Src = unsafe.Add(b.Dst, size), second
	w.k.Spread(&b)
}

func (w *filtering) filterPart(f *backend.Frame, worker *workers.Worker, i int) {
	groups, i := block.Pick(i, w.Groups, w.chunk)
	blocks, i := block.Pick(i, w.blocks(), w.taskBlocks)
	all, _ := block.Pick(i, w.Filters, w.taskFilters)
	memory := worker.Scratch(int(w.scratch))
	temp, list := unsafe.Add(memory, w.tempAt), (*gather.Footprint)(unsafe.Add(memory, w.footprintAt))
	w.input.clear(memory)
	for b := blocks.From; b < blocks.To; b++ {
		w.input.stage(f, memory, temp, w.window(b, groups))
		rows, image := w.band(b)
		for filter := all.From; filter < all.To; filter += mostFilters {
			filters := block.UpTo(filter, mostFilters, all.To)
			channels := block.Range{From: groups.From*w.Filters + filters.From, To: (groups.To-1)*w.Filters + filters.To}
			list.Reset()
			if result := w.conv.Result(); far(result) {
				w.output.Foresee(list, f, w.resultRows(rows).Shifted(image*result.Dims[3]).Times(result.Dims[4]), channels)
			}
			if b+1 < blocks.To && filters.To == all.To && far(w.Input) {
				w.input.foresee(list, f, w.window(b+1, groups))
			}
			w.multiply(f, memory, list, groups, filters, rows.Len()*w.across.outputs)
			w.store(f, memory, image, rows, channels)
		}
	}
}

// multiply sums some filters of each group over a patch, and meanwhile fetches a list.
func (w *filtering) multiply(f *backend.Frame, memory unsafe.Pointer, list *gather.Footprint, groups, filters block.Range, pixels int) {
	k, farWeights := w.k, w.chunk*w.taskFilters*w.depth()*size > isa.Processor().L2/2
	var steps [1]ukernel.Step
	tile := ukernel.Tile{RowOffsets: &w.pixels[0]}
	if w.together == 2 {
		tile.Pairing = ukernel.DepthPairs
	}
	tile.Ahead = list.Prefetch(k, ukernel.TileTurns(pixels, groups.Len()*w.depth()*block.Count(filters.Len(), k.Panel)))
	for group := groups.From; group < groups.To; group++ {
		tile.A.At = unsafe.Add(memory, w.input.offset((group-groups.From)*w.Channels, 0, 0))
		for i := range w.phases {
			p := &w.phases[i]
			for done, most := 0, block.Even(p.depth.Len(), deepest, 4); done == 0 || done < p.depth.Len(); done += most {
				depth := block.UpTo(p.depth.From+done, most, p.depth.To)
				tile.Depth, tile.DepthOffsets, tile.Steps = depth.Len(), &p.offsets[done], steps[:min(done, 1)]
				for filter := filters.From; filter < filters.To; filter += k.Panel {
					panel := block.UpTo(filter, k.Panel, filters.To)
					if farWeights {
						tile.Ahead = w.foreseeWeights(f, list, group, filters, panel, depth, pixels)
					}
					sums := w.sumsAt + p.sumsAt + ((group-groups.From)*w.Filters+filter-filters.From)*size
					tile.Columns, tile.B = panel.Len(), w.panel(f, group, panel, depth.From)
					tile.C = ukernel.Downwards(unsafe.Add(memory, sums), len(w.across.phases)*w.sumsPixel())
					steps[0] = k.Adding(tile.C)
					k.Down(&tile, pixels)
				}
			}
		}
	}
}

// foreseeWeights fetches the block after a panel's, in place of the list.
func (w *filtering) foreseeWeights(f *backend.Frame, list *gather.Footprint, group int, filters, panel, depth block.Range, pixels int) ukernel.Prefetch {
	first := depth.From
	if panel = block.UpTo(panel.To, w.k.Panel, filters.To); panel.Len() == 0 {
		panel, first = block.UpTo(filters.From, w.k.Panel, filters.To), depth.To
	}
	next := w.panel(f, group, panel, first)
	list.Reset()
	list.Add(uintptr(next.At), depth.Len()*next.Row, 1, 0)
	return list.Prefetch(w.k, ukernel.TileTurns(pixels, depth.Len()))
}

// resultRows is those that some rows of the phases make up.
func (w *filtering) resultRows(rows block.Range) block.Range {
	return inside(rows.Times(len(w.down.phases)), w.conv.Result().Dims[3])
}

func (w *filtering) store(f *backend.Frame, memory unsafe.Pointer, image int, band, channels block.Range) {
	height, width, phases := w.conv.Result().Dims[3], w.conv.Result().Dims[4], len(w.down.phases)
	rows, step := w.resultRows(band), 1
	if len(w.phases) == 1 {
		step = rows.Len()
	}
	for i := 0; i < rows.Len(); i += step {
		sums := unsafe.Add(memory, w.sumsAt+(i%phases*w.bandRows+i/phases)*w.rowPixels()*w.sumsPixel())
		w.output.Store(f, block.Span(image*height+rows.From+i, step).Times(width), channels, sums, w.sumsPixel(), unsafe.Add(memory, w.tempAt))
	}
}
