"""Forward mode and second derivatives, beside MATH and our own first-order call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import contenders, timing
from benchmarks.results import FIRST_ORDER, OURS, Measurement
from benchmarks.runner import Settings, checked, describe_error, fill_in_times
from sdpa_ext._measure import peak_mebibytes, relative_error

# Each takes the query, key and value, a direction for each of them, and grad_out.
Computation = Callable[[Sequence[Tensor]], dict[str, Tensor]]
NAMES = ("query", "key", "value")


def _forward(tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    query, key, value = tensors[:3]
    return {"out": F.scaled_dot_product_attention(query, key, value)}


def _jvp(tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    results = torch.func.jvp(F.scaled_dot_product_attention, (*tensors[:3],), (*tensors[3:6],))
    return {"out": results[0], "tangent": results[1]}


def _step(tensors: Sequence[Tensor], twice: bool = False) -> dict[str, Tensor]:
    leaves = [x.detach().requires_grad_() for x in tensors[:3]]
    out = _forward(leaves)["out"]
    gradients = torch.autograd.grad(out, leaves, tensors[6], create_graph=twice)
    if twice:
        gradients = torch.autograd.grad(gradients, leaves, tensors[3:6])
    return dict(zip(NAMES, gradients, strict=True))


# The phase under which each kind is reported, its computation, and the first-order one beside it.
KINDS: dict[str, tuple[str, Computation, Computation]] = {
    "jvp": ("forward", _jvp, _forward),
    "second": ("step", partial(_step, twice=True), _step),
}


@dataclass(frozen=True)
class DerivativeCase:
    name: str
    kind: str
    shape: tuple[int, int, int, int]
    has_peers: bool = True  # False where MATH would need over a hundred gigabytes.
    on_cpu: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.on_cpu else torch.bfloat16

    def describe(self) -> str:
        return f"{self.shape}, {str(self.dtype).removeprefix('torch.')}"

    def tiny(self) -> "DerivativeCase":
        return replace(self, shape=(2, 2, 100, self.shape[3]))


DERIVATIVES = {
    kind: [
        DerivativeCase(f"{kind}-d64", kind, (16, 16, 1024, 64)),
        DerivativeCase(f"{kind}-d72", kind, (16, 16, 1024, 72)),
        DerivativeCase(f"{kind}-d128", kind, (2, 16, 4096, 128)),
        DerivativeCase(f"{kind}-16k", kind, (2, 4, 16384, 64), has_peers=False),
    ]
    for kind in KINDS
}
ON_CPU = [DerivativeCase(f"cpu-{kind}", kind, (1, 8, 2048, 64), on_cpu=True) for kind in KINDS]


def measure_derivative(case: DerivativeCase, settings: Settings) -> dict[str, Measurement]:
    """Errors are those of the first head, against MATH in float64."""
    torch.manual_seed(0)
    device = torch.device("cpu") if case.on_cpu else settings.device
    # PyTorch would copy a tangent that lay elsewhere in its storage than its primal.
    tensors = [torch.randn(case.shape, dtype=case.dtype, device=device) for _ in range(7)]
    phase, higher, first = KINDS[case.kind]
    runs = {OURS: (OURS, higher), FIRST_ORDER: (OURS, first)}
    if case.has_peers and settings.contenders != [OURS]:
        runs["math"] = "math", higher

    measurements, timers = {}, {}
    for name, (contender, compute) in runs.items():
        scope, call = (
            partial(contenders.scope, contender, settings.backend),
            partial(compute, tensors),
        )
        try:
            with contenders.scope("math"):
                expected = compute([x[:1, :1].double() for x in tensors])
            with scope():
                errors = {n: relative_error(x[:1, :1], expected[n]) for n, x in call().items()}
                measurements[name] = checked(contender, errors, case.dtype)
                measurements[name].peak_mebibytes = peak_mebibytes(call, device)
                timers[name, phase] = timing.timer_for("burst", call, scope, device)
        except Exception as error:
            measurements[name] = Measurement(failure=describe_error(error))
    fill_in_times(measurements, timers, settings.rounds)
    return measurements
