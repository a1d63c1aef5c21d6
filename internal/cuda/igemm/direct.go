package igemm

import (
	"errors"
	"math"
	"slices"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// The direct kernels, skinnyKernel and narrowKernel, stage nothing in shared memory. A thread or a warp owns a tile,
// and loads its operands from global memory into registers; L1 serves what neighbours share.
// Tiles are numbered along N, then M, then the batch. The grid's second axis is split-K.
type directParams struct {
	A, B             gpu.Pointer
	TilesM, TilesN   kernel.Divisor
	Tiles, KPerSplit int32
	Epilogue         epilogueParams
	Index            indexParams
}

// directTile is a tile as a kernel sees it. Its m and n count tiles.
type directTile struct {
	workTile
	start, end ptx.Value // along K
	// exists is false past the last tile, where the kernel repeats that one and stores nothing.
	exists ptx.Value
}

// locate decodes a tile's number, and sets the indexer to its batch.
func (p *directParams) locate(x *indexer, number ptx.Value) (t directTile) {
	b := x.b
	rest, n := p.TilesN.DivMod(number.Min(b.Param(&p.Tiles).Sub(1)))
	t.batch, t.m = p.TilesM.DivMod(rest)
	x.setBatch(t.batch)
	t.n, t.split, t.exists = n, b.Block(1), number.Lt(b.Param(&p.Tiles))
	t.start = t.split.Mul(b.Param(&p.KPerSplit))
	t.end = x.sizeK.Sub(t.start).Min(b.Param(&p.KPerSplit)).Add(t.start)
	return t
}

// directLoader loads a thread's part of an operand: some lines, which are indices of M or N, at adjacent indices of K.
// Past the end of M or N it loads the last line again, which needs no predicate: those results are dropped.
type directLoader struct {
	operandLoad
	x     *indexer
	base  ptx.Value
	fixed []dimTerms // for each vector along M or N
}

// along is a vector's extent along M or N, and along K.
func (l operandLoad) along() (lines, ks int) {
	if l.KMajor {
		return 1, l.Vector
	}
	return l.Vector, 1
}

// newDirectLoader takes the first line of each vector.
func newDirectLoader(x *indexer, l operandLoad, base ptx.Value, dim gemmDim, firstLines []ptx.Value) directLoader {
	loader := directLoader{operandLoad: l, x: x, base: base}
	lines, _ := l.along()
	for _, line := range firstLines {
		loader.fixed = append(loader.fixed, x.mapsAt(l.Access, dim, x.decode(dim, line.Min(x.b.Param(&x.p.Size[dim]).Sub(lines))), true))
	}
	return loader
}

// termsAt is what an index of K adds to the operand's maps.
func (l directLoader) termsAt(k ptx.Value) dimTerms {
	return l.x.mapsAt(l.Access, dimK, l.x.decode(dimK, k), false)
}

// load issues the loads for count indices of K from first on, with zeros from end on. termsAt is the loader's, or as good.
func (l directLoader) load(first, end ptx.Value, count int, termsAt func(k ptx.Value) dimTerms) directOperand {
	o := directOperand{operandLoad: l.operandLoad, vectorsPerK: len(l.fixed)}
	_, ks := l.along()
	for step := 0; step < count; step += ks {
		k := first.Add(step)
		moving, wanted := termsAt(k), k.Lt(end)
		column := pointerAt(l.base, moving[0], l.Type)
		for _, own := range l.fixed {
			inBounds := wanted
			if l.Access.Bounds > 0 {
				inBounds = inBounds.And(l.x.inBounds(l.Access, own, moving))
			}
			o.vectors = append(o.vectors, kernel.LoadWords(elementAt(column, own[0], l.Type).ReadOnly(), l.Vector*l.Type.Size(), inBounds))
		}
	}
	return o
}

// directOperand is what a directLoader loaded.
type directOperand struct {
	operandLoad
	vectorsPerK int
	vectors     [][]ptx.Value
}

// find returns the words of the vector that holds an element, and its place among the vector's elements.
func (o directOperand) find(line, k int) (words []ptx.Value, within int) {
	lines, ks := o.along()
	return o.vectors[k/ks*o.vectorsPerK+line/lines], k%ks + line%lines
}

// storeRuns stores a thread's accumulators: for each of its rows, a run of adjacent ones from each of some columns on.
func (w epilogueWriter) storeRuns(work workTile, rows, columns []ptx.Value, run func(row, column int) []ptx.Value) {
	b := w.x.b
	if w.SplitK {
		accType := run(0, 0)[0].Type()
		for i, row := range rows {
			first, inBounds := w.partialRow(work, row, accType)
			for j, column := range columns {
				at, left := ptx.Global(first.Add(column.MulWide(accType.Size()))), b.Param(&w.x.p.Size[dimN]).Sub(column)
				for n, sum := range run(i, j) {
					b.When(inBounds.And(left.Gt(n)), func() { at.Plus(n * accType.Size()).Store(sum) })
				}
			}
		}
		return
	}
	// The loads of an epilogue's inputs for more rows at once would not fit in registers.
	atOnce := min(len(rows), max(vecWidth/kernel.CeilPowerOfTwo(len(w.Inputs)), 1))
	for first := 0; first < len(rows); first += atOnce {
		var rowTerms []dimTerms
		for _, row := range rows[first:][:atOnce] {
			rowTerms = append(rowTerms, w.rowTerms(row))
		}
		for j, column := range columns {
			var block [][]ptx.Value
			for i := range rowTerms {
				block = append(block, run(first+i, j))
			}
			w.storeVectors(rowTerms, column, block)
		}
	}
}

// directGEMM is a GEMM with what the direct kernels and their cost models need of its layout.
type directGEMM struct {
	*gemm
	problemCosts
	table    *indexTable
	loadA    operandLoad // with KMajor and Vector unset
	loadB    operandLoad
	epilogue epilogue
	// strides holds the bytes between adjacent indices of each dimension: in a, b and the result.
	strides [3][numDims]float64
}

func (s solvers) newDirectGEMM(g *gemm, mathMode backend.MathMode) (*directGEMM, error) {
	switch {
	case g.size(dimK) == 0:
		return nil, errEmpty
	case g.size(dimK) > maxIndex/2 || !g.needsIndex64() && (!g.offsetsFit(g.a) || !g.offsetsFit(g.b)):
		return nil, errors.New("the GEMM's K or its padded operands pass 32 bits")
	}
	g = g.withCoalescedStores()
	p := &directGEMM{gemm: g, problemCosts: s.costsOf(g, mathMode), table: newIndexTable(g)}
	for i, o := range g.operands()[:len(p.strides)] {
		for dim := range numDims {
			p.strides[i][dim] = float64(g.innerStride(*o, dim)) * float64(o.tensor.Type.Size())
		}
	}
	p.loadA, p.loadB = operandLoad{Access: p.table.addAccess(g.a), Type: g.a.tensor.Type}, operandLoad{Access: p.table.addAccess(g.b), Type: g.b.tensor.Type}
	p.epilogue = newEpilogue(g, p.table)
	return p, nil
}

// widestVector is the most elements of o, up to 8 and to 16 bytes, that one load takes along a dimension.
func (g *gemm) widestVector(o operand, dim gemmDim) int {
	if g.innerStride(o, dim) != 1 {
		return 1
	}
	n := min(ir.VectorBytes/o.tensor.Type.Size(), 8)
	for n > 1 && !g.contiguous(o, dim, n) {
		n /= 2
	}
	return n
}

// directGrid is how a direct kernel covers a GEMM.
type directGrid struct{ tilesM, tilesN, tiles, blocks int }

func (p *directGEMM) grid(tile tileShape, tilesPerBlock int) directGrid {
	d := directGrid{tilesM: kernel.CeilDiv(p.size(dimM), tile.M), tilesN: kernel.CeilDiv(p.size(dimN), tile.N)}
	d.tiles = d.tilesM * d.tilesN * p.size(dimBatch)
	d.blocks = kernel.CeilDiv(d.tiles, tilesPerBlock)
	return d
}

// splits lists the ways to split K, in steps of stepK: not at all, and enough to fill so many slots with blocks.
// Each is a tiling with one tile for each GEMM.
func (p *directGEMM) splits(d directGrid, stepK, slots int) []tiling {
	if d.tiles > maxIndex {
		return nil
	}
	whole := tileShape{p.size(dimM), kernel.CeilDiv(p.size(dimN), vecWidth) * vecWidth, stepK}
	all := append(make([]tiling, 0, 2), newTiling(p.gemm, whole, 1))
	if splits := min(slots/d.blocks, all[0].kTilesPerSplit); splits > 1 {
		all = append(all, newTiling(p.gemm, whole, splits))
	}
	return all
}

func (p *directGEMM) epilogueFor(t tiling) epilogue {
	if t.splitK {
		return epilogue{SplitK: true}
	}
	return p.epilogue
}

func (p *directGEMM) program(k gpu.Generator[directParams], d directGrid, t tiling) func() (gpu.Step, error) {
	return func() (gpu.Step, error) {
		bind := p.binder()
		return &gpu.Program[directParams]{
			Kernel: k, Grid: gpu.Grid{d.blocks, t.splits},
			Params: directParams{
				TilesM: kernel.NewDivisor(d.tilesM), TilesN: kernel.NewDivisor(d.tilesN), Tiles: int32(d.tiles), KPerSplit: int32(t.kTilesPerSplit * t.K),
				Epilogue: t.epilogueParams(), Index: p.table.params,
			},
			Bind: func(to *directParams, f *backend.Frame) error {
				to.A, to.B = gpu.PointerOf(addressOf(f, p.a.tensor)), gpu.PointerOf(addressOf(f, p.b.tensor))
				bind(&to.Epilogue, f)
				return nil
			},
		}, nil
	}
}

// The constants that the direct kernels' cost models share. They are fitted with those of cost.go.
const (
	directInstructionCycles = 0.14 // of an SM with 128 lanes, for each of a warp's instructions
	skinnyLineCycles        = 0.53 // of L1, for each line that a load touches,
	skinnyStoreCycles       = 1.52 // or a store
	narrowLineCycles        = 0.21
	narrowStoreCycles       = 0.81
	narrowInstructionCycles = 0.14
	narrowLatency           = 330.0
	narrowAloneFactor       = 6.4 // on a warp's cycles, if no other hides its stalls
	narrowBlockCycles       = 110.0
	directL2Factor          = 0.43  // on cacheLineCycles
	directMissLatency       = 440.0 // of a load
	directHitLatency        = 240.0
	directBlockCycles       = 340.0 // before a block's first load and after its last store
	directExposedFactor     = 1.26  // on an SM's work, for the time that it adds to the waits
	// directLeastSeconds makes tiny problems share the first few configurations, since each is a kernel to compile.
	directLeastSeconds = 1.5e-6
	// l1Bytes is the largest operand that stays in L1.
	l1Bytes = 64 << 10
)

// directSeconds takes the cycles for which the busiest SM works, and those for which its blocks wait for their loads.
func (s solvers) directSeconds(p *directGEMM, busy, waiting float64) float64 {
	return max(s.seconds(p.problemCosts, overlapped(busy, waiting))+directExposedFactor*busy*s.cycle(), directLeastSeconds)
}

// l2Cycles is L2's time to serve the operands, where so many blocks read each part of A and of B.
// Of a filter's taps, L1 is sure to serve only the neighbours in a row.
func (s solvers) l2Cycles(p *directGEMM, readers [2]float64) float64 {
	const tapsInRow = 3
	served := 0.0
	for i, o := range [...]operand{p.a, p.b} {
		if bytes := float64(o.tensor.Bytes()); bytes > l1Bytes {
			unfolded := float64(p.size(dimBatch)*p.size(dimM+gemmDim(i))) * float64(p.size(dimK)*o.tensor.Type.Size()) * p.meanKFraction
			served += max(min(bytes, unfolded), unfolded/tapsInRow) * readers[i]
		}
	}
	return served / swizzleBytes * directL2Factor * cacheLineCycles / float64(s.SMs)
}

// laneRun is some lanes' accesses, a number of bytes apart.
type laneRun struct{ lanes, stride float64 }

// cacheLines estimates the lines that a warp's access touches, where its lanes are the product of some runs.
func cacheLines(runs ...laneRun) float64 {
	slices.SortFunc(runs, func(a, b laneRun) int { return int(math.Copysign(1, a.stride-b.stride)) })
	lines, span := 1.0, 0.0
	for _, r := range runs {
		if r.stride <= span+swizzleBytes {
			span += (r.lanes - 1) * r.stride
		} else {
			lines *= r.lanes
		}
	}
	return min(lines*(1+span/swizzleBytes), kernel.WarpSize)
}
