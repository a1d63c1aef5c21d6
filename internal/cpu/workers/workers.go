// Package workers spreads a CPU kernel's tasks over threads, without allocating.
package workers

import (
	"os"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
)

// Task does item i of a job. It is made once, when the kernel is built, and
// finds the run's addresses in the frame.
type Task func(f *backend.Frame, w *Worker, i int)

// MaxScratch bounds a worker's scratch memory, in bytes.
const MaxScratch = 8 << 20

// Worker is the state of one thread.
type Worker struct{ scratch []byte }

// Scratch returns the worker's own memory, at a multiple of 64, holding rubbish.
// It lasts until the task returns or calls Scratch again.
func (w *Worker) Scratch(bytes int) unsafe.Pointer {
	if len(w.scratch) < bytes+64 {
		w.scratch = make([]byte, min(2*bytes, max(bytes, MaxScratch))+64)
	}
	start := unsafe.Pointer(unsafe.SliceData(w.scratch))
	return unsafe.Add(start, -uintptr(start)%64)
}

// Waking a parked goroutine takes 23 to 70 µs and a spinning one 0.3 µs, so a
// helper spins for about as long as the gaps between a network's layers.
const spinTime = 200 * time.Microsecond

// Pool is a set of threads. Its helpers start on first use, and use no CPU while parked.
type Pool struct {
	threads int
	start   sync.Once
	wake    []chan struct{}
	spare   chan *Worker // for callers; see Run

	busy sync.Mutex // held by the caller whose job the helpers work on
	task Task
	f    *backend.Frame
	// unclaimed counts down as items are taken, and unfinished as they end.
	count                 int
	unclaimed, unfinished atomic.Int64
	fault                 atomic.Pointer[any]
}

// NewPool returns a pool of so many threads, the caller's included; 0 means
// TENSLET_THREADS, or else GOMAXPROCS.
func NewPool(threads int) *Pool {
	if threads <= 0 {
		threads, _ = strconv.Atoi(os.Getenv("TENSLET_THREADS"))
	}
	if threads <= 0 {
		threads = runtime.GOMAXPROCS(0)
	}
	threads = min(threads, 1024)
	return &Pool{threads: threads, spare: make(chan *Worker, max(threads, runtime.GOMAXPROCS(0)))}
}

// Threads is the number of threads that work on a job.
func (p *Pool) Threads() int { return p.threads }

// Run does items 0 to count-1 of a task, in any order and on any threads, and
// returns when all are done. A single item runs inline, as does the whole job
// when the helpers are busy with another caller's.
func (p *Pool) Run(f *backend.Frame, count int, task Task) {
	w := p.borrow()
	defer p.giveBack(w)
	if count <= 1 || p.threads == 1 || !p.busy.TryLock() {
		for i := range count {
			task(f, w, i)
		}
		return
	}
	defer p.busy.Unlock()
	p.start.Do(p.startHelpers)
	p.task, p.f, p.count = task, f, count
	p.unfinished.Store(int64(count))
	p.unclaimed.Store(int64(count))
	for _, wake := range p.wake[:min(count, p.threads)-1] {
		select {
		case wake <- struct{}{}:
		default:
		}
	}
	p.drain(w)
	for p.unfinished.Load() > 0 {
		runtime.Gosched()
	}
	p.task, p.f = nil, nil
	if fault := p.fault.Swap(nil); fault != nil {
		panic(*fault) // a task's bug resumes on the caller's goroutine, where it can be recovered
	}
}

func (p *Pool) borrow() *Worker {
	select {
	case w := <-p.spare:
		return w
	default:
		return &Worker{}
	}
}

func (p *Pool) giveBack(w *Worker) {
	select {
	case p.spare <- w:
	default:
	}
}

func (p *Pool) startHelpers() {
	for range p.threads - 1 {
		wake := make(chan struct{}, 1)
		p.wake = append(p.wake, wake)
		go p.help(wake)
	}
}

func (p *Pool) help(wake <-chan struct{}) {
	var w Worker
	for range wake {
		for idleSince := time.Now(); time.Since(idleSince) < spinTime; runtime.Gosched() {
			if p.drain(&w) {
				idleSince = time.Now()
			}
		}
	}
}

// drain does items until none is left to take, and reports whether it did any.
// A claim keeps the job's fields from changing until the item ends.
func (p *Pool) drain(w *Worker) (worked bool) {
	for left := p.unclaimed.Load(); left > 0; left = p.unclaimed.Load() {
		if p.unclaimed.CompareAndSwap(left, left-1) {
			p.do(w, p.count-int(left))
			worked = true
		}
	}
	return worked
}

func (p *Pool) do(w *Worker, i int) {
	defer func() {
		if fault := recover(); fault != nil {
			p.fault.Store(new(fault))
		}
		p.unfinished.Add(-1)
	}()
	p.task(p.f, w, i)
}
