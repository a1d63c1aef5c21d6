package cudnn

import (
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"unsafe"

	"github.com/tenslet/tenslet/internal/cabi"
	"github.com/tenslet/tenslet/internal/compat/opgraph"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/plan"
	"github.com/tenslet/tenslet/internal/ref"
)

// values holds packed tensors in the host's memory, by UID.
type values map[int][]byte

func valuesOf(d ir.Desc, next func(i int) float64) []byte {
	data := make([]byte, d.Bytes())
	for i := range d.Span() {
		d.Type.Store(unsafe.Pointer(&data[i*d.Type.Size()]), next(i))
	}
	return data
}

func elementOf(t ir.DType, data []byte, i int) float64 {
	return t.Load(unsafe.Pointer(&data[i*t.Size()]))
}

// operationsOf lists the nodes of a plan's graph, and their tensors.
func operationsOf(p cabi.Handle) (nodes []opgraph.Node, tensors map[int]*opgraph.Tensor) {
	tensors = map[int]*opgraph.Tensor{}
	for _, operation := range must(finalizedAs[*executionPlan](p, "plan")).graph.source.Links(attrOperationgraphOps) {
		node, _ := operation.Parsed.(opgraph.Node)
		nodes = append(nodes, node)
		for _, s := range operation.Settings {
			for _, link := range s.Links {
				if t, ok := link.Parsed.(*opgraph.Tensor); ok {
					if tensors[int(t.UID)] = t; t.Offsets != nil {
						tensors[int(t.Offsets.UID)] = t.Offsets
					}
				}
			}
		}
	}
	return nodes, tensors
}

// fill gives random values to the tensors that have none, or not enough.
func (v values) fill(uids []int, tensors map[int]*opgraph.Tensor) {
	for _, uid := range uids {
		if random := rand.New(rand.NewPCG(1, uint64(uid))); len(v[uid]) != tensors[uid].Bytes() {
			v[uid] = valuesOf(tensors[uid].Desc, func(int) float64 { return random.NormFloat64() * (1 + 1e3*float64(tensors[uid].Type.Size()/8)) })
		}
	}
}

// run executes a plan on a copy of v, as PyTorch does, and returns the copy.
func (r *replay) run(p cabi.Handle, uids []int, v values) values {
	h, built := must(cabi.Get[handle](r.handle, "handle")), must(finalizedAs[*executionPlan](p, "plan"))
	_, tensors := operationsOf(p)
	after, pointers, workspace := values{}, make(addresses, len(uids)), must(h.Device.Alloc(built.Workspace))
	each := func(transfer func(q *plan.Queue, i int) error) {
		for i, uid := range uids {
			if !tensors[uid].ByValue {
				r.check(h.Do(func(q *plan.Queue) error { return transfer(q, i) }))
			}
		}
	}
	for i, uid := range uids {
		after[uid] = slices.Clone(v[uid])
		pointers[i] = unsafe.Pointer(&after[uid][0])
	}
	each(func(q *plan.Queue, i int) error {
		pointers[i] = must(h.Device.Alloc(len(v[uids[i]])))
		return q.Stream.Upload(pointers[i], v[uids[i]])
	})
	var pack cabi.Handle
	r.check(backendCreateDescriptor(int32(backendVariantPackDescriptor), &pack))
	r.check(backendSetAttribute(pack, int32(attrVariantPackUniqueIds), int32(typeInt64), len(uids), unsafe.Pointer(&uids[0])))
	r.check(backendSetAttribute(pack, int32(attrVariantPackDataPointers), int32(typeVoidPtr), len(uids), unsafe.Pointer(&pointers[0])))
	r.check(backendSetAttribute(pack, int32(attrVariantPackWorkspace), int32(typeVoidPtr), 1, unsafe.Pointer(&workspace)))
	r.check(backendFinalize(pack))
	r.check(backendExecute(h, p, pack))
	each(func(q *plan.Queue, i int) error { return q.Stream.Download(after[uids[i]], pointers[i]) })
	each(func(_ *plan.Queue, i int) error { return h.Device.Free(pointers[i]) })
	r.check(h.Device.Free(workspace))
	r.check(backendDestroyDescriptor(pack))
	return after
}

// oracle runs an operation, whose buffers are numbered by UID, on a copy of v.
func (r *replay) oracle(op ir.Op, v values) values {
	after, g := values{}, ir.GraphOf(op)
	args := plan.Args{Buffers: make(addresses, len(g.Temporary))}
	for _, o := range ir.Operands(op) {
		uid := int(o.Buffer)
		after[uid] = append(make([]byte, 0, o.Bytes()), v[uid]...)[:o.Bytes()]
		args.Buffers[uid] = unsafe.Pointer(&after[uid][0])
	}
	r.check(must(plan.NewQueue(ref.Device())).Run(must(plan.Compile(ref.Device(), g, plan.Options{})), &args))
	return after
}

