"""`python -m torchcsr` describes this installation, and checks that its kernels work."""

import argparse
import json
import platform
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import torchcsr as tc
from torchcsr import _C
from torchcsr._core import native

__all__: list[str] = []

NODES, KINDS, BINS, WIDTH, GROUPS, CHOSEN = 40, 3, 5, 8, 4, 6
STEPS, LEARNING_RATE = 20, 0.1
TOLERANCE = 1e-3  # Of a tensor's norm, and far above what rounding to float32 explains.


def facts() -> dict[str, str]:
    build = json.loads(native.BUILD_RECORD.read_text()) if native.BUILD_RECORD.exists() else {}
    choices = ", ".join(native.instruction_sets())
    found = {
        "torchcsr": f"{tc.__version__}, in {Path(tc.__file__).parent}",
        "PyTorch": f"{torch.__version__} (built with {build.get('torch', 'unknown')})",
        "NumPy": np.__version__,
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "Compiler": _C.compiler,
        "Instruction set": f"{native.instruction_set()} (this build runs {choices} here)",
        "Threads": str(torch.get_num_threads()),
    }
    if native.cuda_obstacle:
        return found | {"CUDA": f"no kernels: {native.cuda_obstacle}"}
    gpus = [
        "{} ({}.{})".format(torch.cuda.get_device_name(i), *torch.cuda.get_device_capability(i))
        for i in range(torch.cuda.device_count())
    ]
    return found | {
        "CUDA": f"{build['version']}, for architectures {build['architectures']}",
        "GPUs": ", ".join(gpus) or "none is visible",
    }


class Graph(NamedTuple):
    """The model predicts a number for each group of nodes."""

    edges: Tensor  # Bool, and without the self-loops that the model adds.
    kinds: Tensor
    sizes: Tensor
    groups: Tensor  # Of the nodes in order of falling degree.


