"""Time matmul and attention on mma.sync beside Triton, on a Hopper GPU that is held to an RTX 3090's limits.

Triton runs the fastest of a search over its configurations, with wgmma switched off. It is held as tenslet is:
to the card's shared memory in a block, and by padding that, to the card's number of resident blocks. A second
search lets it keep Hopper's number. tenslet runs its cost model's choice. Every result is checked. The exit
status is 1 if tenslet is slower than the first search in a row.
With --searches FOLDER, the searches leave their two fastest configurations there, and later runs try only those.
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
from typing import Any, NamedTuple

import torch

import triton_kernels as kernels
from served import PASSES, ROUNDS, Ask, main, timer

CARD, SHARED_BYTES, RESERVED_BYTES = "rtx3090", 99 << 10, 1 << 10
Config = tuple[int, ...]
Launch = Callable[..., Any]


class Timers(NamedTuple):
    held: Callable[[], float]
    free: Callable[[], float]


@dataclass
class Row:
    family: str
    name: str
    problem: str
    flops: float
    # It takes the number of copies of the tensors.
    peer: Callable[[int], list[Timers]]


def padded(shared: int) -> int:
    """Return the shared memory with which Hopper holds no more blocks on an SM than the card does."""
    blocks = (SHARED_BYTES + RESERVED_BYTES) // (shared + RESERVED_BYTES)
    return max(shared, (228 << 10) // (blocks + 1) - RESERVED_BYTES + 256)


def search(name: str, launch: Launch, sets: list[list[torch.Tensor]], configs: list[Config]) -> Timers:
    """Return timers of the fastest configurations that fit, and leave the results of the held one."""
    kept = searches and searches / f"{name}.json"
    if kept and kept.exists():
        configs = [tuple(config) for config in json.loads(kept.read_text())]

    def run(config: Config) -> None:
        for tensors in sets * PASSES:
            launch(tensors, *config)

    held, free = {}, {}
    for config in configs:
        kernel = launch(sets[0], *config, warmup=True)
        if "wgmma" in kernel.asm["ptx"]:
            sys.exit("this Triton ignores DISABLE_MMA_V3")
        *others, shared = kernel.packed_metadata
        if shared <= SHARED_BYTES:
            kernel.metadata = kernel.metadata._replace(shared=padded(shared))  # which it is loaded with
            launch(sets[0], *config)
            free[config] = timer(partial(run, config), len(sets) * PASSES, "cuda")
            kernel.packed_metadata = (*others, padded(shared))
            held[config] = timer(partial(run, config), len(sets) * PASSES, "cuda")
    best = [sorted((measure(), config) for config, measure in timers.items())[:2] for timers in (held, free)]
    for kind, (seconds, config) in zip(("held", "held", "free", "free"), itertools.chain(*best), strict=False):
        print(f"    {seconds * 1e6:9.1f}  Triton's {name} {config}, {kind}", flush=True)
    if kept:
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(sorted({config for _, config in itertools.chain(*best)})))
    run(best[0][0][1])
    return Timers(held[best[0][0][1]], free[best[1][0][1]])


def check(got: torch.Tensor, want: torch.Tensor) -> None:
    error = float((got.double() - want).norm() / want.norm())
    if not error < 5e-3:
        sys.exit(f"Triton's result is off by {error}")


def uniform(*shape: int) -> torch.Tensor:
    return torch.empty(shape, device="cuda", dtype=torch.float16).uniform_(-1, 1)


def matmul(m: int, n: int, k: int, copies: int) -> list[Timers]:
    def launch(tensors: list[torch.Tensor], *config: int, warmup: bool = False) -> object:
        rows, columns, warps, tile_k, stages = config
        args, grid = (*tensors, m, n, k, rows, columns, tile_k), (m * n // (rows * columns),)
        return kernels.matmul.run(*args, grid=grid, warmup=warmup, num_warps=warps, num_stages=stages)

    sets = [[uniform(m, k), uniform(k, n), uniform(m, n)] for _ in range(copies)]
    tiles = [(128, 256, 8), (256, 128, 8), (128, 128, 4), (128, 128, 8), (64, 256, 4)]
    configs: list[Config] = [(*tile, *rest) for tile in tiles for rest in [(32, 3), (32, 4), (32, 5), (64, 3)]]
    timers = [search(f"matmul-{m}x{n}x{k}", launch, sets, configs)]
    a, b, c = sets[0]
    check(c, a.double() @ b.double())
    return timers


def attention(heads: int, length: int, dim: int, backward: bool, copies: int) -> list[Timers]:
    names = ["q", "k", "v", "do", "o", "dq", "dk", "dv"]
    sets = [{name: uniform(heads, length, dim) for name in names} for _ in range(copies)]
    for one in sets:
        one |= {name: torch.empty(heads, length, device="cuda") for name in ("lse", "delta")}

    def launch(name: str, tensors: list[torch.Tensor], *config: int, warmup: bool = False) -> object:
        rows, warps, columns, stages = config
        args, grid = (*tensors, math.log2(math.e) / math.sqrt(dim), length, dim, rows, columns), (length // rows, heads)
        return getattr(kernels, name).run(*args, grid=grid, warmup=warmup, num_warps=warps, num_stages=stages)

    def tuned(name: str, operands: str) -> Timers:
        tiles = [(64, 4), (128, 4), (128, 8)]
        configs: list[Config] = [(*tile, *rest) for tile in tiles for rest in itertools.product([32, 64], [2, 3])]
        tensors = [[one[operand] for operand in operands.split()] for one in sets]
        return search(f"{name}-{dim}", partial(launch, name), tensors, configs)

    if backward:
        for one in sets:
            launch("forward", [one[name] for name in ("q", "k", "v", "o", "lse")], 64, 4, 32, 1)  # in no search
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
        turns = [
            (ask([index, 0, PASSES]), sum(t.held() for t in timers), sum(t.free() for t in timers))
            for _ in range(ROUNDS)
        ]
        seconds, theirs, free = (statistics.median(side) for side in zip(*turns, strict=True))
        rates = [f"{row.flops / time / 1e12:.0f} TFLOP/s ({time / seconds:.3f})" for time in (seconds, theirs, free)]
        print(f"{row.family}/{row.name}: {rates[0]}; Triton held {rates[1]}, and free {rates[2]}", flush=True)
        passed &= seconds <= theirs
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--searches", type=Path)
    own, sys.argv[1:] = parser.parse_known_args()
    searches: Path | None = own.searches
    os.environ |= {"DISABLE_MMA_V3": "1", "TENSLET_CUDA_CARD": CARD}
    main(__doc__, all_rows, compare)
