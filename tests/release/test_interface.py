"""Programs written against any release still run: its interface has only been added to."""

import json
from pathlib import Path

import pytest
import torch

from tests.support import interface

FIXTURES = Path(__file__).with_name("fixtures")


@pytest.fixture(params=sorted(folder.name for folder in FIXTURES.iterdir()))
def released(request):
    """A release's signatures, and its operators' schemas."""
    both = json.loads((FIXTURES / request.param / "interface.json").read_text())
    signatures = {name: value for name, value in both.items() if name.startswith("torchcsr.")}
    return signatures, {name: value for name, value in both.items() if name not in signatures}


def extends(new, old):
    """Whether every call that fits the parameters `old` means the same with `new`."""
    if new is None or old is None:
        return new is old
    by_position = [each for each in old if "POSITIONAL" in each[1]]
    added = [each for each in new if each not in old]
    return (
        new[: len(by_position)] == by_position
        and all(each in new for each in old)
        and all(default is not None for _, _, default in added)
    )


def describe(schema):
    """A schema's parameters, in the form of `interface.parameters_of`, and its results."""
    parsed = torch._C.parse_schema(schema)
    parameters = [
        [
            f"{each.real_type} {each.name}{'!' * each.is_write}",
            "KEYWORD_ONLY" if each.kwarg_only else "POSITIONAL_OR_KEYWORD",
            repr(each.default_value) if each.has_default_value() else None,
        ]
        for each in parsed.arguments
    ]
    return parameters, schema.rpartition("->")[2]


def test_every_public_signature_is_kept(released):
    (signatures, _), names = released, interface.public_names()
    assert not signatures.keys() - names.keys()
    for name, signature in signatures.items():
        assert extends(interface.parameters_of(names[name]), signature), name


def test_every_operator_schema_is_kept(released):
    (_, old_schemas), schemas = released, interface.operator_schemas()
    assert not old_schemas.keys() - schemas.keys()
    for name, schema in old_schemas.items():
        (new, new_results), (old, old_results) = describe(schemas[name]), describe(schema)
        assert extends(new, old), schemas[name]
        assert new_results == old_results, schemas[name]


@pytest.mark.parametrize(
    ("function", "is_allowed"),
    [
        (lambda a, b=1, *, c=2: None, True),
        (lambda a, b=1, new=0, *, newer=0, c=2: None, True),
        (lambda a, new=0, b=1, *, c=2: None, False),
        (lambda a, b=1, *, c=2, new: None, False),
        (lambda renamed, b=1, *, c=2: None, False),
        (lambda a, b=0, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, b=1: None, False),
    ],
)
def test_only_a_new_argument_with_a_default_counts_as_an_addition(function, is_allowed):
    old = interface.parameters_of(lambda a, b=1, *, c=2: None)
    assert extends(interface.parameters_of(function), old) == is_allowed
