package attention

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// The forward pass on FP8 wgmma. P is rounded to E4M3. FP8 tensor cores keep only 13 fraction bits
// of a sum, so each tile's PV starts from zero, and is then added to O in f32 (promotion).
//
// FP8 wgmma reads only K-major tiles, so a first kernel transposes V into the workspace. It also permutes
// the keys so that S's accumulator layout is P's operand layout, and the head dimension so that a lane
// has eight adjacent elements of O.
const (
	fp8BlockN = rowBytes
	// P is 2^fp8LogScale·exp(S − staleMax), which a rescale keeps below E4M3's 448.
	fp8LogScale, fp8RescaleThreshold = 7, 1.8
)

var fp8Operands = map[ir.DType]ptx.OperandType{ir.E4M3: ptx.E4M3, ir.E5M2: ptx.E5M2}

// isFP8 reports whether the GEMMs have 8-bit operands.
func (c config) isFP8() bool { return c.Tier == ptx.Hopper && c.OperandTypes[0].IsFP8() }

func checkFP8(a *ir.Attention, limits *gpu.Limits) error {
	switch s := a.Sizes(); {
	case !a.QuantizeP:
		return errors.New("it is for 8-bit floats with quantizep")
	case !limits.Arch.Has(ptx.WarpgroupMMA):
		return fmt.Errorf("it needs sm_%d, and the device is sm_%d", ptx.Hopper, limits.Arch)
	case fp8Operands[a.Q.Type] == "" || fp8Operands[a.K.Type] == "" || fp8Operands[a.V.Type] == "":
		return fmt.Errorf("q, k and v are %v, %v and %v, not e4m3 or e5m2", a.Q.Type, a.K.Type, a.V.Type)
	case a.ModifiesScores() || a.HasDropout() || a.DropoutMask.Present() || !a.IsPadded():
		return errors.New("it takes no bias, score modifier, dropout, or paged or ragged cache")
	case max(s.HeadDim, s.ValueHeadDim) > rowBytes:
		return fmt.Errorf("head dimensions of %d and %d; the most is %d", s.HeadDim, s.ValueHeadDim, rowBytes)
	case s.Queries*s.GroupSize() <= maxDecodeRows || s.Queries == 1:
		return fmt.Errorf("%d queries do not pay for transposing v", s.Queries)
	case !hasVectorRows(a.O, 8):
		return errUnalignedRows(a.O)
	}
	for _, t := range []ir.Tensor{a.Q, a.K, a.V} {
		if !hasVectorRows(t, ir.VectorBytes) || t.Count() == 0 {
			return errUnalignedRows(t)
		}
	}
	return nil
}

func proposeFP8(t gpu.Target, a *ir.Attention) ([]backend.Choice, error) {
	if err := checkFP8(a, t.Limits()); err != nil {
		return nil, err
	}
	l, s := forwardLaunch(a, ptx.Hopper), choiceBuilder{target: t, Choice: backend.Choice{MathMode: backend.PromotedAccum}}
	l.scaleO, l.amax = a.ScaleO, [2]ir.Tensor{a.AmaxO, a.AmaxP}
	transposed := ir.Packed(a.V.Type, a.V.Dims[0], a.V.Dims[1], l.paddedHeadDims()[1], roundUp(l.columns(), fp8BlockN))
	l.operands[3], l.inWorkspace[3], s.Workspace = ir.Tensor{Desc: transposed}, true, transposed.Bytes()
	s.addMemoryBound(transposeVProgram(a, transposed), a.V.Count()+transposed.Bytes())
	return s.choices(s.addLaunches(l))
}

// takesTurns reports whether the kernel has the pingPongMainloop.
func (c config) takesTurns() bool { return c.isFP8() && c.BlockM == 3*ptx.WGMMARows }

