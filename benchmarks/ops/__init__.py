"""One module an op. `benchmarks.targets` refers to the names of their cases.

`CASES` run on any device, and `CPU_CASES` on no other. `GPU_CASES` are large enough to fill a card.
"""

from benchmarks.case import Cases
from benchmarks.ops import (
    attention,
    indexed_attention,
    linear,
    one_hot,
    overhead,
    packed_linear,
    scatter_add,
    sddmm,
    softmax,
    spgemm,
    spmm,
    spmm_grad,
    spmv,
    structure,
    topk_matmul,
    transpose,
    two_hot,
)

_MODULES = (
    spmm,
    spmm_grad,
    spmv,
    sddmm,
    softmax,
    transpose,
    structure,
    spgemm,
    scatter_add,
    attention,
    indexed_attention,
    topk_matmul,
    one_hot,
    two_hot,
    overhead,
)
CASES: Cases = {name: build for module in _MODULES for name, build in module.CASES.items()}
CPU_CASES: Cases = packed_linear.CASES
_GPU_MODULES = (spmm, spmm_grad, sddmm, softmax, linear, attention)
GPU_CASES: Cases = {
    name: build for module in _GPU_MODULES for name, build in module.GPU_CASES.items()
}
