package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/bench"
	"github.com/tenslet/tenslet/internal/cuda"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/plan"
	"github.com/tenslet/tenslet/internal/ptx"
)

// compareWithWGMMA opens the GPU twice: held to the card that the environment names, and with its own limits.
func compareWithWGMMA(out io.Writer, layouts []string) (err error) {
	held, err := cuda.Open(0, 0)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, held.Close()) }()
	if err := os.Unsetenv(cuda.CardVariable); err != nil {
		return err
	}
	own, err := cuda.Open(0, 0)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, own.Close()) }()
	if held.Limits().Arch.Has(ptx.WarpgroupMMA) || !own.Limits().Arch.Has(ptx.WarpgroupMMA) {
		return fmt.Errorf("-wgmma needs a Hopper GPU that %s holds to another card", cuda.CardVariable)
	}
	for _, layout := range layouts {
		if layout != "nhwc" && layout != "nchw" {
			return fmt.Errorf("the layouts are nhwc and nchw, not %q", layout)
		}
		for _, pass := range passes {
			if err := compare(out, fmt.Sprint(layout, " ", pass), resNet50(pass, layout == "nhwc"), held, own); err != nil {
				return err
			}
		}
	}
	return nil
}

// compare times the cost model's choices on two devices that share their memory, and prints the first one's time over the second's.
func compare(out io.Writer, name string, layers []string, devices ...backend.Device) error {
	problems := distinct(layers)
	trials, err := runTrials(devices[0], problems, func(g *ir.Graph) (selections []*plan.Selection, err error) {
		for _, device := range devices {
			s, err := plan.Select(device, g, plan.Options{})
			if err != nil {
				return nil, err
			}
			selections = append(selections, s)
		}
		return selections, nil
	})
	if err != nil {
		return err
	}
	var text []byte
	for i, t := range trials {
		text = fmt.Appendf(text, "%8.1f µs %-48v %8.1f µs %-36v %s\n", 1e6*t.seconds[0], t.plans[0].ChoiceID, 1e6*t.seconds[1], t.plans[1].ChoiceID, problems[i])
	}
	var held, own float64
	var ratios []float64
	for _, layer := range layers {
		seconds := trials[slices.Index(problems, layer)].seconds
		held, own, ratios = held+seconds[0], own+seconds[1], append(ratios, seconds[0]/seconds[1])
	}
	_, err = fmt.Fprintf(out, "%s%s: %.0f µs against %.0f µs, %.2f times as long; the median layer %.2f, the worst %.2f\n\n",
		text, name, 1e6*held, 1e6*own, held/own, bench.Median(ratios), slices.Max(ratios))
	return err
}
