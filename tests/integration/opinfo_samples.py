"""Runs PyTorch's OpInfo samples for SDPA through our backend. test_opinfo.py starts it."""

import torch
from target import DEVICE, ON_GPU
from torch.testing._internal.common_methods_invocations import op_db

from checking import check
from families import CPU, EFFICIENT, FLASH
from sdpa_ext import _C

POSITIONAL = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def main():
    (info,) = (op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention")
    kernels = [EFFICIENT] if ON_GPU else [CPU]
    if ON_GPU and torch.cuda.get_device_capability() == (9, 0) and _C.build_info()["flash"]:
        kernels.append(FLASH)

    passed = 0
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        for sample in info.sample_inputs(DEVICE, dtype, requires_grad=True):
            arguments = dict(zip(POSITIONAL, (sample.input, *sample.args), strict=False))
            for kernel in kernels:
                print(kernel.name, sample.summary())
                with kernel.selected():
                    check(kernel, arguments | sample.kwargs, "sdpa", cancellation=True)
                passed += 1
    assert passed > 0
    print(passed, "samples passed")


if __name__ == "__main__":
    main()
