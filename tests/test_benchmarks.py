"""The benchmark's logic, on tiny cases. Nothing here asserts a speed."""

import math
import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from benchmarks import chart, contenders, drawn, flash_attention, report
from benchmarks.__main__ import main
from benchmarks.accuracy import judge_by_peers
from benchmarks.cases import CASES
from benchmarks.inputs import make_inputs
from benchmarks.results import Measurement, Result, Run
from benchmarks.scores import KINDS, read_capture
from benchmarks.whole_models import PackedLlama
from sdpa_ext import flash_attn

CPU = torch.device("cpu")


def run_tiny(output, *arguments):
    status = main(["--tiny", "--quick", "--output", str(output), *arguments])
    return status, {result.case: result for result in Run.load(output).results}


def test_every_kind_of_case_runs_and_is_right(tmp_path):
    groups = ["models", "bias", "mask", "fp32", "decode", "options", "wide", "whole-models"]
    cases = ["host-inference", "random-d64", "cpu-learned", "window-1e4"]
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
    assert results["few-step-diffusion"].speedup("ours", "stock", "step") > 0
    assert results["batch-8k"].contenders["ours"].milliseconds.keys() == {"forward"}
    figure = chart.draw(Run.load(tmp_path / "run.json").groups(), "title")
    assert all(axes.patches for axes in figure.axes)


def test_the_awkward_cases_run(tmp_path):
    status, results = run_tiny(tmp_path / "run.json", "--groups", "awkward")
    assert status == 0
    assert all(result.speedup("ours", "stock", "forward") > 0 for result in results.values())


def test_the_flex_model_is_the_masked_one():
    gradients = []
    for flex in (False, True):
        torch.manual_seed(0)
        model = PackedLlama(40, layers=1, width=256, flex=flex)
        with contenders.scope("ours" if flex else "math"):
            gradients.append(torch.autograd.grad(model(), list(model.parameters())))
    torch.testing.assert_close(*gradients)


def test_flex_is_timed_on_flash_attention_4_only_on_request():
    def peers(case, *names):
        return contenders.expand(["ours", *names], CASES[case], torch.device("cuda"))[1:]

    assert peers("flex-window", "stock", "fa3") == ["flex"]
    assert peers("flex-window", "flex", "fa4") == ["flex", "fa4"]
    assert peers("flex-window") == peers("flex-host-training", "flex", "fa4") == []


def test_the_groups_of_pytorchs_other_entry_points(tmp_path):
    cases = ["encoder-bf16-padded", "encoder-fp32-left-padded"]
    status, results = run_tiny(tmp_path / "run.json", "--groups", "routes", "--cases", *cases)
    assert (status, len(results)) == (0, 10)
    assert results["route-jagged"].speedup("ours", "direct", "step") > 0
    assert results["encoder-bf16-padded"].speedup("ours", "stock", "forward") > 0


def test_the_groups_of_generation_and_derivatives(tmp_path):
    groups = ["paged", "latent", "jvp", "second", "deterministic"]
    cases = ["sustained-d128-1k", "cpu-second"]
    status, results = run_tiny(tmp_path / "run.json", "--groups", *groups, "--cases", *cases)
    assert {name: result.failure for name, result in results.items() if result.failure} == {}
    assert (status, len(results)) == (0, 21)
    assert results["mixed"].speedup("ours", "unpaged", "forward") > 0
    assert results["jvp-d72"].speedup("ours", "first-order", "forward") > 0
    assert results["second-d64"].resolve("stock", "step") == "math"
    assert not torch.are_deterministic_algorithms_enabled()


def test_drawn_cases_follow_their_seed_and_cover_each_kind():
    cases, again, others = (drawn.groups(seed)["drawn"] for seed in (1, 1, 2))
    assert cases == again and [x.shape for x in cases] != [x.shape for x in others]
    assert len({x.dtype for x in cases}) == 3 and len({x.mask for x in cases}) == 6
    for field in ("causal", "dropout", "keys", "kv_heads", "contiguous", "backward"):
        assert {bool(getattr(x, field)) for x in cases} == {False, True}
    for case in drawn.groups(1)["drawn-gqa"]:
        assert 2 <= case.shape[1] / case.kv_heads <= 16 and 1024 <= case.shape[2] <= 16384


