"""A training step of each layer of `torchcsr.integrations.pyg`, beside PyG's own.

A step is the forward pass and the gradients of the nodes' features and of all parameters. Each time
is the better of one thread and all threads. The exit status is 1 if a target is missed.
"""

import argparse
import re
import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
import torch_geometric
from torch import Tensor, nn

from benchmarks import matrices
from benchmarks.case import Contender
from benchmarks.measure import MismatchError
from benchmarks.memory import is_measurable, peak_during
from benchmarks.timing import time_once
from torchcsr.integrations import pyg

WIDTH, HEADS, EDGE_DIM = 128, 4, 16
NODES, EDGES = 20_000, 340_000
# Of the norm. Among millions of ReLUs, rounding flips a few, which changes single gradients.
TOLERANCE = 1e-3
# A contender whose steps have taken this long is not timed again.
ENOUGH_SECONDS = 1.5


def random_graph(scale: float) -> tuple[int, Tensor]:
    nodes = max(2, round(NODES * scale))
    return nodes, torch.randint(nodes, (2, max(1, round(EDGES * scale))))


def molecule_batch(scale: float) -> tuple[int, Tensor]:
    batch = matrices.molecules(seed=0, count=max(1, round(matrices.MOLECULES * scale)))
    return batch.shape[0], torch.from_numpy(np.stack(batch.nonzero())).long()


@dataclass(frozen=True)
class Target:
    """How many times less time these layers must take than PyG's, and how many less memory."""

    layers: Sequence[str]
    mean: float
    worst: float
    memory: float = 0


@dataclass(frozen=True)
class Table:
    name: str
    generate: Callable[[float], tuple[int, Tensor]]
    layers: Sequence[str]
    target: Target
    rounds: int
    # A new graph at every step. Its sizes would vary too, so PyG is not compiled for it.
    is_new: bool


VECTOR_LAYERS = ("GATv2Conv", "GINEConv", "ResGatedGraphConv")
LAYERS = (*VECTOR_LAYERS, "GCNConv", "SAGEConv", "GINConv", "GATConv", "TransformerConv")
TABLES = (
    Table(
        "graph",
        random_graph,
        (*LAYERS, "GINEConv+edge_dim"),
        Target(VECTOR_LAYERS, mean=3, worst=2, memory=4),
        rounds=3,
        is_new=False,
    ),
    Table(
        "molecules",
        molecule_batch,
        LAYERS,
        Target(LAYERS, mean=1.9, worst=1.3),
        rounds=15,
        is_new=True,
    ),
)


