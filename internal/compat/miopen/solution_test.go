package miopen

import (
	"errors"
	"testing"

	"github.com/tenslet/tenslet/internal/cabi"
	"github.com/tenslet/tenslet/internal/compat/front"
	"github.com/tenslet/tenslet/internal/ir"
)

// A checksum does not stop a blob that was written with intent.
func TestSolutionsWithImpossibleContentsAreRefused(t *testing.T) {
	for name, change := range map[string]func(*solution){
		"no parts":   func(s *solution) { s.Parts = nil },
		"kind":       func(s *solution) { s.Parts[0].Kind = opKinds },
		"axes":       func(s *solution) { s.Parts[0].Conv.Geometry.Axes = 9 },
		"groups":     func(s *solution) { s.Parts[0].Conv.Geometry.Groups = 0 },
		"direction":  func(s *solution) { s.Parts[0].Direction = problemDirectionInference },
		"activation": func(s *solution) { s.Parts[0].Activation.Mode = -1 },
		"rank":       func(s *solution) { s.Parts[0].Tensors[tensorConvolutionX] = ir.Desc{Type: ir.F32, Rank: 99} },
	} {
		s := &solution{Parts: []part{{
			Conv: convDesc{Geometry: geometry{Axes: 2, Groups: 1}}, Tensors: map[tensorArgumentId]ir.Desc{tensorConvolutionX: ir.Packed(ir.F32, 1)},
		}}}
		if _, err := decodeSolution(must(s.encode())); err != nil {
			t.Fatal(err)
		}
		change(s)
		if _, err := decodeSolution(must(s.encode())); !errors.Is(err, cabi.ErrBadParam) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestSolutionsStayWithTheirKindOfDevice(t *testing.T) {
	h := &handle{Session: must(front.NewSession())}
	if err := runSolution(h, &solution{Device: "abacus"}, 0, nil, nil, 0); statusOf(nil, err) != int32(statusVersionMismatch) {
		t.Error(err)
	}
}
