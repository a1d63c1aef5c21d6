package main

import (
	"math"
	"strings"
	"testing"

	"github.com/tenslet/tenslet/internal/cuda"
	"github.com/tenslet/tenslet/internal/cuda/cudatest"
	"github.com/tenslet/tenslet/internal/cuda/igemm"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

func restoreModel(t *testing.T) {
	costs, choices := igemm.Multistage, igemm.MaxChoices
	igemm.MaxChoices = math.MaxInt32
	t.Cleanup(func() { igemm.Multistage, igemm.MaxChoices = costs, choices })
}

// The times are the model's own under other constants.
func TestFitRecoversConstants(t *testing.T) {
	restoreModel(t)
	card, _ := cuda.CardNamed("a100")
	times := &timings{Limits: card.Limits(card.Arch())}
	m, _ := newModel(times)
	usual := igemm.Multistage
	igemm.Multistage.MMA, igemm.Multistage.WorkTile = 1.5, 6000
	for i, problem := range problems() {
		op, err := ir.Parse(problem)
		if err != nil {
			t.Fatal(err)
		}
		if choices, _ := m.propose(op); i%12 == 1 {
			p := problemTimes{problem, map[string]float64{}}
			for _, c := range choices {
				p.Seconds[c.Config] = c.Seconds
			}
			times.Problems = append(times.Problems, p)
		}
	}
	igemm.Multistage = usual
	m, err := newModel(times)
	if err != nil {
		t.Fatal(err)
	}
	before := m.score()
	m.fit()
	if after := m.score(); before.rmsLog < 0.15 || after.rmsLog > 0.02 || math.Abs(igemm.Multistage.MMA-1.5) > 0.1 {
		t.Errorf("before: %v\nafter: %v\n%+v", before, after, igemm.Multistage)
	}
}

func TestMeasuresAndReports(t *testing.T) {
	restoreModel(t)
	device := cudatest.Simulate(ptx.Ampere)
	times, err := measureOn(device, timings{Limits: *device.Limits()}, []string{"matmul a=f16[16,32] b=f16[32,16]:t", "map program=x0 in=f32[4]"}, 2)
	if err != nil || len(times.Problems) != 1 || len(times.Problems[0].Seconds) != 2 {
		t.Fatalf("%+v, %v", times, err)
	}
	var out strings.Builder
	if err := report(&out, &times); err != nil || !strings.Contains(out.String(), "igemm.Multistage = MMA:") {
		t.Errorf("%v\n%s", err, out.String())
	}
}

func TestComparesTwoDevices(t *testing.T) {
	var out strings.Builder
	layer := "matmul a=f16[16,32] b=f16[32,16]:t"
	if err := compare(&out, "twice", []string{layer, layer}, cudatest.Simulate(ptx.Ampere), cudatest.Simulate(ptx.Hopper)); err != nil || strings.Count(out.String(), layer) != 1 || !strings.Contains(out.String(), "times as long") {
		t.Errorf("%v\n%s", err, out.String())
	}
}
