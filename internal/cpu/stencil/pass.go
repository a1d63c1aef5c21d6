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

// Pass computes Y from X, or with Backward the gradient in X from that in Y. Each output gathers its inputs.
type Pass struct {
	Shape
	Op       Op
	Backward bool
	// Weights, for Conv, is [1, C, Size…]. It is packed into WeightBytes of
	// the workspace, or of prepared memory if it is constant.
	Weights *ir.Tensor
	// Indices, for ArgMax and MaxBackward, is shaped as Y. It counts in the window, or with ImageIndices in the image.
	Indices      *ir.Tensor
	ImageIndices bool
	// ExcludePadding makes ScaledSum divide by a window's taps inside the image, not by all.
	ExcludePadding bool
	Epilogue       ir.Formula
	// Stream writes the output with non-temporal stores.
	Stream bool
}

// WeightBytes is the size of the packed weights.
func (g *Pass) WeightBytes(compute ir.DType) int {
	return g.Taps() * weightPitch(g.X) * compute.Size()
}

func weightPitch(image *ir.Tensor) int { return vec.Padded(image.Dims[1]) }

// tiledPass runs a Pass with channels along the lanes, one cache tile at a time.
type tiledPass[T vec.Float] struct {
	Pass
	*tiling
	maxGroups                          int
	prefetches, prefetchesSequentially bool
	set                                isa.Set
	in, out, indices                   *staging[T]
	tapIndices                         []T
	// windows, if not nil, is the forward tiling of a backward average whose windows have unequal divisors.
	windows *tiling
	rescale *vec.Kernel
	tasks   vec.Split
	// ownWeights, if not nil, packs the weights of a block of channels into a task's scratch memory.
	ownWeights *vec.LoopNest
}

// Build compiles the kernel, which computes in F32 or F64.
func (g Pass) Build(pool *workers.Pool, compute ir.DType) backend.Kernel {
	if compute == ir.F64 {
		return buildPass[float64](pool, g)
	}
	return buildPass[float32](pool, g)
}

func buildPass[T vec.Float](pool *workers.Pool, problem Pass) backend.Kernel {
	if problem.SuitsPlanar(vec.TypeOf[T]()) {
		return buildPlanar[T](pool, problem)
	}
	g := &tiledPass[T]{Pass: problem, tiling: newTiling[T](&problem.Shape, problem.Backward), set: isa.Active()}
	if g.Op == Conv {
		mergeRowSegments[T](g.tiling, &g.Shape)
		g.axes[1].splitPhases()
		g.axes[2].splitPhases()
	}
	g.maxGroups = g.axes[0].maxTaps()*max(g.axes[1].maxTaps(), g.axes[2].maxTaps()) + 1
	g.makeStaging()
	// At stride 1 a convolution gains from prefetching even out of L3.
	bytes, slides := g.in.tensor.Bytes(), g.Op == Conv && g.Stride[2] == 1
	if g.Op == Conv && g.Backward { // dx pushes dy out of the cache
		bytes = max(bytes, g.X.Bytes())
	}
	g.prefetches = g.in.direct && (bytes >= minPrefetched || slides && bytes >= 3*isa.Processor().L2)
	g.prefetchesSequentially = g.prefetches && g.Op != Conv && g.hasWholeRows(g.in.tensor) && g.Size[0] == 1 && g.Stride[1] <= g.Size[1] && g.Taps() <= 25 && !g.Backward
	tileElements := max(g.maxOutputs(), g.maxInputs) * g.pitch
	g.tasks = vec.SplitEvenly(g.batch*g.channels.Count()*g.perImage(), min(vec.TaskElements/tileElements, 8), 1)
	// Weights that one core packs reach the others slowly, so tasks that are few or long pack their own.
	const minOutputs, maxOwnElements = 32, 32 << 10
	amortised := g.tasks.Size*g.maxOutputs() >= minOutputs || g.tasks.Count() <= 2*pool.Threads()
	if g.Op == Conv && !g.Weights.Constant && amortised && g.Taps()*g.pitch <= maxOwnElements {
		g.ownWeights = g.packer(vec.TypeOf[T](), false)
		return launchOnly(pool, g.tasks.Count(), g.task)
	}
	return problem.kernel(pool, vec.TypeOf[T](), false, g.tasks.Count(), g.task)
}

