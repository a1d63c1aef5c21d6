package cabi

import (
	"errors"
	"math"
	"strings"
	"sync"
	"testing"
)

type (
	apple struct{ seeds int }
	pear  struct{}
)

func TestHandles(t *testing.T) {
	stale := New(&apple{})
	if _, err := Free[pear](stale, "fruit"); err == nil {
		t.Error("an apple was freed as a pear")
	}
	if _, err := Free[apple](stale, "fruit"); err != nil {
		t.Fatal(err)
	}
	fresh := New(&apple{5})
	if a, err := Get[apple](fresh, "fruit"); err != nil || a.seeds != 5 || fresh.index() != stale.index() {
		t.Errorf("%#x after %#x gave %v, %v", fresh, stale, a, err)
	}
	for h, want := range map[Handle]string{0: "fruit is null", stale: "destroyed", New(&pear{}): "is a pear", 0x7f0000001000: "not made by", handleOf(0, 1<<23): "destroyed"} {
		if _, err := Get[apple](h, "fruit"); !errors.Is(err, ErrBadParam) || !strings.Contains(err.Error(), want) {
			t.Errorf("%#x gave %v, not %q", h, err, want)
		}
	}
}

func TestHandlesFromManyGoroutines(t *testing.T) {
	var group sync.WaitGroup
	for range 4 {
		group.Go(func() {
			handles := make([]Handle, 3000)
			for i := range handles {
				handles[i] = New(&apple{i})
			}
			for i, h := range handles {
				if a, err := Free[apple](h, "fruit"); err != nil || a.seeds != i {
					t.Errorf("handle %d gave %v, %v", i, a, err)
				}
			}
		})
	}
	group.Wait()
}

func TestDispatch(t *testing.T) {
	outcomes := []struct {
		call            func(*Call) error
		result, forward int
		text            string
	}{
		{func(*Call) error { return nil }, 0, 0, ""},
		{func(*Call) error { return Answer(600) }, 600, 0, ""},
		{func(*Call) error { return ErrForeign }, 3, 1, ""},
		{func(*Call) error { return Badf("%s", strings.Repeat("long", 1000)) }, 3, 0, "f: bad parameter: long"},
		{func(*Call) error { panic("oh") }, 5, 0, "f: internal error: oh"},
	}
	l := &Library{Key: "test", Status: func(_ *Call, err error) int32 { return map[bool]int32{false: 3, true: 5}[errors.Is(err, ErrInternal)] }}
	Register(l)
	for i, want := range outcomes {
		l.Functions = append(l.Functions, Function{Name: "f", Call: want.call})
		c := &Call{library: int32(Open("test")), function: int32(i), last: &lastError{}}
		Dispatch(c)
		if int(c.result) != want.result || int(c.forward) != want.forward || !strings.HasPrefix(c.LastError(), want.text) || (c.LastStatus() == 0) != (want.text == "") {
			t.Errorf("outcome %d: result %d, forward %d, last error %d %.40q", i, c.result, c.forward, c.LastStatus(), c.LastError())
		}
	}
	if Open("another build") != -1 {
		t.Error("an unknown key was opened")
	}
}

func TestArraysAreChecked(t *testing.T) {
	if values, err := Ints(&[]uint64{7, math.MaxUint64}[0], 2, "dims"); err != nil || values[0] != 7 || values[1] != math.MaxInt {
		t.Error(values, err)
	}
	for _, n := range []int{-1, 1, math.MaxInt} {
		if _, err := Slice[int32](nil, n, "dims"); !errors.Is(err, ErrBadParam) {
			t.Errorf("a null array of %d gave %v", n, err)
		}
	}
}