def test_drawn_cases_run_and_their_losses_are_counted(tmp_path, capsys):
    status, results = run_tiny(tmp_path / "run.json", "--seed", "3", "--cases", "drawn-3-1?")
    assert (status, len(results)) == (0, 10)
    timings = sum(len(x.contenders["ours"].milliseconds) for x in results.values())
    assert f"of {timings} timings are under 0.97x" in capsys.readouterr().out


def test_losses_are_counted_against_the_best_peer():
    times = {"ours": (2, 10), "cudnn": (8, 12), "fa3": (4, 9), "flex": (1, 1)}
    measured = {name: Measurement({"forward": f, "step": s}) for name, (f, s) in times.items()}
    assert report.losses([Result("drawn", "case", "", measured)]) == (
        "Over the best peer: 2.00x / 0.90x. 1 of 2 timings are under 0.97x, "
        "and the worst is 0.90x (case, step)."
    )


def fa3_stand_in():
    """FlashAttention-3's two ops, for the arguments that the benchmark gives them."""

    def fwd(q, k, v, *, q_v=None, num_splits=0, page_table=None, seqused_k=None, **options):
        if q_v is not None:
            q, k = torch.cat([q_v, q], -1), torch.cat([v, k], -1)
        known = {
            "softmax_scale": options.pop("softmax_scale", None),
            "causal": options.pop("is_causal"),
            "window_size": (options.pop("window_size_left", -1), -1),
            "softcap": options.pop("softcap", 0.0),
        }
        if page_table is not None:
            options |= {"cu_seqlens_k": F.pad(seqused_k.cumsum(0), (1, 0)), "max_seqlen_k": 999}
            options["block_table"] = page_table
        function = flash_attn.flash_attn_varlen_func if options else flash_attn.flash_attn_func
        return function(q, k, v, **known, **options), q.new_empty(0)

    def bwd(dout, q, k, v, out, lse, dq, dk, dv, *, deterministic, **options):
        with torch.enable_grad():
            leaves = [x.detach().requires_grad_() for x in (q, k, v)]
            found = torch.autograd.grad(fwd(*leaves, **options)[0], leaves, dout)
        for destination, gradient in zip((dq, dk, dv), found, strict=True):
            destination.copy_(gradient)

    return SimpleNamespace(fwd=fwd, bwd=bwd)


def test_flash_attention_is_given_each_case_that_it_can_express(tmp_path, monkeypatch):
    ops = fa3_stand_in()
    monkeypatch.setattr(flash_attention, "fa3_ops", lambda: ops)
    monkeypatch.setattr("benchmarks.paged.fa3_ops", lambda: ops)
    served = [
        "llama-gqa",
        "window-128",
        "packed-short",
        "packed-long-tail",
        "softcap-d128",
        "latent-16-heads",
        "mixed",
    ]
    arguments = ["--cases", *served, "t5", "--contenders", "ours", "fa3"]
    status, results = run_tiny(tmp_path / "run.json", *arguments)
    assert (status, [*results.pop("t5").contenders]) == (0, ["ours"])
    assert [x.contenders["fa3"].failure for x in results.values()] == [None] * 7
    assert results["llama-gqa"].time("stock", "step") is None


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


def test_a_finite_mask_hides_what_its_twin_does():
    visible, finite = (make_inputs(CASES[x].tiny(), CPU).mask for x in ("window", "window-1e9"))
    assert torch.equal(finite, torch.where(visible, 0, -1e9).bfloat16())


def test_scores_are_reported_beside_the_peers_and_real_ones_need_their_file(tmp_path, capsys):
    options = [
        "--cases",
        "normal-d64",
        "sink-d64",
        "real-d64",
        "--real-scores",
        str(tmp_path / "x"),
    ]
    status, results = run_tiny(tmp_path / "run.json", *options)
    assert (status, list(results)) == (0, ["normal-d64", "sink-d64"])
    assert results["sink-d64"].error_ratios().keys() == {"out", "query", "key", "value"}
    printed = capsys.readouterr().out
    assert "Skipping real-d64" in printed and "time over normal" in printed