def with_loops(edges: Tensor) -> tc.SparseCSRTensor:
    """The adjacency matrix with self-loops, by a detour through the kernels that build patterns."""
    pattern = tc.Pattern.from_dense(edges)
    rows, columns = pattern.row_indices().flip(0), pattern.column_indices.flip(0)
    a = tc.SparseCSRTensor.from_edges(rows, columns, torch.ones_like(rows).float(), edges.shape)
    halves: Any = torch.vstack([a[: NODES // 2], a[NODES // 2 :]])
    return (halves.tril() + halves.triu()).without_zeros().with_diagonal(1)


def predict(graph: Graph, embed: Tensor, ends: Tensor, readout: Tensor) -> Tensor:
    adjacency = with_loops(graph.edges)
    pattern = adjacency.pattern
    sizes = graph.sizes / tc.spmm(adjacency, graph.sizes, "amax")
    h = torch.cat([tc.one_hot(graph.kinds, KINDS), tc.two_hot(sizes, 0, 1, BINS)], 1) @ embed
    scores = tc.sddmm(pattern, h, h) + tc.sddmm_add(pattern, *(ends @ h.T))
    mixing = scores.tanh().softmax(-1).mT
    h = h + (mixing @ h + (h.T @ mixing).T) / 2
    two_steps = mixing @ mixing
    h = h + two_steps.to_dense().T @ h / 2 - two_steps.diagonal()[:, None] * h
    everything, _ = pattern.sample(NODES)
    h = h + tc.aggregate(everything, source=h, target=-h, activation="tanh", reduce="mean")
    h = h + tc.attention(h, h, h, pattern)
    _, largest = tc.topk_matmul(graph.sizes[:, None], graph.sizes[:, None], CHOSEN, causal=True)
    h = (h + tc.indexed_attention(h, h, h, largest)) / 2
    ranked = h[tc.diffsort(pattern.row_offsets)]
    pooled = tc.scatter_add(h.new_zeros(GROUPS, WIDTH), graph.groups, ranked)
    return tc.from_two_hot((pooled @ readout * GROUPS / NODES).softmax(-1), -1, 1)


def predict_densely(graph: Graph, embed: Tensor, ends: Tensor, readout: Tensor) -> Tensor:
    """The same model in plain PyTorch."""
    mask = graph.edges | torch.eye(NODES, dtype=torch.bool)
    sizes = graph.sizes / (mask * graph.sizes).amax(1)
    tents = (1 - (sizes[:, None] * (BINS - 1) - torch.arange(BINS)).abs()).relu()
    h = torch.cat([F.one_hot(graph.kinds, KINDS), tents], 1).to(embed) @ embed
    scores = h @ h.T + (h @ ends[0])[:, None] + h @ ends[1]
    mixing = scores.tanh().where(mask, -torch.inf).softmax(-1)
    h = h + (mixing + mixing.T) @ h / 2
    two_steps = mixing @ mixing
    h = h + two_steps @ h / 2 - two_steps.diagonal()[:, None] * h
    h = h + ((h - h[:, None]).tanh() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    h = h + F.scaled_dot_product_attention(h, h, h, mask)
    earlier = graph.sizes.expand(NODES, -1).tril()
    is_chosen = (earlier >= earlier.topk(CHOSEN).values[:, -1:]).tril()
    h = (h + F.scaled_dot_product_attention(h, h, h, is_chosen)) / 2
    ranked = h[mask.sum(1).argsort(descending=True, stable=True)]
    pooled = h.new_zeros(GROUPS, WIDTH).index_add(0, graph.groups, ranked)
    return (pooled @ readout * GROUPS / NODES).softmax(-1) @ torch.linspace(-1, 1, BINS).to(h)


def packed_error() -> Tensor:
    """That of a packed layer's output, and of its input's gradient. It runs on the CPU alone."""
    layer = tc.nn.SparseLinear.from_dense(torch.nn.Linear(NODES, WIDTH), sparsity=0.5)
    x = torch.randn(BINS, NODES, requires_grad=True)
    results = []
    for out in (tc.nn.PackedLinear(layer)(x), layer.to_dense().double()(x.double())):
        results.append((out.detach(), *torch.autograd.grad(out.sum(), x)))
    return torch.stack([(a - b).norm() / b.norm() for a, b in zip(*results, strict=True)]).max()


def train(device: str) -> str:
    """Exits unless the model learns, with each step's results close to the dense model's."""
    torch.manual_seed(0)
    graph = Graph(
        edges=torch.rand(NODES, NODES) < 0.2,
        kinds=torch.randint(KINDS, (NODES,)),
        sizes=torch.rand(NODES),
        groups=torch.arange(NODES) * GROUPS // NODES,
    )
    on_device = Graph(*(tensor.to(device) for tensor in graph))
    targets = torch.linspace(0.3, 0.6, GROUPS)
    shapes = [(KINDS + BINS, WIDTH), (2, WIDTH), (WIDTH, BINS)]
    weights = [(torch.randn(shape) / 2).to(device).requires_grad_() for shape in shapes]

    def loss_and_gradients(prediction: Tensor, leaves: list[Tensor]) -> list[Tensor]:
        loss = F.mse_loss(prediction, targets.to(prediction))
        return [loss.detach(), *torch.autograd.grad(loss, leaves)]

    losses, errors = [], [packed_error()]
    for _ in range(STEPS):
        exact = [weight.detach().cpu().double().requires_grad_() for weight in weights]
        expected = loss_and_gradients(predict_densely(graph, *exact), exact)
        loss, *gradients = actual = loss_and_gradients(predict(on_device, *weights), weights)
        losses.append(float(loss))
        errors += [(a.cpu() - e).norm() / e.norm() for a, e in zip(actual, expected, strict=True)]
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.detach().sub_(gradient, alpha=LEARNING_RATE)

    error = torch.stack(errors).max()  # NaN if any is.
    progress = f"the loss went from {losses[0]:.3f} to {losses[-1]:.3f}"
    if not error <= TOLERANCE:
        sys.exit(f"Training on {device} FAILED: it differs from a dense model by {error:.0e}")
    if losses[-1] > losses[0] / 2:
        sys.exit(f"Training on {device} FAILED: {progress}")
    return f"Training on {device} passed: {progress}, within {error:.0e} of a dense model"


def main() -> None:
    for name, fact in facts().items():
        print(f"{name:<17}{fact}", flush=True)  # Before a kernel has the chance to crash.
    print(train("cpu"), flush=True)
    if not native.cuda_obstacle and torch.cuda.is_available():
        print(train("cuda"))


if __name__ == "__main__":
    argparse.ArgumentParser("python -m torchcsr", description=__doc__).parse_args()
    main()
