package cudnn

import (
	"strings"
	"testing"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/compat/opgraph"
	"github.com/tenslet/tenslet/internal/compat/shim"
	"github.com/tenslet/tenslet/internal/cpu"
	"github.com/tenslet/tenslet/internal/ir"
)

// The backward operation would refuse the subgraph, by which time tenslet had drawn the mask.
func TestMaskIsLeftToTheVendorAfterAScoreModifierWithNoBackwardPass(t *testing.T) {
	scores := ir.Packed(ir.F32, 1, 1, 4, 4)
	x, y := &opgraph.Tensor{Desc: scores, UID: 1, Virtual: true}, &opgraph.Tensor{Desc: scores, UID: 2, Virtual: true}
	square := must(opgraph.NewSubgraph([]opgraph.Node{&opgraph.Pointwise{Op: opgraph.Mul, X: x, B: x, Y: y, Alpha1: 1, Alpha2: 1}}))
	forward := &opgraph.Attention{AttentionInputs: opgraph.AttentionInputs{ScoreMod: must(opgraph.NewScoreMod(square, x.UID, y.UID))}}
	g := &operationGraph{source: &record{}, Program: &opgraph.Program{Graph: &ir.Graph{}}}
	g.source.Put(setting{Name: attrOperationgraphOps, Links: []*record{{Parsed: forward}}})
	if err := g.doubtBackward(); err == nil || !strings.Contains(err.Error(), "only adds to the scores") {
		t.Errorf("the doubt is %v", err)
	}
}

type withoutSolvers struct{ backend.Device }

func (withoutSolvers) Solvers() []backend.Solver { return nil }

func TestMaskIsLeftToTheVendorIfTheBackwardPassHasNoPlan(t *testing.T) {
	forward := must(ir.Parse("attention q=f16[1,2,8,16] k=f16[4,2,2,16] v=f16[4,2,2,16] keylengths=i32[1] keypages=i32[1,4] dropout=0.25"))
	device := cpu.New(1)
	g := &operationGraph{source: &record{}, Program: &opgraph.Program{Graph: ir.GraphOf(forward)}, device: device}
	if err := g.doubtBackward(); err != nil {
		t.Errorf("with every solver: %v", err)
	}
	g.device = withoutSolvers{device}
	if err := g.doubtBackward(); !shim.IsRefusal(err) {
		t.Errorf("with none, the doubt is %v", err)
	}
}
