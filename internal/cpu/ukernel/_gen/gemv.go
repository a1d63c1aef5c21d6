package main

// The two GEMV kernels, named as in BLIS: dotxf fuses dot products, and axpyf fuses axpys.

const dotxfN = 4

// dotxfM leaves registers for a vector of each row of A, one of B, and a mask.
func (t target) dotxfM() int { return t.registers / 8 }

// emitDotxf writes the kernel for so many rows. If widen is not nil, it loads B's 16-bit floats, and K has no tail.
func emitDotxf(m *machine, rows int, widen func(vector, operand)) {
	const firstA, firstB, offset, kLeft, halfOffset gpr = 1, 5, 9, 10, 11
	accumulators := vector(rows * dotxfN)
	a, b := func(i int) vector { return accumulators + vector(i) }, accumulators+vector(rows)
	multiply := func(mask operand) {
		for i := range rows {
			m.loadUnder(a(i), at(firstA+gpr(i), 0).indexed(offset, 1), mask)
		}
		for j := range dotxfN {
			if column := at(firstB+gpr(j), 0); widen != nil {
				widen(b, column.indexed(halfOffset, 1))
			} else {
				m.loadUnder(b, column.indexed(offset, 1), mask)
			}
			for i := range rows {
				m.op(fma, vector(i*dotxfN+j), a(i), b)
			}
		}
	}
	m.mov(firstA, arg("Dotxf_A+Matrix_At"))
	for i := range gpr(rows - 1) {
		m.mov(firstA+i+1, firstA+i)
		m.add(firstA+i+1, arg(rowStride("Dotxf_A")))
	}
	for j := range dotxfN {
		m.mov(firstB+gpr(j), arg("Dotxf_B").plus(8*j))
	}
	for v := range accumulators {
		m.zero(v)
	}
	if m.mov(offset, 0); widen != nil {
		m.mov(halfOffset, 0)
	}
	m.mov(prefetchAt, prefetchCursor("Dotxf"))
	m.mov(kLeft, arg("Dotxf_K"))
	m.add(kLeft, 1-m.lanes())
	m.jumpIf(kLeft, less, 1, "tail")
	m.label("vector")
	m.prefetchRanges("Dotxf")
	multiply(nil)
	if m.add(offset, m.bytes); widen != nil {
		m.add(halfOffset, m.bytes/2)
	}
	m.countDown(kLeft, m.lanes(), "vector")
	m.label("tail")
	if widen == nil {
		m.add(kLeft, m.lanes()-1)
		m.jumpIf(kLeft, equal, 0, "store")
		multiply(m.tailMask(1, kLeft))
		m.label("store")
	}
	m.mov(prefetchCursor("Dotxf"), prefetchAt)
	m.mov(cRow, arg("Dotxf_C+Matrix_At"))
	for i := range rows {
		for j := range dotxfN {
			m.storeSum(at(cRow, j*m.size), vector(i*dotxfN+j), b)
		}
		m.add(cRow, arg(rowStride("Dotxf_C")))
	}
	m.ret()
}

