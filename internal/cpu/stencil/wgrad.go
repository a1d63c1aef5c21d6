package stencil

import (
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/isa"
	"github.com/tenslet/tenslet/internal/cpu/vec"
	"github.com/tenslet/tenslet/internal/cpu/workers"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
)

// WeightGradient is depthwise wgrad: Weights[c, tap] = Epilogue(Σ X·Y) over the batch and
// all pixels, with the same bits for any number of threads. Weights is [C, 1, Size…].
type WeightGradient struct {
	Shape
	Weights  *ir.Tensor
	Epilogue ir.Formula
}

// wgrad is split-K: each task sums some of the tiles for one block of channels, and a second pass
// reduces the partial sums. It runs the Conv kernel with the filter's taps as outputs, and dy as the filter.
type wgrad[T vec.Float] struct {
	WeightGradient
	*tiling
	set       isa.Set
	splits    vec.Split
	x, dy     *staging[T]
	reduction *vec.LoopNest
}

// Plan returns the bytes of workspace and the function that compiles the kernel, which computes in F32 or F64.
func (g WeightGradient) Plan(pool *workers.Pool, compute ir.DType) (workspace int, build func() backend.Kernel) {
	if compute == ir.F64 {
		return planGradient[float64](pool, g)
	}
	return planGradient[float32](pool, g)
}

func planGradient[T vec.Float](pool *workers.Pool, problem WeightGradient) (workspace int, build func() backend.Kernel) {
	const enoughTasks = 64
	g := wgrad[T]{WeightGradient: problem, tiling: newTiling[T](&problem.Shape, false)}
	tiles := g.batch * g.perImage()
	// Partial sums are cleared and read again, so a split has at least 128 pixels.
	g.splits = vec.SplitEvenly(tiles, max(ceilDivide(tiles*g.channels.Count(), enoughTasks), 128/g.maxOutputs()), 1)
	return g.channels.Count() * g.splits.Count() * g.splitElements() * vec.TypeOf[T]().Size(), func() backend.Kernel {
		g := g
		g.tiling = new(*g.tiling)
		g.compile()
		add, reduction := g.addSplit, g.reduceSplits
		return backend.Kernel{Launch: func(f *backend.Frame) error {
			pool.Run(f, g.channels.Count()*g.splits.Count(), add)
			pool.Run(f, g.channels.Count(), reduction)
			return nil
		}}
	}
}

func (g *wgrad[T]) splitElements() int { return g.Taps() * g.pitch }

func (g *wgrad[T]) compile() {
	compute, program := vec.TypeOf[T](), g.Epilogue.Program
	g.set, g.x, g.dy = isa.Active(), newStaging[T](g.X, g.inputPitch(g.X), nil, vec.Access{}), newStaging[T](g.Y, g.inputPitch(g.Y), nil, vec.Access{})
	if g.Stride[2] == 1 {
		mergeRowSegments[T](g.tiling, &g.Shape)
	}
	if _, last := g.channels.Chunk(g.channels.Count() - 1); last*compute.Size() >= MinBytes() {
		g.x.direct, g.dy.direct = usableInPlace[T](g.X), usableInPlace[T](g.Y)
	}
	if program.Empty() {
		program = expr.Copy()
	}
	layout := vec.Layout{Shape: g.Weights.Shape(), Rows: []int{2, 3, 4}, Columns: []int{0}}
	in := append([]vec.Operand{{Access: vec.Dense(compute)}}, vec.Operands(g.Epilogue.In)...)
	g.reduction = vec.NewLoopNest(program, compute, layout, in, []vec.Operand{{Tensor: g.Weights}})
}

// partialsOf returns the partial sums of a block of channels, as [splits][taps][pitch].
func (g *wgrad[T]) partialsOf(f *backend.Frame, channels int) []T {
	count := g.splits.Count() * g.splitElements()
	return unsafe.Slice((*T)(f.Workspace), g.channels.Count()*count)[channels*count:][:count]
}

