import codecs
import dataclasses
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import CUMSUM, DELTA, EGRU, SCAN, assert_close, every_op, run_python, to_torch

from numba_rnn._bench import layers, measure, models, overheads, patched_models, recorded, steps
from numba_rnn._bench.table import TABLE
from numba_rnn._cli import check, text
from numba_rnn._cli.main import MODELS, main
from numba_rnn._core.cases import Workload
from numba_rnn._ops.selective_scan import cpu

VERSE = "Tyger Tyger, burning bright, in the forests of the night — café.\n" * 40


def test_runs_as_a_module():
    assert subprocess.check_output([sys.executable, "-m", "numba_rnn", "--version"], text=True).startswith("numba-rnn ")


@pytest.mark.slow
def test_check_needs_neither_torch_nor_a_gpu():
    code = "from numba_rnn._cli.main import main; sys.exit(main(['check']))"
    result = run_python(code, without=["torch", "cupy", "numba_cuda", "ml_dtypes", "tqdm"])
    assert result.returncode == 0, result.stderr
    for name, entry in TABLE.items():
        assert len(re.findall(rf" {name} +(cpu|emulator) +\w+ +ok", result.stdout)) == (3 if entry.algorithms else 2)
    assert len(re.findall(r" scan +(cpu|emulator) +(chunked|sequential) +ok", result.stdout)) == 4
    assert re.search(r"cuda is not available.*pip install \"\.\[cu13\]\"", result.stdout)


def record_rival(monkeypatch, entry, workload, **figures):
    row = dict(op=entry.name, shape=list(workload.shape), dtype=workload.dtype, options=workload.options)
    rows = [row | dict(time_last=False, peer="rival", **figures)]
    monkeypatch.setattr(recorded, "_recordings", lambda: dict(hardware="abacus", rows=rows))


def test_each_recorded_peer_belongs_to_a_workload():
    rows = [(name, each) for name, entry in TABLE.items() for each in entry.workloads] + list(layers.WORKLOADS)
    rows += [(f"scan: {make.__name__}", each) for make, each in steps.WORKLOADS]
    records = [
        dict(op=name, shape=each.shape, dtype=each.dtype, options=each.options, time_last=time_last)
        for name, each in rows
        for time_last in {False, each.also_time_last}
    ]
    assert sum(len(recorded.recorded_peers(record)) for record in records) == len(recorded._recordings()["rows"])


@pytest.fixture
def small_workload(monkeypatch, device):
    workload = Workload(device, (2, 40, 8, 4), "bfloat16", dict(gated=True), also_time_last=True)
    record_rival(monkeypatch, SCAN, workload, ms=[1, 2], peak_mib=3)
    for name in TABLE.keys() - {SCAN.name}:
        monkeypatch.delitem(TABLE, name)
    monkeypatch.setattr(check, "STEPS", {})
    monkeypatch.setitem(
        TABLE, SCAN.name, dataclasses.replace(SCAN, workloads=(workload,), checks=(((1, 3, 2, 4), {}),))
    )
    monkeypatch.setattr(measure, "RUNS", 2)


@pytest.fixture(params=["output", "state"])
def faulty_cpu(request, monkeypatch):
    def forward(inputs, sequences, options, outputs, *rest, right=cpu.forward):
        right(inputs, sequences, options, outputs, *rest)
        outputs[request.param == "state"][0, 0, 0] += 5

    monkeypatch.setattr(cpu, "forward", forward)
    return request.param


def test_a_mismatch_fails_check_and_bench(small_workload, faulty_cpu, device, capsys):
    assert main(["check"]) == 1
    assert re.search(rf"cpu +auto +MISMATCH +worst is {faulty_cpu}", capsys.readouterr().out)
    assert main(["bench", "selective_scan", "--device", device]) == 1
    printed = capsys.readouterr().out
    assert "MISMATCH, so not timed" in printed and "torch, lean" not in printed


