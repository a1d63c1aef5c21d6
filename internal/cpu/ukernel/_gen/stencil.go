package main

import "fmt"

// stencilOp is package stencil's Op.
type stencilOp int

const (
	conv stencilOp = iota
	scaledSum
	maxPool
	maxSkipNaN
	argMax
	argMaxSkipNaN
	maxBackward
	planarConv
)

func (op stencilOp) String() string {
	return [...]string{"conv", "scaledSum", "max", "maxSkipNaN", "argMax", "argMaxSkipNaN", "maxBackward", "planarConv"}[op]
}

func (op stencilOp) isConv() bool        { return op == conv || op == planarConv }
func (op stencilOp) isMax() bool         { return op == maxPool || op == maxSkipNaN }
func (op stencilOp) writesIndices() bool { return op == argMax || op == argMaxSkipNaN }
func (op stencilOp) hasIndices() bool    { return op.writesIndices() || op == maxBackward }

// stencils writes package stencil's kernels.
func stencils(o *output) {
	o.eachMachine(func(m *machine) {
		add := func(op stencilOp, slide int) {
			name := op.String() + [...]string{"", "Stride1", "Stride2"}[slide] + m.suffix()
			o.dispatch(dispatcher{"runNative", "op, slide, vectorBytes, size", "kernelArgs"}, name, int(op), slide, m.bytes, m.size)
			stencil{machine: m, kind: op, slide: slide}.emit(name)
		}
		for op := range planarConv + 1 {
			add(op, 0)
		}
		for i := 0; i < 4 && m.size == 4; i++ {
			add(pick(i < 2, conv, planarConv), 1+i%2)
		}
		if name := "convThreeRows" + m.suffix(); m.size == 4 {
			o.dispatch(dispatcher{"threeRowsNative", "vectorBytes", "kernelArgs"}, name, m.bytes)
			stencil{machine: m, kind: conv, slide: 1, threeRows: true}.emit(name)
		}
		for phases := 1; phases <= 2; phases++ {
			name := fmt.Sprint("padRows", phases, m.suffix())
			o.dispatch(dispatcher{"padNative", "phases, vectorBytes, size", "padArgs"}, name, phases, m.bytes, m.size)
			emitPad(m, name, phases)
		}
	})
}

// stencil emits a depthwise convolution or pooling kernel with channels along the lanes: loops over
// rows, pixels and channels around register tiles of pixels × vectors, each of which loops over the taps.
type stencil struct {
	*machine
	kind stencilOp
	// slide, if not 0, is the stride between pixels, in taps. They then share their loads, three taps at a time.
	slide int
	// threeRows makes a tile's vectors the same channels of three rows, which share their weights.
	threeRows bool
}

// The stencil's registers.
const (
	xTap       gpr = 1
	wTap       gpr = 2
	tapsLeft   gpr = 3
	tapGroup   gpr = 4
	xTile      gpr = 5 // at the tile's first pixel and channel 0, as is yTile
	yTile      gpr = 6
	channel    gpr = 7 // in bytes
	pixelsLeft gpr = 8
	xPixel     gpr = 9
	xPixel3    gpr = 10
	groupsLeft gpr = 11
	cursor     gpr = 12
	// inputColumn is the next input's position in its row, in the kernels that check bounds.
	inputColumn = xPixel3
	// rowCursor steps through a tile of three rows.
	rowCursor = xPixel
)

func stencilArg(field string) mem { return arg("kernelArgs_" + field) }

// checksBounds reports whether the kernel skips the inputs that lie outside their row.
func (s stencil) checksBounds() bool { return s.kind == conv && s.slide > 0 }

// temp is a register in the upper half; the lower half holds the tile.
func (s stencil) temp(i int) vector { return vector(s.registers/2 + i) }

// origin holds the tile's first pixel's part of an index.
func (s stencil) origin() vector { return s.temp(7) }

