package cublaslt

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cabi"
	"github.com/tenslet/tenslet/internal/compat/shim"
	"github.com/tenslet/tenslet/internal/cuda/cudatest"
	"github.com/tenslet/tenslet/internal/cuda/standin"
	"github.com/tenslet/tenslet/internal/devices"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/plan"
	"github.com/tenslet/tenslet/internal/ptx"
)

// groupedCase is a grouped matmul of small integers and powers of two, so that every device must give the same bits.
type groupedCase struct {
	a, b, d        dataType
	transA, transB operation
	orders         [matrixD + 1]order
	// scales has the modes of those of A, B, C and D that are given.
	scales      map[operand]scaleMode
	epilogue    epilogue
	alpha, beta float32
	// each puts alpha and beta on the device, and gives each group its own, and its own bias.
	each, inPlace bool
	sizes         [][3]int // M, N and K
}

// arena is the memory of a case, as it will lie at base.
type arena struct {
	*rand.Rand
	base  uintptr
	bytes []byte
}

const arenaBytes = 4 << 20

// put adds data after a guard of NaNs, and so many bytes past a multiple of 16.
func (a *arena) put(data []byte, skew int) uintptr {
	a.bytes = append(a.bytes, bytes.Repeat([]byte{0xff}, 32-len(a.bytes)%16+skew)...)
	a.bytes = append(a.bytes, data...)
	return a.base + uintptr(len(a.bytes)-len(data))
}

func (a *arena) numbers(t ir.DType, count, skew int, from ...float64) uintptr {
	data := make([]byte, count*t.Size())
	for i := range count {
		t.Store(unsafe.Pointer(&data[i*t.Size()]), from[a.IntN(len(from))])
	}
	return a.put(data, skew*t.Size())
}

// array adds an integer for each group, of 32 bits for width 0 and of 64 for 1.
func (a *arena) array(groups int, width uint32, element func(group int) uintptr) uintptr {
	var data []byte
	for g := range groups {
		data = binary.LittleEndian.AppendUint64(data, uint64(element(g)))[:(g+1)*4<<width]
	}
	return a.put(data, 0)
}

// matrix adds the groups of A, B, C or D. Every third group is misaligned, and every fourth has an awkward leading dimension.
func (c *groupedCase) matrix(a *arena, o operand) (groupedLayout, uintptr) {
	t, groups := [...]dataType{c.a, c.b, c.d, c.d}[o], len(c.sizes)
	axes := [...][2]int{{0, 2}, {2, 1}, {0, 1}, {0, 1}}[o]
	if o == matrixA && c.transA == opT || o == matrixB && c.transB == opT {
		slices.Reverse(axes[:])
	}
	l := newGroupedLayout(int32(t), int32(groups), 0, 0, 0)
	l.order, l.sizeWidth, l.leadingWidth = c.orders[o], uint32(o%2), uint32(o/2)
	l.rows = a.array(groups, l.sizeWidth, func(g int) uintptr { return uintptr(c.sizes[g][axes[0]]) })
	l.columns = a.array(groups, l.sizeWidth, func(g int) uintptr { return uintptr(c.sizes[g][axes[1]]) })
	if l.order == orderRow {
		slices.Reverse(axes[:])
	}
	leading := func(g int) int { return c.sizes[g][axes[0]] + [...]int{0, 16, 0, 2}[g%4] }
	l.leading = a.array(groups, l.leadingWidth, func(g int) uintptr { return uintptr(leading(g)) })
	return l, a.array(groups, 1, func(g int) uintptr {
		count, skew := leading(g)*c.sizes[g][axes[1]], g%3/2
		switch {
		case count == 0:
			return 0
		case t == r4FE2M1:
			return a.numbers(ir.U8, count/2, skew, 0x01, 0x92, 0x7b, 0xf4, 0x5e, 0x3d, 0x6c, 0xa8)
		}
		return a.numbers(elementTypes[t], count, skew, -2, -1, 1, 2, 0)
	})
}

// scale adds more scales than any mode needs.
func (c *groupedCase) scale(a *arena, mode scaleMode) uintptr {
	one := func(g int) uintptr {
		count := roundUp(max(c.sizes[g][0], c.sizes[g][1], 1), 128) * roundUp(c.sizes[g][2]/16+1, 4)
		if t := cmp.Or(blockModes[mode].scale, ir.F32); t != ir.U8 {
			return a.numbers(t, count/t.Size(), 0, 0.5, 1, 2)
		}
		return a.numbers(ir.U8, count, 0, 126, 127, 128)
	}
	if mode == matmulMatrixScaleScalar32f {
		return one(0)
	}
	return a.array(len(c.sizes), 1, one)
}

