"""Lets FlopCounterMode count our ops as it counts PyTorch's attention: masks save nothing."""

import functools
import math
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils.flop_counter import register_flop_formula

from .._call import BACKWARD, FORWARD, HVP, JVP, by_name

# How many products of each op run along the keys' head dim, and along the values'.
_PRODUCTS = {FORWARD: (1, 1), BACKWARD: (3, 2), JVP: (3, 3), HVP: (10, 6)}


def _count(op: OpOverload, *shapes: Any, out_shape: Any) -> int:
    call = by_name(op, shapes)
    keys = call["key"][-2] if call["cu_seq_q"] is None else call["max_k"]
    scores = math.prod(call.get("grad_out", out_shape[0])[:-1]) * keys
    on_keys, on_values = _PRODUCTS[op]
    return 2 * scores * (on_keys * call["query"][-1] + on_values * call["value"][-1])


for _op in _PRODUCTS:
    register_flop_formula(_op.overloadpacket)(functools.partial(_count, _op))


@register_flop_formula(torch.ops.sdpa_ext._paged_attention)
def _paged(query: Any, key: Any, value: Any, *others: Any, out_shape: Any, **options: Any) -> int:
    _, table, _, max_k, *_ = others
    return 2 * query[0] * query[1] * min(max_k, table[1] * key[1]) * (query[2] + value[3])


def _flex_products(query: Any, key: Any, value: Any, on_keys: int, on_values: int) -> int:
    scores = max(query[0], key[0]) * query[1] * query[2] * key[2]
    return 2 * scores * (on_keys * query[3] + on_values * value[3])


@register_flop_formula(torch.ops.sdpa_ext._flex_forward)
def _flex_forward(query: Any, key: Any, value: Any, *others: Any, out_shape: Any) -> int:
    return _flex_products(query, key, value, 1, 1)


@register_flop_formula(torch.ops.sdpa_ext._flex_backward)
def _flex_backward(query: Any, key: Any, value: Any, *others: Any, out_shape: Any) -> int:
    return _flex_products(query, key, value, 3, 2)
