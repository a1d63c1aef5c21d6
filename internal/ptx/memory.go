package ptx

import "strconv"

// Address is a register plus a constant number of bytes, in one state space.
type Address struct {
	space  string
	base   Value
	offset int
	hint   string // modifiers for loads
}

// Global is the address in device memory that a U64 holds.
func Global(address Value) Address {
	return Address{space: "global", base: address.b.Const(U64, address)}
}

// Shared is the address in the block's shared memory that an S32 holds.
func Shared(address Value) Address {
	return Address{space: "shared", base: address.b.Const(S32, address)}
}

// Plus moves a by a constant, which costs no instruction.
func (a Address) Plus(bytes int) Address {
	a.offset += bytes
	return a
}

// ReadOnly promises that nothing writes the global memory while the kernel
// runs, which lets the compiler move its loads ahead of stores.
func (a Address) ReadOnly() Address {
	a.hint = ".nc"
	return a
}

// Coherent makes loads of global memory bypass L1, to see what other blocks of the same launch wrote.
func (a Address) Coherent() Address {
	a.hint = ".cg"
	return a
}

// EvictingFirst gives body's global loads and stores the L2 evict-first policy (Hopper).
func (b *Builder) EvictingFirst(body func()) {
	outer := b.policy
	b.policy = b.Op("createpolicy.fractional.L2::evict_first.b64", U64)
	body()
	b.policy = outer
}

// access emits an instruction that reads or writes at a. Its opcode is prefix and suffix together.
func (a Address) access(prefix, suffix string, args ...Operand) {
	b := a.base.b
	if b.policy.Valid() && a.space == "global" {
		prefix, args = prefix+".L2::cache_hint", append(args, b.policy)
	}
	b.Emit(prefix+suffix, args...)
}

// Prefetch starts bringing global memory into the L2 cache.
func (a Address) Prefetch() { a.base.b.Emit("prefetch.global.L2", a) }

// PrefetchL1 starts bringing global memory into the SM's L1 cache.
func (a Address) PrefetchL1() { a.base.b.Emit("prefetch.global.L1", a) }

// inRegister is the type that t has once loaded.
func (t Type) inRegister() Type {
	if t >= U8 {
		return S32
	}
	return t
}

func vectorOf(values []Value) (suffix string, operand Operand) {
	if len(values) == 1 {
		return ".", values[0].InRegister()
	}
	return ".v" + strconv.Itoa(len(values)) + ".", values
}

// Load reads one value.
func (a Address) Load(t Type) Value { return a.LoadVector(t, 1)[0] }

// LoadVector reads 1, 2 or 4 adjacent values, at most 16 bytes, aligned to their total size.
func (a Address) LoadVector(t Type, n int) []Value {
	values := make([]Value, n)
	for i := range values {
		values[i] = a.base.b.register(t.inRegister())
	}
	a.loadInto(t, values)
	return values
}

// LoadOr is LoadVector where the condition holds. Elsewhere it touches no memory and gives fallback.
func (a Address) LoadOr(t Type, n int, condition Value, fallback Operand) []Value {
	if condition.is(1) {
		return a.LoadVector(t, n)
	}
	values := a.base.b.Vars(n, t.inRegister(), fallback)
	a.base.b.When(condition, func() { a.loadInto(t, values) })
	for i := range values {
		values[i].variable = false
	}
	return values
}

func (a Address) loadInto(t Type, values []Value) {
	suffix, operand := vectorOf(values)
	a.access("ld."+a.space+a.hint, suffix+t.String(), operand, a)
}

// Store writes 1, 2 or 4 adjacent values of one type, aligned to their total size.
func (a Address) Store(values ...Value) { a.StoreAs(values[0].typ, values...) }

// StoreAs is Store of the low bits of each value, for the narrow types.
func (a Address) StoreAs(t Type, values ...Value) {
	suffix, operand := vectorOf(values)
	a.access("st."+a.space, suffix+t.String(), a, operand)
}

// Atomic applies "add", "min" or "max" to memory and returns what was there.
// Floats have only "add".
func (a Address) Atomic(op string, x Value) Value {
	return x.b.Op("atom."+a.space+"."+op+"."+x.typ.String(), x.typ, a, x)
}

// Reduce is Atomic with no result. The Maxwell tier writes it as atom, since ZLUDA has no red.
func (a Address) Reduce(op string, x Value) {
	if x.b.Arch == Maxwell {
		a.Atomic(op, x)
	} else {
		x.b.Emit("red."+a.space+"."+op+"."+x.typ.String(), a, x)
	}
}

// CopyAsync is cp.async: it starts copying 4, 8 or 16 aligned bytes from global to shared memory.
// Where valid is false it reads nothing and writes zeros. Without AsyncCopy it is a load and a store.
func (b *Builder) CopyAsync(dst, src Address, bytes int, valid Value) {
	if !b.Arch.Has(AsyncCopy) {
		dst.Store(src.LoadOr(U32, bytes/4, valid, 0)...)
		return
	}
	if bytes < 16 {
		b.CopyAsyncCached(dst, src, bytes, valid)
		return
	}
	b.Emit("cp.async.cg.shared.global", dst, src, bytes, valid.Select(b.Int(bytes), 0))
}

// CopyAsyncCached is CopyAsync that also leaves the bytes in L1. It needs AsyncCopy.
func (b *Builder) CopyAsyncCached(dst, src Address, bytes int, valid Value) {
	b.Emit("cp.async.ca.shared.global", dst, src, bytes, valid.Select(b.Int(bytes), 0))
}

// CommitCopies closes a group of the thread's CopyAsyncs.
func (b *Builder) CommitCopies() {
	if b.Arch.Has(AsyncCopy) {
		b.Emit("cp.async.commit_group")
	}
}

// WaitCopies waits until at most pending of the thread's groups are unfinished.
func (b *Builder) WaitCopies(pending int) {
	if b.Arch.Has(AsyncCopy) {
		b.Emit("cp.async.wait_group", pending)
	}
}
