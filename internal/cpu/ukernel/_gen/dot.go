package main

import "fmt"

// Package scaled's integer kernels. None saturates:
//
//   - Arm's SDOT and VNNI's VPDPBUSD sum four products of bytes into 32 bits.
//   - Without VNNI, VPMADDUBSW multiplies 4-bit weights, and the 16 products that a 16-bit lane gets from 32 elements fit it.
//   - It would saturate on 8-bit weights, so those are widened for VPMADDWD.
//
// The exact kernel on words uses Winograd's inner product, which takes as many instructions but half the multiplications:
//
//	a₀·b₀ + a₁·b₁ = (a₀ + b₁)(a₁ + b₀) − a₀·a₁ − b₀·b₁
//
// It pairs each k with k XOR 2. The last two terms are summed once for each row and each column.
//
// AVX-512 BF16's VDPBF16PS, which sums two products into 32 bits, has the same loops.

const (
	// dotStep elements of each row of A are adjacent.
	dotStep = 16
	// nibbleDepth elements of A share a scale, if the weights have 4 bits.
	nibbleDepth = 32
	// termBytes is the size of what quantize finds for each block of a row.
	termBytes = 12
)

// sdot is acc += the dot products of each four bytes of w with those in one lane of a.
func sdot(lane int) opcode {
	return opcode{arm: fmt.Sprint("sdot by lane ", lane), encoding: 0x4f80e000 | uint32(lane&1)<<21 | uint32(lane>>1)<<11, anySize: true}
}

// dot emits the product of a tile of quantised A with a panel.
type dot struct {
	*machine
	weightFormat
	rows        int
	exact, vnni bool
}

const tileAt, termsAt gpr = 1, 2

// dotKernels numbers the variants as package scaled does: by mode, and then the same with VNNI.
func dotKernels(o *output, m *machine) {
	for variant, name := range []string{"nibbles", "bytes", "exact", "bf16", "nibblesVNNI", "bytesVNNI", "exactVNNI"} {
		mode := variant % 4
		d := dot{machine: m, weightFormat: []weightFormat{uint4Weights, uint8Weights, uint8Weights, bf16Weights}[mode], exact: mode == 2, vnni: variant > mode}
		if d.vnni && d.x86 == nil || d.bf16() && !d.avx512() {
			continue
		}
		for d.rows = 1; d.rows <= pick(d.x86 == nil || d.bits == 4 || d.winograd(), 4, mr); d.rows++ {
			m.begin(o, dispatcher{"dot", "set, variant, rows", "tile"}, name, variant, d.rows)
			d.emitKernel()
		}
		if m.begin(o, dispatcher{"quantize", "set, variant, rows", "row"}, name, variant, 1); d.bf16() {
			d.emitNarrowToBF16()
		} else {
			d.emitQuantize()
		}
		if d.exact {
			m.begin(o, dispatcher{"copyBytes", "set, variant, rows", "row"}, name, variant, 1)
			d.emitCopyBytes()
		}
		if d.winograd() {
			m.begin(o, dispatcher{"moveSigns", "set, variant, rows", "row"}, name, variant, 1)
			d.emitMoveSigns()
		}
	}
}

// vpdpbusd is acc += the dot products of each four unsigned bytes of w with the signed ones of a.
// Go's assembler has only its EVEX form, which a processor with AVX-VNNI alone lacks.
func (m *x86) vpdpbusd(acc, w, a vector) {
	if m.avx512() {
		m.do("VPDPBUSD", acc, w, a)
		return
	}
	prefix := 0xc4 | (^acc&8<<4|0x40|^a&8<<2|2)<<8 | (^w&15<<3|5)<<16 // VEX.256.66.0F38.W0
	m.emit("LONG $%#x; BYTE $%#x // {vex} VPDPBUSD Y%d, Y%d, Y%d", prefix|0x50<<24, modRM(acc, a), a, w, acc)
}

// vdpbf16ps is acc += the dot products of each two bf16s of w and a. Go's assembler lacks it.
func (m *x86) vdpbf16ps(acc, w, a vector) {
	prefix := 0x62 | (^acc&8<<4|^a&24<<2|^acc&16|2)<<8 | (^w&15<<3|6)<<16 | (0x40|^w&16>>1)<<24 // EVEX.512.F3.0F38.W0
	m.emit("LONG $%#x; WORD $%#x // VDPBF16PS Z%d, Z%d, Z%d", prefix, 0x52|modRM(acc, a)<<8, a, w, acc)
}

func modRM(reg, rm vector) vector { return 0xc0 | reg&7<<3 | rm&7 }

