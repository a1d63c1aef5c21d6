package main

import (
	"fmt"
	"strings"
)

// interpreter emits package vec's direct-threaded interpreter: a handler for each
// instruction, which works on a tile in the accumulator registers and jumps to the next one's.
//
// Rows are never read under a mask: on Zen 5 that halved the bandwidth from memory.
type interpreter struct {
	*machine
	// acc is the accumulator, the first vector registers. The rest are free in every handler.
	acc   []vector
	names []string
	// cold has the current handler's rare paths, which go after it.
	cold []func()
}

// The interpreter's state.
const (
	arena    gpr = 2
	operands gpr = 6
	rowIndex gpr = 7
	column   gpr = 8
	rowLeft  gpr = 9 // columns from this tile to the row's end
	state    gpr = 10
	pc       gpr = 11
)

// These are free in every handler.
const ptr, g0, g1, g2, g3, g4 gpr = 1, 3, 4, 5, 0, 12

// The arena's layout, as package vec has it.
const (
	saveOffset      = 0
	bounceOffset    = 512
	stackArenaBytes = 24 << 10
	gatherBytes     = 16 << 10
)

func (m *interpreter) temp(i int) vector { return vector(len(m.acc) + i) }
func (m *interpreter) tile() int         { return len(m.acc) * m.lanes() }
func stateField(name string) mem         { return member(state, "state_"+name) }
func instructionField(name string) mem   { return member(pc, "instruction_"+name) }

// lastTemp is the highest vector register that the emitter leaves free.
func (m *interpreter) lastTemp() vector {
	return pick(m.x86 == nil, armScratch2-1, vector(m.registers-1))
}

func interpreters(o *output) {
	o.body.WriteString("var interpreters = []interpreter{\n")
	o.eachMachine(func(base *machine) {
		m := &interpreter{machine: base}
		for v := range max(8, 256/m.bytes) {
			m.acc = append(m.acc, vector(v))
		}
		o.dispatch(dispatcher{"resume", "vectorBytes, size", "state"}, "resume"+m.suffix(), m.bytes, m.size)
		m.control()
		m.binaries()
		m.unaries()
		m.transfers()
		m.reductions()
		m.exportHandlers(o)
	})
	o.body.WriteString("}\n\n")

	m := newMachine(o.targets[0])
	runKernels(o, m)
	transposes(o, m)
	shuffles(o, m)
	o.declare("fence", "struct{}")
	if m.function("fence", ptr); m.x86 != nil { // Arm has no non-temporal stores here
		m.emit("SFENCE")
	}
	m.emit("RET")
	// Go would zero a frame of its own on every call.
	o.declare("withStackArena", "invocation")
	m.callWithFrame("withStackArena", "runInArena", stackArenaBytes)
	o.declare("withGatherBuffer", "gathering")
	m.callWithFrame("withGatherBuffer", "runGathered", gatherBytes)
	m.write(o.pkg, "kernels_common")
}

// exportHandlers gives Go the handlers' names, and a function that returns the table of their addresses.
func (m *interpreter) exportHandlers(o *output) {
	fmt.Fprintf(&o.declarations, "func handlers%s() *uintptr\n\n", m.suffix())
	fmt.Fprintf(&o.body, "{%d, %d, handlers%s, `", m.bytes, m.size, m.suffix())
	for i, name := range m.names {
		o.body.WriteString(pick(i%8 == 0, "\n", " ") + name)
		fmt.Fprintf(&m.data, "DATA handlers<>+%d(SB)/8, $·%s<>(SB)\n", 8*i, name)
	}
	o.body.WriteString("`},\n")
	fmt.Fprintf(&m.data, "GLOBL handlers<>(SB), NOPTR, $%d\n\n", 8*len(m.names))
	m.text("handlers"+m.suffix(), "NOSPLIT|NOFRAME, $0-8")
	m.lea(ptr, mem{table: "handlers"})
	m.mov(symbol("ret+0(FP)"), ptr)
	m.emit("RET")
}

func (m *interpreter) begin(name string) {
	m.names = append(m.names, name)
	m.text(name+"<>", "NOSPLIT|NOFRAME, $0")
}

func (m *interpreter) dispatchNext() {
	m.add(pc, symbol("$instruction__size"))
	m.jump(at(pc, 0))
}

func (m *interpreter) handler(name string, body func()) {
	m.begin(name)
	body()
	m.dispatchNext()
	for _, path := range m.cold {
		path()
	}
	m.cold = nil
}

func (m *interpreter) each(body func(i int, a vector)) {
	for i, a := range m.acc {
		body(i, a)
	}
}

