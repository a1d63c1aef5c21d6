package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/tenslet/tenslet/internal/cabi/ctest"
	"github.com/tenslet/tenslet/internal/cabi/report"
	"github.com/tenslet/tenslet/internal/compat/compare"
	"github.com/tenslet/tenslet/internal/compat/shim"
	"github.com/tenslet/tenslet/internal/cuda/standin"
	"github.com/tenslet/tenslet/internal/devices"
)

func TestExecWithANewerVendor(t *testing.T) {
	isolate(t)
	flags, directory := ctest.VendorFlags(t, "cudnn.h"), t.TempDir()
	vendor := compileVendor(t, directory, "libcudnn.so.9", append(flags, execData+"newer_vendor.c")...)
	client := compile(t, directory, append(flags, "-fPIC", execData+"newer_client.c", vendor)...)
	for scenario, log := range map[string]string{
		"version": "", "served": "served 2, handed over 0", "threads": "", "error": "returned status 2005",
		"function":   "cudnnFutureSum handed over 1: not supported: cudnnFutureSum is not in the releases",
		"descriptor": "cudnnBackendExecute handed over 2: bad parameter: 900 is not a kind of descriptor",
		"attribute":  "has no attribute cudnnBackendAttributeName_t(9002)",
		"late":       "handed over 1: ",
		"dropout":    "the vendor's library is newer than tenslet",
		"mask":       "the vendor's library is newer than tenslet",
	} {
		t.Run(scenario, func(t *testing.T) { underExec(t, "--report", client, scenario).want(t, 0, "", log) })
	}
	underExec(t, "--report", "env", "VENDORS_VERSION=92905", client, "pairs").want(t, 0, "", "it shares state with calls that tenslet has served")
	underExec(t, "--report", "env", "VENDORS_VERSION=92905", client, "mask").want(t, 0, "", "outside a fused attention")
	t.Run("capture", func(t *testing.T) {
		isolate(t)
		capture := append(onStandIn(t, 90), client, "capture")
		underExec(t, capture...).want(t, 0, "the vendor ran 1")
		underExec(t, append([]string{"--compare"}, capture...)...).want(t, 0, "the vendor ran 1", "it ran only in a graph capture")
	})
	strictly := func(scenario string) {
		underExec(t, "--no-fallback", "sh", "-c", "LD_PRELOAD="+vendor+":$LD_PRELOAD "+client+" "+scenario).want(t, 0, "")
	}
	strictly("refused")
	if gpu, _ := devices.Choose("cuda"); gpu.Name == "" {
		underExec(t, "env", "-u", "TENSLET_DEVICE", client, "won").want(t, 0, "", "served nothing: everything went to the vendor's library", "no GPU")
	}

	// The vendor's first engine is looser than the program's, and would disagree.
	underExec(t, "--compare", client, "known").want(t, 0, "", "problems 1: 1 agree")
	favour(t, false)
	underExec(t, client, "served").want(t, 0, "")
	favour(t, true)
	underExec(t, "--report", client, "won").want(t, 0, "", "handed over 2: the vendor's library was faster")
	strictly("served")
}

// onStandIn starts a command whose GPU is the stand-in for NVIDIA's driver.
func onStandIn(t *testing.T, capability int) []string {
	return []string{"env", "TENSLET_DEVICE=cuda", "LD_LIBRARY_PATH=" + standin.Build(t), fmt.Sprint("STANDIN_CAPABILITY=", capability)}
}

func TestExecLeavesDenseWorkOnCapability10(t *testing.T) {
	isolate(t)
	vendor, host := copyOfOurs(t), compile(t, "", append(glob(t, "../../internal/cabi/testdata/host/*.c"), "-std=gnu11")...)
	for library, function := range map[string]string{"cudnn": "conv", "cublaslt": "matmul"} {
		for _, c := range []struct {
			capability int
			flags      []string
			handed     bool
		}{{90, nil, false}, {100, nil, true}, {103, nil, true}, {110, nil, true}, {120, nil, false}, {100, []string{"--no-fallback"}, false}} {
			o := underExec(t, slices.Concat(c.flags, []string{"--report"}, onStandIn(t, c.capability), []string{host, vendor, library, "each_layer"})...)
			o.want(t, 0, "")
			explained := strings.Contains(o.log, fmt.Sprintf("compute capability %.1f", float64(c.capability)/10))
			if (o.Served[function] == 0) != c.handed || (total(o.HandedOver) > 0) != c.handed || explained != c.handed || library == "cudnn" && o.Served["norm"] == 0 {
				t.Errorf("%s, %+v:\n%s", library, c, o.log)
			}
		}
	}
}