// words reports whether A's elements are int16s, and wordSums whether the accumulators are.
func (d dot) words() bool          { return d.x86 != nil && !d.vnni && d.bits == 8 }
func (d dot) wordSums() bool       { return d.x86 != nil && !d.vnni && d.bits == 4 }
func (d dot) bf16() bool           { return d.bits == 16 }
func (d dot) winograd() bool       { return d.words() && d.exact }
func (d dot) elementBytes() int    { return pick(d.words() || d.bf16(), 2, 1) }
func (d dot) acc(i, j int) vector  { return vector(i*d.nrVectors + j) }
func (d dot) weights(j int) vector { return d.acc(d.rows, j) }
func (d dot) temp(i int) vector    { return d.weights(d.nrVectors + i) }

// filled is a vector in memory whose lanes all have the given bits.
func (m *machine) filled(bits int) mem {
	return m.table(fmt.Sprintf("filled%x", bits), 4, m.lanes(), func(int) int { return bits })
}

func (d dot) nibbleMask() vector { return d.temp(4) }

// byteMask selects the even bytes. With few rows the loads are the limit, and it has a register.
func (d dot) byteMask() operand {
	if v := d.temp(d.nrVectors + 4); int(v) < d.registers {
		return v
	}
	return d.filled(0x00ff00ff)
}

func (d dot) emitKernel() {
	if v, ok := d.byteMask().(vector); ok && d.winograd() && !d.movesSigns() {
		d.load(v, d.filled(0x00ff00ff))
	}
	d.mov(tileAt, arg("tile_a"))
	if d.mov(termsAt, arg("tile_terms")); d.bits == 4 {
		d.load(d.nibbleMask(), d.filled(0x0f0f0f0f))
	}
	d.eachBlock(func() {
		if d.bits == 4 {
			d.label("step")
		}
		for v := range pick(d.wordSums(), 0, d.weights(0)) {
			d.zero(v)
		}
		if d.bits == 4 {
			d.step(true)
			d.step(false)
			d.finish()
			d.countDown(stepsLeft, nibbleDepth, "step")
			return
		}
		if d.movesSigns() {
			d.signedSteps()
		} else {
			d.label("step")
			d.step(false)
			d.countDown(stepsLeft, dotStep, "step")
		}
		d.finish()
	})
}

// step multiplies dotStep elements of each row. With word sums, the first overwrites the accumulators.
func (d dot) step(first bool) {
	rowBytes, groups := dotStep*d.elementBytes(), dotStep*d.elementBytes()/4
	for i := 0; d.x86 == nil && i < d.rows; i++ {
		d.load(d.temp(i), at(tileAt, i*rowBytes))
	}
	for group := range groups {
		if d.winograd() {
			d.pairedGroups(group)
			continue
		}
		for j := range d.nrVectors {
			d.unpack(d.weights(j), group, j)
		}
		for i := range d.rows {
			a, product := d.temp(0), d.temp(1)
			if d.x86 != nil {
				d.x86.do("VPBROADCASTD", a, at(tileAt, i*rowBytes+4*group))
			}
			for j := range d.nrVectors {
				switch acc, w := d.acc(i, j), d.weights(j); {
				case d.x86 == nil:
					d.op(sdot(group), acc, w, d.temp(i))
				case d.vnni:
					d.x86.vpdpbusd(acc, w, a)
				case d.bf16():
					d.x86.vdpbf16ps(acc, w, a)
				case d.words():
					d.x86.do("VPMADDWD", product, w, a)
					d.op(iadd, acc, acc, product)
				case first && group == 0:
					d.x86.do("VPMADDUBSW", acc, w, a)
				default:
					d.x86.do("VPMADDUBSW", product, w, a)
					d.x86.do("VPADDW", acc, acc, product)
				}
			}
		}
	}
	d.add(tileAt, d.rows*rowBytes)
	d.advancePanel(dotStep * d.nrVectors * d.lanes() * d.bits / 8)
}

// pairedGroups multiplies an even group and the next, by Winograd's inner product.
func (d dot) pairedGroups(group int) {
	if group%2 == 1 {
		return
	}
	n := d.nrVectors
	a0, a1, left, right := d.temp(n), d.temp(n+1), d.temp(n+2), d.temp(n+3)
	for j := range n {
		d.load(d.temp(j), at(panelAt, (group/2*n+j)*d.bytes))
		d.op(and, d.weights(j), d.temp(j), d.byteMask())
		d.x86.do("VPSRLW", d.temp(j), d.temp(j), 8)
	}
	for i := range d.rows {
		d.x86.do("VPBROADCASTD", a0, at(tileAt, 2*dotStep*i+4*group))
		d.x86.do("VPBROADCASTD", a1, at(tileAt, 2*dotStep*i+4*group+4))
		for j := range n {
			d.x86.do("VPADDW", left, a0, d.temp(j))
			d.x86.do("VPADDW", right, a1, d.weights(j))
			d.x86.do("VPMADDWD", left, left, right)
			d.op(iadd, d.acc(i, j), d.acc(i, j), left)
		}
	}
}

