package cudnn

import (
	"cmp"
	"context"
	"sync"
	"unsafe"

	"github.com/tenslet/tenslet/internal/background"
	"github.com/tenslet/tenslet/internal/cabi"
	"github.com/tenslet/tenslet/internal/cabi/handover"
	"github.com/tenslet/tenslet/internal/compat/shim"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/plan"
)

type rnnPass uint8

const (
	inference rnnPass = iota
	training
	dataGradient
	weightGradient
)

// rnnProblem is one pass. The lengths come from the descriptors, so the device's copy is never read.
type rnnProblem struct {
	rnnKey
	pass rnnPass
	x, y sequenceKey
	// states has h and c going in, and then coming out; those that the caller leaves out are absent.
	states                           [4]ir.Desc
	hasDropout, accumulate, padsData bool
}

// rnnArgs holds a pass's addresses. In the backward passes they are the gradients', except x in the weight gradient.
type rnnArgs struct {
	weights, x, y, reserve, workspace         unsafe.Pointer
	states                                    [4]unsafe.Pointer
	weightBytes, reserveBytes, workspaceBytes int
	padding                                   float64
}

func (d *rnnDesc) problem(pass rnnPass, x, y *sequenceDesc) (rnnProblem, error) {
	if err := d.check(); err != nil {
		return rnnProblem{}, err
	}
	p := rnnProblem{rnnKey: d.rnnKey, pass: pass, x: x.sequenceKey, y: x.sequenceKey, hasDropout: pass != inference && d.layers > 1 && d.dropout.p > 0}
	network := d.network()
	p.y.width = network.Directions() * d.state
	switch {
	case x.element != d.element || x.width != d.inputs:
		return p, cabi.Badf("x holds vectors of %d %v, but the network takes %d %v", x.width, x.element, d.inputs, d.element)
	case y != nil && y.sequenceKey != p.y:
		return p, cabi.Badf("y must have x's type, layout and lengths, and vectors of %d; its own have %d", p.y.width, y.width)
	}
	return p, nil
}

func (p *rnnProblem) network(rate ir.Scalar) ir.RNNConfig {
	n := p.rnnKey.network()
	n.Lengths = p.x.ragged()
	if p.hasDropout {
		n.Dropout = rate
	}
	return n
}

func (p *rnnProblem) reserveBytes() (int, error) {
	if p.pass == inference {
		return 0, nil
	}
	n := p.network(ir.Scalar{Slot: 1})
	steps, batch := n.StepsAndBatch(p.x.desc())
	return n.ReserveBytes(p.element, steps, batch)
}

func (p *rnnProblem) Describe(g *ir.Graph) (reserveBytes int, err error) {
	if reserveBytes, err = p.reserveBytes(); err != nil {
		return 0, err
	}
	weights, _ := p.weightsIn(g.External(ir.Packed(p.element, 1)).Buffer)
	x, y, reserve, generator := g.External(p.x.desc()), g.External(p.y.desc()), g.External(ir.Packed(ir.U8, reserveBytes)), g.External(shim.RNGStates)
	hIn, cIn, hOut, cOut := g.External(p.states[0]), g.External(p.states[1]), g.External(p.states[2]), g.External(p.states[3])
	n, padding, low, high := p.network(g.Scalar()), g.Scalar(), g.Scalar(), g.Scalar()
	if n.Clip {
		n.ClipLow, n.ClipHigh = low, high
	}
	switch p.pass {
	case dataGradient:
		op := &ir.RNNBackwardData{DY: y, DHN: hIn, DCN: cIn, DX: x, DH0: hOut, DC0: cOut, RNNConfig: n}
		op.SetWeights(weights)
		g.Add(op)
		for sequence, length := range n.Lengths {
			if p.padsData && x.Rank == 3 {
				g.Add(ir.Fill(x.Slice(0, length, p.x.steps-length).At(1, sequence), padding))
			}
		}
		return reserveBytes, op.UseReserve(reserve)
	case weightGradient:
		op := &ir.RNNBackwardWeights{X: x, RNNConfig: n, Accumulate: p.accumulate}
		op.SetWeights(weights)
		g.Add(op)
		return reserveBytes, op.UseReserve(reserve)
	}
	op := &ir.RNN{X: x, H0: hIn, C0: cIn, Y: y, HN: hOut, CN: cOut, RNNConfig: n, Padding: padding}
	op.SetWeights(weights)
	g.Add(op)
	if p.hasDropout {
		op.RNG = shim.RNGFrom(generator)
		g.Add(shim.AdvanceRNG(op.RNG))
	}
	if p.pass == training {
		err = op.UseReserve(reserve)
	}
	return reserveBytes, err
}

