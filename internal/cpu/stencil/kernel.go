// Package stencil slides a window over each channel of an image by itself: the
// work that pooling and depthwise convolution share.
//
// Its kernels have channels along their vectors, so padding is taps left out,
// and any stride or dilation costs the same. A tensor that is channels-last in
// the compute type is used where it lies; any other passes through a cache, a tile at a time.
package stencil

import (
	"math"
	"unsafe"

	"github.com/tenslet/tenslet/internal/cpu/isa"
	"github.com/tenslet/tenslet/internal/cpu/vec"
)

// Op is how a window's taps combine.
type Op uint8

// The operations. Where indices count, each tap has a code and each pixel an origin.
const (
	Weighted      Op = iota // Σ x·w, with a weight for each tap and channel
	Scaled                  // scale · Σ x
	Max                     // NaN if any is
	MaxSkipNaN              // with NaN read as −Inf
	ArgMax                  // also gives code + origin of the first greatest, or the first NaN
	ArgMaxSkipNaN           // likewise, with NaN read as −Inf
	Matched                 // Σ x over the taps whose index is code + origin
)

// run is where a run of taps starts, in bytes from a pixel's input and from the weights.
type run struct{ x, w int }

// call is the arguments of a kernel: rows × pixels results, each of so many bytes
// of channels, and each from runCount × taps inputs. Steps are in bytes. The
// kernel uses up x, y, rows and origin.
type call struct {
	x, w, y                    unsafe.Pointer
	runs                       *run
	runCount, taps, xTap, wTap int
	rows, xRow, yRow           int
	pixels, xPixel, yPixel     int
	bytes                      int
	// indices is the distance to the indices: from x for Matched, and otherwise from y.
	indices int
	// These hold a number of the compute type; see cell.
	start, scale, origin, originPixel, originRow uint64
	// accumulate makes Weighted add to y. bytes must then be whole vectors.
	accumulate bool
}

func cell[T vec.Float](x T) (c uint64) {
	*(*T)(unsafe.Pointer(&c)) = x
	return c
}

func fromCell[T vec.Float](c uint64) T { return *(*T)(unsafe.Pointer(&c)) }

// vectorBytes is the widest vector. Kernels need at least that many bytes of channels.
const vectorBytes = 64

func runKernel[T vec.Float](set isa.Set, op Op, c *call) {
	if c.start = 0; Max <= op && op <= ArgMaxSkipNaN {
		c.start = cell(T(math.Inf(-1)))
	}
	switch set {
	case isa.AVX2:
		runNative(op, 32, vec.TypeOf[T]().Size(), c)
	case isa.AVX512:
		runNative(op, 64, vec.TypeOf[T]().Size(), c)
	default:
		for row := range c.rows {
			for pixel := range c.pixels {
				origin := fromCell[T](c.origin) + T(row)*fromCell[T](c.originRow) + T(pixel)*fromCell[T](c.originPixel)
				portablePixel(op, c, row*c.xRow+pixel*c.xPixel, row*c.yRow+pixel*c.yPixel, origin)
			}
		}
	}
}

func portablePixel[T vec.Float](op Op, c *call, x, y int, origin T) {
	channels := func(base unsafe.Pointer, offset int) []T {
		return unsafe.Slice((*T)(unsafe.Add(base, offset)), c.bytes/vec.TypeOf[T]().Size())
	}
	result := channels(c.y, y)
	if !c.accumulate {
		vec.Fill(result, fromCell[T](c.start))
	}
	for i, r := range unsafe.Slice(c.runs, c.runCount) {
		for tap := range c.taps {
			in, w := x+r.x+tap*c.xTap, r.w+tap*c.wTap
			switch op {
			case Weighted:
				addProducts(result, channels(c.x, in), channels(c.w, w))
			case Matched:
				addMatches(result, channels(c.x, in), channels(c.x, in+c.indices), origin+*(*T)(unsafe.Add(c.w, w)))
			case ArgMax, ArgMaxSkipNaN:
				indices, code := channels(c.y, y+c.indices), origin+*(*T)(unsafe.Add(c.w, w))
				if i == 0 && tap == 0 {
					vec.Fill(indices, code)
				}
				keepGreater(result, indices, channels(c.x, in), code, op == ArgMax)
			default:
				combine(op, result, channels(c.x, in))
			}
		}
	}
	for i := 0; op == Scaled && i < len(result); i++ {
		result[i] *= fromCell[T](c.scale)
	}
}

func addProducts[T vec.Float](sums, x, w []T) {
	for i := range sums {
		sums[i] += x[i] * w[i]
	}
}

func addMatches[T vec.Float](sums, x, indices []T, code T) {
	for i, index := range indices {
		if index == code {
			sums[i] += x[i]
		}
	}
}

func keepGreater[T vec.Float](best, indices, x []T, code T, nanWins bool) {
	for i, v := range x {
		if v > best[i] || nanWins && math.IsNaN(float64(v)) && !math.IsNaN(float64(best[i])) {
			best[i], indices[i] = v, code
		}
	}
}

func combine[T vec.Float](op Op, result, x []T) {
	for i, v := range x {
		switch {
		case op == Scaled:
			result[i] += v
		case v > result[i], op == Max && math.IsNaN(float64(v)):
			result[i] = v
		}
	}
}