// expect checks a tensor to within a tolerance relative to its greatest value.
func (r *replay) expect(what string, t ir.Tensor, got, want values, tolerance float64) {
	r.Helper()
	var worst, greatest float64
	for i := range t.Count() {
		wanted := elementOf(t.Type, want[int(t.Buffer)], i)
		worst, greatest = max(worst, math.Abs(elementOf(t.Type, got[int(t.Buffer)], i)-wanted)), max(greatest, math.Abs(wanted))
	}
	if !(worst <= tolerance*greatest) || greatest == 0 {
		r.Errorf("%s: tensor %d is off by %g, and its greatest value is %g", what, t.Buffer, worst, greatest)
	}
}

func byUID(uid int, t ir.DType, dims ...int) ir.Tensor {
	return ir.Tensor{Desc: ir.Packed(t, dims...), Buffer: ir.Buffer(uid)}
}

func convolutionOf(t ir.DType, stride, groups int) *ir.Conv {
	one, size := ir.Spatial{1, 1}, 8/stride+1
	return &ir.Conv{
		X: byUID('x', t, 2, 8, 9, 9), W: byUID('w', t, 16, 8/groups, 3, 3), Y: byUID('y', t, 2, 16, size, size), Groups: groups,
		Window: ir.Window{Stride: ir.Spatial{stride, stride}, Dilation: one, Pad: one, PadAfter: one},
	}
}

// planOn makes a plan for one of a graph's engines.
func (r *replay) planOn(g *operationGraph, index int) cabi.Handle {
	p := &record{Kind: backendExecutionPlanDescriptor}
	p.PutLinks(attrExecutionPlanEngineConfig, must(g.configOf(index)))
	r.check(finalize(p))
	return cabi.New(&backendDesc{p})
}

func TestGroupedConvolutionTrace(t *testing.T) {
	r, op := newReplay(t), convolutionOf(ir.F32, 2, 2)
	r.execute = func(p cabi.Handle, uids []int) {
		_, tensors := operationsOf(p)
		v, g, exact := values{}, must(finalizedAs[*executionPlan](p, "plan")).graph, false
		v.fill(uids, tensors)
		for i, selection := range g.engines[:g.recommended] {
			tolerance := 1e-5
			if notes := (engine{graph: g, engineFacts: selection}).notes(); slices.Contains(notes, int(numericalNoteTensorCore)) {
				tolerance = 2e-3
			} else {
				exact = exact || !slices.Contains(notes, int(numericalNoteNondeterministic))
			}
			r.expect(selection.ChoiceID.String(), *op.Result(), r.run(r.planOn(g, i), uids, v), r.oracle(op, v), tolerance)
		}
		if !exact {
			t.Errorf("the %v pass has no exact, deterministic engine", op.Pass)
		}
		op.Pass++
	}
	if r.play("conv-f32-grouped-forward-backward"); op.Pass != 3 {
		t.Errorf("%d passes ran", op.Pass)
	}
}

func TestFusedConvolutionTrace(t *testing.T) {
	r, ran := newReplay(t), false
	r.execute = func(p cabi.Handle, uids []int) {
		_, tensors := operationsOf(p)
		v, op := values{}, convolutionOf(ir.F16, 1, 1)
		v.fill(uids, tensors)
		y := op.Y
		op.Y = byUID('s', ir.F32, y.Shape()...)
		conv := r.oracle(op, v)['s']
		want := values{'y': valuesOf(y.Desc, func(i int) float64 {
			return max(elementOf(ir.F32, conv, i)+0.5*elementOf(ir.F16, v['z'], i)+elementOf(ir.F16, v['b'], i/81%16), 0)
		})}
		r.expect("relu(conv + z/2 + bias)", y, r.run(p, uids, v), want, 1e-3)
		fused, isConv := must(finalizedAs[*executionPlan](p, "plan")).built.Final().MainOp.(*ir.Conv)
		ran = isConv && len(fused.In) == 2
	}
	if r.play("conv-f16-add-bias-relu"); !ran {
		t.Error("the graph did not run as one convolution with an epilogue")
	}
}

type attentionTrace struct {
	keyHeads, executions int
	causal               ir.Causality
	dropout              float64
	biased               bool
}

// op is what a trace's forward or backward graph means, with PyTorch's UIDs.
func (a attentionTrace) op(backward bool) ir.Op {
	queries := func(uid int) ir.Tensor { return byUID(uid, ir.BF16, 2, 4, 96, 64) }
	keys := func(uid int) ir.Tensor { return byUID(uid, ir.BF16, 2, a.keyHeads, 160, 64) }
	in := ir.AttentionInputs{Q: queries(0), K: keys(1), V: keys(2), Scale: ir.Fixed(0.125), Causal: a.causal, Dropout: ir.Fixed(a.dropout)}
	if a.biased {
		in.Bias = byUID(4, ir.BF16, 2, 1, 96, 160)
	}
	if a.dropout > 0 {
		in.DeviceSeed, in.DeviceOffset = byUID(6, ir.I64, 1), byUID(7, ir.I64, 1)
	}
	stats := byUID(8, ir.F32, 2, 4, 96)
	if backward {
		return &ir.AttentionBackward{AttentionInputs: in, O: queries(3), LogSumExp: stats, DO: queries(9), DQ: queries(10), DK: keys(11), DV: keys(12)}
	}
	if a.executions == 1 {
		stats = ir.Tensor{}
	}
	return &ir.Attention{AttentionInputs: in, O: queries(3), LogSumExp: stats}
}

