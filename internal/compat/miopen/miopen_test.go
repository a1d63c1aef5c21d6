package miopen

import (
	"debug/elf"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/tenslet/tenslet/internal/cabi/ctest"
	"github.com/tenslet/tenslet/internal/cabi/facts"
	"github.com/tenslet/tenslet/internal/cabi/report"
	"github.com/tenslet/tenslet/internal/cuda"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/miopendriver"
)

const soname = "libMIOpen.so.1"

var withHIP = []string{soname, "hip/libamdhip64.so.7"}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func execute(t *testing.T, program string, c ctest.Client) (stdout, stderr string) {
	t.Helper()
	stdout, stderr, err := ctest.Exec(t, program, c)
	if err != nil {
		t.Fatalf("%v with %v: %v\n%s%s", c.Args, c.Env, err, stdout, stderr)
	}
	return stdout, stderr
}

func TestCPrograms(t *testing.T) {
	suite := ctest.Compile(t, ctest.Client{Sources: must(filepath.Glob("testdata/suite/*.c")), Libraries: withHIP})
	for _, device := range []string{"cpu", "cuda"} {
		t.Run(device, func(t *testing.T) {
			if _, err := cuda.Count(); err != nil && device == "cuda" {
				t.Skip(err)
			}
			reports := t.TempDir()
			execute(t, suite, ctest.Client{Env: []string{"TENSLET_DEVICE=" + device, report.Variable + "=" + reports}})
			calls := must(report.Read(reports)).Calls
			for _, f := range slices.Concat(must(facts.Load("abi.txt")).Functions, must(facts.Load("../hip/abi.txt")).Functions) {
				if calls[f.Name] == 0 {
					t.Errorf("no call of %s succeeded", f.Name)
				}
			}
		})
	}
	t.Run("the command log is the driver's input", func(t *testing.T) {
		_, log := execute(t, suite, ctest.Client{
			Args: []string{"conv_find", "conv_immediate", "conv_transposed", "conv_other", "pooling", "batchnorm"}, Env: []string{"MIOPEN_ENABLE_LOGGING_CMD=1"},
		})
		var problems []string
		for _, line := range miopendriver.Read(log) {
			if line.Err != nil {
				t.Errorf("%s: %v", line.Text, line.Err)
			}
			for _, op := range line.Ops {
				problems = append(problems, ir.Format(op))
			}
		}
		for _, want := range []string{
			"conv pass=weights x=f16[2,16,7,9]:nhwc w=f16[8,16,3,2]:nhwc y=f16[2,8,4,7]:nhwc stride=2,1 dilation=1,2 pad=1,0",
			"conv pass=data x=f32[2,6,6,10] w=f32[4,3,3,2] y=f32[2,4,3,4] stride=2,3 dilation=1,2 pad=1,2 padafter=0,0 groups=2",
			"conv x=f64[1,2,3,5,4] w=f64[3,2,2,3,2] y=f64[1,3,4,2,4] stride=1,2,1 dilation=1,1,2 pad=1,0,1",
			"pool-backward indices=u32[2,2,3,3] dy=f32[2,2,3,3] dx=f32[2,2,5,4] size=3,2 stride=2,1 pad=1,0 imageindices=true",
			"norm x=f16[4,3,2,5]:nhwc scale=f32[1,3,1,1]", "norm-backward x=f32[4,3,2,5] dy=f32[4,3,2,5] scale=f32[1,3,2,5] dx",
		} {
			if !slices.ContainsFunc(problems, func(p string) bool { return strings.HasPrefix(p, want) }) {
				t.Errorf("no %q among\n%s", want, strings.Join(problems, "\n"))
			}
		}
	})
}

func TestHeaderHasTheFacts(t *testing.T) {
	table := must(facts.Load("abi.txt"))
	if len(table.Functions) != 252 || len(table.Enums) != 53 || len(table.Structs) != 3 || len(table.Handles) != 21 {
		t.Errorf("%d functions, %d enums, %d structs and %d handles", len(table.Functions), len(table.Enums), len(table.Structs), len(table.Handles))
	}
	source := []string{"#include <miopen/miopen.h>", "#include <hip/hip_runtime_api.h>", "#include <assert.h>", "int main(void) { return 0; }"}
	assert := func(format string, args ...any) {
		source = append(source, fmt.Sprintf("static_assert(%s, \"\");", fmt.Sprintf(format, args...)))
	}
	for _, enum := range table.Enums {
		assert("sizeof(%s) == 4", enum.Name)
		for _, m := range enum.Members {
			assert("(long long)%s == %d", m.Name, m.Value)
		}
	}
	for _, record := range table.Structs {
		assert("sizeof(%[1]s) == %[2]d && __alignof__(%[1]s) == 8", record.Name, record.Value)
		for _, f := range record.Members {
			assert("offsetof(%s, %s) == %d", record.Name, f.Name, f.Value)
		}
	}
	for _, name := range []string{"facts.c", "facts.cpp"} {
		path := filepath.Join(t.TempDir(), name)
		if err := os.WriteFile(path, []byte(strings.Join(source, "\n")), 0o600); err != nil {
			t.Fatal(err)
		}
		ctest.Compile(t, ctest.Client{Sources: []string{path}, Flags: []string{"-Wextra"}})
	}
}

