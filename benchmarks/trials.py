"""Times single rows of the tuning table, in a process that a bad candidate may end or hang."""

import multiprocessing
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from multiprocessing.connection import Connection

import torch

from benchmarks.cases import Case

PATIENCE_SECONDS = 10.0
COMPILE_SECONDS = 30.0  # More, for a mod's kernels.


@dataclass(frozen=True)
class Trial:
    case: Case
    direction: str
    index: int  # Of the compiled kernel, among those of its direction.


def run_trials(trials: list[Trial]) -> Iterator[float | str]:
    """For each trial, milliseconds or the reason for its rejection. CUDA must not be in use yet."""
    context = multiprocessing.get_context("fork")
    done = 0
    while done < len(trials):
        receiver, sender = context.Pipe(duplex=False)
        worker = context.Process(target=_work, args=(trials[done:], sender))
        worker.start()
        sender.close()
        try:
            while done < len(trials):
                if not receiver.poll(
                    PATIENCE_SECONDS + COMPILE_SECONDS * bool(trials[done].case.mod)
                ):
                    raise TimeoutError
                yield receiver.recv()
                done += 1
        except (EOFError, TimeoutError) as error:
            yield "crashed" if isinstance(error, EOFError) else "hung"
            done += 1
        finally:
            worker.kill()
            worker.join()


def _work(trials: list[Trial], results: Connection) -> None:
    # These import sdpa_ext, which must be the build with the candidates.
    from benchmarks import contenders, timing
    from benchmarks.accuracy import Reference
    from benchmarks.flex import make_flex_inputs
    from benchmarks.inputs import make_inputs
    from benchmarks.results import OURS
    from sdpa_ext._C import _testing
    from sdpa_ext._measure import TOLERANCE

    _testing.keep_family(True)
    for case, same_case in groupby(trials, lambda trial: trial.case):
        inputs = (make_flex_inputs if case.mod else make_inputs)(case, torch.device("cuda"))
        reference = Reference(case, inputs)
        forward = contenders.forward(OURS, case, inputs)
        without_dropout = contenders.forward(
            OURS, replace(case, dropout=case.dropout * 1e-30), inputs
        )
        for trial in same_case:
            _testing.force_rows(**{trial.direction: trial.index})
            with contenders.scope(OURS, "flash", case):
                # A kernel for dropout is checked with so little of it that no weight is dropped.
                errors = reference.errors(inputs.run(without_dropout))
                wrong = [name for name, error in errors.items() if error > TOLERANCE[case.dtype]]
                if wrong:
                    results.send("wrong " + ", ".join(f"{n} {errors[n]:.0e}" for n in wrong))
                else:
                    call = forward if trial.direction == "forward" else partial(inputs.run, forward)
                    timer = timing.graph_timer(call)
                    time.sleep(timing.PAUSE_SECONDS)
                    results.send(statistics.median(timer()))
