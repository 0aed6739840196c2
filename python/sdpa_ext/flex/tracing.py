"""Runs the mods on stand-ins for their arguments, and records what they do.

It happens on every call and takes microseconds, so nothing that a mod reads can go stale, wherever
it is kept. Every tensor and number that a mod uses becomes an argument of its program, so a new
value never makes a new program. What a mod does to whole tensors simply runs in PyTorch.
"""

from __future__ import annotations

import functools
import numbers
import re
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, cast

import torch
from torch import Tensor

from .lowering import Step, UnsupportedStep, dtype_of_last, program_for
from .operations import RULES
from .program import DTYPES, Unsupported

Mod = Callable[..., Any]

_INTEGER, _REAL, _BOOL = (("#number", dtype) for dtype in (torch.int64, torch.float32, torch.bool))
_POSITIONS = [("#input", name, torch.int64) for name in ("batch", "head", "query", "key")]
_OPTIONS = (type(None), str, torch.dtype, torch.device, torch.layout, torch.memory_format)
_LOADABLE = frozenset(DTYPES)
_CASTS = {
    "bool": torch.bool,
    "byte": torch.uint8,
    "char": torch.int8,
    "short": torch.int16,
    "int": torch.int32,
    "long": torch.int64,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "float": torch.float32,
    "double": torch.float64,
}
_PYTHON_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
# Each returns the tensor that it is given, or a view of all of it.
_IDENTITIES = frozenset(("contiguous", "pos", "positive", "squeeze"))
_BINARY = [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
]


