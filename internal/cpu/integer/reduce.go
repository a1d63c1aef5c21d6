package integer

import (
	"math"
	"math/bits"
	"slices"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/lines"
	"github.com/tenslet/tenslet/internal/cpu/vec"
	"github.com/tenslet/tenslet/internal/cpu/workers"
	"github.com/tenslet/tenslet/internal/ir"
)

// partial is the state of a reduction, which merges in any order with one result:
//
//	sum        the low and high halves of 128 bits
//	product    the magnitude, saturated, and 1 if negative; with Wrap, the low bits
//	min, max   the greatest value xor reduction.flip, and its first position
type partial struct{ value, extra uint64 }

// partials is some states, side by side for the vector kernels.
type partials struct{ values, extras []uint64 }

func (p partials) at(i int) partial     { return partial{p.values[i], p.extras[i]} }
func (p partials) set(i int, s partial) { p.values[i], p.extras[i] = s.value, s.extra }

// reduction gives each task a block of outputs and one split of the terms.
// With several splits, a second pass merges their states from the workspace.
type reduction struct {
	*ir.IntReduce
	in, out, indices *operand
	kernel           kernel
	// columnReduce says that a tile holds one term of each of many outputs.
	columnReduce   bool
	blocks, splits vec.Split
	compute        ir.DType
	// signBit is 0 for U64. flip turns the order of Min or Max into the unsigned maximum.
	signBit, flip uint64
	// lines, if not nil, reduces the input where it lies.
	lines *lines.Kernel
}

// enoughTasks keeps any likely number of threads busy.
const enoughTasks = 128

// A row of under shortRow terms is reduced as a column. A longer one is dealt out to lanes, which are then merged.
const shortRow, lanes = 24, 64

func proposeReduce(pool *workers.Pool, op *ir.IntReduce) []backend.Choice {
	r := newReduction(op)
	choice := backend.Choice{Seconds: vec.Seconds(op)}
	loops := []workers.Loop{workers.For(r.blocks.Count()*r.splits.Count(), r.reduceSplit)}
	if r.splits.Count() > 1 {
		choice.Workspace = r.splits.Count() * r.blocks.Total * int(unsafe.Sizeof(partial{}))
		loops = append(loops, workers.For(r.blocks.Count(), r.mergeSplits))
	}
	choice.Build = func() (backend.Kernel, error) { return pool.Kernel(loops...), nil }
	return []backend.Choice{choice}
}

func newReduction(op *ir.IntReduce) *reduction {
	r := &reduction{IntReduce: op, compute: op.Compute()}
	if r.compute == ir.I64 {
		r.signBit = 1 << 63
	}
	if r.flip = r.signBit; r.By == ir.Min {
		r.flip = ^r.flip
	}
	switch r.By {
	case ir.Sum:
		r.kernel = kernelOf(sumKernel, ir.U64)
		r.kernel.mask = -(r.signBit >> 63)
	case ir.Min, ir.Max:
		r.kernel = kernelOf(argMaxKernel, ir.U64)
		r.kernel.invert = r.flip
	default:
	}
	var kept, reduced []int
	adjacent := 1 // outputs, inside the innermost reduced axis
	for _, axis := range r.In.Order() {
		if r.Out.Dims[axis] != 1 {
			kept, adjacent = append(kept, axis), adjacent*r.In.Dims[axis]
		} else if r.In.Dims[axis] != 1 {
			reduced, adjacent = append(reduced, axis), 1
		}
	}
	if r.Indices.Present() { // positions count in row-major order
		slices.Sort(reduced)
		r.indices = newOperand(r.Indices, kept, true)
	}
	outputs, terms, order := r.Out.Count(), max(r.Terms(), 1), slices.Concat(kept, reduced)
	r.blocks = vec.SplitEvenly(outputs, min(vec.TaskElements/terms, tile), 1)
	if r.columnReduce = outputs >= 16 && (adjacent >= 16 || terms < shortRow || adjacent > 1 && terms < 4*lanes); r.columnReduce {
		order, r.blocks = slices.Concat(reduced, kept), vec.SplitEvenly(outputs, tile, 4)
	}
	if !r.Indices.Present() && terms <= math.MaxInt32 { // so that a sum of int32s fits 64 bits
		r.lines = lines.Reducing(r.By, &r.In, kept, reduced)
	}
	if r.lines != nil {
		r.blocks = r.lines.Blocks(outputs, terms, tile)
	}
	r.out, r.in = newOperand(r.Out, kept, true), newOperand(r.In, order, false)
	r.splits = vec.SplitEvenly(terms, max(vec.TaskElements/r.blocks.Size, terms/max(enoughTasks/r.blocks.Count(), 1)+1), 1)
	return r
}

