"""The speeds that torchcsr aims for, and how a run is held to them."""

import re
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from benchmarks.case import DENSE
from benchmarks.measure import Result
from benchmarks.ops.attention import FLEX, UNFUSED
from benchmarks.threads import COMPUTE_BOUND

# Where a peer takes under SMALL_SECONDS, a ratio says little, and we must be within SLACK_SECONDS.
# A replayed graph has none of the host's overhead.
SMALL_SECONDS, SLACK_SECONDS = {"cpu": 200e-6, "cuda": 10e-6}, 20e-6
# Above this density a dense product is expected to win.
MAX_DENSITY = 0.3


@dataclass(frozen=True)
class Baseline:
    """The time that ours is divided into, or None where it does not apply."""

    label: str
    seconds: Callable[[Result], float | None]
    spares_small_cases: bool = True  # Holds them to SLACK_SECONDS, and not to a ratio.


def _fastest(label: str, accept: Callable[[str], bool]) -> Baseline:
    return Baseline(label, lambda r: r.peers[name] if (name := r.fastest(accept)) else None)


def _peer(prefix: str) -> Baseline:
    return _fastest(prefix, lambda name: name.startswith(prefix))


def _budget(microseconds: int) -> Baseline:
    return Baseline(
        f"a budget of {microseconds} µs", lambda r: microseconds * 1e-6, spares_small_cases=False
    )


def _dense_unless_crowded(result: Result) -> float | None:
    return result.peers.get(DENSE) if (result.density or 0) <= MAX_DENSITY else None


FASTEST = _fastest("fastest peer", lambda name: True)
# For an op that is repeated so often that microseconds count.
FASTEST_AT_ANY_SIZE = replace(FASTEST, spares_small_cases=False)
FASTEST_SPARSE = _fastest("fastest sparse peer", lambda name: name != DENSE)
FASTEST_EAGER = _fastest("fastest uncompiled peer", lambda name: name != FLEX)
DENSE_PEER = Baseline(f"dense, up to {MAX_DENSITY:.0%} density", _dense_unless_crowded)
FLOOR = Baseline("copy bandwidth", lambda r: r.floor, spares_small_cases=False)


@dataclass(frozen=True)
class Target:
    """The least geometric mean and worst case of the baseline's time over ours."""

    label: str
    cases: str  # A regular expression for the start of their names.
    baseline: Baseline
    mean: float | None = None
    worst: float | None = None

    def covers(self, case: str) -> bool:
        return bool(re.match(self.cases, case))


def _main(op: str, mean: float, worst: float) -> Target:
    return Target(op, f"{op}/", FASTEST, mean, worst)


def _sweeps(*ops: str) -> list[Target]:
    return [
        Target(f"{op} sweeps", f"(sweep|density)/{op}/", baseline, worst=0.9)
        for op in ops
        for baseline in (FASTEST_SPARSE, DENSE_PEER)
    ]


