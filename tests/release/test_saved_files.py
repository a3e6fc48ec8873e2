"""Files that each release wrote still open, give the same numbers, and train."""

import pickletools
import zipfile
from pathlib import Path

import torch

import torchcsr as tc
from tests.release.write_fixtures import layers, pattern, run
from tests.support.cases import each

FIXTURES = Path(__file__).with_name("fixtures")
RELEASES = sorted(folder.name for folder in FIXTURES.iterdir())
# By release and name, as in 0.1.0/tensor.
RESULTS = {
    f"{release}/{name}": result
    for release in RELEASES
    for name, result in torch.load(FIXTURES / release / "results.pt").items()
}


def load(name):
    if name.endswith("/program"):
        return torch.export.load(FIXTURES / f"{name}.pt2").module()
    return torch.load(FIXTURES / f"{name}.pt", weights_only=name.endswith(("/pattern", "/tensor")))


def parameters_of(layer):
    if isinstance(layer, torch.nn.Module):
        return list(layer.parameters())
    return [layer if isinstance(layer, torch.Tensor) else layer._mat.requires_grad_()]


def paths_in(file):
    """The classes and functions of torchcsr that a file of `torch.save` names."""
    with zipfile.ZipFile(file) as archive:
        codes = pickletools.genops(archive.read(f"{file.stem}/data.pkl"))
    return {path for code, path, _ in codes if code.name == "GLOBAL" and "torchcsr" in path}


@each("release", RELEASES)
def test_a_pattern_has_its_entries(release):
    assert load(f"{release}/pattern") == pattern()


@each("name", list(RESULTS))
def test_it_gives_the_same_numbers(name):
    torch.testing.assert_close(run(load(name), RESULTS[name]["inputs"]), RESULTS[name]["output"])


@each("name", [name for name in RESULTS if "packed" not in name])  # That one is for inference.
def test_it_still_trains(name):
    layer, losses = load(name), []
    optimizer = torch.optim.SGD(parameters_of(layer), lr=0.05)
    for _ in range(4):
        optimizer.zero_grad()
        loss = run(layer, RESULTS[name]["inputs"]).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses == sorted(set(losses), reverse=True)


@each("name", [name for name in RESULTS if not name.endswith("/program")])
def test_a_new_file_names_the_same_classes_and_functions(name, tmp_path):
    torch.save(layers()[Path(name).name][0], tmp_path / "new.pt")
    assert paths_in(tmp_path / "new.pt") == paths_in(FIXTURES / f"{name}.pt") != set()


def test_the_classes_keep_their_paths():
    assert tc.Pattern.__module__ == "torchcsr.pattern"
    assert tc.SparseCSRTensor.__module__ == "torchcsr.tensor.sparse_tensor"
