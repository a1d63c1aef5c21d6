package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"os"
	"slices"
	"strings"

	"github.com/tenslet/tenslet/internal/bench"
	"github.com/tenslet/tenslet/internal/cabi/report"
)

// What exec prints is comments to `verify -f` and `bench -f`, but for the problems that were refused, failed or disagreed.

func oneLine(text string) string { return strings.Join(strings.Fields(text), " ") }

// whyNothingWasServed gives the likely reason, from the notes in a directory.
func whyNothingWasServed(directory string) string {
	if reason, ok := report.ReadNote(directory, report.NoteHandedOver); ok {
		return fmt.Sprintf("everything went to the vendor's library, first %.200s", oneLine(reason))
	} else if reason, ok := report.ReadNote(directory, report.NoteFailed); ok {
		return fmt.Sprintf("a call failed: %.200s", oneLine(reason))
	} else if soname, ok := report.ReadNote(directory, report.NoteUnknown); ok {
		return "the program uses " + soname + ", a major release that tenslet does not know"
	} else if loaded := report.Loaded(directory); loaded != nil {
		loaded = slices.DeleteFunc(loaded, func(soname string) bool { return strings.Contains(soname, "_") && len(loaded) > 2 })
		return "the program loaded " + cmp.Or(strings.Join(loaded, " and "), "cuDNN") + ", but computed nothing there; it may use no GPU, or only its own kernels and cuBLAS"
	}
	return "no process loaded a vendor's cuDNN, cuBLASLt or MIOpen, or computed with tenslet's; the program may not use them, link them statically, or clear its environment"
}

func (e *execution) publish(directory string) error {
	r, err := report.Read(directory)
	if err != nil {
		return err
	}
	_, served := report.ReadNote(directory, report.NoteServed)
	switch {
	case r.Processes == 0 && served:
		e.logf("# tenslet has no report: no process that used it exited normally\n")
	case r.Processes > 0 && e.report:
		e.printReport(&r)
	}
	// A problem that had no counterpart has only its count of calls.
	maps.DeleteFunc(r.Comparisons, func(_ string, c report.Comparison) bool { return c.Problem == "" })
	comparisons := sortedComparisons(&r)
	if comparisons != nil {
		e.printComparisons(comparisons)
	} else if e.compare && served && r.Processes > 0 {
		e.logf("# tenslet compared nothing: the program loaded no vendor's library\n")
	}
	if e.pageFile != "" {
		if err := writeComparisonPage(e.pageFile, comparisons); err != nil {
			return err
		}
	}
	if e.reportFile == "" {
		return nil
	}
	text, err := json.MarshalIndent(r, "", "  ")
	if err != nil {
		return err
	}
	return os.WriteFile(e.reportFile, append(text, '\n'), 0o644)
}

func total(section map[string]report.Refusal) (calls int) {
	for _, r := range section {
		calls += r.Count
	}
	return calls
}

func (e *execution) printReport(r *report.Report) {
	served := 0
	for _, n := range r.Served {
		served += n
	}
	e.logf("# tenslet report: served %d, handed over %d, failed %d; processes %d, plans compiled %d in %.2f s\n",
		served, total(r.HandedOver), total(r.Refusals)+total(r.Failures), r.Processes, r.Compiled, r.CompileSeconds)
	for _, section := range []struct {
		verb  string
		calls map[string]report.Refusal
	}{{"failed", r.Failures}, {"refused", r.Refusals}, {"handed over", r.HandedOver}} {
		byCount := func(a, b string) int { return cmp.Or(section.calls[b].Count-section.calls[a].Count, cmp.Compare(a, b)) }
		for _, problem := range slices.SortedFunc(maps.Keys(section.calls), byCount) {
			call := section.calls[problem]
			if isFunction := !strings.Contains(problem, " "); isFunction {
				e.logf("# %s %s %d: %s\n", problem, section.verb, call.Count, oneLine(call.Reason))
			} else {
				e.logf("# %s %d: %s\n%s\n", section.verb, call.Count, oneLine(call.Reason), problem)
			}
		}
	}
	if served > 0 {
		e.logf("# served:\n")
	}
	for _, name := range slices.Sorted(maps.Keys(r.Served)) {
		e.logf("# %10d %s\n", r.Served[name], name)
	}
}

