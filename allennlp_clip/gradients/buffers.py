"""Mends what a skipped batch has already done in its forward pass."""

import logging
from typing import Any

import torch
from torch.nn.parameter import is_lazy

logger = logging.getLogger(__name__)


class RunningStatistics:
    """
    A running mean that has met a NaN stays NaN. Training would not show it, and the model would
    be useless in evaluation.
    """

    def __init__(self) -> None:
        self._has_warned = False

    def repair(self, model: Any, step: int) -> None:
        modules = model.named_modules() if isinstance(model, torch.nn.Module) else ()
        spoilt = {name: module for name, module in modules if _is_spoilt(module)}
        for module in spoilt.values():
            module.reset_running_stats()
        if spoilt and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Step %d: the skipped batch left the running statistics of '%s' not finite, so "
                "they start again. Until they settle, evaluation will be off.",
                step,
                next(iter(spoilt)),
            )


def _is_spoilt(module: Any) -> bool:
    return hasattr(module, "reset_running_stats") and not all(
        is_lazy(buffer) or buffer.isfinite().all() for buffer in module.buffers(recurse=False)
    )
