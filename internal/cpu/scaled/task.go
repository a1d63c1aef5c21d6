package scaled

import (
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/block"
	"github.com/tenslet/tenslet/internal/cpu/gemm"
	"github.com/tenslet/tenslet/internal/cpu/isa"
	"github.com/tenslet/tenslet/internal/cpu/pack"
	"github.com/tenslet/tenslet/internal/cpu/ukernel"
	"github.com/tenslet/tenslet/internal/cpu/workers"
	"github.com/tenslet/tenslet/internal/ir"
)

const (
	// maxUnpackedRows is the most float rows for which unpacking the weights again for each tile beats widening them once.
	maxUnpackedRows = 2 * widenedRows
	// maxMC rows and maxNC columns of accumulators are stored at once.
	maxMC, maxNC = 144, 256
)

// kernel is a product divided into tasks of mc rows and taskN columns. mc does not depend on the number of threads.
type kernel struct {
	*product
	output *gemm.Output
	// zeroRows locates a row's zero point.
	zeroRows          pack.Space
	mr, mc, nc, taskN int
	// aDepth elements of a quantised row share a scale.
	aDepth     int
	dotVariant int
	// The offsets in scratch memory, and the bytes in a row of each.
	floats, integers, terms, panel, c, temp int
	floatRow, integerRow, termsRow, cRow    int
	scratch                                 block.Layout
}

func newKernel(p *product, threads int) *kernel {
	k := &kernel{product: p, mr: 4, aDepth: p.depth, dotVariant: p.variant(), output: gemm.NewOutput(p.uk, p.op, p.op.Accumulator(), p.rowAxes, p.columnAxes)}
	k.floatRow, k.integerRow = block.OddLines(4*p.paddedK()), p.paddedK()
	switch {
	case p.mode == widened:
		k.mr, k.integerRow = ukernel.MR, 0
	case p.mode == bf16Pairs:
		k.mr, k.integerRow, k.aDepth = ukernel.MR, 2*k.integerRow, p.paddedK()
	case p.words():
		if k.integerRow *= 2; p.mode != exact {
			k.mr = ukernel.MR
		}
	case p.mode == quantizedNibbles:
		k.aDepth = nibbleDepth
	case p.vnni():
		k.mr = ukernel.MR
	}
	// The quantised rows stay in L2 while the weights stream past.
	k.mc = block.Balanced(p.m, min(isa.Processor().L2/2/max(k.integerRow, 1), maxMC, 1<<20/max(k.integerRow, 1)), k.mr)
	columnTasks := 1
	if rowTasks := block.CeilDiv(p.m, k.mc); threads > 1 && rowTasks%threads != 0 && rowTasks < 4*threads {
		const leastWork = 1 << 16 // multiply-adds
		columnTasks = min(threads, block.CeilDiv(p.n*p.paddedK()/leastWork*min(p.m, k.mc)+1, 2))
	}
	k.taskN = block.RoundUp(block.CeilDiv(p.n, columnTasks), p.nr)
	k.nc = block.Balanced(k.taskN, maxNC*max(ukernel.MR/min(p.m, k.mc), 1), p.nr)
	if k.cRow = block.OddLines(4 * k.nc); p.mode != widened {
		k.termsRow = termBytes * p.paddedK() / k.aDepth
	}
	l := &k.scratch
	k.floats = l.Take(max(min(p.stagedRows(), k.mc)*k.floatRow, k.mc*block.OddLines(4*maxDepth)))
	k.integers, k.terms = l.Take(k.mc*k.integerRow), l.Take(k.mc*k.termsRow)
	k.panel, k.c, k.temp = l.Take(4*maxDepth*p.nr), l.Take(k.mc*k.cRow), l.Take(pack.TempBytes)
	if p.a.Zero.Present() {
		k.zeroRows = pack.SpaceOf(new(p.a.Zero.BroadcastLike(p.a.Values.Desc)), p.rowAxes)
	}
	return k
}

