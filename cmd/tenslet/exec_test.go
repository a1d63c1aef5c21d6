package main

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tenslet/tenslet/internal/cabi/ctest"
	"github.com/tenslet/tenslet/internal/cabi/report"
	"github.com/tenslet/tenslet/internal/ir"
)

// The client is linked, with an RPATH as PyTorch is, to a library that has the vendor's name and fails every call.
const (
	execVendor = "int cudnnCreate() { return 77; }\nint cudnnCreateTensorDescriptor() { return 77; }\nint cudnnSetTensor4dDescriptor() { return 77; }\n" +
		"int cudnnSetTensor() { return 77; }\nint cudnnCreateAttnDescriptor() { return 77; }\n"
	execClient = `
int cudnnCreate(void *), cudnnCreateTensorDescriptor(void *), cudnnSetTensor4dDescriptor(void *, int, int, int, int, int, int);
int cudnnSetTensor(void *, void *, float *, float *), cudnnCreateAttnDescriptor(void *);
int main(void) {
	void *handle, *d;
	float y = 0, value = 5;
	int status = cudnnCreate(&handle);
	if (status) return status;
	cudnnCreateTensorDescriptor(&d), cudnnSetTensor4dDescriptor(d, 0, 0, 1, 1, 1, 1), cudnnSetTensor(handle, d, &y, &value);
	cudnnCreateAttnDescriptor(&d);
	return y;
}`
)

func buildExecClient(t *testing.T) string {
	directory := t.TempDir()
	for _, step := range [][]string{
		{execVendor, "-shared", "-fPIC", "-Wl,-soname,libcudnn.so.9", "-o", "libcudnn.so.9"},
		{execClient, "-x", "none", "libcudnn.so.9", "-Wl,--disable-new-dtags,-rpath," + directory, "-o", "client"},
	} {
		cc := exec.Command(ctest.Need(t, "cc"), append([]string{"-x", "c", "-"}, step[1:]...)...)
		cc.Dir, cc.Stdin = directory, strings.NewReader(step[0])
		if output, err := cc.CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, output)
		}
	}
	return filepath.Join(directory, "client")
}

func TestExec(t *testing.T) {
	libraries, client, saved := filepath.Join(ctest.Dist(t), "lib"), buildExecClient(t), filepath.Join(t.TempDir(), "report.json")
	t.Setenv("TENSLET_CACHE_DIR", t.TempDir())
	for _, c := range []struct {
		args   []string
		status int
		log    []string
	}{
		{[]string{"--", client}, 5, nil},
		{[]string{"--report", "--report-json", saved, "sh", "-c", client + "; " + client}, 5, []string{"processes 2", "2 map", "2 cudnnSetTensor\n", "cudnnCreateAttnDescriptor refused 2"}},
		{[]string{"--report", "true"}, 0, []string{"served nothing"}},
		{[]string{"sh", "-c", "kill -TERM $$"}, 143, nil},
		{[]string{"sh", "-c", "trap 'exit 9' TERM; kill -TERM $PPID; while :; do sleep 0.01; done"}, 9, nil},
		{[]string{"--report", "no-such-program"}, 1, []string{"no-such-program"}},
		{[]string{"--libraries", t.TempDir(), "true"}, 1, []string{"make dist"}},
		{[]string{"--libraries", "a b", "true"}, 1, []string{"space"}},
	} {
		var out, log bytes.Buffer
		status := run(append([]string{"--device", "cpu", "exec", "--libraries", libraries}, c.args...), nil, &out, &log)
		if status != c.status || out.Len() > 0 {
			t.Errorf("%v: status %d, not %d; output %q\n%s", c.args, status, c.status, &out, &log)
		}
		for _, want := range c.log {
			if !strings.Contains(log.String(), want) {
				t.Errorf("%v does not say %q:\n%s", c.args, want, &log)
			}
		}
	}
	var r report.Report
	if text, err := os.ReadFile(saved); err != nil || json.Unmarshal(text, &r) != nil || r.Served["map"] != 2 {
		t.Errorf("the saved report is %+v (%v)", r, err)
	}
}

func TestReportIsInputToVerify(t *testing.T) {
	op, err := ir.Parse("conv x=f32[1,2,5,5] w=f32[3,2,3,3]")
	if err != nil {
		t.Fatal(err)
	}
	var text, out, log bytes.Buffer
	(&execution{app: &app{log: &text}}).printReport(&report.Report{
		Processes: 1, Calls: map[string]int{"cudnnCreate": 1},
		Refusals: map[string]report.Refusal{ir.Format(op): {Reason: "two\nlines", Count: 1}, "cudnnIm2Col": {Reason: "why", Count: 1}},
	})
	if status := run([]string{"--device", "cpu", "verify", "-f", "-"}, &text, &out, &log); status != 0 || !strings.Contains(out.String(), "1 problems") {
		t.Errorf("status %d\n%s%s", status, &out, &log)
	}
}
