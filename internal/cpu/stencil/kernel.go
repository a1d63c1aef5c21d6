// Package stencil slides a window over each channel separately: the direct
// kernels that pooling and depthwise convolution share.
//
// The kernels have channels along the lanes, so padding is taps left out, and any
// stride or dilation costs the same. A channels-last tensor in the compute type is used
// in place; any other is staged through scratch memory, a cache-sized tile at a time.
// Small filters on NCHW planes run the same kernels with W along the lanes.
package stencil

import (
	"cmp"
	"math"
	"unsafe"

	"github.com/tenslet/tenslet/internal/cpu/isa"
	"github.com/tenslet/tenslet/internal/cpu/vec"
)

// Op is how a window's taps combine.
type Op uint8

// The operations, in the generator's order. An argmax index is the tap's index plus the pixel's origin.
const (
	Conv          Op = iota // Σ x·w, with a weight for each tap and channel
	ScaledSum               // scale · Σ x
	Max                     // NaN if any is
	MaxSkipNaN              // with NaN read as −Inf
	ArgMax                  // also gives the index of the first maximum, or of the first NaN
	ArgMaxSkipNaN           // likewise, with NaN read as −Inf
	MaxBackward             // Σ x over the taps whose index is the stored one

	planarConv // Conv with one weight for all lanes
)

// tapGroup is a row or column of the filter's taps. It starts x bytes from a pixel's input and w from the weights.
// Its first prefetchTaps taps prefetch.
type tapGroup struct{ x, w, prefetchTaps int }

// kernelArgs describes rows × pixels outputs, each of so many bytes of channels,
// and each from groupCount × taps inputs. Steps are in bytes. The
// kernel overwrites x, w, y, rows and origin.
type kernelArgs struct {
	x, w, y                      unsafe.Pointer
	groups                       *tapGroup
	groupCount, taps, xTap, wTap int
	rows, xRow, wRow, yRow       int
	pixels, xPixel, yPixel       int
	bytes                        int
	// width, if not 0, makes Conv skip the inputs whose column is outside [0, width). The first
	// pixel's first tap is at column first, and the stride is 1 or 2. end is for the assembly.
	first, width, end int
	// maxTile, if not 0, bounds the pixels of a register tile, in the kernels that check bounds.
	maxTile int
	// indices is the distance to the indices: from x for MaxBackward, and otherwise from y.
	indices int
	// These hold a number of the compute type; see vec.Bits.
	initial, scale, origin, originPixel, originRow uint64
	// accumulate makes Conv add to y. bytes must then be whole vectors.
	accumulate bool
	// stream writes y with non-temporal stores. Every vector of it must be aligned.
	stream bool
	// prefetchDistance is for the tap groups. prefetchNext, if not 0, is memory to prefetch at the rate that outputs are made.
	prefetchDistance int
	prefetchNext     uintptr
	// Each tap of a pooling prefetches prefetchStep more bytes for every 32 of output.
	prefetchAt, prefetchEnd uintptr
	prefetchStep            int
}

// vectorBytes is the widest vector.
const vectorBytes = 64

// MinBytes is the fewest bytes of channels that a kernel takes: one vector.
func MinBytes() int { return max(isa.Active().VectorBytes(), 16) }

func runKernel[T vec.Float](set isa.Set, op Op, c *kernelArgs) {
	if c.initial = 0; Max <= op && op <= ArgMaxSkipNaN {
		c.initial = vec.Bits(T(math.Inf(-1)))
	}
	size := vec.TypeOf[T]().Size()
	if set != isa.Portable {
		// Float32 convolutions of 3 taps or more at stride 1 or 2 have sliding-window kernels, whose pixels share loads.
		slide := 0
		if (op == Conv || op == planarConv) && size == 4 && (c.taps >= 3 || c.width > 0) && (c.xPixel == c.xTap || c.xPixel == 2*c.xTap && !c.accumulate) {
			if c.width == 0 {
				c.first, c.width = 0, math.MaxInt
			}
			if slide = 1; c.xPixel != c.xTap {
				slide = 2
			}
			c.maxTile = cmp.Or(c.maxTile, math.MaxInt)
			c.end = c.first + slide*c.pixels
		}
		if c.accumulate && slide == 1 && c.rows == 3 && c.pixels <= 3 && (set != isa.AVX512 || c.bytes <= 2*vectorBytes) {
			c.rows = 1 // nine accumulators hide the latency of an FMA, where three or six would not
			threeRowsNative(set.VectorBytes(), c)
			return
		}
		runNative(int(op), slide, set.VectorBytes(), size, c)
		return
	}
	for row := range c.rows {
		for pixel := range c.pixels {
			origin := vec.FromBits[T](c.origin) + T(row)*vec.FromBits[T](c.originRow) + T(pixel)*vec.FromBits[T](c.originPixel)
			portablePixel(op, c, pixel, row*c.xRow+pixel*c.xPixel, row*c.wRow, row*c.yRow+pixel*c.yPixel, origin)
		}
	}
}

