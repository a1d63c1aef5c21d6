package opgraph

import (
	"fmt"
	"slices"
	"unsafe"

	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/plan"
)

// Program is a translated graph, and the way from UIDs to its arguments.
type Program struct {
	Graph *ir.Graph
	// Literal is the graph as it was written, if Graph has raised attention
	// from it. It serves the runs that Holds turns down.
	Literal *Program

	buffers     []int64   // the UID of each of the graph's first buffers
	scalars     []*Tensor // of each run-time scalar
	assumptions []assumption
}

// assumption is something that raising took for granted of numbers passed by value.
type assumption struct {
	of    []*Tensor
	holds func(values [maxAssumed]float64) bool
}

const maxAssumed = 4

// Pack is a run's addresses: on the device, or for tensors passed by value on the host.
type Pack struct {
	UIDs     []int64
	Pointers []unsafe.Pointer
}

func (k *Pack) find(uid int64) unsafe.Pointer {
	if i := slices.Index(k.UIDs, uid); i >= 0 && i < len(k.Pointers) {
		return k.Pointers[i]
	}
	return nil
}

// Holds reports whether the pack's values let Graph stand for Literal.
func (p *Program) Holds(pack *Pack) bool {
	for _, a := range p.assumptions {
		var values [maxAssumed]float64
		for i, t := range a.of {
			at := pack.find(t.UID)
			if at == nil {
				return false
			}
			values[i] = t.Type.Load(at)
		}
		if !a.holds(values) {
			return false
		}
	}
	return true
}

// Bind appends the graph's arguments to buffers and scalars, and returns them.
func (p *Program) Bind(pack *Pack, buffers []unsafe.Pointer, scalars []float64) ([]unsafe.Pointer, []float64, error) {
	for _, uid := range p.buffers {
		at := pack.find(uid)
		if at == nil {
			return nil, nil, missing(uid)
		}
		buffers = append(buffers, at)
	}
	for _, t := range p.scalars {
		at := pack.find(t.UID)
		if at == nil {
			return nil, nil, missing(t.UID)
		}
		scalars = append(scalars, t.Type.Load(at))
	}
	return buffers, scalars, nil
}

func missing(uid int64) error {
	return fmt.Errorf("%w: the variant pack has no address for tensor %d", plan.ErrBadArgument, uid)
}
