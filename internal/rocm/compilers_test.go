package rocm_test

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"github.com/tenslet/tenslet/internal/diskcache"
	"github.com/tenslet/tenslet/internal/dynlib"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/plan"
	"github.com/tenslet/tenslet/internal/rocm"
)

// compiler is a real hipRTC or NVRTC, whose functions differ in little but their prefix.
type compiler struct {
	*dynlib.Library
	prefix, code string
}

func (c compiler) compile(text string, options ...string) ([]byte, error) {
	function := func(name string) dynlib.Func { return must(c.Func(c.prefix + name)) }
	cString := func(text string) *byte { return unsafe.StringData(text + "\x00") }
	var program uintptr
	function("CreateProgram").Call(uintptr(unsafe.Pointer(&program)), uintptr(unsafe.Pointer(cString(text))), uintptr(unsafe.Pointer(cString("tenslet.hip"))), 0, 0, 0)
	defer func() { function("DestroyProgram").Call(uintptr(unsafe.Pointer(&program))) }()
	fetch := func(name string) []byte {
		var size int
		function(name+"Size").Call(program, uintptr(unsafe.Pointer(&size)))
		data := make([]byte, size+1)
		function(name).Call(program, uintptr(unsafe.Pointer(&data[0])))
		return data
	}
	var pointers []*byte
	for _, option := range options {
		pointers = append(pointers, cString(option))
	}
	if status := int32(function("CompileProgram").Call(program, uintptr(len(pointers)), uintptr(unsafe.Pointer(&pointers[0])))); status != 0 {
		return nil, fmt.Errorf("status %d: %.4000s", status, fetch("GetProgramLog"))
	}
	return fetch("Get" + c.code), nil
}

var macroName = regexp.MustCompile(`(?m)^#define (\w+)`)

// together joins kernels into one program, since hipRTC takes longer to start than to compile most of them. Kernel i is run<i>.
func together(sources []string) string {
	var text strings.Builder
	for i, source := range sources {
		fmt.Fprintf(&text, "#define run run%d\nnamespace kernel%[1]d {\n%s\n}\n#undef run\n", i, source)
		for _, macro := range macroName.FindAllStringSubmatch(source, -1) {
			fmt.Fprintln(&text, "#undef", macro[1])
		}
	}
	return text.String()
}

// TestAMDsCompilerTakesTheKernels needs a real hipRTC, though no GPU: TENSLET_TEST_HIPRTC names its library.
// Each tiled kernel is compiled for three cards, and each of the others for one.
func TestAMDsCompilerTakesTheKernels(t *testing.T) {
	library, path := os.Getenv("TENSLET_TEST_HIPRTC"), filepath.Join(t.TempDir(), "sources")
	if library == "" && os.Getenv("CI") == "true" {
		t.Fatal("TENSLET_TEST_HIPRTC is not set")
	} else if library == "" {
		t.Skip("TENSLET_TEST_HIPRTC is not set")
	}
	if withRelease(t, 7, "STANDIN_SOURCES="+path) {
		buildEveryKindOfKernel(must(rocm.Open(0)))
		return
	}
	sources := strings.Split(strings.TrimSuffix(string(must(os.ReadFile(path))), "\f"), "\f")
	slices.Sort(sources)
	hipRTC, cards := compiler{must(dynlib.Open(library)), "hiprtc", "Code"}, []string{"gfx1030", "gfx1100", "gfx90a"}
	for turn, card := range cards {
		var own []string
		for i, source := range sources {
			if i%len(cards) == turn || strings.Contains(source, "__shared__") {
				own = append(own, source)
			}
		}
		text := together(own)
		key := fmt.Append(nil, must(filepath.EvalSymlinks(library)), card, text)
		code, cached := diskcache.Code.Get(key)
		if !cached {
			var err error
			if code, err = hipRTC.compile(text, "-O3", "-std=c++17", "--offload-arch="+card); err != nil {
				t.Fatalf("%s: %v", card, err)
			}
			_ = diskcache.Code.Put(key, code)
		}
		for i, source := range own {
			if shared, scratch := memoryOf(code, fmt.Sprint("run", i)); strings.Contains(source, "__shared__") && (shared > 64<<10 || scratch > 0) {
				_, macros, _ := strings.Cut(source, "struct Args")
				t.Errorf("on %s this kernel takes %d bytes of shared memory and %d of scratch:\n%.3000s", card, shared, scratch, macros)
			}
		}
	}
}

// memoryOf reads the first two fields of a kernel's descriptor.
func memoryOf(code []byte, kernel string) (shared, scratch uint32) {
	file := must(elf.NewFile(bytes.NewReader(code)))
	symbols := must(file.DynamicSymbols())
	symbol := symbols[slices.IndexFunc(symbols, func(s elf.Symbol) bool { return s.Name == kernel+".kd" })]
	section := file.Sections[symbol.Section]
	descriptor := must(section.Data())[symbol.Value-section.Addr:]
	return binary.LittleEndian.Uint32(descriptor), binary.LittleEndian.Uint32(descriptor[4:])
}

