package dense_test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/dense"
	"github.com/tenslet/tenslet/internal/cpu/isa"
	"github.com/tenslet/tenslet/internal/cpu/pointwise"
	"github.com/tenslet/tenslet/internal/cpu/ukernel"
	"github.com/tenslet/tenslet/internal/cpu/vec/vectest"
	"github.com/tenslet/tenslet/internal/cpu/workers"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/optest"
	"github.com/tenslet/tenslet/internal/plan"
)

// device has only this package's solvers, so that nothing can stand in for them.
type device struct {
	backend.Host
	solvers []backend.Solver
}

func (*device) Info() backend.Info          { return backend.Info{Kind: "cpu", HostMemory: true} }
func (d *device) Solvers() []backend.Solver { return d.solvers }

func newQueue(t testing.TB, threads int) *plan.Queue {
	q, err := plan.NewQueue(&device{solvers: dense.Solvers(workers.NewPool(threads))})
	return must(t, q, err)
}

func must[T any](t testing.TB, value T, err error) T {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
	return value
}

func parse(t testing.TB, problem string) ir.Op {
	op, err := ir.Parse(problem)
	return must(t, op, err)
}

// choices builds every choice for op, the planner's first.
func choices(t testing.TB, q *plan.Queue, op ir.Op) []*plan.Plan {
	best, err := plan.Select(q.Device, ir.GraphOf(op), plan.Options{Allow: backend.AnyMathMode})
	var plans []*plan.Plan
	for _, selection := range must(t, best, err).Alternatives() {
		p, err := selection.Build()
		plans = append(plans, must(t, p, err))
	}
	return plans
}

// verify holds every choice on every instruction set to one evaluation of the oracle. It returns the set and solver of each.
func verify(t *testing.T, q *plan.Queue, c optest.Case, data optest.Data) (checked []string) {
	t.Helper()
	op := parse(t, c.Problem)
	fixture, err := optest.NewFixture(q, op, c, data, 1)
	must(t, fixture, err)
	for set := range isa.Each() {
		if testing.Short() && set == isa.Portable && len(isa.Supported()) > 1 {
			continue // short runs are for emulators, and the portable kernels can be checked without one
		}
		for _, p := range choices(t, q, op) {
			if err := fixture.Check(p); err != nil {
				t.Errorf("%v, %v: %s: %v", set, p.ChoiceID, c.Problem, err)
			}
			checked = append(checked, fmt.Sprint(set, " ", p.ChoiceID.Solver))
		}
	}
	return checked
}

const (
	everyPass = "conv pass={forward|data|weights} "
	layout    = "{:nchw|:nhwc}"
)

