"""Measures one case: each contender is checked and captured, then all are timed in turn."""

import math
import warnings
from dataclasses import dataclass, replace
from functools import partial

import torch

from benchmarks import contenders, timing
from benchmarks.accuracy import Reference
from benchmarks.cases import Case
from benchmarks.flex import make_flex_inputs
from benchmarks.inputs import Inputs, make_inputs
from benchmarks.results import OURS, Measurement
from sdpa_ext._attention import Backend
from sdpa_ext._measure import TOLERANCE, peak_mebibytes

# A peer is timed unless it is plainly wrong, so that a strict check never hides a fast one.
PEER_TOLERANCE_FACTOR = 10


@dataclass(frozen=True)
class Settings:
    device: torch.device
    contenders: list[str]
    backend: Backend = "auto"
    rounds: int = timing.ROUNDS
    record_kernels: bool = True


def describe_error(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"


def checked(name: str, errors: dict[str, float], dtype: torch.dtype) -> Measurement:
    """A contender's measurement, which is marked as wrong if an error is too large."""
    worst, error = max(errors.items(), key=lambda item: item[1])
    tolerance = TOLERANCE[dtype] * (1 if name == OURS else PEER_TOLERANCE_FACTOR)
    failure = f"wrong: error {error:.1e} in {worst}, over {tolerance:.0e}"
    return Measurement(errors=errors, failure=failure if error > tolerance else None)


def fill_in_times(
    measurements: dict[str, Measurement], timers: dict[tuple[str, str], timing.Timer], rounds: int
) -> None:
    """Runs timers that are keyed by contender and phase."""
    for (name, phase), time in timing.median_times(timers, rounds).items():
        measurements[name].milliseconds[phase] = time


def measure_case(case: Case, settings: Settings) -> dict[str, Measurement]:
    device = torch.device("cpu") if case.on_cpu else settings.device
    inputs = (make_flex_inputs if case.mod else make_inputs)(case, device)
    reference = Reference(case, inputs)
    measurements = {}
    timers: dict[tuple[str, str], timing.Timer] = {}
    for name in contenders.expand(settings.contenders, case, device):
        try:
            with contenders.scope(name, settings.backend, case), warnings.catch_warnings():
                if name != OURS:
                    warnings.simplefilter("ignore")  # A backend that refuses warns at length.
                measurements[name], phases = _prepare(name, case, inputs, reference, settings)
            timers |= {(name, phase): timer for phase, timer in phases.items()}
        except Exception as error:
            measurements[name] = Measurement(failure=describe_error(error))
    fill_in_times(measurements, timers, timing.rounds_for(case.clock, settings.rounds))
    return measurements


def _prepare(
    name: str, case: Case, inputs: Inputs, reference: Reference, settings: Settings
) -> tuple[Measurement, dict[str, timing.Timer]]:
    """Everything about a contender but its times, and a timer for each phase."""
    device = inputs.query.device
    forward = contenders.forward(name, case, inputs, settings.backend)
    step = partial(inputs.run, forward)
    # The reference cannot know a contender's dropout mask, so the check runs without one.
    undropped = (
        contenders.forward(name, replace(case, dropout=0.0), inputs) if case.dropout else forward
    )
    errors = reference.errors(inputs.run(undropped))
    # Scores like a model's are judged later, by the peers' errors.
    measurement = Measurement(errors=errors) if case.scores else checked(name, errors, case.dtype)
    if case.scores and name == OURS and math.isinf(max(errors.values())):
        measurement.failure = f"wrong: {max(errors, key=errors.__getitem__)} is not finite"
    measurement.peak_mebibytes = peak_mebibytes(step, device)

    calls: dict[str, timing.Call] = {"forward": forward}
    if case.backward:
        calls["step"] = step
    replayed = device.type == "cuda" and case.clock in ("burst", "sustained")
    if replayed and settings.record_kernels and (name == OURS or not case.scores):
        measurement.kernel_microseconds = timing.kernel_microseconds(step)
    scope = partial(contenders.scope, name, settings.backend, case)
    return measurement, {
        phase: timing.timer_for(case.clock, call, scope, device) for phase, call in calls.items()
    }


def compile_flex(case: Case, device: torch.device) -> str:
    """Runs FlexAttention once, which leaves its kernels in Inductor's disk cache."""
    try:
        inputs = (make_flex_inputs if case.mod else make_inputs)(case, device)
        inputs.run(contenders.forward(contenders.FLEX, case, inputs))
    except Exception as error:
        return describe_error(error)
    return "compiled"
