from functools import partial
from math import inf, nan

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import ops, reference
from tests.support.accuracy import (
    assert_close,
    assert_equal,
    assert_matches,
    exact,
    value_and_gradients,
)
from tests.support.cases import (
    each,
    each_batch,
    each_direction,
    each_float,
    each_layout,
    each_structure,
)
from tests.support.operands import WIDTHS, randn
from tests.support.patterns import (
    from_rows,
    named_pattern,
    random_pattern,
    row_lists,
    small_pattern,
    uneven_pattern,
)

each_reduce = each("reduce", ["sum", "mean", "amax", "amin"])


def operands(pattern, width, dtype=torch.float32, transposed=False, batches=((), ())):
    like = {"dtype": dtype, "device": pattern.device}
    inner = pattern.shape[0 if transposed else 1]
    return randn(*batches[0], pattern.nnz, **like), randn(*batches[1], inner, width, **like)


def check(pattern, values, x, reduce="sum", transposed=False, layout=None):
    def bind(spmm, reduce):
        return partial(spmm, pattern, reduce=reduce, transposed=transposed)

    bound = bind(reference.spmm, "mean" if reduce == "mean" else "sum")
    function, expected = bind(ops.spmm, reduce), bind(reference.spmm, reduce)
    assert_matches(function, expected, values, x, bound=bound, layout=layout)


@each_float
@each("reduce", ["sum", "amax"])
def test_widths(backend, dtype, reduce):
    pattern = random_pattern([3, 0, 17, 1, 40, 6], 9, backend)
    for width in WIDTHS:
        check(pattern, *operands(pattern, width, dtype), reduce)


@each_float
@each_reduce
@each_direction
def test_dtypes(backend, dtype, reduce, transposed):
    pattern = uneven_pattern(backend)
    for width in (1, 19):
        check(pattern, *operands(pattern, width, dtype, transposed), reduce, transposed)


@each_structure
@each_direction
@each("reduce", ["sum", "mean", "amin"])
def test_structures(backend, structure, reduce, transposed):
    pattern = named_pattern(structure, backend)
    for width, dtype in ((1, torch.float64), (5, torch.float32)):
        values, x = operands(pattern, width, dtype, transposed, ((2,), (2,)))
        check(pattern, values, x, reduce, transposed)


@pytest.mark.large
@each_float
@each("structure", ["very long rows", "very long columns"])
def test_wide_operands_with_rows_in_pieces(backend, dtype, structure):
    pattern = named_pattern(structure, backend)
    check(pattern, *operands(pattern, 150, dtype))


@pytest.mark.large
@each_direction
@each("dtype", [torch.float32, torch.bfloat16])
@each("structure", ["very long rows", "very long columns"])
def test_both_gradients_from_one_gather(backend, dtype, structure, transposed):
    pattern = named_pattern(structure, backend)
    for width, batches in ((64, ((2,), ())), (96, ((), (2,)))):
        inputs = operands(pattern, width, dtype, transposed, batches)
        check(pattern, *inputs, transposed=transposed)


@pytest.mark.large
@each("reduce", ["sum", "mean"])
@each("structure", ["very long rows", None])
def test_narrow_items_that_share_their_values(backend, structure, reduce):
    pattern = named_pattern(structure, backend) if structure else uneven_pattern(backend)
    for width, batch in ((2, (4,)), (7, (3, 3)), (13, (5,))):
        values, x = operands(pattern, width, batches=((), batch))
        check(pattern, values, x)
        alone = [ops.spmm(pattern, values, item, reduce) for item in x.flatten(0, -3)]
        assert_equal(ops.spmm(pattern, values, x, reduce).flatten(0, -3), torch.stack(alone))


@pytest.mark.large
@each("dtype", [torch.float32, torch.bfloat16])
def test_widths_that_one_pass_just_holds(backend, dtype):
    pattern = uneven_pattern(backend)
    for width in (44, 49, 52, 53, 72, 77, 88, 96, 97, 104, 105, 144, 150, 176, 192, 193, 208, 209):
        check(pattern, *operands(pattern, width, dtype))


@each("reduce", ["sum", "mean"])
def test_equal_rows_give_equal_products_with_a_vector(backend, reduce):
    pattern = from_rows([list(range(29))] * 7, 29, backend)
    values, x = randn(50, 29, device=backend).repeat(1, 7), randn(29, 1, device=backend)
    out = ops.spmm(pattern, values, x, reduce)
    assert_equal(out, out[:, :1].expand_as(out))


@each_batch
@each("reduce", ["sum", "amax"])
@each_direction
def test_batches_broadcast(backend, batches, reduce, transposed):
    pattern = small_pattern(backend)
    check(pattern, *operands(pattern, 3, torch.float32, transposed, batches), reduce, transposed)


@each_layout
@each("reduce", ["sum", "amax"])
@each_direction
def test_layouts(backend, layout, reduce, transposed):
    pattern = small_pattern(backend)
    for width, dtype in ((1, torch.float32), (17, torch.float64), (32, torch.bfloat16)):
        values, x = operands(pattern, width, dtype, transposed, ((2, 3), (2, 3)))
        check(pattern, values, x, reduce, transposed, layout)