// edges cross each boundary of the blocking with as little work as they can.
func edges() []optest.Case {
	both := func(t, x, w string) string { return fmt.Sprintf("x=%s[%s]%s w=%s[%s]%s", t, x, layout, t, w, layout) }
	return optest.Problems(optest.Large,
		// Several KC, NC and MC blocks, with partial sums under an epilogue that reads C.
		"matmul a={f32|f64|f16}[9,1100]{|:t} b={f32|f64|f16}[1100,21]{|:t} c={f32|f64|f16}[9,21] program=add(mul(x0,s0),mul(x1,s1)) scalars=?,? in=@c",
		"matmul a=f32[13,5] b=f32[5,2200]{|:const} c=f32[13,2200]{|:t} program=relu(add(add(x0,x1),x2)) in=f32[13,1],f32[2200]",
		"matmul a=f16[8,530]{|:t} b=f16[530,300] c=f32[8,300]{|:t}",
		"matmul a=bf16[101,530]:const b=bf16[530,9]{|:const} c=f32[101,9]",
		"matmul a=i8[7,2100] b=i8[2100,18]{|:t} c=i32[7,18]{|:t}",
		"matmul a=i8[13,{8|2100}] b=i8[{8|2100},70]:t{|:const} c={i32|f32}[13,70]",
		"conv x=i8[2,{8|24|72},5,27]:nhwc w=i8[18,{8|24|72},3,3]:nhwc pad=1 stride={1|2} {flip|dilation=2}",
		"conv x=i8[1,24,5,6]:nhwc w=i8[10,12,3,2]:nhwc pad=2 groups=2",
		"matmul a=f32[3,1,7,9] b=f32[5,9,70] program=relu(mul(add(x1,x0),s0)) scalars=? in=f32[3,5,1,70]",
		"matmul a={f32|f64}[40,8,8] b={f32|f64}[40,8,8]{|:t:const}",
		"matmul a={f32|f16}[50,{500|1100}]{|:const} b={f32|f16}[{500|1100},{17|68|130}]{|:t|:const} c=f32[50,{17|68|130}] program=add(x0,x1) in=@c",
		// A last panel of one vector, joined to the one before.
		"matmul a=f32[{7|30},{5|270}]{|:t} b=f32[{5|270},{19|56}]{|:const} c=f32[{7|30},{19|56}] program=relu(add(add(x0,x1),x2)) in=@c,f32[{7|30},1]",
		// Skinny GEMMs, and split-K.
		"matmul a={f32|f64|bf16}[{1|3|5},801] b={f32|f64|bf16}[801,{77|80|133}]{|:t}",
		"matmul a={f32|f64}[{1|2|3},{24|272}]{|:t} b={f32|f64}[{24|272},150] program=relu(add(x0,x1)) in={f32|f64}[150]",
		"matmul a={f16|bf16}[2,{1|7},96] b={f16|bf16}[2,96,70]:t",
		"matmul a=f32[2,{1|2},300] b=f32[2,300,67]{|:t} program=relu(add(x0,x1)) in=f32[67]",
		"matmul a=f32[{2|9},140] b=f32[140,80]:(512,1)",
		"conv pass=data x=f32[1,2,1,1] w=f32[3,2,2,2] stride=2 dilation=2 pad=1 program=add(x0,mul(i2,s0)) scalars=?",
		"matmul a=f32[90,211]{|:t} b=f32[211,{1|2}]",
		"matmul a={f32|f64|i8}[5,9001]:t b={f32|f64|i8}[9001,7]",
		"conv pass=weights "+both("f32", "3,5,40,41", "6,5,1,1")+" program=add(x0,x1) in=@w",
		// Many tiny products, one in each lane; long dot products.
		"conv pass=weights x=f32[3,37,{530|2100}] w=f32[{1|5},37,{1|2}]",
		"matmul a={f32|f64|f16}[150,{1|3},{2|5}]{|:t} b={f32|f64|f16}[150,{2|5},{1|4}]",
		"matmul a=f32[3,700,2,3] b=f32[3,700,3,2]:t c=f32[3,700,2,2]{|:t} program={relu(add(x0,x1))|mul(tanh(x0),add(i1,x1))} in=f32[2]",
		everyPass+both("f32", "1,140,2,3", "140,2,2,2")+" groups=70 pad=1",
		"matmul a={f32|f64|bf16}[2,{1|3},1101] b={f32|f64|bf16}[2,1101,{1|6}]{|:t}", "matmul a=f32[2,20011] b=f32[20011,3]{|:t}",
		// Panels that straddle images; stride-2 packing; few channels folded into the width; an index in a grouped epilogue.
		"conv "+both("f32", "3,4,9,11", "7,4,1,1")+" program=relu(add(add(x0,x1),x2)) in=f32[7,1,1],f32[3,7,9,11]"+layout,
		everyPass+both("{f32|f64|f16}", "1,3,4,71", "4,3,2,5")+" stride=2 pad=2 {flip|flip=false}",
		everyPass+both("f32", "2,4,7,9", "6,2,3,2")+" groups=2 stride=2,3 pad=1 program=add(mul(x0,i1),add(i0,mul(i2,i3)))",
		"conv pass=data "+both("f32", "2,{3|17},{8|9},37", "2,{3|17},{1|4|7},{1|4|7}")+" stride=2 pad={0|1|3}",
		"conv "+both("{f32|f16}", "2,3,5,{75|170}", "9,3,3,{3|4}")+" stride=1,{1|2} pad=1 program=relu(add(x0,x1)) in=f32[9,1,1]",
		"conv x=f32[1,3,3,330]:nhwc w=f32[{9|22},3,3,5]:nhwc stride=1,{1|2} pad={0|2}",
		"conv x={f32|bf16|i8}[1,20,3,30]:nhwc w={f32|bf16|i8}[9,20,3,5]:nhwc pad=0,2",
		everyPass+both("f32", "1,3,12,16", "20,3,4,4")+" stride=4",
		"conv pass=data "+both("f32", "1,2,7,11,13", "3,2,4,5,8")+" stride=3,4,{3|5} pad=1,2,3 {flip|flip=false} program=add(x0,mul(i3,add(i2,i4)))",
		// Strides, padding and dilation far larger than the tensors.
		everyPass+both("f32", "2,4,3,9000", "4,4,3,3")+" stride=2000000000,4000 pad=1",
		everyPass+both("f32", "2,4,5,5", "4,4,3,3")+" stride=1000000000,1 pad=1000000000,1",
		everyPass+both("f32", "2,4,5,5", "4,4,3,3")+" dilation=1,1000000000 pad=1,1000000000",
		everyPass+both("f32", "1,4,2,1", "4,4,3,3")+" stride={1|2} pad=9",
		"conv pass=data x=f32[2,3,{8|9},{7|37|70}] w=f32[2,3,3,{1|3}] stride=2 dilation=2,1 pad=2,0",
		// Taps that read only padding.
		"conv pass={forward|data} "+both("f32", "2,5,3,9", "4,5,5,3")+"{|:const} dilation=2,{6|12} pad=4,{6|12} stride={1|3} {flip|flip=false}",
		// Few channels in 3-D, and tiles of 1 to 3 rows.
		everyPass+both("{f32|f64}", "2,2,4,5,{3|21}", "{1|2|3},2,{1|3},3,3")+" pad=1 {flip|stride=2|dilation=2,1,1}",
		// Small groups.
		everyPass+both("f32", "2,24,6,{7|19}", "24,4,3,3")+" groups=6 pad=1 stride={1|2}",
		everyPass+both("{f64|bf16}", "3,15,5,8", "35,3,2,3")+" groups=5 pad=0,3 dilation=2,1 stride=2,1 flip",
		// Direct convolution: groups of about one vector, paired or not,
		// several to a task; phases with no taps; several KC and NC blocks.
		everyPass+both("f32", "2,144,5,6", "144,16,3,3")+" groups=9 pad=1 stride={1|2}",
		everyPass+both("f32", "1,40,4,9", "40,8,3,3")+" groups=5 pad=1",
		everyPass+both("f16", "3,28,{9|30},7", "26,14,2,3")+" groups=2 pad=3,0 stride=2,1 dilation=2,1 flip program=add(x0,i1)",
		everyPass+both("f32", "1,66,5,4", "67,66,3,3")+"{|:const} pad=1 stride=2",
		// Border pixels that skip their padding taps, in 3-D too.
		"conv pass={forward|data} "+both("f32", "1,32,8,14", "32,32,{1|3},3")+" pad={0|1},6 dilation=1,6",
		everyPass+both("f32", "1,18,4,3,8", "9,18,3,2,3")+" pad=1 stride={1|2,1,3} flip",
		// Winograd: partial tiles and vectors, several blocks of C, K and tiles, and any padding.
		everyPass+both("f32", "2,5,7,10", "17,5,3,3")+" stride={1|2} pad={0,2|1|4,3} {flip|flip=false}",
		everyPass+both("f16", "1,17,9,6", "5,17,3,3")+" stride={1|2} pad=1",
		everyPass+both("f32", "1,70,5,6", "4,70,3,3")+"{|:const} pad=1 program=relu(add(x0,s0)) scalars=?",
		everyPass+both("f32", "1,4,6,5", "70,4,3,3")+" pad=1 stride={1|2}",
		everyPass+both("f32", "3,4,19,75", "4,4,3,3")+" pad=1 {flip|flip=false}",
		everyPass+both("bf16", "1,12,7,8", "10,6,5,5")+" groups=2 pad=2",
		// Winograd in 3-D, and along one axis of an image.
		everyPass+both("f32", "2,5,4,7,6", "9,5,{1|3},3,3")+" pad=1 {flip|stride=2,1,1|stride=1,2,2|dilation=2,1,1}",
		everyPass+both("f32", "1,8,3,5,7", "8,4,5,5,5")+"{|:const} pad=2 groups=2 program=add(x0,i2)",
		"conv pass={forward|data} x=f32[{1|2},6,5,3,9]"+layout+" w=f32[7,6,{3,1,1] pad=1,0,0|1,1,7] pad=0,0,3|1,3,1] pad=0,2,0} program=relu(x0)",
		"conv x=f32[1,530,4,4]:nhwc w=f32[5,530,3,3]:const program=tanh(x0)",
	)
}