def test_bench_saves_its_figures_and_marks_recorded_peers(small_workload, device, tmp_path, capsys):
    path = tmp_path / "bench.json"
    assert main(["bench", "selective_scan", "--device", device, "--scaling", "--json", str(path)]) == 0
    assert re.search(r"rival .*not measured in this run", capsys.readouterr().out)
    report = json.loads(path.read_text())
    result, time_last = report["results"]
    assert time_last["time_last"] and time_last["accurate"] and not result["time_last"]
    assert (report["format_version"], result["accurate"], result["shape"]) == (1, True, [2, 40, 8, 4])
    assert 0 < result["forward_floor_ms"] < result["ms"]["forward"] and result["peak_mib"] > 0
    measured = {peer["name"]: peer["measured_in_this_run"] for peer in result["peers"]}
    assert measured["torch, lean"] and not measured["rival"]
    assert result["scaling"]["ten times"]["shape"] == [2, 400, 8, 4]


def test_bench_times_torch_and_a_copy_beside_a_prefix_op(monkeypatch, tmp_path):
    workload = Workload("cpu", (2, 3, 40, 8), "float32", dict(axis=2))
    record_rival(monkeypatch, CUMSUM, workload, ms=[1, None], peak_mib=None)
    monkeypatch.setitem(TABLE, CUMSUM.name, dataclasses.replace(CUMSUM, workloads=(workload,)))
    monkeypatch.setattr(measure, "RUNS", 2)
    assert main(["bench", "cumsum", "--device", "cpu", "--scaling", "--json", str(tmp_path / "bench.json")]) == 0
    [result] = json.loads((tmp_path / "bench.json").read_text())["results"]
    has_backward = {peer["name"]: peer["ms"]["with_backward"] is not None for peer in result["peers"]}
    assert has_backward == dict(copy=False, torch=True, rival=False)
    assert [each["shape"] for each in result["scaling"].values()] == [[2, 3, 41, 16], [2, 3, 400, 8]]


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("peer", [peer for peer in SCAN.peers if peer.module == "torch"], ids=lambda peer: peer.name)
def test_baselines_compute_the_same_function(peer, gated):
    arguments = SCAN.arguments(2, 9, 5, 4, gated=gated)
    loop, tensors = peer.prepare(to_torch(arguments))
    assert_close(loop(**tensors).detach().numpy(), SCAN.reference.forward(**arguments)[0])


@every_op
def test_every_workload_can_be_resized(entry):
    for workload in entry.workloads:
        small = dataclasses.replace(workload, device="cpu", shape=tuple(min(size, 8) for size in workload.shape))
        shape = tuple(size + 3 * (axis == entry.channel_axis) for axis, size in enumerate(small.shape))
        case = measure.Case(entry.function, measure.tensors_for(entry, small))
        expected = measure.Case(entry.function, measure.tensors_for(entry, dataclasses.replace(small, shape=shape)))
        found = measure.resized(entry, small, case, shape)
        assert [each.shape for each in found.inputs.values()] == [each.shape for each in expected.inputs.values()]


@pytest.mark.slow
def test_bench_of_whole_models(monkeypatch, device, tmp_path):
    monkeypatch.setitem(
        models.SIZES, device, models.SIZES[device]._replace(width=32, layers=2, vocabulary=99, length=64)
    )
    monkeypatch.setattr(overheads, "STEPS", 20)
    monkeypatch.setattr(overheads, "LENGTHS", range(16, 144, 16))
    monkeypatch.setattr(measure, "RUNS", 2)
    assert main(["bench", "models", "--device", device, "--json", str(tmp_path / "bench.json")]) == 0
    report = json.loads((tmp_path / "bench.json").read_text())["models"]
    assert [step["patched"] for step in report["transformers"]["training_steps"]] == [False, True][device == "cuda" :]
    assert report["mamba"]["step_ms"] > 0 and list(report["mamba"]["token_ms"]) == ["1", "64"]
    assert list(report["host_time"]) == ["repeated", "packed", "new_length", "scan"]
    assert list(report["generation"]["tokens_per_second"]) == ["eager", "graph"][: 1 + (device == "cuda")]
    assert report["memory_growth"]["device_mib"] == 0


