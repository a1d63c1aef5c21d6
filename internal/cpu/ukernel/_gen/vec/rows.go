package main

import (
	"fmt"
	"strings"

	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// The gaits of package window: how results and inputs line up along a row.
const (
	inStep    = iota // one for one
	halving          // a result for every two inputs
	doubling         // two results for every input
	groupRows = 4
)

// generateRowPools writes the kernels that pool along the rows of planes.
func generateRowPools() error {
	var table, declarations strings.Builder
	for _, t := range targets {
		e := newEmitter(t)
		for i, op := range stencilOps {
			gaits := map[string][]int{"scaled": {inStep, halving, doubling}, "matched": {inStep, doubling}}[op]
			if strings.HasPrefix(op, "max") || strings.HasPrefix(op, "arg") {
				gaits = []int{inStep, halving}
			}
			for _, gait := range gaits {
				name := op + []string{"", "Halving", "Doubling"}[gait] + t.name()
				(&rowPool{stencil{emitter: e, op: op}, gait, false}).emit(name)
				fmt.Fprintf(&table, "case [...]int{%d, %d, %d, %d}:\n%s(c)\n", i, gait, t.bytes, t.size, name)
				fmt.Fprintf(&declarations, "//go:noescape\nfunc %s(args *rowCall)\n\n", name)
			}
		}
		if err := e.write("window", "rows_"+t.name()); err != nil {
			return err
		}
	}
	return writeGo("window", "rows", fmt.Sprintf(
		"func poolRows(op, gait, bytes, size int, c *rowCall) {\nswitch [...]int{op, gait, bytes, size} {\n%s}\n}\n\n%s", &table, &declarations))
}

// rowPool emits one kernel. A tile is one vector, or when doubling two, of each of
// four rows. Tiles go from right to left, so what one writes past a row's end is written over.
type rowPool struct {
	stencil
	gait int
	// hopes says that the inputs are added up too, which shows if any was NaN.
	hopes bool
}

// The registers of a rowPool, beside args.
var (
	rowStarts  = [groupRows]reg.Register{reg.R8, reg.R10, reg.R11, reg.R12}
	tileColumn = reg.R9 // in bytes, on the side that has fewer elements
	rowTap     = reg.RDX
	rowTapsEnd = reg.R13
	columnTap  = reg.RBX
	yGroup     = reg.RSI
)

func rowField(name string) operand.Mem { return member(args, "rowCall_"+name) }

// ofRow is a field of row r's entry for the current tap.
func ofRow(r int, name string) operand.Mem {
	return member(rowTap, fmt.Sprintf("(%d*rowTap__size+rowTap_%s)", r, name))
}

func (p *rowPool) result(r int) reg.Register { return p.v(r) }

// second is a row's indices, or its odd results.
func (p *rowPool) second(r int) reg.Register { return p.v(groupRows + r) }

func (p *rowPool) loaded() reg.Register           { return p.v(8) }
func (p *rowPool) spare(i int) reg.Register       { return p.v(9 + i) }
func (p *rowPool) inside(parity int) reg.Register { return p.v(12 + parity) }
func (p *rowPool) start() reg.Register            { return p.v(14) }

// picks are AVX-512's permutations: the even lanes of two vectors, the odd ones, and the two halves of their interleaving.
func (p *rowPool) picks(i int) reg.Register { return p.v(20 + i) }

// rowCode returns the number that the table gives row r's current tap.
func (p *rowPool) rowCode(r int) reg.Register {
	if p.wide() {
		return p.v(16 + r)
	}
	p.do("VBROADCASTS#", ofRow(r, "code"), p.v(15))
	return p.v(15)
}

func (p *rowPool) emit(name string) {
	p.function(name, args)
	p.do("VBROADCASTS#", rowField("start"), p.start())
	p.do("MOVQ", rowField("y"), yGroup)
	if p.wide() {
		p.do("MOVQ", rowField("picks"), reg.RAX)
		for i := range 4 {
			p.do("VMOVUPS", at(reg.RAX, 64*i), p.picks(i))
		}
	}
	p.c.Label("group")
	p.do("MOVQ", rowField("lastColumn"), tileColumn)
	p.do("MOVQ", rowField("rowTaps"), rowTapsEnd)
	p.do("ADDQ", rowField("groupBytes"), rowTapsEnd)
	p.c.Label("tile")
	p.drain(2*groupRows*p.bytes, 1024)
	if p.wide() && (p.op == "max" || p.op == "argMax") {
		p.hopeForNoNaN()
	}
	p.begin()
	p.taps()
	p.c.Label("store")
	p.store()
	p.do("SUBQ", p.bytes, tileColumn)
	p.do("JGE", "tile")
	p.do("MOVQ", rowTapsEnd, rowField("rowTaps"))
	p.do("MOVQ", rowField("yRow"), reg.RAX)
	p.do("LEAQ", at(yGroup, 0).Idx(reg.RAX, groupRows), yGroup)
	p.do("DECQ", rowField("groups"))
	p.do("JNE", "group")
	p.drain(1<<30, 0)
	p.ret()
}

// hopeForNoNaN tries the tile without the tests for NaN, each of which would have to wait for the last.
func (p *rowPool) hopeForNoNaN() {
	exact := p.op
	p.op, p.hopes = exact+"SkipNaN", true
	for r := range groupRows {
		p.do("VXORPS", p.total(r), p.total(r), p.total(r))
	}
	p.begin()
	p.taps()
	p.do("VCMPP#", unordered, p.total(0), p.total(1), opmask(1))
	p.do("VCMPP#", unordered, p.total(2), p.total(3), opmask(2))
	p.do("KORTESTW", opmask(1), opmask(2))
	p.do("JEQ", "store")
	p.op, p.hopes = exact, false
}

func (p *rowPool) total(r int) reg.Register { return p.v(26 + r) }

// fetchEvenly takes a cursor on through memory by the bytes in r, so that memory is busy whatever order the tiles read it in.
func (s *stencil) fetchEvenly(field func(string) operand.Mem, r reg.Register) {
	again, test := s.label("fetch"), s.label("fetchTest")
	s.do("ADDQ", r, field("fetchDue"))
	s.do("MOVQ", field("fetched"), r)
	s.do("JMP", test)
	s.c.Label(again)
	s.do("PREFETCHT0", at(r, 0))
	s.do("PREFETCHT0", at(r, 64))
	s.do("ADDQ", 128, r)
	s.c.Label(test)
	s.do("CMPQ", r, field("fetchDue"))
	s.do("JCS", again)
	s.do("MOVQ", r, field("fetched"))
}

// drain copies up to so many bytes of the finished groups to their place, in whole lines.
// It leaves the last lag bytes, since a load that spans two recent stores must wait for them.
func (p *rowPool) drain(most, lag int) {
	from, last, to, done := reg.RAX, reg.RCX, reg.R14, p.label("drained")
	p.do("MOVQ", rowField("drained"), from)
	p.do("LEAQ", at(from, most), last)
	p.do("LEAQ", at(yGroup, -lag), to)
	for _, limit := range []any{to, rowField("drainEnd")} {
		p.do("CMPQ", last, limit)
		p.do("CMOVQHI", limit, last)
	}
	p.do("SUBQ", 64, last)
	p.do("CMPQ", from, last)
	p.do("JHI", done)
	p.do("MOVQ", rowField("drainBy"), to)
	cached, streaming, saved := p.label("cached"), p.label("streaming"), p.label("saved")
	p.do("CMPB", rowField("stream"), 0)
	p.do("JNE", streaming)
	for _, loop := range [][2]string{{cached, "VMOVUPS"}, {streaming, "VMOVNTPS"}} {
		p.c.Label(loop[0])
		for offset := 0; offset < 64; offset += p.bytes {
			p.do("VMOVUPS", at(from, offset), p.loaded())
			p.do(loop[1], p.loaded(), at(from, offset).Idx(to, 1))
		}
		p.do("ADDQ", 64, from)
		p.do("CMPQ", from, last)
		if p.do("JLS", loop[0]); loop[0] == cached {
			p.do("JMP", saved)
		}
	}
	p.c.Label(saved)
	p.do("MOVQ", from, rowField("drained"))
	p.c.Label(done)
}

// begin starts each index at the first tap that is no padding, which is the answer if all are −Inf.
func (p *rowPool) begin() {
	if p.do("MOVQ", rowField("rowTaps"), rowTap); p.locates() {
		p.do("MOVQ", rowField("firstCodes"), reg.RAX)
	}
	for r := range groupRows {
		switch p.do("VMOVAPS", p.start(), p.result(r)); {
		case p.locates():
			p.do("VBROADCASTS#", ofRow(r, "code"), p.second(r))
			p.do("VADDP#", at(reg.RAX, 0).Idx(tileColumn, 1), p.second(r), p.second(r))
		case p.gait == doubling:
			p.do("VMOVAPS", p.start(), p.second(r))
		}
	}
}

func (p *rowPool) taps() {
	again := p.label("rowTap")
	p.c.Label(again)
	p.do("MOVQ", rowField("fetchStep"), reg.RAX)
	p.fetchEvenly(rowField, reg.RAX)
	p.do("MOVQ", rowField("x"), reg.RAX)
	p.do("ADDQ", rowField("origin"), reg.RAX)
	p.do("LEAQ", at(reg.RAX, 0).Idx(tileColumn, map[bool]uint8{false: 1, true: 2}[p.gait == halving]), reg.RAX)
	for r, start := range rowStarts {
		p.do("MOVL", ofRow(r, "x"), start.(reg.GP).As32())
		if p.do("ADDQ", reg.RAX, start); p.wide() && !strings.HasPrefix(p.op, "max") {
			p.do("VBROADCASTS#", ofRow(r, "code"), p.rowCode(r))
		}
	}
	p.do("MOVQ", rowField("columnTaps"), columnTap)
	if p.gait != inStep {
		p.columnTaps("pairs", 0, 1)
	}
	if p.columnTaps("evens", 0); p.gait == doubling {
		p.columnTaps("odds", 1)
	}
	p.do("ADDQ", symbol(fmt.Sprintf("$(%d*rowTap__size)", groupRows)), rowTap)
	p.do("CMPQ", rowTap, rowTapsEnd)
	p.do("JNE", again)
}

// columnTaps takes the next so many entries into each row's results. An entry's taps, one for each of
// the parities, share their loads. Loads are never masked; the arithmetic is.
func (p *rowPool) columnTaps(count string, parities ...int) {
	again, done := p.label("columnTap"), p.label("columnTapsEnd")
	p.do("MOVQ", rowField(count), reg.RCX)
	p.do("TESTQ", reg.RCX, reg.RCX)
	p.do("JEQ", done)
	p.c.Label(again)
	for _, parity := range parities {
		p.do("MOVQ", member(columnTap, fmt.Sprintf("(columnTap_inside+%d)", 8*parity)), reg.RAX)
		if p.do("VMOVUPS", at(reg.RAX, 0).Idx(tileColumn, 1), p.inside(parity)); p.wide() {
			p.do("VPMOV@2M", p.inside(parity), opmask(1+parity))
		}
	}
	if p.do("MOVQ", member(columnTap, "columnTap_x"), reg.RAX); p.op == "matched" {
		p.do("MOVQ", rowField("indices"), reg.R14)
		p.do("ADDQ", reg.RAX, reg.R14)
	}
	for _, parity := range parities {
		if p.wide() && p.indexed() {
			p.do("VBROADCASTS#", columnCode(parity), p.v(24+parity))
		}
	}
	for r, start := range rowStarts {
		if p.wide() {
			p.combineUnderMasks(r, at(start, 0).Idx(reg.RAX, 1), parities)
			continue
		}
		for _, parity := range parities {
			p.combineByBlending(r, at(start, 0).Idx(reg.RAX, 1), parity)
		}
	}
	p.do("ADDQ", symbol("$columnTap__size"), columnTap)
	p.do("DECQ", reg.RCX)
	p.do("JNE", again)
	p.c.Label(done)
}

func columnCode(parity int) operand.Mem {
	return member(columnTap, fmt.Sprintf("(columnTap_code+%d)", 8*parity))
}

// resultOf is where a tap of some parity goes.
func (p *rowPool) resultOf(r, parity int) reg.Register {
	if p.gait == doubling && parity == 1 {
		return p.second(r)
	}
	return p.result(r)
}

func (p *rowPool) combineUnderMasks(r int, from operand.Mem, parities []int) {
	first, second, open, wins := p.loaded(), p.spare(0), opmask(3), opmask(4)
	switch p.do("VMOVUPS", from, first); {
	case p.gait == halving:
		p.do("VMOVUPS", from.Offset(p.bytes), second)
	case p.op == "matched":
		p.do("VSUBP#", at(rowStarts[r], 0).Idx(reg.R14, 1), p.rowCode(r), second)
	}
	for i, parity := range parities {
		x, result, inside, code := first, p.resultOf(r, parity), opmask(1+parity), p.v(24+parity)
		if p.gait == halving {
			if i < len(parities)-1 {
				x = p.spare(1)
				p.do("VMOVAPS", first, x)
			}
			p.do("VPERMT2P#", second, p.picks(parity), x)
		}
		if p.hopes {
			p.do("VADDP#", x, p.total(r), inside, p.total(r))
		}
		switch p.op {
		case "scaled": // a row's code is its mask
			if i == 0 || p.gait == halving {
				p.do("VANDPS", p.rowCode(r), x, x)
			}
			p.do("VADDP#", x, result, inside, result)
		case "matched":
			p.do("VCMPP#", equal, second, code, inside, wins)
			p.do("VADDP#", x, result, wins, result)
		case "max":
			p.do("VCMPP#", ordered, result, result, inside, open)
			p.do("VMAXP#", x, result, open, result)
		case "maxSkipNaN":
			p.do("VMAXP#", result, x, inside, result)
		case "argMax":
			p.do("VCMPP#", ordered, result, result, inside, open)
			p.do("VCMPP#", notLessEqual, result, x, open, wins)
			p.do("VMAXP#", x, result, open, result)
			p.do("VADDP#", p.rowCode(r), code, wins, p.second(r))
		default:
			p.do("VCMPP#", greater, result, x, inside, wins)
			p.do("VMAXP#", result, x, inside, result)
			p.do("VADDP#", p.rowCode(r), code, wins, p.second(r))
		}
	}
}

func (p *rowPool) combineByBlending(r int, from operand.Mem, parity int) {
	x, t, wins, result, inside := p.loaded(), p.spare(0), p.spare(1), p.resultOf(r, parity), p.inside(parity)
	if p.do("VMOVUPS", from, x); p.gait == halving {
		if p.size == 4 {
			p.do("VSHUFPS", []int{0x88, 0xdd}[parity], from.Offset(p.bytes), x, x)
		} else {
			p.do([]string{"VUNPCKLPD", "VUNPCKHPD"}[parity], from.Offset(p.bytes), x, x)
		}
		p.do("VPERMPD", 0xd8, x, x)
	}
	switch p.op {
	case "scaled", "matched":
		keep := p.rowCode(r)
		if p.op == "matched" {
			p.do("VSUBP#", at(rowStarts[r], 0).Idx(reg.R14, 1), keep, keep)
			p.do("VBROADCASTS#", columnCode(parity), t)
			p.do("VCMPP#", equal, t, keep, keep)
		}
		p.do("VANDPS", keep, x, x)
		p.do("VANDPS", inside, x, x)
		p.do("VADDP#", x, result, result)
	case "max":
		p.do("VBLENDVPS", inside, x, p.start(), x)
		p.do("VCMPP#", unordered, x, x, t)
		p.do("VMAXP#", result, x, result)
		p.do("VORPS", t, result, result)
	case "maxSkipNaN":
		p.do("VBLENDVPS", inside, x, p.start(), x)
		p.do("VMAXP#", result, x, result)
	default:
		if p.op == "argMax" {
			p.do("VCMPP#", ordered, result, result, t)
			p.do("VCMPP#", notLessEqual, result, x, wins)
			p.do("VANDPS", t, wins, wins)
		} else {
			p.do("VCMPP#", greater, result, x, wins)
		}
		p.do("VANDPS", inside, wins, wins)
		p.do("VBLENDVPS", wins, x, result, result)
		p.do("VBROADCASTS#", columnCode(parity), t)
		p.do("VADDP#", p.rowCode(r), t, t)
		p.do("VBLENDVPS", wins, t, p.second(r), p.second(r))
	}
}

func (p *rowPool) store() {
	y := at(reg.RAX, 0)
	p.do("LEAQ", at(yGroup, 0).Idx(tileColumn, map[bool]uint8{false: 1, true: 2}[p.gait == doubling]), reg.RAX)
	if p.op == "scaled" {
		p.do("VBROADCASTS#", rowField("scale"), p.loaded())
	}
	if p.locates() {
		p.do("MOVQ", rowField("indices"), reg.RCX)
	}
	for r := range groupRows {
		first, second := p.result(r), p.second(r)
		if p.op == "scaled" {
			if p.do("VMULP#", p.loaded(), first, first); p.gait == doubling {
				p.do("VMULP#", p.loaded(), second, second)
			}
		}
		switch {
		case p.gait == doubling:
			first, second = p.interleave(first, second)
			p.do("VMOVUPS", second, y.Offset(p.bytes))
		case p.locates():
			p.do("VMOVUPS", second, y.Idx(reg.RCX, 1))
		}
		p.do("VMOVUPS", first, y)
		p.do("ADDQ", rowField("yRow"), reg.RAX)
	}
}

func (p *rowPool) interleave(evens, odds reg.Register) (low, high reg.Register) {
	a, b := p.spare(0), p.spare(1)
	if p.wide() {
		p.do("VMOVAPS", evens, a)
		p.do("VPERMT2P#", odds, p.picks(2), a)
		p.do("VPERMT2P#", odds, p.picks(3), evens)
		return a, evens
	}
	p.do("VUNPCKLP#", odds, evens, a)
	p.do("VUNPCKHP#", odds, evens, b)
	p.do("VPERM2F128", 0x20, b, a, evens)
	p.do("VPERM2F128", 0x31, b, a, odds)
	return evens, odds
}
