"""PyTorch's other entry points under `enable()`, beside our kernel called directly, and stock."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import sdpa_ext
from benchmarks import timing
from benchmarks.results import DIRECT, OURS, Measurement
from benchmarks.runner import Settings, describe_error, fill_in_times
from sdpa_ext._attention import Backend
from sdpa_ext._measure import TOLERANCE, peak_mebibytes, relative_error

DTYPE = torch.bfloat16
HEADS, HEAD_DIM = 16, 128


@dataclass
class Attention:
    """A causal call, and what its backward needs."""

    function: Callable[..., Tensor]
    inputs: list[Tensor]
    grad_out: Tensor

    def forward(self) -> Tensor:
        return self.function(*self.inputs)

    def step(self) -> list[Tensor]:
        out = self.forward()
        return [out, *torch.autograd.grad(out, self.inputs, self.grad_out)]

    def results(self) -> list[Tensor]:
        return [(x.transpose(1, 2).values() if x.is_nested else x).detach() for x in self.step()]


@dataclass(frozen=True)
class RouteCase:
    name: str
    build: Callable[["RouteCase", torch.device, Backend], tuple[Attention, Attention]]
    lengths: tuple[int, ...]  # Of each sequence's keys.
    queries: int | None = None  # Where they differ from the keys.
    eager: bool = False  # Timed by the clock, with the host's work, and not as a CUDA graph.

    def describe(self) -> str:
        queries = f", {self.queries} queries each" if self.queries else ""
        return (
            f"{len(self.lengths)} sequences of {min(self.lengths)} to {max(self.lengths)}{queries}"
            f", {HEADS} heads of {HEAD_DIM}, bfloat16, causal{', eager' * self.eager}"
        )

    def tiny(self) -> "RouteCase":
        lengths = tuple(length // 200 + 2 for length in self.lengths[:2])
        return replace(self, lengths=lengths, queries=self.queries and 5)


def _normal(device: torch.device, *rows: int) -> Tensor:
    return torch.randn(*rows, HEADS, HEAD_DIM, dtype=DTYPE, device=device)


def _packed(case: RouteCase, device: torch.device, backend: Backend) -> tuple[Attention, Tensor]:
    offsets = torch.tensor([0, *case.lengths], device=device).cumsum(0).int()
    longest, total = max(case.lengths), sum(case.lengths)

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return sdpa_ext.varlen_attention(
            query, key, value, offsets, offsets, longest, longest, is_causal=True, backend=backend
        )

    inputs = [_normal(device, total).requires_grad_() for _ in range(3)]
    return Attention(attend, inputs, _normal(device, total)), offsets


def _dense(case: RouteCase, device: torch.device, backend: Backend) -> Attention:
    keys = case.lengths[0]
    queries = case.queries or keys
    *inputs, grad_out = (
        _normal(device, len(case.lengths), length).transpose(1, 2)
        for length in (queries, keys, keys, queries)
    )
    attend = partial(sdpa_ext.attention, is_causal=True, alignment="lower_right", backend=backend)
    return Attention(attend, [x.requires_grad_() for x in inputs], grad_out)


def _jagged(case: RouteCase, device: torch.device, backend: Backend) -> tuple[Attention, Attention]:
    direct, offsets = _packed(case, device, backend)
    bounds = {"min_seqlen": min(case.lengths), "max_seqlen": max(case.lengths)}
    offsets = offsets.long()
    *inputs, grad_out = (
        torch.nested.nested_tensor_from_jagged(x, offsets, **bounds).transpose(1, 2).detach()  # type: ignore[arg-type]
        for x in (*direct.inputs, direct.grad_out)
    )
    attend = partial(F.scaled_dot_product_attention, is_causal=True)
    return Attention(attend, [x.requires_grad_() for x in inputs], grad_out), direct


def _varlen(case: RouteCase, device: torch.device, backend: Backend) -> tuple[Attention, Attention]:
    from torch.nn.attention.varlen import varlen_attn

    direct, offsets = _packed(case, device, backend)
    longest = max(case.lengths)
    sequences = {"cu_seq_q": offsets, "cu_seq_k": offsets, "max_q": longest, "max_k": longest}
    attend = partial(varlen_attn, **sequences, window_size=(-1, 0))  # type: ignore[arg-type]
    return replace(direct, function=attend), direct  # type: ignore[arg-type]


def _lower_right(
    case: RouteCase, device: torch.device, backend: Backend
) -> tuple[Attention, Attention]:
    from torch.nn.attention.bias import causal_lower_right

    direct, bias = _dense(case, device, backend), causal_lower_right(case.queries, case.lengths[0])
    return replace(direct, function=partial(F.scaled_dot_product_attention, attn_mask=bias)), direct


def _in_flash_block(
    case: RouteCase, device: torch.device, backend: Backend
) -> tuple[Attention, Attention]:
    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return F.scaled_dot_product_attention(query, key, value, is_causal=True)

    direct = _dense(case, device, backend)
    return replace(direct, function=attend), direct


LONG_TAIL = (8192, *[2000] * 2, *[300] * 10, *[70] * 17)
ROUTES = [
    RouteCase("route-jagged", _jagged, LONG_TAIL),
    RouteCase("route-varlen", _varlen, LONG_TAIL),
    RouteCase("route-lower-right", _lower_right, (8192, 8192), queries=4096),
    RouteCase("route-flash-block", _in_flash_block, (8192, 8192)),
]
ROUTES += [replace(case, name=f"{case.name}-eager", eager=True) for case in ROUTES]


@contextlib.contextmanager
def _scope(name: str, backend: Backend) -> Iterator[None]:
    if name == OURS:
        sdpa_ext.enable(backend, strict=True, override=True)
    try:
        yield
    finally:
        sdpa_ext.disable()


def _check(attention: Attention, expected: list[Tensor], device: torch.device) -> Measurement:
    errors = list(map(relative_error, attention.results(), expected))
    wrong = max(errors) > TOLERANCE[DTYPE]
    return Measurement(
        errors=dict(zip(("out", "query", "key", "value"), errors, strict=True)),
        peak_mebibytes=peak_mebibytes(attention.step, device),
        failure=f"wrong: it differs from the direct call by {max(errors):.1e}" if wrong else None,
    )


def measure_route(case: RouteCase, settings: Settings) -> dict[str, Measurement]:
    """Errors are against the direct call, whose kernels the other groups hold to float64."""
    torch.manual_seed(0)
    device = settings.device
    routed, direct = case.build(case, device, settings.backend)
    expected = direct.results()
    clock = "eager" if case.eager else "burst"
    measurements, timers = {}, {}
    for name, attention in ((OURS, routed), (DIRECT, direct), ("default", routed)):
        scope = partial(_scope, name, settings.backend)
        phases = {"forward": attention.forward, "step": attention.step}
        try:
            with scope():
                measurements[name] = _check(attention, expected, device)
                for phase, call in phases.items():
                    timers[name, phase] = timing.timer_for(clock, call, scope, device)
        except Exception as error:
            measurements[name] = Measurement(failure=describe_error(error))
    fill_in_times(measurements, timers, timing.rounds_for(clock, settings.rounds))
    return measurements
