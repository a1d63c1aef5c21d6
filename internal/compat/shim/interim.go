package shim

import (
	"os"
	"time"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cabi/report"
	"github.com/tenslet/tenslet/internal/compat/compare"
	"github.com/tenslet/tenslet/internal/cuda"
	"github.com/tenslet/tenslet/internal/plan"
)

// CompileVariable is "wait" to do nothing in the background, or "background" to
// allow interim kernels even where the vendor's interface promises the same bits on each run.
const CompileVariable = "TENSLET_COMPILE"

var compileMode = os.Getenv(CompileVariable)

// preload readies a device that has just been opened.
func preload(device backend.Device) {
	if gpu, ok := device.(*cuda.Device); ok && compileMode != "wait" {
		gpu.Preload()
	}
}

// OffersInterims reports whether a caller that accepts nondeterminism should be offered interim kernels.
func OffersInterims(device backend.Device) bool {
	_, isGPU := device.(*cuda.Device)
	return isGPU && compileMode != "wait"
}

// UserAcceptsInterims reports whether the user has accepted them for callers that cannot say.
func UserAcceptsInterims() bool { return compileMode == "background" }

// Built is a plan, or an interim one until that has been compiled.
type Built struct {
	plan    *plan.Plan
	interim *plan.Interim
}

// AlreadyBuilt wraps a plan.
func AlreadyBuilt(p *plan.Plan) Built { return Built{plan: p} }

// BuildSoon is Build, but with mayVary it does not wait for a compilation while loaded kernels can serve.
func BuildSoon(selection *plan.Selection, mayVary bool) (b Built, err error) {
	if !mayVary || compare.Wanted() { // comparisons are of the selected kernels
		b.plan, err = Build(selection)
		return b, err
	}
	if err := backend.CheckHeadroom(); err != nil {
		return b, err
	}
	start := time.Now()
	b.plan, b.interim, err = selection.BuildSoon()
	report.Compiled(time.Since(start))
	return b, markExecution(err)
}

// WasInterim reports whether b began with interim kernels.
func (b *Built) WasInterim() bool { return b.interim != nil }

// Final waits for the plan that was selected.
func (b *Built) Final() *plan.Plan {
	if b.interim == nil {
		return b.plan
	}
	return b.interim.Final()
}

// For returns the plan to run now, given the caller's workspace.
func (b *Built) For(s *Session, workspaceBytes int) *plan.Plan {
	if b.interim == nil {
		return b.plan
	}
	return s.choose(b.interim, workspaceBytes)
}

// choose waits if the stream is being captured, since the graph would keep the slower kernels, or if there is no memory for them.
func (s *Session) choose(interim *plan.Interim, workspaceBytes int) *plan.Plan {
	if interim.Settled() || s.Capturing() {
		return interim.Final()
	}
	p := interim.Current()
	if p.Workspace > 0 && p.Workspace+backend.Alignment > workspaceBytes && s.Do(func(q *plan.Queue) error { return q.Reserve(p.Workspace) }) != nil {
		return interim.Final()
	}
	return p
}
