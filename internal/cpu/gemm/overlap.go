package gemm

import (
	"slices"

	"github.com/tenslet/tenslet/internal/cpu/block"
	"github.com/tenslet/tenslet/internal/cpu/gather"
	"github.com/tenslet/tenslet/internal/cpu/ukernel"
)

// overlap gathers an unfolded input without repeating what neighbouring windows
// share. With the taps along the image's rows outermost in the depth, each row
// of A is the one before it moved on by a few of them, so the rows can overlap
// in memory too.
type overlap struct {
	// Its lines are positions along the image's rows, and its lanes the rest of the depth.
	*gather.Gatherer
	// In a run of so many rows of A, each covers taps lines and starts step after the last.
	run, taps, step int
}

// overlapOrder nests the depth so that rows of A may overlap.
func (p *Problem) overlapOrder() []Axis {
	var along, others []Axis
	for _, a := range inMemoryOrder(p.Depth, strideOfA) {
		if a.Step != 0 && a.Along == p.Rows[len(p.Rows)-1].Along {
			along = append(along, a)
		} else {
			others = append(others, a)
		}
	}
	return slices.Concat(along, others)
}

// newOverlap returns nil unless the rows of a, as yet unsimplified, overlap in long runs.
func newOverlap(k *ukernel.Kernels, a gather.Source) *overlap {
	if len(a.Lines) == 0 || a.Window == nil {
		return nil
	}
	row := a.Lines.Inner()
	along := slices.IndexFunc(a.Lanes, func(axis gather.Axis) bool { return axis.Step == 0 || axis.Along != row.Along })
	if along <= 0 || row.Size < bandRows/2 || row.Step <= 0 {
		return nil
	}
	taps := a.Lanes[:along].Merged()
	tap := taps[0]
	if len(taps) > 1 || tap.Step <= 0 || row.Step%tap.Step != 0 || row.Step/tap.Step >= tap.Size {
		return nil
	}
	o := &overlap{run: row.Size, taps: tap.Size, step: row.Step / tap.Step}
	tap.Size = o.lines(block.Span(0, o.run)).Len()
	a.Lines, a.Lanes = append(slices.Clone(a.Lines[:len(a.Lines)-1]), tap), a.Lanes[along:]
	o.Gatherer = gather.New(k, a, bandRows*o.step, a.Lanes.Count())
	return o
}

// lines is those that rows within one run cover.
func (o *overlap) lines(rows block.Range) block.Range {
	across := func(rows int) int { return (rows-1)*o.step + o.taps }
	return block.Span(rows.From/o.run*across(o.run)+rows.From%o.run*o.step, across(rows.Len()))
}

// cycles estimates the time for each element of A.
func (o *overlap) cycles() float64 { return o.Cycles * float64(o.step) / float64(o.taps) }
