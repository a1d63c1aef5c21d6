package main

// One row by 8-bit weights, exactly and without VNNI. Winograd's inner product would widen each weight for a single use.
// VPMADDUBSW takes them as bytes, and cannot saturate once the row's signs have been moved to them:
//
//	a·w = |a|·(NOT w) + |a|   if a < 0
//
// A pair of products is then at most 2·128·128. The panel's weights are w + 128, so one XOR gives w or NOT w.

// flushDepth is how much of K the 16-bit sums of the products' high and low bytes hold.
const flushDepth = 512

func (d dot) movesSigns() bool { return d.winograd() && d.rows == 1 }

// emitMoveSigns rewrites a row's words in place: each four as their magnitudes and then the weights' masks, in the order of a lane.
// It replaces the row's term by what the kernel's sums then exceed Σ a·(w + 128) by. It uses 256 bits.
func (d dot) emitMoveSigns() {
	const row, terms, count gpr = 1, 2, 3
	const x, y, sum, zero vector = 0, 1, 2, 3
	x86 := d.x86
	order := d.table("signOrder", 4, 8, func(i int) int { return 0x06020400 + i%2*0x01010101 + i%4/2*0x08080808 })
	d.mov(row, arg("row_dst"))
	d.mov(terms, arg("row_terms"))
	d.mov(count, arg("row_depth"))
	d.zero(sum)
	d.zero(zero)
	d.label("step")
	x86.do("VMOVDQU", ymm(x), at(row, 0))
	x86.do("VPMINSW", ymm(y), ymm(x), ymm(zero))
	x86.do("VPMADDWD", ymm(y), ymm(y), d.filled(0x00010001))
	x86.do("VPADDD", ymm(sum), ymm(sum), ymm(y))
	x86.do("VPMADDWD", ymm(y), ymm(x), d.filled(0x00800080))
	x86.do("VPSUBD", ymm(sum), ymm(sum), ymm(y))
	x86.do("VPABSW", ymm(y), ymm(x))
	x86.do("VPAND", ymm(x), ymm(x), d.filled(0xff00ff00))
	x86.do("VPXOR", ymm(x), ymm(x), d.filled(0x80008000))
	x86.do("VPOR", ymm(x), ymm(x), ymm(y))
	x86.do("VPSHUFB", ymm(x), ymm(x), order)
	x86.do("VMOVDQU", at(row, 0), ymm(x))
	d.add(row, 2*dotStep)
	d.countDown(count, dotStep, "step")
	d.across(iadd, sum, x)
	d.storeElement(at(terms, 8), sum)
	d.ret()
}

// signedSteps multiplies a block by a row that emitMoveSigns has left. It sums the products modulo 2¹⁶, and their
// high bytes, which takes no second multiplication. The difference is the sum of the low bytes.
func (d dot) signedSteps() {
	n, x86 := d.nrVectors, d.x86
	wrapped, high := d.weights, d.temp
	magnitudes, masks, product := d.temp(n), d.temp(n+1), d.temp(n+2)
	d.label("flushed")
	for j := range n {
		d.zero(wrapped(j))
		d.zero(high(j))
	}
	d.label("step")
	for group := range dotStep / 4 {
		x86.do("VPBROADCASTD", magnitudes, at(tileAt, 8*group))
		x86.do("VPBROADCASTD", masks, at(tileAt, 8*group+4))
		for j := range n {
			d.op(xor, product, masks, at(panelAt, (group*n+j)*d.bytes))
			x86.do("VPMADDUBSW", product, magnitudes, product)
			x86.do("VPADDW", wrapped(j), wrapped(j), product)
			x86.do("VPSRAW", product, product, 8)
			x86.do("VPADDW", high(j), high(j), product)
		}
	}
	d.add(tileAt, 2*dotStep)
	d.advancePanel(dotStep * n * d.lanes())
	d.sub(stepsLeft, dotStep)
	x86.do("TESTQ", stepsLeft, flushDepth-1)
	d.branch(notEqual, "step")
	for j := range n {
		x86.do("VPSLLW", product, high(j), 8)
		x86.do("VPSUBW", product, wrapped(j), product)
		x86.do("VPMADDWD", product, product, d.filled(0x00010001))
		x86.do("VPMADDWD", high(j), high(j), d.filled(0x01000100))
		d.op(iadd, d.acc(0, j), d.acc(0, j), product)
		d.op(iadd, d.acc(0, j), d.acc(0, j), high(j))
	}
	d.countDown(stepsLeft, 0, "flushed")
}
