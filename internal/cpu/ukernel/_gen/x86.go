package main

import (
	"fmt"
	"math"
	"slices"

	"github.com/mmcloughlin/avo/attr"
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/pass"
	"github.com/mmcloughlin/avo/printer"
	"github.com/mmcloughlin/avo/reg"
)

// x86 emits AVX2 or AVX-512 through avo.
type x86 struct {
	target
	c      *build.Context
	tables map[string]operand.Mem
}

func newX86(t target) *x86 {
	return &x86{target: t, c: build.NewContext(), tables: map[string]operand.Mem{}}
}

func (m *x86) text() ([]byte, error) {
	file, err := m.c.Result()
	if err != nil {
		return nil, err
	}
	file.Includes = append(file.Includes, "go_asm.h")
	if err := pass.Compile.Execute(file); err != nil {
		return nil, err
	}
	return printer.NewGoAsm(printer.Config{Name: generatorName}).Print(file)
}

// R15 is left alone because dynamic linking clobbers it, and BP because profilers follow it.
var x86Registers = []reg.GPPhysical{
	reg.RDI, reg.RAX, reg.RBX, reg.RCX, reg.RDX, reg.RSI, reg.R8, reg.R9, reg.R10, reg.R11, reg.R12, reg.R13, reg.R14,
}

func (m *x86) wide() bool { return m.bytes == 64 }

func (m *x86) sized(v vector, bytes int) operand.Op {
	return reg.Vector.Lookup(reg.Index(v), map[int]reg.Spec{16: reg.S128, 32: reg.S256, 64: reg.S512}[bytes])
}

func (m *x86) v(v vector) operand.Op { return m.sized(v, m.bytes) }

func (m *x86) at(a address) operand.Mem {
	at := operand.Mem{Base: x86Registers[a.base], Disp: a.offset}
	if a.index != args {
		return at.Idx(x86Registers[a.index], 1)
	}
	return at
}

func (m *x86) member(f member) operand.Mem {
	return operand.Mem{Base: x86Registers[f.base], Symbol: operand.Symbol{Name: f.name}}
}

// typed emits the single or the double form of an instruction.
func (m *x86) typed(single, double func(...operand.Op), operands ...operand.Op) {
	if m.size == 8 {
		single = double
	}
	single(operands...)
}

// table returns read-only elements with the given bits.
func (m *x86) table(name string, bits ...uint64) operand.Mem {
	if _, ok := m.tables[name]; !ok {
		m.tables[name] = m.c.StaticGlobal(name)
		m.c.DataAttributes(attr.RODATA | attr.NOPTR)
		for _, b := range bits {
			if m.size == 8 {
				m.c.AppendDatum(operand.U64(b))
			} else {
				m.c.AppendDatum(operand.U32(b))
			}
		}
	}
	return m.tables[name]
}

func (m *x86) multiplesOf(step int) operand.Mem {
	var bits []uint64
	for lane := range m.lanes() {
		bits = append(bits, uint64(lane*step))
	}
	return m.table(fmt.Sprint("multiplesOf", step), bits...)
}

func (m *x86) describe() target { return m.target }

func (m *x86) begin(name, argument string) {
	m.c.Function(name)
	m.c.Attributes(attr.NOSPLIT)
	m.c.SignatureExpr("func(args *struct{})")
	m.c.Comment("args points to a " + argument + ".")
	m.c.Load(m.c.Param("args"), x86Registers[args])
}

func (m *x86) end() {
	m.c.VZEROUPPER()
	m.c.RET()
}

func (m *x86) label(name string) { m.c.Label(name) }
func (m *x86) jump(label string) { m.c.JMP(operand.LabelRef(label)) }

func (m *x86) jumpIf(r gpr, c condition, value int, label string) {
	m.c.CMPQ(x86Registers[r], operand.I32(value))
	m.branch(c, label)
}

func (m *x86) jumpIfMember(r gpr, c condition, value member, label string) {
	m.c.CMPQ(x86Registers[r], m.member(value))
	m.branch(c, label)
}

func (m *x86) jumpIfEqual(f member, value int, label string) {
	m.c.CMPQ(m.member(f), operand.I32(value))
	m.branch(equal, label)
}

func (m *x86) branch(c condition, label string) {
	[...]func(operand.Op){equal: m.c.JEQ, notEqual: m.c.JNE, less: m.c.JLT, greater: m.c.JGT}[c](operand.LabelRef(label))
}

func (m *x86) countDown(r gpr, n int, label string) {
	m.c.SUBQ(operand.I32(n), x86Registers[r])
	m.c.JGT(operand.LabelRef(label))
}

