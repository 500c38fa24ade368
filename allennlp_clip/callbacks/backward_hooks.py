"""Tells of each backward pass through a model, by hooks on a few of its parameters."""

import math
import weakref
from functools import partial
from typing import Callable, List, Optional, Sequence

import torch
from torch import Tensor

from allennlp_clip.gradients.tensors.compat import is_compiling, outside_compile
from allennlp_clip.patching import Patches

_WATCHED = 4


def spread_over(parameters: Sequence[Tensor]) -> List[Tensor]:
    """Returns a few of the parameters that train, evenly spaced from the last one back."""
    trained = [p for p in parameters if p.requires_grad and not torch.nn.parameter.is_lazy(p)]
    return trained[:: -max(1, math.ceil(len(trained) / _WATCHED))]


class BackwardHooks:
    """Calls a method whenever one of some parameters gets a gradient."""

    def __init__(self, parameters: Sequence[Tensor], method: Callable[[], None]) -> None:
        self._handles = Patches()
        hook = partial(_on_backward, weakref.WeakMethod(method))
        for parameter in parameters:
            after = getattr(parameter, "register_post_accumulate_grad_hook", None)  # torch 2.1
            if parameter.is_leaf:
                self._handles.on_removal((after or parameter.register_hook)(hook).remove)

    def remove(self) -> None:
        """Takes the hooks off."""
        self._handles.remove()


def _call(method: Callable[[], Optional[Callable]]) -> None:
    alive = method()
    if alive is not None:
        alive()


_call_outside_compile = outside_compile(_call)


def _on_backward(method: Callable[[], Optional[Callable]], _: Tensor) -> None:
    if is_compiling():  # Leaving the compiler costs more than all the rest of a call.
        _call_outside_compile(method)
    else:
        _call(method)
