"""The programs that handover.py runs, each with a way to tell what it gets wrong that it got right on the vendor's."""

import importlib.util
import math
import os
import re
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CUDA = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
# PyTorch's checks, with the families that each reaches.
PYTORCH = {
    "edges": ["all", "dense", "backward", "conv", "norm", "attention", "rnn", "ctc"],
    "blas": ["all", "dense", "matmul"],
    "hosting": ["all", "dense", "backward", "conv", "norm", "attention", "rnn"],
}
NAMES = ["differential", *PYTORCH]


@dataclass
class Client:
    name: str
    command: list[str]
    regressions: Callable[[str, str], list[str]]  # from its output and the vendor's
    families: list[str] = field(default_factory=list)  # those to switch off, unless all of them


def passes(output: str) -> set[str]:
    return set(re.findall(r"^ok +(.*?)(?:: \S+ of the largest)?$", output, re.M))


def no_longer_passing(ours: str, theirs: str) -> list[str]:
    return [f"{name} no longer passes" for name in sorted(passes(theirs) - passes(ours))]


def named(name: str, out: Path) -> Client:
    if name not in PYTORCH:
        return differential(out)
    script = ROOT / "checks" / "pytorch" / f"{name}.py"
    return Client(name, [sys.executable, str(script)], no_longer_passing, PYTORCH[name])


def cudnn_flags() -> tuple[list[str], list[str]]:
    """Returns the compiler's and the linker's flags for the cuDNN that PyTorch uses."""
    spec = importlib.util.find_spec("nvidia.cudnn")
    if not spec or not spec.submodule_search_locations:
        raise SystemExit("NVIDIA's cuDNN wheel is not installed")
    cudnn = Path(next(iter(spec.submodule_search_locations)))
    libraries = [cudnn / "lib", *sorted(cudnn.parent.glob("*/lib")), CUDA / "lib64"]
    includes = [cudnn / "include", CUDA / "include", *sorted(cudnn.parent.glob("*/include"))]
    rpath = ":".join(map(str, libraries))
    return [f"-I{path}" for path in includes], [
        *(f"-L{path}" for path in libraries),
        f"-Wl,-rpath,{rpath}",
        "-l:libcudnn.so.9",
        "-ldl",
        "-lm",
    ]


def differential(out: Path) -> Client:
    """cuDNN's differential program, whose results here come from either library."""
    data = ROOT / "internal" / "compat" / "cudnn" / "testdata"
    compiling, linking = cudnn_flags()
    subprocess.run(
        ["cc", "-w", *compiling, *(data / "differential").glob("*.c"), *linking, "-o", out / "differential"], check=True
    )

    def regressions(ours: str, theirs: str) -> list[str]:
        got = {words[0]: words[1:] for words in map(str.split, ours.splitlines())}
        faults = []
        for name, status, kind, *values in map(str.split, theirs.splitlines()):
            if status == "0" and got.get(name, ["missing"])[0] != "0":
                faults.append(f"{name} has status {got.get(name, ['missing'])[0]}")
            elif status == "0" and not served_differently(name) and not near(got[name][2:], values, kind):
                faults.append(f"{name} has other values")
        return faults

    # The vendor's library ranks peers by another rule.
    groups = sorted(path.stem for path in (data / "vendor").glob("*.txt") if path.stem != "peer")
    recorded = {
        line.split()[0] for group in groups for line in (data / "vendor" / f"{group}.txt").read_text().splitlines()
    }

    def served_differently(name: str) -> bool:
        """The tests record only the results that both libraries define alike, but for these faults of the vendor's."""
        return name not in recorded or bool(
            re.search(r"\.norm0\..*/dx$|\.single/variance$|\.count1/runningvariance$", name)
        )

    return Client("differential", [str(out / "differential"), *groups], regressions)


def near(got: list[str], want: list[str], kind: str) -> bool:
    a, b = [float(x) for x in got], [float(x) for x in want]
    tolerance = {"exact": 0, "f64": 1e-11, "f32": 2e-5, "f16": 4e-3, "bf16": 2e-2}[kind]
    bound = tolerance * max([0.1, *(abs(x) for x in b if math.isfinite(x))])
    return len(a) == len(b) and all(
        x == y or abs(x - y) <= bound or (math.isnan(x) and math.isnan(y)) for x, y in zip(a, b, strict=True)
    )


def samples(program: Path, cases: str) -> Client:
    """A Catch2 program, such as cudnn-frontend's samples."""
    command = [sys.executable, str(Path(__file__).with_name("catch2.py")), str(program.resolve()), "--cases", cases]
    return Client(program.name, command, no_longer_passing)
