"""The benchmarks measure what they claim. Nothing here depends on how long anything takes."""

import gzip
import json
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import scipy.io
import torch
from scipy.sparse import csr_array

from benchmarks import (
    isolation,
    machine,
    matrices,
    measure,
    memory,
    ops,
    report,
    runner,
    steps,
    targets,
    threads,
    timing,
)
from benchmarks.__main__ import main
from benchmarks.case import DENSE, Case, Contender, Setting
from benchmarks.failures import CaseError, MismatchError, PeerError
from benchmarks.measure import Result
from benchmarks.ops import (
    attention,
    linear,
    one_hot,
    scatter_add,
    sddmm,
    softmax,
    spmm,
    spmm_grad,
    spmv,
    transpose,
    two_hot,
)
from benchmarks.workloads import Operands, Workload

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")

CPU = torch.device("cpu")
SETTING = Setting(CPU)
SMALL = matrices.Uniform(40, 5)


@pytest.fixture(autouse=True)
def _brief_measurements(monkeypatch):
    monkeypatch.setattr(timing, "TURN_SECONDS", 1e-5)
    monkeypatch.setattr(machine, "copy_bandwidth", lambda device: 1e10)
    monkeypatch.setattr(machine, "matmul_rate", lambda device, dtype: 1e11)


