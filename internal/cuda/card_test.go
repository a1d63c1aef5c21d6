package cuda

import (
	"cmp"
	"errors"
	"math"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

func cardNamed(t *testing.T, name string) Card {
	card, err := CardNamed(name)
	if err != nil {
		t.Fatal(err)
	}
	return card
}

// The figures are the published TFLOP/s in f32, and in f16 with f32 accumulators and no sparsity.
func TestCardsMatchPublishedRates(t *testing.T) {
	published := map[string][2]float64{
		"t4": {8.1, 65}, "rtx2080ti": {13.4, 53.8}, "a100": {19.5, 312}, "a10": {31.2, 125}, "rtx3060": {12.7, 25.5}, "rtx3090": {35.6, 71},
		"l4": {30.3, 121}, "l40s": {91.6, 366}, "rtx4090": {82.6, 165.2}, "h100": {67, 1070}, "rtx5090": {104.8, 209.5},
	}
	for _, c := range Cards {
		for i, got := range []float64{c.Limits(c.Arch()).FMARate / 1e12, float64(c.Tensor.F16*c.SMs) * c.ClockMHz / 1e6} {
			if want := published[c.Name][i]; math.Abs(got-want) > want/100 {
				t.Errorf("%s has %.1f TFLOP/s, and %.1f are published", c.Name, got, want)
			}
		}
	}
}

func TestTiersAndFingerprints(t *testing.T) {
	t.Setenv("TENSLET_CACHE_DIR", t.TempDir())
	for _, c := range []struct {
		card, heldTo string
		version      int
		arch         ptx.Arch
		sharedKB     int
		fingerprint  string
	}{
		{"h100", "", 13000, ptx.Hopper, 227, "h100, 132 SMs, CUDA 13000, tier 90"},
		{"h100", "", 11080, ptx.Ampere, 227, "h100, 132 SMs, CUDA 11080, tier 80"},
		{"rtx4090", "", 12040, ptx.Ada, 99, "rtx4090, 128 SMs, CUDA 12040, tier 80"},
		{"rtx4090", "", 12020, ptx.Ampere, 99, "rtx4090, 128 SMs, CUDA 12020, tier 80"},
		{"t4", "", 12020, ptx.Turing, 64, "t4, 40 SMs, CUDA 12020, tier 52"},
		{"h100", "rtx3090", 13000, ptx.Ampere, 99, "h100, 132 SMs, CUDA 13000, tier 80, held to rtx3090"},
		{"h100", "rtx5090", 13000, ptx.Ada, 99, "h100, 132 SMs, CUDA 13000, tier 89, held to rtx5090"},
		{"h100", "T4", 13000, ptx.Turing, 64, "h100, 132 SMs, CUDA 13000, tier 75, held to t4"},
	} {
		var d Device
		if err := d.configure(cardNamed(t, c.card), c.version, 0, c.heldTo); err != nil {
			t.Fatal(err)
		}
		if d.limits.Arch != c.arch || d.limits.SharedBytes != c.sharedKB<<10 || d.info.Fingerprint != c.fingerprint {
			t.Errorf("%+v gives %+v and %q", c, d.limits, d.info.Fingerprint)
		}
	}
	for cards, want := range map[[2]string]bool{{"rtx5090", ""}: true, {"h100", "rtx5090"}: true, {"rtx5090", "l4"}: false, {"l4", "rtx5090"}: false} {
		var d Device
		if err := d.configure(cardNamed(t, cards[0]), 13000, 0, cards[1]); err != nil || d.limits.PortableTMA != want {
			t.Errorf("%q has portable TMA: %v (%v)", cards, d.limits.PortableTMA, err)
		}
	}
	for heldTo, want := range map[string]string{"a100": "more instructions or shared memory", "l4": "more instructions", "gtx": "the cards are t4"} {
		if err := new(Device).configure(cardNamed(t, "rtx3090"), 13000, 0, heldTo); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("held to %s: %v", heldTo, err)
		}
	}
}

