"""Builds a manylinux wheel, with the torch and the compiler that are at hand.

It needs the packages auditwheel, build and patchelf, which `make wheel` installs.
"""

import argparse
import os
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

from tools.stages import ROOT, run

# With PTX, which the driver compiles for any later card.
CUDA_ARCHITECTURES = "7.5 8.0 8.6 8.9 9.0+PTX"
# torch has loaded these by the time that torchcsr is imported. Copies would have their own threads,
# allocators and operators.
TORCHS_LIBRARIES = ("libtorch_cpu.so", "libtorch_cuda.so", "libcudart.so.*")


def cuda_variables() -> dict[str, str]:
    import torch

    if not torch.version.cuda:
        raise SystemExit(f"--cuda needs a CUDA build of torch, and this is {torch.__version__}")
    return {
        "TORCHCSR_CUDA": "1",
        "TORCH_CUDA_ARCH_LIST": CUDA_ARCHITECTURES,
        "TORCHCSR_VERSION_SUFFIX": f"+cu{torch.version.cuda.split('.')[0]}",
    }


def repair(wheel: Path, out: Path) -> Path:
    """Has auditwheel tag the wheel with the oldest manylinux that it runs on."""
    with tempfile.TemporaryDirectory() as folder:
        exclusions = [f"--exclude={library}" for library in TORCHS_LIBRARIES]
        run("auditwheel", "repair", *exclusions, f"--wheel-dir={folder}", wheel)
        (repaired,) = Path(folder).glob("*.whl")
        with zipfile.ZipFile(repaired) as archive:
            if bundled := [name for name in archive.namelist() if ".libs/lib" in name]:
                raise SystemExit(f"the wheel would bundle {', '.join(bundled)}")
        return Path(shutil.copy(repaired, out))


def build(out: Path, cuda: bool) -> Path:
    """Builds from an sdist, so that nothing which an earlier build left can get in."""
    variables = cuda_variables() if cuda else {"TORCHCSR_CUDA": "0"}
    with tempfile.TemporaryDirectory() as folder:
        command = ("-m", "build", "--quiet", "--no-isolation", f"--outdir={folder}", ROOT)
        # Run elsewhere, since the project's own folder build/ would pass for the module.
        run(sys.executable, *command, cwd=Path(folder), TORCHCSR_NATIVE="0", **variables)
        (wheel,), (sdist,) = Path(folder).glob("*.whl"), Path(folder).glob("*.tar.gz")
        if not cuda:
            shutil.copy(sdist, out)
        return repair(wheel, out)


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.wheel", description=__doc__)
    parser.add_argument("--cuda", action="store_true", help="with the CUDA kernels; needs nvcc")
    parser.add_argument("--repair", type=Path, metavar="WHEEL", help="only tag and check this one")
    parser.add_argument("--out", type=Path, default=ROOT / "dist", help="dist/ by default")
    args = parser.parse_args()
    # For ninja, auditwheel and patchelf, in an environment that has not been activated.
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    args.out.mkdir(parents=True, exist_ok=True)
    print(repair(args.repair.resolve(), args.out) if args.repair else build(args.out, args.cuda))


if __name__ == "__main__":
    main()
