package main

import (
	"fmt"

	"github.com/mmcloughlin/avo/attr"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// storage is how one element type is converted. Values for an integer type arrive within its range.
type storage struct {
	name string
	size int
	// load widens from memory into a register of loadSize bytes an element; then finishes the job.
	load     string
	loadSize int
	then     func(i int)
	// prepare sets up registers for narrow, which leaves vector i packed in its low bytes.
	prepare func()
	narrow  func(i int)
}

func (m *machine) storages() []storage {
	same := storage{name: fmt.Sprint("f", 8*m.size), size: m.size, narrow: func(int) {}}
	if m.size == 8 {
		half := func(i int) reg.Register { return sized(i, m.bytes/2) }
		narrow := func(name string) func(int) {
			return func(i int) { m.do(name+map[bool]string{false: "Y"}[m.wide()], m.v(i), half(i)) }
		}
		return []storage{
			same,
			{name: "f32", size: 4, load: "VCVTPS2PD", loadSize: 8, narrow: narrow("VCVTPD2PS")},
			{name: "i32", size: 4, load: "VCVTDQ2PD", loadSize: 8, narrow: narrow("VCVTPD2DQ")},
			{name: "i8", size: 1, load: "VPMOVSXBD", loadSize: 4, then: func(i int) { m.do("VCVTDQ2PD", half(i), m.v(i)) }},
		}
	}
	toFloat := func(i int) { m.do("VCVTDQ2PS", m.v(i), m.v(i)) }
	all := []storage{
		same,
		{name: "f16", size: 2, load: "VCVTPH2PS", loadSize: 4, narrow: func(i int) { m.do("VCVTPS2PH", 0, m.v(i), sized(i, m.bytes/2)) }},
		{
			name: "bf16", size: 2, load: "VPMOVZXWD", loadSize: 4, then: func(i int) { m.do("VPSLLD", 16, m.v(i), m.v(i)) },
			prepare: m.prepareBFloat16, narrow: m.narrowBFloat16,
		},
		{name: "i8", size: 1, load: "VPMOVSXBD", loadSize: 4, then: toFloat, narrow: func(i int) { m.narrowByte(i, "VPACKSSWB") }},
		{name: "u8", size: 1, load: "VPMOVZXBD", loadSize: 4, then: toFloat, narrow: func(i int) { m.narrowByte(i, "VPACKUSWB") }},
		{name: "u16", size: 2, load: "VPMOVZXWD", loadSize: 4, then: toFloat, narrow: func(i int) {
			m.do("VCVTPS2DQ", m.v(i), m.v(i))
			m.packWords(i)
		}},
		{name: "i32", size: 4, load: "VCVTDQ2PS", loadSize: 4, narrow: m.narrowInt32},
	}
	if m.wide() {
		all = append(all, storage{name: "u32", size: 4, load: "VCVTUDQ2PS", loadSize: 4})
	}
	return all
}

// narrowInt32 mends 2³¹, the nearest float32 to the greatest integer, which converts to the least.
func (m *machine) narrowInt32(i int) {
	a, t := m.v(i), m.v(t0)
	m.do("VCVTPS2DQ", a, t)
	m.do("VANDNPS", t, a, a)
	m.do("VPSRAD", 31, a, a)
	m.do("VXORPS", t, a, a)
}

// splat puts 32 bits in every lane of register i.
func (m *machine) splat(bits, i int) {
	m.do("MOVL", bits, reg.ECX)
	if m.wide() {
		m.do("VPBROADCASTD", reg.ECX, m.v(i))
		return
	}
	m.do("VMOVD", reg.ECX, sized(i, 16))
	m.do("VPBROADCASTD", sized(i, 16), m.v(i))
}

func (m *machine) prepareBFloat16() {
	if m.splat(0x7fff, 14); !m.wide() {
		m.splat(0x7fc00000, 15)
		return
	}
	const plainNaNs = 0x33 // for VFIXUPIMM
	m.splat(plainNaNs, 15)
	m.do("VPTERNLOGD", 0xff, m.v(14), m.v(14), m.v(12))
	m.splat(1<<16, 13)
	m.do("VMOVUPS", m.oddWords, sized(11, 32))
}

// narrowBFloat16 adds just under half a unit, and one more if the kept part is odd.
func (m *machine) narrowBFloat16(i int) {
	a, t := m.v(i), m.v(t0)
	if m.wide() {
		m.do("VFIXUPIMMPS", 0, m.v(15), a, a)
		m.do("VPTESTMD", m.v(13), a, opmask(5))
		m.do("VPADDD", m.v(14), a, a)
		m.do("VPSUBD", m.v(12), a, opmask(5), a)
		m.do("VPERMW", a, m.v(11), a)
		return
	}
	m.do("VCMPPS", unordered, a, a, t)
	m.do("VBLENDVPS", t, m.v(15), a, a)
	m.do("VPSLLD", 15, a, t)
	m.do("VPSRLD", 31, t, t)
	m.do("VPADDD", m.v(14), a, a)
	m.do("VPADDD", t, a, a)
	m.do("VPSRLD", 16, a, a)
	m.packWords(i)
}

// makeTables lists the odd numbers to 31 as words, and all from 0 to 31 as double words.
func (m *machine) makeTables() {
	m.oddWords = m.c.StaticGlobal("numbers")
	m.c.DataAttributes(attr.RODATA | attr.NOPTR)
	for i := range 16 {
		m.c.AppendDatum(operand.U16(2*i + 1))
	}
	m.counting = m.oddWords.Offset(32)
	for i := range 32 {
		m.c.AppendDatum(operand.U32(i))
	}
}

func (m *machine) packWords(i int) {
	if m.wide() {
		m.do("VPMOVDW", m.v(i), sized(i, 32))
		return
	}
	m.do("VEXTRACTI128", 1, m.v(i), sized(t0, 16))
	m.do("VPACKUSDW", sized(t0, 16), sized(i, 16), sized(i, 16))
}

func (m *machine) narrowByte(i int, pack string) {
	low := sized(i, 16)
	m.do("VCVTPS2DQ", m.v(i), m.v(i))
	if m.wide() {
		m.do("VPMOVDB", m.v(i), low)
		return
	}
	m.do("VEXTRACTI128", 1, m.v(i), sized(t0, 16))
	m.do("VPACKSSDW", sized(t0, 16), low, low)
	m.do(pack, low, low, low)
}

func (m *machine) transfers() {
	for size := 1; size <= 8; size *= 2 {
		for i, name := range prefetchNames {
			m.handler(fmt.Sprint(name, "_", size), func() { m.prefetch(size, i%2, name == "prefetchTouching") })
		}
	}
	for _, s := range m.storages() {
		if s.load != "" {
			m.handler("read_"+s.name, func() { m.readTile(s) })
		}
		if s.size == 2 {
			m.handler("readElement_"+s.name, func() { m.readElement(s) })
		}
		if s.narrow != nil {
			m.handler("write_"+s.name, func() { m.writeTile(s, false) })
			m.handler("writeStreaming_"+s.name, func() { m.writeTile(s, m.lanes()*s.size >= 16) })
		}
	}
}

// prefetchNames has those at odd places fetch to level 2 only.
var prefetchNames = []string{"prefetch", "prefetchFar", "prefetchTouching"}

// prefetch may touch a line of a whole tile after each line that it fetches.
func (m *machine) prefetch(size, level int, touching bool) {
	all := func(touches bool) {
		for offset := 0; offset < m.tile()*size; offset += 64 {
			if m.do(fmt.Sprint("PREFETCHT", level), at(reg.RAX, offset).Idx(reg.RCX, 1)); touches {
				m.do("MOVBLZX", at(reg.RAX, offset), reg.EDX)
			}
		}
	}
	m.locate(size, true)
	if m.do("MOVL", member(pc, "instruction_count"), reg.ECX); touching {
		m.do("CMPQ", left, m.tile())
		m.do("JLT", "partial")
		all(true)
		m.next()
		m.c.Label("partial")
	}
	all(false)
}

func (m *machine) readTile(s storage) {
	m.locateReadable(s.size)
	for i := range m.vectors() {
		m.do(s.load, at(reg.RAX, i*m.lanes()*s.size), sized(i, m.lanes()*s.loadSize))
		if s.then != nil {
			s.then(i)
		}
	}
}

func (m *machine) readElement(s storage) {
	m.locate(s.size, false)
	m.do("VPBROADCASTW", at(reg.RAX, 0), sized(0, m.bytes/2))
	m.do(s.load, sized(0, m.bytes/2), m.v(0))
	if s.then != nil {
		s.then(0)
	}
	for i := 1; i < m.vectors(); i++ {
		m.do("VMOVAPS", m.v(0), m.v(i))
	}
}

func (m *machine) writeTile(s storage, streaming bool) {
	if s.prepare != nil {
		s.prepare()
	}
	for i := range m.vectors() {
		s.narrow(i)
	}
	m.storeTile(0, s.size, streaming)
}

// storeTile writes the registers from first on, which hold elements of so many bytes.
func (m *machine) storeTile(first, size int, streaming bool) {
	piece := m.lanes() * size
	storeAll := func(name string, base reg.Register, offset int) {
		for i := range m.vectors() {
			m.do(map[bool]string{false: name, true: "VMOVQ"}[piece == 8], sized(first+i, piece), at(base, offset+i*piece))
		}
	}
	m.locate(size, true)
	if streaming {
		m.do("CMPQ", left, m.tile())
		m.do("JLT", "awkward")
		m.do("TESTL", 63, reg.EAX)
		m.do("JNE", "awkward")
		storeAll("VMOVNTPS", reg.RAX, 0)
		m.next()
		if m.c.Label("awkward"); m.wide() {
			m.findRun("cached")
			if size == m.size {
				m.streamShifted()
			}
			storeAll("VMOVUPS", room, spareOffset)
			m.streamSpare(size)
			m.next()
			m.c.Label("cached")
		}
	}
	m.do("CMPQ", left, m.tile())
	m.do("JLT", "partial")
	storeAll("VMOVUPS", reg.RAX, 0)
	m.next()
	m.c.Label("partial")
	if m.wide() {
		m.eachMasked(func(i int, k reg.Register) {
			m.do(fmt.Sprint("VMOVDQU", 8*size), sized(first+i, piece), k, at(reg.RAX, i*piece))
			m.do("CMPQ", left, (i+1)*m.lanes())
			m.do("JLE", "written")
		})
		m.c.Label("written")
		return
	}
	storeAll("VMOVUPS", room, spareOffset)
	m.flushSpare(size, max(piece, 16))
}

// findRun measures the consecutive elements that a tile is among: its row, or all rows if they follow each other.
// It puts in SI those before the tile and in DI those from it on, and jumps if they are too few to stream.
func (m *machine) findRun(short string) {
	const longRun = 1024 // in shorter ones, the shared lines cost more than streaming saves
	before, rest, stride := reg.RSI, reg.RDI, reg.RCX
	m.do("MOVQ", member(pc, "instruction_operand"), stride)
	m.do("MOVQ", at(operands, 8).Idx(stride, 1), stride)
	m.do("MOVQ", member(state, "state_columns"), rest)
	m.do("MOVQ", column, before)
	m.do("CMPQ", stride, rest)
	m.do("JNE", "measured")
	m.do("IMULQ", member(state, "state_rows"), rest)
	m.do("IMULQ", row, stride)
	m.do("ADDQ", stride, before)
	m.c.Label("measured")
	m.do("CMPQ", rest, longRun)
	m.do("JLT", short)
	m.do("SUBQ", before, rest)
}

// streamShifted writes a whole unaligned tile in mid run as whole lines, with the end of the tile before it.
func (m *machine) streamShifted() {
	picks := m.v(t0 + 1)
	m.do("CMPQ", left, m.tile())
	m.do("JLT", "rowEnd")
	m.do("CMPQ", reg.RDI, m.tile())
	m.do("JEQ", "rowEnd")
	m.do("TESTQ", reg.RSI, reg.RSI)
	m.do("JEQ", "rowEnd")
	m.do("TESTL", 3, reg.EAX)
	m.do("JNE", "rowEnd")
	m.do("MOVL", reg.EAX, reg.ECX)
	m.do("ANDL", 63, reg.ECX)
	m.do("SUBQ", reg.RCX, reg.RAX)
	m.do("LEAQ", m.counting.Offset(64), reg.RSI)
	m.do("SUBQ", reg.RCX, reg.RSI)
	m.do("VMOVUPS", at(reg.RSI, 0), picks)
	carried := m.inRoom()
	m.each(func(i int, a reg.Register) {
		if i == 0 {
			m.do("VMOVAPS", carried, m.v(t0))
		} else {
			m.do("VMOVAPS", m.v(i-1), m.v(t0))
		}
		m.do("VPERMT2PS", a, picks, m.v(t0))
		m.do("VMOVNTPS", m.v(t0), at(reg.RAX, i*m.bytes))
	})
	m.do("VMOVAPS", m.v(m.vectors()-1), carried)
	m.next()
	m.c.Label("rowEnd")
}

// streamSpare copies to AX a spare tile that is partial or unaligned. What lies in a line with the next
// tile is carried over to that one, so only the lines that a run shares with its neighbours are cached.
// A run's first tile reaches the end of a line, since rows of half a tile or less go to AVX2.
func (m *machine) streamSpare(size int) {
	before, rest, to, mask, shift := reg.RSI, reg.RDI, reg.RAX, reg.RDX, reg.RCX
	carried := m.inRoom()
	m.do("VMOVAPS", carried, m.v(t0))
	m.do("VMOVAPS", m.v(t0), at(room, spareOffset-64))
	m.do("MOVL", m.tile(), reg.R14.As32())
	m.do("CMPQ", left, reg.R14)
	m.do("CMOVQLT", left, reg.R14)
	m.do("VMOVUPS", at(room, spareOffset-64).Idx(reg.R14, uint8(size)), m.v(t0))
	m.do("VMOVAPS", m.v(t0), carried)
	m.do("MOVL", to.As32(), shift.As32())
	m.do("ANDL", 63, shift.As32())
	m.do("MOVQ", -1, mask)
	m.do("TESTQ", before, before)
	m.do("JNE", "continues")
	m.do("SHLXQ", shift, mask, mask)
	m.do("PREFETCHT0", at(to, 0).Idx(rest, uint8(size))) // the line that the run will end in
	m.c.Label("continues")
	from, bytes := before, rest
	m.do("CMPQ", rest, reg.R14)
	m.do("LEAQ", at(shift, 0).Idx(reg.R14, uint8(size)), bytes)
	m.do("JEQ", "ends")
	m.do("ANDQ", -64, bytes)
	m.do("JEQ", "streamed")
	m.c.Label("ends")
	m.do("LEAQ", at(room, spareOffset), from)
	m.do("SUBQ", shift, from)
	m.do("SUBQ", shift, to)
	m.c.Label("line")
	m.do("VMOVUPS", at(from, 0), m.v(t0))
	m.do("CMPQ", bytes, 64)
	m.do("JGE", "reachesEnd")
	m.do("BZHIQ", bytes, mask, mask)
	m.c.Label("reachesEnd")
	m.do("CMPQ", mask, -1)
	m.do("JNE", "shared")
	m.do("VMOVNTPS", m.v(t0), at(to, 0))
	m.do("JMP", "stored")
	m.c.Label("shared")
	m.do("KMOVQ", mask, opmask(1))
	m.do("VMOVDQU8", m.v(t0), opmask(1), at(to, 0))
	m.do("MOVQ", -1, mask)
	m.c.Label("stored")
	m.do("ADDQ", 64, from)
	m.do("ADDQ", 64, to)
	m.do("SUBQ", 64, bytes)
	m.do("JGT", "line")
	m.c.Label("streamed")
}

// flushSpare copies the spare tile's elements that lie within the row to AX.
func (m *machine) flushSpare(size, chunk int) {
	m.do("LEAQ", at(room, spareOffset), reg.RSI)
	m.do("IMUL3Q", size, left, reg.RCX)
	for bytes := chunk; bytes >= size; bytes /= 2 {
		this, after := fmt.Sprint("by", bytes), fmt.Sprint("after", bytes)
		m.c.Label(this)
		m.do("CMPL", reg.ECX, bytes)
		m.do("JLT", after)
		name, through := "VMOVUPS", sized(t0, bytes)
		if bytes < 16 {
			name = map[int]string{1: "MOVB", 2: "MOVW", 4: "MOVL", 8: "MOVQ"}[bytes]
			through = reg.RDX
		}
		m.do(name, at(reg.RSI, 0), through)
		m.do(name, through, at(reg.RAX, 0))
		m.do("ADDQ", bytes, reg.RSI)
		m.do("ADDQ", bytes, reg.RAX)
		m.do("SUBL", bytes, reg.ECX)
		if bytes == chunk {
			m.do("JMP", this)
		}
		m.c.Label(after)
	}
}
