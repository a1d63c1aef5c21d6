package plan

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/ir"
)

// Selection is a plan with every choice made and nothing compiled. Vendors'
// algorithm lists, heuristics and engines are all views of Alternatives.
type Selection struct {
	// ChoiceID is the choice for MainOp.
	ChoiceID ChoiceID
	// MainOp is the fused operation with the most work, ranking maps, gathers and scatters last.
	// It is nil if there is nothing to do.
	MainOp    ir.Op
	MathMode  backend.MathMode
	Workspace int     // bytes
	Seconds   float64 // estimated

	device   backend.Device
	graph    *ir.Graph
	options  Options
	root     *schedule
	mainStep int
}

// Allowed is the math modes that the selection could have used.
func (s *Selection) Allowed() backend.MathMode { return s.options.Allow }

// Select validates a graph and selects its solvers, without compiling. The selection keeps g,
// which must not change afterwards.
func Select(device backend.Device, g *ir.Graph, options Options) (*Selection, error) {
	return NewPlanner(device, options).Select(g)
}

// Select is the function of that name, but reuses what Estimate found.
func (sel *Planner) Select(g *ir.Graph) (*Selection, error) {
	if err := g.Validate(); err != nil {
		return nil, err
	}
	root, err := sel.schedule(g.Ops, g.Temporary, sel.budget(), 0)
	if err != nil {
		return nil, err
	}
	options := sel.Options
	options.Packed = nil // which may refer to weights that the caller will drop
	s := &Selection{device: sel.device, graph: g, options: options, root: root}
	most := math.Inf(-1)
	for i, st := range root.steps {
		if len(root.steps) > 1 && st.problem.work() > most {
			s.mainStep, most = i, st.problem.work()
		}
	}
	s.summarise()
	return s, nil
}

func (p *problem) work() float64 {
	if p.knownWork == 0 {
		switch p.op.(type) {
		case *ir.Map, *ir.Gather, *ir.Scatter:
			p.knownWork = -1 / float64(1+ir.Traffic(p.op))
		default:
			p.knownWork = ir.FLOPs(p.op) + float64(ir.Traffic(p.op))
		}
	}
	return p.knownWork
}

func (s *Selection) summarise() {
	s.Seconds, s.MathMode = s.root.totals()
	s.Workspace = s.root.workspace
	if len(s.root.steps) > 0 {
		step := &s.root.steps[s.mainStep]
		s.MainOp, s.ChoiceID = step.op, step.chosen.ChoiceID
	}
}

// Alternatives returns a selection for each candidate of MainOp, best first, starting with s's.
func (s *Selection) Alternatives() []*Selection {
	if s.MainOp == nil {
		return []*Selection{s}
	}
	candidates := s.root.steps[s.mainStep].candidates()
	selections := make([]*Selection, len(candidates))
	selections[0] = s
	for i, c := range candidates[1:] {
		root, other := *s.root, *s
		root.steps = slices.Clone(root.steps)
		root.steps[s.mainStep].chosen = c
		root.layOut()
		other.root = &root
		other.summarise()
		selections[1+i] = &other
	}
	return selections
}

// Pruned returns s without the candidates that were not chosen and the solvers' refusals, which are most of
// its memory. It is for plans that are kept by the thousand, and has no other Alternatives.
func (s *Selection) Pruned() *Selection {
	pruned := *s
	pruned.root = s.root.pruned(map[*candidate]*problem{})
	return &pruned
}

// pruned takes the problems that have been made of each chosen candidate, so that steps go on sharing kernels.
func (s *schedule) pruned(made map[*candidate]*problem) *schedule {
	pruned := *s
	pruned.steps = slices.Clone(s.steps)
	for i := range pruned.steps {
		st := &pruned.steps[i]
		p := made[st.chosen]
		if p == nil {
			chosen := *st.chosen
			if chosen.expansion != nil {
				chosen.expansion = chosen.expansion.pruned(made)
			}
			p = &problem{op: st.problem.op, buffers: st.problem.buffers, scalars: st.problem.scalars, candidates: []*candidate{&chosen}, ranked: true}
			made[st.chosen] = p
		}
		st.problem, st.chosen = p, p.candidates[0]
	}
	return &pruned
}

// With returns the alternative that uses the given choice.
func (s *Selection) With(id ChoiceID) (*Selection, error) {
	for _, other := range s.Alternatives() {
		if other.ChoiceID == id {
			return other, nil
		}
	}
	return nil, fmt.Errorf("%w: %v is not among the choices for this problem", ErrUnsupported, id)
}

// Summary counts the steps by operation, and gives their estimated time.
func (s *Selection) Summary() string {
	var names []string
	counts := map[string]int{}
	for _, step := range s.root.steps {
		name := step.op.Name()
		if counts[name]++; counts[name] == 1 {
			names = append(names, name)
		}
	}
	slices.SortStableFunc(names, func(a, b string) int { return counts[b] - counts[a] })
	for i, name := range names {
		names[i] = fmt.Sprint(counts[name], " ", name)
	}
	return fmt.Sprintf("%d (%s), about %.3g ms", len(s.root.steps), strings.Join(names, ", "), s.Seconds*1e3)
}

// Explain says, for each step, what was chosen, what else could have been, and
// why the other solvers declined.
func (s *Selection) Explain() string {
	var text strings.Builder
	fmt.Fprintf(&text, "plan for %s: workspace %d bytes, %v arithmetic\n", s.device.Info().Name, s.Workspace, s.MathMode)
	s.root.explain(&text, "")
	return text.String()
}

// maxExplained keeps the explanation of a long expansion, such as a recurrence's, readable.
const maxExplained = 12

func (s *schedule) explain(text *strings.Builder, indent string) {
	for _, c := range s.constants {
		for _, step := range c.selection.root.steps {
			fmt.Fprintf(text, "%sonce: %s (%v)\n", indent, ir.Format(step.op), step.chosen.ChoiceID)
		}
	}
	for i, step := range s.steps {
		if indent != "" && i == maxExplained {
			fmt.Fprintf(text, "%s… and %d more steps\n", indent, len(s.steps)-i)
			return
		}
		fmt.Fprintf(text, "%s%d. %s\n", indent, i+1, ir.Format(step.op))
		for j, c := range step.candidates() {
			status := "slower:  "
			if j == 0 {
				status = "chosen:  "
			} else if c.Seconds < step.chosen.Seconds && !step.problem.tuned {
				status = "unused:  "
			}
			fmt.Fprintf(text, "%s   %s %v (about %.3g µs, workspace %d, %v)\n", indent, status, c.ChoiceID, c.Seconds*1e6, c.Workspace, c.MathMode)
			if j == 0 && c.expansion != nil {
				c.expansion.explain(text, indent+"      ")
			}
		}
		for _, refusal := range step.problem.refusals {
			fmt.Fprintf(text, "%s   declined: %s\n", indent, refusal)
		}
	}
}