def build_layer(library: ModuleType, name: str) -> nn.Module:
    kind, _, suffix = name.partition("+")
    layer, options = getattr(library, kind), {"edge_dim": EDGE_DIM} if suffix else {}
    if kind.startswith("GIN"):
        network = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))
        return layer(network, **options)
    if kind.startswith(("GAT", "Transformer")):
        return layer(WIDTH, WIDTH // HEADS, heads=HEADS, **options)
    return layer(WIDTH, WIDTH, **options)


def build_steps(name: str, table: Table, args: argparse.Namespace) -> dict[str, Callable[[], Any]]:
    """The step of each contender, once it has given the same results as eager PyG."""
    torch.manual_seed(0)
    theirs, ours = (build_layer(each, name).to(args.device) for each in (torch_geometric.nn, pyg))
    ours.load_state_dict(theirs.state_dict())
    nodes, edge_index = table.generate(args.scale)
    edge_index = edge_index.to(args.device)
    x = torch.randn(nodes, WIDTH, device=args.device, requires_grad=True)
    grad = torch.randn_like(x)
    widths = [EDGE_DIM] if "+" in name else [WIDTH] if name == "GINEConv" else []
    edge_attr = [torch.randn(edge_index.shape[1], width, device=args.device) for width in widths]

    def step(layer: Any, is_new: bool = table.is_new) -> list[Tensor]:
        out = layer(x, edge_index.clone() if is_new else edge_index, *edge_attr)
        return [out.detach(), *torch.autograd.grad(out, [x, *layer.parameters()], grad)]

    def compared(run: Callable[[], list[Tensor]]) -> list[Tensor]:
        # The parameters count as one, since the gradient of the keys' bias is only rounding.
        out, grad_x, *grads = run()
        return [out, grad_x, torch.cat([each.flatten() for each in grads])]

    steps: dict[str, Callable[[], Any]] = {"Eager PyG": partial(step, theirs)}
    if args.compile and not table.is_new:
        torch.compiler.reset()
        steps["Compiled PyG"] = partial(step, torch.compile(theirs, dynamic=False))
    steps["torchcsr"] = partial(step, ours)
    if not table.is_new:
        steps["On a new graph"] = partial(step, ours, is_new=True)
    expected, *others = map(compared, steps.values())
    for contender, actual in zip(list(steps)[1:], others, strict=True):
        for a, b in zip(actual, expected, strict=True):
            if not (a - b).norm() <= TOLERANCE * b.norm():
                raise MismatchError(f"{name}: {contender} disagrees with eager PyG")
    return steps


def time_steps(
    steps: dict[str, Callable[[], Any]], rounds: int, device: torch.device
) -> dict[str, float]:
    """Median seconds, from steps taken in turns on the number of threads that suits each."""

    def seconds(contender: Contender) -> float:
        return time_once(contender, device)[0]

    counts = {1, torch.get_num_threads()} if device.type == "cpu" else {torch.get_num_threads()}
    entrants = [(name, Contender(run, threads=n)) for name, run in steps.items() for n in counts]
    for name, contender in entrants:
        if name == "Compiled PyG":  # It compiles again for each number of threads.
            seconds(contender)
    samples: list[list[float]] = [[] for _ in entrants]
    for _ in range(rounds):
        for (_, contender), taken in zip(entrants, samples, strict=True):
            if sum(taken) < ENOUGH_SECONDS:
                taken.append(seconds(contender))
    medians = [
        (name, statistics.median(taken)) for (name, _), taken in zip(entrants, samples, strict=True)
    ]
    return {name: min(median for each, median in medians if each == name) for name in steps}


def run_table(table: Table, layers: Sequence[str], args: argparse.Namespace) -> list[str]:
    """Prints the table, and returns the targets that are missed."""
    nodes, edge_index = table.generate(args.scale)
    print(f"\n{table.name}: {nodes:,} nodes, {edge_index.shape[1]:,} edges\n")
    faster, smaller = {}, {}
    for name in layers:
        steps = build_steps(name, table, args)
        times = time_steps(steps, args.rounds or table.rounds, args.device)
        peers = [each for each in steps if "PyG" in each]
        faster[name] = min(times[peer] for peer in peers) / times["torchcsr"]
        cells = {f"{each}, ms": f"{time * 1e3:.1f}" for each, time in times.items()}
        cells["Times as fast"] = f"{faster[name]:.2f}"
        if not table.is_new:
            # Our peak includes sorting and planning.
            measured = {peer: steps[peer] for peer in peers} | {"torchcsr": steps["On a new graph"]}
            peaks = {each: peak_during(run, args.device)[0] for each, run in measured.items()}
            smaller[name] = min(peaks[peer] for peer in peers) / max(peaks["torchcsr"], 1)
            cells |= {f"{each}, MiB": f"{peak / 2**20:.0f}" for each, peak in peaks.items()}
            cells["Times as small"] = f"{smaller[name]:.1f}"
        if name == layers[0]:
            print(f"| Layer | {' | '.join(cells)} |\n|---|" + "--:|" * len(cells))
        print(f"| {name} | {' | '.join(cells.values())} |", flush=True)
    has_its_peers = args.compile or table.is_new
    return judge(table, faster, smaller) if args.scale == 1 and has_its_peers else []


def judge(table: Table, faster: dict[str, float], smaller: dict[str, float]) -> list[str]:
    target, missed = table.target, []
    for name in (name for name in target.layers if name in faster):
        if faster[name] < target.worst:
            missed.append(f"{table.name}/{name} should be {target.worst} times as fast")
        if name in smaller and smaller[name] < target.memory:
            missed.append(f"{table.name}/{name} should be {target.memory} times as small")
    if all(name in faster for name in target.layers):
        mean = statistics.geometric_mean(faster[name] for name in target.layers)
        print(f"\nGeometric mean of {', '.join(target.layers)}: {mean:.2f} times as fast")
        if mean < target.mean:
            missed.append(f"the mean of {table.name} should be {target.mean} times as fast")
    return missed


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--filter", type=re.compile, default="", help="a regex for rows such as graph/GINEConv"
    )
    parser.add_argument("--scale", type=float, default=1, help="multiplies the graphs' sizes")
    parser.add_argument("--rounds", type=int, help="steps that each takes, in turns")
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="eager PyG only")
    parser.add_argument("--device", type=torch.device, default="cpu")
    args = parser.parse_args(argv)
    if args.scale <= 0 or (args.rounds is not None and args.rounds < 1):
        parser.error("--scale and --rounds must be positive")
    if not is_measurable(args.device):
        parser.error("measuring peak memory on the CPU needs glibc")
    chosen = [
        (table, layers)
        for table in TABLES
        if (layers := [x for x in table.layers if args.filter.search(f"{table.name}/{x}")])
    ]
    if not chosen:
        parser.error(f"--filter {args.filter.pattern!r} matches no row")

    print(
        f"{WIDTH} channels in and out, float32, {args.device}, up to {torch.get_num_threads()} "
        f"threads, PyG {torch_geometric.__version__}. Ratios are to the better of PyG's figures."
    )
    missed = [miss for table, layers in chosen for miss in run_table(table, layers, args)]
    for miss in missed:
        print(f"Missed: {miss}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
