"""What is checked and timed on an NVIDIA GPU, as shell commands that start in the repository's root.

`$BIN` holds the programs: `NAME` for a main package, and `NAME.test` for a package's tests. `$LOGS` is for results.
"""

from dataclasses import dataclass


@dataclass
class Step:
    name: str
    command: str
    # What to build: "./x" for a program, "test ./x" for its tests, "dist" for the C libraries
    # and the CLI, or "frontend" for the client of cudnn-frontend.
    needs: list[str]
    seconds: int = 120
    # A benchmark has the machine to itself; checks run several at once.
    benchmark: bool = False


def program_of(need: str) -> str:
    kind, _, package = need.rpartition(" ")
    name = package.removeprefix("./").replace("/", "-") if package != "." else "root"
    return name + ".test" if kind else name


def go_test(name: str, package: str, flags: str, env: str = "", seconds: int = 120, benchmark: bool = False) -> Step:
    need = f"test {package}"
    return Step(name, f"cd {package} && {env} $BIN/{program_of(need)} -test.v {flags}", [need], seconds, benchmark)


def go_run(name: str, package: str, flags: str, env: str = "", seconds: int = 120) -> Step:
    return Step(name, f"{env} $BIN/{program_of(package)} {flags}", [package], seconds, benchmark=True)


def verify(name: str, flags: str, env: str = "", seconds: int = 120) -> Step:
    return Step(name, f"{env} {TENSLET} verify -j 6 {flags}", ["dist"], seconds)


def script(name: str, command: str, needs: str = "dist", seconds: int = 120, benchmark: bool = False) -> Step:
    return Step(name, f"python3 checks/{command}", [needs], seconds, benchmark)


TENSLET = "$BIN/dist/bin/tenslet"
OURS = f"--tenslet {TENSLET}"
ON_GPU = "TENSLET_DEVICE=cuda"
OUR_LIBRARIES = "LD_LIBRARY_PATH=$BIN/dist/lib:$LD_LIBRARY_PATH"
RANDOM_SCALED = (
    "c=$(mktemp) && cuda=$(dirname $(realpath $(which nvcc)))/.. && cc -O1 -I$cuda/include -o $c"
    " internal/compat/cublaslt/testdata/random_scaled.c -L$cuda/lib64 -lcublasLt -lm -ldl"
)
SCALED_GRAPHS = "$BIN/frontend --family scaled --count 60 --all"
CARDS = ["a100", "rtx3090", "rtx4090", "t4"]