// packer copies the weights as [channels][taps] for planes, and otherwise as [taps][channels].
func (g *Pass) packer(compute ir.DType, planar bool) *vec.LoopNest {
	layout := vec.Layout{Shape: g.Weights.Shape(), Rows: []int{2, 3, 4}, Columns: []int{1}}
	if planar {
		layout.Rows, layout.Columns = layout.Columns, layout.Rows
	}
	return vec.NewLoopNest(expr.Copy(), compute, layout, []vec.Operand{{Tensor: g.Weights}}, []vec.Operand{{Access: vec.Dense(compute)}})
}

// kernel runs the tasks, once any weights are packed.
func (g *Pass) kernel(pool *workers.Pool, compute ir.DType, planar bool, tasks int, task workers.Task) backend.Kernel {
	if g.Op != Conv {
		return launchOnly(pool, tasks, task)
	}
	launch := func(f *backend.Frame) { pool.Run(f, tasks, task) }
	block, pitch := vec.Block{Rows: g.Taps(), Columns: g.X.Dims[1]}, weightPitch(g.X)
	if planar {
		block.Rows, block.Columns, pitch = block.Columns, block.Rows, g.Taps()
	}
	nest := g.packer(compute, planar)
	pack := func(f *backend.Frame) {
		if pitch > block.Columns {
			clear(unsafe.Slice((*byte)(g.packedWeights(f)), g.WeightBytes(compute)))
		}
		nest.Run(f, block, nil, vec.Rows{At: g.packedWeights(f), Stride: pitch})
	}
	if g.Weights.Constant {
		return backend.Kernel{Prepare: inSequence(pack), Launch: inSequence(launch)}
	}
	return backend.Kernel{Launch: inSequence(pack, launch)}
}

func launchOnly(pool *workers.Pool, tasks int, task workers.Task) backend.Kernel {
	return backend.Kernel{Launch: inSequence(func(f *backend.Frame) { pool.Run(f, tasks, task) })}
}

func inSequence(steps ...func(*backend.Frame)) func(*backend.Frame) error {
	return func(f *backend.Frame) error {
		for _, step := range steps {
			step(f)
		}
		return nil
	}
}

func (g *tiledPass[T]) makeStaging() {
	in, out := g.inputAndOutput()
	g.in, g.out = newStaging[T](in, g.inputPitch(in), nil, vec.Access{}), newStaging[T](out, g.pitch, &g.Epilogue, vec.Access{Stream: g.Stream})
	g.in.direct, g.out.direct = usableInPlace[T](in), usableInPlace[T](out) && g.Epilogue.Program.Empty()
	switch g.Op {
	case MaxBackward:
		g.in.direct, g.indices = false, newStaging[T](g.Indices, g.in.pitch, nil, vec.Access{})
	case ArgMax, ArgMaxSkipNaN:
		// The indices must have the output's strides.
		g.out.direct = g.out.direct && g.hasWholeRows(out) && g.pitch == g.channels.Total
		g.indices = newStaging[T](g.Indices, g.pitch, &ir.Formula{}, vec.Access{InRange: g.position(g.X.Dims[2], 0, 0) < 1<<31})
	case ScaledSum:
		if windows := newTiling[T](&g.Shape, false); g.Backward && g.ExcludePadding && windows.clipsAny(g.Size) {
			var b expr.Builder
			dense := []vec.Access{vec.Dense(vec.TypeOf[T]())}
			g.in.direct, g.windows = false, windows
			g.rescale = vec.Compile(b.Program(b.Input(0).Mul(b.Scalar(0))), vec.TypeOf[T](), dense, dense)
		}
	}
	if g.indices != nil {
		g.tapIndices = makeTapIndices[T](&g.Pass)
	}
	if _, last := g.channels.Chunk(g.channels.Count() - 1); last*vec.TypeOf[T]().Size() < MinBytes() {
		g.in.direct, g.out.direct = false, false
	}
}

