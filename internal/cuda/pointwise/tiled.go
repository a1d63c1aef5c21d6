package pointwise

import (
	"errors"
	"fmt"
	"slices"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// Below minTileSize the caches gather the output's axis well enough. They do not an input's, such as a filter's taps,
// which then takes a narrow tile.
const minTileSize, minNarrowTileSize = 12, 3

// maxStaged is the most inputs that pass through shared memory; others are gathered.
const maxStaged = 2

func proposeTiled(t gpu.Target, op *ir.Map) ([]backend.Choice, error) {
	m := newMapProblem(op)
	k, inAxis, size := tiledKernel{Formula: m.formula}, -1, 1
	for i, in := range m.In {
		if axis := m.transposedAxis(i); axis >= 0 && (inAxis < 0 || axis == inAxis) && len(k.Staged) < maxStaged {
			k.Staged, inAxis, size = append(k.Staged, i), axis, max(size, in.Type.Size())
		}
	}
	if inAxis < 0 {
		return nil, errors.New("no input is transposed")
	}
	counts := [2]int{m.space.Count(0), m.space.Count(inAxis)}
	if counts[0] < minTileSize || counts[1] < minNarrowTileSize {
		return nil, fmt.Errorf("a transposition of %d×%d is too narrow for tiles", counts[0], counts[1])
	}
	efficiency, small := 0.9, size == 8 || m.formula.MaxElements(16) < 16
	switch narrow := slices.Index(counts[:], min(counts[0], counts[1])); {
	case counts[1] < minTileSize:
		if k.TileSize = [2]int{threads, kernel.CeilPowerOfTwo(counts[1])}; small || counts[0] <= threads/2 {
			k.TileSize[0] = 64
		}
		efficiency = min(0.3*float64(size), efficiency) // it loads single elements
	case small:
		k.TileSize = [2]int{32, 32}
	case counts[narrow] <= 32:
		k.TileSize[narrow], k.TileSize[1-narrow] = 32, 128
	default:
		k.TileSize = [2]int{64, 64}
	}
	limit := k.TileSize[0] * k.TileSize[1] / threads
	k.OutAxis = m.space.WidestIndexer(0, limit, 0)
	k.InAxis = m.space.WidestIndexer(m.formula.FirstInput+k.Staged[0], limit, inAxis)
	rest := m.space.Select(func(axis int) bool { return axis != 0 && axis != inAxis })
	k.Rest = m.space.Indexer(1, rest...)

	var params mapParams
	blocks := m.space.Count(rest...)
	for i, count := range counts {
		tiles := kernel.CeilDiv(count, k.TileSize[i])
		params.Counts[i], params.Tiles[i] = int64(count), kernel.NewDivisor(tiles)
		blocks *= tiles
	}
	return m.choice(t, k, blocks, params, efficiency), nil
}

// tiledKernel is a map with a shared-memory transpose, for Staged inputs that are contiguous along
// another axis than the output. A block loads a tile of them along InAxis, and computes it along OutAxis.
type tiledKernel struct {
	Formula               kernel.Formula
	Staged                []int
	OutAxis, InAxis, Rest kernel.Indexer
	// TileSize is along OutAxis and InAxis.
	TileSize [2]int
}

func (tiledKernel) Name() string { return "map_tiled" }

// tileVector is one of a thread's vectors.
type tileVector struct {
	kernel.Cursor
	within [2]ptx.Value // its coordinates in the tile
	valid  ptx.Value
}

func (k tiledKernel) Generate(b *ptx.Builder, p *mapParams) {
	b.Threads = threads
	k.OutAxis.TrimParams(b)
	index := k.OutAxis.IndexType()
	var corner [2]ptx.Value
	block := b.Block(0)
	for i := range corner {
		block, corner[i] = p.Tiles[i].DivMod(block)
		corner[i] = corner[i].To(index).Mul(k.TileSize[i])
	}
	rest := k.Rest.At(&p.Table, block.To(index))
	// vectors divides the tile among the threads, in vectors along one of its axes.
	vectors := func(axis int) (list []tileVector) {
		indexers := [2]kernel.Indexer{k.OutAxis, k.InAxis}
		indexers[1-axis] = indexers[1-axis].Scalar()
		width := indexers[axis].Width
		lanes := k.TileSize[axis] / width
		for first := 0; first < k.TileSize[1-axis]; first += threads / lanes {
			v := tileVector{valid: b.True()}
			v.within[axis], v.within[1-axis] = b.Thread().Rem(lanes).Mul(width), b.Thread().Div(lanes).Add(first)
			var cursors [2]kernel.Cursor
			for i, indexer := range indexers {
				at := corner[i].Add(v.within[i].To(index))
				cursors[i], v.valid = indexer.At(&p.Table, at), v.valid.And(at.Lt(indexer.Index(b, &p.Counts[i])))
			}
			v.Cursor = cursors[axis].Plus(cursors[1-axis].Plus(rest))
			list = append(list, v)
		}
		return list
	}
	b.WaitForPriorGrids()
	tiles := make([]sharedTile, len(k.Staged))
	for i, input := range k.Staged {
		tiles[i] = k.stage(b, k.Formula.FirstInput+input, vectors(1))
	}
	b.Sync() // the tiles are written
	for _, v := range vectors(0) {
		inputs := make([][]ptx.Value, k.Formula.Inputs)
		for input := range inputs {
			if i := slices.Index(k.Staged, input); i >= 0 {
				inputs[input] = tiles[i].column(v.within, k.Formula.Compute)
			} else {
				inputs[input] = v.Load(k.Formula.FirstInput+input, v.valid).Values(k.Formula.Compute)
			}
		}
		for out, values := range k.Formula.Run(b, v.Cursor, &p.Scalars, inputs) {
			v.Store(out, v.valid, values...)
		}
	}
}

// sharedTile holds an input's tile in rows along InAxis. Each group of rows that
// one thread reads is padded by skew bytes, to avoid bank conflicts.
type sharedTile struct {
	base               ptx.Value
	typ                ir.DType
	pitch, group, skew int
}

func (t sharedTile) at(within [2]ptx.Value) ptx.Address {
	row := within[0].Mul(t.pitch).Add(within[0].Div(t.group).Mul(t.skew))
	return ptx.Shared(t.base.Add(row).Add(within[1].Mul(t.typ.Size())))
}

// column reads a vector along the output's axis.
func (t sharedTile) column(within [2]ptx.Value, compute ptx.Type) []ptx.Value {
	first := t.at(within)
	values := make([]ptx.Value, t.group)
	for j := range values {
		values[j] = kernel.Load(first.Plus(j*t.pitch), t.typ, 1, compute, t.base.Builder().True())[0]
	}
	return values
}

func (k tiledKernel) stage(b *ptx.Builder, operand int, vectors []tileVector) sharedTile {
	t := k.InAxis.Types[operand]
	tile := sharedTile{typ: t, pitch: k.TileSize[1] * t.Size(), group: k.OutAxis.Width, skew: max(4, min(k.InAxis.Width*t.Size(), ir.VectorBytes))}
	tile.base = b.AllocShared(k.TileSize[0]*tile.pitch+k.TileSize[0]/tile.group*tile.skew, ir.VectorBytes)
	fragments := make([]kernel.Fragment, len(vectors))
	for i, v := range vectors {
		fragments[i] = v.Load(operand, v.valid)
	}
	for i, v := range vectors {
		fragments[i].StoreAt(tile.at(v.within))
	}
	return tile
}
