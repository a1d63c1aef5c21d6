package diskcache

import (
	"crypto/sha256"
	"os"
)

// HeaderBytes is the number of bytes before the value in an entry's file.
const HeaderBytes = sha256.Size

// Delete removes key's entry.
func (s *Store) Delete(key []byte) error {
	if s.Path() == "" {
		return nil
	}
	return os.Remove(s.file(key))
}
