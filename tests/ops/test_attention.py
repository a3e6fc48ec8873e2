"""Attention's values and first derivatives, on every back end."""

import pytest
import torch
from hypothesis import given, strategies
from torch.nn.functional import scaled_dot_product_attention

import torchcsr as tc
from tests.support import reference
from tests.support.accuracy import assert_equal, exact, value_and_gradients
from tests.support.attention import assert_attention, attend, operands, random_mask
from tests.support.backends import cache_of, on_backends, tiling
from tests.support.cases import each, each_float, each_layout, each_structure
from tests.support.operands import FLOATS, randn
from tests.support.patterns import (
    from_rows,
    named_pattern,
    random_pattern,
    row_lists,
    small_pattern,
    uneven_pattern,
)
from torchcsr._core import native
from torchcsr._core.plan import Tiling, plan_of


def band(device, rows=45, reach=20):
    """Rows that share most of their columns, which the CPU takes as dense tiles."""
    lists = [[0, *range(max(i - reach, 1), i + reach)] for i in range(rows)]
    lists[3], lists[5], lists[18] = [], lists[5][::-1], lists[18] + lists[18][:2]
    return from_rows(lists, rows + reach, device)


def scattered(device):
    """Uneven rows that share few columns."""
    return random_pattern(uneven_pattern().row_offsets.diff().tolist(), 150, device)


@pytest.fixture(
    params=[(scattered, Tiling.NONE), (band, Tiling.EVERYWHERE)], ids=["gather", "tiles"]
)
def make(request):
    """Forces each path, and makes a pattern that suits it."""
    make_pattern, forced = request.param
    with tiling(forced):
        yield make_pattern


@each_structure
def test_structures(backend, structure):
    pattern = named_pattern(structure, backend)
    assert_attention(pattern, *operands(pattern, 3, heads=(1, 1))[:3])
    inputs = operands(pattern, 2, 3, heads=(2, 1))
    assert_attention(pattern, *inputs, key_mask=random_mask(pattern), dropout_p=0.25)


@each_structure
def test_any_structure_can_be_tiled(backend, structure):
    pattern = named_pattern(structure, backend)
    inputs = operands(pattern, 2, 3, heads=(1, 1))
    with tiling(Tiling.EVERYWHERE):
        assert_attention(pattern, *inputs, key_mask=random_mask(pattern), dropout_p=0.25)


@each_float
def test_dtypes(backend, make, dtype):
    pattern = make(backend)
    assert_attention(pattern, *operands(pattern, 16, heads=(1, 1), dtype=dtype)[:3])
    inputs = operands(pattern, 5, 19, heads=(2, 1), dtype=dtype)
    assert_attention(pattern, *inputs, key_mask=random_mask(pattern), scale=-0.3, dropout_p=0.1)


@each_float
def test_softcap_and_the_log_sums(backend, make, dtype):
    pattern = make(backend)
    inputs = operands(pattern, 5, 7, heads=(2, 1), dtype=dtype)
    assert_attention(pattern, *inputs[:3], return_lse=True)
    options = {"key_mask": random_mask(pattern), "dropout_p": 0.1, "softcap": 0.8}
    assert_attention(pattern, *inputs, return_lse=True, **options)


@each("structure", ["no columns", "no entries", "long rows", "long columns"])
def test_softcap_and_the_log_sums_of_empty_and_cut_rows(backend, structure):
    pattern = named_pattern(structure, backend)
    assert_attention(pattern, *operands(pattern, 3, heads=(2, 1)), softcap=1.5, return_lse=True)


@each("softcap", [1e-30, 1e-3, 50.0, 1e30])
def test_a_softcap_far_from_the_scores(backend, make, softcap):
    pattern = make(backend)
    assert_attention(pattern, *operands(pattern, heads=(1, 1)), softcap=softcap)


