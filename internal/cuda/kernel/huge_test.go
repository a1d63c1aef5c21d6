package kernel_test

import (
	"errors"
	"fmt"
	"math"
	"strings"
	"testing"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda/cudatest"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/optest"
	"github.com/tenslet/tenslet/internal/plan"
)

// TestPastTwoToThe31 runs batches of more than 2^31 elements, made on the card.
// Their last image must come out as it does alone, which the case table checks.
func TestPastTwoToThe31(t *testing.T) {
	const batch = 70_001 // of 2^15 elements, and more images than a grid's y axis takes
	q, err := plan.NewQueue(cudatest.Card(t, 0))
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = q.Close() }()
	const x = "f16[N,32,32,32]{|:nhwc}"
	for _, c := range optest.Problems(optest.Huge,
		"map program=add(x0,i1) in=f16[N,32,32,32] out="+x,
		"reduce by=sum in="+x+" out=f32[N,32,1,1]",
		"softmax x="+x+" axes=1",
		"norm x="+x+" axes=2,3 epsilon=0.1",
		"pool x="+x+" size=3 stride=2 pad=1",
		"pool-backward dx="+x+" size=2 stride=2 mode=average",
		"lrn x=f16[N,32,32,32] size=5 alpha=1 beta=0.75 k=2",
		"conv x="+x+" w=f16[32,1,3,3] groups=32 pad=1",
		"conv x="+x+" w=f16[32,8,3,3] groups=4 pad=1",
		"conv x=f16[N,32,32,32] w=f16[32,1,13,13] groups=32 pad=6",
	) {
		t.Run(c.Problem, func(t *testing.T) {
			got, want := lastImages(t, q, c.Problem, batch, 0), lastImages(t, q, c.Problem, 1, batch-1)
			for i := range want {
				if !(math.Abs(got[i]-want[i]) <= 2e-3*(math.Abs(want[i])+0.1)) {
					t.Fatalf("element %d of %d is %v in the batch and %v alone", i, len(want), got[i], want[i])
				}
			}
		})
	}
}

// lastImages runs a problem on so many images, numbered from first, and returns the last image of every operand.
func lastImages(t *testing.T, q *plan.Queue, problem string, batch, first int) (values []float64) {
	must := func(err error) {
		if t.Helper(); errors.Is(err, backend.ErrOutOfMemory) {
			t.Skip(err)
		} else if err != nil {
			t.Fatal(err)
		}
	}
	op, err := ir.Parse(strings.ReplaceAll(problem, "[N", fmt.Sprint("[", batch)))
	must(err)
	args := plan.Args{Buffers: make([]unsafe.Pointer, len(ir.Operands(op)))}
	run := func(op ir.Op) {
		p, err := plan.Compile(q.Device, ir.GraphOf(op), plan.Options{})
		must(err)
		must(q.Run(p, &args))
	}
	for _, o := range ir.Operands(op) {
		args.Buffers[o.Buffer], err = q.Device.Alloc(o.Bytes())
		must(err)
		defer func() { must(q.Device.Free(args.Buffers[o.Buffer])) }()
		if o.Read && o.Dims[0] == batch {
			run(waves(*o.Tensor, first))
		} else {
			run(waves(o.With(ir.Packed(o.Type, o.Span())), 0))
		}
	}
	run(op)
	for _, o := range ir.Operands(op) {
		if o.Dims[0] == batch {
			image := o.Slice(0, batch-1, 1)
			memory := make([]byte, image.Bytes())
			must(q.Stream.Download(memory, unsafe.Add(args.Buffers[o.Buffer], image.Offset*o.Type.Size())))
			for at := 0; at < len(memory); at += o.Type.Size() {
				values = append(values, o.Type.Load(unsafe.Pointer(&memory[at])))
			}
		}
	}
	return values
}

// waves fills a tensor with numbers that depend on every coordinate, the first counted from an offset.
func waves(out ir.Tensor, offset int) *ir.Map {
	var b expr.Builder
	phase := b.Index(0).Add(b.Scalar(0))
	for axis := 1; axis < out.Rank; axis++ {
		phase = phase.Add(b.Index(axis).Mul(b.Const(float64(2*axis*axis + 1))))
	}
	return &ir.Map{Formula: ir.Formula{Program: b.Program(phase.Apply(expr.Sin)), Scalars: []ir.Scalar{ir.Fixed(float64(offset))}}, Out: []ir.Tensor{out}}
}
