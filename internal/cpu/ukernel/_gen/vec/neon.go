package main

import (
	"fmt"
	"strings"
)

// neon emits the handlers of vec's instructions for arm64, as machine does for amd64.
//
// The accumulator is vector registers 0 to 15, a tile as large as AVX2's. R0 is the state, R1 the
// instruction, R2 the room, R3 the operands, R4 the row, R5 the column, and R6 the columns
// from this tile to the row's end. R7 to R10 and the other vectors are free in every handler.
type neon struct {
	*armText
	names []string
}

const (
	neonVectors = 16
	free        = neonVectors // the first free vector register
	neonTile    = 16 * neonVectors
)

func (m *neon) tile() int { return neonTile / m.size }

func generateNEON() error {
	var declarations strings.Builder
	for _, size := range []int{4, 8} {
		m, name := &neon{armText: newARMText(size)}, fmt.Sprint("NEONF", 8*size)
		m.control(name)
		m.binaries()
		m.unaries()
		m.transfers()
		m.folds()
		m.tables(name)
		declareMachine(&declarations, name, m.names)
		if err := m.write("machine_" + name); err != nil {
			return err
		}
	}
	if err := generateARMTransposes(); err != nil {
		return err
	}
	return writeGoFile("vec", "machines_arm64", declarations.String())
}

func (m *neon) tables(name string) {
	m.leaf("handlers"+name, "0-8")
	m.emit("MOVD $handlers<>(SB), R0; MOVD R0, ret+0(FP); RET")
	m.text.WriteString("\n")
	for i, handler := range m.names {
		fmt.Fprintf(&m.text, "DATA handlers<>+%d(SB)/8, $·%s<>(SB)\n", 8*i, handler)
	}
	fmt.Fprintf(&m.text, "GLOBL handlers<>(SB), NOPTR, $%d\n\n", 8*len(m.names))
	for offset := 0; offset < neonTile; offset += 8 {
		fmt.Fprintf(&m.text, "DATA onesThenZeros<>+%d(SB)/8, $-1\n", offset)
	}
	fmt.Fprintf(&m.text, "GLOBL onesThenZeros<>(SB), RODATA|NOPTR, $%d\n", 2*neonTile)
}

func (m *neon) begin(name string) {
	m.names = append(m.names, name)
	m.leaf(name+"<>", "0")
}

func (m *neon) next() { m.emit("MOVD.W instruction__size(R1), R7; B (R7)") }

func (m *neon) handler(name string, body func()) {
	m.begin(name)
	body()
	m.next()
}

func (m *neon) each(body func(a int)) {
	for a := range neonVectors {
		body(a)
	}
}

func (m *neon) control(name string) {
	m.leaf("resume"+name, "0-8")
	m.emit("MOVD args+0(FP), R0; MOVD state_code(R0), R1; MOVD state_pc(R0), R7; ADD R7, R1")
	m.emit("MOVD state_room(R0), R2; MOVD state_operands(R0), R3; MOVD state_row(R0), R4; MOVD state_column(R0), R5")
	m.emit("MOVD state_columns(R0), R6; SUB R5, R6; ADD $%d, R2, R7", homeOffset)
	m.load(0, neonVectors)
	m.emit("MOVD (R1), R7; B (R7)")

	m.begin("escape")
	m.emit("ADD $%d, R2, R7", homeOffset)
	m.store(0, neonVectors, "R7")
	m.emit("MOVD state_code(R0), R7; SUB R7, R1; MOVD R1, state_pc(R0); MOVD R4, state_row(R0); MOVD R5, state_column(R0); RET")

	m.begin("end")
	m.emit("ADD $%d, R5; SUBS $%[1]d, R6; BLE nextRow", m.tile())
	m.label("again")
	m.emit("MOVD state_code(R0), R1; MOVD (R1), R7; B (R7)")
	m.label("nextRow")
	m.emit("MOVD $0, R5; MOVD state_columns(R0), R6; ADD $1, R4; MOVD state_rows(R0), R7; CMP R7, R4; BLT again")
	m.emit("MOVD R4, state_row(R0); RET")
}

// inRoom puts the instruction's place in the room in a register.
func (m *neon) inRoom(r string) { m.emit("MOVWU instruction_offset(R1), %s; ADD R2, %[1]s", r) }

func log2(size int) int { return map[int]int{1: 0, 2: 1, 4: 2, 8: 3}[size] }

// locate puts in R7 the address of the operand's row, or of the tile within it. It uses R8.
func (m *neon) locate(size int, atColumn bool) {
	m.emit("MOVD instruction_operand(R1), R7; ADD R3, R7; LDP (R7), (R7, R8); MUL R4, R8")
	if atColumn {
		m.emit("ADD R5, R8")
	}
	m.emit("ADD R8<<%d, R7", log2(size))
}

