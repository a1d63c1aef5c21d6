package kernel

import (
	_ "embed"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda/igemm"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
)

//go:embed gemm.hip
var gemmProgram string

// vectorWidth is the elements of a vector load or store.
const vectorWidth = 4

const tileK = 16

// tile is what a block computes in each step of its main loop.
type tile struct {
	m, n, k   int
	perThread int // rows and columns
	gemv      bool
	// A compute unit holds resident blocks at once, which reach this share of its FMA rate.
	resident   int
	efficiency float64
}

// A 4 × 4 thread tile keeps shared memory as busy as the FMAs; the narrow tiles also load more for each result.
// With these figures, on an H200 through NVRTC, the choice for each of 34 layers reached 90% of the best one's speed.
var tiles = []tile{
	{m: 128, n: 128, k: tileK, perThread: 8, resident: 2, efficiency: 0.7},
	{m: 64, n: 64, k: tileK, perThread: 4, resident: 3, efficiency: 0.5},
	{m: 256, n: 16, k: tileK, perThread: 4, resident: 2, efficiency: 0.3},
	{m: 16, n: 256, k: tileK, perThread: 4, resident: 2, efficiency: 0.3},
}

func (t tile) count(c *igemm.Contraction) int {
	return c.Size(igemm.Batch) * ceilDiv(c.Size(igemm.M), t.m) * ceilDiv(c.Size(igemm.N), t.n)
}

// Split-K gives each block at least minSplitSize terms. Past longSum terms it gives at most maxSplitSize,
// so that equal terms do not drift. Its partial results take at most the tensors' size plus splitBytes.
const (
	minSplitSize = 64
	maxSplitSize = 4096
	longSum      = 1 << 15
	splitBytes   = 32 << 20
)

// gemm is one choice for a matmul or a convolution.
type gemm struct {
	op           ir.EpilogueOp
	contractions []igemm.Contraction
	tile
	splits int
	units  int // the GPU's compute units
}

func gemmSolver(t Target) backend.Solver {
	return backend.SolverOf("hip.gemm", 1, func(op ir.EpilogueOp) ([]backend.Choice, error) {
		contractions, err := igemm.Contractions(op, vectorWidth)
		switch {
		case err != nil:
			return nil, err
		case contractions == nil:
			return nil, backend.ErrOtherOp
		case op.Epilogue().Program.Uses(expr.Index):
			return nil, errors.New("its epilogue has no coordinates")
		}
		var choices []backend.Choice
		for _, g := range gemmsFor(op, contractions, t.ComputeUnits()) {
			choice := backend.Choice{Config: fmt.Sprintf("%dx%d", g.m, g.n), Seconds: g.seconds(), Build: func() (backend.Kernel, error) { return g.build(t) }}
			if g.gemv {
				choice.Config = "gemv"
			}
			if g.splits > 1 {
				choice.Config, choice.Workspace = choice.Config+"-split", g.splits*g.partialBytes()
			}
			choices = append(choices, choice)
		}
		if choices == nil {
			return nil, fmt.Errorf("it would take over %d blocks", maxGrid)
		}
		return choices, nil
	})
}

// gemmsFor lists the tiles that would not waste much, each whole and with its best split-K.
func gemmsFor(op ir.EpilogueOp, contractions []igemm.Contraction, units int) (all []gemm) {
	first, fitting := &contractions[0], tiles // no other contraction is larger
	if op.Accumulator() == ir.F64 {
		fitting = tiles[1:2] // the others' stages would not fit
	}
	work := func(t tile) float64 { return float64(t.count(first)) * float64(t.m*t.n) / t.efficiency }
	least := math.Inf(1)
	for _, t := range fitting {
		least = min(least, work(t))
	}
	if t, ok := gemvTile(op, contractions); ok {
		fitting = append(slices.Clip(fitting), t)
	}
	for _, t := range fitting {
		if work(t) > 1.5*least && !t.gemv || t.count(first) > maxGrid {
			continue
		}
		g := gemm{op, contractions, t, 1, units}
		all = append(all, g)
		if g.splits = g.bestSplits(); g.splits > 1 {
			all = append(all, g)
		}
	}
	return all
}

// bestSplits returns the fastest number of splits above 1, or 1 if none is possible or likely to pay.
func (g gemm) bestSplits() int {
	const fullWaves = 4 // past so many, the last one matters little
	c := &g.contractions[0]
	blocks, sizeK, fewest := g.count(c), c.Size(igemm.K), 2
	most := min(fullWaves*g.resident*g.units/blocks, sizeK/max(minSplitSize, g.k))
	if sizeK > longSum {
		fewest = ceilDiv(sizeK, maxSplitSize)
		most = max(most, fewest)
	}
	most = min(most, min(ir.Traffic(g.op)+splitBytes, math.MaxInt32)/g.partialBytes(), maxGrid/blocks)
	best, least := 1, math.Inf(1)
	for g.splits = max(min(fewest, most), 2); g.splits <= most; g.splits++ {
		if seconds := g.kernelSeconds(); seconds < least {
			best, least = g.splits, seconds
		}
	}
	return best
}

