// Package stencil runs windows that slide over one channel, or a few: pooling and
// depthwise or grouped convolution, in either direction and any layout.
//
// A thread keeps a tile of outputs in registers and loads each source element
// under it once. It has a few adjacent channels where those are innermost, and
// otherwise one channel, with vectors along the rows. The window is part of the
// kernel; the tensors' sizes and strides are not.
package stencil

import (
	"slices"

	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// Line is a window along one spatial axis, and a tile's extent along it.
type Line struct {
	Taps, Stride, Dilation, Pad int
	// Transposed says that the outputs are on the side that the window reads.
	Transposed bool
	// Tile is a multiple of a transposed line's stride, unless EachTap runs it.
	Tile int
}

// Lines describes a window over three spatial axes.
func Lines(w ir.Window, taps []int, transposed bool) (lines [ir.MaxSpatial]Line) {
	for i := range lines {
		lines[i] = Line{Taps: taps[i], Stride: w.Stride[i], Dilation: w.Dilation[i], Pad: w.Pad[i], Transposed: transposed, Tile: 1}
	}
	return lines
}

// Trivial reports whether each output has the one source at its own position.
func (l Line) Trivial() bool { return l.Taps == 1 && l.Stride == 1 && l.Pad == 0 }

// step is the distance between the sources of adjacent tiles.
func (l Line) step() int {
	if l.Transposed {
		return l.Tile / l.Stride
	}
	return l.Tile * l.Stride
}

// Link says that a tap joins one of a tile's outputs to a source. Both are counted from the tile's origin.
type Link struct{ Output, Tap, Source int }

// Links lists all of a tile's, by tap.
func (l Line) Links() []Link {
	links := make([]Link, 0, l.Taps*l.Tile)
	for tap := range l.Taps {
		for output := range l.Tile {
			if reach := tap*l.Dilation - l.Pad; !l.Transposed {
				links = append(links, Link{output, tap, output*l.Stride + reach})
			} else if (output-reach)%l.Stride == 0 {
				links = append(links, Link{output, tap, (output - reach) / l.Stride})
			}
		}
	}
	return links
}

// adjacentSources gives a tile's sources as a range, if they are one. That is
// the usual case, which planning meets many times.
func (l Line) adjacentSources() (first, count int, ok bool) {
	if first = -l.Pad; l.Transposed {
		first = l.Pad - l.Taps + 1
	}
	return first, (l.Tile-1)*l.Stride + l.Taps, l.Dilation == 1 && (l.Stride == 1 || !l.Transposed && l.Stride <= l.Taps)
}

// Sources lists those that a tile reads, in order.
func (l Line) Sources() []int { return l.appendSources(nil) }

func (l Line) appendSources(sources []int) []int {
	if first, count, ok := l.adjacentSources(); ok {
		for i := range count {
			sources = append(sources, first+i)
		}
		return sources
	}
	for _, link := range l.Links() {
		sources = append(sources, link.Source)
	}
	slices.Sort(sources)
	return slices.Compact(sources)
}

// usualSources is room for most tiles' sources, on the stack.
const usualSources = 64

// links is the length of Links.
func (l Line) links() int {
	if l.Transposed {
		return l.Taps * l.Tile / l.Stride
	}
	return l.Taps * l.Tile
}

// LinksFrom lists the links of one source.
func (l Line) LinksFrom(source int) []Link {
	return slices.DeleteFunc(l.Links(), func(link Link) bool { return link.Source != source })
}

// SourceAt is Links at run time, for an output counted from the tensor's start.
// valid says that the tap has a source, and that it is below size.
func (l Line) SourceAt(output, tap, size ptx.Value) (source, valid ptx.Value) {
	reach := tap.Mul(l.Dilation).Sub(l.Pad)
	if !l.Transposed {
		source = output.Mul(l.Stride).Add(reach)
		return source, source.Within(size)
	}
	spread := output.Sub(reach)
	source = spread.Div(l.Stride)
	return source, spread.Ge(0).And(spread.Rem(l.Stride).Eq(0)).And(source.Lt(size))
}

// EachTap loops at run time over the taps that give an output a source.
func (l Line) EachTap(output, size ptx.Value, body func(tap, source ptx.Value)) {
	b := output.Builder()
	Repeat(b, l.Taps, func(tap ptx.Value) {
		source, valid := l.SourceAt(output, tap, size)
		b.If(valid, func() { body(tap, source) })
	})
}

// Repeat is a loop from 0 up to n, and no loop if n is 1.
func Repeat(b *ptx.Builder, n int, body func(i ptx.Value)) {
	if n == 1 {
		body(b.Int(0))
	} else {
		b.For(b.Int(0), n, 1, body)
	}
}

// piece is adjacent columns that one instruction loads.
type piece struct{ first, length int }

// appendPieces covers the line's sources with aligned loads of at most run elements. pieces is empty.
func (l Line) appendPieces(pieces []piece, run int) []piece {
	for _, source := range l.appendSources(make([]int, 0, usualSources)) {
		if len(pieces) == 0 || pieces[len(pieces)-1].first&-run != source&-run {
			pieces = append(pieces, piece{source, 1})
		}
		for last := &pieces[len(pieces)-1]; source >= last.first+last.length; last.first &= -last.length {
			last.length *= 2
		}
	}
	return pieces
}
