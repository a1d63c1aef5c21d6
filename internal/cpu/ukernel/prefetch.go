package ukernel

import "unsafe"

// Run is the addresses from From up to To. They are only prefetched, so they need not be valid.
type Run struct{ From, To uintptr }

// Prefetch brings runs of memory into the second-level cache while tiles are
// computed, going on from one call to the next. The zero value fetches nothing.
type Prefetch struct {
	Run
	// next is the address of the run after this one. The last is the zero Run.
	next uintptr
	// step is the bytes that it moves on by, once in each prefetchDepth of a tile.
	step int
}

const prefetchDepth = 4

var noMoreRuns Run

// Fetch aims to have fetched one run, of so many bytes, when tiles of so many rows have gone through so much depth.
func (k *Kernels) Fetch(from uintptr, bytes, rows, depth int) Prefetch {
	const cacheLine = 64
	turns := max((rows+TileRows-1)/TileRows*(depth/prefetchDepth), 1)
	return Prefetch{Run{from, from + uintptr(bytes)}, uintptr(unsafe.Pointer(&noMoreRuns)), min(bytes/turns+1, k.prefetchLines*cacheLine)}
}

// FetchRuns is Fetch for runs that have so many bytes in all, and that the zero Run follows.
// They must be on the heap, where they cannot move.
func (k *Kernels) FetchRuns(runs []Run, bytes, rows, depth int) Prefetch {
	if len(runs) == 0 {
		return Prefetch{}
	}
	p := k.Fetch(0, bytes, rows, depth)
	p.Run, p.next = runs[0], uintptr(unsafe.Pointer(&runs[0]))+unsafe.Sizeof(Run{})
	return p
}