@each("widths", [(0, 3), (3, 0), (1, 2), (4, 7), (9, 8), (33, 15), (64, 64), (100, 129), (260, 17)])
def test_widths(backend, make, widths):
    pattern = make(backend)
    assert_attention(pattern, *operands(pattern, *widths, heads=(1, 1)))


@each_layout
def test_layouts(backend, make, layout):
    pattern = make(backend)
    inputs = operands(pattern, 9, heads=(2, 1))
    assert_attention(pattern, *inputs, key_mask=layout(random_mask(pattern)), layout=layout)


@pytest.mark.large
@on_backends(native.instruction_set())
@each("dtype", [torch.float32, torch.bfloat16])
def test_keys_scattered_beyond_the_cache(backend, dtype):
    """The CPU then finds a head's dot products in a sweep of their own, long rows' too."""
    keys, width = 2100, 2048 // dtype.itemsize
    pattern = random_pattern([4200, 0, 9, 1], keys, backend)
    q, k, v, bias = operands(pattern, width, 5, heads=(2, 1), dtype=dtype)
    key_mask = random_mask(pattern)
    with cache_of(2**20):
        assert_attention(pattern, q / 4, k, v, bias, key_mask=key_mask, dropout_p=0.25)
        assert_attention(pattern, q / 4, k, v, bias, softcap=0.5, return_lse=True)


@on_backends(native.instruction_set())
def test_only_rows_that_share_columns_are_tiled(backend):
    def is_tiled(pattern):
        plan = plan_of(pattern.row_offsets, pattern.column_indices, pattern.shape[1])
        tiled = plan.tiled_arguments(torch.empty(64), attention=True)
        return tiled[3].numel() > plan.kernel_arguments()[3].numel()

    assert is_tiled(tc.masks.sliding_window(256, 16))
    assert not is_tiled(tc.Pattern.from_dense(torch.rand(256, 1024) < 0.05))
    assert not is_tiled(tc.Pattern.from_dense(torch.ones(1, 1024)))  # A decoding step.


def test_heads_cut_from_one_projection(backend):
    pattern = random_pattern([3, 0, 7, 2, 5], 5, backend)
    q, k, v = randn(2, 5, 8, 4, device=backend).transpose(1, 2).split([4, 2, 2], 1)
    assert_attention(pattern, q, k, v)


@each("heads", [(1, 1), (3, 3), (3, 1), (6, 2), (0, 0), (0, 2)])
def test_head_counts(backend, heads):
    pattern = small_pattern(backend)
    inputs = operands(pattern, heads=heads, batch=(2,))
    assert_attention(pattern, *inputs, key_mask=random_mask(pattern, (2,)), dropout_p=0.3)


@each(
    "batches",
    [((3,), (), ()), ((), (3,), (1,)), ((1,), (), (3,)), ((2, 1), (3,), ()), ((0,), (), (1,))],
)
def test_batches_broadcast(backend, batches):
    pattern = small_pattern(backend)
    q, k, v = (operands(pattern, heads=(4, 2), batch=b)[i] for i, b in enumerate(batches))
    assert_attention(pattern, q, k, v, key_mask=random_mask(pattern, batches[1]), dropout_p=0.3)


@each("shape", [(), (9,), (4, 9), (4, 1), (3, 1, 9), (3, 4, 9)])
def test_bias_broadcasts(backend, shape):
    pattern = small_pattern(backend)
    q, k, v, _ = operands(pattern, heads=(4, 2), batch=(3,))
    assert_attention(pattern, q, k, v, randn(*shape, device=backend))


def test_without_a_head_axis(backend):
    pattern = small_pattern(backend)
    inputs, function = operands(pattern, heads=(1, 1)), attend(pattern)
    assert_equal(function(*(tensor[0] for tensor in inputs)), function(*inputs)[0])
    assert_equal(function(inputs[0][0], *inputs[1:]), function(*inputs))


