// Package ukernel holds the GEMM, GEMV, packing, softmax and Winograd micro-kernels, as
// generated assembly for each instruction set and as portable Go. All strides
// here are in bytes, and no address needs more than its element's alignment.
package ukernel

//go:generate go run -C _gen .

import (
	"math"
	"math/bits"
	"unsafe"

	"github.com/tenslet/tenslet/internal/cpu/isa"
	"github.com/tenslet/tenslet/internal/cpu/vec"
)

// MR is the rows of the micro-kernel's register tile.
const MR = 6

// Kernels is the micro-kernels for one instruction set and one element type.
type Kernels struct {
	Set isa.Set
	// Size is the bytes in an element: 4 for float32 and 8 for float64.
	Size int
	// Lanes is the elements in a vector, and NR the columns of the register tile.
	Lanes, NR int
	// VNNI says that they are from ForVNNI.
	VNNI          bool
	prefetchLines int

	gemm                []func(*GEMM)          // by vectors of N
	igemm               []func(*GEMM)          // indirect GEMM, likewise
	copy                []func(*Block)         // by the distance between source elements
	transform           []func(*TransformArgs) // by Transform.id
	accumulate          func(*Block)
	axpyf               []func(*GEMM) // by rows
	gemmIndirectB       func(*GEMM)
	rowDots, rowDot     func(*rowDots)
	compact             func(*Compact)
	gemmWide            []func(*GEMM) // by rows
	gemmIndirectK       []func(*GEMM)
	gemmJoined          []func(*GEMM) // with a strided A, and with AKOffsets
	gemmColdB           func(*GEMM)
	gemmEvenOdd         func(*GEMM)
	copyToPanels        func(*Block)
	igemmKPairs         []func(*GEMM) // by vectors of B
	gemmVNNI            []func(*GEMM)
	igemmMPairs         func(*GEMM)
	dotxf               []func(*Dotxf) // by rows
	dotxfF16, dotxfBF16 []func(*Dotxf)
	copyToEvens         func(*Block)
	transpose           func(*Block)
	scaleRows           func(*Block)
	softmax             func(*Softmax)
	peak, peakVNNI      func(*Block)
}

var portable = [...]*Kernels{portableKernels[float32](), portableKernels[float64]()}

// For returns the active instruction set's kernels for elements of 4 or 8 bytes.
func For(size int) *Kernels {
	for _, k := range assembled {
		if k.Set == isa.Active() && k.Size == size {
			return k
		}
	}
	return portable[size/8]
}

// ForVNNI returns kernels whose elements are VNNI groups of four int8s, or nil if the active set has none.
// They accumulate (a + 128)·b in int32s that wrap. Their only post-op is AddMatrix, with an integer alpha.
func ForVNNI() *Kernels {
	k := *For(4)
	if k.gemmVNNI == nil || !isa.HasVNNI() {
		return nil
	}
	k.gemm, k.peak, k.VNNI = k.gemmVNNI, k.peakVNNI, true
	return &k
}

// Matrix is an operand of a sequence of tiles. TileStride moves it from one to the next.
type Matrix struct {
	At                    unsafe.Pointer
	RowStride, TileStride int
}

// GEMM is C = PostOps(A·B), for a sequence of MR×NR tiles. Each accumulator adds its products in order of K.
type GEMM struct {
	// N is 1 to NR.
	N, K int
	// The elements in a row of A are AColumnStride apart, and those of B and C are
	// adjacent. Rows of B are read in whole vectors, past N if need be.
	A, B, C       Matrix
	AColumnStride int
	// Tail has the columns of B past NR, which only LoopM takes, and only if Joins allows.
	Tail    Matrix
	PostOps []PostOp
	// BRowSteps, if not nil, gives the distance from each row of B to the next, in
	// place of B.RowStride. N must then be NR, or with no post-ops WideN of the tile's rows.
	BRowSteps *int
	// ARowOffsets, if not nil, is an indirection buffer: A[i, k] is at ARowOffsets[i] + AKOffsets[k]. It is for LoopM and float32 only.
	// Row i of C and of the post-ops' matrices, whose strides must be 0, is then at CRowOffsets[i].
	// A tile always reads MR entries. It may accumulate even and odd k apart. AKOffsets may also be given alone, with strided rows.
	ARowOffsets, AKOffsets, CRowOffsets *int
	// Pairing needs those tables.
	Pairing Pairing
	// EvenOdd lets any tile of one vector accumulate even and odd k apart, so that it does not wait on the FMA's latency.
	EvenOdd bool
	// ColdB says that B is row-major and not cached, so that a full tile prefetches the columns that follow it.
	ColdB    bool
	Prefetch Prefetch

	// A tile has m rows. The tile loop adds advance to position, in TileStrides, until it reaches the end.
	m, advance, position, minusEnd int
	// With alongN, that loop then runs moreStrips times more, each m rows further down.
	moreStrips int
	alongN     bool
}

// Pairing broadcasts each element of A together with the next in memory, A′. A GEMM
// only one vector wide is then bound by its FMAs, and not by its loads.
type Pairing uint8

