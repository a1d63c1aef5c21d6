package ptx

import (
	"fmt"
	"path/filepath"
	"reflect"
	"runtime"
	"strings"
	"unsafe"
)

// Builder accumulates one kernel. The generator sets Threads, and if it needs
// them MinBlocks and Cluster.
type Builder struct {
	Kernel
	params unsafe.Pointer
	guard  Value
	labels int
	// policy, if valid, is the L2 cache policy of accesses to global memory.
	policy Value
	err    error
}

// MaxParamBytes is the most that a kernel's parameters may take on any driver.
const MaxParamBytes = 4096

// MaxParamStructBytes bounds their struct, whose unused end a generator may cut off by lowering ParamBytes.
const MaxParamStructBytes = MaxParamBytes + 128

// New starts a kernel whose parameter is the struct that params points to. Only
// the struct's layout is used: see Param. It must hold no Go pointers.
func New[P any](name string, arch Arch, params *P) *Builder {
	b := &Builder{Kernel: Kernel{Name: name, Arch: arch, ParamBytes: int(unsafe.Sizeof(*params))}, params: unsafe.Pointer(params)}
	if b.ParamBytes == 0 || b.ParamBytes > MaxParamStructBytes {
		b.Failf("parameters take %d bytes", b.ParamBytes)
	}
	return b
}

// Finish returns the kernel, or the generator's first error.
func (b *Builder) Finish() (*Kernel, error) {
	if b.ParamBytes > MaxParamBytes {
		b.Failf("parameters take %d bytes", b.ParamBytes)
	}
	if b.Threads < 1 || b.Threads > 1024 {
		b.Failf("a block of %d threads", b.Threads)
	}
	b.Emit("ret")
	return &b.Kernel, b.err
}

// Failf records an error, with the line of the generator that caused it.
func (b *Builder) Failf(format string, args ...any) {
	if b.err != nil {
		return
	}
	position := ""
	for depth := 1; position == ""; depth++ {
		pc, file, line, ok := runtime.Caller(depth)
		if !ok || !strings.Contains(runtime.FuncForPC(pc).Name(), "/internal/ptx.") {
			position = fmt.Sprintf("%s:%d", filepath.Base(file), line)
		}
	}
	b.err = fmt.Errorf("kernel %s, %s: %s", b.Name, position, fmt.Sprintf(format, args...))
}

// Operand is a Value, or a Go int, uint32, uint64 or float64 that takes the type of the
// instruction. Emit also takes an Address, an Arg, and a []Value or an Accumulator as a vector.
type Operand = any

// Emit appends any instruction, unchecked. Go integers among args are S32.
func (b *Builder) Emit(opcode string, args ...Operand) {
	in := Instr{Opcode: opcode, Args: make([]Arg, len(args))}
	if b.guard.Valid() {
		in.Guard = b.guard.arg()
	}
	for i, a := range args {
		in.Args[i] = b.argOf(a)
	}
	b.Instrs = append(b.Instrs, in)
}

// Op emits an instruction whose first argument is a new register, and returns that.
func (b *Builder) Op(opcode string, result Type, args ...Operand) Value {
	v := b.register(result)
	b.Emit(opcode, append([]Operand{v}, args...)...)
	return v
}

func (b *Builder) argOf(a Operand) Arg {
	switch a := a.(type) {
	case Arg:
		return a
	case Address:
		return Arg{Kind: Memory, N: a.offset, List: []Arg{a.base.InRegister().arg()}}
	case Accumulator:
		return b.argOf([]Value(a))
	case []Value:
		list := make([]Arg, len(a))
		for i, v := range a {
			list[i] = v.InRegister().arg()
		}
		return Arg{Kind: Vector, List: list}
	case Value:
		if !a.Valid() {
			b.Failf("use of an unset Value")
		}
		return a.arg()
	}
	return b.Const(S32, a).arg()
}

func (b *Builder) register(t Type) Value {
	b.Registers[t.class()]++
	return Value{b: b, typ: t, bits: uint64(b.Registers[t.class()] - 1)}
}

// offsetOf locates a field of the parameter struct.
func (b *Builder) offsetOf(field any) (offset int, kind reflect.Kind) {
	v := reflect.ValueOf(field)
	if v.Kind() == reflect.Pointer {
		offset, kind = int(v.Pointer()-uintptr(b.params)), v.Type().Elem().Kind()
	}
	if kind == reflect.Invalid || offset < 0 || offset >= b.ParamBytes {
		b.Failf("%T does not point into the kernel's parameters", field)
	}
	return offset, kind
}

var paramTypes = map[reflect.Kind]Type{
	reflect.Int32: S32, reflect.Uint32: U32, reflect.Int64: S64, reflect.Uint64: U64, reflect.Float32: F32, reflect.Float64: F64,
}

// Param reads a field of the parameter struct, as in b.Param(&p.Rows). The
// field is a 32- or 64-bit number, and gives the value its type. Parameters live
// in constant memory, so reading one again where it is used costs no register.
func (b *Builder) Param(field any) Value {
	offset, kind := b.offsetOf(field)
	t, ok := paramTypes[kind]
	if !ok {
		b.Failf("a parameter of type %T", field)
	}
	return b.Op("ld.param."+t.String(), t, Arg{Kind: Memory, N: offset, List: []Arg{{Kind: Symbol, Name: ParamSymbol}}})
}

// ParamAddress is the generic address of a field, which is how TMA names a
// tensor map. The field must lie at a multiple of 64 bytes.
func (b *Builder) ParamAddress(field any) Value {
	offset, _ := b.offsetOf(field)
	if offset%64 != 0 {
		b.Failf("a tensor map at offset %d of the parameters", offset)
	}
	return b.Op("cvta.param.u64", U64, b.Op("mov.u64", U64, Arg{Kind: Symbol, Name: ParamSymbol})).Add(offset)
}

// AllocShared reserves shared memory and returns its address, an S32.
func (b *Builder) AllocShared(bytes, alignment int) Value {
	offset := (b.SharedBytes + alignment - 1) / alignment * alignment
	b.SharedBytes = offset + bytes
	return b.Op("mov.u32", S32, Arg{Kind: Symbol, Name: SharedSymbol}).Add(offset)
}

// Special reads a 32-bit special register, such as "%ctaid.y", as an S32.
func (b *Builder) Special(name string) Value {
	return b.Op("mov.u32", S32, Arg{Kind: Symbol, Name: name})
}

// Thread is the thread's index in its block.
func (b *Builder) Thread() Value { return b.Special("%tid.x") }

// Lane is the thread's index in its warp.
func (b *Builder) Lane() Value { return b.Thread().And(31) }

// Warp is the warp's index in its block, broadcast by a shuffle so that ptxas
// knows it to be warp-uniform. All lanes of the warp must be active.
func (b *Builder) Warp() Value { return b.Thread().Shr(5).ShuffleFrom(0) }

// Block is the block's index along axis 0, 1 or 2 of the grid.
func (b *Builder) Block(axis int) Value { return b.Special("%ctaid." + "xyz"[axis:axis+1]) }

// Blocks is the grid's size along an axis.
func (b *Builder) Blocks(axis int) Value { return b.Special("%nctaid." + "xyz"[axis:axis+1]) }
