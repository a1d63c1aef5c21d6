// Package ukernel holds the innermost loops of convolution and matmul, as
// generated assembly for each instruction set and as portable Go. All strides
// here are in bytes, and no address needs more than its element's alignment.
package ukernel

//go:generate go run -C _gen .

import (
	"math"
	"math/bits"
	"unsafe"

	"github.com/tenslet/tenslet/internal/cpu/isa"
)

// TileRows is the height of a whole tile.
const TileRows = 6

// Kernels is the loops for one instruction set and one element type.
type Kernels struct {
	Set isa.Set
	// Size is the bytes in an element: 4 for float32 and 8 for float64.
	Size int
	// Lanes is the elements in a vector, and Panel those across a whole tile.
	Lanes, Panel int
	// Quads says that they are from ForQuads.
	Quads         bool
	prefetchLines int

	tile              []func(*Tile)  // by vectors across
	tabledTile        []func(*Tile)  // likewise
	copy              []func(*Block) // by the distance between source elements
	transform         []func(*Grid)  // by Transform.id
	accumulate        func(*Block)
	sweep             []func(*Tile) // by rows
	hoppingTile       func(*Tile)
	depthPairTile     []func(*Tile) // by vectors across B
	quadTile          []func(*Tile)
	rowPairTile       func(*Tile)
	dots              []func(*Dots) // by rows
	f16Dots, bf16Dots []func(*Dots)
	spread            func(*Block)
	transpose         func(*Block)
	peak, quadPeak    func(*Block)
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

// ForQuads returns kernels whose elements are four int8s, or nil if the active set has none. Their tiles
// sum (a + 128)·b over each four, as int32s that wrap. Their only step is AddRows, by a whole factor.
func ForQuads() *Kernels {
	k := *For(4)
	if k.quadTile == nil || !isa.HasVNNI() {
		return nil
	}
	k.tile, k.peak, k.Quads = k.quadTile, k.quadPeak, true
	return &k
}

// Matrix is the operand of a line of tiles. Next moves it from tile to tile.
type Matrix struct {
	At        unsafe.Pointer
	Row, Next int
}

// Tile is C = Steps(A·B), for a line of tiles. Each sum adds its products in order of depth.
type Tile struct {
	// Columns is 1 to Panel.
	Columns, Depth int
	// The elements in a row of A are AColumn apart, and those of B and C are
	// adjacent. Rows of B are read in whole vectors, past Columns if need be.
	A, B, C Matrix
	AColumn int
	Steps   []Step
	// Hops, if not nil, gives the distance from each row of B to the next, in
	// place of B.Row. Columns must then be a whole Panel.
	Hops *int
	// RowOffsets, if not nil, puts A[i, k] at RowOffsets[i] + DepthOffsets[k], for Down and for float32 only.
	// Row i of C and of the steps' matrices, whose Row and Next must be 0, is then at SumOffsets[i].
	// TileRows are read from each tile's first. A sum may add its even and odd products apart.
	RowOffsets, DepthOffsets, SumOffsets *int
	// Pairing needs those tables.
	Pairing Pairing
	Ahead   Prefetch

	rows, advance, done, minusEnd int
}

// Pairing takes each element of A together with the next in memory, A′. A product
// only one vector wide then waits on its multiplications, and not on its loads.
type Pairing uint8

// The pairings.
const (
	Unpaired Pairing = iota
	// DepthPairs sums A[i, k]·B[k, 2j] + A′[i, k]·B[k, 2j+1], for at most a vector of columns.
	DepthPairs
	// RowPairs takes one vector of B to two of C: the sums of A[i, k]·B[k, j], and then of A′[i, k]·B[k, j].
	RowPairs
)

// Pairs reports whether tiles can be paired.
func (k *Kernels) Pairs() bool { return k.rowPairTile != nil }

// StepKind says what a Step does to each sum s[i, j].
type StepKind int

// The kinds of step.
const (
	AddRows   StepKind = iota // s + factor·M[i, j]
	AddColumn                 // s + factor·M[i, 0]
	Scale                     // s·factor
	Rectify                   // max(s, 0), or NaN
)

// Step is one operation on a tile's sums before they are stored. Its Matrix may be C itself.
type Step struct {
	Kind   StepKind
	Matrix Matrix
	factor uint64
}

// The generator steps through them by these sizes.
var _ = [1]int{}[((unsafe.Sizeof(Step{})^40)|(unsafe.Sizeof(Run{})^16))*(unsafe.Sizeof(0)/8)]

// Step returns a step with a factor, rounded to the element type.
func (k *Kernels) Step(kind StepKind, factor float64) Step {
	if k.Quads {
		return Step{Kind: kind, factor: uint64(int64(factor))}
	}
	if k.Size == 4 {
		return Step{Kind: kind, factor: uint64(math.Float32bits(float32(factor)))}
	}
	return Step{Kind: kind, factor: math.Float64bits(factor)}
}

// Adding returns the step that adds a matrix.
func (k *Kernels) Adding(m Matrix) Step {
	s := k.Step(AddRows, 1)
	s.Matrix = m
	return s
}

// Downwards is an operand for Down, whose rows are so many bytes apart.
func Downwards(at unsafe.Pointer, rowBytes int) Matrix {
	return Matrix{At: at, Row: rowBytes, Next: rowBytes}
}

// Down computes so many rows, as a line of tiles that each start as many Nexts along as there are rows above.
func (k *Kernels) Down(t *Tile, rows int) {
	rest := rows % TileRows
	if rest > 0 && rest <= 2 && rows > TileRows { // so few rows would wait on loads and latency: share with the tile above
		k.tiles(t, TileRows, TileRows, 0, rows-rest-TileRows)
		k.tiles(t, 4, 4, rows-rest-TileRows, rows-rest-2)
		rest += 2
	} else {
		k.tiles(t, TileRows, TileRows, 0, rows-rest)
	}
	k.tiles(t, rest, rest, rows-rest, rows)
}

// Line computes count tiles of 1 to TileRows rows, each one Next along from the last.
func (k *Kernels) Line(t *Tile, rows, count int) { k.tiles(t, rows, 1, 0, count) }

// Sweeps reports whether Sweep takes so many rows and so much depth.
func (k *Kernels) Sweeps(rows, depth int) bool {
	return rows <= len(k.sweep) && depth > 0 && depth%8 == 0 && !k.Quads
}

// Sweep adds a few rows of A·B to C, going along several rows of B side by
// side. It takes any number of whole panels, runs no steps, and moves A and B on.
func (k *Kernels) Sweep(t *Tile, rows int) { k.sweep[rows-1](onStack(t)) }

func (k *Kernels) tiles(t *Tile, rows, advance, first, end int) {
	lastVector := (t.Columns - 1) >> bits.TrailingZeros(uint(k.Lanes))
	switch t.rows, t.advance, t.done, t.minusEnd = rows, advance, first, -end; {
	case first == end:
	case t.Hops != nil:
		k.hoppingTile(onStack(t))
	case t.Pairing == DepthPairs:
		k.depthPairTile[(2*t.Columns-1)/k.Lanes](onStack(t))
	case t.Pairing == RowPairs:
		k.rowPairTile(onStack(t))
	case t.RowOffsets != nil:
		k.tabledTile[lastVector](onStack(t))
	default:
		k.tile[lastVector](onStack(t))
	}
}

// Block is a rectangle of the source, at least 1 by 1, and where it goes.
type Block struct {
	Dst, Src       unsafe.Pointer
	DstRow, SrcRow int
	Rows, Columns  int
}

// Copy is Dst[i, j] = Src[i, j].
func (k *Kernels) Copy(b *Block) { k.copy[0](onStack(b)) }

// CopyEvens is Dst[i, j] = Src[i, 2j].
func (k *Kernels) CopyEvens(b *Block) { k.copy[1](onStack(b)) }

// Spread is Dst[i, 2j] = Src[i, j]. Rows of Src are read in whole vectors.
func (k *Kernels) Spread(b *Block) {
	if k.spread == nil {
		k = portable[k.Size/8]
	}
	k.spread(onStack(b))
}

// Accumulate is Dst[i, j] += Src[i, j].
func (k *Kernels) Accumulate(b *Block) { k.accumulate(onStack(b)) }

// Transpose is Dst[j, i] = Src[i, j].
func (k *Kernels) Transpose(b *Block) { k.transpose(onStack(b)) }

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

// Spin does rounds of a whole tile's multiply-adds on registers alone. data holds 32 vectors.
func (k *Kernels) Spin(data unsafe.Pointer, rounds int) {
	k.peak(onStack(&Block{Src: data, Rows: rounds}))
}

// onStack hides p from escape analysis, which cannot see that no kernel keeps its argument.
func onStack[T any](p *T) *T {
	address := uintptr(unsafe.Pointer(p))
	return *(**T)(unsafe.Pointer(&address))
}
