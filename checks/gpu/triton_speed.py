"""Time matmul and attention on mma.sync beside Triton, on a Hopper GPU that is held to an RTX 3090's limits.

Triton runs the fastest of a search over its configurations, with wgmma switched off and as much shared
memory in a block as that card has. It is not held to the card's number of resident blocks, which favours it.
tenslet runs its cost model's choice. Every result is checked. The exit status is 1 if tenslet is slower in a row.
With --searches FOLDER, each search leaves its three fastest configurations there, and later runs try only those.
"""

import argparse
import itertools
import json
import math
import os
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton

import triton_kernels as kernels
from served import PASSES, ROUNDS, Ask, main, timer

CARD, SHARED_BYTES = "rtx3090", 99 << 10
Timer = Callable[[], float]
Config = tuple[int, ...]


@dataclass
class Row:
    family: str
    name: str
    problem: str
    flops: float
    # It takes the number of copies of the tensors.
    peer: Callable[[int], list[Timer]]


def search(name: str, launch: Callable[..., Any], sets: list[list[torch.Tensor]], configs: list[Config]) -> Timer:
    """Return a timer of the fastest configuration that fits, and leave that one's results."""
    kept = searches and searches / f"{name}.json"
    if kept and kept.exists():
        configs = [tuple(config) for config in json.loads(kept.read_text())]

    def run(config: Config) -> None:
        for tensors in sets * PASSES:
            launch(tensors, *config)

    timers = {}
    for config in configs:
        try:
            kernel = launch(sets[0], *config)
        except triton.runtime.errors.OutOfResources:
            continue
        if "wgmma" in kernel.asm["ptx"]:
            sys.exit("this Triton ignores DISABLE_MMA_V3")
        if kernel.metadata.shared <= SHARED_BYTES:
            timers[config] = timer(partial(run, config), len(sets) * PASSES, "cuda"), kernel.metadata.shared
    best = sorted((measure(), config) for config, (measure, _) in timers.items())[:3]
    for seconds, config in best:
        print(f"    {seconds * 1e6:9.1f}  Triton's {name} {config}, {timers[config][1] >> 10} KB", flush=True)
    if kept:
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps([config for _, config in best]))
    run(best[0][1])
    return timers[best[0][1]][0]


def check(got: torch.Tensor, want: torch.Tensor) -> None:
    error = float((got.double() - want).norm() / want.norm())
    if not error < 5e-3:
        sys.exit(f"Triton's result is off by {error}")


def uniform(*shape: int) -> torch.Tensor:
    return torch.empty(shape, device="cuda", dtype=torch.float16).uniform_(-1, 1)


def matmul(m: int, n: int, k: int, copies: int) -> list[Timer]:
    def launch(tensors: list[torch.Tensor], rows: int, columns: int, warps: int, tile_k: int, stages: int) -> object:
        grid = (m * n // (rows * columns),)
        return kernels.matmul[grid](*tensors, m, n, k, rows, columns, tile_k, num_warps=warps, num_stages=stages)

    sets = [[uniform(m, k), uniform(k, n), uniform(m, n)] for _ in range(copies)]
    tiles = [(128, 256, 8), (256, 128, 8), (128, 128, 4), (128, 128, 8), (64, 256, 4)]
    configs: list[Config] = [(*tile, *rest) for tile in tiles for rest in [(32, 3), (32, 4), (32, 5), (64, 3)]]
    timers = [search(f"matmul-{m}x{n}x{k}", launch, sets, configs)]
    a, b, c = sets[0]
    check(c, a.double() @ b.double())
    return timers


def attention(heads: int, length: int, dim: int, backward: bool, copies: int) -> list[Timer]:
    names = ["q", "k", "v", "do", "o", "dq", "dk", "dv"]
    sets = [{name: uniform(heads, length, dim) for name in names} for _ in range(copies)]
    for one in sets:
        one |= {name: torch.empty(heads, length, device="cuda") for name in ("lse", "delta")}

    def launch(name: str, tensors: list[torch.Tensor], rows: int, warps: int, columns: int, stages: int) -> object:
        args = (*tensors, math.log2(math.e) / math.sqrt(dim), length, dim, rows, columns)
        return getattr(kernels, name)[(length // rows, heads)](*args, num_warps=warps, num_stages=stages)

    def tuned(name: str, operands: str) -> Timer:
        tiles = [(64, 4), (128, 4), (128, 8)]
        configs: list[Config] = [(*tile, *rest) for tile in tiles for rest in itertools.product([32, 64], [2, 3])]
        tensors = [[one[operand] for operand in operands.split()] for one in sets]
        return search(f"{name}-{dim}", partial(launch, name), tensors, configs)

    if backward:
        for one in sets:
            launch("forward", [one[name] for name in ("q", "k", "v", "o", "lse")], 64, 4, 32, 2)
        timers = [
            tuned("query_gradient", "q k v o do lse delta dq"),
            tuned("key_gradients", "q k v do lse delta dk dv"),
        ]
    else:
        timers = [tuned("forward", "q k v o lse")]
    head = {name: tensor[-1] for name, tensor in sets[0].items()}
    q, k, v = (head[name].double().requires_grad_() for name in "qkv")
    o = torch.softmax(q @ k.T / math.sqrt(dim), 1) @ v
    wants = [o.detach(), *(torch.autograd.grad(o, (q, k, v), head["do"].double()) if backward else ())]
    for name, want in zip(("o", "dq", "dk", "dv"), wants, strict=False):
        check(head[name], want)
    return timers


def all_rows(tiny: bool) -> Iterator[Row]:
    if tiny:
        sys.exit("Triton needs a GPU")
    for m, n, k in (4096, 4096, 4096), (8192, 3072, 768):
        problem = f"matmul a=f16[{m},{k}] b=f16[{k},{n}]"
        yield Row("matmul", f"{m}x{n}x{k}", problem, 2 * m * n * k, partial(matmul, m, n, k))
    for dim, (family, gemms) in itertools.product([64, 128], [("attention", 2), ("attention-backward", 5)]):
        problem = f"{family} q=f16[2,16,4096,{dim}] logsumexp=f32[2,16,4096]"
        peer = partial(attention, 32, 4096, dim, family != "attention")
        yield Row(family, f"2x16x4096x{dim}", problem, gemms * 2 * 32 * 4096**2 * dim, peer)


def compare(rows: list[Row], ask: Ask, _: str) -> bool:
    passed = True
    for index, (row, ours) in enumerate(zip(rows, ask([{"problem": row.problem} for row in rows]), strict=True)):
        if ours["error"]:
            sys.exit(f"{row.problem}: {ours['error']}")
        timers = row.peer(ours["copies"])
        for i, choice in enumerate(ours["choices"]):
            print(f"    {ask([index, i, PASSES]) * 1e6:9.1f}  {choice['name']}")
        turns = [(ask([index, 0, PASSES]), sum(measure() for measure in timers)) for _ in range(ROUNDS)]
        seconds, theirs = (statistics.median(side) for side in zip(*turns, strict=True))
        rates = f"{row.flops / seconds / 1e12:.0f} TFLOP/s, Triton {row.flops / theirs / 1e12:.0f}"
        print(f"{row.family}/{row.name}: {rates}, ratio {theirs / seconds:.3f}", flush=True)
        passed &= seconds <= theirs
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--searches", type=Path)
    own, sys.argv[1:] = parser.parse_known_args()
    searches: Path | None = own.searches
    os.environ |= {"DISABLE_MMA_V3": "1", "TENSLET_CUDA_CARD": CARD}
    main(__doc__, all_rows, compare)