_ON_GRAPHS = r"/(pubmed|github|powerlaw|large)/\d+"
TARGETS = {
    "cpu": [
        _main("spmm", 1.6, 1.05),
        Target("spmm on denser graphs", "denser/spmm/", FASTEST, 1.3, 1),
        Target("spmm on generated graphs", "generated/spmm/", FASTEST, worst=1),
        Target("spmv", "spmv/", FASTEST_AT_ANY_SIZE, 1.1, 0.9),
        _main("spmm_grad", 3.3, 2),
        _main("sddmm", 2.1, 1.5),
        _main("softmax", 15, 8),
        _main("transpose", 1.2, 0.9),
        Target("large transposes", "transpose/(github|powerlaw|ffn_up_70|window)", FASTEST, 1.4, 1),
        _main("structure", 1.5, 0.8),
        _main("spgemm/new", 2.5, 1.5),
        Target("spgemm/known", "spgemm/known/", FASTEST, mean=5),
        _main("scatter_add", 1.5, 1),
        Target("attention", "attention/", FASTEST_EAGER, 3.5, 1.8),
        Target(
            "attention with heads", r"(sweep/)?attention/\w+/64/heads\d$", FASTEST_EAGER, 4, 2.2
        ),
        Target("attention on masks", "attention/", _peer(FLEX), worst=1),
        _main("attention_grad", 6, 4),
        Target("attention on the window", "attention/window/", _peer(DENSE), worst=6),
        Target("indexed_attention", "indexed_attention/", FASTEST, mean=15),
        Target("a top-k autoencoder", "topk_matmul/", FASTEST, mean=2.5),
        *(
            Target(
                f"packed_linear, {n} tokens", rf"packed_linear/.*/tokens{n}$", FASTEST, worst=ratio
            )
            for n, ratio in ((1, 1.5), (8, 1.2), (200, 0.8))
        ),
        *(
            Target(f"steps, {how}", f"step/{how}/", FASTEST, worst=1)
            for how in ("fixed", "changing")
        ),
        *_sweeps("attention", "attention_grad", "indexed_attention"),
        *_sweeps("spmm", "spmm_grad", "sddmm", "softmax", "transpose", "scatter_add"),
        Target(
            "two threads, compute-bound",
            f"threads/({'|'.join(COMPUTE_BOUND)})",
            _peer("one thread"),
            worst=1.7,
        ),
        Target("call overhead", "overhead/no_grad", _budget(20), worst=1),
        Target("call overhead with grad", "overhead/grad", _budget(45), worst=1),
    ],
    "cuda": [
        Target("spmm on graphs", f"spmm{_ON_GRAPHS}$", _peer("csr @ x"), mean=1.7),
        Target("spmm on graphs, 16 bits", f"spmm{_ON_GRAPHS}/b?float16", _peer("csr @ x"), mean=2),
        # It has no 16-bit kernel to compare with.
        Target("sddmm", "sddmm/(?!.*float16)", _peer("sampled_addmm"), mean=2),
        Target("softmax beyond the cache", "softmax/(large|window/heads(16|32))", FLOOR, worst=0.7),
        Target("one_hot, two_hot", "(one|two)_hot/", FLOOR, worst=0.7),
        Target("scatter_add", "scatter_add/(?!.*hot)", _peer("index_add"), mean=1),
        Target("scatter_add, one hot bin", "scatter_add/.*hot", _peer("index_add"), worst=3),
        Target("attention_grad on graphs", f"attention_grad{_ON_GRAPHS}", _peer(UNFUSED), mean=3),
        Target("attention on windows", "tiles/attention/", _peer(FLEX), worst=0.5),
        Target("attention_grad on windows", "tiles/attention_grad/", _peer(FLEX), worst=0.5),
    ],
}


@dataclass(frozen=True)
class Verdict:
    target: Target
    ratios: dict[str, float]  # By case, where a ratio applies.
    lags: dict[str, float]  # By case, for the small ones: our seconds less the peer's.

    @property
    def mean(self) -> float | None:
        return statistics.geometric_mean(self.ratios.values()) if self.ratios else None

    @property
    def met(self) -> bool:
        return (
            (self.mean is None or self.mean >= (self.target.mean or 0))
            and all(ratio >= (self.target.worst or 0) for ratio in self.ratios.values())
            and all(lag <= SLACK_SECONDS for lag in self.lags.values())
        )


def judge(target: Target, results: Iterable[Result]) -> Verdict | None:
    """None if the run has no case that the target speaks of."""
    ratios, lags = {}, {}
    for result in results:
        seconds = target.baseline.seconds(result)
        if seconds is None or not target.covers(result.name):
            continue
        if target.baseline.spares_small_cases and seconds <= SMALL_SECONDS[result.device]:
            lags[result.name] = result.seconds - seconds
        else:
            ratios[result.name] = seconds / result.seconds
    return Verdict(target, ratios, lags) if ratios or lags else None
