// Package diskcache keeps small files that many processes share. Losing one
// costs only time, so a folder that is missing, read-only or full, and a file
// that is damaged, all read as misses.
//
// An entry's file is named by the SHA-256 of its key, and holds the SHA-256 of
// its key and value, then the value. It is written whole and renamed into place.
package diskcache

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
)

// Dir is the folder of all caches: TENSLET_CACHE_DIR, or tenslet in the user's
// cache folder. It is "" when there is neither.
func Dir() string {
	if dir := os.Getenv("TENSLET_CACHE_DIR"); dir != "" {
		return dir
	}
	if dir, err := os.UserCacheDir(); err == nil {
		return filepath.Join(dir, "tenslet")
	}
	return ""
}

// Store is one cache, in a folder of its own under Dir.
type Store struct {
	// Name is the folder's, and ends in the format's version, so that releases with different formats coexist.
	Name string
	// MaxBytes bounds the folder; the oldest entries go first.
	MaxBytes int64

	puts atomic.Int64
}

// Code holds compiled GPU kernels.
var Code = &Store{Name: "code-v1", MaxBytes: 256 << 20}

// putsPerTrim spreads the cost of listing the folder.
const putsPerTrim = 64

// Path is the store's folder, or "".
func (s *Store) Path() string {
	if dir := Dir(); dir != "" {
		return filepath.Join(dir, s.Name)
	}
	return ""
}

func (s *Store) file(key []byte) string {
	name := sha256.Sum256(key)
	return filepath.Join(s.Path(), hex.EncodeToString(name[:]))
}

func checksum(key, value []byte) []byte {
	hash := sha256.New()
	hash.Write(key)
	hash.Write(value)
	return hash.Sum(nil)
}

// Get returns the value stored for key.
func (s *Store) Get(key []byte) ([]byte, bool) {
	if s.Path() == "" {
		return nil, false
	}
	entry, err := os.ReadFile(s.file(key))
	if err != nil || len(entry) < sha256.Size {
		return nil, false
	}
	value := entry[sha256.Size:]
	return value, bytes.Equal(entry[:sha256.Size], checksum(key, value))
}

// Put stores a value. Callers may ignore the error.
func (s *Store) Put(key, value []byte) error {
	if s.Path() == "" {
		return errors.New("there is no cache folder; set TENSLET_CACHE_DIR")
	}
	if s.puts.Add(1)%putsPerTrim == 1 {
		s.trim()
	}
	return WriteFile(s.file(key), append(checksum(key, value), value...))
}

// WriteFile replaces a file in one step, making its folder if need be. Both are private to the user.
func WriteFile(path string, data []byte) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	partial, err := os.CreateTemp(filepath.Dir(path), "partial-*")
	if err != nil {
		return err
	}
	_, err = partial.Write(data)
	if err = errors.Join(err, partial.Close()); err == nil {
		err = os.Rename(partial.Name(), path)
	}
	if err != nil {
		return errors.Join(err, os.Remove(partial.Name()))
	}
	return nil
}

// Files lists the store's files, oldest first, and their total size.
func (s *Store) Files() (files []fs.FileInfo, bytes int64) {
	entries, _ := os.ReadDir(s.Path())
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && info.Mode().IsRegular() {
			files, bytes = append(files, info), bytes+info.Size()
		}
	}
	slices.SortFunc(files, func(a, b fs.FileInfo) int { return a.ModTime().Compare(b.ModTime()) })
	return files, bytes
}

// Clear removes the store's folder.
func (s *Store) Clear() error { return os.RemoveAll(s.Path()) }

func (s *Store) trim() {
	files, total := s.Files()
	for _, file := range files {
		if total > s.MaxBytes && os.Remove(filepath.Join(s.Path(), file.Name())) == nil {
			total -= file.Size()
		}
	}
}
