package opgraph

import "github.com/tenslet/tenslet/internal/ir"

// Pool is ir.Pool, or with Backward ir.PoolBackward, whose result becomes
// Alpha·result + Beta·old. Y holds dy in the backward pass, which takes each
// maximum from Indices or else from X.
type Pool struct {
	ir.Pooling
	Backward          bool
	X, Y, DX, Indices *Tensor
	Alpha, Beta       float64
}

func (p *Pool) ports() (in, out []*Tensor) {
	switch {
	case !p.Backward:
		return []*Tensor{p.X}, []*Tensor{p.Y, p.Indices}
	case p.Mode == ir.PoolMax && p.Indices == nil:
		return []*Tensor{p.Y, p.X, nil}, []*Tensor{p.DX}
	}
	return []*Tensor{p.Y, nil, p.Indices}, []*Tensor{p.DX}
}

func (p *Pool) emit(t *translator) error {
	in, out := p.ports()
	if err := need("resample", []string{"the input", "the output"}, in[0], out[0]); err != nil {
		return err
	}
	result, finish := t.blend(out[0], p.Alpha, p.Beta)
	if p.Backward {
		t.Graph.Add(&ir.PoolBackward{DY: t.read(in[0]), X: t.read(in[1]), Indices: unsigned(t.read(in[2])), DX: result, Pooling: p.Pooling})
	} else {
		t.Graph.Add(&ir.Pool{X: t.read(p.X), Y: result, Indices: unsigned(t.write(p.Indices)), Pooling: p.Pooling})
	}
	finish()
	return nil
}

// unsigned views I8 indices, which only the two passes read, as U8.
func unsigned(indices ir.Tensor) ir.Tensor {
	if indices.Type == ir.I8 {
		indices.Type = ir.U8
	}
	return indices
}
