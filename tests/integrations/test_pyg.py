"""The layers give the outputs and gradients of PyG's, and use its path only where they say so."""

import copy
import io
import math
import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as stock
from torch import nn
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch, Data
from torch_geometric.explain.algorithm.utils import set_masks
from torch_geometric.utils import to_torch_coo_tensor

import citations
import molecules
import pyg_layers
import torchcsr as tc
from benchmarks.memory import is_measurable
from benchmarks.models import pyg as benchmark
from tests.support.backends import on_backends
from tests.support.pyg_twins import (
    ATTENTION,
    BIPARTITE,
    CHANNELS,
    EDGE_DIM,
    EDGES,
    GIN,
    INPUTS,
    LAYERS,
    NODES,
    TARGETS,
    as_sparse,
    assert_matches,
    assert_same,
    build,
    edge_data,
    fused,
    needed_data,
    randn,
    random_edges,
    results,
    twins,
)
from torchcsr.integrations import pyg
from torchcsr.integrations.pyg import gin, layers

VECTOR_MESSAGES = [*GIN, "ResGatedGraphConv"]
ACTIVATIONS = [nn.ReLU(), nn.LeakyReLU(0.3), nn.Tanh(), nn.SiLU(), nn.Identity()]
OPTIONS = [
    *[(name, {}) for name in LAYERS],
    *[(name, {"bias": False}) for name in LAYERS if name not in GIN],
    ("GCNConv", {"improved": True}),
    ("GCNConv", {"add_self_loops": False}),
    ("GCNConv", {"normalize": False}),
    ("GCNConv", {"aggr": "mean"}),
    *[("SAGEConv", {"aggr": aggr}) for aggr in ("add", "max", "min")],
    ("SAGEConv", {"aggr": stock.aggr.SumAggregation()}),
    ("SAGEConv", {"project": True, "normalize": True}),
    ("SAGEConv", {"root_weight": False}),
    *[(name, {"concat": False}) for name in ATTENTION],
    *[(name, {"heads": 1}) for name in ATTENTION],
    *[(name, {"edge_dim": EDGE_DIM}) for name in ATTENTION],
    ("GATConv", {"residual": True, "negative_slope": 0.5}),
    ("GATConv", {"inputs": (INPUTS, INPUTS)}),
    ("GATConv", {"edge_dim": EDGE_DIM, "add_self_loops": False}),
    ("GATConv", {"edge_dim": EDGE_DIM, "fill_value": "max"}),
    ("GATConv", {"edge_dim": EDGE_DIM, "fill_value": torch.tensor([1.0, -2.0, 3.0])}),
    ("TransformerConv", {"beta": True}),
    ("TransformerConv", {"beta": True, "concat": False, "edge_dim": EDGE_DIM}),
    ("TransformerConv", {"root_weight": False}),
    ("GATv2Conv", {"residual": True, "negative_slope": 0.5, "share_weights": True}),
    ("GATv2Conv", {"edge_dim": EDGE_DIM, "add_self_loops": False}),
    ("GATv2Conv", {"edge_dim": EDGE_DIM, "fill_value": 0.5}),
    *[(name, {"eps": 0.3, "train_eps": True}) for name in GIN],
    ("GINEConv", {"edge_dim": EDGE_DIM}),
    # Parallel edges tie, and so do the messages that a ReLU has made 0.
    *[(name, {"aggr": aggr}) for name in VECTOR_MESSAGES for aggr in ("mean", "max", "min")],
    ("ResGatedGraphConv", {"root_weight": False}),
    *[("ResGatedGraphConv", {"act": act}) for act in ACTIVATIONS],
]


