package winograd

import (
	"math"
	"math/bits"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/block"
	"github.com/tenslet/tenslet/internal/cpu/gemm"
	"github.com/tenslet/tenslet/internal/cpu/ukernel"
	"github.com/tenslet/tenslet/internal/cpu/workers"
	"github.com/tenslet/tenslet/internal/ir"
)

// gradient is the backward-weights pass. Each point is a product of filters ×
// tiles by tiles × channels. The tiles are cut into slices, which threads can
// take side by side, and the slices into blocks. Each block's products are
// transformed back and added to its slice's sums in the workspace, which are
// [slice][filter][tap][channel]. A lone block needs no workspace.
type gradient struct {
	problem
	x, dy *reader
	// These cuts set the order of the sums, so they depend only on the problem.
	sliceTiles, blockTiles int
	// A task takes a slice, and so many filters and channels.
	taskFilters, taskChannels int

	output                  *gemm.Output
	xAt, dyAt, productsAt   int
	scratch                 block.Layout
	rowBytes, finishFilters int
}

const (
	// bandFilters × widestBlock channels of products are transformed back at once.
	bandFilters = 24
	// mostSlices is enough to keep a large processor busy, and slicesBytes bounds their sums.
	mostSlices, slicesBytes = 16, 5 << 20
)

func weightsChoice(p *problem) backend.Choice {
	g := &gradient{problem: *p, rowBytes: p.padded(p.channels) * size}
	g.cover(p.Y.Dims[0], p.Y.Dims[2], p.Y.Dims[3])
	g.x = g.newReader(&p.X, p.channels, p.Input, [2]int{-p.Pad[0], -p.Pad[1]}, p.Advance)
	g.dy = g.newReader(&p.Y, p.filters, p.OutputGradient, [2]int{}, p.Outputs)
	const tiles = 64
	slices := max(min(mostSlices, slicesBytes/g.sliceBytes(), block.Count(g.tiles, tiles)), 1)
	g.sliceTiles = block.Count(g.tiles, 1<<(bits.Len(uint(slices))-1))
	g.blockTiles = block.Even(g.sliceTiles, tiles, 1)
	choice := g.choice("", g.schedule(gemm.NominalThreads))
	if choice.Build = g.build; !g.lone() {
		choice.Workspace = g.slices() * g.sliceBytes()
	}
	return choice
}

func (g *gradient) lone() bool      { return g.blockTiles == g.tiles }
func (g *gradient) slices() int     { return block.Count(g.tiles, g.sliceTiles) }
func (g *gradient) sliceBytes() int { return g.W.Dims[0] * g.Conv.Taps() * g.rowBytes }

func (g *gradient) tasks(filters, channels int) int {
	return g.Groups * g.slices() * block.Count(g.filters, filters) * block.Count(g.channels, channels)
}

// schedule sets the size of a task, which changes no result, and estimates the cycles that a launch takes.
func (g *gradient) schedule(threads int) float64 {
	best := math.Inf(1)
	for down := 1; down <= mostChannels/widestBlock; down *= 2 {
		for across := 1; across <= mostChannels/widestBlock; across *= 2 {
			filters := min(block.RoundUp(block.Count(g.filters, down), g.k.Lanes), g.filters)
			channels := min(block.RoundUp(block.Count(g.channels, across), widestBlock), g.channels)
			held := g.points * g.blockTiles * (g.padded(filters) + widestBlock) * size
			cycles := gemm.Makespan(g.taskCycles(filters, channels, held), g.tasks(filters, channels), threads)
			if held <= maxInputBytes && cycles < best {
				best, g.taskFilters, g.taskChannels = cycles, filters, channels
			}
		}
	}
	if !g.lone() {
		bytes := g.slices() * g.sliceBytes()
		best += gemm.Makespan(gemm.FetchCycles(bytes+g.sliceBytes(), bytes)/float64(threads), threads, threads)
	}
	return best
}

func (g *gradient) taskCycles(filters, channels, held int) float64 {
	tiles, sums := g.blockTiles, filters*channels*g.Conv.Taps()*size
	cycles := float64(g.points)*gemm.TileCycles(g.k, filters, channels, tiles) +
		float64(tiles)*(g.transformCycles(g.Input, channels)+g.transformCycles(g.OutputGradient, filters)) +
		float64(filters)*g.transformCycles(g.FilterGradient, channels) +
		gemm.FetchCycles(tiles*(g.Advance*g.Advance*channels+g.Outputs*g.Outputs*filters)*size, g.X.Bytes()+g.Y.Bytes()) +
		gemm.FetchCycles(2*held, held) + gemm.FetchCycles(sums, g.slices()*g.sliceBytes())
	return cycles * float64(block.Count(g.sliceTiles, tiles))
}

func (g *gradient) build() (backend.Kernel, error) {
	own := *g
	g = &own
	g.schedule(g.pool.Threads())
	g.output = gemm.NewOutput(g.k, g.Conv, ir.F32, []int{0, 2, 3}, []int{1})
	g.scratch = commonBytes
	g.xAt = g.scratch.Take(g.points * g.pointsOfX(nil).point)
	g.dyAt = g.scratch.Take(g.points * g.pointsOfDy(nil).point)
	g.productsAt = g.scratch.Take(g.points * g.products(nil).point)
	g.finishFilters = block.Count(g.W.Dims[0], 4*g.pool.Threads())
	tasks, finishes := g.tasks(g.taskFilters, g.taskChannels), block.Count(g.W.Dims[0], g.finishFilters)
	sum, finish := workers.Task(g.sumPart), workers.Task(g.finishPart)
	return backend.Kernel{Launch: func(f *backend.Frame) error {
		if g.pool.Run(f, tasks, sum); !g.lone() {
			g.pool.Run(f, finishes, finish)
		}
		return nil
	}}, nil
}

