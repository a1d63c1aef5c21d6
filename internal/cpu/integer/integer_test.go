package integer_test

import (
	"testing"

	"github.com/tenslet/tenslet/internal/cpu"
	"github.com/tenslet/tenslet/internal/cpu/vec/vectest"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/optest"
	"github.com/tenslet/tenslet/internal/optest/suite"
)

func TestTable(t *testing.T) {
	table := suite.Suite{Device: cpu.New(2), Families: []string{"integer"}}
	t.Run("cases", table.Cases)
	t.Run("random", table.Random)
}

// Each loop of assembly meets its types' extremes, on every instruction set.
func TestVectorKernels(t *testing.T) {
	const types = "{i8|u8|i16|u16|i32|u32|i64|u64}"
	extremes := []float64{0, 1, -1, 2, 5, -7, 63, 64, 127, -128, 255, 32767, -32768, 65535, 1 << 31, -1 << 31, 1 << 32, 1<<52 - 1, 1 << 62, 1 << 63, -1 << 63, 1 << 64}
	for _, c := range optest.Problems(optest.Small,
		"int-map op={add|sub|mul|add wrap|sub wrap|mul wrap|and|or|xor|shl|shr|min|max|lt|le|eq|ne|truncdiv|floormod} in="+types+"[467],"+types+"[467]",
		"int-map op={neg|abs|neg wrap|abs wrap|not} in="+types+"[70]", "int-map op=select in=bool[70],"+types+"[70],"+types+"[70]",
		"int-map op={add wrap|max} in={i8|u16}[70],i64[1] out={i8|u16}[70]", "int-map op=lt in={i8|u16}[70],i64[1]",
		"int-map op=copy{| wrap} in="+types+"[70] out={u8|i16|i32|i64}[70]",
		"int-reduce by={sum|sum wrap|min|max} in="+types+"[9,13,{1|3|6}] out="+types+"[9,1,{1|3|6}]",
		"int-reduce in={i64|u64}[700,18] out={i64|u64}[1,{1|18}]", "int-reduce by={min|max} in={i64|u64}[700,18] out={i64|u64}[1,{1|18}] indices=i32[1,{1|18}]",
	) {
		c.Data = map[string][]float64{}
		op, err := ir.Parse(c.Problem)
		if err != nil {
			t.Fatal(err)
		}
		for i, o := range ir.Operands(op) {
			if o.Read { // lists of different lengths repeat through every pair
				c.Data[o.Name] = extremes[i:]
			}
		}
		vectest.Solvers{Prefixes: []string{"int-"}}.Verify(t, c)
	}
}

// Quotients just under a whole number are where dividing as floats could go wrong.
func TestDivisionAsFloats(t *testing.T) {
	const top = 1<<50 - 1
	for _, c := range optest.Problems(optest.Small, "int-map op={truncdiv|floordiv|mod|floormod} in={i64|u64}[72],{i64|u64}[72]") {
		c.Data = map[string][]float64{"in[0]": {top, -top, top - 1, 0, 7, -7, top / 3 * 3, 1}, "in[1]": {top, top - 1, -top, 3, -3, 0, 1, -1, top/3 + 1}}
		vectest.Solvers{Prefixes: []string{"int-"}}.Verify(t, c)
	}
}

func TestSeveralTasks(t *testing.T) {
	vectest.Solvers{Prefixes: []string{"int-"}}.Check(t,
		"int-map op=mul in={i64|i16}[3,33,701],i32[33,1] out=i64[3,33,701]{|:nhwc}",
		"int-map op={xor|add wrap|sub wrap} in={u8|i16|i32}[35,1001]:unaligned,{u8|i16|i32}[{35,1001|1001|35,1}]",
		"int-map op=sub wrap in=i64[],i8[40001] out=u8[40001]",
		"int-reduce by={sum|product|product wrap} in=i64[200,300] out=i64[{1,1|200,1|1,300}]",
		"int-reduce by=min in=i8[200,300] out=i8[{1,1|1,300}] indices=i32[{1,1|1,300}]",
	)
}
