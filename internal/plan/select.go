// Package plan turns a graph into launches: it chooses a solver for each
// operation, lays out the workspace, and runs the result.
package plan

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/lower"
)

// ErrUnsupported is wrapped by the error for a valid problem that no solver takes.
var ErrUnsupported = errors.New("not supported")

// ChoiceID identifies one choice of one solver, in a form that can be stored.
type ChoiceID struct{ Solver, Config string }

func (p ChoiceID) String() string { return strings.TrimSuffix(p.Solver+"/"+p.Config, "/") }

// Options narrow the planner's choices. The zero value allows exact,
// deterministic kernels with any workspace.
type Options struct {
	// Allow is the math modes that kernels may use.
	Allow backend.MathMode
	// MaxWorkspace bounds the workspace in bytes, if LimitWorkspace is set.
	MaxWorkspace   int
	LimitWorkspace bool
	// Ranking, if not nil, gives the autotuned choices for an operation, fastest
	// first. They go before the others; any that no longer apply are ignored.
	Ranking func(op ir.Op) []ChoiceID
	// Among, if not nil, narrows the search for an operation that has no ranking: to the
	// device's solvers that it names, with any of their kernels, but only the expansions that it lists.
	Among []ChoiceID
	// Packed, if not nil, reports whether the caller holds a Preparation with
	// this key and these sources. A choice that uses it is taken unless it is much slower.
	Packed func(key string, sources []ir.Tensor) bool
	// CopyInputs lets a run give any input the address of an output, whatever
	// their layouts and operations, at the cost of a copy. It is for graphs
	// that came to the planner fused, whose callers cannot know their steps.
	CopyInputs bool
}

// maxNesting bounds expansions within expansions.
const maxNesting = 6

// candidate is a choice with its expansion, if any, already planned.
type candidate struct {
	ChoiceID
	backend.Choice
	expansion *schedule
	// packingKey is Packing.Key, computed once.
	packingKey func() string
}

// problem is what the steps that differ only in their buffers and scalars share: the operation, with
// those numbered in order of use, its candidates, best first, and the other solvers' refusals.
type problem struct {
	op               ir.Op
	buffers, scalars int
	candidates       []*candidate
	refusals         []refusal
	ranked, tuned    bool
	knownWork        float64
}

type refusal struct {
	by     ChoiceID
	reason error
}

func (r refusal) String() string { return r.by.String() + ": " + r.reason.Error() }

// problemKey is all that a problem's candidates depend on.
type problemKey struct {
	op, expanding string
	budget, depth int
}

// noLimit is the budget when the workspace has no bound.
const noLimit = math.MaxInt

// Planner selects solvers on a device, and remembers their answers. It is for one goroutine.
type Planner struct {
	device backend.Device
	Options
	problems map[problemKey]*problem
	// answers is what the solvers said of each operation, whatever the Options.
	answers map[answersKey][]answer
	// offered is the math modes of all the choices met, the forbidden ones too.
	offered backend.MathMode
	key     []byte
	// expanding names the NonRecursive solvers whose expansions are being planned.
	expanding []string
}

// NewPlanner returns a planner whose Options must not change.
func NewPlanner(device backend.Device, options Options) *Planner {
	return &Planner{device: device, Options: options, problems: map[problemKey]*problem{}, answers: map[answersKey][]answer{}}
}

// Under returns a planner with other Options, but the same Among, which does not ask the solvers again what sel has asked them.
func (sel *Planner) Under(options Options) *Planner {
	return &Planner{device: sel.device, Options: options, problems: map[problemKey]*problem{}, answers: sel.answers, key: sel.key}
}

// SameUnder reports whether sel would have made the same selections so far with another Options.Allow.
func (sel *Planner) SameUnder(allow backend.MathMode) bool {
	return sel.Ranking == nil && (sel.Allow^allow)&sel.offered == 0
}

func (sel *Planner) budget() int {
	if sel.LimitWorkspace {
		return sel.MaxWorkspace
	}
	return noLimit
}

// Estimate returns the time of a valid operation's fastest choice, if it has one.
func (sel *Planner) Estimate(op ir.Op) (seconds float64, ok bool) {
	if ir.WritesNothing(op) {
		return 0, true
	}
	seconds = math.Inf(1)
	candidates := sel.problemOf(&step{op: op, operands: ir.Operands(op)}, sel.budget(), 0).candidates
	for _, c := range candidates {
		seconds = min(seconds, c.Seconds)
	}
	return seconds, len(candidates) > 0
}