@pytest.mark.parametrize(("name", "options"), OPTIONS, ids=str)
def test_options_match_on_every_form_of_graph(name, options):
    ours, theirs = twins(name, **options)
    fused(ours)
    x, edges, data = randn(NODES, INPUTS), random_edges(), edge_data(name, options)
    for form in (edges, edges.int(), edges.T.contiguous().T, EdgeIndex(edges)):
        assert_matches(ours, theirs, x, form, *data, their_edges=edges)
    a, listed = as_sparse(edges)
    for form in (a, a.pattern):
        assert_matches(ours, theirs, x, form, *data, their_edges=listed)
    assert_matches(ours, theirs, x, edges[:, :0], *edge_data(name, options, 0))
    if name == "GCNConv":
        assert_matches(ours, theirs, x, edges)


@pytest.mark.parametrize("name", LAYERS)
def test_float32_matches_on_each_back_end(name, backend):
    options = {"edge_dim": EDGE_DIM} if name == "GATConv" else {}
    ours, theirs = twins(name, **options)
    fused(ours).to(backend, torch.float32)
    edges, inputs = random_edges(), [randn(NODES, INPUTS), *edge_data(name, options)]
    narrow = [x.detach().to(backend, torch.float32).requires_grad_() for x in inputs]
    actual = results(ours, ours(narrow[0], edges.to(backend), *narrow[1:]), narrow)
    expected = results(theirs, theirs(inputs[0], edges, *inputs[1:]), inputs)
    torch.testing.assert_close([x.cpu().double() for x in actual], expected, rtol=1e-4, atol=1e-4)


def assert_matches_on(device, ours, theirs, edges, *data):
    """Our layer is on `device`, and PyG's on the CPU."""
    inputs = [randn(NODES, INPUTS), *data]
    moved = [x.detach().to(device).requires_grad_() for x in inputs]
    actual = results(ours, ours(moved[0], edges.to(device), *moved[1:]), moved)
    expected = results(theirs, theirs(inputs[0], edges, *data), inputs)
    assert_same([x.cpu() for x in actual], expected)


@on_backends("cuda")
@pytest.mark.parametrize(("name", "options"), OPTIONS, ids=str)
def test_options_match_on_a_gpu(backend, name, options):
    ours, theirs = twins(name, **options)
    fused(ours).to(backend)
    assert_matches_on(backend, ours, theirs, random_edges(), *edge_data(name, options))


@on_backends("cuda")
@pytest.mark.parametrize("name", ["GCNConv", "GATConv"])
def test_inductor_compiles_a_layer_on_a_gpu(backend, name):
    ours, theirs = twins(name)
    compiled = torch.compile(fused(ours).to(backend))
    assert_matches_on(backend, compiled, theirs, random_edges())


@pytest.mark.parametrize("options", [{}, {"improved": True}, {"normalize": False}], ids=str)
def test_the_values_of_a_sparse_graph_are_gcn_weights(options):
    ours, theirs = twins("GCNConv", **options)
    x, (a, listed) = randn(NODES, INPUTS), as_sparse(random_edges())
    weights = a.values().detach().requires_grad_()
    out, grad, *rest = results(ours, fused(ours)(x, a), [a, x])
    expected = results(theirs, theirs(x, listed, weights), [weights, x])
    assert_same((out, grad.values(), *rest), expected)


def test_gat_is_the_dense_formula():
    layer, _ = twins("GATConv", heads=1, bias=False, add_self_loops=False)
    x, edges = randn(NODES, INPUTS), random_edges()
    counts = torch.zeros(NODES, NODES).index_put((edges[1], edges[0]), torch.ones(()), True)
    h = x @ layer.lin.weight.T
    scores = h @ layer.att_dst[0].T + layer.att_src[0] @ h.T
    weights = counts * torch.nn.functional.leaky_relu(scores, 0.2).exp()
    expected = weights @ h / weights.sum(1, keepdim=True).clamp(min=1e-100)
    assert_same(results(layer, fused(layer)(x, edges), [x]), results(layer, expected, [x]))


