package lower

import (
	"errors"
	"fmt"
	"slices"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
)

// DropoutMask sets mask, which is packed, as a Dropout would.
func DropoutMask(g *ir.Graph, mask ir.Tensor, p ir.Scalar, rng ir.RNG) ir.Tensor {
	g.Add(&ir.Random{Out: mask, From: ir.Bernoulli, A: p, RNG: rng})
	return store(g, mask, func(m *ir.MapBuilder) expr.Value { return m.Const(1).Sub(m.Read(mask)) })
}

// dropout generates the mask in row-major order, and leaves the layouts to a map.
func dropout(g *ir.Graph, d *ir.Dropout) {
	mask := DropoutMask(g, g.Temp(d.X.As(ir.U8).Packed()), d.P, d.RNG)
	m := ir.NewMapBuilder(d.X.Desc)
	m.Write(d.Y, m.Masked(m.Read(d.X), mask, d.P))
	m.Write(d.Mask, m.Read(mask))
	g.Add(m.Map())
}

func packRandom(r *ir.Random) ([]backend.Choice, error) {
	if r.Out.IsPacked() {
		return nil, errors.New("out is packed already")
	}
	return []backend.Choice{{Expand: func(g *ir.Graph) {
		packed := ir.Clone(r)
		packed.Out = g.Temp(r.Out.Packed())
		g.Add(packed, ir.Copy(r.Out, packed.Out))
	}}}, nil
}

// coordinate is the current index along an axis of a grid, on the scale from −1 to 1.
func coordinate(m *ir.MapBuilder, grid ir.Tensor, axis int, halfPixel bool) expr.Value {
	n := float64(grid.Dims[axis])
	span := n - 1
	if halfPixel {
		span = n
	}
	return m.Index(axis).Mul(m.Const(2)).Sub(m.Scalar(ir.Fixed(n - 1))).Div(m.Scalar(ir.Fixed(max(span, 1))))
}

// thetaColumn views column k of theta [N, 2, 3] as [N, 1, 1, 2].
func thetaColumn(theta ir.Tensor, k int) ir.Tensor { return theta.At(2, k).Insert(1, 1).Insert(1, 1) }

func affineGrid(g *ir.Graph, a *ir.AffineGrid) {
	store(g, a.Grid, func(m *ir.MapBuilder) expr.Value {
		term := func(k int) expr.Value {
			return m.Read(thetaColumn(a.Theta, k)).Mul(coordinate(m, a.Grid, 2-k, a.HalfPixel))
		}
		return term(0).Add(term(1)).Add(m.Read(thetaColumn(a.Theta, 2)))
	})
}

func affineGridBackward(g *ir.Graph, a *ir.AffineGridBackward) {
	for k := range 3 {
		m := ir.NewMapBuilder(a.DGrid.Desc)
		term := m.Read(a.DGrid)
		if k < 2 {
			term = term.Mul(coordinate(m, a.DGrid, 2-k, a.HalfPixel))
		}
		g.Add(m.Reduce(ir.Sum, thetaColumn(a.DTheta, k), term))
	}
}

// AffineGridByMatmul multiplies by a table of each point's (x, y, 1), for a device on which coordinates are slow.
func AffineGridByMatmul(op ir.Op) ([]backend.Choice, error) {
	var theta, grid ir.Tensor
	var halfPixel, backward bool
	switch op := op.(type) {
	case *ir.AffineGrid:
		theta, grid, halfPixel = op.Theta, op.Grid, op.HalfPixel
	case *ir.AffineGridBackward:
		theta, grid, halfPixel, backward = op.DTheta, op.DGrid, op.HalfPixel, true
	default:
		return nil, backend.ErrOtherOp
	}
	images, height, width := grid.Dims[0], grid.Dims[1], grid.Dims[2]
	points, ok := grid.Reshape(images, height*width, 2)
	if !ok || grid.Type != theta.Type || grid.Type != grid.Type.Compute() || grid.Count() == 0 {
		return nil, fmt.Errorf("the grid is %v and theta %v; it takes f32 or f64 in both, and points with one stride", grid.Desc, theta.Type)
	}
	return []backend.Choice{{Expand: func(g *ir.Graph) {
		planes := g.Temp(ir.Packed(grid.Type, 3, height, width))
		for k := range 3 {
			store(g, planes.Slice(0, k, 1), func(m *ir.MapBuilder) expr.Value {
				if k == 2 {
					return m.Const(1)
				}
				return coordinate(m, grid, 2-k, halfPixel)
			})
		}
		table, _ := planes.Reshape(3, height*width)
		if table = table.Insert(0, images).Transposed(); backward {
			g.Add(&ir.Matmul{A: points.Transposed(), B: table, C: theta})
		} else {
			g.Add(&ir.Matmul{A: table, B: theta.Transposed(), C: points})
		}
	}}}, nil
}

// convertSampling passes a grid sampler's operands through temporaries where
// they are not of the compute type, or have gaps. DX, which is accumulated into, is
// converted first and alone, since a device may take the others as they are.
func convertSampling(op ir.Op) ([]backend.Choice, error) {
	switch op.(type) {
	case *ir.GridSample, *ir.GridSampleBackward:
	default:
		return nil, backend.ErrOtherOp
	}
	compute := ir.ComputeType(op)
	needsCopy := func(o ir.Operand) bool { return o.Type != compute || o.Written && o.Span() != o.Count() }
	isDXNeedingCopy := func(o ir.Operand) bool { return o.Name == "dx" && needsCopy(o) }
	converts := needsCopy
	if slices.ContainsFunc(ir.Operands(op), isDXNeedingCopy) {
		converts = isDXNeedingCopy
	}
	if !slices.ContainsFunc(ir.Operands(op), converts) {
		return nil, errors.New("there is nothing to convert")
	}
	return []backend.Choice{{Expand: func(g *ir.Graph) {
		converted := ir.Clone(op)
		var after []ir.Op
		for _, o := range ir.Operands(converted) {
			if !converts(o) {
				continue
			}
			original := *o.Tensor
			*o.Tensor = g.Temp(o.As(compute).PackedLike(o.Desc))
			if o.Written {
				after = append(after, ir.Copy(original, *o.Tensor))
			} else {
				g.Add(ir.Copy(*o.Tensor, original))
			}
		}
		g.Add(converted)
		g.Add(after...)
	}}}, nil
}
