"""Trains tasks on whichever cuDNN is loaded, and prints a line of JSON for each task and setting.

The first step, with dropout off, is compared with the same step in float64 without cuDNN. In a
network with ReLUs one rounding can flip a unit and swamp the gradients' error, so there each
layer's gradients are compared with float64 on that layer's own inputs.
"""

import argparse
import copy
import fcntl
import itertools
import json
import math
import os
import statistics
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from layers import LAYERS
from models import MODELS, Task

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS = 20
TIMED_TURNS, TIMED_STEPS = 3, 7
HALF_TYPES = {"f16": torch.float16, "bf16": torch.bfloat16}
# Keeps float16 gradients away from underflow.
LOSS_SCALE = 256


@dataclass(frozen=True)
class Setting:
    precision: str  # f32, tf32, f16, bf16, or f64 for the reference
    layout: str  # nchw or nhwc
    mode: str  # plain, benchmark or deterministic

    def apply(self) -> None:
        torch.backends.cudnn.enabled = self.precision != "f64"
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = self.precision == "tf32"
        torch.backends.cudnn.benchmark = self.mode == "benchmark"
        torch.backends.cudnn.deterministic = self.mode == "deterministic"
        torch.use_deterministic_algorithms(self.mode == "deterministic", warn_only=True)

    def place(self, t: Tensor) -> Tensor:
        t = t.to(DEVICE, torch.float64 if self.precision == "f64" and t.is_floating_point() else t.dtype)
        formats = {4: torch.channels_last, 5: torch.channels_last_3d}
        return t.to(memory_format=formats[t.dim()]) if self.layout == "nhwc" and t.dim() in formats else t


class Run:
    """A copy of a task on the device, in one setting."""

    def __init__(self, task: Task, setting: Setting, dropout: bool) -> None:
        setting.apply()
        self.setting, self.loss = setting, task.loss
        self.module = (
            copy.deepcopy(task.module).to(DEVICE, torch.float64 if setting.precision == "f64" else None).train()
        )
        for layer in self.module.modules():
            if isinstance(layer, nn.modules.conv._ConvNd):
                layer.weight.data = setting.place(layer.weight.data)
            for rate in ("p", "dropout"):
                if not dropout and isinstance(getattr(layer, rate, None), float):
                    setattr(layer, rate, 0.0)
        self.inputs = [
            setting.place(t).detach().requires_grad_(t.is_floating_point() and not dropout) for t in task.inputs
        ]
        self.optimiser = torch.optim.Adam(self.module.parameters(), lr=1e-3, fused=DEVICE == "cuda")

    def gradient(self) -> tuple[Tensor, Tensor]:
        self.optimiser.zero_grad()
        half = HALF_TYPES.get(self.setting.precision)
        with torch.autocast(DEVICE, half, enabled=half is not None):
            output = self.module(*self.inputs)
        loss = self.loss(output.float() if half else output)
        (loss * LOSS_SCALE).backward()
        return output.detach(), loss.detach()

    def step(self) -> Tensor:
        loss = self.gradient()[1]
        self.optimiser.step()
        return loss

    def first_step(self) -> dict[str, list[Tensor]]:
        output = self.gradient()[0]
        gradients = [t.grad for t in (*self.inputs, *self.module.parameters()) if t.grad is not None]
        return {"output": [output, *(b for b in self.module.buffers() if b.is_floating_point())], "gradient": gradients}


def worst_error(got: list[Tensor], want: list[Tensor]) -> float:
    """The greatest relative error of a tensor. Those that should vanish are measured against the typical size."""
    sizes = torch.stack([w.square().mean().sqrt() for w in want])
    errors = torch.stack([(g.double() - w).square().mean().sqrt() for g, w in zip(got, want, strict=True)])
    return float((errors / sizes.clamp_min(sizes.median() / 10 + 1e-300)).nan_to_num(math.inf).max())