// Each algorithm, whole and in segments; inputs read in place and staged; several blocks of phases, tiles, C and K.
func TestWinograd1D(t *testing.T) {
	const passes = "conv pass={forward|data} "
	q := newQueue(t, 3)
	for i, c := range optest.Problems(optest.Large,
		passes+"x=f32[2,5,31]"+layout+" w=f32[17,5,{3|4|5|6|7|11|20}] pad=3 {flip|dilation=1}",
		passes+"x=f32[1,16,900]:nhwc w=f32[4,16,{3|9}]:const dilation={1|3|17} pad=4",
		passes+"x={f16|bf16}[2,12,50]"+layout+" w={f16|bf16}[10,6,7] groups=2 dilation=2 pad=9 flip",
		passes+"x=f32[1,350,11]:nhwc w=f32[70,350,{3|9}]{|:nhwc:const} pad=1 program=add(tanh(x0),mul(i1,i2))",
		passes+"x=f32[2,8,300]"+layout+" w=f32[1,8,7] pad=3 program=tanh(x0)",
		passes+"x=f32[2,4,5]"+layout+" w=f32[4,4,3] dilation={7|1000000000} pad={7|1000000000}",
		"conv x=f32[2,8,41]:nhwc w=f32[24,8,5] y=f32[2,24,41]"+layout+" dilation=3 pad=6 program=relu(add(add(x0,x1),x2)) in=f32[24,1],@y",
	) {
		if (!testing.Short() || i%3 == 0) && !slices.Contains(verify(t, q, c, optest.Reals), fmt.Sprint(isa.Active(), " cpu.winograd")) {
			t.Errorf("%s did not reach cpu.winograd", c.Problem)
		}
	}
}