func TestExportsAreExactlyTheTable(t *testing.T) {
	file := must(elf.Open(filepath.Join(ctest.Dist(t), "lib", soname)))
	defer file.Close() //nolint:errcheck // it is only read
	var got, want []string
	for _, s := range must(file.DynamicSymbols()) {
		if s.Section != elf.SHN_UNDEF && elf.ST_TYPE(s.Info) == elf.STT_FUNC {
			got = append(got, s.Name+"@"+s.Version)
		}
	}
	for _, f := range must(facts.Load("abi.txt")).Functions {
		want = append(want, f.Name+"@MIOPEN_HIP_1")
	}
	slices.Sort(got)
	if slices.Sort(want); !slices.Equal(got, want) || must(file.DynString(elf.DT_SONAME))[0] != soname {
		t.Errorf("the library exports %v", got)
	}
}

func TestHostProcess(t *testing.T) {
	program := ctest.Compile(t, ctest.Client{Sources: []string{"testdata/process.c"}})
	library := must(filepath.Rel(must(os.Getwd()), filepath.Join(ctest.Dist(t), "lib", soname)))
	alone := filepath.Join(t.TempDir(), soname)
	if err := os.WriteFile(alone, must(os.ReadFile(library)), 0o600); err != nil {
		t.Fatal(err)
	}
	const served, refused = "parent 0 named\n", "parent 1 named\n"
	for _, c := range []struct{ library, scenario, device, want, reason string }{
		{library, "fork-first", "cpu", "child 0 named\n" + served + served, ""},
		{library, "fork-later", "cpu", served + "child 1 named\n" + served, "forked after its first call"},
		{library, "plain", "abacus", refused + refused, `no device "abacus"`},
		{alone, "plain", "cpu", refused + refused, "cannot load tenslet's core"},
	} {
		stdout, stderr := execute(t, program, ctest.Client{Args: []string{c.library, c.scenario}, Env: []string{"TENSLET_LOG=error", "TENSLET_DEVICE=" + c.device}})
		if stdout != c.want || !strings.Contains(stderr, c.reason) {
			t.Errorf("%+v gave %q and logged %q", c, stdout, stderr)
		}
	}
}

func TestOlderNumbers(t *testing.T) {
	program := ctest.Compile(t, ctest.Client{Sources: []string{"testdata/oldnumbers.cpp"}, Libraries: []string{soname}})
	for release, want := range map[string]string{"6.2": "0 0 0.5\n", "": "3 3 0\n"} {
		if got, _ := execute(t, program, ctest.Client{Env: []string{"TENSLET_MIOPEN_ABI=" + release}}); got != want {
			t.Errorf("with release %q the client printed %q, not %q", release, got, want)
		}
	}
}

const exampleOutput = `2-D: 51 62 84 95
bf16: 2
f64: 21 32
transposed, stride 2: 1 10 2 20 3 30
and padding 1: 10 2 20 3
and output padding 1: 1 10 2 20 3 30 0
transposed, dilation 2: 1 2 13 20 30
integers: miopenStatusBadParm
a batch of 2^32+1: miopenStatusBadParm
the wrong output size: miopenStatusBadParm
`

// TestExampleAndTuning runs the example, whose seven problems each need a search, under each setting in turn.
func TestExampleAndTuning(t *testing.T) {
	program := ctest.Compile(t, ctest.Client{Sources: []string{"../../../examples/miopen/conv.c"}, Libraries: withHIP})
	const problems, repeats = 7, 1000
	cache := t.TempDir()
	searches := func(want int, env ...string) {
		t.Helper()
		c := ctest.Client{Args: []string{fmt.Sprint(repeats)}, Env: append([]string{"TENSLET_LOG=info", "TENSLET_CACHE_DIR=" + cache}, env...)}
		stdout, log := execute(t, program, c)
		first, _, _ := strings.Cut(exampleOutput, "\n")
		if stdout != strings.Repeat(first+"\n", repeats-1)+exampleOutput {
			t.Errorf("with %v the example ended with\n%s", env, stdout[max(len(stdout)-len(exampleOutput), 0):])
		}
		if got := strings.Count(log, "search: "); got != want {
			t.Errorf("with %v there were %d searches, not %d:\n%s", env, got, want, log)
		}
	}
	searches(0, "MIOPEN_FIND_MODE=FAST")
	searches(problems, "MIOPEN_FIND_MODE=2", "MIOPEN_FIND_ENFORCE=SEARCH")
	searches(0)
	searches(0, "MIOPEN_FIND_MODE=nonsense", "MIOPEN_FIND_ENFORCE=DB_UPDATE")
	searches(problems, "MIOPEN_FIND_ENFORCE=search_db_update")
	searches(problems, "MIOPEN_FIND_MODE=TRUST_VERIFY")
	searches(0, "MIOPEN_FIND_ENFORCE=DB_CLEAN")
	searches(problems, "MIOPEN_FIND_MODE=NORMAL")

	entries := must(filepath.Glob(filepath.Join(cache, "tune-*", "*")))
	for _, entry := range entries {
		if err := os.WriteFile(entry, []byte("damaged"), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	searches(problems)
	searches(problems, "TENSLET_CACHE_DIR="+filepath.Join(entries[0], "cannot", "be", "made"))
}
