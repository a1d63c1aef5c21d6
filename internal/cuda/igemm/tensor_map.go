package igemm

import (
	"errors"
	"fmt"
	"slices"

	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/ir"
)

// swizzleBytes is the length of a swizzled row of shared memory, and so of a k-tile. tmaKernel halves it for a short K.
const swizzleBytes = 128

// tmaTensor is an operand as a TMA tensor map describes it: its axes innermost first, and for im2col its filter offsets.
type tmaTensor struct {
	tensor *ir.Tensor
	axes   []axis
	// mnMajor says that the stride-1 axis is M or N, not K.
	mnMajor      bool
	maxBoxExtent int // see tmaLoad
	overhang     int // see gpu.TensorLayout

	// For im2col: the filter offsets, the bounding box's corners, and the traversal strides.
	taps                []affine
	lower, upper, steps []int
}

// tmaOperand chooses tiled or im2col mode for operand A (dimM) or B (dimN).
func (g *gemm) tmaOperand(o operand, dim gemmDim) (tmaTensor, error) {
	build := g.tmaTiled
	if len(o.predicatedAxes()) > 0 && o.axes[0].at.coeff[dimK][0] == 0 {
		build = g.tmaIm2col
	}
	m, err := build(o, dim)
	if err != nil {
		return m, err
	}
	if m.mnMajor {
		if m.maxBoxExtent = swizzleBytes / 2; m.taps != nil {
			m.maxBoxExtent = g.im2colBoxChannels(dim)
		}
	} else if len(o.predicatedAxes()) > 0 && m.taps == nil {
		m.maxBoxExtent = tapBoxChannels(g.innerSize(dim))
	}
	if m.mnMajor && o.tensor.Type.Size() != 2 {
		return m, fmt.Errorf("wgmma reads %v only K-major", o.tensor.Type)
	}
	return m, m.check()
}

// narrowBoxChannels are the 16-bit channels in half a row.
const narrowBoxChannels = swizzleBytes / 4

// im2colBoxChannels is the channels in a box of a wgrad's image. TMA is slow to fill a row that is partly out of bounds.
func (g *gemm) im2colBoxChannels(dim gemmDim) int {
	if g.innerSize(dim) <= narrowBoxChannels {
		return narrowBoxChannels
	}
	return 2 * narrowBoxChannels
}

// tapBoxChannels is the channels in a box, for a wgrad whose tile is one box for each filter tap.
func tapBoxChannels(channels int) int {
	if (channels-1)%64 < 32 {
		return 32
	}
	return 64
}

// tmaTiled takes a box over mode 0 of dim and mode 0 of K, one of which must have stride 1.
func (g *gemm) tmaTiled(o operand, dim gemmDim) (tmaTensor, error) {
	m := tmaTensor{tensor: o.tensor, axes: o.axes}
	var err error
	if len(o.predicatedAxes()) == 0 {
		if m.axes, err = g.flatten(m.axes, dim); err != nil {
			return m, err
		}
	}
	if g.pixelsInK {
		if m.axes, err = g.flatten(m.axes, dimK); err != nil {
			return m, err
		}
	}
	axisMN, axisK := axisOf(m.axes, dim), axisOf(m.axes, dimK)
	if m.mnMajor = !m.axes[axisK].unitStride() || m.axes[axisK].size == 1 && m.axes[axisMN].stride == 1; m.mnMajor {
		return m, m.arrange(axisMN, axisK)
	}
	return m, m.arrange(axisK, axisMN)
}

// withRaggedK gives an MN-major matrix its K twice, so that TMA can clip a box anywhere along it: as an
// axis of one k-tile, and as a third whose index is the k-tile's start. tmaBlock.boxAlongK gives both indices.
// Together they reach up to a k-tile past the tensor, where no box goes; a tighter map could not clip a group at both ends.
func (m *tmaTensor) withRaggedK(tileK int) error {
	if !m.mnMajor {
		return fmt.Errorf("TMA cannot start a group at any K of %v, which has stride 1", m.tensor.Desc)
	}
	m.axes = append(m.axes, m.axes[1])
	m.axes[1].size, m.overhang = tileK, (tileK-1)*m.axes[1].stride*m.tensor.Type.Size()
	return m.check()
}

