// Package npy reads and writes tensors in NumPy's .npy format.
//
// It reads versions 1 to 3, in either byte order and in C or Fortran order, of
// floats, integers and booleans. int16 becomes I32, and uint64 becomes I64 if
// every element fits. Types that NumPy lacks, such as BF16, are written as float32.
package npy

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"slices"
	"strings"
	"unsafe"

	"github.com/tenslet/tenslet"
	"github.com/tenslet/tenslet/half"
)

// Load reads the file at path into a tensor on d.
func Load(d *tenslet.Device, path string) (tenslet.Tensor, error) {
	file, err := os.Open(path)
	if err != nil {
		return tenslet.Tensor{}, err
	}
	t, err := Read(d, bufio.NewReader(file))
	if err != nil {
		err = fmt.Errorf("%s: %w", path, err)
	}
	return t, errors.Join(err, file.Close())
}

// Save writes t to the file at path, which it leaves alone if t cannot be read.
func Save(path string, t tenslet.Tensor) error {
	head, body, err := encode(t)
	if err != nil {
		return err
	}
	return os.WriteFile(path, append(head, body...), 0o666)
}

// Read reads one array, and no byte after it, into a tensor on d. One in
// Fortran order keeps that layout.
func Read(d *tenslet.Device, r io.Reader) (tenslet.Tensor, error) {
	h, err := readHeader(r)
	if err != nil {
		return tenslet.Tensor{}, err
	}
	if err := tenslet.NewDesc(tenslet.U8, h.shape...).Err(); err != nil {
		return tenslet.Tensor{}, err
	}
	order, code := h.descr[0], h.descr[1:]
	if !strings.ContainsAny(h.descr[:1], "<>=|") {
		order, code = '=', h.descr
	}
	read := readers[code]
	if read == nil {
		return tenslet.Tensor{}, fmt.Errorf("dtype %.30q is not a float of 2 to 8 bytes, an integer or a boolean", h.descr)
	}
	flat, err := read(d, source{r, tenslet.NewDesc(tenslet.U8, h.shape...).Count(), order == '>' && !bigEndian || order == '<' && bigEndian})
	if err != nil {
		return tenslet.Tensor{}, err
	}
	if !h.fortran {
		return flat.Reshape(h.shape...), nil
	}
	axes := make([]int, len(h.shape))
	for i := range axes {
		axes[i] = len(axes) - 1 - i
	}
	slices.Reverse(h.shape)
	return flat.Reshape(h.shape...).Permute(axes...), nil
}

// Write writes t as one array, in C order.
func Write(w io.Writer, t tenslet.Tensor) error {
	head, body, err := encode(t)
	if err == nil {
		_, err = w.Write(head)
	}
	if err == nil {
		_, err = w.Write(body)
	}
	return err
}

var bigEndian = binary.NativeEndian.Uint16([]byte{0, 1}) == 1

// source is the elements that follow a header.
type source struct {
	io.Reader
	count   int
	swapped bool
}

var readers = map[string]func(*tenslet.Device, source) (tenslet.Tensor, error){
	"f2": readAs[half.Float16], "f4": readAs[float32], "f8": readAs[float64],
	"i1": readAs[int8], "i4": readAs[int32], "i8": readAs[int64],
	"u1": readAs[uint8], "u2": readAs[uint16], "u4": readAs[uint32],
	"b1": readConverted(func(x uint8) (bool, bool) { return x != 0, true }),
	"i2": readConverted(func(x int16) (int32, bool) { return int32(x), true }),
	"u8": readConverted(func(x uint64) (int64, bool) { return int64(x), x <= math.MaxInt64 }),
}

func readAs[T tenslet.Element](d *tenslet.Device, s source) (tenslet.Tensor, error) {
	data, err := elements[T](s)
	if err != nil {
		return tenslet.Tensor{}, err
	}
	return tenslet.FromSlice(d, data)
}

func readConverted[From any, To tenslet.Element](convert func(From) (To, bool)) func(*tenslet.Device, source) (tenslet.Tensor, error) {
	return func(d *tenslet.Device, s source) (tenslet.Tensor, error) {
		stored, err := elements[From](s)
		if err != nil {
			return tenslet.Tensor{}, err
		}
		data := make([]To, len(stored))
		for i, x := range stored {
			var fits bool
			if data[i], fits = convert(x); !fits {
				return tenslet.Tensor{}, fmt.Errorf("element %d is %v, which is too large", i, x)
			}
		}
		return tenslet.FromSlice(d, data)
	}
}

// elements grows its result as data arrives, so that a header cannot claim more memory than the file fills.
func elements[T any](s source) ([]T, error) {
	var data []T
	size := int(unsafe.Sizeof(*new(T)))
	for have := 0; have < s.count; have = len(data) {
		more := min(max(have, 1<<16), s.count-have)
		data = slices.Grow(data, more)[:have+more]
		n, err := io.ReadFull(s, bytesOf(data[have:]))
		if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			return nil, fmt.Errorf("the file is truncated: it has %d bytes of data, and its shape needs %d", have*size+n, s.count*size)
		} else if err != nil {
			return nil, err
		}
	}
	if s.swapped {
		for element := range slices.Chunk(bytesOf(data), size) {
			slices.Reverse(element)
		}
	}
	return data, nil
}

func bytesOf[T any](data []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(data))), len(data)*int(unsafe.Sizeof(*new(T))))
}

type writer struct {
	code  string
	bytes func(tenslet.Tensor) ([]byte, error)
}

var writers = map[tenslet.DType]writer{
	tenslet.F16: {"f2", bytesAs[half.Float16]}, tenslet.F32: {"f4", bytesAs[float32]}, tenslet.F64: {"f8", bytesAs[float64]},
	tenslet.I8: {"i1", bytesAs[int8]}, tenslet.I32: {"i4", bytesAs[int32]}, tenslet.I64: {"i8", bytesAs[int64]},
	tenslet.U8: {"u1", bytesAs[uint8]}, tenslet.U16: {"u2", bytesAs[uint16]}, tenslet.U32: {"u4", bytesAs[uint32]},
	tenslet.Bool: {"b1", bytesAs[bool]},
}

func bytesAs[T tenslet.Element](t tenslet.Tensor) ([]byte, error) {
	data, err := tenslet.Read[T](t)
	return bytesOf(data), err
}

func encode(t tenslet.Tensor) (head, body []byte, err error) {
	w, ok := writers[t.Desc().Type()]
	if !ok {
		w = writers[tenslet.F32]
	}
	order := "<"
	if strings.HasSuffix(w.code, "1") {
		order = "|"
	} else if bigEndian {
		order = ">"
	}
	body, err = w.bytes(t)
	return header{descr: order + w.code, shape: t.Shape()}.bytes(), body, err
}