func TestExecReportsAnOlderVendorsVersion(t *testing.T) {
	directory := t.TempDir()
	vendor := compileVendor(t, directory, "libcudnn.so.9", source(t, "long cudnnGetVersion(void) { return 91900; }"))
	client := compile(t, directory, source(t, `long cudnnGetVersion(void); int main(void) { printf("%ld", cudnnGetVersion()); }`), "-include", "stdio.h", vendor)
	underExec(t, client).want(t, 0, "91900")
	underExec(t, "--no-fallback", client).want(t, 0, "92900")
	t.Setenv("TENSLET_CUDNN_VERSION", "9.30.0")
	underExec(t, client).want(t, 0, "93000")
}

// favour rewrites the stored comparisons, so that one library has won them all.
func favour(t *testing.T, vendor bool) {
	keyOf := func(value []byte) []byte {
		var e compare.Entry
		mustSucceed(t, json.Unmarshal(value, &e))
		return e.Bytes()
	}
	for _, value := range compare.Store.Values(keyOf) {
		var e compare.Entry
		mustSucceed(t, json.Unmarshal(value, &e))
		if e.Seconds, e.VendorSeconds = 1, 2; vendor {
			e.VendorSeconds = 0.5
		}
		value, err := json.Marshal(e)
		mustSucceed(t, err)
		mustSucceed(t, compare.Store.Put(e.Bytes(), value))
	}
}

func glob(t *testing.T, pattern string) []string {
	paths, err := filepath.Glob(pattern)
	mustSucceed(t, err)
	return paths
}

// TestExecChangesNoResult runs the fronts' own C clients, which make nearly every call. The vendor is a copy of tenslet, so no bit may change.
func TestExecChangesNoResult(t *testing.T) {
	isolate(t)
	flags, vendor := append(ctest.VendorFlags(t, "cudnn.h"), "-I"+filepath.Join(ctest.Dist(t), "include")), copyOfOurs(t)
	build := func(sources string, libraries ...string) string {
		for i, library := range libraries {
			libraries[i] = filepath.Join(vendor, library)
		}
		return compile(t, vendor+":"+vendor+"/hip", slices.Concat(flags, glob(t, fronts+sources), libraries)...)
	}
	for name, c := range map[string]struct {
		command []string
		off     []string
	}{
		"cudnn": {strings.Fields(build("cudnn/testdata/differential/*.c", "libcudnn.so.9") + " descriptor attribute refusal tensor conv window norm rnn ctc " +
			"graph resample activation statistics ragged vector inplace padding boolean concat narrow complex override peer"), shim.Families},
		"cudnn with no handle": {[]string{build("cudnn/testdata/causal.c", "libcudnn.so.9")}, []string{"all"}},
		"matmul":               {[]string{build("cublaslt/testdata/random_matmul.c", "libcublasLt.so.13"), "tenslet", "0", "100"}, []string{"all", "dense"}},
		"scaled matmul":        {[]string{build("cublaslt/testdata/random_scaled.c", "libcublasLt.so.13"), "tenslet", "0", "60"}, []string{"matmul"}},
		"transform":            {[]string{build("cublaslt/testdata/random_transform.c", "libcublasLt.so.13"), "tenslet", "0", "100"}, []string{"all"}},
		// Its other groups test tenslet's own allocations and timers.
		"miopen": {strings.Fields(build("miopen/testdata/suite/*.c", "libMIOpen.so.1", "hip/libamdhip64.so.7") +
			" conv find fusion graph in_place batchnorm layernorm rnn tensor activation softmax reduce dropout adam pooling lrn"), []string{"all"}},
	} {
		t.Run(name, func(t *testing.T) {
			isolate(t)
			plain, err := exec.Command(c.command[0], c.command[1:]...).Output()
			if err != nil {
				t.Fatalf("without exec: %v\n%s", err, plain)
			}
			same := func(flags ...string) outcome {
				o := underExec(t, slices.Concat(flags, []string{"--report", "--"}, c.command)...)
				o.want(t, 0, string(plain))
				return o
			}
			all := same()
			if name == "scaled matmul" { // whose groups are otherwise the vendor's
				same("--no-fallback")
			}
			for _, family := range c.off {
				o := same("--off", family)
				for op := range o.Served {
					if family == "all" || family != "map" && strings.Contains(op, family) {
						t.Errorf("%s was served with %s off", op, family)
					}
				}
				if total(o.HandedOver) <= total(all.HandedOver) {
					t.Errorf("nothing was handed over with %s off", family)
				}
			}
			compared := same("--compare")
			if s := summarise(sortedComparisons(&compared.Report)); s.Disagreed > 0 || s.Agreed <= s.Incomparable {
				t.Errorf("%+v\n%s", s, compared.log)
			}
			favour(t, true)
			if o := same(); total(o.HandedOver) <= total(all.HandedOver) {
				t.Error("the vendor got none of the problems that it had won")
			}
		})
	}
}

