"""Installs the last commit in every way that a user can, each time into a new environment.

build     makes an sdist, and a manylinux wheel from it, in build/release-check/dist
wheel     installs that one wheel under each torch that is supported, with no compiler
sdist     builds and installs the sdist under the oldest torch
git       builds and installs a git+file:// URL under the newest
isolated  installs with plain `pip install .`, which builds with a torch of its own
old       expects a clear message from a torch that is too old, at import and at a build
tests     runs the op tests on the wheel under each torch
cuda      builds the CUDA wheel under the oldest torch, reads its machine code, and installs it
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

from tools.stages import ROOT, Stages, output, run

OLDEST, USUAL, NEWEST = SUPPORTED = ("2.11.0", "2.13.0", "2.14.1")
TOO_OLD = "2.6.0"  # It lacks some of the names that the package imports.

WORK = ROOT / "build/release-check"
DIST, CUDA_DIST = WORK / "dist", WORK / "cuda-dist"
PIP = ("-m", "pip", "--quiet")
FROM_SOURCE = ("--no-build-isolation", "--no-cache-dir")


def site_packages(environment: Path) -> Path:
    scheme = {"base": str(environment)}
    return Path(sysconfig.get_path("purelib", "posix_prefix", scheme))


def prerequisites(torch: str) -> Path:
    """An environment with just what the README says to install first. It is kept for next time."""
    folder = WORK / f"torch-{torch}-{sys.implementation.cache_tag}"
    if not (folder / "ready").exists():
        run(sys.executable, "-m", "venv", folder)
        packages = (f"torch=={torch}", "numpy", "setuptools>=77", "ninja")
        run(folder / "bin/python", *PIP, "install", "--no-compile", *packages)
        (folder / "ready").touch()
    return folder


class Environment:
    """A new one, outside the checkout. It borrows the prerequisites, which take gigabytes."""

    def __init__(self, torch: str) -> None:
        lender = prerequisites(torch)
        self.folder = Path(tempfile.mkdtemp(dir=scratch))
        self.python = self.folder / "bin/python"
        self.path = os.pathsep.join([f"{self.folder}/bin", f"{lender}/bin", os.environ["PATH"]])
        run(sys.executable, "-m", "venv", "--without-pip", self.folder)
        (site_packages(self.folder) / "prerequisites.pth").write_text(str(site_packages(lender)))

    def run(self, *arguments: str | Path, cwd: Path | None = None) -> None:
        run(self.python, *arguments, cwd=cwd or self.folder, PATH=self.path)

    def install(self, *arguments: str | Path) -> "Environment":
        self.run(*PIP, "install", *arguments)
        return self

    def check(self) -> None:
        self.run("-m", "torchcsr")

    def expect_failure(self, arguments: Sequence[str | Path], message: str) -> None:
        command = [self.python, *arguments]
        result = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        if result.returncode == 0 or message not in result.stderr:
            raise SystemExit(f"{result.stderr}expected this to fail with {message!r}")


def clone() -> Path:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    run("git", "clone", "--quiet", ROOT, folder)
    return folder


def built(pattern: str, folder: Path = DIST) -> Path:
    if not (paths := list(folder.glob(pattern))):
        raise SystemExit(f"{folder} has no {pattern}; run the stage build first")
    return paths[0]


def build_wheel(torch: str, out: Path, *options: str) -> None:
    """What `make wheel` does."""
    shutil.rmtree(out, ignore_errors=True)
    source = clone()
    builder = Environment(torch).install("auditwheel", "build", "patchelf")
    builder.run("-m", "tools.wheel", f"--out={out}", *options, cwd=source)
    tracked = output("git", "-C", source / "pkg", "ls-files").splitlines()
    with zipfile.ZipFile(built("*manylinux*.whl", out)) as archive:
        if missing := set(tracked) - set(archive.namelist()):
            raise SystemExit(f"the wheel lacks {', '.join(sorted(missing))}")


def without_compiler(torch: str, wheel: Path) -> Environment:
    """Installs and checks a wheel where no program can be found."""
    environment = Environment(torch)
    environment.path = str(environment.folder / "bin")
    environment.install("--only-binary=:all:", wheel).check()
    return environment


def build() -> None:
    build_wheel(USUAL, DIST)


def wheel() -> None:
    for torch in SUPPORTED:
        without_compiler(torch, built("*.whl"))


def sdist() -> None:
    Environment(OLDEST).install(*FROM_SOURCE, built("*.tar.gz")).check()


def git() -> None:
    Environment(NEWEST).install(*FROM_SOURCE, f"git+{ROOT.as_uri()}").check()


def isolated() -> None:
    Environment(OLDEST).install(clone()).check()


def old() -> None:
    message = f"torchcsr needs torch 2.11 or newer, and this is torch {TOO_OLD}"
    environment = Environment(TOO_OLD)
    environment.expect_failure([*PIP, "install", "--no-deps", *FROM_SOURCE, clone()], message)
    environment.install("--no-deps", built("*.whl")).expect_failure(["-m", "torchcsr"], message)


def tests() -> None:
    source = clone()
    for torch in SUPPORTED:
        environment = Environment(torch).install(built("*.whl"), "hypothesis", "pytest", "scipy")
        code = "from torchcsr._core import native; print(native.instruction_set())"
        backends = (f"--backend={output(environment.python, '-c', code)}", "--backend=none")
        print(f"torch {torch}", flush=True)
        environment.run("-m", "pytest", "-q", *backends, "tests/ops", "tests/tensor", cwd=source)


def cuda() -> None:
    build_wheel(OLDEST, CUDA_DIST, "--cuda")
    source = clone()
    for torch in SUPPORTED:
        environment = without_compiler(torch, built("*.whl", CUDA_DIST))
        if output(environment.python, "-c", "import torch; print(torch.version.cuda or '')"):
            environment.run("-m", "tools.registered", cwd=source)
    reader = Environment(OLDEST).install(built("*.whl", CUDA_DIST))
    package = f"--package={site_packages(reader.folder)}"
    reader.run("-m", "tools.cuda_check", "code", package, cwd=source)


if __name__ == "__main__":
    stages = Stages(__doc__, build, wheel, sdist, git, isolated, old, tests, cuda)
    names = stages.parser.parse_args().stages
    os.environ.pop("PYTHONPATH", None)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each process would compile torch anew.
    with tempfile.TemporaryDirectory() as scratch:
        # pip builds in temporary folders. Where there is ccache, they then share their objects.
        os.environ.update(TMPDIR=scratch, CCACHE_BASEDIR=scratch)
        stages.run(names)
