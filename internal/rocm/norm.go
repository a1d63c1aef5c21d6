package rocm

import (
	"cmp"
	"errors"
	"fmt"
	"math/bits"

	"github.com/ebitengine/purego"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/rocm/amd"
)

// doubles holds the functions that have doubles among their arguments, which a plain call cannot pass.
type doubles struct {
	train func(handle uintptr, mode int32, alpha, beta, xDesc, x, yDesc, y, desc, scale, bias uintptr, momentum float64,
		runningMean, runningVariance uintptr, epsilon float64, mean, invStd uintptr) int32
	trainBackward func(handle uintptr, mode int32, alphaData, betaData, alphaParameters, betaParameters, xDesc, x, dyDesc, dy, dxDesc, dx,
		desc, scale, dScale, dBias uintptr, epsilon float64, mean, invStd uintptr) int32
	setLRN func(desc uintptr, mode int32, size uint32, alpha, beta, k float64) int32
}

func bindDoubles(l *amd.Library) (d doubles) {
	purego.RegisterFunc(&d.train, l.Func("miopenBatchNormalizationForwardTraining").Address)
	purego.RegisterFunc(&d.trainBackward, l.Func("miopenBatchNormalizationBackward").Address)
	purego.RegisterFunc(&d.setLRN, l.Func("miopenSetLRNDescriptor").Address)
	return d
}

var (
	singleOrHalf = []ir.DType{ir.F32, ir.F16}
	singleOnly   = []ir.DType{ir.F32}
)

// checkBatchAxes requires statistics for each channel, of more than one element, and parameters shaped as they are.
func checkBatchAxes(x ir.Desc, axes ir.Axes, parameters ...ir.Tensor) error {
	if x.Rank < 2 || axes != ir.AxesFrom(0, x.Rank)&^ir.AxesOf(1) || axes.Count(x) < 2 {
		return fmt.Errorf("axes [%v] of shape %v are not a batch norm's", axes, x.Shape())
	}
	for _, p := range parameters {
		if !p.Present() || !p.SameShape(axes.Reduced(x)) {
			return errors.New("it needs each of its parameters, one for each channel")
		}
	}
	return checkPacked(singleOnly, parameters...)
}

// batchDescs describes x as [N, C, H, W], and its parameters.
func (o *objects) batchDescs(x ir.Desc) (data, parameters uintptr) {
	n, c, width := x.Dims[0], x.Dims[1], 1
	if x.Rank > 3 {
		width = x.Dims[x.Rank-1]
	}
	return o.tensor(ir.Packed(x.Type, n, c, x.Count()/n/c/width, width)), o.tensor(ir.Packed(ir.F32, 1, c, 1, 1))
}

const spatialMode = 1

func checkBatchNorm(n *ir.Norm) error {
	if n.RMS || n.Addend.Present() || !n.Program.Empty() || n.Mean.Present() != n.InvStd.Present() {
		return errors.New("it has no RMS form, addend or epilogue, and saves both statistics or neither")
	}
	return cmp.Or(checkBatchAxes(n.X.Desc, n.Axes, n.Scale, n.Bias), checkPacked(singleOrHalf, n.X, n.Y),
		checkPacked(singleOnly, n.Mean, n.InvStd, n.RunningMean, n.RunningVariance, n.NextMean, n.NextVariance))
}

func (m *miopen) batchNorm(o *objects, n *ir.Norm) call {
	data, parameters := o.batchDescs(n.X.Desc)
	return func(s *Stream, f *backend.Frame) error {
		// MIOpen updates the running statistics where they lie.
		for _, pair := range [...][2]*ir.Tensor{{&n.NextMean, &n.RunningMean}, {&n.NextVariance, &n.RunningVariance}} {
			if next, old := f.Pointer(pair[0]), f.Pointer(pair[1]); next != old {
				if err := s.copy(next, old, pair[0].Bytes(), deviceToDevice); err != nil {
					return err
				}
			}
		}
		return o.library.Check("miopenBatchNormalizationForwardTraining", m.train(m.handle, spatialMode, one, zero, data, address(f, &n.X), data, address(f, &n.Y),
			parameters, address(f, &n.Scale), address(f, &n.Bias), f.Scalar(n.Momentum), address(f, &n.NextMean), address(f, &n.NextVariance),
			f.Scalar(n.Epsilon), address(f, &n.Mean), address(f, &n.InvStd)))
	}
}

func checkBatchNormBackward(n *ir.NormBackward) error {
	if n.RMS || n.Addend.Present() || !n.DX.Present() {
		return errors.New("it has no RMS form or addend, and always writes dx")
	}
	return cmp.Or(checkBatchAxes(n.X.Desc, n.Axes, n.Scale, n.DScale, n.DBias), checkPacked(singleOrHalf, n.X, n.DY, n.DX), checkPacked(singleOnly, n.Mean, n.InvStd))
}

func (m *miopen) batchNormBackward(o *objects, n *ir.NormBackward) call {
	data, parameters := o.batchDescs(n.X.Desc)
	return func(_ *Stream, f *backend.Frame) error {
		return o.library.Check("miopenBatchNormalizationBackward", m.trainBackward(m.handle, spatialMode, one, zero, one, zero,
			data, address(f, &n.X), data, address(f, &n.DY), data, address(f, &n.DX), parameters, address(f, &n.Scale),
			address(f, &n.DScale), address(f, &n.DBias), f.Scalar(n.Epsilon), address(f, &n.Mean), address(f, &n.InvStd)))
	}
}

func checkRun(axes ir.Axes) error {
	if run := axes >> bits.TrailingZeros8(uint8(axes)); run&(run+1) != 0 {
		return fmt.Errorf("axes [%v] are not neighbours", axes)
	}
	return nil
}

// rows describes a packed tensor with a run of its axes as the channels.
func (o *objects) rows(d ir.Desc, axes ir.Axes) uintptr {
	before := ir.Axes(1<<bits.TrailingZeros8(uint8(axes)) - 1).Count(d)
	return o.tensor(ir.Packed(d.Type, before, axes.Count(d), d.Count()/before/axes.Count(d), 1))
}

const channelMode = 1

func softmaxAlgorithm(log bool) uintptr { return map[bool]uintptr{false: 1, true: 2}[log] }

func checkSoftmax(s *ir.Softmax) error {
	return cmp.Or(checkRun(s.Axes), checkPacked(singleOrHalf, s.X, s.Y))
}

func (m *miopen) softmax(o *objects, s *ir.Softmax) call {
	d, algorithm := o.rows(s.X.Desc, s.Axes), softmaxAlgorithm(s.Log)
	return func(_ *Stream, f *backend.Frame) error {
		return o.library.Call("miopenSoftmaxForward_V2", m.handle, one, d, address(f, &s.X), zero, d, address(f, &s.Y), algorithm, channelMode)
	}
}

func checkSoftmaxBackward(s *ir.SoftmaxBackward) error {
	return cmp.Or(checkRun(s.Axes), checkPacked(singleOrHalf, s.Y, s.DY, s.DX))
}

func (m *miopen) softmaxBackward(o *objects, s *ir.SoftmaxBackward) call {
	d, algorithm := o.rows(s.Y.Desc, s.Axes), softmaxAlgorithm(s.Log)
	return func(_ *Stream, f *backend.Frame) error {
		return o.library.Call("miopenSoftmaxBackward_V2", m.handle, one, d, address(f, &s.Y), d, address(f, &s.DY), zero, d, address(f, &s.DX), algorithm, channelMode)
	}
}
