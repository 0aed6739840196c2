"""Times candidate rows for the flash kernels' tuning table, and merges the winners into it.

CANDIDATES has the table's format, and may repeat a key. Each key's present row competes too.
Rows with other keys are left as they are.
"""

import argparse
import hashlib
import os
import statistics
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.cases import Case
from benchmarks.trials import Trial, run_trials

ROOT = Path(__file__).parents[1]
TABLE = ROOT / "csrc/plan/tuning.txt"
sys.path.append(str(ROOT / "cmake"))

from tuning_table import (  # noqa: E402
    DIRECTIONS,
    DTYPES,
    PACKED_VARIANTS,
    TRAITS,
    Key,
    Row,
    compiled_rows,
    merge_rows,
    read_rows,
    read_text,
)

TORCH_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
MASKS = {"bits": "random", "bias": "learned", "general": "learned"}
SOURCE_SUFFIXES = (".cmake", ".cpp", ".cu", ".cuh", ".h", ".in", ".py")
# A candidate must beat the present row by more than timings vary.
LEAST_GAIN = 1.01
# A sample on which dQ has a pass of its own, if there is a row with one. Of a family's keys, a
# sample goes to the one with the weightiest traits, and this outweighs all but the last two.
SPLIT = "split_backward"
PRECEDENCE = (*TRAITS[:-2], SPLIT, *TRAITS[-2:])
# Queries, keys and shape traits.
SAMPLES = [
    (3000, 3000, set[str]()),
    (6144, 6144, {"long"}),
    (6144, 6144, {"causal"}),
    (700, 700, {"short"}),
    (250, 250, {"short", "fits_128", SPLIT}),
    (380, 380, {"short", "causal", SPLIT}),
    (1024, 1024, {"short"}),
    (1024, 1024, {"short", "causal"}),
    (3072, 60, {"few_keys"}),
    (100, 1500, {"short", "fits_128", "few_queries"}),
    (900, 900, {"short", SPLIT, "small"}),
    (56, 56, {"short", "fits_128", "few_keys", SPLIT, "tiny"}),
]


def timed_dtype(key: Key) -> str:
    """Both 16-bit dtypes compile to the same schedule, so one stands for both."""
    return DTYPES[key.dtype][-1]


def sample_cases(key: Key, table_keys: set[Key]) -> list[Case]:
    """Problems of the kinds that this key serves and no more specific one does."""

    def family(other: Key) -> Key:
        return replace(other, kernel=other.direction, kind="any")

    needs = {
        other: [*other.traits, *[SPLIT] * (other.kernel == SPLIT)]
        for other in table_keys | {key}
        if family(other) == family(key)
    }
    packs = key.variant in PACKED_VARIANTS
    is_wide = key.variant == "packed_general" and key.head_dim > 256  # It has no other kernel.
    cases = []
    for queries, keys, traits in SAMPLES:
        weights = {
            rival: sum(1 << PRECEDENCE.index(trait) for trait in needed)
            for rival, needed in needs.items()
            if traits.issuperset(needed)
        }
        if key in weights and weights[key] == max(weights.values()):
            causal = "causal" in traits
            usual = 18432 // max(queries, keys), 2048 // key.head_dim
            batch, heads = (1, 6) if "small" in traits else usual
            cases.append(
                Case(
                    f"{queries}x{keys}" + "-causal" * causal,
                    (batch, heads, queries, key.head_dim),
                    TORCH_DTYPES[timed_dtype(key)],
                    causal=causal,
                    mask=MASKS.get(key.variant),
                    dropout=0.1 * (key.variant == "dropout"),
                    softcap=30.0 if key.variant.endswith(("softcap", "_general")) else None,
                    alibi=key.variant == "alibi",
                    mod="softcap" if key.variant == "mod" else None,
                    keys=keys,
                    value_dim=key.value_dim,
                    value_in_key=key.variant.startswith("latent"),
                    kv_heads=1 if packs else None,
                    backward=not packs,
                    batch_invariant=packs and not is_wide,  # Such a call always packs heads.
                )
            )
    return cases


