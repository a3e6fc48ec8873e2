"""Builds the extension. pyproject.toml holds everything else."""

import itertools
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension
from torch.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension

CSRC = Path("csrc")
COMPILED_ONCE = CSRC / "cpu/instruction_set.cpp"  # It chooses among the builds of the others.
MODULE = CSRC / "bindings/module.cpp"
# No -march and no -ffast-math: see csrc/cpu/support/target.h, and NaN must propagate.
FLAGS = ["-std=c++20", "-O3", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden"]
FLAGS += ["-Wno-psabi"]
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
# The processor's features that each instruction set needs beyond the one before, as macros.
FEATURES: dict[str, list[str]] = {"baseline": []}
if IS_X86:
    FEATURES["avx2"] = ["__AVX2__", "__FMA__"]
    FEATURES["avx512"] = ["__AVX512F__", "__AVX512BW__", "__AVX512DQ__", "__AVX512VL__"]
    FEATURES["avx512bf16"] = ["__AVX512VBMI2__", "__AVX512BF16__"]
# Only these kernels gain from the instruction set. It takes the others from the one before.
PARTIAL_SETS = {"avx512bf16": "packed/*.cpp"}


def switch(name: str) -> str:
    if (value := os.environ.get(name, "")) not in ("", "0", "1"):
        sys.exit(f"{name} must be 0 or 1, not {value!r}")
    return value


def instruction_sets() -> list[str]:
    """All of them, or under TORCHCSR_NATIVE just the best that this processor runs."""
    if switch("TORCHCSR_NATIVE") != "1" or not IS_X86:
        return list(FEATURES)
    compiler = shlex.split(cpp_extension.get_cxx_compiler())
    macros = subprocess.check_output([*compiler, "-march=native", "-dM", "-E", "-xc++", os.devnull])
    defined = set(macros.decode().split())
    *lesser, best = itertools.takewhile(lambda name: defined >= {*FEATURES[name]}, FEATURES)
    return [lesser[-1], best] if best in PARTIAL_SETS else [best]


def files(pattern: str) -> list[str]:
    return sorted(str(path) for path in CSRC.glob(pattern))


def generated(path: Path, text: str) -> str:
    if not path.exists() or path.read_text() != text:  # Rewriting would recompile it.
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return str(path)


def include(path: Path) -> str:
    return f'#include "{path.relative_to(CSRC)}"\n'


def kernels_for_each_instruction_set() -> list[str]:
    """Writes, for each CPU kernel and instruction set, a source that includes one for the other.

    They then differ in no flag, so a single run of ninja spreads them all over the cores.
    """
    return [
        generated(
            Path("build/kernels", name, kernel.relative_to(CSRC / "cpu")),
            f"#define TORCHCSR_TARGET_{name.upper()}\n{include(kernel)}",
        )
        for kernel in sorted(set(CSRC.glob("cpu/**/*.cpp")) - {COMPILED_ONCE})
        for name in INSTRUCTION_SETS
        if kernel.match(PARTIAL_SETS.get(name, "*"))
    ]


def choice_of_instruction_set() -> str:
    """Writes the source that chooses among those, and tells it which have been left out."""
    left_out = [name for name in FEATURES if name not in INSTRUCTION_SETS]
    defines = "".join(f"#define TORCHCSR_WITHOUT_{name.upper()}\n" for name in left_out)
    return generated(Path("build/instruction_set.cpp"), defines + include(COMPILED_ONCE))


def all_bindings(backend: str) -> str:
    """Writes one source for them all, since most of the time for each goes to torch's headers."""
    bindings = {*CSRC.glob("bindings/*.cpp"), *CSRC.glob(f"bindings/{backend}/*.cpp")} - {MODULE}
    return generated(Path(f"build/{backend}_bindings.cpp"), "".join(map(include, sorted(bindings))))


def cpu_extension() -> Extension:
    extension: Extension = CppExtension(
        "torchcsr._C",
        sources=[all_bindings("cpu"), str(MODULE), choice_of_instruction_set()],
        depends=files("**/*.h") + files("**/*.cpp"),
        include_dirs=[str(CSRC.resolve())],
        extra_compile_args=FLAGS,
        py_limited_api=True,
    )
    extension.libraries = ["torch_cpu"]  # Where the stable ABI lives.
    return extension


def find_toolkit() -> Path | None:
    """Asks nvcc where it lives: torch guesses from its path, wrongly if that is a wrapper."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = f"{home}/bin/nvcc" if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    if not shutil.which(nvcc):
        return None
    steps = subprocess.getoutput(shlex.join([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull]))
    folders = [*map(Path, re.findall(r"_HERE_=(.+)", steps)), Path(nvcc).parent]
    # A distribution's toolkit keeps nvcc apart from its headers, which are then in /usr.
    homes = [folder.parent for folder in folders]
    return next((home for home in homes if (home / "include/cuda_runtime.h").exists()), homes[-1])


def why_no_cuda() -> str | None:
    """What stands in the way of the CUDA kernels. If nothing does, points torch at the toolkit."""
    if switch("TORCHCSR_CUDA") == "0":
        return "TORCHCSR_CUDA was 0"
    if not torch.version.cuda:
        return f"PyTorch {torch.__version__} is not a CUDA build"
    if not (toolkit := find_toolkit()):
        return "nvcc was not found; put it on the PATH, or set CUDA_HOME"
    banner = subprocess.getoutput(shlex.join([f"{toolkit}/bin/nvcc", "--version"]))
    release = re.search(r"release ((\d+)\.\d+)", banner)
    if not release:
        return f"nvcc did not give its version: {banner}"
    if release[2] != torch.version.cuda.split(".")[0]:
        return f"nvcc is from CUDA {release[1]}, but PyTorch is built for {torch.version.cuda}"
    if not os.environ.get("TORCH_CUDA_ARCH_LIST") and not torch.cuda.is_available():
        return "no GPU was visible, and TORCH_CUDA_ARCH_LIST was not set"
    cpp_extension.CUDA_HOME = str(toolkit)
    return None


def cuda_architectures() -> str:
    """Those that torch has nvcc compile for."""
    if (listed := os.environ.get("TORCH_CUDA_ARCH_LIST")) and listed != "native":
        return listed
    visible = {torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}
    return " ".join(f"{major}.{minor}" for major, minor in sorted(visible))


def cuda_extension() -> Extension:
    extension: Extension = CUDAExtension(
        "torchcsr._cuda",
        sources=[all_bindings("cuda"), *files("cuda/**/*.cu")],
        include_dirs=[str(CSRC.resolve())],
        extra_compile_args={
            "cxx": [*FLAGS, '-DTORCHCSR_BACKEND="bindings/backend_cuda.h"'],
            # Kernels fuse with std::fma. Left to choose, nvcc rounds two variants differently.
            "nvcc": ["-std=c++20", "-O3", "--fmad=false", "-Xcompiler=-fvisibility=hidden"],
        },
        py_limited_api=True,
    )
    extension.libraries = ["torch_cpu", "torch_cuda", "cudart"]
    return extension


class Build(BuildExtension):
    def finalize_options(self) -> None:
        super().finalize_options()
        # pip would use a new folder each time, and every install would start from nothing.
        self.build_temp = f"build/objects-{sys.implementation.cache_tag}"

    def build_extension(self, extension: Extension) -> None:
        if extension.name == "torchcsr._C":
            # Without Python's headers in their command, all environments share these objects.
            python_headers, self.compiler.include_dirs = self.compiler.include_dirs, []
            extension.extra_objects += self.compiler.compile(
                kernels_for_each_instruction_set(),
                output_dir=f"{self.build_temp}/kernels",
                include_dirs=[str(CSRC.resolve())],
                extra_postargs=[*FLAGS],
            )
            self.compiler.include_dirs = python_headers
        else:  # It shares sources with _C, but not their objects. ninja knows what is out of date.
            self.build_temp, self.force = f"{self.build_temp}/cuda", True
        super().build_extension(extension)

    def run(self) -> None:
        super().run()
        libraries = [Path(self.get_ext_fullpath(each.name)) for each in self.extensions]
        # Python would import what an earlier build left under another suffix in place of these.
        for stale in set(libraries[0].parent.glob("_*.so")) - set(libraries):
            stale.unlink()
        record = libraries[0].with_name("_cuda.json")
        facts = {"torch": torch.__version__, "version": torch.version.cuda, "obstacle": OBSTACLE}
        if not OBSTACLE:
            facts["architectures"] = cuda_architectures()
        record.write_text(json.dumps(facts))


if sys.platform == "win32":
    sys.exit("torchcsr needs the vector extensions of GCC or Clang. On Windows, build it in WSL.")
if torch.__version__ < "2.11.0.dev0":  # pip does not check this without build isolation.
    sys.exit(f"torchcsr needs torch 2.11 or newer, and this is torch {torch.__version__}")

INSTRUCTION_SETS = instruction_sets()
OBSTACLE = why_no_cuda()
if OBSTACLE and os.environ.get("TORCHCSR_CUDA") == "1":
    sys.exit(f"TORCHCSR_CUDA is 1, but the CUDA kernels cannot be built: {OBSTACLE}")
if OBSTACLE and torch.version.cuda and os.environ.get("TORCHCSR_CUDA") != "0":
    warnings.warn(f"building torchcsr for the CPU alone: {OBSTACLE}", stacklevel=1)

setup(
    ext_modules=[cpu_extension()] if OBSTACLE else [cpu_extension(), cuda_extension()],
    cmdclass={"build_ext": Build},
    options={
        "bdist_wheel": {"py_limited_api": "cp310"},
        # Tells the wheel with the CUDA kernels from the one without.
        "egg_info": {"tag_build": os.environ.get("TORCHCSR_VERSION_SUFFIX", "")},
    },
)
