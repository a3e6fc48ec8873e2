"""The back ends of this machine. Each is a context that selects it and gives its device."""

from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch

from tests import emulator
from torchcsr._core import native, plan


@contextmanager
def _kernels(kernels):
    before = native.kernels
    if kernels is not before:
        plan.clear_plans()  # Only the back end that made a schedule can read it.
    native.kernels = kernels
    try:
        yield torch.device("cpu")
    finally:
        native.kernels = before
        if kernels is not before:
            plan.clear_plans()


@contextmanager
def instruction_set(name):
    before = native.instruction_set()
    native.set_instruction_set(name)
    try:
        with _kernels(torch.ops.torchcsr_kernels) as device:
            yield device
    finally:
        native.set_instruction_set(before)


BACKENDS = {name: partial(instruction_set, name) for name in native.instruction_sets()}
BACKENDS["emulator"] = partial(_kernels, emulator.Kernels())
if torch.cuda.is_available() and not native.cuda_obstacle:
    BACKENDS["cuda"] = partial(nullcontext, torch.device("cuda:0"))


def on_backends(*names):
    """Narrows the `backend` fixture to these, and skips the ones that this machine lacks."""
    params = [
        pytest.param(name, marks=pytest.mark.skipif(name not in BACKENDS, reason=f"needs {name}"))
        for name in names
    ]
    return pytest.mark.parametrize("backend", params, indirect=True)


@contextmanager
def tiling(forced):
    """Sends every kernel that has tiles down one path: a `plan.Tiling`."""
    before, plan.forced_tiling = plan.forced_tiling, forced
    plan.clear_plans()
    try:
        yield
    finally:
        plan.forced_tiling = before
        plan.clear_plans()


@contextmanager
def cache_of(size):
    """Has the CPU kernels take the last-level cache to hold so many bytes."""
    before = native.cache_bytes()
    native.set_cache_bytes(size)
    try:
        yield
    finally:
        native.set_cache_bytes(before)


@contextmanager
def deterministic(enabled):
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(enabled)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)