func buildEveryKindOfKernel(d *rocm.Device) {
	selection := func(problem string) *plan.Selection {
		return must(plan.Select(d, ir.GraphOf(must(ir.Parse(problem))), plan.Options{}))
	}
	for _, problem := range everyKindOfKernel {
		for _, s := range selection(problem).Alternatives() {
			if !slices.ContainsFunc(s.Solvers(), func(name string) bool { return isTiled(name) || name == "miopen.conv" }) {
				must(s.Build())
			}
		}
	}
	for problem, choice := range everyKindOfTiledKernel {
		solver, config, _ := strings.Cut(choice, "/")
		must(must(selection(problem).With(plan.ChoiceID{Solver: solver, Config: config})).Build())
	}
}

// everyKindOfTiledKernel has those that need the most registers.
var everyKindOfTiledKernel = map[string]string{
	"matmul a=f32[512,4096] b=f32[4096,512]": "hip.gemm/128x128-split",
	"conv x=f16[2,320,64,64] w=f16[640,320,3,3] pad=1 program=mul(add(x0,x1),sigmoid(add(x0,x1))) in=f16[1,640,1,1]": "hip.gemm/128x128",
	"conv pass=data x=bf16[2,15,32,32,32] w=bf16[63,15,3,3,3] pad=1 stride=2":                                        "hip.gemm/16x256",
	"conv pass=weights x=f64[2,64,9,9]:nhwc w=f64[64,64,3,3]:nhwc":                                                   "hip.gemm/64x64",
	"matmul a=f32[8,4096] b=f32[4096,512]:t":                                                                         "hip.gemm/gemv",
	"conv x=f16[1,128,64,64] w=f16[8,128,3,3] pad=1":                                                                 "hip.gemm/gemv-split",
	"attention q=f32[1,1,4096,512]":                                                                                  "hip.attention",
	"attention-backward q=f16[1,8,4096,192]":                                                                         "hip.attention-backward",
	"attention q=bf16[1,2,99,127] bias=f32[1,1,99,99] dropout=0.1 causal=topleft scoremod=tanh(x0)":                  "hip.attention",
	"norm x=f16[2,32,8,65536] axes=2,3 scale=f16[1,32,8,1] bias=f16[1,32,8,1] program=mul(x0,sigmoid(x0))":           "hip.rows/split",
	"norm x=f16[2,32,16,1024] axes=2,3 scale=f16[1,32,16,1] bias=f16[1,32,16,1] program=mul(x0,sigmoid(x0))":         "hip.rows/resident",
	"norm-backward x=f32[64,8192] axes=1 scale=f32[1,8192] mean=f32[64,1] invstd=f32[64,1]":                          "hip.rows/resident",
	"map program=x0 in=f16[2,64,9,9] out=f32[2,64,9,9]:nhwc":                                                         "hip.transpose",
}

var everyKindOfKernel = slices.Concat([]string{
	"conv x=f16[2,3,6,6] w=f16[4,3,3,3] flip=true program=max(x0,0)", "conv pass=data x=f64[1,2,5] w=f64[2,2,3]", "conv pass=weights x=i8[1,2,5,5,5] w=i32[2,2,3,3,3] y=i8[1,2,3,3,3]",
	"matmul a=e4m3[4,4] b=e5m2fnuz[4,4] c=bf16[4,4]", "reduce by=max in=bf16[2,9000] out=bf16[2,1] indices=i64[2,1]",
	"norm x=f16[2,3,4] axes=0,2 scale=f32[1,3,1] bias=f32[1,3,1]", "reduce by=min skipnan in=f16[4,9] out=f16[4,1]", "pool x=f16[1,2,5,5] size=2", "pool x=f32[1,2,5,5] size=2 mode=average", "pool-backward x=f16[1,2,5,5] size=2", "random out=f32[9] from=normal b=1",
	"ctc x=f32[4,2,3] labels=i32[2,2] gradient=f32[4,2,3]", "grid-sample x=f32[1,1,2,2] grid=f32[1,1,8,2]", "grid-sample-backward x=f32[1,1,2,2] grid=f32[1,1,8,2]",
	"take x=f16[4,3] index=i64[2,1]", "put y=f32[4] index=i32[1] mode=max", "put y=i64[4] index=i32[9] mode=add", "sort x=bf16[9]", "scan x=f16[9000] reverse", "resample x=f16[9] weights=f32[4,2]",
	"int-map op=pow in=i64[3],i16[3]", "int-map op=floordiv wrap in=u64[3],u64[3]", "int-reduce in=i64[2,9000] out=i64[2,1]",
}, everyOperator("f32", "e4m3fnuz"), everyOperator("f64", "i64"), everyOperator("i16", "u64"))

func everyOperator(in, out string) []string {
	program := "select(x0,neg(x0),1)"
	for op := range strings.FieldsSeq("abs sqrt exp expm1 log log1p tanh sigmoid erf sin cos tan floor ceil round trunc") {
		program = fmt.Sprintf("%s(%s)", op, program)
	}
	for op := range strings.FieldsSeq("add sub mul div min max pow mod atan2 lt le eq ne") {
		program = fmt.Sprintf("%s(%s,x0)", op, program)
	}
	return []string{fmt.Sprintf("map program=%s in=%s[3] out=%s[3]", program, in, out)}
}
