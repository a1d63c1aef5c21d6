package npy

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/tenslet/tenslet"
)

func contents(t testing.TB, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return data
}

func fixtures(t testing.TB) []string {
	paths, err := filepath.Glob("testdata/*.npy")
	if err != nil || len(paths) == 0 {
		t.Fatalf("no fixtures: %v", err)
	}
	return paths
}

func expected(name string) (shape []int, values []float64) {
	switch name {
	case "scalar.npy":
		return nil, []float64{2.5}
	case "empty.npy":
		return []int{0, 3}, nil
	}
	for i := range 24 {
		if name == "b1.npy" {
			i %= 2
		}
		values = append(values, float64(i))
	}
	return []int{2, 3, 4}, values
}

func TestReadsWhatNumPyWritesAndWritesItBack(t *testing.T) {
	for _, path := range fixtures(t) {
		shape, want := expected(filepath.Base(path))
		copied := filepath.Join(t.TempDir(), "copy.npy")
		for _, from := range []string{path, copied} {
			x, err := Load(tenslet.CPU(), from)
			if err != nil {
				t.Fatal(err)
			}
			if got, err := tenslet.Read[float64](x); err != nil || !slices.Equal(got, want) || !slices.Equal(x.Shape(), shape) {
				t.Errorf("%s: got %v %v, %v", path, x, got, err)
			}
			if err := Save(copied, x); err != nil {
				t.Fatal(err)
			}
		}
	}
}

func TestWritesBF16AsFloat32(t *testing.T) {
	x, _ := tenslet.CPU().NewTensor(tenslet.NewDesc(tenslet.BF16, 1))
	var file bytes.Buffer
	if err := tenslet.Write(x, []float32{1}); err != nil {
		t.Fatal(err)
	}
	if err := Write(&file, x); err != nil {
		t.Fatal(err)
	}
	if text := file.String(); len(text) != 128+4 || !strings.Contains(text, "f4', 'fortran_order': False, 'shape': (1,), }") {
		t.Errorf("got %q", text)
	}
}

func TestRefusalsSayWhy(t *testing.T) {
	claiming := func(shape ...int) []byte { return header{descr: "<f8", shape: shape}.bytes() }
	for want, file := range map[string][]byte{
		`"<c8"`:               contents(t, "testdata/refused/complex.npy"),
		"structured":          contents(t, "testdata/refused/structured.npy"),
		`"|O"`:                contents(t, "testdata/refused/object.npy"),
		"too large":           contents(t, "testdata/refused/large.npy"),
		".npz":                contents(t, "testdata/refused/archive.npz"),
		"not a .npy file":     []byte("1,2,3"),
		"version 4.0":         []byte(magic + "\x04\x00"),
		"the limit is":        []byte(magic + "\x02\x00\xff\xff\xff\xff"),
		"needs 8796093022208": claiming(1<<20, 1<<20),
		"2^46":                claiming(1<<40, 1<<40),
		"negative":            claiming(-1),
		"rank 9":              claiming(1, 1, 1, 1, 1, 1, 1, 1, 1),
	} {
		if _, err := Read(tenslet.CPU(), bytes.NewReader(file)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want a mention of %s", err, want)
		}
	}
	whole := contents(t, "testdata/f4.npy")
	for length := range whole {
		if _, err := Read(tenslet.CPU(), bytes.NewReader(whole[:length])); err == nil || !strings.Contains(err.Error(), "truncated") {
			t.Fatalf("cut to %d bytes: %v", length, err)
		}
	}
}

func FuzzRead(f *testing.F) {
	for _, path := range fixtures(f) {
		f.Add(contents(f, path))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		x, err := Read(tenslet.CPU(), bytes.NewReader(data))
		if err != nil {
			return
		}
		var file bytes.Buffer
		if err := Write(&file, x); err != nil {
			t.Fatal(err)
		}
		if y, err := Read(tenslet.CPU(), &file); err != nil || !slices.Equal(x.Shape(), y.Shape()) || file.Len() != 0 {
			t.Errorf("%v came back as %v, %v", x, y, err)
		}
	})
}
