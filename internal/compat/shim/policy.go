package shim

import (
	"errors"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cabi"
	"github.com/tenslet/tenslet/internal/cabi/handover"
	"github.com/tenslet/tenslet/internal/compat/compare"
	"github.com/tenslet/tenslet/internal/cuda"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/lower"
	"github.com/tenslet/tenslet/internal/plan"
)

// OffVariable lists the families of operations that the libraries refuse, with commas between. It is for testing the hand-over.
const OffVariable = "TENSLET_OFF"

// Families are the words that OffVariable takes. "dense" is what a GPU of compute capability 10.x hands over, and "backward" is
// every gradient but an elementwise one.
var Families = []string{"all", "attention", "backward", "conv", "ctc", "dense", "dropout", "grid", "lrn", "map", "matmul", "norm", "pool", "reduce", "rnn", "softmax"}

var off = strings.FieldsFunc(os.Getenv(OffVariable), func(r rune) bool { return r == ',' })

// familiesOf names a graph's operations without their passes. Maps count only if there is nothing else.
func familiesOf(g *ir.Graph) (families []string) {
	for _, op := range g.Ops {
		name := op.Name()
		for _, qualifier := range [...]string{"affine-", "scaled-", "indirect-"} {
			name = strings.TrimPrefix(name, qualifier)
		}
		if family, _, _ := strings.Cut(name, "-"); family != "map" {
			families = append(families, family)
		}
	}
	if families == nil {
		return []string{"map"}
	} else if slices.ContainsFunc(g.Ops, isDense) {
		return append(families, "dense")
	}
	return families
}

// isDense reports whether tensor cores decide an operation's speed.
func isDense(op ir.Op) bool {
	switch op := op.(type) {
	case *ir.Conv:
		return op.Groups <= 1 || op.W.Dims[1] > 1
	case *ir.Matmul, *ir.ScaledMatmul, *ir.IndirectMatmul, *ir.Attention, *ir.AttentionBackward:
		return true
	}
	return false
}

func isBackward(op ir.Op) bool {
	conv, isConv := op.(*ir.Conv)
	return isConv && conv.Pass != ir.Fprop || strings.Contains(op.Name(), "-backward")
}

// lacksKernels reports whether a compute capability's tensor cores are reached through tcgen05, for which there are no kernels. 11.0 was once 10.1.
func lacksKernels(capability int) bool { return capability/10 == 10 || capability/10 == 11 }

// checkPolicy refuses a valid graph that the vendor's library is to have.
func checkPolicy(device backend.Device, g *ir.Graph, family string) error {
	families := []string{family}
	if family == "" && len(off) > 0 {
		families = familiesOf(g)
	}
	if len(off) > 0 && slices.ContainsFunc(g.Ops, isBackward) {
		families = append(families, "backward")
	}
	if i := slices.IndexFunc(off, func(word string) bool { return word == "all" || slices.Contains(families, word) }); i >= 0 {
		return cabi.Unsupportedf("%s switches off %s", OffVariable, off[i])
	}
	if gpu, ok := device.(*cuda.Device); ok && handover.Assured() && lacksKernels(gpu.Capability()) && slices.ContainsFunc(g.Ops, isDense) {
		return cabi.Unsupportedf("there are no kernels for the tensor cores of compute capability %.1f", float64(gpu.Capability())/10)
	}
	return nil
}

// checkSolvers leaves the vendor a quantised or grouped product for which a GPU has no kernel, since dequantising it first is several times slower.
func checkSolvers(device backend.Device, selection *plan.Selection) error {
	if handover.Assured() && !device.Info().HostMemory && slices.Contains(selection.Solvers(), lower.ScaledMatmulSolver) {
		return cabi.Unsupportedf("no kernel takes this product's quantised or grouped operands as they are")
	}
	return nil
}

// refusal is the error for a valid graph that is not served.
type refusal struct {
	error
	text func() string
}

func refuse(g *ir.Graph, reason error) error {
	return &refusal{reason, sync.OnceValue(func() string { return compare.Text(g) })}
}

// Problem implements report.Problem.
func (r *refusal) Problem() string { return r.text() }

func (r *refusal) Unwrap() []error { return []error{r.error, cabi.ErrUnsupported} }

// IsRefusal reports whether an error will be the same for the same problem, and so may be cached.
func IsRefusal(err error) bool { return err != nil && errors.Is(err, cabi.ErrUnsupported) }