func (r *reduction) inWorkspace(f *backend.Frame, block, split int) partials {
	first, count := r.blocks.Chunk(block)
	all := unsafe.Slice((*uint64)(f.Workspace), 2*r.splits.Count()*r.blocks.Total)[2*(split*r.blocks.Total+first):]
	return partials{all[:count], all[count : 2*count]}
}

// reductionTiles is a task's scratch memory.
type reductionTiles struct {
	terms, temp, values, extras [tile]uint64
	laneValues, laneExtras      [lanes]uint64
}

// clear sets states to the identity, for terms from a position on.
func (r *reduction) clear(states partials, position int) {
	vec.Fill(states.values, bit(r.By == ir.Product))
	vec.Fill(states.extras, bit(r.By >= ir.Min)*uint64(position))
}

func (r *reduction) reduceSplit(f *backend.Frame, w *workers.Worker, task int) {
	block, split := task%r.blocks.Count(), task/r.blocks.Count()
	first, count := r.blocks.Chunk(block)
	t := &vec.Scratch[reductionTiles](w, 1)[0]
	states := partials{t.values[:count], t.extras[:count]}
	if r.splits.Count() > 1 {
		states = r.inWorkspace(f, block, split)
	}
	from, length := r.splits.Chunk(split)
	if r.lines != nil && r.reduceLines(f, t, states, lines.Span{Line: first, Lines: count, Term: from, Terms: length}) {
		return
	}
	r.clear(states, from)
	terms := r.Terms()
	end := min(from+length, terms)
	for k := from; k < end && r.columnReduce; k++ {
		r.accumulateEach(states, r.in.load(f, k*r.blocks.Total+first, t.terms[:count], t.temp[:]), uint64(k))
	}
	for i := 0; i < count && !r.columnReduce; i++ {
		states.set(i, r.reduceRow(f, t, states.at(i), (first+i)*terms, from, end))
	}
	if r.splits.Count() == 1 {
		r.store(f, first, states, t)
	}
}

// reduceLines is reduceSplit in 64 bits. It reports false if a sum may need more.
func (r *reduction) reduceLines(f *backend.Frame, t *reductionTiles, states partials, s lines.Span) bool {
	results, final := states.values, r.splits.Count() == 1
	if final && r.Out.Type.Size() == 8 {
		results = unsafe.Slice((*uint64)(r.out.place(f, s.Line, results)), s.Lines)
	}
	if large := r.lines.Reduce(start(results), f.Pointer(&r.In), s); large && !r.Wrap {
		return false
	}
	if final {
		r.storeResults(f, s.Line, results, t)
		return true
	}
	for i, x := range results {
		if states.set(i, partial{}.plus(x, r.signBit)); r.By != ir.Sum {
			states.set(i, partial{value: x ^ r.flip})
		}
	}
	return true
}

// reduceRow adds to a state some terms of the row that starts at an element.
func (r *reduction) reduceRow(f *backend.Frame, t *reductionTiles, s partial, row, from, end int) partial {
	states, dealt := partials{t.laneValues[:], t.laneExtras[:]}, r.kernel.loop != nil && end-from >= 8*lanes
	if dealt {
		r.clear(states, from)
	}
	for k := from; k < end; k += tile {
		terms := r.in.load(f, row+k, t.terms[:min(tile, end-k)], t.temp[:])
		if !dealt {
			s = r.accumulateAll(s, terms, uint64(k))
		}
		for i := 0; dealt && i < len(terms); i += lanes {
			r.accumulateEach(states, terms[i:min(i+lanes, len(terms))], uint64(k+i))
		}
	}
	for lane := 0; dealt && lane < lanes; lane++ {
		s = r.merged(s, partial{states.values[lane], states.extras[lane] + bit(r.By >= ir.Min)*uint64(lane)})
	}
	return s
}

