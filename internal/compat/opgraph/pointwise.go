package opgraph

import (
	"fmt"
	"slices"

	"github.com/tenslet/tenslet/internal/activation"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
)

// Operator is the function of x, b and t that a Pointwise computes.
type Operator uint8

// The operators, in order of arity. True results are 1, and any non-zero input is true.
const (
	Identity Operator = iota
	Index             // the coordinate along Axis; x is not read
	Activate          // Activation(x)
	Abs
	Ceil
	Cos
	Erf
	Exp
	Floor
	Log
	Neg
	Not
	Reciprocal
	Rsqrt
	Sin
	Sqrt
	Tan

	ActivateBackward // b·Activation′(x)
	Add
	AddSquare // x + b²
	And
	Atan2
	Div
	Equal
	FloorMod // the remainder with b's sign
	Greater
	GreaterEqual
	Less
	LessEqual
	Max
	Min
	Mod
	Mul
	NotEqual
	Or
	Pow
	Sub

	Select // x where t is true, else b
)

// Arity is how many of x, b and t the operator takes.
func (o Operator) Arity() int {
	switch {
	case o < ActivateBackward:
		return 1
	case o < Select:
		return 2
	}
	return 3
}

func (o Operator) compares() bool {
	return slices.Contains([]Operator{Equal, NotEqual, Greater, GreaterEqual, Less, LessEqual}, o)
}

var primitives = map[Operator]expr.Op{
	Abs: expr.Abs, Ceil: expr.Ceil, Cos: expr.Cos, Erf: expr.Erf, Exp: expr.Exp, Floor: expr.Floor, Log: expr.Log,
	Neg: expr.Neg, Sin: expr.Sin, Sqrt: expr.Sqrt, Tan: expr.Tan, Add: expr.Add, Atan2: expr.Atan2, Div: expr.Div,
	Equal: expr.Equal, Less: expr.Less, LessEqual: expr.LessEqual, Max: expr.Max, Min: expr.Min, Mod: expr.Mod,
	Mul: expr.Mul, NotEqual: expr.NotEqual, Pow: expr.Pow, Sub: expr.Sub,
}

// Pointwise is Y = Op(Alpha1·X, Alpha2·B, T), each input broadcast to Y's shape.
// An input whose alpha is 0 is not read, and may hold NaN: to fuse a convolution
// with no side input, PyTorch and XLA add 0 times the unwritten output.
type Pointwise struct {
	Op             Operator
	X, B, T, Y     *Tensor
	Alpha1, Alpha2 float64
	Activation     activation.Function
	Axis           int
	// Integer makes Div round towards zero.
	Integer bool
}

func (p *Pointwise) tensors() (in, out []*Tensor) {
	if p.Op == Index {
		return nil, []*Tensor{p.Y}
	}
	return []*Tensor{p.X, p.B, p.T}[:p.Op.Arity()], []*Tensor{p.Y}
}

// exactInF32 bounds the integers that F32 holds exactly.
const exactInF32 = 1 << 24

func (p *Pointwise) emit(t *translator) error {
	in, _ := p.tensors()
	if err := need("pointwise", []string{"y", "x", "b", "t"}, append([]*Tensor{p.Y}, in...)...); err != nil {
		return err
	}
	if p.Op == Index {
		return p.emitIndex(t)
	}
	t.noteWidening(p)
	if p.Y.Virtual && p.Y.Type == ir.F32 && p.skipsF64() {
		// An F64 operand makes the arithmetic F64, even if it is not read.
		wide, y := *p, *p.Y
		y.Type, wide.Y = ir.F64, &y
		p = &wide
	}
	return t.emitElementwise("pointwise", p)
}

// alpha is the factor on input i.
func (p *Pointwise) alpha(i int) float64 { return [...]float64{p.Alpha1, p.Alpha2, 1}[i] }

// skipsF64 reports whether an F64 input has an alpha of 0.
func (p *Pointwise) skipsF64() bool {
	in, _ := p.tensors()
	for i, tensor := range in {
		if p.alpha(i) == 0 && tensor.Type == ir.F64 {
			return true
		}
	}
	return false
}

