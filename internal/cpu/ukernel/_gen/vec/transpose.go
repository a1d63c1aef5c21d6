package main

import (
	"fmt"
	"strings"

	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

func generateTransposes() error {
	e := newEmitter(targets[0])
	var table, declarations strings.Builder
	for _, size := range []int{1, 2, 4, 8} {
		for _, bytes := range []int{64, 32, 16} {
			name := fmt.Sprintf("transpose%dBy%d", size, bytes)
			e.transpose(name, size, bytes)
			fmt.Fprintf(&declarations, "//go:noescape\nfunc %s(args *strip)\n\n", name)
			fmt.Fprintf(&table, "case size == %d && bytes == %d:\n%s(s)\n", size, bytes, name)
		}
	}
	e.function("fence", reg.RAX)
	e.do("SFENCE")
	e.do("RET")
	e.inRoom()
	if err := e.write("vec", "transposes"); err != nil {
		return err
	}
	return writeGo("vec", "transposes", fmt.Sprintf(
		"func transposeStrip(size, bytes int, s *strip) {\nswitch {\n%s}\n}\n\n%s//go:noescape\nfunc fence(args *struct{})\n\n//go:noescape\nfunc withStackRoom(args *run)\n", &table, &declarations))
}

// transpose turns a strip of bytes/size rows into vectors, 16 bytes of each row
// at a time. Bytes need 17 registers, and so AVX-512.
func (e *emitter) transpose(name string, size, bytes int) {
	dst, dstStride, src, srcStride, blocks := reg.RDI, reg.R8, reg.RSI, reg.R9, reg.RCX
	stream, ahead := reg.R10, reg.R11
	e.function(name, reg.RAX)
	for i, r := range []reg.Register{dst, dstStride, src, srcStride, blocks, stream, ahead} {
		e.do("MOVQ", member(reg.RAX, "strip_"+[]string{"dst", "dstStride", "src", "srcStride", "blocks", "stream", "ahead"}[i]), r)
	}
	n := 16 / size
	registers := make([]int, n)
	threeRows := reg.RDX
	e.do("LEAQ", at(srcStride, 0).Idx(srcStride, 2), threeRows)
	e.c.Label("block")
	e.do("TESTQ", ahead, ahead)
	e.do("JEQ", "fetched")
	e.do("TESTQ", 3, blocks) // four blocks make a line
	e.do("JNE", "fetched")
	e.do("LEAQ", at(src, 0).Idx(ahead, 1), reg.RAX)
	for range bytes / size {
		e.do("PREFETCHT0", at(reg.RAX, 0))
		e.do("ADDQ", srcStride, reg.RAX)
	}
	e.c.Label("fetched")
	e.do("MOVQ", src, reg.RAX)
	for lane := range bytes / 16 {
		for i := range registers {
			row, first := lane*n+i, at(reg.RAX, 0)
			if row > 0 && row%4 == 0 {
				e.do("LEAQ", first.Idx(srcStride, 4), reg.RAX)
			}
			from := [...]operand.Mem{first, first.Idx(srcStride, 1), first.Idx(srcStride, 2), first.Idx(threeRows, 1)}[row%4]
			switch registers[i] = i; {
			case lane == 0:
				e.do("VMOVUPS", from, sized(i, 16))
			case bytes == 32:
				e.do("VINSERTF128", lane, from, sized(i, bytes), sized(i, bytes))
			default:
				e.do("VINSERTF32X4", lane, from, sized(i, bytes), sized(i, bytes))
			}
		}
	}
	// Each round is a perfect shuffle of the n² elements in a lane; log₂ n of them transpose it.
	unpack, free := map[int]string{1: "BW", 2: "WD", 4: "DQ", 8: "QDQ"}[size], n
	for round := 1; round < n; round *= 2 {
		var shuffled []int
		for i := range n / 2 {
			a, b := registers[i], registers[i+n/2]
			e.do("VPUNPCKL"+unpack, sized(b, bytes), sized(a, bytes), sized(free, bytes))
			e.do("VPUNPCKH"+unpack, sized(b, bytes), sized(a, bytes), sized(b, bytes))
			shuffled, free = append(shuffled, free, b), a
		}
		registers = shuffled
	}
	e.do("ADDQ", 16, src)
	e.do("TESTQ", stream, stream)
	e.do("JNE", "streaming")
	for _, store := range []string{"VMOVUPS", "VMOVNTPS"} {
		if store == "VMOVNTPS" {
			e.c.Label("streaming")
		}
		for _, r := range registers {
			e.do(store, sized(r, bytes), at(dst, 0))
			e.do("ADDQ", dstStride, dst)
		}
		e.do("DECQ", blocks)
		e.do("JNE", "block")
		e.ret()
	}
}

// inRoom emits a function that lends its frame to Go, which would clear one of its own on every call.
func (e *emitter) inRoom() {
	e.c.Function("withStackRoom")
	e.c.SignatureExpr("func(args *struct{})")
	arguments := e.c.AllocLocal(16 + stackRoomBytes)
	e.do("NO_LOCAL_POINTERS")
	e.c.Load(e.c.Param("args"), reg.RAX)
	e.do("MOVQ", reg.RAX, arguments)
	e.do("LEAQ", arguments.Offset(16), reg.RAX)
	e.do("MOVQ", reg.RAX, arguments.Offset(8))
	e.do("CALL", symbol("·runInRoom(SB)"))
	e.do("RET")
}
