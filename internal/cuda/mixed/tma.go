package mixed

import (
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ptx"
)

const (
	// Prepared weights are mapped as words, of which a box has at most maxBox along an axis.
	wordBytes, maxBox = 4, 256
	// boxAlignment is that of a box in shared memory.
	boxAlignment = 128
)

type tmaParams struct {
	A, Values gpu.TensorMap
	Tables    [tableCount]gpu.TensorMap
	// StageBytes is the size of a k-tile's boxes.
	StageBytes int32
}

// fitsBoxes reports whether a k-tile of each table is one box.
func (k *gemmKernel) fitsBoxes() bool {
	for _, t := range k.B.Tables {
		if t.entries(k.tileK())*t.entryBytes() > maxBox*wordBytes {
			return false
		}
	}
	return true
}

// activationBox is the K of a box of activations, and its swizzle. The panels of a single row are one after another, unswizzled.
func (k *gemmKernel) activationBox() (length, swizzle int) {
	if k.Rows == 1 {
		return min(k.tileK(), maxBox), 0
	}
	return panelRowBytes / k.A.Type.Size(), panelRowBytes
}

func (h *block) loadActivationBoxes(k, stage ptx.Value, full ptx.MBarrier) {
	length, _ := h.activationBox()
	for at := 0; at < h.tileK(); at += length {
		box := ptx.Box{Map: h.b.ParamAddress(&h.p.Maps.A), Coords: []ptx.Value{k.Add(at), h.firstRow}}
		box.Load(ptx.Shared(stage).Plus(at*h.A.Type.Size()*h.Rows), full, 0)
	}
}

func (h *block) loadWeightBoxes(k, stage ptx.Value, full ptx.MBarrier) {
	b, maps := h.b, &h.p.Maps
	strip := h.matrix.MulAdd(b.Param(&h.p.B.Prepared.Strips), h.firstStrip)
	values := ptx.Box{Map: b.ParamAddress(&maps.Values), Coords: []ptx.Value{b.Int(0), k.Div(h.B.chunkK()), strip}}
	values.Load(ptx.Shared(stage).Plus(h.layout.values), full, 0)
	for i, t := range h.B.Tables {
		if t.Span > 0 {
			entries := ptx.Box{Map: b.ParamAddress(&maps.Tables[i]), Coords: []ptx.Value{k.Div(t.Span).Mul(t.entryBytes() / wordBytes), strip}}
			entries.Load(ptx.Shared(stage).Plus(h.layout.tables[i]), full, 0)
		}
	}
}

// newPipeline makes the stages' barriers, which all the warps release.
func (h *block) newPipeline() ptx.Pipeline {
	b := h.b
	pipeline := b.NewPipeline(ptx.PipelineParams{Stages: h.Stages, Producers: 1, Consumers: h.warps()})
	b.If(b.Thread().Eq(kernel.WarpSize), func() { b.PrefetchTensorMap(b.ParamAddress(&h.p.Maps.A)) })
	b.Sync() // the barriers are initialised
	return pipeline
}

// inOneThread runs body in a thread of the warps for which the condition holds.
func (h *block) inOneThread(condition ptx.Value, body func()) {
	h.b.If(condition, func() { h.b.If(h.b.Elect(), body) })
}

// tmaLoader loads the activations for wgmma, which could read what cp.async wrote only after a fence that
// waits for the thread's other accesses. The mainloop's barrier does the work of the pipeline's empty ones.
func (h *block) tmaLoader() loader {
	pipeline := h.newPipeline()
	producer := pipeline.Producer()
	h.arrivals = pipeline.Consumer()
	return func(k, stage ptx.Value) []func() {
		h.inOneThread(h.warp.Eq(0).And(k.Lt(h.endK)), func() { h.loadActivationBoxes(k, stage, producer.ExpectTx(h.layout.values)) })
		producer.Advance()
		return nil
	}
}

// tmaPipeline has TMA load both operands. The mainloop has no barrier, so its warps drift apart and fill each other's stalls.
type tmaPipeline struct {
	*block
	ptx.Pipeline
}

// hasProducer reports whether a further warp fills the stages. wgmma has no registers to spare for one.
func (k *gemmKernel) hasProducer() bool { return k.TMA && k.Method != wgmma }

func (k *gemmKernel) allWarps() int {
	if k.hasProducer() {
		return k.warps() + 1
	}
	return k.warps()
}

func (t tmaPipeline) stage(index ptx.Value) ptx.Value { return index.MulAdd(t.layout.bytes, t.shared) }

