"""Writes what later versions must still read: `python -m tests.release.write_fixtures FOLDER`.

Each folder of `fixtures/` came from the release that it is named after, under torch 2.13: 0.1.0 is
commit c09141b. Never write one again: it stands for the files that users have.
"""

import json
import sys
from pathlib import Path

import torch

import torchcsr as tc
from tests.support import interface
from torchcsr.compat.xformers import SparseCS
from torchcsr.integrations.pyg import GATConv, GATv2Conv, GINEConv, ResGatedGraphConv


def pattern():
    """4 x 4, with an empty row."""
    return tc.Pattern([0, 2, 2, 5, 6], [0, 3, 0, 1, 2, 3], (4, 4))


def layers():
    """By file name: something that is pickled whole, and the arguments to run it on."""
    edges = torch.tensor([[0, 1, 2, 3, 3], [1, 2, 0, 0, 2]])
    matrix = tc.SparseCSRTensor.from_pattern(pattern(), torch.randn(6))
    return {
        "tensor": (torch.nn.Parameter(matrix), [torch.randn(4, 3)]),
        "sparse_linear": (tc.nn.SparseLinear(pattern()), [torch.randn(3, 4)]),
        "mixtape": (tc.nn.Mixtape(6, 4, 2, frequent_fraction=0.5), [torch.randn(2, 4)]),
        "gat_conv": (GATConv(3, 2, heads=2), [torch.randn(4, 3), edges]),
        "sparse_cs": (SparseCS(matrix.to_dense()), [torch.randn(1, 4, 3)]),
        "packed_linear": (tc.nn.PackedLinear(tc.nn.SparseLinear(pattern())), [torch.randn(3, 4)]),
        "gatv2_conv": (GATv2Conv(3, 2, heads=2), [torch.randn(4, 3), edges]),
        "gine_conv": (
            GINEConv(torch.nn.Linear(3, 2)),
            [torch.randn(4, 3), edges, torch.randn(5, 3)],
        ),
        "res_gated_conv": (ResGatedGraphConv(3, 2), [torch.randn(4, 3), edges]),
    }


def run(layer, inputs):
    if isinstance(layer, tc.SparseCSRTensor):
        return torch.matmul(layer, *inputs)
    return layer.spmm(*inputs) if isinstance(layer, SparseCS) else layer(*inputs)


class Program(torch.nn.Module):
    """Calls the operators that exported models most often name."""

    def __init__(self):
        super().__init__()
        self.linear = tc.nn.SparseLinear(pattern())

    def forward(self, x):
        places, h = self.linear.pattern, self.linear(x)
        scores = tc.sddmm(places, h, h) + tc.sddmm_add(places, h[0], h[1])
        h = tc.softmax(scores).mT @ h + tc.spmm(scores, h, "amax") + tc.attention(h, h, h, places)
        h = tc.scatter_add(h, places.column_indices[:4], h)
        return tc.from_two_hot(tc.two_hot(h, -9, 9, 5), -1, 1)


def write_program(folder):
    model, x = Program(), torch.randn(4, 4)
    program = torch.export.export(model, (x,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It has the paths of the machine that writes.
    torch.export.save(program, folder / "program.pt2")
    return {"inputs": [x], "output": model(x).detach()}


def write_interface(path):
    """As JSON, with a line for each name."""
    signatures = {
        name: interface.parameters_of(value) for name, value in interface.public_names().items()
    }
    items = (signatures | interface.operator_schemas()).items()
    lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in items)
    path.write_text(f"{{\n{lines}\n}}\n")


def main(folder):
    torch.manual_seed(0)
    write_interface(folder / "interface.json")
    torch.save(pattern(), folder / "pattern.pt")
    results = {"program": write_program(folder)}
    for name, (layer, inputs) in layers().items():
        torch.save(layer, folder / f"{name}.pt")
        results[name] = {"inputs": inputs, "output": run(layer, inputs).detach()}
    torch.save(results, folder / "results.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
