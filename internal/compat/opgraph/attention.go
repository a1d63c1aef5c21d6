package opgraph

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/tenslet/tenslet/internal/ir"
)

// AttentionInputs holds the inputs that forward and backward attention share; see
// ir.AttentionInputs. Softmax statistics are [batch, heads, queries, 1].
type AttentionInputs struct {
	Q, K, V                  *Tensor
	Scale                    Ratio
	QueryLengths, KeyLengths *Tensor
	// With page tables, K and V are paged caches, as in PagedLoad.
	KeyPages, ValuePages *Tensor
	ScoreMod             *ScoreMod
	BlockMask            *Tensor
	// Dropout generates the Bernoulli mask, whose ones keep probabilities.
	Dropout *Random

	// The pattern matcher sets the rest.
	bias, dropoutMask *Tensor
	causal            ir.Causality
	window, diagonal  int
}

func (a *AttentionInputs) inputs() []*Tensor {
	in := []*Tensor{a.Q, a.K, a.V, a.bias, a.dropoutMask, a.BlockMask, a.QueryLengths, a.KeyLengths, a.KeyPages, a.ValuePages}
	if a.Dropout != nil {
		in = append(in, inputs(a.Dropout)...)
	}
	return slices.Concat(in, a.Scale.tensors(), a.ScoreMod.inputs())
}

// hostScale is the by-value part of the scale, which kernels take as an argument.
func (a *AttentionInputs) hostScale() Ratio {
	if i := slices.IndexFunc(a.Scale.numerator, isByValue); i >= 0 {
		return ProductOf(a.Scale.numerator[i])
	}
	return Ratio{}
}

// read translates the inputs, except the FP8 descales.
func (a *AttentionInputs) read(t *translator, forward bool, statistics ...*Tensor) (in ir.AttentionInputs, err error) {
	if err := need("attention", []string{"q", "k", "v"}, a.Q, a.K, a.V); err != nil {
		return in, err
	}
	for _, stats := range present(statistics) {
		if stats.Rank != 4 || stats.Dims[3] != 1 {
			return in, fmt.Errorf("attention: the statistics have shape %v, not [batch, heads, queries, 1]", stats.Shape())
		}
	}
	t.noteLengths(a.QueryLengths, append(statistics, a.Q)...)
	if !forward || !a.readCacheInPlace(t, &in) {
		if in.K, in.V, err = a.keysAndValues(t); err != nil {
			return in, fmt.Errorf("attention: %w", err)
		}
	}
	in = ir.AttentionInputs{
		Q: t.read(a.Q), K: in.K, V: in.V, KVCache: in.KVCache, Bias: t.read(a.bias), DropoutMask: t.read(a.dropoutMask), Scale: ir.Fixed(1),
		Causal: a.causal, Window: a.window, Diagonal: a.diagonal,
		QueryLengths: t.batchLengths(a.QueryLengths, a.Q.Dims[0]), KeyLengths: t.batchLengths(a.KeyLengths, a.Q.Dims[0]),
	}
	if forward && a.isMXFP8(t) {
		in.Q, in.K, in.V = t.convert(in.Q, ir.BF16), t.convert(in.K, ir.BF16), t.convert(in.V, ir.BF16)
	}
	for _, scale := range a.hostScale().numerator {
		in.Scale = t.slot(scale)
	}
	if a.Dropout != nil {
		in.Dropout, in.RNG = ir.Fixed(1-a.Dropout.A), a.Dropout.rng(t)
	}
	if err := cmp.Or(in.ScoresDesc().Validate(), a.applyScoreMod(t, &in)); err != nil {
		return in, fmt.Errorf("attention: %w", err)
	}
	return in, nil
}

// keysAndValues returns K and V unpaged and padded, with the same number of heads.
func (a *AttentionInputs) keysAndValues(t *translator) (k, v ir.Tensor, err error) {
	k, errKeys := a.sequence(t, a.K, a.KeyPages)
	v, errValues := a.sequence(t, a.V, a.ValuePages)
	if err := cmp.Or(errKeys, errValues); err != nil {
		return k, v, err
	} else if a.Q.Rank != 4 || k.Rank != 4 || v.Rank != 4 || a.Q.Dims[1]%k.Dims[1] != 0 || a.Q.Dims[1]%v.Dims[1] != 0 {
		return k, v, fmt.Errorf("q %v, k %v and v %v must have rank 4, and the heads of k and v must divide q's", a.Q.Shape(), k.Shape(), v.Shape())
	}
	if a.KeyPages != nil || a.ValuePages != nil {
		keys := a.pagedKeys(min(k.Dims[2], v.Dims[2]))
		k, v = k.Slice(2, 0, keys), v.Slice(2, 0, keys)
	}
	heads := k.Dims[1]
	for heads%v.Dims[1] != 0 {
		heads += k.Dims[1]
	}
	return t.repeatHeads(k, heads), t.repeatHeads(v, heads), nil
}

