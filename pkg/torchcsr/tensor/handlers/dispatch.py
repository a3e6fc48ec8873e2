"""The operators that reach a SparseCSRTensor below autograd: housekeeping and optimizers' updates.

All of them act on the stored entries alone, so Adam's `add_(eps)` adds no entry.
"""

from typing import Any

import torch
from torch import Tensor

from torchcsr._core import capture, torch_internals
from torchcsr.pattern import Pattern
from torchcsr.tensor import entries
from torchcsr.tensor.bridge import unwrap, wrap
from torchcsr.tensor.patterns import require_equal
from torchcsr.tensor.projection import summand
from torchcsr.tensor.sparse_tensor import SparseCSRTensor
from torchcsr.tensor.table import UnknownOperator, densify, implements, is_pointwise, unsupported
from torchcsr.tensor.wrapper import assemble, has_recorded_edit

aten = torch.ops.aten

_ENTRYWISE = {aten.detach, aten.alias, aten.clone, aten._to_copy, aten._pin_memory, aten.isnan}
_LIKE = {
    aten.empty_like,
    aten.zeros_like,
    aten.ones_like,
    aten.full_like,
    aten.rand_like,
    aten.randn_like,
}
_NEW = {aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full}
_QUERIES = {aten.is_pinned, aten._is_any_true}
_FILLS = {aten.zero_, aten.fill_, aten.uniform_, aten.normal_, aten.bernoulli_}
_LIST_PREFIXES = ("_foreach_", "_fused_", "_amp_foreach_")
_LIST_REDUCTIONS = {"_foreach_norm", "_foreach_powsum"}

# The advice for an operator that did not come through `__torch_function__`.
_HIDDEN = (
    "If it is an argument or result of a torch.func transform, pass its values instead, and "
    "rebuild it with with_values()."
)
_FLATTENED = (
    "DistributedDataParallel flattens each parameter and buffer. For a sparse buffer, pass it "
    "broadcast_buffers=False. In place of a sparse parameter, train the plain values, and call "
    "from_pattern in forward."
)


