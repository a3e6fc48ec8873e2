"""Whole training steps of two-layer graph networks: forward, loss, backward and Adam.

On a fixed graph every contender may cache what it derives. On changing graphs, each step drops
other edges, or gets another batch of molecules, and each contender pays for its own conversions.
Each of PyG's forms runs on one thread and on all, since either can be the faster.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks import matrices
from benchmarks.case import Case, Cases, Contender, Peers, Setting
from benchmarks.timing import time_once

WIDTH, HEADS, CLASSES = 128, 4, 16
# Changing graphs come round again after this many steps, as tensors that no cache has seen.
GRAPHS_IN_TURN = 4
KEPT_EDGES = 0.8

Bags = tuple[Tensor, Tensor, Tensor]  # A matrix's offsets, indices and values.


@dataclass(frozen=True)
class Task:
    kind: str  # The layers' class.
    x: Tensor
    labels: Tensor
    graphs: Sequence[Tensor]  # Each is an edge_index that is sorted by target.

    @property
    def is_fixed(self) -> bool:
        return len(self.graphs) == 1


class Network(nn.Module):
    def __init__(self, make_layer: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.first, self.second = make_layer(WIDTH), make_layer(CLASSES)

    def forward(self, x: Tensor, graph: Any) -> Tensor:
        # ELU has no kink, at which rounding could change the gradients that are compared.
        return self.second(functional.elu(self.first(x, graph)), graph)


def _layer_of(library: Any, task: Task, out: int) -> nn.Module:
    layer = getattr(library, task.kind)
    if task.kind == "GATConv":
        return layer(WIDTH, out // HEADS, heads=HEADS)
    return layer(WIDTH, out, **({"cached": task.is_fixed} if task.kind == "GCNConv" else {}))


def _offsets(nodes: int, sorted_rows: Tensor) -> Tensor:
    return functional.pad(sorted_rows.bincount(minlength=nodes).cumsum(0), (1, 0))


def _as_csr(nodes: int, edge_index: Tensor) -> Tensor:
    sources, targets = edge_index
    arrays = _offsets(nodes, targets), sources, torch.ones(len(sources))
    return torch.sparse_csr_tensor(*arrays, (nodes, nodes), check_invariants=False)


def _bags_both_ways(nodes: int, edge_index: Tensor, weights: Tensor) -> list[Bags]:
    def bags(columns: Tensor, rows: Tensor) -> Bags:
        rows, order = rows.int().sort(stable=True)
        return _offsets(nodes, rows).int(), columns.int()[order], weights[order]

    sources, targets = edge_index
    return [bags(sources, targets), bags(targets, sources)]


def _bag(a: Bags, x: Tensor) -> Tensor:
    offsets, indices, weights = a
    return functional.embedding_bag(
        indices, x, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
    )


class _BagProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Bags, transposed: Bags) -> Tensor:
        ctx.transposed = transposed
        return _bag(a, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _bag(ctx.transposed, grad.contiguous()), None, None


class BagGCN(nn.Module):
    """GCNConv as one would tune it by hand: `embedding_bag` with the matrix and its transpose."""

    def __init__(self, out: int) -> None:
        super().__init__()
        self.bias, self.lin = nn.Parameter(torch.empty(out)), nn.Linear(WIDTH, out, bias=False)

    def forward(self, x: Tensor, graph: Sequence[Bags]) -> Tensor:
        return _BagProduct.apply(self.lin(x), *graph) + self.bias

    @staticmethod
    def prepare(nodes: int, edge_index: Tensor) -> list[Bags]:
        from torch_geometric.nn.conv.gcn_conv import gcn_norm

        return _bags_both_ways(nodes, *gcn_norm(edge_index, num_nodes=nodes))


class BagSAGE(nn.Module):
    """SAGEConv likewise. It averages after the linear where that narrows the rows."""

    def __init__(self, out: int) -> None:
        super().__init__()
        self.lin_l, self.lin_r = nn.Linear(WIDTH, out), nn.Linear(WIDTH, out, bias=False)

    def forward(self, x: Tensor, graph: Sequence[Bags]) -> Tensor:
        if self.lin_l.out_features >= WIDTH:
            return self.lin_l(_BagProduct.apply(x, *graph)) + self.lin_r(x)
        means = _BagProduct.apply(functional.linear(x, self.lin_l.weight), *graph)
        return means + self.lin_l.bias + self.lin_r(x)

    @staticmethod
    def prepare(nodes: int, edge_index: Tensor) -> list[Bags]:
        targets = edge_index[1]
        return _bags_both_ways(nodes, edge_index, 1 / targets.bincount()[targets])


BY_HAND: dict[str, Any] = {"GCNConv": BagGCN, "SAGEConv": BagSAGE}


def _contender(
    task: Task,
    state: dict[str, Tensor],
    make_layer: Callable[[int], nn.Module],
    convert: Callable[[Tensor], Any] = torch.clone,
    compiled: bool = False,
    threads: int | None = None,
) -> Contender:
    model = Network(make_layer)
    call = torch.compile(model, dynamic=not task.is_fixed) if compiled else model
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    endless = map(convert, itertools.cycle(task.graphs))
    graphs = itertools.repeat(next(endless)) if task.is_fixed else endless

    def step() -> list[Any]:
        optimizer.zero_grad()
        out = call(task.x, next(graphs))
        functional.cross_entropy(out, task.labels).backward()
        optimizer.step()
        return [out.detach(), *(model.get_parameter(name).grad for name in state)]

    # The parameters count as one, since some of their gradients are only rounding.
    contender = Contender(step, lambda r: (r[0], torch.cat([g.flatten() for g in r[1:]])), threads)
    # A whole round fills the caches and compiles, which a layer with a cache does twice. The step
    # that is compared then starts afresh.
    model.load_state_dict(state)
    for _ in range(max(len(task.graphs), 2)):
        time_once(contender, task.x.device)
    model.load_state_dict(state)
    return contender


def _graphs(matrix: str, changing: bool, setting: Setting) -> tuple[int, list[Tensor]]:
    if matrix == "molecules":
        batches = [matrices.molecules(seed) for seed in range(GRAPHS_IN_TURN)]
    else:
        batches = [matrices.load(matrix, setting.data)] * (GRAPHS_IN_TURN if changing else 1)
    graphs = [torch.from_numpy(np.stack(each.nonzero()[::-1])).long() for each in batches]
    graphs = [edges[:, edges[0] != edges[1]] for edges in graphs]  # PyG's forms differ on loops.
    if changing and matrix != "molecules":
        graphs = [edges[:, torch.rand(edges.shape[1]) < KEPT_EDGES] for edges in graphs]
    return batches[0].shape[0], graphs


def build(kind: str, matrix: str, changing: bool, setting: Setting, compiled: bool = True) -> Case:
    # PyG is imported here, so that the other cases run without it.
    import torch_geometric

    from torchcsr.integrations import pyg

    torch.manual_seed(0)
    torch.compiler.reset()  # Or earlier cases would use up the limit on recompiling.
    nodes, graphs = _graphs(matrix, changing, setting)
    task = Task(kind, torch.randn(nodes, WIDTH), torch.randint(CLASSES, (nodes,)), graphs)
    stock = partial(_layer_of, torch_geometric.nn, task)
    contender = partial(_contender, task, Network(stock).state_dict())

    forms: dict[str, dict[str, Any]] = {"PyG": {}}
    if compiled:
        forms["PyG, compiled"] = {"compiled": True}
    if kind != "GATConv":  # It would turn the matrix back into edges.
        forms["PyG on CSR"] = {"convert": partial(_as_csr, nodes)}
    peers: Peers = {}
    for name, options in forms.items():
        peers[name] = partial(contender, stock, **options)
        peers[f"{name}, 1 thread"] = partial(contender, stock, **options, threads=1)
    if layer := BY_HAND.get(kind):
        peers["embedding_bag"] = partial(contender, layer, partial(layer.prepare, nodes))
    if task.is_fixed:
        indexed = partial(torch_geometric.EdgeIndex, sparse_size=(nodes, nodes), sort_order="col")
        peers["PyG on EdgeIndex"] = partial(contender, stock, lambda e: indexed(e).fill_cache_())
    ours = contender(partial(_layer_of, pyg, task))
    return Case(ours, peers, torch.float32, traffic=task.x.nbytes + graphs[0].nbytes)


_LAYERS = {"gcn": "GCNConv", "sage": "SAGEConv", "gat": "GATConv"}
_GRAPHS = {"fixed": ("pubmed", "github"), "changing": ("github", "molecules")}
CASES: Cases = {
    f"step/{how}/{name}/{matrix}": partial(build, kind, matrix, how == "changing")
    for how, graphs in _GRAPHS.items()
    for name, kind in _LAYERS.items()
    for matrix in graphs
}