// sortedComparisons puts the disagreements first, and then the problems by the time that they gain or lose.
func sortedComparisons(r *report.Report) (list []report.Comparison) {
	for _, key := range slices.Sorted(maps.Keys(r.Comparisons)) {
		list = append(list, r.Comparisons[key])
	}
	weight := func(c report.Comparison) float64 {
		if c.Disagrees() {
			return math.Inf(1)
		}
		return math.Abs(c.Saved())
	}
	slices.SortStableFunc(list, func(a, b report.Comparison) int { return cmp.Compare(weight(b), weight(a)) })
	return list
}

// comparisonSummary is the totals of some comparisons.
type comparisonSummary struct {
	Problems, Agreed, Disagreed, Incomparable int
	Seconds, VendorSeconds                    float64
}

func summarise(list []report.Comparison) (s comparisonSummary) {
	for _, c := range list {
		switch s.Problems++; {
		case c.Disagrees():
			s.Disagreed++
		case c.Incomparable != "":
			s.Incomparable++
		default:
			s.Agreed++
		}
		s.Seconds, s.VendorSeconds = s.Seconds+float64(c.Calls)*c.Seconds, s.VendorSeconds+float64(c.Calls)*c.VendorSeconds
	}
	return s
}

func (s comparisonSummary) Results() string {
	return fmt.Sprintf("problems %d: %d agree, %d disagree, %d are not comparable", s.Problems, s.Agreed, s.Disagreed, s.Incomparable)
}

func (s comparisonSummary) Times() string {
	if s.Seconds == 0 {
		return "nothing could be timed"
	}
	return fmt.Sprintf("time saved in all: %s of the vendor's %s on the device (%.2f times as fast)",
		signedSeconds(s.VendorSeconds-s.Seconds), bench.FormatSeconds(s.VendorSeconds), s.VendorSeconds/s.Seconds)
}

func signedSeconds(seconds float64) string {
	if seconds < 0 {
		return "-" + bench.FormatSeconds(-seconds)
	}
	return bench.FormatSeconds(seconds)
}

// comparisonRow is a comparison as text.
type comparisonRow struct {
	report.Comparison
	Ours, Theirs, Gain, Result string
}

func rowOf(c report.Comparison) comparisonRow {
	row := comparisonRow{c, "-", "-", "-", fmt.Sprintf("%.1e", c.Difference)}
	if c.VendorSeconds > 0 {
		row.Ours, row.Theirs, row.Gain = bench.FormatSeconds(c.Seconds), bench.FormatSeconds(c.VendorSeconds), signedSeconds(c.Saved())
	}
	if c.Difference == math.MaxFloat32 {
		row.Result = "not finite"
	} else if c.Incomparable != "" && !c.Disagrees() {
		row.Result = "-"
	}
	return row
}

// maxRows is how many problems the table shows, unless more disagree.
const maxRows = 40

func (e *execution) printComparisons(list []report.Comparison) {
	s := summarise(list)
	e.logf("# tenslet against the vendor's library on %s; %s\n", list[0].Device, s.Results())
	const columns = "# %8v %10s %10s %11s %10s  %s\n"
	e.logf(columns, "calls", "tenslet", "vendor", "saved", "difference", "problem")
	shown := min(len(list), max(maxRows, s.Disagreed))
	for _, c := range list[:shown] {
		row, remark := rowOf(c), ""
		if c.Disagrees() {
			remark = "  DISAGREES"
		} else if c.Incomparable != "" {
			remark = "  (not comparable: " + oneLine(c.Incomparable) + ")"
		}
		e.logf(columns, c.Calls, row.Ours, row.Theirs, row.Gain, row.Result, fmt.Sprintf("%.160s%s", c.Problem, remark))
	}
	if shown < len(list) {
		e.logf("# and %d more, which --html and --report-json list\n", len(list)-shown)
	}
	e.logf("# %s\n", s.Times())
	for _, c := range list[:s.Disagreed] {
		e.logf("# %s disagrees with %s: %s differs by %s of its greatest value, where rounding explains %.1e (%s; %s, %s arithmetic).\n",
			c.Function, c.Vendor, c.Output, rowOf(c).Result, c.Bound, c.Worst, c.Solver, c.MathMode)
		e.logf("# Please report it, with what `tenslet verify` says of this line:\n%s\n", c.Problem)
	}
}
