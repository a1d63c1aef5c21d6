package opgraph

import (
	"slices"

	"github.com/tenslet/tenslet/internal/reduction"
)

// cuDNN's attention engines match a pattern and run a fixed kernel, so cudnn-frontend gets
// away with some nodes that do not describe what that kernel computes.

// canonicalise rewrites such nodes, in a topologically sorted graph, into what the kernel computes.
func canonicalise(nodes []Node) ([]Node, error) {
	m, changed := newMatcher(nodes, nil), false
	rewritten := slices.Clone(nodes)
	for i, node := range nodes {
		if masked := m.maskedExp(node); masked != nil {
			rewritten[i], changed = masked, true
		}
		r, ok := node.(*Reduction)
		if !ok || r.X == nil || r.Y == nil {
			continue
		}
		if gradient := m.sinkGradient(r); gradient != nil {
			rewritten[i], changed = gradient, true
		} else if consumer := m.maxWithSink(r); consumer != nil {
			row, narrow := *r.Y, *consumer
			row.Desc = consumer.Y.As(r.Y.Type)
			narrow.X = &row
			rewritten[i], rewritten[slices.Index(nodes, Node(consumer))], changed = &Reduction{r.Kind, r.X, &row}, &narrow, true
		}
	}
	if !changed {
		return nodes, nil
	}
	sorted, err := schedule(rewritten)
	return live(sorted, nil), err
}

// maxWithSink matches max(rowmax(scores), sink) where the row maximum is wrongly described
// with the scores' shape, and returns the outer node.
func (m *matcher) maxWithSink(r *Reduction) *Pointwise {
	if r.Kind != reduction.Max || !r.Y.Virtual || !r.Y.SameShape(r.X.Desc) || r.X.Dims[3] == 1 {
		return nil
	}
	if consumers := m.consumers(r.Y); len(consumers) == 1 {
		if p, ok := consumers[0].(*Pointwise); ok && p.is(Max) && same(p.X, r.Y) && isPerRow(p.Y, r.X) {
			return p
		}
	}
	return nil
}

// sinkGradient matches Σ exp(sinks − stats)·rowsum(dO∘O) in a graph that also computes dO·Vᵀ. The
// graph omits the minus sign, and the masking of rows past the sequence length.
func (m *matcher) sinkGradient(r *Reduction) *sinkGradient {
	if r.Kind != reduction.Sum || r.X.Rank != 4 || r.X.Dims[3] != 1 {
		return nil
	}
	p := m.factorise(r.X)
	weight := p.take(func(t *Tensor) bool { return m.pointwise(t, Exp) != nil })
	shifted, _ := m.operands(weight, Exp)
	sinks, stats := m.operands(shifted, Sub)
	products := m.factorise(m.rowReductionInput(p.take(anyTensor), reduction.Sum))
	for _, node := range m.nodes {
		if dp, ok := node.(*Matmul); ok && sinks != nil && p.isScalar() && len(products.factors) == 2 {
			fits := is(m.source(dp.A))
			if _, ok := producerOf[*Dequantize](m, dp.A); ok { // MXFP8's D is computed from an unquantised dO
				fits = anyTensor
			}
			if do := products.take(fits); do != nil && isPerRow(stats, do) {
				return &sinkGradient{sinks, stats, products.factors[0], do, dp.M, r.Y, p.scalars.mul(products.scalars)}
			}
		}
	}
	return nil
}

// checkUnfused refuses nodes that are only valid as part of a fused attention.
func checkUnfused(nodes []Node) error {
	for _, node := range nodes {
		if r, ok := node.(*Reduction); ok && r.X.Offsets != nil && same(r.X.Offsets, r.Y.Offsets) && r.X.Dims[1] != r.Y.Dims[1] {
			return unsupportedf("ragged tensors %d and %d share their offsets but not their number of heads, outside a gradient of attention", r.X.UID, r.Y.UID)
		}
	}
	return nil
}
