package sim

import (
	"encoding/binary"

	"github.com/tenslet/tenslet/internal/ptx"
)

type space uint8

const (
	globalSpace space = iota
	sharedSpace
	clusterSpace
	paramSpace
)

var spaces = map[string]space{
	"global": globalSpace, "shared": sharedSpace, "shared::cta": sharedSpace, "shared::cluster": clusterSpace, "param": paramSpace,
}

// takeSpace reads a generic address as a global one.
func (d *decoder) takeSpace() space {
	return spaces[d.takeIf(func(mod string) bool { _, ok := spaces[mod]; return ok })]
}

// pointer is a memory operand.
type pointer struct {
	space  space
	base   slot
	offset uint64
}

func (d *decoder) pointer(i int, s space) pointer {
	if d.Args[i].Kind != ptx.Memory {
		failf("argument %d is not an address", i)
	}
	return pointer{s, d.slotOf(d.Args[i].List[0]), uint64(d.Args[i].N)}
}

func (p pointer) address(w *warp, lane int) uint64 { return w.regs[p.base][lane] + p.offset }

// locate finds a lane's shared memory.
func (p pointer) locate(w *warp, lane, size, alignment int) (owner *block, offset int) {
	address := uint64(uint32(p.address(w, lane)))
	checkAligned("the shared address", address, alignment)
	return w.block.locate(address, size, p.space == clusterSpace)
}

// access returns the memory of a lane's ordinary load or store.
func (p pointer) access(w *warp, lane, size int, store bool) []byte {
	if p.space == sharedSpace || p.space == clusterSpace {
		b := w.block
		offset := int(uint32(p.address(w, lane))) - b.rank<<rankShift - sharedStart
		if offset < 0 || offset+size > len(b.shared) || offset&(size-1) != 0 { // another block's, or a fault
			b, offset = p.locate(w, lane, size, size)
		}
		if store {
			b.written[offset/16] = b.fences
		} else {
			b.read[offset/16] = b.drains
		}
		return b.shared[offset:][:size]
	}
	address := p.address(w, lane)
	checkAligned("the address", address, size)
	if p.space == paramSpace {
		return w.m.param(address, size)
	}
	w.checkPriorGrids()
	return w.m.global.at(address, size)
}

func load(memory []byte, size int) uint64 {
	switch size {
	case 4:
		return uint64(binary.LittleEndian.Uint32(memory))
	case 2:
		return uint64(binary.LittleEndian.Uint16(memory))
	case 8:
		return binary.LittleEndian.Uint64(memory)
	}
	return uint64(memory[0])
}

func store(memory []byte, size int, x uint64) {
	switch size {
	case 4:
		binary.LittleEndian.PutUint32(memory, uint32(x))
	case 2:
		binary.LittleEndian.PutUint16(memory, uint16(x))
	case 8:
		binary.LittleEndian.PutUint64(memory, x)
	default:
		memory[0] = byte(x)
	}
}

func (d *decoder) loadOrStore() {
	polls := d.take("volatile", "relaxed", "acquire", "cv") != ""
	d.ignoreOrdering()
	d.ignore("nc", "ca", "cg", "cs", "lu", "wb", "wt", "v2", "v4")
	s, t := d.takeSpace(), d.takeType()
	size := t.bits / 8
	if d.name == "st" {
		to, values := d.pointer(0, s), d.vector(1)
		defer d.checkingBanks(to, size*len(values))
		d.out.run = func(w *warp, mask uint32) {
			w.m.idlePolls = 0
			for i := range each(mask) {
				var data [32]byte
				memory := to.access(w, i, size*len(values), true)
				for j, v := range values {
					store(data[j*size:], size, w.regs[v][i])
				}
				if to.space == globalSpace && !polls {
					w.storeGlobal(memory, data[:])
				} else {
					copy(memory, data[:])
				}
			}
		}
		return
	}
	values, from := d.vector(0), d.pointer(1, s)
	defer d.checkingBanks(from, size*len(values))
	d.out.run = func(w *warp, mask uint32) {
		if w.polling = w.polling || polls; polls && from.space == globalSpace {
			w.block.cluster.synchronised = true
		}
		for i := range each(mask) {
			memory := from.access(w, i, size*len(values), false)
			for j, v := range values {
				w.regs[v][i] = t.extend(load(memory[j*size:], size))
			}
		}
	}
	if d.Args[1].List[0].Kind == ptx.Symbol && len(values) == 1 { // the same in all lanes
		d.out.run = func(w *warp, mask uint32) {
			w.regs[values[0]].set(mask, t.extend(load(from.access(w, 0, size, false), size)))
		}
	}
}

// atomicOp decodes the operation of atom, red or redux: the new value from the old and up to two operands.
func (d *decoder) atomicOp(t valueType, flush bool) scalarOp {
	d.ignore("noftz")
	switch d.name = d.take("add", "min", "max", "and", "or", "xor", "exch", "cas", "inc", "dec"); {
	case d.name == "exch":
		return func(_, b, _ uint64) uint64 { return b }
	case d.name == "cas":
		return func(old, b, c uint64) uint64 { return choose(old == t.extend(b), c, old) }
	case d.name == "inc":
		return func(old, b, _ uint64) uint64 { return choose(old >= t.extend(b), 0, old+1) }
	case d.name == "dec":
		return func(old, b, _ uint64) uint64 { return choose(old == 0 || old > t.extend(b), b, old-1) }
	case t.format == nil:
		return d.integerOp(t)
	}
	f, exact := t.format, d.realOp(t.format, false)
	read, write := f.reader(flush), d.writer(f, flush)
	op := func(a, b, _ uint64) uint64 { return write(exact(read(a), read(b), 0)) }
	return choose(t.packed, bothHalves(op), op)
}

func (d *decoder) atomic() {
	d.ignoreOrdering()
	d.ignore("v2", "v4", "v8")
	var results []slot
	first := 0
	if d.name == "atom" {
		results, first = d.vector(0), 1
	}
	at, t := d.pointer(first, d.takeSpace()), d.takeType()
	flush := at.space == globalSpace && t.format == formats["f32"] // L2's f32 adder has no subnormals
	operands, last, size, op := d.vector(first+1), d.vector(len(d.Args) - 1)[0], t.bits/8, d.atomicOp(t, flush)
	d.out.run = func(w *warp, mask uint32) {
		if results != nil && at.space == globalSpace {
			w.block.cluster.synchronised = true
		}
		for i := range each(mask) {
			memory := at.access(w, i, size*len(operands), true)
			for j, operand := range operands {
				old := load(memory[j*size:], size)
				store(memory[j*size:], size, op(old, w.regs[operand][i], w.regs[last][i]))
				if load(memory[j*size:], size) != old {
					w.m.idlePolls = 0
				} else if results != nil {
					w.polling = true
				}
				if results != nil {
					w.regs[results[j]][i] = old
				}
			}
		}
	}
}

func (d *decoder) mapAddress() {
	d.ignore("to")
	s := d.takeSpace()
	d.takeType()
	switch {
	case d.name == "mapa" && s == clusterSpace:
		d.computeEach(func(a, rank, _ uint64) uint64 { return a&(1<<rankShift-1) | min(uint64(uint32(rank)), 255)<<rankShift })
	case s == globalSpace || s == paramSpace:
		d.computeEach(func(a, _, _ uint64) uint64 { return a })
	default:
		failf("generic addresses of shared memory are not modelled")
	}
}