class Trace:
    """A mod program and its arguments."""

    __slots__ = (
        "_aliases",
        "_grad",
        "_known",
        "captured",
        "device",
        "integers",
        "program",
        "reals",
        "scale",
        "steps",
    )

    def __init__(
        self,
        score_mod: Mod | None,
        mask_mod: Mod | None,
        query: Tensor,
        score_extras: tuple[Any, ...] = (),
        mask_extras: tuple[Any, ...] = (),
        scale: float | Tensor | None = None,
    ) -> None:
        """The extras are further arguments, as Dynamo passes what a mod captures."""
        self.device = query.device
        self.steps: list[Step] = [("#input", "score", query.dtype), *_POSITIONS]
        self.captured: list[Tensor] = []
        self.integers: list[Any] = []
        self.reals: list[float] = []
        self._known: dict[int, tuple[int, Tensor]] = {}
        self._aliases: list[list[Value]] = []  # Each is a value and what detach() made of it.
        self._grad = torch.is_grad_enabled()

        score, visible, first_of_mask = 0, None, None
        if isinstance(scale, Tensor):  # As a captured tensor, it can be traced and can learn.
            score, scale = Value(self, 0).mul_(scale).step, 1.0
        self.scale = scale  # What is left for the op to apply.
        try:
            if score_mod is not None:
                score = self._result(
                    score_mod(Value(self, score), *self._positions(), *score_extras)
                )
            first_of_mask = len(self.steps)
            if mask_mod is not None:
                visible = self._result(mask_mod(*self._positions(), *mask_extras))
        except Unsupported as error:
            culprit = {"score_mod": score_mod} if first_of_mask is None else {"mask_mod": mask_mod}
            raise _naming(culprit, error) from error
        finally:
            if torch.is_grad_enabled() != self._grad:  # Dynamo's copy of a mod has no `with`.
                torch.set_grad_enabled(self._grad)
        try:
            self.program = program_for(tuple(self.steps), score, visible)
        except Unsupported as error:
            mods = {"score_mod": score_mod, "mask_mod": mask_mod}
            if isinstance(error, UnsupportedStep):
                del mods["mask_mod" if error.step < first_of_mask else "score_mod"]
            raise _naming(mods, error) from None

    def record(self, step: Step) -> Value:
        steps = self.steps
        steps.append(step)
        if self._grad and not torch.is_grad_enabled():
            if not torch._C._is_fwd_grad_enabled():
                raise Unsupported("it calls a torch.autograd.Function, or enters inference mode")
            steps.append(("detach", (len(steps) - 1,), ()))
        return Value(self, len(steps) - 1)

    def assign(self, target: Any, result: Value) -> Value:
        """Ends an operation in place, which all who hold the target see."""
        if type(target) is not Value:
            raise Unsupported("it changes a tensor in place")
        if self._grad and not torch.is_grad_enabled() and target.dtype.is_floating_point:
            raise Unsupported("it changes a floating-point value in place under no_grad")
        target.step = self.record(("assign", (target.step, result.step), ())).step
        aliases = self._aliases_of(target)
        for alias in aliases:
            if alias is not target:
                del alias.step  # It keeps its own gradient, so a later read of it is refused.
        aliases[:] = [target]
        return target

    def _aliases_of(self, value: Value) -> list[Value]:
        for aliases in self._aliases:
            if any(each is value for each in aliases):
                return aliases
        self._aliases.append([value])
        return self._aliases[-1]

    def cast(self, given: Any, dtype: torch.dtype, copy: bool = False) -> Any:
        if isinstance(given, Tensor):
            return given.to(dtype, copy=copy)
        if not copy and given.dtype == dtype:
            return given
        return self.record(("cast", (self.operand(given), self.operand(dtype)), ()))

    def _convert(self, given: Any, options: tuple[Any, ...], copy: bool) -> Any:
        """`to`, `type` and `type_as`, of whose options only a dtype changes a value."""
        dtype = given.dtype
        for option in options:
            if isinstance(option, Tensor | Value):
                dtype = option.dtype
            elif isinstance(option, torch.dtype):
                dtype = option
            elif isinstance(option, type) and option in _PYTHON_DTYPES:
                dtype = _PYTHON_DTYPES[option]
            elif isinstance(option, str):
                try:
                    torch.device(option)
                except RuntimeError:  # Such as "torch.LongTensor".
                    raise Unsupported(f"it converts a value to {option!r}") from None
            elif not isinstance(option, (*_OPTIONS, int)):
                raise Unsupported(f"it converts a value to {option!r}")
        return self.cast(given, dtype, copy)

    def call(self, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if name[-1] == "_" and name[:-1] in RULES:
            return self.assign(arguments[0], self.call(name[:-1], arguments, keywords))
        if keywords.pop("inplace", False):
            return self.assign(arguments[0], self.call(name, arguments, keywords))
        if name == "pow" and len(arguments) == 2 and type(power := arguments[1]) is int:
            if power in (2, 3):
                name, arguments = "square" if power == 2 else "cube", arguments[:1]
        elif name in ("to", "type", "type_as"):
            flags = [each for each in arguments if type(each) is bool]  # non_blocking, then copy.
            copy = keywords.pop("copy", any(flags[1:]))
            return self._convert(arguments[0], (*arguments[1:], *keywords.values()), copy)
        elif name in _IDENTITIES and arguments and type(arguments[0]) is Value:
            return arguments[0]
        elif name not in RULES:
            raise Unsupported(f"it uses the operation {name!r}")
        given = (*arguments, *keywords.values())
        result = self.record((name, tuple(map(self.operand, given)), tuple(keywords)))
        if name == "detach":
            if not result.dtype.is_floating_point:
                return given[0]
            self._aliases_of(given[0]).append(result)
        return result

    def operand(self, given: Any) -> int:
        """The step that stands for a value, a number, a scalar tensor or an option."""
        kind = type(given)
        if kind is Value:
            return given.step
        step: Step
        if kind is int or kind is torch.SymInt:
            if kind is int and not -(2**63) <= given < 2**63:
                raise Unsupported(f"it computes with {given}, which does not fit in int64")
            self.integers.append(given)
            step = _INTEGER
        elif kind is float:
            self.reals.append(given)
            step = _REAL
        elif kind is bool:
            self.integers.append(int(given))
            step = _BOOL
        elif isinstance(given, _OPTIONS):
            step = ("#option", given)
        elif isinstance(given, tuple | list) and not given:
            step = ("#option", ())
        else:
            return self.operand(self._as_scalar(given))
        self.steps.append(step)
        return len(self.steps) - 1

    def load(self, tensor: Tensor, indices: tuple[Any, ...]) -> Value:
        known = self._known.get(id(tensor))
        if known is None:
            known = self._known[id(tensor)] = len(self.steps), tensor  # Keeps its id its own.
            if tensor.dtype not in _LOADABLE:
                if tensor.is_complex() or tensor.is_quantized:
                    raise Unsupported(f"it captures a tensor of dtype {tensor.dtype}")
                tensor = tensor.float() if tensor.is_floating_point() else tensor.long()
            self.captured.append(tensor)
            self.steps.append(("#tensor", tensor.dtype, len(indices)))
        steps = [each.step if type(each) is Value else self.operand(each) for each in indices]
        return self.record(("#load", known[0], tuple(steps)))

    def _positions(self) -> tuple[Value, ...]:
        return Value(self, 1), Value(self, 2), Value(self, 3), Value(self, 4)

    def _as_scalar(self, given: Any) -> Any:
        if isinstance(given, Tensor):
            if given.dim() > 0 and given.numel() != 1:
                raise Unsupported(f"it computes with a whole tensor, of shape {tuple(given.shape)}")
            if given.device != self.device and given.is_cpu:
                if type(given) is Tensor and not given.requires_grad:
                    number = given.item()
                    is_wide = given.dtype == torch.float64
                    return self.cast(number, given.dtype, copy=True) if is_wide else number
                given = given.to(self.device)
            return self.load(given, (0,) * given.dim())
        if isinstance(given, Lookup):
            raise Unsupported(f"it computes with a tensor's slice, of shape {tuple(given.shape)}")
        if isinstance(given, torch.SymFloat):  # Dynamo keeps it symbolic only as a factor.
            one = torch.ones((), dtype=torch.float64, device=self.device)
            return self.cast(self.load(one * cast(float, given), ()), torch.float32, copy=True)
        if isinstance(given, torch.SymBool):
            return bool(given)
        if isinstance(given, numbers.Real):
            return int(given) if isinstance(given, numbers.Integral) else float(given)
        if type(given).__module__ == "numpy" and getattr(given, "ndim", None) == 0:
            return given.item()
        raise Unsupported(f"it computes with a {type(given).__name__}")

    def _result(self, result: Any) -> int:
        if type(result) is Value:
            return result.step
        if isinstance(result, (*_OPTIONS, tuple, list)):
            raise Unsupported(f"it returns a {type(result).__name__}, and not a number")
        return self.operand(result)


class Value:
    """Stands in for a scalar tensor that depends on a mod's arguments."""

    __slots__ = ("step", "trace")
    __array_ufunc__ = None  # A NumPy scalar then leaves an operator to us.
    shape = torch.Size()

    def __init__(self, trace: Trace, step: int) -> None:
        self.trace = trace
        self.step = step

    @property
    def dtype(self) -> torch.dtype:
        return dtype_of_last(tuple(self.trace.steps[: self.step + 1]))

    @property
    def device(self) -> torch.device:
        return self.trace.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def where(self, condition: Any, other: Any) -> Any:
        return self.trace.call("where", (condition, self, other), {})

    def __getattr__(self, name: str) -> Any:
        if name == "step":
            raise Unsupported("it changes a value or its detach() in place, and reads the other")
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        if not callable(getattr(Tensor, name)):
            raise Unsupported(f"it reads the attribute {name!r}")
        if name in _CASTS:
            return lambda memory_format=None: self.trace.cast(self, _CASTS[name])
        return lambda *arguments, **keywords: self.trace.call(name, (self, *arguments), keywords)

    def __pow__(self, other: Any) -> Any:
        return self.trace.call("pow", (self, other), {})

    def __getitem__(self, index: Any) -> Any:
        raise Unsupported("it indexes a scalar")

    def __len__(self) -> int:
        if not self.shape:
            raise Unsupported("it needs a value as a sequence, as torch.tensor and as_tensor do")
        return self.shape[0]

    def __bool__(self) -> NoReturn:
        raise Unsupported(
            "it needs the truth of a value, as if, and, or, not, min and max do; write "
            "torch.where, &, |, ~, torch.minimum and torch.maximum"
        )

    def __index__(self) -> NoReturn:
        raise Unsupported("it needs a value as a Python number, as a list or the math module does")

    def __array__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise Unsupported("it gives a value to NumPy, as an array's index or otherwise")

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: tuple[Any, ...] = (), keywords: Any = None
    ) -> Any:
        if function is _GETITEM:  # The commonest case, and the quickest way through it.
            tensor, given = arguments
            if type(given) is Value and tensor.ndim == 1:
                return given.trace.load(tensor, (given,))
            indices = given if type(given) is tuple else (given,)
            if len(indices) == tensor.dim() and {*map(type, indices)} == _ONLY_VALUES:
                return indices[0].trace.load(tensor, indices)
        name, swapped = _operation_of(function)
        trace = _trace_among((*arguments, *(keywords or {}).values()))
        if name in ("getitem", "index"):
            return _index(trace, arguments[0], (None,) * arguments[0].dim(), arguments[1])
        if name == "embedding":
            return _embedding(trace, *arguments, **(keywords or {}))
        keywords = dict(keywords or {})
        if swapped:
            names = ("input", "condition" if name == "where" else "other")[len(arguments) :]
            first, second, *others = *arguments, *map(keywords.pop, names)
            arguments = (second, first, *others)
        return trace.call(name, arguments, keywords)


