package opgraph

import (
	"math"
	"slices"

	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/reduction"
)

// raise replaces each attention that scheduled nodes spell out, forward or
// backward, with one node. It returns nil if there is none.
func raise(nodes []Node, pack *Pack) (raised []Node, assumptions []assumption) {
	writers, _ := writersOf(nodes) // the graph has been checked
	for _, node := range nodes {
		last, ok := node.(*Matmul)
		if !ok || last.C.Rank != 4 {
			continue
		}
		for _, match := range []func(*matcher, *Matmul) Node{(*matcher).forward, (*matcher).backward} {
			m := &matcher{nodes: nodes, writers: writers, pack: pack}
			fused := match(m, last)
			if fused == nil {
				continue
			}
			if raised = m.withRaised(fused); raised != nil && !slices.Contains(raised, node) {
				if again, more := raise(raised, pack); again != nil {
					return again, append(m.assumptions, more...)
				}
				return raised, m.assumptions
			}
		}
	}
	return nil, nil
}

// forward matches last as dropout(softmax(scores))·V.
func (m *matcher) forward(last *Matmul) Node {
	a := &Attention{O: last.C}
	weights := m.factorise(last.A)
	scores, stats := m.softmax(weights.base)
	a.V, a.Stats, a.dropout = m.source(last.B), stats, weights.mask
	if scores == nil || !m.scores(&a.Attending, scores, nil) || !bounds(last, a.QueryLengths, nil, a.KeyLengths) {
		return nil
	}
	m.assumeProduct(weights.numbers, a.kept())
	return a
}

// kept is the probability that dropout keeps a weight.
func (a *Attending) kept() float64 {
	if a.dropout == nil {
		return 1
	}
	return a.dropout.A
}

// assumeProduct assumes that the numbers times factor make 1, as nearly as F32 can.
func (m *matcher) assumeProduct(factors []*Tensor, factor float64) {
	m.assumptions = append(m.assumptions, assumption{factors, func(values numbers) bool {
		total := factor
		for _, v := range values[:len(factors)] {
			total *= v
		}
		return math.Abs(total-1) < 1e-5
	}})
}

// bounds reports whether a matmul's true sizes, if it has any, are these lengths.
// The rows must have theirs, or those past it would not be 0.
func bounds(n *Matmul, rows, columns, depth *Tensor) bool {
	return (n.Rows == nil && rows == nil || same(n.Rows, rows)) && (n.Columns == nil || same(n.Columns, columns)) &&
		(n.Depth == nil || same(n.Depth, depth)) && n.Padding == 0
}

// softmax returns what p is the softmax of, and the tensor that takes its ln Σ exp, if any.
func (m *matcher) softmax(p *Tensor) (scores, stats *Tensor) {
	if s, ok := writerOf[*Softmax](m, p); ok && same(s.Y, p) {
		return m.source(s.X), s.Stats
	}
	terms, sum := m.operands(p, Div)
	if terms == nil {
		var inverse *Tensor
		terms, inverse = m.either(p, Mul, func(t *Tensor) bool { return m.pointwise(t, Reciprocal) != nil })
		sum, _ = m.operands(inverse, Reciprocal)
	}
	shifted, _ := m.operands(terms, Exp)
	scores, peak := m.operands(shifted, Sub)
	if !same(m.rowwise(sum, reduction.Sum), terms) || !same(m.rowwise(peak, reduction.Max), scores) {
		return nil, nil
	}
	if add, ok := find(m, func(n *Pointwise) bool {
		log, _ := m.either(n.Y, Add, func(t *Tensor) bool { return same(t, peak) })
		of, _ := m.operands(log, Log)
		return n.is(Add) && same(of, sum)
	}); ok {
		stats = add.Y
	}
	return scores, stats
}

// scores matches s as Scale·Q·Kᵀ followed, in any order, by a bias, masks and,
// if stats is not nil, the subtraction of each row's statistic.
func (m *matcher) scores(a *Attending, s *Tensor, stats **Tensor) bool {
	var masks []*Tensor
	for {
		if choice := m.pointwise(s, Select); choice != nil && choice.B.ByValue {
			m.assumptions = append(m.assumptions, assumption{[]*Tensor{choice.B}, isMinusInfinity})
			s, masks = m.source(choice.X), append(masks, choice.T)
		} else if rest, statistic := m.operands(s, Sub); rest != nil && stats != nil && *stats == nil {
			s, *stats = rest, statistic
		} else if bias, rest := m.either(s, Add, m.leadsToProduct); rest != nil && a.Bias == nil {
			s, a.Bias = rest, bias
		} else {
			break
		}
	}
	if rest, scale := m.either(s, Mul, isNumber); rest != nil {
		s, a.Scale = rest, scale
	}
	first, ok := writerOf[*Matmul](m, s)
	if !ok || stats != nil && *stats == nil || !m.masks(a, masks, first.C) {
		return false
	}
	a.Q, a.K = m.source(first.A), m.source(first.B.transpose())
	return bounds(first, a.QueryLengths, a.KeyLengths, nil)
}

// Callers hide a score with −Inf or with the lowest float.
func isMinusInfinity(values numbers) bool { return values[0] <= -1e30 }

