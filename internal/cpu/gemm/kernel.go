package gemm

import (
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/gather"
	"github.com/tenslet/tenslet/internal/cpu/ukernel"
	"github.com/tenslet/tenslet/internal/cpu/workers"
	"github.com/tenslet/tenslet/internal/ir"
)

// kernel is a scheme with a schedule.
//
// Packed whole, A is [group][row][depth]. B is [group][depth block][panel][depth][lane],
// its last panel only as many vectors wide as it needs.
type kernel struct {
	*scheme
	pool *workers.Pool
	task schedule
	// aOffset and bOffset place the factors that are packed whole, in the workspace or the prepared memory.
	aOffset, bOffset int

	aGroups, bGroups gather.Space
	output           *Output
	// wraps says that the sums are 32-bit integers, because a float32 could not hold them.
	wraps bool
	// rowBlock rows of sums wait in scratch memory between blocks of depth.
	rowBlock                int
	scratch                 layout
	multiply, packA, packB  workers.Task
	aTasks, bTasks, cTasks  int
	aTaskRows, bTaskColumns int
}

// layout is offsets in a thread's scratch memory, and the bytes between rows there.
type layout struct {
	a, b, sums, fresh, temp, bytes int
	aRow, sumsRow                  int
}

// place gives the packed factors their offsets, and returns the workspace that they need.
func (k *kernel) place(prepared *int) (workspace int) {
	take := func(p packing, bytes int) (offset int) {
		if used := [...]*int{byLaunch: &workspace, byPrepare: prepared}[p]; used != nil {
			offset, *used = *used, *used+backend.AlignUp(bytes)
		}
		return offset
	}
	a, b := k.packedBytes()
	k.aOffset, k.bOffset = take(k.task.a, a), take(k.task.b, b)
	return workspace
}

// OddLines rounds bytes up to an odd number of cache lines, so that rows so far apart spread over a cache's sets.
func OddLines(bytes int) int { return roundUp(bytes, 64) | 64 }

func (k kernel) build() *kernel {
	size, sums := k.k.Size, k.Op.Accumulator()
	if k.wraps = sums == ir.I32 && k.depth > k.depthBlock; sums == ir.I32 && !k.wraps {
		sums = ir.F32
	}
	k.aGroups, k.bGroups = spaceOf(k.Groups, strideOfA).Merged(), spaceOf(k.Groups, strideOfB).Merged()
	k.output = NewOutput(k.k, k.Op, sums, resultAxes(k.Groups, k.Rows), resultAxes(k.Columns))

	width := evenBlock(k.task.columns, k.columnBlock, k.k.Panel)
	l := &k.scratch
	l.aRow, l.sumsRow = OddLines(k.depthBlock*size), OddLines(width*size)
	waiting := bandRows
	if k.rowBlock = k.task.rows; k.depth > k.depthBlock {
		k.rowBlock = evenBlock(k.task.rows, maxSumBytes/l.sumsRow, bandRows)
		waiting = k.rowBlock
	}
	take := func(bytes int) (offset int) {
		offset, l.bytes = l.bytes, l.bytes+roundUp(bytes, 64)
		return offset
	}
	l.a, l.b, l.sums = take(bandRows*l.aRow), take(k.depthBlock*width*size), take(waiting*l.sumsRow)
	l.fresh, l.temp = take(bandRows*k.k.Panel*size), take(gather.TempBytes)

	parts := 4 * k.pool.Threads()
	k.aTaskRows, k.bTaskColumns = roundUp(ceilDiv(k.rows, parts), bandRows), k.columnBlock
	if k.groups*ceilDiv(k.depth, k.depthBlock) < parts {
		k.bTaskColumns = roundUp(ceilDiv(k.columns, parts), k.k.Panel)
	}
	k.aTasks = k.groups * ceilDiv(k.rows, k.aTaskRows)
	k.bTasks = k.groups * ceilDiv(k.depth, k.depthBlock) * ceilDiv(k.columns, k.bTaskColumns)
	k.cTasks = ceilDiv(k.groups, k.task.groups) * ceilDiv(k.rows, k.task.rows) * ceilDiv(k.columns, k.task.columns)
	k.multiply, k.packA, k.packB = k.multiplyPart, k.packPartOfA, k.packPartOfB
	return &k
}