@pytest.mark.slow
def test_bench_refuses_to_time_a_patched_model_that_is_slightly_wrong(monkeypatch):
    def forward(inputs, sequences, options, outputs, *rest, right=cpu.forward):
        right(inputs, sequences, options, outputs, *rest)
        outputs[0][...] *= 1 + 5e-5

    monkeypatch.setitem(models.SIZES, "cpu", models.SIZES["cpu"]._replace(width=32, layers=2, vocabulary=99, length=64))
    monkeypatch.setattr(cpu, "forward", forward)
    record = patched_models.measured(patched_models.models_for("cpu")["transformers"], "cpu")
    assert record["same_greedy_tokens"] and not record["accurate"] and "training_steps" not in record


@pytest.mark.parametrize(("kind", "dtype"), [("Mamba", "float32"), ("Mamba", "bfloat16"), ("Mamba2", "float32")])
@pytest.mark.slow
def test_bench_of_layers(monkeypatch, device, kind, dtype, tmp_path):
    monkeypatch.setattr(layers, "WORKLOADS", [(kind, Workload(device, (1, 200, 32), dtype, dict(documents=3)))])
    monkeypatch.setattr(measure, "RUNS", 2)
    assert main(["bench", "layers", "--device", device, "--json", str(tmp_path / "bench.json")]) == 0
    [result] = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert result["op"] == kind and result["accurate"] and ("device_ms" in result) == (device == "cuda")


@every_op
def test_an_op_s_workloads_have_different_labels(entry):
    labels = [(workload.device, str(workload)) for workload in entry.workloads]
    assert len(set(labels)) == len(labels)


def test_bench_of_a_packed_row(monkeypatch, device, tmp_path):
    workload = Workload(device, (1, 70, 1, 8), "float32", dict(cu_seqlens=[0, 9, 70]))
    monkeypatch.setitem(TABLE, DELTA.name, dataclasses.replace(DELTA, workloads=(workload,), peers=()))
    monkeypatch.setattr(measure, "RUNS", 2)
    assert main(["bench", DELTA.name, "--device", device, "--scaling", "--json", str(tmp_path / "bench.json")]) == 0
    [result] = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert result["accurate"] and result["options"] == workload.options


def test_bench_of_scan(monkeypatch, device, tmp_path):
    monkeypatch.setattr(steps, "WORKLOADS", [(steps.bucket, Workload(device, (16, 20, 1), "float32"))])
    monkeypatch.setattr(measure, "RUNS", 2)
    assert main(["bench", "scan", "--device", device, "--json", str(tmp_path / "bench.json")]) == 0
    [result] = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert result["op"] == "scan: bucket" and result["accurate"]
    assert [peer["name"] for peer in result["peers"]] == ["torch loop"] * (device == "cpu")


def test_the_chart_opens_a_report_from_before_device_times(tmp_path):
    rival = dict(name="rival", ms=dict(forward=6, with_backward=None), measured_in_this_run=False)
    result = dict(op="cumsum", shape=[1], ms=dict(forward=2, with_backward=4), peers=[rival])
    chart = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "chart.py"))
    report = dict(format_version=1, results=[result])
    assert chart["speed_ups"](report) == dict(cumsum=({"rival*"}, dict(forward=[3], with_backward=[])))
    result["device_ms"], rival["kernels_alone"] = dict(forward=1, with_backward=2), True
    assert chart["speed_ups"](report)["cumsum"].ratios["forward"] == [6]
    on_a_faster_card = dict(hardware="H200", results=[result | dict(peers=[rival | dict(hardware="H100")])])
    assert chart["speed_ups"](on_a_faster_card)["cumsum"].peers == {"rival†"}
    assert chart["speed_ups"](report, on_a_faster_card)["cumsum"].peers == {"rival*"}