_GETITEM, _ONLY_VALUES = Tensor.__getitem__, {Value}


class Lookup(Value):
    """A captured tensor with some of its indices, as `table[h]` is in `table[h][q]`."""

    __slots__ = ("indices", "tensor")

    def __init__(self, trace: Trace, tensor: Tensor, indices: tuple[Any, ...]) -> None:
        self.trace = trace
        self.tensor = tensor
        self.indices = indices  # None where a dim has none yet.

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        sizes = zip(self.tensor.shape, self.indices, strict=True)
        return torch.Size([size for size, index in sizes if index is None])

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    def __getitem__(self, index: Any) -> Value:
        return _index(self.trace, self.tensor, self.indices, index)

    def __iter__(self) -> Iterator[Value]:
        return (self[position] for position in range(self.shape[0]))


def _index(trace: Trace, tensor: Tensor, indices: tuple[Any, ...], given: Any) -> Value:
    given = list(given) if isinstance(given, tuple | list) else [given]
    free = [dim for dim, index in enumerate(indices) if index is None]
    for position, index in enumerate(given):
        if index is ...:
            given[position : position + 1] = [slice(None)] * (len(free) - len(given) + 1)
    if len(given) > len(free):
        raise IndexError(f"too many indices for a tensor of shape {tuple(tensor.shape)}")

    merged, missing = list(indices), len(free)
    for dim, index in zip(free, given, strict=False):
        if type(index) is Value:
            index = Value(trace, index.step)  # The mod may yet change its own in place.
        else:
            if type(index) is slice and index.start is index.stop is index.step is None:
                continue
            if index is None or isinstance(index, slice):
                raise Unsupported("it takes a slice at a position that depends on its arguments")
            size = tensor.size(dim)
            if type(index) is type(size) is int and not -size <= index < size:
                raise IndexError(f"index {index} is out of bounds for dim {dim} of size {size}")
        merged[dim] = index
        missing -= 1
    return Lookup(trace, tensor, tuple(merged)) if missing else trace.load(tensor, tuple(merged))


