package main

import "fmt"

// storageType is how the interpreter converts one element type to and from the compute type.
type storageType struct {
	name string
	size int
	// widen converts a vector's worth of elements in memory, or for types of 8 and 16 bits in v's own low part.
	widen func(v vector, from operand)
	// narrow leaves v's elements packed in its low bytes. Values for an integer type arrive within its range.
	narrow func(v vector)
	// prepare, if not nil, loads narrow's constants.
	prepare func()
}

func (m *interpreter) storageTypes() []storageType {
	same := storageType{name: fmt.Sprint("f", 8*m.size), size: m.size, narrow: func(vector) {}}
	if m.x86 == nil {
		return append([]storageType{same}, m.armStorageTypes()...)
	}
	return append([]storageType{same}, m.x86StorageTypes()...)
}

func (m *machine) widenF16(v vector, from operand) { m.x86.do("VCVTPH2PS", v, from) }

func (m *machine) widenBF16(v vector, from operand) {
	m.x86.do("VPMOVZXWD", v, from)
	m.op(shiftLeft, v, v, 16)
}

func (m *interpreter) x86StorageTypes() []storageType {
	do := m.x86.do
	half := func(v vector) sized { return sized{v, m.bytes / 2} }
	by := func(name string) func(vector, operand) { return func(v vector, from operand) { do(name, v, from) } }
	if m.size == 8 {
		narrow := func(name string) func(vector) {
			return func(v vector) { do(name+pick(m.avx512(), "", "Y"), half(v), v) }
		}
		integer := func(name string, size int, extend string) storageType {
			return storageType{name: name, size: size, widen: func(v vector, from operand) { do(extend, half(v), from); do("VCVTDQ2PD", v, half(v)) }}
		}
		return []storageType{
			{name: "f32", size: 4, widen: by("VCVTPS2PD"), narrow: narrow("VCVTPD2PS")},
			{name: "i32", size: 4, widen: by("VCVTDQ2PD"), narrow: narrow("VCVTPD2DQ")},
			integer("i8", 1, "VPMOVSXBD"), integer("u8", 1, "VPMOVZXBD"), integer("i16", 2, "VPMOVSXWD"), integer("u16", 2, "VPMOVZXWD"),
			{name: "i64", size: 8, widen: m.widenInt64},
		}
	}
	integer := func(name string, size int, extend string, pack func(vector)) storageType {
		return storageType{
			name: name, size: size,
			widen:  func(v vector, from operand) { do(extend, v, from); m.op(intToFloat, v, v) },
			narrow: func(v vector) { m.op(roundToInt, v, v); pack(v) },
		}
	}
	all := []storageType{
		{name: "f16", size: 2, widen: m.widenF16, narrow: func(v vector) { do("VCVTPS2PH", half(v), v, 0) }},
		m.bf16(m.widenBF16, m.packWords),
		integer("i8", 1, "VPMOVSXBD", func(v vector) { m.packBytes(v, "VPACKSSWB") }),
		integer("u8", 1, "VPMOVZXBD", func(v vector) { m.packBytes(v, "VPACKUSWB") }),
		integer("u16", 2, "VPMOVZXWD", m.packWords),
		integer("i16", 2, "VPMOVSXWD", func(v vector) { m.op(shiftLeft, v, v, 16); m.op(shiftRight, v, v, 16); m.packWords(v) }),
		{name: "i32", size: 4, widen: by("VCVTDQ2PS"), narrow: m.saturateToInt32},
	}
	if m.avx512() {
		all = append(all, storageType{name: "u32", size: 4, widen: by("VCVTUDQ2PS")})
	}
	return all
}

// widenInt64 puts each half of an integer in the mantissa of a float, so that only their sum rounds.
func (m *interpreter) widenInt64(v vector, from operand) {
	if m.avx512() {
		m.x86.do("VCVTQQ2PD", v, from)
		return
	}
	const twoTo52, twoTo84AndSign = 0x4330000000000000, 0x4530000080000000
	all := func(name string, bits int) mem { return m.table(name, 8, m.lanes(), func(int) int { return bits }) }
	high := m.temp(0)
	m.load(v, from)
	m.op(shiftRight, high, v, 32)
	m.op(xor, high, high, all("highBias", twoTo84AndSign))
	m.x86.do("VPBLENDD", v, v, all("lowBias", twoTo52), 0xaa)
	m.op(fsub, high, high, all("bothBiases", twoTo84AndSign|1<<20))
	m.op(fadd, v, v, high)
}

// saturateToInt32 corrects 2³¹, the float32 nearest to MaxInt32, which x86 converts to MinInt32.
func (m *interpreter) saturateToInt32(v vector) {
	t := m.temp(0)
	m.op(roundToInt, t, v)
	m.op(andNot, v, v, t)
	m.x86.do("VPSRAD", v, v, 31)
	m.op(xor, v, v, t)
}

func (m *interpreter) packWords(v vector) {
	if m.avx512() {
		m.x86.do("VPMOVDW", ymm(v), v)
		return
	}
	m.x86.do("VEXTRACTI128", xmm(m.temp(0)), v, 1)
	m.x86.do("VPACKUSDW", xmm(v), xmm(v), xmm(m.temp(0)))
}

