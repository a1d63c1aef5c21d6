package opgraph

import (
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"github.com/tenslet/tenslet/internal/graph"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/plan"
	"github.com/tenslet/tenslet/internal/reduction"
	"github.com/tenslet/tenslet/internal/ref"
)

// builder builds graphs of packed tensors, and holds the values of the non-virtual ones.
type builder struct {
	*testing.T
	nodes    []Node
	external []*Tensor
	values   map[int64][]float64
}

func newBuilder(t *testing.T) *builder { return &builder{T: t, values: map[int64][]float64{}} }

func (b *builder) virtual(dims ...int) *Tensor {
	uid := int64(len(b.values))
	b.values[uid] = nil
	return &Tensor{Desc: ir.Packed(ir.F32, dims...), UID: uid, Virtual: true}
}

// input has the given values, or random ones.
func (b *builder) input(element ir.DType, dims []int, values ...float64) *Tensor {
	t := b.virtual(dims...)
	t.Type, t.Virtual = element, false
	for random := rand.New(rand.NewPCG(2, uint64(t.UID))); len(values) < t.Count(); {
		values = append(values, random.NormFloat64())
	}
	b.external, b.values[t.UID] = append(b.external, t), values
	return t
}

func (b *builder) floats(dims ...int) *Tensor { return b.input(ir.F32, dims) }

func (b *builder) number(x float64) *Tensor {
	t := b.input(ir.F32, []int{1, 1, 1, 1}, x)
	t.ByValue = true
	return t
}

func (b *builder) add(nodes ...Node) { b.nodes = append(b.nodes, nodes...) }

func (b *builder) apply(op Operator, in ...*Tensor) *Tensor {
	shape := in[0].Shape()
	for _, t := range in {
		shape, _ = ir.BroadcastShape(shape, t.Shape())
	}
	in = append(in, nil, nil)
	p := &Pointwise{Op: op, X: in[0], B: in[1], T: in[2], Y: b.virtual(shape...), Alpha1: 1, Alpha2: 1}
	b.add(p)
	return p.Y
}

func (b *builder) index(like *Tensor, axis int) *Tensor {
	y := b.virtual(like.Shape()...)
	y.Type = ir.I32
	b.add(&Pointwise{Op: Index, X: like, Y: y, Axis: axis, Alpha1: 1, Alpha2: 1})
	return y
}

func (b *builder) reduce(kind reduction.Kind, x, y *Tensor) *Tensor {
	b.add(&Reduction{kind, x, y})
	return y
}

func (b *builder) transposed(x *Tensor) *Tensor {
	y := b.virtual()
	y.Desc = x.transpose().Desc
	b.add(&Reshape{X: x, Y: y})
	return y
}

// output makes a tensor non-virtual.
func (b *builder) output(t *Tensor) *Tensor {
	t.Virtual, b.external, b.values[t.UID] = false, append(b.external, t), make([]float64, t.Count())
	return t
}

func (b *builder) translate() *Program {
	b.Helper()
	nodes := slices.Clone(b.nodes)
	slices.Reverse(nodes)
	p, err := Translate(nodes)
	if err != nil {
		b.Fatal(err)
	}
	return p
}

func (b *builder) pack() *Pack {
	pack := &Pack{}
	for _, t := range b.external {
		at := unsafe.Pointer(&make([]uint64, t.Count())[0])
		for i, v := range b.values[t.UID] {
			t.Type.Store(unsafe.Add(at, i*t.Type.Size()), v)
		}
		pack.UIDs, pack.Pointers = append(pack.UIDs, t.UID), append(pack.Pointers, at)
	}
	return pack
}

// run runs p on the oracle, and returns the values of the non-virtual tensors.
func (b *builder) run(p *Program) map[int64][]float64 {
	b.Helper()
	pack, device := b.pack(), ref.Device()
	buffers, scalars, errBind := p.Bind(pack, nil, nil)
	built, errPlan := plan.Compile(device, p.Graph, plan.Options{})
	queue, errQueue := plan.NewQueue(device)
	if err := errors.Join(errBind, errPlan, errQueue); err != nil {
		b.Fatal(err)
	}
	if err := queue.Run(built, &plan.Args{Buffers: buffers, Scalars: scalars}); err != nil {
		b.Fatal(err)
	}
	after := map[int64][]float64{}
	for i, t := range b.external {
		for j := range t.Count() {
			after[t.UID] = append(after[t.UID], t.Type.Load(unsafe.Add(pack.Pointers[i], j*t.Type.Size())))
		}
	}
	return after
}