// schedule plans operations on buffers of which the given ones are temporary.
func (sel *Planner) schedule(ops []ir.Op, temporary []bool, budget, depth int) (*schedule, error) {
	s := &schedule{steps: make([]step, 0, len(ops))}
	for _, op := range ops {
		if operands := ir.Operands(op); slices.ContainsFunc(operands, func(o ir.Operand) bool { return o.Written && !isEmpty(o.Tensor) }) {
			s.steps = append(s.steps, step{op: op, operands: operands})
		}
	}
	s.findLiveRanges(temporary)
	if s.limit = budget; budget != noLimit {
		bytes := place(slices.Clone(s.temps), len(s.steps))
		if bytes > budget {
			return nil, fmt.Errorf("%w: temporaries need %d bytes of workspace, over the limit of %d", ErrUnsupported, bytes, budget)
		}
		budget -= bytes
	}
	for i := range s.steps {
		st := &s.steps[i]
		if st.problem = sel.problemOf(st, budget, depth); len(st.problem.candidates) == 0 {
			return nil, unsupportedError{sel.device.Info().Kind, st.problem}
		}
		sel.rank(st.problem)
		if st.chosen = st.problem.candidates[0]; depth == 0 && sel.Packed != nil {
			sel.preferPacked(st)
		}
	}
	s.layOut()
	return s, nil
}

// unsupportedError is formatted only if it is read, as that of a refused expansion seldom is.
type unsupportedError struct {
	kind string
	*problem
}

func (unsupportedError) Unwrap() error { return ErrUnsupported }

func (e unsupportedError) Error() string {
	reasons := make([]string, len(e.refusals))
	for i, r := range e.refusals {
		reasons[i] = r.String()
	}
	return fmt.Sprintf("%v on %s: %s [%s]", ErrUnsupported, e.kind, ir.Format(e.op), strings.Join(reasons, "; "))
}

// problemOf binds st's buffers and scalars, and asks the solvers unless an earlier step has.
func (sel *Planner) problemOf(st *step, budget, depth int) *problem {
	var op ir.Op
	op, sel.key = st.bind(sel.key[:0])
	key := problemKey{string(sel.key), strings.Join(sel.expanding, " "), budget, depth}
	if p, ok := sel.problems[key]; ok {
		return p
	}
	p := &problem{op: op, buffers: len(st.buffers), scalars: len(st.slots)}
	if sel.propose(p, answersKey{key.op, key.expanding, false}, budget, depth); len(p.candidates) == 0 {
		sel.propose(p, answersKey{key.op, key.expanding, true}, budget, depth)
	}
	sel.problems[key] = p
	return p
}

// answersKey names an operation, and whether the device's solvers are asked or package lower's.
type answersKey struct {
	op, expanding string
	lowering      bool
}

// answer is a solver's choices for its kind of operation, or its refusal.
type answer struct {
	solver  *backend.Solver
	choices []backend.Choice
	refusal error
}

func (sel *Planner) ask(op ir.Op, key answersKey) []answer {
	answers, known := sel.answers[key]
	if known {
		return answers
	}
	solvers, only := sel.device.Solvers(), sel.Among
	if key.lowering {
		solvers, only = lower.Solvers(), nil
	} else if only != nil && sel.Ranking != nil && len(sel.Ranking(op)) > 0 {
		only = nil
	}
	found := make([]answer, 0, 16)
	for i := range solvers {
		solver := &solvers[i]
		if slices.Contains(sel.expanding, solver.Name) || only != nil && !slices.ContainsFunc(only, func(id ChoiceID) bool { return id.Solver == solver.Name }) {
			continue
		}
		choices, err := solver.Propose(op)
		if only != nil {
			choices = slices.DeleteFunc(choices, func(c backend.Choice) bool {
				return c.Expand != nil && !slices.Contains(only, ChoiceID{solver.Name, c.Config})
			})
		}
		if err != backend.ErrOtherOp && !errors.Is(err, backend.ErrOtherOp) { //nolint:errorlint // the first test only saves time
			found = append(found, answer{solver, choices, err})
		}
	}
	answers = slices.Clone(found)
	sel.answers[key] = answers
	return answers
}

