"""Tells whether a backward pass has happened since some moment."""

import weakref
from typing import Any, List, Sequence, Tuple

from torch import Tensor


class GradientVersions:
    """
    Notes which tensors the gradients are, and how often each was written. It keeps none alive.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._versions: List[Tuple[Tensor, Any, int]] = [
            (p, None, 0) if p.grad is None else (p, weakref.ref(p.grad), p.grad._version)
            for p in parameters
        ]

    def has_new_gradients(self) -> bool:
        """Returns whether any gradient has been replaced or written since."""
        return any(
            p.grad is not None and (not seen or seen() is not p.grad or p.grad._version != version)
            for p, seen, version in self._versions
        )

    def had_gradients(self) -> bool:
        """Returns whether any parameter had a gradient at that moment."""
        return any(seen for _, seen, _ in self._versions)

    def are_kept(self) -> bool:
        """Returns whether anyone still holds one of the noted tensors."""
        return any(seen and seen() is not None for _, seen, _ in self._versions)

    def put_back_if_refilled(self) -> None:
        """Makes the noted tensors the gradients again, if someone has kept and written them."""
        kept = [(p, seen(), version) for p, seen, version in self._versions if seen]
        if any(
            gradient is not None and gradient._version != version for _, gradient, version in kept
        ):
            for parameter, gradient, _ in kept:
                parameter.grad = gradient
