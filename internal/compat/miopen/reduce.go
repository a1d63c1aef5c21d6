package miopen

import (
	"cmp"
	"unsafe"

	"github.com/tenslet/tenslet/internal/cabi"
	"github.com/tenslet/tenslet/internal/compat/shim"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/reduction"
)

type reduceDesc struct {
	op        reduceTensorOp
	compute   dataType
	nan       nanPropagation
	indices   reduceTensorIndices
	indexType indicesType
}

var (
	reductionKinds = [...]reduction.Kind{
		reduceTensorAdd: reduction.Sum, reduceTensorMul: reduction.Product, reduceTensorMin: reduction.Min, reduceTensorMax: reduction.Max,
		reduceTensorAmax: reduction.AbsMax, reduceTensorAvg: reduction.Mean, reduceTensorNorm1: reduction.Norm1, reduceTensorNorm2: reduction.Norm2,
	}
	reductionIndexTypes = [...]ir.DType{indices32: ir.U32, indices64: ir.I64, indices16: ir.U16, indices8: ir.U8}
)

func createReduceTensorDescriptor(out *cabi.Handle) error {
	return cabi.Create(out, reduceDesc{compute: typeFloat})
}

func destroyReduceTensorDescriptor(id cabi.Handle) error {
	return cabi.Destroy[reduceDesc](id, "reduceTensorDesc")
}

func setReduceTensorDescriptor(d *reduceDesc, op reduceTensorOp, compute dataType, nan nanPropagation, indices reduceTensorIndices, indexType indicesType) error {
	return cabi.Store(d, reduceDesc{op, compute, nan, indices, indexType})
}

func getReduceTensorDescriptor(d *reduceDesc, op *reduceTensorOp, compute *dataType, nan *nanPropagation, indices *reduceTensorIndices, indexType *indicesType) error {
	*op, *compute, *nan, *indices, *indexType = d.op, d.compute, d.nan, d.indices, d.indexType
	return nil
}

type reduceProblem struct {
	reduceDesc
	a, c  ir.Desc
	blend shim.Blend
}

// positions describes the indices, which are absent unless the reduction has them and they are wanted.
func (p reduceProblem) positions() (d ir.Desc, bytes int) {
	if p.indices == reduceTensorNoIndices || !reductionKinds[p.op].HasIndices() {
		return ir.Desc{}, 0
	}
	d = p.c.As(reductionIndexTypes[p.indexType]).Packed()
	return d, d.Bytes()
}

func (p reduceProblem) Describe(g *ir.Graph) error {
	positions, _ := p.positions()
	a, c, indices, kind := g.External(p.a), g.External(p.c), g.External(positions), reductionKinds[p.op]
	// Write C directly only without scaling or a wider compute type, which must precede the rounding to C's type.
	result, alpha, beta := c, g.Scalar(), g.Scalar()
	if wide := p.compute == typeDouble && p.c.Type != ir.F64; wide {
		result = g.Temp(p.c.As(ir.F64).Packed())
	} else if p.blend != shim.Overwrite {
		result = g.Temp(p.c.As(p.c.Type.Compute()).Packed())
	}
	r := kind.Of(result, a)
	r.Indices, r.SkipNaN = indices, kind.HasIndices() && p.nan == notPropagateNan
	if g.Add(kind.Steps(r, g.Temp)...); result != c {
		g.Add(p.blend.Map(c, result, alpha, beta))
	}
	return checkBroadcast("C", p.c, p.a)
}

func getReductionIndicesSize(_ *handle, d *reduceDesc, a, c *tensorDesc, bytes *int) error {
	if err := cmp.Or(c.checkSet("cDesc"), checkBroadcast("C", c.Desc, a.Desc)); err != nil {
		return err
	}
	_, *bytes = reduceProblem{reduceDesc: *d, c: c.Desc}.positions()
	return nil
}

