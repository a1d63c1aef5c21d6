package rocm_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/tenslet/tenslet/internal/cabi/ctest"
	"github.com/tenslet/tenslet/internal/rocm/standin"
)

const clientOutput = `stream: the caller's
correlation: 0 21 32
blended gradient: 0 3 25 41
convolution: 0 12 23
product: 0 1 2 3 4
transposed and blended: 0 3 6 4 9
bias and ReLU: 0 0 16 0 18
`

func TestClientsUnderZLUDA(t *testing.T) {
	installations := map[int]standin.Installation{6: standin.Build(t, 6), 7: standin.Build(t, 7)}
	clients := map[int]string{}
	for release, root := range installations {
		clients[release] = ctest.Compile(t, ctest.Client{
			Sources: []string{"testdata/client.c"}, Libraries: []string{"libcudnn.so.9", "libcublasLt.so.13"},
			Flags: []string{"-DZLUDA", fmt.Sprintf("%s/lib/libamdhip64.so.%d", root, release), string(root) + "/zluda/libcuda.so.1"},
		})
	}
	expect := func(release int, env []string, wants ...string) {
		t.Helper()
		all := slices.Concat(installations[release].Env(true), []string{"TENSLET_DEVICE=", "TENSLET_LOG=error"}, env)
		stdout, stderr, err := ctest.Exec(t, clients[release], ctest.Client{Env: all})
		for _, want := range wants {
			if err != nil || !strings.Contains(stdout+stderr, want) || strings.Contains(stderr, "stand-in:") || strings.Contains(stdout, "wrong stream") {
				t.Errorf("release %d with %v: %v; wanted %q in\n%s%s", release, env, err, want, stdout, stderr)
				return
			}
		}
	}
	for release := range installations {
		for _, streams := range [][]string{nil, {"STANDIN_WRAPPED_STREAMS=1"}} {
			// One Find is with a workspace, and one without.
			expect(release, streams, clientOutput+"2 Finds, 101 convolutions, 3 products, 0 PTX launches, 1 lookups")
			// The stand-in cannot run PTX, so only the launches are seen.
			expect(release, append(streams, "STANDIN_NO_KERNELS=1", "STANDIN_FAIL=miopenFindConvolutionForwardAlgorithm:6", "ONLY_PLAIN=1"),
				"correlation: 0", "product: 0", "0 convolutions, 0 products, 101 PTX launches")
		}
	}
	for status := 1; status <= 10; status++ {
		want := map[int]int{4: 4004, 6: 3000, 8: 3000}[status]
		if want == 0 {
			want = 5000
		}
		expect(7, []string{fmt.Sprint("STANDIN_FAIL=miopenConvolutionForward:", status), "ONLY_PLAIN=1"},
			fmt.Sprintf("correlation: %d\n", want), fmt.Sprint("miopenConvolutionForward failed with status ", status))
	}
	for status, want := range map[int]int{7: 15, 2: 3, 8: 8, 5: 13} {
		expect(7, []string{fmt.Sprint("STANDIN_FAIL=hipblasLtMatmul:", status), "ONLY_PLAIN=1"}, fmt.Sprintf("product: %d\n", want))
	}
	expect(7, []string{"STANDIN_WRAPPED_STREAMS=1", "FOREIGN_STREAM=1"}, "cudnnSetStream: 2000\n", "product: 7\n", "ZLUDA cannot translate stream")
	expect(6, []string{"STANDIN_RELEASE=5", "TENSLET_DEVICE=rocm"}, "cudnnCreate: 1001", "cublasLtCreate: 1", "is HIP 5.2.1, and only that of ROCm 6 or 7")
}

func TestDLLsUnderWine(t *testing.T) {
	compiler, wine := ctest.Need(t, "x86_64-w64-mingw32-gcc"), ctest.Need(t, "wine")
	dist, prefix := ctest.Dist(t), t.TempDir()
	windows := filepath.Join(dist, "windows")
	client := filepath.Join(windows, "client.exe")
	run := func(words ...string) string {
		t.Helper()
		command := exec.CommandContext(t.Context(), words[0], words[1:]...)
		command.Env = append(os.Environ(), "WINEPREFIX="+prefix, "WINEDEBUG=-all", "WINEDLLOVERRIDES=mscoree,mshtml=", "TENSLET_DEVICE=")
		output, err := command.CombinedOutput()
		if err != nil {
			t.Fatalf("%v: %v\n%s", words, err, output)
		}
		return strings.ReplaceAll(string(output), "\r", "")
	}
	run("make", "-C", ctest.Root(t), "windows-libraries", "DIST="+dist, "CFLAGS=-Wall -Wextra -Werror")
	run(compiler, "-o", client, "testdata/client.c", filepath.Join(windows, "cudnn64_9.dll"), filepath.Join(windows, "cublasLt64_13.dll"))
	// Go loads that library from the system's folder alone.
	run(wine, "wineboot", "--init")
	defer run(ctest.Need(t, "wineserver"), "--wait")
	if random := filepath.Join(prefix, "drive_c/windows/system32/bcryptprimitives.dll"); !exists(random) {
		run(compiler, "-shared", "-o", random, "testdata/random.c", "-ladvapi32")
	}
	if got := run(wine, client); !strings.HasSuffix(got, clientOutput) {
		t.Errorf("the client printed\n%s", got)
	}
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
