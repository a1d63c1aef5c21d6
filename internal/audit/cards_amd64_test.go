package audit

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/bench"
	"github.com/tenslet/tenslet/internal/cuda"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/plan"
	"github.com/tenslet/tenslet/internal/ptx"
)

func TestPinnedSolversOnCards(t *testing.T) {
	for _, card := range cuda.Cards {
		checkPins(t, card.Name, card.Absent(), 64, ir.F16)
	}
}

// bert lists BERT-base's matmuls and attention on sequences of 128 tokens, in both directions.
func bert(batch int, element ir.DType) (layers []bench.Problem) {
	add := func(format string, args ...any) {
		layers = append(layers, bench.Problem{Op: must(ir.Parse(strings.ReplaceAll(fmt.Sprintf(format, args...), "T", element.String())))})
	}
	for _, size := range [][2]int{{768, 768}, {768, 2304}, {768, 3072}, {3072, 768}, {768, 30522}} {
		tokens, in, out := 128*batch, size[0], size[1]
		add("matmul a=T[%d,%d] b=T[%[2]d,%d]:t program=add(x0,x1) in=T[%[3]d]", tokens, in, out)
		add("matmul a=T[%d,%d] b=T[%[2]d,%d]", tokens, out, in)
		add("matmul a=T[%d,%d]:t b=T[%[2]d,%d]", out, tokens, in)
	}
	add("attention q=T[%d,12,128,64] bias=T[%[1]d,1,1,128]", batch)
	add("attention-backward q=T[%d,12,128,64] dropout=0.1", batch)
	return layers
}

// Turing's tensor cores have no bf16.
func TestNoCardMultipliesHalvesWithFMAs(t *testing.T) {
	for _, card := range cuda.Cards {
		device := card.Absent()
		for batch, element := range map[int]ir.DType{1: ir.F16, 32: ir.BF16} {
			if card.Arch().CheckMMA(ptx.BF16) != nil {
				element = ir.F16
			}
			all := workloads(batch, element)
			all["transformer"] = bert(batch, element)
			for _, layers := range all {
				for _, layer := range layers {
					solvers := must(plan.Select(device, ir.GraphOf(layer.Op), plan.Options{Allow: backend.AnyMathMode})).Solvers()
					if slices.ContainsFunc(solvers, func(name string) bool { return strings.HasSuffix(name, ".fma") || name == "dense.skinny" }) {
						t.Errorf("%s takes %v for %s", card.Name, solvers, ir.Format(layer.Op))
					}
				}
			}
		}
	}
}