func TestHeldGPUKeepsAsManyBlocksResident(t *testing.T) {
	h100 := cardNamed(t, "h100")
	for _, other := range Cards {
		for bytes := 1000; bytes <= other.SharedBytes; bytes += 1000 {
			for _, threads := range []int{128, 256, 1024} {
				padded := h100.paddedSharedBytes(&other, threads, bytes)
				if got, want := h100.blocksPerSM(threads, padded), other.blocksPerSM(threads, bytes); got != want || padded < bytes {
					t.Fatalf("%d threads with %d bytes, padded to %d: %d blocks, and %s holds %d", threads, bytes, padded, got, other.Name, want)
				}
			}
		}
	}
}

func TestMeasuredRatesAreRoundedOrRefused(t *testing.T) {
	for measured, want := range map[float64]int{509: 512, 1024: 1024, 1800: 2048, 700: 0, 1200: 0, 2560: 0, 0: 0, math.Inf(1): 0, math.NaN(): 0} {
		if got := nominalRate(measured); got != want {
			t.Errorf("%v FLOPs a cycle give %d, not %d", measured, got, want)
		}
	}
}

// testdata/rates-v1 is a cache as the first release with one wrote it, and must never change.
func TestStoredRates(t *testing.T) {
	t.Setenv("TENSLET_CACHE_DIR", t.TempDir())
	card := Card{Name: "NVIDIA GeForce Example", Capability: 89}
	if rates, known := knownRates(&card); known || rates != geForce {
		t.Errorf("with no cache: %v, %v", rates, known)
	}
	if err := os.CopyFS(RatesCache.Path(), os.DirFS(filepath.Join("testdata", "rates-v1"))); err != nil {
		t.Fatal(err)
	}
	if rates, known := knownRates(&card); !known || rates != (TensorRates{1024, 4096}) {
		t.Errorf("from the cache: %v, %v", rates, known)
	}
	if err := RatesCache.Put(ratesKey(&card), []byte(`{"F16":0}`)); err != nil {
		t.Fatal(err)
	}
	if rates, known := knownRates(&card); known || rates != geForce {
		t.Errorf("from a senseless entry: %v, %v", rates, known)
	}
}

// The rates must be the data sheet's, and must not change while another stream keeps the tensor cores busy.
func TestMeasuredRatesOnGPU(t *testing.T) {
	d, err := Open(0, 0)
	if errors.Is(err, ErrUnavailable) || err == nil && !d.limits.Arch.Has(ptx.MMASync) {
		t.Skip("no tensor cores: ", err)
	} else if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = d.Close() }()
	usual, _ := usualRates(d.card.Capability, d.card.Name)
	least, most := 0.8, 1.03
	if usual.F16 >= 4096 { // mma.sync gets only part of these tensor cores
		least, most = 0.5, 0.7
	}
	first := map[ptx.OperandType]float64{}
	check := func(when string) {
		for operand, want := range map[ptx.OperandType]int{ptx.F16: usual.F16, ptx.Int8: usual.Int8} {
			rate, err := d.flopsPerCycle(operand)
			t.Logf("%s, %s: %.0f FLOPs a cycle", when, operand, rate)
			first[operand] = cmp.Or(first[operand], rate)
			if share := rate / float64(want); err != nil || share < least || share > most || math.Abs(rate/first[operand]-1) > 0.03 {
				t.Errorf("%s, %s has %.2f of %d FLOPs a cycle, and at first had %.0f: %v", when, operand, share, want, first[operand], err)
			}
		}
	}
	check("alone")
	other, err := d.NewStream()
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = other.Close() }()
	var group sync.WaitGroup
	var done atomic.Bool
	busy := func() {
		if _, err := other.(*Stream).MeasurePeak(ir.F16, false); err != nil {
			t.Error(err)
		}
	}
	busy() // which compiles it
	group.Go(func() {
		for !done.Load() {
			busy()
		}
	})
	for range 2 {
		check("beside another stream")
	}
	done.Store(true)
	group.Wait()
}
