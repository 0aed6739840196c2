"""Attention as its formula, with every score in memory: what the kernels are compared with.

    score(i, j) = cap(scale * query[i] . key[j]) - slope * |i + diagonal - j| + mask(i, j)
    out[i]      = sum_j dropout(softmax(score(i, .), sink))[j] * value[j]

On float64 tensors this is the truth. On narrower ones it rounds after each operation, as plain
PyTorch code does, and its error is the yardstick for a kernel's.
"""

import math

import torch

# Beside a mask this large, rounding score + mask to float32 decides the weights.
HUGE_MASK = 1024.0


def attention(
    query,
    key,
    value,
    attn_mask=None,
    dropout_p=0.0,
    is_causal=False,
    *,
    enable_gqa=False,
    alignment="upper_left",
    key_lengths=None,
    **options,
):
    """Returns (out, lse) for the arguments of `sdpa_ext.attention`, and those of `_attend`."""
    queries, keys = query.size(-2), key.size(-2)
    columns = torch.arange(keys, device=query.device)
    distance = columns - torch.arange(queries, device=query.device)[:, None]
    exists = torch.ones_like(distance, dtype=torch.bool)
    if key_lengths is not None:
        keys = key_lengths.clamp(0, keys).view(-1, *[1] * (query.dim() - 1))
        exists = columns < keys
        key, value = (torch.where(exists.mT, tensor, 0) for tensor in (key, value))
    if alignment == "lower_right":
        distance = distance - (keys - queries)
    if enable_gqa:
        key, value = (_repeat_heads(tensor, query.size(-3)) for tensor in (key, value))
    return _attend(query, key, value, distance, exists, attn_mask, dropout_p, is_causal, **options)


def varlen_attention(
    query,
    key,
    value,
    cu_seq_q,
    cu_seq_k,
    max_q,
    max_k,
    *,
    dropout_p=0.0,
    is_causal=False,
    enable_gqa=False,
    alignment="upper_left",
    key_lengths=None,
    **options,
):
    """Returns (out, lse) for packed (tokens, heads, dim) tensors, as one block-diagonal problem."""
    query_sequence, rows = _locate(cu_seq_q, query.size(0))
    key_sequence, columns = _locate(cu_seq_k, key.size(0))
    lengths = cu_seq_k.diff()
    if key_lengths is not None:
        lengths = torch.minimum(lengths, key_lengths.clamp(min=0))
    valid = columns < lengths[key_sequence]
    if alignment == "lower_right":
        rows = rows + (lengths - cu_seq_q.diff())[query_sequence]
    key, value = (
        _repeat_heads(torch.where(valid[:, None], tensor.transpose(0, 1), 0), query.size(1))
        for tensor in (key, value)
    )
    exists = (query_sequence[:, None] == key_sequence) & valid
    distance = columns - rows[:, None]
    out, lse = _attend(
        query.transpose(0, 1), key, value, distance, exists, None, dropout_p, is_causal, **options
    )
    return out.transpose(0, 1), lse


def _locate(offsets, total):
    """Each packed token's sequence, and its position there."""
    tokens = torch.arange(total, device=offsets.device)
    sequence = torch.searchsorted(offsets[1:].long(), tokens, right=True)
    return sequence, tokens - offsets[sequence]


def _repeat_heads(tensor, heads):
    if tensor.size(-3) == heads:
        return tensor
    return tensor.repeat_interleave(heads // tensor.size(-3), dim=-3)


def _attend(
    query,
    key,
    value,
    distance,
    exists,
    mask,
    dropout_p,
    is_causal,
    *,
    scale=None,
    window_size=None,
    softcap=None,
    alibi_slopes=None,
    sinks=None,
    keep=None,
    float32_scores=False,
    trace=None,
):
    """`distance` is j - (i + diagonal), and `keep` the dropout mask.

    `float32_scores` rounds score + mask to float32 where the mask is huge, as a kernel does.
    `trace` is a dict that receives the intermediate values.
    """
    dtype = query.dtype
    wide = torch.promote_types(dtype, torch.float32)

    def rounded(tensor):  # Autograd rounds the gradient at the same place.
        return tensor.to(dtype).to(wide)

    if scale is None:
        scale = 1 / math.sqrt(query.size(-1)) if query.size(-1) else 1.0
    query, key, value = query.to(wide), key.to(wide), value.to(wide)
    scores = rounded(rounded(query @ key.mT) * scale)
    if softcap:
        scores = rounded(softcap * rounded(torch.tanh(scores / softcap)))
    if alibi_slopes is not None:
        scores = rounded(scores - alibi_slopes.to(wide)[:, None, None] * distance.abs())

    left, right = window_size or (-1, -1)
    visible = exists
    if left >= 0:
        visible = visible & (distance >= -left)
    if is_causal or right >= 0:
        visible = visible & (distance <= (0 if is_causal else right))
    if mask is not None and mask.dtype == torch.bool:
        visible = visible & mask
    elif mask is not None:
        mask = mask.to(wide)
        total = scores + mask
        beside_huge = total.float().to(wide) if float32_scores else total
        scores = torch.where(mask.abs() >= HUGE_MASK, beside_huge, rounded(total))
    scores = torch.where(visible, scores, -math.inf)

    # The sink is one more column, which also gives a row with no keys something to reduce.
    if sinks is None:
        sink = scores.new_full((*scores.shape[:-1], 1), -math.inf)
    else:
        sink = sinks.to(wide)[:, None, None].expand(*scores.shape[:-1], 1)
    logits = torch.cat([scores, sink], dim=-1)
    shift = logits.detach().amax(-1, keepdim=True)
    empty = shift == -math.inf
    exponentials = torch.exp(logits - shift.masked_fill(empty, 0))
    row_sum = exponentials.sum(-1, keepdim=True).masked_fill(empty, 1)
    lse = (shift + row_sum.log()).squeeze(-1)
    softmax = rounded(exponentials / row_sum)

    weights = softmax[..., :-1]
    if dropout_p > 0:
        weights = rounded(weights * keep * (1 / (1 - dropout_p) if dropout_p < 1 else 0))
    out = weights @ value
    lse = lse.expand(out.shape[:-1])
    if trace is not None:
        trace.update(query=query, key=key, value=value, mask=mask, sink=sink, scale=scale)
        trace.update(softmax=softmax, weights=weights, out=out)
    return out.to(dtype), lse
