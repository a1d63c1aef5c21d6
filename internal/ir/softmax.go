package ir

import "cmp"

// Softmax normalises each row of X, a row being the elements that differ only on Axes:
//
//	Y = exp(X − max) / Σ exp(X − max), or with Log, Y = X − max − log Σ exp(X − max)
//
// A row that holds a NaN or +Inf, or only −Inf, gives NaN throughout. Each
// operand has any real type.
type Softmax struct {
	X    Tensor `ir:"in,inplace"`
	Y    Tensor `ir:"out"`
	Axes Axes
	Log  bool
}

// Name implements Op.
func (*Softmax) Name() string { return "softmax" }

func (s *Softmax) check() error {
	shape := s.X.Shape()
	return cmp.Or(s.Axes.checkIn(s.X.Desc), expectReal("x", s.X, shape...), expectReal("y", s.Y, shape...))
}

func (s *Softmax) complete() error {
	defaultLike(s.X, &s.Y)
	return nil
}

// SoftmaxBackward is the gradient of Softmax, from its output:
//
//	DX = Y·(DY − Σ DY·Y), or with Log, DX = DY − exp(Y)·Σ DY
type SoftmaxBackward struct {
	Y    Tensor `ir:"in,inplace"`
	DY   Tensor `ir:"in,inplace"`
	DX   Tensor `ir:"out"`
	Axes Axes
	Log  bool
}

// Name implements Op.
func (*SoftmaxBackward) Name() string { return "softmax-backward" }

func (s *SoftmaxBackward) check() error {
	shape := s.Y.Shape()
	return cmp.Or(s.Axes.checkIn(s.Y.Desc), expectReal("y", s.Y, shape...), expectReal("dy", s.DY, shape...), expectReal("dx", s.DX, shape...))
}

func (s *SoftmaxBackward) complete() error {
	defaultLike(s.Y, &s.DY, &s.DX)
	return nil
}
