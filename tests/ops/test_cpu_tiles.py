"""The CPU's tiles for spmm and sddmm, and the plan's choice between them and the gather."""

from functools import partial
from math import inf, nan

import pytest
import torch

from tests.support import ops, reference
from tests.support.accuracy import assert_equal, assert_matches
from tests.support.backends import on_backends, tiling
from tests.support.cases import each, each_float, each_layout
from tests.support.linear import linear_reference
from tests.support.operands import randn
from torchcsr import Pattern, masks
from torchcsr._core import native
from torchcsr._core.plan import Tiling, plan_of

pytestmark = on_backends(*native.instruction_sets())

PANELS = 2  # Their place in a schedule's counts.


@pytest.fixture
def tiled(backend):
    with tiling(Tiling.EVERYWHERE):
        yield


def sampled(rows, columns, density):
    return torch.rand(rows, columns, generator=torch.Generator().manual_seed(0)) < density


def ragged(rows, columns):
    """Rows from empty to 70% full, with a gap of more than a block between their columns."""
    mask = sampled(rows, columns, torch.linspace(0, 0.7, rows)[:, None])
    mask[[0, 7, rows - 1]] = False
    mask[:, 20:420] = False
    return Pattern.from_dense(mask)


def panels(pattern, width):
    return plan_of(*pattern._structure).tiled_arguments(torch.empty(0, width))[-1][PANELS]


def check_products(pattern, width, dtype=torch.float32, batch=(), layout=None):
    """The gradients take each product through the transposed pattern too."""
    values = randn(*batch, pattern.nnz, dtype=dtype)
    a, b = (randn(*batch, size, width, dtype=dtype) for size in pattern.shape)
    for ours, truth, inputs in [
        (ops.spmm, reference.spmm, (values, b)),
        (ops.sddmm, reference.sddmm, (a, b)),
        (ops.linear, linear_reference, (values, b.mT.contiguous())),
    ]:
        assert_matches(partial(ours, pattern), partial(truth, pattern), *inputs, layout=layout)


@each("width", [0, 1, 7, 16, 33, 52, 70])
def test_widths(tiled, width):
    check_products(ragged(39, 601), width)


@each_float
def test_dtypes(tiled, dtype):
    check_products(ragged(70, 530), 37, dtype)


@each_layout
def test_batches_and_layouts(tiled, layout):
    check_products(ragged(21, 450), 20, batch=(2,), layout=layout)


def test_rows_that_share_columns_over_several_panels(tiled):
    pattern = masks.sliding_window(600, 150)
    assert panels(pattern, 18) > 1
    check_products(pattern, 18)


def test_more_rows_than_a_panel_holds_and_panels_without_entries(tiled):
    mask = sampled(4200, 12, 0.3)
    mask[500:3700] = False
    check_products(Pattern.from_dense(mask), 5)


def test_a_row_that_spans_would_cut_into_pieces(tiled):
    check_products(Pattern.from_dense(sampled(3, 5000, 0.9)), 9)


def test_mean(tiled):
    pattern = ragged(39, 601)
    assert_matches(
        partial(ops.spmm, pattern, reduce="mean"),
        partial(reference.spmm, pattern, reduce="mean"),
        randn(pattern.nnz),
        randn(601, 20),
    )


def test_a_batch_that_shares_its_values(tiled):
    pattern = ragged(39, 601)
    inputs = randn(2, 1, pattern.nnz), randn(3, 601, 20)
    assert_matches(partial(ops.spmm, pattern), partial(reference.spmm, pattern), *inputs)


@each("threads", [3, 7])
def test_threads_change_no_bit(tiled, set_threads, threads):
    pattern = Pattern.from_dense(sampled(200, 250, 0.5))
    values, a, b = randn(pattern.nnz), randn(200, 70), randn(250, 70)
    set_threads(1)
    product, dots = ops.spmm(pattern, values, b), ops.sddmm(pattern, a, b)
    set_threads(threads)
    assert_equal(ops.spmm(pattern, values, b), product)
    assert_equal(ops.sddmm(pattern, a, b), dots)


@each("poison", [nan, inf])
def test_an_operand_row_reaches_only_the_entries_that_use_it(tiled, poison):
    pattern = ragged(70, 600)
    values, a, x = randn(pattern.nnz), randn(70, 40), randn(600, 40)
    poisoned = x.clone()
    poisoned[[25, 500]] = poison  # No entry has the first.

    spared = ~pattern.to_dense()[:, 500]
    out = ops.spmm(pattern, values, poisoned)
    assert_equal(out[spared], ops.spmm(pattern, values, x)[spared])
    assert not out[~spared].isfinite().any()

    spared = pattern.column_indices != 500
    out = ops.sddmm(pattern, a, poisoned)
    assert_equal(out[spared], ops.sddmm(pattern, a, x)[spared])
    assert not out[~spared].isfinite().any()


@each("poison", [nan, inf])
def test_a_value_does_not_reach_the_padding_of_the_row_before(tiled, poison):
    pattern = ragged(70, 600)
    values, x = randn(pattern.nnz), randn(600, 20)
    poisoned = values.clone()
    poisoned[pattern.row_offsets[20:60:2].long()] = poison
    out, clean = ops.spmm(pattern, poisoned, x), ops.spmm(pattern, values, x)
    assert_equal(out[19:61:2], clean[19:61:2])
    assert not out[20:60:2].isfinite().any()


def test_unsorted_rows_are_not_taken_for_runs(tiled):
    pattern = ragged(39, 601)
    backwards = Pattern(pattern.row_offsets, 600 - pattern.column_indices, pattern.shape)
    assert panels(backwards, 20) == 0
    check_products(backwards, 20)


def test_each_part_of_a_pattern_goes_to_the_kernel_that_suits_it(backend):
    mask = sampled(2400, 4500, 0.0005)
    mask[:300, :256] = sampled(300, 256, 0.8)
    mask[2000] = True
    pattern = Pattern.from_dense(mask)
    with tiling(Tiling.EVERYWHERE):
        every_panel = panels(pattern, 8)
    with tiling(Tiling.WHERE_FASTER):
        assert 0 < panels(pattern, 8) < every_panel
        check_products(pattern, 8)


def test_tiles_are_built_only_where_a_few_calls_repay_them(backend):
    weights = Pattern.from_dense(sampled(512, 512, 0.2))
    assert panels(weights, 256) > 0
    assert panels(weights, 1) == 0
    assert panels(Pattern.from_dense(sampled(1, 4000, 0.9)), 256) == 0
    assert panels(Pattern.from_dense(sampled(2000, 2000, 0.002)), 256) == 0
