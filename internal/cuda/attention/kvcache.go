package attention

import (
	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// cacheLayout is one of those of ir.KVCache.
type cacheLayout uint8

const (
	padded cacheLayout = iota
	paged
	ragged
	openRagged
)

// cacheConfig is how a kernel finds the rows of K and V.
type cacheConfig struct {
	Layout cacheLayout
	// OwnValueList says that V has a page table or starts of its own.
	OwnValueList bool
	// PageRows, if a kernel uses it, divides the page size and the first key of every tile.
	PageRows int
	Scales   [2]bool
}

func cacheConfigOf(a *ir.AttentionInputs) cacheConfig {
	c := cacheConfig{OwnValueList: a.ValuePages.Present() || a.ValueStarts.Present(), Scales: [2]bool{a.KeyScales.Present(), a.ValueScales.Present()}}
	switch {
	case a.KeyPages.Present():
		c.Layout = paged
	case a.IsOpen():
		c.Layout = openRagged
	case a.KeyStarts.Present():
		c.Layout = ragged
	}
	return c
}

// commonPowerOfTwo is the greatest power of two that divides both.
func commonPowerOfTwo(a, b int) int { return (a | b) & -(a | b) }

// cacheParams has an entry for K and one for V.
type cacheParams struct {
	Lists, Scales [2]view // a list is a page table or starts
	// Capacity is the number of pages, or the rows of a ragged cache.
	Capacity [2]int32
	PageSize kernel.Divisor
}

// bindCache comes after p.Operands are set. In an open cache, a start takes the place of a page.
func (p *params) bindCache(a *ir.AttentionInputs, f *backend.Frame) {
	for i, c := range a.Cache() {
		p.Cache.Lists[i], p.Cache.Capacity[i] = viewOf(&c.Pages, f), int32(c.Dims[0])
		if c.Starts.Present() {
			p.Cache.Lists[i], p.Cache.Capacity[i] = viewOf(&c.Starts, f), int32(c.Dims[2])
		}
		if p.Cache.Scales[i] = viewOf(&c.Scales, f); a.IsOpen() {
			p.Operands[2+i].Strides[0], p.Operands[2+i].Strides[2] = int64(c.Type.Size()), int64(c.RowStep*c.Type.Size())
		}
	}
}

// visibleKeys is the most keys of a sequence that its queries see.
func visibleKeys(a *ir.AttentionInputs) int {
	s := a.Sizes()
	if a.Window > 0 {
		return min(s.Keys, a.Window+s.Queries)
	}
	return s.Keys
}

// cacheSeconds is the time to read every sequence's keys and values once, at a fraction of the bandwidth.
func cacheSeconds(a *ir.AttentionInputs, limits *gpu.Limits, efficiency float64) float64 {
	s := a.Sizes()
	return float64(s.Batch*s.KVHeads) * float64(visibleKeys(a)) * float64(s.HeadDim*a.K.Type.Size()+s.ValueHeadDim*a.V.Type.Size()) / (efficiency * limits.Bandwidth)
}

// cacheRow is where a key or a value lies. Nothing may be read there unless inRange holds.
type cacheRow struct{ page, row, inRange ptx.Value }

// lookUp loads the page or the start that locate needs for a key of operand i, 0 for K and 1 for V.
// It reads no page table past the sequence's length.
func (t *workTile) lookUp(i int, key ptx.Value) ptx.Value {
	switch list := &t.p.Cache.Lists[i]; t.Cache.Layout {
	case paged:
		return ptx.Global(list.at(t.batch, t.p.Cache.PageSize.Div(key))).ReadOnly().LoadOr(ptx.S32, 1, key.Lt(t.columnLimit), -1)[0]
	case ragged:
		return ptx.Global(list.at(t.batch)).ReadOnly().Load(ptx.S32)
	case openRagged:
		return ptx.Global(list.at(t.batch)).ReadOnly().Load(ptx.S64)
	default:
		return t.batch
	}
}

// locate finds a key, given its lookUp. The caller compares the key with the sequence's length.
func (t *workTile) locate(i int, key, entry ptx.Value) cacheRow {
	switch t.Cache.Layout {
	case paged:
		_, row := t.p.Cache.PageSize.DivMod(key)
		return cacheRow{entry, row, entry.Within(t.b.Param(&t.p.Cache.Capacity[i]))}
	case ragged:
		return cacheRow{t.b.Int(0), entry.Add(key), entry.Ge(0).And(entry.Le(t.b.Param(&t.p.Cache.Capacity[i]).Sub(t.columnLimit)))}
	default:
		return cacheRow{entry, key, t.b.True()}
	}
}

// find is lookUp and locate.
func (t *workTile) find(i int, key ptx.Value) cacheRow { return t.locate(i, key, t.lookUp(i, key)) }
