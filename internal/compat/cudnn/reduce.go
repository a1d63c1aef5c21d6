package cudnn

import (
	"cmp"
	"unsafe"

	"github.com/tenslet/tenslet/internal/cabi"
	"github.com/tenslet/tenslet/internal/compat/shim"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/plan"
	"github.com/tenslet/tenslet/internal/reduction"
)

var reductions = [...]reduction.Kind{
	reduceTensorAdd: reduction.Sum, reduceTensorMul: reduction.Product, reduceTensorMin: reduction.Min, reduceTensorMax: reduction.Max,
	reduceTensorAmax: reduction.AbsMax, reduceTensorAvg: reduction.Mean, reduceTensorNorm1: reduction.Norm1,
	reduceTensorNorm2: reduction.Norm2, reduceTensorMulNoZeros: reduction.ProductNonZero,
}

// reduceDesc is cudnnReduceTensorDescriptor_t.
type reduceDesc struct {
	op        reduceTensorOp
	compute   dataType
	nan       nanPropagation
	indices   reduceTensorIndices
	indexType indicesType
}

func createReduceTensorDescriptor(out *cabi.Handle) error { return cabi.Create(out, reduceDesc{}) }
func destroyReduceTensorDescriptor(d cabi.Handle) error   { return destroyOrNil[reduceDesc](d) }

func setReduceTensorDescriptor(d *reduceDesc, op reduceTensorOp, compute dataType, nan nanPropagation, indices reduceTensorIndices, indexType indicesType) error {
	return cabi.Store(d, reduceDesc{op, compute, nan, indices, indexType})
}

func getReduceTensorDescriptor(d *reduceDesc, opOrNil *reduceTensorOp, computeOrNil *dataType, nanOrNil *nanPropagation,
	indicesOrNil *reduceTensorIndices, indexTypeOrNil *indicesType) error {
	cabi.Put(opOrNil, d.op)
	cabi.Put(computeOrNil, d.compute)
	cabi.Put(nanOrNil, d.nan)
	cabi.Put(indicesOrNil, d.indices)
	cabi.Put(indexTypeOrNil, d.indexType)
	return nil
}

// indicesOf describes the indices that go with a result.
func (d *reduceDesc) indicesOf(c ir.Desc) ir.Desc {
	if d.indices == reduceTensorNoIndices {
		return ir.Desc{}
	}
	return c.As([...]ir.DType{n32bitIndices: ir.U32, n64bitIndices: ir.I64, n16bitIndices: ir.U16, n8bitIndices: ir.U8}[d.indexType]).Packed()
}

type reduceProblem struct {
	reduceDesc
	a, c  ir.Desc
	blend shim.Blend
}

var reduces shim.Plans[reduceProblem]

func (p reduceProblem) Describe(g *ir.Graph) error {
	a, c, indices := g.External(p.a), g.External(p.c), g.External(onlyIf(reductions[p.op].HasIndices(), p.indicesOf(p.c)))
	result, finish := stageWide(g, p.blend, c, g.Scalar(), g.Scalar())
	op := reductions[p.op].Of(result, a)
	op.Indices, op.SkipNaN = indices, p.nan == notPropagateNan && reductions[p.op].HasIndices()
	g.Add(reductions[p.op].Steps(op, g.Temp)...)
	finish()
	return checkBroadcast("c", p.c, p.a)
}

// stageWide is Blend.Stage with a temporary in the compute type, for results that may fit out's type only after scaling.
func stageWide(g *ir.Graph, blend shim.Blend, out ir.Tensor, alpha, beta ir.Scalar) (dst ir.Tensor, finish func()) {
	if blend == shim.Overwrite {
		return out, func() {}
	}
	dst = wideLike(g, out.Desc)
	return dst, func() { g.Add(blend.Map(out, dst, alpha, beta)) }
}

// wideLike is a temporary in the type in which d is computed.
func wideLike(g *ir.Graph, d ir.Desc) ir.Tensor {
	return g.Temp(d.As(d.Type.Compute()).PackedIn(d.Order()))
}

func getReductionIndicesSize(_ *handle, d *reduceDesc, aDesc, cDesc *tensorDesc, bytes *int) error {
	err := checkBroadcast("c", cDesc.Desc, aDesc.Desc)
	if indices := d.indicesOf(cDesc.Desc); err == nil && indices.Present() {
		*bytes = indices.Bytes()
	} else if err == nil {
		*bytes = 0
	}
	return err
}

func getReductionWorkspaceSize(h *handle, d *reduceDesc, aDesc, cDesc *tensorDesc, bytes *int) error {
	return workspaceOf(h, &reduces, reduceProblem{*d, aDesc.Desc, cDesc.Desc, shim.Accumulate}, bytes)
}

func reduceTensor(h *handle, d *reduceDesc, indices unsafe.Pointer, indexBytes int, workspace unsafe.Pointer, workspaceBytes int,
	alpha unsafe.Pointer, aDesc *tensorDesc, a, beta unsafe.Pointer, cDesc *tensorDesc, c unsafe.Pointer) error {
	f, err := shim.ReadScaling(cDesc.Type, alpha, beta)
	if wanted := d.indicesOf(cDesc.Desc); wanted.Present() && reductions[d.op].HasIndices() {
		err = cmp.Or(err, checkCapacity("the indices", indexBytes, wanted.Bytes()))
	}
	if err != nil {
		return err
	}
	return run(h, &reduces, reduceProblem{*d, aDesc.Desc, cDesc.Desc, f.Blend()},
		&plan.Args{Buffers: addresses{a, c, indices}, Scalars: []float64{f.Alpha, f.Beta}, Workspace: workspace, WorkspaceBytes: workspaceBytes})
}

func checkCapacity(name string, given, needed int) error {
	if given < needed {
		return cabi.Badf("%d bytes are given for %s, and %d are needed", given, name, needed)
	}
	return nil
}
