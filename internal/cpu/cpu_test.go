package cpu_test

import (
	"strings"
	"testing"

	"github.com/tenslet/tenslet/internal/cpu"
	"github.com/tenslet/tenslet/internal/cpu/isa"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/optest"
	"github.com/tenslet/tenslet/internal/optest/suite"
)

// table runs on the active instruction set. Each family's package tests the others.
func table() suite.Suite {
	s := suite.Suite{Device: cpu.New(3), MaxSize: optest.Large}
	if testing.Short() {
		s.MaxSize = optest.Small
	}
	return s
}

func TestCases(t *testing.T)     { table().Cases(t) }
func TestGradients(t *testing.T) { table().Gradients(t) }
func TestRandom(t *testing.T)    { table().Random(t) }

func TestFingerprintTellsSetsAndThreadsApart(t *testing.T) {
	seen := map[string]bool{}
	for set := range isa.Each() {
		for threads := 1; threads <= 2; threads++ {
			info := cpu.New(threads).Info()
			if seen[info.Fingerprint] || !strings.Contains(info.Name, set.String()) || !strings.Contains(info.Name, isa.Processor().Model) {
				t.Errorf("%v on %d threads is described as %+v", set, threads, info)
			}
			seen[info.Fingerprint] = true
		}
	}
}

func TestPeakIsMeasured(t *testing.T) {
	if peak := cpu.New(1).MeasurePeak(ir.BF16); !(peak > 0 && peak < 1e14) {
		t.Errorf("one thread does %g operations a second", peak)
	}
}