// setNumbers gives the tensors passed by value what PyTorch gives them.
func (a attentionTrace) setNumbers(v values, nodes []opgraph.Node, hidden float64) {
	set := func(uid int64, x float64) {
		v[int(uid)] = valuesOf(ir.Packed(ir.F32, 1), func(int) float64 { return x })
	}
	for _, node := range nodes {
		switch p, _ := node.(*opgraph.Pointwise); {
		case p == nil || p.B == nil || !p.B.ByValue:
		case p.Op == opgraph.Select:
			set(p.B.UID, hidden)
		case p.X.Dims[3] == 1:
			set(p.B.UID, 1-a.dropout)
		default:
			set(p.B.UID, 1/(1-a.dropout))
		}
	}
	set(5, 0.125)
}

func TestAttentionTraces(t *testing.T) {
	for name, a := range map[string]attentionTrace{
		"inference": {keyHeads: 4, executions: 1}, "plain": {keyHeads: 4, executions: 2}, "bias": {keyHeads: 4, executions: 2, biased: true},
		"causal": {keyHeads: 4, executions: 2, causal: ir.TopLeft}, "dropout": {keyHeads: 4, executions: 2, dropout: 0.25},
		"grouped-causal-dropout": {keyHeads: 2, executions: 2, causal: ir.TopLeft, dropout: 0.25},
	} {
		t.Run(name, func(t *testing.T) {
			r, v, executions := newReplay(t), values{}, 0
			r.execute = func(p cabi.Handle, uids []int) {
				maps.Copy(v, a.check(r, p, uids, v, a.op(executions > 0)))
				executions++
			}
			if r.play("attention-" + name); executions != a.executions {
				t.Errorf("%d executions", executions)
			}
		})
	}
}

// check runs a graph fused, unfused, and from its saved form, and returns the oracle's results.
func (a attentionTrace) check(r *replay, p cabi.Handle, uids []int, v values, op ir.Op) values {
	nodes, tensors := operationsOf(p)
	v.fill(uids, tensors)
	a.setNumbers(v, nodes, math.Inf(-1))
	built := must(finalizedAs[*executionPlan](p, "plan"))
	if ops := built.graph.Graph.Ops; len(ops) != 1 || ops[0].Name() != op.Name() {
		r.Errorf("the graph is not one %s:\n%s", op.Name(), built.built.Final().Explain())
	}
	if err := built.graph.doubtBackward(); err != nil {
		r.Errorf("under exec, the graph's mask would be left to the vendor: %v", err)
	}
	want, runs := r.oracle(op, v), map[string]values{"fused": r.run(p, uids, v), "restored": r.run(r.savedAndRestored(p), uids, v)}
	if unfused := built.graph.Unfused; unfused != nil {
		g := &operationGraph{source: built.graph.source, Program: unfused, device: built.graph.device}
		r.check(g.listOrDefer())
		unfusedPlan := &executionPlan{engine: engine{graph: g, engineFacts: g.engines[0]}}
		r.check(unfusedPlan.build())
		runs["unfused"] = r.run(cabi.New(&backendDesc{&record{Finalized: true, Parsed: unfusedPlan}}), uids, v)
	}
	if a.causal != ir.NotCausal {
		// This masks a score too, but only through a score modifier, so the plan is respecialised.
		a.setNumbers(v, nodes, -1e4)
		runs["with a finite mask"] = r.run(p, uids, v)
	}
	for what, got := range runs {
		for _, o := range ir.Operands(op) {
			if o.Written {
				r.expect(what, *o.Tensor, got, want, map[ir.DType]float64{ir.BF16: 0x1p-6, ir.F32: 1e-3}[o.Type])
			}
		}
	}
	return want
}

func (r *replay) savedAndRestored(p cabi.Handle) (restored cabi.Handle) {
	var size int64
	r.check(backendGetAttribute(p, int32(attrExecutionPlanJsonRepresentation), int32(typeChar), 0, &size, nil))
	text := make([]byte, size)
	r.check(backendGetAttribute(p, int32(attrExecutionPlanJsonRepresentation), int32(typeChar), len(text), nil, unsafe.Pointer(&text[0])))
	r.check(backendCreateDescriptor(int32(backendExecutionPlanDescriptor), &restored))
	r.check(backendSetAttribute(restored, int32(attrExecutionPlanJsonRepresentation), int32(typeChar), len(text), unsafe.Pointer(&text[0])))
	r.check(backendFinalize(restored))
	return restored
}
