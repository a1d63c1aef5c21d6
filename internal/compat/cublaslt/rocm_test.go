package cublaslt

import (
	"strings"
	"testing"

	"github.com/tenslet/tenslet/internal/cabi/ctest"
	"github.com/tenslet/tenslet/internal/rocm/standin"
)

// TestClientsOnROCm runs the clients on the AMD back end, under stand-ins for ZLUDA and for AMD's libraries.
// Of the faults of other translation layers, matmul.c has L3 and L6 to L10 and L12; interface.c has L1, L2, L4 to L6,
// L8, L10 to L16, L18, L20 and L22; and package rocm has L17, L19 and L21.
func TestClientsOnROCm(t *testing.T) {
	flags, cache := append(ctest.VendorFlags(t, "cublasLt.h"), "-DMAJOR=13"), "TENSLET_CACHE_DIR="+t.TempDir()
	for name, call := range map[string]string{"matmul": "hipblasLtMatmul", "interface": "hipblasLtMatmul", "transform": "hipModuleLaunchKernel"} {
		t.Run(name, func(t *testing.T) {
			program := ctest.Compile(t, ctest.Client{Sources: []string{"testdata/" + name + ".c"}, Libraries: []string{"libcublasLt.so.13"}, Flags: flags})
			standin.EachZLUDA(t, func(t *testing.T, env []string) {
				output, log, err := ctest.Exec(t, program, ctest.Client{Env: append(env, "STANDIN_TALLY=1", cache)})
				if err != nil || !strings.HasPrefix(output, "0 failures\n") || strings.Contains(log, "stand-in:") || !strings.Contains(log, "called "+call+" ") {
					t.Errorf("%v\n%s%s", err, output, log)
				}
			})
		})
	}
}