@pytest.mark.parametrize(
    "act", [torch.sigmoid, torch.relu, torch.tanh, F.sigmoid, F.relu, F.tanh, F.leaky_relu, F.silu]
)
def test_a_gate_that_is_a_function(act):
    ours, theirs = twins("ResGatedGraphConv", act=act)
    assert_matches(fused(ours), theirs, randn(NODES, INPUTS), random_edges())


def test_pygs_default_gate_is_fused():
    ours, theirs = (m.ResGatedGraphConv(INPUTS, CHANNELS).double() for m in (pyg, stock))
    ours.load_state_dict(theirs.state_dict())
    assert_matches(fused(ours), theirs, randn(NODES, INPUTS), random_edges())


@pytest.mark.parametrize("aggr", ["max", "min"])
def test_gin_shares_the_gradient_of_a_tie(aggr):
    ours, theirs = twins("GINConv", aggr=aggr)
    x = torch.randint(-1, 2, (NODES, INPUTS)).double().requires_grad_()
    assert_matches(fused(ours), theirs, x, random_edges())


@pytest.mark.parametrize("aggr", ["sum", "mean", "max"])
def test_gine_projects_the_edges_of_a_large_graph_in_blocks(aggr, monkeypatch):
    monkeypatch.setattr(gin, "BLOCK_ELEMENTS", 1)
    ours, theirs = twins("GINEConv", edge_dim=EDGE_DIM, aggr=aggr)
    x, edges, attr = randn(2, NODES, INPUTS), random_edges(), randn(EDGES, EDGE_DIM)

    def second(layer):
        out = layer(x, edges, attr).square().sum()
        return results(layer, torch.autograd.grad(out, x, create_graph=True)[0], [x, attr])

    with mock.patch.object(F, "linear", wraps=F.linear) as linear:
        fused(ours)(x, edges, attr)
    assert max(len(call.args[0]) for call in linear.call_args_list) < EDGES / 2
    assert_same(second(ours), second(theirs))
    a, listed = as_sparse(edges)
    assert_matches(ours, theirs, x, a, attr, their_edges=listed)
    edges[1, 10:] = 5  # One row that is longer than several blocks.
    assert_matches(ours, theirs, x, edges, attr)
    for layer in (ours, theirs):
        layer.lin.register_forward_hook(lambda _, inputs, out: out.flip(0))
    assert_matches(ours, theirs, x, edges, attr)


def test_gine_broadcasts_and_promotes_its_attributes():
    ours, theirs = twins("GINEConv")
    fused(ours)
    x, edges = randn(NODES, INPUTS), random_edges()
    narrow = torch.randn(EDGES, INPUTS, requires_grad=True)
    for attr in (randn(INPUTS), randn(1, INPUTS), randn(2, EDGES, INPUTS), narrow, narrow.long()):
        assert_matches(ours, theirs, x, edges, attr)
    ours.lin = theirs.lin = nn.Linear(EDGE_DIM, 1).double()
    assert_matches(ours, theirs, x, edges, randn(EDGES, EDGE_DIM))


@pytest.mark.parametrize("name", ["GATv2Conv", *VECTOR_MESSAGES])
def test_no_tensor_of_edges_by_channels_is_made(name):
    nodes, count, width = 10, 2000, 16
    arguments = [nn.Identity()] if name in GIN else [width, width]
    x, edges = torch.randn(nodes, width, requires_grad=True), torch.randint(nodes, (2, count))
    data = [torch.randn(count, width)] if name == "GINEConv" else []

    def largest_allocation(library):
        layer = getattr(library, name)(*arguments)
        with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
            layer(x, edges, *data).sum().backward()
        return max(event.self_cpu_memory_usage for event in profile.events())

    per_edge_bytes = count * width * x.element_size()
    assert largest_allocation(pyg) < per_edge_bytes / 2 < largest_allocation(stock)


def test_weights_and_attributes_of_the_other_rank():
    x, edges = randn(NODES, INPUTS), random_edges()
    assert_matches(*twins("GCNConv", normalize=False), x, edges, randn(EDGES, 1))
    for name in ("GATConv", "GATv2Conv"):
        assert_matches(*twins(name, edge_dim=1), x, edges, randn(EDGES))
    assert_matches(*twins("GATConv"), x, edges, randn(EDGES, 2))  # Unused without edge_dim.


