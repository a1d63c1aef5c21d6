package main

import (
	"fmt"
	"strings"

	"github.com/mmcloughlin/avo/attr"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// The machine's registers. AX, CX, DX, SI, DI and R14 are free in every handler.
var (
	state    = reg.R12
	pc       = reg.R13
	room     = reg.RBX
	operands = reg.R8
	row      = reg.R9
	column   = reg.R10
	left     = reg.R11 // columns from this tile to the row's end
)

const (
	homeOffset     = 0
	spareOffset    = 512
	stackRoomBytes = 24 << 10
	pageBytes      = 4096
)

// machine emits the handlers of vec's instructions. The accumulator is vector
// registers 0 to 7, and the rest are free.
//
// Rows are never read under a mask: on Zen 5 that halved the bandwidth from memory.
type machine struct {
	*emitter
	names                    []string
	mask, oddWords, counting operand.Mem
	// rare has the parts of a handler that are kept out of its straight line.
	rare []func()
}

const t0 = 8 // the first free vector register

func (m *machine) vectors() int { return 8 }
func (m *machine) tile() int    { return m.vectors() * m.lanes() }

// address is a symbol's address as a datum.
type address struct {
	operand.U64
	symbol string
}

func (a address) Asm() string { return "$·" + a.symbol + "<>(SB)" }

func generateMachines() error {
	var declarations strings.Builder
	for _, t := range targets {
		m := &machine{emitter: newEmitter(t)}
		if !m.wide() {
			m.mask = m.onesThenZeros(m.vectors() * m.bytes)
		} else {
			m.makeTables()
		}
		m.control()
		m.binaries()
		m.unaries()
		m.transfers()
		m.folds()
		if err := m.finish(&declarations); err != nil {
			return err
		}
	}
	return writeGo("vec", "machines", declarations.String())
}

// handler emits the code of one instruction, which ends by jumping to the next one's.
func (m *machine) handler(name string, body func()) {
	m.begin(name)
	body()
	m.next()
	for _, part := range m.rare {
		part()
	}
	m.rare = nil
}

func (m *machine) next() {
	m.do("ADDQ", symbol("$instruction__size"), pc)
	m.do("JMP", at(pc, 0))
}

func (m *machine) begin(name string) {
	m.names = append(m.names, name)
	m.c.Function(name + "<>")
	m.c.Attributes(attr.NOSPLIT | attr.NOFRAME)
}

// symbol is an operand spelt out.
type symbol = operand.LabelRef

// finish lists the handlers for Go, and writes the file.
func (m *machine) finish(declarations *strings.Builder) error {
	m.c.StaticGlobal("handlers")
	m.c.DataAttributes(attr.NOPTR)
	for _, name := range m.names {
		m.c.AppendDatum(address{symbol: name})
	}
	m.c.Function("handlers" + m.name())
	m.c.Attributes(attr.NOSPLIT)
	m.c.SignatureExpr("func() *uintptr")
	m.do("LEAQ", symbol("handlers<>(SB)"), reg.RAX)
	m.c.Store(reg.RAX, m.c.ReturnIndex(0))
	m.do("RET")
	declareMachine(declarations, m.name(), m.names)
	return m.write("vec", "machine_"+m.name())
}

func declareMachine(declarations *strings.Builder, machine string, handlers []string) {
	fmt.Fprintf(declarations, "//go:noescape\nfunc resume%[1]s(args *state)\n\nfunc handlers%[1]s() *uintptr\n\nconst names%[1]s = `\n", machine)
	for i, name := range handlers {
		declarations.WriteString(name + map[bool]string{false: " ", true: "\n"}[i%8 == 7 || i == len(handlers)-1])
	}
	declarations.WriteString("`\n\n")
}

func (m *machine) each(body func(i int, a reg.Register)) {
	for i := range m.vectors() {
		body(i, m.v(i))
	}
}

// control emits the way in from Go, the way from tile to tile, and the way out.
func (m *machine) control() {
	m.function("resume"+m.name(), state)
	m.do("MOVQ", member(state, "state_code"), pc)
	m.do("ADDQ", member(state, "state_pc"), pc)
	for _, r := range []struct {
		name string
		reg.Register
	}{{"room", room}, {"operands", operands}, {"row", row}, {"column", column}, {"columns", left}} {
		m.do("MOVQ", member(state, "state_"+r.name), r.Register)
	}
	m.do("SUBQ", column, left)
	m.each(func(i int, a reg.Register) { m.do("VMOVAPS", at(room, homeOffset+i*m.bytes), a) })
	m.do("JMP", at(pc, 0))

	m.begin("escape")
	m.each(func(i int, a reg.Register) { m.do("VMOVAPS", a, at(room, homeOffset+i*m.bytes)) })
	m.do("SUBQ", member(state, "state_code"), pc)
	m.do("MOVQ", pc, member(state, "state_pc"))
	m.do("MOVQ", row, member(state, "state_row"))
	m.do("MOVQ", column, member(state, "state_column"))
	m.ret()

	m.begin("end")
	m.do("ADDQ", m.tile(), column)
	m.do("SUBQ", m.tile(), left)
	m.do("JLE", "nextRow")
	m.c.Label("again")
	m.do("MOVQ", member(state, "state_code"), pc)
	m.do("JMP", at(pc, 0))
	m.c.Label("nextRow")
	m.do("XORL", column.As32(), column.As32())
	m.do("MOVQ", member(state, "state_columns"), left)
	m.do("INCQ", row)
	m.do("CMPQ", row, member(state, "state_rows"))
	m.do("JLT", "again")
	m.do("MOVQ", row, member(state, "state_row"))
	m.ret()
}

// eachMasked visits the accumulator's vectors with the AVX-512 mask of their lanes that lie within the row.
func (m *machine) eachMasked(body func(i int, k reg.Register)) {
	for i := range m.vectors() {
		if first := i * m.lanes(); first%64 == 0 {
			m.do("XORL", reg.ESI, reg.ESI)
			m.do("MOVQ", left, reg.RCX)
			m.do("SUBQ", first, reg.RCX)
			m.do("CMOVQLT", reg.RSI, reg.RCX)
			m.do("DECQ", reg.RSI)
			m.do("BZHIQ", reg.RCX, reg.RSI, reg.RSI)
			m.do("KMOVQ", reg.RSI, opmask(1))
		}
		m.do("KSHIFTRQ", i*m.lanes()%64, opmask(1), opmask(2))
		body(i, opmask(2))
	}
}

// inRoom returns the instruction's place in the room.
func (m *machine) inRoom() operand.Mem {
	m.do("MOVL", member(pc, "instruction_offset"), reg.EDX)
	return at(room, 0).Idx(reg.RDX, 1)
}

// locate puts in AX the address of the operand's row, or of the tile within it.
func (m *machine) locate(size int, atColumn bool) {
	m.do("MOVQ", member(pc, "instruction_operand"), reg.RCX)
	m.do("MOVQ", at(operands, 8).Idx(reg.RCX, 1), reg.RAX)
	m.do("MOVQ", at(operands, 0).Idx(reg.RCX, 1), reg.RCX)
	m.do("IMULQ", row, reg.RAX)
	if atColumn {
		m.do("ADDQ", column, reg.RAX)
	}
	m.do("LEAQ", at(reg.RCX, 0).Idx(reg.RAX, uint8(size)), reg.RAX)
}

// locateReadable is locate for a tile that is read. Tiles run past the end of
// a row, unless that would enter another page; then a copy is read.
func (m *machine) locateReadable(size int) {
	m.locate(size, true)
	m.do("CMPQ", left, m.tile())
	m.do("JLT", "pastEnd")
	m.c.Label("readable")
	m.rare = append(m.rare, func() {
		m.c.Label("pastEnd")
		m.do("MOVL", reg.EAX, reg.ECX)
		m.do("ANDL", pageBytes-1, reg.ECX)
		m.do("CMPL", reg.ECX, pageBytes-m.tile()*size)
		m.do("JLE", "readable")
		m.do("IMUL3Q", size, left, reg.RDX)
		m.do("ADDL", reg.EDX, reg.ECX)
		m.do("CMPL", reg.ECX, pageBytes)
		m.do("JGT", "readable") // the row itself enters that page
		m.copyLines()
		m.do("JMP", "readable")
	})
}

// copyLines moves AX to a copy of the DX bytes there, which end in their page.
func (m *machine) copyLines() {
	m.do("MOVQ", reg.RAX, reg.RSI)
	m.do("ANDQ", -m.bytes, reg.RSI)
	m.do("SUBQ", reg.RSI, reg.RAX)
	m.do("ADDQ", reg.RAX, reg.RDX)
	m.do("LEAQ", at(room, spareOffset).Idx(reg.RAX, 1), reg.RAX)
	m.do("XORL", reg.ECX, reg.ECX)
	m.c.Label("copy")
	m.do("VMOVAPS", at(reg.RSI, 0).Idx(reg.RCX, 1), m.v(t0))
	m.do("VMOVAPS", m.v(t0), at(room, spareOffset).Idx(reg.RCX, 1))
	m.do("ADDQ", m.bytes, reg.RCX)
	m.do("CMPQ", reg.RCX, reg.RDX)
	m.do("JLT", "copy")
}

// The predicates of VCMP.
const (
	equal, unordered, notEqual, notLess, ordered = 0x00, 0x03, 0x04, 0x15, 0x07
	less, lessEqual, greaterEqual, greater       = 0x11, 0x12, 0x1d, 0x1e
	notLessEqual                                 = 0x16
)

// binary emits a = a op b, where b is a vector register or a slot.
type binary func(a reg.Register, b operand.Op)

func (m *machine) binaries() {
	plain := func(name string) binary { return func(a reg.Register, b operand.Op) { m.do(name, b, a, a) } }
	reversed := func(name string) binary {
		return func(a reg.Register, b operand.Op) {
			if operand.IsMem(b) {
				m.do("VMOVUPS", b, m.v(t0))
				b = m.v(t0)
			}
			m.do(name, a, b, a)
		}
	}
	compare := func(predicate int) binary {
		return func(a reg.Register, b operand.Op) {
			if !m.wide() {
				m.do("VCMPP#", predicate, b, a, a)
				return
			}
			m.do("VCMPP#", predicate, b, a, opmask(5))
			m.do("VPMOVM2@", opmask(5), a)
		}
	}
	for _, op := range []struct {
		name string
		binary
	}{
		{"load", func(a reg.Register, b operand.Op) { m.do("VMOVUPS", b, a) }},
		{"add", plain("VADDP#")}, {"sub", plain("VSUBP#")}, {"subFrom", reversed("VSUBP#")},
		{"mul", plain("VMULP#")}, {"div", plain("VDIVP#")}, {"divInto", reversed("VDIVP#")},
		{"min", m.extreme("VMINP#")}, {"max", m.extreme("VMAXP#")},
		{"and", plain("VANDPS")}, {"or", plain("VORPS")}, {"xor", plain("VXORPS")}, {"andNot", plain("VANDNPS")},
		{"less", compare(less)}, {"lessEqual", compare(lessEqual)}, {"greater", compare(greater)},
		{"greaterEqual", compare(greaterEqual)}, {"equal", compare(equal)}, {"notEqual", compare(notEqual)},
	} {
		m.inEveryMode(op.name, op.binary)
	}
}

// extreme keeps NaNs. VMIN and VMAX give b if either is one, which leaves a's to see to.
func (m *machine) extreme(name string) binary {
	return func(a reg.Register, b operand.Op) {
		if m.wide() {
			if operand.IsMem(b) {
				m.do("VMOVUPS", b, m.v(16))
				b = m.v(16)
			}
			m.do("VCMPP#", ordered, a, a, opmask(5))
			m.do(name, b, a, opmask(5), a)
			return
		}
		m.do("VCMPP#", unordered, a, a, m.v(t0+1))
		m.do(name, b, a, a)
		m.do("VORPS", m.v(t0+1), a, a)
	}
}

func (m *machine) inEveryMode(name string, op binary) {
	splat := func(from operand.Mem) {
		m.do("VBROADCASTS#", from, m.v(t0))
		m.each(func(_ int, a reg.Register) { op(a, m.v(t0)) })
	}
	m.handler(name+"Slot", func() {
		slot := m.inRoom()
		m.each(func(i int, a reg.Register) { op(a, slot.Offset(i*m.bytes)) })
	})
	m.handler(name+"Constant", func() { splat(m.inRoom()) })
	m.handler(name+"Element", func() {
		m.locate(m.size, false)
		splat(at(reg.RAX, 0))
	})
	m.handler(name+"Row", func() {
		m.locateReadable(m.size)
		m.each(func(i int, a reg.Register) { op(a, at(reg.RAX, i*m.bytes)) })
	})
}

// folds keep a vector of lanes in the room, followed by the reducer's identity.
func (m *machine) folds() {
	for i, name := range []string{"VADDP#", "VMULP#", "VMINP#", "VMAXP#"} {
		m.handler("fold_"+[]string{"sum", "product", "min", "max"}[i], func() { m.fold(name, i >= 2) })
	}
	m.handler("accumulate", func() {
		m.locateReadable(m.size)
		m.each(func(i int, a reg.Register) { m.do("VADDP#", at(reg.RAX, i*m.bytes), a, m.v(t0+i)) })
		m.storeTile(t0, m.size, false)
	})
}

// jumpIfNaN tests the vectors, which come in pairs.
func (m *machine) jumpIfNaN(label string, vectors ...reg.Register) {
	for i := 0; i < len(vectors); i += 2 {
		switch {
		case m.wide():
			m.do("VCMPP#", unordered, vectors[i], vectors[i+1], opmask(1+i/2))
		case i == 0:
			m.do("VCMPP#", unordered, vectors[i], vectors[i+1], m.v(t0))
		default:
			m.do("VCMPP#", unordered, vectors[i], vectors[i+1], m.v(t0+1))
			m.do("VORPS", m.v(t0+1), m.v(t0), m.v(t0))
		}
	}
	for i := 0; i < len(vectors) && m.wide(); i += 4 {
		m.do("KORTESTW", opmask(1+i/2), opmask(min(2+i/2, len(vectors)/2)))
		m.do("JNE", label)
	}
	if !m.wide() {
		m.do("VTESTPS", m.v(t0), m.v(t0))
		m.do("JNE", label)
	}
}

// fold leaves the accumulator as it is within the row. VMIN and VMAX lose NaNs, so
// for an extreme a NaN goes straight to the output, which then keeps it.
func (m *machine) fold(name string, extreme bool) {
	lanes, a, identity, other := m.inRoom(), m.v(t0+4), m.v(t0+2), m.v(t0)
	intoOne := func(label string) {
		const half = 4
		if extreme {
			m.jumpIfNaN(label+"NaN", m.v(0), m.v(1), m.v(2), m.v(3), m.v(4), m.v(5), m.v(6), m.v(7))
			m.c.Label(label)
			m.rare = append(m.rare, func() {
				m.c.Label(label + "NaN")
				m.locate(m.size, false)
				m.do("MOV"+map[int]string{4: "L", 8: "Q"}[m.size], -1, at(reg.RAX, 0))
				m.do("JMP", label)
			})
		}
		for i := range half {
			m.do(name, m.v(half+i), m.v(i), m.v(t0+half+i))
		}
		for n := half / 2; n > 0; n /= 2 {
			for i := range n {
				m.do(name, m.v(t0+half+i+n), m.v(t0+half+i), m.v(t0+half+i))
			}
		}
		m.do(name, lanes, a, a)
	}
	m.do("CMPQ", left, m.tile())
	m.do("JLE", "last")
	intoOne("within")
	m.do("VMOVAPS", a, lanes)
	m.next()

	m.c.Label("last")
	m.do("VBROADCASTS#", lanes.Offset(64), identity)
	m.do("JEQ", "whole")
	m.padWith(identity)
	m.c.Label("whole")
	intoOne("atEnd")
	m.do("VMOVAPS", identity, lanes)
	for distance := m.bytes / 2; distance >= m.size; distance /= 2 {
		switch {
		case distance < 16:
			m.do("VPERMILPS", map[int]int{8: 0x4e, 4: 0xb1}[distance], a, other)
		case m.wide():
			m.do("VSHUFF32X4", map[int]int{32: 0x4e, 16: 0xb1}[distance], a, a, other)
		default:
			m.do("VPERM2F128", 1, a, a, other)
		}
		m.do(name, other, a, a)
	}
	m.locate(m.size, false)
	low := sized(t0+4, 16)
	m.do(strings.Replace(name, "P#", "S#", 1), at(reg.RAX, 0), low, low)
	m.do("VMOVS#", low, at(reg.RAX, 0))
}

// padWith replaces the lanes past the row's end.
func (m *machine) padWith(value reg.Register) {
	if m.wide() {
		m.eachMasked(func(i int, k reg.Register) { m.do("VBLENDMP#", m.v(i), value, k, m.v(i)) })
		return
	}
	m.do("LEAQ", m.mask, reg.RAX)
	m.do("IMUL3Q", -m.size, left, reg.RCX)
	m.each(func(i int, a reg.Register) {
		m.do("VMOVUPS", at(reg.RAX, i*m.bytes).Idx(reg.RCX, 1), m.v(t0))
		m.do("VBLENDVPS", m.v(t0), a, value, a)
	})
}
