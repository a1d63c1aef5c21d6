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

// tmaMainloop has TMA load both operands, and returns the warp's sums. The block has no barrier, so
// its warps drift apart and fill each other's stalls. They take turns to refill the stages.
func (h *block) tmaMainloop() []ptx.Accumulator {
	b, tileK := h.b, h.tileK()
	pipeline, bytes := h.newPipeline(), b.Param(&h.p.Maps.StageBytes)
	stageAt := func(index ptx.Value) ptx.Value { return index.MulAdd(h.layout.bytes, h.shared) }
	eachFirstTile := func(load func(k, stage ptx.Value, full ptx.MBarrier)) {
		h.inOneThread(h.warp.Eq(0), func() {
			b.For(h.firstK, h.firstK.Add(h.Stages*tileK).Min(h.endK), tileK, func(k ptx.Value) {
				index := k.Sub(h.firstK).Div(tileK)
				load(k, stageAt(index), pipeline.FullAt(index))
			})
		})
	}
	// Only packKernel writes the weights, so their loads need not wait for the kernel before this one.
	b.LoadsEarly = true
	eachFirstTile(func(k, stage ptx.Value, full ptx.MBarrier) {
		full.ArriveExpectTx(bytes)
		h.loadWeightBoxes(k, stage, full)
	})
	h.prefetchWeights(h.firstK.Add(h.Stages * tileK))
	h.waitForInputs()
	eachFirstTile(h.loadActivationBoxes)
	h.loadColumnEntries()

	m, consumer, producer := h.newMultiplier(), pipeline.Consumer(), pipeline.Producer()
	// A stage is refilled a k-tile after this warp has released it, by when the others seldom still read it.
	distance := h.ahead()
	producer.Index.Set(distance)
	before := b.Var(ptx.S32, 0)
	b.For(h.firstK, h.endK, tileK, func(k ptx.Value) {
		tile, stage := k.Sub(h.firstK).Div(tileK), stageAt(consumer.Index)
		consumer.Wait()
		h.trigger(k)
		if m.multiply(stage, stage); h.Method == wgmma {
			consumer.ReleaseIf(tile.Gt(0), before) // multiply has waited for its wgmmas
			before.Set(consumer.Index)
		} else {
			b.FenceProxyAsync()
			consumer.Release()
		}
		consumer.Advance()
		next := k.Add(distance * tileK)
		b.If(tile.Rem(h.warps()).Eq(h.warp).And(tile.Ge(h.Stages-distance)).And(next.Lt(h.endK)), func() {
			producer.Acquire() // in all lanes, or ptxas takes the whole loop to be divergent
			b.If(b.Elect(), func() {
				full := producer.ExpectTx(bytes)
				h.loadWeightBoxes(next, stageAt(producer.Index), full)
				h.loadActivationBoxes(next, stageAt(producer.Index), full)
			})
		})
		producer.Advance()
	})
	return m.sums()
}
