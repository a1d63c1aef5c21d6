package main

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
	"gonum.org/v1/gonum/blas"
	"gonum.org/v1/gonum/blas/gonum"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/bench"
	"github.com/tenslet/tenslet/internal/cpu/workers"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/plan"
)

// candidate is one library's implementation of a row.
type candidate struct {
	name string
	// first does any preparation, and leaves the result in the caller's buffer. Only run is timed.
	first, run func() error
	close      func()
	// openMP says that it runs on OpenMP's threads, and not on Go's.
	openMP bool
	// serial says that it has only one thread.
	serial bool
	best   time.Duration
	// times holds the shortest run of each round, in seconds.
	times []float64
}

// seconds is the median over the rounds.
func (c *candidate) seconds() float64 {
	return bench.Median(c.times)
}

// speedup is the median of the per-round ratios. A shared machine's speed drifts, so only runs of one round can be compared.
func (c *candidate) speedup(peer *candidate) float64 {
	var ratios []float64
	for round, seconds := range peer.times {
		ratios = append(ratios, seconds/c.times[round])
	}
	return bench.Median(ratios)
}

func (c *candidate) on(work func() error) (err error) {
	if !c.openMP && threads == 1 {
		return work()
	}
	if !c.openMP {
		// A first run leaves the helpers spinning, so that they do not sleep and wake on another core.
		err = c.first()
		spreadGoThreads()
		return errors.Join(err, work())
	}
	oneDNNThread(func() {
		spreadOpenMPThreads()
		err = work()
	})
	return err
}

// busyTime is the processor time that the process has used.
func busyTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // only a bad argument can fail
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// runningThreads counts the process's, this one included. Processor time would not do: Linux counts that of other cores only at each tick.
func runningThreads() (count int) {
	files, _ := filepath.Glob("/proc/self/task/*/stat") // only a bad pattern can fail
	for _, file := range files {
		if stat, err := os.ReadFile(file); err == nil && bytes.Contains(stat, []byte(") R ")) {
			count++
		}
	}
	return count
}

// settle waits until the process is idle, so that one library's spinning threads do not slow the next.
func settle() error {
	for range 1000 {
		if threads == 1 || runningThreads() <= 1 {
			return nil
		}
		time.Sleep(time.Millisecond)
	}
	return errors.New("threads keep spinning between bursts; is OMP_WAIT_POLICY active?")
}

// burst times at least two runs, for about the given length, and keeps the shortest. It
// tries again, a few times at most, if its threads did not have the cores to themselves.
func (c *candidate) burst(length time.Duration) (err error) {
	for try, contended := 0, true; contended && try < 4 && err == nil; try++ {
		err = c.on(func() error {
			first, busy := time.Now(), busyTime()
			for runs := 0; runs < 2 || time.Since(first) < length; runs++ {
				start := clock()
				if err := c.run(); err != nil {
					return err
				}
				c.best = min(clock()-start, cmp.Or(c.best, math.MaxInt64))
			}
			contended = !c.serial && threads > 1 && busyTime()-busy < time.Since(first)*time.Duration(threads)*2/3
			return nil
		})
	}
	return err
}

// threads is how many each library is expected to use.
var threads = workers.NewPool(0).Threads()

var began = time.Now()

// clock times a run.
var clock = func() time.Duration { return time.Since(began) }

// useThreadClock gives each library one thread, and makes clock count only the time for which it runs.
func useThreadClock() {
	runtime.LockOSThread()
	oneDNNThread(useOneOpenMPThread)
	threads, clock = 1, func() time.Duration {
		var t unix.Timespec
		_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &t) // only a bad argument can fail
		return time.Duration(t.Nano())
	}
}

// tensletPlans gives the planner's first choice, or with every set, all choices.
func tensletPlans(q *plan.Queue, op ir.Op, data [3][]float32, allow backend.MathMode, every bool) ([]candidate, error) {
	best, err := plan.Select(q.Device, ir.GraphOf(op), plan.Options{Allow: allow})
	if err != nil {
		return nil, err
	}
	selections := []*plan.Selection{best}
	if every {
		selections = best.Alternatives()
	}
	args := &plan.Args{}
	for _, d := range data {
		args.Buffers = append(args.Buffers, unsafe.Pointer(&d[0]))
	}
	var plans []candidate
	for _, o := range selections {
		p, err := o.Build()
		if err != nil {
			return nil, err
		}
		run := func() error { return q.Run(p, args) }
		name := o.ChoiceID.String()
		if every {
			name = fmt.Sprintf("%s (estimate %.0f µs)", name, o.Seconds*1e6)
		}
		plans = append(plans, candidate{name: name, first: run, run: run})
	}
	return plans, nil
}

