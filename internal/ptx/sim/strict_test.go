package sim_test

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/tenslet/tenslet/internal/cuda/cudatest"
	"github.com/tenslet/tenslet/internal/ptx"
)

// issue starts a wgmma of a tile with itself.
func issue(b *ptx.Builder, tile ptx.Value, fence bool) []ptx.Value {
	acc, d := b.NewAccumulator(ptx.F32, 8), ptx.Tile{Address: tile, RowBytes: 32}.Descriptor()
	b.WarpgroupGEMM(1, ptx.WGMMA{TypeA: ptx.F16, Accum: acc, A: d, B: d})
	if !fence {
		b.Instrs = slices.DeleteFunc(b.Instrs, func(in ptx.Instr) bool { return strings.HasPrefix(in.Opcode, "wgmma.fence") })
	}
	return acc
}

type buggyKernel func(b *ptx.Builder, out ptx.Address, shared ptx.Value)

func (m buggyKernel) run(t *testing.T, out []float32) error {
	k := program{threads: 128, generate: func(b *ptx.Builder, p *params) {
		m(b, ptx.Global(b.Param(&p.Out)), b.AllocShared(2048, ptx.SharedAlignment))
	}}
	return k.run(t, cudatest.Simulate(ptx.Hopper), []byte{0}, bytesOf(out))
}

func TestBugsAreReported(t *testing.T) {
	for want, m := range map[string]buggyKernel{
		"unknown opcode":                          func(b *ptx.Builder, _ ptx.Address, _ ptx.Value) { b.Thread().Unary("frobnicate") },
		"unknown modifiers [twice]":               func(b *ptx.Builder, _ ptx.Address, _ ptx.Value) { b.Thread().Unary("neg.twice") },
		"offset 16 of an allocation":              func(_ *ptx.Builder, out ptx.Address, _ ptx.Value) { out.Plus(16).Load(ptx.F32) },
		"not a multiple of 8":                     func(_ *ptx.Builder, out ptx.Address, _ ptx.Value) { out.Plus(4).LoadVector(ptx.F32, 2) },
		"offset 2048 of 2048":                     func(_ *ptx.Builder, _ ptx.Address, s ptx.Value) { ptx.Shared(s).Plus(2048).Load(ptx.F32) },
		"4 of 5 warps have arrived":               func(b *ptx.Builder, _ ptx.Address, _ ptx.Value) { b.SyncNamed(1, 160) },
		"1 of 1 arrivals and 0 bytes are missing": func(b *ptx.Builder, _ ptx.Address, _ ptx.Value) { newBarrier(b).Wait(0) },
		"is not initialised":                      func(_ *ptx.Builder, _ ptx.Address, s ptx.Value) { ptx.MBarrier{Address: s}.Arrive() },
		"waits for its other lanes":               func(b *ptx.Builder, _ ptx.Address, _ ptx.Value) { b.IfElse(b.Lane().Lt(5), b.Sync, b.Sync) },
		"no wgmma.fence":                          func(b *ptx.Builder, _ ptx.Address, s ptx.Value) { issue(b, s, false) },
		"has not been waited for":                 func(b *ptx.Builder, out ptx.Address, s ptx.Value) { out.Store(issue(b, s, true)...) },
		"no fence.proxy.async": func(b *ptx.Builder, _ ptx.Address, s ptx.Value) {
			ptx.Shared(s).Store(b.Thread())
			issue(b, s, true)
			b.WaitWGMMA(0)
		},
		"no fence.proxy.async after its loads": func(b *ptx.Builder, out ptx.Address, s ptx.Value) {
			full := newBarrier(b)
			ptx.Shared(s).Load(ptx.F32)
			b.When(b.Thread().Eq(0), func() { b.LoadBulk(ptx.Shared(s), out, 16, full) })
		},
		"a bulk copy of 8 bytes": func(b *ptx.Builder, out ptx.Address, _ ptx.Value) { b.PrefetchBulk(out, 8) },
		"before griddepcontrol.wait": func(b *ptx.Builder, out ptx.Address, _ ptx.Value) {
			out.Load(ptx.F32)
			b.WaitForPriorGrids()
		},
		"polling memory that nothing changes": func(b *ptx.Builder, out ptx.Address, _ ptx.Value) {
			b.DoWhile(func() ptx.Value { return b.Op("ld.volatile.global.s32", ptx.S32, out).Eq(0) })
		},
	} {
		if err := m.run(t, make([]float32, 4)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestBlocksMayStoreOnlyTheSameValue(t *testing.T) {
	for _, races := range []bool{false, true} {
		k := program{name: fmt.Sprint(races), blocks: 2, threads: 1, generate: func(b *ptx.Builder, p *params) {
			ptx.Global(b.Param(&p.Out)).Store(map[bool]ptx.Value{false: b.Thread(), true: b.Block(0)}[races])
		}}
		if err := k.run(t, cudatest.Simulate(ptx.Hopper), []byte{0}, make([]byte, 4)); (err != nil) != races || races && !strings.Contains(err.Error(), "a race") {
			t.Errorf("different values %v: got %v", races, err)
		}
	}
}

func TestEarlyReadsGiveNaN(t *testing.T) {
	for name, m := range map[string]buggyKernel{
		"unset register": func(b *ptx.Builder, out ptx.Address, _ ptx.Value) {
			var x ptx.Value
			b.When(b.Thread().Lt(0), func() { x = out.Load(ptx.F32) })
			out.Store(x)
		},
		"no barrier": func(b *ptx.Builder, out ptx.Address, s ptx.Value) {
			b.When(b.Thread().Eq(32), func() { ptx.Shared(s).Store(b.Thread()) })
			b.When(b.Thread().Eq(0), func() { out.Store(ptx.Shared(s).Load(ptx.F32)) })
		},
		"no wait for a copy": func(b *ptx.Builder, out ptx.Address, s ptx.Value) {
			ptx.Shared(s).Store(b.Thread())
			b.CopyAsync(ptx.Shared(s), out, 16, b.True())
			b.CommitCopies()
			b.WaitCopies(1)
			out.Store(ptx.Shared(s).Load(ptx.F32))
		},
	} {
		out := make([]float32, 4)
		if err := m.run(t, out); err != nil || !math.IsNaN(float64(out[0])) {
			t.Errorf("%s: read %v, with error %v", name, out[0], err)
		}
	}
}

func TestAtomicAddFlushesSubnormals(t *testing.T) {
	k := program{threads: 1, generate: func(b *ptx.Builder, p *params) {
		for i, x := range []float64{0x1p-130, 0x1p-126} {
			ptx.Global(b.Param(&p.Out)).Plus(4*i).Reduce("add", b.Const(ptx.F32, x))
		}
	}}
	cudatest.Everywhere(t, hopper, func(t *testing.T, d cudatest.Device) {
		out := []float32{0x1p-126, 0x1p-130}
		if err := k.run(t, d, []byte{0}, bytesOf(out)); err != nil || out[0] != 0x1p-126 || out[1] != 0x1p-126 {
			t.Errorf("got %x, with error %v", out, err)
		}
	})
}
