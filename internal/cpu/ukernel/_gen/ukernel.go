package main

import "fmt"

// microKernels writes package ukernel's kernels, and a Kernels for each machine that lists them.
func microKernels(o *output) {
	o.body.WriteString("import \"github.com/tenslet/tenslet/internal/cpu/isa\"\n\nvar assembled = []*Kernels{\n")
	o.eachMachine(func(m *machine) {
		fmt.Fprintf(&o.body, "{\nSet: isa.%s, Size: %d, Lanes: %d, NR: %d, prefetchLines: %d,\n", m.isa, m.size, m.lanes(), m.nrVectors*m.lanes(), m.prefetchLines)
		listMicroKernels(o, m)
		o.body.WriteString("},\n")
	})
	o.body.WriteString("}\n\n")
}

func listMicroKernels(o *output, m *machine) {
	begin := func(stem, argument string) string {
		o.declare(stem+m.suffix(), argument)
		m.function(stem+m.suffix(), args)
		return stem + m.suffix()
	}
	one := func(field, argument string, emit func()) {
		fmt.Fprintf(&o.body, "%s: %s,\n", field, begin(field, argument))
		emit()
	}
	several := func(field, argument string, count int, emit func(n int)) {
		fmt.Fprintf(&o.body, "%s: []func(*%s){", field, argument)
		for n := 1; n <= count; n++ {
			o.body.WriteString(begin(fmt.Sprint(field, "x", n), argument) + ", ")
			emit(n)
		}
		o.body.WriteString("},\n")
	}
	f32 := m.size == 4
	several("gemm", "GEMM", m.nrVectors, func(vectors int) { emitGEMM(m, vectors, strided) })
	one("gemmEvenOdd", "GEMM", func() { emitGEMM(m, 1, evenOdd) })
	one("gemmColdB", "GEMM", func() { emitGEMM(m, m.nrVectors, coldB) })
	one("rowDots", "rowDots", func() { emitRowDots(m, dotxfN) })
	one("rowDot", "rowDots", func() { emitRowDots(m, 1) })
	one("compact", "Compact", func() { emitCompact(m) })
	several("gemmWide", "GEMM", 3, func(rows int) { emitWideGEMM(m, rows) })
	one("copyToPanels", "Block", func() { emitCopyToPanels(m) })
	one("gemmIndirectB", "GEMM", func() { emitGEMM(m, m.nrVectors, indirectB) })
	if f32 {
		several("gemmIndirectK", "GEMM", m.nrVectors, func(vectors int) { emitGEMM(m, vectors, indirectK) })
		several("igemm", "GEMM", m.nrVectors, func(vectors int) { emitGEMM(m, vectors, indirectA) })
	}
	if f32 && m.x86 != nil {
		several("dotxfF16", "Dotxf", m.dotxfM(), func(rows int) { emitDotxf(m, rows, m.widenF16) })
		several("dotxfBF16", "Dotxf", m.dotxfM(), func(rows int) { emitDotxf(m, rows, m.widenBF16) })
		several("igemmKPairs", "GEMM", 2, func(vectors int) { emitGEMM(m, vectors, kPairs) })
		one("igemmMPairs", "GEMM", func() { emitGEMM(m, 2, mPairs) })
	}
	if f32 && m.nrVectors == 2 {
		several("gemmJoined", "GEMM", 2, func(n int) { emitGEMM(m, 3, pick(n == 1, strided, indirectK)) })
	}
	if f32 && m.avx512() {
		several("gemmVNNI", "GEMM", m.nrVectors, func(vectors int) { emitGEMM(m, vectors, vnni) })
		one("peakVNNI", "Block", func() { emitPeak(m, vnni) })
	}
	several("dotxf", "Dotxf", m.dotxfM(), func(rows int) { emitDotxf(m, rows, nil) })
	if f32 && m.avx512() { // on Zen 2, AVX2's masked stores are slower than scalar ones
		one("copyToEvens", "Block", func() { emitCopyToEvens(m) })
	}
	several("copy", "Block", 2, func(stride int) { emitCopy(m, stride, false) })
	one("accumulate", "Block", func() { emitCopy(m, 1, true) })
	if kernels, _ := winogradCatalog(); f32 {
		several("transform", "TransformArgs", len(kernels), func(n int) { emitTransform(m, kernels[n-1]) })
	}
	several("axpyf", "GEMM", maxAxpyfM, func(rows int) { emitAxpyf(m, rows) })
	if one("scaleRows", "Block", func() { emitScaleRows(m) }); f32 {
		one("softmax", "Softmax", func() { emitSoftmax(m) })
	}
	one("transpose", "Block", func() { emitTranspose(m) })
	one("peak", "Block", func() { emitPeak(m, strided) })
}

// prefetchAt is the next address to prefetch, or 0. A kernel loads it from
// prefetchCursor when it starts, and stores it back when it ends.
const prefetchAt gpr = 12

func prefetchField(argument, field string) mem { return arg(argument + "_Prefetch+Prefetch_" + field) }
func prefetchCursor(argument string) mem       { return prefetchField(argument, "Range+Range_From") }

// prefetchRanges prefetches the next lines of the current Range, and at its end moves to the next Range.
func (m *machine) prefetchRanges(argument string) {
	next, end, step := prefetchField(argument, "next"), prefetchField(argument, "Range+Range_To"), prefetchField(argument, "step")
	advance, done := m.newLabel("advance"), m.newLabel("prefetched")
	m.jumpIf(prefetchAt, equal, 0, done)
	for line := range m.prefetchLines {
		if line > 0 {
			m.jumpIf(step, equal, 64*line, advance)
		}
		m.prefetch(2, at(prefetchAt, 64*line))
	}
	m.label(advance)
	m.add(prefetchAt, step)
	m.jumpIf(prefetchAt, less, end, done)
	m.mov(prefetchAt, next)
	m.mov(prefetchAt, member(prefetchAt, "Range_To"))
	m.mov(end, prefetchAt)
	m.mov(prefetchAt, next)
	m.add(prefetchAt, symbol("$Range__size"))
	m.mov(next, prefetchAt)
	m.mov(prefetchAt, member(prefetchAt, "Range_From-Range__size"))
	m.label(done)
}
