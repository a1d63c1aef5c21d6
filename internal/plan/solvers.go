package plan

import (
	"slices"

	"github.com/tenslet/tenslet/internal/ir"
)

// Solvers names the solvers that s uses, those inside expansions too, once each and in order of first use.
func (s *Selection) Solvers() (names []string) {
	for _, id := range s.Choices() {
		if !slices.Contains(names, id.Solver) {
			names = append(names, id.Solver)
		}
	}
	return names
}

// Choices is Solvers with their configurations.
func (s *Selection) Choices() []ChoiceID { return s.root.appendChoices(nil) }

func (s *schedule) appendChoices(ids []ChoiceID) []ChoiceID {
	for _, c := range s.constants {
		ids = c.selection.root.appendChoices(ids)
	}
	for _, step := range s.steps {
		best := step.chosen
		if !slices.Contains(ids, best.ChoiceID) {
			ids = append(ids, best.ChoiceID)
		}
		if best.expansion != nil {
			ids = best.expansion.appendChoices(ids)
		}
	}
	return ids
}

// Graph returns what s was selected for, which must not be changed.
func (s *Selection) Graph() *ir.Graph { return s.graph }
