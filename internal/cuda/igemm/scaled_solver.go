package igemm

import (
	"errors"
	"fmt"
	"slices"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// proposePromoted multiplies FP8 as cuBLASLt does without fast accumulation.
func (s solvers) proposePromoted(op *ir.Matmul) ([]backend.Choice, error) {
	if !op.A.Type.IsFP8() {
		return nil, backend.ErrOtherOp
	}
	g := matmulGEMM(op)
	g.promote = true
	return s.extendedChoices(g, "")
}

// extendedChoices ranks the tier's kernels for a GEMM with an extension.
func (s solvers) extendedChoices(g *gemm, suffix string) ([]backend.Choice, error) {
	propose := s.proposeMultistage
	if s.Arch.Has(ptx.WarpgroupMMA) {
		propose = s.proposeTMA
	}
	list, err := rank(g, propose)
	for i := range list {
		if list[i].config += suffix; g.promote && list[i].mathMode == backend.FastAccum {
			list[i].mathMode = backend.PromotedAccum
		}
	}
	return s.choicesOf(list), err
}

// proposeScaled takes floats that the tensor cores multiply, with F32 scales or in groups.
func (s solvers) proposeScaled(op *ir.ScaledMatmul) ([]backend.Choice, error) {
	g, err := scaledGEMM(op)
	if err != nil {
		return nil, err
	}
	g.promote = g.scales[0].variesAlongK() || g.scales[1].variesAlongK()
	choices, err := s.extendedChoices(g, "")
	if err == nil && !g.promote && op.A.Type.IsFP8() {
		promoted := g.clone()
		promoted.promote = true
		more, _ := s.extendedChoices(promoted, ",promoted") // it fails only if no tile has the registers
		choices = append(choices, more...)
	}
	return choices, err
}

// proposeGroupedFMA takes unscaled groups in any layout, on every GPU.
func (s solvers) proposeGroupedFMA(op *ir.ScaledMatmul) ([]backend.Choice, error) {
	if !op.Ends.Present() || op.AScale.Present() || op.BScale.Present() {
		return nil, errors.New("it takes groups with no scales")
	}
	g, err := scaledGEMM(op)
	if err != nil {
		return nil, err
	}
	list, err := rank(g, s.proposeFMA)
	return s.choicesOf(list), err
}

// checkScaled refuses what no copy of the operands would help with.
func checkScaled(op *ir.ScaledMatmul) error {
	a, b := op.Left(), op.Right()
	switch fp8 := op.A.Type.IsFP8() && op.B.Type.IsFP8(); {
	case !fp8 && (op.A.Type != op.B.Type || !op.A.Type.IsFloat()):
		return fmt.Errorf("it multiplies floats of one type, or 8-bit ones, and not %v by %v", op.A.Type, op.B.Type)
	case !fp8 && a.IsPlain() && b.IsPlain() && !op.Ends.Present():
		return errors.New("it is a plain matmul")
	case op.A.Count() == 0 || op.B.Count() == 0:
		return errEmpty
	}
	for _, o := range []*ir.ScaledOperand{&a, &b} {
		switch {
		case !o.Scale.Present():
		case !o.Scale.Type.IsFloat() || o.Scale.Span() > maxIndex:
			return fmt.Errorf("it takes fewer than 2^31 scales that are floats, and not %v", o.Scale.Desc)
		case o.Scale.Dims[o.Scale.Rank-1] == 1:
		case op.GroupsK():
			return errors.New("scales may not vary along a K that groups divide")
		case o.Block[1]%swizzleBytes != 0:
			return fmt.Errorf("a scale's block of %d along K is not a multiple of %d", o.Block[1], swizzleBytes)
		}
	}
	return nil
}

// withFoldedBatch makes one matrix of A's rows along the batch axes that share B, as matmulGEMM does.
func withFoldedBatch(op *ir.ScaledMatmul) *ir.ScaledMatmul {
	rows := op.C.Rank - 2
	if rows == 0 || op.Ends.Present() || op.A.Rank != op.C.Rank {
		return op
	}
	op = ir.Clone(op)
	withRows := []*ir.Tensor{&op.A, &op.C}
	for i := range op.In {
		withRows = append(withRows, &op.In[i])
	}
	for axis := rows - 1; axis >= 0; axis-- {
		varies := func(t *ir.Tensor) bool { return t.Rank > 2 && t.Dims[axis] > 1 && t.Strides[axis] != 0 }
		hasGap := func(t *ir.Tensor) bool {
			return t.Rank != op.C.Rank || t.Dims[axis] != op.C.Dims[axis] || t.Dims[rows] != op.C.Dims[rows] || t.Strides[axis] != t.Strides[rows]*t.Dims[rows]
		}
		folded := withRows
		if scale := &op.AScale; scale.Present() && (varies(scale) || scale.Dims[scale.Rank-2] > 1) {
			if folded = append(folded, scale); op.Left().Block[0] != 1 {
				break
			}
		}
		if varies(&op.B) || varies(&op.BScale) || slices.ContainsFunc(folded, hasGap) || op.C.Dims[axis]*op.C.Dims[rows] > maxIndex {
			continue
		}
		for _, t := range folded {
			t.Dims[rows], t.Dims[axis] = t.Dims[rows]*t.Dims[axis], 1
		}
	}
	return op
}

// scaledGEMM has a mode for each of C's batch axes, or one for the groups. Unlike a matmul's, they are not coalesced.
func scaledGEMM(op *ir.ScaledMatmul) (*gemm, error) {
	if err := checkScaled(op); err != nil {
		return nil, err
	}
	op = withFoldedBatch(op)
	g, a, b := &gemm{op: op}, op.Left(), op.Right()
	batch := make([]affine, max(op.B.Rank, op.C.Rank)-2)
	for i := len(batch) - 1; i >= 0; i-- {
		size := op.C.Dims[i]
		if op.Ends.Present() {
			size = op.Ends.Count()
		}
		batch[i] = coordOf(g.newMode(dimBatch, size))
	}
	if len(batch) == 0 {
		g.newMode(dimBatch, 1)
	}
	if op.GroupsK() {
		g.ends, g.ragged = &op.Ends, dimK
	} else if op.Ends.Present() {
		g.ends, g.ragged = &op.Ends, dimM
	}
	row, column := coordOf(g.newMode(dimM, op.C.Dims[op.C.Rank-2])), coordOf(g.newMode(dimN, op.C.Dims[op.C.Rank-1]))
	k := coordOf(g.newMode(dimK, a.K()))
	// A tensor has all the batch axes, or none.
	at := func(t *ir.Tensor, first, second affine) []affine {
		return slices.Concat(batch[:t.Rank-2], []affine{first, second})
	}
	g.a = newOperand(&op.A, at(&op.A, row, k))
	g.b = newOperand(&op.B, at(&op.B, k, column))
	g.setResult(at(&op.C, row, column))
	for i, o := range []*ir.ScaledOperand{&a, &b} {
		t := &o.Scale
		if !t.Present() {
			continue
		}
		if t.Type != ir.F32 {
			return nil, fmt.Errorf("its scales are f32, and not %v", t.Type)
		}
		for axis, size := range t.Shape() {
			if size > 1 {
				continue
			}
			if t.Strides[axis] = 0; axis >= t.Rank-2 {
				o.Block[axis-(t.Rank-2)] = wholeAxis
			}
		}
		g.scales[i] = scaleTensor{t, newOperand(t, at(t, row, k)).offset(), o.Block[0], o.Block[1]}
	}
	return g, nil
}

// proposeScaledRelayout first copies what proposeScaled cannot read. "factors" keeps the operands'
// types. "f16" widens FP8, for exact sums, for tensor cores that lack it, and for a ragged K.
func (s solvers) proposeScaledRelayout(op *ir.ScaledMatmul) ([]backend.Choice, error) {
	if err := checkScaled(op); err != nil {
		return nil, err
	}
	var choices []backend.Choice
	offer := func(config string, widen bool) {
		if copies := scaledCopies(op, widen); copies != nil {
			choices = append(choices, backend.Choice{Config: config, Expand: func(g *ir.Graph) {
				op := ir.Clone(op)
				for _, c := range copies {
					t := scaledInputs(op)[c.operand]
					*t = copyOf(g, *t, c.layout)
				}
				g.Add(op)
			}})
		}
	}
	if offer("factors", false); op.A.Type.IsFP8() {
		offer("f16", true)
	}
	if choices == nil {
		return nil, errors.New("the operands' layouts are as good as any")
	}
	return choices, nil
}

func scaledInputs(op *ir.ScaledMatmul) [4]*ir.Tensor {
	return [...]*ir.Tensor{&op.A, &op.B, &op.AScale, &op.BScale}
}

func scaledCopies(op *ir.ScaledMatmul, widen bool) (copies []operandCopy) {
	for i, input := range scaledInputs(op) {
		t := *input
		if i >= 2 {
			if t.Present() && t.Type != ir.F32 {
				copies = append(copies, operandCopy{i, t.As(ir.F32).Packed()})
			}
			continue
		}
		if widen {
			t.Type = ir.F16
		}
		// A ragged dimension cannot have stride 1, and only 16-bit operands may be MN-major.
		alongK, alongMN := t.Rank-1-i, t.Rank-2+i
		axes := []int{alongK, alongMN}
		if op.GroupsK() {
			axes = axes[1:]
		} else if !t.Type.IsHalf() || i == 0 && op.Ends.Present() {
			axes = axes[:1]
		}
		if axis := minStrideAxis(t, axes); widen || !hasAlignedRows(t, axis) {
			copies = append(copies, operandCopy{i, withAlignedRows(t, axis)})
		}
	}
	return copies
}