func blasLayout(t ir.Tensor) (transpose blas.Transpose, stride int) {
	if t.IsPacked() {
		return blas.NoTrans, t.Dims[1]
	}
	return blas.Trans, t.Dims[0]
}

func gonumSgemm(m *ir.Matmul, data [3][]float32) candidate {
	sizeM, sizeN, sizeK := m.Sizes()
	transA, lda := blasLayout(m.A)
	transB, ldb := blasLayout(m.B)
	run := func() error {
		gonum.Implementation{}.Sgemm(transA, transB, sizeM, sizeN, sizeK, 1, data[0], lda, data[1], ldb, 0, data[2], sizeN)
		return nil
	}
	return candidate{name: "gonum", first: run, run: run}
}

// noise is random numbers from −1 to 1. Their count is prime, so that no stride lands on an equal one.
var noise = sync.OnceValue(func() []float32 {
	values := make([]float32, 1_000_003)
	for i := range values {
		values[i] = 2*rand.Float32() - 1
	}
	return values
})

func randomOperands(op ir.Op) (data [3][]float32, result []float32) {
	for i, o := range ir.Operands(op) {
		data[i] = allocate(o.Span())
		for done := copy(data[i], noise()[1009*i:]); done < len(data[i]); {
			done += copy(data[i][done:], noise())
		}
		if o.Written {
			result = data[i]
		}
	}
	return data, result
}

func releaseAll(data [3][]float32) {
	for _, d := range data {
		release(d)
	}
}

// agree runs each candidate on a result full of NaNs, and compares every element with the first's, relative to the largest.
func agree(result []float32, candidates []*candidate) error {
	const tolerance = 1e-4
	var want []float32
	var bound float32
	for _, c := range candidates {
		for i := range result {
			result[i] = float32(math.NaN())
		}
		if err := c.on(c.first); err != nil {
			return fmt.Errorf("%s: %w", c.name, err)
		}
		if want == nil {
			want, bound = slices.Clone(result), tolerance*max(slices.Max(result), -slices.Min(result))
		}
		for i, x := range result {
			if d := x - want[i]; !(d <= bound && -d <= bound) {
				return fmt.Errorf("element %d is %g from %s and %g from %s", i, x, c.name, want[i], candidates[0].name)
			}
		}
	}
	return nil
}

// outcome is the times of a row. A library that did not take part has none.
type outcome struct {
	tenslet       []candidate
	oneDNN, gonum candidate
}

func (s *settings) compare(q *plan.Queue, r *row) (o outcome, err error) {
	data, result := randomOperands(r.op)
	defer releaseAll(data)
	if o.tenslet, err = tensletPlans(q, r.op, data, s.allow, s.every); err != nil {
		return o, err
	}
	var candidates []*candidate
	for i := range o.tenslet {
		candidates = append(candidates, &o.tenslet[i])
	}
	if s.alone {
		return o, s.interleave(candidates)
	}
	variants := oneDNNVariants(r, data)
	defer func() {
		for _, variant := range variants {
			if variant.close != nil {
				variant.close()
			}
		}
	}()
	if o.oneDNN, err = s.fastest(variants); err != nil {
		return o, err
	}
	candidates = slices.Insert(candidates, 0, &o.oneDNN)
	if m, ok := r.op.(*ir.Matmul); ok && s.gonum && s.corpus == "" {
		o.gonum = gonumSgemm(m, data)
		candidates = append(candidates, &o.gonum)
	}
	if err := agree(result, candidates); err != nil {
		return o, err
	}
	return o, s.interleave(candidates)
}

func (s *settings) interleave(candidates []*candidate) error {
	for range s.rounds {
		for _, c := range candidates {
			c.best = 0
			if err := errors.Join(settle(), c.burst(s.burst)); err != nil {
				return err
			}
			c.times = append(c.times, c.best.Seconds())
		}
	}
	return nil
}

// fastest times each of oneDNN's variants briefly, and returns the best.
func (s *settings) fastest(variants []candidate) (candidate, error) {
	if len(variants) == 0 {
		return candidate{}, errors.New("oneDNN has no kernel for it")
	}
	var winner candidate
	for _, c := range variants {
		err := c.on(c.first)
		if err = errors.Join(err, c.burst(s.burst)); winner.best == 0 || c.best < 2*winner.best {
			err = errors.Join(err, c.burst(s.burst))
		}
		if err != nil {
			return candidate{}, err
		}
		if c.best > 0 && (winner.best == 0 || c.best < winner.best) {
			winner = c
		}
	}
	return winner, nil
}
