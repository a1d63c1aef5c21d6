package opgraph

import (
	"slices"

	"github.com/tenslet/tenslet/internal/ir"
)

// linear is row·i + column·j + constant + Σ terms, at query i and key j.
type linear struct {
	row, column, constant int
	terms                 []term
	shape                 [ir.MaxRank]int // of the scores
}

// term is a real tensor times a sign.
type term struct {
	*Tensor
	sign int
}

// maxNesting keeps a sum of shared sums from taking exponential time.
const maxNesting = 8

// add adds sign·t to the form, if t is a sum of indices and real tensors.
func (m *matcher) add(f *linear, t *Tensor, sign, depth int) bool {
	if t == nil || depth > maxNesting {
		return false
	}
	if m.writers[t.UID] == nil {
		f.terms = append(f.terms, term{t, sign})
		return true
	}
	if index := m.pointwise(t, Index); index != nil && index.Axis == 2 && t.Rank == 4 && t.Dims[2] == f.shape[2] {
		f.row += sign
		return true
	} else if index != nil {
		f.column += sign
		return index.Axis == 3 && t.Rank == 4 && t.Dims[3] == f.shape[3]
	}
	if x, b := m.operands(t, Add); x != nil {
		return m.add(f, x, sign, depth+1) && m.add(f, b, sign, depth+1)
	}
	x, b := m.operands(t, Sub)
	return m.add(f, x, sign, depth+1) && m.add(f, b, -sign, depth+1)
}

// conditions lists the forms that must all be at least 0 for t to be true.
func (m *matcher) conditions(t, scores *Tensor, depth int) ([]linear, bool) {
	p, ok := writerOf[*Pointwise](m, t)
	if !ok || !p.is(p.Op) || depth > maxNesting {
		return nil, false
	}
	f, sign := linear{shape: scores.Dims}, 1
	switch p.Op {
	case And:
		first, okFirst := m.conditions(p.X, scores, depth+1)
		second, okSecond := m.conditions(p.B, scores, depth+1)
		return append(first, second...), okFirst && okSecond
	case GreaterEqual:
	case Greater:
		f.constant = -1
	case LessEqual:
		sign = -1
	case Less:
		f.constant, sign = -1, -1
	default:
		return nil, false
	}
	ok = m.add(&f, p.X, sign, 0) && m.add(&f, p.B, -sign, 0)
	return []linear{f}, ok
}

// masks reads conditions on the scores as lengths and a causal mask.
func (m *matcher) masks(a *Attending, masks []*Tensor, scores *Tensor) bool {
	var diagonals []linear
	for _, mask := range masks {
		forms, ok := m.conditions(mask, scores, 0)
		if !ok {
			return false
		}
		for _, f := range forms {
			switch length := f.length(); {
			case length != nil && f.row == -1 && f.column == 0 && a.QueryLengths == nil:
				a.QueryLengths = length
			case length != nil && f.row == 0 && f.column == -1 && a.KeyLengths == nil:
				a.KeyLengths = length
			default:
				diagonals = append(diagonals, f)
			}
		}
	}
	return len(diagonals) == 0 || len(diagonals) == 1 && m.causal(a, diagonals[0])
}

// length returns n if the form, but for its indices, is n − 1 for one n in each sample.
func (f *linear) length() *Tensor {
	if len(f.terms) != 1 || f.constant != -1 {
		return nil
	}
	if n := f.terms[0]; n.sign == 1 && !n.ByValue && n.Rank == 4 && n.Count() == n.Dims[0] {
		return n.Tensor
	}
	return nil
}

// causal reads i − j + shift ≥ 0. With no shift that is the top-left mask. Any
// other is taken to be keys − queries, which each run checks.
func (m *matcher) causal(a *Attending, f linear) bool {
	if f.row != 1 || f.column != -1 {
		return false
	}
	if len(f.terms) == 0 {
		a.Causal = ir.TopLeft
		return f.constant == 0
	}
	a.Causal = ir.BottomRight
	rest := 0 // what the numbers passed by value must add up to
	for _, side := range []struct {
		lengths    *Tensor
		size, sign int
	}{{a.KeyLengths, f.shape[3], 1}, {a.QueryLengths, f.shape[2], -1}} {
		i := slices.IndexFunc(f.terms, func(t term) bool { return same(t.Tensor, side.lengths) && t.sign == side.sign })
		switch {
		case side.lengths == nil:
			rest += side.sign * side.size
		case i < 0:
			return false
		default:
			f.terms = slices.Delete(f.terms, i, i+1)
		}
	}
	numbers := make([]*Tensor, len(f.terms))
	for i, t := range f.terms {
		numbers[i] = t.Tensor
	}
	m.assumptions = append(m.assumptions, assumption{numbers, func(values [maxAssumed]float64) bool {
		total := float64(f.constant)
		for i, t := range f.terms {
			total += float64(t.sign) * values[i]
		}
		return total == float64(rest)
	}})
	return len(numbers) <= maxAssumed && !slices.ContainsFunc(numbers, func(t *Tensor) bool { return !t.ByValue })
}