func (s stencil) emit(name string) {
	tileSizes := []int{4, 1}
	switch {
	case s.threeRows:
		tileSizes = []int{3, 2, 1}
	case s.slide > 0:
		tileSizes = []int{8, 7, 6, 4, 3, 2, 1}
	case s.kind == conv: // wgrad has a pixel for each column of the filter
		tileSizes = []int{4, 3, 2, 1}
	case s.kind.hasIndices():
		tileSizes = []int{4, 2, 1}
	}
	s.function(name, args)
	s.mov(xPixel, stencilArg("xPixel"))
	s.lea(xPixel3, at(xPixel, 0).indexed(xPixel, 2))
	s.label("row")
	s.mov(xTile, stencilArg("x"))
	s.mov(yTile, stencilArg("y"))
	if s.mov(pixelsLeft, stencilArg("pixels")); s.kind.hasIndices() {
		s.broadcast(s.origin(), stencilArg("origin"))
	}
	for _, pixels := range tileSizes {
		s.pixelLoop(pixels)
	}
	s.dec(stencilArg("rows"))
	s.branch(equal, "done")
	for _, pointer := range []string{"x", "w", "y"} {
		s.mov(cursor, stencilArg(pointer+"Row"))
		s.add(stencilArg(pointer), cursor)
	}
	if s.kind.hasIndices() {
		s.loadElement(0, stencilArg("origin"))
		s.opElement(fadd, 0, stencilArg("originRow"))
		s.storeElement(stencilArg("origin"), 0)
	}
	s.jump("row")
	s.label("done")
	s.ret()
}

// pixelLoop does so many pixels at a time while there are enough. A channel tail is a full vector that overlaps the one before.
func (s stencil) pixelLoop(pixels int) {
	top, end, channelsDone, oneVector := s.newLabel("pixels"), s.newLabel("pixelsEnd"), s.newLabel("channelsDone"), ""
	if s.checksBounds() {
		s.jumpIf(stencilArg("maxTile"), less, pixels, end)
	}
	if s.checksBounds() && s.slide == 2 && pixels > 4 {
		// Three taps at stride 2 are memory-bound, and shorter tiles read more nearly in order.
		s.jumpIf(stencilArg("taps"), lessEqual, 3, end)
	}
	s.label(top)
	s.jumpIf(pixelsLeft, less, pixels, end)
	s.clear(channel)
	widest := s.registers / 2 / max(pixels, 4)
	if s.kind.writesIndices() && pixels > 2 {
		widest /= 2
	}
	if s.threeRows {
		widest = 1
	}
	for vectors := widest; vectors > 0; vectors /= 2 {
		again, fewer := s.newLabel("channels"), s.newLabel("channelsEnd")
		s.label(again)
		s.lea(cursor, at(channel, vectors*s.bytes))
		s.jumpIf(cursor, greater, stencilArg("bytes"), fewer)
		stencilTile{s, pixels, pick(s.threeRows, 3, vectors)}.compute()
		s.add(channel, vectors*s.bytes)
		s.jump(again)
		s.label(fewer)
		oneVector = again
	}
	s.jumpIf(channel, equal, stencilArg("bytes"), channelsDone)
	s.mov(channel, stencilArg("bytes"))
	s.sub(channel, s.bytes)
	s.jump(oneVector)
	if s.label(channelsDone); s.threeRows {
		s.mov(xPixel, stencilArg("xPixel"))
	}
	s.mulConstant(cursor, xPixel, pixels)
	s.add(xTile, cursor)
	s.mulConstant(cursor, stencilArg("yPixel"), pixels)
	if s.add(yTile, cursor); s.kind.hasIndices() {
		s.broadcast(s.temp(0), stencilArg("originPixel"))
		for range pixels {
			s.op(fadd, s.origin(), s.origin(), s.temp(0))
		}
	}
	s.sub(pixelsLeft, pixels)
	s.jump(top)
	s.label(end)
}

// stencilTile is a register tile of pixels × vectors outputs.
type stencilTile struct {
	stencil
	pixels, vectors int
}

func (t stencilTile) each(body func(p, v int)) {
	for i := range t.pixels * t.vectors {
		body(i/t.vectors, i%t.vectors)
	}
}

func (t stencilTile) acc(p, v int) vector   { return vector(p*t.vectors + v) }
func (t stencilTile) index(p, v int) vector { return t.acc(t.pixels+p, v) }

func (t stencilTile) input(base gpr, p, v int) mem {
	return nthOfFour(at(base, v*t.bytes), p, xPixel, xPixel3)
}

