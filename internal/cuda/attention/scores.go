package attention

import (
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ptx"
)

// needsMask reports whether any of the warp's scores in this step is hidden.
func (t *task) needsMask() ptx.Value {
	offset := t.column.Sub(t.warpRow())
	needs := t.column.Add(t.Columns).Gt(t.columnLimit).Or(offset.Add(t.Columns - 1).Gt(t.high)).Or(offset.Sub(warpRows - 1).Lt(t.low))
	if t.Fused { // otherwise nothing sums over the rows, and those past the limit do no harm
		needs = needs.Or(t.warpRow().Add(warpRows).Gt(t.rowLimit))
	}
	return needs
}

// mask replaces hidden scores.
func (t *task) mask(scores []ptx.Value, with ptx.Value) {
	var first, count [2]ptx.Value
	for half := range first {
		from, to := t.row(half).Add(t.low), t.row(half).Add(t.high).Add(1).Min(t.columnLimit)
		first[half], count[half] = t.laneColumn().Sub(from), to.Sub(from).Max(0)
		if t.Fused {
			count[half] = t.row(half).Lt(t.rowLimit).Select(count[half], 0)
		}
	}
	for i, s := range scores {
		s.Set(first[halfOf(i)].Add(columnOf(i)).Within(count[halfOf(i)]).Select(s, with))
	}
}

// scoreRows are the addresses of column 0 of the lane's rows, in a tensor shaped
// as the scores. Rows past its end repeat the last.
func (t *task) scoreRows(v *view) (rows [2]ptx.Value) {
	head := v.at(t.sample, t.queryHead())
	for half := range rows {
		rows[half] = v.step(head, 2, t.row(half).Min(t.b.Param(&t.p.Rows.Full).Sub(1)))
	}
	return rows
}

// scaleAndBias sets each score to scale times itself, plus its bias.
func (t *task) scaleAndBias(scores []ptx.Value, scale ptx.Value) {
	if t.Bias.Type == 0 {
		for _, s := range scores {
			s.Set(s.Mul(scale))
		}
		return
	}
	width := 1
	if t.Bias.Vector {
		width = 2
	}
	rows, first, last := t.scoreRows(&t.p.Bias), t.laneColumn(), t.b.Param(&t.p.Columns.Full).Sub(width)
	for i := 0; i < len(scores); i += width {
		address := t.biasAt(rows[halfOf(i)], first.Add(columnOf(i)).Min(last))
		for j, bias := range kernel.Load(ptx.Global(address).ReadOnly(), t.Bias.Type, width, t.compute, t.b.True()) {
			scores[i+j].Set(scores[i+j].MulAdd(scale, bias))
		}
	}
}

func (t *task) biasAt(row, column ptx.Value) ptx.Value {
	switch {
	case t.Bias.Vector:
		return row.Add(column.MulWide(t.Bias.Type.Size()))
	case t.Engine == ptx.Maxwell:
		return t.p.Bias.step(row, 3, column)
	}
	return row.Add(column.MulWide(t.b.Param(&t.p.Bias.Strides[3]).To(ptx.S32)))
}
