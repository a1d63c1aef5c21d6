package fold

import (
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// Total adds up, in a fixed order, the parts of a small result that an earlier kernel left in the workspace.
type Total struct {
	Out ir.Tensor
	// Epilogue is applied in Compute to sums of type Sum.
	Epilogue     ir.Formula
	Sum, Compute ptx.Type
	// The parts follow each other from Offset bytes into the workspace. Each is
	// packed, with Out's Axes in that order, the fastest first.
	Parts, Offset int
	Axes          []int
}

// Bytes is the size of the parts, which is below 2^31.
func (t Total) Bytes() int { return t.Parts * t.Out.Count() * t.Sum.Size() }

// Seconds estimates the Step.
func (t Total) Seconds(limits *gpu.Limits) float64 { return limits.StreamingSeconds(t.Bytes(), 0.5) }

// Step is the launch.
func (t Total) Step() gpu.Step {
	epilogue, operands := kernel.NewFormula(&t.Epilogue, t.Compute, t.Out.Desc, []ir.Tensor{t.Out})
	space := kernel.NewSpaceAsGiven(t.Out.Desc, operands...)
	return &gpu.Program[totalParams]{
		Kernel: total{space.Walk(1, t.Axes...), epilogue, t.Sum},
		Grid:   gpu.Grid{kernel.CeilDiv(t.Out.Count(), totalElements)},
		Params: totalParams{Elements: int32(t.Out.Count()), Parts: int32(t.Parts), Table: space.Table},
		Bind: func(p *totalParams, f *backend.Frame) error {
			p.Partials = gpu.PointerOf(unsafe.Add(f.Workspace, t.Offset))
			p.Scalars.Bind(f, t.Epilogue.Scalars, t.Compute)
			space.Bind(&p.Table, f)
			return nil
		},
	}
}

type totalParams struct {
	Partials        gpu.Pointer
	Elements, Parts int32
	Scalars         kernel.Scalars
	Table           kernel.Table
}

// A block adds up totalElements elements, with totalSharers threads for each.
const totalElements, totalSharers = 16, 16

type total struct {
	Walk     kernel.Walk
	Epilogue kernel.Formula
	Sum      ptx.Type
}

func (total) Name() string { return "total" }

func (k total) Generate(b *ptx.Builder, p *totalParams) {
	const together = 8 // loads in flight
	b.Threads = totalElements * totalSharers
	k.Walk.Trim(b)
	element, sharer := b.Block(0).MulAdd(totalElements, b.Thread().Rem(totalElements)), b.Thread().Div(totalElements)
	valid, sum := element.Lt(b.Param(&p.Elements)), b.Var(k.Sum, 0)
	parts := valid.Select(b.Param(&p.Parts), 0)
	b.WaitForPriorGrids()
	b.For(sharer, parts, together*totalSharers, func(first ptx.Value) {
		var terms [together]ptx.Value
		for u := range terms {
			part := first.Add(u * totalSharers)
			at := b.Param(&p.Partials).Add(part.MulAdd(b.Param(&p.Elements), element).MulWide(k.Sum.Size()))
			terms[u] = ptx.Global(at).LoadOr(k.Sum, 1, part.Lt(parts), 0)[0]
		}
		for _, term := range terms {
			sum.Set(sum.Add(term))
		}
	})
	sums := kernel.GroupReduce(totalElements, totalSharers, kernel.Each(expr.Add), sum)
	b.If(valid.And(sharer.Eq(0)), func() {
		c := k.Walk.At(&p.Table, element.To(k.Walk.IndexType()))
		c.Store(0, b.True(), k.Epilogue.Run(b, c, &p.Scalars, k.Epilogue.Unpack(k.Epilogue.Load(c, b.True()), sums))[0]...)
	})
}
