package opgraph

import (
	"math"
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

// masks reads conditions on the scores as lengths, a causal mask and a window.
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
	slices.SortFunc(diagonals, func(f, g linear) int { return g.row - f.row })
	switch len(diagonals) {
	case 0:
		return true
	case 1:
		return m.causal(a, diagonals[0])
	}
	return len(diagonals) == 2 && m.causal(a, diagonals[0]) && m.window(a, diagonals[0].plus(diagonals[1]))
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

// plus is f + g, without the terms that cancel.
func (f linear) plus(g linear) linear {
	f.row, f.column, f.constant, f.terms = f.row+g.row, f.column+g.column, f.constant+g.constant, slices.Clone(f.terms)
	for _, t := range g.terms {
		if i := slices.IndexFunc(f.terms, func(u term) bool { return same(u.Tensor, t.Tensor) && u.sign == -t.sign }); i >= 0 {
			f.terms = slices.Delete(f.terms, i, i+1)
		} else {
			f.terms = append(f.terms, t)
		}
	}
	return f
}

// passed lists the form's terms, if all are numbers passed by value.
func (f linear) passed() (tensors []*Tensor, ok bool) {
	for _, t := range f.terms {
		if tensors = append(tensors, t.Tensor); !t.ByValue {
			return nil, false
		}
	}
	return tensors, len(tensors) <= len(numbers{})
}

// offset is the form without its indices, given the values of its terms.
func (f linear) offset(values numbers) float64 {
	total := float64(f.constant)
	for i, t := range f.terms {
		total += float64(t.sign) * values[i]
	}
	return total
}

// known returns the form's offset, if it is the same for every run or for this pack's.
func (m *matcher) known(f linear) (float64, bool) {
	tensors, ok := f.passed()
	if !ok || m.pack == nil {
		return float64(f.constant), ok && len(tensors) == 0
	}
	values, ok := m.pack.read(tensors)
	return f.offset(values), ok
}

// assumeOffset reports whether each run can check the form's offset.
func (m *matcher) assumeOffset(f linear, offset float64) bool {
	tensors, ok := f.passed()
	m.assumptions = append(m.assumptions, assumption{tensors, func(values numbers) bool { return f.offset(values) == offset }})
	return ok && (len(tensors) > 0 || float64(f.constant) == offset)
}

// causal reads i − j + shift ≥ 0. A shift of 0 is the top-left mask, and any
// other is taken to be keys − queries.
func (m *matcher) causal(a *Attending, f linear) bool {
	if f.row != 1 || f.column != -1 {
		return false
	}
	if shift, ok := m.known(f); ok && shift == 0 {
		a.Causal = ir.TopLeft
		return m.assumeOffset(f, 0)
	}
	a.Causal = ir.BottomRight
	return m.assumeOffset(f.plus(lengthOf(a.QueryLengths, f.shape[2], 1)).plus(lengthOf(a.KeyLengths, f.shape[3], -1)), 0)
}

// lengthOf is sign times each sample's length, which without lengths is whole.
func lengthOf(lengths *Tensor, whole, sign int) linear {
	if lengths == nil {
		return linear{constant: sign * whole}
	}
	return linear{terms: []term{{lengths, sign}}}
}

// window reads the sum of a band's two edges, which is its width less 1. Until
// a run gives the width any will do, since kernels take it as an argument.
func (m *matcher) window(a *Attending, edges linear) bool {
	width, ok := m.known(edges)
	if !ok {
		width = float64(edges.shape[3] / 2)
	}
	a.Window = int(min(width, math.MaxInt32)) + 1
	return edges.row == 0 && edges.column == 0 && width >= 0 && m.assumeOffset(edges, float64(a.Window-1))
}
