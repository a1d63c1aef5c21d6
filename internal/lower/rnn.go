package lower

import (
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/recurrent"
)

// layerOf is one layer's part of a tensor of the reserve, or none if that is absent.
func layerOf(t ir.Tensor, l int) ir.Tensor {
	if !t.Present() {
		return t
	}
	return t.At(0, l)
}

// tempLike returns a temporary laid out as t, or none if t is absent.
func tempLike(g *ir.Graph, t ir.Tensor) ir.Tensor {
	if !t.Present() {
		return t
	}
	return g.Temp(t.Desc)
}

// layerWeights is one layer's part of a list of weights, which may be empty.
func (b *rnnBuilder) layerWeights(list []ir.Tensor, l int) []ir.Tensor {
	if len(list) == 0 {
		return nil
	}
	return list[l*b.Directions():][:b.Directions()]
}

// biasRow is one direction's bias as a row, or none.
func (b *rnnBuilder) biasRow(list []ir.Tensor, l, d int) ir.Tensor {
	if len(list) == 0 {
		return ir.Tensor{}
	}
	return b.layerWeights(list, l)[d].Insert(0, 1)
}

// statesOf is one layer's [D, B, …] of initial or final states, or none.
func (b *rnnBuilder) statesOf(t ir.Tensor, l int) ir.Tensor {
	if !t.Present() {
		return t
	}
	return t.Slice(0, l*b.Directions(), b.Directions())
}

// copyOrClear copies src to dst, or zeros if src is absent.
func copyOrClear(g *ir.Graph, dst, src ir.Tensor) {
	switch {
	case !dst.Present():
	case src.Present():
		g.Add(ir.Copy(dst, src))
	default:
		g.Add(ir.Fill(dst, ir.Fixed(0)))
	}
}

func (b *rnnBuilder) layer(w ir.Weights, l int, unprojected ir.DType) ir.RNNLayer {
	layer := ir.RNNLayer{CellConfig: b.CellConfig, R: b.layerWeights(w.R, l), Proj: b.layerWeights(w.Proj, l), Lengths: b.deviceLengths()}
	if b.Projection != 0 {
		layer.Unprojected = b.Temp(ir.Packed(unprojected, b.batch, b.Hidden))
	}
	return layer
}

// outputs is a layer's states after each step, as [T, B, D·P].
func (b *rnnBuilder) outputs(states ir.Tensor) ir.Tensor {
	return reshaped(states.Slice(0, 1, b.steps), b.steps, b.batch, b.Directions()*b.StateSize())
}

// nextInput returns the input of the layer above layer l, as a matrix.
func (b *rnnBuilder) nextInput(states, mask ir.Tensor, l int) ir.Tensor {
	outputs := b.outputs(states)
	if !mask.Present() {
		return matrix(outputs)
	}
	dropped := b.Temp(outputs.Packed())
	b.Add(ir.ApplyMask(dropped, outputs, mask.At(0, l), b.Dropout))
	return matrix(dropped)
}

// byGate views the columns of a matrix as [rows, G, H].
func (b *rnnBuilder) byGate(t ir.Tensor) ir.Tensor {
	if !t.Present() {
		return t
	}
	return reshaped(t, t.Dims[0], b.Cell.Gates(), b.Hidden)
}

// setInitial copies initial states [D, B, …] to the first slot and, if bidirectional, the last.
func (b *rnnBuilder) setInitial(slots, initial ir.Tensor) {
	if !slots.Present() {
		return
	}
	slots.Dims[0], slots.Strides[0] = b.Directions(), slots.Strides[0]*(b.steps+1)
	if initial.Present() {
		initial = initial.Permute(1, 0, 2).Insert(0, b.Directions())
	}
	copyOrClear(b.Graph, slots, initial)
}

// copyFinal copies out each direction's final state.
func (b *rnnBuilder) copyFinal(final, slots ir.Tensor) {
	for d := 0; final.Present() && d < b.Directions(); d++ {
		b.Add(ir.Copy(final.At(0, d), slots.At(0, [2]int{b.steps, 1}[d]).At(1, d)))
	}
}

