package main

import (
	"fmt"
	"slices"
	"strings"
)

// size is about how many elements a problem has: enough to hide a call's overhead, and few enough for the caches.
const size = 60_000

// problems lists lines in which {a|b} stands for each alternative, and equal placeholders take the same.
func problems() []string {
	return slices.Concat(pointwiseProblems(), lineProblems(), productProblems(), windowProblems(), trainingProblems())
}

func pointwiseProblems() []string {
	const floats, integers = "{f32|f64}", "{i8|u8|i16|i32|i64}"
	flat := fmt.Sprintf("[%d]", size)
	lines := []string{
		"map program={add|div|max|atan2|mod}(x0,x1) in=" + floats + flat + "," + floats + flat,
		"map program={floor|exp|tanh|erf|tan}(x0) in=" + floats + flat,
		"map program=lt(x0,x1) in=" + floats + flat + "," + floats + flat + " out=bool" + flat,
		"map program=x0 in={u8|i8|i16|i32|i64|f32|f64}" + flat + " out=" + floats + flat,
		"int-map op={add wrap|mul wrap|xor|shr|truncdiv|mod|max|lt} in=" + integers + flat + "," + integers + flat,
		"int-map op={add wrap|truncdiv|lt} in=" + integers + flat + "," + integers + "[1]",
		"int-map op={neg|abs} wrap in={i8|i16|i32|i64}" + flat,
		"int-map op=copy in=" + integers + flat + " out={i32|i64}" + flat,
		"int-map op=select in=u8" + flat + ",i64" + flat + ",i64" + flat,
	}
	// Broadcasts and slices that leave a short innermost loop.
	for _, n := range []int{2, 3, 4, 7, 16, 33} {
		for _, t := range [][2]string{{"map program=add(x0,x1)", floats}, {"int-map op=add wrap", "{u8|i32|i64}"}} {
			rows := size / n
			lines = append(lines, strings.ReplaceAll(fmt.Sprintf(
				"%s in=T[%d,%d],T{[%[3]d]|[%[2]d,1]|[%[2]d,%[3]d]:t|[%[2]d,%[3]d]:(%d,1)|[%[2]d,%[3]d]:(%[5]d,2)}", t[0], rows, n, n+1, 2*n), "T", t[1]),
				strings.ReplaceAll(fmt.Sprintf("%s in=T[%d,5,%d],T{[%[2]d,1,%[3]d]|[5,1]}", t[0], rows/5, n), "T", t[1]))
		}
	}
	// Copies of views: changes of layout, pixel shuffles and their inverses, nearest upsampling, slices and patches.
	for _, view := range []string{
		"[2,100,100,3]:(30000,100,1,10000)", "[2,3,100,100]:(30000,1,300,3)", "[30000,2]:(1,30000)", "[2,30000]:(1,2)", "[7000,9]:(1,7000)",
		"[4000,4,4]:(16,1,4)", "[7000,3,3]:(9,1,3)", "[400,12,12]:(144,1,12)", "[250,250]:(1,250)", "[100,100,6]:(6,600,1)", "[170,170,2]:(2,340,1)",
		"[6,50,2,50,2]:(10000,50,5000,1,2500)", "[3,48,3,48,3]:(20736,48,6912,1,2304)", "[3,36,4,36,4]:(20736,36,5184,1,1296)",
		"[6,2,2,50,50]:(10000,100,1,200,2)", "[3,4,4,36,36]:(20736,144,1,576,4)", "[70,2,70,2,3]:(840,6,12,3,1)", "[70,2,70,2,3]:(840,2,12,1,4)",
		"[300,2,50,2]:(50,0,1,0)", "[70,2,70,2,3]:(210,0,3,0,1)", "[60000]:(2)", "[60000]:(3)", "[20000,3]:(4,1)", "[9,9,3,16,16]:(2304,16,20736,144,1)",
	} {
		shape, _, _ := strings.Cut(view, ":")
		lines = append(lines, "map program=x0 in={u8|f32|f64}"+view+" out={u8|f32|f64}"+shape, "map program=x0 in=u8"+view+" out=f32"+shape,
			"int-map op=copy in={i32|i64}"+view+" out={i32|i64}"+shape)
	}
	return lines
}

// lineProblems work along axis 1 of [outer, n, inner].
func lineProblems() (lines []string) {
	for _, n := range []int{2, 3, 4, 9, 17, 50, 1000, size / 4} {
		for _, inner := range []int{1, 2, 3, 5, 20, 100} {
			outer := size / n / inner
			if outer == 0 {
				continue
			}
			along := func(n int) string { return fmt.Sprintf("[%d,%d,%d]", outer, n, inner) }
			x, one, list := along(n), along(1), fmt.Sprintf("i64[1,%d,1]", n)
			lines = append(lines,
				"reduce by={sum|max} in={f32|f64}"+x+" out={f32|f64}"+one, "reduce by=max in=f32"+x+" out=f32"+one+" indices=i64"+one,
				"int-reduce in={u8|i32|i64}"+x+" out=i64"+one, "int-reduce by=max in={u8|i64}"+x+" out={u8|i64}"+one,
				"softmax axes=1 x=f32"+x, "softmax-backward axes=1 y=f32"+x,
				"norm axes=1 epsilon=0.01 x={f32|f64}"+x, "norm-backward axes=1 epsilon=0.01 x=f32"+x+" dx=f32"+x,
				"scan axis=1 x={f32|i64}"+x, "sort axis=1 x=f32"+x,
				"take axis=1 x={u8|f32}"+x+" index="+list, "put axis=1 mode=add y=f32"+x+" index="+list,
				fmt.Sprintf("resample axis=1 x=f32%s weights=f32[%d,2]", x, n))
		}
	}
	flat := fmt.Sprintf("[1,%d,1]", size)
	lines = append(lines, "scan axis=1 x={f32|f64|i64}"+flat, "reduce by={sum|max} in=f32"+flat+" out=f32[1,1,1]", "int-reduce in={u8|i32|i64}"+flat+" out=i64[1,1,1]")
	return append(lines, "{lrn|lrn-backward} size=5 alpha=0.1 beta={0.75|0.6} k=2 x=f32[{5000,3,2,2|2,3,100,100|1000,64,1,1}]")
}

