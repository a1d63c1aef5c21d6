package main

import (
	"encoding/json"
	"os"
	"os/exec"
	"testing"
)

func verified(t *testing.T, args ...string) (report verifyReport) {
	t.Helper()
	if err := json.Unmarshal([]byte(invoke(t, 0, "", append([]string{"verify", "--json"}, args...)...)), &report); err != nil {
		t.Fatal(err)
	}
	return report
}

func TestPartsOfARunAddUpToIt(t *testing.T) {
	whole, sum := verified(t, "--random=20", "--seed=3"), verifyReport{}
	for _, part := range []string{"1/3", "2/3", "3/3"} {
		r := verified(t, "--random=20", "--seed=3", "-j2", "--part", part)
		sum.Problems, sum.Kernels, sum.Digest = sum.Problems+r.Problems, sum.Kernels+r.Kernels, sum.Digest+r.Digest
	}
	if whole.Problems != 20 || sum.Problems != 20 || sum.Kernels != whole.Kernels || sum.Digest != whole.Digest {
		t.Errorf("the parts give %+v, and the whole %+v", sum, whole)
	}
	if other := verified(t, "--random=20", "--seed=4", "--choices=1"); other.Digest == whole.Digest || other.Kernels != 20 {
		t.Errorf("another seed, with one choice for each problem, gives %+v", other)
	}
	for _, part := range []string{"0/2", "3/2", "1", "1/2x", "-1/-1"} {
		wantMentions(t, invoke(t, 1, "", "verify", "--part="+part), "not I/N")
	}
	wantMentions(t, invoke(t, 1, "", "verify", "--kind=odd"), "not one of table, empty")
	wantMentions(t, invoke(t, 0, "", "verify", "--kind=empty", "--family=matmul", "-v"), "a=f32[0,16]", " 0 failures")
}

// The child processes print the digest of the planner's choices for both gradients of a convolution.
func TestSameBitsInEveryProcess(t *testing.T) {
	const child, sizes = "TENSLET_TEST_CHILD", " x=f32[32,16,32,32] w=f32[16,16,3,3] pad=1"
	if os.Getenv(child) != "" {
		os.Exit(run([]string{"verify", "--json", "--choices=1", "conv pass=data" + sizes, "conv pass=weights" + sizes}, nil, os.Stdout, os.Stderr))
	}
	digests, cache := map[uint64]bool{}, t.TempDir()
	for _, threads := range []string{"1", "2", "5"} {
		command := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
		command.Env = append(os.Environ(), child+"=1", "TENSLET_THREADS="+threads, "TENSLET_CACHE_DIR="+cache)
		var report verifyReport
		out, err := command.Output()
		if err != nil || json.Unmarshal(out, &report) != nil {
			t.Fatalf("%v: %s", err, out)
		}
		digests[report.Digest] = true
	}
	if len(digests) != 1 || digests[0] {
		t.Errorf("the digests are %v", digests)
	}
}
