"""Prints, as JSON, the host's microseconds for layers too small to keep a GPU busy, on whichever cuDNN is loaded.

With --count, under `tenslet exec --no-fallback --report`, it prints how many C calls each layer makes.
"""

import ctypes
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

ROUNDS, CALLS = 30, 200


def layers() -> dict[str, Callable[[], object]]:
    x, w, q, m = (
        torch.randn(shape, device="cuda").half() for shape in ([1, 8, 8, 8], [8, 8, 3, 3], [1, 1, 64, 64], [64, 64])
    )
    statistics, bias = [torch.ones(8, device="cuda") for _ in range(4)], m[0].clone()
    return {
        "conv": lambda: F.conv2d(x, w),
        "batch norm": lambda: F.batch_norm(x, *statistics, training=True),
        "linear": lambda: F.linear(m, m, bias),
        "attention": lambda: F.scaled_dot_product_attention(q, q, q),
    }


def microseconds(layer: Callable[[], object]) -> float:
    layer()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        layer()
    return (time.perf_counter() - start) / CALLS * 1e6


def calls_so_far() -> int:
    """Has the core write its report early."""
    core = Path(os.environ["LD_AUDIT"].split(":")[-1]).with_name("libtenslet.so")
    ctypes.CDLL(str(core), os.RTLD_NOLOAD).tensletGoExit()
    (report,) = Path(os.environ["TENSLET_REPORT"]).glob("*.json")
    return int(sum(json.loads(report.read_text())["Calls"].values()))


def count(layer: Callable[[], object]) -> float:
    layer()
    before = calls_so_far()
    layer()
    return calls_so_far() - before


def main() -> None:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        if "--count" in sys.argv:
            print(json.dumps({name: count(layer) for name, layer in layers().items()}))
        else:
            print(json.dumps({name: [microseconds(layer) for _ in range(ROUNDS)] for name, layer in layers().items()}))


if __name__ == "__main__":
    main()
