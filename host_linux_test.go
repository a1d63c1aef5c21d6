//go:build !race

// The race detector maps more than twice the heap again, which spoils this accounting.

package tenslet_test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"syscall"
	"testing"

	"github.com/tenslet/tenslet"
)

// In a process of its own, with 512 MB more of address space, tensors are made until one is refused, and then again.
func TestRunningOutOfHostMemoryIsAnError(t *testing.T) {
	const variable = "TENSLET_TEST_CHILD"
	if os.Getenv(variable) == "" {
		child := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), variable+"=1", "GOMAXPROCS=2", "MALLOC_ARENA_MAX=1")
		if output, err := child.CombinedOutput(); err != nil {
			t.Fatalf("%v\n%.2000s", err, output)
		}
		return
	}
	var pages uint64
	must(fmt.Sscan(string(must(os.ReadFile("/proc/self/statm"))), &pages))
	limit := pages*uint64(os.Getpagesize()) + 512<<20
	if err := syscall.Setrlimit(syscall.RLIMIT_AS, &syscall.Rlimit{Cur: limit, Max: limit}); err != nil {
		t.Fatal(err)
	}
	for _, bytes := range []int{40 << 20, 3 << 20, 100 << 10} {
		var held []tenslet.Tensor
		var err error
		for err == nil {
			var x tenslet.Tensor
			x, err = tenslet.CPU().NewTensor(tenslet.NewDesc(tenslet.U8, bytes))
			held = append(held, x)
		}
		if runtime.KeepAlive(held); !errors.Is(err, tenslet.ErrOutOfMemory) || len(held)*bytes < 200<<20 {
			t.Errorf("tensor %d of %d bytes: %v", len(held), bytes, err)
		}
	}
}
