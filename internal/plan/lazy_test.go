package plan_test

import (
	"testing"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/plan"
)

func TestLazyKeepsOnlySuccess(t *testing.T) {
	calls := 0
	get := plan.Lazy(func() (int, error) {
		if calls++; calls == 1 {
			return 0, backend.ErrOutOfMemory
		}
		return calls, nil
	})
	for i, want := range []int{0, 2, 2} {
		if got, err := get(); got != want || (err != nil) != (i == 0) {
			t.Errorf("call %d gave %d, %v", i, got, err)
		}
	}
}