func (t *translator) emitElementwise(name string, n elementwise) error {
	y := outputs(n)[0]
	f := t.formula(y.Desc)
	v := n.evaluate(f.MapBuilder, func(tensor *Tensor) expr.Value { return f.read("", tensor) })
	f.write(y, v)
	return f.finish(name)
}

func (p *Pointwise) evaluate(m *ir.MapBuilder, read func(*Tensor) expr.Value) expr.Value {
	if p.Op == Index {
		return m.Index(p.Axis)
	}
	in, _ := p.tensors()
	args := make([]expr.Value, len(in))
	for i, tensor := range in {
		if alpha := p.alpha(i); alpha == 0 {
			args[i] = m.Const(0)
		} else {
			args[i] = times(m, read(tensor), alpha)
		}
	}
	return p.apply(m, args)
}

func (p *Pointwise) inlinable() bool {
	in, _ := p.tensors()
	switch {
	case p.Op == Index:
		return p.Y.Rank == 4 && 0 <= p.Axis && p.Axis < p.Y.Rank && p.Y.Type != ir.Bool
	case p.Y.Type.IsFloat() || p.Op.compares() || p.Op == And || p.Op == Or || p.Op == Not:
		return true
	case p.Op == Select:
		in = in[:2]
	}
	whole := p.is(p.Op) && !slices.ContainsFunc(in, func(t *Tensor) bool { return t.Type.IsFloat() || p.Y.Type == ir.Bool && t.Type != ir.Bool })
	return whole && (p.Op == Div && p.Integer || slices.Contains([]Operator{Identity, Abs, Neg, Add, Sub, Mul, Min, Max, Mod, FloorMod, Select}, p.Op)) ||
		p.Y.Type != ir.Bool && (p.Op == Floor || p.Op == Ceil)
}

func (p *Pointwise) emitIndex(t *translator) error {
	if p.Axis < 0 || p.Axis >= p.Y.Rank {
		return fmt.Errorf("pointwise: axis %d is not one of shape %v", p.Axis, p.Y.Shape())
	}
	// An F32 index fuses into its consumers, and avoids F64 arithmetic in them.
	y := *p.Y
	if y.Virtual && y.Type.Compute() == ir.F64 && y.Dims[p.Axis] <= exactInF32 {
		y.Type = ir.F32
	}
	m := ir.NewMapBuilder(y.Desc)
	m.Write(t.write(&y), m.Index(p.Axis))
	t.Graph.Add(m.Map())
	return nil
}

func (p *Pointwise) apply(m *ir.MapBuilder, args []expr.Value) expr.Value {
	x, zero, one := args[0], m.Const(0), m.Const(1)
	truth := func(v expr.Value) expr.Value { return v.Apply(expr.NotEqual, zero) }
	if p.Op == Div && p.Integer {
		return x.Sub(x.Apply(expr.Mod, args[1])).Div(args[1])
	}
	if op, ok := primitives[p.Op]; ok {
		return x.Apply(op, args[1:]...)
	}
	switch p.Op {
	case Activate:
		return p.Activation.Kind.Apply(x, p.parameters(m)...)
	case ActivateBackward:
		return p.Activation.Kind.Gradient(x, args[1], p.parameters(m)...)
	case Not:
		return x.Apply(expr.Equal, zero)
	case Reciprocal:
		return one.Div(x)
	case Rsqrt:
		return one.Div(x.Apply(expr.Sqrt))
	case FloorMod:
		rest := x.Apply(expr.Mod, args[1])
		opposite := rest.Apply(expr.Less, zero).Apply(expr.NotEqual, args[1].Apply(expr.Less, zero))
		return rest.Select(opposite.Select(rest.Add(args[1]), rest), rest)
	case AddSquare:
		return x.Add(args[1].Mul(args[1]))
	case And:
		return x.Select(truth(args[1]), zero)
	case Or:
		return x.Select(one, truth(args[1]))
	case Greater:
		return args[1].Apply(expr.Less, x)
	case GreaterEqual:
		return args[1].Apply(expr.LessEqual, x)
	case Select:
		return args[2].Select(x, args[1])
	default:
		return x
	}
}

func (p *Pointwise) parameters(m *ir.MapBuilder) []expr.Value {
	values := make([]expr.Value, p.Activation.Kind.Parameters())
	for i := range values {
		values[i] = m.Scalar(p.Activation.Parameters[i])
	}
	return values
}
