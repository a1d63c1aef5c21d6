package tenslet_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"reflect"
	"runtime/debug"
	"slices"
	"testing"

	"github.com/tenslet/tenslet"
	"github.com/tenslet/tenslet/internal/optest"
)

// caller calls methods with arguments drawn at random, of which many are wrong.
type caller struct {
	rng     *rand.Rand
	g       *tenslet.Graph
	values  []tenslet.Value
	tensors []tenslet.Tensor
	calls   []string
}

func (c *caller) desc() tenslet.Desc {
	dims := make([]int, optest.OneOf(c.rng, 0, 1, 1, 2, 2, 3, 3, 4, 4, 4, 5, 8))
	for i := range dims {
		dims[i] = optest.OneOf(c.rng, 0, 1, 1, 2, 2, 2, 2, 2, 2, 2, 3)
	}
	d := tenslet.NewDesc(optest.OneOf(c.rng, tenslet.F32, tenslet.F32, tenslet.F32, tenslet.F16, tenslet.I32, tenslet.DType(c.rng.IntN(17))), dims...)
	return optest.OneOf(c.rng, d, d, d.ChannelsLast())
}

func (c *caller) draw(v reflect.Value) {
	switch v.Interface().(type) {
	case tenslet.Value:
		v.Set(reflect.ValueOf(optest.OneOf(c.rng, c.values...)))
	case tenslet.Tensor:
		v.Set(reflect.ValueOf(optest.OneOf(c.rng, c.tensors...)))
	case tenslet.Desc:
		v.Set(reflect.ValueOf(c.desc()))
	case tenslet.Activation:
		v.Set(reflect.ValueOf(optest.OneOf(c.rng, tenslet.ReLU(), tenslet.Power(1, 2, 3))))
	default:
		c.drawKind(v)
	}
}

func (c *caller) drawKind(v reflect.Value) {
	switch {
	case v.CanInt():
		v.SetInt(optest.OneOf[int64](c.rng, 0, 0, 1, 1, 1, 2, 2, 3, -1, -9, 9, 1<<62, math.MaxInt64, math.MinInt64))
	case v.CanUint():
		v.SetUint(optest.OneOf[uint64](c.rng, 0, 1, 2, 3, 4, 5, 200))
	case v.CanFloat():
		v.SetFloat(optest.OneOf(c.rng, 0, 0.5, 0.5, 1, -1, math.NaN(), math.Inf(1)))
	case v.Kind() == reflect.Bool:
		v.SetBool(c.rng.IntN(2) == 0)
	case v.Kind() == reflect.Pointer && c.rng.IntN(4) > 0:
		v.Set(reflect.New(v.Type().Elem()))
	case v.Kind() == reflect.Slice:
		for range optest.OneOf(c.rng, 0, 1, 1, 1, 2, 2, 3, 9) {
			v.Set(reflect.Append(v, reflect.Zero(v.Type().Elem())))
			c.draw(v.Index(v.Len() - 1))
		}
	case v.Kind() == reflect.Struct:
		for _, field := range v.Fields() {
			if field.CanSet() && c.rng.IntN(v.NumField()) < 2 {
				c.draw(field)
			}
		}
	}
}

func (c *caller) call(receiver any) {
	object := reflect.ValueOf(receiver)
	i := c.rng.IntN(object.NumMethod())
	method, name := object.Method(i), object.Type().Method(i).Name
	args := make([]reflect.Value, method.Type().NumIn())
	for i := range args {
		args[i] = reflect.New(method.Type().In(i)).Elem()
		c.draw(args[i])
		name += fmt.Sprintf(" (%+v)", args[i])
	}
	c.calls = append(c.calls, fmt.Sprintf("%T %.60v . %s", receiver, fmt.Sprint(receiver), name))
	invoke := method.Call
	if method.Type().IsVariadic() {
		invoke = method.CallSlice
	}
	for _, result := range invoke(args) {
		switch r := result.Interface().(type) {
		case tenslet.Value:
			c.values = append(c.values, r, r)
		case tenslet.Tensor:
			c.tensors = append(c.tensors, r, r)
		}
	}
}

// run makes a few calls, and computes whatever comes of them if it is small.
func (c *caller) run(dev *tenslet.Device) (computed bool) {
	c.values, c.tensors = []tenslet.Value{{}, c.g.Const(1)}, []tenslet.Tensor{{}}
	for range 3 {
		if t, err := dev.NewTensor(c.desc()); err == nil {
			c.tensors, c.values = append(c.tensors, t, t), append(c.values, c.g.Var(t), c.g.Var(t), c.g.Var(t))
		}
	}
	bound := len(c.values)
	for range 1 + c.rng.IntN(2) {
		c.call(optest.OneOf[any](c.rng, c.g, c.g, c.g, optest.OneOf(c.rng, c.values...), optest.OneOf(c.rng, c.tensors...), dev.Stream()))
	}
	for _, v := range c.values[bound:] {
		if v.Desc().Err() == nil && !slices.ContainsFunc(v.Shape(), func(size int) bool { return size > 99 }) && v.Desc().Count() < 1<<16 {
			out, _ := dev.NewTensor(tenslet.NewDesc(v.Desc().Type(), v.Shape()...))
			c.g.Store(c.g.Var(out), v)
		}
	}
	plan, err := dev.Compile(c.g)
	return err == nil && plan.Workspace() < 1<<24 && dev.Stream().Run(plan) == nil
}

func misuse(t *testing.T, seed uint64) bool {
	c := caller{rng: rand.New(rand.NewPCG(seed, 0)), g: tenslet.NewGraph()}
	defer func() {
		if fault := recover(); fault != nil {
			t.Errorf("seed %d: %v after %q\n%s", seed, fault, c.calls, debug.Stack())
		}
	}()
	return c.run(tenslet.CPU())
}

func TestNothingPanics(t *testing.T) {
	const trials = 20000
	computed := 0
	for seed := uint64(0); seed < trials; seed++ {
		if misuse(t, seed) {
			computed++
		}
	}
	if computed < trials/20 && !t.Failed() {
		t.Errorf("only %d of %d graphs ran, too few to reach the kernels", computed, trials)
	}
}

// A failed Compile or Open leaves its caller a nil pointer.
func TestNilAndZeroReceiversDoNotPanic(t *testing.T) {
	for _, receiver := range []any{
		(*tenslet.Device)(nil), (*tenslet.Stream)(nil), (*tenslet.Plan)(nil), &tenslet.Device{}, &tenslet.Stream{}, &tenslet.Plan{}, &tenslet.Graph{},
		tenslet.Tensor{}, tenslet.Value{}, tenslet.Desc{}, tenslet.DType(0), tenslet.DType(200),
	} {
		c := caller{rng: rand.New(rand.NewPCG(1, 0)), values: []tenslet.Value{{}}, tensors: []tenslet.Tensor{{}}}
		for range 20 * reflect.TypeOf(receiver).NumMethod() {
			if fault := faultOf(func() { c.call(receiver) }); fault != nil {
				t.Fatalf("%s: %v", c.calls[len(c.calls)-1], fault)
			}
		}
	}
}

func faultOf(call func()) (fault any) {
	defer func() { fault = recover() }()
	call()
	return nil
}

func FuzzCalls(f *testing.F) {
	f.Add(uint64(1))
	f.Fuzz(func(t *testing.T, seed uint64) { misuse(t, seed) })
}
