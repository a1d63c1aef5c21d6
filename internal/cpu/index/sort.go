package index

import (
	"math/bits"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/vec"
	"github.com/tenslet/tenslet/internal/cpu/workers"
	"github.com/tenslet/tenslet/internal/ir"
)

// The operands of a Sort's nest.
const (
	unsorted = iota
	sorted
	positions
)

// item is an element's key, with its position in the line.
type item[T word] struct {
	key      T
	position uint32
}

// sorter sorts lines whose elements have T's size.
type sorter[T word] struct {
	*ir.Sort
	sign, largest, nan, invert T
	float                      bool
	along                      loop
	k                          int
	// capacity is the most items that are held at once: all of a line, or a top-k's candidates.
	capacity int
}

func sortKernel(pool *workers.Pool, s *ir.Sort) (int, func() backend.Kernel) {
	return bySize(s.X.Type, planSort[uint8], planSort[uint16], planSort[uint32], planSort[uint64])(pool, s)
}

func planSort[T word](pool *workers.Pool, op *ir.Sort) (workspace int, build func() backend.Kernel) {
	key, lines := op.Key(), newNest(op.Axis, op.X, op.Values, op.Indices)
	s := &sorter[T]{
		Sort: op, sign: T(key.Sign), largest: T(key.Largest), nan: T(key.NaN), invert: T(key.Invert), float: key.Float,
		along: lines.along(op.Axis), k: op.Values.Dims[op.Axis],
	}
	if s.capacity = s.along.size; s.k <= insertedTop {
		s.capacity = s.k
	} else if 4*s.k < s.along.size {
		s.capacity = 3 * s.k
	}
	tasks := vec.Split{Total: lines.count(), Size: max(vec.TaskElements/8/s.along.size, 1)}
	bytes := backend.AlignUp(2 * s.capacity * sizeOf[item[T]]())
	if bytes > workers.MaxScratch/2 {
		tasks.Size = (tasks.Total + pool.Threads() - 1) / pool.Threads()
		workspace = tasks.Count() * bytes
	}
	across := lines.popLong()
	task := func(f *backend.Frame, w *workers.Worker, task int) {
		var memory unsafe.Pointer
		if workspace > 0 {
			memory = unsafe.Add(f.Workspace, task*bytes)
		} else {
			memory = w.Scratch(bytes)
		}
		items := unsafe.Slice((*item[T])(memory), 2*s.capacity)
		first, count := tasks.Chunk(task)
		var p pointers
		for line, left := first, 0; line < first+count; line, left = line+1, left-1 {
			if left > 0 {
				p.advance(&across.strides)
			} else {
				p, left = lines.at(f, line/across.size).plus(line%across.size, across.strides), across.size-line%across.size
			}
			s.write(&p, s.sort(p[unsorted], items[:s.capacity], items[s.capacity:]))
		}
	}
	return workspace, func() backend.Kernel { return pool.Kernel(workers.For(tasks.Count(), task)) }
}

// keyOf is ir.SortKey's formula. It has no branch on the sign, which would be mispredicted.
func (s *sorter[T]) keyOf(x T) T {
	if !s.float {
		return x ^ s.sign ^ s.invert
	}
	magnitude, negative := x&^s.sign, -(x >> (8*unsafe.Sizeof(x) - 1))
	if magnitude > s.largest || x == s.nan {
		return ^s.invert
	}
	return (s.sign - 1 + (magnitude ^ negative - negative)) ^ s.invert
}

// insertedTop is the largest k for which a top-k keeps its candidates in order all along.
const insertedTop = 64

// sort returns the first k items of a line. A top-k keeps only the elements that beat its kth best so far.
// Those come in order of position, so that stable sorts keep the earlier of equals.
func (s *sorter[T]) sort(x unsafe.Pointer, items, spare []item[T]) []item[T] {
	n, stride := s.along.size, s.along.strides[unsorted]
	for i := range items {
		items[i] = item[T]{s.keyOf(*element[T](x, i, stride)), uint32(i)}
	}
	sortItems(items, spare)
	held := s.k
	for i := len(items); i < n; i++ {
		if i = s.nextBefore(items[s.k-1], x, i); i == n {
			break
		}
		next := item[T]{s.keyOf(*element[T](x, i, stride)), uint32(i)}
		if len(items) == s.k {
			insert(items, next)
			continue
		}
		if items[held], held = next, held+1; held == len(items) {
			sortItems(items, spare)
			held = s.k
		}
	}
	if held > s.k {
		sortItems(items[:held], spare)
	}
	return items[:s.k]
}