func (a axis) unitStride() bool { return a.stride == 1 || a.size == 1 }

// axisOf finds the axis that mode 0 of a dimension indexes.
func axisOf(axes []axis, dim gemmDim) int {
	return slices.IndexFunc(axes, func(a axis) bool { return a.at.coeff[dim][0] != 0 })
}

// arrange puts the box's two axes first, and drops broadcast axes.
func (m *tmaTensor) arrange(inner, other int) error {
	if !m.axes[inner].unitStride() {
		return fmt.Errorf("neither axis of the matrix %v has stride 1", m.tensor.Desc)
	}
	axes := append(make([]axis, 0, len(m.axes)), m.axes[inner], m.axes[other])
	for i, a := range m.axes {
		if i != inner && i != other && (a.predicated || a.stride != 0 && (a.size > 1 || a.at.dependsOn(dimK))) {
			axes = append(axes, a)
		}
	}
	m.axes = axes
	return nil
}

// flatten merges the axes that a dimension's modes index into one, which the dimension's linear index addresses.
func (g *gemm) flatten(axes []axis, dim gemmDim) ([]axis, error) {
	if len(g.shape[dim]) == 1 {
		return axes, nil
	}
	whole := axis{size: 1, stride: 1}
	for pos, size := range g.shape[dim] {
		d := mode{dim, pos}
		i := slices.IndexFunc(axes, func(a axis) bool { return a.at == coordOf(d) && a.size == size })
		if i >= 0 && whole.size == 1 {
			whole.stride = axes[i].stride
		}
		if i < 0 || size > 1 && axes[i].stride != whole.stride*whole.size {
			return nil, errUneven
		}
		whole.at, whole.size = whole.at.plus(whole.size, d), whole.size*size
	}
	return append(slices.DeleteFunc(slices.Clone(axes), func(a axis) bool { return a.at.dependsOn(dim) }), whole), nil
}

var errUneven = errors.New("the pixels are not evenly spaced in memory")

// tmaIm2col splits each spatial index into a base pixel, which TMA's im2col mode traverses, and a filter offset.
func (g *gemm) tmaIm2col(o operand, dim gemmDim) (tmaTensor, error) {
	image, channel, spatial := o.axes[0], o.axes[1], slices.Clone(o.axes[2:])
	slices.Reverse(spatial)
	pixels, channels := dim, dimK
	if g.pixelsInK {
		pixels, channels = dimK, dim
	}
	if channel.stride != 1 || channel.at.coeff[channels][0] != 1 {
		return tmaTensor{}, fmt.Errorf("the channels of %v do not have stride 1", o.tensor.Desc)
	}
	m := tmaTensor{tensor: o.tensor, mnMajor: pixels == dimK, axes: append(make([]axis, 0, len(o.axes)), channel), steps: []int{1}}
	for pos, a := range spatial {
		step := a.at.coeff[pixels][pos]
		tap := a.at.plus(-step, mode{pixels, pos})
		lower, furthest := g.valueRange(tap)
		tap.constant -= lower
		a.at = affine{constant: lower}.plus(step, mode{pixels, pos})
		m.axes, m.taps, m.steps = append(m.axes, a), append(m.taps, tap), append(m.steps, step)
		m.lower, m.upper = append(m.lower, lower), append(m.upper, lower+(g.shape[pixels][pos]-1)*step-(a.size-1))
		if limit := 1 << (16 / len(spatial)); furthest-lower >= limit {
			return m, fmt.Errorf("a filter that spans %d is more than im2col's %d", furthest-lower+1, limit)
		}
	}
	m.axes, m.steps = append(m.axes, image), append(m.steps, 1)
	return m, nil
}

