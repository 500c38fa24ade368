"""Tells of each backward pass through a model, by hooks on a few of its parameters."""

import math
import weakref
from functools import partial
from typing import Callable, Optional, Sequence

import torch
from torch import Tensor

from allennlp_clip.gradients.tensors.compat import is_compiling, outside_compile
from allennlp_clip.patching import Patches

_WATCHED = 4


class BackwardHooks:
    """Calls a method with a watched parameter's index, whenever that gets a gradient."""

    def __init__(self, parameters: Sequence[Tensor], method: Callable[[int], None]) -> None:
        trained = [p for p in parameters if p.requires_grad and not torch.nn.parameter.is_lazy(p)]
        self.parameters = trained[:: -max(1, math.ceil(len(trained) / _WATCHED))]
        """Those that are watched, evenly spaced."""
        self._handles = Patches()
        for index, parameter in enumerate(self.parameters):
            after = getattr(parameter, "register_post_accumulate_grad_hook", None)  # torch 2.1
            hook = partial(_on_backward, weakref.WeakMethod(method), index)
            if parameter.is_leaf:
                self._handles.on_removal((after or parameter.register_hook)(hook).remove)

    def remove(self) -> None:
        """Takes the hooks off."""
        self._handles.remove()


def _call(method: Callable[[], Optional[Callable]], index: int) -> None:
    alive = method()
    if alive is not None:
        alive(index)


_call_outside_compile = outside_compile(_call)


def _on_backward(method: Callable[[], Optional[Callable]], index: int, _: Tensor) -> None:
    if is_compiling():  # Leaving the compiler costs more than all the rest of a call.
        _call_outside_compile(method, index)
    else:
        _call(method, index)
