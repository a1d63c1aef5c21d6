package opgraph

import (
	"math"
	"slices"

	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
)

// MXFP8 attention is attention on dequantised operands. Q and K have their blocks along the head dimension, and V along the
// sequence. A backward pass is given Q, K and dO quantised both ways, so it is not one fused operation.

// mxBlock is how cudnn-frontend describes the blocks of all of them, also those that run down the columns.
var mxBlock = []int{1, 32}

// attentionBlock returns n's true block sizes, and whether its scales are stored as quantize.UnswizzleStacked reads them.
func (n *Dequantize) attentionBlock() (block []int, stacked bool) {
	if n.X.Rank != 4 || !n.Scale.Swizzled || !slices.Equal(n.Block, mxBlock) {
		return n.Block, false
	}
	if _, _, err := blockingOf(n.X, n.Y, n.Scale, n.Block, true); err == nil {
		return n.Block, false
	}
	return []int{mxBlock[1], 1}, n.X.Strides[2] != 1 // otherwise it is the transpose of K or V
}

// withDequantizedAttention gives the block scales of each Attention nodes of their own.
func withDequantizedAttention(nodes []Node) []Node {
	for i, node := range nodes {
		a, ok := node.(*Attention)
		if !ok || a.BlockScales == [3]*Tensor{} {
			continue
		}
		plain, uid := *a, int64(0)
		var before []Node
		for j, operand := range []**Tensor{&plain.Q, &plain.K, &plain.V} {
			uid = unusedUID(nodes, uid+1)
			wide := &Tensor{Desc: (*operand).As(ir.F32), UID: uid, Virtual: true}
			before, *operand = append(before, &Dequantize{*operand, a.BlockScales[j], wide, mxBlock}), wide
		}
		plain.BlockScales = [3]*Tensor{}
		return withDequantizedAttention(slices.Concat(nodes[:i], before, []Node{&plain}, nodes[i+1:]))
	}
	return nodes
}

// unusedUID is the first from uid on that no tensor has.
func unusedUID(nodes []Node, uid int64) int64 {
	used := map[int64]bool{}
	for _, n := range nodes {
		for _, t := range append(inputs(n), outputs(n)...) {
			used[t.UID] = true
		}
	}
	for used[uid] {
		uid++
	}
	return uid
}

// isMXFP8 reports whether Q, K and V were all dequantised from FP8 by powers of two, so that bf16 holds them.
func (a *AttentionInputs) isMXFP8(t *translator) bool {
	return !slices.ContainsFunc([]*Tensor{a.Q, a.K, a.V}, func(x *Tensor) bool {
		q, ok := t.quantized[x.UID]
		return !ok || !q.x.Type.IsFP8() || q.scale.Type != ir.U8
	})
}

// maskedExp is P = exp(X), where X is the scores minus Stats. As in the fused kernels, it is 0 in a row that sees no key.
type maskedExp struct{ X, Stats, Y *Tensor }

func (n *maskedExp) tensors() (in, out []*Tensor) { return []*Tensor{n.X, n.Stats}, []*Tensor{n.Y} }

func (n *maskedExp) emit(t *translator) error {
	f := t.formula(n.Y.Desc)
	isEmpty := f.read("", n.Stats).Apply(expr.Equal, f.Const(math.Inf(-1)))
	f.write(n.Y, isEmpty.Select(f.Const(0), f.read("", n.X).Apply(expr.Exp)))
	return f.finish("attention backward")
}

// maskedExp matches the probabilities of a backward pass in MXFP8.
func (m *matcher) maskedExp(node Node) *maskedExp {
	p, ok := node.(*Pointwise)
	if !ok || !p.is(Exp) || p.X == nil || p.Y == nil {
		return nil
	}
	scores, stats := m.operands(p.X, Sub)
	if scores == nil || !isPerRow(stats, scores) || stats.Virtual {
		return nil
	}
	if _, ok := find(m, func(n *Dequantize) bool { _, stacked := n.attentionBlock(); return stacked }); !ok {
		return nil
	}
	return &maskedExp{p.X, stats, p.Y}
}