func (t *translator) repeatHeads(x ir.Tensor, heads int) ir.Tensor {
	if x.Dims[1] == heads {
		return x
	}
	repeated := t.Graph.Temp(ir.Packed(x.Type, x.Dims[0], heads, x.Dims[2], x.Dims[3]))
	t.Graph.Add(ir.Copy(split(repeated, 1, x.Dims[1]), x.Insert(2, heads/x.Dims[1])))
	return repeated
}

func (a *AttentionInputs) sequence(t *translator, tensor, pages *Tensor) (ir.Tensor, error) {
	if pages != nil {
		return t.paged(tensor, pages, a.KeyLengths)
	}
	t.noteLengths(a.KeyLengths, tensor)
	return t.read(tensor), nil
}

func (t *translator) noteLengths(lengths *Tensor, tensors ...*Tensor) {
	for _, tensor := range present(tensors) {
		t.lengths[tensor.UID] = lengths
	}
}

// batchLengths reads sequence lengths as I32 [batch], broadcasting a single one.
func (t *translator) batchLengths(lengths *Tensor, batch int) ir.Tensor {
	if lengths == nil {
		return ir.Tensor{}
	}
	return t.convert(vector(t.read(lengths)), ir.I32).BroadcastLike(ir.Packed(ir.I32, batch))
}

// vector drops trailing dimensions of 1.
func vector(t ir.Tensor) ir.Tensor {
	for t.Rank > 1 && t.Dims[t.Rank-1] == 1 {
		t = t.At(t.Rank-1, 0)
	}
	return t
}

// squeezeRows views statistics [batch, heads, queries, 1] without the last axis.
func squeezeRows(stats ir.Tensor) ir.Tensor {
	if stats.Rank != 4 || stats.Dims[3] != 1 {
		return stats
	}
	return stats.At(3, 0)
}

// Attention is ir.Attention. Dropout.Y, if set, receives the mask. Of P only the amax is written. As in cuDNN it
// comes from the row sums: the greatest probability, including a sink's, times dropout's scale.
type Attention struct {
	AttentionInputs
	Sinks *Tensor
	Statistics
	O, P ScaledOutput
	// RoundsP says that the graph rounds P to the type of an 8-bit Q.
	RoundsP bool
	// BlockScales are those of Q, K and V in MXFP8, or all nil.
	BlockScales [3]*Tensor
}

func (a *Attention) tensors() (in, out []*Tensor) {
	out = append(a.savedTensors(), a.O.Y, a.O.Amax, a.P.Amax)
	if a.Dropout != nil {
		out = append(out, a.Dropout.Y)
	}
	return slices.Concat(a.inputs(), a.O.inputs(), a.P.inputs(), []*Tensor{a.Sinks}, a.BlockScales[:]), out
}

func (a *Attention) emit(t *translator) error {
	t.noteLengths(a.QueryLengths, a.O.Y)
	in, err := a.read(t, true, a.savedTensors()...)
	if err = cmp.Or(err, need("attention", []string{"o"}, a.O.Y)); err != nil {
		return err
	}
	op, o := &ir.Attention{AttentionInputs: in, Sinks: squeezeRows(t.read(a.Sinks)), QuantizeP: a.RoundsP && in.Q.Type.IsFP8()}, a.O
	var errQ, errV, errO error
	op.DescaleQ, errQ = t.onDevice(a.Scale.div(a.hostScale()))
	op.DescaleV, errV = t.onDevice(o.Descale)
	o.Descale = Ratio{}
	if op.QuantizeP && (o.Amax == nil || o.Amax.Type == ir.F32) { // FP8 kernels scale O themselves
		op.ScaleO, errO = t.onDevice(o.Scale)
		op.AmaxO, o.Scale, o.Amax = t.write(o.Amax), Ratio{}, nil
	}
	var finishO, finishP func() error
	op.O, finishO = o.destination(t, in.Q.Dims[1])
	op.AmaxP, finishP = ScaledOutput{Amax: a.P.Amax, Descale: a.P.Descale.div(a.keepProbability())}.amax(t)
	finishStatistics := a.statisticsOf(t, op)
	t.Graph.Add(op)
	if err = cmp.Or(errQ, errV, errO, finishO(), finishP(), finishStatistics()); err == nil && a.Dropout != nil && a.Dropout.Y != nil {
		err = a.Dropout.emit(t)
	}
	return err
}

