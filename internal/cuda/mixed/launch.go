package mixed

import (
	"errors"
	"fmt"
	"unsafe"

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
	if err := p.encodeMaps(t, c, &program.Params); err != nil {
		return backend.Kernel{}, err
	}
	program.Bind = func(params *gemmParams, f *backend.Frame) error {
		if params.B.Prepared.Base = gpu.PointerOf(f.Prepared); c.B.Layout != prepared {
			p.bindTensors(&params.B, f)
		}
		params.Groups.Ends.Bind(f, &op.Ends)
		params.Scalars.Bind(f, op.Scalars, c.Epilogue.Formula.Compute)
		p.space.Bind(&params.Iter, f)
		return p.bindMaps(t, c, params, f)
	}
	return program.Build(t)
}

func (p *problem) encodeMaps(t gpu.Target, c *candidate, params *gemmParams) error {
	if !c.TMA && c.Method != wgmma {
		return nil
	}
	maps, size := &params.Maps, c.A.Type.Size()
	a, _ := p.matrixA()
	length, swizzle := c.activationBox()
	err := t.EncodeTensorMap(&maps.A, &gpu.TensorLayout{
		ElementBytes: size, Dims: []int{p.k, a.Dims[0]}, StrideBytes: []int{size, a.Strides[0] * size}, Box: []int{length, c.Rows}, Swizzle: swizzle,
	})
	if !c.TMA {
		return err
	}
	// A box has as many strips as the widest block.
	strips, pitch, chunkK := kernel.CeilDiv(p.strips(), c.columnBlocks), int(params.B.Prepared.Pitch), c.B.chunkK()
	err = errors.Join(err, t.EncodeTensorMap(&maps.Values, &gpu.TensorLayout{
		ElementBytes: wordBytes, Dims: []int{chunkBytes / wordBytes, kernel.CeilDiv(p.k, chunkK), p.matrices * p.strips()},
		StrideBytes: []int{wordBytes, chunkBytes, pitch}, Box: []int{chunkBytes / wordBytes, c.tileK() / chunkK, strips},
	}))
	stripBytes := c.tileK() / chunkK * chunkBytes
	for i, table := range c.B.Tables {
		if words := table.entryBytes() / wordBytes; table.Span > 0 {
			stripBytes += table.entries(c.tileK()) * table.entryBytes()
			err = errors.Join(err, t.EncodeTensorMap(&maps.Tables[i], &gpu.TensorLayout{
				ElementBytes: wordBytes, Dims: []int{table.entries(p.k) * words, p.matrices * p.strips()},
				StrideBytes: []int{wordBytes, pitch}, Box: []int{table.entries(c.tileK()) * words, strips},
			}))
		}
	}
	maps.StageBytes = int32(c.stageLayout().values + strips*stripBytes)
	return err
}

func (p *problem) bindMaps(t gpu.Target, c *candidate, params *gemmParams, f *backend.Frame) (err error) {
	if c.TMA || c.Method == wgmma {
		err = t.SetTensorAddress(&params.Maps.A, f.Pointer(&p.op.A))
	}
	if !c.TMA {
		return err
	}
	for i, table := range c.B.Tables {
		if table.Span > 0 {
			err = errors.Join(err, t.SetTensorAddress(&params.Maps.Tables[i], unsafe.Add(f.Prepared, params.B.Prepared.TableOffsets[i])))
		}
	}
	return errors.Join(err, t.SetTensorAddress(&params.Maps.Values, f.Prepared))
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
