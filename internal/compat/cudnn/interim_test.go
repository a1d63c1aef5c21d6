package cudnn

import (
	"errors"
	"maps"
	"os"
	"runtime"
	"slices"
	"testing"
	"time"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/background"
	"github.com/tenslet/tenslet/internal/cabi"
	"github.com/tenslet/tenslet/internal/compat/shim/shimtest"
	"github.com/tenslet/tenslet/internal/cuda"
	"github.com/tenslet/tenslet/internal/cuda/standin"
	"github.com/tenslet/tenslet/internal/dynlib"
	"github.com/tenslet/tenslet/internal/plan"
)

// interimTrial has a convolution of which only a slow engine has been compiled.
type interimTrial struct {
	*pytorch
	*standin.State
	slow int64
}

func (p *interimTrial) configs() []cabi.Handle {
	return p.pytorch.configs(conv1D{dataHalf, 256, 256, 7, 1, 3, 1, 9, false}.operation(p.pytorch, 1000))
}

// kernelOf runs a plan, and returns the last kernel that it launches.
func (p *interimTrial) kernelOf(plan cabi.Handle) int64 {
	p.execute(plan, []int{'x', 'w', 'y'}, p.Buffers[:3]...)
	return p.LastKernel.Load()
}

func newInterimTrial(t *testing.T, state *standin.State) *interimTrial {
	p := &interimTrial{pytorch: newPyTorch(t, shimtest.OpenGPU(t)), State: state}
	p.slow = p.kernelOf(p.plan(slowSibling(p.configs()[0])))
	return p
}

// slowSibling returns the configuration of a slow engine of the same graph.
func slowSibling(config cabi.Handle) cabi.Handle {
	g := must(finalizedAs[engineConfig](config, "config")).graph
	must(0, g.needEngines())
	slow := slices.IndexFunc(g.engines, func(e engineFacts) bool { return e.ChoiceID.Solver == "dense.mma" && e.Workspace == 0 })
	return cabi.New(&backendDesc{must(g.configOf(slow))})
}

// capture returns a function that ends the capture of a new stream, which it makes the handle's if asked to.
func (p *interimTrial) capture(ours bool) (end func()) {
	call := func(name string, args ...uintptr) {
		if code := int32(must(must(dynlib.Open("libcuda.so.1")).Func(name)).Call(args...)); code != 0 {
			p.Fatalf("%s gave %d", name, code)
		}
	}
	const stream = 1 << 12
	if ours {
		p.check(must(cabi.Get[handle](p.handle, "handle")).SetStream(stream))
	}
	call("cuStreamBeginCapture_v2", stream)
	return func() { call("cuStreamEndCapture", stream, uintptr(p.Workspace)) }
}

func TestInterimKernels(t *testing.T) {
	wantSelected := func(p *interimTrial, kernel int64) {
		if p.avoid = []backendNumericalNote{numericalNoteNondeterministic}; kernel == p.slow || kernel != p.kernelOf(p.plan(p.configs()[0])) {
			p.Error("the kernel is not the best engine's")
		}
	}
	switchesOver := func(p *interimTrial, plan cabi.Handle) {
		for p.Hold.Store(0); p.kernelOf(plan) == p.slow; {
			time.Sleep(time.Millisecond)
		}
		wantSelected(p, p.kernelOf(plan))
	}
	whileHeld := func(p *interimTrial) cabi.Handle {
		p.Hold.Store(1)
		plan := p.plan(p.configs()[0])
		if p.kernelOf(plan) != p.slow {
			p.Error("the loaded kernel did not serve")
		}
		return plan
	}
	for name, check := range map[string]func(*interimTrial){
		"serves":           func(p *interimTrial) { switchesOver(p, whileHeld(p)) },
		"outlives_a_drain": func(p *interimTrial) { plan := p.plan(p.configs()[0]); background.Drain(); switchesOver(p, plan) },
		"spares_a_capture": func(p *interimTrial) { plan := whileHeld(p); defer p.capture(false)(); switchesOver(p, plan) },
		"is_not_captured":  func(p *interimTrial) { defer p.capture(true)(); wantSelected(p, p.kernelOf(p.plan(p.configs()[0]))) },
		"is_not_deterministic": func(p *interimTrial) {
			p.avoid = []backendNumericalNote{numericalNoteNondeterministic}
			wantSelected(p, p.kernelOf(p.plan(p.configs()[0])))
		},
		"is_not_timed": func(p *interimTrial) {
			configs := p.configs()
			first := p.descriptor(backendExecutionPlanDescriptor, link(attrExecutionPlanEngineConfig, configs[0]))
			p.descriptor(backendExecutionPlanDescriptor, link(attrExecutionPlanEngineConfig, slowSibling(configs[0])))
			wantSelected(p, p.kernelOf(first))
		},
	} {
		t.Run(name, func(t *testing.T) {
			standin.Run(t, func(state *standin.State) { check(newInterimTrial(t, state)) }, "STANDIN_COMPILE_MS=50")
		})
	}
}