// The pairings.
const (
	Unpaired Pairing = iota
	// KPairs sums A[i, k]·B[k, 2j] + A′[i, k]·B[k, 2j+1], for at most a vector of columns.
	KPairs
	// MPairs takes one vector of B to two of C: the sums of A[i, k]·B[k, j], and then of A′[i, k]·B[k, j].
	MPairs
)

// Pairs reports whether tiles can be paired.
func (k *Kernels) Pairs() bool { return k.igemmMPairs != nil }

// PostOpKind says what a PostOp does to each accumulator s[i, j].
type PostOpKind int

// The kinds of post-op.
const (
	AddMatrix PostOpKind = iota // s + alpha·M[i, j]
	AddPerRow                   // s + alpha·M[i, 0]
	Scale                       // s·alpha
	ReLU                        // max(s, 0), or NaN
)

// PostOp is one operation on the accumulators before they are stored. Its Matrix may be C itself.
type PostOp struct {
	Kind   PostOpKind
	Matrix Matrix
	alpha  uint64
}

// PostOp returns a post-op, with alpha rounded to the element type.
func (k *Kernels) PostOp(kind PostOpKind, alpha float64) PostOp {
	if k.VNNI {
		return PostOp{Kind: kind, alpha: uint64(int64(alpha))}
	}
	if k.Size == 4 {
		return PostOp{Kind: kind, alpha: uint64(math.Float32bits(float32(alpha)))}
	}
	return PostOp{Kind: kind, alpha: math.Float64bits(alpha)}
}

// Adding returns the post-op that adds a matrix.
func (k *Kernels) Adding(m Matrix) PostOp {
	s := k.PostOp(AddMatrix, 1)
	s.Matrix = m
	return s
}

// RowMajor is an operand for LoopM, whose rows are so many bytes apart.
func RowMajor(at unsafe.Pointer, rowBytes int) Matrix {
	return Matrix{At: at, RowStride: rowBytes, TileStride: rowBytes}
}

// LoopM computes so many rows, MR at a time (BLIS's ir loop). The tile at row i starts i TileStrides along.
func (k *Kernels) LoopM(t *GEMM, rows int) {
	if t.N > k.NR {
		const height = 4 // by 3 vectors
		k.tiles(t, height, height, 0, rows&^(height-1))
		k.tiles(t, rows%height, height, rows&^(height-1), rows)
		return
	}
	rest := rows % MR
	if rest > 0 && rest <= 2 && rows > MR { // an M tail of 1 or 2 rows is latency-bound, so it takes 2 from the tile above
		k.tiles(t, MR, MR, 0, rows-rest-MR)
		k.tiles(t, 4, 4, rows-rest-MR, rows-rest-2)
		rest += 2
	} else {
		k.tiles(t, MR, MR, 0, rows-rest)
	}
	k.tiles(t, rest, rest, rows-rest, rows)
}

// Joins reports whether a last panel of so many columns can be the Tail of the one before. Alone, its one vector would wait on its loads.
func (k *Kernels) Joins(columns int) bool {
	return k.gemmJoined != nil && 0 < columns && columns <= k.Lanes
}

// LoopN computes so many rows of count tiles, each one TileStride after the last: a strip of MR rows at a time (BLIS's jr
// loop, inside the ir loop). It advances A, C and the post-ops' matrices.
func (k *Kernels) LoopN(t *GEMM, rows, count int) {
	for t.alongN = true; ; onStack(t).nextStrip() {
		height, strips := min(rows, MR), max((rows-3)/MR, 1)
		if MR < rows && rows <= MR+2 {
			height = 4 // as in LoopM
		}
		t.moreStrips = strips - 1
		k.tiles(t, height, 1, 0, count)
		if rows -= height * strips; rows == 0 {
			break
		}
	}
	t.alongN = false
}

func (t *GEMM) nextStrip() {
	down := func(m *Matrix) { m.At = unsafe.Add(m.At, t.m*m.RowStride) }
	down(&t.A)
	down(&t.C)
	for i := range t.PostOps {
		down(&t.PostOps[i].Matrix)
	}
}

// StridedBatch computes count tiles of 1 to MR rows, each one TileStride after the last.
func (k *Kernels) StridedBatch(t *GEMM, rows, count int) { k.tiles(t, rows, 1, 0, count) }

// WideN is the columns of a tile with BRowSteps and so many rows. Under four rows, NR columns are too few accumulators to hide the FMA's latency.
func (k *Kernels) WideN(rows int) int {
	switch {
	case rows > len(k.gemmWide):
		return k.NR
	case rows == 1:
		return 8 * k.Lanes
	}
	return 4 * k.Lanes
}

// HasAxpyf reports whether Axpyf takes so many rows and such a K.
func (k *Kernels) HasAxpyf(rows, kSize int) bool {
	return rows <= len(k.axpyf) && kSize > 0 && kSize%8 == 0 && !k.VNNI
}

