"""Matmul and FlashAttention-2 in Triton, for sizes that their tiles divide."""

import triton
import triton.language as tl


@triton.jit
def matmul(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    m: tl.constexpr,
    n: tl.constexpr,
    k: tl.constexpr,
    tile_m: tl.constexpr,
    tile_n: tl.constexpr,
    tile_k: tl.constexpr,
) -> None:
    """c = a·b, all row-major. Blocks run down groups of 1024 rows, to share operands in L2."""
    group: tl.constexpr = 1024 // tile_m
    block = tl.program_id(0)
    rows = (block // (group * (n // tile_n)) * group + block % group) * tile_m + tl.arange(0, tile_m)
    columns = block // group % (n // tile_n) * tile_n + tl.arange(0, tile_n)
    inner = tl.arange(0, tile_k)
    a += rows[:, None] * k + inner[None, :]
    b += inner[:, None] * n + columns[None, :]
    acc = tl.zeros((tile_m, tile_n), tl.float32)
    for _ in range(k // tile_k):
        acc = tl.dot(tl.load(a), tl.load(b), acc)
        a += tile_k
        b += tile_k * n
    tl.store(c + rows[:, None] * n + columns[None, :], acc.to(c.dtype.element_ty))


@triton.jit
def tile(first: tl.tensor, rows: tl.constexpr, length: tl.constexpr, dim: tl.constexpr) -> tl.tensor:
    """The offsets of some rows of the block's head."""
    return (tl.program_id(1) * length + first + tl.arange(0, rows))[:, None] * dim + tl.arange(0, dim)[None, :]


@triton.jit
def forward(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    o: tl.tensor,
    lse: tl.tensor,
    scale: tl.tensor,
    length: tl.constexpr,
    dim: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    """scale and lse are in units of log₂."""
    first = tl.program_id(0) * rows
    queries = tl.load(q + tile(first, rows, length, dim))
    top = tl.full((rows,), float("-inf"), tl.float32)
    total = tl.zeros((rows,), tl.float32)
    acc = tl.zeros((rows, dim), tl.float32)
    for column in range(0, length, columns):
        at = tile(column, columns, length, dim)
        scores = tl.dot(queries, tl.trans(tl.load(k + at)))
        higher = tl.maximum(top, tl.max(scores, 1) * scale)
        p = tl.exp2(scores * scale - higher[:, None])
        correction = tl.exp2(top - higher)
        total = total * correction + tl.sum(p, 1)
        acc = tl.dot(p.to(queries.dtype), tl.load(v + at), acc * correction[:, None])
        top = higher
    tl.store(o + tile(first, rows, length, dim), (acc / total[:, None]).to(queries.dtype))
    tl.store(lse + tl.program_id(1) * length + first + tl.arange(0, rows), top + tl.log2(total))


@triton.jit
def query_gradient(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    o: tl.tensor,
    do: tl.tensor,
    lse: tl.tensor,
    delta: tl.tensor,
    dq: tl.tensor,
    scale: tl.tensor,
    length: tl.constexpr,
    dim: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    """It also writes delta, the row sums of dO∘O, for key_gradients."""
    first = tl.program_id(0) * rows
    own = tile(first, rows, length, dim)
    stats = tl.program_id(1) * length + first + tl.arange(0, rows)
    queries = tl.load(q + own)
    gradients = tl.load(do + own)
    offsets = tl.load(lse + stats)
    sums = tl.sum(gradients.to(tl.float32) * tl.load(o + own).to(tl.float32), 1)
    tl.store(delta + stats, sums)
    acc = tl.zeros((rows, dim), tl.float32)
    for column in range(0, length, columns):
        at = tile(column, columns, length, dim)
        keys = tl.load(k + at)
        p = tl.exp2(tl.dot(queries, tl.trans(keys)) * scale - offsets[:, None])
        ds = p * (tl.dot(gradients, tl.trans(tl.load(v + at))) - sums[:, None])
        acc = tl.dot(ds.to(keys.dtype), keys, acc)
    tl.store(dq + own, (acc * (scale * 0.6931471805599453)).to(queries.dtype))


@triton.jit
def key_gradients(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    do: tl.tensor,
    lse: tl.tensor,
    delta: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    scale: tl.tensor,
    length: tl.constexpr,
    dim: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    own = tile(tl.program_id(0) * rows, rows, length, dim)
    keys = tl.load(k + own)
    values = tl.load(v + own)
    key_acc = tl.zeros((rows, dim), tl.float32)
    value_acc = tl.zeros((rows, dim), tl.float32)
    for column in range(0, length, columns):
        at = tile(column, columns, length, dim)
        stats = tl.program_id(1) * length + column + tl.arange(0, columns)
        queries = tl.load(q + at)
        gradients = tl.load(do + at)
        p = tl.exp2(tl.dot(keys, tl.trans(queries)) * scale - tl.load(lse + stats)[None, :])
        value_acc = tl.dot(p.to(keys.dtype), gradients, value_acc)
        ds = p * (tl.dot(values, tl.trans(gradients)) - tl.load(delta + stats)[None, :])
        key_acc = tl.dot(ds.to(keys.dtype), queries, key_acc)
    tl.store(dk + own, (key_acc * (scale * 0.6931471805599453)).to(keys.dtype))
    tl.store(dv + own, value_acc.to(keys.dtype))