@pytest.mark.parametrize(
    ("ours", "failure"), [(2.2, None), (2.4, "wrong: 1.20 times the peers' error in query")]
)
def test_errors_are_judged_by_the_least_accurate_finite_peer(ours, failure):
    errors = {"ours": ours, "cudnn": 1, "flash": 2, "efficient": math.inf, "flex": 9}
    measured = {name: Measurement(errors={"out": 1, "query": x}) for name, x in errors.items()}
    result = Result("scores", "case", "", measured)
    judge_by_peers(result, torch.bfloat16)
    assert result.failure == failure


@pytest.mark.parametrize("head_dim", [64, 128])
def test_kinds_of_scores(head_dim):
    def mean_scores(kind):
        torch.manual_seed(0)
        query, key = KINDS[kind](*torch.randn(2, 8, 8, 200, head_dim))
        return (query @ key.mT).mean((0, 1)) / math.sqrt(head_dim)

    assert mean_scores("sink").mean(0)[:2].tolist() == pytest.approx([12, 0], abs=0.1)
    assert mean_scores("offset").mean() == pytest.approx(200, abs=0.1)
    assert mean_scores("rising").mean(0)[[0, 100]].tolist() == pytest.approx([0, 10], abs=0.1)
    assert mean_scores("previous-token").diagonal(-1).mean() == pytest.approx(20, abs=0.1)
    local = mean_scores("local")
    assert local.diagonal().mean() == pytest.approx(24, abs=0.1)
    assert local.diagonal(-100).mean() < local.diagonal(-10).mean() < 20


def test_a_capture_fills_a_shape_and_keeps_its_scores(tmp_path):
    transformers = pytest.importorskip("transformers")
    from benchmarks.capture import capture

    sizes = {"hidden_size": 128, "intermediate_size": 32, "vocab_size": 50, "num_hidden_layers": 8}
    config = transformers.LlamaConfig(num_attention_heads=2, num_key_value_heads=1, **sizes)
    saved = capture(transformers.LlamaForCausalLM(config), torch.randint(50, (1, 100)))
    torch.save(saved, path := tmp_path / "real.pt")
    filled = read_capture(path, (2, 8, 100, 128), CPU)
    torch.testing.assert_close(
        filled["query"][1, 7] @ filled["key"][1, 7].T / math.sqrt(128),
        saved["query"][1].float() @ saved["key"][1].float().T / math.sqrt(64),
    )
    with pytest.raises(ValueError, match="100 tokens"):
        read_capture(path, (2, 8, 101, 128), CPU)
    status, results = run_tiny(
        tmp_path / "run.json", "--cases", "real-d128", "--real-scores", str(path)
    )
    assert (status, list(results)) == (0, ["real-d128"])


def test_the_flex_cases_run_and_are_right(tmp_path):
    cases = ["flex-host-inference", "flex-new-mod"]
    arguments = ["--groups", "flex", "--cases", *cases, "--contenders", "ours"]
    status, results = run_tiny(tmp_path / "run.json", *arguments)
    assert {name: result.failure for name, result in results.items() if result.failure} == {}
    assert status == 0
    assert results["flex-causal"].speedup("ours", "is_causal", "step") > 0
    assert results["flex-new-mod"].time("ours", "step") > 0
    assert "table" in results["flex-learned-table"].contenders["ours"].errors


def test_the_flex_example(capsys):
    runpy.run_path(Path(__file__).parents[1] / "examples/flex_attention.py", run_name="__main__")
    assert "distance: [1, 2, 3, 4]" in capsys.readouterr().out


def test_the_jvp_example_learns():
    script = Path(__file__).parents[1] / "examples/train_with_jvp.py"
    printed = subprocess.check_output([sys.executable, script], text=True)
    within, between = map(float, re.findall(r"\d+\.\d+", printed)[-2:])
    assert within < 0.3 and 0.7 < between < 1.3


def test_the_training_example():
    script = Path(__file__).parents[1] / "examples/train_gpt.py"
    options = ["--steps=10", "--batch=2", "--context=64", "--layers=1", "--width=64"]
    printed = subprocess.check_output([sys.executable, script, *options], text=True)
    assert "tokens per second" in printed