func TestExecLeavesANewerVendorTheTrainingOfRNNs(t *testing.T) {
	isolate(t)
	t.Setenv("TENSLET_CUDNN_VERSION", "9.99.0") // which the copy reports
	vendor := copyOfOurs(t)
	client := compile(t, vendor, slices.Concat(ctest.VendorFlags(t, "cudnn.h"), glob(t, fronts+"cudnn/testdata/differential/*.c"), []string{filepath.Join(vendor, "libcudnn.so.9")})...)
	plain, err := exec.Command(client, "rnn").Output()
	mustSucceed(t, err)
	o := underExec(t, "--report", client, "rnn")
	o.want(t, 0, string(plain), "newer than tenslet")
	if o.Served["rnn"] == 0 || o.Served["rnn-backward-data"]+o.Served["rnn-backward-weights"] > 0 {
		t.Errorf("inference alone must be served: %v", o.Served)
	}
}

// withFault builds the libraries with one line of a front changed.
func withFault(t *testing.T, file, right, wrong string) string {
	directory, original := filepath.Join(t.TempDir(), "lib"), filepath.Join(ctest.Root(t), file)
	text, err := os.ReadFile(original)
	mustSucceed(t, err)
	if !bytes.Contains(text, []byte(right)) {
		t.Fatalf("%s no longer has %q", file, right)
	}
	overlay := source(t, fmt.Sprintf(`{"Replace": {%q: %q}}`, original, source(t, strings.Replace(string(text), right, wrong, 1))))
	runCommand(t, "cp", "-a", libraries(t), directory)
	runCommand(t, "make", "-C", ctest.Root(t), "core", "DIST="+filepath.Dir(directory), "GOFLAGS="+os.Getenv("GOFLAGS")+" -overlay="+overlay)
	return directory
}

func compileLinear(t testing.TB) string {
	vendor := copyOfOurs(t)
	return compile(t, vendor, append(ctest.VendorFlags(t, "cublasLt.h"), "-O1", execData+"linear.c", filepath.Join(vendor, "libcublasLt.so.13"))...)
}

func TestCompareFindsAFaultInAFront(t *testing.T) {
	isolate(t)
	client, page := compileLinear(t), filepath.Join(t.TempDir(), "page.html")
	underExec(t, "--compare", client).want(t, 0, runCommand(t, client), "problems 1: 1 agree, 0 disagree", "\n#        3 ", "time saved in all")

	faulty := withFault(t, "internal/compat/cublaslt/matmul.go", "real(beta), imag(beta)", "1.01 * real(beta), imag(beta)")
	undisturbed := underExec(t, "--libraries", faulty, client).out
	o := underExec(t, "--libraries", faulty, "--html", page, client)
	o.want(t, 0, undisturbed, "0 agree, 1 disagree", "cublasLtMatmul disagrees with libcublasLt.so.13")
	var out, log bytes.Buffer
	if status := run([]string{"--device", "cpu", "verify", "-f", "-"}, strings.NewReader(o.log), &out, &log); status != 0 || !strings.Contains(out.String(), "1 problems") {
		t.Errorf("verify: status %d\n%s%s%s", status, o.log, &out, &log)
	}
	if text, err := os.ReadFile(page); err != nil || !bytes.Contains(text, []byte("disagrees: rounding explains")) {
		t.Errorf("the page: %v\n%s", err, text)
	}
}

func TestComparisonPageKeepsTextAsText(t *testing.T) {
	path := filepath.Join(t.TempDir(), "page.html")
	const hostile = "<script>"
	mustSucceed(t, writeComparisonPage(path, []report.Comparison{
		{Problem: hostile, Device: hostile, Incomparable: hostile, Calls: 1}, {Problem: "conv", Calls: 2, Seconds: 1e-3, VendorSeconds: 4e-3},
	}))
	text, err := os.ReadFile(path)
	mustSucceed(t, err)
	for want, present := range map[string]bool{hostile: false, "ZgotmplZ": false, "width: 25.00%": true, "width: 100.00%": true, "6.00 ms of": true} {
		if bytes.Contains(text, []byte(want)) != present {
			t.Errorf("%q is in the page: %v\n%s", want, !present, text)
		}
	}
}

// BenchmarkHandOver reports the host's time for a tiny linear layer, and what each way of running it adds to each of its calls.
func BenchmarkHandOver(b *testing.B) {
	isolate(b)
	client := compileLinear(b)
	parse := func(text string) (microseconds, calls float64) {
		_, err := fmt.Sscan(text, &microseconds, &calls)
		mustSucceed(b, err)
		return microseconds, calls
	}
	for b.Loop() {
		direct, calls := parse(runCommand(b, client, "time"))
		b.ReportMetric(direct, "µs-direct")
		for name, flags := range map[string][]string{"served": nil, "handed-over": {"--off", "all"}} {
			var out, log bytes.Buffer
			run(slices.Concat([]string{"exec", "--libraries", libraries(b)}, flags, []string{client, "time"}), nil, &out, &log)
			took, _ := parse(out.String())
			b.ReportMetric(took, "µs-"+name)
			b.ReportMetric((took-direct)/calls, "µs-more/call-"+name)
		}
	}
}
