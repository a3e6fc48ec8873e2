"""A sparse matrix times a dense one."""

import functools
import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import torchcsr as tc
from benchmarks.case import DENSE, Case, Contender, Peers, with_index_types
from benchmarks.workloads import (
    DENSER_GRAPHS,
    DENSITIES,
    GENERATED_GRAPHS,
    HALF_GRAPHS,
    LARGE,
    MAIN,
    SWEEP,
    TILED,
    Operands,
    cases,
)


class Product(NamedTuple):
    """A peer's `multiply(a, x)`, and how to read the entries of `a` or of its gradient."""

    multiply: Callable[[Tensor, Tensor], Tensor]
    a: Tensor
    x: Tensor
    entries: Callable[[Tensor], Tensor] = lambda values: values


def products(operands: Operands, x: Tensor) -> dict[str, Callable[[], Product]]:
    """The peers that can also give both gradients."""
    flat_x, values = operands.flat(x), operands.values.flatten()

    def embedding_bag(index_type: torch.dtype) -> Product:
        offsets, indices = operands.flat_structure(index_type)

        def multiply(a: Tensor, x: Tensor) -> Tensor:
            return F.embedding_bag(
                indices, x, offsets, mode="sum", per_sample_weights=a, include_last_offset=True
            )

        return Product(multiply, values, flat_x)

    # The kernel of `csr @ x` (MKL or cuSPARSE), with a gradient that stays sparse.
    def csr(index_type: torch.dtype) -> Product:
        return Product(torch.sparse.mm, operands.csr(index_type), flat_x, Tensor.values)

    def csr_reduce(index_type: torch.dtype) -> Product:
        return csr(index_type)._replace(multiply=lambda a, x: torch.sparse.mm(a, x, "sum"))

    def torch_sparse() -> Product:
        from torch_sparse import SparseTensor

        offsets, indices = operands.flat_structure()
        structure = SparseTensor(
            rowptr=offsets, col=indices, sparse_sizes=operands.flat_shape, is_sorted=True
        ).fill_cache_()
        return Product(lambda a, x: structure.set_value(a, layout="csr") @ x, values, flat_x)

    def dense() -> Product:
        stacked = flat_x.view(*operands.head_shape, operands.n, -1)
        return Product(torch.matmul, operands.dense(), stacked, lambda a: a.take(operands.places))

    peers = with_index_types("embedding_bag", embedding_bag) | with_index_types("csr @ x", csr)
    if operands.device.type == "cpu":
        peers |= with_index_types("sparse.mm sum", csr_reduce)
    if importlib.util.find_spec("torch_sparse"):
        peers["torch_sparse"] = torch_sparse
    if operands.dense_fits:
        peers[DENSE] = dense
    return peers


def build(operands: Operands) -> Case:
    a = tc.SparseCSRTensor.from_pattern(operands.pattern, operands.values)
    x = operands.features(operands.n)

    def forward(make: Callable[[], Product]) -> Contender:
        product = make()
        return Contender(functools.partial(product.multiply, product.a, product.x))

    peers: Peers = {
        name: functools.partial(forward, make) for name, make in products(operands, x).items()
    }
    return operands.product(Contender(lambda: a @ x, lambda out: (operands.flat(out),)), peers)


CASES = (
    cases("spmm", build, MAIN)
    | cases("denser/spmm", build, DENSER_GRAPHS)
    | cases("generated/spmm", build, GENERATED_GRAPHS)
    | cases("sweep/spmm", build, (w for w in SWEEP if w.width != 1))  # spmv has those.
    | cases("density/spmm", build, DENSITIES)
)
GPU_CASES = cases("spmm", build, (LARGE, *HALF_GRAPHS)) | cases("tiles/spmm", build, TILED)