// rnnPlan is compiled on first use, since callers query sizes for passes that they never run.
type rnnPlan struct {
	*plan.Selection
	built        func() (*plan.Plan, error)
	reserveBytes int
}

var rnns shim.Cache[rnnProblem, *rnnPlan]

func (h *handle) rnnPlan(p *rnnProblem) (*rnnPlan, error) {
	return rnns.Get(h.Session, *p, func() (*rnnPlan, error) {
		g := &ir.Graph{}
		reserveBytes, err := p.Describe(g)
		if err != nil {
			return nil, err
		}
		selection, err := shim.Select(h.Device, g, plan.Options{Allow: p.math.mathMode()})
		if err != nil {
			return nil, err
		}
		selection = selection.Pruned()
		return &rnnPlan{selection, plan.Lazy(func() (*plan.Plan, error) { return shim.Build(selection) }), reserveBytes}, nil
	})
}

// planTogether fills the cache for several passes at once. A failure is met again when its plan is fetched.
func (h *handle) planTogether(problems []rnnProblem) {
	if _, known := rnns.Lookup(h.Session, &problems[0]); known {
		return
	}
	var others sync.WaitGroup
	defer others.Wait()
	for _, p := range problems[1:] {
		others.Add(1)
		background.Go(func(context.Context) {
			defer others.Done()
			_, _ = h.rnnPlan(&p)
		})
	}
	_, _ = h.rnnPlan(&problems[0])
}

// setStates describes the states that have memory. PyTorch pads their shapes with ones.
func (p *rnnProblem) setStates(h, c *tensorDesc, at [4]unsafe.Pointer) error {
	for i, desc := range []*tensorDesc{h, c, h, c} {
		if at[i] == nil || i%2 == 1 && p.cell != lstm {
			continue
		}
		t := ir.Tensor{Desc: desc.or(ir.Desc{})}
		for t.Rank > 3 && t.Dims[t.Rank-1] == 1 {
			t = t.At(t.Rank-1, 0)
		}
		if err := checkSet([]string{"hDesc", "cDesc"}[i%2], t.Desc); err != nil {
			return err
		}
		p.states[i] = t.Desc
	}
	return nil
}

func (d *rnnDesc) run(h *handle, p *rnnProblem, hDesc, cDesc *tensorDesc, m *rnnArgs) error {
	if err := p.setStates(hDesc, cDesc, m.states); err != nil {
		return err
	}
	planned, err := h.rnnPlan(p)
	if err == nil && p.pass == training && handover.Possible() {
		err = h.checkBackwardPasses(*p)
	}
	if err != nil {
		return err
	}
	weights, err := d.weights()
	if err != nil {
		return err
	}
	built, err := planned.built()
	if err = cmp.Or(err, checkCapacity("the weights", m.weightBytes, weights.bytes), checkCapacity("the reserve", m.reserveBytes, planned.reserveBytes)); err != nil {
		return err
	}
	return h.Run(built, &plan.Args{
		Buffers:   addresses{m.weights, m.x, m.y, m.reserve, d.dropout.memory(), m.states[0], m.states[1], m.states[2], m.states[3]},
		Scalars:   []float64{float64(d.dropout.p), m.padding, d.clipLow, d.clipHigh},
		Workspace: m.workspace, WorkspaceBytes: m.workspaceBytes,
	})
}