func (sel *Planner) propose(p *problem, key answersKey, budget, depth int) {
	answers, choices := sel.ask(p.op, key), 0
	for _, a := range answers {
		choices += len(a.choices)
	}
	p.candidates, p.refusals = slices.Grow(p.candidates, choices), slices.Grow(p.refusals, len(answers))
	for _, a := range answers {
		outer := sel.expanding
		if a.solver.NonRecursive && a.choices != nil {
			sel.expanding = append(sel.expanding, a.solver.Name)
		}
		if a.refusal != nil {
			p.refusals = append(p.refusals, refusal{ChoiceID{Solver: a.solver.Name}, a.refusal})
		}
		for _, choice := range a.choices {
			c := &candidate{ChoiceID: ChoiceID{a.solver.Name, choice.Config}, Choice: choice}
			if err := sel.resolve(p, c, budget, depth); err != nil {
				p.refusals = append(p.refusals, refusal{c.ChoiceID, err})
			} else {
				p.candidates = append(p.candidates, c)
			}
		}
		sel.expanding = outer
	}
}

type forbiddenError backend.MathMode

func (e forbiddenError) Error() string {
	return backend.MathMode(e).String() + " arithmetic is not allowed"
}

// resolve plans c's expansion, if it has one, and checks c against the Options.
func (sel *Planner) resolve(p *problem, c *candidate, budget, depth int) error {
	sel.offered |= c.MathMode
	if forbidden := c.MathMode &^ sel.Allow; forbidden != 0 {
		return forbiddenError(forbidden)
	}
	if c.Workspace > budget {
		return fmt.Errorf("needs %d bytes of workspace, over the limit of %d", c.Workspace, budget)
	}
	if c.Prepared > 0 {
		c.packingKey = sync.OnceValue(c.Packing.Key)
	}
	if c.Expand == nil {
		return nil
	}
	if depth == maxNesting {
		return fmt.Errorf("expansions nest more than %d deep", maxNesting)
	}
	g := &ir.Graph{Temporary: make([]bool, p.buffers), Scalars: p.scalars}
	c.Expand(g)
	for _, op := range g.Ops {
		if err := ir.Validate(op); err != nil {
			return fmt.Errorf("its expansion is invalid: %w", err)
		}
	}
	constants, err := sel.hoistConstants(p, g)
	if err != nil {
		return err
	}
	if c.expansion, err = sel.schedule(g.Ops, g.Temporary, budget, depth+1); err != nil {
		return err
	}
	c.expansion.constants = constants
	seconds, mode := c.expansion.totals()
	c.Seconds, c.Workspace, c.MathMode = c.Seconds+seconds, c.expansion.workspace, c.MathMode|mode
	return nil
}

// rank sorts p's candidates, once. Estimate does without, since rankings are read from the disk.
func (sel *Planner) rank(p *problem) {
	if p.ranked {
		return
	}
	var ranking []ChoiceID
	if sel.Ranking != nil && len(p.candidates) > 1 {
		ranking = sel.Ranking(p.op)
	}
	position := func(c *candidate) int {
		if i := slices.Index(ranking, c.ChoiceID); i >= 0 {
			return i
		}
		return math.MaxInt
	}
	slices.SortStableFunc(p.candidates, func(a, b *candidate) int {
		if ranking == nil {
			return cmp.Compare(a.Seconds, b.Seconds)
		}
		return cmp.Or(cmp.Compare(position(a), position(b)), cmp.Compare(a.Seconds, b.Seconds))
	})
	p.ranked, p.tuned = true, len(ranking) > 0
}

// To use a packing that exists, a step may take so many times as long, by the estimates, as with another
// choice. The second is for a GEMV, whose estimates leave out the wait for memory that all its choices have.
const packedSlack, gemvSlack = 1.15, 1.5

// preferPacked chooses the fastest candidate whose prepared memory the caller has already.
func (sel *Planner) preferPacked(st *step) {
	if st.problem.tuned || !slices.ContainsFunc(st.problem.candidates, func(c *candidate) bool { return c.Prepared > 0 }) {
		return
	}
	limit := packedSlack * st.chosen.Seconds
	if ir.FLOPs(st.problem.op) <= float64(ir.Traffic(st.problem.op)) {
		limit = gemvSlack * st.chosen.Seconds
	}
	for _, c := range st.problem.candidates {
		if c.Seconds > limit {
			return
		}
		if c.Prepared > 0 && sel.Packed(c.packingKey(), inBuffers(c.Packing.Operands, st.buffers)) {
			st.chosen = c
			return
		}
	}
}