func (t stencilTile) compute() {
	group, end := t.newLabel("group"), t.newLabel("groupsEnd")
	t.mov(tapGroup, stencilArg("groups"))
	if t.mov(groupsLeft, stencilArg("groupCount")); t.kind != conv {
		t.prefetchNext()
	}
	t.initialise()
	t.jumpIfZero(groupsLeft, end)
	t.label(group)
	t.lea(xTap, at(xTile, 0).indexed(channel, 1))
	t.add(xTap, member(tapGroup, "tapGroup_x"))
	if t.locateWeights(); t.kind == conv {
		t.add(wTap, channel)
	}
	if t.kind != planarConv && t.kind != maxBackward && !t.threeRows {
		t.prefetchGroup()
	}
	if t.slide > 0 {
		t.slidingTapLoop()
	} else {
		t.tapLoop()
	}
	t.add(tapGroup, symbol("$tapGroup__size"))
	t.loop(groupsLeft, group)
	t.label(end)
	t.storeOutputs()
}

func (t stencilTile) locateWeights() {
	t.mov(wTap, stencilArg("w"))
	t.add(wTap, member(tapGroup, "tapGroup_w"))
}

func (t stencilTile) initialise() {
	t.broadcast(0, stencilArg("initial"))
	for acc := vector(1); acc < t.index(0, 0); acc++ {
		t.copy(acc, vector(0))
	}
	if t.kind.writesIndices() {
		t.locateWeights()
		t.each(func(p, v int) { t.broadcast(t.index(p, v), at(wTap, 0)) })
	}
}

// prefetchGroup prefetches what the same taps will read some pixels later, if the group is the first to read its row.
func (t stencilTile) prefetchGroup() {
	again, done := t.newLabel("prefetch"), t.newLabel("prefetched")
	t.mov(tapsLeft, member(tapGroup, "tapGroup_prefetchTaps"))
	if t.jumpIfZero(tapsLeft, done); t.checksBounds() {
		t.lea(xPixel3, at(xPixel, 0).indexed(xPixel, 2))
	}
	t.mov(cursor, stencilArg("prefetchDistance"))
	t.add(cursor, xTap)
	t.label(again)
	t.each(func(p, v int) {
		if p == 4 && v == 0 {
			t.lea(cursor, at(cursor, 0).indexed(xPixel, 4))
		}
		if v*t.bytes%64 == 0 {
			t.prefetch(1, t.input(cursor, p%4, v))
		}
	})
	if t.pixels > 4 {
		t.sub(cursor, xPixel3)
		t.sub(cursor, xPixel)
	}
	t.add(cursor, stencilArg("xTap"))
	t.loop(tapsLeft, again)
	t.label(done)
}

// prefetchNext prefetches as many bytes as the tile has from the argument of that name, if it is set, and advances it.
func (t stencilTile) prefetchNext() {
	done, bytes := t.newLabel("noNext"), t.pixels*t.vectors*t.bytes
	t.mov(cursor, stencilArg("prefetchNext"))
	t.jumpIfZero(cursor, done)
	for offset := 0; offset < bytes; offset += 64 {
		t.prefetch(1, at(cursor, offset))
	}
	t.add(stencilArg("prefetchNext"), bytes)
	t.label(done)
}

// prefetchSequential prefetches the next r bytes of the input in address order, whatever order the tiles read it in.
func (m *machine) prefetchSequential(field func(string) mem, r gpr) {
	again, test := m.newLabel("prefetch"), m.newLabel("prefetchTest")
	m.add(field("prefetchEnd"), r)
	m.mov(r, field("prefetchAt"))
	m.jump(test)
	m.label(again)
	m.prefetch(1, at(r, 0))
	m.prefetch(1, at(r, 64))
	m.add(r, 128)
	m.label(test)
	m.jumpIf(r, below, field("prefetchEnd"), again)
	m.mov(field("prefetchAt"), r)
}

func (t stencilTile) tapLoop() {
	tap, prefetched := t.newLabel("tap"), t.newLabel("prefetched")
	t.mov(tapsLeft, stencilArg("taps"))
	if t.label(tap); !t.kind.isConv() && t.kind != maxBackward {
		t.jumpIf(stencilArg("prefetchStep"), equal, 0, prefetched)
		t.mulConstant(cursor, stencilArg("prefetchStep"), max(t.pixels*t.vectors*t.bytes/32, 1))
		t.prefetchSequential(stencilArg, cursor)
		t.label(prefetched)
	}
	t.tap()
	t.add(xTap, stencilArg("xTap"))
	t.add(wTap, stencilArg("wTap"))
	t.loop(tapsLeft, tap)
}

