// Package report counts what the C libraries did in a process, when
// TENSLET_REPORT names a directory, and reads the counts back.
package report

import (
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"
)

// Variable names the directory in which each process leaves its report at exit.
const Variable = "TENSLET_REPORT"

const (
	version     = 1
	maxRefusals = 1000
)

// Report is what one or more processes did.
type Report struct {
	Version   int
	Processes int
	// Calls counts successful calls by C function, and Served runs by operation.
	Calls, Served  map[string]int
	Compiled       int // plans
	CompileSeconds float64
	// These are keyed by the problem's text form, or else by the C function. Refusals are the valid calls that returned
	// an error, and Failures the other errors. HandedOver has the calls that the vendor's library ran.
	Refusals, Failures, HandedOver map[string]Refusal
	// Comparisons are keyed by the device, the problem and its kernel.
	Comparisons map[string]Comparison `json:",omitempty"`
}

// Comparison is one problem, run on both libraries.
type Comparison struct {
	Function, Problem, Solver, MathMode string
	Device, Vendor                      string
	Calls                               int
	// The device's times for one call, which are 0 if the vendor's library did not run it.
	Seconds, VendorSeconds float64
	// Difference is the greatest between two elements of an output, over the greatest magnitude in the vendor's. Bound is what rounding explains.
	Difference, Bound float64
	Output            string
	// Worst shows tenslet's and the vendor's value of the element that differs most.
	Worst string `json:",omitempty"`
	// Incomparable, if not "", is why there is no Difference.
	Incomparable string `json:",omitempty"`
}

// Disagrees reports whether rounding cannot explain the difference.
func (c Comparison) Disagrees() bool { return c.Difference > c.Bound }

// Saved is the time that tenslet saved over all calls.
func (c Comparison) Saved() float64 { return float64(c.Calls) * (c.VendorSeconds - c.Seconds) }

// Refusal is why a problem was declined, and how often.
type Refusal struct {
	Reason string
	Count  int
}

func empty() Report {
	return Report{
		Version: version, Calls: map[string]int{}, Served: map[string]int{}, Comparisons: map[string]Comparison{},
		Refusals: map[string]Refusal{}, Failures: map[string]Refusal{}, HandedOver: map[string]Refusal{},
	}
}

var (
	directory = os.Getenv(Variable)
	mu        sync.Mutex
	current   = empty()
)

// Enabled reports whether anything is being counted.
func Enabled() bool { return directory != "" }

func record(change func(*Report)) {
	if Enabled() {
		mu.Lock()
		defer mu.Unlock()
		change(&current)
	}
}

// Called counts a successful call of a C function.
func Called(function string) { record(func(r *Report) { r.Calls[function]++ }) }

// Served counts a run of an operation.
func Served(op interface{ Name() string }) {
	if Enabled() || NoteServed.pending() {
		Note(NoteServed, "")
		record(func(r *Report) { r.Served[op.Name()]++ })
	}
}

// Compiled counts a plan that took so long to build.
func Compiled(took time.Duration) {
	record(func(r *Report) { r.Compiled, r.CompileSeconds = r.Compiled+1, r.CompileSeconds+took.Seconds() })
}

// Problem is an error about a problem that has a text form.
type Problem interface {
	error
	Problem() string
}

// Refused counts a valid call that was declined.
func Refused(function string, reason error) {
	tally(NoteFailed, function, reason, func(r *Report) map[string]Refusal { return r.Refusals })
}

// Failed counts a call that returned another error.
func Failed(function string, reason error) {
	tally(NoteFailed, function, reason, func(r *Report) map[string]Refusal { return r.Failures })
}

// HandedOver counts a call that the vendor's library ran.
func HandedOver(function string, reason error) {
	tally(NoteHandedOver, function, reason, func(r *Report) map[string]Refusal { return r.HandedOver })
}

func tally(note Topic, function string, reason error, section func(*Report) map[string]Refusal) {
	if note.pending() {
		Note(note, function+": "+reason.Error())
	}
	record(func(r *Report) {
		key := function
		if p, ok := errors.AsType[Problem](reason); ok {
			key = p.Problem()
		}
		add(section(r), key, Refusal{reason.Error(), 1})
	})
}

func add(section map[string]Refusal, key string, more Refusal) {
	if old, known := section[key]; known || len(section) < maxRefusals {
		section[key] = Refusal{more.Reason, old.Count + more.Count}
	}
}

// Compared records a comparison, whose calls Repeated counts.
func Compared(key string, c Comparison) { record(func(r *Report) { r.compare(key, c) }) }

// Repeated counts a call of a problem that has been compared, or soon will be.
func Repeated(key string) { Compared(key, Comparison{Calls: 1}) }

// compare adds up the calls, and keeps the measurement that says most.
func (r *Report) compare(key string, c Comparison) {
	old := r.Comparisons[key]
	calls := old.Calls + c.Calls
	if c.Problem == "" || old.Disagrees() || old.VendorSeconds > 0 && c.VendorSeconds == 0 {
		c = old
	}
	c.Calls = calls
	r.Comparisons[key] = c
}

// fileName is the process's id, then a part that tells apart copies of the core in one process.
var fileName = sync.OnceValue(func() string { return fmt.Sprintf("%d-%x.json", os.Getpid(), rand.Uint64()) })

// Write stores this process's report, if one was asked for.
func Write() (err error) {
	record(func(r *Report) {
		r.Processes = 1
		var text []byte
		if text, err = json.Marshal(r); err == nil {
			err = os.WriteFile(filepath.Join(directory, fileName()), text, 0o600)
		}
	})
	return err
}

// Read sums the reports in a directory.
func Read(directory string) (Report, error) {
	total := empty()
	files, err := os.ReadDir(directory)
	if err != nil {
		return total, err
	}
	counted := map[string]bool{}
	for _, file := range files {
		if filepath.Ext(file.Name()) != ".json" {
			continue
		}
		r, err := readOne(filepath.Join(directory, file.Name()))
		if err != nil {
			return total, err
		}
		process, _, _ := strings.Cut(file.Name(), "-")
		if counted[process] {
			r.Processes = 0
		}
		counted[process] = true
		total.add(r)
	}
	return total, nil
}

func readOne(path string) (r Report, err error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return r, err
	}
	if err := json.Unmarshal(text, &r); err != nil {
		return r, fmt.Errorf("%s: %w", path, err)
	}
	if r.Version != version {
		return r, fmt.Errorf("%s is a report of version %d, not %d", path, r.Version, version)
	}
	return r, nil
}

func (r *Report) add(other Report) {
	r.Processes += other.Processes
	r.Compiled += other.Compiled
	r.CompileSeconds += other.CompileSeconds
	for function, n := range other.Calls {
		r.Calls[function] += n
	}
	for op, n := range other.Served {
		r.Served[op] += n
	}
	for _, sections := range [][2]map[string]Refusal{{r.Refusals, other.Refusals}, {r.Failures, other.Failures}, {r.HandedOver, other.HandedOver}} {
		for key, refusal := range sections[1] {
			add(sections[0], key, refusal)
		}
	}
	for key, c := range other.Comparisons {
		r.compare(key, c)
	}
}