// inputProjection computes one direction's W·x, with the biases that go with it, for all steps in one GEMM.
func (b *rnnBuilder) inputProjection(r *ir.RNN, gates, input ir.Tensor, l, d int) {
	preact, _ := recurrent.SplitGates(b.Cell, matrix(gates.At(0, d)))
	first, second := b.biasRow(r.BiasW, l, d), b.biasRow(r.BiasR, l, d)
	if b.Cell == ir.GRU {
		second = ir.Tensor{}
	}
	if w := b.layerWeights(r.W, l)[d]; w.Present() {
		b.Add(recurrent.Matmul(preact, input, w.Transposed(), first, second))
		return
	}
	store(b.Graph, b.byGate(preact), func(m *ir.MapBuilder) expr.Value {
		return m.Affine(m.Affine(m.Read(input.Insert(1, 1)), ir.Tensor{}, b.byGate(first)), ir.Tensor{}, b.byGate(second))
	})
}

func rnn(g *ir.Graph, r *ir.RNN) {
	b := newRNNBuilder(g, &r.RNNConfig, r.X)
	if r.Mask.Present() {
		DropoutMask(g, r.Mask, r.Dropout, r.RNG)
	}
	input, shapes := b.input(r.X), r.ReserveFor(r.X.Desc)
	for l := range r.Layers {
		part := func(saved, shape ir.Tensor) ir.Tensor {
			if r.Training {
				return layerOf(saved, l)
			}
			return tempLike(g, layerOf(shape, 0))
		}
		op := &ir.Recurrence{
			RNNLayer: b.layer(r.Weights(), l, b.dataType),
			Gates:    part(r.Gates, shapes.Gates), States: part(r.States, shapes.States), Cells: part(r.Cells, shapes.Cells),
		}
		if r.Cell == ir.GRU {
			op.BiasR = b.layerWeights(r.BiasR, l)
		}
		for d := range r.Directions() {
			b.inputProjection(r, op.Gates, input, l, d)
		}
		b.setInitial(op.States, b.statesOf(r.H0, l))
		b.setInitial(op.Cells, b.statesOf(r.C0, l))
		if op.Gates.Count() > 0 {
			g.Add(op)
		}
		b.copyFinal(b.statesOf(r.HN, l), op.States)
		b.copyFinal(b.statesOf(r.CN, l), op.Cells)
		if l < r.Layers-1 {
			input = b.nextInput(op.States, r.Mask, l)
		} else {
			b.output(r.Y, b.outputs(op.States), r.Padding)
		}
	}
}

// inputGradient sets the matrix dx to the sum over the directions of DGates·W.
func (b *rnnBuilder) inputGradient(dx, dGates ir.Tensor, w []ir.Tensor) {
	side := func(d int) ir.Tensor {
		input, _ := recurrent.SplitGates(b.Cell, matrix(dGates.At(0, d)))
		return input
	}
	if !w[0].Present() {
		terms := b.byGate(side(0)).Insert(0, len(w))
		terms.Strides[0] = dGates.Strides[0]
		m := ir.NewMapBuilder(terms.Desc)
		b.Add(m.Reduce(ir.Sum, dx.Insert(1, 1).Insert(0, 1), m.Read(terms)))
		return
	}
	var reverse ir.Tensor
	if b.Bidirectional {
		reverse = b.Temp(dx.As(b.dataType.Compute()).Packed())
		b.Add(recurrent.Matmul(reverse, side(1), w[1]))
	}
	b.Add(recurrent.Matmul(dx, side(0), w[0], reverse))
}

// storeDX writes DX, directly if it is a matrix.
func (b *rnnBuilder) storeDX(r *ir.RNNBackwardData) {
	dGates, w := r.DGates.At(0, 0), b.layerWeights(r.W, 0)
	if padded, ok := b.asPadded(r.DX); ok {
		if dx, ok := flat(padded); ok {
			b.inputGradient(dx, dGates, w)
			return
		}
	}
	padded := b.newPadded(b.dataType, r.Inputs())
	b.inputGradient(matrix(padded), dGates, w)
	b.output(r.DX, padded, ir.Fixed(0))
}

