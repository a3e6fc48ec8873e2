"""The workloads that the sparse ops share, and their operands in our form and the peers'."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

import torchcsr as tc
from benchmarks import matrices
from benchmarks.case import Case, Cases, Contender, Peers, Setting
from benchmarks.matrices import Clustered, Core, Grid, Matrix, Pruned, TwoHops, Uniform

# Beyond these, a dense peer would take most of the memory or most of the run.
MAX_DENSE_ELEMENTS = {"cpu": 2**27, "cuda": 2**31}
MAX_DENSE_PRODUCTS = {"cpu": 2**34, "cuda": 2**38}


@dataclass(frozen=True)
class Workload:
    matrix: Matrix
    width: int | None = None
    heads: int = 1  # Each head has its own values.
    batch: int = 1  # The items of a batch share theirs.
    dtype: torch.dtype = torch.float32

    def __str__(self) -> str:
        parts = (
            self.matrix,
            self.width,
            self.heads > 1 and f"heads{self.heads}",
            self.batch > 1 and f"batch{self.batch}",
            self.dtype != torch.float32 and str(self.dtype).removeprefix("torch."),
        )
        return "/".join(str(part) for part in parts if part)


GRAPHS = (Workload("pubmed", 64), Workload("github", 128), Workload("powerlaw", 128))
PRUNED = tuple(Workload(name, 256) for name in matrices.PRUNED)
MASKS = tuple(Workload(name, 64, heads=4) for name in matrices.MASKS)
MAIN = GRAPHS + PRUNED + MASKS
# Denser graphs, whose operands fit the last-level cache.
DENSER_GRAPHS = (
    Workload(Core("github", 5000), 128),
    Workload(Core("github", 12_000), 200),
    Workload(Core("github", 22_000), 64),
    Workload(Core("github", 22_000), 100),
    Workload(Core("condmat", 8000), 128),
    Workload(TwoHops("pubmed"), 128),
)
# Other sizes, degrees and locality, which check the choices that the kernels make.
GENERATED_GRAPHS = (
    Workload(Uniform(2000, 16), 128),
    Workload(Uniform(10_000, 64), 64),
    Workload(Uniform(50_000, 3), 96),
    Workload(Uniform(50_000, 16), 64),
    Workload(Uniform(500_000, 8), 32),
    Workload(Clustered(60_000, 24, 1000), 128),
    Workload(Grid(300), 64),
)
SWEEP = (
    *(Workload(name, d) for name in ("pubmed", "ffn_up_90") for d in (1, 7, 16, 33, 100, 512)),
    Workload("pubmed", 8, heads=8),
    Workload("condmat", 32, heads=4),
    Workload("pubmed", 8, batch=8),
    Workload("pubmed", 16, batch=8),
    Workload("ffn_down_90", 64, batch=8),
    Workload("pubmed", 64, dtype=torch.bfloat16),
    Workload("github", 128, dtype=torch.bfloat16),
    Workload("ffn_up_90", 256, dtype=torch.bfloat16),
    Workload("cora", 16),
    Workload("cora", 64),
)
# From 0.1% to 90% of each row.
DENSITIES = tuple(
    Workload(Uniform(1000, per_row), 256)
    for per_row in (1, 3, 10, 20, 50, 100, 200, 300, 500, 700, 900)
)

# For GPUs alone.
LARGE = Workload("large", 128)
HALF_GRAPHS = tuple(
    replace(workload, dtype=dtype)
    for dtype in (torch.float16, torch.bfloat16)
    for workload in (*GRAPHS, LARGE)
)
# These are full and wide enough for tensor cores, by the thresholds of csrc/cuda/tuning.h.
TILED = tuple(Workload(Pruned(4096, zeros), 1024, dtype=torch.bfloat16) for zeros in (50, 70, 90))


class Operands:
    """A workload's random inputs.

    The sparse peers take one matrix only. They get heads as the blocks of a block diagonal, and a
    batch side by side in the dense operand, at no cost in their time.
    """

    def __init__(self, workload: Workload, setting: Setting) -> None:
        self.workload, self.device = workload, setting.device
        matrix = matrices.load(workload.matrix, setting.data)
        self.m, self.n = matrix.shape
        self.nnz = int(matrix.nnz)
        self.width = workload.width or 1
        self.offsets = torch.from_numpy(matrix.indptr).to(self.device, torch.int32)
        self.indices = torch.from_numpy(matrix.indices).to(self.device, torch.int32)
        self.pattern = tc.Pattern(self.offsets, self.indices, (self.m, self.n))
        self.head_shape = (workload.heads,) if workload.heads > 1 else ()
        self._generator = torch.Generator(self.device).manual_seed(0)
        self.values = self._random(*self.head_shape, self.nnz)

    def _random(self, *shape: int) -> Tensor:
        numbers = torch.randn(shape, generator=self._generator, device=self.device)
        return numbers.to(self.workload.dtype)

    def features(self, rows: int) -> Tensor:
        """A new dense operand, [..., rows, width]."""
        batch = self.workload.batch
        return self._random(*((batch,) if batch > 1 else self.head_shape), rows, self.width)

    def flat(self, features: Tensor) -> Tensor:
        """A dense operand or result as the matrix that the sparse peers use."""
        if self.workload.batch > 1:
            return features.transpose(0, 1).flatten(1)
        return features.flatten(0, -2)

    @property
    def flat_shape(self) -> tuple[int, int]:
        return self.workload.heads * self.m, self.workload.heads * self.n

    def flat_structure(self, index_type: torch.dtype = torch.int64) -> tuple[Tensor, Tensor]:
        """The offsets and indices of the block diagonal."""
        head = torch.arange(self.workload.heads, device=self.device, dtype=index_type)[:, None]
        ends = (self.offsets[1:] + head * self.nnz).flatten()
        return torch.cat([ends.new_zeros(1), ends]), (self.indices + head * self.n).flatten()

    @functools.cached_property
    def flat_rows(self) -> Tensor:
        """Each entry's row in the block diagonal."""
        return torch.repeat_interleave(self.flat_structure()[0].diff())

    def csr(self, index_type: torch.dtype) -> Tensor:
        return torch.sparse_csr_tensor(
            *self.flat_structure(index_type),
            self.values.flatten(),
            self.flat_shape,
            check_invariants=False,
        )

    @property
    def dense_fits(self) -> bool:
        elements = self.workload.heads * self.m * self.n
        return (
            elements <= MAX_DENSE_ELEMENTS[self.device.type]
            and elements * self.workload.batch * self.width <= MAX_DENSE_PRODUCTS[self.device.type]
        )

    @functools.cached_property
    def places(self) -> Tensor:
        """Each entry's position in the flattened dense matrices."""
        return self.flat_rows * self.n + self.indices.repeat(self.workload.heads)

    def dense(self) -> Tensor:
        return self.values.new_zeros(*self.head_shape, self.m, self.n).put_(
            self.places, self.values
        )

    def product(self, ours: Contender, peers: Peers, passes: int = 1) -> Case:
        """The case of an op that makes `passes` products like spmm or sddmm."""
        lanes = self.workload.heads * self.workload.batch * self.width
        elements = self.values.numel() + (self.m + self.n) * lanes
        # Fused, the forward and the two gradients touch everything twice.
        traffic = min(passes, 2) * elements * self.values.itemsize
        return Case(
            ours,
            peers,
            self.workload.dtype,
            traffic=traffic + self.offsets.nbytes + self.indices.nbytes,
            flops=passes * 2 * self.nnz * lanes,
            density=self.nnz / (self.m * self.n),
            has_plan=True,
        )


def cases(prefix: str, build: Callable[[Operands], Case], workloads: Iterable[Workload]) -> Cases:
    def build_from(workload: Workload, setting: Setting) -> Case:
        return build(Operands(workload, setting))

    return {f"{prefix}/{w}": functools.partial(build_from, w) for w in workloads}
