"""
Pretend GPUs, so that a GPU's code path runs where there is none.

The numbers stay on the CPU, and each storage carries the name of the device that it pretends to be
on. As under CUDA, an operation on two devices raises, and reading a value waits for the device.
Streams, kernels and NCCL are not modelled.
"""

from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
from torch import Tensor

CPU = torch.device("cpu")

_FACTORIES_THAT_COPY = {"tensor", "as_tensor", "new_tensor"}
_READS = {"_local_scalar_dense", "equal", "nonzero", "masked_select"}
_ACROSS_DEVICES = {"copy_", "_foreach_copy_", "set_", "_has_compatible_shallow_copy_type"}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}  # Their indices may be on the CPU.

waits = []
"""The name of each operation for which the host has waited."""


@contextmanager
def pretend_devices():
    """Makes devices such as `"cuda:0"` and `"cuda:1"` work. Yields `waits`, emptied."""
    from torch.overrides import TorchFunctionMode
    from torch.utils._python_dispatch import TorchDispatchMode

    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return _call(function, args, dict(kwargs or {}))

    class Kernels(TorchDispatchMode):
        def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunction():
                return _run(kernel, args, kwargs or {})

    waits.clear()
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch.cuda, "device", nullcontext))
        stack.enter_context(Functions())
        stack.enter_context(Kernels())
        yield waits


@contextmanager
def counting_kernels():
    """Yields the `calls` of each kernel, and the size of the `widest_float64` result."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Counting(TorchDispatchMode):
        calls, widest_float64 = Counter(), 0

        def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
            self.calls[str(kernel)] += 1
            result = kernel(*args, **(kwargs or {}))
            if isinstance(result, Tensor) and result.dtype == torch.float64:
                self.widest_float64 = max(self.widest_float64, result.numel())
            return result

    with Counting() as kernels:
        yield kernels


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        return tensor.untyped_storage() if is_plain else None


def _device_of(tensor):
    return getattr(_storage(tensor), "pretends", CPU)


def placed(tensor, device):
    """Declares a tensor and all its aliases to be on a device, and returns it."""
    storage = _storage(tensor)
    if storage is not None:
        storage.pretends = device
    return tensor


def _named(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, device):
        context.source = _device_of(tensor)
        return placed(tensor.clone(), device)

    @staticmethod
    def backward(context, gradient):
        return placed(gradient.clone(), context.source), None


def _move(tensor, device, dtype=None, non_blocking=False, copy=False):
    source, dtype = _device_of(tensor), dtype or tensor.dtype
    if source == device:
        return tensor.to(dtype, copy=copy)
    if CPU in (source, device) and not non_blocking:
        waits.append("copy")
    return _Copy.apply(tensor, device).to(dtype)


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = _device_of(args[0]), args[0].dtype, *args[1:]
    if args and isinstance(args[0], int):
        args = _named(args[0]), *args[1:]
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    device = _device_of(tensor) if device is None else _named(device)
    return _move(tensor, device, dtype, non_blocking, copy)


def _as_numpy(tensor, *args, **kwargs):
    if _device_of(tensor) != CPU:
        raise TypeError(f"can't convert {_device_of(tensor)} device type tensor to numpy")
    return tensor.numpy()


def _as_list(tensor):
    if _device_of(tensor) != CPU:
        waits.append("tolist")
    return tensor.tolist()


_METHODS = {
    Tensor.device.__get__: _device_of,
    Tensor.is_cuda.__get__: lambda tensor: _device_of(tensor) != CPU,
    Tensor.get_device: lambda tensor: -1 if _device_of(tensor) == CPU else _device_of(tensor).index,
    Tensor.cpu: lambda tensor: _move(tensor, CPU),
    Tensor.cuda: lambda tensor, device=None: _move(tensor, _named(device or 0)),
    Tensor.to: _to,
    Tensor.numpy: _as_numpy,
    Tensor.__array__: _as_numpy,
    Tensor.tolist: _as_list,
}


def _call(function, args, kwargs):
    """Stands in for the functions that name or move between devices."""
    if function in _METHODS:
        return _METHODS[function](*args, **kwargs)
    name, device = getattr(function, "__name__", ""), kwargs.get("device")
    if device is None and name in ("new_tensor", "__deepcopy__"):
        device = _device_of(args[0])
    if device is None or _named(device).type == "meta":
        return function(*args, **kwargs)
    device = _named(device)
    if name == "as_tensor" and isinstance(args[0], Tensor):
        return _move(args[0], device, kwargs.get("dtype"))
    if name in _FACTORIES_THAT_COPY and device != CPU:
        waits.append(name)
    kwargs.pop("device", None)
    made = function(*args, **kwargs)
    return placed(made, device) if isinstance(made, Tensor) else made


def _run(kernel, args, kwargs):
    """Checks the devices of a kernel's inputs, and puts its outputs on theirs."""
    from torch.utils._pytree import tree_leaves

    name = kernel.overloadpacket.__name__
    if name.startswith(("_foreach_", "_fused_", "_amp_foreach")):  # Each place is an operation.
        lists = [each for each in args if isinstance(each, list) and len(each) == len(args[0])]
        devices = [_common_device(name, [*inputs, *args[1:]]) for inputs in zip(*lists)]
        outputs = kernel(*args, **kwargs)
        for output, device in zip(outputs or (), devices):
            placed(output, device)
        return outputs
    inputs = tree_leaves((args, kwargs))
    device = _common_device(name, inputs[:1] if name in _INDEXING else inputs)
    is_read = name in _READS and device != CPU
    if name == "copy_" and [*map(_device_of, args[:2])].count(CPU) == 1:
        is_read = not (args[2:] and args[2])  # That argument is `non_blocking`.
    if is_read:
        waits.append(name)
    outputs = kernel(*args, **kwargs)
    if name not in _ACROSS_DEVICES and device != CPU:
        for output in tree_leaves(outputs):
            if isinstance(output, Tensor):
                placed(output, device)
    return outputs


def _common_device(name, inputs):
    tensors = [each for each in inputs if isinstance(each, Tensor)]
    # A single number on the CPU goes with any device, unless it is what is written.
    written = tensors[:1] if name.endswith("_") else []
    devices = {_device_of(t) for t in tensors if t.dim() or _device_of(t) != CPU}
    devices.update(map(_device_of, written))
    if len(devices) > 1 and name not in _ACROSS_DEVICES:
        raise RuntimeError(
            f"Expected all tensors of {name} on the same device, but found {devices}"
        )
    return devices.pop() if devices else CPU
