"""Keeps the overrideable op away from PyTorch's meta function, which knows only plain 4-D calls.

Our kernel at the autograd keys exchanges it for our own op. But `run_decompositions` meets it below
those keys, and so do fake tensors in inference mode.
"""

from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode

from ._call import OVERRIDEABLE
from ._decomposition import PRIVATE_OPS

# The devices on which the op is ours.
served_keys = {"CPU", "CUDA"}


def _exchange(mode: Any, op: Any, types: Any, arguments: Any, keywords: Any) -> Any:
    if torch._C._dispatch_key_for_device(arguments[0].device.type) not in served_keys:
        return mode.__torch_dispatch__(op, types, arguments, keywords)
    with mode:
        if torch.onnx.is_in_onnx_export():
            return PRIVATE_OPS[op](*arguments, **keywords)
        return op._op_dk(torch.DispatchKey.CPU, *arguments, **keywords)  # It serves any device.


for _mode in (FakeTensorMode, FunctionalTensorMode):
    torch.library.register_torch_dispatch(OVERRIDEABLE, _mode, _exchange)
