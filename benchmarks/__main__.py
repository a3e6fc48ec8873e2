"""Times torchcsr beside its peers, and prints Markdown tables.

Cases are named like spmm/pubmed/64 (op, matrix, width). Those outside an op's main figures begin
with denser/, generated/, sweep/, density/, threads/, overhead/ or memory/. So --filter '^spmm/'
runs spmm's main cases. Whole training steps, which need PyG, begin with step/.
A GPU has further, larger cases. Those that reach its tensor cores begin with tiles/.

Without --data, generated stand-ins take the place of these Matrix Market files:

  graphs/{cora,pubmed}.mtx.gz   Planetoid (Yang, Cohen and Salakhutdinov 2016; Sen et al. 2008)
  graphs/github.mtx.gz          MUSAE (Rozemberczki, Allen and Sarkar 2019)
  graphs/condmat.mtx.gz         SNAP ca-CondMat (Leskovec, Kleinberg and Faloutsos)
  pruned/ffn_{up,down}_{70,90,98}.mtx.gz
                                a Transformer's first feed-forward layer, pruned by magnitude: Deep
                                Learning Matrix Collection (Gale, Zaharia, Young and Elsen 2020)
"""

import argparse
import contextlib
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks import memory, report
from benchmarks.case import Setting
from benchmarks.failures import CaseError
from benchmarks.figures import Figures
from benchmarks.runner import Runner, cases_on
from benchmarks.targets import TARGETS


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    parser.add_argument("--filter", default="", metavar="REGEX", help="run the cases that match")
    parser.add_argument("--data", type=Path, metavar="DIR", help="the folder of real matrices")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write all figures to this file")
    parser.add_argument("--seconds", type=float, default=0.4, help="time per case (default 0.4)")
    parser.add_argument("--targets", action="store_true", help="run only cases that have a target")
    parser.add_argument("--resume", action="store_true", help="skip the cases that FILE has")
    parser.add_argument("--list", action="store_true", help="print the cases' names and stop")
    return parser


def _time_cases(names: Sequence[str], runner: Runner, figures: Figures) -> None:
    if names:
        print(f"\n{report.legend(figures.device)}\n{report.TIMES.header}")
    for name in names:
        try:
            figures.results.append(runner.time(name))
            print(report.time_row(figures.results[-1]), flush=True)
        except CaseError as error:
            figures.failures[name] = str(error)
            print(report.failure_row(name, str(error)), flush=True)
        figures.save()
    if lines := report.omissions(figures.results):
        print("\nLeft out of the comparison:\n", *lines, sep="\n")
    if verdicts := figures.verdicts():
        print(report.TARGETS.header, *map(report.target_row, verdicts), sep="\n", flush=True)


def _measure_peaks(names: Sequence[str], runner: Runner, figures: Figures) -> None:
    if names:
        print(report.PEAKS.header)
    for name in names:
        try:
            series = runner.peaks(name)
            figures.peaks += series
            print(report.peak_rows(series), flush=True)
        except CaseError as error:
            figures.failures[name] = str(error)
            print(report.failure_row(name, str(error)), flush=True)
        figures.save()


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    if not re.fullmatch(r"cpu|cuda(:\d+)?", args.device):
        parser.error(f"--device must be cpu, cuda or cuda:N, not {args.device!r}")
    device = torch.device(args.device)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        parser.error(f"--device {device}: PyTorch sees {torch.cuda.device_count()} CUDA devices")
    if args.data and not args.data.is_dir():
        parser.error(f"--data {args.data} is not a folder")
    try:
        matches = re.compile(args.filter).search
    except re.error as error:
        parser.error(f"--filter {args.filter!r} is not a regular expression: {error}")
    if args.resume and not args.json:
        parser.error("--resume needs --json")

    cases = list(filter(matches, cases_on(device)))
    memory_cases = list(filter(matches, memory.CASES)) if memory.is_measurable(device) else []
    if not cases and not memory_cases:
        parser.error(f"--filter {args.filter!r} matches no case; --list shows their names")
    if args.targets:
        cases = [name for name in cases if any(t.covers(name) for t in TARGETS[device.type])]
        memory_cases = []
    if args.list:
        print(*cases, *memory_cases, sep="\n")
        return

    with contextlib.closing(Runner(Setting(device, args.data), args.seconds)) as runner:
        facts = runner.describe_machine() | {"matrices": "real" if args.data else "generated"}
        print(report.machine_line(facts), flush=True)
        figures = Figures(device.type, facts, args.json)
        if args.resume:
            figures.load()
        done = figures.names()
        _time_cases([name for name in cases if name not in done], runner, figures)
        _measure_peaks([name for name in memory_cases if name not in done], runner, figures)
    if failed := [name for name in cases + memory_cases if name in figures.failures]:
        sys.exit(f"\nFailed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
