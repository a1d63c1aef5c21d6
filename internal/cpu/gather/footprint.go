package gather

import (
	"unsafe"

	"github.com/tenslet/tenslet/internal/cpu/block"
	"github.com/tenslet/tenslet/internal/cpu/ukernel"
)

// maxRuns bounds a footprint; what does not fit is not prefetched.
const maxRuns = 1023

// Footprint lists memory that is about to be read. It fits scratch memory, and starts with Reset.
type Footprint struct {
	runs         [maxRuns + 1]ukernel.Run
	count, bytes int
}

// Reset empties the list.
func (f *Footprint) Reset() { f.count, f.bytes = 0, 0 }

// Add lists so many runs of bytes, stride apart.
func (f *Footprint) Add(from uintptr, bytes, count, stride int) {
	const cacheLine = 64
	if stride >= 0 && stride <= bytes+cacheLine {
		bytes, count = bytes+(count-1)*stride, 1
	}
	count = min(count, maxRuns-f.count)
	for i := range f.runs[f.count : f.count+count] {
		at := from + uintptr(i*stride)
		f.runs[f.count+i] = ukernel.Run{From: at &^ (cacheLine - 1), To: at + uintptr(bytes)}
	}
	f.count, f.bytes = f.count+count, f.bytes+count*(bytes+cacheLine)
}

// Prefetch fetches the list while tiles of so many rows go through so much depth.
func (f *Footprint) Prefetch(k *ukernel.Kernels, rows, depth int) ukernel.Prefetch {
	f.runs[f.count] = ukernel.Run{}
	return k.FetchRuns(f.runs[:f.count], f.bytes, rows, depth)
}

// side is the lines or the lanes of a block, with the axis that rectangles run along.
type side struct {
	Space
	block.Range
	axis, spacing int
}

// run returns the offset of an index, and how many steps along the axis stay in
// the range. The index after them skips the other positions of the inner axes.
func (s *side) run(index int) (offset, count, next int) {
	p, left := s.locate(index, s.axis)
	count = min(left, block.Count(s.To-index, s.spacing))
	return p.offset, count, index + count*s.spacing
}

// Foresee adds to f most of what one of so many equal parts of Gather would read.
func (g *Gatherer) Foresee(f *Footprint, base unsafe.Pointer, offset int, lines, lanes block.Range, part, parts int) {
	near, far := side{g.Lanes, lanes, len(g.Lanes) - 1, 1}, side{g.Lines, lines, g.axis, g.spacing}
	if magnitude(g.line.Stride) < magnitude(g.lane.Stride) {
		near, far = far, near
	}
	each := block.RoundUp(block.Count(far.Len(), parts), far.spacing)
	far.Range = block.UpTo(far.From+part*each, each, far.To)
	nearStride, farStride := near.Space[near.axis].Stride, far.Space[far.axis].Stride
	addSpan := func(span block.Range) {
		for index := far.From; index < far.To; {
			at, count, next := far.run(index)
			f.Add(uintptr(base)+uintptr((g.Offset+offset+span.From+at)*g.size), span.Len()*g.size, count, farStride*g.size)
			index = next
		}
	}
	// Runs along the near side make one span while the gaps between them are short.
	const longGap = 256
	var span block.Range
	for index := near.From; index < near.To && nearStride > 0 && nearStride*g.size <= longGap; {
		at, count, next := near.run(index)
		if span.Len() > 0 && (at < span.From || (at-span.To)*g.size > longGap) {
			addSpan(span)
			span = block.Range{}
		}
		if span.Len() == 0 {
			span = block.Span(at, 0)
		}
		span.To, index = max(at+(count-1)*nearStride+1, span.To), next
	}
	if span.Len() > 0 {
		addSpan(span)
	}
}

func magnitude(stride int) int { return max(stride, -stride) }
