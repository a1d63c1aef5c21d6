package lower

import (
	"cmp"
	"fmt"
	"math"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
)

// UnfusedAttention computes attention with matmuls, maps and reductions that materialise
// the whole score matrix, for a device with no fused kernel. Its memory is quadratic
// in the sequence length, so a device must opt in. The solvers' names are stored.
func UnfusedAttention() []backend.Solver {
	return []backend.Solver{
		unfusedSolver("lower.scores", nil, (*ir.Attention).CheckPlain, attentionForward),
		unfusedSolver("lower.scores-backward", nil, (*ir.AttentionBackward).CheckLowered, attentionBackward),
	}
}

// CompactAttention is UnfusedAttention for many short sequences, with one head in each vector lane.
func CompactAttention() []backend.Solver {
	headsInnermost := []int{2, 3, 0, 1}
	return []backend.Solver{
		unfusedSolver("lower.compact-scores", headsInnermost, func(a *ir.Attention) error {
			return cmp.Or(checkCompact(a.Sizes()), a.CheckPlain())
		}, attentionForward),
		unfusedSolver("lower.compact-scores-backward", headsInnermost, func(a *ir.AttentionBackward) error {
			return cmp.Or(checkCompact(a.Sizes()), a.CheckLowered())
		}, attentionBackward),
	}
}

func checkCompact(s ir.AttentionSizes) error {
	const manyHeads, fewScores, fewProducts = 64, 256, 1024
	if scores := s.Queries * s.Keys; s.Batch*s.Heads < manyHeads || scores > fewScores || scores*max(s.HeadDim, s.ValueHeadDim) > fewProducts {
		return fmt.Errorf("there are %d heads of %d×%d scores; it takes at least %d heads, of up to %d scores and %d multiply-adds in a matmul",
			s.Batch*s.Heads, s.Queries, s.Keys, manyHeads, fewScores, fewProducts)
	}
	return nil
}

func unfusedSolver[O ir.Op](name string, order []int, check func(O) error, expand func(g *ir.Graph, op O, order []int)) backend.Solver {
	return backend.SolverOf(name, 1, func(op O) ([]backend.Choice, error) {
		if err := check(op); err != nil {
			return nil, err
		}
		return []backend.Choice{{Expand: func(g *ir.Graph) { expand(g, op, order) }}}, nil
	})
}

// unfused holds what forward and backward share. Its tensors are
// [batch, heads, length, …], with K and V repeated for each head.
type unfused struct {
	rowReducer
	in      *ir.AttentionInputs
	operand ir.DType
	q, k, v ir.Tensor
	// dropoutScale multiplies P: 0 where it is dropped, and otherwise 1/(1 − p).
	dropoutScale elementFunc
}

func newUnfused(g *ir.Graph, in *ir.AttentionInputs, order []int) *unfused {
	s := &unfused{rowReducer: rowReducer{Graph: g, shape: in.ScoresDesc(), axes: ir.AxesOf(3), order: order}, in: in, operand: in.Q.Type}
	if s.operand.IsFP8() {
		s.operand = ir.BF16
	}
	s.q, s.k, s.v = s.expandAndMask(in.Q, in.QueryLengths), s.expandAndMask(in.K, in.KeyLengths), s.expandAndMask(in.V, in.KeyLengths)
	s.dropoutScale = func(m *ir.MapBuilder) expr.Value { return m.ReadOr(in.DropoutMask, 1) }
	if in.HasDropout() {
		uniform := g.Temp(s.shape.As(ir.F32))
		g.Add(&ir.Random{Out: uniform, B: ir.Fixed(1), RNG: in.RNG})
		s.dropoutScale = func(m *ir.MapBuilder) expr.Value {
			p := m.Scalar(in.Dropout).Add(readScalar(m, in.DeviceDropout, 0))
			return m.Read(uniform).Apply(expr.Less, p).Select(m.Const(0), m.ReadOr(in.DropoutMask, 1).Div(m.Const(1).Sub(p)))
		}
	}
	return s
}

func readScalar(m *ir.MapBuilder, t ir.Tensor, absent float64) expr.Value {
	if !t.Present() {
		return m.Const(absent)
	}
	return m.ReadOne(t)
}

// length reads a sequence's length, clamped to [0, all], in a formula of the given rank.
func length(m *ir.MapBuilder, lengths ir.Tensor, rank, all int) expr.Value {
	limit := m.Scalar(ir.Fixed(float64(all)))
	if !lengths.Present() {
		return limit
	}
	for lengths.Rank < rank {
		lengths = lengths.Insert(1, 1)
	}
	return m.Read(lengths).ReLU().Apply(expr.Min, limit)
}

// byGroup views [batch, heads, …] as [batch, KV heads, heads in a group, …].
func (s *unfused) byGroup(t ir.Tensor) ir.Tensor {
	kvHeads := s.in.Sizes().KVHeads
	group := t.Dims[1] / max(kvHeads, 1)
	t = t.Insert(2, group)
	t.Dims[1], t.Strides[2], t.Strides[1] = kvHeads, t.Strides[1], t.Strides[1]*group
	return t
}

