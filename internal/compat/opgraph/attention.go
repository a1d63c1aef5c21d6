package opgraph

import (
	"cmp"
	"fmt"

	"github.com/tenslet/tenslet/internal/ir"
)

// Attending is what attention and its gradient share; see ir.AttentionInputs.
// Without a Scale it is 1. Statistics are [batch, heads, queries, 1].
type Attending struct {
	Q, K, V, Scale, Bias     *Tensor
	QueryLengths, KeyLengths *Tensor
	// With their tables, K and V are the caches of a PagedLoad.
	KeyPages, ValuePages *Tensor
	Causal               ir.Causality
	Window               int

	// dropout is the Bernoulli node whose ones are the kept weights.
	dropout *Random
}

func (a *Attending) inputs() []*Tensor {
	in := []*Tensor{a.Q, a.K, a.V, a.Scale, a.Bias, a.QueryLengths, a.KeyLengths, a.KeyPages, a.ValuePages}
	if a.dropout != nil {
		in = append(in, inputs(a.dropout)...)
	}
	return in
}

func (a *Attending) read(t *translator, stats *Tensor) (in ir.AttentionInputs, err error) {
	if err := need("attention", []string{"q", "k", "v"}, a.Q, a.K, a.V); err != nil {
		return in, err
	}
	if stats != nil && (stats.Rank != 4 || stats.Dims[3] != 1) {
		return in, fmt.Errorf("attention: the statistics have shape %v, not [batch, heads, queries, 1]", stats.Shape())
	}
	t.noteLengths(a.QueryLengths, a.Q, stats)
	k, errKeys := a.sequence(t, a.K, a.KeyPages)
	v, errValues := a.sequence(t, a.V, a.ValuePages)
	if err := cmp.Or(errKeys, errValues); err != nil {
		return in, fmt.Errorf("attention: %w", err)
	}
	if a.KeyPages != nil || a.ValuePages != nil { // whose last page may not be full
		keys := min(k.Dims[2], v.Dims[2])
		k, v = k.Slice(2, 0, keys), v.Slice(2, 0, keys)
	}
	in = ir.AttentionInputs{
		Q: t.read(a.Q), K: k, V: v, Bias: t.read(a.Bias), Scale: ir.Fixed(1), Causal: a.Causal, Window: a.Window,
		QueryLengths: vector(t.read(a.QueryLengths)), KeyLengths: vector(t.read(a.KeyLengths)),
	}
	if a.Scale != nil && a.Scale.ByValue {
		in.Scale = t.slot(a.Scale)
	} else if a.Scale != nil {
		in.DescaleQ = t.as(t.read(a.Scale), ir.F32)
	}
	if a.dropout != nil {
		in.Dropout, in.Draws = ir.Fixed(1-a.dropout.A), a.dropout.draws(t)
	}
	return in, nil
}

func (a *Attending) sequence(t *translator, port, pages *Tensor) (ir.Tensor, error) {
	if pages != nil {
		return t.paged(port, pages, a.KeyLengths)
	}
	t.noteLengths(a.KeyLengths, port)
	return t.read(port), nil
}

func (t *translator) noteLengths(lengths *Tensor, ports ...*Tensor) {
	for _, port := range present(ports) {
		t.lengths[port.UID] = lengths
	}
}

// vector drops the dimensions of 1 after the first.
func vector(t ir.Tensor) ir.Tensor {
	for t.Rank > 1 && t.Dims[t.Rank-1] == 1 {
		t = t.At(t.Rank-1, 0)
	}
	return t
}

func rows(stats ir.Tensor) ir.Tensor {
	if !stats.Present() {
		return stats
	}
	return stats.At(3, 0)
}

// Attention is ir.Attention. Stats takes each row's ln Σ exp.
type Attention struct {
	Attending
	O, Stats *Tensor
}

func (a *Attention) ports() (in, out []*Tensor) { return a.inputs(), []*Tensor{a.O, a.Stats} }

func (a *Attention) emit(t *translator) error {
	t.noteLengths(a.QueryLengths, a.O)
	in, err := a.read(t, a.Stats)
	if err == nil {
		t.Graph.Add(&ir.Attention{AttentionInputs: in, O: t.write(a.O), LogSumExp: rows(t.write(a.Stats))})
	}
	return err
}

// AttentionBackward is ir.AttentionBackward.
type AttentionBackward struct {
	Attending
	O, DO, Stats      *Tensor
	DQ, DK, DV, DBias *Tensor
}

func (a *AttentionBackward) ports() (in, out []*Tensor) {
	return append(a.inputs(), a.O, a.DO, a.Stats), []*Tensor{a.DQ, a.DK, a.DV, a.DBias}
}

func (a *AttentionBackward) emit(t *translator) error {
	t.noteLengths(a.QueryLengths, a.O, a.DO, a.DQ)
	t.noteLengths(a.KeyLengths, a.DK, a.DV)
	in, err := a.read(t, a.Stats)
	if err = cmp.Or(err, need("attention backward", []string{"stats"}, a.Stats)); err == nil {
		t.Graph.Add(&ir.AttentionBackward{
			AttentionInputs: in, O: t.read(a.O), DO: t.read(a.DO), LogSumExp: rows(t.read(a.Stats)),
			DQ: t.write(a.DQ), DK: t.write(a.DK), DV: t.write(a.DV), DBias: t.write(a.DBias), ScaleDQ: in.DescaleQ,
		})
	}
	return err
}