// pingPongMainloop is for three warpgroups. Each waits for its own GEMMs, so that PV's sums can have S's
// registers. They take turns at the exponentials, or they would fall into step and all wait for one unit.
// A turn starts in updateMax. On an H200, ending it halfway was 5% faster than after three quarters.
func (s *softmax) pingPongMainloop(m *wgmmaMainloop, scores, acc ptx.Accumulator) {
	b, t := s.b, s.workTile
	t.eachIteration(func() {
		m.waitStreamed(0, t, t.column)
		m.gemmQK(0, t, scores)
		m.waitGEMMs(0)
		m.releaseStreamed(0)
		m.releaseResident(t.isLastIteration())
		s.updateMax(scores, acc)
		p := s.computeP(scores, nil)
		zero := b.Block(2) // which ptxas cannot know, so the arrival waits for half of P
		for _, word := range p[:len(p)/2] {
			zero = zero.And(word.As(ptx.S32))
		}
		b.ArriveNamed(s.turnBarrier(1).Add(zero), 2*ptx.WarpgroupSize)
		m.waitStreamed(1, t, t.column)
		sum := b.NewAccumulator(ptx.F32, acc.N())
		m.gemmPV(1, t, sum, p)
		m.waitGEMMs(0)
		addTo(acc, sum)
		m.releaseStreamed(1)
	})
}

// turnBarrier is the named barrier at which this warpgroup, or with 1 the next, waits for its turn.
func (g *generator) turnBarrier(after int) ptx.Value {
	const first = 4 // after those of clearPadding
	warpgroup := g.warp.Shr(2).Add(after)
	return warpgroup.Lt(g.BlockM/ptx.WGMMARows).Select(warpgroup, 0).Add(first)
}

// tileForFP8 takes three warpgroups if that is estimated to be faster.
func (l *launch) tileForFP8(limits *gpu.Limits) error {
	l.HeadDims, l.BlockM, l.BlockN = l.paddedHeadDims(), 2*ptx.WGMMARows, fp8BlockN
	taller := *l
	if taller.BlockM = 3 * ptx.WGMMARows; taller.seconds(limits) < l.seconds(limits) {
		*l = taller
	}
	l.Stages = l.stages(limits.SharedBytes)
	return l.checkLayouts()
}

// packFP8 converts P to the A operand: a lane's columns of two adjacent accumulator tiles are four adjacent k.
func packFP8(p ptx.Accumulator) (words []ptx.Value) {
	for column := 0; column < p.N(); column += 16 {
		for half := range 2 {
			words = append(words, kernel.Pack(ir.E4M3, slices.Concat(p.Pair(column, half), p.Pair(column+8, half))...)...)
		}
	}
	return words
}

// storeFP8 is store for the permuted columns of O, with its scale and amax.
func (t *workTile) storeFP8(acc ptx.Accumulator, scales [2]ptx.Value) {
	b, out, how := t.b, &t.p.Outputs[1], t.Outputs[1]
	scaleO, amax, first := optionalFloat(b, &t.p.ScaleO, 1), b.Const(ptx.U32, 0), t.quadLane().Mul(8)
	for half, scale := range scales {
		row := t.row(half)
		to := ptx.Global(out.at(t.batch, t.head, row, first))
		room := row.Lt(b.Param(&t.p.Rows.Max)).Select(b.Param(&t.p.HeadDims[1]).Sub(first), 0)
		for at, values := 0, acc.Row(half); at < len(values); at += 8 {
			var scaled []ptx.Value
			for _, x := range values[at:][:8] {
				x = row.Lt(t.rowLimit).Select(x.Mul(scale), 0)
				amax, scaled = x.As(ptx.U32).And(math.MaxInt32).Max(amax), append(scaled, x.Mul(scaleO))
			}
			words := kernel.Pack(how.Type, scaled...)
			b.When(room.Gt(4*at), func() { kernel.StoreWords(to.Plus(4*at*how.Type.Size()), 8*how.Type.Size(), words...) })
		}
	}
	t.raiseAmax(0, amax)
}

// raiseAmax raises AmaxO or AmaxP to the greatest of the warp's magnitudes, which with NaN above them are ordered as their bits are.
func (t *workTile) raiseAmax(which int, bits ptx.Value) {
	to := t.b.Param(&t.p.Amax[which])
	bits = kernel.WarpReduce(kernel.WarpSize, func(a, b []ptx.Value) []ptx.Value { return []ptx.Value{a[0].Max(b[0])} }, bits)[0]
	t.b.When(to.Ne(0).And(t.b.Lane().Eq(0)), func() { ptx.Global(to).Reduce("max", bits) })
}