// expandAndMask copies an operand, repeated for each query head, with zeros
// in the rows past the lengths, which may hold anything.
func (s *unfused) expandAndMask(t, lengths ir.Tensor) ir.Tensor {
	if s.order != nil && !lengths.Present() && t.Type == s.operand && t.Dims[1] == s.shape.Dims[1] {
		return t // a compact matmul transposes it in the cache
	}
	out := s.Temp(ir.Packed(s.operand, t.Dims[0], s.shape.Dims[1], t.Dims[2], t.Dims[3]))
	store(s.Graph, s.byGroup(out), func(m *ir.MapBuilder) expr.Value {
		return m.Index(3).Apply(expr.Less, length(m, lengths, 5, t.Dims[2])).Select(m.Read(s.byGroup(t)), m.Const(0))
	})
	return out
}

// matmul returns a·b in the compute type.
func (s *unfused) matmul(a, b ir.Tensor) ir.Tensor {
	c := s.Temp(ir.Packed(s.shape.Type, a.Dims[0], a.Dims[1], a.Dims[2], b.Dims[3]))
	s.Add(&ir.Matmul{A: a, B: b, C: c})
	return c
}

// unmasked is 1 where the current score is not masked.
func (s *unfused) unmasked(m *ir.MapBuilder) expr.Value {
	diagonal, key := m.Index(2), m.Index(3)
	queries, keys := length(m, s.in.QueryLengths, 4, s.shape.Dims[2]), length(m, s.in.KeyLengths, 4, s.shape.Dims[3])
	seen := diagonal.Apply(expr.Less, queries).Mul(key.Apply(expr.Less, keys))
	if s.in.Causal == ir.BottomRight {
		diagonal = diagonal.Add(keys).Sub(queries)
	}
	if s.in.Diagonal != 0 {
		diagonal = diagonal.Add(m.Scalar(ir.Fixed(float64(s.in.Diagonal))))
	}
	if s.in.Causal != ir.NotCausal {
		seen = seen.Mul(key.Apply(expr.LessEqual, diagonal))
	}
	if s.in.Window > 0 {
		seen = seen.Mul(diagonal.Sub(m.Scalar(ir.Fixed(float64(s.in.Window)))).Apply(expr.Less, key))
	}
	return seen
}

// modified returns the score modifier's results, or without one Scale·QKᵀ.
func (s *unfused) modified() []ir.Tensor {
	qk := s.matmul(s.q, s.k.Transposed())
	results := []ir.Tensor{store(s.Graph, s.Temp(s.shape), func(m *ir.MapBuilder) expr.Value {
		return m.Read(qk).Mul(m.Scalar(s.in.Scale).Mul(readScalar(m, s.in.DescaleQ, 1)).Mul(readScalar(m, s.in.DescaleK, 1)))
	})}
	if s.in.ScoreMod.Empty() {
		return results
	}
	modify := &ir.Map{Formula: *s.in.Modifier()}
	modify.In = append(results, modify.In...)
	for range modify.Program.Results {
		modify.Out = append(modify.Out, s.Temp(s.shape))
	}
	s.Add(modify)
	return modify.Out
}

// masked returns S.
func (s *unfused) masked(modified ir.Tensor) ir.Tensor {
	return store(s.Graph, s.Temp(s.shape), func(m *ir.MapBuilder) expr.Value {
		return s.unmasked(m).Select(m.Affine(m.Read(modified), ir.Tensor{}, s.in.Bias), m.Const(math.Inf(-1)))
	})
}

// withSinks combines a row statistic with the row's attention sink, if there are any.
func (s *unfused) withSinks(own, sinks ir.Tensor, combine func(m *ir.MapBuilder, sink expr.Value) expr.Value) ir.Tensor {
	if !sinks.Present() {
		return own
	}
	return store(s.Graph, s.Temp(own.Desc), func(m *ir.MapBuilder) expr.Value {
		exists := m.Index(2).Apply(expr.Less, length(m, s.in.QueryLengths, 4, s.shape.Dims[2]))
		return combine(m, exists.Select(m.Read(perRow(sinks)), m.Const(math.Inf(-1))))
	})
}

// shiftedExp is exp(S − shift), and 0 for a masked key.
func shiftedExp(m *ir.MapBuilder, score expr.Value, shift ir.Tensor) expr.Value {
	return score.Apply(expr.Equal, m.Const(math.Inf(-1))).Select(m.Const(0), score.Sub(m.Read(shift)).Apply(expr.Exp))
}

