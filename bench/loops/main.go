// Command loops searches for problems on which one thread of the CPU back end is slower than the loop that a Go programmer
// would write. It times both on awkward shapes, layouts and types, after checking that their outputs agree, and lists the worst.
//
//	go run ./bench/loops [-run REGEXP] [-below RATIO] [PROBLEM ...]
package main

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"log"
	"maps"
	"math"
	"os"
	"regexp"
	"runtime/pprof"
	"slices"
	"time"

	"github.com/tenslet/tenslet/internal/bench"
	"github.com/tenslet/tenslet/internal/cpu"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/optest"
	"github.com/tenslet/tenslet/internal/plan"
)

func main() {
	only := regexp.MustCompile("")
	flag.TextVar(only, "run", only, "time only the problems that match this `regexp`")
	below := flag.Float64("below", 1, "list the problems whose ratio is under this")
	rounds := flag.Int("rounds", 5, "timings of each side, of which the least counts")
	profile := flag.String("cpuprofile", "", "write a profile to this `file`")
	if flag.Parse(); *profile != "" {
		file, err := os.Create(*profile)
		if err == nil {
			err = pprof.StartCPUProfile(file)
		}
		if err != nil {
			log.Fatal(err)
		}
	}
	lines := flag.Args()
	if len(lines) == 0 {
		lines = problems()
	}
	cases := slices.DeleteFunc(optest.Problems(optest.Large, lines...), func(c optest.Case) bool { return !only.MatchString(c.Problem) })
	err := search(cases, max(*rounds, 1), *below)
	if pprof.StopCPUProfile(); err != nil {
		log.Fatal(err)
	}
}

// result is a problem's least times, in seconds.
type result struct {
	problem, op, choice string
	ours, loop          float64
}

func (r result) ratio() float64 { return r.loop / r.ours }

func search(cases []optest.Case, rounds int, below float64) error {
	q, err := plan.NewQueue(cpu.New(1))
	if err != nil {
		return err
	}
	var results []result
	for _, c := range cases {
		r, err := measure(q, c.Problem, rounds)
		if err != nil {
			return fmt.Errorf("%s: %w", c.Problem, err)
		}
		results = append(results, r)
	}
	slices.SortFunc(results, func(a, b result) int { return cmp.Or(cmp.Compare(a.op, b.op), cmp.Compare(a.ratio(), b.ratio())) })
	fmt.Printf("%s\n\n%6s %8s %8s\n", q.Device.Info().Name, "ratio", "µs", "loop")
	all, byOp, slower := &bench.Ratios{}, map[string]*bench.Ratios{}, 0
	for _, r := range results {
		if r.ratio() < below {
			slower++
			fmt.Printf("%6.2f %8.1f %8.1f  %s  (%s)\n", r.ratio(), r.ours*1e6, r.loop*1e6, r.problem, r.choice)
		}
		byOp[r.op] = cmp.Or(byOp[r.op], &bench.Ratios{})
		byOp[r.op].Add(r.problem, r.ratio())
		all.Add(r.problem, r.ratio())
	}
	fmt.Println()
	for _, op := range slices.Sorted(maps.Keys(byOp)) {
		fmt.Printf("%-17s %v\n", op, byOp[op])
	}
	fmt.Printf("%-17s %v; %d under %g\n", "all", all, slower, below)
	return q.Close()
}

func measure(q *plan.Queue, problem string, rounds int) (result, error) {
	op, err := ir.Parse(problem)
	if err != nil {
		return result{}, err
	}
	p, err := plan.Compile(q.Device, ir.GraphOf(op), plan.Options{})
	if err != nil {
		return result{}, err
	}
	ours := randomMemory(op)
	theirs, args := ours.withOwnOutputs(op), ours.args()
	loop := loopFor(op, theirs)
	if loop == nil {
		return result{}, errors.New("there is no plain loop for it")
	}
	loop()
	if err := q.Run(p, args); err != nil {
		return result{}, err
	}
	if err := agree(op, ours, theirs); err != nil {
		return result{}, err
	}
	r := result{problem, op.Name(), p.ChoiceID.String(), math.Inf(1), math.Inf(1)}
	// A clear win needs no more rounds, and a loss may be another process's doing.
	for round := 0; round < rounds && (round < 2 || r.ratio() < 3) || round < 3*rounds && r.ratio() < 1; round++ {
		r.ours = min(r.ours, seconds(func() { err = errors.Join(err, q.Run(p, args)) }))
		r.loop = min(r.loop, seconds(loop))
	}
	return r, err
}