// paddedN is the length of a row of partial results, which are stored as vectors.
func paddedN(c *igemm.Contraction) int { return ceilDiv(c.Size(igemm.N), vectorWidth) * vectorWidth }

// partialBytes is the size of one split's results.
func (g gemm) partialBytes() int {
	c := &g.contractions[0]
	return c.Size(igemm.Batch) * c.Size(igemm.M) * paddedN(c) * g.op.Accumulator().Size()
}

func (g gemm) splitSize(c *igemm.Contraction) int {
	return ceilDiv(ceilDiv(c.Size(igemm.K), g.splits), tileK) * tileK
}

// A compute unit's FMA rate and share of the caches' bandwidth, the wait for a step's loads, and the cost of a block's
// prologue and epilogue in steps.
const (
	unitFLOPs      = 4.5e11
	unitBandwidth  = 2e10
	stepLatency    = 0.6e-6
	overheadSteps  = 2
	reductionStart = 2.5e-6
)

// kernelSeconds is the time of the busiest compute unit, which runs its blocks in waves, and of the split-K reduction.
func (g gemm) kernelSeconds() (seconds float64) {
	fmas := 2 * float64(g.m*g.n*g.k) / (unitFLOPs * g.efficiency)
	// The more blocks share a unit, the more of one's wait the others fill.
	step := func(blocks int) float64 { return math.Hypot(float64(blocks)*fmas, stepLatency) }
	for i := range g.contractions {
		c := &g.contractions[i]
		blocks := ceilDiv(g.count(c)*g.splits, g.units)
		perStep := float64(blocks/g.resident) * step(g.resident)
		if rest := blocks % g.resident; rest > 0 {
			perStep += step(rest)
		}
		if seconds += perStep * float64(ceilDiv(g.splitSize(c), g.k)+overheadSteps); g.splits > 1 {
			seconds += reductionStart + float64(g.splits*g.partialBytes())/(unitBandwidth*float64(g.units))
		}
	}
	return seconds
}

// seconds adds a term that all choices share, so that AMD's libraries come first on a GPU of any size.
func (g gemm) seconds() float64 {
	seconds := g.kernelSeconds()
	if g.splits == 1 && g.contractions[0].Size(igemm.K) > longSum {
		seconds *= 4 // for accuracy's sake
	}
	return seconds + streaming*Seconds(g.op)
}

func (g gemm) build(t Target) (backend.Kernel, error) {
	var sources []*source
	for i := range g.contractions {
		if sources = append(sources, g.mainKernel(&g.contractions[i])); g.splits > 1 {
			sources = append(sources, g.splitReduction(&g.contractions[i]))
		}
	}
	return build(t, sources...)
}

func (g gemm) mainKernel(c *igemm.Contraction) *source {
	s := g.newIndexer(newBlockSource(ir.ComputeType(g.op), g.count(c)*g.splits, gemmProgram), c)
	s.constant("SPLIT_SIZE", s.int32(g.splitSize(c)))
	s.macro("WORK_TILE(block)", func() {
		// Blocks that run together share the tiles of the longer dimension.
		tilesM, tilesN := ceilDiv(c.Size(igemm.M), g.m), ceilDiv(c.Size(igemm.N), g.n)
		at := s.decode("work", "block", s.divisors([]int{min(tilesM, tilesN), max(tilesM, tilesN), g.splits, 0}))
		s.line("const bool fewerM = %s;", s.int32(map[bool]int{true: 1}[tilesM < tilesN]))
		s.line("const int tileM = fewerM ? %[1]s : %[2]s, tileN = fewerM ? %[2]s : %[1]s, split = %[3]s, batch = %[4]s;", at[0], at[1], at[2], at[3])
	})
	width := vectorWidth
	if g.gemv {
		s.program, width = gemvProgram, 1
		s.defineGEMV(g.tile)
	} else {
		s.defineTile(g.tile)
	}
	if g.splits == 1 {
		s.defineStore(g.op, min(width, storeWidth(c)))
		return s.source
	}
	s.constant("OUT_WIDTH", width)
	s.definePartials(width)
	s.line("#define OUT_COLUMN_TERMS(terms, n)")
	s.line("#define STORE(m, n, columns, sums) { Partial own; UNROLL for (int j = 0; j < OUT_WIDTH; j++) own.e[j] = sums[j]; PARTIAL(split, batch, m, n) = own; }")
	return s.source
}

func storeWidth(c *igemm.Contraction) int {
	if c.Out.Vector[igemm.N] {
		return vectorWidth
	}
	return 1
}

