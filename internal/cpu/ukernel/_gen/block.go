package main

// Registers of the kernels that take a Block.
const (
	dstRow gpr = 1 + iota
	srcRow
	dstStep
	srcStep
	rowsLeft
	columnsLeft
	dst
	src
	extra
)

func beginBlock(m machine, name string) {
	m.begin(name, "Block")
	m.get(dstRow, field("Block_Dst"))
	m.get(srcRow, field("Block_Src"))
	m.get(dstStep, field("Block_DstRow"))
	m.get(srcStep, field("Block_SrcRow"))
	m.get(rowsLeft, field("Block_Rows"))
}

// emitCopy copies or adds rows whose source elements are 1 or 2 apart. The
// last 1 to lanes elements of a row go under a mask, so nothing is read past them.
func emitCopy(m machine, name string, stride int, add bool) {
	t := m.describe()
	lanes := t.lanes()
	move := func(first, second, stored mask) {
		m.load(0, address{base: src}, first)
		if stride == 2 {
			m.load(1, address{base: src, offset: t.bytes}, second)
			m.evens(0, 1, 2)
		}
		if add {
			m.load(1, address{base: dst}, stored)
			m.sum(0, 1, 0)
		}
		m.store(address{base: dst}, 0, stored)
	}
	beginBlock(m, name)
	m.get(extra, field("Block_Columns"))
	m.andConstant(extra, lanes-1)
	if stride == 2 {
		m.jumpIf(extra, notEqual, 0, "ragged")
		m.set(extra, lanes)
		m.label("ragged")
	}
	m.setMask(mask1, extra)
	if stride == 2 {
		m.move(src, extra)
		m.add(src, extra)
		m.addConstant(src, -1)
		m.setMask(mask2, src)
		m.addConstant(src, -lanes)
		m.setMask(mask3, src)
	}
	m.label("row")
	m.move(dst, dstRow)
	m.move(src, srcRow)
	m.get(columnsLeft, field("Block_Columns"))
	m.addConstant(columnsLeft, 2-stride-lanes)
	m.jumpIf(columnsLeft, less, 1, "tail")
	m.label("vector")
	move(whole, whole, whole)
	m.addConstant(dst, t.bytes)
	m.addConstant(src, stride*t.bytes)
	m.countDown(columnsLeft, lanes, "vector")
	m.label("tail")
	if stride == 2 {
		move(mask2, mask3, mask1)
	} else {
		m.jumpIf(extra, equal, 0, "copied")
		move(mask1, whole, mask1)
		m.label("copied")
	}
	m.add(dstRow, dstStep)
	m.add(srcRow, srcStep)
	m.countDown(rowsLeft, 1, "row")
	m.end()
}

// emitTranspose writes a transposition, a square of vectors at a time, along the source's rows.
func emitTranspose(m machine, name string) {
	const dstSquare, srcSquare = extra, extra + 1
	t := m.describe()
	lanes := t.lanes()
	beginBlock(m, name)
	m.label("band")
	m.move(dstSquare, dstRow)
	m.move(srcSquare, srcRow)
	m.get(columnsLeft, field("Block_Columns"))
	m.label("square")
	m.move(dst, dstSquare)
	m.move(src, srcSquare)
	m.jumpIf(rowsLeft, less, lanes, "edge")
	m.jumpIf(columnsLeft, less, lanes, "edge")
	transposeSquare(m, false)
	m.jump("next")
	m.label("edge")
	m.setMask(mask1, columnsLeft)
	m.setMask(mask2, rowsLeft)
	transposeSquare(m, true)
	m.label("next")
	m.move(dstSquare, dst)
	m.addConstant(srcSquare, t.bytes)
	m.countDown(columnsLeft, lanes, "square")
	m.addConstant(dstRow, t.bytes)
	m.set(src, lanes)
	m.multiplyMember(src, field("Block_SrcRow"))
	m.add(srcRow, src)
	m.countDown(rowsLeft, lanes, "band")
	m.end()
}

func transposeSquare(m machine, edge bool) {
	t := m.describe()
	lanes := t.lanes()
	loaded, stored := whole, whole
	if edge {
		loaded, stored = mask1, mask2
	}
	rows := make([]vector, lanes)
	for i := range rows {
		if rows[i] = vector(i); edge && i > 0 {
			m.jumpIf(rowsLeft, equal, i, "loaded")
		}
		m.load(rows[i], address{base: src}, loaded)
		m.add(src, srcStep)
	}
	if edge {
		m.label("loaded")
	}
	free := vector(lanes)
	for distance := 1; distance < lanes; distance *= 2 {
		for i := range lanes {
			if i&distance == 0 {
				a, b := rows[i], rows[i+distance]
				m.interleave(free, a, b, distance*t.size, false)
				m.interleave(b, a, b, distance*t.size, true)
				rows[i], free = free, a
			}
		}
	}
	for j := range lanes {
		if edge && j > 0 {
			m.jumpIf(columnsLeft, equal, j, "next")
		}
		from := j
		if t.size == 4 { // the first two stages leave each four columns in the order 0, 2, 1, 3
			from = j&^3 | j&1<<1 | j&2>>1
		}
		m.store(address{base: dst}, rows[from], stored)
		m.add(dst, dstStep)
	}
}

// emitSpread writes a copy of float32s to every other element of the destination.
func emitSpread(m spreader, name string) {
	t := m.describe()
	half := t.lanes() / 2
	beginBlock(m, name)
	m.set(extra, half)
	m.setEvenMask(mask1, extra)
	m.get(extra, field("Block_Columns"))
	m.addConstant(extra, -1)
	m.andConstant(extra, half-1)
	m.addConstant(extra, 1)
	m.setEvenMask(mask2, extra)
	m.label("row")
	m.move(dst, dstRow)
	m.move(src, srcRow)
	m.get(columnsLeft, field("Block_Columns"))
	m.addConstant(columnsLeft, -half)
	m.jumpIf(columnsLeft, less, 1, "tail")
	m.label("vector")
	m.loadSpread(0, address{base: src})
	m.store(address{base: dst}, 0, mask1)
	m.addConstant(dst, t.bytes)
	m.addConstant(src, t.bytes/2)
	m.countDown(columnsLeft, half, "vector")
	m.label("tail")
	m.loadSpread(0, address{base: src})
	m.store(address{base: dst}, 0, mask2)
	m.add(dstRow, dstStep)
	m.add(srcRow, srcStep)
	m.countDown(rowsLeft, 1, "row")
	m.end()
}
