package depthwise

import (
	"fmt"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// maxParts is how many partial filters the workspace may hold.
func maxParts(c *ir.Conv) (int, error) {
	const room = 32 << 20
	parts := room / (max(c.W.Count(), 1) * c.Accumulator().Size())
	if parts == 0 {
		return 0, fmt.Errorf("a filter of %d elements is too large", c.W.Count())
	}
	return parts, nil
}

// withTotal is the choice that runs first, which leaves parts of the filter's
// gradient in the workspace, each as [tap][filter][channel], and then adds them up.
func withTotal(t gpu.Target, c *ir.Conv, config string, seconds float64, parts int, first gpu.Step) backend.Choice {
	epilogue, operands := kernel.NewFormula(&c.Formula, kernel.Compute(ir.ComputeType(c)), c.W.Desc, []ir.Tensor{c.W})
	space := kernel.NewSpaceAsGiven(c.W.Desc, operands...)
	second := &gpu.Program[totalParams]{
		Kernel: total{space.Walk(1, 1, 0, 4, 3, 2), epilogue, kernel.Compute(c.X.Type)},
		Grid:   gpu.Grid{kernel.CeilDiv(c.W.Count(), totalWeights)},
		Params: totalParams{Weights: int32(c.W.Count()), Parts: int32(parts), Table: space.Table},
		Bind: func(p *totalParams, f *backend.Frame) error {
			p.Partials = gpu.PointerOf(f.Workspace)
			p.Scalars.Bind(f, c.Scalars, epilogue.Compute)
			space.Bind(&p.Table, f)
			return nil
		},
	}
	workspace := parts * c.W.Count() * c.Accumulator().Size()
	return backend.Choice{Config: config, Seconds: seconds + t.Limits().StreamingSeconds(workspace, 0.5), Workspace: workspace, Build: gpu.Steps(t, first, second)}
}

type totalParams struct {
	Partials       gpu.Pointer
	Weights, Parts int32
	Scalars        kernel.Scalars
	Table          kernel.Table
}

// A block adds up totalWeights weights, with totalSharers threads for each.
const totalWeights, totalSharers = 16, 16

// total adds the parts in a fixed order, and applies the epilogue.
type total struct {
	Walk     kernel.Walk
	Epilogue kernel.Formula
	Sum      ptx.Type
}

func (total) Name() string { return "depthwise_total" }

func (k total) Generate(b *ptx.Builder, p *totalParams) {
	const together = 8 // loads in flight
	b.Threads = totalWeights * totalSharers
	k.Walk.Trim(b)
	weight, sharer := b.Block(0).MulAdd(totalWeights, b.Thread().Rem(totalWeights)), b.Thread().Div(totalWeights)
	valid, sum := weight.Lt(b.Param(&p.Weights)), b.Var(k.Sum, 0)
	parts := valid.Select(b.Param(&p.Parts), 0)
	b.WaitForPriorGrids()
	b.For(sharer, parts, together*totalSharers, func(first ptx.Value) {
		var terms [together]ptx.Value
		for u := range terms {
			part := first.Add(u * totalSharers)
			at := b.Param(&p.Partials).Add(part.MulAdd(b.Param(&p.Weights), weight).MulWide(k.Sum.Size()))
			terms[u] = ptx.Global(at).LoadOr(k.Sum, 1, part.Lt(parts), 0)[0]
		}
		for _, term := range terms {
			sum.Set(sum.Add(term))
		}
	})
	sums := kernel.GroupReduce(totalWeights, totalSharers, kernel.Each(expr.Add), sum)
	b.If(valid.And(sharer.Eq(0)), func() {
		c := k.Walk.At(&p.Table, weight.To(k.Walk.IndexType()))
		c.Store(0, b.True(), k.Epilogue.Run(b, c, &p.Scalars, k.Epilogue.Unpack(k.Epilogue.Load(c, b.True()), sums))[0]...)
	})
}
