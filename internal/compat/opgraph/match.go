package opgraph

import (
	"slices"

	"github.com/tenslet/tenslet/internal/reduction"
)

// matcher walks a valid graph from results to what they were made of. Its
// methods take nil for a failed match and pass it on.
type matcher struct {
	nodes   []Node
	writers map[int64]Node
	pack    *Pack // nil until a run gives the numbers passed by value
	// The attempt in progress collects what it takes for granted, and the real
	// tensors that are only the vendor's scratch space.
	assumptions []assumption
	scratch     []*Tensor
}

func writerOf[N Node](m *matcher, t *Tensor) (n N, ok bool) {
	if t != nil && !t.transposed {
		n, ok = m.writers[t.UID].(N)
		// A real tensor may be read through another view than it was written.
		ok = ok && slices.ContainsFunc(outputs(n), func(out *Tensor) bool { return same(out, t) })
	}
	return n, ok
}

// find returns the first node of a kind that fits.
func find[N Node](m *matcher, fits func(N) bool) (found N, ok bool) {
	for _, node := range m.nodes {
		if n, ok := node.(N); ok && fits(n) {
			return n, true
		}
	}
	return found, false
}

// transpose returns the port that swaps t's last two axes.
func (t *Tensor) transpose() *Tensor {
	if t == nil || t.Rank < 2 {
		return nil
	}
	view := *t
	slices.Reverse(view.Dims[t.Rank-2 : t.Rank])
	slices.Reverse(view.Strides[t.Rank-2 : t.Rank])
	view.transposed = t.Virtual && !t.transposed
	return &view
}

// same reports whether two ports are the same elements at the same indices.
func same(a, b *Tensor) bool {
	return a != nil && b != nil && a.UID == b.UID && a.transposed == b.transposed && (a.Virtual || a.Type == b.Type && a.SameLayout(b.Desc))
}

// source looks through the nodes that only transpose a virtual tensor or change its float type.
func (m *matcher) source(t *Tensor) *Tensor {
	if t == nil || !t.Virtual || !t.Type.IsFloat() {
		return t
	}
	if t.transposed {
		return m.source(t.transpose()).transpose()
	}
	if r, ok := writerOf[*Reshape](m, t); ok {
		if swapped := r.X.transpose(); swapped != nil && r.Y.SameLayout(swapped.Desc) {
			return m.source(swapped)
		}
	}
	if p := m.pointwise(t, Identity); p != nil && p.X.SameShape(t.Desc) && p.X.Virtual {
		return m.source(p.X)
	}
	return t
}

// pointwise returns the node that writes t, if it is op with no scaling.
func (m *matcher) pointwise(t *Tensor, op Operator) *Pointwise {
	if p, ok := writerOf[*Pointwise](m, t); ok && p.is(op) {
		return p
	}
	return nil
}

func (p *Pointwise) is(op Operator) bool { return p.Op == op && p.Alpha1 == 1 && p.Alpha2 == 1 }

// operands returns the first two inputs of the op that makes t, or nils.
func (m *matcher) operands(t *Tensor, op Operator) (x, b *Tensor) {
	p := m.pointwise(m.source(t), op)
	if p == nil {
		return nil, nil
	}
	return m.source(p.X), m.source(p.B)
}

// either is operands for an op that commutes: second is the one that fits.
func (m *matcher) either(t *Tensor, op Operator, fits func(*Tensor) bool) (first, second *Tensor) {
	switch x, b := m.operands(t, op); {
	case x == nil:
	case fits(b):
		return x, b
	case fits(x):
		return b, x
	}
	return nil, nil
}

func isNumber(t *Tensor) bool { return t.ByValue }

// rowwise returns what t reduces along the last of four axes.
func (m *matcher) rowwise(t *Tensor, kind reduction.Kind) *Tensor {
	r, ok := writerOf[*Reduction](m, t)
	if !ok || r.Kind != kind || t.Rank != 4 || t.Dims[3] != 1 || !slices.Equal(t.Dims[:3], r.X.Dims[:3]) {
		return nil
	}
	return m.source(r.X)
}

// product is a value taken apart: base times numbers passed by value, times a random mask.
type product struct {
	base    *Tensor
	numbers []*Tensor
	mask    *Random
}

func (m *matcher) factorise(t *Tensor) product {
	p := product{base: m.source(t)}
	for {
		if rest, number := m.either(p.base, Mul, isNumber); rest != nil && len(p.numbers) < len(numbers{})/2 {
			p.base, p.numbers = rest, append(p.numbers, number)
		} else if rest, mask := m.either(p.base, Mul, m.isMask); rest != nil && p.mask == nil && mask.SameShape(rest.Desc) {
			p.base = rest
			p.mask, _ = writerOf[*Random](m, mask)
		} else {
			return p
		}
	}
}

func (m *matcher) isMask(t *Tensor) bool {
	r, ok := writerOf[*Random](m, t)
	return ok && r.isMask()
}

// withRaised returns the graph in which fused writes its outputs, less all that is then unused.
func (m *matcher) withRaised(fused Node) []Node {
	written := func(by []*Tensor) func(*Tensor) bool {
		return func(t *Tensor) bool { return slices.ContainsFunc(by, func(u *Tensor) bool { return u.UID == t.UID }) }
	}
	nodes := []Node{fused}
	for _, n := range m.nodes {
		if !slices.ContainsFunc(outputs(n), written(outputs(fused))) {
			nodes = append(nodes, n)
		} else if s, ok := n.(*Softmax); ok { // the only matched node with several outputs
			nodes = append(nodes, &Softmax{X: s.X, Y: s.Y, Max: s.Max, Sum: s.Sum})
		}
	}
	sorted, err := schedule(nodes)
	if err != nil {
		return nil
	}
	var live []Node
	var needed []*Tensor
	for _, n := range slices.Backward(sorted) {
		if slices.ContainsFunc(outputs(n), func(t *Tensor) bool { return !t.Virtual && !written(m.scratch)(t) || written(needed)(t) }) {
			live, needed = append(live, n), append(needed, inputs(n)...)
		}
	}
	slices.Reverse(live)
	return live
}