func getRNNTempSpaceSizes(h *handle, d *rnnDesc, mode forwardMode, x *sequenceDesc, workspaceOrNil, reserveOrNil *int) error {
	passes := []rnnPass{inference}
	if mode == fwdModeTraining {
		passes = []rnnPass{training, dataGradient, weightGradient}
	}
	var problems [3]rnnProblem
	for i, pass := range passes {
		var err error
		if problems[i], err = d.problem(pass, x, nil); err != nil {
			return err
		}
		problems[i].assumeStates()
	}
	h.planTogether(problems[:len(passes)])
	workspace, reserve := 0, 0
	for i := range passes {
		planned, err := h.rnnPlan(&problems[i])
		if err != nil {
			return err
		}
		workspace, reserve = max(workspace, planned.Workspace), planned.reserveBytes
	}
	cabi.Put(workspaceOrNil, workspace)
	cabi.Put(reserveOrNil, reserve)
	return nil
}

// assumeStates makes p the common call that has all states, so that it shares that call's cached plan.
func (p *rnnProblem) assumeStates() {
	planes := p.layers * (1 + int(p.direction))
	h, c := ir.Packed(p.element, planes, p.x.batch, p.state), onlyIf(p.cell == lstm, ir.Packed(p.element, planes, p.x.batch, p.hidden))
	if p.accumulate = p.pass == weightGradient; !p.accumulate {
		p.states = [...]ir.Desc{h, c, h, c}
	}
}

func rnnForward(h *handle, d *rnnDesc, mode forwardMode, _ unsafe.Pointer, xDesc *sequenceDesc, x unsafe.Pointer, yDesc *sequenceDesc, y unsafe.Pointer,
	hDescOrNil *tensorDesc, hx, hy unsafe.Pointer, cDescOrNil *tensorDesc, cx, cy unsafe.Pointer,
	weightBytes int, weights unsafe.Pointer, workspaceBytes int, workspace unsafe.Pointer, reserveBytes int, reserve unsafe.Pointer) error {
	p, err := d.problem([...]rnnPass{fwdModeInference: inference, fwdModeTraining: training}[mode], xDesc, yDesc)
	if err != nil {
		return err
	}
	return d.run(h, &p, hDescOrNil, cDescOrNil,
		&rnnArgs{weights, x, y, reserve, workspace, [...]unsafe.Pointer{hx, cx, hy, cy}, weightBytes, reserveBytes, workspaceBytes, yDesc.padding})
}

func rnnBackwardDataV8(h *handle, d *rnnDesc, _ unsafe.Pointer, yDesc *sequenceDesc, _, dy unsafe.Pointer, xDesc *sequenceDesc, dx unsafe.Pointer,
	hDescOrNil *tensorDesc, _, dhy, dhx unsafe.Pointer, cDescOrNil *tensorDesc, _, dcy, dcx unsafe.Pointer,
	weightBytes int, weights unsafe.Pointer, workspaceBytes int, workspace unsafe.Pointer, reserveBytes int, reserve unsafe.Pointer) error {
	p, err := d.problem(dataGradient, xDesc, yDesc)
	if err != nil {
		return err
	}
	p.padsData = xDesc.padding != 0
	return d.run(h, &p, hDescOrNil, cDescOrNil,
		&rnnArgs{weights, dx, dy, reserve, workspace, [...]unsafe.Pointer{dhy, dcy, dhx, dcx}, weightBytes, reserveBytes, workspaceBytes, xDesc.padding})
}

func rnnBackwardWeightsV8(h *handle, d *rnnDesc, mode wgradMode, _ unsafe.Pointer, xDesc *sequenceDesc, x unsafe.Pointer, _ *tensorDesc, _ unsafe.Pointer,
	yDesc *sequenceDesc, _ unsafe.Pointer, weightBytes int, gradients unsafe.Pointer, workspaceBytes int, workspace unsafe.Pointer,
	reserveBytes int, reserve unsafe.Pointer) error {
	p, err := d.problem(weightGradient, xDesc, yDesc)
	if err != nil {
		return err
	}
	p.accumulate = mode == wgradModeAdd
	return d.run(h, &p, nil, nil, &rnnArgs{
		weights: gradients, x: x, reserve: reserve, workspace: workspace, weightBytes: weightBytes, reserveBytes: reserveBytes, workspaceBytes: workspaceBytes,
	})
}