def test_a_node_whose_weights_are_zero_has_finite_gradients():
    ours, theirs = twins("GCNConv", add_self_loops=False)
    x, edges = randn(NODES, INPUTS), random_edges()
    weights = (edges[1] != 3).double().requires_grad_()
    out, *grads = results(ours, ours(x, edges, weights), [x, weights])
    assert_same(out, theirs(x, edges, weights))
    assert all(grad.isfinite().all() for grad in grads)


def test_a_tied_maximum_sends_the_gradient_to_the_first_edge():
    ours, _ = twins("SAGEConv", aggr="max", root_weight=False)
    x = torch.ones(3, INPUTS, dtype=torch.float64, requires_grad=True)
    ours(x, torch.tensor([[2, 1], [0, 0]])).sum().backward()
    assert_same(x.grad, torch.tensor([[0], [0], [1]]) * ours.lin_l.weight.sum(0))


@pytest.mark.parametrize("targets", [TARGETS, NODES + 4])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[(name, {"inputs": INPUTS} if name in GIN else {}) for name in BIPARTITE],
        ("GATv2Conv", {"inputs": INPUTS, "share_weights": True, "residual": True}),
        ("GATv2Conv", {"edge_dim": EDGE_DIM, "fill_value": 0.5}),
        ("GATConv", {"inputs": INPUTS, "residual": True}),
        ("GATConv", {"edge_dim": EDGE_DIM, "fill_value": 0.5}),
        ("TransformerConv", {"edge_dim": EDGE_DIM}),
    ],
    ids=str,
)
def test_bipartite_graphs(name, options, targets):
    ours, theirs = twins(name, **{"inputs": (INPUTS, 7), **options})
    fused(ours)
    x = randn(NODES, INPUTS), randn(targets, options.get("inputs", 7))
    edges, data = random_edges(targets), edge_data(name, options)
    a, listed = as_sparse(edges, targets)
    assert_matches(ours, theirs, x, edges, *data)
    assert_matches(ours, theirs, x, a, *data, their_edges=listed)
    if name in ("SAGEConv", "GATConv", *GIN):
        x, size = (x[0], None), (NODES, targets)
        assert_matches(ours, theirs, x, edges, *data, size=size)
        assert_matches(ours, theirs, x, edges.clamp(max=NODES - 1), *data)
        assert_same(ours(x, a, *data), theirs(x, listed, *data, size=size))


@pytest.mark.parametrize("name", LAYERS)
def test_a_batch_of_graphs_gives_each_its_own_result(name):
    ours, theirs = twins(name)
    graphs = [Data(randn(NODES, INPUTS), random_edges(), *edge_data(name, {})) for _ in range(3)]

    def call(layer, graph):
        return layer(graph.x, graph.edge_index, graph.edge_attr)

    expected = torch.cat([call(theirs, graph) for graph in graphs])
    assert_same(call(fused(ours), Batch.from_data_list(graphs)), expected)


@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", *VECTOR_MESSAGES])
def test_a_batch_of_features_on_one_graph(name):
    ours, theirs = twins(name)
    x = randn(2, 3, NODES, INPUTS)
    assert_matches(fused(ours), theirs, x, random_edges(), *needed_data(name))


@pytest.mark.parametrize("options", [{}, {"edge_dim": EDGE_DIM}], ids=str)
@pytest.mark.parametrize("name", ATTENTION)
def test_attention_weights_come_in_pygs_order(name, options):
    ours, theirs = twins(name, **options)
    x, edges, data = randn(NODES, INPUTS), random_edges(), edge_data(name, options)

    def attend(layer, graph):
        out, (listed, weights) = layer(x, graph, *data, return_attention_weights=True)
        return out, listed, *results(layer, weights, [x, *data])

    assert_same(attend(fused(ours), edges), attend(theirs, edges))
    a, listed = as_sparse(edges)
    assert_same(attend(ours, a), attend(theirs, listed))
    ours_false, theirs_false = (
        f(x, edges, *data, return_attention_weights=False) for f in (ours, theirs)
    )
    assert_same(ours_false, theirs_false)