func (m *interpreter) saved(i int) mem { return at(arena, saveOffset+i*m.bytes) }

// control emits the entry from Go, the escape back to it, and the loop over tiles.
func (m *interpreter) control() {
	m.function("resume"+m.suffix(), state)
	m.mov(pc, stateField("code"))
	m.add(pc, stateField("pc"))
	m.mov(arena, stateField("arena"))
	m.mov(operands, stateField("operands"))
	m.mov(rowIndex, stateField("row"))
	m.mov(column, stateField("column"))
	m.mov(rowLeft, stateField("columns"))
	m.sub(rowLeft, column)
	m.each(func(i int, a vector) { m.copy(a, m.saved(i)) })
	m.jump(at(pc, 0))

	m.begin("escape")
	m.each(func(i int, a vector) { m.copy(m.saved(i), a) })
	m.sub(pc, stateField("code"))
	m.mov(stateField("pc"), pc)
	m.mov(stateField("row"), rowIndex)
	m.mov(stateField("column"), column)
	m.ret()

	m.begin("end")
	m.add(column, m.tile())
	m.sub(rowLeft, m.tile())
	m.branch(lessEqual, "nextRow")
	m.label("again")
	m.mov(pc, stateField("code"))
	m.jump(at(pc, 0))
	m.label("nextRow")
	m.clear(column)
	m.mov(rowLeft, stateField("columns"))
	m.scalar(opInc, rowIndex, nil)
	m.jumpIf(rowIndex, less, stateField("rows"), "again")
	m.mov(stateField("row"), rowIndex)
	m.ret()
}

// inArena returns the address that the instruction's offset names. It uses g1.
func (m *interpreter) inArena() mem {
	m.mov(low32(g1), instructionField("offset"))
	return at(arena, 0).indexed(g1, 1)
}

// locate points ptr at the operand's current row, or at the tile within it. It changes g0.
func (m *interpreter) locate(size int, atTile bool) {
	m.mov(g0, instructionField("operand"))
	m.mov(ptr, at(operands, 8).indexed(g0, 1))
	m.mov(g0, at(operands, 0).indexed(g0, 1))
	if m.mul(ptr, rowIndex); atTile {
		m.add(ptr, column)
	}
	m.lea(ptr, at(g0, 0).indexed(ptr, size))
}

// binary emits a = a op b, where b is a vector register or in memory.
type binary func(a vector, b operand)

func (m *interpreter) binaries() {
	forward := func(op opcode) binary { return func(a vector, b operand) { m.op(op, a, a, b) } }
	reversed := func(op opcode) binary {
		return func(a vector, b operand) {
			if inMemory(b) {
				m.load(m.temp(0), b)
				b = m.temp(0)
			}
			m.op(op, a, b, a)
		}
	}
	minMax := func(op opcode) binary {
		return func(a vector, b operand) { m.minMax(op, a, a, b, m.temp(pick(m.avx512(), 8, 1))) }
	}
	compare := func(p predicate) binary {
		return func(a vector, b operand) {
			if m.compare(p, m.maskIn(a, 5), a, b); m.avx512() {
				m.x86.do("VPMOVM2@", a, opmask(5))
			}
		}
	}
	for _, b := range []struct {
		name string
		binary
	}{
		{"load", m.load},
		{"add", forward(fadd)}, {"sub", forward(fsub)}, {"subFrom", reversed(fsub)},
		{"mul", forward(fmul)}, {"div", forward(fdiv)}, {"divInto", reversed(fdiv)},
		{"min", minMax(fmin)}, {"max", minMax(fmax)},
		{"and", forward(and)}, {"or", forward(or)}, {"xor", forward(xor)}, {"andNot", forward(andNot)},
		{"less", compare(isLess)}, {"lessEqual", compare(isLessEqual)}, {"greater", compare(isGreater)},
		{"greaterEqual", compare(isGreaterEqual)}, {"equal", compare(isEqual)}, {"notEqual", compare(notEqualTo)},
	} {
		m.inEveryAddressingMode(b.name, b.binary)
	}
}

func (m *interpreter) inEveryAddressingMode(name string, op binary) {
	withTile := func(tile mem) { m.each(func(i int, a vector) { op(a, tile.plus(i*m.bytes)) }) }
	withElement := func(element mem) {
		m.broadcast(m.temp(0), element)
		m.each(func(_ int, a vector) { op(a, m.temp(0)) })
	}
	m.handler(name+"Slot", func() { withTile(m.inArena()) })
	m.handler(name+"Constant", func() { withElement(m.inArena()) })
	m.handler(name+"Element", func() {
		m.locate(m.size, false)
		withElement(at(ptr, 0))
	})
	m.handler(name+"Row", func() {
		m.locateReadable(m.size)
		withTile(at(ptr, 0))
	})
}

