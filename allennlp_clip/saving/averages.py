"""
Finds the averages of a model's weights, which would keep a trace of bad steps for long.

Nothing on a model points to its average, so they are looked for among all live objects.
"""

import gc
import re
import weakref
from typing import Any, List, Sequence

import torch
from torch import Tensor

from allennlp_clip.saving.trained import Named, Trained

# The class names of torch, Lightning, timm, diffusers, AllenNLP and most hand-written ones.
_NAME = re.compile(r"AveragedModel|MovingAverage|EMA|Ema(?![a-z])")


class Averages:
    """It looks again whenever the run has doubled in length, since an average may start late."""

    def __init__(self) -> None:
        self._found: "weakref.WeakSet[Any]" = weakref.WeakSet()
        self._due = 0

    def of(self, trained: Sequence[Trained], step: int) -> List[Any]:
        if step >= self._due:
            self._due = 2 * step
            modules = [each.module for each in trained if each.module is not None]
            shapes = {p.shape for each in modules for p in each.parameters() if p.requires_grad}
            objects = gc.get_objects()
            kinds = {kind for kind in set(map(type, objects)) if _is_an_average(kind)}
            for each in (each for each in objects if type(each) in kinds):
                if shapes and shapes <= {tensor.shape for tensor in tensors_of(each).values()}:
                    self._found.add(each)
        return list(self._found)


def tensors_of(average: Any) -> Named:
    """Its own, those of its modules, and those in its lists and dicts."""
    found: Named = {}
    for name, value in {"": average, **vars(average)}.items():
        if isinstance(value, torch.nn.Module):
            value = dict([*value.named_parameters(), *value.named_buffers()])
        items = value.items() if isinstance(value, dict) else ()
        for key, each in enumerate(value) if isinstance(value, list) else items:
            if isinstance(each, Tensor):
                found[id(average), name, key] = each
    return found


def _is_an_average(kind: type) -> bool:
    can_be_kept = kind.__hash__ is not None and hasattr(kind, "__weakref__")
    return can_be_kept and any(_NAME.search(each.__name__) for each in kind.__mro__)
