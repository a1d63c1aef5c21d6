package ptx_test

import (
	"strings"
	"testing"

	"github.com/tenslet/tenslet/internal/ptx"
)

type params struct {
	Out   uint64
	Count int32
	Scale float32
}

func build(generate func(*ptx.Builder, *params)) (string, error) {
	p := new(params)
	b := ptx.New("k", ptx.Ampere, p)
	b.Threads = 32
	generate(b, p)
	k, err := b.Finish()
	return string(k.Text()), err
}

func TestText(t *testing.T) {
	text, err := build(func(b *ptx.Builder, p *params) {
		offset := b.Int(3).Mul(4).Add(-16) // folds
		b.When(b.Thread().Within(b.Param(&p.Count)), func() {
			ptx.Global(b.Param(&p.Out).Add(b.Thread().Add(offset).MulWide(4))).Plus(8).Store(b.Param(&p.Scale).Mul(0.5))
		})
	})
	if err != nil {
		t.Fatal(err)
	}
	for _, want := range []string{
		".target sm_80", ".b8 params[16]", "ld.param.s32 %r1, [params+8];", "setp.lt.u32 %p0, %r0, %r1;",
		"add.s32 %r3, %r2, -4;", "0f3F000000;", "@%p0 st.global.f32 [%d2+8], %r5;",
	} {
		if !strings.Contains(text, want) {
			t.Errorf("no %q in:\n%s", want, text)
		}
	}
}

func TestMistakesNameTheirLine(t *testing.T) {
	for want, generate := range map[string]func(*ptx.Builder, *params){
		"a f32 where a s32 is needed":   func(b *ptx.Builder, p *params) { b.Thread().Add(b.Param(&p.Scale)) },
		"not a Var":                     func(b *ptx.Builder, _ *params) { b.Thread().Set(1) },
		"the constant 4294967296":       func(b *ptx.Builder, _ *params) { b.Thread().Add(1 << 32) },
		"does not point into":           func(b *ptx.Builder, _ *params) { b.Param(new(int32)) },
		"control flow inside When":      func(b *ptx.Builder, _ *params) { b.When(b.Lane().Eq(0), func() { b.If(b.Lane().Eq(1), func() {}) }) },
		"a tensor map at offset 8 of t": func(b *ptx.Builder, p *params) { b.ParamAddress(&p.Count) },
	} {
		if _, err := build(generate); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "builder_test.go:") {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
