package main

import (
	"errors"
	"fmt"
	"slices"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/bench"
	"github.com/tenslet/tenslet/internal/cuda"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/plan"
)

var passes = []ir.Pass{ir.Fprop, ir.Dgrad, ir.Wgrad}

// resNet50 lists the convolutions of one pass of training, which needs no gradient of the images.
func resNet50(pass ir.Pass, channelsLast bool) (all []string) {
	layers, _ := bench.Network{Batch: 64, Type: ir.F16, ChannelsLast: channelsLast, Pass: pass}.ResNet50() // these are valid
	for i, l := range layers {
		if i > 0 || pass != ir.Dgrad {
			all = append(all, ir.Format(l.Op))
		}
	}
	return all
}

func distinct(all []string) (some []string) {
	for _, text := range all {
		if !slices.Contains(some, text) {
			some = append(some, text)
		}
	}
	return some
}

// problems lists ResNet-50's distinct convolutions in each pass, and matmuls from small to large.
func problems() (all []string) {
	for _, pass := range passes {
		all = append(all, distinct(resNet50(pass, true))...)
	}
	for _, pass := range []string{"forward", "weights"} {
		// The first layer after space-to-depth; then NCHW, with planes of 16-byte and of 8-byte vectors.
		all = append(all, fmt.Sprintf("conv pass=%s x=f16[64,16,115,115]:nhwc w=f16[64,16,4,4]:nhwc", pass))
		for _, s := range [][3]int{{64, 256, 56}, {512, 128, 28}, {256, 1024, 14}, {1024, 256, 14}} {
			all = append(all, fmt.Sprintf("conv pass=%s x=f16[64,%d,%d,%[3]d] w=f16[%d,%[2]d,1,1]", pass, s[0], s[2], s[1]))
		}
	}
	for _, s := range [][3]int{{4096, 4096, 4096}, {8192, 3072, 768}, {8192, 768, 3072}, {512, 3072, 768}, {64, 4096, 4096}} {
		for _, types := range [][2]string{{"f16", ""}, {"f16", ":t"}, {"i8", ":t"}, {"f32", ":t"}} {
			all = append(all, fmt.Sprintf("matmul a=%s[%d,%d] b=%[1]s[%[3]d,%d]%s", types[0], s[0], s[2], s[1], types[1]))
		}
	}
	return all
}

// measure returns the times of the solver's configurations, and an error that lists the problems that failed.
func measure(choices int) (times timings, err error) {
	device, err := cuda.Open(0, 0)
	if err != nil {
		return times, err
	}
	defer func() { err = errors.Join(err, device.Close()) }()
	return measureOn(device, timings{Version: timingsVersion, Device: device.Info().Fingerprint, Limits: *device.Limits()}, problems(), choices)
}

func measureOn(device backend.Device, times timings, problems []string, choices int) (timings, error) {
	trials, err := runTrials(problems, func(device backend.Device, g *ir.Graph) ([]*plan.Selection, error) {
		best, err := plan.Select(device, g, plan.Options{Allow: backend.AnyMathMode})
		if err != nil {
			return nil, err
		}
		own := slices.DeleteFunc(slices.Clone(best.Alternatives()), func(s *plan.Selection) bool { return s.ChoiceID.Solver != solver })
		return own[:min(len(own), max(choices, 1))], nil
	}, device)
	for _, t := range trials {
		if t.err == nil && len(t.plans) > 0 {
			p := problemTimes{ir.Format(t.op), map[string]float64{}}
			for i, seconds := range t.seconds {
				p.Seconds[t.plans[i].ChoiceID.Config] = seconds
			}
			times.Problems = append(times.Problems, p)
		}
	}
	return times, err
}
