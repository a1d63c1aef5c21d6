package compare

import (
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"testing"
	"unsafe"

	"github.com/tenslet/tenslet/internal/cabi/handover"
	"github.com/tenslet/tenslet/internal/cabi/report"
	"github.com/tenslet/tenslet/internal/devices"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/plan"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

var fixture = Entry{
	Key:    Key{Device: "a GPU", MathMode: "exact", Problem: "matmul a=f32[2,3] b=f32[3,4] c=f32[2,4]", Kernel: "cuda.gemm/128x128", Revision: 1},
	Vendor: "libcublasLt.so.13 130100", Seconds: 5e-5, VendorSeconds: 2e-5, Agreed: true,
}

func TestStoredWinnersKeepOpening(t *testing.T) {
	directory := t.TempDir()
	if err := os.CopyFS(directory, os.DirFS("testdata")); err != nil {
		t.Fatal(err)
	}
	t.Setenv("TENSLET_CACHE_DIR", directory)
	if e, ok := load(fixture.Key); !ok || e != fixture || !e.VendorWins() {
		t.Errorf("the fixture reads as %+v, %v", e, ok)
	}
	revised := fixture.Key
	revised.Revision++
	if _, ok := load(revised); ok {
		t.Error("an entry outlived its solver's revision")
	}
}

func TestOnlyAClearWinCounts(t *testing.T) {
	for _, e := range []Entry{{Seconds: 1.05e-3, VendorSeconds: 1e-3, Agreed: true}, {Seconds: 4e-6, VendorSeconds: 2e-6, Agreed: true}, {Seconds: 2, VendorSeconds: 1}} {
		if e.VendorWins() {
			t.Errorf("the vendor wins %+v", e)
		}
	}
}

type runner struct{ *plan.Queue }

func (runner) OutsideCapture(work func() error) error { return work() }
func (r runner) Do(use func(*plan.Queue) error) error { return use(r.Queue) }

// TestVerdicts compares a matmul with rivals that sum in another order, and then spoil the result in some way.
func TestVerdicts(t *testing.T) {
	const k = 4096
	q := must(plan.NewQueue(must(devices.Open("cpu"))))
	p := must(plan.Compile(q.Device, ir.GraphOf(ir.AssignBuffers(must(ir.Parse("matmul a=f32[2,4096] b=f32[4096,1]")))), plan.Options{}))
	random := rand.New(rand.NewPCG(1, 2))
	a, ordinary, ones := make([]float32, 2*k), make([]float32, k), slices.Repeat([]float32{1}, k)
	for i := range k {
		// Each row of a sums to 0, so its product with the ones is all rounding.
		a[i/(k/2)*k+i%(k/2)], ordinary[i] = float32(random.NormFloat64()), float32(random.NormFloat64())
		a[i/(k/2)*k+i%(k/2)+k/2] = -a[i/(k/2)*k+i%(k/2)]
	}
	for name, c := range map[string]struct {
		b         []float32
		spoil     func(y []float32, sums [2]float32)
		disagrees bool
	}{
		"right":               {ordinary, func(y []float32, s [2]float32) { y[0], y[1] = s[0], s[1] }, false},
		"cancelling":          {ones, func(y []float32, s [2]float32) { y[0], y[1] = s[0], s[1] }, false},
		"partly left alone":   {ordinary, func(y []float32, s [2]float32) { y[0] = s[0] }, false},
		"a thousandth off":    {ordinary, func(y []float32, s [2]float32) { y[0], y[1] = 1.001*s[0], 1.001*s[1] }, true},
		"cancelling, but off": {ones, func(y []float32, s [2]float32) { y[0], y[1] = s[0], s[1]+1 }, true},
		"zeros":               {ordinary, func(y []float32, _ [2]float32) { clear(y) }, true},
		"NaN":                 {ordinary, func(y []float32, s [2]float32) { y[0], y[1] = s[0], float32(math.NaN()) }, true},
		"accumulates":         {ordinary, func(y []float32, s [2]float32) { y[0], y[1] = y[0]+s[0], s[1] }, true},
	} {
		y, before := []float32{7, 0}, slices.Clone(a)
		trial := &trial{runner: runner{q}, device: q.Device, plan: p, args: plan.Args{Buffers: []unsafe.Pointer{unsafe.Pointer(&a[0]), unsafe.Pointer(&c.b[0]), unsafe.Pointer(&y[0])}}}
		var got report.Comparison
		err := trial.measure(handover.Rival{Run: func() error {
			var sums [2]float32
			for i, x := range slices.Backward(a) {
				sums[i/k] += x * c.b[i%k]
			}
			c.spoil(y, sums)
			return nil
		}}, &got)
		if err != nil || got.Disagrees() != c.disagrees || got.Seconds <= 0 || got.VendorSeconds <= 0 || name == "cancelling" && got.Difference < 0.01 {
			t.Errorf("%s: %+v, %v", name, got, err)
		}
		if y[0] != 7 || y[1] != 0 || !slices.Equal(a, before) {
			t.Errorf("%s: the program's buffers were changed", name)
		}
	}
}

func TestBoundsFollowTheRoundingsThatCanHappen(t *testing.T) {
	for _, c := range []struct {
		problem     string
		tf32        bool
		output      ir.DType
		least, most float64
	}{
		{"matmul a=f32[8,8] b=f32[8,8]", false, ir.F32, 1e-5, 2e-4},
		{"matmul a=f32[8,8] b=f32[8,8]", true, ir.F32, 1e-3, 4e-3},
		{"matmul a=e4m3[8,8] b=e4m3[8,8] c=f32[8,8]", false, ir.F32, 1e-2, 4e-2},
		{"matmul a=e4m3[8,8] b=e4m3[8,8] c=e4m3[8,8]", false, ir.E4M3, 0.125, 0.16},
	} {
		if bound := boundOf(c.output, roundoff(ir.GraphOf(must(ir.Parse(c.problem))), c.tf32)); bound < c.least || bound > c.most {
			t.Errorf("%+v: the bound is %g", c, bound)
		}
	}
}

func TestStatisticsOfPaddedRowsDoNotCount(t *testing.T) {
	bytesOf := func(x ...float32) []byte { return unsafe.Slice((*byte)(unsafe.Pointer(&x[0])), 4*len(x)) }
	o, ours, theirs := ir.Operand{Tensor: &ir.Tensor{Desc: ir.Packed(ir.F32, 3)}}, bytesOf(1, 0, float32(math.Inf(-1))), bytesOf(1, float32(math.Inf(-1)), 0)
	for _, padded := range []bool{false, true} {
		if d := differ(o, ours, theirs, nil, padded); d.unbounded == padded || !padded && d.worst != [2]float64{math.Inf(-1), 0} {
			t.Errorf("with padding %v: %+v", padded, d)
		}
	}
}

func TestOnlyStatisticsHavePaddedRows(t *testing.T) {
	a := must(ir.Parse("attention q=f32[2,3,5,8] k=f32[2,3,7,8] v=f32[2,3,7,8] querylengths=i32[2]")).(*ir.Attention)
	if g := ir.GraphOf(a); !hasPaddedRows(g, a.StatisticsDesc()) || hasPaddedRows(g, a.O.Desc) {
		t.Error("−∞ must be ignored in the statistics, and not in O")
	}
}
