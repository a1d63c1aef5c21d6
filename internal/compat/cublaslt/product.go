package cublaslt

import (
	"cmp"

	"github.com/tenslet/tenslet/internal/cabi"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
)

// product builds the graph of a problem:
//
//	x = alpha·scaleA·scaleB·op(A)·op(B) + beta·scaleC·C + bias
//	y = activation(x), or x times the activation's slope at the auxiliary input
//	D = scaleD·y
//
// Its tensors are [batch, rows, columns]. Its methods keep the first error.
type product struct {
	*problem
	g   *ir.Graph
	err error

	alpha, beta      ir.Scalar
	a, b, c, d       ir.Tensor
	batches, m, n    int
	scalarType, wide ir.DType
}

func (p *problem) graph() (*ir.Graph, error) {
	pr := product{problem: p, g: &ir.Graph{Temporary: make([]bool, operands)}}
	pr.alpha, pr.beta = pr.g.Scalar(), pr.g.Scalar()
	if err := p.checkSettings(); err != nil {
		return nil, err
	}
	finish := pr.bindMatrices()
	if pr.err == nil {
		pr.checkTypes()
	}
	if pr.err == nil {
		pr.addEpilogue(pr.sums())
		finish()
	}
	return pr.g, pr.err
}

func (pr *product) fail(err error) { pr.err = cmp.Or(pr.err, err) }

func (s *settings) checkSettings() error {
	switch {
	case !s.compute.valid() || !s.pointerMode.valid() || !s.epilogue.valid() || !s.fill.valid():
		return cabi.Badf("one of compute type %d, pointer mode %d, epilogue %d and fill mode %d is out of range", s.compute, s.pointerMode, s.epilogue, s.fill)
	case !s.transA.valid() || !s.transB.valid() || !s.transC.valid():
		return cabi.Badf("the operations are %d, %d and %d; one is out of range", s.transA, s.transB, s.transC)
	case s.fill != fillModeFull:
		return cabi.Unsupportedf("the fill mode is %v", s.fill)
	}
	return nil
}

// operand returns one of the caller's buffers.
func (pr *product) operand(o operand, d ir.Desc) ir.Tensor {
	return ir.Tensor{Desc: d, Buffer: ir.Buffer(o), Unaligned: pr.unaligned.has(o)}
}

// applied returns op(matrix), repeated over the batch.
func applied(matrix ir.Tensor, op operation, batches int, name string) (ir.Tensor, error) {
	if op == opT || op == opC {
		matrix = matrix.Transposed()
	}
	repeated, err := matrix.Broadcast(batches, matrix.Dims[1], matrix.Dims[2])
	if err != nil {
		return matrix, cabi.Badf("%s has %d batches, and the result %d", name, matrix.Dims[0], batches)
	}
	return repeated, nil
}

func (pr *product) bindMatrices() (finish func()) {
	var stored [matrixD + 1]ir.Tensor
	for o := range matrixD + 1 {
		d, err := pr.layouts[o].stored("ABCD"[o : o+1])
		stored[o] = pr.operand(o, d)
		pr.fail(err)
	}
	if pr.err != nil {
		return nil
	}
	pr.d, finish = pr.layouts[matrixD].write(pr.g, stored[matrixD])
	pr.batches, pr.m, pr.n = pr.d.Dims[0], pr.d.Dims[1], pr.d.Dims[2]
	input := func(o operand, op operation) ir.Tensor {
		matrix, err := applied(pr.layouts[o].read(pr.g, stored[o]), op, pr.batches, "ABCD"[o:o+1])
		pr.fail(err)
		return matrix
	}
	pr.a, pr.b, pr.c = input(matrixA, pr.transA), input(matrixB, pr.transB), input(matrixC, pr.transC)
	if a, b := pr.a.Dims, pr.b.Dims; a[1] != pr.m || b[2] != pr.n || a[2] != b[1] || !pr.c.SameShape(pr.d.Desc) {
		pr.fail(cabi.Badf("op(A) is %d×%d, op(B) %d×%d, C %d×%d and D %d×%d", a[1], a[2], b[1], b[2], pr.c.Dims[1], pr.c.Dims[2], pr.m, pr.n))
	}
	return finish
}

// checkFactors reports whether factors of these types can be multiplied in at least the precision asked for.
func checkFactors(compute computeType, a, b ir.DType) error {
	fits := a == b && (a.IsFloat() || a == ir.I8) || a.IsFP8() && b.IsFP8()
	switch compute {
	case compute64f, compute64fPedantic, compute64fEmulatedFixedpoint:
		fits = fits && a == ir.F64
	case compute32i, compute32iPedantic:
		fits = fits && a == ir.I8
	default:
		fits = fits && a != ir.F64
	}
	if !fits {
		return cabi.Unsupportedf("A is %v and B is %v, with %v", a, b, compute)
	}
	return nil
}

func (pr *product) checkTypes() {
	var err error
	pr.scalarType, err = elementType(pr.scaleType, "the scale type")
	pr.fail(cmp.Or(err, checkFactors(pr.compute, pr.a.Type, pr.b.Type)))
	pr.wide = ir.F32
	if pr.a.Type == ir.F64 || pr.d.Type == ir.I32 {
		pr.wide = ir.F64
	}
}