func (k *kernel) prepare(f *backend.Frame) { k.packWhole(f, byPrepare) }

func (k *kernel) launch(f *backend.Frame) {
	k.packWhole(f, byLaunch)
	k.pool.Run(f, k.cTasks, k.multiply)
}

func (k *kernel) packWhole(f *backend.Frame, when packing) {
	if k.task.a == when {
		k.pool.Run(f, k.aTasks, k.packA)
	}
	if k.task.b == when {
		k.pool.Run(f, k.bTasks, k.packB)
	}
}

// cut takes the part of total that an index's lowest digit names, and returns the other digits.
func cut(index, total, part int) (r gather.Range, rest int) {
	parts := ceilDiv(total, part)
	return upTo(index%parts*part, part, total), index / parts
}

func upTo(from, most, end int) gather.Range { return gather.Range{From: from, To: min(from+most, end)} }

func packedAt(f *backend.Frame, when packing, offset int) unsafe.Pointer {
	if when == byPrepare {
		return unsafe.Add(f.Prepared, offset)
	}
	return unsafe.Add(f.Workspace, offset)
}

func (k *kernel) packedA(f *backend.Frame, group, row, depth int) unsafe.Pointer {
	return packedAt(f, k.task.a, k.aOffset+((group*k.rows+row)*k.depth+depth)*k.k.Size)
}

func (k *kernel) packedB(f *backend.Frame, group int, depth gather.Range, column int) unsafe.Pointer {
	return packedAt(f, k.task.b, k.bOffset+((group*k.depth+depth.From)*roundUp(k.columns, k.k.Lanes)+column*depth.Len())*k.k.Size)
}

func (k *kernel) packPartOfA(f *backend.Frame, w *workers.Worker, i int) {
	rows, group := cut(i, k.rows, k.aTaskRows)
	to := gather.Target{At: k.packedA(f, group, rows.From, 0), LineBytes: k.depth * k.k.Size, Temp: w.Scratch(gather.TempBytes)}
	k.a.Gather(&to, f.Pointer(k.A.Tensor), k.aGroups.Offset(group), rows, gather.Range{To: k.depth})
}

func (k *kernel) packPartOfB(f *backend.Frame, w *workers.Worker, i int) {
	columns, i := cut(i, k.columns, k.bTaskColumns)
	depth, group := cut(i, k.depth, k.depthBlock)
	packPanels(k.k, k.b, k.packedB(f, group, depth, columns.From), w.Scratch(gather.TempBytes),
		f.Pointer(k.B.Tensor), k.bGroups.Offset(group), depth, columns)
}

// packPanels gathers a block of B, and zeroes the lanes past its last column.
func packPanels(k *ukernel.Kernels, b *gather.Gatherer, dst, temp, base unsafe.Pointer, offset int, depth, columns gather.Range) {
	rest := columns.Len() % k.Panel
	whole := gather.Range{From: columns.From, To: columns.To - rest}
	to := gather.Target{At: dst, LineBytes: k.Panel * k.Size, PanelBytes: depth.Len() * k.Panel * k.Size, Panel: k.Panel, Temp: temp}
	b.Gather(&to, base, offset, depth, whole)
	if rest == 0 {
		return
	}
	width := roundUp(rest, k.Lanes)
	to.At, to.LineBytes = unsafe.Add(dst, whole.Len()*depth.Len()*k.Size), width*k.Size
	if width > rest {
		k.Zero(unsafe.Add(to.At, (width-k.Lanes)*k.Size), to.LineBytes, depth.Len(), k.Lanes)
	}
	b.Gather(&to, base, offset, depth, gather.Range{From: whole.To, To: columns.To})
}