func (t stencilTile) tap() {
	x := t.temp(0)
	switch t.kind {
	case conv:
		for v := range t.vectors {
			t.load(t.temp(v), at(wTap, v*t.bytes))
		}
		t.each(func(p, v int) { t.op(fma, t.acc(p, v), t.temp(v), t.input(xTap, p, v)) })
	case planarConv:
		t.broadcast(t.temp(0), at(wTap, 0))
		t.each(func(p, v int) { t.op(fma, t.acc(p, v), t.temp(0), t.input(xTap, p, v)) })
	case scaledSum:
		t.each(func(p, v int) { t.op(fadd, t.acc(p, v), t.acc(p, v), t.input(xTap, p, v)) })
	case maxPool, maxSkipNaN:
		t.each(func(p, v int) {
			if t.load(x, t.input(xTap, p, v)); t.kind == maxPool {
				t.minMax(fmax, t.acc(p, v), t.acc(p, v), x, t.temp(1))
			} else {
				t.maxNumber(t.acc(p, v), x)
			}
		})
	case argMax, argMaxSkipNaN:
		tapIndex, x := t.temp(0), t.temp(1)
		t.broadcast(tapIndex, at(wTap, 0))
		t.each(func(p, v int) {
			t.load(x, t.input(xTap, p, v))
			wins := t.beats(t.kind, x, t.acc(p, v), t.temp(2), t.temp(3))
			t.blend(t.acc(p, v), wins, x, t.acc(p, v))
			t.blend(t.index(p, v), wins, tapIndex, t.index(p, v))
		})
	case maxBackward:
		t.addMatches()
	}
}

// beats returns the mask of the lanes where x is greater than best, or for argMax is the first NaN.
func (m *machine) beats(kind stencilOp, x, best, result, temp vector) operand {
	wins, notNaN := m.maskIn(result, 1), m.maskIn(temp, 2)
	if kind == argMaxSkipNaN {
		m.compare(isGreater, wins, x, best)
		return wins
	}
	if m.compare(isOrdered, notNaN, best, best); m.avx512() {
		m.compare(notLessEqual, wins, notNaN, x, best)
	} else {
		m.compare(notLessEqual, wins, x, best)
		m.op(and, result, result, temp)
	}
	return wins
}

// addMatches adds the gradients whose stored index is the tap's index plus the pixel's origin.
func (t stencilTile) addMatches() {
	index, temp := t.temp(0), t.temp(1)
	t.mov(cursor, stencilArg("indices"))
	t.add(cursor, xTap)
	t.broadcast(index, at(wTap, 0))
	t.op(fadd, index, index, t.origin())
	t.each(func(p, v int) {
		t.advanceOrigin(index, p, v)
		acc, dy := t.acc(p, v), t.input(xTap, p, v)
		if t.compare(isEqual, t.maskIn(temp, 1), index, t.input(cursor, p, v)); t.avx512() {
			t.op(fadd, acc, opmask(1), acc, dy)
		} else {
			t.op(and, temp, temp, dy)
			t.op(fadd, acc, acc, temp)
		}
	})
}

// advanceOrigin moves an index on by a pixel, at the start of each pixel but the first.
func (t stencilTile) advanceOrigin(index vector, p, v int) {
	if p > 0 && v == 0 {
		t.broadcast(t.temp(1), stencilArg("originPixel"))
		t.op(fadd, index, index, t.temp(1))
	}
}

func (t stencilTile) slidingTapLoop() {
	three, fewer, single, done := t.newLabel("three"), t.newLabel("fewer"), t.newLabel("single"), t.newLabel("tapsEnd")
	if t.checksBounds() {
		t.mulConstant(inputColumn, pixelsLeft, -t.slide)
		t.add(inputColumn, stencilArg("end"))
	}
	t.mov(cursor, stencilArg("xTap"))
	t.mov(tapsLeft, stencilArg("taps"))
	t.jumpIf(tapsLeft, less, 3, fewer)
	t.label(three)
	t.slidingTaps(3)
	t.sub(tapsLeft, 3)
	t.branch(equal, done)
	t.jumpIf(tapsLeft, greaterEqual, 3, three)
	t.label(fewer)
	t.dec(tapsLeft)
	t.branch(equal, single)
	t.slidingTaps(2)
	t.jump(done)
	t.label(single)
	t.slidingTaps(1)
	t.label(done)
}