func (m *interpreter) packBytes(v vector, pack string) {
	if m.avx512() {
		m.x86.do("VPMOVDB", xmm(v), v)
		return
	}
	m.x86.do("VEXTRACTI128", xmm(m.temp(0)), v, 1)
	m.x86.do("VPACKSSDW", xmm(v), xmm(v), xmm(m.temp(0)))
	m.x86.do(pack, xmm(v), xmm(v), xmm(v))
}

// resize is one of Arm's instructions that take the low half of a vector to a whole one, or back.
func resize(name string, encoding uint32) opcode {
	return opcode{arm: name, encoding: encoding, anySize: true}
}

var (
	xtn8, xtn16, xtn32         = resize("xtn 8b", 0x0e212800), resize("xtn 4h", 0x0e612800), resize("xtn 2s", 0x0ea12800)
	fcvtlHalves, shllHalves    = resize("fcvtl 4s", 0x0e217800), resize("shll 4s", 0x2e613800)
	fcvtlSingles, fcvtnDoubles = resize("fcvtl 2d", 0x0e617800), resize("fcvtn 2s", 0x0e616800)
)

func (m *interpreter) armStorageTypes() []storageType {
	sxtl8, sxtl16, sxtl32 := resize("sxtl 8h", 0x0f08a400), resize("sxtl 4s", 0x0f10a400), resize("sxtl 2d", 0x0f20a400)
	uxtl8, uxtl16 := resize("uxtl 8h", 0x2f08a400), resize("uxtl 4s", 0x2f10a400)
	chain := func(ops ...opcode) func(vector) {
		return func(v vector) {
			for _, op := range ops {
				m.op(op, v, v)
			}
		}
	}
	of := func(name string, size int, widen, narrow func(vector)) storageType {
		return storageType{name: name, size: size, narrow: narrow, widen: func(v vector, from operand) {
			if inMemory(from) {
				m.move(unaligned, sized{v, size * m.lanes()}, from)
			}
			widen(v)
		}}
	}
	if m.size == 8 {
		return []storageType{
			of("f32", 4, chain(fcvtlSingles), chain(fcvtnDoubles)),
			of("i32", 4, chain(sxtl32, intToFloat), chain(roundToInt, xtn32)),
			of("i64", 8, chain(intToFloat), nil),
		}
	}
	return []storageType{
		of("f16", 2, chain(fcvtlHalves), chain(resize("fcvtn 4h", 0x0e216800))),
		m.bf16(of("bf16", 2, chain(shllHalves), nil).widen, chain(xtn16)),
		of("i8", 1, chain(sxtl8, sxtl16, intToFloat), chain(roundToInt, xtn16, xtn8)),
		of("u8", 1, chain(uxtl8, uxtl16, intToFloat), chain(roundToInt, xtn16, xtn8)),
		of("u16", 2, chain(uxtl16, intToFloat), chain(roundToInt, xtn16)),
		of("i16", 2, chain(sxtl16, intToFloat), chain(roundToInt, xtn16)),
		of("i32", 4, chain(intToFloat), chain(roundToInt)),
		of("u32", 4, chain(opcode{arm: "ucvtf", encoding: 0x6e21d800}), nil),
	}
}

// bf16 rounds to nearest even by adding 0x7fff, and 1 more if the kept half is odd. NaNs are made canonical first.
func (m *interpreter) bf16(widen func(vector, operand), packWords func(vector)) storageType {
	t, oddWords, minusOne, keptBit, underHalf, nan := m.temp(0), m.temp(3), m.temp(4), m.temp(5), m.temp(6), m.temp(7)
	prepare := func() {
		if m.broadcastBits(underHalf, 0x7fff); !m.avx512() {
			m.broadcastBits(nan, 0x7fc00000)
			return
		}
		const canonicalNaNs = 0x33 // for VFIXUPIMM
		m.broadcastBits(nan, canonicalNaNs)
		m.x86.do("VPTERNLOGD", minusOne, underHalf, underHalf, 0xff)
		m.broadcastBits(keptBit, 1<<16)
		m.move(unaligned, ymm(oddWords), m.table("oddWords", 2, 16, func(i int) int { return 2*i + 1 }))
	}
	return storageType{name: "bf16", size: 2, widen: widen, prepare: prepare, narrow: func(v vector) {
		if m.avx512() {
			m.x86.do("VFIXUPIMMPS", v, v, nan, 0)
			m.x86.do("VPTESTMD", opmask(5), v, keptBit)
			m.op(iadd, v, v, underHalf)
			m.x86.do("VPSUBD", v, opmask(5), v, minusOne)
			m.x86.do("VPERMW", v, oddWords, v)
			return
		}
		m.compare(isUnordered, t, v, v)
		m.blend(v, t, nan, v)
		m.op(shiftLeft, t, v, 15)
		m.op(shiftRight, t, t, 31)
		m.op(iadd, v, v, underHalf)
		m.op(iadd, v, v, t)
		m.op(shiftRight, v, v, 16)
		packWords(v)
	}}
}
