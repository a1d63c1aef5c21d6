package fold

import (
	"fmt"
	"slices"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

const (
	minThreads, maxThreads = 128, 512
	splitThreads           = 256
	manyBlocks             = 8192
	maxStaged              = 32
	maxCluster             = 8 // the most that every Hopper card schedules
)

// layout is a Problem with its axes sorted out.
type layout struct {
	*Problem
	Traits
	limits        *gpu.Limits
	space         *kernel.Space
	kept, reduced kernel.Walk
	rows, terms   int
	// byColumn says that adjacent elements in memory belong to different rows.
	byColumn bool
	// peeled says that rows start anywhere, so that the few terms before and
	// after a row's aligned vectors are taken one by one.
	peeled bool
}

func newLayout(p *Problem, limits *gpu.Limits) *layout {
	l := &layout{Problem: p, Traits: p.Recipe.Traits(), limits: limits}
	leader := l.Streams[0]
	// An operand with no memory and one element for each row keeps the two kinds of axis apart.
	marker := p.Shape.As(0)
	for axis := range marker.Rank {
		if p.Reduces(axis) {
			marker.Dims[axis] = 1
		}
	}
	operands := append(slices.Clip(p.Operands), ir.Tensor{Desc: marker.PackedIn(p.Operands[leader].Order())})
	for i, o := range operands {
		if o.Count() == 0 && !slices.Contains(l.Streams, i) {
			operands[i] = ir.Tensor{} // rows with no terms may have no memory to read
		}
	}
	l.space = kernel.NewSpace(p.Shape, leader, operands...)
	kept, reduced := l.space.Partition(len(p.Operands))
	l.rows, l.terms = l.space.Count(kept...), l.space.Count(reduced...)
	if l.byColumn = slices.Contains(kept, 0); l.byColumn {
		l.kept, l.reduced = l.widest(min(l.Elements, 8), kept), l.space.Walk(1, reduced...)
	} else {
		l.kept, l.reduced = l.space.Walk(1, kept...), l.widest(l.Elements, reduced)
		l.peel()
	}
	return l
}

// widest has vectors of 16 bytes of the leading stream at most, whatever the types of the other operands.
func (l *layout) widest(limit int, axes []int) kernel.Walk {
	leader := l.Streams[0]
	return l.space.WidestWalk(leader, min(limit, ir.VectorBytes/l.Operands[leader].Type.Size()), axes...)
}

// peel gives full vectors to long rows of awkward lengths.
func (l *layout) peel() {
	leader := l.Streams[0]
	width := min(l.Elements, ir.VectorBytes/l.Operands[leader].Type.Size())
	if len(l.reduced.Axes) != 1 || 2*l.reduced.Width >= width || l.terms < kernel.WarpSize*width {
		return
	}
	walk := l.space.Walk(width, 0)
	for i, o := range l.space.Operands {
		inStep := l.space.Stride(i, 0) == 1 && !o.Unaligned && o.Offset%width == 0
		for _, axis := range l.kept.Axes {
			inStep = inStep && (l.space.Stride(i, axis)-l.space.Stride(leader, axis))%width == 0
		}
		if inStep {
			walk.Access[i] = kernel.Flat
		} else if walk.Access[i] != kernel.Still {
			walk.Access[i] = kernel.Gather
		}
	}
	if walk.Access[leader] == kernel.Flat {
		l.reduced, l.peeled = walk, true
	}
}

func (l *layout) width() int { return l.kept.Width * l.reduced.Width }

// candidate is one way to run a problem. With more than one part it takes a kernel for each stage.
type candidate struct {
	team
	parts   int
	seconds float64
}

func (c candidate) String() string {
	config := fmt.Sprintf("%dx%dx%d", c.Stride, c.Count, c.Unroll)
	if c.Threads > max(c.Stride*c.Count, minThreads) {
		config += ",large"
	}
	switch {
	case c.parts > 1:
		return fmt.Sprintf("split%d,%s", c.parts, config)
	case c.Cluster > 1:
		config = fmt.Sprintf("%s,cluster%d", config, c.Cluster)
	}
	if c.Resident {
		return "resident," + config
	}
	if c.Staged > 0 {
		return fmt.Sprintf("staged%d,%s", c.Staged, config)
	}
	return "loop," + config
}

// kind groups the candidates of which only the best is offered.
func (c candidate) kind() int {
	switch {
	case c.Staged > 0:
		return 4
	case c.parts > 1:
		return 3
	case c.Cluster > 1:
		return 2
	case c.Resident:
		return 1
	}
	return 0
}

func (l *layout) chunks(t team) int { return kernel.CeilDiv(l.terms/l.reduced.Width, t.Count*t.Unroll) }

func (l *layout) rowBlocks(t team) int { return kernel.CeilDiv(l.rows/l.kept.Width, t.Threads/t.Count) }

// teams lists the shapes of team worth estimating.
func (l *layout) teams() (teams []team) {
	vectors := kernel.CeilPowerOfTwo(l.terms / l.reduced.Width)
	most := min(l.Elements/l.width(), 16)
	strides := []int{1}
	if widest := min(kernel.CeilPowerOfTwo(l.rows/l.kept.Width), kernel.WarpSize); l.byColumn {
		strides = slices.Compact([]int{widest, min(widest, 16), min(widest, 8), min(widest, 4), min(widest, 2)})
	}
	fewest := 1
	if l.peeled {
		fewest = 2 * l.width() // one for each term at the edges
	}
	for _, stride := range strides {
		for count := fewest; count <= min(vectors, maxThreads/stride); count *= 2 {
			for _, unroll := range slices.Compact([]int{min(max(most/2, 1), vectors/count), min(most, vectors/count)}) {
				t := team{Threads: max(stride*count, minThreads), Stride: stride, Count: count, Unroll: unroll, Cluster: 1}
				if teams = append(teams, t); stride*count <= kernel.WarpSize && l.rowBlocks(t) > manyBlocks {
					t.Threads = maxThreads // no barrier joins these teams, and blocks start only so fast
					teams = append(teams, t)
				}
			}
		}
	}
	return teams
}

// streamBytes is the size of one element of every stream.
func (l *layout) streamBytes() (bytes int) {
	for _, operand := range l.Streams {
		bytes += l.Operands[operand].Type.Size()
	}
	return bytes
}

// stateBytes is at least the size of a state, which may hold a position of 64 bits.
func (l *layout) stateBytes() int {
	if l.space.Wide {
		return l.State * slotBytes
	}
	return l.State * l.Compute.Size()
}

// sharedBytes is about the shared memory that a block needs.
func (l *layout) sharedBytes(t team) int {
	states := (t.Threads/kernel.WarpSize + t.Cluster) * t.Stride * l.kept.Width
	if t.regroups(l.kept.Width) {
		states = t.Threads*(l.kept.Width+1) + (t.Cluster+l.Constants)*t.Stride*l.kept.Width
	}
	return t.Staged*t.Unroll*t.Threads*l.width()*l.streamBytes() + states*l.stateBytes() + 1024
}

// staged returns the team with its chunks in shared memory, if they can be copied there and fit.
func (l *layout) staged(t team) (team, bool) {
	ok := l.Constants > 0 && !t.Resident && l.limits.Arch >= ptx.Ampere
	for _, operand := range l.Streams {
		bytes, walk := l.width()*l.Operands[operand].Type.Size(), l.reduced
		if l.byColumn {
			walk = l.kept
		}
		ok = ok && bytes >= 4 && bytes <= ir.VectorBytes && walk.Access[operand].Contiguous()
	}
	t.Unroll = max(t.Unroll/2, 1) // shared memory answers quickly
	// Three significant bits, so that similar lengths have one kernel.
	chunks := kernel.CeilDiv(l.chunks(t), t.Cluster)
	step := max(kernel.CeilPowerOfTwo(chunks)/8, 1)
	t.Staged = kernel.CeilDiv(chunks, step) * step
	return t, ok && t.Staged <= maxStaged && l.sharedBytes(t) <= l.limits.SharedBytes
}

// splits reports whether a team is tried in parts. Few are, so that a network's layers share kernels.
func (l *layout) splits(t team) bool {
	if l.byColumn && t.Stride != min(kernel.CeilPowerOfTwo(l.rows/l.kept.Width), lineBytes/l.leaderBytes(), kernel.WarpSize) {
		return false
	}
	return t.Stride*t.Count == splitThreads && l.sharedBytes(t) <= l.limits.SharedBytes
}

// leaderBytes is the size of a vector of the leading stream.
func (l *layout) leaderBytes() int { return l.width() * l.Operands[l.Streams[0]].Type.Size() }

func (l *layout) candidates() (list []candidate) {
	for _, t := range l.teams() {
		chunks, fillsBlock := l.chunks(t), t.Stride*t.Count >= splitThreads
		for ; t.Cluster <= maxCluster; t.Cluster *= 2 {
			t.Resident = chunks <= t.Cluster
			if l.sharedBytes(t) <= l.limits.SharedBytes {
				list = append(list, candidate{team: t, parts: 1})
			}
			if staged, ok := l.staged(t); ok {
				list = append(list, candidate{team: staged, parts: 1})
			}
			if t.Resident || !fillsBlock || t.Count < maxCluster || l.limits.Arch != ptx.Hopper {
				break
			}
		}
		t.Cluster, t.Resident = 1, false
		for _, waves := range []int{2, 4} {
			if parts := min(chunks, waves*l.limits.Processors/l.rowBlocks(t)); l.splits(t) && parts > 1 {
				list = append(list, candidate{team: t, parts: parts})
			}
		}
	}
	for i := range list {
		list[i].seconds = l.estimate(list[i])
	}
	return list
}

// Choices returns the best of each way to run p. At least one needs no workspace.
func Choices(t gpu.Target, p *Problem) []backend.Choice {
	l := newLayout(p, t.Limits())
	var best [5]candidate
	for _, c := range l.candidates() {
		if old := &best[c.kind()]; old.parts == 0 || c.seconds < old.seconds {
			*old = c
		}
	}
	var choices []backend.Choice
	for _, c := range best {
		if c.parts > 0 {
			choices = append(choices, l.choice(t, c))
		}
	}
	return choices
}

func (l *layout) choice(t gpu.Target, c candidate) backend.Choice {
	partialBytes := backend.AlignUp(l.State * c.parts * l.rows * slotBytes)
	program := func(s stage, team team, kept kernel.Walk, parts int) gpu.Step {
		grid := gpu.Grid{kernel.CeilDiv(l.rows/kept.Width, team.Threads/team.Count) * team.Cluster, parts}
		if s == merging {
			grid[1] = 1
		}
		return &gpu.Program[params]{
			Kernel: generator{l.Recipe.Name(), l.Recipe, s, team, kept, l.reduced, l.peeled},
			Grid:   grid,
			Params: params{
				Rows: int64(l.rows), Terms: int64(l.terms), Chunks: int64(l.chunks(c.team)), Parts: int64(parts),
				Length: kernel.NewNumber(float64(l.terms), l.Compute), Table: l.space.Table,
			},
			Bind: func(p *params, f *backend.Frame) error {
				l.space.Bind(&p.Table, f)
				p.Scalars.Bind(f, l.Scalars, l.Compute)
				for i, s := range l.Settings {
					p.Settings[i] = kernel.NewNumber(f.Scalar(s), l.Compute)
				}
				if c.parts > 1 {
					p.Partials, p.Constants = gpu.PointerOf(f.Workspace), gpu.PointerOf(unsafe.Add(f.Workspace, partialBytes))
				}
				return nil
			},
		}
	}
	choice := backend.Choice{Config: c.String(), Seconds: c.seconds}
	if c.parts == 1 {
		choice.Build = gpu.Steps(t, program(whole, c.team, l.kept, 1))
		return choice
	}
	merger := team{Threads: splitThreads, Stride: 4, Count: splitThreads / 4, Unroll: 4, Cluster: 1}
	steps := []gpu.Step{program(partial, c.team, l.kept, c.parts), program(merging, merger, l.kept.Scalar(), c.parts)}
	if l.Constants > 0 {
		// A block for each chunk keeps more loads in flight than a loop does.
		steps = append(steps, program(rewrite, c.team, l.kept, min(l.chunks(c.team), gpu.MaxGridYZ)))
	}
	choice.Workspace, choice.Build = partialBytes+l.Constants*l.rows*slotBytes, gpu.Steps(t, steps...)
	return choice
}