@pytest.mark.parametrize("options", [{}, {"edge_dim": EDGE_DIM}], ids=str)
@pytest.mark.parametrize("name", ATTENTION)
def test_dropout_drops_whole_messages_in_training_only(name, options):
    nodes, alone = 2000, {"add_self_loops": False} if "GAT" in name else {"root_weight": False}
    ours, theirs = twins(name, dropout=0.25, bias=False, **alone, **options)
    ring = torch.stack([torch.arange(nodes), torch.arange(nodes).roll(1)])
    inputs = randn(nodes, INPUTS), ring, *edge_data(name, options, nodes)
    whole = theirs.eval()(*inputs)
    assert_same(fused(ours).eval()(*inputs), whole)
    out = ours.train()(*inputs).view(-1, CHANNELS)
    kept = out.any(1, keepdim=True)
    assert_same(out, whole.view(-1, CHANNELS) * kept / 0.75)
    assert math.isclose(kept.double().mean(), 0.75, abs_tol=0.02)


def test_a_cached_gcn_keeps_its_first_graph_until_it_is_reset():
    ours, theirs = twins("GCNConv", cached=True)
    x = randn(NODES, INPUTS)
    for _ in range(2):
        assert_matches(fused(ours), theirs, x, random_edges(), torch.rand(EDGES).double())
    for layer in (ours, theirs):
        torch.manual_seed(1)
        layer.reset_parameters()
    assert_matches(ours, theirs, x, random_edges())


@pytest.mark.parametrize("name", LAYERS)
def test_lazy_layers_initialise(name):
    options = {"edge_dim": -1} if name in ATTENTION else {}
    ours, theirs = (build(library, name, -1, **options) for library in (pyg, stock))
    inputs = randn(NODES, INPUTS), random_edges(), *edge_data(name, options)
    out = fused(ours)(*inputs)
    theirs.load_state_dict(ours.state_dict())
    assert_same(out, theirs(*inputs))


@pytest.mark.parametrize("name", LAYERS)
def test_copies_and_pickles_work_after_a_call(name):
    ours, _ = twins(name)
    x, edges, file = randn(NODES, INPUTS), random_edges(), io.BytesIO()
    data = needed_data(name)
    expected = ours(x, edges, *data)
    torch.save(ours, file)
    file.seek(0)
    for layer in (copy.deepcopy(ours), torch.load(file, weights_only=False)):
        assert_same(fused(layer)(x, edges, *data), expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[(name, {}) for name in LAYERS],
        *[(name, {"edge_dim": EDGE_DIM}) for name in (*ATTENTION, "GINEConv")],
    ],
    ids=str,
)
def test_autocast_and_second_derivatives(name, options):
    ours, theirs = twins(name, **options)
    x, edges, data = randn(NODES, INPUTS), random_edges(), edge_data(name, options)

    def second(layer):
        (grad,) = torch.autograd.grad(layer(x, edges, *data).square().sum(), x, create_graph=True)
        return results(layer, grad, [x, *data])

    assert_same(second(fused(ours)), second(theirs))
    with torch.autocast("cpu"):
        out = ours.float()(x.float(), edges, *(each.float() for each in data))
    actual, expected = results(ours, out, [x]), results(theirs, theirs(x, edges, *data), [x])
    for low, exact in zip(actual[:2], expected[:2], strict=True):
        assert (low - exact).norm() < 0.05 * exact.norm()


