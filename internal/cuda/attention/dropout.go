package attention

import (
	"fmt"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/philox"
	"github.com/tenslet/tenslet/internal/ptx"
)

// dropout says how many Philox blocks the draws of four adjacent keys may lie in.
type dropout uint8

const (
	noDropout dropout = iota
	oneBlock          // the number of keys is a multiple of 4
	twoBlocks
)

func dropoutOf(a *ir.AttentionInputs) dropout {
	switch {
	case !a.Drops():
		return noDropout
	case a.Sizes().Keys%4 == 0:
		return oneBlock
	}
	return twoBlocks
}

type draws struct {
	kernel.Draws
	DeviceProbability    gpu.Pointer
	Probability          float64
	Heads, Queries, Keys int32
}

func (d *draws) bind(a *ir.AttentionInputs, f *backend.Frame) error {
	d.Bind(f, &a.Draws)
	d.Probability = f.Scalar(a.Dropout)
	d.DeviceProbability = gpu.PointerOf(f.Pointer(&a.DeviceDropout))
	if !(0 <= d.Probability && d.Probability <= 1) {
		return fmt.Errorf("attention: %w: dropout is %g; it must lie in [0, 1]", ir.ErrBadData, d.Probability)
	}
	return nil
}

func (g *generator) dropProbability() ptx.Value {
	d := &g.p.Draws
	return g.b.Param(&d.Probability).Add(optionalFloat(g.b, &d.DeviceProbability, 0).To(ptx.F64)).Max(0).Min(1)
}

// keptScale is what dropout multiplies the probabilities that it keeps by.
func (g *generator) keptScale() ptx.Value {
	if g.Dropout == noDropout {
		return g.real(1)
	}
	kept := g.b.Const(ptx.F64, 1).Sub(g.dropProbability()).To(g.compute)
	return kept.Ge(1.0/(1<<philox.UniformBits)).Select(kernel.Reciprocal(kept), 0)
}

// dropper draws dropout's mask.
type dropper struct {
	stream    kernel.Stream
	threshold ptx.Value
}

func (g *generator) newDropper() (d dropper) {
	if g.Dropout == noDropout {
		return d
	}
	// When all is dropped, keptScale makes up for a threshold that does not fit.
	threshold := g.b.Op("cvt.rpi.u32.f64", ptx.U32, g.dropProbability().Mul(1<<philox.UniformBits)).Min(1<<philox.UniformBits - 1)
	return dropper{g.p.Draws.Read(g.b), threshold.Shl(32 - philox.UniformBits)}
}

// keepBits has a bit for each word of a block.
func (d dropper) keepBits(block ptx.Value) ptx.Value {
	bits := block.Builder().Const(ptx.U32, 0)
	for i, word := range d.stream.Block(block) {
		bits = word.Ge(d.threshold).Select(bits.Or(1<<i), bits)
	}
	return bits
}

// keepMask holds a bit for each of a lane's scores: a word for each of its four
// values in an MMA's tile, and in that a nibble for each of eight tiles.
type keepMask [][4]ptx.Value

// apply returns x, or 0 if score i is dropped.
func (m keepMask) apply(i int, x ptx.Value) ptx.Value {
	if m == nil {
		return x
	}
	return m[i/32][i%4].And(1<<(i/4%8*4)).Ne(0).Select(x, 0)
}

// draw gives the mask of a step. In each tile of 16×8 scores, a lane draws for
// four adjacent keys of one query, and then the lanes exchange their bits.
func (d dropper) draw(t *task) (mask keepMask) {
	if t.Dropout == noDropout {
		return nil
	}
	b, p, lane := t.b, &t.p.Draws, t.b.Lane()
	query, key, stride := t.warpRow().Add(lane.And(15)), t.column.Add(lane.Shr(4).Mul(4)), b.Const(ptx.U64, 8)
	if t.Pass == keyPass {
		query, key, stride = t.column.Add(lane.And(7)), t.warpRow().Add(lane.Shr(3).Mul(4)), b.Param(&p.Keys).MulWide(8)
	}
	row := t.sample.Mul(b.Param(&p.Heads)).Add(t.queryHead()).MulWide(b.Param(&p.Queries)).Add(query.To(ptx.U64))
	position := b.Var(ptx.U64, row.Mul(b.Param(&p.Keys).To(ptx.U64)).Add(key.To(ptx.U64)))
	for done := 0; done < t.Columns; done += 64 {
		drawn, tiles := b.Var(ptx.U32, 0), min(t.Columns-done, 64)/8
		atOnce := 2 // chains, which hide each other's latency
		if tiles%4 == 0 && t.Dropout == oneBlock {
			atOnce = 4
		}
		b.For(b.Int(0), 4*tiles, 4*atOnce, func(shift ptx.Value) {
			for i := range atOnce {
				drawn.Set(drawn.Or(d.fourKeys(t, position).Shl(shift.Add(4 * i))))
				position.Set(position.Add(stride))
			}
		})
		mask = append(mask, t.exchangeDraws(drawn))
	}
	return mask
}

func (d dropper) fourKeys(t *task, position ptx.Value) ptx.Value {
	bits := d.keepBits(position.Shr(2))
	if t.Dropout == twoBlocks {
		bits = bits.Or(d.keepBits(position.Shr(2).Add(1)).Shl(4)).Shr(position.To(ptx.U32).And(3)).And(15)
	}
	return bits
}

func (t *task) exchangeDraws(drawn ptx.Value) (words [4]ptx.Value) {
	for i := range words {
		query, key, queries := t.b.Lane().Shr(2).Add(8*halfOf(i)), t.quadLane().Mul(2).Add(columnOf(i)), 16
		if t.Pass == keyPass {
			query, key, queries = key, query, 8
		}
		words[i] = drawn.ShuffleFrom(key.Shr(2).Mul(queries).Add(query)).Shr(key.And(3))
	}
	return words
}
