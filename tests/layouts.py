"""The same values at other strides and offsets, cut from buffers that are otherwise NaN."""

import math

# Kernels read these in place, given a head dim that is a multiple of 16 bytes.
IN_PLACE = ("contiguous", "transposed", "sequence_first", "sliced")
NEEDING_A_COPY = ("offset1", "offset2", "offset3", "odd_rows", "columns", "strided")
LAYOUTS = IN_PLACE + NEEDING_A_COPY


def arrange(tensor, layout):
    """A new leaf with `tensor`'s values. Outside it, a bool buffer holds True."""
    if layout == "contiguous" or tensor.dim() < 2:
        return tensor

    def buffer(*shape):
        return tensor.new_full(shape, math.nan if tensor.is_floating_point() else 1)

    *leading, rows, columns = tensor.shape
    if layout == "transposed" and leading:
        view = buffer(*leading[:-1], rows, leading[-1], columns).transpose(-3, -2)
    elif layout in ("transposed", "sequence_first"):
        view = buffer(rows, *leading, columns).movedim(0, -2)
    elif layout == "sliced":
        view = buffer(*leading, rows + 5, columns + 32)[..., 2 : 2 + rows, 16 : 16 + columns]
    elif layout == "odd_rows":
        view = buffer(*leading, rows, columns + 3)[..., :columns]
    elif layout == "columns":
        view = buffer(*leading, columns, rows).mT
    elif layout == "strided":
        view = buffer(*leading, rows, 2 * columns)[..., ::2]
    else:
        offset = int(layout.removeprefix("offset"))
        view = buffer(tensor.numel() + offset + 64)[offset:][: tensor.numel()].view(tensor.shape)
    return view.copy_(tensor.detach()).detach().requires_grad_(tensor.requires_grad)