@given(
    row_lists(),
    strategies.tuples(strategies.integers(1, 20), strategies.integers(1, 20)),
    strategies.sampled_from([(1, 1), (2, 2), (4, 2)]),
    strategies.sampled_from(FLOATS),
    strategies.booleans(),
    strategies.booleans(),
    strategies.sampled_from([0.0, 0.5]),
)
def test_any_small_problem(backend, rows, widths, heads, dtype, biased, masked, dropout_p):
    pattern = from_rows(*rows, backend)
    inputs = operands(pattern, *widths, heads=heads, batch=(2,), dtype=dtype)[: 3 + biased]
    key_mask = random_mask(pattern, (2,)) if masked else None
    assert_attention(pattern, *inputs, key_mask=key_mask, dropout_p=dropout_p)


@given(strategies.integers(1, 36), strategies.integers(1, 36), strategies.floats(0, 1))
def test_equals_dense_attention(backend, m, n, density):
    mask = torch.rand(m, n) < density
    pattern = tc.Pattern.from_dense(mask).to(backend)
    inputs = operands(pattern, 6, 4, heads=(2, 1), dtype=torch.float64)
    gradient = randn(2, m, 4, dtype=torch.float64, device=backend)

    def dense(q, k, v, bias):
        bias = reference.dense(pattern, bias).where(mask, -torch.inf)
        return scaled_dot_product_attention(q, k, v, bias, enable_gqa=True)

    torch.testing.assert_close(
        value_and_gradients(attend(pattern), inputs, gradient),
        value_and_gradients(dense, [exact(tensor) for tensor in inputs], exact(gradient)),
        rtol=1e-12,
        atol=1e-12,
        check_device=False,
    )


@pytest.mark.large
@each("dtype", [torch.float32, torch.bfloat16])
def test_a_window_on_several_threads(backend, set_threads, dtype):
    pattern = band(backend, rows=400, reach=40)
    inputs = operands(pattern, 4, heads=(6, 3), batch=(2,), dtype=dtype)
    set_threads(3)
    assert_attention(pattern, *inputs, key_mask=random_mask(pattern, (2,)), dropout_p=0.1)


@pytest.mark.large
@each("structure", ["many rows", "very long rows", "band"])
def test_bits_do_not_depend_on_threads(backend, set_threads, structure):
    pattern = band(backend, 400) if structure == "band" else named_pattern(structure, backend)
    inputs, gradient = operands(pattern), randn(2, pattern.shape[0], 8, device=backend)
    results = []
    for threads in (1, 3):
        set_threads(threads)
        results.append(value_and_gradients(attend(pattern), inputs, gradient))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.large
def test_more_entries_than_the_backward_pass_holds_at_once(backend):
    pattern = tc.Pattern.from_dense(torch.ones(360, 360)).to(backend)
    shapes = [(9, 2, 360, 1), (9, 1, 360, 1), (9, 1, 360, 1), (9, 2, 1)]
    inputs, gradient = (
        [randn(*s, device=backend) for s in shapes],
        randn(*shapes[0], device=backend),
    )
    key_mask = random_mask(pattern, (9,))
    together = value_and_gradients(attend(pattern, key_mask=key_mask), inputs, gradient)
    for item in (0, 8):
        function = attend(pattern, key_mask=key_mask[item])
        alone = value_and_gradients(function, [x[item] for x in inputs], gradient[item])
        torch.testing.assert_close([x[item] for x in together], alone)


def test_rows_with_nothing_to_attend_to_give_zero(backend, make):
    pattern = make(backend)
    q, k, v, bias = operands(pattern, batch=(2,))
    bias[..., (reference.places(pattern)[0] % 3 == 1).to(backend)] = -torch.inf
    key_mask = random_mask(pattern, (2,))
    key_mask[1] = False
    out = tc.attention(q, k, v, pattern, bias=bias, key_mask=key_mask)
    assert not out[1].any()
    assert not out[:, :, 1::3].any()
    assert_attention(pattern, q, k, v, bias, key_mask=key_mask)


