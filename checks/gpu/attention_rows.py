"""Time decoding, FP8 and f32 attention, and short backward passes, each beside its peer.

tenslet's side is `bench/gpu -serve`, which checks each choice against the oracle; PyTorch's results are
checked here. The two take turns. Each replays a CUDA graph over copies of the tensors that overflow L2.
The exit status is 1 if a row fails or a target is missed.
"""

import contextlib
import itertools
import random
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from served import PASSES, ROUNDS, Ask, main, timer

PAGE = 16
DTYPES = {"bf16": torch.bfloat16, "f32": torch.float32}
# For each family, its peer and the least ratio of any row.
TARGETS = {
    "decode": ("cuDNN", 1.0),
    "paged": ("a copy of as many bytes", 0.85),
    "prefill": ("cuDNN on padded tensors", 0.0),
    "fp8": ("tenslet in bf16", 1.3),
    "short": ("cuDNN", 0.9),
    "f32": ("PyTorch's memory-efficient kernel", 1.0),
}
Timer = Callable[[], float]


@dataclass(frozen=True)
class Shape:
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    dim: int

    def q(self, dtype: str) -> str:
        return f"q={dtype}[{self.batch},{self.heads},{self.queries},{self.dim}]"

    def padded(self, dtype: str) -> str:
        return f"{self.q(dtype)} k={dtype}[{self.batch},{self.kv_heads},{self.keys},{self.dim}]"

    def __str__(self) -> str:
        return f"{self.batch}x{self.heads}:{self.kv_heads}x{self.queries}x{self.keys}x{self.dim}"


@dataclass
class Row:
    family: str
    name: str
    problem: str
    # It takes the device and the number of copies. A string is another problem for tenslet.
    peer: Callable[[str, int], Timer] | str
    data: dict[str, list[int]] = field(default_factory=dict)


def pytorch(s: Shape, dtype: str = "bf16", backward: bool = False) -> Callable[[str, int], Timer]:
    def prepare(device: str, copies: int) -> Timer:
        def draw(heads: int, length: int) -> torch.Tensor:
            return torch.empty(s.batch, heads, length, s.dim, dtype=DTYPES[dtype], device=device).uniform_(-1, 1)

        sets = [(draw(s.heads, s.queries), draw(s.kv_heads, s.keys), draw(s.kv_heads, s.keys)) for _ in range(copies)]
        kernel = SDPBackend.EFFICIENT_ATTENTION if dtype == "f32" else SDPBackend.CUDNN_ATTENTION

        def attend(operands: tuple[torch.Tensor, ...], with_gradient: bool) -> torch.Tensor:
            q, k, v = (t.detach().requires_grad_(backward) for t in operands)
            with sdpa_kernel(kernel) if device == "cuda" else contextlib.nullcontext():
                y = scaled_dot_product_attention(q, k, v, enable_gqa=s.heads != s.kv_heads)
            return torch.autograd.grad(y, (q, k, v), operands[0])[0] if with_gradient else y.detach()

        q, k, v = (t[0, 0].double().requires_grad_() for t in sets[0])
        want = torch.softmax(q @ k.T * s.dim**-0.5, -1) @ v
        want = (torch.autograd.grad(want, q, q.detach())[0] if backward else want).detach()
        if not (error := float((attend(sets[0], backward)[0, 0] - want).norm() / want.norm())) < 3e-2:
            raise RuntimeError(f"its result is off by {error:.2g}")

        def passes(with_gradient: bool) -> Timer:
            def run() -> None:
                for operands in sets * PASSES:
                    attend(operands, with_gradient)

            return timer(run, copies * PASSES, device)

        forward = passes(False)
        if not backward:
            return forward
        both = passes(True)
        return lambda: both() - forward()

    return prepare


