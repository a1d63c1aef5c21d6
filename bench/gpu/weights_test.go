package main

import (
	"strings"
	"testing"

	"github.com/tenslet/tenslet/internal/cuda/cudatest"
	"github.com/tenslet/tenslet/internal/ptx"
)

// The interpreter stands in for the GPU, and tenslet's own f16 kernel for the vendor's.
func TestWeightsComparison(t *testing.T) {
	device, rows := cudatest.Simulate(ptx.Hopper), weightRows(128, 256, 17)
	limits := *device.Limits()
	limits.L2Bytes = 0
	var out strings.Builder
	w := weightsComparison{device, &limits, "dense.mma", 1, options{only: "/1x128x|/17x128x", choices: 1}}
	if err := w.run(rows, &out); err != nil || strings.Count(out.String(), " mixed.") != 9 {
		t.Errorf("%v:\n%s", err, &out)
	}
}