@pytest.mark.parametrize("length", [600, pytest.param(9000, marks=pytest.mark.large)])
def test_pieces_of_a_long_row_with_scores_far_apart(backend, length):
    pattern = random_pattern([length] * 3, 11, backend)
    q, k, v, bias = operands(pattern, heads=(1, 1))
    rows = bias.view(3, length)
    rows[0, :-5] = rows[1] = -torch.inf
    rows[2, : length // 2] -= 300
    rows[2, -length // 4 :] += 5
    assert_attention(pattern, q, k, v, bias)


def test_scores_whose_exponentials_overflow(backend, make):
    pattern = make(backend)
    q, k, v, bias = operands(pattern, heads=(1, 1))
    assert_attention(pattern, q, k, v, bias + 1000)
    assert_attention(pattern, q, k, v, bias - 1000)


@each("poison", [torch.nan, torch.inf])
def test_masked_keys_may_hold_anything(backend, make, poison):
    pattern = make(backend)
    q, k, v, bias = operands(pattern, heads=(2, 1))
    key_mask = random_mask(pattern)
    k[:, ~key_mask] = v[:, ~key_mask] = bias[:, ~key_mask[pattern.column_indices]] = poison
    assert_attention(pattern, q, k, v, bias, key_mask=key_mask)


@each("poisoned", [0, 1, 2, 3])
def test_nan_reaches_only_what_depends_on_it(backend, make, poisoned):
    pattern = make(backend)
    inputs = operands(pattern, heads=(1, 1))
    key = int(pattern.column_indices[2])
    inputs[poisoned][[(0, 2, 0), (0, key, 0), (0, key, 0), (0, 2)][poisoned]] = torch.nan
    assert_attention(pattern, *inputs)


def test_inf_beside_a_row_does_not_reach_it(backend, make):
    pattern = make(backend)
    q, k, v, _ = operands(pattern, heads=(1, 1))
    clean = tc.attention(q, k, v, pattern)
    v[0, 30] = torch.inf
    out, sees = tc.attention(q, k, v, pattern), pattern.to_dense()[:, 30].bool()
    assert out[0, sees].isposinf().all()
    torch.testing.assert_close(out[0, ~sees], clean[0, ~sees])


@each("dtype", [torch.bfloat16, torch.float16])
def test_long_sums_are_not_rounded_to_16_bits(backend, dtype):
    pattern = random_pattern([4096], 3, backend)
    q, k, v, _ = (torch.ones_like(x) for x in operands(pattern, heads=(1, 1), dtype=dtype))
    assert_equal(tc.attention(q, k, v, pattern), torch.ones(1, 1, 8))


def test_dropout_follows_the_seed(backend):
    pattern = uneven_pattern(backend)
    inputs, function = operands(pattern, heads=(1, 1)), attend(pattern, dropout_p=0.5)
    torch.manual_seed(1)
    first, second = function(*inputs), function(*inputs)
    torch.manual_seed(1)
    assert_equal(function(*inputs), first)
    assert not first.equal(second)


def test_dropout_drops_its_share_of_each_head_independently(backend):
    pattern = from_rows([range(64)] * 40, 64, backend)
    q, k = torch.zeros(2, 40, 1, device=backend), torch.zeros(1, 64, 1, device=backend)
    weights = tc.attention(q, k, torch.eye(64, device=backend), pattern, dropout_p=0.25)
    kept = weights != 0
    torch.testing.assert_close(weights, kept / (64 * 0.75))
    for both, share in [
        (kept, 0.75),
        (kept[0] & kept[1], 0.75**2),
        (kept[:, ::2] & kept[:, 1::2], 0.75**2),
        (kept[..., ::2] & kept[..., 1::2], 0.75**2),
    ]:
        assert abs(both.double().mean() - share) < 4 * (share * (1 - share) / both.numel()) ** 0.5


def test_dropout_of_everything(backend):
    pattern = small_pattern(backend)
    assert_attention(pattern, *operands(pattern), dropout_p=1.0)
