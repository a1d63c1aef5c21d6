package diskcache

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
)

func TestDamagedEntriesAreMisses(t *testing.T) {
	t.Setenv("TENSLET_CACHE_DIR", filepath.Join(t.TempDir(), "new"))
	s, key := &Store{Name: "test-v1", MaxBytes: 1 << 20}, []byte("key")
	if err := s.Put(key, []byte("value")); err != nil {
		t.Fatal(err)
	}
	if value, ok := s.Get(key); !ok || string(value) != "value" {
		t.Fatalf("got %q, %v", value, ok)
	}
	whole, err := os.ReadFile(s.file(key))
	if err != nil {
		t.Fatal(err)
	}
	for length := range whole {
		if err := os.WriteFile(s.file(key), whole[:length], 0o600); err != nil {
			t.Fatal(err)
		}
		if _, ok := s.Get(key); ok {
			t.Fatalf("an entry cut to %d bytes was accepted", length)
		}
	}
}

func TestUnusableFolderIsAMiss(t *testing.T) {
	file := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(file, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	t.Setenv("TENSLET_CACHE_DIR", file)
	s := &Store{Name: "test-v1", MaxBytes: 1 << 20}
	if s.Put([]byte("key"), nil) == nil {
		t.Error("Put under a file succeeded")
	}
	if _, ok := s.Get([]byte("key")); ok {
		t.Error("Get under a file succeeded")
	}
}

func TestSizeStaysBounded(t *testing.T) {
	t.Setenv("TENSLET_CACHE_DIR", t.TempDir())
	s := &Store{Name: "test-v1", MaxBytes: 1000}
	for i := range 3*putsPerTrim + 1 {
		if err := s.Put(fmt.Append(nil, i), make([]byte, 68)); err != nil {
			t.Fatal(err)
		}
	}
	if _, total := s.Files(); total > s.MaxBytes+100 {
		t.Errorf("the store holds %d bytes", total)
	}
}
