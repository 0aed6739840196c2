"""The tuning table's format, and the tuning command's choices."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks import tune
from benchmarks.results import OURS
from benchmarks.runner import Settings, measure_case

# isort: split
# benchmarks.tune has put this module's folder on the path.
from tuning_table import (
    FLASH_KERNELS,
    PACKED_VARIANTS,
    SM80_KERNELS,
    VARIANTS,
    merge_rows,
    parse_row,
    read_rows,
)

TABLE = tune.TABLE
GENERATOR = [sys.executable, "-B", tune.ROOT / "cmake/generate_kernels.py"]
VERSION_1 = Path(__file__).with_name("saved_tables") / "version_1.txt"


def row(kind="any", settings="", direction="forward", dtype="half", architecture="sm90"):
    return parse_row(f"{architecture} {dtype} {direction} plain 64 64 {kind} {settings}")


@pytest.mark.parametrize(
    ("name", "kernels"), [("tuning.txt", FLASH_KERNELS), ("tuning_sm80.txt", SM80_KERNELS)]
)
def test_a_table_has_each_key_once_and_survives_a_round_trip(name, kernels):
    table = TABLE.with_name(name)
    rows = read_rows(table, kernels)
    assert len({each.key for each in rows}) == len(rows) > 0
    assert merge_rows(table.read_text(), rows) == table.read_text()


def test_a_table_of_version_1_opens_whole(tmp_path):
    rows = read_rows(VERSION_1)
    assert len({each.key for each in rows}) == VERSION_1.read_text().count("\nsm90 ") == 69
    assert row("tiny", "queries=64 keys=64 blocks=3 query_stages=2 ping_pong=0") in rows
    assert row("any", "key_stages=2 staging=1 process_depth=4", "backward") in rows
    split = "stages=3 grad_stages=3 key_stages=2 value_stages=2 staging=1 dq_keys=96"
    assert row("any", f"{split} dq_most_keys=640", "split_backward") in rows

    subprocess.check_call([*GENERATOR, tmp_path, "--flash", VERSION_1])
    assert (tmp_path / "rows.cpp").read_text().count("VariantName::") == 2 * 69


def test_a_pass_for_dq_with_no_condition_serves_every_length():
    migrated = row("causal", "dq_keys=64", "backward")
    assert (migrated.key.kernel, migrated.key.kind) == ("split_backward", "causal")
    assert migrated.settings["dq_most_keys"] > 2**29


def test_a_table_saved_by_a_windows_editor_reads_the_same(tmp_path):
    text = "\ufeff# Größe\n" + TABLE.read_text().replace("  ", "\t")
    (tmp_path / "tuning.txt").write_bytes(text.replace("\n", "\r\n").encode())
    assert read_rows(tmp_path / "tuning.txt") == read_rows(TABLE)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("sm90 fp8 forward plain 64 64 any", "fp8"),
        ("sm90 half sideways plain 64 64 any", "sideways"),
        ("sm90 half forward plain 64 64 short+odd", "odd"),
        ("sm90 half forward plain 64 64 any passes=2", "passes"),
        ("sm90 half forward plain 64 64 any keys", "name=number"),
        ("sm80 bf16 decode general 64 64 any", "bf16"),
        ("sm90 half backward packed 64 64 any", "packed"),
        ("sm80 half efficient_dq general 64 64 causal", "causal"),
        ("sm90 half forward plain 64", "seven"),
        ("sm90 half forward plain 64 64 any lags=0", "only a float32 row"),
        ("sm90 bf16 split_backward plain 64 64 any dq_ping_pong=1", "only a float32 row"),
        ("sm90 half forward plain 64 64 any early_mask=1", "early_mask"),
        ("sm90 fp32 forward bias 64 64 any early_mask=1", "early_mask"),
        ("sm90 fp32 split_backward plain 64 64 any dq_in_registers=0 process_depth=4", "depth=0"),
        ("sm90 half backward dropout 64 64 any bias_keys=128", "bias_keys"),
        ("sm90 half backward bias 128 128 any bias_keys=128", "bias_keys"),
        ("sm90 fp32 backward plain 64 64 any", "split_backward"),
        ("sm90 fp32 forward packed 64 64 any", "no packed variant"),
        ("sm90 fp32 forward plain 96 96 any", "32, 64 or 128"),
        ("sm90 fp32 split_backward plain 64 64 any dq_keys=64", "dq_in_registers=0"),
        *(
            (f"{x} half forward plain 64 64 any", "architecture")
            for x in ("SM90", "sm_90", "sm90a", "sm9")
        ),
    ],
)
def test_a_bad_row_is_named(line, named):
    with pytest.raises(ValueError, match=named):
        parse_row(line)


@pytest.mark.parametrize(
    ("saved", "named"),
    [
        (str(row()).encode("utf-16"), "utf-8"),
        (f"{row()}\n\ufeff{row('causal')}".encode(), "ufeffsm90"),  # Two files, joined.
        (b"sm80 half decode general 64 64 any", "a table for forward"),
    ],
)
def test_a_bad_table_is_named(tmp_path, saved, named):
    (tmp_path / "mine.txt").write_bytes(saved)
    with pytest.raises(ValueError, match=f"mine.txt.*{named}"):
        read_rows(tmp_path / "mine.txt")


def test_a_table_with_no_row_to_build_stops_the_build(tmp_path):
    (tmp_path / "mine.txt").write_text(f"{row(architecture='sm100')}\n")
    process = subprocess.run(
        [*GENERATOR, tmp_path, "--flash", tmp_path / "mine.txt"], capture_output=True, text=True
    )
    assert process.returncode == 1 and "mine.txt has no row for sm90" in process.stderr


def test_a_row_that_no_call_can_choose_is_named(tmp_path):
    rows = [
        "half forward plain 64 64 short+causal",
        "bf16 forward plain 64 64 causal+short keys=64",
    ]
    (tmp_path / "mine.txt").write_text("".join(f"sm90 {each}\n" for each in rows))
    process = subprocess.run(
        [*GENERATOR, tmp_path, "--flash", tmp_path / "mine.txt"], capture_output=True, text=True
    )
    (warning,) = process.stderr.splitlines()
    assert process.returncode == 0 and "an earlier row has this key" in warning
    assert warning.endswith("keys=64")


def test_merging_changes_only_the_chosen_rows():
    foreign = row(architecture="sm100", settings="keys=256")
    text = f"# A comment\n{row(settings='keys=64')}\n{row('causal')}\n{foreign}\n"
    winner, new = row(settings="keys=96"), row("short", "stages=3")
    lines = merge_rows(text, [winner, new]).splitlines()
    assert lines == ["# A comment", str(winner), str(row("causal")), str(foreign), str(new)]


def test_the_fastest_right_candidate_wins():
    present, slow, fast, wrong = (row(settings=f"keys={keys}") for keys in (128, 64, 96, 80))
    times = [(present, [1, 1]), (slow, [2, 1]), (fast, [0.8, 1]), (wrong, [0.1, "wrong out"])]
    assert tune.choose_winners(times, [present]) == [fast]


def test_a_gain_within_the_noise_changes_nothing():
    present = row()
    assert (
        tune.choose_winners([(present, [1]), (row(settings="keys=96"), [0.995])], [present]) == []
    )


def test_a_key_is_timed_on_the_problems_that_it_would_serve():
    general, causal = row().key, row("causal").key
    assert any(case.causal for case in tune.sample_cases(general, {general}))
    assert not any(case.causal for case in tune.sample_cases(general, {general, causal}))
    assert all(case.causal for case in tune.sample_cases(causal, {general, causal}))
    other_direction = replace(causal, kernel="backward")
    assert any(case.causal for case in tune.sample_cases(general, {other_direction}))


def test_every_row_has_a_problem_to_be_timed_on():
    keys = {each.key for each in read_rows(TABLE)}
    assert all(tune.sample_cases(key, keys) for key in keys)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_is_timed_on_problems_with_its_option(variant):
    """Its kernel is forced on them, and reads the option without asking."""
    key = replace(row("few_keys").key, variant=variant)
    case = tune.sample_cases(key, {key})[0]
    options = {name for name in ("alibi", "softcap", "dropout", "mod", "mask") if vars(case)[name]}
    others = {"plain": set(), "bits": {"mask"}, "bias": {"mask"}, "general": {"mask"}}
    assert options == others.get(variant, {variant})
    settings = Settings(torch.device("cpu"), [OURS], rounds=1)
    assert measure_case(case.tiny(), settings)[OURS].failure is None


@pytest.mark.parametrize("variant", PACKED_VARIANTS)
def test_a_row_that_packs_heads_is_timed_on_calls_that_must(variant):
    key = next(each.key for each in read_rows(TABLE) if each.key.variant == variant)
    cases = tune.sample_cases(key, {key})
    assert all(case.batch_invariant and not case.backward for case in cases)
    assert all(case.value_in_key == (key.head_dim > 256) for case in cases)
    settings = Settings(torch.device("cpu"), [OURS], rounds=1)
    assert measure_case(cases[0].tiny(), settings)[OURS].failure is None


def test_kernels_are_counted_by_direction_and_dtype():
    rows = [row(), row(direction="backward", dtype="bf16"), row("causal", dtype="fp16")]
    assert tune.kernel_indices(rows) == [2, 0, 1]


@pytest.mark.parametrize(
    "name", ["csrc/device/kernel.cuh", "cmake/cuda.cmake", "CMakeLists.txt", "setup.py"]
)
def test_a_build_is_reused_until_its_rows_or_sources_change(tmp_path, name):
    source, table = tmp_path / name, tmp_path / "csrc/tuning.txt"
    for path in (source, table):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("before")
    first = tune.fingerprint("rows", tmp_path)
    table.write_text("a winner")
    assert tune.fingerprint("rows", tmp_path) == first != tune.fingerprint("others", tmp_path)
    source.write_text("after")
    assert tune.fingerprint("rows", tmp_path) != first
