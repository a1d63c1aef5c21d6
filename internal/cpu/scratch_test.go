package cpu_test

import (
	"runtime"
	"testing"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/bench"
	"github.com/tenslet/tenslet/internal/cpu"
	"github.com/tenslet/tenslet/internal/cpu/workers"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/plan"
)

func liveBytes() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // the first queues the plans' cleanups
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

// Whatever the queue and the threads still hold after a network is its scratch memory at its largest.
func TestScratchStaysBounded(t *testing.T) {
	const threads = 2
	var memory [3]unsafe.Pointer
	for i := range memory {
		memory[i], _ = backend.Host{}.Alloc(32 << 20)
	}
	before := liveBytes()
	q, _ := plan.NewQueue(cpu.New(threads))
	for _, channelsLast := range []bool{false, true} {
		layers, err := bench.Network{Batch: 8, Type: ir.F32, ChannelsLast: channelsLast, ConstantWeights: true}.ResNet50()
		for i := 0; i < len(layers) && err == nil; i++ {
			var p *plan.Plan
			if p, err = plan.Compile(q.Device, ir.GraphOf(layers[i].Op), plan.Options{Allow: backend.Winograd}); err == nil {
				err = q.Run(p, &plan.Args{Buffers: memory[:]})
			}
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	for range 3 {
		liveBytes()
		runtime.Gosched()
	}
	held := liveBytes() - before
	t.Logf("%.1f MB a thread", float64(held)/threads/1e6)
	if held > threads*workers.MaxScratch {
		t.Errorf("%d threads hold %d bytes", threads, held)
	}
	runtime.KeepAlive(q)
	runtime.KeepAlive(memory)
}
