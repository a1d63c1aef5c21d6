package isa

import (
	"encoding/binary"
	"strings"
)

func cpuid(leaf uint32) (a, b, c, d uint32)

func identify(p *Description) {
	const highest, brand, caches = 0x80000000, 0x80000002, 0x80000006
	if last, _, _, _ := cpuid(highest); last < caches {
		return
	}
	var name []byte
	for leaf := range uint32(3) {
		a, b, c, d := cpuid(brand + leaf)
		for _, word := range [...]uint32{a, b, c, d} {
			name = binary.LittleEndian.AppendUint32(name, word)
		}
	}
	if words := strings.Fields(strings.TrimRight(string(name), "\x00")); len(words) > 0 {
		p.Model = strings.Join(words, " ")
	}
	if _, _, c, _ := cpuid(caches); c>>16 != 0 {
		p.L2 = int(c>>16) << 10
	}
}
