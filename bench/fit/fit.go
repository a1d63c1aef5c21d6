package main

import (
	"errors"
	"fmt"
	"io"
	"math"
	"reflect"
	"slices"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda"
	"github.com/tenslet/tenslet/internal/cuda/igemm"
	"github.com/tenslet/tenslet/internal/ir"
)

// model compares the solver's estimates, under the present igemm.Multistage, with times.
type model struct {
	*timings
	ops     []ir.Op
	propose func(ir.Op) ([]backend.Choice, error)
}

func newModel(times *timings) (*model, error) {
	solvers := cuda.Absent(times.Device, times.Limits).Solvers()
	m := &model{timings: times, propose: solvers[slices.IndexFunc(solvers, func(s backend.Solver) bool { return s.Name == solver })].Propose}
	for _, p := range times.Problems {
		op, err := ir.Parse(p.Problem)
		if err != nil {
			return nil, err
		}
		if m.ops = append(m.ops, op); len(m.timed(len(m.ops)-1)) == 0 {
			return nil, errors.New("the solver no longer offers any configuration that was timed for " + p.Problem)
		}
	}
	return m, nil
}

type sample struct {
	config            string
	estimate, seconds float64
}

// timed lists a problem's timed configurations, the model's favourite first.
func (m *model) timed(problem int) (samples []sample) {
	choices, _ := m.propose(m.ops[problem]) // a refusal leaves no samples
	for _, c := range choices {
		if seconds := m.Problems[problem].Seconds[c.Config]; seconds > 0 {
			samples = append(samples, sample{c.Config, c.Seconds, seconds})
		}
	}
	return samples
}

func fastest(samples []sample) (best sample) {
	for i, s := range samples {
		if i == 0 || s.seconds < best.seconds {
			best = s
		}
	}
	return best
}

// score is how far the estimates are from the times, and how much slower than the fastest configuration the model's choice is.
type score struct{ rmsLog, meanLoss, worstLoss float64 }

func (m *model) score() (s score) {
	count := 0
	for i := range m.ops {
		samples := m.timed(i)
		for _, one := range samples {
			miss := math.Log(one.estimate / one.seconds)
			s.rmsLog, count = s.rmsLog+miss*miss, count+1
		}
		loss := samples[0].seconds/fastest(samples).seconds - 1
		s.meanLoss, s.worstLoss = s.meanLoss+loss/float64(len(m.ops)), max(s.worstLoss, loss)
	}
	s.rmsLog = math.Sqrt(s.rmsLog / float64(count))
	return s
}

func (s score) String() string {
	return fmt.Sprintf("estimates are off by %.1f%% (rms); the choice is %.1f%% slower than the fastest on average, and %.1f%% at worst",
		100*s.rmsLog, 100*s.meanLoss, 100*s.worstLoss)
}

func (s score) objective() float64 { return s.rmsLog + 3*s.meanLoss }

// fit is least squares on the logarithms, with a penalty for wrong choices, by coordinate descent with shrinking steps. It changes igemm.Multistage.
func (m *model) fit() {
	const maxSweeps = 8
	constants, least := reflect.ValueOf(&igemm.Multistage).Elem(), m.score().objective()
	for step := 1.5; step > 1.01; step = math.Sqrt(step) {
		for sweep, before := 0, math.Inf(1); sweep < maxSweeps && least < before-1e-4; sweep++ {
			before = least
			for i := range 2 * constants.NumField() {
				constant := constants.Field(i / 2)
				old := constant.Float()
				constant.SetFloat(old * [...]float64{step, 1 / step}[i%2])
				if now := m.score().objective(); now < least {
					least = now
				} else {
					constant.SetFloat(old)
				}
			}
		}
	}
}

func report(out io.Writer, times *timings) error {
	m, err := newModel(times)
	if err != nil {
		return err
	}
	text := fmt.Appendf(nil, "%s\n%9s %8s %-26s %9s %-26s\n", times.Device, "best µs", "TFLOP/s", "", "chosen µs", "")
	for i, op := range m.ops {
		samples := m.timed(i)
		best := fastest(samples)
		text = fmt.Appendf(text, "%9.1f %8.0f %-26s %9.1f %-26s %s\n",
			1e6*best.seconds, ir.FLOPs(op)/best.seconds/1e12, best.config, 1e6*samples[0].seconds, samples[0].config, times.Problems[i].Problem)
	}
	text = fmt.Appendf(text, "before: %v\n", m.score())
	m.fit()
	text = fmt.Appendf(text, "after:  %v\nigemm.Multistage =", m.score())
	for field, constant := range reflect.ValueOf(igemm.Multistage).Fields() {
		text = fmt.Appendf(text, " %s: %.4g,", field.Name, constant.Float())
	}
	_, err = out.Write(append(text, '\n'))
	return err
}
