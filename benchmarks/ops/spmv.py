"""A sparse matrix times a vector."""

import functools
import operator

import torch

import torchcsr as tc
from benchmarks.case import Case, Contender, with_index_types
from benchmarks.matrices import Grid, Matrix
from benchmarks.workloads import Operands, Workload, cases


def build(operands: Operands) -> Case:
    a = tc.SparseCSRTensor.from_pattern(operands.pattern, operands.values)
    x = operands.features(operands.n).flatten()

    def csr(index_type: torch.dtype) -> Contender:
        return Contender(functools.partial(operator.matmul, operands.csr(index_type), x))

    ours = Contender(functools.partial(operator.matmul, a, x))
    return operands.product(ours, with_index_types("csr @ x", csr))


MATRICES: list[Matrix] = [
    "pubmed",
    "condmat",
    "github",
    "powerlaw",
    Grid(400),
    "ffn_up_70",
    "ffn_up_90",
]
CASES = cases("spmv", build, map(Workload, MATRICES))