func (g *wgrad[T]) addSplit(f *backend.Frame, w *workers.Worker, task int) {
	channels, split := task%g.channels.Count(), task/g.channels.Count()
	acc := g.partialsOf(f, channels)[split*g.splitElements():][:g.splitElements()]
	clear(acc)
	xSize, xTemp := g.x.scratchSize(g.maxInputs)
	dySize, dyTemp := g.dy.scratchSize(g.maxOutputs())
	temp := vec.Scratch[T](w, vec.Padded(groupElements*g.space[1].Size)+vec.Padded(xSize)+vec.Padded(dySize)+max(xTemp, dyTemp))
	groups, xScratch, dyScratch := takeGroups(&temp, g.space[1].Size), vec.Take(&temp, xSize), vec.Take(&temp, dySize)
	first, count := g.splits.Chunk(split)
	size := vec.TypeOf[T]().Size()
	for i := first; i < first+count; i++ {
		outputs, inputs := g.tiles(i/g.perImage(), channels, i%g.perImage())
		g.x.move(f, &inputs, xScratch, temp)
		g.dy.move(f, &outputs, dyScratch, temp)
		x, dy := g.x.view(f, &inputs, xScratch), g.dy.view(f, &outputs, dyScratch)
		whole, tail := g.vectorsOf(outputs.channels.count)
		for p := range g.regions(&outputs) {
			if p.taps() == 0 {
				continue
			}
			if g.addRegion(&p, &x, &dy, groups, acc, whole*size); tail > 0 {
				x, dy := x, dy
				x.origin, dy.origin = x.origin+tail*size, dy.origin+tail*size
				g.addRegion(&p, &x, &dy, groups, acc[whole:], MinBytes())
			}
		}
	}
}

// vectorsOf cuts a block of channels into whole vectors. Where those would read past a tensor's own channels, the
// last starts early, at tail, and its sums are kept after the others'.
func (g *wgrad[T]) vectorsOf(channels int) (whole, tail int) {
	lanes := MinBytes() / vec.TypeOf[T]().Size()
	if channels%lanes == 0 || !g.x.direct && !g.dy.direct {
		return ceilDivide(channels, lanes) * lanes, 0
	}
	return channels / lanes * lanes, channels - lanes
}

func (g *wgrad[T]) addRegion(p *region, x, dy *view, groups []tapGroup, acc []T, bytes int) {
	d, h, w, tapBytes := &g.axes[0], &g.axes[1], &g.axes[2], g.pitch*vec.TypeOf[T]().Size()
	before, width := max(-p[2].in, 0), 0
	if w.checksBounds {
		width = w.inputs
	}
	for i := range p[1].count {
		groups[i] = tapGroup{i*h.inStep*x.steps[1] - before*x.steps[2], i * dy.steps[1], 0}
	}
	for i := range p[0].taps {
		tap := ((p[0].tap+i*d.tapStep)*g.Size[1]+p[1].tap)*g.Size[2] + p[2].tap
		c := kernelArgs{
			x: x.pixel(p[0].in+i*d.inPerTap, p[1].in, p[2].in+before), w: dy.pixel(p[0].out, p[1].out, p[2].out), y: unsafe.Pointer(&acc[tap*g.pitch]),
			groups: &groups[0], groupCount: p[1].count, taps: p[2].count, xTap: w.inStep * x.steps[2], wTap: dy.steps[2],
			rows: p[1].taps, xRow: h.inPerTap * x.steps[1], yRow: h.tapStep * g.Size[2] * tapBytes,
			pixels: p[2].taps, xPixel: w.inPerTap * x.steps[2], yPixel: w.tapStep * tapBytes,
			bytes: bytes, accumulate: true, first: p[2].in, width: width,
		}
		if c.pixels == 1 && c.rows > 1 && width == 0 { // a tall filter's rows make the register tile
			c.rows, c.xRow, c.yRow, c.pixels, c.xPixel, c.yPixel = c.pixels, c.xPixel, c.yPixel, c.rows, c.xRow, c.yRow
		}
		runChannelBlocked[T](g.set, Conv, &c)
	}
}

func (g *wgrad[T]) reduceSplits(f *backend.Frame, _ *workers.Worker, channels int) {
	splits, elements := g.partialsOf(f, channels), g.splitElements()
	vec.ReduceColumns(ir.Sum, splits[:elements], splits[elements:], elements, g.splits.Count()-1)
	first, count := g.channels.Chunk(channels)
	if whole, tail := g.vectorsOf(count); tail > 0 {
		for tap := range g.Taps() {
			sums := splits[tap*g.pitch:][:g.pitch]
			copy(sums[whole:count], sums[2*whole-tail:])
		}
	}
	g.reduction.Run(f, vec.Block{Column: first, Rows: g.Taps(), Columns: count}, g.Epilogue.Scalars, vec.RowsOf(splits, g.pitch))
}
