package main

import "fmt"

// runKernel emits a loop that copies or adds runs of at least width bytes, and under twice as many unless that is a whole vector.
type runKernel struct {
	*machine
	name  string
	width int
	// indexed is the side whose runs lie at the offsets in a table, if any.
	indexed gpr
	adds    bool
}

const runDst, runSrc, runStrides, runOffsets, runLeft, runLast, runIndexed, runAt gpr = 1, 2, 3, 5, 6, 7, 8, 9

// runKernels writes package vec's.
func runKernels(o *output, m *machine) {
	for kind, k := range []runKernel{
		{name: "copyRuns"}, {name: "gatherRuns", indexed: runSrc}, {name: "scatterRuns", indexed: runDst},
		{name: "addRunsF32", indexed: runDst, adds: true}, {name: "addRunsF64", indexed: runDst, adds: true},
	} {
		k.machine, m.size = m, pick(k.name == "addRunsF32", 4, 8)
		for k.width = pick(k.adds, m.size, 1); k.width <= m.bytes; k.width *= 2 {
			name := fmt.Sprint(k.name, "By", k.width)
			o.dispatch(dispatcher{"moveRuns", "kind, width", "Runs"}, name, kind, k.width)
			m.function(name, args)
			k.emitLoops()
		}
	}
}

func (m runKernel) emitLoops() {
	for i, field := range []string{"Dst", "Src", "DstStride", "SrcStride", "Offsets", "Count", "Bytes"} {
		m.mov(runDst+gpr(i), arg("Runs_"+field))
	}
	m.sub(runLast, m.width)
	m.branch(equal, "exact")
	if m.width == m.bytes {
		m.jumpIf(runLast, greater, m.width, "long")
	}
	m.eachRun("ends", func(dst, src gpr) { m.withLastPiece(dst, src, func() { m.piece(at(dst, 0), at(src, 0)) }) })
	m.label("exact")
	m.fourAtOnce("single")
	m.eachRun("single", func(dst, src gpr) { m.piece(at(dst, 0), at(src, 0)) })
	if m.width < m.bytes {
		return
	}
	m.eachRun("long", func(dst, src gpr) {
		m.withLastPiece(dst, src, func() {
			m.clear(runAt)
			m.label("piece")
			m.piece(at(dst, 0).indexed(runAt, 1), at(src, 0).indexed(runAt, 1))
			m.add(runAt, m.width)
			m.jumpIf(runAt, less, runLast, "piece")
		})
	})
}

// fourAtOnce does runs of one piece, and leaves one to four of them to the loop at rest.
func (m runKernel) fourAtOnce(rest string) {
	m.jumpIf(runLeft, lessEqual, 4, rest)
	for i := range 4 {
		sides := [...]mem{runDst: at(runDst, 0), runSrc: at(runSrc, 0)}
		if m.indexed != 0 {
			m.mov(runIndexed, at(runOffsets, 8*i))
			sides[m.indexed] = sides[m.indexed].indexed(runIndexed, 1)
		}
		m.piece(sides[runDst], sides[runSrc])
		m.advance()
	}
	m.add(runOffsets, 4*8)
	m.sub(runLeft, 4)
	m.jump("exact")
}

func (m runKernel) advance() {
	for i, side := range []gpr{runDst, runSrc} {
		if side != m.indexed {
			m.add(side, runStrides+gpr(i))
		}
	}
}

func (m runKernel) eachRun(label string, body func(dst, src gpr)) {
	if m.label(label); m.indexed != 0 {
		m.mov(runIndexed, at(runOffsets, 0))
		m.add(runIndexed, m.indexed)
		m.add(runOffsets, 8)
	}
	body(pick(m.indexed == runDst, runIndexed, runDst), pick(m.indexed == runSrc, runIndexed, runSrc))
	m.advance()
	m.loop(runLeft, label)
	m.ret()
}

// withLastPiece computes a run's last piece before the others, which it may overlap, and stores it after them.
func (m runKernel) withLastPiece(dst, src gpr, others func()) {
	const last = 1
	to := at(dst, 0).indexed(runLast, 1)
	m.loadPiece(last, to, at(src, 0).indexed(runLast, 1))
	others()
	m.storePiece(to, last)
}

func (m runKernel) piece(to, from mem) {
	m.loadPiece(0, to, from)
	m.storePiece(to, 0)
}

// A piece of under 4 bytes goes through an integer register.
const runPiece gpr = 10

func (m runKernel) loadPiece(v vector, to, from mem) {
	const old = 2
	switch {
	case m.width >= 4:
		m.moveLow(from, v, m.width, false)
	case m.x86 != nil:
		m.x86.do(pick(m.width == 1, "MOVBLZX", "MOVWLZX"), runPiece+gpr(v), from)
	default:
		m.mov(runPiece+gpr(v), sized{from, m.width})
	}
	if m.adds {
		m.moveLow(to, old, m.width, false)
		m.op(fadd, v, v, vector(old))
	}
}

func (m runKernel) storePiece(to mem, v vector) {
	if m.width >= 4 {
		m.moveLow(to, v, m.width, true)
	} else {
		m.mov(sized{to, m.width}, runPiece+gpr(v))
	}
}
