package tenslet

import "github.com/tenslet/tenslet/internal/ir"

// Sampling says what the coordinates of a sampling grid mean.
type Sampling struct {
	// HalfPixel puts −1 and 1 at the image's outer edges (PyTorch's
	// align_corners=False), not at the centres of its end pixels.
	HalfPixel bool
}

// AffineGrid returns the [N, height, width, 2] points to which the matrices
// theta [N, 2, 3] take each pixel's (x, y, 1).
func (g *Graph) AffineGrid(theta Value, height, width int, s Sampling) Value {
	if !g.require("affine grid", "theta", theta) {
		return Value{g: g}
	}
	op := &ir.AffineGrid{Theta: theta.tensor, Grid: g.temp(ir.Packed(theta.tensor.Type, theta.tensor.Dims[0], height, width, 2)), HalfPixel: s.HalfPixel}
	g.add(op)
	return g.value(op.Grid)
}

// AffineGridBackward returns the gradient of AffineGrid's theta.
func (g *Graph) AffineGridBackward(dGrid Value, s Sampling) Value {
	if !g.require("affine grid", "dGrid", dGrid) {
		return Value{g: g}
	}
	op := &ir.AffineGridBackward{DGrid: dGrid.tensor, DTheta: g.temp(ir.Packed(dGrid.tensor.Type, dGrid.tensor.Dims[0], 2, 3)), HalfPixel: s.HalfPixel}
	g.add(op)
	return g.value(op.DTheta)
}

// GridSample interpolates x [N, C, H, W] bilinearly at the points (x, y) of
// grid [N, P, Q, 2], giving [N, C, P, Q]. The image is 0 outside its edges.
func (g *Graph) GridSample(x, grid Value, s Sampling) Value {
	if !g.require("grid sample", "x", x) || !g.require("grid sample", "grid", grid) {
		return Value{g: g}
	}
	y := ir.Packed(x.tensor.Type, x.tensor.Dims[0], x.tensor.Dims[1], grid.tensor.Dims[1], grid.tensor.Dims[2])
	op := &ir.GridSample{X: x.tensor, Grid: grid.tensor, Y: g.temp(y.PackedLike(x.tensor.Desc)), HalfPixel: s.HalfPixel}
	g.add(op)
	return g.value(op.Y)
}

// GridSampleBackward returns the gradients of GridSample's x and grid.
func (g *Graph) GridSampleBackward(dy, x, grid Value, s Sampling) (dx, dGrid Value) {
	if !g.require("grid sample", "dy", dy) || !g.require("grid sample", "x", x) || !g.require("grid sample", "grid", grid) {
		return Value{g: g}, Value{g: g}
	}
	// Two operations, so that the planner drops a gradient that goes unused.
	image := &ir.GridSampleBackward{X: x.tensor, Grid: grid.tensor, DY: dy.tensor, HalfPixel: s.HalfPixel}
	points := ir.Clone(image)
	image.DX, points.DGrid = g.like(x.tensor), g.like(grid.tensor)
	g.add(image)
	g.add(points)
	return g.value(image.DX), g.value(points.DGrid)
}
