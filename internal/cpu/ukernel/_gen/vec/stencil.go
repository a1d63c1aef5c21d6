package main

import (
	"fmt"
	"strings"

	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// stencilOps are in the order of package stencil's Op.
var stencilOps = []string{
	"weighted", "scaled", "max", "maxSkipNaN", "argMax", "argMaxSkipNaN", "matched",
	"broadcast", "weighted3By1", "weighted3By2", "broadcast3By1", "broadcast3By2",
}

func generateStencils() error {
	var table, pads, declarations strings.Builder
	for _, t := range targets {
		e := newEmitter(t)
		fmt.Fprintf(&table, "case bytes == %d && size == %d:\nswitch op {\n", t.bytes, t.size)
		for i, op := range stencilOps {
			kind, step, slides := strings.Cut(op, "3By")
			if slides && t.size == 8 {
				continue
			}
			(&stencil{emitter: e, op: kind, slide: map[string]int{"1": 1, "2": 2}[step]}).emit(op + t.name())
			fmt.Fprintf(&table, "case %d:\n%s%s(c)\n", i, op, t.name())
			fmt.Fprintf(&declarations, "//go:noescape\nfunc %s%s(args *call)\n\n", op, t.name())
		}
		for phases := 1; phases <= 2; phases++ {
			name := fmt.Sprint("copyRows", phases, t.name())
			e.pad(name, phases)
			fmt.Fprintf(&declarations, "//go:noescape\nfunc %s(args *padding)\n\n", name)
			fmt.Fprintf(&pads, "case [...]int{%d, %d, %d}:\n%s(p)\n", t.bytes, t.size, phases, name)
		}
		table.WriteString("}\n")
		if err := e.write("stencil", "kernels_"+t.name()); err != nil {
			return err
		}
	}
	return writeGo("stencil", "kernels", fmt.Sprintf(`func runNative(op Op, bytes, size int, c *call) {
switch {
%s}
}

func padNative(bytes, size, phases int, p *padding) {
switch [...]int{bytes, size, phases} {
%s}
}

%s`, &table, &pads, &declarations))
}

// stencil emits one kernel: loops over rows, pixels and channels around tiles
// of pixels × vectors, each of which loops over the taps.
type stencil struct {
	*emitter
	op string
	// slide, if not 0, says that pixels lie so many taps apart. They then share loads, three taps at a time.
	slide  int
	labels int
}

// The stencil's registers.
var (
	args       = reg.RDI
	xTile      = reg.RSI // at the tile's first pixel and the first channel, as is yTile
	yTile      = reg.R8
	channel    = reg.R9 // in bytes
	pixelsLeft = reg.R10
	xPixel     = reg.R11
	xPixel3    = reg.R12
	position   = xPixel3 // while weighted taps slide, the number of the next input in its row
	xTap       = reg.RAX
	wTap       = reg.RBX
	tapsLeft   = reg.RCX
	nextRun    = reg.RDX
	runsLeft   = reg.R13
	cursor     = reg.R14
)

func field(name string) operand.Mem { return member(args, "call_"+name) }

func (s *stencil) label(stem string) string {
	s.labels++
	return fmt.Sprint(stem, s.labels)
}

func (s *stencil) locates() bool { return strings.HasPrefix(s.op, "arg") }
func (s *stencil) clips() bool   { return s.op == "weighted" && s.slide > 0 }
func (s *stencil) indexed() bool { return s.locates() || s.op == "matched" }

// free is register i of those that no tile uses.
func (s *stencil) free(i int) reg.Register { return s.v(s.bytes/4 + i) }

func (s *stencil) origin() reg.Register { return s.free(7) }

func (s *stencil) emit(name string) {
	heights := []int{4, 1}
	switch {
	case s.slide > 0:
		heights = []int{8, 7, 6, 4, 3, 2, 1}
	case s.op == "weighted": // the weight gradient has a pixel for each column of the filter
		heights = []int{4, 3, 2, 1}
	case s.indexed():
		heights = []int{4, 2, 1}
	}
	s.function(name, args)
	s.do("MOVQ", field("xPixel"), xPixel)
	s.do("LEAQ", at(xPixel, 0).Idx(xPixel, 2), xPixel3)
	s.c.Label("row")
	s.do("MOVQ", field("x"), xTile)
	s.do("MOVQ", field("y"), yTile)
	s.do("MOVQ", field("pixels"), pixelsLeft)
	if s.indexed() {
		s.do("VBROADCASTS#", field("origin"), s.origin())
	}
	for _, pixels := range heights {
		s.pixelLoop(pixels)
	}
	s.do("DECQ", field("rows"))
	s.do("JEQ", "done")
	for _, name := range []string{"x", "w", "y"} {
		s.do("MOVQ", field(name+"Row"), cursor)
		s.do("ADDQ", cursor, field(name))
	}
	if low := sized(0, 16); s.indexed() {
		s.do("VMOVS#", field("origin"), low)
		s.do("VADDS#", field("originRow"), low, low)
		s.do("VMOVS#", low, field("origin"))
	}
	s.do("JMP", "row")
	s.c.Label("done")
	s.ret()
}

// pixelLoop does so many pixels at a time while there are enough. A last partial vector overlaps the one before.
func (s *stencil) pixelLoop(pixels int) {
	top, end, last := s.label("pixels"), s.label("pixelsEnd"), ""
	if s.clips() && s.slide == 2 && pixels > 4 {
		// Memory limits three taps at stride 2, and shorter tiles read it more nearly in order.
		s.do("CMPQ", field("taps"), 3)
		s.do("JLE", end)
	}
	s.c.Label(top)
	s.do("CMPQ", pixelsLeft, pixels)
	s.do("JLT", end)
	s.do("XORL", channel.As32(), channel.As32())
	most := s.bytes / 4 / max(pixels, 4)
	if s.locates() && pixels > 2 {
		most /= 2
	}
	for vectors := most; vectors > 0; vectors /= 2 {
		fewer := s.label("channelsEnd")
		last = s.label("channels")
		s.c.Label(last)
		s.do("LEAQ", at(channel, vectors*s.bytes), cursor)
		s.do("CMPQ", cursor, field("bytes"))
		s.do("JGT", fewer)
		s.tile(pixels, vectors)
		s.do("ADDQ", vectors*s.bytes, channel)
		s.do("JMP", last)
		s.c.Label(fewer)
	}
	whole := s.label("whole")
	s.do("CMPQ", channel, field("bytes"))
	s.do("JEQ", whole)
	s.do("MOVQ", field("bytes"), channel)
	s.do("SUBQ", s.bytes, channel)
	s.do("JMP", last)
	s.c.Label(whole)
	s.do("IMUL3Q", pixels, xPixel, cursor)
	s.do("ADDQ", cursor, xTile)
	s.do("IMUL3Q", pixels, field("yPixel"), cursor)
	s.do("ADDQ", cursor, yTile)
	if s.indexed() {
		s.do("VBROADCASTS#", field("originPixel"), s.free(0))
		for range pixels {
			s.do("VADDP#", s.free(0), s.origin(), s.origin())
		}
	}
	s.do("SUBQ", pixels, pixelsLeft)
	s.do("JMP", top)
	s.c.Label(end)
}

// tile is the registers and addresses of pixels × vectors results.
type tile struct {
	*stencil
	pixels, vectors int
}

func (t tile) each(body func(p, v int)) {
	for p := range t.pixels {
		for v := range t.vectors {
			body(p, v)
		}
	}
}

func (t tile) sum(p, v int) reg.Register   { return t.v(p*t.vectors + v) }
func (t tile) index(p, v int) reg.Register { return t.v((t.pixels+p)*t.vectors + v) }

func (t tile) input(base reg.Register, p, v int) operand.Mem {
	first := at(base, v*t.bytes)
	return [...]operand.Mem{first, first.Idx(xPixel, 1), first.Idx(xPixel, 2), first.Idx(xPixel3, 1)}[p]
}

func (s *stencil) tile(pixels, vectors int) {
	t, run, tap, end := tile{s, pixels, vectors}, s.label("run"), s.label("tap"), s.label("taps")
	s.do("MOVQ", field("runs"), nextRun)
	s.do("MOVQ", field("runCount"), runsLeft)
	if s.op != "weighted" {
		t.prefetchNext()
	}
	t.start()
	s.do("TESTQ", runsLeft, runsLeft)
	s.do("JEQ", end)
	s.c.Label(run)
	s.do("LEAQ", at(xTile, 0).Idx(channel, 1), xTap)
	s.do("ADDQ", member(nextRun, "run_x"), xTap)
	s.do("MOVQ", field("w"), wTap)
	s.do("ADDQ", member(nextRun, "run_w"), wTap)
	if s.op == "weighted" {
		s.do("ADDQ", channel, wTap)
	}
	if s.op != "broadcast" && s.op != "matched" {
		t.prefetchRun()
	}
	if s.slide > 0 {
		t.slideOver()
	} else {
		s.do("MOVQ", field("taps"), tapsLeft)
		s.c.Label(tap)
		if s.op != "weighted" && s.op != "broadcast" && s.op != "matched" {
			near := s.label("near")
			s.do("CMPQ", field("fetchStep"), 0)
			s.do("JEQ", near)
			s.do("IMUL3Q", pixels*vectors*s.bytes/32, field("fetchStep"), cursor)
			s.fetchEvenly(field, cursor)
			s.c.Label(near)
		}
		t.tap()
		s.do("ADDQ", field("xTap"), xTap)
		s.do("ADDQ", field("wTap"), wTap)
		s.do("DECQ", tapsLeft)
		s.do("JNE", tap)
	}
	s.do("ADDQ", symbol("$run__size"), nextRun)
	s.do("DECQ", runsLeft)
	s.do("JNE", run)
	s.c.Label(end)
	t.store()
}

// prefetchRun fetches what the same taps will read some pixels later, for the runs that are the first to read their row.
func (t tile) prefetchRun() {
	again, done := t.label("prefetch"), t.label("prefetched")
	t.do("MOVQ", member(nextRun, "run_fetches"), tapsLeft)
	t.do("TESTQ", tapsLeft, tapsLeft)
	t.do("JEQ", done)
	if t.clips() {
		t.do("LEAQ", at(xPixel, 0).Idx(xPixel, 2), xPixel3)
	}
	t.do("MOVQ", field("ahead"), cursor)
	t.do("ADDQ", xTap, cursor)
	t.c.Label(again)
	t.each(func(p, v int) {
		if p == 4 && v == 0 {
			t.do("LEAQ", at(cursor, 0).Idx(xPixel, 4), cursor)
		}
		if v*t.bytes%64 == 0 {
			t.do("PREFETCHT0", t.input(cursor, p%4, v))
		}
	})
	if t.pixels > 4 {
		t.do("SUBQ", xPixel3, cursor)
		t.do("SUBQ", xPixel, cursor)
	}
	t.do("ADDQ", field("xTap"), cursor)
	t.do("DECQ", tapsLeft)
	t.do("JNE", again)
	t.c.Label(done)
}

// prefetchNext fetches as many bytes as the tile has from a cursor, if there is one, and moves that on.
func (t tile) prefetchNext() {
	done, bytes := t.label("noNext"), t.pixels*t.vectors*t.bytes
	t.do("MOVQ", field("next"), cursor)
	t.do("TESTQ", cursor, cursor)
	t.do("JEQ", done)
	for offset := 0; offset < bytes; offset += 64 {
		t.do("PREFETCHT0", at(cursor, offset))
	}
	t.do("ADDQ", bytes, field("next"))
	t.c.Label(done)
}

func (t tile) slideOver() {
	three, fewer, single, done := t.label("three"), t.label("fewer"), t.label("single"), t.label("slid")
	if t.clips() {
		t.do("IMUL3Q", -t.slide, pixelsLeft, position)
		t.do("ADDQ", field("end"), position)
	}
	t.do("MOVQ", field("xTap"), cursor)
	t.do("MOVQ", field("taps"), tapsLeft)
	t.do("CMPQ", tapsLeft, 3)
	t.do("JLT", fewer)
	t.c.Label(three)
	t.slideBy(3)
	t.do("SUBQ", 3, tapsLeft)
	t.do("JEQ", done)
	t.do("CMPQ", tapsLeft, 3)
	t.do("JGE", three)
	t.c.Label(fewer)
	t.do("DECQ", tapsLeft)
	t.do("JEQ", single)
	t.slideBy(2)
	t.do("JMP", done)
	t.c.Label(single)
	t.slideBy(1)
	t.c.Label(done)
}

// slideBy loads each input of some taps once, and adds it to every pixel that has it as one of them.
func (t tile) slideBy(taps int) {
	weight := func(tap, v int) reg.Register {
		if t.op == "broadcast" {
			v = 0
		}
		return t.free(1 + v*taps + tap)
	}
	for tap := range taps {
		if t.op == "broadcast" {
			t.do("VBROADCASTS#", at(wTap, 0), weight(tap, 0))
		}
		for v := 0; v < t.vectors && t.op != "broadcast"; v++ {
			t.do("VMOVUPS", at(wTap, v*t.bytes), weight(tap, v))
		}
		t.do("ADDQ", field("wTap"), wTap)
	}
	base, counted := 0, 0 // the inputs that xTap points at, and that position numbers
	for i := range (t.pixels-1)*t.slide + taps {
		if i%t.slide >= taps {
			continue
		}
		if i-base >= 2 {
			t.do("LEAQ", at(xTap, 0).Idx(cursor, 2), xTap)
			base += 2
		}
		skipped := t.label("skipped")
		if t.clips() {
			if i > counted {
				t.do("ADDQ", i-counted, position)
			}
			counted = i
			t.do("CMPQ", position, field("width"))
			t.do("JCC", skipped) // as unsigned, so that a negative one is too large
		}
		for v := range t.vectors {
			from := at(xTap, v*t.bytes)
			if i > base {
				from = from.Idx(cursor, 1)
			}
			t.do("VMOVUPS", from, t.free(0))
			for p := range t.pixels {
				if tap := i - p*t.slide; 0 <= tap && tap < taps {
					t.do("VFMADD231P#", t.free(0), weight(tap, v), t.sum(p, v))
				}
			}
		}
		if t.clips() {
			t.c.Label(skipped)
		}
	}
	if t.clips() {
		t.do("ADDQ", taps-counted, position)
	}
	t.do("IMUL3Q", taps-base, cursor, cursor)
	t.do("ADDQ", cursor, xTap)
	t.do("MOVQ", field("xTap"), cursor)
}

func (t tile) start() {
	t.do("VBROADCASTS#", field("start"), t.sum(0, 0))
	for i := 1; i < t.pixels*t.vectors; i++ {
		t.do("VMOVAPS", t.sum(0, 0), t.v(i))
	}
	if t.locates() {
		t.do("MOVQ", field("w"), wTap)
		t.do("ADDQ", member(nextRun, "run_w"), wTap)
		t.each(func(p, v int) { t.do("VBROADCASTS#", at(wTap, 0), t.index(p, v)) })
	}
}

func (t tile) tap() {
	switch t.op {
	case "weighted":
		for v := range t.vectors {
			t.do("VMOVUPS", at(wTap, v*t.bytes), t.free(v))
		}
		t.each(func(p, v int) { t.do("VFMADD231P#", t.input(xTap, p, v), t.free(v), t.sum(p, v)) })
	case "broadcast":
		t.do("VBROADCASTS#", at(wTap, 0), t.free(0))
		t.each(func(p, v int) { t.do("VFMADD231P#", t.input(xTap, p, v), t.free(0), t.sum(p, v)) })
	case "scaled":
		t.each(func(p, v int) { t.do("VADDP#", t.input(xTap, p, v), t.sum(p, v), t.sum(p, v)) })
	case "max":
		keep := (&machine{emitter: t.emitter}).extreme("VMAXP#")
		t.each(func(p, v int) {
			t.do("VMOVUPS", t.input(xTap, p, v), t.free(0))
			keep(t.sum(p, v), t.free(0))
		})
	case "maxSkipNaN":
		t.each(func(p, v int) {
			t.do("VMOVUPS", t.input(xTap, p, v), t.free(0))
			t.do("VMAXP#", t.sum(p, v), t.free(0), t.sum(p, v))
		})
	case "matched":
		t.addMatches()
	default:
		t.do("VBROADCASTS#", at(wTap, 0), t.free(0))
		t.each(t.keepGreater)
	}
}

// keepGreater takes an input that is greater than the best so far, or the first NaN.
func (t tile) keepGreater(p, v int) {
	code, x, best, index := t.free(0), t.free(1), t.sum(p, v), t.index(p, v)
	wins, open := t.free(2), t.free(3)
	if t.wide() {
		wins, open = opmask(1), opmask(2)
	}
	t.do("VMOVUPS", t.input(xTap, p, v), x)
	switch {
	case t.op == "argMaxSkipNaN":
		t.do("VCMPP#", greater, best, x, wins)
	case t.wide():
		t.do("VCMPP#", ordered, best, best, open)
		t.do("VCMPP#", notLessEqual, best, x, open, wins)
	default:
		t.do("VCMPP#", ordered, best, best, open)
		t.do("VCMPP#", notLessEqual, best, x, wins)
		t.do("VANDPS", open, wins, wins)
	}
	for _, move := range [][2]reg.Register{{x, best}, {code, index}} {
		if t.wide() {
			t.do("VMOVAP#", move[0], wins, move[1])
		} else {
			t.do("VBLENDVPS", wins, move[0], move[1], move[1])
		}
	}
}

// addMatches adds the inputs whose index is the tap's code plus the pixel's origin.
func (t tile) addMatches() {
	code := t.free(0)
	t.do("MOVQ", field("indices"), cursor)
	t.do("ADDQ", xTap, cursor)
	t.do("VBROADCASTS#", at(wTap, 0), code)
	t.do("VADDP#", t.origin(), code, code)
	t.each(func(p, v int) {
		if p > 0 && v == 0 {
			t.do("VBROADCASTS#", field("originPixel"), t.free(1))
			t.do("VADDP#", t.free(1), code, code)
		}
		if t.wide() {
			t.do("VCMPP#", equal, t.input(cursor, p, v), code, opmask(1))
			t.do("VADDP#", t.input(xTap, p, v), t.sum(p, v), opmask(1), t.sum(p, v))
			return
		}
		t.do("VCMPP#", equal, t.input(cursor, p, v), code, t.free(1))
		t.do("VANDPS", t.input(xTap, p, v), t.free(1), t.free(1))
		t.do("VADDP#", t.free(1), t.sum(p, v), t.sum(p, v))
	})
}

// toOutputs visits each result with its address, which is so far from yTile.
func (t tile) toOutputs(distance any, body func(p, v int, y operand.Mem)) {
	t.do("LEAQ", at(yTile, 0).Idx(channel, 1), cursor)
	if distance != nil {
		t.do("ADDQ", distance, cursor)
	}
	t.each(func(p, v int) {
		if p > 0 && v == 0 {
			t.do("ADDQ", field("yPixel"), cursor)
		}
		body(p, v, at(cursor, v*t.bytes))
	})
}

func (t tile) store() {
	switch {
	case t.op == "weighted" && t.slide < 2:
		plain := t.label("plain")
		t.do("CMPB", field("accumulate"), 0)
		t.do("JEQ", plain)
		t.toOutputs(nil, func(p, v int, y operand.Mem) { t.do("VADDP#", y, t.sum(p, v), t.sum(p, v)) })
		t.c.Label(plain)
	case t.op == "scaled":
		t.do("VBROADCASTS#", field("scale"), t.free(0))
		t.each(func(p, v int) { t.do("VMULP#", t.free(0), t.sum(p, v), t.sum(p, v)) })
	}
	storeAll := func(name string) { t.toOutputs(nil, func(p, v int, y operand.Mem) { t.do(name, t.sum(p, v), y) }) }
	cached, stored := t.label("cached"), t.label("stored")
	t.do("CMPB", field("stream"), 0)
	t.do("JEQ", cached)
	storeAll("VMOVNTPS")
	t.do("JMP", stored)
	t.c.Label(cached)
	storeAll("VMOVUPS")
	if t.c.Label(stored); !t.locates() {
		return
	}
	t.do("VMOVAPS", t.origin(), t.free(0))
	t.toOutputs(field("indices"), func(p, v int, y operand.Mem) {
		if p > 0 && v == 0 {
			t.do("VBROADCASTS#", field("originPixel"), t.free(1))
			t.do("VADDP#", t.free(1), t.free(0), t.free(0))
		}
		t.do("VADDP#", t.free(0), t.index(p, v), t.index(p, v))
		t.do("VMOVUPS", t.index(p, v), y)
	})
}
