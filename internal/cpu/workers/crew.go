package workers

import (
	"runtime"
	"runtime/debug"
	"sync/atomic"
	"time"

	"github.com/tenslet/tenslet/internal/backend"
)

const (
	// Waking a parked goroutine takes 23 to 70 µs and a spinning one 0.3 µs, so a
	// helper spins for about as long as the gaps between a network's layers.
	spinTime = 200 * time.Microsecond
	// A spinning goroutine yields only now and then, because it may come back on another core.
	yieldTime = 25 * time.Microsecond
)

// job is a task whose items are numbered from first.
type job struct {
	task  Task
	f     *backend.Frame
	first int
}

// crew is the helpers of a pool. Thread 0 is whichever caller has the job.
type crew struct {
	// A claimed item keeps job from changing until it is counted as finished.
	job
	shares []share
	wake   []chan struct{}
	fault  atomic.Pointer[any]

	jobs, unfinished counter
}

// counter has a pair of cache lines to itself.
type counter struct {
	atomic.Int64
	_ [120]byte
}

// share is a thread's unclaimed items: the first in the high half, and the end in the low.
type share struct{ counter }

// claim takes the first item, or for another thread the last.
func (s *share) claim(own bool) (item int, ok bool) {
	for {
		both := s.Load()
		first, end := int(both>>32), int(int32(both))
		switch {
		case first == end:
			return 0, false
		case own && s.CompareAndSwap(both, both+1<<32):
			return first, true
		case !own && s.CompareAndSwap(both, both-1):
			return end - 1, true
		}
	}
}

func newCrew(threads int) *crew {
	c := &crew{shares: make([]share, threads)}
	for thread := 1; thread < threads; thread++ {
		wake := make(chan struct{}, 1)
		c.wake = append(c.wake, wake)
		go c.help(thread, wake)
	}
	return c
}

func (c *crew) dismiss() {
	for _, wake := range c.wake {
		close(wake)
	}
}

func (c *crew) run(w *Worker, j job, count int) {
	threads := int64(min(count, len(c.shares)))
	c.job = j
	c.unfinished.Store(int64(count))
	for thread := range threads {
		c.shares[thread].Store(int64(count)*thread/threads<<32 | int64(count)*(thread+1)/threads)
	}
	c.jobs.Add(1)
	for _, wake := range c.wake[:threads-1] {
		select {
		case wake <- struct{}{}:
		default:
		}
	}
	c.work(0, w)
	for c.unfinished.Load() > 0 {
		c.unfinished.await(func(n int64) bool { return n == 0 })
	}
	c.job = job{}
	if fault := c.fault.Swap(nil); fault != nil {
		panic(*fault)
	}
}

// await spins until the counter is ready, or else yields after yieldTime and reports false.
func (n *counter) await(ready func(int64) bool) bool {
	for start := time.Now(); time.Since(start) < yieldTime; {
		for range 64 {
			if ready(n.Load()) {
				return true
			}
		}
	}
	runtime.Gosched()
	return false
}

func (c *crew) help(thread int, wake <-chan struct{}) {
	debug.SetPanicOnFault(true) // so that a bad address reaches the caller, as any panic does
	var w Worker
	var seen int64
	for range wake {
		for idleSince := time.Now(); time.Since(idleSince) < spinTime; {
			if c.jobs.await(func(n int64) bool { return n != seen }) {
				if seen = c.jobs.Load(); c.work(thread, &w) {
					idleSince = time.Now()
				}
			}
		}
	}
}

// work does the thread's own share and then what is left of the others', and reports whether there was any.
func (c *crew) work(thread int, w *Worker) bool {
	var done int64
	for i := range c.shares {
		s := &c.shares[(thread+i)%len(c.shares)]
		for item, ok := s.claim(i == 0); ok; item, ok = s.claim(i == 0) {
			c.do(w, item)
			done++
		}
	}
	if done > 0 {
		c.unfinished.Add(-done)
	}
	return done > 0
}

func (c *crew) do(w *Worker, item int) {
	defer func() {
		if fault := recover(); fault != nil {
			c.fault.Store(new(fault))
		}
	}()
	c.task(c.f, w, c.first+item)
}
