package norm

import (
	"slices"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/vec"
	"github.com/tenslet/tenslet/internal/ir"
)

// stagedTensor has x's layout. All passes over a block share its transposed copy.
type stagedTensor struct {
	ir.Tensor
	written bool
}

// stage lists op's operands that have x's layout.
func (g *geometry) stage(op ir.Op) {
	for _, o := range ir.Operands(op) {
		if g.abreast > 0 && o.SameLayout(g.x) && g.stagedIndex(o.Tensor, o.Written) < 0 {
			g.staged = append(g.staged, stagedTensor{*o.Tensor, o.Written})
		}
	}
}

func (g *geometry) stagedIndex(t *ir.Tensor, written bool) int {
	return slices.IndexFunc(g.staged, func(s stagedTensor) bool { return s.SameView(*t) && s.written == written })
}

// transposeElements of the compute type hold a transposed block of any type.
func (g *geometry) transposeElements() int { return 2 * g.terms * vec.Padded(g.blocks.Size) }

func (m *memory[T]) transposed(g *geometry, v vector) vec.Rows {
	return vec.RowsOf(m.transposeBuffers[int(v-firstTransposed)*g.transposeElements():], vec.Padded(m.rows))
}

// transpose copies a block of the staged inputs from [slab][term][row] to [term][slab][row], or of the outputs back.
func (m *memory[T]) transpose(f *backend.Frame, g *geometry, outputs bool) {
	for i := range g.staged {
		t := &g.staged[i]
		if t.written != outputs {
			continue
		}
		size, slabs, local := t.Type.Size(), m.rows/g.abreast, m.transposed(g, firstTransposed+vector(i))
		tensor := unsafe.Add(f.Pointer(&t.Tensor), m.row*g.terms*size)
		if run := g.abreast * size; 8%run == 0 { // a run moves as one element
			local.Stride /= g.abreast
			if packed := (vec.Rows{At: tensor, Stride: g.terms}); outputs {
				vec.Transpose(run, packed, local, g.terms, slabs)
			} else {
				vec.Transpose(run, local, packed, slabs, g.terms)
			}
			continue
		}
		for term := range g.terms {
			to := vec.Rows{At: unsafe.Add(local.At, term*local.Stride*size), Stride: g.abreast}
			from := vec.Rows{At: unsafe.Add(tensor, term*g.abreast*size), Stride: g.terms * g.abreast}
			if outputs {
				to, from = from, to
			}
			vec.Move(size, to, 1, from, 1, slabs, g.abreast)
		}
	}
}