class Tap:
    """Records what enters and leaves a layer, in both directions."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer, self.twin = layer, copy.deepcopy(layer).double()
        self.seen: dict[str, Tensor] = {}
        layer.register_forward_pre_hook(lambda _, inputs: self.watch("x", inputs[0].view_as(inputs[0])))
        layer.register_forward_hook(lambda _, inputs, y: self.watch("y", y))

    def watch(self, name: str, t: Tensor) -> Tensor:
        self.seen[name] = t.detach().double()
        t.register_hook(lambda gradient: self.seen.update({"d" + name: gradient.double()}))
        return t

    def error(self) -> float:
        x = self.seen["x"].requires_grad_()
        with torch.backends.cudnn.flags(enabled=False):
            y = self.twin(x)
            dx, dw = torch.autograd.grad(y, [x, self.twin.weight], self.seen["dy"])
        pairs = [(self.seen["y"], y.detach()), (self.seen["dx"], dx), (self.layer.weight.grad, dw)]
        return max(worst_error([got], [want]) for got, want in pairs)


def layer_error(task: Task, setting: Setting) -> float:
    run = Run(task, setting, dropout=False)
    served = (nn.modules.conv._ConvNd, nn.modules.batchnorm._BatchNorm)
    taps = [Tap(layer) for layer in run.module.modules() if isinstance(layer, served)]
    run.gradient()
    return max(tap.error() for tap in taps)


def check(task: Task, setting: Setting, truth: dict[str, list[Tensor]], steps: int) -> dict[str, object]:
    got = Run(task, setting, dropout=False).first_step()
    result: dict[str, object] = {part: worst_error(got[part], truth[part]) for part in got}
    if any(isinstance(layer, nn.ReLU) for layer in task.module.modules()):
        result["gradient"] = layer_error(task, setting)
    if setting.mode == "deterministic":
        again = Run(task, setting, dropout=False).first_step()
        result["repeats"] = all(torch.equal(a, b) for part in got for a, b in zip(got[part], again[part], strict=True))
    run = Run(task, setting, dropout=True)
    result["losses"] = [float(run.step()) for _ in range(steps)]
    return result


@contextmanager
def holding(lock: Path, how: int) -> Iterator[None]:
    with lock.open("w") as file:
        fcntl.flock(file, how)
        yield
        torch.cuda.empty_cache()


def measure(task: Task, setting: Setting, lock: Path) -> dict[str, object]:
    """Processes compile side by side, and then take turns to have the GPU alone."""
    with holding(lock, fcntl.LOCK_SH):
        run, seconds = Run(task, setting, dropout=True), []
        float(run.step())
    for _ in range(TIMED_TURNS):
        with holding(lock, fcntl.LOCK_EX):
            float(run.step())
            for _ in range(TIMED_STEPS):
                start = time.perf_counter()
                float(run.step())
                seconds.append(time.perf_counter() - start)
    return {"step_ms": 1000 * statistics.median(seconds)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", required=True, choices=[*MODELS, *LAYERS, "layers"])
    parser.add_argument("--settings", nargs="+", required=True, metavar="PRECISION-LAYOUT-MODE")
    parser.add_argument("--time", type=Path, metavar="LOCK", help="time steps at full size, taking turns by this file")
    args = parser.parse_args()
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    tasks, truths = {}, {}
    for text, name in itertools.product(args.settings, LAYERS if args.tasks == ["layers"] else args.tasks):
        start, setting = time.perf_counter(), Setting(*text.split("-"))
        torch.manual_seed(1)
        try:
            if name not in tasks:
                tasks[name] = MODELS[name](bool(args.time)) if name in MODELS else LAYERS[name]()
            if name not in truths and not args.time:
                truths[name] = Run(tasks[name], Setting("f64", "nchw", "plain"), dropout=False).first_step()
            steps = STEPS if name in MODELS else 0
            result = (
                measure(tasks[name], setting, args.time)
                if args.time
                else check(tasks[name], setting, truths[name], steps)
            )
        except RuntimeError:
            result = {"error": traceback.format_exc(limit=-1)}
        print(json.dumps({"task": name, "setting": text, "seconds": time.perf_counter() - start, **result}), flush=True)


if __name__ == "__main__":
    main()
