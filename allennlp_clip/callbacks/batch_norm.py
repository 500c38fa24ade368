"""Undoes what a bad batch has done to batch-norm statistics in its forward pass."""

import logging
import math
from functools import partial
from typing import TYPE_CHECKING, Any, Dict, List, Optional

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from allennlp_clip.callbacks.base import Callback
from allennlp_clip.gradients.tensors.compat import local_part
from allennlp_clip.results import StepRecord
from allennlp_clip.storage.snapshots.copies import TensorsCopy
from allennlp_clip.storage.snapshots.training_state import Named
from allennlp_clip.warn_once import WarnOnce

if TYPE_CHECKING:
    from allennlp_clip.pipeline import Pipeline

logger = logging.getLogger(__name__)


class BatchNormRepair(Callback):
    """
    Restores batch norm's running statistics after a batch has made them NaN.

    A running mean that has met a NaN stays NaN. Training would not show it, and the model would
    be useless in evaluation. So those of the last finite step are kept.
    """

    def __init__(self, pipeline: "Pipeline") -> None:
        self._pipeline = pipeline
        self._warn_once = WarnOnce(logger)
        self._watch(None)

    def __reduce__(self) -> Any:
        return BatchNormRepair, (self._pipeline,)

    def on_finish(self, error: Optional[BaseException]) -> None:
        self._watch(None)

    def _watch(self, model: Optional[torch.nn.Module]) -> None:
        self._model = model
        modules = model.named_modules() if isinstance(model, torch.nn.Module) else ()
        self._layers = {name: m for name, m in modules if hasattr(m, "reset_running_stats")}
        self._last_finite: Optional[TensorsCopy] = None

    def before_optimizer_step(self, record: StepRecord) -> None:
        model, result = self._pipeline.module, record.result
        if result.skipped or result.nonfinite_batches or not math.isfinite(result.loss or 0):
            self.repair(model, record.step)
            return
        if model is not self._model:
            self._watch(model)
        if self._layers:
            find = partial(_statistics, self._layers)
            self._last_finite = self._last_finite or TensorsCopy(find, device=None)
            self._last_finite.refresh()

    def repair(self, model: Optional[torch.nn.Module], step: int) -> None:
        """Restores each layer's statistics that are not finite, or else resets them."""
        if model is not self._model:
            self._watch(model)
        found = _statistics(self._layers)
        nonfinite = _nonfinite_layers(found)
        spoilt = {(name, part) for name, part in found if name in nonfinite}
        kept = self._last_finite.saved if self._last_finite else {}
        for name, _ in spoilt - kept.keys():
            self._layers[name].reset_running_stats()
        if self._last_finite is not None:
            self._last_finite.restore(spoilt)
        if nonfinite:
            self._warn_once(
                "repair",
                "Step %d: a batch left the running statistics of %r not finite, so they go back "
                "to %s.",
                step,
                nonfinite[0],
                "those of the last finite step" if self._last_finite else "their initial values",
            )


def _nonfinite_layers(statistics: Named) -> List[str]:
    """
    Returns the names of the layers whose statistics are not finite, in one read from the device.
    """
    if not statistics:
        return []
    keys, tensors = zip(*statistics.items())
    joined = torch.cat([tensor.reshape(-1).to(tensors[0].device) for tensor in tensors])
    ends = np.cumsum([tensor.numel() for tensor in tensors])
    where = np.flatnonzero(~joined.isfinite().cpu().numpy())
    return list({keys[k][0]: None for k in np.unique(ends.searchsorted(where, "right"))})


def _statistics(layers: Dict[str, torch.nn.Module]) -> Named:
    return {
        (name, part): local_part(buffer).detach()
        for name, layer in layers.items()
        for part, buffer in layer.named_buffers(recurse=False)
        if not is_lazy(buffer) and buffer.is_floating_point()
    }
