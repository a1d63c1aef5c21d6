package sequence

import (
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
	"github.com/tenslet/tenslet/internal/recurrent"
)

func (s *stepper) load(at ptx.Address, t ir.DType, valid ptx.Value) pair {
	return pair(kernel.Load(at.Coherent(), t, threadUnits, ptx.F32, valid))
}

// loadStrided reads the thread's units from a tensor of the Extra type, whose last stride is not known.
func (s *stepper) loadStrided(at func(unit ptx.Value) ptx.Address, valid ptx.Value) (values pair) {
	for i := range values {
		values[i] = kernel.Load(at(s.unit.Add(i)), s.Extra, 1, ptx.F32, valid)[0]
	}
	return values
}

func (s *stepper) store(at ptx.Address, t ir.DType, valid ptx.Value, values pair) {
	words := kernel.Pack(t, values[:]...)
	s.b.When(valid, func() { kernel.StoreWords(at, threadUnits*t.Size(), words...) })
}

// gate is the address of one block of the step's gates, or of their gradients.
func (s *stepper) gate(of *kernel.Strided, block int) ptx.Address {
	return of.At(s.d, s.t, s.sample, s.b.Param(&s.p.Hidden).MulAdd(block, s.unit))
}

func (s *stepper) before(slots *kernel.Strided) ptx.Address {
	return slots.At(s.t.Add(s.d.Mul(2)), s.sample, s.d, s.unit)
}

func (s *stepper) after(slots *kernel.Strided) ptx.Address {
	return slots.At(s.t.Add(1), s.sample, s.d, s.unit)
}

// active is whether the thread's sample reaches the step.
func (s *stepper) active() ptx.Value {
	length := s.p.Lengths.At(s.sample).LoadOr(ptx.F32, 1, s.live.And(s.p.Lengths.Present(s.b)), float64(ir.MaxSteps))[0]
	return s.live.And(s.t.To(ptx.F32).Lt(length))
}

func choose(condition ptx.Value, yes, no pair) pair {
	return pair{condition.Select(yes[0], no[0]), condition.Select(yes[1], no[1])}
}

// cellProgram turns the shared formulas into instructions, for both of a thread's units.
type cellProgram struct {
	*stepper
	formula expr.Builder
	inputs  []pair
}

func (c *cellProgram) input(values pair) expr.Value {
	c.inputs = append(c.inputs, values)
	return c.formula.Input(len(c.inputs) - 1)
}

func (c *cellProgram) unitOf(gates []pair, h, cell pair) (*ir.Stepping, recurrent.Unit) {
	low, high := c.p.ClipLow.Read(c.b, ptx.F32), c.p.ClipHigh.Read(c.b, ptx.F32)
	u := recurrent.Unit{H: c.input(h), C: c.input(cell), ClipLow: c.input(pair{low, low}), ClipHigh: c.input(pair{high, high})}
	for _, g := range gates {
		u.Gates = append(u.Gates, c.input(g))
	}
	return &ir.Stepping{Cell: c.Cell, SwapGates: c.SwapGates, Clip: c.Clip}, u
}

func (c *cellProgram) evaluate(results ...expr.Value) []pair {
	program, pairs := c.formula.Program(results...), make([]pair, len(results))
	for i := range threadUnits {
		for j, v := range kernel.Evaluate(program, ptx.F32, c.b, func(n expr.Node) ptx.Value { return c.inputs[n.Slot][i] }) {
			pairs[j][i] = v
		}
	}
	return pairs
}

// recurrentBias is a GRU's BiasR for one gate, or zeros.
func (s *stepper) recurrentBias(block int) pair {
	var sides [2]pair
	for d := range sides {
		bias := &s.p.BiasR[d]
		sides[d] = s.loadStrided(func(unit ptx.Value) ptx.Address { return bias.At(s.b.Param(&s.p.Hidden).MulAdd(block, unit)) },
			s.live.And(s.d.Eq(d)).And(bias.Present(s.b)))
	}
	return choose(s.d.Eq(0), sides[0], sides[1])
}

// forward starts the loads of the cell's operands, and returns what to do once h·Rᵀ is known.
func (s *stepper) forward() func(sums []pair) {
	p, active, first := s.p, s.active(), s.Cell.SavedGates()-s.Cell.Gates()
	gates := make([]pair, s.Cell.SavedGates())
	for block := range gates {
		if first > 0 && block >= first {
			gates[block] = s.recurrentBias(block - first)
		} else {
			gates[block] = s.load(s.gate(&p.Gates, block), ir.F32, s.live)
		}
	}
	h, c := s.load(s.before(&p.States), s.Data, s.live), pair{}
	if s.Cell == ir.LSTM {
		c = s.load(s.before(&p.Cells), ir.F32, s.live)
	}
	return func(sums []pair) {
		for i, sum := range sums {
			gates[first+i] = gates[first+i].plus(sum)
			s.store(s.gate(&p.Gates, first+i), ir.F32, s.live, gates[first+i])
		}
		program := cellProgram{stepper: s}
		nextH, nextC := recurrent.Forward(program.unitOf(gates, h, c))
		if s.Cell != ir.LSTM {
			nextC = nextH
		}
		next := program.evaluate(nextH, nextC)
		s.store(s.after(&p.States), s.Data, s.live, choose(active, next[0], h))
		if s.Cell == ir.LSTM {
			s.store(s.after(&p.Cells), ir.F32, s.live, choose(active, next[1], c))
		}
	}
}

// backward starts the loads of the cell's operands, and returns what to do once DGates·R is known.
func (s *stepper) backward() func(sums []pair) {
	p, active, gates := s.p, s.active(), make([]pair, s.Cell.SavedGates())
	carried := func(t *kernel.Strided) ptx.Address { return t.At(s.d, s.sample, s.unit) }
	for block := range gates {
		gates[block] = s.load(s.gate(&p.Gates, block), ir.F32, s.live)
	}
	dy := s.loadStrided(func(unit ptx.Value) ptx.Address { return p.DY.At(s.t, s.sample, s.d, unit) }, s.live)
	dh := s.load(carried(&p.DH), ir.F32, s.inside)
	var h, c, nextC, dc pair
	if s.Cell == ir.GRU {
		h = s.load(s.before(&p.States), s.Data, s.live)
	}
	if s.Cell == ir.LSTM {
		c, nextC, dc = s.load(s.before(&p.Cells), ir.F32, s.live), s.load(s.after(&p.Cells), ir.F32, s.live), s.load(carried(&p.DC), ir.F32, s.live)
	}
	return func(sums []pair) {
		dh = dh.plus(sums[0])
		program, zero := cellProgram{stepper: s}, s.b.Const(ptx.F32, 0)
		stepping, unit := program.unitOf(gates, h, c)
		g := recurrent.Backward(stepping, unit, program.input(nextC), program.input(dh.plus(dy)), program.input(dc))
		if s.Cell != ir.LSTM {
			g.C = g.H
		}
		results := program.evaluate(append([]expr.Value{g.H, g.C}, g.Gates...)...)
		for block, gradient := range results[2:] {
			s.store(s.gate(&p.DGates, block), s.Data, s.live, choose(active, gradient, pair{zero, zero}))
		}
		s.store(carried(&p.DH), ir.F32, s.inside, choose(active, results[0], dh))
		if s.Cell == ir.LSTM {
			s.store(carried(&p.DC), ir.F32, active, results[1])
		}
	}
}
