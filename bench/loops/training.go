package main

import (
	"math"

	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/philox"
)

// random and dropout take a seed of 0, and a multiple of 4 elements.
func random[T float](op *ir.Random, m memory) func() {
	y, a, b := elements[T](m, op.Out), op.A.Value, op.B.Value
	return func() {
		for i := 0; i < len(y); i += 4 {
			words := philox.Stream{}.Block(uint64(i / 4))
			for j := 0; j < 4; j += 2 {
				u, v := philox.Uniform(words[j]), philox.Uniform(words[j+1])
				if op.From == ir.Normal {
					sin, cos := math.Sincos(2 * math.Pi * v)
					radius := math.Sqrt(-2 * math.Log(1-u))
					u, v = radius*cos, radius*sin
				}
				y[i+j], y[i+j+1] = T(a+b*u), T(a+b*v)
			}
		}
	}
}

func dropout[T float](op *ir.Dropout, m memory) func() {
	x, y, p := elements[T](m, op.X), elements[T](m, op.Y), op.P.Value
	return func() {
		for i, scale := 0, T(1/(1-p)); i < len(y); i += 4 {
			for j, word := range (philox.Stream{}).Block(uint64(i / 4)) {
				y[i+j] = x[i+j] * scale * T(bit(philox.Uniform(word) >= p))
			}
		}
	}
}

// adam has no weight decay.
func adam[T float](op *ir.Adam, mem memory) func() {
	p, g, m, v := elements[T](mem, op.Param), elements[T](mem, op.Grad), elements[T](mem, op.M), elements[T](mem, op.V)
	nextP, nextM, nextV := elements[T](mem, op.NextParam), elements[T](mem, op.NextM), elements[T](mem, op.NextV)
	beta1, beta2, epsilon := T(op.Beta1.Value), T(op.Beta2.Value), T(op.Epsilon.Value)
	rate, perC2 := T(op.LearningRate.Value/(1-math.Pow(op.Beta1.Value, op.Step.Value))), T(1/(1-math.Pow(op.Beta2.Value, op.Step.Value)))
	return func() {
		for i, g := range g {
			m, v := beta1*m[i]+(1-beta1)*g, beta2*v[i]+(1-beta2)*g*g
			nextP[i], nextM[i], nextV[i] = p[i]-rate*m/(T(math.Sqrt(float64(v*perC2)))+epsilon), m, v
		}
	}
}

// scaledMatmul takes row-major matrices, and a B of int8s with a scale for each column, if any.
func scaledMatmul[A, C number](op *ir.ScaledMatmul, mem memory) func() {
	a, b, scales, c := elements[A](mem, op.A), elements[int8](mem, op.B), elements[C](mem, op.BScale), elements[C](mem, op.C)
	m, n, k := op.C.Dims[0], op.C.Dims[1], op.A.Dims[1]
	return func() {
		for i := range m {
			for j := range n {
				var sum C
				for l, x := range a[i*k:][:k] {
					sum += C(x) * C(b[l*n+j])
				}
				if c[i*n+j] = sum; scales != nil {
					c[i*n+j] = sum * scales[j]
				}
			}
		}
	}
}

// attentionBackward takes what attention does.
func attentionBackward[T float](op *ir.AttentionBackward, m memory) func() {
	q, k, v, o, do := elements[T](m, op.Q), elements[T](m, op.K), elements[T](m, op.V), elements[T](m, op.O), elements[T](m, op.DO)
	logSumExp, dq, dk, dv := elements[T](m, op.LogSumExp), elements[T](m, op.DQ), elements[T](m, op.DK), elements[T](m, op.DV)
	queries, keys, d, scale := op.Q.Dims[2], op.K.Dims[2], op.Q.Dims[3], T(op.Scale.Value)
	return func() {
		clear(dq)
		clear(dk)
		clear(dv)
		for row := range len(q) / d {
			query, dOut := q[row*d:][:d], do[row*d:][:d]
			delta := dot(o[row*d:], dOut)
			for at, left := row/queries*keys*d, keys; left > 0; at, left = at+d, left-1 {
				p := exp(scale*dot(k[at:], query) - logSumExp[row])
				ds := scale * p * (dot(v[at:], dOut) - delta)
				axpy(dq[row*d:][:d], ds, k[at:])
				axpy(dk[at:][:d], ds, query)
				axpy(dv[at:][:d], p, dOut)
			}
		}
	}
}

