package main

import (
	"encoding/binary"
	"image/png"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// writeStripes writes a data set in which the class is the place of a bright stripe in noise.
func writeStripes(t *testing.T, folder, part string, count int) {
	images := binary.BigEndian.AppendUint32([]byte{0, 0, 8, 3}, uint32(count))
	images = append(images, 0, 0, 0, side, 0, 0, 0, side)
	labels := binary.BigEndian.AppendUint32([]byte{0, 0, 8, 1}, uint32(count))
	rng := rand.New(rand.NewPCG(uint64(count), 0))
	for range count {
		label := rng.IntN(classes)
		labels = append(labels, byte(label))
		for i := range pixels {
			if images = append(images, byte(rng.IntN(100))); i/side/3 == label {
				images[len(images)-1] += 150
			}
		}
	}
	for name, data := range map[string][]byte{"-images-idx3-ubyte": images, "-labels-idx1-ubyte": labels} {
		if err := os.WriteFile(filepath.Join(folder, part+name), data, 0o600); err != nil {
			t.Fatal(err)
		}
	}
}

func TestLearnsStripes(t *testing.T) {
	folder := t.TempDir()
	writeStripes(t, folder, "train", 1000)
	writeStripes(t, folder, "t10k", 130)
	o := options{data: folder, curve: filepath.Join(folder, "loss.png"), epochs: 4, limit: 1000}
	var out strings.Builder
	if err := run(o, &out); err != nil || !strings.HasSuffix(out.String(), "\ntest accuracy 100.0%\n") {
		t.Fatalf("%v\n%s", err, out.String())
	}
	curve, err := os.ReadFile(o.curve)
	if err != nil {
		t.Fatal(err)
	}
	if _, err := png.Decode(strings.NewReader(string(curve))); err != nil {
		t.Error(err)
	}
}

func TestBadDataIsExplained(t *testing.T) {
	folder := t.TempDir()
	if _, err := loadDataset(folder, "train"); err == nil || !strings.Contains(err.Error(), "apt-get install") {
		t.Errorf("with no files: %v", err)
	}
	writeStripes(t, folder, "train", 2)
	if err := os.Truncate(filepath.Join(folder, "train-images-idx3-ubyte"), 100); err != nil {
		t.Fatal(err)
	}
	if _, err := loadDataset(folder, "train"); err == nil || !strings.Contains(err.Error(), "promises 1568") {
		t.Errorf("with a short file: %v", err)
	}
}