func (s *indexer) defineTile(t tile) {
	s.constant("TILE_M", t.m)
	s.constant("TILE_N", t.n)
	s.constant("TILE_K", t.k)
	s.constant("THREAD_M", t.perThread)
	s.constant("THREAD_N", t.perThread)
	s.defineLoader("A", &s.A, igemm.M, t.m)
	s.defineLoader("B", &s.B, igemm.N, t.n)
}

// definePartials defines PARTIAL, so many adjacent results of one split.
func (s *indexer) definePartials(width int) {
	s.line("typedef struct ALIGNED(%s) { Accumulator e[%d]; } Partial;", map[bool]string{false: "sizeof(Accumulator)", true: "16"}[width > 1], width)
	s.line("#define PARTIAL(split, batch, m, n) (*(Partial *)(%s + (((unsigned)(split) * %s + (batch)) * SIZE_M + (m)) * %s + (n)))",
		s.workspace("Accumulator"), s.int32(s.Size(igemm.Batch)), s.int32(paddedN(s.Contraction)))
}

// splitReduction adds the splits' results in order, and applies the epilogue.
func (g gemm) splitReduction(c *igemm.Contraction) *source {
	width := storeWidth(c)
	shape := []int{c.Size(igemm.N) / width, c.Size(igemm.M), c.Size(igemm.Batch)}
	s := g.newIndexer(newSource(ir.ComputeType(g.op), product(shape)), c)
	s.defineStore(g.op, width)
	s.definePartials(width)
	s.constant("SPLITS", s.int32(g.splits))
	at := s.decode("at", "i", s.divisors(shape))
	s.line("const int n = %s * OUT_WIDTH, m = %s, batch = %s;", at[0], at[1], at[2])
	s.line(`SET_BATCH(batch)
Partial sums = {{0}}, zero = {{0}}, parts[8];
for (int first = 0; first < SPLITS; first += 8) {
    UNROLL for (int q = 0; q < 8; q++) { parts[q] = zero; if (first + q < SPLITS) parts[q] = PARTIAL(first + q, batch, m, n); }
    UNROLL for (int q = 0; q < 8; q++) UNROLL for (int j = 0; j < OUT_WIDTH; j++) sums.e[j] += parts[q].e[j];
}
Terms columns[OUT_WIDTH];
UNROLL for (int j = 0; j < OUT_WIDTH; j++) { OUT_COLUMN_TERMS(columns[j], n + j) }
STORE(m, n, columns, sums.e)`)
	return s.source
}

// indexer writes a contraction's index arithmetic. The maps are affine, so an element's offset and
// coordinates are the sum of two Terms: its row's, which include the batch's, and its k's or its column's.
type indexer struct {
	*source
	*igemm.Contraction
	batch   []string
	extents [igemm.K + 1][]divisor
}

func (g gemm) newIndexer(from *source, c *igemm.Contraction) *indexer {
	s := &indexer{source: from, Contraction: c}
	for dim, shape := range c.Shape {
		s.extents[dim] = s.divisors(shape)
	}
	s.defineOffset(g.op)
	s.line("typedef %s Accumulator;", storage[g.op.Accumulator()])
	s.line("typedef struct { Offset offset[%d]; unsigned coordinate[%d]; } Terms;", 1+len(c.Inputs), ir.MaxSpatial)
	s.constant("SIZE_M", s.int32(c.Size(igemm.M)))
	s.constant("SIZE_N", s.int32(c.Size(igemm.N)))
	s.macro("SET_BATCH(index)", s.setBatch)
	return s
}

// setBatch declares the batch's coordinates, and the extents of K's modes, which depend on the stride phase.
func (s *indexer) setBatch() {
	s.batch = s.decode("batch", "index", s.extents[igemm.Batch])
	shape := s.Shape[igemm.K]
	sizeK := s.int32(shape[0] * product(shape[1+len(s.Phases):]))
	for j, p := range s.Phases {
		long, short := s.divisorOf(shape[1+j]), s.divisorOf(p.ShortTaps)
		s.line("const int tap%[1]d = batch%[1]d - %[2]s;\nconst unsigned carry%[1]d = tap%[1]d >= 0;", j, s.int32(p.CarryFrom))
		s.line("const bool short%[1]d = (carry%[1]d ? tap%[1]d : tap%[1]d + %[2]s) >= %[3]s;", j, s.int32(p.Stride), s.int32(p.ShortFrom))
		s.line("const int taps%[1]d = short%[1]d ? %[2]s : %[3]s;\nconst i64 magic%[1]d = short%[1]d ? %[4]s : %[5]s;", j, short.size, long.size, short.magic, long.magic)
		s.batch, sizeK = append(s.batch, fmt.Sprint("carry", j)), fmt.Sprint(sizeK, " * taps", j)
		if 1+j < len(s.extents[igemm.K]) {
			s.extents[igemm.K][1+j] = divisor{fmt.Sprint("taps", j), fmt.Sprint("magic", j)}
		}
	}
	s.line("const int sizeK = %s;", sizeK)
}

