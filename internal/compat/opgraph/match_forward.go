package opgraph

import (
	"slices"

	"github.com/tenslet/tenslet/internal/reduction"
)

// fuseAttention replaces each forward or backward attention pattern in the sorted nodes with one node. For attention that is one
// node already, it extracts the bias and masks from the score modifier. It returns nil if nothing matches.
func fuseAttention(nodes []Node, pack *Pack) (result []Node, guards []guard) {
	current := nodes
	for _, node := range nodes {
		for _, match := range patternsEndingIn(node) {
			if !slices.Contains(current, node) {
				break
			}
			m := newMatcher(current, pack)
			if fused := match(m); fused != nil {
				if next := m.replaceWith(current, fused); next != nil && !slices.Contains(next, node) {
					current, result, guards = next, next, append(guards, m.guards...)
				}
			}
		}
	}
	return result, guards
}

// patternsEndingIn lists the patterns rooted at a node. Each returns the fused node, or nil.
func patternsEndingIn(node Node) []func(*matcher) Node {
	switch n := node.(type) {
	case *Matmul:
		if n.A != nil && n.B != nil && n.C != nil && n.C.Rank == 4 {
			return []func(*matcher) Node{func(m *matcher) Node { return m.matchForward(n) }, func(m *matcher) Node { return m.matchBackward(n) }}
		}
	case *Attention:
		if fused := *n; n.ScoreMod != nil {
			return []func(*matcher) Node{func(m *matcher) Node { return m.matchScoreMod(&fused, &fused.AttentionInputs) }}
		}
	case *AttentionBackward:
		if fused := *n; n.ScoreMod != nil {
			return []func(*matcher) Node{func(m *matcher) Node { return m.matchScoreMod(&fused, &fused.AttentionInputs) }}
		}
	}
	return nil
}

// matchScoreMod extracts the bias and masks from the score modifier of node, whose inputs are a.
func (m *matcher) matchScoreMod(node Node, a *AttentionInputs) Node {
	mod := *a.ScoreMod
	a.ScoreMod, m.producers = &mod, mod.producers
	m.extractBiasAndMasks(a, nil)
	return node
}

// matchForward matches last as dropout(softmax(scores))·V.
func (m *matcher) matchForward(last *Matmul) Node {
	a, weights := &Attention{}, m.factorise(last.A)
	scores, rest := m.matchSoftmax(a, weights)
	if scores == nil || !m.matchScores(&a.AttentionInputs, scores, nil) || !overridesMatch(last, a.QueryLengths, nil, a.KeyLengths) {
		return nil
	}
	mask := rest.take(anyTensor)
	if !m.matchDropout(&a.AttentionInputs, mask) || !rest.isScalar() {
		return nil
	}
	a.V, a.O = m.kvSource(last.B), m.scaledOutput(last.C, func(*Tensor) bool { return false })
	if _, ok := producerOf[*Dequantize](m, a.Q); ok && same(a.O.Y, last.C) {
		a.O.Amax = m.amaxOf(is(a.O.Y)) // MXFP8's is spelled as that of the stored O, and taken before the rounding
	}
	a.O.Descale = m.simplified(a.O.Descale.mul(weights.scalars).mul(a.keepProbability()))
	a.P.Amax = m.amaxOf(func(t *Tensor) bool {
		p := m.factorise(t)
		of, rest := m.matchSoftmax(&Attention{}, p)
		if a.Dropout != nil {
			rest.take(is(mask))
		}
		a.P.Descale = p.scalars.mul(a.keepProbability())
		return same(of, scores) && rest.isScalar()
	})
	if a.P.Amax == nil {
		a.P = ScaledOutput{}
	}
	a.RoundsP = last.A.Type.IsFP8()
	a.K, a.KeyPages = m.matchPagedLoad(a.K, a.KeyLengths)
	a.V, a.ValuePages = m.matchPagedLoad(a.V, a.KeyLengths)
	return a
}

