package ctest

import (
	"os"
	"path/filepath"
	"testing"
)

// IncludeVariable names a list of directories, separated as in PATH, that hold NVIDIA's headers.
const IncludeVariable = "TENSLET_TEST_CUDA_INCLUDE"

// VendorFlags returns the compiler's flags for finding NVIDIA's headers. If the
// named one is not there it skips the test, or fails it under CI.
func VendorFlags(t testing.TB, header string) []string {
	t.Helper()
	var flags []string
	found := false
	for _, directory := range append(filepath.SplitList(os.Getenv(IncludeVariable)), "/usr/local/cuda/include") {
		_, err := os.Stat(filepath.Join(directory, header))
		flags, found = append(flags, "-isystem", directory), found || err == nil
	}
	if !found && os.Getenv("CI") == "true" {
		t.Fatalf("%s is not in %s", header, IncludeVariable)
	} else if !found {
		t.Skipf("%s is not in %s", header, IncludeVariable)
	}
	return flags
}
