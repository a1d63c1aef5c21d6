package main

import (
	"math"

	"github.com/tenslet/tenslet/internal/ir"
)

// The recurrent loops take one layer and one direction, with no biases or initial states. The gradients are for a tanh cell.

func dot[T float](a, b []T) (sum T) {
	for i, x := range a[:len(b)] {
		sum += x * b[i]
	}
	return sum
}

func axpy[T float](y []T, a T, x []T) {
	for i, v := range x[:len(y)] {
		y[i] += a * v
	}
}

func tanh[T float](x T) T    { return T(math.Tanh(float64(x))) }
func exp[T float](x T) T     { return T(math.Exp(float64(x))) }
func sigmoid[T float](x T) T { return 1 / (1 + exp(-x)) }

func rnn[T float](op *ir.RNN, m memory) func() {
	x, w, r, y := elements[T](m, op.X), elements[T](m, op.W[0]), elements[T](m, op.R[0]), elements[T](m, op.Y)
	steps, batch, inputs, n := op.X.Dims[0], op.X.Dims[1], op.X.Dims[2], op.Hidden
	a, b, c, zeros := make([]T, op.Cell.Gates()*n), make([]T, op.Cell.Gates()*n), make([]T, n), make([]T, n)
	return func() {
		for sample := range batch {
			clear(c)
			for t, h := 0, zeros; t < steps; t++ {
				row := t*batch + sample
				for i := range a {
					a[i], b[i] = dot(w[i*inputs:], x[row*inputs:][:inputs]), dot(r[i*n:], h)
				}
				next := y[row*n:][:n]
				for i := range next {
					switch op.Cell {
					case ir.LSTM:
						c[i] = sigmoid(a[n+i]+b[n+i])*c[i] + sigmoid(a[i]+b[i])*tanh(a[2*n+i]+b[2*n+i])
						next[i] = sigmoid(a[3*n+i]+b[3*n+i]) * tanh(c[i])
					case ir.GRU:
						z := sigmoid(a[n+i] + b[n+i])
						next[i] = (1-z)*tanh(a[2*n+i]+sigmoid(a[i]+b[i])*b[2*n+i]) + z*h[i]
					default:
						next[i] = tanh(a[i] + b[i])
					}
				}
				h = next
			}
		}
	}
}

func rnnBackwardData[T float](op *ir.RNNBackwardData, m memory) func() {
	dy, w, r, gates := elements[T](m, op.DY), elements[T](m, op.W[0]), elements[T](m, op.R[0]), elements[T](m, op.Gates)
	dx, dGates := elements[T](m, op.DX), elements[T](m, op.DGates)
	steps, batch, inputs, n := op.DX.Dims[0], op.DX.Dims[1], op.DX.Dims[2], op.Hidden
	dh := make([]T, n)
	return func() {
		clear(dx)
		for sample := range batch {
			clear(dh)
			for row := (steps-1)*batch + sample; row >= 0; row -= batch {
				for i := range dh {
					h := tanh(gates[row*n+i])
					dGates[row*n+i], dh[i] = (dy[row*n+i]+dh[i])*(1-h*h), 0
				}
				for i, g := range dGates[row*n:][:n] {
					axpy(dh, g, r[i*n:])
					axpy(dx[row*inputs:][:inputs], g, w[i*inputs:])
				}
			}
		}
	}
}

func rnnBackwardWeights[T float](op *ir.RNNBackwardWeights, m memory) func() {
	x, states, dGates := elements[T](m, op.X), elements[T](m, op.States), elements[T](m, op.DGates)
	dw, dr, inputs, n := elements[T](m, op.DW[0]), elements[T](m, op.DR[0]), op.X.Dims[2], op.Hidden
	return func() {
		clear(dw)
		clear(dr)
		for row := range len(dGates) / n {
			for i, g := range dGates[row*n:][:n] {
				axpy(dw[i*inputs:][:inputs], g, x[row*inputs:])
				axpy(dr[i*n:][:n], g, states[row*n:])
			}
		}
	}
}

func logAdd(a, b float64) float64 {
	if a < b {
		a, b = b, a
	}
	if math.IsInf(b, -1) {
		return a
	}
	return a + math.Log1p(math.Exp(b-a))
}

// ctc takes log-probabilities, a blank of 0, and a full row of labels for each sample.
func ctc[T float](op *ir.CTC, m memory) func() {
	x, labels, loss, gradient := elements[T](m, op.X), elements[int32](m, op.Labels), elements[T](m, op.Loss), elements[T](m, op.Gradient)
	frames, batch, classes, states := op.X.Dims[0], op.X.Dims[1], op.X.Dims[2], 2*op.Labels.Dims[1]+1
	class, alpha, beta, impossible := make([]int, states), make([]float64, frames*states), make([]float64, states), math.Inf(-1)
	// arriving sums the ways into state s from the states before it, or with a side of 1 from those after it.
	arriving := func(from []float64, s, side int) float64 {
		sum := from[s]
		if uint(s+side) < uint(states) {
			sum = logAdd(sum, from[s+side])
		}
		if skipped := s + 2*side; uint(skipped) < uint(states) && class[skipped] != class[s] {
			sum = logAdd(sum, from[skipped])
		}
		return sum
	}
	begin := func(state int) {
		for s := range beta {
			beta[s] = impossible
		}
		beta[state] = 0
	}
	return func() {
		clear(gradient)
		for b := range batch {
			for i, label := range labels[b*(states/2):][:states/2] {
				class[2*i+1] = int(label)
			}
			begin(0)
			previous := beta
			for t := range frames {
				for s, c := range class {
					alpha[t*states+s] = arriving(previous, s, -1) + float64(x[(t*batch+b)*classes+c])
				}
				previous = alpha[t*states:][:states]
			}
			likelihood := logAdd(previous[states-1], previous[states-2])
			loss[b] = T(-likelihood)
			begin(states - 1)
			for t := frames - 1; t >= 0; t-- {
				for s, c := range class {
					at, prior := (t*batch+b)*classes+c, arriving(beta, s, 1)
					gradient[at] -= T(math.Exp(alpha[t*states+s] + prior - likelihood))
					beta[s] = prior + float64(x[at])
				}
			}
		}
	}
}
