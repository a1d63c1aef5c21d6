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

// compare times the cost model's choices on two devices, and prints the first one's time over the second's.
func compare(out io.Writer, name string, layers []string, held, own backend.Device) error {
	problems := distinct(layers)
	trials, err := runTrials(problems, func(device backend.Device, g *ir.Graph) ([]*plan.Selection, error) {
		s, err := plan.Select(device, g, plan.Options{})
		return []*plan.Selection{s}, err
	}, held, own)
	if err != nil {
		return err
	}
	var text []byte
	for i, problem := range problems {
		for _, t := range trials[2*i:][:2] {
			text = fmt.Appendf(text, "%8.1f µs %-48v ", 1e6*t.seconds[0], t.plans[0].ChoiceID)
		}
		text = fmt.Appendln(text, problem)
	}
	var heldTotal, ownTotal float64
	var ratios []float64
	for _, layer := range layers {
		pair := trials[2*slices.Index(problems, layer):]
		heldTotal, ownTotal, ratios = heldTotal+pair[0].seconds[0], ownTotal+pair[1].seconds[0], append(ratios, pair[0].seconds[0]/pair[1].seconds[0])
	}
	_, err = fmt.Fprintf(out, "%s%s: %.0f µs against %.0f µs, %.2f times as long; the median layer %.2f, the worst %.2f\n\n",
		text, name, 1e6*heldTotal, 1e6*ownTotal, heldTotal/ownTotal, bench.Median(ratios), slices.Max(ratios))
	return err
}
