"""Undoes what a bad batch has done to batch-norm statistics in its forward pass."""

import logging
from typing import Any, Dict, List

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from allennlp_clip.gradients.tensors.compat import foreach_copy_
from allennlp_clip.gradients.tensors.dtensors import local_part

logger = logging.getLogger(__name__)


class RunningStatistics:
    """
    A running mean that has met a NaN stays NaN. Training would not show it, and the model would
    be useless in evaluation. So those of the last sound step are kept.
    """

    def __init__(self) -> None:
        self._has_warned = False
        self.watch(None)

    def __reduce__(self) -> Any:
        return RunningStatistics, ()

    def watch(self, model: Any) -> None:
        self._model = model
        modules = model.named_modules() if isinstance(model, torch.nn.Module) else ()
        self._layers = {name: m for name, m in modules if hasattr(m, "reset_running_stats")}
        self._sound: Dict[str, List[Tensor]] = {}

    def keep(self, model: Any) -> None:
        """Call it after each sound forward pass."""
        if model is not self._model:
            self.watch(model)
        sources, targets = [], []
        for name, layer in self._layers.items():
            now, kept = _statistics(layer), self._sound.get(name, [])
            if len(now) != len(kept):
                self._sound[name] = [each.clone() for each in now]
            else:
                sources += now
                targets += kept
        if sources:
            foreach_copy_(targets, sources)

    def repair(self, model: Any, step: int) -> None:
        if model is not self._model:
            self.watch(model)
        spoilt = self._spoilt()
        for name in spoilt:
            now, kept = _statistics(self._layers[name]), self._sound.get(name, [])
            if len(now) == len(kept):
                foreach_copy_(now, kept)
            else:
                self._layers[name].reset_running_stats()
        if spoilt and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Step %d: a batch left the running statistics of %r not finite, so they go back "
                "to %s.",
                step,
                spoilt[0],
                "those of the last sound step" if self._sound else "their initial values",
            )

    def _spoilt(self) -> List[str]:
        """With one read from the device, however many layers there are."""
        owned = [(name, each) for name, m in self._layers.items() for each in _statistics(m)]
        if not owned:
            return []
        device = owned[0][1].device
        joined = torch.cat([each.reshape(-1).to(device) for _, each in owned])
        ends = np.cumsum([each.numel() for _, each in owned])
        where = np.flatnonzero(~joined.isfinite().cpu().numpy())
        return list({owned[k][0]: None for k in np.unique(ends.searchsorted(where, "right"))})


def _statistics(layer: torch.nn.Module) -> List[Tensor]:
    buffers = (each for each in layer.buffers(recurse=False) if not is_lazy(each))
    return [local_part(each).detach() for each in buffers if each.is_floating_point()]
