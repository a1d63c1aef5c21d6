// Command gpu times tenslet against NVIDIA's autotuned libraries, interleaved on
// one GPU, on random data, with outputs checked against the oracle.
//
//	go run ./bench/gpu [flags] ['problem' ...]
//
// It loads libcudnn.so.9 and libcublasLt.so.13 from the library path. With no
// problems it runs its own suite, or with -corpus the layers of real models.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"regexp"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda"
	"github.com/tenslet/tenslet/internal/cuda/igemm"
	"github.com/tenslet/tenslet/internal/ir"
)

type options struct {
	serve                   string
	only, chart, corpus     string
	choices, sample         int
	seed                    uint64
	limit                   time.Duration
	verbose, exact, weights bool
}

func main() {
	var o options
	flag.StringVar(&o.only, "only", "", "run the rows whose group/name matches this regular expression")
	flag.StringVar(&o.chart, "chart", "", "draw the groups' ratios in this SVG file")
	flag.IntVar(&o.choices, "choices", 1, "time this many of tenslet's choices, to compare the cost model with a search")
	flag.BoolVar(&o.verbose, "v", false, "print each choice's estimate and time")
	flag.BoolVar(&o.exact, "exact", false, "rule out TF32 and fast FP8 accumulation in the given problems, on both sides")
	flag.StringVar(&o.corpus, "corpus", "", "run layers of real models: those for `tuning`, or the held-out")
	flag.IntVar(&o.sample, "sample", 200, "how many of the corpus's layers each group draws")
	flag.Uint64Var(&o.seed, "seed", 1, "the seed of that draw")
	flag.DurationVar(&o.limit, "for", 0, "start no more rows after this long")
	flag.BoolVar(&o.weights, "weights", false, "run layers with 4- and 8-bit weights against the same layers in f16")
	flag.StringVar(&o.serve, "serve", "", "time the problems that a script in checks/gpu sends, on this `device`")
	flag.Parse()
	if err := run(o, flag.Args()); err != nil {
		fmt.Fprintln(os.Stderr, "gpu:", err)
		os.Exit(1)
	}
}

type vendors struct {
	conv   cuDNN
	matmul cuBLASLt
}

func (v *vendors) open() error {
	return errors.Join(v.matmul.open("libcublasLt.so.13", "cublasLtCreate"), v.conv.open("libcudnn.so.9", "cudnnCreate"))
}

func (v *vendors) choices(op ir.Op, exact bool) ([]backend.Choice, error) {
	switch op := op.(type) {
	case *ir.Conv:
		return v.conv.choices(op, exact)
	case *ir.Matmul:
		return v.matmul.choices(op, exact)
	}
	return nil, errors.New("the comparison takes convolutions and matmuls")
}

// selectRows returns the given problems, and the rows of the corpus or the suite that match only.
func selectRows(o options, problems []string) ([]group, error) {
	pattern, err := regexp.Compile(o.only)
	if err != nil {
		return nil, err
	}
	groups, listed := []group{{name: "given", title: "Given problems"}}, suite()
	for _, problem := range problems {
		groups[0].rows = append(groups[0].rows, row{name: problem, task: task{problem, o.exact}})
	}
	if o.corpus != "" {
		if listed, err = corpusGroups(o); err != nil {
			return nil, err
		}
	}
	if o.only != "" || o.corpus != "" || len(problems) == 0 {
		for _, g := range listed {
			g.rows = slices.DeleteFunc(g.rows, func(r row) bool { return !pattern.MatchString(g.name + "/" + r.name) })
			groups = append(groups, g)
		}
	}
	return groups, nil
}

// distinct makes one comparison for each task, however many groups share it.
// The groups take turns, so that a run that is cut short has sampled each.
func distinct(groups []group) (list []*comparison, byTask map[task]*comparison, err error) {
	byTask = map[task]*comparison{}
	longest := slices.MaxFunc(groups, func(a, b group) int { return len(a.rows) - len(b.rows) })
	for i := range longest.rows {
		for _, g := range groups {
			if i >= len(g.rows) || byTask[g.rows[i].task] != nil {
				continue
			}
			c := &comparison{name: g.name + "/" + g.rows[i].name, task: g.rows[i].task}
			if c.op, err = ir.Parse(c.problem); err != nil {
				return nil, nil, fmt.Errorf("%s: %w", c.name, err)
			}
			list, byTask[c.task] = append(list, c), c
		}
	}
	return list, byTask, nil
}