// transposeV is the kernel that writes Vᵀ, with zeros past the lengths, and zeroes the
// amaxes. A block takes fp8BlockN keys, and a thread 16 of them by four of the head dimension.
type transposeV struct{}

type transposeVParams struct {
	V, Transposed        view
	Amax                 [2]gpu.Pointer
	Keys                 seqLen
	HeadDim, PaddedDim   int32
	BlocksPerHead, Heads kernel.Divisor
}

func (transposeV) Name() string { return "attention_transpose_v" }

func (transposeV) Generate(b *ptx.Builder, p *transposeVParams) {
	b.Threads = fp8BlockN / 16 * rowBytes / 4
	b.WaitForPriorGrids()
	for i := range p.Amax {
		amax := b.Param(&p.Amax[i])
		b.When(amax.Ne(0).And(b.Block(0).Or(b.Thread()).Eq(0)), func() { ptx.Global(amax).Store(b.Int(0)) })
	}
	heads, block := p.BlocksPerHead.DivMod(b.Block(0))
	batch, head := p.Heads.DivMod(heads)
	// A warp reads 32 bytes of each of 64 keys, and so writes 64 bytes of each of 32 rows.
	group, word := b.Thread().Shr(5).And(3), b.Thread().And(7)
	dim, key := group.MulAdd(8, word).Mul(4), block.Mul(fp8BlockN).Add(b.Thread().Shr(7).MulAdd(4, b.Lane().Shr(3)).Mul(16))
	b.ReturnIf(dim.Ge(b.Param(&p.PaddedDim)))
	from, room := p.V.at(batch, head, key, dim), dim.Lt(b.Param(&p.HeadDim)).Select(p.Keys.of(batch).Sub(key), 0)
	var rows [4][]ptx.Value
	for lane := range 4 { // of a quad
		var w [4]ptx.Value
		for i := range w {
			at := 2*lane + i/2*8 + i%2
			w[i] = ptx.Global(p.V.advance(from, 2, b.Int(at))).ReadOnly().LoadOr(ptx.U32, 1, room.Gt(at), 0)[0]
		}
		for i, interleave := range []int{0x5140, 0x7362} {
			low, high := w[0].Permute(w[1], interleave), w[2].Permute(w[3], interleave)
			rows[2*i], rows[2*i+1] = append(rows[2*i], low.Permute(high, 0x5410)), append(rows[2*i+1], low.Permute(high, 0x7632))
		}
	}
	// Element 8t + 2j + e of a group of 32 is row 8j + 2t + e.
	first := group.Mul(32).Add(word.And(1).Mul(16)).Add(word.And(6))
	for i, words := range rows {
		ptx.Global(p.Transposed.at(batch, head, first.Add(i/2*8+i%2), key)).Store(words...)
	}
}

func transposeVProgram(a *ir.Attention, transposed ir.Desc) gpu.Step {
	s, blocks := a.Sizes(), transposed.Dims[3]/fp8BlockN
	return &gpu.Program[transposeVParams]{
		Kernel: transposeV{}, Grid: gpu.Grid{s.Batch * s.KVHeads * blocks},
		Params: transposeVParams{
			HeadDim: int32(s.ValueHeadDim), PaddedDim: int32(transposed.Dims[2]),
			BlocksPerHead: kernel.NewDivisor(blocks), Heads: kernel.NewDivisor(s.KVHeads),
		},
		Bind: func(p *transposeVParams, f *backend.Frame) error {
			p.V, p.Transposed, p.Keys = viewOf(&a.V, f), viewAt(gpu.PointerOf(f.Workspace), &transposed), seqLen{viewOf(&a.KeyLengths, f), int32(s.Keys)}
			p.Amax = [2]gpu.Pointer{gpu.PointerOf(f.Pointer(&a.AmaxO)), gpu.PointerOf(f.Pointer(&a.AmaxP))}
			return nil
		},
	}
}