func (m *x86) set(r gpr, value int)              { m.c.MOVQ(operand.I32(value), x86Registers[r]) }
func (m *x86) move(r, from gpr)                  { m.c.MOVQ(x86Registers[from], x86Registers[r]) }
func (m *x86) add(r, other gpr)                  { m.c.ADDQ(x86Registers[other], x86Registers[r]) }
func (m *x86) addConstant(r gpr, value int)      { m.c.ADDQ(operand.I32(value), x86Registers[r]) }
func (m *x86) andConstant(r gpr, value int)      { m.c.ANDQ(operand.I32(value), x86Registers[r]) }
func (m *x86) get(r gpr, from member)            { m.c.MOVQ(m.member(from), x86Registers[r]) }
func (m *x86) put(to member, r gpr)              { m.c.MOVQ(x86Registers[r], m.member(to)) }
func (m *x86) addMember(r gpr, from member)      { m.c.ADDQ(m.member(from), x86Registers[r]) }
func (m *x86) multiplyMember(r gpr, from member) { m.c.IMULQ(m.member(from), x86Registers[r]) }

func (m *x86) prefetch(level int, at address) {
	[...]func(operand.Op){1: m.c.PREFETCHT0, 2: m.c.PREFETCHT1}[level](m.at(at))
}

func (m *x86) mask(k mask) operand.Op {
	if m.wide() {
		return [...]operand.Op{mask1: reg.K1, mask2: reg.K2, mask3: reg.K3}[k]
	}
	return m.v(vector(16 - k))
}

func (m *x86) setMask(k mask, count gpr) { m.maskBelow(k, count, m.multiplesOf(1)) }

func (m *x86) setEvenMask(k mask, count gpr) {
	var numbers []uint64
	for pair := range m.lanes() / 2 {
		numbers = append(numbers, uint64(pair), math.MaxInt32)
	}
	m.maskBelow(k, count, m.table("evenLanes", numbers...))
}

func (m *x86) loadSpread(v vector, from address) { m.c.VPMOVZXDQ(m.at(from), m.v(v)) }

// maskBelow selects the lanes whose number in a table is less than the count.
func (m *x86) maskBelow(k mask, count gpr, lanes operand.Mem) {
	r := x86Registers[count]
	switch last := m.v(31); {
	case m.wide() && m.size == 8:
		m.c.VPBROADCASTQ(r, last)
		m.c.VPCMPGTQ(lanes, last, m.mask(k))
	case m.wide():
		m.c.VPBROADCASTD(r.As32(), last)
		m.c.VPCMPGTD(lanes, last, m.mask(k))
	default:
		low := m.sized(vector(16-k), 16)
		m.c.VMOVQ(r, low)
		m.typed(m.c.VPBROADCASTD, m.c.VPBROADCASTQ, low, m.mask(k))
		m.typed(m.c.VPCMPGTD, m.c.VPCMPGTQ, lanes, m.mask(k), m.mask(k))
	}
}

func (m *x86) load(v vector, from address, k mask) {
	switch {
	case k == whole:
		m.c.VMOVUPS(m.at(from), m.v(v))
	case !m.wide():
		m.c.VMASKMOVPS(m.at(from), m.mask(k), m.v(v))
	case m.size == 8:
		m.c.VMOVUPD_Z(m.at(from), m.mask(k), m.v(v))
	default:
		m.c.VMOVUPS_Z(m.at(from), m.mask(k), m.v(v))
	}
}

func (m *x86) store(to address, v vector, k mask) {
	switch {
	case k == whole:
		m.c.VMOVUPS(m.v(v), m.at(to))
	case m.wide():
		m.typed(m.c.VMOVUPS, m.c.VMOVUPD, m.v(v), m.mask(k), m.at(to))
	default:
		m.c.VMASKMOVPS(m.v(v), m.mask(k), m.at(to))
	}
}

func (m *x86) broadcast(v vector, from operand.Mem) {
	m.typed(m.c.VBROADCASTSS, m.c.VBROADCASTSD, from, m.v(v))
}

func (m *x86) splat(v vector, from address)      { m.broadcast(v, m.at(from)) }
func (m *x86) splatMember(v vector, from member) { m.broadcast(v, m.member(from)) }

func (m *x86) constant(v vector, value float64) {
	bits := math.Float64bits(value)
	if m.size == 4 {
		bits = uint64(math.Float32bits(float32(value)))
	}
	m.broadcast(v, m.table(fmt.Sprintf("bits%x", bits), bits))
}

func (m *x86) factor(v vector, base, index gpr) {
	m.broadcast(v, m.at(address{base: base, index: index}))
}

func (m *x86) multiplyAddFactor(sum, x, factor vector) { m.multiplyAdd(sum, x, factor) }

func (m *x86) loadF16(v vector, from address) { m.c.VCVTPH2PS(m.at(from), m.v(v)) }

func (m *x86) loadBF16(v vector, from address) {
	m.c.VPMOVZXWD(m.at(from), m.v(v))
	m.c.VPSLLD(operand.U8(16), m.v(v), m.v(v))
}