// emitRowDots writes the kernel for one row of A, and groups of so many columns. It unrolls K to have eight
// accumulators, and prefetches each column by the given distance.
func emitRowDots(m *machine, columns int) {
	const a, firstB, bStep, c, groups, offset, ahead, kLeft gpr = 1, 2, 6, 7, 8, 9, 10, 11
	const accumulators = 8
	const x, y vector = accumulators, accumulators + 1
	unroll := accumulators / columns
	multiply := func(vectors int, mask operand) {
		for u := range vectors {
			m.loadUnder(x, at(a, u*m.bytes).indexed(offset, 1), mask)
			for j := range columns {
				m.loadUnder(y, at(firstB+gpr(j), u*m.bytes).indexed(offset, 1), mask)
				m.op(fma, vector(u*columns+j), x, y)
			}
		}
		m.add(offset, vectors*m.bytes)
	}
	m.mov(a, arg("rowDots_a"))
	m.mov(c, arg("rowDots_c"))
	m.mov(groups, arg("rowDots_groups"))
	m.mov(bStep, arg("rowDots_b"))
	for j := range gpr(columns) {
		m.mov(firstB+j, bStep)
		m.add(bStep, arg("rowDots_bStride"))
	}
	m.sub(bStep, firstB)
	m.mov(kLeft, arg("rowDots_k"))
	m.and(kLeft, m.lanes()-1)
	mask := m.tailMask(1, kLeft)
	m.label("group")
	for v := range vector(accumulators) {
		m.zero(v)
	}
	m.mov(offset, 0)
	m.mov(kLeft, arg("rowDots_k"))
	for _, vectors := range []int{unroll, 1} {
		again, done := m.newLabel("k"), m.newLabel("done")
		m.jumpIf(kLeft, less, vectors*m.lanes(), done)
		m.label(again)
		if vectors > 1 && columns > 1 {
			m.mov(ahead, arg("rowDots_ahead"))
			m.add(ahead, offset)
			for j := range columns * max(vectors*m.bytes/64, 1) {
				m.prefetch(1, at(firstB+gpr(j%columns), j/columns*64).indexed(ahead, 1))
			}
		}
		multiply(vectors, nil)
		m.add(kLeft, -vectors*m.lanes())
		m.jumpIf(kLeft, greaterEqual, vectors*m.lanes(), again)
		m.label(done)
	}
	m.jumpIf(kLeft, equal, 0, "store")
	multiply(1, mask)
	m.label("store")
	for v := accumulators - 1; v >= columns; v-- {
		parent := vector((v/columns-1)/2*columns + v%columns) // in a binary tree of each column's accumulators
		m.op(fadd, parent, parent, vector(v))
	}
	for j := range columns {
		m.storeSum(at(c, j*m.size), vector(j), x)
		m.add(firstB+gpr(j), bStep)
	}
	m.add(c, columns*m.size)
	m.loop(groups, "group")
	m.ret()
}

// maxAxpyfM leaves AVX2 a register for B, after four elements of A and an accumulator for each row.
const maxAxpyfM = 3

// emitAxpyf writes the kernel for so many rows. An iteration takes two vectors of N, which is at least a cache line on x86.
func emitAxpyf(m *machine, rows int) {
	const firstB, offset, nLeft, kLeft gpr = 1, 10, 11, 12
	const row, column = nLeft, offset // before the N loop
	fused := pick(rows == 1, 8, 4)    // rows of B
	firstC, firstAcc, b := firstB+gpr(fused), vector(rows*fused), vector(rows*fused+rows)
	m.mov(row, gemmArg("C+Matrix_At"))
	for i := range gpr(rows) {
		m.mov(firstC+i, row)
		m.add(row, gemmArg(rowStride("C")))
	}
	m.mov(kLeft, gemmArg("K"))
	m.label("kLoop")
	for k := range fused {
		m.mov(column, gemmArg("A+Matrix_At"))
		m.mov(row, column)
		for i := range rows {
			m.broadcast(vector(i*fused+k), at(row, 0))
			m.add(row, gemmArg(rowStride("A")))
		}
		m.add(column, gemmArg("AColumnStride"))
		m.mov(gemmArg("A+Matrix_At"), column)
	}
	m.mov(row, gemmArg("B+Matrix_At"))
	for k := range gpr(fused) {
		m.mov(firstB+k, row)
		m.add(row, gemmArg(rowStride("B")))
	}
	m.mov(gemmArg("B+Matrix_At"), row)
	m.mov(offset, 0)
	m.mov(nLeft, gemmArg("N"))
	m.label("nLoop")
	for j := range 2 {
		in := func(row gpr) mem { return at(row, j*m.bytes).indexed(offset, 1) }
		for i := range rows {
			m.load(firstAcc+vector(i), in(firstC+gpr(i)))
		}
		for k := range fused {
			m.load(b, in(firstB+gpr(k)))
			for i := range rows {
				m.op(fma, firstAcc+vector(i), b, vector(i*fused+k))
			}
		}
		for i := range rows {
			m.store(in(firstC+gpr(i)), firstAcc+vector(i))
		}
	}
	m.add(offset, 2*m.bytes)
	m.countDown(nLeft, 2*m.lanes(), "nLoop")
	m.countDown(kLeft, fused, "kLoop")
	m.ret()
}