func rnnBackwardData(g *ir.Graph, r *ir.RNNBackwardData) {
	b := newRNNBuilder(g, &r.RNNConfig, r.DY)
	dy, compute, directions := b.pad(r.DY), b.dataType.Compute(), r.Directions()
	for l := r.Layers - 1; l >= 0; l-- {
		op := &ir.RecurrenceBackward{
			RNNLayer: b.layer(r.Weights(), l, compute), DY: reshaped(dy, b.steps, b.batch, directions, r.StateSize()),
			Gates: r.Gates.At(0, l), States: r.States.At(0, l), Cells: layerOf(r.Cells, l), DGates: r.DGates.At(0, l), DStates: layerOf(r.DStates, l),
			DH: g.Temp(ir.Packed(compute, directions, b.batch, r.StateSize())),
		}
		if r.Cell == ir.LSTM {
			op.DC = g.Temp(ir.Packed(compute, directions, b.batch, r.Hidden))
		}
		copyOrClear(g, op.DH, b.statesOf(r.DHN, l))
		copyOrClear(g, op.DC, b.statesOf(r.DCN, l))
		if op.Gates.Count() > 0 {
			g.Add(op)
		}
		copyOrClear(g, b.statesOf(r.DH0, l), op.DH)
		copyOrClear(g, b.statesOf(r.DC0, l), op.DC)
		if l == 0 {
			break
		}
		dy = b.newPadded(compute, directions*r.StateSize())
		b.inputGradient(matrix(dy), op.DGates, b.layerWeights(r.W, l))
		if r.Mask.Present() {
			g.Add(ir.ApplyMask(dy, dy, r.Mask.At(0, l-1), r.Dropout))
		}
	}
	if r.DX.Present() {
		b.storeDX(r)
	}
}

// wgradBuilder adds the operations for one direction's parameters.
type wgradBuilder struct {
	*rnnBuilder
	op   *ir.RNNBackwardWeights
	l, d int
}

// weightGradient sets a direction's entry of a list of gradients to dGatesᵀ·input, or adds that to it.
func (w wgradBuilder) weightGradient(list []ir.Tensor, dGates, input ir.Tensor) {
	gradient := w.layerWeights(list, w.l)[w.d]
	switch {
	case !gradient.Present():
	case w.op.Accumulate:
		w.Add(recurrent.Matmul(gradient, dGates.Transposed(), input, gradient))
	default:
		w.Add(recurrent.Matmul(gradient, dGates.Transposed(), input))
	}
}

func (w wgradBuilder) biases(dGates ir.Tensor) {
	first, second := w.biasRow(w.op.DBiasW, w.l, w.d), w.biasRow(w.op.DBiasR, w.l, w.d)
	if !first.Present() && !second.Present() {
		return
	}
	totals := rowReducer{Graph: w.Graph, shape: dGates.As(w.dataType.Compute()), axes: ir.AxesOf(0)}.sum(func(m *ir.MapBuilder) expr.Value { return m.Read(dGates) })
	input, state := recurrent.SplitGates(w.Cell, totals)
	m := ir.NewMapBuilder(input.Desc)
	for _, pair := range [][2]ir.Tensor{{first, input}, {second, state}} {
		if v := m.Read(pair[1]); w.op.Accumulate {
			m.Write(pair[0], m.Affine(v, ir.Tensor{}, pair[0]))
		} else {
			m.Write(pair[0], v)
		}
	}
	w.Add(m.Map())
}

// stateMatrix is the direction's part of T slots of the reserve, as a matrix.
func (w wgradBuilder) stateMatrix(slots ir.Tensor, first int) ir.Tensor {
	return matrix(slots.At(0, w.l).Slice(0, first, w.steps).At(2, w.d))
}

// unprojected recomputes the projection's input.
func (w wgradBuilder) unprojected() ir.Tensor {
	cells := w.stateMatrix(w.op.Cells, 1)
	return store(w.Graph, w.Temp(cells.As(w.dataType).Packed()), func(m *ir.MapBuilder) expr.Value {
		unit := recurrent.ReadGates(m, &w.CellConfig, matrix(w.op.Gates.At(0, w.l).At(0, w.d)))
		return recurrent.Output(&w.CellConfig, unit, m.Read(cells))
	})
}

func rnnBackwardWeights(g *ir.Graph, r *ir.RNNBackwardWeights) {
	b := newRNNBuilder(g, &r.RNNConfig, r.X)
	input := b.input(r.X)
	for l := range r.Layers {
		if l > 0 {
			input = b.nextInput(r.States.At(0, l-1), r.Mask, l-1)
		}
		for d := range r.Directions() {
			w, dGates := wgradBuilder{b, r, l, d}, matrix(r.DGates.At(0, l).At(0, d))
			dInput, dState := recurrent.SplitGates(r.Cell, dGates)
			before, _ := recurrent.StateIndices(d, 0)
			w.weightGradient(r.DW, dInput, input)
			w.weightGradient(r.DR, dState, w.stateMatrix(r.States, before))
			w.biases(dGates)
			if r.Projection != 0 {
				w.weightGradient(r.DProj, matrix(r.DStates.At(0, l).At(0, d)), w.unprojected())
			}
		}
	}
}