// Only cudnn-frontend's warm-up may overlap its tensors, since it never runs what it captures.
func TestOverlapInACapture(t *testing.T) {
	standin.Run(t, func(state *standin.State) {
		p := &interimTrial{pytorch: newPyTorch(t, shimtest.OpenGPU(t)), State: state}
		convolution, at := p.plan(p.configs()[0]), p.Buffers
		defer p.capture(true)()
		p.Workspace = at[0]
		p.execute(convolution, []int{'x', 'w', 'y'}, at[0], at[0], at[0])
		p.execute(convolution, []int{'x', 'w', 'y'}, unsafe.Add(at[0], 256), at[0], at[0]) // x is a slice
		pack := p.descriptor(backendVariantPackDescriptor, give(attrVariantPackDataPointers, typeVoidPtr, at[0], at[1], unsafe.Add(at[0], 256)),
			give[int](attrVariantPackUniqueIds, typeInt64, 'x', 'w', 'y'), give(attrVariantPackWorkspace, typeVoidPtr, at[2]))
		if err := backendExecute(must(cabi.Get[handle](p.handle, "handle")), convolution, pack); !errors.Is(err, plan.ErrBadArgument) {
			t.Errorf("an output that overlaps the input gave %v", err)
		}
	})
}

// A HiFi-GAN needs dozens of kernels over its lengths. Few of the later ones are waited for, and a plan holds little memory.
func TestFewLengthsWait(t *testing.T) {
	standin.Run(t, func(*standin.State) {
		p, waits, interims := newPyTorch(t, shimtest.OpenGPU(t)), 0, 0
		p.hiFiGAN(dataFloat, 300)
		var before, after runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&before)
		plans := len(p.plans)
		p.afterConvolution = func(compiled bool) {
			built := &must(finalizedAs[*executionPlan](p.plans[len(p.plans)-1], "plan")).built
			if built.Final(); built.WasInterim() {
				interims++
			} else if compiled {
				waits++
			}
		}
		for i := range 15 {
			p.hiFiGAN(dataFloat, 50+i*617%1001)
		}
		background.Drain()
		runtime.GC()
		runtime.ReadMemStats(&after)
		plans = len(p.plans) - plans
		bytes := int(after.HeapAlloc-before.HeapAlloc) / plans
		t.Logf("of %d shapes, %d waited and %d had interim kernels; a plan holds %d bytes", plans, waits, interims, bytes)
		if waits > interims || bytes > 64<<10 {
			t.Fail()
		}
	})
}