// leadsToProduct tells the scores from a bias.
func (m *matcher) leadsToProduct(t *Tensor) bool {
	for t != nil {
		if _, ok := writerOf[*Matmul](m, t); ok {
			return true
		}
		p, ok := writerOf[*Pointwise](m, t)
		switch {
		case !ok || p.Op == Index:
			return false
		case p.X.ByValue:
			t = m.source(p.B)
		default:
			t = m.source(p.X)
		}
	}
	return false
}

// backward matches last as dQ = dS·K, where, with the mask and the numbers a and b only under dropout,
//
//	P  = exp(scores − stats)
//	dS = P∘(mask∘(dO·Vᵀ) − a·rowsum(dO∘O))·b·Scale
//
// and finds dK = dSᵀ·Q and dV = (P∘mask·b)ᵀ·dO beside it.
func (m *matcher) backward(last *Matmul) Node {
	a := &AttentionBackward{}
	slope := m.factorise(last.A)
	difference, weights := m.either(slope.base, Mul, func(t *Tensor) bool { return m.pointwise(t, Exp) != nil })
	shifted, _ := m.operands(weights, Exp)
	if shifted == nil || slope.mask != nil || !m.scores(&a.Attending, shifted, &a.Stats) || !same(m.source(last.B), a.K) ||
		!bounds(last, a.QueryLengths, nil, a.KeyLengths) {
		return nil
	}
	rescale := slope.numbers
	if i := slices.IndexFunc(rescale, func(t *Tensor) bool { return same(t, a.Scale) }); i >= 0 {
		rescale = slices.Delete(slices.Clone(rescale), i, i+1)
	} else if a.Scale != nil {
		return nil
	}
	if !m.difference(a, difference, rescale) || !m.gradients(a, last, weights) {
		return nil
	}
	m.assumeProduct(rescale, a.kept())
	if sum, ok := find(m, func(r *Reduction) bool {
		unscaled := m.factorise(r.X)
		return r.Kind == reduction.Sum && a.Bias != nil && r.Y.SameShape(a.Bias.Desc) &&
			same(unscaled.base, slope.base) && unscaled.mask == nil && slices.EqualFunc(unscaled.numbers, rescale, same)
	}); ok {
		a.DBias = sum.Y
	}
	return a
}

// difference matches t as mask∘(dO·Vᵀ) − a·rowsum(dO∘O), where a undoes rescale.
func (m *matcher) difference(a *AttentionBackward, t *Tensor, rescale []*Tensor) bool {
	left, right := m.operands(t, Sub)
	slopes, sums := m.factorise(left), m.factorise(right)
	second, ok := writerOf[*Matmul](m, slopes.base)
	if !ok || len(slopes.numbers) > 0 || sums.mask != nil || !bounds(second, a.QueryLengths, a.KeyLengths, nil) {
		return false
	}
	a.DO, a.V, a.dropout = m.source(second.A), m.source(second.B.transpose()), slopes.mask
	a.O, _ = m.either(m.rowwise(sums.base, reduction.Sum), Mul, func(t *Tensor) bool { return same(t, a.DO) })
	m.assumeProduct(slices.Concat(sums.numbers, rescale), 1)
	m.scratch = append(m.scratch, right)
	return a.O != nil
}

// gradients finds where the three gradients end up.
func (m *matcher) gradients(a *AttentionBackward, last *Matmul, weights *Tensor) bool {
	keys, okKeys := find(m, func(n *Matmul) bool {
		return same(m.source(n.A.transpose()), m.source(last.A)) && same(m.source(n.B), a.Q)
	})
	var kept product
	values, okValues := find(m, func(n *Matmul) bool {
		kept = m.factorise(n.A.transpose())
		return same(kept.base, weights) && kept.mask == a.dropout && same(m.source(n.B), a.DO)
	})
	if !okKeys || !okValues || !bounds(keys, a.KeyLengths, nil, a.QueryLengths) || !bounds(values, a.KeyLengths, nil, a.QueryLengths) {
		return false
	}
	m.assumeProduct(kept.numbers, a.kept())
	// With ragged keys, the vendor keeps each query head's share of their gradients in real tensors.
	shares := func(t *Tensor) bool { return t.Offsets != nil && t.Dims[1] != a.K.Dims[1] }
	a.DQ, a.DK, a.DV = m.destination(last.C, last.C.Type == ir.F32), m.destination(keys.C, shares(keys.C)), m.destination(values.C, shares(values.C))
	return true
}

// destination follows a gradient through the sum over a group's heads and a
// conversion. It stops at a real tensor, unless that may be an accumulator.
func (m *matcher) destination(t *Tensor, accumulator bool) *Tensor {
	if !t.Virtual && !accumulator {
		return t
	}
	next := t
	if sum, ok := find(m, func(r *Reduction) bool { return r.Kind == reduction.Sum && same(r.X, t) && onlyHeadsDiffer(t, r.Y) }); ok {
		next = sum.Y
	} else if cast, ok := find(m, func(p *Pointwise) bool { return p.is(Identity) && same(p.X, t) && p.Y.SameShape(t.Desc) }); ok {
		next = cast.Y
	}
	if next.UID == t.UID {
		return t
	}
	m.scratch = append(m.scratch, t)
	return m.destination(next, false)
}

func onlyHeadsDiffer(a, b *Tensor) bool {
	dims := a.Dims
	dims[1] = b.Dims[1]
	return dims == b.Dims
}