def test_to_hetero():
    class Model(torch.nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def forward(self, x, edge_index):
            return self.layer(x, edge_index)

    x = {"a": randn(NODES, INPUTS), "b": randn(TARGETS, INPUTS)}
    edges = {("a", "to", "b"): random_edges(TARGETS), ("a", "to", "a"): random_edges()}
    ours, theirs = (stock.to_hetero(Model(f), (list(x), list(edges))) for f in twins("SAGEConv"))
    ours.load_state_dict(theirs.state_dict())
    assert_same(ours(x, edges), theirs(x, edges))


# PyG's own path.


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[(name, {"flow": "target_to_source"}) for name in LAYERS],
        *[(name, {"aggr": "mean"}) for name in ATTENTION],
        *[(name, {"aggr": "std"}) for name in ("GCNConv", *VECTOR_MESSAGES)],
        ("ResGatedGraphConv", {"edge_dim": EDGE_DIM}),
        ("ResGatedGraphConv", {"act": nn.Softmax(1)}),
        pytest.param("ResGatedGraphConv", {"act": torch.sin}, id="ResGatedGraphConv-sin"),
        ("SAGEConv", {"aggr": ["mean", "max"]}),
    ],
    ids=str,
)
def test_options_that_are_not_fused(name, options):
    ours, theirs = twins(name, **options)
    x, edges, data = randn(NODES, INPUTS), random_edges(), edge_data(name, options)
    for form in (edges, edges.int()):
        assert_matches(ours, theirs, x, form, *data, their_edges=edges)
    a, listed = as_sparse(edges)
    if "flow" in options:
        with pytest.raises(ValueError, match="needs flow='source_to_target', got 'target_to"):
            ours(x, a)
    else:
        assert_matches(ours, theirs, x, a, *data, their_edges=listed)
        with pytest.raises(ValueError, match="x has 14, edge_index has 13"):
            ours(randn(NODES + 1, INPUTS), a, *data)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_inputs_that_are_not_fused():
    x, edges = randn(NODES, INPUTS), random_edges()
    assert_matches(*twins("SAGEConv", node_dim=0), randn(NODES, 2, INPUTS), edges)
    assert_matches(*twins("TransformerConv"), x, to_torch_coo_tensor(edges, size=NODES).double())
    assert_matches(*twins("TransformerConv"), x, edges, randn(EDGES, 3, CHANNELS))
    ours, theirs = twins("SAGEConv", aggr="std")
    a, listed = as_sparse(random_edges(TARGETS), TARGETS)
    assert_same(ours((x, None), a), theirs((x, None), listed, (NODES, TARGETS)))
    assert ours.to("meta")(x.to("meta"), edges.to("meta")).shape == (NODES, CHANNELS)


@pytest.mark.parametrize("name", LAYERS)
def test_explainers_mask_the_edges(name):
    ours, theirs = twins(name, **({"cached": True} if name == "GCNConv" else {}))
    x, edges, mask = randn(NODES, INPUTS), random_edges(), randn(EDGES)
    inputs = x, edges, *needed_data(name)
    unmasked = ours(*inputs)
    for layer in (ours, theirs):
        set_masks(layer, mask, edges)
    assert_same(*(results(layer, layer(*inputs), [mask]) for layer in (ours, theirs)))
    assert not torch.allclose(ours(*inputs), unmasked)


@pytest.mark.parametrize("name", LAYERS)
def test_hooks_run_for_as_long_as_they_are_registered(name):
    ours, theirs = twins(name)
    inputs = randn(NODES, INPUTS), random_edges(), *needed_data(name)
    hooks = [f.register_message_forward_hook(lambda *args: 2 * args[2]) for f in (ours, theirs)]
    assert_matches(ours, theirs, *inputs)
    for hook in hooks:
        hook.remove()
    assert_matches(fused(ours), theirs, *inputs)