// lrnBackward takes an odd size.
func lrnBackward[T float](op *ir.LRNBackward, m memory) func() {
	x, dy, dx := elements[T](m, op.X), elements[T](m, op.DY), elements[T](m, op.DX)
	starts, n, step := lineStarts(op.X, 1)
	alpha, terms := op.Alpha.Value/float64(op.Size), make([]T, n)
	return func() {
		for _, start := range starts {
			for c := range n {
				var sum T
				for k := max(c-op.Size/2, 0); k <= min(c+op.Size/2, n-1); k++ {
					sum += x[start+k*step] * x[start+k*step]
				}
				at, s := start+c*step, op.K.Value+alpha*float64(sum)
				dx[at] = dy[at] * T(math.Pow(s, -op.Beta.Value))
				terms[c] = dx[at] * x[at] / T(s)
			}
			for c := range n {
				var sum T
				for _, term := range terms[max(c-op.Size/2, 0):min(c+op.Size/2+1, n)] {
					sum += term
				}
				dx[start+c*step] -= T(2*alpha*op.Beta.Value) * x[start+c*step] * sum
			}
		}
	}
}

func gridSampleBackward[T float](op *ir.GridSampleBackward, m memory) func() {
	x, grid, dy, dx, dGrid := elements[T](m, op.X), elements[T](m, op.Grid), elements[T](m, op.DY), elements[T](m, op.DX), elements[T](m, op.DGrid)
	channels, height, width, points := op.X.Dims[1], op.X.Dims[2], op.X.Dims[3], op.Grid.Dims[1]*op.Grid.Dims[2]
	xs, ys := op.X.Strides, op.DY.Strides
	return func() {
		clear(dx)
		for i := range len(grid) / 2 {
			u, v := (grid[2*i]+1)/2*T(width-1), (grid[2*i+1]+1)/2*T(height-1)
			left, top := min(int(u), width-2), min(int(v), height-2) // the points are inside
			u, v = u-T(left), v-T(top)
			from, to := i/points*xs[0]+top*xs[2]+left*xs[3], i/points*ys[0]+i%points*ys[3]
			var du, dv T
			for c := range channels {
				p00, g := from+c*xs[1], dy[to+c*ys[1]]
				p01, p10, p11 := p00+xs[3], p00+xs[2], p00+xs[2]+xs[3]
				dx[p00] += g * (1 - v) * (1 - u)
				dx[p01] += g * (1 - v) * u
				dx[p10] += g * v * (1 - u)
				dx[p11] += g * v * u
				du, dv = du+g*((1-v)*(x[p01]-x[p00])+v*(x[p11]-x[p10])), dv+g*((1-u)*(x[p10]-x[p00])+u*(x[p11]-x[p01]))
			}
			dGrid[2*i], dGrid[2*i+1] = du*T(width-1)/2, dv*T(height-1)/2
		}
	}
}

// affineGrid is either pass.
func affineGrid[T float](thetas, grids ir.Tensor, backward bool, m memory) func() {
	theta, grid, height, width := elements[T](m, thetas), elements[T](m, grids), grids.Dims[1], grids.Dims[2]
	return func() {
		if backward {
			clear(theta)
		}
		for row, perColumn := 0, 2/T(width-1); row < len(grid)/2/width; row++ {
			t, points, y := theta[row/height*6:][:6], grid[2*row*width:], 2*T(row%height)/T(height-1)-1
			for w := range width {
				if x := T(w)*perColumn - 1; backward {
					u, v := points[2*w], points[2*w+1]
					t[0], t[1], t[2], t[3], t[4], t[5] = t[0]+u*x, t[1]+u*y, t[2]+u, t[3]+v*x, t[4]+v*y, t[5]+v
				} else {
					points[2*w], points[2*w+1] = t[0]*x+t[1]*y+t[2], t[3]*x+t[4]*y+t[5]
				}
			}
		}
	}
}
