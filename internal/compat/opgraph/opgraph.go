// Package opgraph translates the operation graphs of cuDNN's and MIOpen's graph APIs into the IR. A pattern matcher replaces
// attention that is written as primitive nodes with one fused operation; the planner fuses the rest.
package opgraph

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/plan"
)

// Tensor is an input or output of a node; nil is an absent one. Tensors with equal UIDs are the
// same memory, which may be viewed in several ways unless it is virtual.
type Tensor struct {
	ir.Desc
	UID int64
	// Virtual tensors are intermediates, which the caller does not allocate. ByValue ones are scalars in host memory, read at execution.
	Virtual, ByValue bool
	// Unaligned is ir.Tensor's.
	Unaligned bool
	// Offsets makes a tensor [batch, heads, length, head dimension] ragged: sequence i starts at element Offsets[i].
	Offsets *Tensor
	// OffsetUnit, unless 0, multiplies Offsets.
	OffsetUnit int
	// Cumulative marks sequence lengths stored as an exclusive prefix sum, of batch + 1 elements.
	Cumulative bool
	// Constant, if not nil, is the compile-time value of a ByValue tensor.
	Constant *float64
	// Blocked, if present, is the Memory of the BlockedLayout whose Plain is Desc.
	Blocked ir.Desc
	// BitPacked marks a non-virtual Bool tensor whose element at offset i is bit i%8 of byte i/8.
	BitPacked bool
	// Complex makes Desc that of the real parts. Each imaginary part is the next element in memory.
	Complex bool
	// Packing marks a 4-bit tensor. Desc counts its numbers, and has their unpacked type.
	Packing ir.Packing
	// E8M0 marks U8 block scales that are exponents. Swizzled ones are stored as quantize.Swizzle says.
	E8M0, Swizzled bool

	// transposed marks a view of a virtual tensor with its last two axes swapped.
	transposed bool
}

// Node is one operation. Translate never changes it.
type Node interface {
	// tensors lists the node's inputs and outputs; any may be nil.
	tensors() (in, out []*Tensor)
	emit(t *translator) error
}

func inputs(n Node) []*Tensor {
	in, out := n.tensors()
	in = present(in)
	for _, t := range slices.Concat(in, present(out)) {
		if t.Offsets != nil {
			in = append(in, t.Offsets)
		}
	}
	return in
}

func outputs(n Node) []*Tensor {
	_, out := n.tensors()
	return present(out)
}

func present(tensors []*Tensor) []*Tensor {
	return slices.DeleteFunc(slices.Clone(tensors), func(t *Tensor) bool { return t == nil })
}

func unsupportedf(format string, args ...any) error {
	return fmt.Errorf("%w: %s", plan.ErrUnsupported, fmt.Sprintf(format, args...))
}

// need returns an error naming the first absent tensor.
func need(node string, names []string, tensors ...*Tensor) error {
	if i := slices.Index(tensors, nil); i >= 0 {
		return fmt.Errorf("%s: %s is missing", node, names[i])
	}
	return nil
}

// MaxNodes bounds a graph. Backward attention, the largest that clients build, has about 50 nodes.
const MaxNodes = 1024

// Translate turns nodes, given in any order, into a valid graph.
func Translate(nodes []Node) (*Program, error) {
	sorted, err := schedule(nodes)
	if err == nil {
		sorted, err = canonicalise(withDequantizedAttention(sorted))
	}
	if err != nil {
		return nil, err
	}
	if i := slices.IndexFunc(sorted, isSynced); i >= 0 {
		return translateSynced(sorted, i)
	}
	unfused, err := emit(sorted)
	if err != nil {
		return nil, err
	}
	unfused.nodes = sorted
	p := unfused.fused(nil)
	return p, checkUnfused(p.nodes)
}

// fused returns p with its attention fused, specialised to the pack's by-value scalars if there
// is a pack. If the fused operation cannot express the graph, it returns p.
func (p *Program) fused(pack *Pack) *Program {
	if nodes, guards := fuseAttention(p.nodes, pack); nodes != nil {
		if fused, err := emit(nodes); err == nil {
			fused.Unfused, fused.nodes, fused.guards = p, nodes, guards
			return fused
		}
	}
	return p
}