// AttentionBackward is ir.AttentionBackward. If InverseSum is set, Stats holds the row maxima. Of DS only the amax is written.
type AttentionBackward struct {
	AttentionInputs
	O, DO, Stats, InverseSum *Tensor
	DQ, DK, DV, DS           ScaledOutput
	DBias                    *Tensor
	Sinks, DSinks            *Tensor

	// These multiply DO·Vᵀ and rowsum(DO∘O).
	descaleDP, descaleDelta Ratio
}

func (a *AttentionBackward) tensors() (in, out []*Tensor) {
	in = slices.Concat(a.inputs(), []*Tensor{a.O, a.DO, a.Stats, a.InverseSum, a.Sinks}, a.descaleDP.tensors(), a.descaleDelta.tensors())
	out = []*Tensor{a.DBias, a.DSinks}
	for _, s := range []ScaledOutput{a.DQ, a.DK, a.DV, a.DS} {
		in, out = append(in, s.inputs()...), append(out, s.Y, s.Amax)
	}
	return in, out
}

// CheckBackward refuses a score modifier with a derivative other than 1, since cuDNN's backward operation has no subgraph for it.
func (a *AttentionInputs) CheckBackward() error {
	if !a.ScoreMod.isAdditive() {
		return unsupportedf("the SDPA backward operation takes a subgraph that only adds to the scores and masks them")
	}
	return nil
}

func (a *AttentionBackward) emit(t *translator) error {
	t.noteLengths(a.QueryLengths, a.O, a.DO, a.DQ.Y)
	t.noteLengths(a.KeyLengths, a.DK.Y, a.DV.Y)
	in, err := a.read(t, false, a.Stats, a.InverseSum)
	if err = cmp.Or(err, need("attention backward", []string{"stats", "o", "do", "dq", "dk", "dv"}, a.Stats, a.O, a.DO, a.DQ.Y, a.DK.Y, a.DV.Y)); err != nil {
		return err
	}
	op := &ir.AttentionBackward{AttentionInputs: in, O: t.read(a.O), DO: t.read(a.DO), LogSumExp: squeezeRows(t.read(a.Stats)), DBias: t.write(a.DBias)}
	if a.InverseSum != nil {
		op.LogSumExp, op.Max, op.InverseSum = ir.Tensor{}, op.LogSumExp, squeezeRows(t.read(a.InverseSum))
	}
	// The fused operation multiplies DQ by DescaleK but not DescaleQ, and DK the other way round.
	dq, dk, ds, onDevice := a.DQ, a.DK, a.DS, a.Scale.div(a.hostScale())
	descaleK := onDevice.common(dq.Descale.mul(onDevice))
	descaleQ := onDevice.div(descaleK)
	dq.Descale, dk.Descale, ds.Descale = dq.Descale.mul(descaleQ), dk.Descale.mul(descaleK), ds.Descale.div(a.hostScale())
	var errs [4]error
	op.DescaleQ, errs[0] = t.onDevice(descaleQ)
	op.DescaleK, errs[1] = t.onDevice(descaleK)
	op.DescaleV, errs[2] = t.onDevice(a.descaleDP)
	op.DescaleO, errs[3] = t.onDevice(a.descaleDelta)
	var finish [4]func() error
	op.DQ, finish[0] = dq.destination(t, in.Q.Dims[1])
	op.DK, finish[1] = dk.destination(t, in.K.Dims[1])
	op.DV, finish[2] = a.DV.destination(t, in.V.Dims[1])
	op.AmaxDS, finish[3] = ds.amax(t)
	t.Graph.Add(op)
	if err = cmp.Or(cmp.Or(errs[:]...), finish[0](), finish[1](), finish[2](), finish[3]()); err != nil || a.DSinks == nil {
		return err
	}
	return (&sinkGradient{sinks: a.Sinks, stats: a.Stats, o: a.O, do: a.DO, lengths: a.QueryLengths, y: a.DSinks}).emit(t)
}
