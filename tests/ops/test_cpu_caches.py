"""The size of the cache chooses how the CPU kernels fetch and store, and never changes a result."""

import sys
from pathlib import Path

import pytest
import torch

from tests.ops.test_spmm import check, operands
from tests.support.accuracy import value_and_gradients
from tests.support.backends import cache_of, on_backends
from tests.support.calls import CALLS, make_call
from tests.support.cases import each, each_float
from tests.support.patterns import random_pattern, uneven_pattern
from torchcsr._core import native

on_each_cpu = on_backends(*native.instruction_sets())
LISTED_SIZE = Path("/sys/devices/system/cpu/cpu0/cache/index3/size")


@pytest.fixture
def pattern(backend):
    """Empty rows, rows shorter and longer than a prefetch reaches, and one in pieces."""
    return random_pattern([3, 0, 70, 1, 4200, 0, 12, 33], 300, backend)


@on_each_cpu
@each_float
@each("reduce", ["sum", "amin"])
def test_operands_that_outgrow_the_cache(pattern, dtype, reduce):
    """Rows of whole cache lines are streamed. The other widths must not be."""
    with cache_of(0):
        for width in (8, 16, 24, 32, 64, 100, 288):
            check(pattern, *operands(pattern, width, dtype), reduce)


@on_each_cpu
@each_float
def test_a_streamed_mean(backend, dtype):
    pattern = uneven_pattern(backend)
    with cache_of(0):
        check(pattern, *operands(pattern, 64, dtype), "mean")


@on_each_cpu
@each_float
@each("width", [7, 16, 32])
def test_a_batch_that_outgrows_the_cache(pattern, dtype, width):
    with cache_of(0):
        check(pattern, *operands(pattern, width, dtype, batches=((), (5,))))


@on_each_cpu
@each("call", CALLS)
def test_any_cache_gives_the_same_bits(pattern, call):
    function, inputs = make_call(call, pattern, width=64)
    gradient = torch.randn_like(function(*inputs))
    results = []
    for size in (0, 2**40):
        with cache_of(size):
            results.append(value_and_gradients(function, inputs, gradient))
    assert all(map(torch.equal, *results))


def test_the_size_is_the_one_that_the_system_lists():
    is_listed = sys.platform == "linux" and LISTED_SIZE.exists()
    kibibytes = int(LISTED_SIZE.read_text().removesuffix("K\n")) if is_listed else 16 * 1024
    assert native.cache_bytes() == 1024 * kibibytes