// Axpyf is C += A·B for a few rows: a GEMV that streams several rows of B at once, as BLIS's axpyf does.
// N is any multiple of NR. It runs no post-ops, and advances A and B.
func (k *Kernels) Axpyf(t *GEMM, rows int) { k.axpyf[rows-1](onStack(t)) }

func (k *Kernels) tiles(t *GEMM, rows, advance, first, end int) {
	lastVector := (t.N - 1) >> bits.TrailingZeros(uint(k.Lanes))
	switch t.m, t.advance, t.position, t.minusEnd = rows, advance, first, -end; {
	case first == end:
	case t.N > k.NR && t.BRowSteps != nil:
		k.gemmWide[rows-1](onStack(t))
	case t.N > k.NR && t.AKOffsets == nil:
		k.gemmJoined[0](onStack(t))
	case t.N > k.NR:
		k.gemmJoined[1](onStack(t))
	case t.BRowSteps != nil:
		k.gemmIndirectB(onStack(t))
	case t.Pairing == KPairs:
		k.igemmKPairs[(2*t.N-1)/k.Lanes](onStack(t))
	case t.Pairing == MPairs:
		k.igemmMPairs(onStack(t))
	case t.ARowOffsets != nil:
		k.igemm[lastVector](onStack(t))
	case t.AKOffsets != nil:
		k.gemmIndirectK[lastVector](onStack(t))
	case t.ColdB && t.N == k.NR && k.gemmColdB != nil && !k.VNNI:
		k.gemmColdB(onStack(t))
	case t.EvenOdd && lastVector == 0 && k.gemmEvenOdd != nil && !k.VNNI:
		k.gemmEvenOdd(onStack(t))
	default:
		k.gemm[lastVector](onStack(t))
	}
}

// Block is the arguments of a packing kernel: at least 1×1 elements, and the strides between their rows.
type Block struct {
	Dst, Src       unsafe.Pointer
	DstRow, SrcRow int
	Rows, Columns  int
}

// Copy is Dst[i, j] = Src[i, j].
func (k *Kernels) Copy(b *Block) {
	if b.Columns < k.Lanes && k.Set != isa.AVX512 {
		vec.Move(k.Size, k.rows(b.Dst, b.DstRow), 1, k.rows(b.Src, b.SrcRow), 1, b.Rows, b.Columns)
		return
	}
	k.copy[0](onStack(b))
}

// rows converts a stride for package vec, whose copies need no masked stores. Only AVX-512's are fast.
func (k *Kernels) rows(at unsafe.Pointer, bytes int) vec.Rows {
	return vec.Rows{At: at, Stride: bytes >> bits.TrailingZeros(uint(k.Size))}
}

// CopyToPanels copies columns that make whole panels, NR wide and DstRow apart.
func (k *Kernels) CopyToPanels(b *Block) { k.copyToPanels(onStack(b)) }

// CopyEvens is Dst[i, j] = Src[i, 2j].
func (k *Kernels) CopyEvens(b *Block) { k.copy[1](onStack(b)) }

// CopyToEvens is Dst[i, 2j] = Src[i, j]. Rows of Src are read in whole vectors.
func (k *Kernels) CopyToEvens(b *Block) {
	if k.copyToEvens == nil {
		vec.Move(k.Size, k.rows(b.Dst, b.DstRow), 2, k.rows(b.Src, b.SrcRow), 1, b.Rows, b.Columns)
		return
	}
	k.copyToEvens(onStack(b))
}

// Accumulate is Dst[i, j] += Src[i, j].
func (k *Kernels) Accumulate(b *Block) { k.accumulate(onStack(b)) }

// Transpose is Dst[j, i] = Src[i, j].
func (k *Kernels) Transpose(b *Block) {
	if (b.Rows|b.Columns)&(k.Lanes-1) != 0 && k.Set != isa.AVX512 {
		vec.Transpose(k.Size, k.rows(b.Dst, b.DstRow), k.rows(b.Src, b.SrcRow), b.Rows, b.Columns)
		return
	}
	k.transpose(onStack(b))
}

// TransposeCycles estimates the time to transpose a vector's worth of elements, as measured on Zen 5 and on Zen 2.
func (k *Kernels) TransposeCycles() float64 {
	if k.Set == isa.AVX512 {
		return 6
	}
	return 9
}

var zeros [512]float64

// Zero clears a rectangle whose rows are rowBytes apart.
func (k *Kernels) Zero(at unsafe.Pointer, rowBytes, rows, columns int) {
	for from := 0; from < columns; from += len(zeros) {
		k.Copy(&Block{
			Dst: unsafe.Add(at, from*k.Size), DstRow: rowBytes, Src: unsafe.Pointer(&zeros),
			Rows: rows, Columns: min(columns-from, len(zeros)),
		})
	}
}

// PeakFMA does rounds of a full tile's multiply-adds on registers alone. data holds 32 vectors.
func (k *Kernels) PeakFMA(data unsafe.Pointer, rounds int) {
	k.peak(onStack(&Block{Src: data, Rows: rounds}))
}

func onStack[T any](p *T) *T { return vec.OnStack(p) }
