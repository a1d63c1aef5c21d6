package index_test

import (
	"testing"

	"github.com/tenslet/tenslet/internal/cpu/vec/vectest"
)

var solvers = vectest.Solvers{Family: "index", Prefixes: []string{"cpu."}}

func TestTable(t *testing.T) { solvers.Table(t) }

func TestRepeatableOnEveryInstructionSet(t *testing.T) {
	solvers.Check(t,
		"take x=f32[300,384] index=i64[200,1]", "put y=f32[30,600] index=i64[200,1] mode=add",
		// Stacks of short rows, and short lines.
		"take x={u8|f32}[250,9,{1|3|20}] index={i32|i64}[1,7,1] axis=1", "take x=f16[90,9,3] y=f16[90,4,3] index=i32[1,1,1] axis=1 consecutive",
		"put y={f32|f64|i64}[250,5,{1|3|20}] index=i64[1,7,1] axis=1 mode={replace|add|max}",
		"take x={u8|f16|f32}[9,300,{1|3|7|20|150}] index=i32[1,290,1] axis=1", "put y={f32|f64}[9,300,{1|3|7|20}] index=i64[1,290,1] axis=1 mode={replace|add}",
		"scan x={f32|i64}[251,9,{1|3|20}] axis=1{| reverse}", "sort x=f32[3000,3,2] axis=1",
		"sort x=f32[9,3000] values=f32[9,{3000|100|7}] axis=1", "scan x=f32[{270000|40,2100}]",
		"resample x={f32|f16}[300,70] weights=f32[130,{2|9}] axis={0|1}")
}
