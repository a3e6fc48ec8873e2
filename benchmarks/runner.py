"""Runs cases by name, so that nothing that goes wrong in one reaches the next."""

import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from benchmarks import machine, memory, ops, steps, threads, timing
from benchmarks.case import Cases, Setting
from benchmarks.failures import CaseError, PeerError, describe
from benchmarks.isolation import Worker
from benchmarks.measure import NOT_CAPTURED, Result, measure

Value = TypeVar("Value")

# What may come before the op in a case's name.
_GROUPS = ("denser", "generated", "sweep", "density", "tiles")


def cases_on(device: torch.device) -> Cases:
    if device.type == "cuda":
        return ops.CASES | ops.GPU_CASES
    return ops.CASES | ops.CPU_CASES | threads.CASES | steps.CASES


def _on_device(device: torch.device, function: Callable[..., Value], *arguments: Any) -> Value:
    warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
    timing.select(device)
    return function(*arguments)


def _time(name: str, setting: Setting, seconds: float, left_out: dict[str, str]) -> Result:
    case = cases_on(setting.device)[name](setting)
    return measure(name, case, setting.device, seconds, left_out)


class Runner:
    """Its methods raise CaseError when there is no result."""

    def __init__(self, setting: Setting, seconds: float) -> None:
        self._setting, self._seconds = setting, seconds
        self._worker = Worker() if setting.device.type == "cuda" else None
        # By op, as each broken capture costs a new process.
        self._never_captured: dict[str, dict[str, str]] = defaultdict(dict)

    def describe_machine(self) -> dict[str, Any]:
        return self._call(machine.describe, self._setting.device)

    def time(self, name: str) -> Result:
        op = next(part for part in name.split("/") if part not in _GROUPS)
        left_out = dict(self._never_captured[op])
        while True:
            try:
                return self._call(_time, name, self._setting, self._seconds, left_out)
            except PeerError as error:
                left_out[error.peer] = error.note
                if error.note.startswith(NOT_CAPTURED):
                    self._never_captured[op][error.peer] = error.note

    def peaks(self, name: str) -> list[memory.Peak]:
        return self._call(memory.measure, name, self._setting)

    def close(self) -> None:
        if self._worker:
            self._worker.close()

    def _call(self, function: Callable[..., Value], *arguments: Any) -> Value:
        if self._worker:
            return self._worker.call(_on_device, self._setting.device, function, *arguments)
        try:
            return _on_device(self._setting.device, function, *arguments)
        except PeerError:
            raise
        except Exception as error:
            raise CaseError(describe(error)) from error
