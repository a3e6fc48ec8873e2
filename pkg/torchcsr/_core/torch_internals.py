"""Every private name of torch that the package uses, so that an upgrade breaks only this file.

A name that goes through `_optional` serves one feature, which is all that a torch without it loses.
The others at the top level are required. The rest are looked up when they are used.
"""

import contextlib
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.fx.experimental import proxy_tensor
from torch.overrides import has_torch_function
from torch.utils import _pytree
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

# For each optional name, as `module:attribute`, whether this torch has it.
OPTIONAL_NAMES: dict[str, bool] = {}


def _optional(name: str, fallback: Any) -> Any:
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        found = fallback
    OPTIONAL_NAMES[name] = found is not fallback
    return found


def _needed_for(feature: str, name: str) -> Any:
    """An optional function that nothing can replace. Without it, using the feature raises."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(f"{feature} needs {name}, which torch {torch.__version__} lacks")

    return _optional(name, refuse)


pytree = _pytree
MODULE_VERSIONS = "_metadata"  # The attribute of a state dict that `load_state_dict` reads.

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
functorch_is_active = torch._C._are_functorch_transforms_active
is_jit_tracing = _optional("torch._C:_is_tracing", torch.jit.is_tracing)
# Without either of these two, no call counts as plain, and all go through the dispatcher.
_dispatch_modes = _optional("torch._C:_len_torch_dispatch_stack", lambda: 1)
_has_storage = _optional("torch._C:_has_storage", lambda tensor: False)
_current_raw_stream = _optional(
    "torch._C:_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)


def version_of(tensor: Tensor) -> int:
    """The count of in-place changes. Inference tensors have none, and raise RuntimeError."""
    return tensor._version


def current_stream_handle(device_index: int) -> int:
    """Identifies the current CUDA stream, without making a Stream object."""
    return _current_raw_stream(device_index)


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether hooks run around this module's forward or backward pass."""
    forward = module._forward_pre_hooks or module._forward_hooks
    return bool(forward or module._backward_pre_hooks or module._backward_hooks)


def has_global_hooks() -> bool:
    """Whether hooks run around every module's forward or backward pass."""
    hooks = torch.nn.modules.module
    forward = hooks._global_forward_pre_hooks or hooks._global_forward_hooks
    return bool(forward or hooks._global_backward_pre_hooks or hooks._global_backward_hooks)


def is_plain_eager(args: Sequence[Tensor | None]) -> bool:
    """Whether no mode, transform or tensor subclass is waiting to see a call with these arguments.

    Dynamo cannot trace this: ask `torch.compiler.is_compiling()` first.
    """
    if functorch_is_active() or _dispatch_modes() or forward_ad._current_level >= 0:
        return False
    # The first also sees function modes, and the last the modes that come before autograd.
    if has_torch_function(args) or is_jit_tracing() or is_in_torch_dispatch_mode():
        return False
    for arg in args:
        # The wrappers that outlive a transform look like plain tensors, but have no storage.
        if arg is not None and not (type(arg) in _PLAIN_TYPES and _has_storage(arg)):
            return False
    return True


def autograd_records(args: Sequence[Tensor | None]) -> bool:
    """Whether a call with these arguments needs a node for the backward pass."""
    if torch.is_grad_enabled():
        for arg in args:
            if arg is not None and arg.requires_grad:
                return True
    return False


def autograd_node(name: str, **methods: Callable[..., Any]) -> Callable[..., Any]:
    """The `apply` of an autograd Function with these methods, which acts on one level only.

    `Function.apply` would first hand the call to torch.func. This one is for callers that have
    dealt with transforms already.
    """
    static = {method: staticmethod(function) for method, function in methods.items()}
    return type(name, (_SingleLevelFunction,), static).apply  # type: ignore[attr-defined]


def single_level_nodes_allowed() -> Any:
    """A context in which an `autograd_node` may be applied under torch.func."""
    return torch._functorch.utils.enable_single_level_autograd_function()


def below_autograd(overload: Any, keyset: Any, args: Sequence[Any]) -> Any:
    """Passes a call on from an operator's autograd kernel to its next one."""
    with torch._C._AutoDispatchBelowAutograd():
        return overload.redispatch(keyset & torch._C._after_autograd_keyset, *args)


def deferred_below_autograd(overload: Any, keyset: Any, args: Sequence[Any]) -> Callable[[], Any]:
    """`below_autograd`, to be run inside a node with the grad modes that are in force now.

    A node switches both modes off, and the outer levels of torch.func still need them.
    """
    reverse, forward = torch.is_grad_enabled(), forward_ad._is_fwd_grad_enabled()

    def run() -> Any:
        with torch.set_grad_enabled(reverse), forward_ad._set_fwd_grad_enabled(forward):
            return below_autograd(overload, keyset, args)

    return run