def test_a_subclass_is_fused_unless_it_changes_a_step():
    class Renamed(pyg.SAGEConv):
        pass

    class Doubled(pyg.SAGEConv):
        def message(self, x_j):
            return 2 * x_j

    _, theirs = twins("SAGEConv")
    renamed, doubled = (cls(INPUTS, CHANNELS).double() for cls in (Renamed, Doubled))
    for layer in (renamed, doubled):
        layer.load_state_dict(theirs.state_dict())
    x, edges = randn(NODES, INPUTS), random_edges()
    assert_same(fused(renamed)(x, edges), theirs(x, edges))
    assert_same(doubled(x, edges), theirs((2 * x, x), edges))


# Compilers and transforms.


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_traces_and_exports_take_other_graphs():
    ours, theirs = twins("SAGEConv")
    x, edges, other = randn(NODES, INPUTS), random_edges(), random_edges()
    ours(x, edges)
    for traced in (
        torch.jit.trace(ours, (x, edges)),
        torch.export.export(ours, (x, edges)).module(),
    ):
        assert_same(traced(x, other), theirs(x, other))


def test_compile_follows_a_changed_graph():
    ours, theirs = twins("GATConv")
    compiled = torch.compile(fused(ours), backend="eager")
    x, edges = randn(NODES, INPUTS), random_edges()
    for _ in range(2):
        assert_matches(compiled, theirs, x, edges)
        edges[0, 4:] = edges[0, 4:].roll(1)


@pytest.mark.parametrize("name", ["TransformerConv", "GATv2Conv", "GINEConv", "ResGatedGraphConv"])
def test_a_sparse_graph_compiles_whole(name):
    ours, theirs = twins(name, **({"add_self_loops": False} if name == "GATv2Conv" else {}))
    x, data = randn(NODES, INPUTS), needed_data(name)
    a, listed = as_sparse(random_edges())
    compiled = torch.compile(fused(ours), backend="eager", fullgraph=True)
    assert_matches(compiled, theirs, x, a.detach(), *data, their_edges=listed)


@pytest.mark.parametrize("name", LAYERS)
def test_per_sample_gradients(name):
    ours, theirs = twins(name)
    xs, graph = randn(2, NODES, INPUTS), (random_edges(), *needed_data(name))
    actual = torch.vmap(torch.func.grad(lambda x: fused(ours)(x, *graph).square().sum()))(xs)
    (expected,) = torch.autograd.grad(sum(theirs(x, *graph).square().sum() for x in xs), xs)
    assert_same(actual, expected)
    assert_matches(ours, theirs, xs[0], *graph)


# The example and the benchmark.


def test_the_example_learns(capsys):
    pyg_layers.main(citations.generate(papers=1400, vocabulary=140), epochs=25)
    assert float(re.search(r"Test accuracy: ([\d.]+)%", capsys.readouterr().out)[1]) > 60


def test_the_molecule_example_learns(capsys):
    molecules.main(count=400, epochs=20)
    out, progress = capsys.readouterr()
    error, guess = map(float, re.search(r"Test error: ([\d.]+).* mean: ([\d.]+)", out).groups())
    assert error < guess / 2
    assert "20/20" in progress


@pytest.mark.skipif(not is_measurable(torch.device("cpu")), reason="needs glibc")
def test_the_benchmark_runs(capsys):
    assert benchmark.main(["--scale", "0.002", "--rounds", "1", "--no-compile"]) == 0
    rows = re.findall(r"^\| (\S+) \| \d", capsys.readouterr().out, re.M)
    assert rows == [name for table in benchmark.TABLES for name in table.layers]