func (k *kernel) tasks() int { return block.CeilDiv(k.m, k.mc) * block.CeilDiv(k.n, k.taskN) }

// task is some rows of one group.
type task struct {
	*kernel
	frame  *backend.Frame
	memory unsafe.Pointer
	rows   block.Range
	group  int
}

func (t *task) at(offset int) unsafe.Pointer { return unsafe.Add(t.memory, offset) }

func (t *task) panelOf(column int) unsafe.Pointer {
	return unsafe.Add(t.packed(t.frame), (t.group*t.panels()+column/t.nr)*t.panelBytes())
}

func (k *kernel) run(f *backend.Frame, w *workers.Worker, i int) {
	columns, i := block.Unravel(i, k.n, k.taskN)
	rows, _ := block.Unravel(i, k.m, k.mc)
	t := task{kernel: k, frame: f, memory: w.Scratch(int(k.scratch))}
	for ; rows.Len() > 0; t.group++ {
		if t.rows = rows; k.ends.Present() && t.group < k.groups {
			t.rows.To = min(rows.To, int(*(*int32)(unsafe.Add(f.Pointer(&k.ends), 4*t.group*k.ends.Strides[0]))))
		}
		if t.rows.Len() > 0 {
			t.multiply(columns)
			rows = rows.After(t.rows)
		}
	}
}

func (t *task) multiply(columns block.Range) {
	few := t.rows.Len() <= maxUnpackedRows
	if t.mode != widened {
		t.quantizeRows()
	} else if few {
		t.convert(t.rows, block.Range{To: t.paddedK()}, t.floatRow, 0)
	}
	for first := columns.From; first < columns.To; first += t.nc {
		ns := block.UpTo(first, t.nc, columns.To)
		if t.mode != exact || t.group == t.groups {
			t.uk.Zero(t.at(t.c), t.cRow, t.rows.Len(), block.RoundUp(ns.Len(), t.nr))
		}
		switch {
		case t.group == t.groups: // rows past the last group
		case t.mode != widened || few:
			t.multiplyTiles(ns)
		default:
			t.multiplyWidened(ns)
		}
		t.output.Store(t.frame, t.rows, ns, t.at(t.c), t.cRow, t.at(t.temp))
	}
}

// convert copies a block of A to float32s, with a filler past K.
func (t *task) convert(rows, ks block.Range, rowBytes int, filler float32) {
	to, inside := pack.Target{At: t.at(t.floats), RowBytes: rowBytes, Temp: t.at(t.temp)}, block.UpTo(ks.From, ks.Len(), t.k)
	t.packer.Pack(&to, t.frame.Pointer(&t.a.Values), 0, rows, inside)
	for i := 0; inside != ks && i < rows.Len(); i++ {
		tail := unsafe.Slice((*float32)(unsafe.Add(to.At, i*rowBytes)), ks.Len())[inside.Len():]
		for k := range tail {
			tail[k] = filler
		}
	}
}

