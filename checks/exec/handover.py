"""Checks `tenslet exec` against NVIDIA's own libraries, on a GPU.

With each family of solvers off, and all, whatever passes on the vendor's libraries must pass through the hand-over,
for under 3 µs more a call. `--compare` must find no fault in ten models under PyTorch, eager and compiled, or in JAX.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import clients

CHECKS = Path(__file__).resolve().parent.parent
# The tasks of check.py in which each family runs.
TASKS = {
    "all": ["unet", "lstm_ctc", "gpt", "layers"],
    "dense": ["unet", "gpt"],
    "backward": ["lstm_ctc", "gpt", "unet"],
    "conv": ["unet"],
    "norm": ["unet"],
    "matmul": ["gpt"],
    "attention": ["gpt"],
    "rnn": ["lstm_ctc"],
    "ctc": ["lstm_ctc"],
    "grid": ["layers"],
}
SETTINGS = ["bf16-nhwc-plain", "f32-nchw-deterministic"]
FAMILIES = [*TASKS, "dropout", "lrn", "map", "pool", "reduce", "softmax"]
MODELS = "resnet50 mobilenet_v3 convnext resnet3d unet lstm_ctc gpt vit efficientnet swin".split()  # noqa: SIM905
PARTS = ["cost", "eager", "compiled", "jax", "samples", "training", "off"]
MAX_MICROSECONDS = 3

Job = Callable[[], list[str]]


@dataclass
class Result:
    status: int
    output: str
    report: dict[str, Any]


@dataclass
class Runner:
    tenslet: str
    out: Path
    seconds: int

    def run(self, name: str, command: list[str], flags: list[str] | None = None) -> Result:
        """Runs a command, under exec if there are flags for it, and keeps its log. Each has its own winners."""
        report = self.out / f"{name}.json"
        report.unlink(missing_ok=True)
        env = os.environ | {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "2"}
        if flags is not None:
            command = [self.tenslet, "exec", "--report", "--report-json", str(report), *flags, "--", *command]
            env["TENSLET_CACHE_DIR"] = str(self.out / ("compared" if "--compare" in flags else "cache"))
        command = ["timeout", "--kill-after=5", str(self.seconds), *command]  # which ends its children too
        output = self.out / f"{name}.out"
        with output.open("w") as out, (self.out / f"{name}.log").open("w") as log:
            done = subprocess.run(command, env=env, stdout=out, stderr=log, check=False)
        return Result(done.returncode, output.read_text(), json.loads(report.read_text()) if report.exists() else {})


def python(script: str, *args: str) -> list[str]:
    return [sys.executable, str(CHECKS / script), *args]


def training(runner: Runner, tasks: list[str], *flags: str) -> list[str]:
    command = python("pytorch/check.py", "--tenslet", runner.tenslet, "--out", str(runner.out / "training"))
    result = runner.run(
        "-".join(["training", *tasks, *flags]), [*command, "--tasks", *tasks, "--settings", *SETTINGS, *flags]
    )
    faults = re.findall(r"^FAIL (.*)", result.output, re.M)
    return [f"{flags}: {fault}" for fault in faults or ["check.py failed"] * bool(result.status)]


def trained_with(runner: Runner, task: str, family: str) -> list[str]:
    faults = training(runner, [task], "--sides", "tenslet", "--off", family)
    print(f"training {task} with {family} off: {len(faults)} faults")
    return faults


def like_the_vendor(runner: Runner, client: clients.Client, vendor: Result, *flags: str) -> list[str]:
    ours = runner.run("".join([client.name, *flags]), client.command, list(flags))
    faults = client.regressions(ours.output, vendor.output)
    if ours.status not in (0, vendor.status):
        faults.append(f"status {ours.status}")
    served = sum(ours.report.get("Served", {}).values())
    if flags == ("--off", "all") and (served or not handed_over(ours)):
        faults.append("it was not all handed over")
    name = " ".join([client.name, *flags])
    print(f"{name}: served {served}, handed over {handed_over(ours)}, {len(faults)} faults")
    return [f"{name}: {fault}" for fault in faults] + (disagreements(name, ours) if "--compare" in flags else [])


def handed_over(result: Result) -> int:
    return sum(reason["Count"] for reason in result.report.get("HandedOver", {}).values())


def disagreements(name: str, result: Result) -> list[str]:
    rows = result.report.get("Comparisons", {}).values()
    timed = [row for row in rows if row["VendorSeconds"]]
    ours, theirs = (sum(row["Calls"] * row[key] for row in timed) for key in ("Seconds", "VendorSeconds"))
    ratio = theirs / (ours or 1)
    print(f"{name}: {len(rows)} problems, {len(timed)} timed; the vendor's time over ours is {ratio:.2f}")
    faults = [
        f"{row['Output']} of {row['Problem']} is off by {row['Difference']:.2g}"
        for row in rows
        if row["Difference"] > row["Bound"]
    ]
    if result.status or not timed:
        faults.append(f"status {result.status}, with {len(timed)} problems timed")
    return [f"{name}: {fault}" for fault in faults]


def compared(runner: Runner, name: str, command: list[str]) -> list[str]:
    return disagreements(name, runner.run(name, command, ["--compare", "--html", str(runner.out / f"{name}.html")]))


def with_winners(runner: Runner, models: list[str]) -> list[str]:
    """Trains once more, with the problems that the vendor won given to it."""
    env = ["env", f"TENSLET_CACHE_DIR={runner.out / 'compared'}"]
    result = runner.run("winners", [*env, *python("pytorch/steps.py", *models)], [])
    print(f"with the stored winners: {handed_over(result)} calls handed over")
    return ["training with the stored winners failed"] * bool(result.status)


def cost(runner: Runner) -> list[str]:
    """This needs the machine to itself. The command is not run with a report, whose counting takes time."""
    times: dict[str, dict[str, list[float]]] = {}
    for side, flags in {"vendor": None, "served": [], "handed over": ["--off", "all"]}.items():
        prefix = [] if flags is None else [runner.tenslet, "exec", *flags, "--"]
        times[side] = json.loads(runner.run(f"cost-{side}", [*prefix, *python("pytorch/host_time.py")]).output)
    counts = runner.run("cost-calls", python("pytorch/host_time.py", "--count"), ["--no-fallback"]).output
    faults = []
    for layer, calls in json.loads(counts).items():
        vendor, served, handed = (min(times[side][layer]) for side in times)
        more = (handed - vendor) / calls
        print(f"{layer:12} host µs: vendor {vendor:.1f}, served {served:.1f}, handed over {handed:.1f};", end=" ")
        print(f"{more:.2f} more for each of {calls:.0f} calls")
        faults += [f"handing over {layer} costs {more:.1f} µs a call"] * (more >= MAX_MICROSECONDS)
    return faults


def guarded(job: Job) -> list[str]:
    """Makes a job's exception a fault, so that the others still run."""
    try:
        return job()
    except Exception:
        return [traceback.format_exc()]


