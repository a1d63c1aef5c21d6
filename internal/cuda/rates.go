package cuda

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/diskcache"
	"github.com/tenslet/tenslet/internal/logging"
	"github.com/tenslet/tenslet/internal/ptx"
)

// RatesCache holds the measured TensorRates of each model of GPU, as JSON.
var RatesCache = &diskcache.Store{Name: "rates-v1", MaxBytes: 1 << 20}

var errBusy = errors.New("other work kept interrupting the loop")

func ratesKey(c *Card) []byte { return fmt.Appendf(nil, "%s, sm_%d", c.Name, c.Capability) }

func (r TensorRates) plausible() bool { return min(r.F16, r.Int8) >= 32 && max(r.F16, r.Int8) <= 1<<15 }

// knownRates returns a card's rates, and false if they are only inferred from its name.
func knownRates(c *Card) (TensorRates, bool) {
	usual, certain := usualRates(c.Capability, c.Name)
	if certain {
		return usual, true
	}
	var stored TensorRates
	if text, ok := RatesCache.Get(ratesKey(c)); ok && json.Unmarshal(text, &stored) == nil && stored.plausible() {
		return stored, true
	}
	return usual, false
}

// nominalRate returns the power of two that an SM's measured FLOPs a cycle come close to, or 0.
func nominalRate(measured float64) int {
	if nearest := math.Exp2(math.Round(math.Log2(measured))); measured >= 0.8*nearest && measured <= 1.03*nearest && nearest < 1<<30 {
		return int(nearest)
	}
	return 0
}

// measureRates times the tensor cores of a card whose rates are not known, in tens of milliseconds. If it cannot, the inferred rates stand.
func (d *Device) measureRates() {
	if _, known := knownRates(&d.card); known || d.heldTo != nil || !d.limits.Arch.Has(ptx.MMASync) || d.limits.Arch != d.card.Arch() || RatesCache.CheckWritable() != nil {
		return
	}
	rates, err := d.timeRates()
	if err != nil {
		logging.Infof("the rates of %s were not measured: %v", d.card.Name, err)
		return
	}
	d.card.Tensor = rates
	measured := d.card.Limits(d.limits.Arch)
	d.limits.TensorRate, d.limits.Int8Rate = measured.TensorRate, measured.Int8Rate
	if text, err := json.Marshal(rates); err == nil {
		_ = RatesCache.Put(ratesKey(&d.card), text) // a cache that cannot be written costs only time
	}
}

func (d *Device) timeRates() (TensorRates, error) {
	f16, err := d.flopsPerCycle(ptx.F16)
	int8s, int8Err := d.flopsPerCycle(ptx.Int8)
	rates := TensorRates{nominalRate(f16), nominalRate(int8s)}
	if err = errors.Join(err, int8Err); err == nil && !rates.plausible() {
		err = fmt.Errorf("%.0f and %.0f FLOPs a cycle are not both near a power of two", f16, int8s)
	}
	return rates, err
}

// flopsPerCycle measures an SM's rate with mma.sync. Neither the GPU's clock nor its other work can change the result:
// blocks count their own cycles, no other block fits beside one, and the fastest launches must agree, which preempted ones would not.
func (d *Device) flopsPerCycle(operand ptx.OperandType) (rate float64, err error) {
	const launches, agreeing = 8, 4
	cycles := slices.Repeat([]uint32{math.MaxUint32}, launches)
	bytes := unsafe.Slice((*byte)(unsafe.Pointer(&cycles[0])), 4*launches)
	memory, err := d.Alloc(len(bytes))
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, d.Free(memory)) }()
	stream, err := d.NewStream()
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, stream.Close()) }()
	loop, err := (&gpu.Program[cycleParams]{
		Kernel: cycleLoop{operand, d.limits.SharedBytes}, Grid: gpu.Grid{d.limits.SMs},
		Bind: func(p *cycleParams, f *backend.Frame) error { p.Least = gpu.PointerOf(f.Workspace); return nil },
	}).Build(d)
	if err == nil {
		err = errors.Join(stream.Upload(memory, bytes), stream.Begin())
	}
	if err != nil {
		return 0, err
	}
	defer stream.End()
	for i := 0; i < launches && err == nil; i++ {
		err = loop.Launch(&backend.Frame{Stream: stream, Workspace: unsafe.Add(memory, 4*i)})
	}
	if err = errors.Join(err, stream.Download(bytes, memory)); err != nil {
		return 0, err
	}
	if slices.Sort(cycles); float64(cycles[agreeing-1]) > 1.03*float64(cycles[0]) {
		return 0, fmt.Errorf("%w: it took %d cycles", errBusy, cycles)
	}
	return float64(cycleThreads*cycleRounds*cycleAccumulators*2*ptx.MMAKBytes/operand.Size()) / float64(cycles[0]), nil
}

// cycleLoop takes about 0.1 ms, much less than a time slice. A block has all of an SM's threads on sm_75,
// and all of its shared memory, of which any other block would need 1 KB from sm_80 on.
type cycleLoop struct {
	Operand     ptx.OperandType
	SharedBytes int
}

const cycleThreads, cycleRounds, cycleAccumulators = 1024, 128, 32

type cycleParams struct {
	Least gpu.Pointer // to the fewest cycles that a block took
	Zero  uint32
}

func (cycleLoop) Name() string { return "cycles" }

func (k cycleLoop) Generate(b *ptx.Builder, p *cycleParams) {
	const unrolled = 4
	b.Threads = cycleThreads
	shared, zero := ptx.Shared(b.AllocShared(k.SharedBytes, 16)), b.Param(&p.Zero)
	words, accum := make([]ptx.Value, 6), make([]ptx.Value, cycleAccumulators)
	for i := range words {
		words[i] = b.Thread().As(ptx.U32).Add(i).And(zero)
	}
	for i := range accum {
		accum[i] = b.Var(k.Operand.Accumulator(), zero.Add(i).To(k.Operand.Accumulator()))
	}
	start := b.Special("%clock")
	b.Sync() // no warp begins before another's start
	b.For(b.Int(0), b.Param(&p.Zero).As(ptx.S32).Add(cycleRounds), unrolled, func(ptx.Value) {
		for i := 0; i < unrolled*len(accum); i += 4 {
			b.MMA(k.Operand, accum[i%len(accum):][:4], words[:4], words[4:])
		}
	})
	b.If(zero.Ne(0), func() { // the stores only keep the loop from being dropped
		for i, sum := range accum {
			shared.Plus(4 * i).Store(sum)
		}
	})
	b.Sync() // every warp has finished
	b.If(b.Thread().Eq(0), func() { ptx.Global(b.Param(&p.Least)).Reduce("min", b.Special("%clock").Sub(start).As(ptx.U32)) })
}