func TestEdges(t *testing.T) {
	q := newQueue(t, 3)
	var checked []string
	for i, c := range edges() {
		if strings.Contains(c.Problem, "pass=weights") {
			c.Problem = strings.ReplaceAll(c.Problem, ":const", "")
		}
		if !testing.Short() || i%7 == 0 {
			checked = append(checked, verify(t, q, c, optest.Reals)...)
		}
	}
	for _, set := range isa.Supported() {
		for _, solver := range q.Device.Solvers() {
			// These need other solvers, VNNI or byte products, so each has a test of its own.
			tested := slices.Contains([]string{"cpu.quads", "cpu.subpixel", "cpu.zero-fill", "cpu.dot"}, solver.Name)
			if !testing.Short() && !tested && !slices.Contains(checked, fmt.Sprint(set, " ", solver.Name)) {
				t.Errorf("no case reached %s on %v", solver.Name, set)
			}
		}
	}
}

func TestSubpixel(t *testing.T) {
	vectest.Solvers{Prefixes: []string{"cpu.subpixel"}}.Check(t,
		"conv pass=data x={f32|f16}[2,5,{32|35}]"+layout+" w={f32|f16}[7,5,8]{|:nhwc:const} stride=4 pad={0|2|7}",
		"conv pass=data x=f64[1,3,20] w=f64[4,3,{2|6}] stride=2 pad=1 program=add(mul(x0,i2),mul(x1,s0)) scalars=? in=@x")
}

func TestZeroFill(t *testing.T) {
	vectest.Solvers{Prefixes: []string{"cpu.zero-fill"}}.Check(t,
		"conv pass=data x={f32|f16}[2,6,{8,8|7,9}]"+layout+" w={f32|f16}[4,{6,1,1]|3,1,1] groups=2} stride={2|1,3}",
		"conv pass=data x=f64[1,3,5,5,7] w=f64[4,3,1,1,1] stride=3")
}

func TestIntegerAccumulatorsWrap(t *testing.T) {
	for _, layout := range []string{"", ":t"} {
		verify(t, newQueue(t, 2), optest.Case{
			Problem: "matmul a=i8[1,140000] b=i8[140000,2]" + layout,
			Data:    map[string][]float64{"a": {-128}, "b": {-128, 127}},
			Want:    map[string][]float64{"c": {140000*128*128 - 1<<32, -140000*128*127 + 1<<32}},
		}, optest.Integers)
	}
}

func TestInt8OperandsAreReorderedForVNNI(t *testing.T) {
	pool := workers.NewPool(2)
	q, err := plan.NewQueue(&device{solvers: append(dense.Solvers(pool), pointwise.Solvers(pool)...)})
	must(t, q, err)
	for _, c := range optest.Problems(optest.Large,
		"matmul a=i8[2,9,12]{|:t} b=i8[2,12,20] c={i32|f32}[2,9,20]", "conv x=i8[2,16,5,6] w=i8[6,8,3,3]"+layout+" groups=2 pad=1",
	) {
		reorders := func(p *plan.Plan) bool { return strings.HasPrefix(p.ChoiceID.String(), "cpu.quads") }
		if offered := slices.ContainsFunc(choices(t, q, parse(t, c.Problem)), reorders); offered != (ukernel.ForVNNI() != nil) {
			t.Errorf("%s: cpu.quads is offered: %v", c.Problem, offered)
		}
		verify(t, q, c, optest.Integers)
	}
}

func TestCommonTableOnEverySet(t *testing.T) {
	q, rng := newQueue(t, 2), rand.New(rand.NewPCG(1, 2))
	for _, family := range optest.Families()[:2] {
		for _, c := range family.Cases {
			if c.Size == optest.Small && (!testing.Short() || rng.IntN(6) == 0) {
				verify(t, q, c, optest.Integers)
			}
		}
		for range map[bool]int{false: 120, true: 15}[testing.Short()] {
			verify(t, q, optest.Case{Problem: family.Random(rng)}, optest.Reals)
		}
	}
}

