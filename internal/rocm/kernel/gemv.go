package kernel

import (
	_ "embed"

	"github.com/tenslet/tenslet/internal/cuda/igemm"
	"github.com/tenslet/tenslet/internal/ir"
)

//go:embed gemv.hip
var gemvProgram string

// maxThinRows is the most rows of a GEMV's thin operand. Each of a block's results needs a thread.
const maxThinRows = 8

// gemvLayout is how a block's threads cover the wide operand.
type gemvLayout struct {
	thin, wide                   *igemm.Operand
	thinDim, wideDim             int
	kMajor                       bool
	threadsRow, widthRow, widthK int
}

func gemvLayoutOf(c *igemm.Contraction) gemvLayout {
	l := gemvLayout{thin: &c.B, wide: &c.A, thinDim: igemm.N, wideDim: igemm.M, threadsRow: 8, widthRow: 1, widthK: 1}
	if c.Size(igemm.M) <= c.Size(igemm.N) {
		l.thin, l.wide, l.thinDim, l.wideDim = l.wide, l.thin, l.wideDim, l.thinDim
	}
	switch l.kMajor = l.wide.InnerStride[igemm.K] <= l.wide.InnerStride[l.wideDim] || c.Size(l.wideDim) == 1; {
	case l.kMajor && l.wide.Vector[igemm.K] && l.thin.Vector[igemm.K]:
		l.widthK = vectorWidth
	case l.kMajor:
	case l.wide.Vector[l.wideDim]:
		l.widthRow = vectorWidth
	default:
		l.threadsRow = 32
	}
	return l
}

// gemvTile returns the tile of the GEMV kernel, if that suits the contractions.
func gemvTile(op ir.EpilogueOp, contractions []igemm.Contraction) (t tile, ok bool) {
	c := &contractions[0]
	l := gemvLayoutOf(c)
	thin := 1 << log2(c.Size(l.thinDim))
	// With 8-byte sums, the most rows would not fit shared memory.
	if len(contractions) > 1 || thin*op.Accumulator().Size() > maxThinRows*4 || c.Size(igemm.K) < Threads/l.threadsRow {
		return t, false
	}
	const inFlight = 4
	t = tile{m: l.threadsRow * l.widthRow, n: thin, k: inFlight * Threads / l.threadsRow * l.widthK, resident: 4, gemv: true}
	if l.thinDim == igemm.M {
		t.m, t.n = t.n, t.m
	}
	// A thread's instructions for each load of the wide operand: decoding k, the thin operand's loads, and the FMAs.
	instructions := 8*len(c.Shape[igemm.K]) + thin*(4+l.widthK+l.widthK*l.widthRow)
	t.efficiency = 0.6 * float64(thin*l.widthK*l.widthRow) / float64(instructions)
	return t, true
}

func (s *indexer) defineGEMV(t tile) {
	l := gemvLayoutOf(s.Contraction)
	s.constant("THIN_IS_M", l.thinDim == igemm.M)
	s.constant("THIN_ROWS", t.m*t.n/(l.threadsRow*l.widthRow))
	s.constant("K_MAJOR", l.kMajor)
	s.constant("THREADS_ROW", l.threadsRow)
	s.constant("WIDTH_ROW", l.widthRow)
	s.constant("WIDTH_K", l.widthK)
	s.defineOperand("THIN", l.thin, l.thinDim, l.widthK)
	s.defineOperand("WIDE", l.wide, l.wideDim, l.widthRow*l.widthK)
}
