"""Reads and writes tuning.txt, for the build and for the tuning command."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

DTYPES = {"fp16": ("fp16",), "bf16": ("bf16",), "half": ("fp16", "bf16")}
VARIANTS = ("plain", "bias", "dropout", "general")
# In rising weight, as in core/tuning.h.
TRAITS = ("short", "causal", "fits_128", "few_keys", "few_queries", "costly_sums", "small", "tiny")
COMMON_SETTINGS = {"queries": 128, "keys": 128, "stages": 2, "mask_stages": 2, "blocks": 1}
DEFAULT_SETTINGS = {
    "forward": {
        **COMMON_SETTINGS,
        "query_stages": 1,
        "query_in_registers": 0,
        "take_turns": 1,
        "early_keys": 0,
        "lean_producer": 1,
    },
    "backward": {
        **COMMON_SETTINGS,
        "grad_stages": 2,
        "key_stages": 1,
        "value_stages": 1,
        "outbox": 0,
        "passes": 1,
        "chores": 0,
        "lean_producer": 0,
        "dq_most_keys": 0,
        "dq_keys": 0,
        "dq_queries": 128,
        "dq_stages": 4,
        "dq_in_registers": 1,
    },
}


@dataclass(frozen=True)
class Key:
    architecture: str
    dtype: str
    direction: str
    variant: str
    head_dim: int
    value_dim: int
    kind: str

    @property
    def traits(self) -> list[str]:
        return [] if self.kind == "any" else self.kind.split("+")


@dataclass(frozen=True)
class Row:
    key: Key
    settings: dict[str, int]

    @property
    def all_settings(self) -> dict[str, int]:
        return {**DEFAULT_SETTINGS[self.key.direction], **self.settings}

    def __str__(self) -> str:
        key = self.key
        settings = " ".join(f"{name}={value}" for name, value in self.settings.items())
        return (
            f"{key.architecture} {key.dtype} {key.direction:8} {key.variant:7} "
            f"{key.head_dim:3} {key.value_dim:3} {key.kind:12} {settings}"
        )


def parse_row(line: str) -> Row | None:
    """The row on a line, or None for a comment or a blank."""
    words = line.partition("#")[0].split()
    if not words:
        return None
    if len(words) < 7 or not (words[4].isdigit() and words[5].isdigit()):
        raise ValueError(f"a row starts with the seven words of its key: {line.strip()}")
    if not all(word.partition("=")[2].isdigit() for word in words[7:]):
        raise ValueError(f"a setting is written name=number: {line.strip()}")
    architecture, dtype, direction, variant, head_dim, value_dim, kind, *settings = words
    key = Key(architecture, dtype, direction, variant, int(head_dim), int(value_dim), kind)
    row = Row(key, {name: int(value) for name, value in (word.split("=") for word in settings)})
    for given, known in (
        ([dtype], DTYPES),
        ([direction], DEFAULT_SETTINGS),
        ([variant], VARIANTS),
        (key.traits, TRAITS),
        (list(row.settings), DEFAULT_SETTINGS.get(direction, {})),
    ):
        for word in given:
            if word not in known:
                raise ValueError(f"{word!r} is not one of {', '.join(known)} in: {line.strip()}")
    return row


def read_rows(path: Path) -> list[Row]:
    return [row for line in path.read_text().splitlines() if (row := parse_row(line))]


def merge_rows(text: str, rows: list[Row]) -> str:
    """The table with these rows in place of those with their keys; every other line is kept."""
    waiting = {row.key: row for row in rows}
    lines = []
    for line in text.splitlines():
        old = parse_row(line)
        lines.append(str(waiting.pop(old.key)) if old and old.key in waiting else line)
    return "\n".join([*lines, *map(str, waiting.values())]) + "\n"
