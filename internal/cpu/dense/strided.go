package dense

import (
	"fmt"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
)

// proposeZeroFill takes the dgrad of a strided 1×1 filter, most of which is zeros. It clears dx, and copies a dgrad at stride 1 into it.
func proposeZeroFill(c *ir.Conv) ([]backend.Choice, error) {
	if c.Pass != ir.Dgrad || c.Taps() != 1 {
		return nil, backend.ErrOtherOp
	}
	dense, reached := ir.Clone(c), c.X
	for axis := range c.X.Rank - 2 {
		if outputs := c.Y.Dims[2+axis]; c.Pad[axis] != 0 || (outputs-1)*c.Stride[axis] >= c.X.Dims[2+axis] {
			return nil, fmt.Errorf("spatial axis %d is padded", axis)
		}
		reached.Dims[2+axis], reached.Strides[2+axis] = c.Y.Dims[2+axis], c.Stride[axis]*c.X.Strides[2+axis]
		dense.Stride[axis], dense.PadAfter[axis] = 1, 0
	}
	if reached.Count() == c.X.Count() || reached.Count() == 0 || !c.Program.Empty() {
		return nil, fmt.Errorf("the filter reaches %d of %d elements; it takes some but not all, and no epilogue", reached.Count(), c.X.Count())
	}
	return []backend.Choice{{Expand: func(g *ir.Graph) {
		dgrad := ir.Clone(dense)
		dgrad.X = g.Temp(reached.PackedIn(c.X.Order()))
		var b expr.Builder
		g.Add(dgrad, &ir.Map{Formula: ir.Formula{Program: b.Program(b.Const(0))}, Out: []ir.Tensor{c.X}}, ir.Copy(reached, dgrad.X))
	}}}, nil
}