def copying(traffic: int) -> Callable[[str, int], Timer]:
    def prepare(device: str, copies: int) -> Timer:
        sets = [torch.rand(2, traffic // 8, device=device) for _ in range(copies)]

        def run() -> None:
            for halves in sets * PASSES:
                halves[0].copy_(halves[1])

        return timer(run, copies * PASSES, device)

    return prepare


def paged(s: Shape, q: str, cache: str, uneven: bool = False, by_token: bool = False) -> Row:
    """Return a row whose sequences fill the cache. With by_token, a page is [rows, heads, head dimension]."""
    draw, each = random.Random(1), s.keys // PAGE
    counts = [max(round(each * draw.random() ** 2), 1) if uneven else each for _ in range(s.batch)]
    rows, token = f"[{sum(counts)},{s.kv_heads},{PAGE}", s.kv_heads * s.dim
    problem = f"attention {s.q(q)} k={cache}{rows},{s.dim}]" + f":({PAGE * token},{s.dim},{token},1)" * by_token
    problem += f" keypages=i32[{s.batch},{each}] keylengths=i32[{s.batch}]"
    traffic = 2 * sum(counts) * PAGE * token * (2 if cache.endswith("16") else 1)
    if cache == "i8":
        problem += f" keyscales=f32{rows}] valuescales=f32{rows}] scale=0.002"
    name = f"{s} {q} {cache}" + " uneven" * uneven + " by token" * by_token
    data = {"keylengths": [count * PAGE for count in counts]}
    if s.queries > PAGE:
        return Row("prefill", name, problem, pytorch(s), data)
    return Row("paged", name, problem, copying(traffic), data)


def all_rows(tiny: bool) -> Iterator[Row]:
    def shape(batch: int, heads: int, kv_heads: int, queries: int, keys: int, dim: int) -> Shape:
        if tiny:
            return Shape(min(batch, 2), heads // kv_heads, 1, min(queries, 32), 32, dim)
        return Shape(batch, heads, kv_heads, queries, keys, dim)

    for sizes in (1, 32, 8, 1, 8192, 128), (1, 32, 8, 1, 1024, 128), (8, 32, 8, 4, 4096, 128), (4, 12, 12, 1, 2048, 64):
        s = shape(*sizes)
        yield Row("decode", str(s), f"attention {s.padded('bf16')}", pytorch(s))
    yield paged(shape(32, 32, 8, 1, 2048, 128), "bf16", "bf16")
    yield paged(shape(64, 32, 8, 1, 4096, 128), "bf16", "bf16", uneven=True, by_token=True)
    for q, cache in ("bf16", "e4m3"), ("f16", "i8"):
        yield paged(shape(32, 32, 8, 1, 4096, 128), q, cache)
    yield paged(shape(32, 32, 8, 1, 2048, 128), "f32", "f16")
    yield paged(shape(2, 32, 8, 2048, 4096, 128), "bf16", "bf16")
    s = shape(4, 16, 16, 4096, 4096, 128)
    # The kernel finds the amaxes whether or not it stores them; to check one, the oracle would compute all of O.
    scales = "descaleq=f32[1] descalek=f32[1] descalev=f32[1] scaleo=f32[1]"
    for mask in "", " causal=topleft":
        problem = f"attention {s.q('e4m3')} quantizep {scales}{mask}"
        yield Row("fp8", f"{s}{mask}", problem, f"attention {s.q('bf16')}{mask}")
    for length, dim in (257, 104), (256, 104), (257, 128), (1024, 72):
        s = shape(4112 // length, 16, 16, length, length, dim)
        yield Row("short", str(s), f"attention-backward {s.q('bf16')}", pytorch(s, backward=True))
    for dim in 64, 128:
        s = shape(2, 16, 16, 2048, 2048, dim)
        yield Row("f32", str(s), f"attention {s.q('f32')}", pytorch(s, "f32"))
        yield Row("f32", f"{s} backward", f"attention-backward {s.q('f32')}", pytorch(s, "f32", backward=True))


def compare_family(rows: list[Row], ask: Ask, device: str) -> bool:
    requests = [(row.problem, row.data) for row in rows] + [(r.peer, {}) for r in rows if isinstance(r.peer, str)]
    problems = [problem for problem, _ in requests]
    prepared = ask([{"problem": problem, "data": data, "nondeterministic": True} for problem, data in requests])
    ratios: list[float] = []
    passed = True

    def ours(index: int, choice: int = 0) -> Timer:
        if prepared[index]["error"]:
            raise RuntimeError(f"{prepared[index]['error']}: {problems[index]}")
        return lambda: float(ask([index, choice, PASSES]))

    for index, row in enumerate(rows):
        label = f"{row.family}/{row.name}"
        try:
            own, copies = ours(index), prepared[index]["copies"]
            peer = ours(problems.index(row.peer)) if isinstance(row.peer, str) else row.peer(device, copies)
        except RuntimeError as error:
            print(f"{label:56} FAILED: {error}")
            passed = False
        else:
            turns = [(own(), peer()) for _ in range(ROUNDS)]
            seconds, theirs = (statistics.median(side) for side in zip(*turns, strict=True))
            ratios.append(theirs / seconds)
            print(f"{label:56} {seconds * 1e6:9.1f} {theirs * 1e6:9.1f} {theirs / seconds:6.2f}")
        for i, choice in enumerate(prepared[index]["choices"] or []):
            times = f"{ours(index, i)() * 1e6:9.1f}, estimated {choice['estimate'] * 1e6:9.1f}"
            print(f"    {times}  {choice['name']}", flush=True)
    if ratios:
        family = rows[0].family
        (peer_name, target), median, worst = TARGETS[family], statistics.median(ratios), min(ratios)
        passed &= worst >= target
        verdict = "ok" if worst >= target else "MISSED"
        print(f"{family:8} against {peer_name}: median {median:.2f}, worst {worst:.2f}: {verdict}", flush=True)
    return passed


def compare(rows: list[Row], ask: Ask, device: str) -> bool:
    print(f"{'row: batch, heads, queries, keys, head dimension':56} {'ours us':>9} {'peer us':>9} {'ratio':>6}")
    families = itertools.groupby(rows, lambda row: row.family)
    failures = sum(not compare_family(list(family), ask, device) for _, family in families)
    return failures == 0


if __name__ == "__main__":
    main(__doc__, all_rows, compare)
