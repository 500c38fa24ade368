"""Follows the gradients of two small parameters through the backward passes of one step."""

import math
import weakref
from functools import partial
from typing import Any, Callable, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from allennlp_clip.gradients.losses import MAX_BATCHES
from allennlp_clip.gradients.tensors import views
from allennlp_clip.gradients.tensors.compat import is_capturing_a_graph, outside_compile


class BackwardPass(NamedTuple):
    """One pass that added to a gradient. A gradient's size is its L1 norm, or 0 for `None`."""

    size_before: float
    size_after: float
    weight_size: float


class GradientHistory:
    """Notes the size of one parameter's gradient at the end of a step, and up to the next."""

    def __init__(self, name: str, parameter: Tensor) -> None:
        self.name, self._parameter = name, parameter
        self._zero = torch.zeros((), device=parameter.device)
        self._sizes = [self._size(parameter.grad)]
        self._values = np.zeros(2)
        self._last_gradient: Callable[[], Optional[Tensor]] = lambda: None
        self.was_replaced = False
        """Whether `.grad` was set to another tensor after the last pass."""
        hook: Any = partial(_before_accumulating, weakref.ref(self))
        self._handle = parameter.register_hook(torch.utils.hooks.unserializable_hook(hook))

    def stop(self) -> None:
        """Takes the hook off."""
        self._handle.remove()

    def read(self, read: Callable[[Tensor], np.ndarray]) -> None:
        """Ends the history at the step, and has its sizes brought to the host."""
        parameter = self._parameter
        self.was_replaced = self._last_gradient() is not parameter.grad
        sizes = [*self._sizes, self._size(parameter.grad)]
        self._values = read(torch.stack(sizes))

    @property
    def left_by_last_step(self) -> float:
        """The gradient's size when the last step ended."""
        return float(self._values[0])

    @property
    def at_the_step(self) -> float:
        """The gradient's size when the clipper was called."""
        return float(self._values[-1])

    @property
    def passes(self) -> List[BackwardPass]:
        """The passes in their order, without those of `autograd.grad`, which add nothing."""
        found = (BackwardPass(*row) for row in self._values[1:-1].reshape(-1, 3).tolist())
        return [one for one in found if one.size_after != one.size_before]

    def note_pass(self) -> None:
        """Measures the gradient now, and again when this backward pass is over."""
        if len(self._sizes) < 3 * MAX_BATCHES and not is_capturing_a_graph():
            before = self._size(self._parameter.grad)
            # The second turn in the queue comes after DDP's, which averages the gradients.
            _after_backward(partial(_after_backward, partial(self._note_end, before)))

    def _note_end(self, before: Tensor) -> None:
        parameter = self._parameter
        self._sizes += [before, self._size(parameter.grad), self._size(parameter)]
        if parameter.grad is not None:
            self._last_gradient = weakref.ref(parameter.grad)

    def _size(self, tensor: Optional[Tensor]) -> Tensor:
        if tensor is None or tensor.layout != torch.strided:
            return self._zero
        try:
            wide = torch.promote_types(tensor.dtype, torch.float32)
            return torch.linalg.vector_norm(tensor.detach(), 1, dtype=wide)
        except (RuntimeError, TypeError):  # An error here would end the user's backward pass.
            return self._zero + math.nan


def choose(names: Sequence[str], parameters: Sequence[Tensor]) -> List[Tuple[str, Tensor]]:
    """Returns the smallest plain parameter in each half of a model, with its name."""
    plain = [pair for pair in zip(names, parameters) if _is_plain(pair[1])]
    halves = plain[: len(plain) // 2], plain[len(plain) // 2 :]
    return [min(half, key=lambda pair: pair[1].numel()) for half in halves if half]


def _is_plain(parameter: Tensor) -> bool:
    is_trained = type(parameter) is Parameter and parameter.requires_grad
    is_real = is_trained and parameter.is_floating_point() and parameter.numel() > 0
    return is_real and views.has_address(parameter.detach())


def _after_backward(call: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(call)


@outside_compile
def _before_accumulating(history: Callable[[], Optional[GradientHistory]], _: Tensor) -> None:
    alive = history()
    if alive is not None:
        alive.note_pass()
