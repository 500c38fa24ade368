"""Recognises a DTensor without importing the class, which old versions of torch lack."""

from torch import Tensor
from torch.nn import Parameter


def is_dtensor(tensor: Tensor) -> bool:
    return hasattr(type(tensor), "placements") and hasattr(tensor, "_local_tensor")


def local_part(tensor: Tensor) -> Tensor:
    if type(tensor) in (Tensor, Parameter) or not is_dtensor(tensor):
        return tensor
    local = tensor._local_tensor  # type: ignore[attr-defined]
    return local.wait() if hasattr(local, "wait") else local