func (b *builder) expect(what string, got, want []float64) {
	b.Helper()
	if !slices.EqualFunc(got, want, func(g, w float64) bool { return g == w || math.Abs(g-w) < 1e-4 }) {
		b.Errorf("%s is\n%.4g, not\n%.4g", what, got, want)
	}
}

// PyTorch declares the virtual tensors of an f64 convolution's epilogue as f32, and gives z an alpha of 0 if it has none.
func TestAFusedF64ConvolutionKeepsItsPrecision(t *testing.T) {
	for _, alpha := range []float64{0, 1} {
		b := newBuilder(t)
		f64 := func(value float64) *Tensor { return b.input(ir.F64, []int{1, 1, 1, 1}, value) }
		product, sum, ones := b.virtual(1, 1, 1, 1), b.virtual(1, 1, 1, 1), ir.Spatial{1, 1}
		b.add(&Conv{X: f64(1 + 0x1p-40), W: f64(1), Y: product, Window: ir.Window{Stride: ones, Dilation: ones}, Alpha: 1},
			&Pointwise{Op: Add, X: product, B: f64(2), Y: sum, Alpha1: 1, Alpha2: alpha})
		y := b.output(b.apply(Abs, b.apply(Add, sum, f64(4))))
		y.Type = ir.F64
		p := b.translate()
		fused, err := graph.Compile(p.Graph, graph.Options{})
		if err != nil {
			t.Fatal(err)
		}
		p.Graph = fused.Graph
		if got, want := b.run(p)[y.UID][0], 5+2*alpha+0x1p-40; got != want {
			t.Errorf("with an alpha of %v, y is %v, want %v", alpha, got, want)
		}
	}
}