// copyRowEnd copies the elements that are left of the row. It uses R9 and R10, and moves both addresses on.
func (m *neon) copyRowEnd(size int, to, from, label string) {
	m.emit("LSL $%d, R6, R9; B %sTest", log2(size), label)
	m.label(label)
	m.emit("FMOVQ.P 16(%s), F31; FMOVQ.P F31, 16(%s); SUB $16, R9", from, to)
	m.label(label + "Test")
	m.emit("CMP $16, R9; BGE %s", label)
	for bytes := 8; bytes >= size; bytes /= 2 {
		m.emit("TBZ $%d, R9, 3(PC)", log2(bytes))
		m.emit("%s.P %d(%s), R10; %[1]s.P R10, %[2]d(%[4]s)", map[int]string{1: "MOVB", 2: "MOVH", 4: "MOVW", 8: "MOVD"}[bytes], bytes, from, to)
	}
}

// locateReadable is locate for a tile that is read. Tiles run past the end of
// a row, unless that would enter another page; then a copy is read.
func (m *neon) locateReadable(size int) {
	m.locate(size, true)
	m.emit("CMP $%d, R6; BGE readable", m.tile())
	m.emit("AND $%d, R7, R8; CMP $%d, R8; BLE readable", pageBytes-1, pageBytes-m.tile()*size)
	m.emit("ADD $%d, R2, R8", spareOffset)
	m.copyRowEnd(size, "R8", "R7", "fromRow")
	m.emit("ADD $%d, R2, R7", spareOffset)
	m.label("readable")
}

// storeTile writes the registers from first on, which hold elements of so many bytes.
func (m *neon) storeTile(first, size int) {
	count := neonVectors * size / m.size
	m.locate(size, true)
	m.emit("CMP $%d, R6; BLT partial", m.tile())
	m.store(first, count, "R7")
	m.next()
	m.label("partial")
	m.emit("ADD $%d, R2, R8", spareOffset)
	m.store(first, count, "R8")
	m.emit("ADD $%d, R2, R8", spareOffset)
	m.copyRowEnd(size, "R7", "R8", "toRow")
}

func (m *neon) binaries() {
	plain := func(name string) func(a, b int) { return func(a, b int) { m.op(name, a, a, b) } }
	reversed := func(name string) func(a, b int) { return func(a, b int) { m.op(name, a, b, a) } }
	for _, binary := range []struct {
		name string
		op   func(a, b int)
	}{
		{"load", m.move}, {"add", plain("fadd")}, {"sub", plain("fsub")}, {"subFrom", reversed("fsub")},
		{"mul", plain("fmul")}, {"div", plain("fdiv")}, {"divInto", reversed("fdiv")}, {"min", plain("fmin")}, {"max", plain("fmax")},
		{"and", plain("and")}, {"or", plain("orr")}, {"xor", plain("eor")}, {"andNot", reversed("bic")},
		{"less", reversed("fcmgt")}, {"lessEqual", reversed("fcmge")}, {"greater", plain("fcmgt")}, {"greaterEqual", plain("fcmge")},
		{"equal", plain("fcmeq")}, {"notEqual", func(a, b int) { m.op("fcmeq", a, a, b); m.op("mvn", a, a) }},
	} {
		withTile := func() {
			if binary.name == "load" {
				m.load(0, neonVectors)
				return
			}
			m.load(free, neonVectors)
			m.each(func(a int) { binary.op(a, free+a) })
		}
		withElement := func() {
			m.splat(free, "R7")
			m.each(func(a int) { binary.op(a, free) })
		}
		m.handler(binary.name+"Slot", func() { m.inRoom("R7"); withTile() })
		m.handler(binary.name+"Constant", func() { m.inRoom("R7"); withElement() })
		m.handler(binary.name+"Element", func() { m.locate(m.size, false); withElement() })
		m.handler(binary.name+"Row", func() { m.locateReadable(m.size); withTile() })
	}
}

// neonStorage is how one element type is converted. widen takes the free registers to the
// accumulator, and narrow packs that into its first registers. Integers arrive within their range.
type neonStorage struct {
	name          string
	size          int
	widen, narrow func()
}

func (m *neon) storages() []neonStorage {
	double := func(name string, to, from, count int) {
		for i := range 2 * count {
			m.resize(name, i%2, to+i, from+i/2)
		}
	}
	widening := func(name string) func() { return func() { double(name, 0, free, neonVectors/2) } }
	narrowing := func(name string) func() { return func() { m.each(func(a int) { m.resize(name, a%2, a/2, a) }) } }
	lanewise := func(name string, from int) { m.each(func(a int) { m.op(name, a, from+a) }) }
	integer := func(name string, size int, extend string) neonStorage {
		return neonStorage{name, size, func() {
			from := free
			for narrow := size; narrow < m.size; narrow *= 2 {
				to := map[bool]int{false: free + 8, true: 0}[2*narrow == m.size]
				double(extend+map[int]string{1: " 8h 8b", 2: " 4s 4h", 4: " 2d 2s"}[narrow], to, from, neonVectors*narrow/m.size)
				from = to
			}
			lanewise("scvtf", from)
		}, func() {
			lanewise("fcvtns", 0)
			for narrow := m.size / 2; narrow >= size; narrow /= 2 {
				m.pack("VUZP1", narrow)
			}
		}}
	}
	same := neonStorage{name: fmt.Sprint("f", 8*m.size), size: m.size, narrow: func() {}}
	if m.size == 8 {
		return []neonStorage{same, {"f32", 4, widening("fcvtl 2d 2s"), narrowing("fcvtn 2s 2d")}, integer("i32", 4, "sxtl")}
	}
	return []neonStorage{
		same, {"f16", 2, widening("fcvtl 4s 4h"), narrowing("fcvtn 4h 4s")}, {"bf16", 2, widening("shll 4s 4h"), m.narrowBFloat16},
		integer("i8", 1, "sxtl"), integer("u8", 1, "uxtl"), integer("u16", 2, "uxtl"), integer("i32", 4, ""),
		{name: "u32", size: 4, widen: func() { lanewise("ucvtf", free) }},
	}
}