// hasWholeRows reports whether a tile of the tensor is contiguous.
func (t *tiling) hasWholeRows(tensor *ir.Tensor) bool {
	return tensor.IsChannelsLast() && t.channels.Count() == 1 && t.space[2].Count() == 1
}

func (t *tiling) clipsAny(size ir.Spatial) bool {
	for i, a := range t.axes {
		if len(a.segments) > 1 || a.segments[0].taps < size[i] {
			return true
		}
	}
	return false
}

// makeTapIndices returns each tap's part of an argmax index.
func makeTapIndices[T vec.Float](g *Pass) []T {
	tapIndices := make([]T, g.Taps())
	for tap := range tapIndices {
		switch d, h, w := tap/g.Size[2]/g.Size[1], tap/g.Size[2]%g.Size[1], tap%g.Size[2]; {
		case !g.ImageIndices:
			tapIndices[tap] = T(tap)
		case !g.Backward:
			tapIndices[tap] = T(g.position(d, h, w))
		}
	}
	return tapIndices
}

func (g *Pass) position(d, h, w int) int { return (d*g.X.Dims[3]+h)*g.X.Dims[4] + w }

func (g *Pass) packedWeights(f *backend.Frame) unsafe.Pointer {
	if g.Weights.Constant {
		return f.Prepared
	}
	return f.Workspace
}

// scratch is a task's memory.
type scratch[T vec.Float] struct {
	groups                          []tapGroup
	in, out, indices, weights, temp []T
}

func takeGroups[T vec.Float](from *[]T, count int) []tapGroup {
	return unsafe.Slice((*tapGroup)(unsafe.Pointer(unsafe.SliceData(vec.Take(from, groupElements*count)))), count)
}

// groupElements of any compute type hold a tapGroup.
const groupElements = int(unsafe.Sizeof(tapGroup{})) / 4

func (g *tiledPass[T]) scratch(w *workers.Worker) (s scratch[T]) {
	indexed := g.maxOutputs()
	if g.Backward {
		indexed = g.maxInputs
	}
	groups, weights := g.maxGroups, 0
	if g.ownWeights != nil {
		weights = vec.Padded(g.Taps() * g.pitch)
	}
	in, inTemp := g.in.scratchSize(g.maxInputs)
	out, outTemp := g.out.scratchSize(g.maxOutputs())
	indices, indicesTemp := g.indices.scratchSize(indexed)
	all := vec.Scratch[T](w, weights+vec.Padded(groups*groupElements)+vec.Padded(in)+vec.Padded(out)+vec.Padded(indices)+max(inTemp, outTemp, indicesTemp))
	s.groups, s.in, s.out, s.indices = takeGroups(&all, groups), vec.Take(&all, in), vec.Take(&all, out), vec.Take(&all, indices)
	s.weights = vec.Take(&all, weights)
	s.temp = all
	return s
}

func (g *tiledPass[T]) task(f *backend.Frame, w *workers.Worker, task int) {
	s := g.scratch(w)
	first, count := g.tasks.Chunk(task)
	for i := first; i < first+count; i++ {
		plane := i / g.perImage()
		outputs, inputs := g.tiles(plane/g.channels.Count(), plane%g.channels.Count(), i%g.perImage())
		if g.ownWeights != nil && (i == first || i%g.perImage() == 0 && g.channels.Count() > 1) {
			if outputs.channels.count*vec.TypeOf[T]().Size() < MinBytes() {
				clear(s.weights)
			}
			g.ownWeights.Run(f, vec.Block{Column: outputs.channels.start, Rows: g.Taps(), Columns: outputs.channels.count}, nil, vec.RowsOf(s.weights, g.pitch))
		}
		g.computeTile(f, &s, &outputs, &inputs)
	}
	if g.Stream {
		vec.Fence()
	}
}

