package main

import (
	"errors"
	"fmt"
	"math"
	"runtime"
	"slices"
	"sync"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/optest"
	"github.com/tenslet/tenslet/internal/plan"
)

// trial is one problem's data, and some plans for it with their times.
type trial struct {
	device  backend.Device
	op      ir.Op
	queue   *plan.Queue
	fixture *optest.Fixture
	plans   []*plan.Plan
	seconds []float64
	err     error
}

// batchBytes bounds the tensors that are on the host and on the GPU at once.
const batchBytes = 2 << 30

// chooser gives the selections to time.
type chooser func(backend.Device, *ir.Graph) ([]*plan.Selection, error)

// runTrials makes a trial of each problem on each device. It compiles and checks on every
// core, and times with nothing else running. The error lists the trials that failed.
func runTrials(problems []string, choose chooser, devices ...backend.Device) (trials []*trial, err error) {
	batches, bytes := [][]*trial{nil}, 0
	for _, problem := range problems {
		op, err := ir.Parse(problem)
		if err != nil {
			return nil, err
		}
		if bytes += len(devices) * ir.Traffic(op); bytes > batchBytes {
			batches, bytes = append(batches, nil), len(devices)*ir.Traffic(op)
		}
		for _, device := range devices {
			t := &trial{device: device, op: op}
			trials, batches[len(batches)-1] = append(trials, t), append(batches[len(batches)-1], t)
		}
	}
	for _, batch := range batches {
		advance(batch, runtime.GOMAXPROCS(0), func(t *trial) error { return t.prepare(choose) })
		advance(batch, 1, (*trial).time)
		advance(batch, runtime.GOMAXPROCS(0), (*trial).check)
		for _, t := range batch {
			if t.close(); t.err != nil {
				err = errors.Join(err, fmt.Errorf("%s: %w", ir.Format(t.op), t.err))
			}
		}
	}
	return trials, err
}

// advance takes the trials that have not failed through a step, so many at a time.
func advance(trials []*trial, workers int, step func(*trial) error) {
	var group sync.WaitGroup
	slots := make(chan struct{}, workers)
	for _, t := range trials {
		if t.err == nil {
			slots <- struct{}{}
			group.Go(func() { t.err = step(t); <-slots })
		}
	}
	group.Wait()
}

func (t *trial) prepare(choose chooser) error {
	selections, err := choose(t.device, ir.GraphOf(t.op))
	if err != nil {
		return err
	}
	if t.queue, err = plan.NewQueue(t.device); err != nil {
		return err
	}
	if t.fixture, err = optest.NewFixture(t.queue, t.op, optest.Case{}, optest.Reals, 1); err != nil {
		return err
	}
	for _, s := range selections {
		p, err := s.Build()
		if err == nil {
			err = t.queue.Run(p, t.fixture.Args()) // which allocates its workspace
		}
		if err != nil {
			return fmt.Errorf("%v: %w", s.ChoiceID, err)
		}
		t.plans, t.seconds = append(t.plans, p), append(t.seconds, math.Inf(1))
	}
	return t.queue.Stream.Wait()
}

// time runs the plans in turns, and keeps the least time of each.
func (t *trial) time() error {
	const rounds, runs = 3, 8
	for range rounds {
		for i, p := range t.plans {
			elapsed, err := t.queue.Stream.Time(func() (err error) {
				for run := 0; run < runs && err == nil; run++ {
					err = t.queue.Run(p, t.fixture.Args())
				}
				return err
			})
			if err != nil {
				return err
			}
			t.seconds[i] = min(t.seconds[i], elapsed.Seconds()/runs)
		}
	}
	return nil
}

// check compares the results of the first plan and of the fastest with the oracle's. A check takes a thousand times as long as a run.
func (t *trial) check() error {
	for i, p := range t.plans {
		if i == 0 || t.seconds[i] == slices.Min(t.seconds) {
			if err := t.fixture.Check(p); err != nil {
				return fmt.Errorf("%v: %w", p.ChoiceID, err)
			}
		}
	}
	return nil
}

func (t *trial) close() {
	if t.fixture != nil {
		t.err = errors.Join(t.err, t.fixture.Close())
	}
	if t.queue != nil {
		t.err = errors.Join(t.err, t.queue.Close())
	}
	t.fixture, t.queue = nil, nil
}
