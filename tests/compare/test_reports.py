import pytest

from tools.compare.commands import main
from tools.compare.results import Run, Sample


def write_run(path, rates, cell="Decode x1", model="tiny", busy=0.0):
    samples = [
        Sample(*label.split("/"), cell, turn, value, busy)
        for label, values in rates.items()
        for turn, value in enumerate(values)
    ]
    Run(model, "some CPU", 2, "Tokens/s.", [], samples=samples).save(path)
    return str(path)


@pytest.fixture
def report(tmp_path, capsys):
    def run(*words):
        assert main(["report", "--chart", "none", "--output", str(tmp_path / "out"), *words]) == 0
        text = capsys.readouterr().out
        assert (tmp_path / "out.md").read_text() == text
        return text

    return run


def test_ratios_pair_rounds_with_the_peer_of_the_best_median(tmp_path, report):
    rates = {
        "cpuinfer/fp16": [10, 60, 30],
        "cpuinfer:ranks=2/fp16": [50, 50, 50],
        "llama.cpp/fp16": [5, 20, 25],
        "openvino/fp16": [90, 10, 10],
        "openvino/int4": [99, 99, 99],
    }
    text = report(write_run(tmp_path / "a.json", rates))
    assert "| fp16 | cpuinfer | 30.0 (10.0-60.0) |" in text
    assert "| fp16 | cpuinfer | 2.00 (1.20-3.00) llama.cpp |" in text
    assert "not quiet" not in text


def test_a_baseline_may_have_another_dtype(tmp_path, report):
    path = write_run(tmp_path / "a.json", {"cpuinfer/fp16": [10, 20], "cpuinfer/int4": [30]})
    assert "| int4 | cpuinfer | 3.00 |" in report(path, "--baseline", "cpuinfer/fp16")


def test_a_lower_latency_is_faster(tmp_path, report):
    rates = {"cpuinfer/fp16": [20], "openvino/fp16": [50], "openvino:a=1/fp16": [80]}
    path = write_run(tmp_path / "a.json", rates, cell="First token p99, ms")
    assert "| fp16 | cpuinfer | 2.50 openvino |" in report(path)


def test_files_are_pooled_by_model_and_never_paired_with_each_other(tmp_path, report):
    text = report(
        write_run(tmp_path / "a.json", {"cpuinfer/fp16": [10]}),
        write_run(tmp_path / "b.json", {"cpuinfer/fp16": [30]}, busy=1.0),
        write_run(tmp_path / "c.json", {"openvino/fp16": [5]}),
        write_run(tmp_path / "d.json", {"cpuinfer/fp16": [1]}, model="large"),
    )
    assert "| fp16 | cpuinfer | 20.0 (10.0-30.0) |" in text
    assert "| fp16 | cpuinfer | 1.0 |" in text
    assert "Times as fast" not in text
    assert "not quiet before 1 of 3 samples" in text


def test_the_chart_shows_every_engine_and_median(tmp_path, report):
    path = write_run(tmp_path / "a.json", {"cpuinfer/fp16": [11, 12, 19], "openvino/int4": [7]})
    report(path, "--chart", "svg")
    picture = (tmp_path / "out.svg").read_text()
    for label in ("cpuinfer", "openvino", "Decode x1", "12.0", "7.0"):
        assert f" {label} -->" in picture


@pytest.mark.parametrize("text", ["", "[]", '{"model": 1}'])
def test_a_foreign_file_is_refused_by_name(tmp_path, capsys, text):
    (tmp_path / "a.json").write_text(text)
    assert main(["report", str(tmp_path / "a.json")]) == 1
    assert "a.json does not hold a run's samples" in capsys.readouterr().err
