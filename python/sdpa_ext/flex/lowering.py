"""From the steps that tracing records to a mod program. Each list of steps is lowered once."""

import functools
from typing import Any, NamedTuple

import torch

from .. import _C
from .operations import RULES
from .program import Program, Term, Unsupported

# An operation of RULES, the earlier steps that are its operands, and the keywords of the last ones.
# A name that starts with "#" is one of the others that `_lower` knows, with fields of its own.
Step = tuple[Any, ...]


class UnsupportedStep(Unsupported):
    def __init__(self, cause: str, step: int) -> None:
        super().__init__(cause)
        self.step = step


class _Tensor(NamedTuple):
    position: int
    dtype: torch.dtype


@functools.lru_cache(maxsize=4096)
def program_for(steps: tuple[Step, ...], score: int, visible: int | None) -> str:
    program = Program()
    terms = _lower(program, steps)
    text = program.text(terms[score], program.constant(True) if visible is None else terms[visible])
    try:
        _C.check_mod_program(text)
    except ValueError as error:
        raise Unsupported(str(error).removeprefix("sdpa_ext: ")) from None
    return text


@functools.lru_cache(maxsize=4096)
def dtype_of_last(steps: tuple[Step, ...]) -> torch.dtype:
    return _lower(Program(), steps)[-1].dtype


@functools.lru_cache(maxsize=4096)
def needs_float64(steps: tuple[Step, ...]) -> bool:
    """Whether PyTorch keeps more of a table's digits than float32 has, as of a timestamp's.

    Float64 alone says little: Dynamo makes such a scalar of each of NumPy's constants.
    """
    dtypes = [getattr(each, "dtype", None) for each in _lower(Program(), steps)]
    from_wide_table: set[int] = set()
    for index, step in enumerate(steps):
        match step:
            case ("#tensor", torch.float64, rank) if rank > 0:
                return True
            case ("#load", _, _):
                derived = True
            case (_, tuple(operands), _):
                derived = not from_wide_table.isdisjoint(operands)
                if derived and torch.float64 in (dtypes[each] for each in (index, *operands)):
                    return True
            case _:
                continue
        if derived and dtypes[index] in (torch.int32, torch.int64):
            from_wide_table.add(index)
    return False


def _lower(program: Program, steps: tuple[Step, ...]) -> list[Any]:
    results: list[Any] = []
    result: Any
    for step in steps:
        try:
            match step:
                case ("#input", name, dtype):
                    result = program.append(name, dtype)
                case ("#number", dtype):
                    result = program.argument(dtype)
                case ("#option", option):
                    result = option
                case ("#tensor", dtype, rank):
                    result = _Tensor(program.tensor(dtype, rank), dtype)
                case ("#load", tensor, indices):
                    result = _load(program, results[tensor], [results[each] for each in indices])
                case (name, operands, keywords):
                    result = _apply(name, [results[each] for each in operands], keywords)
        except Unsupported as error:
            raise UnsupportedStep(str(error), len(results)) from None
        results.append(result)
    return results


def _load(program: Program, tensor: _Tensor, indices: list[Term]) -> Term:
    for index in indices:
        if index.kind != "integer" or index.dtype == torch.uint8:  # PyTorch takes that for a mask.
            raise Unsupported(f"it indexes a tensor with a value of dtype {index.dtype}")
    positions = (index.position for index in indices)
    return program.append("load", tensor.dtype, tensor.position, *positions)


def _apply(name: str, operands: list[Any], keywords: tuple[str, ...]) -> Term:
    count = len(operands) - len(keywords)
    try:
        return RULES[name](*operands[:count], **dict(zip(keywords, operands[count:], strict=True)))
    except (AttributeError, TypeError):
        given = ", ".join([f"{count} positional arguments", *keywords])
        raise Unsupported(f"it calls {name} in a form that is not supported ({given})") from None
