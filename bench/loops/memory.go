package main

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"unsafe"

	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/plan"
)

type (
	float   interface{ float32 | float64 }
	integer interface {
		int8 | uint8 | int16 | int32 | int64
	}
	number interface{ float | integer }
)

// memory is an operation's buffers.
type memory [][]byte

func elements[T any](m memory, t ir.Tensor) []T {
	if !t.Present() {
		return nil
	}
	return unsafe.Slice((*T)(unsafe.Pointer(&m[t.Buffer][0])), t.Span())
}

func (m memory) args() *plan.Args {
	args := &plan.Args{}
	for _, buffer := range m {
		args.Buffers = append(args.Buffers, unsafe.Pointer(&buffer[0]))
	}
	return args
}

// randomMemory fills each operand evenly from its rangeOf.
func randomMemory(op ir.Op) (m memory) {
	for _, o := range ir.Operands(op) {
		const period = 10_007 // a prime, so that no stride lands on equal numbers
		buffer, size := make([]byte, o.Bytes()), o.Type.Size()
		low, high := rangeOf(op, o)
		for i := range min(o.Span(), period) {
			x := low + (high-low)*rand.Float64()
			if !o.Type.IsFloat() {
				x = math.Floor(x)
			}
			o.Type.Store(unsafe.Pointer(&buffer[i*size]), x)
		}
		for done := period * size; done < len(buffer); done *= 2 {
			copy(buffer[done:], buffer[:done])
		}
		m = append(m, buffer)
	}
	return m
}

// rangeOf keeps indices and labels valid, variances positive, and recurrences from being chaotic.
func rangeOf(op ir.Op, o ir.Operand) (low, high float64) {
	switch op := op.(type) {
	case *ir.Take:
		if o.Tensor == &op.Index {
			return 0, float64(op.X.Dims[op.Axis])
		}
	case *ir.Put:
		if o.Tensor == &op.Index {
			return 0, float64(op.Y.Dims[op.Axis])
		}
	case *ir.Resample:
		if o.Tensor == &op.First {
			return 0, float64(op.X.Dims[op.Axis])
		}
	case *ir.CTC:
		if o.Tensor == &op.Labels {
			return 1, float64(op.X.Dims[2])
		} else if o.Tensor == &op.LabelLengths {
			return float64(op.MaxLabels), float64(op.MaxLabels)
		}
	case *ir.Adam:
		if o.Tensor == &op.V {
			return 0, 1
		}
	}
	switch {
	case o.Name == "r[0]":
		return -1 / float64(o.Dims[1]), 1 / float64(o.Dims[1])
	case o.Type.IsFloat():
		return -1, 1
	}
	return 1, 101
}

func (m memory) withOwnOutputs(op ir.Op) memory {
	m = slices.Clone(m)
	for _, o := range ir.Operands(op) {
		if o.Written {
			m[o.Buffer] = slices.Clone(m[o.Buffer])
		}
	}
	return m
}

// agree compares every element of the outputs. The plain loops sum naively, so floats may differ by a share of the largest.
func agree(op ir.Op, ours, theirs memory) error {
	const tolerance = 1e-3
	for _, o := range ir.Operands(op) {
		if !o.Written || slices.Equal(ours[o.Buffer], theirs[o.Buffer]) {
			continue
		}
		at := func(m memory, i int) float64 { return o.Type.Load(unsafe.Pointer(&m[o.Buffer][i*o.Type.Size()])) }
		bound := 0.0
		for i := 0; i < o.Span() && o.Type.IsFloat(); i++ {
			bound = max(bound, tolerance*math.Abs(at(theirs, i)), tolerance)
		}
		for i := range o.Span() {
			if !(math.Abs(at(ours, i)-at(theirs, i)) <= bound) {
				return fmt.Errorf("element %d of %s is %g, and the loop gives %g", i, o.Name, at(ours, i), at(theirs, i))
			}
		}
	}
	return nil
}