// unpack loads the weights that multiply 32 bits of A. A vector of nibbles, or of bytes that become words, holds two such groups.
func (d dot) unpack(w vector, group, j int) {
	if d.bits != 4 && !d.words() {
		d.load(w, at(panelAt, (group*d.nrVectors+j)*d.bytes))
		return
	}
	switch d.load(w, at(panelAt, (group/2*d.nrVectors+j)*d.bytes)); {
	case d.words() && group%2 == 0:
		d.op(and, w, w, d.filled(0x00ff00ff))
	case d.words():
		d.x86.do("VPSRLW", w, w, 8)
	default:
		if group%2 == 1 {
			d.op(shiftRight, w, w, 4)
		}
		d.op(and, w, w, d.nibbleMask())
	}
}

// finish is C += (acc − zero·sum)·A's scale·B's scale, or if exact C = acc − zero·sum − A's zero·B's sum.
func (d dot) finish() {
	factor, sum := d.temp(0), d.temp(1)
	for j := 0; !d.exact && j < d.nrVectors; j++ {
		d.load(d.weights(j), at(scalesAt, j*d.bytes))
	}
	d.eachResult(d.rows, func(i, j int, c mem) {
		if d.bf16() {
			d.op(fma213, d.acc(i, j), d.weights(j), c)
			d.store(c, d.acc(i, j))
			return
		}
		if j == 0 {
			d.broadcast(factor, at(termsAt, termBytes*i))
			d.broadcast(sum, at(termsAt, termBytes*i+4))
		}
		acc, zeros := d.acc(i, j), at(zerosAt, j*d.bytes)
		if d.winograd() {
			d.broadcast(d.temp(2), at(termsAt, termBytes*i+8))
			if d.op(isub, acc, acc, d.temp(2)); !d.movesSigns() {
				d.op(isub, acc, acc, at(scalesAt, (d.nrVectors+j)*d.bytes))
			}
		}
		if product := d.weights(0); d.exact {
			d.op(imul, product, sum, zeros)
			d.op(isub, acc, acc, product)
			d.op(imul, product, factor, at(scalesAt, j*d.bytes))
			d.op(isub, acc, acc, product)
		} else {
			if d.wordSums() {
				d.x86.do("VPMADDWD", acc, acc, d.filled(0x00010001))
			}
			d.op(intToFloat, acc, acc)
			d.op(fnma, acc, sum, zeros)
			d.op(fmul, acc, acc, factor)
			d.op(fma213, acc, d.weights(j), c)
		}
		d.store(c, acc)
	})
	d.add(termsAt, termBytes*d.rows)
}

// emitQuantize writes the kernel that rounds a row of float32s into its place in a tile. Unless it is exact,
// each block is first scaled to ±127. The largest magnitude is found on the bits, so that a NaN wins.
func (d dot) emitQuantize() {
	const src, dst, terms, ahead, count, blocks gpr = 1, 2, 3, 4, 5, 6
	const x, temp, peak, factor, sum, magnitude, limit, pairs vector = 0, 1, 2, 3, 4, 5, 6, 7
	eachVector := func(label string, from gpr, body func(i int), after func()) {
		d.mov(count, arg("row_depth"))
		d.label(label)
		for i := range dotStep / d.lanes() {
			d.load(x, at(from, i*d.bytes))
			body(i)
		}
		after()
		d.add(from, 4*dotStep)
		d.countDown(count, dotStep, label)
	}
	d.mov(src, arg("row_src"))
	d.mov(dst, arg("row_dst"))
	d.mov(terms, arg("row_terms"))
	d.mov(blocks, arg("row_blocks"))
	d.broadcast(magnitude, d.bitsConstant(1<<31-1))
	d.constant(limit, 127)
	d.label("block")
	if d.exact {
		d.broadcast(factor, arg("row_shift"))
	} else {
		d.constant(peak, 0x1p-119) // so that 127/peak is finite, and peak/127 nearly normal
		d.mov(ahead, src)
		eachVector("peak", ahead, func(int) { d.op(and, x, x, magnitude); d.op(imax, peak, peak, x) }, func() {})
		d.across(imax, peak, temp)
		d.op(fdiv, factor, limit, peak)
		d.op(fdiv, peak, peak, limit)
		d.storeElement(at(terms, 0), peak)
	}
	d.zero(sum)
	d.zero(pairs)
	eachVector("round", src, func(i int) {
		d.op(pick(d.exact, fsub, fmul), x, x, factor)
		d.op(roundToInt, x, x)
		if d.op(iadd, sum, sum, x); d.winograd() { // which meets each pair twice
			d.swapLanes(temp, x, 8)
			d.op(imul, temp, temp, x)
			d.op(iadd, pairs, pairs, temp)
		}
		d.narrow(x, temp)
		d.move(unaligned, at(dst, i*d.lanes()*d.elementBytes()), sized{x, d.lanes() * d.elementBytes()})
	}, func() { d.add(dst, arg("row_dstStep")) })
	d.storeSums(terms, sum, pairs, temp)
	d.add(terms, arg("row_termsStep"))
	d.countDown(blocks, 1, "block")
	d.ret()
}

