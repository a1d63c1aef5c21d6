package attention_test

import (
	"testing"

	"github.com/tenslet/tenslet/internal/cpu/vec/vectest"
)

var solvers = vectest.Solvers{Family: "attention", Prefixes: []string{"attention", "lower.attention"}}

func TestTable(t *testing.T) { solvers.Table(t) }

// These shapes have several query chunks and key tiles, whose sizes depend on the thread count and the head dimension.
func TestSeveralTasks(t *testing.T) {
	solvers.Check(t,
		"{attention|attention-backward} q=f32[1,2,500,8] k=f32[1,1,600,8]{| causal=bottomright window=100 dropout=0.2}",
		"attention-backward q=f32[2,2,100,4] k=f32[2,1,270,4] bias=f32[{1,2,100,270|2,2,1,270}] dbias=f32[{1,2,100,270|2,2,1,270}] causal=bottomright",
		"{attention|attention-backward} q=f32[1,1,50,1500] k=f32[1,1,70,1500] v=f32[1,1,70,8]",
	)
}

// Few queries take dot products with the keys, and read the keys and values in place if they can.
func TestFewQueries(t *testing.T) {
	solvers.Check(t,
		"attention q=f32[2,2,{1|4|6},{5|32}] k=f32[2,1,531,{5|32}]{| bias=f32[2,1,1,531]| causal=bottomright window=290}",
		"attention q=f32[4,{6|12},1,16] k=f32[4,2,300,16] bias=f32[4,1,1,300] causal=bottomright keylengths=i32[4]",
		"attention q=f32[2,8,1,16] k={f32|i8}[40,2,{16|300},16] keypages=i32[2,20] keylengths=i32[2]",
		"attention q={f16|f64}[1,2,3,16] k={f16|f64}[1,2,270,16] bias={f16|f64}[1,2,3,270] causal=bottomright",
		"attention q=f32[1,3,{2|50},16]:(2400,16,48,1) k=f32[1,3,301,16]:(14448,16,48,1) v=f32[1,3,301,16]:(14448,16,48,1) bias=f32[1,1,{2|50},301]",
	)
}

func TestOneHeadInEachLane(t *testing.T) {
	vectest.Solvers{Prefixes: []string{"lower.compact-scores"}}.Check(t,
		"{attention|attention-backward} q={f32|f64|bf16}[17,4,3,5] k={f32|f64|bf16}[17,{4|2},6,5]",
		"{attention|attention-backward} q=f32[17,4,3,5] k=f32[17,4,6,5] {causal=bottomright window=2|bias=f32[1,4,3,6] dropout=0.2|querylengths=i32[17] keylengths=i32[17]}",
		"attention q=f32[17,4,3,5] k=f32[17,4,6,5] sinks=f32[1,4,1] logsumexp=f32[17,4,3]",
		"attention-backward q=f32[17,4,3,5] k=f32[17,4,6,5] bias=f32[1,4,3,6] dbias=f32[1,4,3,6]",
	)
}