def first_jobs(
    runner: Runner, args: argparse.Namespace, programs: list[clients.Client], plain: dict[str, Result]
) -> Iterator[Job]:
    """Yields the slowest first."""

    def on_vendor(client: clients.Client) -> list[str]:
        plain[client.name] = runner.run(f"{client.name}-vendor", client.command)
        return [f"{client.name} printed nothing on the vendor's libraries"] * (not plain[client.name].output)

    def train_on_vendor(task: str) -> list[str]:
        training(runner, [task], "--sides", "vendor")  # whose verdict lacks the other side
        return []

    for part, mode in {"compiled": ["--compile"], "eager": []}.items():
        for i in range(min(args.jobs, len(args.models)) if part in args.parts else 0):
            models = args.models[i :: args.jobs]
            yield partial(compared, runner, "-".join([part, *models]), python("pytorch/steps.py", *models, *mode))
    if "jax" in args.parts:
        yield partial(compared, runner, "jax", python("jax/steps_jax.py"))
    yield from (partial(on_vendor, client) for client in programs)
    if "training" in args.parts:
        yield from (partial(train_on_vendor, t) for t in sorted({t for f in args.families for t in TASKS.get(f, [])}))


def second_jobs(
    runner: Runner, args: argparse.Namespace, programs: list[clients.Client], plain: dict[str, Result]
) -> Iterator[Job]:
    if "eager" in args.parts:
        yield partial(with_winners, runner, args.models)
    if "training" in args.parts:
        yield from (partial(trained_with, runner, task, f) for f in args.families for task in TASKS.get(f, []))
    for client in programs:
        check = partial(like_the_vendor, runner, client, plain[client.name])
        if "samples" in args.parts and client.name in (path.name for path in args.samples):
            yield from (partial(check, flag) for flag in ("--no-fallback", "--compare"))
        if "off" in args.parts:
            yield from (partial(check, "--off", f) for f in args.families if f in (client.families or FAMILIES))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tenslet", default="dist/bin/tenslet")
    parser.add_argument("--out", type=Path, default=Path("dist/exec"), help="the directory for logs, reports and pages")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS, help="those to compare")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES, help="those to switch off")
    parser.add_argument("--clients", nargs="*", choices=clients.NAMES, default=clients.NAMES, help="of the part off")
    parser.add_argument("--samples", nargs="+", type=Path, default=[], metavar="PROGRAM", help="built with Catch2")
    parser.add_argument("--cases", default="", help="a regular expression for the names of the samples to run")
    parser.add_argument("--timeout", type=int, default=500, help="seconds for each process")
    parser.add_argument("--jobs", type=int, default=16, help="processes at once")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    runner = Runner(args.tenslet, args.out.resolve(), args.timeout)
    faults = guarded(partial(cost, runner)) if "cost" in args.parts else []
    programs: list[clients.Client] = []
    plain: dict[str, Result] = {}
    if "off" in args.parts or "samples" in args.parts:
        programs += [clients.samples(path, args.cases) for path in args.samples]
        if not args.samples:
            print("NVIDIA's samples are left out; see --samples")
    if "off" in args.parts:
        programs += [clients.named(name, runner.out) for name in args.clients]
    with ThreadPoolExecutor(args.jobs) as pool:
        for stage in (first_jobs, second_jobs):
            for found in pool.map(guarded, stage(runner, args, programs, plain)):
                print(*(f"FAIL {fault}\n" for fault in found), sep="", end="", flush=True)
                faults += found
    print(*faults, f"{len(faults)} faults; the logs are in {args.out}", sep="\n")
    sys.exit(1 if faults else 0)


if __name__ == "__main__":
    main()
