package main

const compactVectors = 8

// emitCompact writes the GEMM that has one product in each lane.
func emitCompact(m *machine) {
	const aRow, bColumn, aAt, bAt, cAt, aStride, bStride, rows, columns, kLeft gpr = 1, 2, 3, 4, 5, 6, 7, 8, 9, 10
	const a = vector(compactVectors)
	m.mov(aRow, arg("Compact_A"))
	m.mov(cAt, arg("Compact_C"))
	m.mov(aStride, arg("Compact_AColumn"))
	m.mov(bStride, arg("Compact_BRow"))
	m.mov(rows, arg("Compact_M"))
	m.label("row")
	m.mov(bColumn, arg("Compact_B"))
	m.mov(columns, arg("Compact_N"))
	m.label("column")
	m.mov(aAt, aRow)
	m.mov(bAt, bColumn)
	m.mov(kLeft, arg("Compact_K"))
	for v := range a {
		m.zero(v)
	}
	m.label("k")
	for v := range compactVectors {
		m.load(a, at(aAt, v*m.bytes))
		m.op(fma, vector(v), a, at(bAt, v*m.bytes))
	}
	m.add(aAt, aStride)
	m.add(bAt, bStride)
	m.loop(kLeft, "k")
	for v := range compactVectors {
		m.store(at(cAt, v*m.bytes), vector(v))
	}
	m.add(cAt, arg("Compact_CColumn"))
	m.add(bColumn, arg("Compact_BColumn"))
	m.loop(columns, "column")
	m.add(aRow, arg("Compact_ARow"))
	m.loop(rows, "row")
	m.ret()
}