// runChannelBlocked blocks the channels, so that the rows which windows share stay in L1.
func runChannelBlocked[T vec.Float](set isa.Set, op Op, c *kernelArgs) {
	blockBytes := 256
	if c.accumulate { // wgrad reads two tensors, and waits more on memory than on the cache
		blockBytes *= 2
	}
	if c.bytes < 1024 || c.xPixel > c.xTap {
		runKernel[T](set, op, c)
		return
	}
	for done := 0; done < c.bytes; {
		block := *c
		if block.bytes -= done; block.bytes >= blockBytes+vectorBytes {
			block.bytes = blockBytes
		}
		if block.x, block.y = unsafe.Add(c.x, done), unsafe.Add(c.y, done); op == Conv {
			block.w = unsafe.Add(c.w, done)
		}
		done += block.bytes
		runKernel[T](set, op, &block)
	}
}

// aligned reports whether all of c's outputs are whole cache lines.
func (c *kernelArgs) aligned() bool {
	return (int(uintptr(c.y))|c.yRow|c.yPixel|c.bytes)%vectorBytes == 0
}

// offsetBy may cross to another allocation, as the indices do. The race detector's pointer check would abort on that.
//
//go:nocheckptr
func offsetBy(base unsafe.Pointer, offset int) unsafe.Pointer { return unsafe.Add(base, offset) }

func portablePixel[T vec.Float](op Op, c *kernelArgs, pixel, x, weights, y int, origin T) {
	channels := func(base unsafe.Pointer, offset int) []T {
		return unsafe.Slice((*T)(offsetBy(base, offset)), c.bytes/vec.TypeOf[T]().Size())
	}
	output := channels(c.y, y)
	if !c.accumulate {
		vec.Fill(output, vec.FromBits[T](c.initial))
	}
	for i, r := range unsafe.Slice(c.groups, c.groupCount) {
		for tap := range c.taps {
			if c.width > 0 && uint(c.first+pixel*c.xPixel/c.xTap+tap) >= uint(c.width) {
				continue
			}
			in, w := x+r.x+tap*c.xTap, weights+r.w+tap*c.wTap
			switch op {
			case Conv:
				addProducts(output, channels(c.x, in), channels(c.w, w))
			case planarConv:
				addMultiples(output, channels(c.x, in), *(*T)(unsafe.Add(c.w, w)))
			case MaxBackward:
				addMatches(output, channels(c.x, in), channels(c.x, in+c.indices), origin+*(*T)(unsafe.Add(c.w, w)))
			case ArgMax, ArgMaxSkipNaN:
				indices, tapIndex := channels(c.y, y+c.indices), origin+*(*T)(unsafe.Add(c.w, w))
				if i == 0 && tap == 0 {
					vec.Fill(indices, tapIndex)
				}
				keepGreater(output, indices, channels(c.x, in), tapIndex, op == ArgMax)
			default:
				combine(op, output, channels(c.x, in))
			}
		}
	}
	for i := 0; op == ScaledSum && i < len(output); i++ {
		output[i] *= vec.FromBits[T](c.scale)
	}
}

func addProducts[T vec.Float](acc, x, w []T) {
	for i := range acc {
		acc[i] += x[i] * w[i]
	}
}

func addMultiples[T vec.Float](acc, x []T, w T) {
	for i := range acc {
		acc[i] += x[i] * w
	}
}

func addMatches[T vec.Float](acc, x, indices []T, tapIndex T) {
	for i, index := range indices {
		if index == tapIndex {
			acc[i] += x[i]
		}
	}
}

func keepGreater[T vec.Float](best, indices, x []T, tapIndex T, nanWins bool) {
	for i, v := range x {
		if v > best[i] || nanWins && math.IsNaN(float64(v)) && !math.IsNaN(float64(best[i])) {
			best[i], indices[i] = v, tapIndex
		}
	}
}

func combine[T vec.Float](op Op, output, x []T) {
	for i, v := range x {
		switch {
		case op == ScaledSum:
			output[i] += v
		case v > output[i], op == Max && math.IsNaN(float64(v)):
			output[i] = v
		}
	}
}

// MinShiftedColumns is the least number of columns that SumShifted takes.
const MinShiftedColumns = 16

// SumShifted sets dst[r][c] to scale · Σ src[r][c + tap·step] over the taps.
func SumShifted[T vec.Float](dst, src vec.Rows, rows, columns, taps, step int, scale T) {
	size := vec.TypeOf[T]().Size()
	runKernel[T](isa.Active(), ScaledSum, &kernelArgs{
		x: src.At, y: dst.At, groups: &tapGroup{}, groupCount: 1, taps: taps, xTap: step * size,
		rows: 1, pixels: rows, xPixel: src.Stride * size, yPixel: dst.Stride * size, bytes: columns * size, scale: vec.Bits(scale),
	})
}