func productProblems() (lines []string) {
	for _, m := range []int{1, 2, 3, 4, 8, 20, 5000} {
		for _, n := range []int{1, 2, 3, 4, 8, 20, 5000} {
			for _, k := range []int{1, 2, 3, 4, 8, 20, 50_000} {
				if work := m * n * k; work <= 500_000 && (m == n || m == k || n == k || min(m, n, k) == 1 || work > 10_000) {
					lines = append(lines, fmt.Sprintf("matmul a={f32|f64}[%d,%d,%d] b={f32|f64}[%[1]d,%[3]d,%d]{|:t}", max(size/work, 1), m, k, n))
				}
			}
		}
	}
	for _, sizes := range [][3]int{{1, 3, 20_000}, {1, 20_000, 3}, {7000, 3, 3}, {3, 3, 7000}, {3, 7000, 3}, {60_000, 1, 1}, {1, 1, 60_000}, {40, 40, 40}} {
		m, n, k := sizes[0], sizes[1], sizes[2]
		b := fmt.Sprintf(" b=i8[%d,%d]{|:const}", k, n)
		lines = append(lines, fmt.Sprintf("scaled-matmul a=u8[%d,%d]%s", m, k, b), fmt.Sprintf("scaled-matmul a=f32[%d,%d]%s bscale=f32[1,%d]", m, k, b, n))
	}
	return append(lines,
		"matmul a=f32[5000,{3|4},{3|4}]:t b=f32[{1|5000},{3|4},{3|4}]", "matmul a=f32[1,{3|4},{3|4}] b=f32[5000,{3|4},{1|3}]",
		"matmul a=f32[1,{1|2|3},50000]:t b=f32[1,50000,{1|3}]",
		"{attention|attention-backward} scale=0.5 q=f32[500,2,{1|3|8},{2|8|32}] k=f32[500,2,{2|9},{2|8|32}]")
}

func windowProblems() (lines []string) {
	const passes, layouts = "conv pass={forward|data|weights} ", "{:nchw|:nhwc}"
	for _, image := range [][]int{{1, 20_000}, {2000, 9}, {1, 140, 140}, {800, 5, 5}, {1, 3000, 3}, {1, 27, 27, 27}} {
		shape := func(first, second int, rest []int) string {
			return strings.ReplaceAll(fmt.Sprint(append([]int{first, second}, rest...)), " ", ",")
		}
		for _, c := range []int{1, 2, 3, 8} {
			x := "f32" + shape(image[0], c, image[1:]) + layouts
			if c == 1 {
				x = strings.TrimSuffix(x, layouts)
			}
			lines = append(lines,
				"pool mode={max|average} {size=2 stride=2|size=3 pad=1|size=3 stride=3} x="+x,
				"pool-backward mode=average {size=2 stride=2|size=3 pad=1} dx="+x)
			for _, taps := range []int{1, 3} {
				filter := slices.Repeat([]int{taps}, len(image)-1)
				window := fmt.Sprintf(" pad=%d stride={1|2}", taps/2)
				if lines = append(lines, passes+"x="+x+" w=f32"+shape(1, c, filter)+window); c > 1 {
					lines = append(lines, passes+"x="+x+" w=f32"+shape(c, 1, filter)+window+fmt.Sprint(" groups=", c))
				}
			}
		}
	}
	return append(lines, "grid-sample x=f32[2,{1|3|32|96},40,40]"+layouts+" grid=f32[2,50,50,2]",
		"grid-sample-backward x=f32[2,{1|3|32|96},40,40]"+layouts+" grid=f32[2,50,50,2]",
		"{affine-grid grid|affine-grid-backward dgrid}=f32[{2,120,120|3000,3,3|10,1000,3},2]")
}

func trainingProblems() (lines []string) {
	for _, hidden := range []int{1, 3, 8, 32} {
		for _, batch := range []int{1, 3, 100} {
			x := fmt.Sprintf("=f32[%d,%d,3] hidden=%d", max(size/10/batch/hidden, 2), batch, hidden)
			lines = append(lines, "rnn cell={tanh|lstm|gru} x"+x, "{rnn-backward-data dx|rnn-backward-weights x}"+x+" cell=tanh")
		}
	}
	for _, sizes := range [][4]int{{2000, 1, 3, 1}, {500, 1, 30, 3}, {4, 500, 3, 1}, {10, 100, 5, 3}, {100, 2, 30, 20}, {20, 3, 1000, 2}} {
		x := fmt.Sprintf("f32[%d,%d,%d]", sizes[0], sizes[1], sizes[2])
		lines = append(lines, fmt.Sprintf("ctc x=%s gradient=%[1]s labels=i32[%d,%d] input=log-probabilities with=log-probabilities", x, sizes[1], sizes[3]))
	}
	flat := fmt.Sprintf("{f32|f64}[%d]", size)
	return append(lines, "random from={uniform|normal} b=1 out="+flat, "dropout p=0.3 x="+flat,
		"adam step=3 learningrate=0.1 beta1=0.9 beta2=0.99 epsilon=0.01 param="+flat)
}
