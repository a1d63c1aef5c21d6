package igemm

import (
	"strconv"

	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ptx"
)

// tileShape is a thread block's output tile, M × N, and the K of one mainloop iteration (a k-tile).
type tileShape struct{ M, N, K int }

func (t tileShape) String() string {
	text := strconv.AppendInt(make([]byte, 0, 16), int64(t.M), 10)
	text = strconv.AppendInt(append(text, 'x'), int64(t.N), 10)
	return string(strconv.AppendInt(append(text, 'x'), int64(t.K), 10))
}

// tiling cuts a GEMM into work tiles: one for each output tile and split of K.
type tiling struct {
	tileShape
	tilesM, tilesN, batches int
	splits, kTilesPerSplit  int
	// splitK says that the accumulators go to the workspace, for reduceKernel. There may still be only one split.
	splitK bool
}

// newTiling makes at most so many splits, none of them empty.
func newTiling(g *gemm, tile tileShape, splits int) tiling {
	return tiling{
		tileShape: tile, tilesM: kernel.CeilDiv(g.size(dimM), tile.M), tilesN: kernel.CeilDiv(g.size(dimN), tile.N), batches: g.size(dimBatch),
		splits: 1, kTilesPerSplit: max(kernel.CeilDiv(g.size(dimK), tile.K), 1),
	}.split(splits)
}

// split divides the K of an unsplit tiling.
func (t tiling) split(splits int) tiling {
	if kTiles := t.kTilesPerSplit; splits > 1 {
		t.kTilesPerSplit = kernel.CeilDiv(kTiles, splits)
		t.splits, t.splitK = kernel.CeilDiv(kTiles, t.kTilesPerSplit), t.kTilesPerSplit < kTiles
	}
	return t
}

func (t tiling) tiles() int { return t.tilesM * t.tilesN * t.batches }

func (t tiling) workTiles() int { return t.tiles() * t.splits }

// tilings returns the unsplit tiling, and split-K ones that fill one to three waves of slots work tiles.
func tilings(g *gemm, tile tileShape, slots int) []tiling {
	return appendTilings(make([]tiling, 0, 4), g, tile, slots) // inlined, so that the list stays on the stack
}

func appendTilings(all []tiling, g *gemm, tile tileShape, slots int) []tiling {
	if g.ends != nil {
		return append(all, groupedTiling(g, tile))
	}
	const minKTiles = 4 // fewer do not pay for a second kernel
	unsplit := newTiling(g, tile, 1)
	all = append(all, unsplit)
	for waves := 1; waves <= 3; waves++ {
		if t := unsplit.split(max(min(waves*slots/unsplit.tiles(), unsplit.kTilesPerSplit/minKTiles), 1)); t.splits > all[len(all)-1].splits {
			all = append(all, t)
		}
	}
	return all
}

// schedulerParams is the tile scheduler. Its grouped rasterisation runs along N within a group of GroupN
// tiles, then along M, then over groups, batches and splits, so that concurrent blocks share operands in L2.
type schedulerParams struct {
	GroupN, TilesM, Groups, Batches kernel.Divisor
	WorkTiles, KTilesPerSplit       int32
	// Reversed, if not 0, makes persistentLoop start from the last tile: see gpu.Program.Reverse.
	Reversed int32
}

// rasterGroupN, a group's greatest width in elements, makes one wave of tiles on a large GPU about square.
const rasterGroupN = 2304

func (t tiling) scheduler() schedulerParams {
	group := t.tilesN
	for width := rasterGroupN / t.N; width > 1 && t.tilesN > width; width-- {
		if t.tilesN%width == 0 {
			group = width
			break
		}
	}
	return schedulerParams{
		kernel.NewDivisor(group), kernel.NewDivisor(t.tilesM), kernel.NewDivisor(t.tilesN / group), kernel.NewDivisor(t.batches),
		int32(t.workTiles()), int32(t.kTilesPerSplit), 0,
	}
}

// workTile is an output tile and its range of k-tiles, as a kernel sees them.
type workTile struct {
	m, n                 ptx.Value // the tile's origin
	batch, split         ptx.Value
	firstKTile, endKTile ptx.Value
	// endM is valid only if M is ragged: the end of the group's rows.
	endM ptx.Value
	// firstK and endK are valid only if K is ragged: the group's range, from whose start the k-tiles are counted.
	firstK, endK ptx.Value
}

// ownRow returns a row of the tile, or one that is out of bounds if it belongs to a later group.
func (w workTile) ownRow(x *indexer, row ptx.Value) ptx.Value {
	if !w.endM.Valid() {
		return row
	}
	return row.Lt(w.endM).Select(row, x.b.Param(&x.p.Size[dimM]))
}

// workTile decodes a linear index, and sets the indexer to that tile's batch.
func (p *schedulerParams) workTile(x *indexer, tile tileShape, index ptx.Value) workTile {
	b := x.b
	var w workTile
	rest, inGroup := p.GroupN.DivMod(index)
	rest, tileM := p.TilesM.DivMod(rest)
	rest, group := p.Groups.DivMod(rest)
	w.split, w.batch = p.Batches.DivMod(rest)
	w.m, w.n = tileM.Mul(tile.M), group.MulAdd(b.Param(&p.GroupN.N), inGroup).Mul(tile.N)
	x.setBatch(w.batch)
	w.firstKTile = w.split.Mul(b.Param(&p.KTilesPerSplit))
	w.endKTile = w.firstKTile.Add(b.Param(&p.KTilesPerSplit)).Min(x.sizeK.Add(tile.K - 1).Div(tile.K))
	return w
}

// persistentLoop waits for the prior grids, and then runs body on each of the cluster's work tiles, in a grid-stride loop.
func (p *schedulerParams) persistentLoop(x *indexer, tile tileShape, clusterSize int, body func(workTile)) {
	b := x.b
	b.WaitForPriorGrids()
	b.For(b.Block(0).Div(clusterSize), b.Param(&p.WorkTiles), b.Blocks(0).Div(clusterSize), func(index ptx.Value) {
		body(p.workTile(x, tile, b.Param(&p.Reversed).Eq(0).Select(index, b.Param(&p.WorkTiles).Sub(1).Sub(index))))
	})
}
