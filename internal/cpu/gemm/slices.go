package gemm

import (
	"math/bits"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/block"
	"github.com/tenslet/tenslet/internal/cpu/gather"
	"github.com/tenslet/tenslet/internal/cpu/ukernel"
	"github.com/tenslet/tenslet/internal/cpu/workers"
)

// Slices is the parts of long sums that threads take side by side: matrices at
// the start of the workspace, whose rows can be written in whole vectors. How
// many there are must not depend on the threads, because it changes the result's bits.
type Slices struct {
	Count, RowBytes int
	k               *ukernel.Kernels
	rows, columns   int
}

// NewSlices returns at least one and at most so many, within so many bytes.
// Their number is a power of two, which most thread counts divide evenly.
func NewSlices(k *ukernel.Kernels, rows, columns, most, bytes int) Slices {
	const plenty = 16
	s := Slices{RowBytes: block.RoundUp(columns, k.Lanes) * k.Size, k: k, rows: rows, columns: columns}
	s.Count = 1 << (bits.Len(uint(max(min(most, plenty, bytes/(rows*s.RowBytes)), 1))) - 1)
	return s
}

// Cut returns the length of each slice of a sum, a multiple of unit, and drops the slices that would be empty.
func (s *Slices) Cut(length, unit int) int {
	each := block.RoundUp(block.Count(max(length, 1), s.Count), unit)
	s.Count = block.Count(max(length, 1), each)
	return each
}

// Bytes is the workspace that they take.
func (s *Slices) Bytes() int { return s.Count * s.rows * s.RowBytes }

// At finds a sum.
func (s *Slices) At(f *backend.Frame, slice, row, column int) unsafe.Pointer {
	return unsafe.Add(f.Workspace, (slice*s.rows+row)*s.RowBytes+column*s.k.Size)
}

// Cycles estimates the time to add them up.
func (s *Slices) Cycles(threads int) float64 {
	return Makespan(float64(s.Bytes())/12/float64(threads), threads, threads)
}

// Adder returns a function that adds up the slices in order, and stores the result.
func (s Slices) Adder(pool *workers.Pool, to *Output) func(*backend.Frame) {
	const bandBytes = 16 << 10
	band := block.Count(bandBytes, s.RowBytes)
	task := func(f *backend.Frame, w *workers.Worker, i int) {
		rows, _ := block.Pick(i, s.rows, band)
		b := ukernel.Block{Dst: s.At(f, 0, rows.From, 0), DstRow: s.RowBytes, SrcRow: s.RowBytes, Rows: rows.Len(), Columns: s.columns}
		for slice := 1; slice < s.Count; slice++ {
			b.Src = s.At(f, slice, rows.From, 0)
			s.k.Accumulate(&b)
		}
		to.Store(f, rows, block.Span(0, s.columns), b.Dst, b.DstRow, w.Scratch(gather.TempBytes))
	}
	return func(f *backend.Frame) { pool.Run(f, block.Count(s.rows, band), task) }
}
