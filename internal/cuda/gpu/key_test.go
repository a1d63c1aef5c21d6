package gpu

import (
	"fmt"
	"math"
	"testing"
)

func TestRememberedKeysAreThePrintedOnes(t *testing.T) {
	type config struct {
		a, b  []int
		name  string
		value float64
		other any
	}
	type twin config
	configs := []any{
		config{}, twin{}, config{a: []int{1}}, config{b: []int{1}}, config{a: []int{0}}, config{name: "\x00"},
		config{value: math.Copysign(0, -1)}, config{other: 1}, config{other: 2}, struct{ x, y float64 }{}, struct{ x, y float64 }{y: math.Copysign(0, -1)},
		[2][]bool{{true}}, [2][]bool{1: {true}}, [2]string{"ab"}, [2]string{"a", "b"},
	}
	for _, c := range append(configs, configs...) {
		if got, want := keyOf(c), fmt.Sprintf("%T%+v", c, c); got != want {
			t.Errorf("the key of %s is %s", want, got)
		}
	}
}
