"""The benchmark's logic, on tiny cases. Nothing here asserts a speed."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import chart, contenders, report
from benchmarks.__main__ import main
from benchmarks.cases import CASES
from benchmarks.inputs import make_inputs
from benchmarks.results import Measurement, Result, Run

CPU = torch.device("cpu")


def run_tiny(output, *arguments):
    status = main(["--tiny", "--quick", "--output", str(output), *arguments])
    return status, {result.case: result for result in Run.load(output).results}


def test_every_kind_of_case_runs_and_is_right(tmp_path):
    groups = ["models", "bias", "mask", "fp32", "decode", "options", "wide", "whole-models"]
    cases = ["host-inference", "random-d64", "cpu-learned"]
    status, results = run_tiny(tmp_path / "run.json", "--groups", *groups, "--cases", *cases)
    assert {name: result.failure for name, result in results.items() if result.failure} == {}
    assert status == 0
    assert results["t5"].contenders["ours"].errors.keys() == {
        "out",
        "query",
        "key",
        "value",
        "mask",
    }
    assert results["t5"].speedup("ours", "stock", "step") > 0
    assert results["batch-8k"].contenders["ours"].milliseconds.keys() == {"forward"}
    figure = chart.draw(Run.load(tmp_path / "run.json").groups(), "title")
    assert all(axes.patches for axes in figure.axes)


def test_a_wrong_or_failing_case_is_reported_and_the_run_goes_on(tmp_path, monkeypatch, capsys):
    forward = contenders.forward

    def faulty(name, case, *rest):
        call = forward(name, case, *rest)
        if name == "ours" and case.name == "d64-1k":
            raise RuntimeError("refused")
        return (lambda: call() * 1.02) if name == "ours" and case.name == "vit" else call

    monkeypatch.setattr(contenders, "forward", faulty)
    status, results = run_tiny(tmp_path / "run.json", "--cases", "d64-1k", "vit", "t5")
    assert status == 1
    assert results["d64-1k"].failure == "RuntimeError: refused"
    assert results["vit"].failure.startswith("wrong")
    assert results["vit"].speedup("ours", "stock", "forward") is None
    assert results["t5"].failure is None
    assert "FAILED vit" in capsys.readouterr().out


def test_an_earlier_run_is_resumed_or_lends_its_peers(tmp_path):
    first = tmp_path / "first.json"
    _, before = run_tiny(first, "--cases", "vit")
    _, resumed = run_tiny(first, "--cases", "vit", "t5", "--resume")
    assert list(resumed) == ["vit", "t5"] and resumed["vit"] == before["vit"]
    _, second = run_tiny(tmp_path / "second.json", "--cases", "vit", "--peers-from", str(first))
    assert second["vit"].time("stock", "step") == before["vit"].time("stock", "step")


def test_stock_is_the_fastest_backend_for_each_figure():
    def result(ours):
        times = {"ours": ours, "cudnn": (2, 16), "flash": (4, 8), "flex": (0.5, 0.5)}
        measured = {name: Measurement({"forward": f, "step": s}) for name, (f, s) in times.items()}
        return Result("group", "case", "", measured)

    mean = report.group_table([result((1, 1)), result((4, 4))]).splitlines()[-1]
    cells = [cell.strip() for cell in mean.split("|")]
    assert cells[6:8] == ["1.00x / 4.00x", "0.25x / 0.25x"]


@pytest.mark.parametrize(
    ("name", "shape", "visible"),
    [
        ("bert-padding", (2, 1, 1, 100), 25 + 100),
        ("llama-left-pad", (2, 1, 100, 100), 75 + 25 * 26 // 2 + 100 * 101 // 2),
        ("window", (1, 1, 100, 100), 12 * 100 - 11 * 12 // 2),
        (
            "documents",
            (1, 1, 100, 100),
            sum(n * (n + 1) // 2 for n in (5, 15, 7, 23, 12, 8, 23, 7)),
        ),
    ],
)
def test_masks(name, shape, visible):
    mask = make_inputs(CASES[name].tiny(), CPU).mask
    assert (mask.shape, mask.sum()) == (shape, visible)


def test_the_training_example():
    script = Path(__file__).parents[1] / "examples/train_gpt.py"
    options = ["--steps=10", "--batch=2", "--context=64", "--layers=1", "--width=64"]
    printed = subprocess.check_output([sys.executable, script, *options], text=True)
    assert "tokens per second" in printed