func (s partial) plus(x, signBit uint64) partial {
	low, carry := bits.Add64(s.value, x, 0)
	high, _ := bits.Add64(s.extra, uint64(int64(x&signBit)>>63), carry)
	return partial{low, high}
}

func (r *reduction) times(s partial, x uint64) partial {
	if r.Wrap {
		return partial{value: s.value * x}
	}
	sign := uint64(int64(x&r.signBit) >> 63)
	return partial{mulSaturating(s.value, x^sign-sign), s.extra ^ sign&1}
}

// accumulateAll adds to one state the terms from a position on.
func (r *reduction) accumulateAll(s partial, terms []uint64, position uint64) partial {
	switch signBit, flip := r.signBit, r.flip; r.By {
	case ir.Sum:
		for _, x := range terms {
			s = s.plus(x, signBit)
		}
	case ir.Product:
		for _, x := range terms {
			s = r.times(s, x)
		}
	default:
		for i, x := range terms {
			if x ^= flip; x > s.value {
				s = partial{x, position + uint64(i)}
			}
		}
	}
	return s
}

// accumulateEach adds to each state its term at one position.
func (r *reduction) accumulateEach(states partials, terms []uint64, position uint64) {
	k := r.kernel
	if r.By >= ir.Min {
		k.mask = position
	}
	for i := k.run(start(states.values), start(states.values), start(terms), start(states.extras), len(terms)); i < len(terms); i++ {
		states.set(i, r.accumulateAll(states.at(i), terms[i:i+1], position))
	}
}

func (r *reduction) merged(s, other partial) partial {
	switch {
	case r.By == ir.Sum:
		return partial{s.value, s.extra + other.extra}.plus(other.value, 0)
	case r.By == ir.Product && r.Wrap:
		return partial{value: s.value * other.value}
	case r.By == ir.Product:
		return partial{mulSaturating(s.value, other.value), s.extra ^ other.extra}
	case other.value > s.value || other.value == s.value && other.extra < s.extra:
		return other
	}
	return s
}

func (r *reduction) mergeSplits(f *backend.Frame, w *workers.Worker, block int) {
	states := r.inWorkspace(f, block, 0)
	for split := 1; split < r.splits.Count(); split++ {
		later := r.inWorkspace(f, block, split)
		for i := range states.values {
			states.set(i, r.merged(states.at(i), later.at(i)))
		}
	}
	r.store(f, block*r.blocks.Size, states, &vec.Scratch[reductionTiles](w, 1)[0])
}

// finish turns states' values into results of the compute type.
func (r *reduction) finish(states partials) {
	values, extras, signBit, flip := states.values, states.extras[:len(states.values)], r.signBit, r.flip
	switch {
	case r.By >= ir.Min:
		for i := range values {
			values[i] ^= flip
		}
	case r.Wrap:
	case r.By == ir.Sum:
		for i, low := range values {
			if high := extras[i]; high != uint64(int64(low&signBit)>>63) {
				values[i] = r.withSign(math.MaxUint64, high&signBit != 0)
			}
		}
	default:
		for i, magnitude := range values {
			values[i] = r.withSign(magnitude, extras[i] != 0)
		}
	}
}

func (r *reduction) withSign(magnitude uint64, negative bool) uint64 {
	if r.compute == ir.U64 {
		return magnitude
	}
	return uint64(withSign[int64](magnitude, negative))
}

func (r *reduction) store(f *backend.Frame, first int, states partials, t *reductionTiles) {
	r.finish(states)
	if r.storeResults(f, first, states.values, t); r.Indices.Present() {
		r.indices.store(f, first, len(states.extras), start(states.extras), 8, t.temp[:])
	}
}

func (r *reduction) storeResults(f *backend.Frame, first int, results []uint64, t *reductionTiles) {
	if !r.Wrap {
		saturate(results, r.compute, r.Out.Type)
	}
	r.out.store(f, first, len(results), start(results), 8, t.temp[:])
}