// pack keeps one half of each element, of so many bytes.
func (m *neon) pack(half string, size int) {
	for i := range neonVectors * size / m.size {
		m.shuffle(half, size, i, 2*i, 2*i+1)
	}
}

// narrowBFloat16 adds just under half a unit, and one more if the kept part is odd.
func (m *neon) narrowBFloat16() {
	const t, one, underHalf, nan = free, free + 1, free + 2, free + 3
	m.splatBits(one, 1)
	m.splatBits(underHalf, 0x7fff)
	m.splatBits(nan, 0x7fc00000)
	m.each(func(a int) {
		m.op("fcmeq", t, a, a)
		m.op("bif", a, nan, t)
		m.shift("VUSHR", 16, t, a)
		m.op("and", t, t, one)
		m.op("add", a, a, underHalf)
		m.op("add", a, a, t)
	})
	m.pack("VUZP2", 2)
}

func (m *neon) transfers() {
	for size := 1; size <= 8; size *= 2 {
		for i, name := range prefetchNames {
			m.handler(fmt.Sprint(name, "_", size), func() {
				m.locate(size, true)
				m.emit("MOVWU instruction_count(R1), R8; ADD R8, R7")
				for offset := 0; offset < m.tile()*size; offset += 64 {
					m.emit("PRFM %d(R7), PLDL%dKEEP", offset, 1+i%2)
				}
			})
		}
	}
	for _, s := range m.storages() {
		if s.widen != nil {
			m.handler("read_"+s.name, func() {
				m.locateReadable(s.size)
				m.load(free, neonVectors*s.size/m.size)
				s.widen()
			})
		}
		if s.size == 2 {
			m.handler("readElement_"+s.name, func() {
				m.locate(s.size, false)
				for i := range neonVectors / 2 {
					m.emit("VLD1R (R7), [V%d.H8]", free+i)
				}
				s.widen()
			})
		}
		if s.narrow != nil {
			m.handler("write_"+s.name, func() {
				s.narrow()
				m.storeTile(0, s.size)
			})
		}
	}
}

func (m *neon) folds() {
	for i, op := range []string{"fadd", "fmul", "fmin", "fmax"} {
		m.handler("fold_"+[]string{"sum", "product", "min", "max"}[i], func() { m.fold(op) })
	}
	m.handler("accumulate", func() {
		m.locateReadable(m.size)
		m.load(free, neonVectors)
		m.each(func(a int) { m.op("fadd", free+a, free+a, a) })
		m.storeTile(free, m.size)
	})
}

// fold keeps a vector of lanes in the room, with the reducer's identity 64 bytes on.
// It leaves the accumulator as it is within the row.
func (m *neon) fold(op string) {
	const total, other, identity = free, 30, 31
	intoOne := func() {
		for from, n := 0, neonVectors/2; n > 0; from, n = free, n/2 {
			for i := range n {
				m.op(op, free+i, from+i, from+n+i)
			}
		}
		m.emit("FMOVQ (R9), F%d", other)
		m.op(op, total, total, other)
	}
	m.inRoom("R9")
	m.emit("CMP $%d, R6; BLE last", m.tile())
	intoOne()
	m.emit("FMOVQ F%d, (R9)", total)
	m.next()

	m.label("last")
	m.emit("ADD $64, R9, R7")
	m.splat(identity, "R7")
	m.emit("BEQ whole; MOVD $onesThenZeros<>+%d(SB), R7; SUB R6<<%d, R7", neonTile, log2(m.size))
	m.each(func(a int) {
		if a%4 == 0 {
			m.load(free, 4)
		}
		m.op("bif", a, identity, free+a%4)
	})
	m.label("whole")
	intoOne()
	m.emit("FMOVQ F%d, (R9)", identity)
	for distance := 8; distance >= m.size; distance /= 2 {
		m.emit("VEXT $%d, V%d.B16, V%[2]d.B16, V%d.B16", distance, total, other)
		m.op(op, total, total, other)
	}
	m.locate(m.size, false)
	m.splat(other, "R7")
	m.op(op, total, total, other)
	m.emit("FMOV%s F%d, (R7)", shapes[m.size][:1], total)
}