func seconds(work func()) float64 {
	start := time.Now()
	work()
	return time.Since(start).Seconds()
}

// loopFor returns nil if it has no loop for op.
func loopFor(op ir.Op, m memory) func() {
	if scaled, ok := op.(*ir.ScaledMatmul); ok && scaled.C.Type == ir.I32 {
		return scaledMatmul[uint8, int32](scaled, m)
	} else if ok {
		return scaledMatmul[float32, float32](scaled, m)
	}
	switch t := ir.Operands(op)[0].Type; t {
	case ir.F32:
		return floatLoop[float32](op, m)
	case ir.F64:
		return floatLoop[float64](op, m)
	case ir.I8:
		return integerLoop[int8](op, m)
	case ir.U8:
		return integerLoop[uint8](op, m)
	case ir.I16:
		return integerLoop[int16](op, m)
	case ir.I32:
		return integerLoop[int32](op, m)
	case ir.I64:
		return integerLoop[int64](op, m)
	default:
		return nil
	}
}

func floatLoop[T float](op ir.Op, m memory) func() {
	switch op := op.(type) {
	case *ir.Matmul:
		return matmul[T](op, m)
	case *ir.Conv:
		return conv[T](op, m)
	case *ir.Attention:
		return attention[T](op, m)
	case *ir.Pool:
		return pool[T](op, m)
	case *ir.PoolBackward:
		return poolBackward[T](op, m)
	case *ir.LRN:
		return lrn[T](op, m)
	case *ir.GridSample:
		return gridSample[T](op, m)
	case *ir.Softmax:
		return softmax[T](op, m)
	case *ir.SoftmaxBackward:
		return softmaxBackward[T](op, m)
	case *ir.Norm:
		return norm[T](op, m)
	case *ir.NormBackward:
		return normBackward[T](op, m)
	case *ir.Resample:
		return resample[T](op, m)
	}
	return trainingLoop[T](op, m)
}

func trainingLoop[T float](op ir.Op, m memory) func() {
	switch op := op.(type) {
	case *ir.RNN:
		return rnn[T](op, m)
	case *ir.RNNBackwardData:
		return rnnBackwardData[T](op, m)
	case *ir.RNNBackwardWeights:
		return rnnBackwardWeights[T](op, m)
	case *ir.CTC:
		return ctc[T](op, m)
	case *ir.Random:
		return random[T](op, m)
	case *ir.Dropout:
		return dropout[T](op, m)
	case *ir.Adam:
		return adam[T](op, m)
	case *ir.AttentionBackward:
		return attentionBackward[T](op, m)
	case *ir.LRNBackward:
		return lrnBackward[T](op, m)
	case *ir.GridSampleBackward:
		return gridSampleBackward[T](op, m)
	case *ir.AffineGrid:
		return affineGrid[T](op.Theta, op.Grid, false, m)
	case *ir.AffineGridBackward:
		return affineGrid[T](op.DTheta, op.DGrid, true, m)
	}
	return numberLoop[T](op, m)
}

func integerLoop[T integer](op ir.Op, m memory) func() {
	switch op := op.(type) {
	case *ir.IntMap:
		return intMap[T](op, m)
	case *ir.IntReduce:
		if op.By == ir.Sum {
			return reduce[T, int64](op.By, op.In, op.Out, op.Indices, m)
		}
		return reduce[T, T](op.By, op.In, op.Out, op.Indices, m)
	}
	return numberLoop[T](op, m)
}

func numberLoop[T number](op ir.Op, m memory) func() {
	switch op := op.(type) {
	case *ir.Map:
		return floatMap[T](op, m)
	case *ir.Reduce:
		return reduce[T, T](op.By, op.In[0], op.Out, op.Indices, m)
	case *ir.Scan:
		return scan[T](op, m)
	case *ir.Sort:
		return sort[T](op, m)
	case *ir.Take:
		return take[T](op, m)
	case *ir.Put:
		return put[T](op, m)
	}
	return nil
}
