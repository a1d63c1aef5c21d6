package main

import (
	"fmt"
	"os"
	"strings"

	"github.com/mmcloughlin/avo/attr"
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/ir"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/pass"
	"github.com/mmcloughlin/avo/printer"
	"github.com/mmcloughlin/avo/reg"
)

// target is the bytes in a vector and in an element.
type target struct{ bytes, size int }

func (t target) wide() bool { return t.bytes == 64 }
func (t target) lanes() int { return t.bytes / t.size }

func (t target) name() string {
	return fmt.Sprintf("%sF%d", map[int]string{32: "AVX2", 64: "AVX512"}[t.bytes], 8*t.size)
}

// emitter writes one assembly file, with physical registers only.
type emitter struct {
	target
	c *build.Context
}

func newEmitter(t target) *emitter { return &emitter{t, build.NewContext()} }

// do emits an instruction. In its name, # stands for S or D by the element's
// size, and @ for D or Q. An int operand is an immediate, and a string a label.
func (e *emitter) do(name string, operands ...any) {
	letters := map[int]*strings.Replacer{4: strings.NewReplacer("#", "S", "@", "D"), 8: strings.NewReplacer("#", "D", "@", "Q")}
	parts := strings.Split(letters[e.size].Replace(name), ".")
	in := &ir.Instruction{Opcode: parts[0], Suffixes: parts[1:], IsTerminal: name == "RET" || name == "JMP"}
	for _, o := range operands {
		switch o := o.(type) {
		case int:
			in.Operands = append(in.Operands, operand.I64(o))
		case string:
			in.Operands = append(in.Operands, operand.LabelRef(o))
			in.IsBranch, in.IsConditional, in.IsTerminal = true, name != "JMP", false
		case operand.Op:
			in.Operands = append(in.Operands, o)
		}
	}
	e.c.Instruction(in)
}

// function starts a function that Go calls with one pointer, which it puts in r.
func (e *emitter) function(name string, r reg.Register) {
	e.c.Function(name)
	e.c.Attributes(attr.NOSPLIT)
	e.c.SignatureExpr("func(args *struct{})")
	e.c.Load(e.c.Param("args"), r)
}

func (e *emitter) ret() {
	e.do("VZEROUPPER")
	e.do("RET")
}

// sized is vector register i, at a width of at least so many bytes.
func sized(i, bytes int) reg.Register {
	return reg.Vector.Lookup(reg.Index(i), map[int]reg.Spec{16: reg.S128, 32: reg.S256, 64: reg.S512}[max(bytes, 16)])
}

func (e *emitter) v(i int) reg.Register { return sized(i, e.bytes) }

func opmask(i int) reg.Register { return reg.Opmask.Lookup(reg.Index(i), reg.S64) }

func at(base reg.Register, offset int) operand.Mem { return operand.Mem{Base: base, Disp: offset} }

// member is a field of a Go struct, whose offset comes from go_asm.h.
func member(base reg.Register, name string) operand.Mem {
	return operand.Mem{Base: base, Symbol: operand.Symbol{Name: name}}
}

// onesThenZeros returns the middle of a table of so many set bytes and as many clear ones.
func (e *emitter) onesThenZeros(bytes int) operand.Mem {
	table := e.c.StaticGlobal("onesThenZeros")
	e.c.DataAttributes(attr.RODATA | attr.NOPTR)
	for i := range 2 * bytes / 8 {
		e.c.AppendDatum(operand.I64(8*i/bytes - 1))
	}
	return table.Offset(bytes)
}

func (e *emitter) write(pkg, stem string) error {
	file, err := e.c.Result()
	if err != nil {
		return err
	}
	file.Includes = append(file.Includes, "funcdata.h", "go_asm.h")
	if err := pass.Compile.Execute(file); err != nil {
		return fmt.Errorf("%s: %w", stem, err)
	}
	text, err := printer.NewGoAsm(printer.Config{Name: generatorName}).Print(file)
	if err != nil {
		return err
	}
	return os.WriteFile(fmt.Sprintf("../../%s/%s_amd64.s", pkg, strings.ToLower(stem)), text, 0o644)
}