// tmaResult describes the result, or an input of the epilogue, for TMA to move in M × N boxes. mnMajor says that it is M-major.
func (g *gemm) tmaResult(o operand) (tmaTensor, error) {
	m := tmaTensor{tensor: o.tensor, axes: o.axes}
	if len(g.out.predicatedAxes()) > 0 || g.unpadded != [numDims]int{dimK: g.unpadded[dimK]} {
		return m, errUneven
	}
	var err error
	for _, dim := range []gemmDim{dimM, dimN} {
		if m.axes, err = g.flatten(m.axes, dim); err != nil {
			return m, err
		}
		// TMA clips a partial tile only at the end of an axis.
		if a := m.axes[axisOf(m.axes, dim)]; a.size != g.size(dim) || a.at.coeff[dim][0] != 1 {
			return m, errUneven
		}
	}
	inner, other := axisOf(m.axes, dimN), axisOf(m.axes, dimM)
	if m.mnMajor = !m.axes[inner].unitStride() && o.tensor.Type.Size() == 2 && g.ragged != dimM; m.mnMajor {
		inner, other = other, inner
	}
	if err := m.arrange(inner, other); err != nil {
		return m, err
	}
	if bytes := m.axes[0].size * m.tensor.Type.Size(); bytes%ir.VectorBytes != 0 {
		return m, fmt.Errorf("TMA would round a row of %d bytes up to a multiple of 16", bytes)
	}
	return m, m.check()
}

// tmaSource finds an input of the epilogue that TMA can load with the result's boxes. It returns its slot in the formula, or 0.
func (g *gemm) tmaSource(result *tmaTensor) (slot int, source *tmaTensor) {
	for i, in := range g.inputs {
		if offset := in.offset(); g.ragged == dimM || in.tensor.Type.Size() != result.tensor.Type.Size() || !offset.dependsOn(dimM) || !offset.dependsOn(dimN) {
			continue
		}
		m, err := g.tmaResult(in)
		if err == nil && slices.EqualFunc(m.axes, result.axes, func(a, b axis) bool { return a.at == b.at }) {
			return 1 + i, &m
		}
	}
	return 0, nil
}

// check tests TMA's limits.
func (m *tmaTensor) check() error {
	if !m.tensor.Aligned() {
		return fmt.Errorf("%v is not at a multiple of 16 bytes", m.tensor.Desc)
	}
	// A box starts at a multiple of 16 bytes too. Tiles do; groups may not.
	for _, step := range m.axes[0].at.coeff[dimBatch] {
		if step*m.tensor.Type.Size()%16 != 0 && step < m.axes[0].size {
			return fmt.Errorf("a group of %d channels is not a multiple of 16 bytes", step)
		}
	}
	layout := m.layout(swizzleBytes, 8)
	return layout.Check()
}

// layout is the tensor map for boxes of so many rows of rowBytes.
func (m *tmaTensor) layout(rowBytes, rows int) gpu.TensorLayout {
	size := m.tensor.Type.Size()
	l := gpu.TensorLayout{ElementBytes: size, Swizzle: rowBytes, Box: []int{rowBytes / size, rows}, ElementStrides: m.steps, LowerCorner: m.lower, UpperCorner: m.upper}
	l.OverhangBytes = m.overhang
	for i, a := range m.axes {
		stride := a.stride * size
		if a.size == 1 {
			stride = 16 // never used, but checked
		}
		l.Dims, l.StrideBytes = append(l.Dims, a.size), append(l.StrideBytes, stride)
		if i >= 2 && m.taps == nil {
			l.Box = append(l.Box, 1)
		}
	}
	return l
}

// addTo appends the maps of the coordinates and then of the filter offsets to the table, and returns the first's number.
func (m *tmaTensor) addTo(table *indexTable) int {
	first := table.maps
	for _, a := range m.axes {
		table.add(a.at, 0)
	}
	for _, tap := range m.taps {
		table.add(tap, 0)
	}
	return first
}
