package expr

import (
	"math"
	"reflect"
	"strings"
	"testing"
)

func TestTextRoundTrips(t *testing.T) {
	for _, text := range []string{"x0", "max(add(x0,x1),0)", "t0=add(x0,s1);mul(t0,sigmoid(t0));neg(t0)", "select(lt(i0,i1),-Inf,1e-07)"} {
		p, err := Parse(text)
		if err != nil || p.String() != text {
			t.Errorf("%s became %s, %v", text, p, err)
		}
	}
}

func TestEqualFormulasGiveEqualPrograms(t *testing.T) {
	var b Builder
	b.Input(7).Apply(Exp) // dead
	second := b.Input(1)
	built := b.Program(b.Input(0).Add(second).ReLU())
	if parsed, err := Parse("relu(add(x0,x1))"); err != nil || !reflect.DeepEqual(built, parsed) {
		t.Errorf("built %+v, parsed %+v, %v", built, parsed, err)
	}
}

func TestBadTextIsRefused(t *testing.T) {
	deep := strings.Repeat("neg(", 1e4) + "x0" + strings.Repeat(")", 1e4)
	for _, text := range []string{"", "add(x0)", "add(x0,x1", "x0)", "y0", "frob(x0)", "const(1)", "x-1", deep} {
		if p, err := Parse(text); err == nil {
			t.Errorf("%.20q parsed as %s", text, p)
		}
	}
}

func TestValidateCountsOperands(t *testing.T) {
	p, _ := Parse("add(x1,mul(s0,i2))")
	if err := p.Validate(2, 1, 3, 1); err != nil {
		t.Error(err)
	}
	for _, counts := range [][4]int{{1, 1, 3, 1}, {2, 0, 3, 1}, {2, 1, 2, 1}, {2, 1, 3, 2}} {
		if p.Validate(counts[0], counts[1], counts[2], counts[3]) == nil {
			t.Errorf("%v passed", counts)
		}
	}
}

func TestApplyAtTheEdges(t *testing.T) {
	for _, c := range []struct {
		op         Op
		a, b, want float64
	}{
		{Max, math.Inf(1), math.NaN(), math.NaN()}, {Min, math.NaN(), math.Inf(-1), math.NaN()}, {Mod, -7, 4, -3},
		{Exp, 709.5, 0, 1.3549863193146328e308}, {Log, 0x1p-1070, 0, -1070 * math.Ln2}, {Pow, 0x1p-1070, 0.5, 0x1p-535},
		{Pow, 1 + 0x1p-30, 1e11, 2.797856808108821e+40}, {Pow, 0x1p-40 - 1, -(1<<45 + 1), -78962960183901.58},
		{Pow, 1.0001, 54321.5, 228.5782061422307}, {Pow, 1 + 0x1p-52, 0x1p61, 2.2844135865396268e+222},
	} {
		got := c.op.Apply(c.a, c.b, 0)
		if math.IsNaN(got) != math.IsNaN(c.want) || math.Abs(got-c.want) > 1e-14*math.Abs(c.want) {
			t.Errorf("%v(%g, %g) = %g, want %g", c.op, c.a, c.b, got, c.want)
		}
	}
}