def any_tangent(args: Sequence[Any]) -> bool:
    """Asks the tensors, since a compiled graph enters a dual level without telling Python."""
    return forward_ad._current_level >= 0 or any(
        isinstance(arg, Tensor)
        and arg.is_floating_point()
        and forward_ad.unpack_dual(arg, level=0).tangent is not None
        for arg in args
    )


def with_tangents_enabled() -> Any:
    """A context in which a jvp rule can itself be differentiated by an outer jvp."""
    return forward_ad._set_fwd_grad_enabled(True)


# For the tensor subclass.

Code = TypeVar("Code", bound=Callable[..., Any])

as_plain_tensors = DisableTorchFunctionSubclass
without_torch_functions = torch._C.DisableTorchFunction  # Nor those of modes.
make_wrapper: Callable[..., Any] = Tensor._make_wrapper_subclass

assert_when_run = _needed_for("a check inside a graph or under DDP", "torch:_assert_async")
assume = _needed_for("comparing patterns in a graph", "torch:_check")
coo_indices = _needed_for("from_sparse_coo", "torch:Tensor._indices")
make_dual = _needed_for("forward AD of a sparse tensor", "torch:_make_dual")
unpack_dual = _needed_for("forward AD of a sparse tensor", "torch:_unpack_dual")
_without_trace_wrapper = _needed_for(
    "comparing patterns in a graph",
    "torch._subclasses.functional_tensor:mb_unwrap_functional_tensor",
)
# Without this, code that asks a wrapper for its memory is given a null pointer, and crashes.
refuse_data_pointer = _optional("torch._C:_set_throw_on_mutable_data_ptr", lambda tensor: None)
# Without this, a DataLoader cannot batch sparse tensors in its workers.
collate_functions = _optional("torch.utils.data._utils.collate:default_collate_fn_map", {})
# Without this, `is_grads_batched=True` does not work through a sparse tensor.
_is_batched_gradient = _optional("torch._C:_functorch.is_legacy_batchedtensor", lambda _: False)
# Without these, dynamo may try to compile the class's own methods after a graph break.
_FrameAction = _optional("torch._C:_dynamo.eval_frame._FrameAction", None)
_FrameExecStrategy = _optional("torch._C:_dynamo.eval_frame._FrameExecStrategy", None)
_set_strategy = _optional("torch._C:_dynamo.eval_frame.set_code_exec_strategy", None)


def outside_functorch() -> Any:
    """A context in which no torch.func transform is active."""
    return torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack()


def dispatch_keys_restored() -> Any:
    """A context in `__torch_dispatch__` in which operators behave as they did for its caller."""
    return torch._C._RestorePythonTLSSnapshot()  # type: ignore[attr-defined]


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """A context in which no mode, and no torch.func transform, sees what is called."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), outside_functorch():
        yield


def is_fake(tensor: Tensor) -> bool:
    """Whether a trace made this tensor, which then has a shape but no elements."""
    return torch._subclasses.fake_tensor.is_fake(tensor)


def is_traced(tensor: Tensor) -> bool:
    """Whether a tensor's elements cannot be read, or not for good, because a trace follows it."""
    if is_jit_tracing():
        return jit_producer(tensor) is not None
    if (tracer := make_fx_tracer()) and make_fx_producer(tracer, tensor):
        return True
    fake_mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    return fake_mode is not None or is_fake(tensor)


def same_tensor(a: Tensor, b: Tensor) -> bool:
    """`a is b`, also in a trace, which wraps a tensor anew for each input that holds it."""
    return _without_trace_wrapper(a) is _without_trace_wrapper(b)


def is_under_transform(tensor: Tensor) -> bool:
    """Whether torch.func, forward AD, export or batched gradients may be following a tensor."""
    batched = _is_batched_gradient(tensor)
    if batched or functorch_is_active() or torch.compiler.is_exporting():
        return True
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def is_exporting_without_dynamo() -> bool:
    """Whether a non-strict `torch.export` is running."""
    return torch.compiler.is_exporting() and torch._guards.CompileContext.try_get() is None


