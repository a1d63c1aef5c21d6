package cublaslt

import (
	"cmp"
	"unsafe"

	"github.com/tenslet/tenslet/internal/cabi"
	"github.com/tenslet/tenslet/internal/compat/front"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/plan"
)

// transform is all that the plan of C = alpha·op(A) + beta·op(B) depends on.
// Its buffers are C, A, B, alpha and beta.
type transform struct {
	out         layout
	terms       [2]term
	scaleType   dataType
	pointerMode pointerMode
}

// term is the zero value if it is left out.
type term struct {
	layout
	op    operation
	isOne bool // its factor, on the host
}

var transforms front.Plans[transform]

func matrixTransform(call *cabi.Call, h, desc cabi.Handle, alpha, a unsafe.Pointer, aDesc cabi.Handle,
	beta, b unsafe.Pointer, bDesc cabi.Handle, c unsafe.Pointer, cDesc cabi.Handle, stream uintptr,
) error {
	out, err := resolve[layout](cDesc, "Cdesc") // this one decides whether the call is the vendor's
	if err != nil {
		return err
	}
	d, err := resolveTransform(call, desc)
	if err = cmp.Or(checkHandle(h), err); err != nil {
		return err
	}
	t := transform{out: *out, scaleType: d.scaleType, pointerMode: d.pointerMode}
	var scalars [2]float64
	if scalars[0], err = t.read(&t.terms[0], alpha, a, aDesc, d.transA, "alpha", "Adesc"); err != nil {
		return err
	}
	if scalars[1], err = t.read(&t.terms[1], beta, b, bDesc, d.transB, "beta", "Bdesc"); err != nil {
		return err
	}
	session, err := front.SessionOn(stream)
	if err != nil {
		return err
	}
	compiled, err := transforms.Get(session, t, t.describe)
	if err != nil {
		return err
	}
	return session.Run(compiled, &plan.Args{Buffers: []unsafe.Pointer{c, a, b, alpha, beta}, Scalars: scalars[:]})
}

// read fills in a term, unless a factor of 0 or a null matrix leaves it out, and returns a host's factor.
func (t *transform) read(into *term, factor, matrix unsafe.Pointer, desc cabi.Handle, op operation, factorName, descName string) (value float64, err error) {
	onHost := t.pointerMode == pointerModeHost
	if matrix == nil && (factor == nil || !onHost) {
		return 0, nil
	}
	if onHost {
		if value, err = hostScalar(factor, t.scaleType, factorName); value == 0 {
			return 0, err
		}
	}
	into.op, into.isOne = op, value == 1
	return value, into.load(desc, descName)
}

func (t transform) describe(g *ir.Graph) error {
	if t.pointerMode != pointerModeHost && t.pointerMode != pointerModeDevice {
		return cabi.Unsupportedf("a transform with pointer mode %v", t.pointerMode)
	}
	scalarType, err := elementType(t.scaleType, "the scale type")
	if err != nil {
		return err
	}
	stored, err := t.out.stored("C")
	if err != nil {
		return err
	}
	g.Temporary = make([]bool, 5)
	out, finish := t.out.write(g, ir.Tensor{Desc: stored})
	m := ir.NewMapper(out.Desc)
	var values []expr.Value
	for i, term := range t.terms {
		factor := g.Scalar()
		if term.tag == 0 {
			continue
		}
		matrix, err := term.matrix(g, ir.Buffer(1+i), out.Desc, "AB"[i:i+1])
		if err != nil {
			return err
		}
		value := m.Read(matrix)
		if t.pointerMode == pointerModeDevice {
			value = weighted(value, m.ReadOne(ir.Tensor{Desc: ir.Packed(scalarType), Buffer: ir.Buffer(3 + i), Unaligned: true}))
		} else if !term.isOne {
			value = value.Mul(m.Scalar(factor))
		}
		values = append(values, value)
	}
	m.Write(out, sum(m, values))
	g.Add(m.Map())
	finish()
	return nil
}

func sum(m *ir.Mapper, values []expr.Value) expr.Value {
	switch len(values) {
	case 0:
		return m.Const(0)
	case 1:
		return values[0]
	}
	return values[0].Add(values[1])
}

func (t *term) matrix(g *ir.Graph, buffer ir.Buffer, out ir.Desc, name string) (ir.Tensor, error) {
	stored, err := t.stored(name)
	if err == nil && !t.op.valid() {
		err = cabi.Badf("the operation on %s is %d", name, t.op)
	}
	if err != nil {
		return ir.Tensor{}, err
	}
	matrix, err := applied(t.read(g, ir.Tensor{Desc: stored, Buffer: buffer}), t.op, out.Dims[0], name)
	if err == nil && !matrix.SameShape(out) {
		err = cabi.Badf("op(%s) is %d×%d, and C %d×%d", name, matrix.Dims[1], matrix.Dims[2], out.Dims[1], out.Dims[2])
	}
	return matrix, err
}
