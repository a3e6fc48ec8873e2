"""The structures that are measured: real ones, their generated stand-ins, and attention masks."""

import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import scipy.io
from scipy.sparse import csr_array, diags_array, kronsum
from scipy.special import ndtri

QUANTILES = (0, 0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99, 0.999, 1)
TOKENS, WINDOW, GLOBAL_TOKENS = 4096, 256, 16
MOLECULES, ATOMS, RINGS = 256, 26, 3


@dataclass(frozen=True)
class Profile:
    """What a stand-in takes from a real matrix. Entry counts are given at QUANTILES."""

    shape: tuple[int, int]
    nnz: int
    per_row: tuple[int, ...]
    per_column: tuple[int, ...]
    # Rows fall into this many runs of growing length, which raises the reuse of columns.
    runs: int = 1


def _graph(nodes: int, nnz: int, degrees: tuple[int, ...]) -> Profile:
    return Profile((nodes, nodes), nnz, degrees, degrees)


GRAPHS = {
    "cora": _graph(2708, 10_556, (1, 1, 1, 2, 3, 5, 7, 19, 67, 168)),
    "pubmed": _graph(19_717, 88_648, (1, 1, 1, 1, 2, 4, 12, 35, 69, 171)),
    "condmat": _graph(23_133, 186_936, (1, 1, 1, 3, 5, 9, 18, 50, 102, 280)),
    "github": _graph(37_700, 578_006, (1, 1, 1, 2, 6, 13, 30, 138, 644, 9458)),
}
# Pareto degrees with a tail exponent of 1.5. This one has no real counterpart.
POWER_LAW = _graph(170_000, 2_300_000, (5, 5, 5, 6, 7, 11, 21, 99, 460, 14_000))
# The same law, on a graph whose operands are many times a GPU's cache.
LARGE = _graph(1_000_000, 14_000_000, (5, 5, 5, 6, 7, 11, 21, 99, 460, 45_000))
PRUNED = {
    "ffn_up_70": Profile(
        (2048, 512),
        314_572,
        (1, 28, 66, 112, 167, 197, 213, 250, 316, 374),
        (12, 202, 431, 463, 483, 670, 1111, 1192, 1218, 1243),
    ),
    "ffn_up_90": Profile(
        (2048, 512),
        104_857,
        (4, 15, 38, 45, 52, 57, 64, 87, 111, 133),
        (7, 110, 160, 191, 210, 226, 240, 268, 280, 282),
    ),
    "ffn_up_98": Profile(
        (2048, 512),
        20_971,
        (0, 3, 6, 8, 10, 12, 15, 25, 34, 41),
        (0, 10, 21, 31, 41, 51, 59, 73, 107, 109),
    ),
    "ffn_down_70": Profile(
        (512, 2048),
        314_572,
        (95, 146, 218, 338, 735, 776, 804, 860, 886, 889),
        (0, 11, 117, 125, 134, 166, 228, 330, 357, 370),
        runs=4,
    ),
    "ffn_down_90": Profile(
        (512, 2048),
        104_857,
        (99, 117, 160, 182, 207, 228, 245, 271, 497, 718),
        (6, 10, 37, 45, 51, 57, 65, 101, 149, 160),
    ),
    "ffn_down_98": Profile(
        (512, 2048),
        20_971,
        (13, 15, 24, 31, 40, 48, 58, 82, 143, 179),
        (0, 1, 4, 6, 8, 11, 17, 49, 71, 100),
    ),
}


def _counts(quantiles: tuple[int, ...], size: int, total: int) -> np.ndarray:
    """`size` increasing counts that follow the quantiles and add up to `total`."""
    # On these axes a log-normal distribution is a straight line.
    ranks = ndtri((np.arange(size) + 0.5) / size)
    knots = np.quantile(ranks, QUANTILES)
    counts = np.expm1(np.interp(ranks, knots, np.log1p(quantiles)))
    # Scaling only what exceeds the least count keeps rows from becoming empty.
    least = quantiles[0]
    ends = np.cumsum(counts - least + 1e-9)
    ends = np.rint(ends * (total - least * size) / ends[-1]).astype(np.int64)
    return least + np.diff(ends, prepend=0)


def generate(profile: Profile) -> csr_array:
    """Gives each row its length, and draws its columns by their popularity, without repeats."""
    rng = np.random.default_rng(0)
    m, n = profile.shape
    runs = np.array_split(_counts(profile.per_row, m, profile.nnz), profile.runs)
    lengths = np.concatenate([rng.permutation(run) for run in runs])
    urn = np.repeat(rng.permutation(n), _counts(profile.per_column, n, profile.nnz))

    # Each round draws again for the repeats of the last. Rounds shrink fast, so none is merged into
    # the others until the end.
    rounds: list[np.ndarray] = []
    rows = np.repeat(np.arange(m), lengths)
    while rows.size:
        drawn = np.sort(rows * n + rng.choice(urn, rows.size))
        repeated = np.diff(drawn, prepend=-1) == 0
        for earlier in rounds:
            repeated |= earlier.take(earlier.searchsorted(drawn), mode="clip") == drawn
        if not repeated.all():
            rounds.append(drawn[~repeated])
        rows = drawn[repeated] // n
    places = np.sort(np.concatenate(rounds), kind="stable")
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    return csr_array((np.ones(profile.nnz, bool), places % n, offsets), profile.shape)