// quantizeRows fills the tiles of integers, as [tile][K/dotStep][row][dotStep], and their terms, as [tile][block][row].
func (t *task) quantizeRows() {
	r, stepBytes := row{blocks: t.paddedK() / t.aDepth, depth: t.aDepth}, dotStep*t.integerRow/t.paddedK()
	if t.mode == exact && t.a.Values.Type == ir.U8 {
		r.shift, r.flip = 128, 0x80808080
	}
	a, inPlace := t.packer, t.readsBytesInPlace()
	if inPlace {
		r.depth, r.srcStep = a.Columns.Inner().Size, a.Columns[0].Stride
		r.blocks = t.k / r.depth
	}
	for first, staged := 0, t.stagedRows(); first < t.rows.Len(); first += t.mr {
		rows := block.UpTo(t.rows.From+first, t.mr, t.rows.To)
		if first%staged == 0 && !inPlace {
			t.convert(block.UpTo(rows.From, staged, t.rows.To), block.Range{To: t.paddedK()}, t.floatRow, r.shift)
		}
		r.dstStep, r.termsStep = rows.Len()*stepBytes, rows.Len()*termBytes
		for i := range rows.Len() {
			r.src, r.dst, r.terms = t.at(t.floats+(first%staged+i)*t.floatRow), t.at(t.integers+first*t.integerRow+i*stepBytes), t.at(t.terms+first*t.termsRow+termBytes*i)
			if inPlace {
				r.src = unsafe.Add(t.frame.Pointer(&t.a.Values), a.Offset+a.Rows.Offset(rows.From+i))
				copyBytes(int(t.set), t.dotVariant, 1, &r)
			} else {
				quantize(int(t.set), t.dotVariant, 1, &r)
			}
			if t.mode == exact {
				// Σ (a − α)(b − β) = Σ a·b − α·Σ b − β·Σ (a − α)
				terms, zero := (*[2]int32)(r.terms), t.zeroOf(rows.From+i)-int32(r.shift)
				terms[0], terms[1] = zero, terms[1]-zero*int32(t.k)
			}
			if t.mode == exact && t.words() && rows.Len() == 1 {
				moveSigns(int(t.set), t.dotVariant, 1, &row{dst: r.dst, terms: r.terms, depth: t.paddedK()})
			}
		}
	}
}

func (t *task) zeroOf(row int) int32 {
	if zero := &t.a.Zero; zero.Present() {
		return int32(zero.Type.LoadInt(unsafe.Add(t.frame.Pointer(zero), t.zeroRows.Offset(row))))
	}
	return 0
}

// multiplyTiles unpacks the weights in registers, for each tile of rows.
func (t *task) multiplyTiles(columns block.Range) {
	call, count := tile{aRow: t.floatRow, cRow: t.cRow}, t.rows.Len()
	for column := columns.From; column < columns.To; column += t.nr {
		t.locate(&call, t.panelOf(column), block.Range{To: t.blocks})
		c := t.c + 4*(column-columns.From)
		for i := 0; t.mode == widened && i < count; i += widenedRows {
			call.a, call.c = t.at(t.floats+i*t.floatRow), t.at(c+i*t.cRow)
			widen(int(t.set), int(t.format), min(count-i, widenedRows), &call)
		}
		for i := 0; t.mode != widened && i < count; i += t.mr {
			call.a, call.terms, call.c = t.at(t.integers+i*t.integerRow), t.at(t.terms+i*t.termsRow), t.at(c+i*t.cRow)
			dot(int(t.set), t.dotVariant, min(count-i, t.mr), &call)
		}
	}
}

// multiplyWidened is the blocked GEMM, in which widening a block of a panel takes the place of packing it.
func (t *task) multiplyWidened(columns block.Range) {
	aRow, perKC := block.OddLines(4*maxDepth), maxDepth/t.depth
	var add [1]ukernel.PostOp
	for first := 0; first < t.blocks; first += perKC {
		blocks := block.UpTo(first, perKC, t.blocks)
		t.convert(t.rows, blocks.Times(t.depth), aRow, 0)
		call := ukernel.GEMM{
			N: t.nr, K: blocks.Len() * t.depth, A: ukernel.RowMajor(t.at(t.floats), aRow), AColumnStride: 4,
			B: ukernel.Matrix{At: t.at(t.panel), RowStride: 4 * t.nr}, PostOps: add[:],
		}
		for column := columns.From; column < columns.To; column += t.nr {
			weights := tile{c: t.at(t.panel)}
			t.locate(&weights, t.panelOf(column), blocks)
			widen(int(t.set), int(t.format), 0, &weights)
			call.C = ukernel.RowMajor(t.at(t.c+4*(column-columns.From)), t.cRow)
			add[0] = t.uk.Adding(call.C)
			t.uk.LoopM(&call, t.rows.Len())
		}
	}
}