// call lays the case out, and returns its cublasLtMatmul.
func (c *groupedCase) call(t *testing.T, a *arena) func(*shim.Session) error {
	compute, scalars := compute32f, r32F
	switch c.a {
	case r64F:
		compute, scalars = compute64f, r64F
	case r8I:
		compute, scalars = compute32i, map[bool]dataType{true: r32I, false: r32F}[c.d == r32I]
	}
	described, r := newMatmulDesc(int32(compute), int32(scalars)), request{}
	described.transA, described.transB, described.epilogue = c.transA, c.transB, cmp.Or(c.epilogue, epilogueDefault)
	var handles [matrixD + 1]cabi.Handle
	var addresses [bias]uintptr
	for o := range matrixD + 1 {
		var layout groupedLayout
		layout, addresses[o] = c.matrix(a, o)
		must(t, cabi.Create(&handles[o], layout))
		t.Cleanup(func() { must(t, matrixLayoutDestroy(handles[o])) })
		r.layouts[o] = layout.typical()
	}
	if c.inPlace {
		addresses[matrixC] = addresses[matrixD]
	}
	for o := scaleA; o <= scaleD; o++ {
		if mode, given := c.scales[o]; given {
			described.scaleModes[o-scaleA], described.pointers[o-bias] = mode, c.scale(a, mode)
		}
	}
	if c.epilogue.has(epilogueBias) {
		described.biasType = r16BF
		vector := func(int) uintptr { return a.numbers(ir.BF16, 1200, 0, -3, 1, 4) }
		if described.pointers[0] = vector(0); c.each {
			described.biasStride, described.pointers[0] = 1, a.array(len(c.sizes), 1, vector)
		}
	}
	l := launch{buffers: [operands]unsafe.Pointer{alphaVector: unsafe.Pointer(&c.alpha), betaVector: unsafe.Pointer(&c.beta)}}
	if c.each {
		described.pointerMode, described.alphaStride, described.betaStride = pointerModeDevice, 1, 1
		for o := alphaVector; o <= betaVector; o++ {
			addresses[o] = a.array(len(c.sizes), 1, func(int) uintptr { return a.numbers(elementTypes[scalars], 1, 0, 0, 0.5, -2, 1) })
		}
	}
	for o := range addresses {
		l.buffers[o] = cmp.Or(cabi.Address(&addresses[o]), l.buffers[o])
	}
	r.settings = described.settings
	r.notePointers(&described)
	return func(session *shim.Session) error { return r.runGroups(session, described, handles, l, nil) }
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// changes runs the case, and returns its arena with zeros for the bytes that kept their values.
func (c *groupedCase) changes(t *testing.T, device backend.Device) []byte {
	memory, err := device.Alloc(arenaBytes)
	must(t, err)
	session, err := shim.SessionFor(device, 0)
	must(t, err)
	a := arena{Rand: rand.New(rand.NewPCG(1, 2)), base: uintptr(memory)}
	call := c.call(t, &a)
	if a.put(nil, 0); len(a.bytes) > arenaBytes {
		t.Fatalf("the case takes %d bytes", len(a.bytes))
	}
	after := make([]byte, len(a.bytes))
	must(t, session.Do(func(q *plan.Queue) error { return q.Stream.Upload(memory, a.bytes) }))
	must(t, call(session))
	must(t, session.Do(func(q *plan.Queue) error { return q.Stream.Download(after, memory) }))
	must(t, errors.Join(session.Close(), device.Free(memory)))
	for i := range after {
		after[i] ^= a.bytes[i]
	}
	return after
}

// The CPU runs a plan for each group, and random_scaled.c checks it against the definition.
func TestGroupsOnGPUs(t *testing.T) {
	type modes = map[operand]scaleMode
	const fp8, fp4, scalar, perGroup = r8FE4M3, r4FE2M1, matmulMatrixScaleScalar32f, matmulMatrixScalePerBatchScalar32f
	const outer, vector, block = matmulMatrixScaleOuterVec32f, matmulMatrixScaleVec12832f, matmulMatrixScaleBlk128x12832f
	const mx, nv = matmulMatrixScaleVec32Ue8m0, matmulMatrixScaleVec16Ue4m3
	uneven := [][3]int{{144, 16, 336}, {16, 130, 48}, {32, 16, 160}, {6, 2, 38}, {0, 8, 16}, {18, 6, 0}, {8, 0, 16}}
	// Many groups, mostly empty, take several scans. The last has more than a band of tiles.
	many := make([][3]int, 100)
	many[31], many[32], many[35], many[99] = [3]int{1, 1, 1}, [3]int{3, 5, 7}, [3]int{129, 1, 9}, [3]int{130, 1100, 1}
	rows := [...]order{orderRow, orderRow, orderRow, orderRow}
	cases := []struct {
		tier ptx.Arch
		groupedCase
	}{
		{ptx.Hopper, groupedCase{a: r16BF, b: r16BF, d: r16BF, transA: opT, alpha: 1}},
		{ptx.Hopper, groupedCase{a: r16F, b: r16F, d: r16F, transB: opT, epilogue: epilogueReluBias, each: true, inPlace: true}},
		{ptx.Hopper, groupedCase{a: r16F, b: r16F, d: r16F, alpha: 2, sizes: many}},
		{ptx.Hopper, groupedCase{a: fp8, b: r8FE5M2, d: r16BF, transA: opT, alpha: 1, scales: modes{scaleA: perGroup, scaleB: scalar}}},
		{ptx.Hopper, groupedCase{a: fp8, b: fp8, d: r32F, transA: opT, alpha: 1, beta: 1, scales: modes{scaleA: block, scaleB: vector}}},
		{ptx.Hopper, groupedCase{a: fp4, b: fp4, d: r16BF, transA: opT, transB: opT, alpha: 1, scales: modes{scaleA: nv, scaleB: nv}}},
		{ptx.Ada, groupedCase{a: fp8, b: fp8, d: fp8, transA: opT, alpha: 1, beta: 2, scales: modes{scaleA: outer, scaleB: outer, scaleC: scalar, scaleD: perGroup}}},
		{ptx.Ampere, groupedCase{a: fp8, b: r8FE5M2, d: r32F, alpha: -1, scales: modes{scaleA: mx, scaleB: mx}}},
		{ptx.Ampere, groupedCase{a: r16BF, b: r16BF, d: r32F, orders: rows, epilogue: epilogueBias, alpha: 0, beta: 2}},
		{ptx.Turing, groupedCase{a: r16F, b: r16F, d: r32F, orders: [...]order{orderRow, orderCol, orderCol, orderRow}, epilogue: epilogueBias, alpha: 2, beta: -1}},
		{ptx.Turing, groupedCase{a: fp8, b: fp8, d: r16F, orders: rows, alpha: 1, scales: modes{scaleA: vector, scaleB: outer}}},
		// These have no tensor-core kernel.
		{ptx.Hopper, groupedCase{a: r32F, b: r32F, d: r32F, transA: opT, epilogue: epilogueReluBias, alpha: 2, beta: -1, inPlace: true}},
		{ptx.Hopper, groupedCase{a: r64F, b: r64F, d: r64F, transB: opT, each: true}},
		{ptx.Hopper, groupedCase{a: r8I, b: r8I, d: r32I, transA: opT, each: true, sizes: many}},
		{ptx.Ampere, groupedCase{a: r8I, b: r8I, d: r8I, orders: rows, alpha: 8, beta: 1}},
		{ptx.Turing, groupedCase{a: fp4, b: fp8, d: r16BF, transA: opT, alpha: 1, scales: modes{scaleA: nv, scaleB: mx}}},
		{ptx.Maxwell, groupedCase{a: fp8, b: fp8, d: r16F, alpha: 1, scales: modes{scaleA: block, scaleB: outer}}},
	}
	cpu, err := devices.Open("cpu")
	must(t, err)
	defer func() { must(t, cpu.Close()) }()
	for i, c := range cases {
		t.Run(fmt.Sprint(i), func(t *testing.T) {
			if c.sizes == nil {
				c.sizes = uneven
			}
			want := c.changes(t, cpu)
			if slices.Max(want) == 0 {
				t.Fatal("the CPU wrote nothing")
			}
			cudatest.Everywhere(t, []ptx.Arch{c.tier}, func(t *testing.T, gpu cudatest.Device) {
				for at, change := range c.changes(t, gpu) {
					if change != want[at] {
						t.Fatalf("byte %d changed by %#x, and on the CPU by %#x", at, change, want[at])
					}
				}
			})
		})
	}
}

// The addresses are of no memory, so the host cannot read them.
func TestGroupsAreOneLaunch(t *testing.T) {
	standin.Run(t, func(state *standin.State) {
		session, err := shim.SessionOn(0)
		must(t, err)
		for i, c := range []groupedCase{
			{a: r16BF, b: r16BF, d: r16BF, epilogue: epilogueGeluBias, each: true, sizes: make([][3]int, 64)},
			{a: r8FE4M3, b: r8FE4M3, d: r4FE2M1, alpha: 1, sizes: make([][3]int, 2)},
		} {
			before := state.Launches.Load()
			err := c.call(t, &arena{Rand: rand.New(rand.NewPCG(1, 2)), base: 4096})(session)
			if launches := state.Launches.Load() - before; i == 0 && (err != nil || launches != 1) || i == 1 && (!shim.IsRefusal(err) || launches != 0) {
				t.Errorf("%v took %d launches, with error %v", c.a, launches, err)
			}
		}
	})
}