// pointsOfX holds one block of channels.
func (g *gradient) pointsOfX(at unsafe.Pointer) points {
	tile := min(g.padded(g.taskChannels), widestBlock) * size
	return points{at, block.OddLines(g.blockTiles * tile), tile}
}

func (g *gradient) pointsOfDy(at unsafe.Pointer) points {
	tile := block.OddLines(g.taskFilters * size)
	return points{at, block.OddLines(g.blockTiles * tile), tile}
}

func (g *gradient) products(at unsafe.Pointer) points {
	return points{at, block.OddLines(bandFilters * widestBlock * size), widestBlock * size}
}

func (g *gradient) sumPart(f *backend.Frame, worker *workers.Worker, i int) {
	channels, i := block.Pick(i, g.channels, g.taskChannels)
	filters, i := block.Pick(i, g.filters, g.taskFilters)
	slice, group := block.Pick(i, g.tiles, g.sliceTiles)
	t := newThread(f, worker.Scratch(int(g.scratch)))
	filters = filters.Shifted(group * g.filters)
	for tile := slice.From; tile < slice.To; tile += g.blockTiles {
		tiles := block.UpTo(tile, g.blockTiles, slice.To)
		g.dy.read(&t, g.pointsOfDy(t.at(g.dyAt)), tiles, filters)
		for channel := channels.From; channel < channels.To; channel += widestBlock {
			some, x := block.UpTo(channel, widestBlock, channels.To), g.pointsOfX(t.at(g.xAt))
			g.x.read(&t, x, tiles, some.Shifted(group*g.channels))
			for filter := filters.From; filter < filters.To; filter += bandFilters {
				band := block.UpTo(filter, bandFilters, filters.To)
				g.multiply(&t, x, band.Shifted(-filters.From), some.Len(), tiles.Len())
				g.transformBack(&t, band, some, slice.From/g.sliceTiles, tile > slice.From)
			}
		}
	}
}

func (g *gradient) multiply(t *thread, x points, filters block.Range, channels, tiles int) {
	k, dy, products := g.k, g.pointsOfDy(t.at(g.dyAt)), g.products(t.at(g.productsAt))
	tile := ukernel.Tile{Depth: tiles, AColumn: dy.tile}
	for point := range g.points {
		tile.A = ukernel.Downwards(unsafe.Add(dy.at, point*dy.point+filters.From*size), size)
		for channel := 0; channel < channels; channel += k.Panel {
			tile.Columns = min(k.Panel, g.padded(channels-channel))
			tile.B = ukernel.Matrix{At: unsafe.Add(x.at, point*x.point+channel*size), Row: x.tile}
			tile.C = ukernel.Downwards(unsafe.Add(products.at, point*products.point+channel*size), products.tile)
			k.Down(&tile, filters.Len())
		}
	}
}

// sumsAt is where a slice's sums for a filter start.
func (g *gradient) sumsAt(f *backend.Frame, slice, filter, channel int) unsafe.Pointer {
	return unsafe.Add(f.Workspace, slice*g.sliceBytes()+filter*g.Conv.Taps()*g.rowBytes+channel*size)
}

// transformBack turns a band's products into taps, and stores them or adds them to the slice's.
func (g *gradient) transformBack(t *thread, filters, channels block.Range, slice int, add bool) {
	const tapBytes = widestBlock * size
	side, taps := g.Winograd.Taps, g.Conv.Taps()
	for filter := filters.From; filter < filters.To; filter += stageBytes / 4 / (taps * tapBytes) {
		some := block.UpTo(filter, stageBytes/4/(taps*tapBytes), filters.To)
		to, tap := t.stage, tapBytes
		if !g.lone() && !add {
			to, tap = g.sumsAt(t.f, slice, filter, channels.From), g.rowBytes
		}
		grid := ukernel.Grid{
			Dst:   ukernel.Squares{At: to, Row: side * tap, Column: tap, Next: taps * tap},
			Src:   g.products(t.at(g.productsAt)).squares(g.Points, filter-filters.From, 0),
			Count: some.Len(), Vectors: block.Count(channels.Len(), g.k.Lanes), Temp: t.temp,
		}
		if g.Flip {
			grid.Dst.At, grid.Dst.Row, grid.Dst.Column = unsafe.Add(to, (taps-1)*tap), -side*tap, -tap
		}
		g.k.Transform(g.FilterGradient, &grid)
		if rows := block.Span(filter*taps, some.Len()*taps); g.lone() {
			g.output.Store(t.f, rows, channels, to, tap, t.temp)
		} else if add {
			g.k.Accumulate(&ukernel.Block{
				Dst: g.sumsAt(t.f, slice, filter, channels.From), DstRow: g.rowBytes, Src: to, SrcRow: tap, Rows: rows.Len(), Columns: channels.Len(),
			})
		}
	}
}

// finishPart adds up the slices in order, and stores the result.
func (g *gradient) finishPart(f *backend.Frame, worker *workers.Worker, i int) {
	filters, _ := block.Pick(i, g.W.Dims[0], g.finishFilters)
	t, taps := newThread(f, worker.Scratch(commonBytes)), g.Conv.Taps()
	for filter := filters.From; filter < filters.To; filter++ {
		sums := g.sumsAt(f, 0, filter, 0)
		for slice := 1; slice < g.slices(); slice++ {
			g.k.Accumulate(&ukernel.Block{Dst: sums, Src: g.sumsAt(f, slice, filter, 0), Rows: 1, Columns: taps * g.rowBytes / size})
		}
		g.output.Store(f, block.Span(filter*taps, taps), block.Span(0, g.channels), sums, g.rowBytes, t.temp)
	}
}
