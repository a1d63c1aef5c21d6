package isa

import (
	"slices"
	"testing"
)

func TestChooseFallsBackToTheBest(t *testing.T) {
	sets := Supported()
	for _, s := range []Set{Portable, AVX2, AVX512, NEON} {
		want := sets[len(sets)-1]
		if slices.Contains(sets, s) {
			want = s
		}
		if got := choose(s.String()); got != want {
			t.Errorf("asking for %v gave %v, want %v", s, got, want)
		}
	}
}

func TestEachActivatesAndRestores(t *testing.T) {
	before := Active()
	var seen []Set
	for range Each() {
		seen = append(seen, Active())
	}
	for range Each() {
		break
	}
	if !slices.Equal(seen, Supported()) || Active() != before {
		t.Errorf("saw %v and ended on %v, want %v and %v", seen, Active(), Supported(), before)
	}
}