// nextBefore returns the first position from i on whose element goes before an earlier item, or the line's length.
func (s *sorter[T]) nextBefore(bound item[T], x unsafe.Pointer, i int) int {
	n, stride := s.along.size, s.along.strides[unsorted]
	for ; i < n; i++ {
		switch s.X.Type {
		case ir.F32:
			i = skip[float32](x, stride, int(bound.position), i, n, s.Descending)
		case ir.F64:
			i = skip[float64](x, stride, int(bound.position), i, n, s.Descending)
		}
		if s.keyOf(*element[T](x, i, stride)) < bound.key {
			break
		}
	}
	return i
}

// skip passes over floats from i on that go after the one at bound, four at a time. It stops before a NaN, and before n.
func skip[T vec.Float](x unsafe.Pointer, stride, bound, i, n int, descending bool) int {
	limit := *element[T](x, bound, stride)
	if descending {
		for i+4 < n && *element[T](x, i, stride) <= limit && *element[T](x, i+1, stride) <= limit &&
			*element[T](x, i+2, stride) <= limit && *element[T](x, i+3, stride) <= limit {
			i += 4
		}
		return i
	}
	for i+4 < n && *element[T](x, i, stride) >= limit && *element[T](x, i+1, stride) >= limit &&
		*element[T](x, i+2, stride) >= limit && *element[T](x, i+3, stride) >= limit {
		i += 4
	}
	return i
}

func (s *sorter[T]) write(p *pointers, items []item[T]) {
	step := &s.along.strides
	for i, it := range items {
		*element[T](p[sorted], i, step[sorted]) = *element[T](p[unsorted], int(it.position), step[unsorted])
		if s.Indices.Type == ir.I64 {
			*element[int64](p[positions], i, step[positions]) = int64(it.position)
		} else {
			*element[uint32](p[positions], i, step[positions]) = it.position
		}
	}
}

// insert puts next among sorted items, after its equals, and drops the last.
func insert[T word](items []item[T], next item[T]) {
	i := len(items) - 1
	for ; i > 0 && items[i-1].key > next.key; i-- {
		items[i] = items[i-1]
	}
	items[i] = next
}

// sortItems is a stable sort by key: by counting each item's rank if they are few, which has no branch to
// mispredict; by insertion if there are some more; and otherwise a least-significant-digit radix sort.
func sortItems[T word](items, spare []item[T]) {
	switch {
	case len(items) > 16*sizeOf[T]():
		radixSort(items, spare)
	case len(items) > 12 || len(items) <= 2:
		for i := 1; i < len(items); i++ {
			insert(items[:i+1], items[i])
		}
	default:
		var ranks [12]uint64
		for i, it := range items {
			spare[i], ranks[i] = it, uint64(i)
			for j, earlier := range items[:i] {
				_, before := bits.Sub64(uint64(it.key), uint64(earlier.key), 0)
				ranks[i], ranks[j] = ranks[i]-before, ranks[j]+before
			}
		}
		for i, it := range spare[:len(items)] {
			items[ranks[i]] = it
		}
	}
}

func radixSort[T word](items, spare []item[T]) {
	digits := sizeOf[T]()
	var counts [8][256]uint32
	for _, it := range items {
		key := uint64(it.key)
		if counts[0][uint8(key)]++; digits > 1 {
			counts[1][uint8(key>>8)]++
		}
		if digits > 2 {
			counts[2][uint8(key>>16)]++
			counts[3][uint8(key>>24)]++
		}
		if digits > 4 {
			counts[4][uint8(key>>32)]++
			counts[5][uint8(key>>40)]++
			counts[6][uint8(key>>48)]++
			counts[7][uint8(key>>56)]++
		}
	}
	from, to := items, spare[:len(items)]
	for digit := range digits {
		if int(counts[digit][uint8(from[0].key>>(8*digit))]) < len(items) { // else all have the same
			distribute(to, from, &counts[digit], uint(8*digit))
			from, to = to, from
		}
	}
	if &from[0] != &items[0] {
		copy(items, from)
	}
}

// distribute is a counting sort by one byte of the keys, given its histogram.
func distribute[T word](to, from []item[T], counts *[256]uint32, shift uint) {
	total := uint32(0)
	for i, count := range counts {
		counts[i], total = total, total+count
	}
	for _, it := range from {
		next := &counts[uint8(uint64(it.key)>>(shift&63))]
		to[*next] = it
		*next++
	}
}
