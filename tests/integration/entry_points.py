"""PyTorch's entry points behind the arguments of our own calls, eager or compiled."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.varlen import AuxRequest, varlen_attn

LENGTHS, KEY_LENGTHS = (70, 3, 130), (90, 4, 170)
VARLEN_OPTIONS = inspect.signature(varlen_attn).parameters

each_way = pytest.mark.parametrize("way", ["eager", "aot_eager"])


def run_as(way, function):
    return function if way == "eager" else torch.compile(function, backend=way, fullgraph=True)


def jagged(rows, offsets, longest=None):
    bounds = {} if longest is None else {"min_seqlen": 1, "max_seqlen": longest}
    return torch.nested.nested_tensor_from_jagged(rows, offsets, **bounds).transpose(1, 2)


def through_jagged(attend, knows_longest=True):
    """`attend` takes jagged tensors, and the result takes the arguments of varlen_attention."""

    def function(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, alignment=None, **options):
        query_offsets = cu_seq_q.long()
        key_offsets = query_offsets if torch.equal(cu_seq_q, cu_seq_k) else cu_seq_k.long()
        query = jagged(query, query_offsets, max_q if knows_longest else None)
        key, value = (
            jagged(x, key_offsets, max_k if knows_longest else None) for x in (key, value)
        )
        out = attend(query, key, value, **options)
        assert out.shape[:3] == query.shape[:3]
        return out.transpose(1, 2).values(), None

    return function


def sdpa(*arguments, **options):
    return F.scaled_dot_product_attention(*arguments, **options)


def through_varlen(is_causal=False, alignment=None, window_size=(-1, -1), **arguments):
    window = (window_size[0], 0) if is_causal else window_size
    if "enable_gqa" not in VARLEN_OPTIONS:
        arguments.pop("enable_gqa", None)
    if "key_lengths" in arguments:
        arguments["seqused_k"] = arguments.pop("key_lengths")
    return varlen_attn(**arguments, window_size=window, return_aux=AuxRequest(lse=True))