def is_inside_autograd_function() -> bool:
    """Whether a Function's forward is running. Unlike no_grad, that switches forward AD off."""
    return not (forward_ad._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def has_recorded_edit(tensor: Tensor) -> bool:
    """Whether a tensor that had no history has got one, from an edit of it or of its base."""
    return tensor.requires_grad and not (tensor if tensor._base is None else tensor._base).is_leaf


def saved_tensor_hooks() -> Any:
    """The pack and unpack hooks that are in force, as inside a checkpoint, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def written_arguments(overload: Any) -> list[int]:
    """The positions of the arguments that an operator changes in place."""
    return [i for i, argument in enumerate(overload._schema.arguments) if argument.is_write]


def never_compiled(code: Code) -> Code:
    """Keeps dynamo from compiling a function, or a class's methods, after a graph break.

    Unlike `torch.compiler.disable`, this neither imports dynamo nor adds to the cost of a call.
    """
    if None in (_FrameAction, _FrameExecStrategy, _set_strategy):
        return code
    skip_with_callees = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
    for member in vars(code).values() if isinstance(code, type) else [code]:
        function = getattr(member, "fget", getattr(member, "__func__", member))
        if hasattr(function, "__code__"):
            _set_strategy(function.__code__, skip_with_callees)
    return code


# For torch.compile.

_INDEX_ATTRIBUTES = ("._row_offsets", "._column_indices", "._structure[0]", "._structure[1]")


class CompiledInput(NamedTuple):
    """A plain tensor that the graph reads."""

    fake: Tensor
    is_sparse_values: bool
    is_edited: bool


def _tracked_fakes() -> Sequence[Any]:
    """What dynamo has found as inputs of the graph that is being compiled, if there is one."""
    context = torch._guards.TracingContext.try_get()
    shape_env = context and context.fake_mode and context.fake_mode.shape_env
    return getattr(shape_env, "tracked_fakes", None) or ()


def compiled_inputs() -> list[CompiledInput]:
    inputs: dict[int, CompiledInput] = {}
    first_owners: dict[int, Tensor] = {}
    for tracked in _tracked_fakes():
        fake, name = tracked.fake, tracked.source.name
        if not is_plain_fake(fake) or not _has_storage(fake):
            continue
        owner = fake if fake._base is None else fake._base
        first_owner = first_owners.setdefault(id(fake.untyped_storage()), owner)
        # A fake that had to be moved to its place in a storage begins at version 1.
        was_moved = owner is not first_owner or not known_true(owner.storage_offset() == 0)
        if not name.endswith("._base"):
            is_edited = not fake.is_inference() and fake._version > was_moved
            inputs.setdefault(id(fake), CompiledInput(fake, name.endswith("._data"), is_edited))
    return list(inputs.values())


def is_plain_fake(tensor: Any) -> bool:
    """While a compiler is functionalizing, only its inputs are: it wraps all other tensors."""
    return isinstance(tensor, torch._subclasses.FakeTensor)


def _index_sources() -> list[tuple[Any, Any]]:
    """For each index tensor among the inputs: where dynamo first met it, and where it is now."""
    first: dict[int, Any] = {}
    return [
        (first.setdefault(id(tracked.fake), tracked.source), tracked.source)
        for tracked in _tracked_fakes()
        if tracked.source.name.endswith(_INDEX_ATTRIBUTES)
    ]


def describe_shared_indices() -> list[tuple[str, str]]:
    """Which of the inputs' index tensors are one. The graph reads those from a single input."""
    return [(first.name, source.name) for first, source in _index_sources()]


def is_inside_compiler() -> bool:
    """Whether dynamo or its back end is at work. `is_compiling` misses parts of the second."""
    return torch._guards.CompileContext.try_get() is not None


def guard_shared_indices(pattern_class: type[Any]) -> None:
    """Has the graph that dynamo is tracing check that index tensors which are one stay one.

    Dynamo checks that itself only if both are reached from arguments, or both from globals.
    """
    if not is_inside_compiler() or torch.compiler.is_exporting():
        return
    frame = getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)
    if frame is None or hasattr(frame.output, "_torchcsr_guards_indices"):
        return
    output, source = frame.output, torch._dynamo.source

    def add_guards(graph: Any) -> None:
        pairs, variables = _index_sources(), output.side_effects.id_to_variable
        # A Pattern's indices are not tracked again if dynamo has met them in a sparse tensor.
        for variable in variables.values():
            pattern: Any = getattr(variable, "__dict__", {}).get("value")
            if issubclass(type(pattern), pattern_class) and variable.source:
                structure = source.AttrSource(variable.source, "_structure")
                pairs += [
                    (variables[id(indices)].source, source.GetItemSource(structure, i))
                    for i, indices in enumerate(getattr(pattern, "_structure", ())[:2])
                    if id(indices) in variables
                ]
        output.tracing_context.guards_context.aotautograd_guards += [
            torch._guards.DuplicateInputs(a, b)
            for a, b in pairs
            if a and source.is_from_local_source(a) != source.is_from_local_source(b)
        ]

    output._torchcsr_guards_indices = True
    output.add_graph_finalizer(add_guards)


def known_true(condition: Any) -> bool:
    """Whether a condition on sizes holds on every run of a graph. It adds no guard."""
    return torch.fx.experimental.symbolic_shapes.statically_known_true(condition)


