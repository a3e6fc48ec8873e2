"""Fast, trainable sparse CSR matrices for PyTorch.

The examples in the docstrings assume `import torch` and `import torchcsr as tc`.
"""

from torchcsr import fields, linalg, masks, nn, tree
from torchcsr.functional import (
    diffsort,
    from_two_hot,
    masked_matmul,
    one_hot,
    reduce,
    scatter_add,
    sddmm,
    sddmm_add,
    softmax,
    spgemm,
    spmm,
    transpose,
    two_hot,
)
from torchcsr.pattern import Pattern
from torchcsr.pattern.attention import attention
from torchcsr.pattern.indexed_attention import indexed_attention
from torchcsr.pattern.topk_matmul import topk_matmul
from torchcsr.tensor import SparseCSRTensor
from torchcsr.tensor.building import block, diag, eye
from torchcsr.tensor.messages import aggregate, edge_scores

__version__ = "0.2.0"

__all__ = [
    "Pattern",
    "SparseCSRTensor",
    "aggregate",
    "attention",
    "block",
    "diag",
    "diffsort",
    "edge_scores",
    "eye",
    "fields",
    "from_two_hot",
    "indexed_attention",
    "linalg",
    "masked_matmul",
    "masks",
    "nn",
    "one_hot",
    "reduce",
    "scatter_add",
    "sddmm",
    "sddmm_add",
    "softmax",
    "spgemm",
    "spmm",
    "topk_matmul",
    "transpose",
    "tree",
    "two_hot",
]


def __dir__() -> list[str]:
    """The public names, without the private modules that importing the package brings along."""
    imported = [name for name in ("compat", "distributed", "integrations") if name in globals()]
    return [*__all__, *imported, "__version__"]
