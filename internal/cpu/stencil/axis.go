package stencil

import (
	"slices"

	"github.com/tenslet/tenslet/internal/ir"
)

// axis says which inputs and taps each output has along one spatial axis.
type axis struct {
	segments []segment
	// From one output of a segment to the next, its position moves by outStep and its inputs' by inStep.
	outStep, inStep int
	// From one tap to the next, the filter's position moves by tapStep and the input's by inPerTap.
	tapStep, inPerTap int
	inputs            int
	// checksBounds says that each phase is one segment, with all its outputs and taps, and that the kernel skips the padding.
	checksBounds bool
}

// segment is count outputs, from out, that padding clips alike: they have taps taps, from the filter's position tap. in is the first input.
type segment struct{ out, count, in, tap, taps int }

// interval is count positions from start.
type interval struct{ start, count int }

func ceilDivide(a, b int) int { return floorDivide(a+b-1, b) }

func floorDivide(a, b int) int {
	if a < 0 {
		a -= b - 1
	}
	return a / b
}

// forwardAxis is for fprop, whose outputs are y.
func forwardAxis(w *ir.Window, i, size, inputs, outputs int) axis {
	stride, dilation := w.Stride[i], w.Dilation[i]
	a := axis{outStep: 1, inStep: stride, tapStep: 1, inPerTap: dilation, inputs: inputs}
	for out := range outputs {
		start := out*stride - w.Pad[i]
		first, end := max(ceilDivide(-start, dilation), 0), min(ceilDivide(inputs-start, dilation), size)
		a.add(segment{out, 1, start + first*dilation, first, end - first})
	}
	return a
}

// backwardAxis is for dgrad, whose outputs are dx, gathered from the windows
// that cover them. Each phase of the stride has its own segments, so no tap is wasted.
func backwardAxis(w *ir.Window, i, size, windows, outputs int) axis {
	stride, dilation := w.Stride[i], w.Dilation[i]
	common := stride
	for rest := dilation; rest != 0; {
		common, rest = rest, common%rest
	}
	a := axis{outStep: stride, inStep: 1, tapStep: stride / common, inPerTap: -dilation / common, inputs: windows}
	for phase := range min(stride, outputs) {
		tap := 0
		for tap < min(size, a.tapStep) && (phase+w.Pad[i]-tap*dilation)%stride != 0 {
			tap++
		}
		taps := 0
		if tap < min(size, a.tapStep) {
			taps = ceilDivide(size-tap, a.tapStep)
		}
		for out := phase; out < outputs; out += stride {
			latest := (out + w.Pad[i] - tap*dilation) / stride
			first, end := max(ceilDivide(latest-windows+1, -a.inPerTap), 0), min(floorDivide(latest, -a.inPerTap)+1, taps)
			a.add(segment{out, 1, latest + first*a.inPerTap, tap + first*a.tapStep, end - first})
		}
	}
	// Taps are taken in reverse, so that their inputs ascend.
	for i := range a.segments {
		if s := &a.segments[i]; s.taps > 0 {
			s.in, s.tap = s.in+(s.taps-1)*a.inPerTap, s.tap+(s.taps-1)*a.tapStep
		}
	}
	a.inPerTap, a.tapStep = -a.inPerTap, -a.tapStep
	return a
}

func (a *axis) add(s segment) {
	if s.taps <= 0 {
		s = segment{out: s.out, count: 1}
	}
	if n := len(a.segments); n > 0 {
		if last := &a.segments[n-1]; last.tap == s.tap && last.taps == s.taps && last.out+last.count*a.outStep == s.out {
			last.count++
			return
		}
	}
	a.segments = append(a.segments, s)
}

// mergeSegments makes one segment of each phase, for a filter of the given size, if the sliding-window kernels can take it.
func (a *axis) mergeSegments(size, outputs int) {
	if size < 3 || a.outStep > 2 || a.inStep > 2 || a.inPerTap != 1 || max(a.tapStep, -a.tapStep) != a.outStep {
		return
	}
	var merged []segment
	for phase := range min(a.outStep, outputs) {
		some := slices.IndexFunc(a.segments, func(s segment) bool { return s.taps > 0 && s.out%a.outStep == phase })
		if some < 0 {
			return
		}
		s := a.segments[some]
		before, after := s.tap/a.outStep, (size-1-s.tap)/a.outStep
		if a.tapStep < 0 {
			before, after = after, before
		}
		merged = append(merged, segment{
			phase, ceilDivide(outputs-phase, a.outStep), s.in - s.out/a.outStep*a.inStep - before, s.tap - before*a.tapStep, before + 1 + after,
		})
	}
	a.segments, a.checksBounds = merged, true
}

// splitPhases groups the outputs of a dilated filter at stride 1 by their remainder modulo the dilation.
// Neighbours in a segment then share their inputs, as the sliding-window kernels need. Fewer than 5 taps do not repay it.
func (a *axis) splitPhases() {
	dilation := a.inPerTap
	if a.outStep != 1 || a.inStep != 1 || dilation == 1 || a.maxTaps() < 5 || a.segments[0].count < 4*dilation {
		return
	}
	var phases []segment
	for _, s := range a.segments {
		for phase := range min(dilation, s.count) {
			phases = append(phases, segment{s.out + phase, ceilDivide(s.count-phase, dilation), s.in + phase, s.tap, s.taps})
		}
	}
	a.segments, a.outStep, a.inStep = phases, dilation, dilation
}

// flip reverses the filter, which has the given size.
func (a *axis) flip(size int) {
	a.tapStep = -a.tapStep
	for i := range a.segments {
		a.segments[i].tap = size - 1 - a.segments[i].tap
	}
}

// clip keeps the part of s whose outputs lie within an interval. Its count may be 0 or less.
func (a *axis) clip(s segment, within interval) segment {
	skipped, end := within.start-s.out, within.start+within.count-s.out
	if a.outStep > 1 {
		skipped, end = ceilDivide(skipped, a.outStep), ceilDivide(end, a.outStep)
	}
	skipped = max(skipped, 0)
	return segment{s.out + skipped*a.outStep, min(s.count, end) - skipped, s.in + skipped*a.inStep, s.tap, s.taps}
}

// inputRange returns the inputs that some outputs read.
func (a *axis) inputRange(outputs interval) interval {
	low, high := ir.MaxElements, -1
	for _, s := range a.segments {
		if s = a.clip(s, outputs); s.count > 0 && s.taps > 0 {
			low, high = min(low, s.in), max(high, s.in+(s.count-1)*a.inStep+(s.taps-1)*a.inPerTap)
		}
	}
	if low, high = max(low, 0), min(high, a.inputs-1); high < low {
		return interval{}
	}
	return interval{low, high - low + 1}
}

// maxTaps is the greatest number of taps that an output has.
func (a *axis) maxTaps() int {
	most := 0
	for _, s := range a.segments {
		most = max(most, s.taps)
	}
	return most
}
