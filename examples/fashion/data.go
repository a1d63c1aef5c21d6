package main

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
)

const (
	side    = 28
	pixels  = side * side
	classes = 10
)

const howToGet = `Fashion-MNIST is not there. On Debian or Ubuntu, run
    sudo apt-get install dataset-fashion-mnist
or put the four *-ubyte.gz files of github.com/zalandoresearch/fashion-mnist
(under data/fashion) in a folder, and pass --data FOLDER`

// dataset is grey images, one byte a pixel, and the class of each.
type dataset struct{ images, labels []uint8 }

// loadDataset reads the part named "train" or "t10k".
func loadDataset(folder, part string) (d dataset, err error) {
	if d.images, err = readIDX(filepath.Join(folder, part+"-images-idx3-ubyte"), side, side); err != nil {
		return d, err
	}
	if d.labels, err = readIDX(filepath.Join(folder, part+"-labels-idx1-ubyte")); err != nil {
		return d, err
	}
	if len(d.images) != len(d.labels)*pixels || len(d.labels) == 0 {
		return d, fmt.Errorf("%s: %s has %d images and %d labels", folder, part, len(d.images)/pixels, len(d.labels))
	}
	if greatest := slices.Max(d.labels); greatest >= classes {
		return d, fmt.Errorf("%s: %s has label %d; there are %d classes", folder, part, greatest, classes)
	}
	return d, nil
}

// readIDX reads a file of byte arrays, each of the given shape, whether or not it is compressed.
func readIDX(path string, shape ...int) ([]uint8, error) {
	data, err := os.ReadFile(path + ".gz")
	if errors.Is(err, fs.ErrNotExist) {
		data, err = os.ReadFile(path)
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%w\n%s", err, howToGet)
	} else if err != nil {
		return nil, err
	}
	if unzipped, err := gzip.NewReader(bytes.NewReader(data)); err == nil {
		if data, err = io.ReadAll(io.LimitReader(unzipped, 1<<30)); err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
	}
	// The header is 0, 0, 8 for bytes, the rank, and each dimension in 32 bits.
	header := 8 + 4*len(shape)
	if len(data) < header || !bytes.HasPrefix(data, []byte{0, 0, 8, byte(1 + len(shape))}) {
		return nil, fmt.Errorf("%s is not an IDX file of bytes in %d dimensions", path, 1+len(shape))
	}
	size := int(binary.BigEndian.Uint32(data[4:]))
	for i, want := range shape {
		if got := int(binary.BigEndian.Uint32(data[8+4*i:])); got != want {
			return nil, fmt.Errorf("%s: dimension %d is %d, not %d", path, 1+i, got, want)
		}
		size *= want
	}
	if len(data)-header != size {
		return nil, fmt.Errorf("%s has %d bytes of data, and its header promises %d", path, len(data)-header, size)
	}
	return data[header:], nil
}

// gather fills batch with the examples at the given positions.
func (d dataset) gather(batch dataset, positions []int) {
	for i, at := range positions {
		copy(batch.images[i*pixels:], d.images[at*pixels:][:pixels])
		batch.labels[i] = d.labels[at]
	}
}