def is_functionalizing() -> bool:
    """Whether a compiler is rewriting in-place operators as pure ones."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL) is not None


def leave_uncompiled(reason: str) -> NoReturn:
    """Has dynamo run the function eagerly, with a warning, or raise under `fullgraph=True`."""
    raise torch._subclasses.UnsupportedFakeTensorException(reason)


def needs_one_graph() -> bool:
    """Whether dynamo is tracing a frame in which a graph break is an error."""
    frame = getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)
    return getattr(frame, "one_graph", True) or torch._dynamo.utils._get_error_on_graph_break()


def mark_cacheable(function: Callable[..., Any]) -> None:
    """Lets the compiler cache a graph that calls this function of ours."""
    marked = getattr(torch._inductor.config, "unsafe_marked_cacheable_functions", {})
    marked[f"{function.__module__}.{function.__name__}"] = "torchcsr"


# For torch.jit.trace and make_fx.


def may_be_captured() -> bool:
    """A quick test that is False in plain eager mode, and True under export and those two."""
    return is_in_torch_dispatch_mode() or is_jit_tracing() or torch.compiler.is_exporting()


def _set_jit_state(state: Any) -> None:
    torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


@contextlib.contextmanager
def outside_jit_trace() -> Iterator[None]:
    state = torch._C._get_tracing_state()
    tracer_key = torch._C._dispatch_key_parse("Tracer")  # type: ignore[arg-type]
    # Torch lets the state be changed only while the key is not excluded.
    with torch._C._SetExcludeDispatchKeyGuard(tracer_key, False):
        _set_jit_state(None)
        try:
            yield
        finally:
            _set_jit_state(state)


def jit_producer(tensor: Tensor) -> str | None:
    state = torch._C._get_tracing_state()
    try:
        kind = torch._C._get_value_trace(tensor).node().kind()  # type: ignore[attr-defined]
    except RuntimeError:  # It refuses to make a constant of a tensor that requires grad.
        _set_jit_state(state)  # The refusal ends the trace.
        return None
    return None if kind == "prim::Constant" else kind


def make_fx_tracer() -> Any:
    """The tracer of a make_fx that a user called, and not compile or export. Otherwise None."""
    if not is_in_torch_dispatch_mode() or torch.compiler.is_exporting():
        return None
    mode = proxy_tensor.get_proxy_mode()
    if mode is None or is_functionalizing() or torch._guards.CompileContext.try_get():
        return None
    return mode.tracer


def make_fx_producer(tracer: Any, tensor: Tensor) -> str | None:
    proxy = tracer.unwrap_proxy(torch.func.debug_unwrap(tensor))
    if isinstance(proxy, Tensor):
        return None
    target = proxy.node.target
    return target.name() if isinstance(target, torch._ops.OpOverload) else proxy.node.op


def make_fx_call(tracer: Any, overload: Any, args: Sequence[Any]) -> Any:
    """Runs an operator out of the tracer's sight, and adds it to the graph as one node."""
    with proxy_tensor.disable_proxy_modes_tracing(), outside_functorch():
        result = overload(*args)
    node = tracer.create_proxy("call_function", overload, tuple(map(tracer.unwrap_proxy, args)), {})
    if isinstance(result, Tensor) and hasattr(result, "__tensor_flatten__"):
        # Without the fake copy that `track_tensor_tree` makes, which would be recorded in turn.
        proxy_tensor.track_tensor(result, node, constant=None, tracer=tracer)
        return result
    return proxy_tensor.track_tensor_tree(result, node, constant=None, tracer=tracer)


_linear_pointwise = _optional("torch:ops.mkldnn._linear_pointwise.default", None)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` without gradients. In float32 that calls MKL, which is slower on AMD's CPUs."""
    is_usable = _linear_pointwise and x.is_cpu and torch.backends.mkldnn.enabled
    if is_usable and torch.backends.cpu.get_cpu_capability() == "AVX512":
        bias = None if bias is None else bias.contiguous()
        return cast(Tensor, _linear_pointwise(x, weight.contiguous(), bias, "none", [], ""))
    return torch.nn.functional.linear(x, weight, bias)


def running_ddp() -> Any:
    """The DistributedDataParallel whose forward pass is running, or None."""
    return getattr(torch.nn.parallel.DistributedDataParallel, "_active_ddp_module", None)


def is_checkpointing_frame(frame: FrameType | None) -> bool:
    """Whether this frame is the one in which `set_model_state_dict` lists a model's keys."""
    return (
        frame is not None
        and frame.f_code.co_name == "recurse"
        and (frame.f_globals["__name__"] == "torch.distributed.checkpoint.state_dict")
    )