@implements(Tensor.__torch_dispatch__)
def dispatch(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch_internals.is_jit_tracing():
        # The tracer has recorded this call. It stays half on in copy_ and detach, where it would
        # keep the sizes that we pass, and give them to some later operator.
        with torch_internals.outside_jit_trace():
            return dispatch(func, args, kwargs)
    packet, a = func.overloadpacket, args[0]
    name = packet.__name__
    if torch_internals.make_fx_tracer() is not None:
        _check_constant(name, args)
    if packet in _LIKE or packet in _ENTRYWISE:
        if packet in _ENTRYWISE and packet is not aten.detach:
            _check_untransformed(name, [a])
        values = func(a._data, *args[1:], **kwargs)
        return assemble(a._pattern.to(values.device), values)
    if packet in _NEW or packet in _QUERIES:
        return func(a._data, *args[1:], **kwargs)
    if packet is aten.new_empty_strided and tuple(args[1]) == a.shape:
        return aten.empty_like.default(a, **kwargs)
    if packet is aten.is_same_size:
        return a.shape == args[1].shape
    if func is aten.view.default and tuple(args[1]) == a.shape:
        return aten.alias.default(a)
    if func is aten.add.Tensor and all(isinstance(each, SparseCSRTensor) for each in args):
        return _accumulate(*args, **kwargs)
    if func is aten.copy_.default:
        return _copy(*args[:2])
    if name.startswith(_LIST_PREFIXES) and isinstance(a, list) and name != "_foreach_max":
        return _on_values(func, args, kwargs)
    if name.endswith("_") and (packet in _FILLS or is_pointwise(name[:-1])):
        _on_values(func, args, kwargs)
        return a
    if packet is aten.native_channel_shuffle:  # In torch 2.11 its composite crashes on 0 groups.
        raise unsupported(name, _HIDDEN, UnknownOperator)
    # Inference mode delivers composite operators whole.
    result = func.decompose(*args, **kwargs)
    if result is NotImplemented:
        flattens = func is aten.view.default and len(args[1]) == 1
        raise unsupported(name, _FLATTENED if flattens else _HIDDEN, UnknownOperator)
    return result


def _check_constant(name: str, args: tuple[Any, ...]) -> None:
    """make_fx keeps a call on its own sparse tensors whole, unless a constant one is among them."""
    operands = [each for operand in args for each in _as_list(operand)]
    if any(isinstance(each, SparseCSRTensor) and capture.producer(each) for each in operands):
        advice = "Pass both to the traced function as arguments."
        raise unsupported(f"{name} between a constant of make_fx and a tensor it traces", advice)


def _check_untransformed(name: str, operands: list[Any]) -> None:
    if any(isinstance(each, SparseCSRTensor) and each._is_holder for each in operands):
        raise unsupported(
            f"{name} here",
            "It is under torch.func, forward AD or export. Use the out-of-place form, or work on "
            "a.values() and call with_values().",
        )


def _has_gradient(operand: Any) -> bool:
    if isinstance(operand, SparseCSRTensor) and has_recorded_edit(operand):
        return True
    return getattr(operand, "requires_grad", False)


def _check_unrecorded(name: str, operands: list[Any]) -> None:
    """Refuses an update that needs recording: autograd cannot see who shares the values."""
    _check_untransformed(name, operands)
    if torch.is_grad_enabled() and any(map(_has_gradient, operands)):
        raise RuntimeError(
            f"autograd cannot record {name} on a SparseCSRTensor: "
            "use the out-of-place form, or torch.no_grad()"
        )


def _accumulate(a: SparseCSRTensor, b: SparseCSRTensor, alpha: Any = 1) -> SparseCSRTensor:
    """The sum of two gradients."""
    if not (a._is_holder or b._is_holder):
        values = summand(a._pattern, b._pattern, b._data)
        return assemble(a._pattern, a._data.add(values, alpha=alpha))
    require_equal(a._pattern, b._pattern, "summing gradients")
    if any(torch.func.debug_unwrap(each._data) is not each._data for each in (a, b)):
        advice = "Use torch.func.vjp, or is_grads_batched=True."
        raise unsupported("torch.func over a backward pass that was recorded outside it", advice)
    with torch_internals.dispatch_keys_restored():  # Holders' values are followed by a transform.
        return wrap(a._pattern, unwrap(a).add(unwrap(b), alpha=alpha))


def _copy(target: Tensor, source: Tensor) -> Tensor:
    if not (isinstance(target, SparseCSRTensor) and isinstance(source, SparseCSRTensor)):
        advice = "Use x.copy_(a.to_dense()), or a.copy_(SparseCSRTensor.from_dense(x, a.pattern))."
        raise unsupported("copy_ between sparse and dense", advice)
    _check_unrecorded("copy_", [target, source])
    if source.shape[-2:] != target.shape[-2:]:
        raise ValueError(f"cannot copy shape {tuple(source.shape)} into {tuple(target.shape)}")
    pattern = source._pattern.to(target.device)
    if torch_internals.is_traced(target._data):
        require_equal(target._pattern, pattern, "copy_ in a traced graph")
    elif target._pattern != pattern:
        # New memory, so that tensors which share the old indices or values stay as they are.
        with torch.inference_mode(target.is_inference()):
            values = target._data.new_empty(*target.shape[:-2], pattern.nnz)
        target._replace(pattern, values.copy_(source._data))
        return target
    target._data.copy_(source._data)
    torch.autograd.graph.increment_version(target._data)
    return target


def _as_list(operand: Any) -> list[Any]:
    return operand if isinstance(operand, list) else [operand]


def _on_values(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs an operator on values. Its operands are tensors, or lists that match item by item."""
    name = func.overloadpacket.__name__
    patterns = [t._pattern if isinstance(t, SparseCSRTensor) else None for t in _as_list(args[0])]

    def values_of(operand: Any) -> Any:
        _check_unrecorded(name, _as_list(operand))
        if isinstance(operand, list):
            return [_stored(name, *pair) for pair in zip(operand, patterns, strict=False)]
        return _stored(name, operand, None if isinstance(args[0], list) else patterns[0])

    operands = passed = [values_of(operand) for operand in args]
    if name.startswith("_fused_"):  # These walk memory, and would not see that values are strided.
        passed = [[t.contiguous() for t in o] if isinstance(o, list) else o for o in operands]
    result = func(*passed, **kwargs)

    for i in torch_internals.written_arguments(func):
        for values, updated in zip(_as_list(operands[i]), _as_list(passed[i]), strict=True):
            if updated is not values:
                values.copy_(updated)
            torch.autograd.graph.increment_version(values)  # Torch does not, below autograd.
    if not isinstance(result, list) or name in _LIST_REDUCTIONS:
        return result
    return [v if p is None else assemble(p, v) for p, v in zip(patterns, result, strict=True)]


def _stored(name: str, operand: Any, pattern: Pattern | None) -> Any:
    """`operand` at the entries of the target, whose pattern is None if it is dense."""
    if isinstance(operand, SparseCSRTensor):
        if pattern is None:
            raise unsupported(f"{name} of a dense tensor with a sparse one", densify(operand))
        require_equal(pattern, operand._pattern, name)
        return operand._data
    if isinstance(operand, Tensor) and pattern is not None:
        return entries.gather(pattern, operand)
    return operand
