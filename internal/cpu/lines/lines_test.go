package lines_test

import (
	"fmt"
	"testing"

	"github.com/tenslet/tenslet/internal/cpu/vec/vectest"
	"github.com/tenslet/tenslet/internal/optest"
)

var solvers = vectest.Solvers{Prefixes: []string{"reduce", "int-reduce", "cpu.scan"}}

func TestRandomSlabs(t *testing.T) {
	solvers.Random(t, 200, func(r optest.Rand) string {
		slabs, terms, abreast := optest.OneOf(r, 1, 2, 5, 41), optest.OneOf(r, 2, 3, 9, 19, 70), optest.OneOf(r, 1, 1, 2, 3, 1+r.IntN(30))
		x, one := fmt.Sprintf("[%d,%d,%d]", slabs, terms, abreast), fmt.Sprintf("[%d,1,%d]", slabs, abreast)
		if r.IntN(4) == 0 {
			x += fmt.Sprintf(":(%d,%d,1)", terms*(abreast+1)+3, abreast+1)
		}
		float, integer := optest.OneOf(r, "f32", "f64"), optest.OneOf(r, "i8", "u8", "i16", "u16", "i32", "u32", "i64")
		by, scanned := optest.OneOf(r, "sum", "min", "max"), optest.OneOf(r, "f32", "f32", "f64", "i64", "u64")+x
		return optest.OneOf(r,
			fmt.Sprint("reduce by=", by, " in=", float, x, " out=", float, one),
			fmt.Sprint("reduce by=", optest.OneOf(r, "min", "max"), " in=", float, x, " out=", float, one, " indices=i32", one),
			fmt.Sprint("int-reduce by=", by, " in=", integer, x, " out=", optest.OneOf(r, integer, "i64"), one),
			fmt.Sprint("scan axis=1 x=", scanned, " y=", optest.OneOf(r, "@x", scanned), optest.OneOf(r, "", " reverse")))
	})
}

func TestSeveralTasks(t *testing.T) {
	solvers.Check(t,
		"reduce by={sum|min} in=f32[4000,9,3] out=f32[4000,1,3]", "reduce by={sum|min} in=f32[2,20000,3] out=f32[2,1,3]",
		"reduce by=max in=f64[2,20000,3] out=f64[2,1,3] indices=i64[2,1,3]",
		"int-reduce by={sum|min|max} in=i8[2,20000,3] out=i64[2,1,3]", "int-reduce by={sum|min|max} in=u32[70001] out=u64[1]",
		"scan axis=1 x={f32|i64}[3001,9,{1|5}]")
}