@pytest.mark.slow
def test_a_closed_pipe_prints_no_traceback():
    command = [sys.executable, "-m", "numba_rnn", "demo", "--steps", "1", "--device", "cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.close()
        assert process.stderr.read() == "" and process.wait() == 141


def test_bench_follows_the_egru_at_its_thresholds(monkeypatch, tmp_path):
    workload = Workload("cpu", (2, 60, 8, 40), "bfloat16", dict(activity=0.25))
    monkeypatch.setitem(TABLE, EGRU.name, dataclasses.replace(EGRU, workloads=(workload,)))
    monkeypatch.setattr(measure, "RUNS", 2)
    assert main(["bench", "egru", "--device", "cpu", "--scaling", "--json", str(tmp_path / "bench.json")]) == 0
    [result] = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert result["activity"] == pytest.approx(0.25, abs=0.03) and result["peers"][0]["name"] == "torch GRU"


def test_bench_overwrites_nothing(tmp_path, capsys):
    (tmp_path / "old.json").write_text("kept")
    assert main(["bench", "--json", str(tmp_path / "old.json")]) == 2
    assert main(["bench", "--json", str(tmp_path / "absent" / "new.json")]) == 2
    assert re.fullmatch(r".*already exists.*\n.*is not a folder.*\n", capsys.readouterr().err)
    assert (tmp_path / "old.json").read_text() == "kept"


def held_out(printed):
    return float(re.search(r"Held out: ([\d.]+) bits per byte", printed)[1])


@pytest.mark.slow
def test_demo_beats_a_trigram_model_on_the_default_text(device, capsys):
    assert main(["demo", "--device", device, "--steps", "200", "--generate", "20"]) == 0
    printed = capsys.readouterr().out
    assert held_out(printed) < 2.5 and "tokens a second" in printed


@pytest.mark.slow
def test_demo_learns_a_file_by_heart(tmp_path, capsys):
    (tmp_path / "verse.txt").write_text(VERSE, encoding="utf-8")
    assert (
        main(["demo", str(tmp_path / "verse.txt"), "--steps", "60", "--prompt", "Tyger Tyger, b", "--generate", "30"])
        == 0
    )
    printed = capsys.readouterr().out
    assert held_out(printed) < 0.5 and "Tyger Tyger, burning bright, in the" in printed


@pytest.mark.parametrize("model", ["GatedSlotAttention", "multi-head-rnn", "egru", "min_gru", "mamba2", "deltanet"])
@pytest.mark.slow
def test_demo_trains_each_layer(tmp_path, capsys, model):
    (tmp_path / "verse.txt").write_text(VERSE, encoding="utf-8")
    assert main(["demo", str(tmp_path / "verse.txt"), "--model", model, "--steps", "30", "--generate", "5"]) == 0
    printed = capsys.readouterr().out
    assert held_out(printed) < 2 and re.search(r"Model: 2 (\w+) layers", printed)[1] in set(MODELS.values()) - {"Mamba"}


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda path: None, "cannot read .*: No such file"),
        (lambda path: path.mkdir(), "cannot read"),
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_bytes(codecs.BOM_UTF8), "is empty"),
        (lambda path: path.write_text("brief"), "is too short, at 5 bytes; the demo needs at least 1000"),
    ],
)
@pytest.mark.slow
def test_demo_explains_a_bad_file_in_one_line(tmp_path, capsys, prepare, message):
    prepare(tmp_path / "text")
    assert main(["demo", str(tmp_path / "text")]) == 2
    assert re.fullmatch(rf"numba-rnn: .*{message}.*\n", capsys.readouterr().err)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_files_read_alike(tmp_path, encoding):
    (tmp_path / "text").write_bytes(VERSE.encode(encoding))
    assert text.read(tmp_path / "text") == VERSE.encode()


def test_samples_cannot_control_the_terminal():
    assert text.printable(b"a\x1b[2J\r\n\tb") == "a?[2J\n\tb"
