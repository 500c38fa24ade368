"""Recognises a DTensor without importing the class, which old versions of torch lack."""

from torch import Tensor
from torch.nn import Parameter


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
