package attention

import (
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ptx"
)

// depthStep divides every depth of a config: it is the four tiles that a quad of lanes stores at once.
const depthStep = 32

// firstSumColumn is where the block's sums lie in the outputs' rows.
func (g *generator) firstSumColumn(i int) ptx.Value {
	if g.Engine == ptx.Maxwell {
		return g.b.Block(1).Mul(g.Depths[i])
	}
	return g.b.Int(0)
}

// store writes sums, times a factor for each of the lane's rows, to output i.
// Rows past the sample's length get zeros.
func (t *task) store(i int, sums []ptx.Value, factors [2]ptx.Value) {
	out, head := &t.p.Outputs[i], t.p.Outputs[i].at(t.sample, t.outputHead())
	t.b.If(t.warpRow().Add(warpRows).Gt(t.rowLimit), func() {
		for j, sum := range sums {
			sum.Set(t.row(halfOf(j)).Lt(t.rowLimit).Select(sum, 0))
		}
	})
	for half, factor := range factors {
		row := t.row(half)
		var values []ptx.Value
		for j, sum := range sums {
			if halfOf(j) == half {
				values = append(values, sum.Mul(factor))
			}
		}
		address := out.step(head, 2, row)
		limit := row.Lt(t.b.Param(&t.p.Rows.Full)).Select(t.b.Param(&t.p.Depths[i]), 0)
		if how := t.Outputs[i]; how.Vector && how.Type.IsHalf() {
			t.storeHalves(kernel.Pack(how.Type, values...), address, limit)
			continue
		}
		t.storeRow(out, t.Outputs[i], values, address, t.firstSumColumn(i).Add(t.quadLane().Mul(2)), limit)
	}
}

// eachRun visits the lane's values of one row, one or two at a time. They are valid before column limit.
func (t *task) eachRun(out *view, how access, values []ptx.Value, row, first, limit ptx.Value, visit func(at ptx.Address, run []ptx.Value, valid ptx.Value)) {
	width, start, room := 1, out.step(row, 3, first), limit.Sub(first)
	if how.Vector {
		width = 2
	}
	for j := 0; j < len(values); j += width {
		column := j/2*8 + j%2
		at := ptx.Global(start).Plus(column * how.Type.Size())
		if !how.Vector {
			at = ptx.Global(out.step(start, 3, t.b.Int(column)))
		}
		visit(at, values[j:j+width], room.Gt(column))
	}
}

// storeRow writes the lane's values of one row that lie before column limit.
func (t *task) storeRow(out *view, how access, values []ptx.Value, row, first, limit ptx.Value) {
	t.eachRun(out, how, values, row, first, limit, func(at ptx.Address, run []ptx.Value, valid ptx.Value) {
		words := kernel.Pack(how.Type, run...)
		t.b.When(valid, func() { kernel.StoreWords(at, len(run)*how.Type.Size(), words...) })
	})
}

// storeHalves transposes words among the lanes of a quad, so that each writes 16 bytes.
func (t *task) storeHalves(words []ptx.Value, row, limit ptx.Value) {
	first := t.quadLane().Mul(8)
	start, room := ptx.Global(row.Add(first.MulWide(2))), limit.Sub(first)
	for at := 0; at < len(words); at += 4 {
		w := words[at : at+4]
		for _, pair := range [][2]int{{0, 1}, {2, 3}, {0, 2}, {1, 3}} {
			low, high := pair[0], pair[1]
			isLow := t.quadLane().And(high - low).Eq(0)
			received := isLow.Select(w[high], w[low]).ShuffleXor(high - low)
			w[low], w[high] = isLow.Select(w[low], received), isLow.Select(received, w[high])
		}
		t.b.When(room.Gt(8*at), func() { start.Plus(16 * at).Store(w...) })
	}
}