// These are too large to run, but every choice must build.
func TestLopsidedProblemsArePlanned(t *testing.T) {
	q, rng := newQueue(t, 64), rand.New(rand.NewPCG(5, 6))
	size := func() int { return optest.OneOf(rng, 1, 3, 17, 64, 1000, 4096) }
	for range 150 {
		taps, channels := optest.OneOf(rng, 1, 3, 3, 5), size()
		conv := fmt.Sprintf("conv pass=%v x=f32[%d,%d,%d,%d]%s w=f32[%d,%d,%d,%d] stride=%d pad=2", ir.Pass(rng.IntN(3)),
			optest.OneOf(rng, 1, 300), channels, size(), size(), optest.OneOf(rng, "", ":nhwc"), size(), channels, taps, taps, 1+rng.IntN(2))
		k := size() * size()
		for _, problem := range []string{conv, fmt.Sprintf("matmul a=f64[%d,%d] b=f64[%[2]d,%d]:t", size(), k, size()*size())} {
			if !slices.ContainsFunc(choices(t, q, parse(t, problem)), func(p *plan.Plan) bool { return p.Workspace == 0 && p.MathMode == 0 }) {
				t.Errorf("%s has no exact choice that needs no workspace", problem)
			}
		}
	}
}

// operands holds random float32s for each of an operation's buffers.
type operands struct {
	plan.Args
	result []byte
}

func randomOperands(op ir.Op) *operands {
	o, rng := &operands{}, rand.New(rand.NewPCG(3, 4))
	for _, operand := range ir.Operands(op) {
		data := make([]float32, operand.Span())
		for i := range data {
			data[i] = 2*rng.Float32() - 1
		}
		if o.Buffers = append(o.Buffers, unsafe.Pointer(&data[0])); operand.Written {
			o.result = unsafe.Slice((*byte)(unsafe.Pointer(&data[0])), operand.Bytes())
		}
	}
	return o
}

// layers are large enough to be cut up among threads.
func layers() []optest.Case {
	return optest.Problems(optest.Large,
		everyPass+"x=f32[3,72,20,20]"+layout+" w=f32[136,72,{1|3},{1|3}]"+layout+" pad={0|1} stride={1|2}",
		everyPass+"x=f32[2,64,20,20]"+layout+" w=f32[64,4,3,3]"+layout+" pad=1 groups=16",
		"conv x=f32[2,40,500]"+layout+" w=f32[136,40,11] dilation=3",
		"matmul a=f32[{1|3|200},700] b=f32[700,450]{|:t|:const} program=relu(add(x0,x1)) in=f32[450]",
		"conv x=f32[1,3,4,60]:nhwc w=f32[200,3,3,3]:nhwc", "matmul a=f32[2,{1|3},90000] b=f32[2,90000,2]", "matmul a=f32[9000,3,3] b=f32[9000,3,3]",
		"matmul a=f32[30,40000] b=f32[40000,40]:t",
	)
}

func TestSameBitsOnAnyThreads(t *testing.T) {
	if testing.Short() {
		t.Skip("too slow under emulation")
	}
	queues := []*plan.Queue{newQueue(t, 1), newQueue(t, 2), newQueue(t, 13)}
	for _, c := range layers() {
		op := parse(t, c.Problem)
		o, want := randomOperands(op), map[string][]byte{}
		for _, q := range queues {
			for i, p := range choices(t, q, op) {
				clear(o.result)
				must(t, p, q.Run(p, &o.Args))
				names := []string{p.ChoiceID.String(), "the planner's choice"}
				for _, name := range names[:2-min(i, 1)] {
					if want[name] == nil {
						want[name] = slices.Clone(o.result)
					}
					if !bytes.Equal(o.result, want[name]) {
						t.Errorf("%s: %s gives other bits on other threads", c.Problem, name)
					}
				}
			}
		}
	}
}

func TestLaunchAllocatesNothing(t *testing.T) {
	q := newQueue(t, 1)
	cases := layers()
	if testing.Short() {
		cases = cases[:3]
	}
	for _, c := range cases {
		op := parse(t, c.Problem)
		o := randomOperands(op)
		for _, p := range choices(t, q, op) {
			if n := testing.AllocsPerRun(1, func() { must(t, p, q.Run(p, &o.Args)) }); n != 0 {
				t.Errorf("%s: %v allocates %v times", c.Problem, p.ChoiceID, n)
			}
		}
	}
}
