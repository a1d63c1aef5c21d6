package ir

import (
	"errors"
	"fmt"
	"slices"

	"github.com/tenslet/tenslet/internal/expr"
)

// IndirectLayout says at which offset element (i, j) of an IndirectMatrix lies.
type IndirectLayout uint8

// The layouts. Those from Scales1x128 on are cuBLASLt's for block scales, where B is the number of blocks in a row, rounded up to 4.
const (
	OneNumber        IndirectLayout = iota // 0
	PerRow                                 // i
	PerColumn                              // j
	RowMajor                               // i·leading + j
	ColumnMajor                            // j·leading + i
	Scales1x128                            // ⌊j/128⌋·rows + i
	Scales128x128                          // ⌊i/128⌋·B + ⌊j/128⌋
	SwizzledScales16                       // block ⌊j/16⌋ of row i, in tiles of 128 rows by 4 blocks
	SwizzledScales32                       // the same for blocks of 32
)

var indirectLayoutNames = Names[IndirectLayout]{"one-number", "per-row", "per-column", "row-major", "column-major", "1x128", "128x128", "swizzled16", "swizzled32"}

func (l IndirectLayout) String() string { return indirectLayoutNames.Of(l) }

// HasLeading reports whether the layout takes a leading dimension.
func (l IndirectLayout) HasLeading() bool { return l == RowMajor || l == ColumnMajor }

// IndirectMatrix is a matrix for each group of an IndirectMatmul.
type IndirectMatrix struct {
	// Data is a U64 vector of each group's address, or else the first element of what all groups
	// share. A null address reads as zeros, and is not written.
	Data Tensor
	// Leading is each group's leading dimension, as I32 or I64. It counts unpacked numbers.
	Leading Tensor
	Type    DType
	Packing Packing
	Layout  IndirectLayout
}

// The places of an IndirectMatmul's matrices.
const (
	IndirectD      = iota // M×N
	IndirectA             // M×K
	IndirectB             // N×K
	IndirectAScale        // M×K, optional
	IndirectBScale        // N×K, optional
	IndirectInput         // the first of the epilogue's, each M×N

	MaxIndirectMatrices = IndirectInput + MaxFormulaInputs - 1
)

// IndirectMatmul is a grouped GEMM whose sizes, leading dimensions and addresses are known only on the device. For each group,
//
//	D[m, n] = Program(Σ over k of AScale[m, k]·A[m, k] · BScale[n, k]·B[n, k], Input₁[m, n], …)
//
// in the types that Accumulator and Compute give. A U8 scale is E8M0. A size that is negative or above MaxIndirectSize counts as 0.
//
// The planner sees only the vectors, and not what their addresses lead to. So the operation
// is alone in its graph, and since no problem line can give addresses it is not in the catalog.
type IndirectMatmul struct {
	// M, N and K are I32 or I64 vectors, with an element for each group. Without K the sums are 0.
	M Tensor `ir:"in"`
	N Tensor `ir:"in"`
	K Tensor `ir:"in,optional"`
	// D is the Data of the result. Only what it points to is written.
	D Tensor `ir:"inout"`
	// These hold the other fields of each matrix, by place: see Matrix.
	Data     []Tensor `ir:"in,optional,inplace"`
	Leading  []Tensor `ir:"in,optional"`
	Types    [MaxIndirectMatrices]DType
	Packings [MaxIndirectMatrices]Packing
	Layouts  [MaxIndirectMatrices]IndirectLayout
	Program  expr.Program
	Scalars  []Scalar
}

// MaxIndirectSize leaves room to round a size up to whole tiles, in 32 bits.
const MaxIndirectSize = 1<<31 - 1024

// Append adds the matrix of the next place.
func (m *IndirectMatmul) Append(x IndirectMatrix) {
	place := len(m.Data)
	if place == IndirectD {
		m.D, x.Data = x.Data, Tensor{}
	}
	m.Data, m.Leading = append(m.Data, x.Data), append(m.Leading, x.Leading)
	m.Types[place], m.Packings[place], m.Layouts[place] = x.Type, x.Packing, x.Layout
}

// Matrix returns the one at a place below len(m.Data).
func (m *IndirectMatmul) Matrix(place int) IndirectMatrix {
	x := IndirectMatrix{m.Data[place], m.Leading[place], m.Types[place], m.Packings[place], m.Layouts[place]}
	if place == IndirectD {
		x.Data = m.D
	}
	return x
}

// Accumulator is the type of the sums: I32 for unscaled I8, and otherwise that of arithmetic on A.
func (m *IndirectMatmul) Accumulator() DType {
	if m.Types[IndirectA] == I8 && m.Types[IndirectB] == I8 && !m.Data[IndirectAScale].Present() && !m.Data[IndirectBScale].Present() {
		return I32
	}
	return m.Types[IndirectA].Compute()
}

// Compute is the type in which Program is evaluated.
func (m *IndirectMatmul) Compute() DType {
	if slices.ContainsFunc(m.Types[:len(m.Data)], func(t DType) bool { return t.Compute() == F64 }) {
		return F64
	}
	return m.Accumulator().Compute()
}

// Name implements Op.
func (*IndirectMatmul) Name() string { return "indirect-matmul" }

func (m *IndirectMatmul) check() error {
	if len(m.Data) < IndirectInput || len(m.Data) > MaxIndirectMatrices || len(m.Leading) != len(m.Data) || len(m.Scalars) > MaxFormulaScalars {
		return fmt.Errorf("it has %d matrices, %d leading dimensions and %d scalars", len(m.Data), len(m.Leading), len(m.Scalars))
	}
	groups := m.M.Count()
	isIntegers := func(t Tensor) bool { return t.Desc == Packed(I32, groups) || t.Desc == Packed(I64, groups) }
	if !isIntegers(m.M) || !isIntegers(m.N) || m.K.Present() && !isIntegers(m.K) {
		return errors.New("the sizes must be packed vectors of i32 or i64, of one length")
	}
	for place := range m.Data {
		switch x, isScale := m.Matrix(place), place == IndirectAScale || place == IndirectBScale; {
		case isScale && !x.Data.Present():
		case x.Data.Desc != Packed(U64, groups) && (x.Data.Desc != Packed(x.Type, 1) || !x.Data.Present() || place == IndirectD):
			return fmt.Errorf("matrix %d is given as %v, and not as %d addresses", place, x.Data.Desc, groups)
		case x.Layout > SwizzledScales32 || x.Layout >= Scales1x128 && !isScale || place <= IndirectB && !x.Layout.HasLeading(),
			x.Layout.HasLeading() && !isIntegers(x.Leading), isScale && x.Layout > PerRow && x.Layout < Scales1x128:
			return fmt.Errorf("matrix %d cannot have layout %v, with leading dimensions %v", place, x.Layout, x.Leading.Desc)
		case x.Packing != Unpacked && (x.Packing != E2M1 || x.Type != U8 || place != IndirectA && place != IndirectB):
			return fmt.Errorf("matrix %d is %v packed into %v; only A and B may be packed, as e2m1 in u8", place, x.Packing, x.Type)
		}
	}
	return m.Program.Validate(1+len(m.Data)-IndirectInput, len(m.Scalars), 0, 1)
}