# Bad input.


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    ("edges", "error", "message"),
    [
        (torch.tensor([[0, 1], [2, 13]]), IndexError, r"edge_index\[1\]\[1\] is 13, outside"),
        (torch.tensor([[-1, 1], [2, 3]]), IndexError, r"edge_index\[0\]\[0\] is -1, outside"),
        (torch.tensor([[0, 13], [0, 13]]), IndexError, r"edge_index\[0\]\[1\] is 13, outside"),
        (torch.zeros(2, 3), TypeError, "edge_index has dtype torch.float32"),
        (torch.zeros(3, 2).long(), ValueError, r"edge_index must be \[2, edges\], got shape \(3,"),
        (tc.Pattern([0] * 14, [], (13, 12)), ValueError, "source nodes differ: x has 13, edge_"),
        (tc.Pattern([0] * 13, [], (12, 13)), ValueError, "target nodes differ: x has 13, edge_"),
        (tc.SparseCSRTensor.from_dense(torch.ones(2, 13, 13)), ValueError, r"shape \(2, 13, 13\)"),
        ([[0], [1]], ValueError, "edge_index"),
    ],
)
def test_bad_graphs(name, edges, error, message):
    with pytest.raises(error, match=message):
        twins(name)[0](randn(NODES, INPUTS), edges, *needed_data(name))


def test_bad_features():
    x, edges = randn(NODES, INPUTS), random_edges()
    with pytest.raises(ValueError, match=r"edge_weight must be \[60\], got shape \(61,\)"):
        twins("GCNConv")[0](x, edges, randn(EDGES + 1))
    with pytest.raises(ValueError, match="does not support bipartite"):
        twins("GCNConv")[0]((x, x), edges)
    for name in ATTENTION:
        with pytest.raises(ValueError, match=r"edge_attr must .*\[60, d\], got shape \(61, 3\)"):
            twins(name, edge_dim=EDGE_DIM)[0](x, edges, randn(EDGES + 1, EDGE_DIM))
    with pytest.raises(ValueError, match="edge_attr is None, but the layer has edge_dim=3"):
        twins("TransformerConv", edge_dim=EDGE_DIM)[0](x, edges)
    for name in ("TransformerConv", "GATv2Conv", "ResGatedGraphConv"):
        with pytest.raises(ValueError, match=r"x\[1\] is None"):
            twins(name)[0]((x, None), edges)
    for name in ("GATv2Conv", "ResGatedGraphConv"):
        with pytest.raises(ValueError, match="edge_attr is given, but the layer has edge_dim=None"):
            twins(name)[0](x, edges, randn(EDGES, EDGE_DIM))
    with pytest.raises(ValueError, match="edge_attr is None, but the layer has edge_dim=3"):
        twins("ResGatedGraphConv", edge_dim=EDGE_DIM)[0](x, edges)
    gine, _ = twins("GINEConv")
    with pytest.raises(TypeError, match="edge_attr must be a tensor, got NoneType"):
        gine(x, edges)
    with pytest.raises(ValueError, match="x has 5 channels; give the layer an edge_dim"):
        gine(x, edges, randn(EDGES, EDGE_DIM))
    with pytest.raises(ValueError, match=r"edge_attr must be \[60, d\], got shape \(61, 5\)"):
        gine(x, edges, randn(EDGES + 1, INPUTS))
    with pytest.raises(ValueError, match="target nodes differ: x has 13, size has 9"):
        twins("SAGEConv")[0](x, edges, (NODES, TARGETS))
    with pytest.raises(TypeError, match="x must be a tensor or a pair of tensors, got ndarray"):
        twins("SAGEConv")[0](x.detach().numpy(), edges)


@pytest.mark.parametrize("options", [{}, {"aggr": "sum", "bias": False}], ids=str)
def test_sage_gathers_the_narrower_rows_unless_its_linear_is_hooked(options, monkeypatch):
    widths, spmm = [], layers.ops.spmm

    def watched(pattern, values, x, reduce):
        widths.append(x.shape[-1])
        return spmm(pattern, values, x, reduce)

    monkeypatch.setattr(layers.ops, "spmm", watched)
    ours, theirs = twins("SAGEConv", 20, **options)
    assert_matches(ours, theirs, randn(NODES, 20), random_edges())
    for layer in ours, theirs:
        layer.lin_l.register_forward_hook(lambda module, args, out: out.tanh())
    assert_matches(ours, theirs, randn(NODES, 20), random_edges())
    assert widths == [ours.out_channels, 20]
