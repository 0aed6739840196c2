"""A PrivateUse1 device called "host", whose memory is the CPU's.

It stands in for a vendor's plug-in: its tensors dispatch on the PrivateUse1 key, and each
operation runs the CPU's kernel on an alias of the same bytes. It has no attention kernel. A
process has one PrivateUse1 device for life, so only subprocesses call install().
"""

import torch
from torch.utils._pytree import tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
CPU_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CPU)
# These only rewrite a tensor's sizes and strides, so the CPU's kernels serve any device.
VIEWS = (aten.as_strided, aten.view, aten._reshape_alias, aten.unfold)

_libraries = []


def _alias(tensor, empty, device):
    """Points `empty` at the bytes of `tensor`, and keeps them alive."""
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        owner.data_ptr(), device, owner.nbytes()
    )
    storage.owner = owner
    aten.set_.source_Storage_storage_offset.redispatch(
        CPU_KERNEL, empty, storage, tensor.storage_offset(), tensor.shape, tensor.stride()
    )
    return empty


def _as_cpu(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if isinstance(value, torch.Tensor) and value.device.type == "host":
        return _alias(value, torch.empty(0, dtype=value.dtype), torch.device("cpu"))
    return value


def _as_host(value):
    if isinstance(value, torch.Tensor):
        empty = torch._C._acc.create_empty_tensor((0,), value.dtype)
        return _alias(value, empty, torch.device("host", 0))
    return value


def _run_on_cpu(op, *args, **kwargs):
    assert "attention" not in op.name(), f"the host device has no {op.name()}"
    names = [argument.name for argument in op._schema.arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    written = [argument.name for argument in op._schema.arguments if argument.is_write]
    # An empty `out=` tensor is one that the kernel will allocate.
    unallocated = [name for name in written if name in kwargs and given[name].numel() == 0]

    cpu_args, cpu_kwargs = tree_map(_as_cpu, (args, kwargs))
    if "bitwise" in op.name():  # Python is handed a wrapped number as an int, which these refuse.
        cpu_args = [torch.as_tensor(x) for x in cpu_args]
    cpu_kwargs |= {name: torch.empty(0, dtype=given[name].dtype) for name in unallocated}
    result = op(*cpu_args, **cpu_kwargs)
    for name in unallocated:
        _alias(cpu_kwargs[name], given[name], given[name].device)

    if not written:
        return tree_map(_as_host, result)
    return given[written[0]] if len(written) == 1 else tuple(given[name] for name in written)


def _copy(source, destination, non_blocking=False):
    _as_cpu(destination).copy_(_as_cpu(source))
    return destination


def _resize(tensor, size, memory_format=None):
    if list(tensor.shape) == list(size):
        return tensor
    assert tensor.numel() == 0, "the host device resizes only empty tensors"
    return _alias(torch.empty(size, dtype=tensor.dtype), tensor, tensor.device)


def _view_kernel(op):
    return lambda *args: op.redispatch(CPU_KERNEL, *args)


def install():
    _setup_privateuseone_for_python_backend(rename="host")
    everything, named = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(_run_on_cpu, "PrivateUse1")
    named.impl("_copy_from", _copy, "PrivateUse1")
    named.impl("resize_", _resize, "PrivateUse1")
    for view in VIEWS:
        named.impl(view.default, _view_kernel(view.default), "PrivateUse1")
    _libraries.extend((everything, named))
    # Autograd's thread for a device frees a backward's tensors after the call has returned, and
    # aborts the process if Python has begun to exit by then.
    torch.autograd.set_multithreading_enabled(False)
    return torch.device("host", 0)
