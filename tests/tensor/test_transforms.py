"""Sparse tensors at the boundaries of torch.compile, torch.export and torch.func."""

import subprocess
import sys

import pytest
import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch import func, nn
from torch._dynamo.backends.common import aot_autograd
from torch.autograd import forward_ad
from torch.testing import assert_close

import torchcsr as tc
from tests.support import reference
from tests.support.patterns import random_pattern, small_pattern
from torchcsr import SparseCSRTensor

PATTERN = small_pattern()


@pytest.fixture(autouse=True)
def _forget_graphs():
    torch.compiler.reset()


def sparse(pattern=PATTERN):
    return SparseCSRTensor.from_pattern(pattern, torch.randn(pattern.nnz))


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def test_eager_use_does_not_import_dynamo():
    script = """
import sys, torch, torchcsr
a = torch.nn.Parameter(torchcsr.SparseCSRTensor.from_dense(torch.eye(3)))
((a + a[[1, 0, 2]]).softmax(-1) @ torch.ones(3)).sum().backward()
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_new_nnz_does_not_recompile():
    def attend(a, q):
        return (tc.sddmm(a.pattern, q, q) * a).softmax(-1).mT @ q

    function, q = compiled(attend), torch.randn(6, 4)
    for length in range(2, 8):
        a = sparse(random_pattern([length] * 6, 6)).requires_grad_()
        # The second nnz makes the size dynamic, as it does for any tensor.
        with torch.compiler.set_stance("fail_on_recompile" if length > 3 else "default"):
            outs = function(a, q), attend(a, q)
        gradient = torch.randn(6, 4)
        assert_close(*((out, torch.autograd.grad(out, a, gradient)[0].values()) for out in outs))


def test_a_graph_for_one_pattern_is_not_used_for_two():
    function, a = compiled(lambda a, b: (a + b).to_dense()), sparse()
    apart = sparse(small_pattern())
    for b in (sparse(), apart, sparse(random_pattern([2, 2, 2, 2, 1], 4))):
        assert_close(function(a, b), a.to_dense() + b.to_dense())


def test_the_constructor_and_a_sparse_result_compile():
    def build(offsets, columns, values):
        return SparseCSRTensor(offsets, columns, values, (5, 4)).relu()

    function, values = compiled(build), torch.randn(9, requires_grad=True)
    a = function(PATTERN.row_offsets.long(), PATTERN.column_indices.long(), values)
    assert a.pattern == PATTERN
    (a.values() * torch.arange(9)).sum().backward()
    assert_close(values.grad, torch.arange(9.0) * (values > 0))
    with pytest.raises((IndexError, ValueError), match="column_indices"):
        function(PATTERN.row_offsets.long(), PATTERN.column_indices.long() + 1, values)


def test_the_pattern_of_a_result_compiles():
    def function(a, x, y):
        return tc.sddmm(a.mT.pattern, x, y) @ y + tc.sddmm((a * 2).pattern, y, x).mT @ y

    arguments = sparse(), torch.randn(4, 3), torch.randn(5, 3)
    assert_close(torch.compile(function, backend="aot_eager")(*arguments), function(*arguments))


def test_a_sparse_tensor_crosses_a_graph_break():
    def function(a, x):
        b = (a * 2).softmax(-1)
        repr(b.detach().clone().to_scipy())
        return b @ x

    a, x = sparse().requires_grad_(), torch.randn(4)
    outs = torch.compile(function, backend="aot_eager")(a, x), function(a, x)
    assert_close(*((out, torch.autograd.grad(out[0], a)[0].values()) for out in outs))


def test_in_place_ops_compile():
    function, a, b = compiled(lambda a, b: a.add_(b).mul_(2)), sparse(), sparse(small_pattern())
    expected = 2 * (a + b)
    function(a, b)
    assert torch.equal(a, expected)
    with pytest.raises(RuntimeError, match="same pattern"):
        function(a, sparse(random_pattern([2, 2, 2, 2, 1], 4)))


def test_a_compiled_optimizer_step():
    a = nn.Parameter(sparse())
    values = nn.Parameter(a.values().detach().clone())
    for parameter in (a, values):
        optimizer = torch.optim.Adam([parameter], 0.1)
        step = torch.compile(optimizer.step, backend="aot_eager", disable=parameter is values)
        for _ in range(3):
            optimizer.zero_grad()
            parameter.square().sum().backward()
            step()
    assert_close(a.values(), values)


def test_an_unsupported_op_is_named_under_compile():
    with pytest.raises(RuntimeError, match=r"exp.*to_dense"):
        compiled(torch.exp)(sparse())


class Scores(nn.Module):
    def __init__(self):
        super().__init__()
        self.mask, self.values = nn.Buffer(sparse()), nn.Parameter(torch.randn(9))

    def forward(self, x=None):
        scores = self.mask.with_values(self.values).softmax(-1)
        return scores if x is None else scores @ x


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_decomposes(strict):
    model, x = Scores(), torch.randn(4, 3)
    program = torch.export.export(model, (x,), strict=strict).run_decompositions()
    assert_close(program.module()(2 * x), model(2 * x))


def test_a_compiled_result_takes_a_gradient_on_another_pattern():
    a, gradient = sparse().requires_grad_(), sparse(random_pattern([2, 2, 2, 2, 1], 4))
    compiled(lambda a: a * 2)(a).backward(gradient)
    assert_close(a.grad.values(), 2 * gradient.to_dense()[reference.places(PATTERN)])


def test_export_refuses_a_sparse_result():
    with pytest.raises(NotImplementedError, match=r"torch\.export.*values\(\)"):
        torch.export.export(Scores(), ())


def test_a_captured_parameter_gets_its_gradient_through_torch_func():
    a, x = nn.Parameter(sparse().double()), torch.randn(3, 4).double()
    values = a.values().detach().requires_grad_()
    for matrix in (a, reference.dense(PATTERN, values)):
        slopes = func.vmap(func.grad(lambda x, matrix=matrix: (2 * matrix @ x).sin().sum()))(x)
        slopes.square().sum().backward()
    assert_close(a.grad.values(), values.grad)


def test_sparse_results_have_derivatives_under_torch_func():
    def square(values):
        return SparseCSRTensor.from_pattern(PATTERN, values).square()

    values, direction = torch.randn(9), sparse()
    expected = 2 * values * direction.values()
    assert_close(func.jvp(square, (values,), (direction.values(),))[1].values(), expected)
    assert_close(func.vjp(square, values)[1](direction)[0], expected)


def test_forward_over_reverse_through_a_tensor_that_is_used_twice():
    values, x, tangent = torch.randn(9, requires_grad=True), *torch.randn(2, 4, 3)
    results = []
    for build in (SparseCSRTensor.from_pattern, reference.dense):
        a = build(PATTERN, values)
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, tangent)
            loss = ((a @ dual).sin() + (2 * a @ dual).cos()).sum()
            first = forward_ad.unpack_dual(*torch.autograd.grad(loss, values, create_graph=True))
        results.append((*first, torch.autograd.grad(first.primal.square().sum(), values)))
    assert_close(*results)


def test_a_sparse_dual():
    a, tangent, x = sparse(), sparse(), torch.randn(4)
    assert_close(func.jvp(lambda a: a @ x, (a,), (tangent,)), (a @ x, tangent @ x))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(a, tangent)
        assert_close(forward_ad.unpack_dual(dual.clone() @ x), (a @ x, tangent @ x))
        with pytest.raises(NotImplementedError, match="forward AD"):
            dual.mul_(2)


@pytest.mark.parametrize(
    "call",
    [
        lambda a: func.grad(lambda a: (a @ torch.ones(4, 2)).sum())(a),
        lambda a: func.grad(lambda a: a.values().sum())(a),
        lambda a: func.vmap(lambda a: a @ torch.ones(4))(a[None]),
        lambda a: func.vmap(a.with_values)(torch.ones(2, 9)),
    ],
)
def test_torch_func_refuses_what_it_cannot_follow(call):
    with pytest.raises(NotImplementedError, match=r"torch\.func.*with_values"):
        call(sparse())


def test_compiled_grads_share_no_memory():
    def without_clones(graph, _):  # As inductor leaves a graph, at a fraction of the cost.
        for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.clone.default):
            node.replace_all_uses_with(node.args[0])
        graph.recompile()
        return make_boxed_func(graph)

    partition = min_cut_rematerialization_partition  # It merges calls that are the same.
    backend = aot_autograd(fw_compiler=without_clones, partition_fn=partition)
    a, b = (SparseCSRTensor.from_dense(torch.eye(3)).requires_grad_() for _ in range(2))
    weights = torch.randn(3)
    loss = torch.compile(
        lambda a, b: (a.values() + b.values()) @ weights, backend=backend, fullgraph=True
    )
    for _ in range(2):
        loss(a, b).backward()
    assert_close([a.grad.values(), b.grad.values()], [2 * weights] * 2)


@pytest.mark.parametrize("strict", [False, True])
def test_export_does_not_assume_that_inputs_share_a_pattern(strict):
    class Products(nn.Module):
        def forward(self, a, b, x):
            return (a * 2 + a.relu()) @ x - b.tanh() @ x

    class Sum(nn.Module):
        def forward(self, a, b, x):
            return (a + b) @ x

    a, b = (SparseCSRTensor.from_dense(torch.randn(3).diag().roll(shift, 0)) for shift in (0, 1))
    x = torch.randn(3, 2)
    products, total = (
        torch.export.export(module, (a, a * 2, x), strict=strict).module()
        for module in (Products(), Sum())
    )
    assert_close(products(a, b, x), Products()(a.to_dense(), b.to_dense(), x))
    assert_close(total(b, b * 3, x), 4 * b.to_dense() @ x)
    with pytest.raises(RuntimeError, match="shared a pattern"):
        total(a, b, x)