// start has one warp fill every stage, and all wait for the kernel before this one.
// Only packKernel writes the weights, so their loads need not wait for that.
func (t tmaPipeline) start(warp int) {
	b := t.b
	eachTile := func(load func(k, stage ptx.Value, full ptx.MBarrier)) {
		t.inOneThread(t.warp.Eq(warp), func() {
			b.For(t.firstK, t.firstK.Add(t.Stages*t.tileK()).Min(t.endK), t.tileK(), func(k ptx.Value) {
				index := k.Sub(t.firstK).Div(t.tileK())
				load(k, t.stage(index), t.FullAt(index))
			})
		})
	}
	b.LoadsEarly = true
	eachTile(func(k, stage ptx.Value, full ptx.MBarrier) {
		full.ArriveExpectTx(b.Param(&t.p.Maps.StageBytes))
		t.loadWeightBoxes(k, stage, full)
	})
	t.waitForInputs()
	eachTile(t.loadActivationBoxes)
}

// refill has a warp load the k-tile at k, once all have released the producer's stage.
func (t tmaPipeline) refill(producer ptx.Producer, k ptx.Value) {
	producer.Acquire() // in all lanes, or ptxas takes the whole loop to be divergent
	t.b.If(t.b.Elect(), func() {
		full := producer.ExpectTx(t.b.Param(&t.p.Maps.StageBytes))
		t.loadWeightBoxes(k, t.stage(producer.Index), full)
		t.loadActivationBoxes(k, t.stage(producer.Index), full)
	})
}

// tmaMainloop returns the warp's sums.
func (h *block) tmaMainloop() []ptx.Accumulator {
	t := tmaPipeline{h, h.newPipeline()}
	if !h.hasProducer() {
		t.start(0)
		h.loadColumnEntries()
		m := h.newMultiplier()
		t.consumeAndRefill(m)
		return m.sums()
	}
	t.start(h.warps())
	h.b.If(h.warp.Eq(h.warps()), t.produce)
	h.loadColumnEntries()
	m := h.newMMAMultiplier()
	if h.SpareStrips > 0 {
		h.b.IfElse(h.warpStrip.Eq(0), func() { t.consume(m) }, func() { t.consume(mmaMultiplier{h, m.acc[:h.WarpStrips-h.SpareStrips]}) })
	} else {
		t.consume(m)
	}
	return m.sums()
}

// produce refills the stages, and ends the warp.
func (t tmaPipeline) produce() {
	ahead, producer := t.Stages*t.tileK(), t.Producer()
	for range t.Stages {
		producer.Advance()
	}
	t.b.For(t.firstK.Add(ahead), t.endK, t.tileK(), func(k ptx.Value) {
		t.refill(producer, k)
		t.trigger(k.Sub(ahead - t.tileK()))
		producer.Advance()
	})
	t.b.Emit("ret")
}

func (t tmaPipeline) consume(m mmaMultiplier) {
	b, consumer := t.b, t.Consumer()
	b.For(t.firstK, t.endK, t.tileK(), func(k ptx.Value) {
		stage := t.stage(consumer.Index)
		consumer.Wait()
		t.trigger(k)
		m.multiplyOperands(m.read(stage))
		b.FenceProxyAsync() // TMA must not overwrite the stage before it has been read
		b.When(b.Elect(), t.EmptyAt(consumer.Index).Arrive)
		consumer.Advance()
	})
}

// consumeAndRefill is for wgmma. The warps take turns to refill a stage, a k-tile after they have released it, by when the others seldom still read it.
func (t tmaPipeline) consumeAndRefill(m multiplier) {
	b, tileK, distance := t.b, t.tileK(), t.ahead()
	consumer, producer := t.Consumer(), t.Producer()
	producer.Index.Set(distance)
	before := b.Var(ptx.S32, 0)
	b.For(t.firstK, t.endK, tileK, func(k ptx.Value) {
		tile, stage := k.Sub(t.firstK).Div(tileK), t.stage(consumer.Index)
		consumer.Wait()
		t.trigger(k)
		m.multiply(stage, stage)
		b.When(b.Elect().And(tile.Gt(0)), t.EmptyAt(before).Arrive) // multiply has waited for its wgmmas
		before.Set(consumer.Index)
		consumer.Advance()
		next := k.Add(distance * tileK)
		b.If(tile.Rem(t.warps()).Eq(t.warp).And(tile.Ge(t.Stages-distance)).And(next.Lt(t.endK)), func() { t.refill(producer, next) })
		producer.Advance()
	})
}
