"""Copying, sharing and saving a SparseCSRTensor. docs/tensor.md describes the saved form."""

import copy
from typing import Any

import torch
from torch import Tensor

from torchcsr._core import checks
from torchcsr._core.torch_internals import as_plain_tensors, is_inside_compiler, is_plain_fake
from torchcsr.pattern import Pattern
from torchcsr.tensor.sparse_tensor import SparseCSRTensor, from_pattern
from torchcsr.tensor.table import implements, unsupported
from torchcsr.tensor.wrapper import Wrapper

_SAVED_VERSION = 1
_OWN_ATTRIBUTES = Wrapper.__annotations__.keys()


def _user_attributes(a: SparseCSRTensor) -> dict[str, Any]:
    """What others have set on `a`, such as nn.Parameter's mark."""
    return {name: value for name, value in vars(a).items() if name not in _OWN_ATTRIBUTES}


def _leaf(
    pattern: Pattern, values: Tensor, requires_grad: bool, attributes: dict[str, Any]
) -> SparseCSRTensor:
    with torch.no_grad():
        a = from_pattern(pattern, values)
    if not isinstance(requires_grad, bool) or (requires_grad and not values.is_floating_point()):
        raise TypeError(f"requires_grad cannot be {requires_grad!r} for values of {values.dtype}")
    if not isinstance(attributes, dict) or not all(isinstance(name, str) for name in attributes):
        raise TypeError(f"attributes must be a dict with names for keys, got {attributes!r}")
    for name in attributes:
        if name in _OWN_ATTRIBUTES or hasattr(SparseCSRTensor, name):
            raise ValueError(f"a saved SparseCSRTensor must not set the attribute {name!r}")
    vars(a).update(attributes)
    a.requires_grad_(requires_grad)
    return a


def _load_tensor(version: int, *fields: Any) -> SparseCSRTensor:
    """Saved files name this function, so it must keep its name and module."""
    checks.saved_version("SparseCSRTensor", version, _SAVED_VERSION)
    return _leaf(*fields)


torch.serialization.add_safe_globals([_load_tensor])


@implements(Tensor.__reduce_ex__)
def reduce_ex(a: SparseCSRTensor, protocol: int) -> tuple[Any, ...]:
    # The compiler of torch 2.11 never asks for this hash, and pickles its inputs for a cache's key.
    if is_plain_fake(a._data) and is_inside_compiler():
        return str, (a._stable_hash_for_caching(),)
    fields = (a._pattern, a._data.detach(), a.requires_grad, _user_attributes(a))
    return _load_tensor, (_SAVED_VERSION, *fields)


@implements(Tensor.__deepcopy__)
def deepcopy(a: SparseCSRTensor, memo: dict[int, Any]) -> SparseCSRTensor:
    if not a.is_leaf:
        raise RuntimeError("only a leaf tensor can be deep-copied; use clone(), or detach() first")
    values, attributes = copy.deepcopy((a._data.detach(), _user_attributes(a)), memo)
    result = _leaf(a._pattern, values, a.requires_grad, attributes)
    result.grad = copy.deepcopy(a.grad, memo)
    return result


@implements(Tensor.share_memory_)
def share_memory(a: SparseCSRTensor) -> SparseCSRTensor:
    a._data.share_memory_()
    return a


@implements(Tensor.is_shared)
def is_shared(a: SparseCSRTensor) -> bool:
    return a._data.is_shared()


@implements(Tensor.data_ptr)
def data_ptr(a: SparseCSRTensor) -> int:
    """Null, as for a meta tensor. Tools ask every parameter of a model for this."""
    return 0


@implements(Tensor.apply_)
def apply(a: SparseCSRTensor, function: Any) -> None:
    raise unsupported("apply_", "For the stored entries, use a.values().apply_(f).")


@implements(Tensor.data.__get__)  # type: ignore[attr-defined]
def get_data(a: SparseCSRTensor) -> Tensor:
    alias: Any = a.detach()
    alias._owner = a  # So that `a.data.copy_(b)` reaches `a` even if it brings another pattern.
    return alias


@implements(Tensor.data.__set__)  # type: ignore[attr-defined]
def set_data(a: SparseCSRTensor, source: Tensor) -> None:
    if not isinstance(source, SparseCSRTensor):
        raise TypeError(f"data must be a SparseCSRTensor, got {type(source).__name__}")
    with as_plain_tensors():
        a.data = source
    a._owner = None
    a._replace(source._pattern, source._data.detach())
