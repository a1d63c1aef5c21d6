// Package compare runs a problem on both tenslet and the vendor's library the first time that a program under
// `tenslet exec --compare` meets it, and on later runs leaves the vendor the problems that it won.
package compare

import (
	"fmt"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cabi/handover"
	"github.com/tenslet/tenslet/internal/cabi/report"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/logging"
	"github.com/tenslet/tenslet/internal/plan"
)

// Runner is the stream of a call.
type Runner interface {
	// OutsideCapture runs work that must not spoil a graph that another stream is capturing.
	OutsideCapture(work func() error) error
	// Do calls use with the queue.
	Do(use func(*plan.Queue) error) error
}

// problem is a graph with one choice of kernels on one kind of device.
type problem struct {
	key Key
	id  string // the key as text
	// met is set once a call has been stopped for a trial.
	met     atomic.Bool
	forfeit atomic.Pointer[forfeit]
}

var (
	byPlan plan.Cache[*plan.Plan, *problem]
	byKey  plan.Cache[Key, *problem]
)

// Text is a graph's operations as `tenslet verify` takes them.
func Text(g *ir.Graph) string {
	ops := make([]string, len(g.Ops))
	for i, op := range g.Ops {
		ops[i] = ir.Format(op)
	}
	return strings.Join(ops, "; ")
}

func problemOf(device backend.Device, p *plan.Plan) *problem {
	found, _ := byPlan.Get(p, func() (*problem, error) { // neither can fail
		key := Key{Device: device.Info().Fingerprint, MathMode: p.MathMode.String(), Problem: Text(p.Graph()), Kernel: p.ChoiceID.String()}
		if i := slices.IndexFunc(device.Solvers(), func(s backend.Solver) bool { return s.Name == p.ChoiceID.Solver }); i >= 0 {
			key.Revision = device.Solvers()[i].Revision
		}
		return byKey.Get(key, func() (*problem, error) { return &problem{key: key, id: string(key.Bytes())}, nil })
	})
	return found
}

// Wanted reports whether runs must go through Check.
func Wanted() bool { return handover.Possible() && (handover.Comparing() || anyStored()) }

// Check returns nil if a plan is to run now, and otherwise a handover.Trial or a handover.Forfeit.
// Nothing can be compared in a graph capture, so there a problem waits for a later call.
func Check(r Runner, device backend.Device, p *plan.Plan, args *plan.Args, capturing func() bool) error {
	if p.MainOp == nil {
		return nil
	}
	pr := problemOf(device, p)
	if f := pr.forfeit.Load(); f != nil {
		return f
	}
	if !pr.met.Load() && (!handover.Comparing() || !capturing()) && !pr.met.Swap(true) {
		t := &trial{problem: pr, runner: r, device: device, plan: p, args: *args}
		t.args.Buffers, t.args.Scalars = slices.Clone(args.Buffers), slices.Clone(args.Scalars)
		return t
	}
	if handover.Comparing() {
		if !pr.met.Load() {
			c := describe(device, p)
			c.Incomparable = "it ran only in a graph capture"
			report.Compared(pr.id, c)
		}
		report.Repeated(pr.id)
	}
	return nil
}

func describe(device backend.Device, p *plan.Plan) report.Comparison {
	return report.Comparison{Problem: ir.Format(p.MainOp), Solver: p.ChoiceID.String(), MathMode: p.MathMode.String(), Device: device.Info().Name}
}

// trial is a call that has been stopped before its first launch.
type trial struct {
	*problem
	runner Runner
	device backend.Device
	plan   *plan.Plan
	args   plan.Args
}

func (*trial) Error() string { return "the call was stopped to be compared with the vendor's library" }

// Settle implements handover.Trial.
func (t *trial) Settle(rival handover.Rival) {
	if rival.Library == "" {
		return
	}
	mayMove := !rival.SharesState && !isRandom(t.plan.Graph())
	if !handover.Comparing() {
		if e, ok := load(t.key); ok && mayMove && e.Vendor == rival.Library && e.VendorWins() {
			t.forfeit.Store(&forfeit{t.problem, e})
		}
		return
	}
	c := describe(t.device, t.plan)
	c.Function, c.Vendor = rival.Function, rival.Library
	if err := t.measure(rival, &c); isRandom(t.plan.Graph()) {
		c.Incomparable = "its mask is random"
	} else if err != nil {
		c.Incomparable = err.Error()
	}
	report.Compared(t.id, c)
	if c.Disagrees() {
		logging.Errorf("%s: %s differs from the vendor's by %.3g (%s), where rounding explains %.3g: %s", c.Function, c.Output, c.Difference, c.Worst, c.Bound, c.Problem)
	}
	if mayMove && c.Incomparable == "" {
		store(Entry{Key: t.key, Vendor: rival.Library, Seconds: c.Seconds, VendorSeconds: c.VendorSeconds, Agreed: !c.Disagrees()})
	}
}

// forfeit is the error for a problem that the vendor has won.
type forfeit struct {
	of    *problem
	entry Entry
}

func (f *forfeit) Error() string {
	return fmt.Sprintf("the vendor's library was faster under --compare: %.1f µs against %.1f", f.entry.VendorSeconds*1e6, f.entry.Seconds*1e6)
}

// Problem implements report.Problem.
func (f *forfeit) Problem() string { return f.entry.Problem }

// Revoke implements handover.Forfeit.
func (f *forfeit) Revoke() { f.of.forfeit.Store(nil) }

// isRandom reports whether a graph draws random numbers, which differ between the libraries.
func isRandom(g *ir.Graph) bool {
	return slices.ContainsFunc(g.Ops, func(op ir.Op) bool {
		drops := func(p ir.Scalar, device ir.Tensor) bool { return p != (ir.Scalar{}) || device.Present() }
		switch op := op.(type) {
		case *ir.Random, *ir.Dropout:
			return true
		case *ir.RNN:
			return op.Mask.Present()
		case *ir.Attention:
			return !op.DropoutMask.Present() && drops(op.Dropout, op.DeviceDropout)
		case *ir.AttentionBackward:
			return !op.DropoutMask.Present() && drops(op.Dropout, op.DeviceDropout)
		}
		return false
	})
}