// slidingTaps holds the weights of some taps in registers, loads each input once, and adds it to every pixel whose window covers it.
func (t stencilTile) slidingTaps(taps int) {
	x, weights := t.temp(pick(t.threeRows, 4, 0)), pick(t.kind == conv && !t.threeRows, t.vectors, 1)
	weight := func(tap, v int) vector { return t.temp(1 + v%weights*taps + tap) }
	for tap := range taps {
		if t.kind == planarConv {
			t.broadcast(weight(tap, 0), at(wTap, 0))
		}
		for v := 0; v < weights && t.kind == conv; v++ {
			t.load(weight(tap, v), at(wTap, v*t.bytes))
		}
		t.add(wTap, stencilArg("wTap"))
	}
	base, checked := 0, 0 // the inputs that xTap points at, and that inputColumn numbers
	for i := range (t.pixels-1)*t.slide + taps {
		if i%t.slide >= taps {
			continue
		}
		if i-base >= 2 {
			t.lea(xTap, at(xTap, 0).indexed(cursor, 2))
			base += 2
		}
		outside := t.newLabel("outside")
		if t.checksBounds() {
			if i > checked {
				t.add(inputColumn, i-checked)
			}
			checked = i
			t.jumpIf(inputColumn, aboveEqual, stencilArg("width"), outside) // unsigned, so a negative column is outside too
		}
		for v := range t.vectors {
			input := at(xTap, pick(t.threeRows, 0, v*t.bytes)).indexed(cursor, i-base)
			if t.threeRows && v > 0 {
				if v == 1 {
					t.lea(rowCursor, input)
				}
				t.add(rowCursor, stencilArg("xRow"))
				input = at(rowCursor, 0)
			}
			t.load(x, input)
			for p := range t.pixels {
				if tap := i - p*t.slide; 0 <= tap && tap < taps {
					t.op(fma, t.acc(p, v), weight(tap, v), x)
				}
			}
		}
		if t.checksBounds() {
			t.label(outside)
		}
	}
	if t.checksBounds() {
		t.add(inputColumn, taps-checked)
	}
	t.mulConstant(cursor, cursor, taps-base)
	t.add(xTap, cursor)
	t.mov(cursor, stencilArg("xTap"))
}

// eachOutput visits each output with its address in y, plus a distance if that is not nil.
func (t stencilTile) eachOutput(distance operand, body func(p, v int, y mem)) {
	if t.lea(cursor, at(yTile, 0).indexed(channel, 1)); distance != nil {
		t.add(cursor, distance)
	}
	t.each(func(p, v int) {
		if p > 0 && v == 0 {
			t.add(cursor, stencilArg("yPixel"))
		}
		if !t.threeRows {
			body(p, v, at(cursor, v*t.bytes))
			return
		}
		if v == 0 {
			t.mov(rowCursor, cursor)
		} else {
			t.add(rowCursor, stencilArg("yRow"))
		}
		body(p, v, at(rowCursor, 0))
	})
}

func (t stencilTile) storeOutputs() {
	switch {
	case t.kind == conv && t.slide < 2:
		overwrite := t.newLabel("overwrite")
		t.jumpIf(sized{stencilArg("accumulate"), 1}, equal, 0, overwrite)
		t.eachOutput(nil, func(p, v int, y mem) { t.op(fadd, t.acc(p, v), t.acc(p, v), y) })
		t.label(overwrite)
	case t.kind == scaledSum:
		t.broadcast(t.temp(0), stencilArg("scale"))
		t.each(func(p, v int) { t.op(fmul, t.acc(p, v), t.acc(p, v), t.temp(0)) })
	}
	storeAll := func(kind moveKind) { t.eachOutput(nil, func(p, v int, y mem) { t.move(kind, y, t.acc(p, v)) }) }
	cached, stored := t.newLabel("cached"), t.newLabel("stored")
	if t.x86 != nil {
		t.jumpIf(sized{stencilArg("stream"), 1}, equal, 0, cached)
		storeAll(nonTemporal)
		t.jump(stored)
		t.label(cached)
	}
	storeAll(unaligned)
	if t.label(stored); t.kind.writesIndices() {
		t.copy(t.temp(0), t.origin())
		t.eachOutput(stencilArg("indices"), func(p, v int, y mem) {
			t.advanceOrigin(t.temp(0), p, v)
			t.op(fadd, t.index(p, v), t.index(p, v), t.temp(0))
			t.store(y, t.index(p, v))
		})
	}
}