func (g *tiledPass[T]) computeTile(f *backend.Frame, s *scratch[T], outputs, inputs *tile) {
	size := vec.TypeOf[T]().Size()
	in, out := g.in.view(f, inputs, s.in), g.out.view(f, outputs, s.out)
	g.in.move(f, inputs, s.in, s.temp)
	c := kernelArgs{groups: &s.groups[0], bytes: outputs.channels.count * size, w: unsafe.Pointer(unsafe.SliceData(g.tapIndices))}
	weightStep := size
	switch {
	case g.ownWeights != nil:
		c.w, weightStep = unsafe.Pointer(&s.weights[0]), g.pitch*size
	case g.Op == Conv:
		c.w, weightStep = unsafe.Add(g.packedWeights(f), outputs.channels.start*size), weightPitch(g.X)*size
	case g.Op == MaxBackward:
		g.indices.move(f, inputs, s.indices, s.temp)
		c.indices = distance(s.in, s.indices)
	case g.indices != nil:
		first := out.pixel(outputs.space[0].start, outputs.space[1].start, outputs.space[2].start)
		c.indices = int(uintptr(unsafe.Pointer(&s.indices[0])) - uintptr(first))
	case g.windows != nil:
		g.rescaleClipped(&in, inputs)
	}
	c.bytes = max(c.bytes, MinBytes())
	for p := range g.regions(outputs) {
		g.computeRegion(&c, &p, &in, &out, s.groups, weightStep)
	}
	if g.out.move(f, outputs, s.out, s.temp); g.indices != nil && !g.Backward {
		g.indices.move(f, outputs, s.indices, s.temp)
	}
}

// Prefetches that outrun memory are dropped, so kernels prefetch only a little ahead of the loads that throttle them.
const prefetchBytes = 4 << 10

// minPrefetched is the size in bytes from which a tensor is unlikely to be in a cache.
const minPrefetched = 8 << 20

func distance[T any](from, to []T) int {
	return int(uintptr(unsafe.Pointer(unsafe.SliceData(to))) - uintptr(unsafe.Pointer(unsafe.SliceData(from))))
}

// rescaleClipped scales the gradients of the windows that padding clips, so that all can be divided by the full size.
func (g *tiledPass[T]) rescaleClipped(in *view, inputs *tile) {
	slice := *inputs
	for d := range inputs.space[0].count {
		slice.space[0] = interval{inputs.space[0].start + d, 1}
		for p := range g.windows.regions(&slice) {
			if p.taps() < g.Taps() {
				rows := vec.Rows{At: in.pixel(p[0].out, p[1].out, p[2].out), Stride: in.steps[1] / vec.TypeOf[T]().Size()}
				g.rescale.Run(p[1].count, p[2].count*g.in.pitch, []float64{float64(g.Taps()) / float64(p.taps())}, rows, rows)
			}
		}
	}
}