// schedule sorts the nodes topologically.
func schedule(nodes []Node) ([]Node, error) {
	if len(nodes) == 0 {
		return nil, errors.New("the graph has no operations")
	} else if len(nodes) > MaxNodes {
		return nil, unsupportedf("the graph has %d operations; the limit is %d", len(nodes), MaxNodes)
	}
	producers, err := producersOf(nodes)
	if err != nil {
		return nil, err
	}
	return sortNodes(nodes, producers, false)
}

// sortNodes is a depth-first topological sort. In a subgraph, virtual tensors without a producer are its arguments.
func sortNodes(nodes []Node, producers map[int64]Node, isSubgraph bool) ([]Node, error) {
	var sorted []Node
	visited := map[Node]bool{} // false while a node's inputs are being placed
	var visit func(n Node) error
	visit = func(n Node) error {
		if done, seen := visited[n]; done {
			return nil
		} else if seen {
			return errors.New("the graph has a cycle")
		}
		visited[n] = false
		for _, in := range inputs(n) {
			// A node that writes its own input updates a non-virtual tensor in place.
			if producer := producers[in.UID]; producer != nil && producer != n {
				if err := visit(producer); err != nil {
					return err
				}
			} else if in.Virtual && (producer != nil || !isSubgraph) {
				return fmt.Errorf("no operation before its reader writes virtual tensor %d", in.UID)
			}
		}
		visited[n], sorted = true, append(sorted, n)
		return nil
	}
	for _, n := range nodes {
		if err := visit(n); err != nil {
			return nil, err
		}
	}
	return sorted, nil
}

func producersOf(nodes []Node) (map[int64]Node, error) {
	producers, first := map[int64]Node{}, map[int64]*Tensor{}
	for _, n := range nodes {
		for _, t := range append(inputs(n), outputs(n)...) {
			if first[t.UID] == nil {
				first[t.UID] = t
			}
			if err := t.checkAgainst(first[t.UID]); err != nil {
				return nil, fmt.Errorf("tensor %d: %w", t.UID, err)
			}
		}
		for _, t := range outputs(n) {
			if producers[t.UID] != nil || t.ByValue {
				return nil, fmt.Errorf("tensor %d is written twice, or written and passed by value", t.UID)
			}
			producers[t.UID] = n
		}
	}
	return producers, nil
}

func (t *Tensor) checkAgainst(other *Tensor) error {
	switch {
	case t.ByValue && (t.Virtual || t.Count() != 1):
		return fmt.Errorf("a tensor passed by value is not virtual and has one element, but this has shape %v", t.Shape())
	case t.Virtual != other.Virtual || t.ByValue != other.ByValue, t.Virtual && t.transposed == other.transposed && !t.SameShape(other.Desc), t.ByValue && t.Type != other.Type:
		return fmt.Errorf("its number names two different tensors, %v and %v", other.Desc, t.Desc)
	case (t.Offsets == nil) != (other.Offsets == nil), t.Blocked != other.Blocked, t.BitPacked != other.BitPacked,
		t.Packing != other.Packing, t.E8M0 != other.E8M0, t.Swizzled != other.Swizzled, t.Packing != ir.Unpacked && t.Virtual && t.Desc != other.Desc:
		return errors.New("its number names tensors that are ragged, vectorised, swizzled or packed in different ways")
	case t.BitPacked && (t.Offsets != nil || t.Blocked.Present()):
		return unsupportedf("a bit-packed tensor cannot be ragged or vectorised")
	case t.Cumulative && (t.Virtual || t.ByValue || t.Type.IsFloat() || t.Count() != t.Dims[0] || t.Count() < 2):
		return fmt.Errorf("cumulative lengths are a column of two or more integers in device memory, but this is %v", t.Desc)
	case t.Offsets != nil:
		return cmp.Or(t.checkOffsets(), t.Validate())
	}
	return t.Validate()
}