// defineTerms defines a macro that sets the Terms of one dimension's index: each operand's offset, and the first one's bounded coordinates.
func (s *indexer) defineTerms(name string, dim int, withBatch bool, operands ...igemm.Operand) {
	s.macro(name+"(terms, index)", func() {
		coordinates := s.decode("mode", "index", s.extents[dim])
		term := func(cType string, f igemm.Affine) string {
			sum := s.dot(cType, f.Coeff[dim][:], coordinates)
			if withBatch {
				sum += fmt.Sprintf(" + (%s + %s)", s.dot(cType, f.Coeff[igemm.Batch][:], s.batch), s.argument(cType, f.Constant))
			}
			return sum
		}
		for i, o := range operands {
			s.line("(terms).offset[%d] = %s;", i, term("Offset", o.At))
		}
		for i, b := range operands[0].Bounds {
			s.line("(terms).coordinate[%d] = %s;", i, term("unsigned", b.At))
		}
	})
}

// inside is the bounds predicate of the element at two Terms.
func (s *indexer) inside(o *igemm.Operand, p, q string) string {
	test := "true"
	for i, b := range o.Bounds {
		test += fmt.Sprintf(" & (%[1]s.coordinate[%[3]d] + %[2]s.coordinate[%[3]d] < %[4]s)", p, q, i, s.argument("unsigned", b.Size))
	}
	return "(" + test + ")"
}

// defineLoader arranges the threads that load an operand's tile of so many rows. Each keeps
// Terms for its rows and decodes its ks in every step, so it should have few of either.
func (s *indexer) defineLoader(name string, o *igemm.Operand, dim, rows int) {
	kMajor, widthRow, widthK := o.InnerStride[igemm.K] <= o.InnerStride[dim], 1, 1
	var threadsRow int
	switch {
	case rows*tileK == Threads:
		threadsRow = rows
	case o.Vector[igemm.K]:
		kMajor, widthK, threadsRow = true, vectorWidth, Threads*vectorWidth/tileK
	case o.Vector[dim]:
		kMajor, widthRow, threadsRow = false, vectorWidth, min(rows/vectorWidth, 32)
	default:
		threadsRow = 32
	}
	s.constant(name+"_K_MAJOR", kMajor)
	s.constant(name+"_WIDTH_ROW", widthRow)
	s.constant(name+"_WIDTH_K", widthK)
	s.constant(name+"_THREADS_ROW", threadsRow)
	s.constant(name+"_THREADS_K", Threads/threadsRow)
	s.constant(name+"_ROWS", rows/threadsRow/widthRow)
	s.constant(name+"_KS", tileK*threadsRow/Threads/widthK)
	s.defineOperand(name, o, dim, widthRow*widthK)
}

// defineOperand defines the macros that find, bound and load so many elements of an operand whose rows are along dim.
func (s *indexer) defineOperand(name string, o *igemm.Operand, dim, width int) {
	s.defineVector(name, o.Tensor, width)
	s.defineTerms(name+"_ROW_TERMS", dim, true, *o)
	s.defineTerms(name+"_K_TERMS", igemm.K, false, *o)
	s.line("#define %s_INSIDE(p, q) %s", name, s.inside(o, "p", "q"))
}

// defineStore defines STORE, which passes so many adjacent sums through the epilogue.
func (s *indexer) defineStore(op ir.EpilogueOp, width int) {
	operands := slices.Insert(slices.Clone(s.Inputs), 0, s.Out)
	s.constant("OUT_WIDTH", width)
	s.defineVector("OUT", s.Out.Tensor, width)
	s.defineTerms("OUT_ROW_TERMS", igemm.M, true, operands...)
	s.defineTerms("OUT_COLUMN_TERMS", igemm.N, false, operands...)
	s.macro("STORE(m, n, columns, sums)", func() {
		s.line("Terms own;\n{ OUT_ROW_TERMS(own, m) }\nif %s {", s.inside(&s.Out, "own", "columns[0]"))
		s.line("OUT_VECTOR out = {{0}};\nUNROLL for (int j = 0; j < OUT_WIDTH; j++) {")
		values := []string{"(real)sums[j]"}
		for i, in := range s.Inputs {
			element := fmt.Sprintf("%s[own.offset[%d] + columns[j].offset[%[2]d]]", s.pointer(in.Tensor), 1+i)
			values = append(values, "(real)"+converted(in.Type, 0, element))
		}
		s.line("OUT_SET(out, j, %s);\n}", s.epilogue(op.Epilogue(), values...))
		s.line("OUT_AT(own.offset[0] + columns[0].offset[0]) = out;\n}")
	})
}