// matchDropout matches the mask on the probabilities, if any, as Philox dropout or else as a caller-supplied mask.
func (m *matcher) matchDropout(a *AttentionInputs, mask *Tensor) bool {
	if mask == nil {
		return true
	}
	if random := m.bernoulli(mask); random != nil && mask.SameShape(a.ScoreMod.in.Desc) && random.A > 0 {
		rng := *random
		rng.Y, a.Dropout = nil, &rng // the original node still writes the mask if it is an output
		return true
	}
	a.dropoutMask = mask
	return mask.Rank == 4 && !m.dependsOn(mask, a.ScoreMod.in)
}

// keepProbability is 1 − p for Philox dropout. The fused operation divides by it.
func (a *AttentionInputs) keepProbability() Ratio {
	if a.Dropout == nil {
		return Ratio{}
	}
	return constant(a.Dropout.A)
}

// overridesMatch reports whether a matmul's M, N and K overrides, where set, are these sequence lengths.
func overridesMatch(n *Matmul, mOverride, nOverride, kOverride *Tensor) bool {
	return (n.M == nil || same(n.M, mOverride)) && (n.N == nil || same(n.N, nOverride)) &&
		(n.K == nil || same(n.K, kOverride)) && n.Padding == 0
}

// matchSoftmax finds a softmax among p's factors, and sets a's sinks and statistics. It
// returns the softmax's input, or nil, and the remaining factors.
func (m *matcher) matchSoftmax(a *Attention, p product) (scores *Tensor, rest product) {
	if s, ok := producerOf[*Softmax](m, p.take(func(t *Tensor) bool {
		s, ok := producerOf[*Softmax](m, t)
		return ok && same(s.Y, t)
	})); ok {
		a.Sinks, a.Statistics = s.Sinks, s.Statistics
		return m.source(s.X), p
	}
	terms := p.take(func(t *Tensor) bool { return m.pointwise(t, Exp) != nil })
	inverse := p.take(func(t *Tensor) bool { return m.pointwise(t, Reciprocal) != nil })
	sum, _ := m.operands(inverse, Reciprocal)
	if sum == nil && len(p.divisors) > 0 {
		sum, p.divisors = p.divisors[0], p.divisors[1:]
	}
	shifted, _ := m.operands(terms, Exp)
	scores, rowMax := m.operands(shifted, Sub)
	isRowMax := func(t *Tensor) bool { return same(m.rowReductionInput(t, reduction.Max), scores) }
	isSum := func(t *Tensor) bool { return same(m.rowReductionInput(t, reduction.Sum), terms) }
	if !isRowMax(rowMax) || !isSum(sum) {
		a.Sinks, _ = m.commutedOperands(rowMax, Max, isRowMax)
		sinkTerm, _ := m.commutedOperands(sum, Add, isSum)
		sinkShifted, _ := m.operands(sinkTerm, Exp)
		if sinks, from := m.operands(sinkShifted, Sub); !same(sinks, a.Sinks) || !same(from, rowMax) {
			return nil, p
		}
	}
	a.Statistics = Statistics{Max: ifNotVirtual(rowMax), Sum: ifNotVirtual(sum), InverseSum: ifNotVirtual(inverse)}
	if add, ok := find(m, func(n *Pointwise) bool {
		log, _ := m.commutedOperands(n.Y, Add, is(rowMax))
		of, _ := m.operands(log, Log)
		return n.is(Add) && same(of, sum)
	}); ok {
		a.Stats = add.Y
	}
	return scores, p
}

func ifNotVirtual(t *Tensor) *Tensor {
	if t == nil || t.Virtual {
		return nil
	}
	return t
}

