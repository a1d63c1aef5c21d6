package patch

import (
	"fmt"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/block"
	"github.com/tenslet/tenslet/internal/cpu/gather"
	"github.com/tenslet/tenslet/internal/cpu/gemm"
	"github.com/tenslet/tenslet/internal/cpu/ukernel"
	"github.com/tenslet/tenslet/internal/cpu/workers"
	"github.com/tenslet/tenslet/internal/ir"
)

// gradient is the backward-weights pass, in which the tables change places: a
// tile's rows are a filter's weights, and its depth is a band's pixels.
// A task takes a chunk of groups and a slice of the blocks.
type gradient struct {
	problem
	// weights is the number in a filter. Each slice is weights × filters.
	weights     int
	slices      gemm.Slices
	sliceBlocks int
	dy          *gather.Gatherer

	pixels, taps                      []int
	dyAt, sumsAt, tempAt, footprintAt int
	scratch                           block.Layout
}

func weightsChoice(p problem) (backend.Choice, error) {
	const tasks, slicesBytes = 8, 2 << 20
	g := gradient{problem: p, weights: p.Channels * p.conv.Taps()}
	if g.Filters > widest || g.weights*g.sumsRow() > maxBytes {
		return backend.Choice{}, fmt.Errorf("a group's %d filters of %d weights are too many to sum at once", g.Filters, g.weights)
	}
	y, chunks, pixels := &g.conv.Y, block.Count(g.Groups, g.chunk), g.bandRows*g.across.outputs
	g.dy = gather.New(g.k, gather.Source{Type: y.Type, Lines: gather.Through(y, []int{0, 3, 4}), Lanes: gather.Through(y, []int{1})}, pixels, g.chunk*g.Filters)
	g.slices = gemm.NewSlices(g.k, g.weights, g.Groups*g.Filters, min(block.Count(tasks, chunks), g.blocks()), slicesBytes)
	g.sliceBlocks = g.slices.Cut(g.blocks(), 1)

	gradients := pixels * g.chunk * g.Filters
	each := g.input.cycles() + g.dy.Cycles*float64(gradients) + gemm.FetchCycles(g.input.bytes()+gradients*size, g.Input.Bytes()+y.Bytes())/2 +
		float64(g.chunk)*g.tileCycles(g.weights/g.together, g.groupColumns(), pixels)
	cycles := gemm.Makespan(each*float64(g.sliceBlocks), chunks*g.slices.Count, gemm.NominalThreads) + 2*g.slices.Cycles(gemm.NominalThreads)
	return backend.Choice{Seconds: gemm.Seconds(cycles), Workspace: g.slices.Bytes(), Build: g.build}, nil
}

// groupColumns is the sums that a group has in each row of tiles.
func (g *gradient) groupColumns() int {
	if g.together == 2 {
		return 2 * g.k.Lanes
	}
	return g.Filters
}

func (g *gradient) sumsRow() int { return block.OddLines(g.chunk * g.groupColumns() * size) }

func (g gradient) build() (backend.Kernel, error) {
	w, down, across := &g.conv.W, g.down.phases[0], g.across.phases[0]
	axes, channelStep, tapStep := []int{1, 2, 3, 4}, g.conv.Taps(), 1
	if w.Strides[1] < w.Strides[4] || g.together == 2 {
		axes, channelStep, tapStep = []int{2, 3, 4, 1}, 1, g.Channels
	}
	g.pixels, g.taps = g.pixelOffsets(), make([]int, g.weights+ukernel.TileRows)
	for row := range down.Count {
		for column := range across.Count {
			tap := (down.First+row*down.Step)*across.Count + across.First + column*across.Step
			for channel := 0; channel < g.Channels; channel += g.together {
				g.taps[(channel*channelStep+tap*tapStep)/g.together] = g.tapOffset(channel, down, across, row, column)
			}
		}
	}
	g.scratch.Take(g.input.bytes())
	g.dyAt, g.sumsAt = g.scratch.Take((g.bandRows*g.across.outputs+1)*g.sumsPixel()), g.scratch.Take(g.weights/g.together*g.sumsRow())
	g.tempAt, g.footprintAt = g.scratch.Take(gather.TempBytes), g.scratch.Take(gather.FootprintBytes)
	finish := g.slices.Adder(g.pool, gemm.NewOutput(g.k, g.conv, ir.F32, axes, []int{0}))
	tasks, task := block.Count(g.Groups, g.chunk)*g.slices.Count, workers.Task(g.sumPart)
	return backend.Kernel{Launch: func(f *backend.Frame) error {
		g.pool.Run(f, tasks, task)
		finish(f)
		return nil
	}}, nil
}

