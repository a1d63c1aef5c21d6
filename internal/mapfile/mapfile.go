// Package mapfile maps files into memory, read-only.
package mapfile

import (
	"io/fs"
	"os"
	"runtime"
	"sync"
	"unsafe"
)

// File is a mapped file, and a tenslet.Mapping. Data is valid until File is closed or unreachable.
type File struct {
	Data  []byte
	unmap func() error
}

// Map maps the first size bytes of an open file, which may then be closed.
func Map(file *os.File, size int) (*File, error) {
	if size == 0 {
		return &File{unmap: func() error { return nil }}, nil
	}
	data, err := mapFile(file, size)
	if err != nil {
		return nil, &fs.PathError{Op: "mmap", Path: file.Name(), Err: err}
	}
	f := &File{data, sync.OnceValue(func() error { return unmap(data) })}
	runtime.AddCleanup(f, func(unmap func() error) { _ = unmap() }, f.unmap)
	return f, nil
}

// Close unmaps the file now.
func (f *File) Close() error { return f.unmap() }

// folioBytes bounds what Linux maps on one page fault. Reading data brings back its evicted neighbours that far.
const folioBytes = 2 << 20

// Evict drops the pages in and around data from memory, if it is a part of f. They are read again if they are touched.
func (f *File) Evict(data []byte) {
	offset := uintptr(unsafe.Pointer(unsafe.SliceData(data))) - uintptr(unsafe.Pointer(unsafe.SliceData(f.Data)))
	if offset < uintptr(len(f.Data)) && len(data) > 0 {
		start := int(offset) &^ (folioBytes - 1)
		end := (int(offset) + len(data) + folioBytes - 1) &^ (folioBytes - 1)
		evict(f.Data[start:min(end, len(f.Data))])
	}
	runtime.KeepAlive(f)
}