// matchScores matches s as an elementwise function of Scale·QKᵀ. If stats is not nil, the function
// must subtract a per-row statistic, followed only by additions and masks.
func (m *matcher) matchScores(a *AttentionInputs, s *Tensor, stats **Tensor) bool {
	first, ok := producerOf[*Matmul](m, m.findAncestor(s, func(t *Tensor) bool {
		_, ok := producerOf[*Matmul](m, t)
		return ok && t.SameShape(s.Desc)
	}))
	if !ok || first.K != nil || s.Rank != 4 {
		return false
	}
	a.Q, a.K, a.QueryLengths, a.KeyLengths = m.source(first.A), m.source(m.kvSource(first.B).transpose()), first.M, first.N
	if a.K == nil || first.M != nil && !isLengths(first.M, s) || first.N != nil && !isLengths(first.N, s) {
		return false
	}
	scaled := first.C
	for consumers := m.consumers(scaled); len(consumers) == 1 && !same(scaled, s); consumers = m.consumers(scaled) {
		next, factor := m.scaling(consumers[0], scaled)
		// A second by-value scalar costs nothing in the score modifier.
		if next == nil || !next.SameShape(s.Desc) || !a.hostScale().isOne() && slices.ContainsFunc(factor.numerator, isByValue) {
			break
		}
		scaled, a.Scale = next, a.Scale.mul(factor)
	}
	a.ScoreMod = &ScoreMod{Subgraph: Subgraph{m.producers}, in: scaled, out: s}
	m.extractBiasAndMasks(a, stats)
	return (stats == nil || *stats != nil) && !slices.ContainsFunc(a.ScoreMod.inputs(), func(t *Tensor) bool { return m.dependsOn(t, first.C) })
}

func (m *matcher) dependsOn(t, on *Tensor) bool { return m.findAncestor(t, is(on)) != nil }

// additiveStep is a node that adds to the scores, subtracts from them, or masks them.
type additiveStep struct {
	node Node
	// scores is the input that depends on QKᵀ; other is the addend, or the mask's fill value.
	scores, other *Tensor
}

// additiveStep matches t's producer as a step on the scaled QKᵀ, or returns the zero step.
func (m *matcher) additiveStep(t, qk *Tensor) (step additiveStep) {
	switch n, _ := producerOf[elementwise](m, m.source(t)); n := n.(type) {
	case *BandMask:
		step = additiveStep{n, n.X, n.Fill}
	case *Pointwise:
		if n.is(Add) && !m.dependsOn(n.X, qk) {
			step = additiveStep{n, n.B, n.X}
		} else if n.is(Add) || n.is(Sub) || n.is(Select) {
			step = additiveStep{n, n.X, n.B}
		}
	}
	if step.node == nil || same(m.source(t), qk) {
		return additiveStep{}
	}
	for _, in := range without(inputs(step.node), []*Tensor{step.scores}) {
		if m.dependsOn(in, qk) {
			return additiveStep{}
		}
	}
	return step
}

// commutes reports whether step matched and can be reordered with the others, for which a mask must fill with −∞.
func (m *matcher) commutes(step additiveStep) bool {
	if p, ok := step.node.(*Pointwise); step.node == nil || ok && p.Op != Select {
		return ok
	}
	return step.other == nil || m.addGuard([]*Tensor{step.other}, isMinusInfinity)
}

// extractBiasAndMasks moves the commuting steps at the end of a's score modifier into a's own bias, lengths
// and band, whose kernels are faster and skip masked tiles. See matchScores for stats.
func (m *matcher) extractBiasAndMasks(a *AttentionInputs, stats **Tensor) {
	mod, band := a.ScoreMod, band{}
	mod.bypassed = map[Node]*Tensor{}
	var masks []additiveStep
	for step := m.additiveStep(mod.out, mod.in); m.commutes(step); step = m.additiveStep(step.scores, mod.in) {
		p, _ := step.node.(*Pointwise)
		switch {
		case p == nil || p.Op == Select:
			masks = append(masks, step)
		case p.Op == Sub && stats != nil && *stats == nil && isPerRow(step.other, mod.in):
			*stats, mod.bypassed[p] = step.other, step.scores
		case p.Op == Add && a.bias == nil && mod.inlinedProducer(step.other) == nil && step.other.Rank == 4 && step.other.Type.IsFloat() && !step.other.ByValue:
			a.bias, mod.bypassed[p] = step.other, step.scores
		}
	}
	for _, step := range slices.Backward(masks) {
		if m.matchMask(a, &band, step.node) {
			mod.bypassed[step.node] = step.scores
		}
	}
	band.apply(a)
}

// Callers mask a score with −∞, with the lowest float, or (older releases of cudnn-frontend) with −2³⁰.
func isMinusInfinity(values scalarValues) bool { return values[0] <= -1<<30 }
