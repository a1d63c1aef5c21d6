package mixed

import (
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// splits reports whether the activations are f32s that the tensor cores take as sums of bf16 terms.
func (k *gemmKernel) splits() bool { return k.Method == mmaSync && k.A.Type == ir.F32 }

// stackedTerms is how many of the terms are rows of one MMA, with sums of their own. The others each take an MMA.
func (k *gemmKernel) stackedTerms() int {
	if k.Rows*k.A.Terms <= mmaRows {
		return k.A.Terms
	}
	return 1
}

// planes is how many MMAs multiply a fragment of the weights by 8 rows.
func (k *gemmKernel) planes() int { return k.A.Terms / k.stackedTerms() }

// plane is the layout of the 16-bit activations of one of those.
func (k *gemmKernel) plane() panels {
	return panels{kernel.CeilPowerOfTwo(k.Rows * k.stackedTerms()), 2}
}

func (k *gemmKernel) planeBytes() int { return k.plane().rows * k.tileK() * 2 }

// termBytes is the size of two buffers of planes: one is written while the other is read.
func (k *gemmKernel) termBytes() int {
	if !k.splits() {
		return 0
	}
	return 2 * k.planes() * k.planeBytes()
}

// termWriter returns the function that splits a stage's activations into a buffer of planes.
// Each thread splits what it copied, so it needs no barrier first.
func (h *block) termWriter() func(stage, buffer ptx.Value) {
	const perVector = ir.VectorBytes / 4
	var targets [][]ptx.Value
	c := h.divideRows(h.Rows, h.tileK()*4, func(row, at ptx.Value) piece {
		var own []ptx.Value
		for term := range h.stackedTerms() {
			own = append(own, h.plane().offset(row.Add(term*h.Rows), at.Div(2)))
		}
		targets = append(targets, own)
		return piece{to: h.copied().offset(row, at)}
	}, h.activationRepeat)
	return func(stage, buffer ptx.Value) {
		h.b.If(c.exists, func() {
			for i, p := range c.pieces {
				for _, r := range c.repeats {
					x := ptx.Shared(stage.Add(p.to)).Plus(r.to).LoadVector(ptx.F32, perVector)
					low, high := splitToBF16(x[:2], h.A.Terms), splitToBF16(x[2:], h.A.Terms)
					for term := range low {
						h.plane().along(buffer, targets[i][term%h.stackedTerms()], r.k).Plus(term/h.stackedTerms()*h.planeBytes()).Store(low[term], high[term])
					}
				}
			}
		})
	}
}

// splitToBF16 returns pairs of bf16s that add up to a pair of F32s, each with the next 8 bits of the significand. A single one is rounded.
func splitToBF16(x []ptx.Value, count int) (terms []ptx.Value) {
	if count == 1 {
		return kernel.Pack(ir.BF16, x...)
	}
	for {
		if terms = append(terms, x[0].Permute(x[1], highHalves)); len(terms) == count {
			return terms
		}
		for i, whole := range x {
			high := whole.As(ptx.U32).And(uint32(0xffff0000)).As(ptx.F32)
			if x[i] = whole.Sub(high); len(terms) == 1 { // nothing is left of an infinity
				x[i] = whole.Ne(high).Select(x[i], 0)
			}
		}
	}
}