// outputs is a block's pixels of Y, counted through all images.
func (g *gradient) outputs(i int) block.Range {
	rows, image := g.band(i)
	return rows.Shifted(image * g.down.outputs).Times(g.across.outputs)
}

func (g *gradient) sumPart(f *backend.Frame, worker *workers.Worker, i int) {
	groups, slice := block.Pick(i, g.Groups, g.chunk)
	blocks, _ := block.Pick(slice, g.blocks(), g.sliceBlocks)
	k, memory, filters := g.k, worker.Scratch(int(g.scratch)), groups.Times(g.Filters)
	dy := gather.Target{At: unsafe.Add(memory, g.dyAt), LineBytes: g.sumsPixel(), Temp: unsafe.Add(memory, g.tempAt)}
	list := (*gather.Footprint)(unsafe.Add(memory, g.footprintAt))
	clear(unsafe.Slice((*byte)(memory), g.sumsAt))
	for b := blocks.From; b < blocks.To; b++ {
		g.input.stage(f, memory, dy.Temp, g.window(b, groups))
		g.dy.Gather(&dy, f.Pointer(&g.conv.Y), 0, g.outputs(b), filters)
		if list.Reset(); b+1 < blocks.To && far(g.Input) {
			g.input.foresee(list, f, g.window(b+1, groups))
			g.dy.Foresee(list, f.Pointer(&g.conv.Y), 0, g.outputs(b+1), filters, gather.Whole)
		}
		var steps [1]ukernel.Step
		tile := ukernel.Tile{Depth: g.outputs(b).Len(), RowOffsets: &g.taps[0], DepthOffsets: &g.pixels[0], Steps: steps[:min(b-blocks.From, 1)]}
		if g.together == 2 {
			tile.Pairing = ukernel.RowPairs
		}
		tile.Ahead = list.Prefetch(k, ukernel.TileTurns(g.weights/g.together, tile.Depth*groups.Len()*block.Count(g.Filters, k.Panel)))
		for group := range groups.Len() {
			tile.A.At = unsafe.Add(memory, g.input.offset(group*g.Channels, 0, 0))
			for filter := 0; filter < g.Filters; filter += k.Panel {
				tile.Columns = min(k.Panel, g.groupColumns()-filter)
				tile.B = ukernel.Matrix{At: unsafe.Add(dy.At, (group*g.Filters+filter)*size), Row: dy.LineBytes}
				tile.C = ukernel.Downwards(unsafe.Add(memory, g.sumsAt+(group*g.groupColumns()+filter)*size), g.sumsRow())
				steps[0] = k.Adding(tile.C)
				k.Down(&tile, g.weights/g.together)
			}
		}
	}
	for i := range groups.Len() * g.together {
		group, row := i/g.together, i%g.together
		k.Copy(&ukernel.Block{
			Dst: g.slices.At(f, slice, row, filters.From+group*g.Filters), DstRow: g.together * g.slices.RowBytes,
			Src: unsafe.Add(memory, g.sumsAt+(group*g.groupColumns()+row*k.Lanes)*size), SrcRow: g.sumsRow(), Rows: g.weights / g.together, Columns: g.Filters,
		})
	}
}
