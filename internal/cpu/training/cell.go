package training

import (
	"unsafe"

	"github.com/tenslet/tenslet/internal/cpu/vec"
)

// cell is a point whose four pixels are inside the image.
type cell[T vec.Float] struct {
	// pixel and point are the offsets in bytes of the top left pixel, and of the output.
	pixel, point int
	// u and v are its distances from that pixel, and du and dv the gradients for them.
	u, v, du, dv T
}

// blockPoints cells are listed before the loop over channels.
const blockPoints = 256

// plane is one channel of an image and of its samples, with the distances in bytes to a pixel's neighbours.
type plane struct {
	pixels, points unsafe.Pointer
	right, below   int
}

func (c *cell[T]) weights() [4]float64 {
	return [...]float64{float64((1 - c.v) * (1 - c.u)), float64((1 - c.v) * c.u), float64(c.v * (1 - c.u)), float64(c.v * c.u)}
}

// rows is the channels of the four pixels, and then of the point.
func (c *cell[T]) rows(p plane) [5]vec.Rows {
	pixel := func(offset int) vec.Rows { return vec.Rows{At: unsafe.Add(p.pixels, c.pixel+offset)} }
	return [...]vec.Rows{pixel(0), pixel(p.right), pixel(p.below), pixel(p.below + p.right), {At: unsafe.Add(p.points, c.point)}}
}

func (c *cell[T]) addSlopes(g, x00, x01, x10, x11 T) {
	c.du += g * ((1-c.v)*(x01-x00) + c.v*(x11-x10))
	c.dv += g * ((1-c.u)*(x10-x00) + c.u*(x11-x01))
}

// The loops over one channel are functions of their own, so that they stay in registers.

//go:noinline
func interpolate[T vec.Float](cells []cell[T], p plane) {
	for i := range cells {
		c := &cells[i]
		top, bottom, u, v := unsafe.Add(p.pixels, c.pixel), unsafe.Add(p.pixels, c.pixel+p.below), c.u, c.v
		upper, lower := (1-u)**(*T)(top)+u**(*T)(unsafe.Add(top, p.right)), (1-u)**(*T)(bottom)+u**(*T)(unsafe.Add(bottom, p.right))
		*(*T)(unsafe.Add(p.points, c.point)) = (1-v)*upper + v*lower
	}
}

//go:noinline
func spread[T vec.Float](cells []cell[T], p plane) {
	for i := range cells {
		c := &cells[i]
		top, bottom, g := unsafe.Add(p.pixels, c.pixel), unsafe.Add(p.pixels, c.pixel+p.below), *(*T)(unsafe.Add(p.points, c.point))
		upper, lower, u := (1-c.v)*g, c.v*g, c.u
		*(*T)(top) += (1 - u) * upper
		*(*T)(unsafe.Add(top, p.right)) += u * upper
		*(*T)(bottom) += (1 - u) * lower
		*(*T)(unsafe.Add(bottom, p.right)) += u * lower
	}
}

//go:noinline
func differentiate[T vec.Float](cells []cell[T], p plane) {
	for i := range cells {
		c := &cells[i]
		top, bottom := unsafe.Add(p.pixels, c.pixel), unsafe.Add(p.pixels, c.pixel+p.below)
		c.addSlopes(*(*T)(unsafe.Add(p.points, c.point)), *(*T)(top), *(*T)(unsafe.Add(top, p.right)), *(*T)(bottom), *(*T)(unsafe.Add(bottom, p.right)))
	}
}
