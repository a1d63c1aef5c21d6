package opgraph

import (
	"fmt"

	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/reduction"
)

// Reduction reduces X over the axes where Y is smaller. Where Y's dimension divides X's, it
// reduces each group of consecutive indices, as grouped-query attention needs.
type Reduction struct {
	Kind reduction.Kind
	X, Y *Tensor
}

func (r *Reduction) tensors() (in, out []*Tensor) { return []*Tensor{r.X}, []*Tensor{r.Y} }

func (r *Reduction) emit(t *translator) error {
	if err := need("reduction", []string{"x", "y"}, r.X, r.Y); err != nil {
		return err
	}
	x, y := t.read(r.X), t.write(r.Y)
	for axis := y.Rank - 1; axis >= 0 && x.Rank == y.Rank && x.Rank < ir.MaxRank; axis-- {
		if size := y.Dims[axis]; 1 < size && size < x.Dims[axis] && x.Dims[axis]%size == 0 {
			x, y = split(x, axis, size), split(y, axis, size)
		}
	}
	t.Graph.Add(r.Kind.Steps(r.Kind.Of(y, x), t.Graph.Temp)...)
	return nil
}

// Reshape copies X to Y in memory order, so that swapping two dimensions together with their strides
// is a transpose. If Logical, the order is row-major regardless of strides.
type Reshape struct {
	X, Y    *Tensor
	Logical bool
}

// transposes reports whether Y is X with its last two axes swapped. A virtual X has no memory, and
// cudnn-frontend gives it the strides of whatever was broadcast into it; so only Y's strides count.
func (r *Reshape) transposes() bool {
	swapped := r.X.transpose()
	if r.Logical || swapped == nil {
		return false
	}
	return r.Y.SameLayout(swapped.Desc) ||
		r.X.Virtual && r.Y.Virtual && r.X.Rank == 4 && r.Y.SameLayout(ir.Tensor{Desc: r.X.Packed()}.Transposed().Desc)
}

func (r *Reshape) tensors() (in, out []*Tensor) { return []*Tensor{r.X}, []*Tensor{r.Y} }

func (r *Reshape) emit(t *translator) error {
	if err := need("reshape", []string{"x", "y"}, r.X, r.Y); err != nil {
		return err
	}
	if r.X.Count() != r.Y.Count() {
		return fmt.Errorf("reshape: x %v and y %v have different numbers of elements", r.X.Shape(), r.Y.Shape())
	}
	if r.transposes() {
		t.define(r.Y, t.read(r.X).Transposed())
		return nil
	}
	x := t.read(r.X).Permute(r.order(r.X)...)
	view, ok := r.viewOf(x)
	if !ok {
		packed := t.Graph.Temp(x.Packed())
		t.Graph.Add(ir.Copy(packed, x))
		view, _ = r.viewOf(packed)
	}
	t.define(r.Y, view)
	return nil
}

func (r *Reshape) order(t *Tensor) []int {
	if r.Logical {
		return t.Packed().Order()
	}
	return t.Order()
}

// define sets a tensor's value to a view, without a copy if the tensor is virtual.
func (t *translator) define(tensor *Tensor, view ir.Tensor) {
	if tensor.Virtual && view.Type == tensor.Type {
		t.virtual[tensor.UID] = view
	} else {
		t.Graph.Add(ir.Copy(t.write(tensor), view))
	}
}

// viewOf gives Y's shape to x, whose axes are in memory order.
func (r *Reshape) viewOf(x ir.Tensor) (ir.Tensor, bool) {
	order := r.order(r.Y)
	dims, back := make([]int, len(order)), make([]int, len(order))
	for i, axis := range order {
		dims[i], back[axis] = r.Y.Dims[axis], i
	}
	view, ok := x.Reshape(dims...)
	return view.Permute(back...), ok
}

// Concat joins In along an axis.
type Concat struct {
	In   []*Tensor
	Y    *Tensor
	Axis int
	// InPlace, if it is one of In and neither it nor Y is virtual, is assumed to lie inside Y already.
	InPlace *Tensor
}

func (c *Concat) tensors() (in, out []*Tensor) { return c.In, []*Tensor{c.Y} }

func (c *Concat) emit(t *translator) error {
	if c.Y == nil || c.Axis < 0 || c.Axis >= c.Y.Rank {
		return fmt.Errorf("concat: the output is missing or has no axis %d", c.Axis)
	}
	y, at := t.write(c.Y), 0
	for _, in := range present(c.In) {
		part := y.Slice(c.Axis, at, in.Dims[c.Axis])
		if !part.SameShape(in.Desc) {
			return fmt.Errorf("concat: an input of shape %v does not fit the output's %v", in.Shape(), y.Shape())
		} else if in != c.InPlace || in.Virtual || c.Y.Virtual {
			t.Graph.Add(ir.Copy(part, t.read(in)))
		}
		at += in.Dims[c.Axis]
	}
	if at != y.Dims[c.Axis] {
		return fmt.Errorf("concat: the inputs add up to %d on axis %d, but the output has shape %v", at, c.Axis, y.Shape())
	}
	return nil
}

// Random fills Y as ir.Random does. The seed is Seed, plus SeedTensor if that is given.
type Random struct {
	From                  ir.Distribution
	A, B                  float64
	Seed                  uint64
	SeedTensor, Offset, Y *Tensor
}

func (r *Random) tensors() (in, out []*Tensor) {
	return []*Tensor{r.SeedTensor, r.Offset}, []*Tensor{r.Y}
}

func (r *Random) rng(t *translator) ir.RNG {
	low, high := ir.SplitSeed(r.Seed)
	whole := func(tensor *Tensor) ir.Tensor {
		if tensor == nil {
			return ir.Tensor{}
		}
		return t.convert(t.read(tensor), ir.I64)
	}
	return ir.RNG{DeviceSeed: whole(r.SeedTensor), DeviceOffset: whole(r.Offset), SeedLow: ir.Fixed(low), SeedHigh: ir.Fixed(high)}
}

func (r *Random) emit(t *translator) error {
	if err := need("rng", []string{"y"}, r.Y); err != nil {
		return err
	}
	y := t.write(r.Y)
	if !r.isMask() {
		t.Graph.Add(&ir.Random{Out: y, From: r.From, A: ir.Fixed(r.A), B: ir.Fixed(r.B), RNG: r.rng(t)})
		return nil
	}
	// Generate the mask exactly as dropout does, so that forward and backward attention agree even if only one of them is fused.
	values, mask := t.tempLike(y.Desc, ir.BF16), t.tempLike(y.Desc, ir.Bool)
	t.Graph.Add(ir.Fill(values, ir.Fixed(0)), &ir.Dropout{X: values, Y: values, Mask: mask, P: ir.Fixed(1 - r.A), RNG: r.rng(t)}, ir.Copy(y, mask))
	return nil
}

func (r *Random) isMask() bool { return r.From == ir.Bernoulli }