func attentionForward(g *ir.Graph, a *ir.Attention, order []int) {
	s := newUnfused(g, &a.AttentionInputs, order)
	masked := s.masked(s.modified()[0])
	scoreMax := s.reduce(ir.Max, s.perRow(), func(m *ir.MapBuilder) expr.Value { return m.Read(masked) })
	rowMax := s.withSinks(scoreMax, a.Sinks, func(m *ir.MapBuilder, sink expr.Value) expr.Value { return m.Read(scoreMax).Apply(expr.Max, sink) })
	own := s.sum(func(m *ir.MapBuilder) expr.Value { return shiftedExp(m, m.Read(masked), rowMax) })
	sum := s.withSinks(own, a.Sinks, func(m *ir.MapBuilder, sink expr.Value) expr.Value {
		return m.Read(own).Add(shiftedExp(m, sink, rowMax))
	})
	inverse := func(m *ir.MapBuilder) expr.Value { return m.Read(sum).Select(m.Const(1).Div(m.Read(sum)), m.Const(0)) }
	dropped := store(g, s.Temp(s.shape.As(s.operand)), func(m *ir.MapBuilder) expr.Value { return shiftedExp(m, m.Read(masked), rowMax).Mul(s.dropoutScale(m)) })
	pv := s.matmul(dropped, s.v)
	store(g, a.O, func(m *ir.MapBuilder) expr.Value { return m.Read(pv).Mul(inverse(m)).Mul(readScalar(m, a.DescaleV, 1)) })
	m := ir.NewMapBuilder(rowMax.Desc)
	m.Write(perRow(a.LogSumExp), m.Read(rowMax).Add(m.Read(sum).Apply(expr.Log)))
	m.Write(perRow(a.Max), m.Read(rowMax))
	m.Write(perRow(a.InverseSum), inverse(m))
	if statistics := m.Map(); len(statistics.Out) > 0 {
		g.Add(statistics)
	}
}

// perRow gives statistics the rank of the scores.
func perRow(t ir.Tensor) ir.Tensor {
	if !t.Present() {
		return t
	}
	return t.Insert(3, 1)
}

// renormalised divides a row of p by its own sum if its log-sum-exp reaches ir.LargeLogSumExp.
func (s *unfused) renormalised(p elementFunc, logSumExp ir.Tensor) elementFunc {
	sum := s.sum(p)
	return func(m *ir.MapBuilder) expr.Value {
		fine := m.Read(logSumExp).Apply(expr.Abs).Apply(expr.Less, m.Const(ir.LargeLogSumExp))
		return fine.Select(p(m), m.Read(sum).Select(p(m).Div(m.Read(sum)), p(m)))
	}
}

func attentionBackward(g *ir.Graph, a *ir.AttentionBackward, order []int) {
	s := newUnfused(g, &a.AttentionInputs, order)
	modified := s.modified()
	masked, dOut := s.masked(modified[0]), s.expandAndMask(a.DO, a.QueryLengths)
	p := func(m *ir.MapBuilder) expr.Value { return shiftedExp(m, m.Read(masked), perRow(a.LogSumExp)) }
	if a.ModifiesScores() {
		p = s.renormalised(p, perRow(a.LogSumExp))
	}
	delta := rowReducer{Graph: g, shape: a.O.As(s.shape.Type), axes: ir.AxesOf(3), order: order}.sum(func(m *ir.MapBuilder) expr.Value { return m.Read(a.O).Mul(m.Read(a.DO)) })
	dP := s.matmul(dOut, s.v.Transposed())
	dScores := store(g, s.Temp(s.shape), func(m *ir.MapBuilder) expr.Value {
		inner := m.Read(dP).Mul(s.dropoutScale(m)).Mul(readScalar(m, a.DescaleV, 1)).Sub(m.Read(delta).Mul(readScalar(m, a.DescaleO, 1)))
		return p(m).Select(p(m).Mul(inner).Mul(readScalar(m, a.DescaleDO, 1)), m.Const(0))
	})
	if a.DBias.Present() {
		m := ir.NewMapBuilder(s.shape)
		g.Add(m.Reduce(ir.Sum, a.DBias, m.Read(dScores)))
	}
	if a.AmaxDS.Present() {
		g.Add(absMax(a.AmaxDS, store(g, s.Temp(s.shape), func(m *ir.MapBuilder) expr.Value { return m.Read(dScores).Mul(m.Scalar(a.Scale)) })))
	}
	rounded := store(g, s.Temp(s.shape.As(s.operand)), func(m *ir.MapBuilder) expr.Value {
		if !a.HasDerivative() {
			return m.Read(dScores)
		}
		return p(m).Select(m.Read(dScores).Mul(m.Read(modified[1])), m.Const(0))
	})
	dropped := store(g, s.Temp(rounded.Desc), func(m *ir.MapBuilder) expr.Value { return p(m).Mul(s.dropoutScale(m)) })
	s.reduceGradient(a.DQ, s.matmul(rounded, s.k), a.Scale, a.DescaleK)
	s.reduceGradient(a.DK, s.matmul(rounded.Transposed(), s.q), a.Scale, a.DescaleQ)
	s.reduceGradient(a.DV, s.matmul(dropped.Transposed(), dOut), ir.Fixed(1), a.DescaleDO)
}

// reduceGradient scales each head's gradient into out, summing over a group if out has only the KV heads.
func (s *unfused) reduceGradient(out, byHead ir.Tensor, scale ir.Scalar, descale ir.Tensor) {
	terms := s.byGroup(byHead)
	m := ir.NewMapBuilder(terms.Desc)
	s.Add(m.Reduce(ir.Sum, s.byGroup(out), m.Read(terms).Mul(m.Scalar(scale)).Mul(readScalar(m, descale, 1))))
}
