// Package standin builds, for tests, the C libraries in testdata that stand in for ROCm and ZLUDA.
package standin

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/tenslet/tenslet/internal/cabi/ctest"
)

// Installation is a directory for ROCM_PATH. Its zluda directory holds a libcuda.so.1.
type Installation string

// Build compiles the stand-ins of a release, 6 or 7, into a directory of the test's.
func Build(t testing.TB, release int) Installation {
	t.Helper()
	if runtime.GOOS != "linux" {
		t.Skip("the stand-ins are built on Linux")
	}
	ctest.Need(t, "tcc") // their hipRTC runs it
	root, sources := t.TempDir(), filepath.Join(ctest.Root(t), "internal")
	hip := filepath.Join(root, fmt.Sprint("lib/libamdhip64.so.", release))
	for _, library := range [][2]string{
		{"hip.c", hip}, {"rtc.c", fmt.Sprintf("%s/lib/libhiprtc.so.%d", root, release)}, {"miopen.c", root + "/lib/libMIOpen.so.1"},
		{"blas.c", fmt.Sprintf("%s/lib/libhipblaslt.so.%d", root, release-6)}, {"zluda.c", root + "/zluda/libcuda.so.1"},
	} {
		source, output := filepath.Join(sources, "rocm/standin/testdata", library[0]), library[1]
		if _, err := os.Stat(source); err != nil { // which also tells `go test` that the result depends on it
			t.Fatal(err)
		}
		if err := os.MkdirAll(filepath.Dir(output), 0o700); err != nil {
			t.Fatal(err)
		}
		// -Bsymbolic keeps a stand-in's calls to itself from reaching tenslet's library of the same name.
		args := []string{"-O1", "-Wall", "-Werror", "-shared", "-fPIC", fmt.Sprint("-DRELEASE=", release), "-I" + filepath.Join(sources, "compat/miopen/c/include"),
			"-Wl,-Bsymbolic", "-o", output, source, "-lm", "-ldl", "-pthread"}
		if output != hip {
			args = append(args, hip)
		}
		if log, err := exec.Command(ctest.Need(t, "cc"), args...).CombinedOutput(); err != nil {
			t.Fatalf("compiling %s: %v\n%s", source, err, log)
		}
	}
	return Installation(root)
}

// Env returns the settings under which a process finds the installation, and perhaps ZLUDA.
func (i Installation) Env(zluda bool) []string {
	env := []string{"ROCM_PATH=" + string(i), "HIP_PATH="}
	if zluda {
		env = append(env, "LD_LIBRARY_PATH="+filepath.Join(string(i), "zluda"))
	}
	return env
}

// ClientEnv returns the settings under which a C client that gets its memory and
// streams from the CUDA driver has every result computed by the stand-ins.
func (i Installation) ClientEnv() []string {
	return append(i.Env(true), "STANDIN_UNNAMED=1", "TENSLET_DEVICE=rocm")
}

// childVariable marks a test that runs in a process of its own.
const childVariable = "TENSLET_TEST_CHILD"

// InChild runs the test again in a new process with more settings, since a
// process loads ROCm only once. It reports whether this is that process.
func InChild(t *testing.T, env func() []string) bool {
	t.Helper()
	if os.Getenv(childVariable) != "" {
		return true
	}
	pattern := "^" + t.Name() + "$"
	if _, subtests, ok := strings.Cut(flag.Lookup("test.run").Value.String(), "/"); ok {
		pattern += "/" + subtests
	}
	command := exec.CommandContext(t.Context(), os.Args[0], "-test.run="+pattern)
	command.Env = append(append(os.Environ(), childVariable+"=1", "TENSLET_CACHE_DIR="+t.TempDir()), env()...)
	if output, err := command.CombinedOutput(); err != nil {
		t.Errorf("%v\n%s", err, output)
	}
	return false
}