func TestSmallGraphs(t *testing.T) {
	row := func(b *builder, values ...float64) *Tensor { return b.input(ir.F32, []int{1, len(values)}, values...) }
	for name, c := range map[string]struct {
		build func(b *builder) *Tensor
		want  []float64
	}{
		"an operand scaled by 0 has no effect": {func(b *builder) *Tensor {
			y, unwritten := b.virtual(1, 3), row(b, math.NaN(), math.Inf(1), 7)
			b.add(&Pointwise{Op: Add, X: row(b, 1, 2, 3), B: unwritten, Y: y, Alpha1: 2, Alpha2: 0})
			return y
		}, []float64{2, 4, 6}},
		"nor has a virtual one": {func(b *builder) *Tensor {
			y, logarithms := b.virtual(1, 2), b.apply(Log, row(b, -1, 0))
			b.add(&Pointwise{Op: Sub, X: logarithms, B: row(b, 1, 2), Y: y, Alpha1: 0, Alpha2: 3})
			return y
		}, []float64{-3, -6}},
		"concat": {func(b *builder) *Tensor {
			y := b.virtual(1, 3)
			b.add(&Concat{In: []*Tensor{b.apply(Neg, row(b, 1)), row(b, 2, 3)}, Y: y, Axis: 1})
			return y
		}, []float64{-1, 2, 3}},
		"transpose": {func(b *builder) *Tensor {
			return b.apply(Identity, b.transposed(b.input(ir.F32, []int{2, 3}, 1, 2, 3, 4, 5, 6)))
		}, []float64{1, 4, 2, 5, 3, 6}},
		"reshape with gaps": {func(b *builder) *Tensor {
			gaps, y := *b.input(ir.F32, []int{2, 3}, 1, 2, 3, 4, 5, 6), b.virtual(4)
			gaps.Dims[1] = 2
			b.add(&Reshape{X: &gaps, Y: y})
			return y
		}, []float64{1, 2, 4, 5}},
		"logical reshape": {func(b *builder) *Tensor {
			y := b.virtual(6)
			b.add(&Reshape{X: b.input(ir.F32, []int{2, 3}, 1, 2, 3, 4, 5, 6).transpose(), Y: y, Logical: true})
			return y
		}, []float64{1, 4, 2, 5, 3, 6}},
		"slice of a transpose": {func(b *builder) *Tensor {
			turned, y := b.virtual(4, 2), b.virtual(2, 1)
			b.add(&Transpose{X: b.input(ir.F32, []int{2, 4}, 1, 2, 3, 4, 5, 6, 7, 8), Y: turned, Order: []int{1, 0}},
				&Slice{X: turned, Y: y, Start: []int{1, 1}, Limit: []int{4, 2}, Step: []int{2, 1}})
			return y
		}, []float64{6, 8}},
		"floored remainder": {func(b *builder) *Tensor { return b.apply(FloorMod, row(b, 7, -7, 7, -7, -6), row(b, 3, 3, -3, -3, 3)) }, []float64{1, 2, -2, -1, 0}},
		"rope": {func(b *builder) *Tensor {
			y := b.virtual(1, 1, 2, 3)
			b.add(&RoPE{X: b.input(ir.F32, y.Shape(), 1, 2, 3, 4, 5, 6), Angles: b.input(ir.F32, []int{2, 1, 1, 2}, 0, 9, math.Pi/2, 9), Y: y, Scale: 2, Width: 2})
			return y
		}, []float64{2, 4, 6, 8, -12, 10}},
		"custom reduction": {func(b *builder) *Tensor { // the weight that goes with the greatest key
			inner := &builder{T: b.T, values: b.values}
			key, weight, otherKey, otherWeight := b.virtual(1), b.virtual(1), b.virtual(1), b.virtual(1)
			greatest, chosen := inner.apply(Max, key, otherKey), inner.apply(Select, weight, otherWeight, inner.apply(Greater, key, otherKey))
			body, err := NewSubgraph(inner.nodes)
			if err != nil {
				b.Fatal(err)
			}
			y := b.virtual(1, 1)
			b.add(&CustomReduction{
				X: []*Tensor{row(b, 1, 5, 9, 2, 3), row(b, 10, 20, 30, 40, 50)}, Y: []*Tensor{b.virtual(1, 1), y}, Axes: []int{1}, Body: body,
				Left: []int{int(key.UID), int(weight.UID)}, Right: []int{int(otherKey.UID), int(otherWeight.UID)}, Results: []int{int(greatest.UID), int(chosen.UID)},
			})
			return y
		}, []float64{30}},
		"grouped sum": {func(b *builder) *Tensor { return b.reduce(reduction.Sum, row(b, 1, 2, 3, 4), b.virtual(1, 2)) }, []float64{3, 7}},
		"norm whose squares overflow": {func(b *builder) *Tensor {
			return b.reduce(reduction.Norm2, row(b, 0x3p70, 0x4p70), b.virtual(1, 1))
		}, []float64{0x5p70}},
		"integer division": {func(b *builder) *Tensor {
			y := b.virtual(1, 3)
			b.add(&Pointwise{Op: Div, X: row(b, 7, -7, 6), B: row(b, 2), Y: y, Alpha1: 1, Alpha2: 1, Integer: true})
			return y
		}, []float64{3, -3, 3}},
		"scaled inputs": {func(b *builder) *Tensor {
			y := b.virtual(1, 2)
			b.add(&Pointwise{Op: AddSquare, X: row(b, 1, 2), B: b.number(3), Y: y, Alpha1: 10, Alpha2: 2})
			return y
		}, []float64{46, 56}},
		"logic": {func(b *builder) *Tensor {
			x, y := row(b, 0, 0, 2, 3), row(b, 0, 5, 0, 7)
			return b.apply(Add, b.apply(And, x, y), b.apply(Add, b.apply(Or, x, y), b.apply(Not, x)))
		}, []float64{1, 2, 1, 2}},
		"matmul with size overrides": {func(b *builder) *Tensor {
			one, c := b.input(ir.I32, []int{1, 1}, 1), b.virtual(2, 2)
			a := b.input(ir.F16, []int{2, 2}, 1, math.NaN(), 3, 4)
			b.add(&Matmul{A: a, B: b.input(ir.F32, []int{2, 2}, 5, 6, 7, 8), C: c, M: one, K: one, Padding: -1})
			return c
		}, []float64{5, 6, -1, -1}},
		"moments": {func(b *builder) *Tensor {
			sum, squares := b.virtual(1, 1), b.virtual(1, 1)
			b.add(&GenStats{row(b, 1, 2, 3), sum, squares})
			return b.apply(Sub, squares, sum)
		}, []float64{8}},
		"group norm": {func(b *builder) *Tensor {
			y := b.virtual(1, 4, 1)
			b.add(&Norm{Kind: GroupNorm, X: b.input(ir.F32, []int{1, 4, 1}, 1, 3, 20, 10), Y: y, InvStd: b.virtual(1, 2, 1)})
			return y
		}, []float64{-1, 1, 1, -1}},
		"pages": {func(b *builder) *Tensor {
			y := b.virtual(2, 1, 3, 1)
			b.add(&PagedLoad{
				Cache: b.input(ir.F32, []int{3, 1, 2, 1}, 1, 2, 3, 4, 5, 6), Table: b.input(ir.I32, []int{2, 1, 2, 1}, 2, 0, 1, 1e9),
				Lengths: b.input(ir.I32, []int{2, 1, 1, 1}, 3, 1), Y: y,
			})
			return y
		}, []float64{5, 6, 1, 3, 0, 0}},
		"transposed pages": {func(b *builder) *Tensor {
			y := b.virtual(1, 1, 3, 2).transpose()
			y.transposed = false
			b.add(&PagedLoad{Cache: b.input(ir.F32, []int{2, 1, 2, 2}, 1, 2, 3, 4, 5, 6, 7, 8), Table: b.input(ir.I32, []int{1, 1, 2, 1}, 1, 0), Y: y})
			return b.apply(Identity, y)
		}, []float64{5, 7, 1, 6, 8, 2}},
		"ragged rows": {func(b *builder) *Tensor {
			x := b.input(ir.F32, []int{2, 1, 2, 1}, 1, 2, 3, 4)
			x.Offsets = b.input(ir.I64, []int{3, 1, 1, 1}, 1, 2, 4)
			return b.apply(Identity, x)
		}, []float64{2, 0, 3, 4}},
		"blended convolution": {func(b *builder) *Tensor {
			y := b.input(ir.F32, []int{1, 1, 2}, 100, 200)
			b.add(&Conv{
				X: b.input(ir.F32, []int{1, 1, 3}, 1, 2, 3), W: b.input(ir.F32, []int{1, 1, 2}, 1, 10), Y: y,
				Window: ir.Window{Stride: ir.Spatial{1}, Dilation: ir.Spatial{1}}, Alpha: 2, Beta: 0.5,
			})
			return b.apply(Identity, y)
		}, []float64{92, 164}},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBuilder(t)
			y := b.output(c.build(b))
			b.expect("the result", b.run(b.translate())[y.UID], c.want)
		})
	}
}

