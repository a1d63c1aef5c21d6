package mixed

import (
	"fmt"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
)

// weightParams has all but the addresses.
func (p *problem) weightParams() weightParams {
	describe := func(t ir.Tensor, blockN, blockK int) tensorParams {
		described := tensorParams{BlockN: kernel.NewDivisor(blockN), BlockK: kernel.NewDivisor(blockK)}
		for axis := range t.Rank {
			described.Strides[axis] = uint64(t.Strides[axis] * t.Type.Size())
		}
		return described
	}
	w := weightParams{Values: describe(p.values, 1, p.op.BPacking.PerElement())}
	bytes := kernel.CeilDiv(p.k, p.base.B.chunkK()) * chunkBytes
	for i, t := range p.base.B.Tables {
		if t.present() {
			w.Tables[i], w.Prepared.TableOffsets[i] = describe(p.tables[i], p.block[0], p.block[1]), uint64(bytes)
			bytes += max(t.entries(p.k), 1) * t.entryBytes()
		}
	}
	w.Prepared.Pitch, w.Prepared.Strips = uint64(kernel.CeilDiv(bytes, lineBytes)*lineBytes), int32(p.strips())
	return w
}

func (p *problem) bindTensors(w *weightParams, f *backend.Frame) {
	w.Values.Base = gpu.PointerOf(f.Pointer(&p.values))
	for i := range p.tables {
		w.Tables[i].Base = gpu.PointerOf(f.Pointer(&p.tables[i]))
	}
}

func (p *problem) choice(t gpu.Target, c *candidate) backend.Choice {
	choice := backend.Choice{Config: c.String(), Seconds: c.seconds, Build: func() (backend.Kernel, error) {
		k, err := p.buildGEMM(t, c)
		if err != nil || c.B.Layout != prepared {
			return k, err
		}
		pack, err := p.buildPack(t)
		k.Prepare = pack.Launch
		return k, err
	}}
	if p.op.A.Type == ir.F32 && p.op.QuantizeA && c.Method != fma {
		choice.MathMode = backend.QuantizedA
	}
	if c.B.Layout == prepared {
		choice.Prepared = p.matrices * p.matrixBytes
		choice.Packing = &backend.Packing{Operands: p.operands(), Key: func() string {
			return fmt.Sprint("mixed ", p.base.B, p.matrices, p.n, p.k, p.weightParams())
		}}
	}
	return choice
}

func (p *problem) buildGEMM(t gpu.Target, c *candidate) (backend.Kernel, error) {
	op, size := p.op, c.A.Type.Size()
	program := &gpu.Program[gemmParams]{Kernel: c.gemmKernel, Grid: gpu.Grid{c.blocks()}, Params: gemmParams{
		M: int32(p.m), N: int32(p.n), K: int32(p.k),
		ColumnBlocks: kernel.NewDivisor(c.columnBlocks), RowBlocks: kernel.NewDivisor(c.rowBlocks / p.matrices),
		BlockStrips: int32(p.strips() / c.columnBlocks), ExtraStrips: int32(p.strips() % c.columnBlocks),
		SplitLength: int32(c.kTiles * c.tileK()), Prefetch: int32(c.prefetch * c.tileK()), Trigger: int32(c.trigger * c.tileK()),
		Groups:  groupParams{Count: int32(p.matrices)},
		StrideA: uint64(op.A.Strides[op.A.Rank-1] * size), B: p.weightParams(), Iter: p.space.Table,
	}}
	if c.Method == wgmma {
		a, _ := p.matrixA()
		if err := t.EncodeTensorMap(&program.Params.A, &gpu.TensorLayout{
			ElementBytes: size, Dims: []int{p.k, a.Dims[0]}, StrideBytes: []int{size, a.Strides[0] * size}, Box: []int{panelRowBytes / size, c.Rows}, Swizzle: panelRowBytes,
		}); err != nil {
			return backend.Kernel{}, err
		}
	}
	program.Bind = func(params *gemmParams, f *backend.Frame) error {
		if params.B.Prepared.Base = gpu.PointerOf(f.Prepared); c.B.Layout != prepared {
			p.bindTensors(&params.B, f)
		}
		params.Groups.Ends.Bind(f, &op.Ends)
		params.Scalars.Bind(f, op.Scalars, c.Epilogue.Formula.Compute)
		if p.space.Bind(&params.Iter, f); c.Method == wgmma {
			return t.SetTensorAddress(&params.A, f.Pointer(&op.A))
		}
		return nil
	}
	return program.Build(t)
}

func (p *problem) buildPack(t gpu.Target) (backend.Kernel, error) {
	return (&gpu.Program[packParams]{
		Kernel: packKernel{p.base.B}, Grid: gpu.Grid{p.matrices * p.strips()},
		Params: packParams{N: int32(p.n), K: int32(p.k), Strips: kernel.NewDivisor(p.strips()), B: p.weightParams()},
		Bind: func(params *packParams, f *backend.Frame) error {
			params.B.Prepared.Base = gpu.PointerOf(f.Prepared)
			p.bindTensors(&params.B, f)
			return nil
		},
	}).Build(t)
}