# fmt: off
STEPS = [
    verify("verify-table", "--device cuda --size small --choices 3", seconds=240),
    verify("verify-edges", "--device cuda --kind all --family index,integer,scaled --choices 2", seconds=240),
    verify("verify-random", "--device cuda --random 2000 --choices 2", seconds=240),
    verify("verify-cpu", "--device cpu --size small"),
    *(verify(f"card-{card}", "--device cuda --size small --choices 2", f"TENSLET_CUDA_CARD={card}", 240)
      for card in CARDS),
    go_test("api", ".", "-test.short -test.skip RandomGraphsAgree", ON_GPU),
    # Compiling takes most of these steps' time, so run many at once.
    *(go_test(f"graphs-{i:02}", ".", "-test.run RandomGraphsAgree",
              f"{ON_GPU} TENSLET_TEST_GRAPHS=125 TENSLET_TEST_SEED={125 * i}", 300) for i in range(40)),
    go_test("igemm", "./internal/cuda/igemm",
            "-test.run 'OnGPU|(Epilogue|ConstantWeights|SharesB|Groups)/gpu'", seconds=300),
    go_test("igemm-cliffs", "./internal/cuda/igemm",
            "-test.run '(BF16x6|F64Tensor|Skinny|Narrow|FewChannels|MultistageOnHopper|Slices)/gpu'"),
    go_test("narrow-transposes", "./internal/cuda/pointwise", "-test.run FewTaps/gpu"),
    go_test("indirect-groups", "./internal/compat/cublaslt", "-test.run GroupsOnGPUs//gpu"),
    go_test("interpreter", "./internal/ptx/sim", "-test.run AtomicAddFlushes"),
    verify("card-rtx5090", "--device cuda --size small --family conv,matmul", "TENSLET_CUDA_CARD=rtx5090", 240),
    go_test("device", "./internal/cuda", "-test.run 'RatesOnGPU|ScaledCasesOnGPU'"),
    verify("verify-attention", "--device cuda --family attention --choices 4"),
    go_test("decode", "./internal/cuda/attention", "-test.run DecodeShapes/gpu"),
    go_test("fp8-attention", "./internal/cuda/attention", "-test.run FP8OnThreeWarpgroups"),
    go_test("weights", "./internal/cuda/mixed", "-test.run /gpu"),
    go_test("chat", "./examples/chat", "-test.run OnNVIDIA/gpu"),
    go_test("low-precision-graphs", "./internal/compat/opgraph", "-test.run LowPrecisionOnGPUs/gpu"),
    Step("scaled-cublaslt-vendor", f"{RANDOM_SCALED} && $c vendor 0 400", []),
    Step("scaled-cublaslt", f"{RANDOM_SCALED} && {OUR_LIBRARIES} $c tenslet 0 150", ["dist"]),
    Step("scaled-cudnn-vendor", f"{SCALED_GRAPHS} --vendor", ["frontend"]),
    Step("scaled-cudnn", f"{OUR_LIBRARIES} {SCALED_GRAPHS}", ["dist", "frontend"]),
    go_test("rnn", "./internal/cuda/sequence", "-test.run MMASync/gpu"),
    go_test("onnx-nodes", "./onnx", "-test.run NodesOnNVIDIA/gpu/sm90",
            "TENSLET_TEST_ONNX_NODES=$BIN/nodes", 400),
    go_test("hip", "./internal/rocm", "-test.run TiledKernelsOnNVIDIA", seconds=300),
    script("indexing", "indexing/fuzz_indexing.py $BIN/checks-indexing --device cuda", "./checks/indexing"),
    script("pytorch-fuzz", f"fuzz/run.py pytorch {OURS} --out $LOGS/fuzz --count 2000 --seconds 80 --jobs 6"),
    Step("pytorch-hosting", f"{TENSLET} exec --no-fallback -- python3 checks/pytorch/hosting.py", ["dist"]),
    go_test("onnx-quantized", "./onnx", "-test.run Dequantized", ON_GPU),
    *(script(f"exec-{part}", f"exec/handover.py {OURS} --out $LOGS/exec --parts {part}", seconds=400,
             benchmark=part not in ("training", "off"))
      for part in ["cost", "eager", "compiled", "jax", "training", "off"]),

    script("time-networks", "pytorch/network_speed.py $BIN/bench-networks", "./bench/networks", 400, benchmark=True),
    script("time-onnx", f"onnx/gpu_benchmark.py {OURS}", seconds=500, benchmark=True),
    script("time-new-lengths", f"pytorch/new_lengths.py {OURS}", seconds=200, benchmark=True),
    script("time-cards", "gpu/triton_speed.py --gpu $BIN/bench-gpu", "./bench/gpu", seconds=300, benchmark=True),
    script("time-scaled", "gpu/scaled_speed.py --gpu $BIN/bench-gpu --choices 5", "./bench/gpu", benchmark=True),
    script("time-attention-rows", "gpu/attention_rows.py --gpu $BIN/bench-gpu --choices 5", "./bench/gpu",
           benchmark=True),
    go_run("time-int4", "./bench/gpu", "-weights -only ^int4/ -choices 24"),
    go_run("time-weights", "./bench/gpu", "-weights"),
    go_run("time-resnet", "./bench/gpu", "-only ^train-", seconds=180),
    go_run("time-unusual", "./bench/gpu", "-only unusual -choices 4 -v"),
    go_run("time-corpus", "./bench/gpu", "-corpus tuning -for 90s -choices 3 -v", seconds=180),
    go_run("time-held-out", "./bench/gpu", "-corpus held-out -for 120s", seconds=200),
    go_run("time-indexing", "./internal/cuda/bandwidth", "-all -only '^(take|put|sort|scan|resample) '"),
    go_run("time-held", "./bench/fit", "-wgmma nhwc,nchw", "TENSLET_CUDA_CARD=rtx3090", 240),
    Step("time-held-rnn", f"TENSLET_CUDA_CARD=rtx3090 {TENSLET} bench --device cuda"
         " 'rnn x=f16[32,16,256] cell=lstm hidden=256'", ["dist"], benchmark=True),
    go_run("time-fit", "./bench/fit", "-save $LOGS/sm86.json", "TENSLET_CUDA_CARD=rtx3090", 240),
    go_test("time-hip", "./internal/rocm", "-test.run none -test.bench TiledKernelsOnNVIDIA -test.benchtime 1x",
            seconds=300, benchmark=True),
]
# fmt: on
