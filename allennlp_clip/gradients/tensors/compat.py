"""What differs between versions of torch, as far as gradients are concerned."""

from functools import lru_cache
from typing import Callable, List, TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter

from allennlp_clip.registry import ConfigurationError

TORCH = tuple(int(part) for part in torch.__version__.split(".")[:2])

Function = TypeVar("Function", bound=Callable)


def outside_compile(function: Function) -> Function:
    """Keeps `torch.compile` from tracing `function`, whose branches depend on the gradients."""
    # Unlike `torch.compiler.disable`, this does not import the compiler until the first call.
    disable = getattr(torch, "_disable_dynamo", None)
    return disable(function) if disable else function


def is_compiling() -> bool:
    """Returns whether `torch.compile` is tracing this code."""
    return TORCH >= (2, 3) and torch.compiler.is_compiling()


def is_capturing_a_graph() -> bool:
    """Returns whether a CUDA graph is being captured."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refuse_graph_capture() -> None:
    """Raises during the capture of a CUDA graph, whose replays would not be clipped."""
    if is_capturing_a_graph():
        raise ConfigurationError(
            "The gradient clipper was called during CUDA graph capture. It decides on the host, "
            "so no replay would clip. Capture the forward and backward passes, and step outside."
        )


def sums_in_float64(device: torch.device) -> bool:
    """Returns whether a batch of norms can be summed in float64 there, without copies."""
    return TORCH >= (2, 4) and device.type in ("cuda", "cpu")


def foreach_multiply_(views: List[Tensor], factor: Tensor) -> None:
    """Multiplies each tensor in place by one 0-d tensor."""
    if TORCH >= (2, 1):
        torch._foreach_mul_(views, factor)
    else:
        torch._foreach_mul_(views, [factor] * len(views))


def foreach_copy_(targets: List[Tensor], sources: List[Tensor]) -> None:
    """Copies each source into its target."""
    if TORCH >= (2, 1):
        torch._foreach_copy_(targets, sources)
    else:
        for target, source in zip(targets, sources):
            target.copy_(source)


def foreach_clamp_(views: List[Tensor], limit: float) -> None:
    """Clamps each tensor in place to ±`limit`."""
    if TORCH >= (2, 0):
        torch._foreach_clamp_min_(views, -limit)
        torch._foreach_clamp_max_(views, limit)
    else:
        for view in views:
            view.clamp_(-limit, limit)


@lru_cache(maxsize=None)
def cpu_works_in_float32(dtype: torch.dtype) -> bool:
    """
    Returns whether the CPU's kernels for a half-precision `dtype` round only their result. Older
    ones also round the factor of a product, and each partial sum.
    """
    values = torch.arange(1, 68, device="cpu").to(dtype)
    exact = (values.float() * 0.3004).to(dtype)
    product = values.mul_(torch.tensor(0.3004, dtype=torch.float32, device="cpu"))
    ones = torch.ones(2, 1024, dtype=dtype, device="cpu")
    return torch.equal(product, exact) and torch.linalg.vector_norm(ones, 2, 1)[0].item() == 32


def is_dtensor(tensor: Tensor) -> bool:
    """
    Returns whether a tensor is a DTensor. Old versions of torch lack the class, so it is not
    imported.
    """
    return hasattr(type(tensor), "placements") and hasattr(tensor, "_local_tensor")


def local_part(tensor: Tensor) -> Tensor:
    """Returns this rank's shard of a DTensor, and any other tensor as it is."""
    if type(tensor) in (Tensor, Parameter) or not is_dtensor(tensor):
        return tensor
    local = tensor._local_tensor  # type: ignore[attr-defined]
    return local.wait() if hasattr(local, "wait") else local
