"""What a run measures, its JSON file, and the ratios drawn from it. Needs no torch."""

import json
import math
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

OURS, FLEX = "ours", "flex"
TWIN = "is_causal"  # Ours too, with the option where a flex case has a mod.
DIRECT = "direct"  # Our kernel called by name, where OURS reaches it through PyTorch.
UNPAGED = "unpaged"  # Ours on the same keys, packed.
INVARIANT = "invariant"  # Ours with batch_invariant=True.
FIRST_ORDER = "first-order"  # Our plain forward beside a JVP, or step beside a second derivative.
FA3, FA4 = "fa3", "fa4"
# Beside stock, where a case has them.
BASELINES = (FLEX, FA3, FA4, DIRECT, UNPAGED, INVARIANT, FIRST_ORDER)
STOCK = "stock"  # For each figure, the fastest of PyTorch's own backends.
FUSED = ("cudnn", "flash", "efficient")
PHASES = ("forward", "step")


@dataclass
class Measurement:
    """One contender on one case."""

    milliseconds: dict[str, float] = field(default_factory=dict)  # By phase.
    peak_mebibytes: float | None = None
    errors: dict[str, float] = field(default_factory=dict)  # By output or gradient.
    kernel_microseconds: dict[str, float] = field(default_factory=dict)
    failure: str | None = None  # Why it has no times, or why they do not count.


@dataclass
class Result:
    group: str
    case: str
    description: str
    contenders: dict[str, Measurement] = field(default_factory=dict)
    seconds: float = 0.0

    def resolve(self, name: str, phase: str) -> str | None:
        """The contender that `name` stands for in a phase, if it has a time that counts."""
        times = {
            contender: measurement.milliseconds[phase]
            for contender, measurement in self.contenders.items()
            if phase in measurement.milliseconds and measurement.failure is None
            if contender == name or (name == STOCK and contender not in (OURS, TWIN, *BASELINES))
        }
        return min(times, key=times.__getitem__, default=None)

    def time(self, name: str, phase: str) -> float | None:
        contender = self.resolve(name, phase)
        return None if contender is None else self.contenders[contender].milliseconds[phase]

    def peak(self, name: str) -> float | None:
        contender = self.resolve(name, "step") or self.resolve(name, "forward")
        return None if contender is None else self.contenders[contender].peak_mebibytes

    def best_peer(self, phase: str) -> str:
        """The fastest of stock and FlashAttention."""
        times = {name: time for name in (STOCK, FA3, FA4) if (time := self.time(name, phase))}
        return min(times, key=times.__getitem__, default=STOCK)

    def speedup(self, name: str, over: str, phase: str) -> float | None:
        return ratio(self.time(over, phase), self.time(name, phase))

    def error_ratios(self) -> dict[str, float]:
        """Each of our errors over the largest finite one among PyTorch's fused kernels."""
        peers = [x.errors for name, x in self.contenders.items() if name in FUSED]
        ratios = {}
        for name, error in self.contenders.get(OURS, Measurement()).errors.items():
            if known := [x[name] for x in peers if 0 < x.get(name, 0) < math.inf]:
                ratios[name] = error / max(known)
        return ratios

    def worst_error_ratio(self) -> tuple[str, float] | None:
        return max(self.error_ratios().items(), key=lambda item: item[1], default=None)

    @property
    def failure(self) -> str | None:
        return self.contenders[OURS].failure if OURS in self.contenders else None


@dataclass
class Run:
    setup: dict[str, object]
    results: list[Result] = field(default_factory=list)

    def groups(self) -> dict[str, list[Result]]:
        groups: dict[str, list[Result]] = {}
        for result in self.results:
            groups.setdefault(result.group, []).append(result)
        return groups

    def save(self, path: Path) -> None:
        """Replaces the file in one step, so that a run that is killed leaves it whole."""
        partial = path.with_name(path.name + ".partial")
        partial.write_text(json.dumps(asdict(self), indent=1) + "\n", encoding="utf-8")
        partial.replace(path)

    @classmethod
    def load(cls, *paths: Path) -> "Run":
        """Merges files. Where several have a case, the last one's stands."""
        setup, results = {}, {}
        for path in paths:
            saved = json.loads(path.read_text(encoding="utf-8"))
            setup = saved["setup"]
            for entry in saved["results"]:
                contenders = {name: Measurement(**x) for name, x in entry["contenders"].items()}
                results[entry["case"]] = Result(**entry | {"contenders": contenders})
        return cls(setup, list(results.values()))


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


def geometric_mean(ratios: Iterable[float | None]) -> float | None:
    """None unless every case has a ratio: a mean over some would flatter whoever failed."""
    values = list(ratios)
    known = [value for value in values if value is not None]
    return statistics.geometric_mean(known) if known and len(known) == len(values) else None
