"""Loads the compiled kernels, and chooses the CPU's instruction set."""

import functools
import importlib.util
import json
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

if torch.__version__ < "2.11.0.dev0":
    raise ImportError(f"torchcsr needs torch 2.11 or newer, and this is torch {torch.__version__}")

try:
    from torchcsr._C import (
        cache_bytes,
        instruction_set,
        instruction_sets,
        set_cache_bytes,
        set_instruction_set,
    )
except ModuleNotFoundError as error:
    raise ImportError(
        "torchcsr's kernels are not built: run `pip install --no-build-isolation .` in its source"
    ) from error

__all__ = [
    "BUILD_RECORD",
    "cache_bytes",
    "cuda_obstacle",
    "instruction_set",
    "instruction_sets",
    "kernels",
    "reports_memory",
    "require_device",
    "require_memory",
    "set_cache_bytes",
    "set_instruction_set",
]

Result = TypeVar("Result")

# Private operators: they check shapes and types, but trust the indices that a plan hands them.
kernels: Any = torch.ops.torchcsr_kernels


def _load_cuda(record: Path) -> str | None:
    """Registers the CUDA kernels, or says why it cannot. setup.py writes the `record`."""
    build = json.loads(record.read_text()) if record.exists() else {}
    if build.get("obstacle"):
        return f"when it was built, {build['obstacle']}"
    library = importlib.util.find_spec("torchcsr._cuda")
    if not build or not library:
        return "its CUDA library is missing"
    if not torch.version.cuda:
        return f"PyTorch {torch.__version__} is not a CUDA build"
    if build["version"].split(".")[0] != torch.version.cuda.split(".")[0]:
        obstacle = f"it was built for CUDA {build['version']}, and PyTorch for {torch.version.cuda}"
    else:
        try:
            torch.ops.load_library(library.origin)
            return None
        except OSError as error:
            obstacle = f"its CUDA library does not load ({error.__cause__ or error})"
    warnings.warn(f"torchcsr works on the CPU alone: {obstacle}", stacklevel=1)
    return obstacle


BUILD_RECORD = Path(__file__).parents[1] / "_cuda.json"
# Why there are no CUDA kernels, or None if there are.
cuda_obstacle = _load_cuda(BUILD_RECORD)


def require_device(device: torch.device) -> None:
    """Raises unless there are kernels for this device."""
    if device.type == "cuda" and cuda_obstacle:
        raise RuntimeError(
            f"torchcsr has no CUDA kernels: {cuda_obstacle}. With a CUDA build of torch, install "
            "its CUDA wheel, or with nvcc too, rebuild it: "
            "`TORCHCSR_CUDA=1 pip install --no-build-isolation .`"
        )
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"torchcsr has no kernels for device {device}")


def require_memory(error: Exception) -> None:
    """Raises torch's own exception if a kernel ran out of memory, which the stable ABI cannot."""
    is_from_kernel = str(error).startswith(("CPU out of memory.", "CUDA out of memory."))
    if is_from_kernel and not isinstance(error, torch.OutOfMemoryError):
        raise torch.OutOfMemoryError(*error.args) from None


def reports_memory(function: Callable[..., Result]) -> Callable[..., Result]:
    """For a function that calls kernels outside an operator: applies `require_memory`."""

    @functools.wraps(function)
    def call(*args: Any) -> Result:
        try:
            return function(*args)
        except RuntimeError as error:
            require_memory(error)
            raise

    return call


if forced := os.environ.get("TORCHCSR_ISA"):
    try:
        set_instruction_set(forced)
    except ValueError as error:
        raise ValueError(f"TORCHCSR_ISA: {error}") from None
