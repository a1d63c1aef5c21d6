package cublaslt

import (
	"strings"
	"testing"

	"github.com/tenslet/tenslet/internal/cabi/ctest"
	"github.com/tenslet/tenslet/internal/rocm/standin"
)

// TestClientsOnROCm runs the clients on the AMD back end, with stand-ins for its libraries.
func TestClientsOnROCm(t *testing.T) {
	flags, env := append(ctest.VendorFlags(t, "cublasLt.h"), "-DMAJOR=13"), standin.Build(t, 6).ClientEnv()
	for _, source := range []string{"testdata/matmul.c", "testdata/transform.c"} {
		output := ctest.Run(t, ctest.Client{Sources: []string{source}, Libraries: []string{"libcublasLt.so.13"}, Flags: flags, Env: env})
		if !strings.HasPrefix(output, "0 failures\n") || strings.Contains(output, "stand-in:") {
			t.Errorf("%s: %s", source, output)
		}
	}
}
