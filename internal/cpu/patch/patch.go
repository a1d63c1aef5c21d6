// Package patch convolves directly, with the vector lanes along the filters.
// A band of an image is copied once, padded and in the tensor's own order, and
// tiles find their pixels and taps in it through tables. That beats unfolding
// where the copies would be short or little used: groups of about a vector of
// filters, and small or strided images whose channels are planes.
package patch

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/block"
	"github.com/tenslet/tenslet/internal/cpu/gemm"
	"github.com/tenslet/tenslet/internal/cpu/isa"
	"github.com/tenslet/tenslet/internal/cpu/taps"
	"github.com/tenslet/tenslet/internal/cpu/ukernel"
	"github.com/tenslet/tenslet/internal/cpu/workers"
	"github.com/tenslet/tenslet/internal/ir"
)

const (
	// size is the bytes in an element: all types are summed as float32.
	size = 4
	// widest is any set's panel. Groups of no more filters are taken several at a time.
	widest = 64
	// mostFilters are summed at once.
	mostFilters = 4 * widest
	// fewestFilters leave a vector half empty.
	fewestFilters = 8
	// mostTaps of a channel's filters fit the memory in which they are packed.
	mostTaps = stageBytes / (widest * size)
	// maxBytes bounds a patch, and what else a task holds.
	maxBytes = 2 << 20
)

// Solver returns the solver for all three passes.
func Solver(pool *workers.Pool) backend.Solver {
	return backend.SolverOf("cpu.patch", 1, func(c *ir.Conv) ([]backend.Choice, error) {
		if err := check(c); err != nil {
			return nil, err
		}
		var choices []backend.Choice
		var refusals error
		for pair, config := range []string{"", "pairs"} {
			choice, err := propose(pool, c.In3D(), 1+pair)
			if choice.Config, refusals = config, cmp.Or(refusals, err); err == nil {
				choices = append(choices, choice)
			}
		}
		if choices == nil {
			return nil, refusals
		}
		return choices, nil
	})
}

func propose(pool *workers.Pool, c *ir.Conv, together int) (backend.Choice, error) {
	p, err := newProblem(pool, c, together)
	switch {
	case err != nil:
		return backend.Choice{}, err
	case c.Pass == ir.BackwardWeights:
		return weightsChoice(p)
	}
	return filterChoice(p)
}

func check(c *ir.Conv) error {
	switch {
	case c.Accumulator() != ir.F32:
		return fmt.Errorf("sums are %v, not f32", c.Accumulator())
	case c.Taps() == 1:
		return errors.New("one tap needs no unfolding")
	case c.Taps() > mostTaps:
		return fmt.Errorf("%d taps are more than %d", c.Taps(), mostTaps)
	}
	return taps.CheckSmallWindow(c, maxBytes)
}

// problem is what all passes share.
type problem struct {
	*taps.Correlation
	conv         *ir.Conv
	k            *ukernel.Kernels
	pool         *workers.Pool
	down, across axis
	input        stager
	// A task takes a chunk of so many groups. A block is a band of so many rows of one image's phases.
	chunk, bandRows int
	// together is 2 if tiles take channels in pairs, and otherwise 1.
	together int
}

func newProblem(pool *workers.Pool, c *ir.Conv, together int) (problem, error) {
	p := problem{Correlation: taps.Of(c), conv: c, k: ukernel.For(size), pool: pool, down: newAxis(c, 1), across: newAxis(c, 2), chunk: 1, together: together}
	if p.Filters < fewestFilters {
		return p, fmt.Errorf("a group gives %d channels, fewer than %d", p.Filters, fewestFilters)
	}
	if together == 2 && (!p.k.Pairs() || p.Filters > p.k.Lanes || p.Channels%2 != 0) {
		return p, errors.New("the channels cannot be paired")
	}
	if p.Filters <= widest {
		channels := 32 // planes that are read side by side
		if p.Input.Strides[1] == 1 {
			channels = 128 // interleaved ones that are worth reading in one piece
		}
		p.chunk = block.Even(p.Groups, channels/max(p.Filters, p.Channels), 1)
	}
	// A band should stay in the cache, but have enough pixels to repay fetching the weights.
	const enoughPixels = 96
	inputRow, sumsRow := p.chunk*p.Channels*p.across.extent(p.across.outputs)*size, p.rowPixels()*len(p.down.phases)*p.sumsPixel()
	cached := min(isa.Processor().L2, 2<<20) / 8 / (inputRow*p.down.stride + sumsRow)
	p.bandRows = block.Even(p.down.outputs, max(cached, block.Count(enoughPixels, p.across.outputs)), 1)
	if rows := p.down.extent(p.bandRows); inputRow > maxBytes/rows || sumsRow > maxBytes/p.bandRows {
		return p, fmt.Errorf("%d rows of %d bytes do not fit in scratch memory", rows, max(inputRow, sumsRow))
	}
	p.input = newStager(p.k, p.Input, p.chunk*p.Channels, p.down.extent(p.bandRows), p.across.extent(p.across.outputs), together == 2)
	return p, nil
}

// far reports whether a tensor is worth fetching ahead.
func far(t *ir.Tensor) bool { return t.Bytes() > 2*isa.Processor().L2 }

// rowPixels is those in a row of the result, with all phases as long as the first.
func (p *problem) rowPixels() int { return p.across.outputs * len(p.across.phases) }

// sumsPixel is the bytes between pixels of the result in scratch memory.
func (p *problem) sumsPixel() int {
	return block.OddLines(p.chunk * min(p.Filters, mostFilters) * size)
}

func (p *problem) blocks() int { return p.Input.Dims[0] * block.Count(p.down.outputs, p.bandRows) }

// band finds a block.
func (p *problem) band(i int) (rows block.Range, image int) {
	return block.Pick(i, p.down.outputs, p.bandRows)
}

// window is what some groups of a block read.
func (p *problem) window(i int, groups block.Range) window {
	rows, image := p.band(i)
	top := p.down.origin + rows.From*p.down.stride
	return window{image, groups.Times(p.Channels), block.Span(top, p.down.extent(rows.Len())), p.across.origin}
}

// pixelOffsets lists where in the patch each pixel of a band starts, with spares for a last tile.
func (p *problem) pixelOffsets() []int {
	list := make([]int, p.bandRows*p.across.outputs+ukernel.TileRows)
	for i := range p.bandRows * p.across.outputs {
		list[i] = p.input.offset(0, i/p.across.outputs*p.down.stride, i%p.across.outputs*p.across.stride)
	}
	return list
}

// tapOffset is the distance in the patch from a pixel to one of its phase's taps.
func (p *problem) tapOffset(channel int, down, across taps.Line, row, column int) int {
	return p.input.offset(channel, down.Origin+row*down.Dilation-p.down.origin, across.Origin+column*across.Dilation-p.across.origin)
}

// tileCycles estimates the time of a line of tiles, which wait on their loads if they are only one vector wide.
func (p *problem) tileCycles(rows, columns, depth int) float64 {
	const perCall = 100
	if columns <= p.k.Lanes {
		return 1.25*gemm.TileCycles(p.k, rows, columns, depth) + perCall
	}
	return 1.02*gemm.TileCycles(p.k, rows, columns, depth) + perCall
}
