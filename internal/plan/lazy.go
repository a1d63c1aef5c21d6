package plan

import (
	"sync"
	"sync/atomic"
)

// Lazy is sync.OnceValues, except that it keeps no failure, since one such as a lack of memory may pass.
func Lazy[T any](create func() (T, error)) func() (T, error) {
	var (
		mu   sync.Mutex
		made atomic.Pointer[T]
	)
	return func() (T, error) {
		if value := made.Load(); value != nil {
			return *value, nil
		}
		mu.Lock()
		defer mu.Unlock()
		if value := made.Load(); value != nil {
			return *value, nil
		}
		value, err := create()
		if err == nil {
			made.Store(&value)
		}
		return value, err
	}
}
