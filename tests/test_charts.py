"""The charts show the figures of the run that they are given."""

import pytest

from benchmarks import charts, report, targets
from benchmarks.case import DENSE
from benchmarks.measure import Result

PREFIXES = {
    "spmm on denser graphs": "denser/spmm",
    "steps, fixed": "step/fixed",
    "steps, changing": "step/changing",
}


@pytest.fixture
def run():
    results = [
        Result(f"{PREFIXES.get(op, op)}/case", 1e-3, {"peer": (2 + index) * 1e-3}, floor=1e-4)
        for index, op in enumerate(charts.LABELS)
    ] + [
        Result(f"density/{op}/{density}", density, {"peer": 0.3, DENSE: 0.2}, 1e-4, None, density)
        for op in charts.DENSITY_OPS
        for density in (0.01, 0.5)
    ]
    verdicts = filter(None, (targets.judge(target, results) for target in targets.TARGETS["cpu"]))
    return report.record({}, results, list(verdicts), [])


def test_each_bar_ends_at_its_ops_speed_up(run):
    (axes,) = charts.speed_ups(run).axes
    ends = [bar.get_x() + bar.get_width() for bar in axes.patches]
    assert ends == pytest.approx([2 + index for index in range(len(charts.LABELS))])


def test_dense_is_not_taken_for_a_sparse_peer(run):
    for axes in charts.densities(run).axes:
        milliseconds = {line.get_label(): list(line.get_ydata()) for line in axes.lines}
        assert milliseconds == {
            "torchcsr": [10, 500],
            "fastest sparse peer": [300, 300],
            "dense": [200, 200],
        }