@each_reduce
@each("batch", [(), (3,)])
def test_vector_operand(backend, reduce, batch):
    pattern = uneven_pattern(backend)
    values, x = operands(pattern, 1, batches=(batch, ()))
    check(pattern, values, x[:, 0], reduce)


@given(row_lists(), st.integers(0, 20), st.sampled_from(["sum", "amax", "amin"]), st.booleans())
def test_whole_numbers_are_exact(backend, rows, width, reduce, transposed):
    """So few distinct values make many ties and stored zeros."""
    pattern = from_rows(*rows, backend)
    inputs = [tensor.round() for tensor in operands(pattern, width, transposed=transposed)]
    gradient = randn(pattern.shape[transposed], width, device=backend).mul(4).round()
    options = {"reduce": reduce, "transposed": transposed}
    actual = value_and_gradients(partial(ops.spmm, pattern, **options), inputs, gradient)
    expected = value_and_gradients(
        partial(reference.spmm, pattern, **options), map(exact, inputs), exact(gradient)
    )
    for pair in zip(actual, expected, strict=True):
        assert_equal(*pair)


@pytest.mark.parametrize(
    ("columns", "result", "gradient"),
    [([2, 0], 203, [100, 1]), ([1, 1], 50, [10, 10])],
    ids=["unsorted", "repeated"],
)
def test_each_entry_has_its_own_gradient(backend, columns, result, gradient):
    values = torch.tensor([2.0, 3.0], device=backend, requires_grad=True)
    x = torch.tensor([1.0, 10.0, 100.0], device=backend)
    out = ops.spmm(from_rows([columns], 3, backend), values, x)
    out.backward()
    assert_equal(out, [result])
    assert_equal(values.grad, gradient)


@each_float
@each("width", [1, 20])
def test_sums_of_ones_count_entries(backend, dtype, width):
    """16-bit running sums would stop at 256 or 2,048."""
    lengths = [*range(1, 8), 4096]
    pattern = random_pattern(lengths, 1, backend)
    ones = partial(torch.ones, dtype=dtype, device=backend)
    out, _, grad_x = value_and_gradients(
        partial(ops.spmm, pattern), [ones(pattern.nnz), ones(1, width)], ones(8, width)
    )
    assert_equal(out, [[length] * width for length in lengths])
    assert_equal(grad_x, [[pattern.nnz] * width])


@each("width", [1, 20])
def test_float16_mean_of_a_sum_that_float16_cannot_hold(backend, width):
    pattern = random_pattern([4, 5000], 1, backend)
    full = partial(torch.full, dtype=torch.float16, device=backend)
    out = ops.spmm(pattern, full((pattern.nnz,), 128), full((1, width), 256), "mean")
    assert_equal(out, [[32768] * width] * 2)


@each_reduce
@each_direction
@each("width", [1, 3, 33])
def test_nan_and_inf_reach_only_what_depends_on_them(backend, reduce, transposed, width):
    rows = [[1, 2], [], [3], [4, 1, 4], [2] * 19, [5, 3], []]
    pattern = from_rows(rows, 7, backend)
    values, x = operands(pattern, width, transposed=transposed)
    values[3], values[25] = inf, 0.0
    x[0, 0], x[3, -1], x[5, 0], x[6] = nan, nan, -inf, nan
    gradient = randn(7, width, device=backend)
    gradient[6] = nan
    options = {"reduce": reduce, "transposed": transposed}

    actual = value_and_gradients(partial(ops.spmm, pattern, **options), [values, x], gradient)
    expected = value_and_gradients(
        partial(reference.spmm_by_entry, pattern, **options),
        [exact(values), exact(x)],
        exact(gradient),
    )
    for got, wanted in zip(actual, expected, strict=True):
        assert_close(got, wanted, torch.tensor(10.0))


@pytest.mark.parametrize(("reduce", "sign"), [("amax", 1), ("amin", -1)])
@each("length", [6, 70, 700, 2100, pytest.param(9000, marks=pytest.mark.large)])
@each("width", [1, 20])
def test_the_first_of_equal_entries_wins(backend, reduce, sign, length, width):
    first, second, last = length // 3, length // 2, length - 1
    values = torch.full((5, length), -3.0)
    values[1] = -inf
    values[2, [first, second, last]] = -1.0
    values[3, [second, last]] = nan
    values[3, first] = inf
    values[4, last] = -2.0
    winners = torch.tensor([0, 0, first, second, last])
    values = (sign * values).flatten().to(backend).requires_grad_()
    pattern = random_pattern([length] * 5, 4, backend)

    out = ops.spmm(pattern, values, torch.ones(4, width, device=backend), reduce)
    out.backward(torch.ones_like(out))
    assert_equal(out, [[sign * value] * width for value in (-3, -inf, -1, nan, -2)])
    assert_equal(values.grad.view(5, length), width * (torch.arange(length) == winners[:, None]))