// across leaves the reduction of v's lanes in each.
func (d dot) across(op opcode, v, temp vector) {
	for distance := d.bytes / 2; distance >= 4; distance /= 2 {
		d.swapLanes(temp, v, distance)
		d.op(op, v, v, temp)
	}
}

// storeSums stores a block's terms, given the lanes' sums of its integers, and twice those of its pairs' products.
func (d dot) storeSums(terms gpr, sum, pairs, temp vector) {
	if d.across(iadd, sum, temp); !d.exact {
		d.op(intToFloat, sum, sum)
	}
	if d.storeElement(at(terms, 4), sum); d.winograd() {
		d.across(iadd, pairs, temp)
		d.x86.do("VPSRAD", pairs, pairs, 1)
		d.storeElement(at(terms, 8), pairs)
	}
}

// emitCopyBytes is the exact emitQuantize for a row that it reads in place, as runs of bytes. On x86 it uses 256 bits at most.
func (d dot) emitCopyBytes() {
	const src, dst, terms, run, count, runs gpr = 1, 2, 3, 4, 5, 6
	const x, temp, flip, ones, sum, pairs vector = 0, 1, 2, 3, 4, 5
	d.mov(run, arg("row_src"))
	d.mov(dst, arg("row_dst"))
	d.mov(terms, arg("row_terms"))
	d.mov(runs, arg("row_blocks"))
	d.broadcast(flip, arg("row_flip"))
	d.load(ones, d.filled(pick(d.x86 == nil, 0x01010101, 0x00010001)))
	d.zero(sum)
	d.zero(pairs)
	d.label("run")
	d.mov(src, run)
	d.mov(count, arg("row_depth"))
	d.label("step")
	if x86 := d.x86; x86 == nil {
		d.op(xor, x, flip, at(src, 0))
		d.store(at(dst, 0), x)
		d.op(sdot(0), sum, x, ones)
	} else {
		if x86.do("VPXOR", xmm(x), xmm(flip), at(src, 0)); !d.words() {
			x86.do("VMOVDQU", at(dst, 0), xmm(x))
		}
		if x86.do("VPMOVSXBW", ymm(x), xmm(x)); d.words() {
			x86.do("VMOVDQU", at(dst, 0), ymm(x))
			x86.do("VPSHUFD", ymm(temp), ymm(x), 0xb1)
			x86.do("VPMADDWD", ymm(temp), ymm(temp), ymm(x))
			x86.do("VPADDD", ymm(pairs), ymm(pairs), ymm(temp))
		}
		x86.do("VPMADDWD", ymm(x), ymm(x), ymm(ones))
		x86.do("VPADDD", ymm(sum), ymm(sum), ymm(x))
	}
	d.add(src, dotStep)
	d.add(dst, arg("row_dstStep"))
	d.countDown(count, dotStep, "step")
	d.add(run, arg("row_srcStep"))
	d.countDown(runs, 1, "run")
	d.storeSums(terms, sum, pairs, temp)
	d.ret()
}

// emitNarrowToBF16 takes the place of emitQuantize for a row that was widened from bf16, as one block.
func (d dot) emitNarrowToBF16() {
	const src, dst, count gpr = 1, 2, 3
	const x vector = 0
	d.mov(src, arg("row_src"))
	d.mov(dst, arg("row_dst"))
	d.mov(count, arg("row_depth"))
	d.label("step")
	d.load(x, at(src, 0))
	d.op(shiftRight, x, x, 16)
	d.x86.do("VPMOVDW", at(dst, 0), x)
	d.add(src, 4*dotStep)
	d.add(dst, arg("row_dstStep"))
	d.countDown(count, dotStep, "step")
	d.ret()
}

// narrow packs v's 32-bit integers into its low bytes, as elements of A.
func (d dot) narrow(v, temp vector) {
	switch {
	case d.x86 == nil:
		d.op(xtn16, v, v)
		d.op(xtn8, v, v)
	case d.avx512():
		d.x86.do(pick(d.words(), "VPMOVDW", "VPMOVDB"), sized{v, d.lanes() * d.elementBytes()}, v)
	default:
		d.x86.do("VEXTRACTI128", xmm(temp), v, 1)
		if d.x86.do("VPACKSSDW", xmm(v), xmm(v), xmm(temp)); !d.words() {
			d.x86.do("VPACKSSWB", xmm(v), xmm(v), xmm(v))
		}
	}
}
