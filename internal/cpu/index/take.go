package index

import (
	"math/bits"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/vec"
	"github.com/tenslet/tenslet/internal/cpu/workers"
	"github.com/tenslet/tenslet/internal/ir"
)

// takeElements serves any strides.
func takeElements[T word, I integer](a axis, b block) unsafe.Pointer {
	s := b.columns.strides
	listed := s == strides{dense: sizeOf[T](), index: sizeOf[I]()}
	for row := range b.rows.size {
		p := b.at.plus(row, b.rows.strides)
		if listed {
			indices := unsafe.Slice((*I)(p[index]), b.columns.size)
			if bad := gather(a, unsafe.Slice((*T)(p[dense]), b.columns.size), indices, p[base]); bad != nil {
				return bad
			}
			continue
		}
		for i := range b.columns.size {
			at := element[I](p[index], i, s[index])
			offset := a.offset(int(*at))
			if offset < 0 {
				return unsafe.Pointer(at)
			}
			*element[T](p[dense], i, s[dense]) = *(*T)(unsafe.Add(p[base], offset+i*s[base]))
		}
	}
	return nil
}

// reversing has a block whose shared indices count down copied in reverse, and leaves any other to general.
func reversing[T word, I integer](general blockKernel) blockKernel {
	return func(a axis, b block) unsafe.Pointer {
		n, s := b.columns.size, &b.columns.strides
		last := int(*element[I](b.at[index], n-1, s[index]))
		reverses := a.stride == sizeOf[T]() && s[dense] == a.stride && s[base] == 0 && n*a.stride >= 32 && 0 <= last && last <= a.limit-n
		for i := 0; reverses && i < n; i++ {
			reverses = int(*element[I](b.at[index], i, s[index])) == last+n-1-i
		}
		if !reverses {
			return general(a, b)
		}
		for row := range b.rows.size {
			at := b.at.plus(row, b.rows.strides)
			reverse(unsafe.Slice((*T)(at[dense]), n), unsafe.Slice(element[T](at[base], last, a.stride), n))
		}
		return nil
	}
}

// reverse moves 8 bytes at a time.
func reverse[T word](y, x []T) {
	flip := func(w uint64) uint64 {
		switch unsafe.Sizeof(y[0]) {
		case 1:
			return bits.ReverseBytes64(w)
		case 2:
			w = w&0x0000ffff0000ffff<<16 | w>>16&0x0000ffff0000ffff
		case 8:
			return w
		}
		return bits.RotateLeft64(w, 32)
	}
	size := int(unsafe.Sizeof(y[0]))
	bytes, at := len(y)*size, 0
	for to, from := unsafe.Pointer(&y[0]), unsafe.Pointer(&x[0]); at+32 <= bytes; at += 32 {
		in, out := (*[4]uint64)(unsafe.Add(from, bytes-32-at)), (*[4]uint64)(unsafe.Add(to, at))
		out[0], out[1], out[2], out[3] = flip(in[3]), flip(in[2]), flip(in[1]), flip(in[0])
	}
	for i := at / size; i < len(y); i++ {
		y[i] = x[len(y)-1-i]
	}
}

// gather is a function of its own so that its loop stays in registers.
//
//go:noinline
func gather[T word, I integer](a axis, y []T, indices []I, x unsafe.Pointer) unsafe.Pointer {
	y = y[:len(indices)]
	for i, at := range indices {
		position := int(at)
		if uint(position) >= uint(a.limit) {
			if position += a.size; at >= 0 || uint(position) >= uint(a.limit) {
				return unsafe.Pointer(&indices[i])
			}
		}
		y[i] = *element[T](x, position, a.stride)
	}
	return nil
}

func takeBlock[I integer](k *access) blockKernel {
	t := k.Dense.Type
	run := bySize(t, takeElements[uint8, I], takeElements[uint16, I], takeElements[uint32, I], takeElements[uint64, I])
	if k.suitsRuns() {
		run = moveRuns[I](vec.Gather, t, k.columns)
	}
	if k.rows.strides[index] != 0 {
		return run
	}
	return bySize(t, reversing[uint8, I], reversing[uint16, I], reversing[uint32, I], reversing[uint64, I])(run)
}

func takeKernel(pool *workers.Pool, t *ir.Take) (int, func() backend.Kernel) {
	return sizeOf[failure](), func() backend.Kernel {
		if s := newStacked("gather", t.Access()); s != nil {
			return s.kernel(pool, s.take())
		}
		k, choose := newAccess("gather", t.Access()), takeBlock[int64]
		if t.Index.Type == ir.I32 {
			choose = takeBlock[int32]
		}
		return k.kernel(pool, choose(k))
	}
}