func getReductionWorkspaceSize(h *handle, d *reduceDesc, a, c *tensorDesc, bytes *int) error {
	return h.putWorkspaceFor(reduceProblem{*d, a.Desc, c.Desc, shim.Overwrite}, bytes)
}

func reduceTensor(h *handle, d *reduceDesc, indices unsafe.Pointer, indicesBytes int, start unsafe.Pointer, bytes int,
	alpha unsafe.Pointer, aDesc *tensorDesc, a, beta unsafe.Pointer, cDesc *tensorDesc, c unsafe.Pointer) error {
	p, space := reduceProblem{*d, aDesc.Desc, cDesc.Desc, shim.Overwrite}, workspaceAt(start, bytes)
	s, err := shim.ReadScaling(aDesc.Type, alpha, beta)
	_, needed := p.positions()
	if err := cmp.Or(err, h.checkWorkspaceFor(p, space), workspaceAt(indices, indicesBytes).check("space for indices", needed)); err != nil {
		return err
	}
	p.blend = s.Blend()
	return h.runIn(space, p, scalars{s.Alpha, s.Beta}, a, c, indices)
}

// axisProblem reduces one axis, which y and the indices may leave out.
type axisProblem struct {
	kind          reduction.Kind
	x, y, indices ir.Desc
	axis          int
	zeroNaN       bool
}

func (p axisProblem) Describe(g *ir.Graph) error {
	if err := checkAxis("dim", p.axis, p.x); err != nil {
		return err
	}
	x, y, indices, reduced := g.External(p.x), g.External(p.y), g.External(p.indices), ir.AxesOf(p.axis).Reduced(p.x)
	if err := cmp.Or(viewAs(&y, "y", reduced), viewAs(&indices, "indice", reduced)); err != nil {
		return err
	}
	if !y.Present() {
		y = g.Temp(reduced)
	}
	r := p.kind.Of(y, x)
	if p.zeroNaN {
		m := ir.NewMapBuilder(p.x)
		v := m.Read(x)
		r = m.Reduce(ir.Sum, y, v.Apply(expr.Equal, v).Select(v, m.Const(0)))
	}
	r.Indices = indices
	g.Add(r)
	return nil
}

func getSumWorkspaceSize(h *handle, x *tensorDesc, axis int, y *tensorDesc, bytes *int) error {
	return h.putWorkspaceFor(axisProblem{kind: reduction.Sum, x: x.Desc, y: y.Desc, axis: axis}, bytes)
}

func sumForward(h *handle, nan sumNanPropagation, start unsafe.Pointer, bytes int, xDesc *tensorDesc, x unsafe.Pointer, axis int, yDesc *tensorDesc, y unsafe.Pointer) error {
	p, space := axisProblem{kind: reduction.Sum, x: xDesc.Desc, y: yDesc.Desc, axis: axis}, workspaceAt(start, bytes)
	if err := h.checkWorkspaceFor(p, space); err != nil {
		return err
	}
	p.zeroNaN = nan == sumNotPropagateNan
	return h.runIn(space, p, nil, x, y)
}

func reduceExtremeForward(h *handle, xDesc *tensorDesc, x unsafe.Pointer, axis int, op reduceExtremeOp,
	yDescOrNil *tensorDesc, y unsafe.Pointer, indicesDescOrNil *tensorDesc, indices unsafe.Pointer) error {
	p := axisProblem{kind: reduction.Max, x: xDesc.Desc, indices: given(indicesDescOrNil, indices), axis: axis}
	if op == reduceExtremeArgmin || op == reduceExtremeMin {
		p.kind = reduction.Min
	}
	if op == reduceExtremeMin || op == reduceExtremeMax {
		if p.y = given(yDescOrNil, y); y == nil {
			return cabi.Badf("y is null")
		}
	} else if indices == nil {
		return cabi.Badf("indice is null")
	}
	return h.run(p, nil, x, y, indices)
}