// nextBatch is as many of the comparisons as are prepared together. Each holds its tensors on the host and the GPU.
func nextBatch(comparisons []*comparison) []*comparison {
	const maxCount, maxBytes = 128, 16 << 30
	bytes := 0
	for i, c := range comparisons {
		if bytes += ir.Traffic(c.op); i == maxCount || i > 0 && bytes > maxBytes {
			return comparisons[:i]
		}
	}
	return comparisons
}

func run(o options, problems []string) error {
	start := time.Now()
	igemm.MaxChoices = max(igemm.MaxChoices, o.choices)
	if o.serve != "" {
		return serveOn(o.serve, o.choices)
	}
	groups, err := selectRows(o, problems)
	if err != nil {
		return err
	}
	waiting, byTask, err := distinct(groups)
	if err != nil {
		return err
	}
	device, err := cuda.Open(0, 0)
	if err != nil {
		return err
	}
	var v vendors
	if err := device.AdoptStream(0).Within(v.open); err != nil {
		return err
	}
	fmt.Println(device.Info().Fingerprint)
	if o.weights {
		return compareWeights(device, &v, o)
	}
	fmt.Printf("%-42s %9s %9s %6s %8s  %s\n", "row", "ours µs", "vendor µs", "ratio", "roofline", "choice")
	memory := &arena{device: device}
	for len(waiting) > 0 && (o.limit == 0 || time.Since(start) < o.limit) {
		batch := nextBatch(waiting)
		waiting = waiting[len(batch):]
		if !compareAll(batch, device, memory, &v, o) {
			err = errors.New("some rows failed")
		}
	}
	kernels, spent := cuda.Compiled()
	fmt.Printf("\n%d problems in %.0f s, and %d not reached; compiled %d kernels in %.1f s of threads' time\n",
		len(byTask)-len(waiting), time.Since(start).Seconds(), len(waiting), kernels, spent.Seconds())
	summaries := summarise(groups, byTask)
	if printSummaries(summaries, o.choices > 1); o.chart != "" {
		err = errors.Join(err, os.WriteFile(o.chart, chart(summaries, device.Info().Name), 0o644))
	}
	return err
}

// compareAll prints a row for each comparison, and reports whether none failed.
func compareAll(comparisons []*comparison, device *cuda.Device, memory *arena, v *vendors, o options) bool {
	inParallel(comparisons, func(c *comparison) { c.err = c.prepare(device, v.choices, o) })
	for _, c := range comparisons {
		if c.err == nil {
			c.err = c.stream.Within(func() error { return c.measure(memory) })
		}
		c.measured = c.err == nil
		printRow(c, device.Limits(), o.verbose)
	}
	// The vendor's fastest engines are known only now. Some accumulate in half precision, which is worth knowing but no failure.
	inParallel(comparisons, func(c *comparison) {
		if c.measured && c.unfused() == nil {
			if err := c.fixture.Check(c.baselines[0].Plan); err != nil {
				fmt.Printf("%s: the vendor's result is outside tenslet's bound: %v\n", c.name, err)
			}
		}
		if err := c.close(); err != nil {
			fmt.Printf("%s: %v\n", c.name, err)
		}
	})
	return !slices.ContainsFunc(comparisons, func(c *comparison) bool { return !c.measured })
}

// inParallel starts the largest problems first, so that no core is left with one at the end.
func inParallel(comparisons []*comparison, work func(*comparison)) {
	var group sync.WaitGroup
	cores := make(chan struct{}, runtime.GOMAXPROCS(0))
	for _, c := range slices.SortedFunc(slices.Values(comparisons), func(a, b *comparison) int { return ir.Traffic(b.op) - ir.Traffic(a.op) }) {
		cores <- struct{}{}
		group.Go(func() {
			work(c)
			<-cores
		})
	}
	group.Wait()
}