def kernel_indices(rows: list[Row]) -> list[int]:
    """Each row's last kernel, counted as the build lists them."""
    indices = {
        id(row): index
        for direction in DIRECTIONS
        for index, (row, _) in enumerate(compiled_rows(rows, direction))
    }
    return [indices[id(row)] for row in rows]


def choose_winners(times: list[tuple[Row, list[float | str]]], present: list[Row]) -> list[Row]:
    """For each key, the fastest row that was never rejected, unless the present one is as good."""
    best: dict[Key, tuple[float, Row]] = {}
    for row, results in times:
        if results and not any(isinstance(result, str) for result in results):
            mean = statistics.geometric_mean(map(float, results))
            score = mean if row in present else mean * LEAST_GAIN
            if row.key not in best or score < best[row.key][0]:
                best[row.key] = score, row
    return [row for _, row in best.values() if row not in present]


def fingerprint(table: str, root: Path = ROOT) -> str:
    """Of the rows and the sources. The usual table is left out: winners are merged into it."""
    digest = hashlib.sha256(table.encode())
    for pattern in ("CMakeLists.txt", "setup.py", "csrc/**/*", "cmake/*", "python/**/*"):
        for path in sorted(root.glob(pattern)):
            if path.suffix in SOURCE_SUFFIXES or path.name == "CMakeLists.txt":
                digest.update(path.read_bytes())
    return digest.hexdigest()


def build(rows: list[Row], folder: Path) -> None:
    """Installs the package into `folder` with these rows, unless it is there already."""
    table, text = folder / "rows.txt", "".join(f"{row}\n" for row in rows)
    built, wanted = folder / "built.txt", fingerprint(text)
    if built.exists() and built.read_text(encoding="utf-8") == wanted:
        return
    folder.mkdir(parents=True, exist_ok=True)
    table.write_text(text, encoding="utf-8")
    install = ["pip", "install", "--no-deps", "--upgrade", "--target", str(folder), str(ROOT)]
    variables = {"SDPA_EXT_TUNING_TABLE": str(table), "TORCH_CUDA_ARCH_LIST": "9.0"}
    subprocess.check_call([sys.executable, "-m", *install], env=os.environ | variables)
    built.write_text(wanted, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tune", description=__doc__)
    parser.add_argument("candidates", type=Path)
    parser.add_argument("--table", type=Path, default=TABLE)
    parser.add_argument("--folder", type=Path, default=ROOT / "build/tuning", help="for the build")
    parser.add_argument("--build-only", action="store_true", help="needs no GPU")
    options = parser.parse_args()
    try:
        present, candidates = read_rows(options.table), read_rows(options.candidates)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if foreign := [row for row in candidates if row.key.architecture != "sm90"]:
        parser.error(f"the flash kernels run on sm90 alone, but a candidate is: {foreign[0]}")

    rows = [row for row in present if row.key.architecture == "sm90"] + candidates
    built = [replace(row, key=replace(row.key, dtype=timed_dtype(row.key))) for row in rows]
    build(built, options.folder.resolve())
    if options.build_only:
        return
    sys.path.insert(0, str(options.folder.resolve()))

    tuned_keys = {row.key for row in candidates}
    entries = [
        (Trial(case, row.key.direction, index), position)
        for position, (row, index) in enumerate(zip(rows, kernel_indices(built), strict=True))
        if row.key in tuned_keys
        for case in sample_cases(row.key, {other.key for other in rows})
    ]
    entries.sort(key=lambda entry: str(entry[0].case))
    times: list[tuple[Row, list[float | str]]] = [(row, []) for row in rows]
    results = run_trials([trial for trial, _ in entries])
    for (trial, position), result in zip(entries, results, strict=True):
        shown = result if isinstance(result, str) else f"{result:.4f} ms"
        print(f"{trial.case.name:17} {shown:12} {rows[position]}", flush=True)
        times[position][1].append(result)

    winners = choose_winners(times, present)
    options.table.write_text(merge_rows(read_text(options.table), winners), encoding="utf-8")
    print(f"\n{len(winners)} rows merged into {options.table}", *winners, sep="\n")


if __name__ == "__main__":
    main()
