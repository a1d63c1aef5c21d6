package cudnn

import (
	"path/filepath"
	"testing"

	"github.com/tenslet/tenslet/internal/cabi/ctest"
	"github.com/tenslet/tenslet/internal/rocm/standin"
)

// TestDifferentialOnROCm holds the AMD back end, on stand-ins for its libraries, to the vendor's recorded results.
func TestDifferentialOnROCm(t *testing.T) {
	sources, _ := filepath.Glob("testdata/differential/*.c") // the pattern is well formed
	program := ctest.Compile(t, ctest.Client{Sources: sources, Libraries: []string{"libcudnn.so.9"}, Flags: ctest.VendorFlags(t, "cudnn.h")})
	env := append(standin.Build(t, 7).ClientEnv(), "EXPLAIN=1", "TENSLET_CACHE_DIR="+t.TempDir())
	for _, group := range groups(t) {
		t.Run(group, func(t *testing.T) {
			output, log, err := ctest.Exec(t, program, ctest.Client{Args: []string{group}, Env: env})
			if compareWithVendor(t, group, output); err != nil || t.Failed() {
				t.Errorf("the program ended with %v, and explained:\n%s", err, log)
			}
		})
	}
}