func (m *interpreter) reductions() {
	for i, name := range strings.Fields("sum product min max") {
		m.handler("reduce_"+name, func() { m.reduce([]opcode{fadd, fmul, fmin, fmax}[i]) })
	}
	m.handler("accumulate", func() {
		m.locateReadable(m.size)
		// On Arm the last sum lands in the scratch register, which nothing changes before it is stored.
		m.each(func(i int, a vector) { m.op(fadd, m.temp(i), a, at(ptr, i*m.bytes)) })
		m.storeTile(m.temp(0), m.size, false)
	})
}

// reduce is a row reduction. The arena holds a vector of partial results, with the identity 64 bytes on;
// the row's last tile reduces that horizontally into the output. Other tiles leave the accumulator alone.
func (m *interpreter) reduce(op opcode) {
	partials, total, identity, other := m.inArena(), m.temp(4), m.temp(2), m.temp(0)
	reduceTile := func() {
		if m.x86 != nil && (op == fmin || op == fmax) {
			m.storeAnyNaN()
		}
		for from, n := vector(0), vector(len(m.acc)/2); n > 0; from, n = total, n/2 {
			for i := range n {
				m.op(op, total+i, from+i, from+n+i)
			}
		}
		m.op(op, total, total, partials)
	}
	m.jumpIf(rowLeft, lessEqual, m.tile(), "last")
	reduceTile()
	m.copy(partials, total)
	m.dispatchNext()

	m.label("last")
	m.broadcast(identity, partials.plus(64))
	m.branch(equal, "full")
	m.fillTail(identity)
	m.label("full")
	reduceTile()
	m.copy(partials, identity)
	m.reduceLanes(op, total, other)
	m.locate(m.size, false)
	m.opElement(op, total, at(ptr, 0))
	m.storeElement(at(ptr, 0), total)
}

// storeAnyNaN is for x86, whose VMIN and VMAX lose NaNs: one in the accumulator goes straight to the output, which keeps it.
func (m *interpreter) storeAnyNaN() {
	found, back := m.newLabel("foundNaN"), m.newLabel("checked")
	for i := range len(m.acc) / 2 {
		if m.compare(isUnordered, m.maskIn(m.temp(min(i, 1)), opmask(1+i)), m.acc[2*i+1], m.acc[2*i]); i > 0 && !m.avx512() {
			m.op(or, m.temp(0), m.temp(0), m.temp(1))
		}
	}
	if m.avx512() {
		m.x86.do("KORTESTW", opmask(2), opmask(1))
		m.branch(notEqual, found)
		m.x86.do("KORTESTW", opmask(4), opmask(3))
	} else {
		m.x86.do("VTESTPS", m.temp(0), m.temp(0))
	}
	m.branch(notEqual, found)
	m.label(back)
	m.cold = append(m.cold, func() {
		m.label(found)
		m.locate(m.size, false)
		m.mov(sized{at(ptr, 0), m.size}, -1)
		m.jump(back)
	})
}

// fillTail replaces the lanes past the row's end.
func (m *interpreter) fillTail(value vector) {
	if m.avx512() {
		m.eachWithTailMask(func(_ int, a vector, k opmask) { m.blend(a, k, a, value) })
		return
	}
	bytes := len(m.acc) * m.bytes
	m.lea(ptr, m.table("onesThenZeros", 8, bytes/4, func(i int) int { return 8*i/bytes - 1 }).plus(bytes))
	m.mulConstant(g0, rowLeft, -m.size)
	m.each(func(i int, a vector) {
		m.load(m.temp(0), at(ptr, i*m.bytes).indexed(g0, 1))
		m.blend(a, m.temp(0), a, value)
	})
}

// eachWithTailMask visits the accumulator, with the opmask of each vector's lanes that lie within the row.
func (m *interpreter) eachWithTailMask(body func(i int, a vector, k opmask)) {
	m.each(func(i int, a vector) {
		if first := i * m.lanes(); first%64 == 0 {
			m.clear(g2)
			m.mov(g0, rowLeft)
			m.sub(g0, first)
			m.movIf(less, g0, g2)
			m.dec(g2)
			m.x86.do("BZHIQ", g2, g2, g0)
			m.x86.do("KMOVQ", opmask(1), g2)
		}
		m.x86.do("KSHIFTRQ", opmask(2), opmask(1), i*m.lanes()%64)
		body(i, a, 2)
	})
}
