package optest

import (
	"fmt"
	"slices"

	"github.com/tenslet/tenslet/internal/ir"
)

func matmulFamily() Family {
	const eitherOrder = "a={f32|f16}[40,72]{:nchw|:t} b={f32|f16}[72,24]{:t|:nchw}"
	small := Problems(Small,
		"matmul a={f32|f64|f16|bf16|i8}[13,19] b={f32|f64|f16|bf16|i8}[19,7]",
		"matmul "+eitherOrder+" c={f32|f16}[40,24]{|:t}",
		"matmul a=bf16[136,80] b=bf16[80,72]{|:t}",
		"matmul a={f32|f16}[3,1,8,16] b={f32|f16}[2,16,8]",
		"matmul a=f16[3,{9|1},16] b=f16[16,24] program=add(x0,x1) in=f16[{24|3,1,24}]",
		"matmul a=f16[24,16] b=f16[3,16,9]:t c=f16[3,24,9]:t",
		"matmul a={f32|f16}[9,16]:(24,1) b={f32|f16}[16,8]:(40,1) c={f32|f16}[9,8]:(16,1)",
		"matmul a=f32[5,6]:(2,11) b=f32[6,4]:(0,3) c=f32[5,4]:(2,13)",
		"matmul a=f16[16,16]:unaligned b=f16[16,16] c=f16[16,16]{|:unaligned}",
		"matmul a={f32|bf16}[1,200] b={f32|bf16}[200,40]{|:t}",
		"matmul a=f32[50,70]{|:t} b=f32[70,1]",
		"matmul a=f32[1,1] b=f32[1,1]",
		"matmul a=f32[4,0] b=f32[0,5]",
		"matmul a=f32[0,3] b=f32[3,5]",
		"matmul a=f16[16,32] b=f16[32,16] c=f32[16,16]",
		"matmul a=i8[24,48] b=i8[48,16]:t c={i32|f32|i8}[24,16]",
		"matmul a=i8[9,40] b=i8[40,20]:const",
		"matmul a={e4m3|e5m2}[24,48] b=e4m3[48,16]:t c={f32|bf16|e4m3}[24,16] program=mul(x0,s0) scalars=?",
		"matmul a=e4m3fnuz[5,9] b=e5m2fnuz[9,6]",
		"matmul a={f32|bf16}[24,32] b={f32|bf16}[32,40]:t:const program=gelu(add(x0,x1)) in={f32|bf16}[40]",
		"matmul a=f16[24,16]:t b=f16[16,8]:t program=add(x0,x1) in=f16[24,1]",
		"matmul a={f32|f16}[17,24] b={f32|f16}[24,16] c={f32|f16}[17,16] program=add(mul(x0,s0),mul(x1,s1)) scalars=?,? in=@c",
	)
	large := Problems(Large,
		"matmul a={f32|bf16}[392,520]{:nchw|:t} b={f32|bf16}[520,776]{:t|:nchw}",
		"matmul a={f32|f64|f16}[257,301] b={f32|f64|f16}[301,259]",
		"matmul a={f32|f16}[6,200,136] b={f32|f16}[6,136,264]{|:t}",
		"matmul a={f32|bf16}[{1|7|16},2048] b={f32|bf16}[2048,1032]{|:t}",
		"matmul a={f32|f16}[64,20000]:t b={f32|f16}[20000,72]",
		"matmul a=bf16[2304,256] b=bf16[256,2312]:t program=relu(add(add(x0,x1),x2)) in=bf16[2312],bf16[2304,2312]",
		"matmul a={i8|e4m3}[300,528] b={i8|e4m3}[528,272]:t",
		"matmul a=f32[70001,2,3] b=f32[3,2]",
		"matmul a=f64[264,200]{:nchw|:t} b=f64[200,136]{:nchw|:t}",
		"matmul a=bf16[4099,{4,4|16,16}] b=bf16[4099,{4,4|16,16}]",
		"matmul a=f16[30011,10] b=f16[10,10]:t program=add(x0,x1) in=f16[10]",
	)
	ones := Case{
		Name: "linear layer of ones", Problem: "matmul a=f32[2,4] b=f32[4,3]:t program=add(x0,x1) in=f32[3]",
		Data: map[string][]float64{"a": {1}, "b": {1}, "in[0]": {1}}, Want: map[string][]float64{"c": {5}},
	}
	return Family{Name: "matmul", Cases: slices.Concat(small, large, []Case{ones}, hugeMatmuls()), Random: randomMatmul, Templates: templates(
		"matmul a=T[M,K]{:nchw|:t} b=T[K,C]{:t|:nchw}",
		"matmul a=T[N,G,M,K] b=T[G,K,C]",
		"matmul a=T[N,K] b=T[K,C]:t:const program=gelu(add(x0,x1)) in=T[C]",
		"matmul a=T[M,K] b=T[K,C] c=T[M,C] program=add(mul(x0,s0),mul(x1,s1)) scalars=?,? in=@c",
		"matmul a={i8|e4m3}[M,2*K] b={i8|e4m3}[2*K,2*C]:t c=T[M,2*C]")}
}

func randomMatmul(r Rand) string {
	t := OneOf(r, ir.F32, ir.F32, ir.F16, ir.BF16, ir.F64, ir.I8, ir.E4M3, OneOf(r, ir.E5M2, ir.E4M3FNUZ, ir.E5M2FNUZ))
	size := func() int { return (1 + r.IntN(9)) * OneOf(r, 1, 8, 8, 3) }
	m, n, k := size(), size(), size()
	var batchA, batchB, batch []int
	for range OneOf(r, 0, 0, 0, 1, 1, 2, 3) {
		b := 1 + r.IntN(2)
		shared := OneOf(r, [2]int{b, b}, [2]int{1, b}, [2]int{b, 1})
		batchA, batchB, batch = append(batchA, shared[0]), append(batchB, shared[1]), append(batch, b)
	}
	layout := func(t ir.DType, dims []int) string {
		if r.IntN(3) == 2 {
			return RandomLayout(r, t, dims...)
		}
		return ir.Packed(t, dims...).String() + OneOf(r, "", ":t")
	}
	result, dims := ir.DefaultResultType(t), slices.Concat(batch, []int{m, n})
	return fmt.Sprintf("matmul a=%s b=%s c=%s", layout(t, append(batchA, m, k)), layout(t, append(batchB, k, n)), layout(result, dims)) +
		randomEpilogue(r, "c", result, dims, len(dims)-1-r.IntN(2))
}