// splatPair loads two float32s to every pair of lanes.
func (m *x86) splatPair(v vector, from address) { m.c.VBROADCASTSD(m.at(from), m.v(v)) }

// loadDoubled loads the even float32s, or for a parity of 1 the odd, each to both lanes of its pair.
func (m *x86) loadDoubled(v vector, from address, parity int) {
	[...]func(...operand.Op){m.c.VMOVSLDUP, m.c.VMOVSHDUP}[parity](m.at(from), m.v(v))
}

// addPairs sets v to the sums of a's pairs of lanes and then b's, and changes a, b and spare.
func (m *x86) addPairs(v, a, b, spare vector) {
	for _, x := range slices.Compact([]vector{a, b}) {
		m.c.VMOVSHDUP(m.v(x), m.v(spare))
		m.sum(x, x, spare)
	}
	m.evens(a, b, spare)
	m.copyVector(v, a)
}

func (m *x86) zero(v vector) {
	low := m.sized(v, 16)
	m.c.VXORPS(low, low, low)
}

func (m *x86) arithmetic(single, double func(...operand.Op), v, a, b vector) {
	m.typed(single, double, m.v(b), m.v(a), m.v(v))
}

func (m *x86) copyVector(v, from vector)  { m.c.VMOVAPS(m.v(from), m.v(v)) }
func (m *x86) sum(v, a, b vector)         { m.arithmetic(m.c.VADDPS, m.c.VADDPD, v, a, b) }
func (m *x86) difference(v, a, b vector)  { m.arithmetic(m.c.VSUBPS, m.c.VSUBPD, v, a, b) }
func (m *x86) product(v, a, b vector)     { m.arithmetic(m.c.VMULPS, m.c.VMULPD, v, a, b) }
func (m *x86) multiplyAdd(s, a, b vector) { m.arithmetic(m.c.VFMADD231PS, m.c.VFMADD231PD, s, a, b) }

func (m *x86) multiplySubtract(s, a, b vector) {
	m.arithmetic(m.c.VFNMADD231PS, m.c.VFNMADD231PD, s, a, b)
}

// rectify relies on VMAX returning its second source when either is NaN.
func (m *x86) rectify(v, zeros vector) { m.arithmetic(m.c.VMAXPS, m.c.VMAXPD, v, zeros, v) }

func (m *x86) interleave(v, a, b vector, piece int, high bool) {
	side := 0
	if high {
		side = 1
	}
	switch {
	case piece == 4:
		[...]func(...operand.Op){m.c.VUNPCKLPS, m.c.VUNPCKHPS}[side](m.v(b), m.v(a), m.v(v))
	case piece == 8:
		[...]func(...operand.Op){m.c.VUNPCKLPD, m.c.VUNPCKHPD}[side](m.v(b), m.v(a), m.v(v))
	case m.wide(): // taking the even or odd quarters twice over transposes the quarters
		m.c.VSHUFF32X4([...]operand.U8{0x88, 0xdd}[side], m.v(b), m.v(a), m.v(v))
	default:
		m.c.VPERM2F128([...]operand.U8{0x20, 0x31}[side], m.v(b), m.v(a), m.v(v))
	}
}

func (m *x86) evens(a, b, spare vector) {
	if m.wide() {
		m.c.VMOVUPS(m.multiplesOf(2), m.v(spare))
		m.typed(m.c.VPERMT2PS, m.c.VPERMT2PD, m.v(b), m.v(spare), m.v(a))
		return
	}
	if m.size == 8 {
		m.c.VUNPCKLPD(m.v(b), m.v(a), m.v(a))
	} else {
		m.c.VSHUFPS(operand.U8(0x88), m.v(b), m.v(a), m.v(a))
	}
	m.c.VPERMPD(operand.U8(0xd8), m.v(a), m.v(a))
}

func (m *x86) storeTotal(to address, v, spare vector) {
	fold := func(bytes int) {
		m.typed(m.c.VADDPS, m.c.VADDPD, m.sized(spare, bytes), m.sized(v, bytes), m.sized(v, bytes))
	}
	low, other := m.sized(v, 16), m.sized(spare, 16)
	if m.wide() {
		m.c.VEXTRACTF64X4(operand.U8(1), m.v(v), m.sized(spare, 32))
		fold(32)
		m.c.VEXTRACTF32X4(operand.U8(1), m.sized(v, 32), other)
	} else {
		m.c.VEXTRACTF128(operand.U8(1), m.v(v), other)
	}
	fold(16)
	m.c.VUNPCKHPD(low, low, other)
	fold(16)
	if m.size == 4 {
		m.c.VMOVSHDUP(low, other)
		fold(16)
	}
	m.typed(m.c.VMOVSS, m.c.VMOVSD, low, m.at(to))
}