// A length near an earlier one is planned without a list of engines, unless the caller is deterministic.
// That one gets the engine that it would have had with no history.
func TestNearLengths(t *testing.T) {
	standin.Run(t, func(*standin.State) {
		p, layer := newPyTorch(t, shimtest.OpenGPU(t)), conv1D{dataFloat, 128, 128, 7, 1, 3, 1, 9, false}
		planAt := func(length int) *executionPlan {
			built := must(finalizedAs[*executionPlan](p.plan(p.configs(layer.operation(p, length))[0]), "plan"))
			built.built.Final()
			return built
		}
		forget := func() {
			background.Drain()
			hints = plan.Cache[hintKey, *hint]{}
			p.check(os.RemoveAll(cuda.PreloadCache.Path()))
		}
		planAt(1000)
		background.Drain()
		if hints = (plan.Cache[hintKey, *hint]{}); planAt(1008).graph.engines != nil {
			t.Error("a later run would list the engines again")
		}
		for _, p.avoid = range [][]backendNumericalNote{nil, {numericalNoteTensorCore}, {numericalNoteNondeterministic}, {numericalNoteNondeterministic, numericalNoteTensorCore}} {
			for length := 40; length < 100000; length = length*3/2 + 1 {
				forget()
				want := planAt(length)
				forget()
				planAt(length ^ 8)
				got, deterministic := planAt(length), slices.Contains(p.avoid, numericalNoteNondeterministic)
				if deterministic && got.engineFacts != want.engineFacts || got.MathMode != 0 && slices.Contains(p.avoid, numericalNoteTensorCore) {
					t.Errorf("at length %d without %v, the engine is %v, and with no history %v", length, p.avoid, got.engineFacts, want.engineFacts)
				}
				if hinted := planAt(length); !deterministic && hinted.graph.engines != nil {
					t.Errorf("at length %d without %v, the engines were listed again", length, p.avoid)
				}
			}
		}
	})
}

func TestAutotunersGetTheAlternativesOfNearLengths(t *testing.T) {
	standin.Run(t, func(*standin.State) {
		p, layer := newPyTorch(t, shimtest.OpenGPU(t)), conv1D{dataHalf, 128, 128, 7, 1, 3, 1, 9, false}
		choicesAt := func(length int) map[plan.ChoiceID]bool {
			choices := map[plan.ChoiceID]bool{}
			for _, config := range p.configs(layer.operation(p, length)) {
				made := p.descriptor(backendExecutionPlanDescriptor, link(attrExecutionPlanEngineConfig, config))
				choices[must(finalizedAs[*executionPlan](made, "plan")).ChoiceID] = true
			}
			return choices
		}
		if listed, deferred := choicesAt(1000), choicesAt(1000); len(listed) < 2 || !maps.Equal(listed, deferred) {
			t.Errorf("the heuristics gave %v, and then %v", listed, deferred)
		}
	})
}

// A caller that asks a near length for its count of engines has the list made, although its plan follows the hint.
func TestAHintedPlanKeepsNoSelections(t *testing.T) {
	standin.Run(t, func(*standin.State) {
		p, layer := newPyTorch(t, shimtest.OpenGPU(t)), conv1D{dataHalf, 128, 128, 7, 1, 3, 1, 9, false}
		must(finalizedAs[*executionPlan](p.plan(p.configs(layer.operation(p, 1000))[0]), "plan")).built.Final()
		config := p.configs(layer.operation(p, 1000))[0]
		g := must(finalizedAs[engineConfig](config, "config")).graph
		must(getAttribute(g.source, attrOperationgraphEngineGlobalCount, typeInt64))
		if p.plan(config); g.hinted[0]() == nil {
			t.Error("the plan did not follow the hint")
		} else if g.selections.Load() != nil {
			t.Error("the plan keeps every engine's solvers")
		}
	})
}

// A hint may come from a graph whose compute types allow more.
func TestHintsKeepOutOfModesThatAreRuledOut(t *testing.T) {
	standin.Run(t, func(*standin.State) {
		p, layer := newPyTorch(t, shimtest.OpenGPU(t)), conv1D{dataFloat, 128, 128, 7, 1, 3, 1, 9, false}
		first := must(finalizedAs[*executionPlan](p.plan(p.configs(layer.operation(p, 20000))[0]), "plan"))
		if first.built.Final().MathMode&backend.TF32 == 0 {
			t.Fatal("the hint is not of TF32")
		}
		config := p.configs(layer.operation(p, 20000))[0]
		must(finalizedAs[engineConfig](config, "config")).graph.ruledOut = backend.TF32
		if second := must(finalizedAs[*executionPlan](p.plan(config), "plan")); second.MathMode&backend.TF32 != 0 {
			t.Errorf("the engine is %v", second.engineFacts)
		}
	})
}
