package attention

import (
	"math"
	"slices"

	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/expr"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// pass says which operands stay resident in a thread block, and which stream past
// them. Throughout this package, rows and columns are those of the pass's score
// tile, which in the dKdVPass is transposed.
//
//	pass        scores    rows     resident  streamed  accumulators
//	forward     S = QKᵀ   queries  Q         K, V      O
//	dQPass      S = QKᵀ   queries  Q, dO     K, V      dQ
//	dKdVPass    Sᵀ = KQᵀ  keys     K, V      Q, dO     dK, dV
//	rowSumPass  S = QKᵀ   queries  Q         K         none
//
// Resident and streamed operand 0 have Q's head dimension, and operand 1 has V's.
// Accumulator i takes the GEMM with streamed operand i: 0 is dQ or dK, and 1 is O or dV.
type pass uint8

const (
	forward pass = iota
	dQPass
	dKdVPass
	rowSumPass
)

// warpRows is the M of a warp. In every mainloop, scores and outputs are laid out as a ptx.Accumulator.
const warpRows = ptx.AccumulatorRows

// access is how a kernel reads or writes a tensor; its Type is 0 if it does not.
type access struct {
	Type ir.DType
	// Vector says that rows are contiguous, and aligned for the kernel's widest accesses.
	Vector bool
	// PerRow says that an input is broadcast along the columns.
	PerRow bool
}

// config is a kernel that computes BlockM×BlockN scores in each mainloop iteration.
type config struct {
	Pass pass
	// Tier selects the mainloop: wgmma, mma.sync, or for Maxwell FMAs.
	Tier         ptx.Arch
	OperandTypes [4]ir.DType // resident, then streamed
	// HeadDims are rounded up. With FMAs they are only the accumulators' width, and the grid's y covers the rest.
	HeadDims       [2]int
	BlockM, BlockN int
	Stages         int
	Outputs        [2]access
	Bias, DBias    access
	DBiasReduction dBiasReduction
	Dropout        dropout
	DropoutMask    access
	ScoreMod       expr.Program
	ModInputs      []access
	Sinks          ir.DType
	// VarLen says that the columns have a sequence length for each batch element, with padding after it.
	VarLen bool
	AmaxDS bool
	// FusedDQ says that a dKdVPass accumulates dQ too.
	FusedDQ bool
	// IdleWarpgroup says that the last row tile of a backward pass leaves a warpgroup no rows.
	IdleWarpgroup bool
	// SplitKV says that the grid's y splits the keys.
	SplitKV bool
	// TwoRowTiles gives each warp of the mma.sync mainloop twice warpRows.
	TwoRowTiles bool
	// OneStage gives the mma.sync mainloop of a forward pass one tile of K and one of V. Each loads while the other is multiplied.
	OneStage bool
	// InRegisters is how many resident operands the mma.sync mainloop keeps as fragments in registers.
	InRegisters int
	// Overlaid says that they all are, and that the stages then take their shared memory.
	Overlaid bool
	// StagedStats says that the mma.sync mainloop copies the queries' statistics to shared memory with their tiles.
	StagedStats bool
	// Prefetch says that the mma.sync mainloop, lacking cp.async, loads the next streamed tiles into registers.
	Prefetch bool
	// BF16x6 says that the operands are the parts of f32 ones.
	BF16x6 bool
	Cache  cacheConfig
}

func (c config) Name() string {
	return "attention_" + [...]string{"forward", "dq", "dkdv", "rowsum"}[c.Pass] + "_" + mainloopNames[c.Tier]
}

var mainloopNames = map[ptx.Arch]string{ptx.Maxwell: "fma", ptx.Ampere: "mma", ptx.Hopper: "wgmma"}

// residents is the number of resident operands.
func (c config) residents() int {
	if c.Pass == forward || c.Pass == rowSumPass {
		return 1
	}
	return 2
}

// streams is the number of streamed operands.
func (c config) streams() int {
	if c.Pass == rowSumPass {
		return 1
	}
	return 2
}

// modifies says that there is a bias or a score modifier.
func (c config) modifies() bool { return c.Bias.Type != 0 || !c.ScoreMod.Empty() }

// scalesFirst says that S is scaled and biased before the max or LSE is subtracted, not in one
// FMA with that subtraction. It costs an instruction for each score, and suits any magnitude.
func (c config) scalesFirst() bool { return c.Tier == ptx.Maxwell || c.BF16x6 || c.modifies() }

// mainloop loads the operands and issues the GEMMs, with one tier's instructions.
type mainloop interface {
	// run sets up the thread block, and calls consume in the warps that compute.
	run(consume func(warp ptx.Value))
	// waitResident waits for a work tile's resident operands; releaseResident frees them where last holds.
	waitResident(t *workTile)
	releaseResident(last ptx.Value)
	// waitStreamed waits for the next tile of streamed operand i, and releaseStreamed frees it.
	waitStreamed(i int, t *workTile, column ptx.Value)
	releaseStreamed(i int)
	// gemmQK starts scores = resident i · (streamed i)ᵀ: QKᵀ for i = 0 and dO·Vᵀ for 1, or their transposes.
	gemmQK(i int, t *workTile, scores ptx.Accumulator)
	// gemmPV starts acc += a · streamed i: PV, dS·K, dSᵀ·Q or Pᵀ·dO.
	gemmPV(i int, t *workTile, acc ptx.Accumulator, a []ptx.Value)
	// waitGEMMs waits until at most pending GEMMs are in flight.
	waitGEMMs(pending int)
	// columnStat is the address of a statistic of the lane's first query, in a dKdVPass.
	columnStat(which int, t *workTile) ptx.Address
}

// generator holds the state of one kernel's generation.
type generator struct {
	config
	b        *ptx.Builder
	p        *params
	mainloop mainloop
	compute  ptx.Type
	// warp is the index among the warps that compute.
	warp ptx.Value
}

func (c config) Generate(b *ptx.Builder, p *params) {
	g := &generator{config: c, b: b, p: p, compute: kernel.ComputeType(c.OperandTypes[0])}
	switch c.Tier {
	case ptx.Hopper:
		g.mainloop = &wgmmaMainloop{generator: g}
	case ptx.Ampere:
		g.mainloop = &mmaMainloop{generator: g}
	default:
		g.mainloop = &fmaMainloop{generator: g}
	}
	g.mainloop.run(func(warp ptx.Value) {
		switch g.warp = warp; c.Pass {
		case forward:
			g.forward()
		case rowSumPass:
			g.rowSum()
		default:
			g.backward()
		}
	})
}

func (g *generator) float(x float64) ptx.Value { return g.b.Const(g.compute, x) }

func (g *generator) negInf() ptx.Value { return g.float(math.Inf(-1)) }

// toOperandA converts P or dS to the A operand of gemmPV. Packed in pairs, an accumulator has a tensor core's A layout.
func (g *generator) toOperandA(scores ptx.Accumulator) []ptx.Value {
	switch {
	case g.Tier == ptx.Maxwell:
		return scores
	case g.isFP8():
		return packFP8(scores)
	case g.BF16x6:
		return slices.Concat(splitByTruncation(scores)...)
	}
	return kernel.Pack(g.OperandTypes[0], scores...)
}

// quadLane is the lane's index in its quad: the four lanes that hold the same rows.
func (g *generator) quadLane() ptx.Value { return g.b.Thread().And(3) }

// scale is the softmax scale times the given FP8 descale factors.
func (g *generator) scale(descales ...descale) ptx.Value {
	scale := g.b.Param(&g.p.Scale32)
	if g.compute == ptx.F64 {
		scale = g.b.Param(&g.p.Scale64)
	}
	return g.p.Descales.times(scale, descales...)
}

func (g *generator) exp2(x ptx.Value) ptx.Value {
	if g.compute == ptx.F64 {
		return kernel.Apply(expr.Exp, x.Mul(math.Ln2))
	}
	return x.Unary("ex2.approx.ftz")
}

func addTo(totals, terms []ptx.Value) {
	for i, x := range terms {
		totals[i].Set(totals[i].Add(x))
	}
}

func assign(variables, values []ptx.Value) {
	for i, v := range variables {
		v.Set(values[i])
	}
}