def _embedding(
    trace: Trace,
    input: Value,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Value:
    if padding_idx is not None or max_norm is not None or scale_grad_by_freq or sparse:
        raise Unsupported("it uses an embedding with an option")
    return _index(trace, weight, (None, None), input)


def _trace_among(arguments: Any) -> Any:
    for each in arguments:
        if isinstance(each, Value):
            return each.trace
        if isinstance(each, tuple | list) and (trace := _trace_among(each)):
            return trace
        if isinstance(each, slice) and (trace := _trace_among((each.start, each.stop))):
            return trace
    return None


@functools.cache
def _operation_of(function: Any) -> tuple[str, bool]:
    """A PyTorch function's name in RULES, and whether its first two arguments are swapped."""
    name = function.__name__.partition(".")[0].removeprefix("special_")
    if name.startswith("__"):
        name = name.strip("_")
        if name[0] in "ir" and name[1:] in (*_BINARY, "div", "pow"):
            return name[1:], name[0] == "r"
    # Tensor.where takes the condition second.
    return ("sub", True) if name == "rsub" else (name, function is Tensor.where)


def _define_operators() -> None:
    def binary(name: str) -> Callable[..., Value]:
        def method(self: Value, other: Any) -> Value:
            trace = self.trace
            first = self.step if type(self) is Value else trace.operand(self)
            second = other.step if type(other) is Value else trace.operand(other)
            return trace.record((name, (first, second), ()))

        return method

    def in_place(name: str) -> Callable[..., Value]:
        return lambda self, other: self.trace.call(f"{name}_", (self, other), {})

    def reflected(name: str) -> Callable[..., Value]:
        return lambda self, other: self.trace.call(name, (other, self), {})

    def unary(name: str) -> Callable[..., Value]:
        return lambda self: self.trace.call(name, (self,), {})

    for name in (*_BINARY, "lt", "le", "gt", "ge", "eq", "ne"):
        setattr(Value, f"__{name}__", binary(name))
    for name in (*_BINARY, "pow"):
        setattr(Value, f"__r{name}__", reflected(name))
        setattr(Value, f"__i{name}__", in_place(name))
    for name in ("neg", "pos", "abs", "invert"):
        setattr(Value, f"__{name}__", unary(name))


_define_operators()


def _naming(mods: dict[str, Mod | None], cause: Unsupported) -> Unsupported:
    names = (f"the {role} {_name_of(mod)!r}" for role, mod in mods.items() if mod is not None)
    return Unsupported(f"sdpa_ext cannot compile {' with '.join(names)}: {cause}")


def _name_of(mod: Mod) -> str:
    if isinstance(mod, torch.fx.GraphModule):  # Dynamo's copy, whose nodes recall their source.
        stacks = (node.stack_trace or "" for node in reversed(mod.graph.nodes))
        if names := re.findall(r", in (\S+)", next(filter(None, stacks), "")):
            return names[-1]
    return getattr(mod, "__name__", type(mod).__name__)
