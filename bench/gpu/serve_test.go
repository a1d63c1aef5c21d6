package main

import (
	"regexp"
	"strings"
	"testing"

	"github.com/tenslet/tenslet/internal/cuda/cudatest"
	"github.com/tenslet/tenslet/internal/ptx"
)

func TestServe(t *testing.T) {
	const requests = `[{"problem": "y"}] [{"problem": "scaled-matmul a=e4m3[9,32] b=e4m3[2,32,8]:(256,1,32) ends=i32[2]", "data": {"ends": [3, 9]}}, {"problem": "x"}]
		[0, 0, 1] [1, 0, 1]`
	var out strings.Builder
	err := server{cudatest.Simulate(ptx.Hopper), extendedSolvers, 1, 0}.serve(strings.NewReader(requests), &out)
	want := regexp.MustCompile(`^\[\{"choices":null.*\n\[\{"choices":\[\{"name":"dense.scaled/\S+,promoted".*"copies":2,"error":""\},\{"choices":null.*"error":".+"\}\]\n[0-9.e-]+\n$`)
	if err == nil || !strings.Contains(err.Error(), "names no choice") || !want.MatchString(out.String()) {
		t.Errorf("%v:\n%s", err, &out)
	}
}
