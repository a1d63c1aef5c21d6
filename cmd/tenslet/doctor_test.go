package main

import (
	"testing"

	"github.com/tenslet/tenslet/internal/rocm/standin"
)

func TestDoctor(t *testing.T) {
	t.Setenv("TENSLET_CACHE_DIR", "/dev/null/cache")
	wantMentions(t, invoke(t, 0, "", "doctor", "--device", "cpu"), "NVIDIA driver", "HIP", "no   cache", "ok   device         cpu")
	wantMentions(t, invoke(t, 1, "", "doctor", "--device", "abacus"), "no   device", "TENSLET_DEVICE")
}

func TestDoctorOnOldLibraries(t *testing.T) {
	if standin.InChild(t, func() []string { return append(standin.Build(t, 6).Env(), "STANDIN_OLD_LIBRARIES=1") }) {
		wantMentions(t, invoke(t, 0, "", "doctor", "--device", "rocm"),
			"ok   HIP            6.2.1 at", "is MIOpen 2.2.0, and only that of ROCm 6 or 7", "is hipBLASLt 0.2.0", "ok   device         rocm")
	}
}
