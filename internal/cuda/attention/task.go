package attention

import "github.com/tenslet/tenslet/internal/ptx"

// task is a tile of rows of one head, and a cursor over the tiles of columns that it sees.
type task struct {
	*generator
	sample, head, firstRow ptx.Value
	rowLimit, columnLimit  ptx.Value
	low, high              ptx.Value
	start, end             ptx.Value // of the columns

	// The cursor. In a keyPass it goes through each query head of the group.
	column, columnHead, stepsLeft ptx.Value
}

// columnAlignment divides the first column of every tile.
const columnAlignment = 16

// eachTask runs body for each of the block's tasks.
func (g *generator) eachTask(body func(t *task)) {
	b, p := g.b, g.p
	turn := b.Var(ptx.S32, b.Block(0).Mul(2)) // twice the unit, plus 1 for the second of a pair
	b.DoWhile(func() ptx.Value {
		t := &task{generator: g}
		heads, tile := p.UnitsPerHead.DivMod(turn.Shr(1))
		if t.sample, t.head = p.Heads.DivMod(heads); g.BiasSum.Heads {
			t.sample, t.head = t.head, t.sample
		}
		mirror, isFirst := b.Param(&p.Tiles).Sub(1).Sub(tile), turn.And(1).Eq(0)
		t.firstRow = isFirst.Select(tile, mirror).Mul(g.Rows)
		continues := isFirst.And(b.Param(&p.Pairs).Ne(0)).And(mirror.Ne(tile))
		turn.Set(continues.Select(turn.Add(1), turn.Shr(1).Add(b.Blocks(0)).Mul(2)))
		wanted := b.True()
		if g.Pass == recountPass {
			wanted = t.hasCoarseRows()
		}
		b.If(wanted, func() {
			t.findColumns()
			body(t)
		})
		return turn.Shr(1).Lt(b.Param(&p.Units))
	})
}

// findColumns starts the cursor. A task that sees nothing still takes one step, wholly masked.
func (t *task) findColumns() {
	b, p := t.b, t.p
	t.rowLimit, t.columnLimit = p.Rows.of(t.sample), p.Columns.of(t.sample)
	shift := t.columnLimit.Sub(t.rowLimit).Mul(b.Param(&p.Follows))
	t.low, t.high = shift.Add(b.Param(&p.Low)), shift.Add(b.Param(&p.High))
	start := t.firstRow.Add(t.low).Max(0).And(-columnAlignment)
	end := t.firstRow.Add(t.Rows).Min(t.rowLimit).Add(t.high).Min(t.columnLimit)
	if t.Split { // a part that sees nothing hides its one step by its limit
		first := b.Block(1).Mul(b.Param(&p.PartColumns))
		start, end = start.Max(first), end.Min(first.Add(b.Param(&p.PartColumns)))
		t.columnLimit = start.Lt(end).Select(t.columnLimit, 0)
	}
	seesAny := start.Lt(end).And(t.firstRow.Lt(t.rowLimit))
	t.start, t.end = seesAny.Select(start, 0), seesAny.Select(end, 1)
	if t.DBias.Type != 0 && !t.BiasSum.Columns { // it has zeros to be written
		t.start, t.end = b.Int(0), b.Param(&p.Columns.Full).Max(1)
	}
	steps, head := t.end.Sub(t.start).Add(t.Columns-1).Div(t.Columns), p.Group.Div(t.head)
	if t.Pass == keyPass {
		steps, head = steps.Mul(b.Param(&p.Group.N)), t.head.Mul(b.Param(&p.Group.N))
	}
	t.column, t.columnHead, t.stepsLeft = b.Var(ptx.S32, t.start), b.Var(ptx.S32, head), b.Var(ptx.S32, steps)
}

// following is where the cursor goes next.
func (t *task) following() (column, head ptx.Value) {
	column = t.column.Add(t.Columns)
	if t.Pass != keyPass {
		return column, t.columnHead
	}
	stays := column.Lt(t.end)
	return stays.Select(column, t.start), stays.Select(t.columnHead, t.columnHead.Add(1))
}

func (t *task) isLastStep() ptx.Value { return t.stepsLeft.Eq(1) }

// advance moves the cursor, and reports whether it is still on a tile.
func (t *task) advance() ptx.Value {
	column, head := t.following()
	t.column.Set(column)
	t.columnHead.Set(head)
	t.stepsLeft.Set(t.stepsLeft.Sub(1))
	return t.stepsLeft.Gt(0)
}

func (t *task) eachStep(body func()) {
	t.b.DoWhile(func() ptx.Value {
		body()
		return t.advance()
	})
}

func (t *task) queryHead() ptx.Value {
	if t.Pass == keyPass {
		return t.columnHead
	}
	return t.head
}

// outputHead is where the task's results go.
func (t *task) outputHead() ptx.Value {
	if t.Split {
		return t.head.Mul(t.b.Blocks(1)).Add(t.b.Block(1))
	}
	return t.head
}

func (t *task) warpRow() ptx.Value { return t.firstRow.Add(t.warp.Mul(warpRows)) }

// row is one of the lane's two rows.
func (t *task) row(half int) ptx.Value { return t.warpRow().Add(t.b.Lane().Shr(2)).Add(8 * half) }

// laneColumn is the column of the lane's first score.
func (t *task) laneColumn() ptx.Value { return t.column.Add(t.quadLane().Mul(2)) }