// temp returns a temporary with D's shape and order.
func (pr *product) temp(t ir.DType) ir.Tensor {
	order := []int{0, 1, 2}
	if pr.layouts[matrixD].order == orderCol {
		order = []int{0, 2, 1}
	}
	return pr.g.Temp(ir.Packed(t, pr.batches, pr.m, pr.n).PackedIn(order))
}

// oriented transposes a tensor if D is column-major. Operations over D's shape
// are posed on such views, since kernels are fastest with rows contiguous.
func (pr *product) oriented(t ir.Tensor) ir.Tensor {
	if t.Present() && pr.layouts[matrixD].order == orderCol {
		return t.Transposed()
	}
	return t
}

// sums adds op(A)·op(B), or nothing if alpha is 0.
func (pr *product) sums() ir.Tensor {
	if pr.alphaIsZero {
		return ir.Tensor{}
	}
	op := &ir.Matmul{A: pr.oriented(pr.a), B: pr.oriented(pr.b)}
	if pr.layouts[matrixD].order == orderCol {
		op.A, op.B = op.B, op.A
	}
	sums := pr.temp(op.Accumulator())
	op.C = pr.oriented(sums)
	pr.g.Add(op)
	return sums
}

// formula is a map over D's shape.
type formula struct {
	*ir.Mapper
	pr *product
}

func (pr *product) newFormula() formula { return formula{ir.NewMapper(pr.oriented(pr.d).Desc), pr} }

func (f formula) read(t ir.Tensor) expr.Value { return f.Read(f.pr.oriented(t)) }

// store adds the map that writes v to t.
func (f formula) store(t ir.Tensor, v expr.Value) {
	f.Write(f.pr.oriented(t), v)
	f.pr.g.Add(f.Map())
}

// vector returns an operand of rows×columns for each batch, of which at least one is 1.
func (pr *product) vector(o operand, t ir.DType, batchStride int64, rows, columns int) ir.Tensor {
	batches := pr.batches
	if batchStride == 0 || batches == 1 {
		batches, batchStride = 1, 0
	}
	d, err := ir.Strided(t, []int{batches, rows, columns}, []int{int(batchStride), 1, 1})
	if err != nil {
		pr.fail(cabi.Badf("a vector's batch stride: %w", err))
		d = ir.Packed(ir.F32, 1, 1, 1)
	}
	return pr.operand(o, d)
}

// scaled multiplies v by one of the scale operands, if it is given.
func (f formula) scaled(v expr.Value, o operand) expr.Value {
	pr := f.pr
	if !pr.given.has(o) {
		return v
	}
	var batchStride int64
	rows, columns := 1, 1
	switch mode := pr.scaleModes[o-scaleA]; {
	case mode == matmulMatrixScaleScalar32f:
	case mode == matmulMatrixScalePerBatchScalar32f:
		batchStride = 1
	case mode == matmulMatrixScaleOuterVec32f && o == scaleA:
		rows, batchStride = pr.m, int64(pr.m)
	case mode == matmulMatrixScaleOuterVec32f && o == scaleB:
		columns, batchStride = pr.n, int64(pr.n)
	default:
		pr.fail(cabi.Unsupportedf("scale mode %v", mode))
	}
	return v.Mul(f.read(pr.vector(o, ir.F32, batchStride, rows, columns)))
}

// weighted is v times a factor on the device. One of 0 hides whatever v holds.
func weighted(v, factor expr.Value) expr.Value { return factor.Select(v.Mul(factor), v.Const(0)) }

// blend is the formula's x, but for the bias.
func (f formula) blend(sums ir.Tensor) expr.Value {
	pr := f.pr
	x := f.Const(0)
	if sums.Present() {
		x = f.scaled(f.scaled(f.read(sums), scaleA), scaleB)
	}
	switch {
	case pr.pointerMode == pointerModeDevice:
		x = weighted(x, f.read(pr.vector(alphaVector, pr.scalarType, pr.alphaStride, 1, 1)))
	case pr.pointerMode != pointerModeHost:
		x = weighted(x, f.read(pr.vector(alphaVector, pr.scalarType, cmp.Or(pr.alphaVectorStride, pr.alphaStride), pr.m, 1)))
	case pr.alphaStride != 0 || pr.betaStride != 0:
		pr.fail(cabi.Unsupportedf("a batch stride for a host's alpha or beta"))
	case !pr.alphaIsOne && !pr.alphaIsZero:
		x = x.Mul(f.Scalar(pr.alpha))
	}
	if !pr.given.has(matrixC) {
		return x
	}
	c := f.scaled(f.read(pr.c), scaleC)
	switch pr.pointerMode {
	case pointerModeDevice:
		return x.Add(weighted(c, f.read(pr.vector(betaVector, pr.scalarType, pr.betaStride, 1, 1))))
	case pointerModeDeviceVector:
		return x.Add(weighted(c, f.read(pr.vector(betaVector, pr.scalarType, pr.betaStride, pr.m, 1))))
	}
	return x.Add(c.Mul(f.Scalar(pr.beta)))
}