func (g *tiledPass[T]) computeRegion(c *kernelArgs, p *region, in, out *view, groups []tapGroup, weightStep int) {
	// Kernels take several pixels of a row at once, so a narrow region or a tall filter swaps H and W, unless argmax ties make the order matter.
	rowAxis, pixelAxis := 1, 2
	tall := g.Op == Conv && p[2].taps == 1 && p[1].taps >= 3 && p[1].count >= 4
	if g.indices == nil && !g.axes[2].checksBounds && (p[2].count < min(p[1].count, 4) || tall) {
		rowAxis, pixelAxis = pixelAxis, rowAxis
	}
	d, h, w, rows, pixels := &g.axes[0], &g.axes[rowAxis], &g.axes[pixelAxis], &p[rowAxis], &p[pixelAxis]
	tapSteps := [...]int{g.Size[1] * g.Size[2] * weightStep, g.Size[2] * weightStep, weightStep}
	c.y, c.rows, c.pixels = out.pixel(p[0].out, p[1].out, p[2].out), rows.count, pixels.count
	c.yRow, c.yPixel = h.outStep*out.steps[rowAxis], w.outStep*out.steps[pixelAxis]
	before := max(-p[2].in, 0) // columns of padding that the kernel will skip
	if c.x, c.groupCount, c.taps, c.origin, c.width = c.y, 0, 0, 0, 0; p.taps() > 0 {
		if w.checksBounds {
			c.first, c.width = p[2].in, w.inputs
		}
		c.x, c.xRow, c.xPixel = in.pixel(p[0].in, p[1].in, p[2].in+before), h.inStep*in.steps[rowAxis], w.inStep*in.steps[pixelAxis]
		c.groupCount, c.taps, c.xTap, c.wTap = p[0].taps*rows.taps, pixels.taps, w.inPerTap*in.steps[pixelAxis], w.tapStep*tapSteps[pixelAxis]
		c.prefetchDistance = ceilDivide(prefetchBytes, max(c.xPixel, 1)) * c.xPixel
	}
	for i := 0; i < p[0].taps && c.groupCount > 0; i++ {
		for j := range rows.taps {
			r := &groups[i*rows.taps+j]
			*r = tapGroup{x: i*d.inPerTap*in.steps[0] + j*h.inPerTap*in.steps[rowAxis] - before*in.steps[2]}
			r.w = (p[0].tap+i*d.tapStep)*tapSteps[0] + (rows.tap+j*h.tapStep)*tapSteps[rowAxis] + pixels.tap*tapSteps[pixelAxis]
			if g.prefetches && !g.prefetchesSequentially && pixelAxis == 2 && i == p[0].taps-1 && j >= rows.taps-h.inStep {
				r.prefetchTaps = min(w.inStep, c.taps)
			}
		}
	}
	if c.prefetchAt, c.prefetchEnd, c.prefetchStep = 0, 0, 0; g.prefetchesSequentially && pixelAxis == 2 && c.groupCount > 0 && c.pixels > 1 {
		c.prefetchAt = uintptr(c.x) + uintptr((c.groupCount-1)*in.steps[1]+prefetchBytes)
		c.prefetchEnd, c.prefetchStep = c.prefetchAt, ceilDivide(32*c.xRow, c.pixels*c.bytes*p.taps())
	}
	switch {
	case g.Op == ScaledSum && g.ExcludePadding && !g.Backward:
		c.scale = vec.Bits(1 / T(p.taps()))
	case g.Op == ScaledSum:
		c.scale = vec.Bits(1 / T(g.Taps()))
	case g.ImageIndices:
		origin := g.position(p[0].in-p[0].tap, p[1].in-p[1].tap, p[2].in-p[2].tap)
		if g.Backward {
			origin = g.position(p[0].out, p[1].out, p[2].out)
		}
		c.origin, c.originRow, c.originPixel = vec.Bits(T(origin)), vec.Bits(T(g.position(0, g.Stride[1], 0))), vec.Bits(T(g.Stride[2]))
	}
	c.maxTile = g.maxTile(c.taps, w.inStep/max(w.inPerTap, 1), in.steps[pixelAxis])
	c.stream = g.Stream && g.out.direct && c.aligned()
	if g.prefetches {
		runKernel[T](g.set, g.Op, c)
	} else {
		runChannelBlocked[T](g.set, g.Op, c)
	}
}

// maxTile bounds the pixels of a register tile, or is 0. pixelBytes is the distance between inputs.
func (g *tiledPass[T]) maxTile(taps, stride, pixelBytes int) int {
	switch {
	case g.set != isa.AVX2:
	case stride > 1 && g.prefetches: // memory is the limit, and prefers nearly one stream
		return 2
	case stride > 1 && pixelBytes%4096 == 0: // more inputs than a set of L1 holds would evict one another
		return 3
	case taps <= 4: // a tile of over four pixels reads only half of each cache line
		return 4
	}
	return 0
}
