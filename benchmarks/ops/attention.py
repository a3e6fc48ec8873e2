"""Attention on masks and graphs: forward, and forward with the gradients of q, k and v."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import flex_attention

import torchcsr as tc
from benchmarks import matrices
from benchmarks.case import DENSE, Case, Contender, Peers, Setting, with_index_types
from benchmarks.workloads import GRAPHS, LARGE, MASKS, Operands, Workload, cases

FLEX, UNFUSED = "FlexAttention", "torchcsr, unfused"
# An edge list holds several [entries, width] tensors. Larger ones would take most of the memory.
MAX_EDGE_ELEMENTS = {"cpu": 2**27, "cuda": 2**29}
LONG_WINDOW = 128
LONG_WINDOW_ENTRIES = tuple(tokens * (2 * LONG_WINDOW + 1) for tokens in (13_107, 131_072))

# Takes q, k and v as [..., tokens, width].
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def _masked_sdpa(operands: Operands) -> Attend:
    mask = torch.where(operands.pattern.to_dense(), 0, -torch.inf).to(operands.workload.dtype)
    return lambda q, k, v: functional.scaled_dot_product_attention(
        _four_dims(q), _four_dims(k), _four_dims(v), mask
    )


def _flex(operands: Operands) -> Attend:
    def in_window(_: Tensor, __: Tensor, i: Tensor, j: Tensor) -> Tensor:
        is_global = (i < matrices.GLOBAL_TOKENS) | (j < matrices.GLOBAL_TOKENS)
        return is_global | ((i - j).abs() <= matrices.WINDOW)

    allowed = operands.pattern.to_dense()
    rule = in_window if operands.workload.matrix == "window" else lambda _, __, i, j: allowed[i, j]
    blocks = flex_attention.create_block_mask(
        rule, None, None, operands.m, operands.n, operands.device
    )
    # Without `fullgraph`, too many shapes would silently leave it uncompiled.
    compiled: Callable[..., Tensor] = torch.compile(
        flex_attention.flex_attention, dynamic=False, fullgraph=True
    )
    return lambda *qkv: compiled(*map(_four_dims, qkv), block_mask=blocks)


def _four_dims(x: Tensor) -> Tensor:
    return x.view(1, -1, *x.shape[-2:])


def _row_softmax(operands: Operands) -> Callable[[Tensor], Tensor]:
    offsets, rows = operands.flat_structure()[0], operands.flat_rows

    def over_rows(x: Tensor, op: str) -> Tensor:
        return torch.segment_reduce(x, op, offsets=offsets, unsafe=True).index_select(0, rows)

    def softmax(scores: Tensor) -> Tensor:
        wide = scores.float()
        weights = (wide - over_rows(wide.detach(), "max")).exp_()
        return (weights / over_rows(weights, "sum")).to(scores.dtype)

    return softmax


def _composed(operands: Operands, index_type: torch.dtype) -> Attend:
    """The fastest stock op for each step."""
    matrix, softmax = operands.csr(index_type), _row_softmax(operands)
    offsets, columns = operands.flat_structure(index_type)

    def attend(*qkv: Tensor) -> Tensor:
        q, k, v = map(operands.flat, qkv)
        scores = torch.sparse.sampled_addmm(matrix, q, k.T, beta=0, alpha=operands.width**-0.5)
        weights = softmax(scores.values())
        return functional.embedding_bag(
            columns, v, offsets[:-1], mode="sum", per_sample_weights=weights
        )

    return attend


def _edge_list(operands: Operands) -> Attend:
    rows, columns = operands.flat_rows, operands.flat_structure()[1]
    softmax = _row_softmax(operands)

    def attend(*qkv: Tensor) -> Tensor:
        q, k, v = map(operands.flat, qkv)
        scores = (q.index_select(0, rows) * k.index_select(0, columns)).sum(1)
        messages = softmax(scores * operands.width**-0.5)[:, None] * v.index_select(0, columns)
        return torch.zeros_like(q).index_add_(0, rows, messages)

    return attend


def _unfused(operands: Operands) -> Attend:
    scale = operands.width**-0.5
    return lambda q, k, v: tc.softmax(tc.sddmm(operands.pattern, q * scale, k)) @ v


def contender_of(attend: Attend, qkv: list[Tensor], grad: Tensor | None) -> Contender:
    if grad is None:
        return Contender(lambda: attend(*qkv))
    leaves = [x.detach().requires_grad_() for x in qkv]

    def step() -> tuple[Tensor, ...]:
        out = attend(*leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, grad.view(out.shape))

    return Contender(step, lambda results: results)


def build(operands: Operands, backward: bool = False) -> Case:
    qkv = [operands.features(rows) for rows in (operands.m, operands.n, operands.n)]
    grad = operands.features(operands.m) if backward else None
    workload, device_type = operands.workload, operands.device.type

    makers = with_index_types("torch.sparse", functools.partial(_composed, operands))
    is_half_window = workload.matrix == "window" and workload.dtype.itemsize == 2
    if workload.heads * operands.nnz * operands.width <= MAX_EDGE_ELEMENTS[device_type]:
        makers["edge list"] = lambda: _edge_list(operands)
    if operands.dense_fits:
        makers[DENSE] = lambda: _masked_sdpa(operands)
    # Each compilation takes many seconds, which on a GPU are spent only where it is the target.
    if is_half_window or (device_type == "cpu" and workload.matrix in matrices.MASKS):
        makers[FLEX] = lambda: _flex(operands)
    if device_type == "cuda":
        makers[UNFUSED] = lambda: _unfused(operands)

    def peer(make: Callable[[], Attend]) -> Contender:
        contender = contender_of(make(), qkv, grad)
        contender.run()  # FlexAttention compiles here, and not in its first timed call.
        return contender

    peers: Peers = {name: functools.partial(peer, make) for name, make in makers.items()}
    products, dense_tensors = (7, 12) if backward else (2, 4)
    return Case(
        contender_of(lambda q, k, v: tc.attention(q, k, v, operands.pattern), qkv, grad),
        peers,
        workload.dtype,
        traffic=dense_tensors * qkv[0].nbytes + operands.offsets.nbytes + operands.indices.nbytes,
        flops=products * 2 * workload.heads * operands.nnz * operands.width,
        density=operands.nnz / (operands.m * operands.n),
        has_plan=True,
    )


def long_window(setting: Setting, entries: int) -> Case:
    """A training step on 4 heads of 64 that also builds its pattern. It has no peers."""
    tokens = entries // (2 * LONG_WINDOW + 1)
    *qkv, grad = torch.randn(4, 4, tokens, 64, device=setting.device)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return tc.attention(q, k, v, tc.masks.sliding_window(tokens, LONG_WINDOW, device=q.device))

    return Case(contender_of(attend, qkv, grad), {}, grad.dtype, traffic=12 * grad.nbytes)


SWEEP = (
    Workload("pubmed", 8, heads=8),
    Workload("pubmed", 64, heads=4),
    Workload("github", 64, heads=2),
    Workload("condmat", 32, heads=4),
    Workload("cora", 16),
    Workload("window", 64, heads=4, dtype=torch.bfloat16),
)
_with_backward = functools.partial(build, backward=True)
CASES = cases("attention", build, GRAPHS + MASKS) | cases("sweep/attention", build, SWEEP)
CASES |= cases("attention_grad", _with_backward, GRAPHS + MASKS)
CASES |= cases("sweep/attention_grad", _with_backward, SWEEP)

# Enough heads to give every multiprocessor several panels.
TILED_WINDOWS = tuple(Workload("window", d, heads=32, dtype=torch.bfloat16) for d in (64, 128))
GPU_CASES = cases("attention", build, (LARGE,))
GPU_CASES |= cases("attention_grad", _with_backward, (LARGE,))
GPU_CASES |= cases("tiles/attention", build, TILED_WINDOWS)
GPU_CASES |= cases("tiles/attention_grad", _with_backward, TILED_WINDOWS)
