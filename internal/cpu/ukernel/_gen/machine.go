package main

import "fmt"

// gpr numbers a general register, from 0 to 12.
type gpr int

// args points to the kernel's one argument, a struct.
const args gpr = 0

// vector numbers a vector register, below target.registers.
type vector int

// mask selects the first lanes of a vector. The zero mask selects all.
type mask int

const (
	whole mask = iota
	mask1
	mask2
	mask3
)

// address is base + offset bytes, plus index unless that is left as args.
type address struct {
	base, index gpr
	offset      int
}

// field addresses a member of the argument by its name in go_asm.h.
func field(name string) member { return member{args, name} }

type member struct {
	base gpr
	name string
}

type condition int

const (
	equal condition = iota
	notEqual
	less
	greater
)

// target is an instruction set with an element type.
type target struct {
	isa       string
	size      int // of an element, in bytes
	bytes     int // in a vector
	registers int
	// panel is the number of vectors across the widest tile.
	panel int
	// prefetchLines is the most cache lines that a tile fetches in each turn of its loop.
	prefetchLines int
}

func (t target) lanes() int     { return t.bytes / t.size }
func (t target) suffix() string { return fmt.Sprintf("%sF%d", t.isa, 8*t.size) }

// machine is what the kernels are written in. Destinations come first.
type machine interface {
	describe() target
	// begin starts a function whose argument points to the named struct.
	begin(name, argument string)
	end()

	label(name string)
	jump(label string)
	jumpIf(r gpr, c condition, value int, label string)
	jumpIfMember(r gpr, c condition, value member, label string)
	jumpIfEqual(m member, value int, label string)
	// countDown subtracts n from r, and jumps while it stays positive.
	countDown(r gpr, n int, label string)

	set(r gpr, value int)
	move(r, from gpr)
	add(r, other gpr)
	addConstant(r gpr, value int)
	andConstant(r gpr, value int)
	get(r gpr, from member)
	put(to member, r gpr)
	addMember(r gpr, from member)
	multiplyMember(r gpr, from member)
	// prefetch starts to bring a line into cache level 1 or 2.
	prefetch(level int, at address)

	// setMask selects min(max(count, 0), lanes) lanes. On AVX2, mask k takes register 16−k.
	setMask(k mask, count gpr)
	// load zeroes the lanes outside the mask, and does not touch their memory.
	load(v vector, from address, k mask)
	store(to address, v vector, k mask)
	splat(v vector, from address)
	splatMember(v vector, from member)
	constant(v vector, value float64)
	// factor loads the element at base+index for multiplyAddFactor.
	factor(v vector, base, index gpr)
	multiplyAddFactor(sum, x, factor vector)

	zero(v vector)
	copyVector(v, from vector)
	sum(v, a, b vector)
	difference(v, a, b vector)
	product(v, a, b vector)
	multiplyAdd(sum, a, b vector)
	multiplySubtract(sum, a, b vector)
	// rectify is max(v, zeros), keeping NaNs.
	rectify(v, zeros vector)
	// interleave is one stage of a transposition; it merges the low or high
	// parts of a and b in pieces of so many bytes.
	interleave(v, a, b vector, piece int, high bool)
	// evens sets a to the even lanes of a and then b, and may change spare.
	evens(a, b, spare vector)
	// storeTotal stores the sum of v's lanes as one element, and changes v and spare.
	storeTotal(to address, v, spare vector)
}

// spreader is a machine that can store to every other element and leave those between alone.
type spreader interface {
	machine
	// setEvenMask selects the first count even lanes.
	setEvenMask(k mask, count gpr)
	// loadSpread loads half a vector into the even lanes.
	loadSpread(v vector, from address)
}
