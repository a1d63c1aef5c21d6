// Command philox writes the assembly that draws uniform numbers for package training.
//
// Each 64-bit lane holds one word of one block in its low half, and rubbish in
// its high half, so that one widening product gives both halves of a round's.
package main

import (
	"log"
	"os"

	"github.com/mmcloughlin/avo/attr"
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/pass"
	"github.com/mmcloughlin/avo/printer"
	"github.com/mmcloughlin/avo/reg"
)

const (
	rounds = 10
	// groups of blocks advance together, to hide a product's latency.
	groups = 2
)

func main() {
	c := build.NewContext()
	emitter{c, 4}.emit("uniformAVX2")
	emitter{c, 8}.emit("uniformAVX512")
	if err := write(c); err != nil {
		log.Fatal(err)
	}
}

func write(c *build.Context) error {
	file, err := c.Result()
	if err != nil {
		return err
	}
	if err := pass.Compile.Execute(file); err != nil {
		return err
	}
	text, err := printer.NewGoAsm(printer.Config{Name: "ukernel/_gen/philox"}).Print(file)
	if err != nil {
		return err
	}
	return os.WriteFile("../../training/uniform_amd64.s", text, 0o644)
}

type emitter struct {
	*build.Context
	lanes int
}

func (e emitter) vector() reg.VecVirtual {
	if e.lanes == 8 {
		return e.ZMM()
	}
	return e.YMM()
}

func (e emitter) emit(name string) {
	e.Function(name)
	e.Attributes(attr.NOSPLIT)
	e.SignatureExpr("func(args *struct{})")
	args, draws, count := e.Load(e.Param("args"), e.GP64()), e.GP64(), e.GP64()
	// These offsets follow the Go struct uniformArgs.
	at := func(offset int) operand.Mem { return operand.Mem{Base: args, Disp: offset} }
	const drawsAt, countAt, blocksAt, stepAt, offsetAt, multipliersAt, scaleAt, keysAt = 0, 8, 16, 80, 88, 96, 104, 108
	splat := func(offset int) reg.VecVirtual {
		v := e.vector()
		e.VPBROADCASTD(at(offset), v)
		return v
	}
	e.MOVQ(at(drawsAt), draws)
	e.MOVQ(at(countAt), count)
	blocks, step, m0, m1 := e.vector(), e.vector(), splat(multipliersAt), splat(multipliersAt+4)
	e.VMOVUPS(at(blocksAt), blocks)
	e.VPBROADCASTQ(at(stepAt), step)

	e.Label("next")
	var counters [groups][4]reg.VecVirtual
	for g := range counters {
		counters[g] = [4]reg.VecVirtual{e.vector(), e.vector(), splat(offsetAt), splat(offsetAt + 4)}
		e.VMOVAPS(blocks, counters[g][0])
		e.VPSRLQ(operand.Imm(32), blocks, counters[g][1])
		e.VPADDQ(step, blocks, blocks)
	}
	for round := range rounds {
		k0, k1 := splat(keysAt+8*round), splat(keysAt+8*round+4)
		for g, c := range counters {
			e.VPMULUDQ(m0, c[0], c[0])
			e.VPMULUDQ(m1, c[2], c[2])
			counters[g] = [4]reg.VecVirtual{e.mix(c[2], c[1], k0), c[2], e.mix(c[0], c[3], k1), c[0]}
		}
	}
	scale, bytes := splat(scaleAt), 8*e.lanes
	for g, c := range counters {
		first, second, even := e.join(c[0], c[1]), e.join(c[2], c[3]), e.vector()
		e.VPUNPCKLQDQ(second, first, even)
		e.VPUNPCKHQDQ(second, first, first)
		for i, words := range []reg.VecVirtual{even, first} {
			e.VPSRLD(operand.Imm(8), words, words)
			e.VCVTDQ2PS(words, words)
			e.VMULPS(scale, words, words)
			e.VMOVUPS(words, operand.Mem{Base: draws, Disp: (2*g + i) * bytes})
		}
	}
	e.ADDQ(operand.U32(2*groups*bytes), draws)
	e.SUBQ(operand.U32(4*groups*e.lanes), count)
	e.JG(operand.LabelRef("next"))
	e.VZEROUPPER()
	e.RET()
}

// mix returns the product's high half ^ word ^ key, in word's register.
func (e emitter) mix(product, word, key reg.VecVirtual) reg.VecVirtual {
	high := e.vector()
	e.VPSHUFD(operand.Imm(0xf5), product, high)
	if e.lanes == 8 {
		e.VPTERNLOGD(operand.Imm(0x96), high, key, word)
	} else {
		e.VPXOR(key, word, word)
		e.VPXOR(high, word, word)
	}
	return word
}

// join returns two words side by side in each lane, in the second's register.
func (e emitter) join(low, high reg.VecVirtual) reg.VecVirtual {
	e.VSHUFPS(operand.Imm(0x88), high, low, high)
	e.VPSHUFD(operand.Imm(0xd8), high, high)
	return high
}