func TestBadGraphs(t *testing.T) {
	copyOf := func(x, y *Tensor) Node { return &Pointwise{X: x, Y: y, Alpha1: 1} }
	b := newBuilder(t)
	x, y, u, v := b.floats(2, 3), b.floats(2, 3), b.virtual(2, 3), b.virtual(2, 3)
	other := *u
	other.Dims[0] = 1
	for want, nodes := range map[string][]Node{
		"no operations":       nil,
		"limit is 1024":       slices.Repeat([]Node{copyOf(x, y)}, MaxNodes+1),
		"cycle":               {copyOf(u, v), copyOf(v, u)},
		"writes virtual":      {copyOf(u, y)},
		"written twice":       {copyOf(x, y), copyOf(x, y)},
		"two different":       {copyOf(x, u), copyOf(&other, y)},
		"does not broadcast":  {copyOf(b.floats(2, 2), y)},
		"b is missing":        {&Pointwise{Op: Add, X: x, Y: y}},
		"numbers of elements": {&Reshape{X: x, Y: b.floats(5)}},
		"columns":             {&Matmul{A: x, B: x, C: y}},
		"add up to":           {&Concat{In: []*Tensor{x}, Y: b.floats(3, 3)}},
		"passed by value":     {&Norm{X: x, Y: y, Epsilon: b.floats(1)}},
	} {
		if _, err := Translate(nodes); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%v does not say %q", err, want)
		}
	}
	b.add(copyOf(x, y))
	if _, _, err := b.translate().Bind(&Pack{}, nil, nil); !errors.Is(err, plan.ErrBadArgument) {
		t.Errorf("an empty pack gives %v", err)
	}
}

// BNBackwardWeights's coefficients give the same dx as NormBackward.
func TestBNBackwardWeights(t *testing.T) {
	b := newBuilder(t)
	channels := func() *Tensor { return b.output(b.virtual(1, 3, 1)) }
	n := &BNBackwardWeights{
		X: b.floats(4, 3, 5), DY: b.floats(4, 3, 5), Mean: b.floats(1, 3, 1), InvStd: b.floats(1, 3, 1), Scale: b.floats(1, 3, 1),
		DScale: channels(), DBias: channels(), EqDYScale: channels(), EqXScale: channels(), EqBias: channels(),
	}
	whole := &NormBackward{Kind: BatchNorm, X: n.X, DY: n.DY, Scale: n.Scale, Mean: n.Mean, InvStd: n.InvStd, DX: b.output(b.virtual(4, 3, 5))}
	b.add(n, whole)
	dx := b.output(b.apply(Add, b.apply(Add, b.apply(Mul, n.EqDYScale, n.DY), b.apply(Mul, n.EqXScale, n.X)), n.EqBias))
	values := b.run(b.translate())
	b.expect("dx", values[dx.UID], values[whole.DX.UID])
}