@dataclass(frozen=True)
class Uniform:
    """A square matrix with the same number of entries in each row, at random places."""

    size: int
    per_row: int

    def __str__(self) -> str:
        return f"{self.size}x{self.per_row}"

    def profile(self) -> Profile:
        return _graph(self.size, self.size * self.per_row, (self.per_row,) * len(QUANTILES))


@dataclass(frozen=True)
class Pruned:
    """A square matrix in which each place is empty with the same chance."""

    size: int
    percent_empty: int

    def __str__(self) -> str:
        return f"random{self.size}_{self.percent_empty}"

    def generate(self) -> csr_array:
        shape = self.size, self.size
        percents = np.random.default_rng(0).integers(100, size=shape, dtype=np.uint8)
        kept = percents >= self.percent_empty
        columns = np.flatnonzero(kept) % self.size
        offsets = np.concatenate([[0], np.cumsum(kept.sum(1))])
        return csr_array((np.ones(columns.size, bool), columns, offsets), shape)


@dataclass(frozen=True)
class Grid:
    """The five-point stencil on a square mesh."""

    side: int

    def __str__(self) -> str:
        return f"grid{self.side}"

    def generate(self) -> csr_array:
        line = diags_array([1.0, 1.0, 1.0], offsets=[-1, 0, 1], shape=(self.side, self.side))
        return csr_array(kronsum(line, line))


@dataclass(frozen=True)
class Clustered:
    """A graph in which nine edges of ten stay within a cluster of consecutive nodes."""

    size: int
    per_row: int
    cluster: int

    def __str__(self) -> str:
        return f"clustered{self.size}x{self.per_row}"

    def generate(self) -> csr_array:
        rng = np.random.default_rng(0)
        rows = np.repeat(np.arange(self.size), self.per_row)
        near = rows - rows % self.cluster + rng.integers(self.cluster, size=rows.size)
        columns = np.where(
            rng.random(rows.size) < 0.9, near, rng.integers(self.size, size=rows.size)
        )
        return _from_edges(rows, columns % self.size, self.size)


@dataclass(frozen=True)
class Core:
    """What a graph has among its best-connected nodes: it is denser, and keeps its hubs."""

    graph: str
    nodes: int

    def __str__(self) -> str:
        return f"{self.graph}_core{self.nodes}"

    def derive(self, graph: csr_array) -> csr_array:
        kept = np.sort(np.argsort(-np.diff(graph.indptr), kind="stable")[: self.nodes])
        return graph[kept][:, kept].sorted_indices()


@dataclass(frozen=True)
class TwoHops:
    """The nodes that a graph joins by two edges."""

    graph: str

    def __str__(self) -> str:
        return f"{self.graph}_two_hops"

    def derive(self, graph: csr_array) -> csr_array:
        return (graph @ graph).sorted_indices()


Matrix = str | Uniform | Pruned | Grid | Clustered | Core | TwoHops


def _from_edges(rows: np.ndarray, columns: np.ndarray, nodes: int) -> csr_array:
    return csr_array((np.ones(rows.size, bool), (rows, columns)), (nodes, nodes))


def molecules(seed: int, count: int = MOLECULES) -> csr_array:
    """A batch of chains with a few rings of six, and each bond in both directions."""
    chain = np.broadcast_to(np.arange(ATOMS - 1), (count, ATOMS - 1))
    rings = np.random.default_rng(seed).integers(ATOMS - 5, size=(count, RINGS))
    ends = np.stack([np.hstack([chain, rings]), np.hstack([chain + 1, rings + 5])])
    ends += ATOMS * np.arange(count)[:, None]
    return _from_edges(ends.ravel(), ends[::-1].ravel(), count * ATOMS)


def _window() -> csr_array:
    mask = np.tri(TOKENS, k=WINDOW, dtype=bool) & ~np.tri(TOKENS, k=-WINDOW - 1, dtype=bool)
    mask[:GLOBAL_TOKENS] = mask[:, :GLOBAL_TOKENS] = True
    return csr_array(mask)


def _scattered() -> csr_array:
    return csr_array(np.random.default_rng(0).random((TOKENS, TOKENS), np.float32) < 0.02)


MASKS = {"window": _window, "scattered": _scattered}


@functools.cache
def load(matrix: Matrix, data: Path | None) -> csr_array:
    """The structure of `matrix`, sorted and free of repeats: from `data`, or else generated."""
    if isinstance(matrix, Uniform):
        return generate(matrix.profile())
    if isinstance(matrix, Pruned | Grid | Clustered):
        return matrix.generate()
    if isinstance(matrix, Core | TwoHops):
        return matrix.derive(load(matrix.graph, data))
    if matrix in ("powerlaw", "large"):
        return generate(POWER_LAW if matrix == "powerlaw" else LARGE)
    if matrix in MASKS:
        return MASKS[matrix]()
    folder, profiles = ("graphs", GRAPHS) if matrix in GRAPHS else ("pruned", PRUNED)
    if data is None:
        return generate(profiles[matrix])
    return csr_array(scipy.io.mmread(data / folder / f"{matrix}.mtx.gz", spmatrix=False))