# The last figure is how often 16 neighbouring rows of the real matrix use a column that they use.
@pytest.mark.parametrize(
    ("name", "reuse"),
    [
        ("cora", 1.10),
        ("pubmed", 1.01),
        ("condmat", 1.02),
        ("github", 1.06),
        ("ffn_up_70", 4.89),
        ("ffn_up_90", 1.98),
        ("ffn_up_98", 1.18),
        ("ffn_down_70", 5.63),
        ("ffn_down_90", 2.06),
        ("ffn_down_98", 1.33),
    ],
)
def test_stand_ins_resemble_the_real_matrices(name, reuse):
    profile, matrix = (matrices.GRAPHS | matrices.PRUNED)[name], matrices.load(name, None)
    assert (matrix.shape, matrix.nnz) == (profile.shape, profile.nnz)
    assert matrix.has_canonical_format
    lengths = np.quantile(np.diff(matrix.indptr), matrices.QUANTILES)
    np.testing.assert_allclose(lengths, profile.per_row, rtol=0.15, atol=1)
    rows, columns = matrix.nonzero()
    panels = csr_array((matrix.data, (rows // 16, columns)))
    assert matrix.nnz / panels.nnz == pytest.approx(reuse, rel=0.1)


def test_window_mask():
    mask = matrices.load("window", None)
    assert mask[[1000]].indices.tolist() == [*range(16), *range(744, 1257)]
    assert mask[[15]].nnz == 4096


def test_derived_graphs():
    graph = matrices.load("cora", None).toarray().astype(np.float32)
    two_hops = matrices.load(matrices.TwoHops("cora"), None)
    assert np.array_equal(two_hops.toarray(), graph @ graph > 0)
    hubs = np.flatnonzero(graph.sum(1) >= 10)
    core = matrices.load(matrices.Core("cora", len(hubs)), None)
    assert np.array_equal(core.toarray(), graph[np.ix_(hubs, hubs)])


def test_clusters_keep_most_edges():
    rows, columns = matrices.load(matrices.Clustered(5000, 5, 100), None).nonzero()
    assert np.mean(rows // 100 == columns // 100) == pytest.approx(0.9, abs=0.02)


def assert_every_peer_agrees(case, may_refuse=False):
    result = measure.measure("case", case, CPU, seconds=0)
    assert not any(note.startswith(measure.DISAGREES) for note in result.notes.values())
    assert may_refuse or result.peers.keys() == case.peers.keys(), result.notes


@pytest.mark.parametrize("op", [spmm, spmm_grad, sddmm, softmax], ids=lambda op: op.__name__)
@pytest.mark.parametrize(
    "workload",
    [Workload(SMALL, 1), Workload(SMALL, 7, heads=3), Workload(SMALL, 7, dtype=torch.bfloat16)],
    ids=str,
)
def test_peers_of_sparse_ops(op, workload):
    case = op.build(Operands(workload, SETTING))
    assert_every_peer_agrees(case, may_refuse=workload.dtype == torch.bfloat16)


@pytest.mark.parametrize(
    "build",
    [
        lambda: spmm.build(Operands(Workload(SMALL, 7, batch=3), SETTING)),
        lambda: spmm_grad.build(Operands(Workload(SMALL, 7, batch=3), SETTING)),
        lambda: spmv.build(Operands(Workload(matrices.Grid(5)), SETTING)),
        lambda: attention.build(Operands(Workload(SMALL, 7), SETTING)),
        lambda: attention.build(Operands(Workload(SMALL, 7, heads=3), SETTING), backward=True),
        lambda: linear.build(Operands(Workload("ffn_up_98", 3), SETTING)),
        lambda: linear.build(
            Operands(Workload(matrices.Pruned(40, 70), 3), SETTING), backward=True
        ),
        lambda: transpose.build(Operands(Workload("ffn_up_98"), SETTING)),
        lambda: scatter_add.build(SETTING, bins=9, count=100, hot=True),
        lambda: scatter_add.build(SETTING, bins=9, count=100, width=3),
        lambda: one_hot.one_hot(SETTING, bins=9, elements=900),
        lambda: two_hot.two_hot(SETTING, bins=9, elements=900),
        lambda: threads.build(ops.CASES["sweep/softmax/cora"], SETTING),
    ],
)
def test_peers_of_other_cases(build):
    assert_every_peer_agrees(build())


@pytest.mark.parametrize("kind", ["GCNConv", "SAGEConv", "GATConv"])
@pytest.mark.parametrize(
    ("matrix", "changing"), [(SMALL, False), (SMALL, True), ("molecules", True)], ids=str
)
def test_peers_of_training_steps(kind, matrix, changing, monkeypatch):
    pytest.importorskip("torch_geometric")
    monkeypatch.setattr(matrices, "molecules", partial(matrices.molecules, count=2))
    assert_every_peer_agrees(steps.build(kind, matrix, changing, SETTING, compiled=False))


def constant_case(ours, **peers):
    peers = {name: lambda run=run: Contender(run) for name, run in peers.items()}
    return Case(Contender(lambda: ours), peers, torch.float32, traffic=1)


@pytest.mark.parametrize("wrong", [[1.0, 2.01], [1.0, float("nan")], [1.0, float("inf")], [1.0]])
def test_a_wrong_result_stops_the_run(wrong):
    right, wrong = torch.tensor([1.0, 2.0]), torch.tensor(wrong)
    for case in constant_case(wrong, peer=lambda: right), constant_case(right, peer=lambda: wrong):
        with pytest.raises(MismatchError, match=r"on case.*disagrees"):
            measure.measure("case", case, CPU, seconds=0)


def test_an_outvoted_peer_is_reported_and_not_timed():
    x = torch.ones(1)
    result = measure.measure("case", constant_case(x, a=lambda: -x, b=lambda: x), CPU, seconds=0)
    assert list(result.peers) == ["b"]
    assert "a disagrees: output 0 is 2 away" in report.omissions([result])[0]


@pytest.mark.parametrize("error", [NotImplementedError, torch.OutOfMemoryError, AssertionError])
def test_a_peer_that_cannot_run_is_noted_but_one_must_run(error):
    def refuse():
        raise error("no such dtype")

    x = torch.ones(1)
    result = measure.measure("case", constant_case(x, a=refuse, b=lambda: x), CPU, seconds=0)
    assert list(result.peers) == ["b"]
    assert result.notes == {"a": "did not run: no such dtype"}
    with pytest.raises(MismatchError, match="no peer confirms"):
        measure.measure("case", constant_case(x, a=refuse), CPU, seconds=0)


def test_a_peer_that_fails_while_it_is_timed_is_left_out():
    x = torch.ones(1)
    once = [x]
    result = measure.measure("case", constant_case(x, a=once.pop, b=lambda: x), CPU, seconds=0)
    assert list(result.peers) == ["b"]
    assert report.omissions([result]) == ["- case: a did not run: pop from empty list."]


def test_a_peer_that_breaks_a_capture_is_left_out_of_its_ops_cases(monkeypatch):
    x, captures = torch.ones(1), []

    def uncapturable():
        return x

    def timer(contender, device):
        if contender.run is uncapturable:
            captures.append(contender)
            raise timing.CaptureError("operation not permitted")
        return timing.Timer(contender, device)

    names = "op/1", "sweep/op/2", "other/1"
    case = constant_case(x, a=uncapturable, b=lambda: x)
    monkeypatch.setattr(measure, "Timer", timer)
    monkeypatch.setattr(ops, "CASES", dict.fromkeys(names, lambda setting: case))
    results = list(map(runner.Runner(SETTING, seconds=0).time, names))
    assert [list(result.peers) for result in results] == [["b"]] * 3
    assert report.omissions(results) == [
        "- op/1, sweep/op/2, other/1: a cannot be captured: operation not permitted."
    ]
    assert len(captures) == 2


def test_a_worker_is_replaced_when_it_cannot_go_on(monkeypatch):
    worker = isolation.Worker()
    first = worker.call(os.getpid)
    with pytest.raises(MismatchError):
        worker.call(exec, "raise __import__('benchmarks.failures').failures.MismatchError")
    assert worker.call(os.getpid) == first
    with pytest.raises(PeerError) as failure:
        worker.call(exec, "raise __import__('benchmarks.failures').failures.PeerError('a', 'b')")
    assert (failure.value.peer, failure.value.note) == ("a", "b")
    assert worker.call(os.getpid) != first
    with pytest.raises(CaseError, match="invalid literal"):
        worker.call(int, "x")
    with pytest.raises(CaseError, match="died with status 3"):
        worker.call(os._exit, 3)
    monkeypatch.setattr(isolation, "PATIENCE_SECONDS", 0.01)
    with pytest.raises(CaseError, match="no answer"):
        worker.call(time.sleep, 60)


def test_contenders_take_turns_and_a_hopeless_one_runs_once(monkeypatch):
    calls, costs = [], {"ours": 1, "near": 2, "slow": 100}
    monkeypatch.setattr(timing, "_now", lambda device: sum(costs[name] for name in calls))

    def runner(name):
        return lambda: calls.append(name) or torch.ones(1)

    case = constant_case(None, near=runner("near"), slow=runner("slow"))
    result = measure.measure("case", replace(case, ours=Contender(runner("ours"))), CPU, seconds=0)
    assert calls == ["ours", "near", "slow", *["ours", "near"] * measure.MIN_ROUNDS]
    assert (result.seconds, result.peers) == (1, {"near": 2, "slow": 100})


def microseconds(name, ours, density=None, **peers):
    peers = {peer: time * 1e-6 for peer, time in peers.items()}
    return Result(name, ours * 1e-6, peers, floor=0, density=density)


def test_verdicts():
    target = targets.Target("op", "op/", targets.FASTEST, mean=1.9, worst=0.9)
    results = [
        microseconds("op/a", 1000, x=4000, y=9000),
        microseconds("op/b", 1000, x=3000, y=1000),
        microseconds("op/small", 29, x=10),
        microseconds("sweep/op/a", 9000, x=1000),
    ]
    verdict = targets.judge(target, results)
    assert verdict.ratios == pytest.approx({"op/a": 4, "op/b": 1})
    assert verdict.mean == pytest.approx(2)
    assert verdict.met
    assert not targets.judge(replace(target, mean=2.1), results).met
    assert not targets.judge(replace(target, worst=1.1), results).met
    assert not targets.judge(target, [*results, microseconds("op/late", 171, x=150)]).met


def test_a_gpu_has_ratios_down_to_ten_microseconds():
    target = targets.Target("op", "op/", targets.FASTEST, mean=1)
    results = [replace(microseconds(f"op/{t}", 22, x=t), device="cuda") for t in (9, 11)]
    assert targets.judge(target, results).ratios == pytest.approx({"op/11": 0.5})
    assert "0.50x" in report.time_row(results[1])


def test_a_case_whose_peers_were_all_left_out_keeps_its_time():
    assert "7.0 µs" in report.time_row(replace(microseconds("op", 7), plan=1e-3))


def test_dense_is_a_baseline_only_at_low_density():
    target = targets.Target("op", "op/", targets.DENSE_PEER, worst=0.9)
    results = [microseconds(f"op/{d}", 1000, density=d, **{DENSE: 500}) for d in (0.3, 0.5)]
    assert list(targets.judge(target, results).ratios) == ["op/0.3"]


def test_calls_to_repay_the_plan():
    result = Result("op", seconds=2, peers={"x": 4, "y": 9}, floor=0, plan=5)
    assert result.calls_to_repay_plan == 3
    assert replace(result, seconds=4).calls_to_repay_plan is None


@pytest.mark.parametrize("target", [*targets.TARGETS["cpu"], *targets.TARGETS["cuda"]])
def test_every_target_names_some_case(target):
    anything = replace(target, baseline=targets.FLOOR)
    results = [
        microseconds(name, 1)
        for name in ops.CASES | steps.CASES | ops.CPU_CASES | ops.GPU_CASES | threads.CASES
    ]
    assert targets.judge(anything, results)


def peaks_of_a_temporary(size):
    # The second time, the allocator has freed pages to reuse.
    return [memory.peak_during(lambda: np.ones(size, np.uint8).max(), CPU)[0] for _ in range(2)]


@pytest.mark.skipif(not memory.is_measurable(CPU), reason="needs Linux and glibc")
def test_peak_memory_sees_a_temporary():
    # In a new process, as benchmarks run: what other tests leave in the heap can hide new pages.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        peaks = process.submit(peaks_of_a_temporary, 2**24).result()
    assert peaks == pytest.approx([2**24] * 2, rel=0.25)


def test_command_line_loads_only_the_filtered_matrices(tmp_path, capsys):
    (tmp_path / "graphs").mkdir()
    with gzip.open(tmp_path / "graphs/pubmed.mtx.gz", "wb") as file:
        scipy.io.mmwrite(file, csr_array(np.eye(10)), field="pattern")
    path = tmp_path / "results/run.json"

    cases = "^spmm/pubmed|^overhead/"
    main(["--filter", cases, "--data", str(tmp_path), "--json", str(path), "--seconds", "0"])

    record = json.loads(path.read_text())
    names = [case["name"] for case in record["cases"]]
    assert names == ["spmm/pubmed/64", "overhead/no_grad", "overhead/grad"]
    assert record["cases"][0]["density"] == 0.1
    assert record["machine"]["torch"] == torch.__version__
    assert [t["label"] for t in record["targets"]][:2] == ["spmm", "call overhead"]
    assert "| spmm/pubmed/64 " in capsys.readouterr().out


def test_a_run_outlives_a_failed_case_and_resumes_after_an_interruption(tmp_path, monkeypatch):
    x, path, built = torch.ones(1), tmp_path / "run.json", []

    def build(name):
        built.append(name)
        if built == ["op/1", "op/2", "op/3"]:
            raise KeyboardInterrupt
        return constant_case(x, peer=lambda: -x if name == "op/1" else x)

    monkeypatch.setattr(ops, "CASES", {f"op/{i}": lambda _, i=i: build(f"op/{i}") for i in "123"})
    argv = ["--filter", "^op/", "--json", str(path), "--seconds", "0", "--resume"]
    with pytest.raises(KeyboardInterrupt):
        main(argv)
    with pytest.raises(SystemExit, match="Failed: op/1"):
        main(argv)
    record = json.loads(path.read_text())
    assert built == ["op/1", "op/2", "op/3", "op/3"]
    assert [case["name"] for case in record["cases"]] == ["op/2", "op/3"]
    assert "no peer confirms" in record["failures"]["op/1"]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--filter", "nothing"], "matches no case"),
        (["--filter", "("], "not a regular expression"),
        (["--device", "tpu"], "must be cpu, cuda or cuda:N"),
        (["--device", "cuda:99"], "CUDA devices"),
        (["--resume"], "needs --json"),
        (["--data", "nowhere"], "not a folder"),
    ],
)
def test_bad_arguments_are_named(argv, message, capsys):
    with pytest.raises(SystemExit):
        main(argv)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "build",
    [
        lambda: ops.indexed_attention.build(SETTING, 24, 5, heads=2),
        lambda: ops.indexed_attention.build(SETTING, 24, 2, heads=2, group=3, block_size=4),
        lambda: ops.topk_matmul.build(SETTING, 9, 8, 50, 3),
    ],
)
def test_peers_of_patterns_that_change(build, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    assert_every_peer_agrees(build())


def test_the_peer_of_packed_layers():
    assert_every_peer_agrees(ops.packed_linear.build(SETTING, (24, 40), 3, weights=2000))
