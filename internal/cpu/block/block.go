// Package block cuts loops into blocks, and scratch memory into parts.
package block

// Range is the indices from From up to To.
type Range struct{ From, To int }

// Len is the number of indices.
func (r Range) Len() int { return r.To - r.From }

// Shifted adds by to both ends.
func (r Range) Shifted(by int) Range { return Range{r.From + by, r.To + by} }

// After is what is left of r after a part of it.
func (r Range) After(part Range) Range { return Range{part.To, r.To} }

// Times is the indices of the items in r, if each of r's has so many.
func (r Range) Times(n int) Range { return Range{r.From * n, r.To * n} }

// WithinRun is the start of r, up to the next multiple of run.
func WithinRun(r Range, run int) Range {
	if r.From == r.To {
		return r
	}
	return UpTo(r.From, run-r.From%run, r.To)
}

// Span is the count indices from from.
func Span(from, count int) Range { return Range{from, from + count} }

// UpTo is at most so many indices from from, and none from end on.
func UpTo(from, most, end int) Range { return Range{from, min(from+most, end)} }

// Count is how many blocks of a size cover total.
func Count(total, size int) int { return (total + size - 1) / size }

// RoundUp is the least multiple of unit that is at least n.
func RoundUp(n, unit int) int { return Count(n, unit) * unit }

// Even is the size, a multiple of unit, of the fewest equal blocks of about most that cover total.
func Even(total, most, unit int) int {
	total = max(total, 1)
	return RoundUp(Count(total, Count(total, max(most/unit, 1)*unit)), unit)
}

// Pick reads a task's number as digits. It returns the block of total that the lowest names, and the other digits.
func Pick(task, total, size int) (r Range, rest int) {
	blocks := Count(total, size)
	return UpTo(task%blocks*size, size, total), task / blocks
}

const cacheLine = 64

// OddLines rounds bytes up to an odd number of cache lines, so that rows so far apart spread over a cache's sets.
func OddLines(bytes int) int { return RoundUp(bytes, cacheLine) | cacheLine }

// Layout is the bytes of scratch memory that are spoken for.
type Layout int

// Take returns the offset of a new part, which starts a cache line.
func (l *Layout) Take(bytes int) int {
	offset := int(*l)
	*l += Layout(RoundUp(bytes, cacheLine))
	return offset
}
