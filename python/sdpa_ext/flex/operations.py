"""PyTorch's operations in terms of the mod program's, by name and with PyTorch's signatures.

At a corner, each has the derivative of PyTorch 2.11: clamp passes the gradient, relu does not.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .program import Operand, Term, Unsupported, arithmetic, bitwise, compare, promoted, select

RULES: dict[str, Callable[..., Term]] = {}


def _rule(*names: str) -> Callable[[Callable[..., Term]], Callable[..., Term]]:
    def register(rule: Callable[..., Term]) -> Callable[..., Term]:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _of_real(operation: str, input: Term) -> Term:
    return arithmetic(operation, input.real())


def _of_two(form: Any, operation: str, input: Term, other: Term) -> Term:
    return form(operation, input, other)


def _logical(operation: str, input: Term, other: Term) -> Term:
    return bitwise(operation, input.to(torch.bool), other.to(torch.bool))


_exp, _log, _log1p, _sqrt, _tanh, _sigmoid, _erf = (
    partial(_of_real, name) for name in ("exp", "log", "log1p", "sqrt", "tanh", "sigmoid", "erf")
)
_abs = partial(arithmetic, "abs")


# Arithmetic.


@_rule("add")
def _add(input: Term, other: Term, *, alpha: Term | None = None) -> Term:
    return input + (other if alpha is None else other * alpha)


@_rule("sub", "subtract")
def _sub(input: Term, other: Term, *, alpha: Term | None = None) -> Term:
    return input - (other if alpha is None else other * alpha)


@_rule("floor_divide", "floordiv")
def _floor_divide(input: Term, other: Term) -> Term:
    if promoted(input, other).is_floating_point:
        rest = _fmod(input, other)
        overshoots = select(other < 0, rest > 0, rest < 0)
        whole = _round((input - rest) / other) - overshoots
        return select(compare("eq", other, 0), _round(input / other), whole)
    return arithmetic("floor_div", input, other)


@_rule("fmod")
def _fmod(input: Term, other: Term) -> Term:
    rest = arithmetic("remainder", select(input < 0, -input, input), _abs(other))
    return select(input < 0, -rest, rest)


@_rule("div", "divide", "true_divide", "truediv")
def _div(input: Term, other: Term, *, rounding_mode: str | None = None) -> Term:
    if rounding_mode is None:
        return input / other
    if rounding_mode not in ("floor", "trunc"):
        raise Unsupported(f"it divides with rounding_mode={rounding_mode!r}")
    if rounding_mode == "floor":
        return _floor_divide(input, other)
    if promoted(input, other).is_floating_point:
        return _trunc(input / other)
    return _floor_divide(input - _fmod(input, other), other)


def _floor(input: Term) -> Term:
    return arithmetic("floor", input) if input.kind == "real" else input


def _round(input: Term) -> Term:
    return arithmetic("round", input) if input.kind == "real" else input


@_rule("trunc", "fix")
def _trunc(input: Term) -> Term:
    return select(input < 0, -_floor(-input), _floor(input))


@_rule("clamp", "clip", "clamp_min")
def _clamp(input: Term, min: Operand | None = None, max: Operand | None = None) -> Term:
    def bounded(operation: str, bound: Operand, passes: Callable[[Term], Term]) -> Term:
        if input.kind != "real":
            return arithmetic(operation, input, bound)
        return select(passes(input), bound, input)

    if min is not None:
        input = bounded("max", min, lambda x: x < min)
    if max is not None:
        input = bounded("min", max, lambda x: x > max)
    return input


@_rule("assign")
def _assign(target: Term, result: Term) -> Term:
    if not torch.can_cast(result.dtype, target.dtype):
        raise Unsupported(f"it changes a value of dtype {target.dtype} in place to {result.dtype}")
    return result.to(target.dtype)


def _logaddexp(input: Term, other: Term) -> Term:
    gap = select(compare("eq", input, other), 0.0, _abs(input - other))  # Both may be -inf.
    return arithmetic("max", input, other) + _log1p(_exp(-gap))


# Activations.


@_rule("softplus")
def _softplus(input: Term, beta: Operand = 1.0, threshold: Operand = 20.0) -> Term:
    return select(input * beta > threshold, input, _log1p(_exp(input * beta)) / beta)


@_rule("gelu")
def _gelu(input: Term, approximate: str = "none") -> Term:
    if approximate == "tanh":
        inner = (input + input * input * input * 0.044715) * math.sqrt(2 / math.pi)
        return input * 0.5 * (_tanh(inner) + 1)
    if approximate != "none":
        raise Unsupported(f"it calls gelu with approximate={approximate!r}")
    return input * 0.5 * (_erf(input * math.sqrt(0.5)) + 1)


@_rule("hardtanh")
def _hardtanh(input: Term, min_val: Operand = -1.0, max_val: Operand = 1.0) -> Term:
    inner = select(compare("le", max_val, input), max_val, input)
    return select(compare("le", input, min_val), min_val, inner)


# Constants.


def _filled(
    input: Term, fill_value: Operand, *, dtype: torch.dtype | None = None, **_: Any
) -> Term:
    """The other keywords say where and how a tensor is stored."""
    dtype = dtype or input.dtype
    if isinstance(fill_value, Term):
        return fill_value.to(dtype)
    return input.program.constant(bool(fill_value) if dtype == torch.bool else fill_value).to(dtype)


def _new(input: Term, size: tuple[()], fill_value: Operand, **keywords: Any) -> Term:
    return _filled(input, fill_value, **keywords)


RULES |= {
    name: partial(_of_real, name)
    for name in [
        "exp",
        "exp2",
        "expm1",
        "log",
        "log2",
        "log1p",
        "sqrt",
        "tanh",
        "sigmoid",
        "sin",
        "cos",
        "atan",
        "erf",
    ]
}
RULES |= {
    name: partial(_of_two, form, operation)
    for form, operation, names in [
        (arithmetic, "mul", "mul multiply"),
        (arithmetic, "remainder", "remainder mod"),
        (arithmetic, "min", "minimum min"),
        (arithmetic, "max", "maximum max"),
        (bitwise, "bit_and", "bitwise_and and"),
        (bitwise, "bit_or", "bitwise_or or"),
        (bitwise, "bit_xor", "bitwise_xor xor"),
        (bitwise, "shift_left", "bitwise_left_shift lshift"),
        (bitwise, "shift_right", "bitwise_right_shift rshift"),
        (_logical, "bit_and", "logical_and"),
        (_logical, "bit_or", "logical_or"),
        (_logical, "bit_xor", "logical_xor"),
        (compare, "lt", "lt less"),
        (compare, "le", "le less_equal"),
        (compare, "eq", "eq"),
        (compare, "ne", "ne not_equal"),
    ]
    for name in names.split()
}
_FORMULAS: dict[str, Callable[..., Term]] = {
    "gt greater": lambda input, other: input > other,
    "ge greater_equal": lambda input, other: compare("le", other, input),
    "bitwise_not invert": lambda input: bitwise("bit_not", input),
    "logical_not": lambda input: compare("eq", input, 0),
    "isnan": lambda input: compare("ne", input, input),
    "isinf": lambda input: compare("eq", _abs(input), math.inf),
    "isfinite": lambda input: _abs(input) < math.inf,
    "where": lambda condition, input, other: select(condition, input, other),
    "masked_fill": lambda input, mask, value: select(mask, value, input).to(input.dtype),
    "neg negative": lambda input: -input,
    "abs absolute": lambda input: _abs(input),
    "sign sgn": lambda input: (input > 0).to(input.dtype) - (input < 0).to(input.dtype),
    "pow": lambda input, exponent: arithmetic("pow", input, exponent),
    "square": lambda input: input * input,
    "cube": lambda input: input * input * input,
    "reciprocal": lambda input: arithmetic("div", 1.0, input),
    "rsqrt": lambda input: arithmetic("div", 1.0, _sqrt(input)),
    "log10": lambda input: _log(input) / math.log(10),
    "logaddexp": _logaddexp,
    "tan": lambda input: _of_real("sin", input) / _of_real("cos", input),
    "sinh": lambda input: (_of_real("expm1", input) - _of_real("expm1", -input.real())) * 0.5,
    "cosh": lambda input: (_exp(input) + _exp(-input.real())) * 0.5,
    "arctan": RULES["atan"],
    "hypot": lambda input, other: _sqrt(input * input + other * other),
    "lerp": lambda input, end, weight: input + (end - input) * weight,
    "floor": _floor,
    "ceil": lambda input: -_floor(-input),
    "round": _round,
    "frac": lambda input: input - _trunc(input),
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "relu": lambda input: select(compare("le", input, 0), 0, input),
    "relu6": lambda input: _hardtanh(input, 0, 6),
    "leaky_relu": lambda input, negative_slope=0.01: select(
        input > 0, input, input * negative_slope
    ),
    "elu": lambda input, alpha=1.0: select(input > 0, input, _of_real("expm1", input) * alpha),
    "expit": RULES["sigmoid"],
    "silu": lambda input: input * _sigmoid(input),
    "mish": lambda input: input * _tanh(_softplus(input)),
    "softsign": lambda input: input / (_abs(input) + 1),
    "log_sigmoid": lambda input: arithmetic("min", input, 0.0) - _log1p(_exp(-_abs(input))),
    "cast": lambda input, dtype: input.to(dtype),
    "detach": lambda input: arithmetic("detach", input) if input.kind == "real" else input,
    "pos positive clone contiguous squeeze item": lambda input, memory_format=None: input,
    "full_like new_tensor": _filled,
    "zeros_like": partial(_filled, fill_value=0),
    "ones_like": partial(_filled, fill_value=1),
    "new_full": _new,
    "new_zeros": partial(_new, fill_value=0),
    "new_ones": partial(_new, fill_value=1),
}
RULES |= {name: rule for names, rule in _FORMULAS.items() for name in names.split()}
