//go:build amd64 || arm64

package vec

import (
	"strings"
	"sync"
	"unsafe"

	"github.com/tenslet/tenslet/internal/cpu/isa"
	"github.com/tenslet/tenslet/internal/ir"
)

//go:generate go run -C ../ukernel/_gen ./vec

type machine struct {
	set     isa.Set
	compute ir.DType
}

// byName pairs a list of names with the table of addresses that starts at first.
func byName(names string, first *uintptr) map[string]uintptr {
	list, result := strings.Fields(names), map[string]uintptr{}
	for i, address := range unsafe.Slice(first, len(list)) {
		result[list[i]] = address
	}
	return result
}

var handlers = sync.OnceValue(machines)

// handler returns the assembly of that name, or else the one that goes back to Go.
func handler(set isa.Set, compute ir.DType, name string) uintptr {
	all := handlers()[machine{set, compute}]
	if address, ok := all[name]; ok {
		return address
	}
	return all["escape"]
}

// resume runs assembly, and reports whether it stopped at an instruction that Go must run.
func resume(set isa.Set, compute ir.DType, s *state) bool {
	resumeOn(set, compute, s)
	return s.row < s.rows
}

// strip is the argument of an assembly transpose. Strides are in bytes, and a block is 16 bytes of each row.
type strip struct {
	dst, src                     unsafe.Pointer
	dstStride, srcStride, blocks int
	// stream is 1 to write past the caches, and ahead, if not 0, how far on to fetch.
	stream, ahead int
}

// transposeNative covers the edges with strips and blocks that overlap the ones before.
func transposeNative(size int, dst, src Rows, rows, columns int, h hints) bool {
	set, width := isa.Active(), 16/size
	bytes := [...]int{isa.AVX2: 32, isa.AVX512: 64, isa.NEON: 16}[set]
	for bytes > rows*size {
		bytes /= 2
	}
	if bytes < 16 || columns < width || size == 1 && set == isa.AVX2 {
		return false
	}
	s := strip{dstStride: dst.Stride * size, srcStride: src.Stride * size}
	if h.fetch { // along the strip if it is long, and otherwise the next one
		if s.ahead = 256; columns*size < 1024 {
			s.ahead = bytes / size * s.srcStride
		}
	}
	run := func(row, column, blocks int) {
		s.dst, s.src, s.blocks = unsafe.Add(dst.At, (column*dst.Stride+row)*size), unsafe.Add(src.At, (row*src.Stride+column)*size), blocks
		if s.stream = 0; h.stream && bytes == 64 && (int(uintptr(s.dst))|s.dstStride)%64 == 0 {
			s.stream = 1
		}
		transposeStrip(size, bytes, &s)
	}
	blocks := columns / width
	for row, height := 0, bytes/size; row < rows; row += height {
		run(min(row, rows-height), 0, blocks)
		if blocks*width < columns {
			run(min(row, rows-height), columns-width, 1)
		}
	}
	return true
}
