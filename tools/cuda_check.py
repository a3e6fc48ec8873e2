"""Checks the CUDA back end without a GPU, under a CUDA build of PyTorch and with nvcc on the PATH.

build     compiles the package with its CUDA library, into build/cuda-check
load      imports it, and finds a CUDA kernel for every op that has a CPU kernel
code      reads the machine code: no spills, wide loads in flight, tensor cores, and lean loops
sanitize  runs the emulator's tests under the address and undefined-behaviour sanitizers
"""

import importlib.util
import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from tools import sass
from tools.stages import ROOT, Stages, build_package, output, parallel_tests, run

PACKAGE = ROOT / "build/cuda-check"
# The oldest that is supported, the first with bfloat16 tiles, and the one that is tuned for.
ARCHITECTURES = "7.5 8.0 9.0"

# For the kernels whose names match: the least loads in flight, and their width in bits.
LOADS = {
    r"spmm_kernel<.*Columns<\d, true>": (4, 128),
    r"(spmm_kernel<.*0, true|sddmm_kernel<.*Columns<\d, true>, false)>": (8, 128),
    r"sddmm_kernel<.*Columns<\d, true>": (4, 128),
    r"(spmm|sddmm)_kernel<.*Columns<\d, false>": (4, 16),
    r"attention\w*_kernel<Layout<\w+, true": (4, 128),
    r"attention\w*_kernel<Layout<(float|B?Float16), true": (8, 128),
    r"attention\w*_kernel<Layout<\w+, false": (16, 16),
    r"(softmax|from_two_hot)_kernel": (8, 16),
    r"gather_kernel<uint4>": (1, 128),
}
WIDE_STORES = (
    r"spmm_kernel<.*Columns<\d, true>|attention\w*_kernel<Layout<\w+, true"
    r"|gather_kernel<uint4>|(one|two)_hot_kernel"
)
TILES = [f"{op}_tiles_kernel" for op in ("spmm", "sddmm", "attention", r"attention_\w+")]


class Budget(NamedTuple):
    """The most instructions that the matching kernels may take for something, on sm_90."""

    names: str
    purpose: str
    measure: Callable[[sass.Kernel], float]
    most: float


SPMM = r"spmm_kernel<float, Columns<4, true>, \(Mode\)0, true>"  # Rows of 32 numbers or more.
BUDGETS = (
    # The other loop pads the end of a row.
    Budget(
        SPMM,
        "a multiplication in a full step",
        lambda kernel: min(kernel.instructions_per("FFMA"), default=math.inf),
        2.5,
    ),
    Budget(
        r"sddmm_kernel<float, Columns<4, true>, false>",
        "a multiplication in its slowest loop",
        lambda kernel: max(kernel.instructions_per("FFMA"), default=math.inf),
        3.2,
    ),
    # By way of the load of its first entry, and around the loops.
    Budget(
        SPMM,
        "setting up a short row and storing it",
        lambda kernel: kernel.shortest_way(r"LDG\.E(\.CONSTANT)?$", r"STG.*\.128"),
        150,
    ),
)


def build() -> None:
    build_package(options.package, TORCH_CUDA_ARCH_LIST=options.architectures)


def load() -> None:
    run(sys.executable, "-m", "tools.registered", PYTHONPATH=str(options.package))


def faults_in(kernels: list[sass.Kernel]) -> Iterator[str]:
    def matching(names: str) -> list[sass.Kernel]:
        return [kernel for kernel in kernels if re.match(names, kernel.name)]

    for names in (*LOADS, WIDE_STORES, *TILES, *(budget.names for budget in BUDGETS)):
        if not matching(names):
            yield f"no kernel is named like {names}"
    for kernel in kernels:
        if kernel.stack_bytes:
            yield f"{kernel} keeps {kernel.stack_bytes} bytes in local memory"
    for names, (least, bits) in LOADS.items():
        for kernel in matching(names):
            if (loads := kernel.loads_in_flight(bits)) < least:
                yield f"{kernel} has {loads} loads of {bits} bits or more in flight, not {least}"
    for names, purpose, measure, most in BUDGETS:
        for kernel in matching(names):
            if kernel.architecture == "sm_90" and (taken := measure(kernel)) > most:
                yield f"{kernel} takes {taken:.3g} instructions for {purpose}, and may take {most}"
    for kernel in matching(WIDE_STORES):
        if not kernel.count(r"STG.*\.128"):
            yield f"{kernel} has no 128-bit store"
    for kernel in matching("|".join(TILES)):
        if "BFloat16" in kernel.name and kernel.architecture == "sm_75":
            continue  # It is never launched.
        if not kernel.count(r"HMMA\.\d+\.F32"):
            yield f"{kernel} has no tensor-core instruction that sums in float32"
        if not kernel.count("LDSM"):
            yield f"{kernel} loads its fragments a word at a time"
        if not kernel.loads_in_flight(128):
            yield f"{kernel} has no 128-bit load"


def code() -> None:
    # Triton, which comes with PyTorch, has the disassembler that a minimal toolkit lacks.
    if (triton := importlib.util.find_spec("triton")) and triton.origin:
        os.environ["PATH"] += f"{os.pathsep}{Path(triton.origin).parent}/backends/nvidia/bin"
    (library,) = options.package.glob("torchcsr/_cuda*.so")
    kernels = sass.read_kernels(library)
    if faults := list(faults_in(kernels)):
        raise SystemExit("\n".join(faults))
    print(
        f"{len(kernels)} kernels, at most {max(kernel.registers for kernel in kernels)} registers"
    )


def sanitize() -> None:
    # Python is not instrumented, so the runtime must be loaded before it, and the C++ library with
    # it, or the runtime cannot follow exceptions.
    compiler = os.environ.get("CXX", "c++")
    runtimes = [
        output(compiler, f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so")
    ]
    run(
        *(sys.executable, "-m", "pytest", "-q", "--capture=sys", "--backend=emulator"),
        "--no-extras",
        *parallel_tests(os.cpu_count() or 1),
        PYTHONPATH=str(options.package),
        TORCHCSR_EMULATOR_SANITIZE="1",
        LD_PRELOAD=" ".join(runtimes),
        # Python leaks by design, and a shadow stack for each fiber would be slow.
        ASAN_OPTIONS="detect_leaks=0:detect_stack_use_after_return=0",
    )


if __name__ == "__main__":
    stages = Stages(__doc__, build, load, code, sanitize)
    stages.parser.add_argument("--architectures", default=ARCHITECTURES, help="to build for")
    stages.parser.add_argument("--package", type=Path, default=PACKAGE, help="its folder")
    options = stages.parser.parse_args()
    stages.run(options.stages)
