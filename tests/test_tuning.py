"""The tuning table's format, and the tuning command's choices."""

from dataclasses import replace

import pytest

from benchmarks import tune

# isort: split
# benchmarks.tune has put this module's folder on the path.
from tuning_table import merge_rows, parse_row, read_rows

TABLE = tune.FLASH / "tuning.txt"


def row(kind="any", settings="", direction="forward", dtype="half", architecture="sm90"):
    return parse_row(f"{architecture} {dtype} {direction} plain 64 64 {kind} {settings}")


def test_the_table_has_each_key_once_and_survives_a_round_trip():
    rows = read_rows(TABLE)
    assert len({each.key for each in rows}) == len(rows) > 0
    assert merge_rows(TABLE.read_text(), rows) == TABLE.read_text()


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("sm90 fp8 forward plain 64 64 any", "fp8"),
        ("sm90 half sideways plain 64 64 any", "sideways"),
        ("sm90 half forward plain 64 64 short+odd", "odd"),
        ("sm90 half forward plain 64 64 any passes=2", "passes"),
        ("sm90 half forward plain 64 64 any keys", "name=number"),
        ("sm90 half forward plain 64", "seven"),
    ],
)
def test_a_bad_row_is_named(line, named):
    with pytest.raises(ValueError, match=named):
        parse_row(line)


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
    other_direction = replace(causal, direction="backward")
    assert any(case.causal for case in tune.sample_cases(general, {other_direction}))


def test_every_row_has_a_problem_to_be_timed_on():
    keys = {each.key for each in read_rows(TABLE)}
    assert all(tune.sample_cases(key, keys) for key in keys)


def test_kernels_are_counted_by_direction_and_dtype():
    rows = [row(), row(direction="backward", dtype="bf16"), row("causal", dtype="fp16")]
    assert tune.kernel_indices(rows) == [1, 0, 2]


@pytest.mark.parametrize(
    "name", ["csrc/cuda/kernel.cuh", "cmake/cuda.cmake", "CMakeLists.txt", "setup.py"]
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
